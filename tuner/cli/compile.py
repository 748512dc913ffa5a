"""`tune compile`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli.options import setting, shape_option, workload_option
from tuner.cli.output import console, json_option, print_json, print_table, warn_in_one_line

if TYPE_CHECKING:
    from tuner.jobs.compiling import Compiled

_COLUMNS = ("config", "registers", "spill bytes", "shared bytes", "remark")


@click.command("compile")
@setting(
    "--space", type=click.Path(path_type=Path), required=True, metavar="TOML", help="Your kernel."
)
@setting("--arch", required=True, metavar="NAME", help="Such as sm_90 or gfx1151.")
@workload_option
@shape_option
@setting(
    "--trials",
    type=click.IntRange(min=1),
    default=64,
    metavar="N",
    help="The most configs for each problem. Default: 64.",
)
@json_option
def command(
    space: Path,
    arch: str,
    workload: tuple[str, ...],
    shapes: tuple[str, ...],
    trials: int,
    as_json: bool,
) -> None:
    """Compile your template for a GPU that need not be here, to see errors, registers and spills.

    Nothing is run or checked. Exits with status 1 if a config does not compile.
    """
    from tuner.jobs.compiling import compile_space
    from tuner.jobs.tune.request import Request

    rows = Request(workload=workload, shapes=shapes).rows()
    builds = compile_space(space, arch, rows, trials, warn_in_one_line)
    if as_json:
        print_json({"arch": arch, "builds": builds})
    else:
        _print(builds)
    click.get_current_context().exit(1 if any(build.error for build in builds) else 0)


def _print(builds: list["Compiled"]) -> None:
    out = console()
    for problem, group in itertools.groupby(builds, lambda build: build.problem):
        out.print(problem, soft_wrap=True)
        print_table(_COLUMNS, map(_cells, group), text=("config", "remark"))
    # Configs mostly fail alike, so each error's log is shown once.
    for build in {build.error: build for build in builds if build.error}.values():
        out.print(f"With {build.config}:\n{build.log or build.error}", soft_wrap=True)


def _cells(build: "Compiled") -> list[str]:
    figures = (build.registers, build.spill_bytes, build.shared_bytes)
    remark = build.error.partition("\n")[0] or build.remark
    return [str(build.config), *("-" if n is None else str(n) for n in figures), remark]
