"""How the tuning of a whole program ends on the screen."""

from pathlib import Path

import click

from tuner.cli.output import metric_text, print_table, warn
from tuner.cli.streams import printable_lines
from tuner.jobs.program.search import ProgramWinner
from tuner.jobs.tune.tuning import Result
from tuner.store.run import read_run


def close_program(result: Result, as_json: bool) -> None:
    """The build command is the last line, alone, so that it can be copied or piped."""
    (winner,) = result.winners
    assert isinstance(winner, ProgramWinner)
    if not as_json:
        _print_final(result.run, result.lookup)
    if any(line != printable_lines(line) for line in (winner.run, winner.build or "")):
        warn("control characters in these commands are spelt out; --json has the exact commands")
    click.echo(f"Winning run command:\n{winner.run}", err=as_json)
    if winner.build:
        click.echo(f"Winning build command:\n{winner.build}", err=as_json)


def _print_final(folder: Path, lookup: Path | None) -> None:
    run = read_run(folder)
    final = run.finals[-1]
    winner, start = final.at(final.winner), final.at(final.baseline)
    measured = [c for c in final.contenders if c.interval and "twin" not in c.roles]
    rows = []
    for contender in sorted(measured, key=lambda c: c.value, reverse=run.manifest.goal == "max"):
        roles = [name for name, c in (("winner", winner), ("start", start)) if c is contender]
        roles += ["baseline"] * ("unfused" in contender.roles)
        change = (
            (contender.value - start.value) / abs(start.value) if start and start.value else None
        )
        interval = " to ".join(map(metric_text, contender.interval or ()))
        shift = "-" if change is None else f"{change:+.1%}"
        rows.append(
            [", ".join(roles), metric_text(contender.value), interval, shift, str(contender.config)]
        )
    columns = ("", run.manifest.metric_heading, "95% interval", "against start", "config")
    print_table(columns, rows, text=("", "config"))
    passed = sum(trial.status == "ok" for trial in run.trials)
    noise = "" if final.noise is None else f" Noise floor: {final.noise:.1%}."
    verdict = " No config beat the start by more than the noise." if winner is start else ""
    click.echo(f"{len(run.trials)} trials, of which {passed} passed.{noise}{verdict}")
    if lookup:
        click.echo(f"Lookup: {lookup}")
    click.echo(f"Run: {folder}")
    if (report := folder / "report.html").exists():
        click.echo(f"Report: {report}")
