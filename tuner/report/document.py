"""A report's content, before it is set as Markdown or HTML. No text here is markup."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import pandas as pd

Tone = Literal["", "good", "bad", "quiet", "strong"]


class Code(str):
    """Text that is set as code, as is every name from a user's file."""


Sentence = str | tuple[str, ...]  # the parts are joined as they are


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""  # follows the text, and is set smaller
    tone: Tone = ""
    bar: float | None = None  # from 0 to 1; only the page draws it
    anchor: str = ""


@dataclass(frozen=True)
class Paragraph:
    text: Sentence


@dataclass(frozen=True)
class Notice:
    """What a reader must know before trusting the figures."""

    items: tuple[Sentence, ...]


@dataclass(frozen=True, eq=False)
class Table:
    cells: pd.DataFrame  # of Cell
    words: tuple[str, ...]  # the columns that hold no figures


@dataclass(frozen=True)
class CodeBlock:
    text: str


@dataclass(frozen=True)
class Fold:
    """Detail that is shown on request, or from the start where it is short."""

    title: Sentence
    blocks: tuple["Block", ...]
    is_open: bool = False


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    svg: str
    legend: tuple[tuple[str, str], ...] = ()  # a colour, and what it stands for


Block = Paragraph | Notice | Table | CodeBlock | Fold


@dataclass(frozen=True)
class Section:
    title: str
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Highlight:
    figure: str
    label: str


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    answer: Sentence
    highlights: tuple[Highlight, ...]
    notice: Notice
    sections: tuple[Section, ...]  # the plots go before the last


def table(rows: Iterable[Mapping[str, Cell | str | None]], words: Iterable[str] = ()) -> Table:
    """A column that no row fills is left out."""
    rows = list(rows)
    # As objects: with pyarrow installed, pandas would store a `Code` heading as a plain string.
    headings = pd.Index(list(dict.fromkeys(name for row in rows for name in row)), dtype=object)
    cells = [[row.get(name) for name in headings] for row in rows]
    frame = pd.DataFrame(cells, columns=headings, dtype=object).dropna(axis="columns", how="all")
    return Table(frame.map(_cell), ("shape", *words))


def parts(sentence: Sentence) -> tuple[str, ...]:
    return (sentence,) if isinstance(sentence, str) else sentence


def _cell(value: object) -> Cell:
    if isinstance(value, Cell):
        return value
    return Cell(value) if isinstance(value, str) else Cell("-", tone="quiet")
