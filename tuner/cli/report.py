"""`tune report`."""

from pathlib import Path

import click

from tuner.cli.output import json_option, print_json
from tuner.core.text import expanded


@click.command("report")
@click.argument("run", type=click.Path(path_type=Path))
@json_option
def command(run: Path, as_json: bool) -> None:
    """Rebuild report.md, report.html and trials.csv in the run folder RUN.

    It reads nothing but that folder, and needs no GPU.
    """
    from tuner.jobs.report import report

    written = report(expanded(run).absolute())
    if as_json:
        print_json(written)
    else:
        click.echo(f"{written.markdown}\n{written.html}\n{written.table}")
