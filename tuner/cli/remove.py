"""`tune remove`."""

from pathlib import Path

import click

from tuner.cli.options import shape_option, spaces_option, workload_option
from tuner.cli.output import json_option, print_json, warn, warn_in_one_line
from tuner.core.text import printable


@click.command("remove")
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH..."
)
@workload_option
@shape_option
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME",
    help="Entries that name this kernel, `torch` or whole program. Repeatable.",
)
@click.option("--run", "runs", multiple=True, metavar="ID", help="This run's entries. Repeatable.")
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(["stale", "skipped", "foreign", "unread"]),
    help="Entries in this state, as `show` gives it. Repeatable.",
)
@spaces_option
@click.option("--dry-run", is_flag=True, help="List the entries, and change nothing.")
@json_option
def command(
    paths: tuple[Path, ...],
    workload: tuple[str, ...],
    shapes: tuple[str, ...],
    kernels: tuple[str, ...],
    runs: tuple[str, ...],
    states: tuple[str, ...],
    spaces: tuple[Path, ...],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove entries from lookup files.

    A PATH is a lookup file or a folder of them. An entry goes if it meets every kind of option
    that is given; --workload and --shape are one kind. Run folders stay.
    """
    from tuner.jobs.lookups.places import named_problems
    from tuner.jobs.lookups.remove import EntryFilter, remove
    from tuner.jobs.lookups.spaces import read_spaces

    problems = set(named_problems(workload, shapes))
    wanted = EntryFilter(problems=problems, kernels=kernels, runs=runs, states=states)
    done = remove(paths, wanted, read_spaces(spaces), dry_run, warn_in_one_line)
    if not any(file.removed for file in done.files):
        warn("no entry matches")
    if as_json:
        print_json(done)
        return
    verb = "would remove" if dry_run else "removed"
    for file in done.files:
        lines = [f"{file.path}: {verb} {len(file.removed)}, leaving {file.left}"]
        lines += [f"  {entry.title}" for entry in file.removed]
        click.echo("\n".join(map(printable, lines)))
