"""CSV as spreadsheets and people write it: any separator, titles, empty rows, local numbers."""

import csv
import difflib
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tuner.core.errors import UsageError, unknown

_SEPARATORS = ",;\t|"
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '\u2019])\d{3}((?P=mark)\d{3})*")


@dataclass(frozen=True)
class Record:
    line: int
    cells: dict[str, str]  # by column, without the empty ones
    separator: str


def inert(text: str) -> str:
    """Text for a CSV cell, which no spreadsheet will run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def restored(cell: str) -> str:
    """The reverse of `inert`."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def keyword(text: str) -> str:
    """A name in its plain spelling: `Head Dim`, `head-dim` and `headDim` give `head_dim`."""
    text = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", text))
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def number(text: str, separator: str = ",") -> float:
    """A finite number. Raises ValueError, whose text completes a sentence about the cell."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").removeprefix("'")
    if grouped := _THOUSANDS.fullmatch(text):
        mark = grouped["mark"]
        # Files separated by commas come from places where a point marks the decimals.
        if mark in ",." and text.count(mark) == 1 and separator != ",":
            raise ValueError(f"is ambiguous: {mark!r} may mark thousands or decimals")
        if mark != "." or text.count(mark) > 1:
            text = text.replace(mark, "")
    else:
        whole, point, decimals = text.rpartition(max(",.", key=text.rfind))
        if (grouped := _THOUSANDS.fullmatch(whole)) and grouped["mark"] != point:
            text = whole.replace(grouped["mark"], "") + point + decimals
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError("is not a number")


def records(text: str, columns: Sequence[str]) -> Iterator[Record]:
    """The rows under the header. Errors begin with `line N:`."""
    start, separator = _find_header(text, columns)
    header: list[str] = []
    for line, cells in _rows(text, separator, start):
        try:
            if not header:
                header = _header(cells, columns)
            elif _trimmed([keyword(cell) for cell in cells]) != header:  # files joined end to end
                yield Record(line, _by_column(header, cells), separator)
        except UsageError as error:
            raise UsageError(f"line {line}: {error}") from None


def _find_header(text: str, columns: Sequence[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its separator."""

    def names(cells: list[str]) -> int:
        return sum(bool(difflib.get_close_matches(keyword(c), columns, cutoff=0.8)) for c in cells)

    found, most = None, 0
    for index, line in enumerate(text.split("\n")):
        if line.lstrip().startswith("#"):
            continue
        if sum(cell.isdigit() for cell in re.split(f'[{_SEPARATORS}\\s"]+', line)) >= 4:
            if found:
                break
            if any(len(list(filter(str.strip, line.split(mark)))) >= 4 for mark in _SEPARATORS):
                raise UsageError(f"line {index + 1}: no header stands above this row; {_HINT}")
        for separator in _SEPARATORS:
            if (count := names(line.replace('"', "").split(separator))) > most:
                found, most = (index, separator), count
    if not found:
        raise UsageError(f"line 1: found no header; {_HINT}")
    return found


_HINT = "name the columns in a first row, with commas between them"


def _rows(text: str, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither empty nor a comment, with the line on which it begins."""
    lines = io.StringIO(text).readlines()[start:]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = start + 1
    try:
        for raw in reader:
            # An unclosed quote would otherwise swallow the rows below it.
            if "".join(lines[line - start - 1 : reader.line_num]).count('"') % 2 and any(
                "\n" in cell for cell in raw
            ):
                raise csv.Error("a quote is never closed")
            cells = _trimmed([cell.strip().strip("\ufeff\u200b\x1a") for cell in raw])
            if cells and not _is_comment(cells):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line}: {error}") from None


def _is_comment(cells: list[str]) -> bool:
    # A row whose first cell merely begins with the mark, as in `#1,64,24`, is data.
    return cells[0] == "#" or cells[0].startswith("# ") or (len(cells) == 1 and cells[0][0] == "#")


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells = cells[:-1]
    return cells


def _header(cells: list[str], columns: Sequence[str]) -> list[str]:
    names = [keyword(cell) for cell in cells]
    for name in filter(None, names):
        if name not in columns:
            raise unknown("column", name, columns)
        if names.count(name) > 1:
            raise UsageError(f"the column {name} appears twice")
    return names


def _by_column(header: list[str], cells: list[str]) -> dict[str, str]:
    pairs = list(zip_longest(header, cells, fillvalue=""))
    for position, (name, cell) in enumerate(pairs, 1):
        if cell and not name:
            raise UsageError(f"cell {position}, {cell!r}, stands under no column's name")
    return {name: cell for name, cell in pairs if cell}
