"""`tune reproduce`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli.options import setting
from tuner.cli.output import json_option, metric_text, print_json, print_table, warn_in_one_line
from tuner.core.text import expanded, printable

if TYPE_CHECKING:
    from tuner.jobs.reproduce.claims import Reading
    from tuner.jobs.reproduce.originals import EnvironmentChange
    from tuner.jobs.reproduce.reproduction import ClaimResult, Reproduction

_COLUMNS = ("problem", "kernel", "against", "claimed", "measured", "verdict")


@click.command("reproduce")
@click.argument("path", type=click.Path(path_type=Path), metavar="RUN_OR_LOOKUP")
@click.option(
    "--space",
    "spaces",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="TOML",
    help="The space of your own kernel or program, which allows it to be run. Repeatable.",
)
@setting("--device", metavar="cuda:N|cpu", help="Default: the kind that was tuned.")
@json_option
def command(path: Path, spaces: tuple[Path, ...], device: str | None, as_json: bool) -> None:
    """Check and time the claims of a run or a lookup file again.

    It judges each kernel's ratio to its baseline, changes nothing, and exits 1 if a kernel has
    become slower or wrong.
    """
    from tuner.jobs.reproduce.reproduction import Listener, reproduce

    on_differences = (lambda _: None) if as_json else _print_differences
    listener = Listener(on_differences, _print_progress, warn_in_one_line)
    result = reproduce(expanded(path), device, [expanded(p) for p in spaces], listener)
    (print_json if as_json else _print_claims)(result)
    click.get_current_context().exit(0 if result.ok else 1)


def _print_differences(differences: list["EnvironmentChange"]) -> None:
    click.echo("The environment differs:" if differences else "Nothing recorded differs here.")
    columns = ("what", "claimed", "here")
    print_table(columns, ((d.what, d.claimed, d.here) for d in differences), columns)


def _print_progress(claim: "ClaimResult") -> None:
    if claim.measured:
        line = f"{claim.problem}, {_name(claim.claimed)}: {claim.verdict}"
        click.echo(printable(line), err=True)


def _print_claims(result: "Reproduction") -> None:
    rows = [
        (
            *(c.problem, _name(c.claimed), _name(c.claimed_baseline, is_baseline=True)),
            _ratio(c.claimed_speed_up, c.claimed, c.claimed_baseline),
            _ratio(c.measured_speed_up, c.measured, c.measured_baseline),
            c.verdict,
        )
        for c in result.claims
    ]
    print_table(_COLUMNS, rows, _COLUMNS)
    by_reason = defaultdict(list)
    for claim in (claim for claim in result.claims if claim.reason):
        by_reason[claim.reason].append(claim.problem)
    for reason, titles in by_reason.items():
        about = titles[0] if len(titles) == 1 else f"{len(titles)} claims"
        click.echo(printable(f"{about}: {reason}"))
    counts = Counter(claim.verdict for claim in result.claims)
    tally = ", ".join(f"{verdict}: {count}" for verdict, count in counts.items())
    if not result.ok:
        outcome = "Not reproduced"
    elif counts.keys() <= {"holds", "better"}:
        outcome = "Reproduced"
    else:
        outcome = "No claim failed" if result.comparable else "Nothing was measured"
    click.echo(f"{outcome} ({tally}).")


def _name(reading: "Reading | None", is_baseline: bool = False) -> str:
    if reading is None:
        return "-"
    candidate = reading.candidate
    return "its start" if is_baseline and not candidate.library else candidate.short_name


def _ratio(speed_up: float | None, ours: "Reading | None", baseline: "Reading | None") -> str:
    """With the two times in microseconds, or the two metrics."""
    values = " vs ".join(
        metric_text(reading.value, 5, ",") for reading in (ours, baseline) if reading
    )
    return f"{speed_up:.2f}x ({values})" if speed_up else values or "-"
