"""What each parameter does: the best config with only that value changed."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from tuner.core.config import Value
from tuner.report import wording
from tuner.report.document import Block, Cell, Code, Fold, Paragraph, Sentence, Table, table
from tuner.report.result import SHORT
from tuner.report.subjects import Tuned
from tuner.search.statistics import LEAST_GAIN, noise_floor
from tuner.store.records import Contender, Trial

_SHARED = ("nthreads", "occupancy", "nbatch_fa", "tiles", "nstages", "tile_q")
_ROUGH = "\N{DAGGER}"


@dataclass(frozen=True)
class Effect:
    subject: Tuned
    parameter: str
    trial: Trial
    fraction: float | None  # by which the time or the metric changed; None if it has none
    is_noise: bool

    @property
    def is_rough(self) -> bool:
        """Whether it rests on one screening of the search."""
        return not isinstance(self.trial, Contender)

    @property
    def is_worse(self) -> bool:
        return ((self.fraction or 0) > 0) == (self.subject.goal == "min")


def blocks(tuned: list[Tuned]) -> Iterator[Block]:
    changes = [change for subject in tuned for change in _changes(subject)]
    names = dict.fromkeys(name for subject in tuned if subject.own for name in subject.own.config)
    ordered = [*(n for n in _SHARED if n in names), *(n for n in names if n not in _SHARED)]
    measured = [name for name in ordered if any(c.parameter == name for c in changes)]
    if measured:
        yield Paragraph(_legend(tuned, changes))
    for name in measured:
        found = [change for change in changes if change.parameter == name]
        yield Fold(_title(name, found), (_table(name, found),), len(tuned) <= SHORT)
    if unknown := [name for name in ordered if name not in measured]:
        yield Paragraph(("No config was measured that changes only ", *_either(unknown), "."))
    if idle := sorted({name for subject in tuned for name in subject.final.idle_parameters}):
        yield Paragraph(("Neither code nor launch changed with ", *_either(idle), "."))
    if not any(subject.own for subject in tuned):
        yield Paragraph("No config has won, so there is none to vary.")
    elif not names:
        yield Paragraph("Our best kernel has no parameters to vary.")
    elif not any(subject.final.neighbours for subject in tuned):
        yield Paragraph(("A run with ", Code("--full"), " measures the winner's neighbours."))


def _changes(subject: Tuned) -> list[Effect]:
    """Each neighbour once, by its best evidence: its own rounds, the final, or else the search."""
    if (own := subject.own) is None:
        return []
    final, own = subject.final, subject.final.on_short_samples(own)
    finalists = tuple(c for c in final.contenders if "sustained" not in c.roles)
    found = [*_searched(subject, own), *_sampled(subject, own, finalists, final.noise)]
    if twins := [c for c in final.neighbours if c.candidate == own.candidate and c.status == "ok"]:
        centre, twin = twins[0], twins[-1]
        paired = twin is not centre and len(twin.samples) == len(centre.samples) > 1
        noise = noise_floor(centre.samples, twin.samples) if paired else None
        found += _sampled(subject, centre, final.neighbours, noise)
    return list({change.trial.candidate: change for change in found}.values())


def _searched(subject: Tuned, own: Contender) -> Iterator[Effect]:
    centre = next((t for t in subject.trials if t.candidate == own.candidate), None)
    if centre is None or centre.status != "ok":
        return
    noise = _screening_noise(subject)
    for trial in subject.trials:
        if name := _changed(centre, trial):
            fraction = _fraction(trial, centre)
            yield Effect(subject, name, trial, fraction, abs(fraction or 0) <= noise)


def _sampled(
    subject: Tuned, centre: Contender, others: tuple[Contender, ...], noise: float | None
) -> Iterator[Effect]:
    for other in others:
        if (name := _changed(centre, other)) and "twin" not in other.roles:
            differs = subject.beats(other, centre, noise) or subject.beats(centre, other, noise)
            yield Effect(subject, name, other, _fraction(other, centre), not differs)


def _screening_noise(subject: Tuned) -> float:
    """The final's floor, or how far the search misjudged one finalist against another."""
    searched = {t.candidate: t.value for t in subject.trials if t.status == "ok" and t.value > 0}
    finalists = [c for c in subject.final.with_role("best") if c.status == "ok" and c.value > 0]
    drifts = [c.value / searched[c.candidate] for c in finalists if c.candidate in searched]
    misjudged = max(drifts) / min(drifts) - 1 if drifts else 0.0
    return max(misjudged, subject.final.noise or 0.0, LEAST_GAIN)


