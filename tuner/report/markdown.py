"""A report as GitHub's Markdown, short enough for a pull request."""

import html
import re
from collections.abc import Iterable

from tuner.core.text import printable
from tuner.report.document import (
    Block,
    Cell,
    Code,
    CodeBlock,
    Document,
    Fold,
    Notice,
    Paragraph,
    Sentence,
    Table,
    parts,
)

MAX_CHARACTERS = 60_000  # GitHub takes 65,536, and the author has something to say too
# The most rows of a folded table and of any other, tried in turn until the text is short enough.
_ROW_LIMITS = ((10**9, 10**9), (48, 10**9), (24, 10**9), (12, 10**9), (6, 200), (3, 50))
# An underscore inside a word means nothing, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def markdown(document: Document) -> str:
    for folded, plain in _ROW_LIMITS:
        pieces = [f"# {_inline(document.title)}", _inline(document.answer)]
        pieces += [_inline(document.subtitle), _block(document.notice, plain, folded)]
        for section in document.sections:
            if section is document.sections[-1]:
                pieces += [
                    "## Plots",
                    "The plots are in `report.html`, which `tune report` builds.",
                ]
            pieces += [f"## {section.title}", _blocks(section.blocks, plain, folded)]
        text = "\n\n".join(filter(None, pieces)) + "\n"
        if len(text) <= MAX_CHARACTERS:
            break
    return text


def _blocks(blocks: Iterable[Block], rows: int, folded_rows: int) -> str:
    return "\n\n".join(filter(None, (_block(block, rows, folded_rows) for block in blocks)))


def _block(block: Block, rows: int, folded_rows: int) -> str:
    match block:
        case Paragraph(text):
            return _inline(text)
        case Notice(items):
            return "\n".join(f"> - {_inline(item)}" for item in items[:rows])
        case Table():
            return _table(block, rows)
        case CodeBlock(text):
            fence = _fence(text, 3)
            return f"{fence}\n{printable(text)}\n{fence}"
        case Fold(title, blocks, is_open=True):
            return f"### {_inline(title)}\n\n{_blocks(blocks, rows, folded_rows)}"
        case Fold(title, blocks):
            summary = html.escape(printable("".join(parts(title))), quote=False)
            body = _blocks(blocks, folded_rows, folded_rows)
            return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _table(table: Table, most_rows: int) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    if table.cells.empty:
        return ""
    columns = list(table.cells.columns)
    lines = [
        line(map(_inline, columns)),
        "|" + "".join("---|" if name in table.words else "--:|" for name in columns),
        *(line(map(_cell, row)) for row in table.cells.head(most_rows).to_numpy()),
    ]
    if (hidden := len(table.cells) - most_rows) > 0:
        lines += ["", f"`report.html` has this table whole, with {hidden:,} more."]
    return "\n".join(lines)


def _cell(cell: Cell) -> str:
    text = _inline(cell.text)
    text = f"**{text}**" if cell.tone in ("good", "strong") else text
    return f"{text} {_inline(cell.note)}".strip()


def _inline(sentence: Sentence) -> str:
    return "".join(
        _code(part) if isinstance(part, Code) else _MARKUP.sub(r"\\\g<0>", printable(part))
        for part in parts(sentence)
    )


def _code(text: str) -> str:
    """Only in a code span is a name safe from links, mentions and emoji too."""
    fence = _fence(text, 1)
    padding = " " * (text[:1] == "`" or text[-1:] == "`")
    return f"{fence}{padding}{printable(text)}{padding}{fence}" if text else ""


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
