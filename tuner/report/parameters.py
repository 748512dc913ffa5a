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
    effects = [effect for subject in tuned for effect in _effects(subject)]
    names = dict.fromkeys(name for subject in tuned if subject.own for name in subject.own.config)
    ordered = [*(n for n in _SHARED if n in names), *(n for n in names if n not in _SHARED)]
    measured = [name for name in ordered if any(e.parameter == name for e in effects)]
    if measured:
        yield Paragraph(_legend(tuned, effects))
    for name in measured:
        found = [effect for effect in effects if effect.parameter == name]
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


def _effects(subject: Tuned) -> list[Effect]:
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
    return list({effect.trial.candidate: effect for effect in found}.values())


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


def _legend(tuned: list[Tuned], effects: list[Effect]) -> str:
    what = "time, so less is better" if tuned[0].problem else tuned[0].metric_heading
    text = (
        f"Each row is our best config with one value changed, and gives the change in {what}. "
        "A difference inside the noise floor is marked (noise). A dash is a value that does not "
        "fit, gives the same code as another, or was not measured."
    )
    if any(effect.is_rough for effect in effects):
        text += f" A figure marked {_ROUGH} rests on one measurement in the search."
    return text


def _title(name: str, effects: list[Effect]) -> Sentence:
    real = [e for e in effects if e.fraction is not None and not e.is_noise]
    if not any(effect.fraction is not None for effect in effects):
        return Code(name), ": no other value gave a result"
    if not real:
        return Code(name), ": no difference beyond the noise floor"
    worse = [abs(e.fraction or 0) for e in real if e.is_worse]
    better = [abs(e.fraction or 0) for e in real if not e.is_worse]
    phrases = [
        f"{verb} up to {wording.size(max(x))}"
        for verb, x in (("costs", worse), ("gains", better))
        if x
    ]
    return Code(name), f": another value {wording.listed(phrases)}"


def _table(name: str, effects: list[Effect]) -> Table:
    subjects = {effect.subject.number: effect.subject for effect in effects}
    owns = {number: subject.own for number, subject in subjects.items() if subject.own}
    cells = [(e.subject.number, e.trial.config[name], _cell(e)) for e in effects]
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


def _cell(effect: Effect) -> Cell:
    rough = _ROUGH * effect.is_rough
    if effect.trial.status != "ok":
        return Cell(wording.failure(effect.trial), tone="quiet")
    if effect.fraction is None:
        return Cell(wording.amount(effect.trial) + rough)
    text = wording.size(effect.fraction, "+") + rough
    if effect.is_noise:
        return Cell(text, "(noise)", "quiet")
    return Cell(text, tone="bad" if effect.is_worse else "good")


def _either(names: list[str]) -> Iterator[str]:
    for position, name in enumerate(names):
        yield "" if position == 0 else " or " if position == len(names) - 1 else ", "
        yield Code(name)
