"""How commands print: results on standard output, everything else on standard error."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table

from tuner.core.text import printable
from tuner.store.files import to_plain

_PIPE_COLUMNS = 400  # a file or a pipe has no edge, so rows are not folded

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document on standard output."
)


def print_json(value: object) -> None:
    """Dataclasses, configs and paths may appear anywhere in the value."""
    click.echo(json.dumps(to_plain(value), indent=2))


def console(stderr: bool = False) -> Console:
    """For tables. Text is printed as it is, since names come from users' files."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_COLUMNS
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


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
