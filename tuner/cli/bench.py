"""`tune bench`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.fp8 import print_gains
from tuner.cli.options import setting, shape_option, workload_option
from tuner.cli.output import json_option, print_json, print_table, warn
from tuner.core.problem import CHOICES
from tuner.core.text import printable
from tuner.core.timing import TimingMethod

if TYPE_CHECKING:
    from tuner.jobs.bench import Benchmark, Line, Timing

_TEXT = ("problem", "served", "source", "group", "worst row")


@click.command("bench")
@workload_option
@shape_option
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice(CHOICES["dtype"]),
    help="Time each shape in this dtype. Repeat it to compare dtypes.",
)
@setting("--kernel", metavar="NAME", help="Time this family, or with `own` the best of ours.")
@setting("--device", metavar="cuda:N|cpu", help="Default: the first GPU, or else the CPU.")
@setting("--budget", "budget_s", type=float, metavar="SECONDS", help="Default: 2 a shape.")
@click.option(
    "--back-to-back",
    is_flag=True,
    help="Run no other kernel between calls, as most published figures do. It flatters short ones.",
)
@json_option
def command(
    kernel: str | None, dtypes: tuple[str, ...], back_to_back: bool, as_json: bool, **flags: Any
) -> None:
    """Time what the lookup serves beside PyTorch's back ends.

    Each kernel is checked before it is timed. Speed-ups are over the fastest fused back end on
    that shape. It changes no lookup file, and exits 1 if a served kernel fails.
    """
    from tuner.jobs.bench import bench
    from tuner.jobs.tune.request import Request

    dtypes = tuple(dict.fromkeys(dtypes))
    timing = TimingMethod.BACK_TO_BACK if back_to_back else None
    result = bench(Request(**flags), kernel, dtypes, print_progress, warn, timing)
    (print_json if as_json else _print_benchmark)(result)
    click.get_current_context().exit(0 if result.ok else 1)


def print_progress(line: "Line", number: int, count: int) -> None:
    lead = f", {line.speed_up:.2f}x {line.baseline}" if line.speed_up else ""
    click.echo(f"[{number}/{count}] {line.title}: {_time(line.served)}{lead}", err=True)


def _print_benchmark(result: "Benchmark") -> None:
    names = list(dict.fromkeys(name for line in result.rows for name in line.backends))
    names.sort(key=lambda name: name == "unfused")
    click.echo(
        f"{result.device.name}, PyTorch {result.versions['torch']}; "
        f"microseconds a call, {result.timing.phrase} and under sustained load"
    )
    columns = ("problem", "served", "source", "time", *names, "speed-up", "+-", "TFLOP/s")
    print_table((*columns, "GB/s"), (_cells(line, names) for line in result.rows), _TEXT)
    summary = [
        [g.name, f"{g.compared} of {g.rows}", *map(_ratio, (g.geometric_mean, g.worst))]
        for g in result.groups
    ]
    print_table(
        ("group", "rows compared", "geometric mean", "worst", "worst row"),
        ([*cells, g.worst_problem or "-"] for cells, g in zip(summary, result.groups, strict=True)),
        _TEXT,
    )
    print_gains(result)
    about = defaultdict(list)
    for line in result.rows:
        for note in dict.fromkeys(line.notes):
            about[note].append(line.title)
    for note, titles in about.items():
        warn(printable(f"{titles[0] if len(titles) == 1 else f'{len(titles)} rows'}: {note}"))
    if untuned := sum(line.source in ("untuned", "default") for line in result.rows):
        hint = "`python -m tuner --quick` with the same shapes tunes them"
        click.echo(f"No lookup entry serves {untuned} of the rows; {hint}.")


def _cells(line: "Line", names: list[str]) -> list[str]:
    served, (low, high) = line.served, line.speed_up_interval or (0, 0)
    return [
        line.title,
        served.candidate.short_name if served else "-",
        line.source or "-",
        *(_time(timing, "") for timing in (served, *map(line.backends.get, names))),
        _ratio(line.speed_up),
        f"{(high - low) / (high + low):.1%}" if high else "-",
        *(f"{x:,.{2 * (x < 100)}f}" if x else "-" for x in (line.tflops, line.gbytes_per_second)),
    ]


def _time(timing: "Timing | None", unit: str = " us") -> str:
    if timing is None:
        return "-"
    if timing.time_us is None:
        return timing.cause.value.replace("_", " ") if timing.cause else timing.status
    return f"{timing.time_us:,.{2 if timing.time_us < 100 else 1}f}{unit}"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.3f}x" if ratio else "-"
