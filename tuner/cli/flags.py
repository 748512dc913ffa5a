"""`tune flags`."""

from pathlib import Path

import click

from tuner.cli.options import setting
from tuner.cli.output import json_option, print_json, warn_in_one_line
from tuner.cli.streams import printable_lines
from tuner.core.errors import UsageError


@click.command("flags")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@setting(
    "--space",
    required=True,
    type=click.Path(path_type=Path),
    metavar="TOML",
    help="The program's space. Only values that it lists are printed.",
)
@setting(
    "--device",
    metavar="cuda:N|cpu|FILE.json",
    help="A lookup file stands for its card. Default: the first GPU, or else the CPU.",
)
@setting(
    "--template",
    metavar="TEXT",
    help="Text with {name} for each value. Default: -DNAME=value for each parameter.",
)
@json_option
def command(
    paths: tuple[Path, ...], space: Path, device: str | None, template: str | None, as_json: bool
) -> None:
    """Print a whole program's best flags for this card, for a build script.

    A PATH is a lookup file or a folder of them; the default is those that the runtime reads.
    A card with no entry gets a related card's values or else the start's, with a warning.
    """
    from tuner.jobs.lookups.flags import flags

    found = flags(space, paths, device, template, warn_in_one_line)
    if as_json:
        print_json(found)
    elif found.flags != printable_lines(found.flags):
        raise UsageError("the flags hold control characters, which only --json prints exactly")
    else:
        click.echo(found.flags)
