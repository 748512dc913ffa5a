"""CSV as spreadsheets and people write it: any separator, titles, empty rows, local numbers."""

import csv
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tuner.core import limits
from tuner.core.errors import UsageError, quoted, unknown

_SEPARATORS = ",;\t|"
_INVISIBLE = "\ufeff\u200b\x1a"  # left where files were joined or text was pasted
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '\u2019])\d{3}((?P=mark)\d{3})*")


Cells = dict[int, str]  # by position in the row, without the empty ones


@dataclass(frozen=True)
class Columns:
    known: Sequence[str]
    required: Sequence[str]  # these hold whole numbers
    label: str  # the one that may hold any text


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
    text = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", text)
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def number(text: str, separator: str = ",") -> float:
    """A finite number. Raises ValueError, whose text completes a sentence about the cell."""
    text = re.sub(r"\s", " ", text).replace("\u2212", "-").removeprefix("'")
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


def records(text: str, columns: Columns, name: str) -> Iterator[Record]:
    """The rows under the header. Messages begin with the file's name and the line."""
    limits.LINES.check(text.count("\n"), name)
    reader = _Reader(text, columns, name)
    try:
        yield from reader.records()
    except (UsageError, csv.Error) as error:
        raise UsageError(f"{name} line {reader.line}: {error}") from None


class _Reader:
    """Every line is a title, the header, empty, a comment or part of a row, or else is refused."""

    def __init__(self, text: str, columns: Columns, name: str) -> None:
        self._lines = [line.lstrip(_INVISIBLE) + "\n" for line in text.split("\n")]
        self._columns, self._name = columns, name
        self._taken = 0  # how many lines have been read
        self.line = 1  # where the row in hand begins

    def records(self) -> Iterator[Record]:
        separator = self._find_header()
        header = self._header(self._next_row(separator))
        label_is_first = header.get(0) == self._columns.label
        while self._taken < len(self._lines):
            if self._skip_comment(separator, label_is_first):
                continue
            cells = self._next_row(separator)
            # A spreadsheet may put a comment in quotes, but so it may a label that begins with #.
            if not cells or (_is_comment(cells) and (len(cells) == 1 or not label_is_first)):
                continue
            if self._lacking(cells):
                yield Record(self.line, _by_column(header, cells), separator)
            elif self._header(cells) != header:
                raise UsageError("this header differs from the first; give each its own file")

    def _find_header(self) -> str:
        """Moves on to the first line that names every required column. Returns its separator."""
        nearest: Cells = {}
        nearest_line = length = 0
        fewest = len(self._columns.required)
        for index, line in enumerate(self._lines):
            self._taken, self.line, length = index, index + 1, length + len(line)
            limits.ROW_LENGTH.check(length, "the text down to the header")
            if line.isspace() or line.lstrip().startswith("#"):
                continue
            for separator in _SEPARATORS:
                # Each name may be wrapped once within its cell.
                cells = _cells(self._lines[index : index + len(self._columns.known)], separator)
                if not (lacking := self._lacking(cells)):
                    return separator
                if len(lacking) < fewest and len(cells) > 1:
                    nearest, nearest_line, fewest = cells, self.line, len(lacking)
            if any(self._is_row(line, separator) for separator in _SEPARATORS):
                fault = "no header stands above this row"
                break
        else:
            self.line, fault = 1, "found no header"
        if nearest:
            self.line = nearest_line
            fault = f"the header lacks {', '.join(self._lacking(self._header(nearest)))}"
        raise UsageError(f"{fault}; name the columns in a row: {','.join(self._columns.required)}")

    def _skip_comment(self, separator: str, label_is_first: bool) -> bool:
        """A comment ends with its line, whatever quotes it holds."""
        line, self.line = self._lines[self._taken], self._taken + 1
        if not line.lstrip().startswith("#"):
            return False
        limits.ROW_LENGTH.check(len(line), "this row")
        if not _is_comment(_cells([line], separator)):
            return False
        if label_is_first and self._is_row(line, separator):
            warnings.warn(
                f"{self._name} line {self.line} is left out as a comment; if it is a row, put its "
                f"{self._columns.label} in quotes",
                RuntimeWarning,
                stacklevel=1,
            )
        self._taken += 1
        return True

    def _next_row(self, separator: str) -> Cells:
        """It goes on over several lines where a cell in quotes does."""

        def lines() -> Iterator[str]:
            first, length = self._taken, 0
            for index in range(first, len(self._lines)):
                line, self._taken = self._lines[index], index + 1
                limits.ROW_LENGTH.check(length := length + len(line), "this row")
                # Between two stray quotes, rows would pass for the text of one cell.
                if index > first and self._is_row(line.replace('"', ""), separator):
                    break
                yield line
            raise UsageError("a quote is never closed")

        return _cells(lines(), separator)

    def _is_row(self, line: str, separator: str) -> bool:
        """Whether it has a whole number for each required column, or one fewer and no text."""
        cells = _cells([line], separator).values()
        numbers = sum(map(_is_whole, cells))
        return numbers + (numbers == len(cells)) >= len(self._columns.required)

    def _lacking(self, cells: Cells) -> list[str]:
        """The required columns that these cells do not name."""
        names = {keyword(cell) for cell in cells.values() if cell[0].isalpha()}
        return [name for name in self._columns.required if name not in names]

    def _header(self, cells: Cells) -> Cells:
        header: Cells = {}
        for position, cell in cells.items():
            if (name := keyword(cell)) not in self._columns.known:
                raise unknown("column", name, self._columns.known)
            if name in header.values():
                raise UsageError(f"the column {name} appears twice")
            header[position] = name
        return header


def _cells(lines: Iterable[str], separator: str) -> Cells:
    """Of the first row in these lines."""
    raw = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    cells = ((at, cell.strip().strip(_INVISIBLE)) for at, cell in enumerate(raw) if cell)
    return {position: cell for position, cell in cells if cell}


def _is_whole(cell: str) -> bool:
    try:
        return bool(_THOUSANDS.fullmatch(cell)) or number(cell).is_integer()
    except ValueError:
        return False


def _is_comment(cells: Cells) -> bool:
    # A row whose first cell merely begins with the mark, as in `#1,64,24` or `#REF!,24`, is data.
    first = cells.get(0, "")
    return first.startswith("#") and (len(cells) == 1 or not first[1:2].strip())


def _by_column(header: Cells, cells: Cells) -> dict[str, str]:
    for position, cell in cells.items():
        if position not in header:
            raise UsageError(f"cell {position + 1}, {quoted(cell)}, stands under no column's name")
    return {header[position]: cell for position, cell in cells.items()}
