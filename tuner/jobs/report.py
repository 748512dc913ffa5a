"""Writes a run's report.md, report.html and trials.csv from its folder alone."""

import contextlib
import importlib
import shlex
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import Warn
from tuner.store.files import replace_atomically, writing
from tuner.store.run import TABLE, read_run, trials_csv


@dataclass(frozen=True)
class Report:
    markdown: Path
    html: Path
    table: Path


def report(folder: Path) -> Report:
    """The plainest file comes first, so that a fault in the plots costs only the HTML."""
    run = read_run(folder)
    written = Report(folder / "report.md", folder / "report.html", folder / TABLE)
    _write(written.table, trials_csv(run.trials))

    from tuner.report.markdown import markdown
    from tuner.report.outline import outline
    from tuner.report.subjects import subjects

    tuned = subjects(run)
    document = outline(run.manifest, tuned)
    _write(written.markdown, markdown(document))

    from tuner.report.page import page
    from tuner.report.plots import figures

    _write(written.html, page(document, figures(tuned)))
    return written


def warm_up() -> None:
    """Loads pandas and Matplotlib, for a run that has to wait for its worker anyway."""
    with contextlib.suppress(Exception):  # `finish` will say what is wrong
        importlib.import_module("tuner.report.plots")


def finish(folder: Path, warn: Warn) -> None:
    """Ends a run with its report. The results are on disk by now, and nothing here fails them."""
    try:
        report(folder)
    except Exception as error:
        warn(
            f"the report could not be made ({type(error).__name__}: {error}); the results are "
            f"saved, and `python -m tuner report {shlex.quote(str(folder))}` tries again"
        )


def _write(path: Path, text: str) -> None:
    with writing(path):
        replace_atomically(path, text.encode(errors="backslashreplace"))
