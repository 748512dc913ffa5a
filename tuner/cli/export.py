"""`tune export`."""

import shlex
from pathlib import Path

import click

from tuner.cli.options import setting, shape_option, workload_option
from tuner.cli.output import json_option, print_json, warn_in_one_line
from tuner.core.text import printable


@click.command("export")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@setting(
    "--format",
    "form",
    type=click.Choice(["header", "source"]),
    default="header",
    help="header (the default): the tables and select(). source: the kernels and launch() too.",
)
@setting(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE_OR_DIR",
    help="Default: attention_tuner.h, or for source the folder attention_tuner.",
)
@workload_option
@shape_option
@json_option
def command(
    paths: tuple[Path, ...],
    form: str,
    out: Path | None,
    workload: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write lookup files as C++, for a program that has no Python.

    A PATH is a lookup file or a folder of them, and an earlier one wins a tie. The default is
    those that serve this machine. With --workload or --shape, only the entries and kernels that
    serve those problems are written.
    """
    from tuner.jobs.export.exporting import Format, export
    from tuner.jobs.lookups.places import named_problems

    problems = named_problems(workload, shapes)
    done = export(paths, Format(form), out, problems, warn_in_one_line)
    if as_json:
        print_json(done)
        return
    kernels = f", kernels: {done.kernels}" if done.kernels else ""
    kernels += f", programs: {done.programs}" if done.programs else ""
    sources = ", ".join(map(str, done.lookups))
    click.echo(printable(f"Wrote {done.out} from {sources} (entries: {done.entries}{kernels})."))
    if done.omitted:
        click.echo(f"Left out: {len(done.omitted)}; --json lists each with its reason.")
    for arch in done.archs:
        compiler = (
            f"nvcc -arch={arch}" if arch.startswith("sm_") else f"hipcc --offload-arch={arch}"
        )
        folder = printable(shlex.quote(str(done.out)))
        click.echo(f"Build with: {compiler} -std=c++17 -O2 -I{folder} {folder}/*.cu main.cpp")
