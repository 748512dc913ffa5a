"""`tune merge`."""

from pathlib import Path

import click

from tuner.cli.options import setting
from tuner.cli.output import json_option, print_json, warn_in_one_line
from tuner.core.text import printable


@click.command("merge")
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH..."
)
@setting(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE_OR_DIR",
    help="The lookup file to write, or its folder. Entries that it has take part.",
)
@json_option
def command(paths: tuple[Path, ...], out: Path, as_json: bool) -> None:
    """Combine lookup files of one model of GPU or CPU.

    For each problem, an entry that can run beats one that cannot, a current one beats a stale
    one, the more realistic measurement beats the other, and then the faster wins. Within the
    noise, the earlier file does.
    """
    from tuner.jobs.lookups.merge import merge

    merged = merge(paths, out, warn_in_one_line)
    if as_json:
        print_json(merged)
        return
    lines = [f"{merged.lookup}: {merged.device.name}; entries: {merged.entries}"]
    lines += [f"  {count} from {path}" for path, count in merged.taken.items()]
    if merged.unread:
        lines.append(f"  and {merged.unread} that this release cannot read, kept as they were")
    lines += [f"  copied the run {path}" for path in merged.runs]
    click.echo("\n".join(map(printable, [*lines, merged.rule])))