def _changed(centre: Trial, other: Trial) -> str | None:
    """The one parameter in which they differ."""
    if other.kernel != centre.kernel or other.config.keys() != centre.config.keys():
        return None
    names = [name for name, value in other.config.items() if value != centre.config[name]]
    return names[0] if len(names) == 1 else None


def _fraction(trial: Trial, centre: Trial) -> float | None:
    if trial.status != "ok" or not centre.value:
        return None
    return (trial.value - centre.value) / abs(centre.value)


def _legend(tuned: list[Tuned], changes: list[Effect]) -> str:
    what = "time, so less is better" if tuned[0].problem else tuned[0].metric_heading
    text = (
        f"Each row is our best config with one value changed, and gives the change in {what}. "
        "A difference inside the noise floor is marked (noise). A dash is a value that does not "
        "fit, gives the same code as another, or was not measured."
    )
    if any(change.is_rough for change in changes):
        text += f" A figure marked {_ROUGH} rests on one measurement in the search."
    return text


def _title(name: str, changes: list[Effect]) -> Sentence:
    real = [c for c in changes if c.fraction is not None and not c.is_noise]
    if not any(change.fraction is not None for change in changes):
        return Code(name), ": no other value gave a result"
    if not real:
        return Code(name), ": no difference beyond the noise floor"
    worse = [abs(c.fraction or 0) for c in real if c.is_worse]
    better = [abs(c.fraction or 0) for c in real if not c.is_worse]
    effects = [
        f"{verb} up to {wording.size(max(x))}"
        for verb, x in (("costs", worse), ("gains", better))
        if x
    ]
    return Code(name), f": another value {wording.listed(effects)}"


def _table(name: str, changes: list[Effect]) -> Table:
    subjects = {change.subject.number: change.subject for change in changes}
    owns = {number: subject.own for number, subject in subjects.items() if subject.own}
    cells = [(c.subject.number, c.trial.config[name], _cell(c)) for c in changes]
    cells += [(n, own.config[name], Cell("chosen", tone="strong")) for n, own in owns.items()]
    values = sorted((value for _, value, _ in cells), key=_order)
    long = pd.DataFrame(
        [(number, str(value), cell) for number, value, cell in cells],
        columns=["number", "value", "cell"],
    ).drop_duplicates(["number", "value"], keep="last")
    wide = long.pivot(index="number", columns="value", values="cell").to_dict("index")
    headings = {str(value): _heading(value) for value in values}
    rows = [
        subjects[number].label
        | ({"kernel": Code(own.kernel)} if subjects[number].problem else {})
        | {heading: wide[number][key] for key, heading in headings.items()}
        for number, own in owns.items()
    ]
    return table(rows, ("kernel",))


def _heading(value: Value) -> Code:
    """A string is quoted, so that it is not taken for the heading of another column."""
    return Code(f'"{value}"' if isinstance(value, str) else value)


def _order(value: Value) -> tuple[bool, float, str]:
    return (True, 0, value) if isinstance(value, str) else (False, value, "")


def _cell(change: Effect) -> Cell:
    rough = _ROUGH * change.is_rough
    if change.trial.status != "ok":
        return Cell(wording.failure(change.trial), tone="quiet")
    if change.fraction is None:
        return Cell(wording.amount(change.trial) + rough)
    text = wording.size(change.fraction, "+") + rough
    if change.is_noise:
        return Cell(text, "(noise)", "quiet")
    return Cell(text, tone="bad" if change.is_worse else "good")


def _either(names: list[str]) -> Iterator[str]:
    for position, name in enumerate(names):
        yield "" if position == 0 else " or " if position == len(names) - 1 else ", "
        yield Code(name)
