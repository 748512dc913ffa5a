"""Options that never drop a value in silence, as click's do when they are given twice."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tuner.cli.output import warn
from tuner.core.workload import BUILT_IN

F = TypeVar("F", bound=Callable[..., Any])

workload_option = click.option(
    "--workload",
    multiple=True,
    metavar="NAME_OR_CSV",
    help=f"{', '.join(BUILT_IN)}, or a file. Repeatable.",
)
shape_option = click.option(
    "--shape", "shapes", multiple=True, help="A problem, as it is given for tuning. Repeatable."
)
spaces_option = click.option(
    "--space",
    "spaces",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="TOML",
    help="The space of your own kernel or program, by which to judge its entries. Repeatable.",
)


def setting(*names: str, default: object = None, **attributes: Any) -> Callable[[F], F]:
    """An option that a later one overrides, as after an alias, with a warning."""

    def last(_: click.Context, option: click.Parameter, values: tuple[object, ...]) -> object:
        if len(set(values)) > 1:
            warn(f"{option.opts[0]} is given {len(values)} times; only {values[-1]} counts")
        return values[-1] if values else default

    return click.option(*names, multiple=True, callback=last, **attributes)
