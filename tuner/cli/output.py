"""How commands print: results on standard output, everything else on standard error."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuner.cli.streams import printable_lines, unescaped
from tuner.core.text import printable
from tuner.store.files import to_plain

_PIPE_COLUMNS = 400  # a file or a pipe has no edge, so rows are not folded

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document on standard output."
)


def print_json(value: object) -> None:
    """Dataclasses, configs and paths may appear anywhere in the value."""
    click.echo(json.dumps(to_plain(value), indent=2))


def metric_text(value: float, significant: int = 6, separator: str = "") -> str:
    """A program's metric. Millions of nodes a second are written out, as an engine prints them."""
    if 10**significant <= round(abs(value)) < 1e15:
        return f"{value:{separator}.0f}"
    return f"{value:{separator}.{significant}g}"


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string that is printed or set in a table passes through here."""
        return super().render_str(printable_lines(text), **options)


def console(stderr: bool = False) -> Console:
    """For tables. Markup in a string stays text, since names come from users' files."""
    stream = unescaped(sys.stderr if stderr else sys.stdout)
    width = None if stream.isatty() else _PIPE_COLUMNS
    return _Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], text: Collection[str]
) -> None:
    """The `text` columns are set to the left, and the others, which hold figures, to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, justify="left" if name in text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    if table.rows:
        console().print(table)


def warn(message: object) -> None:
    click.echo(f"Warning: {message}", err=True)


def warn_in_one_line(message: str) -> None:
    """For a message that quotes a user's file, whose line feeds could forge further lines."""
    warn(printable(message))
