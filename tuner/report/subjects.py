"""A run's records, gathered by what they are about: a shape, or a whole program."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.report.document import Cell, Code
from tuner.search.statistics import is_gain
from tuner.store.records import Contender, Final, Goal, Role, Trial
from tuner.store.run import Run

_SANE = (1e-30, 1e30)  # ratios and squares of such figures stay finite


@dataclass(frozen=True)
class Tuned:
    number: int  # from 1, in the workload's order
    problem: Problem | None  # None for a whole program
    group: str
    goal: Goal
    trials: tuple[Trial, ...]
    final: Final  # an empty one if the run ended first
    finished: bool

    @property
    def title(self) -> str:
        return str(self.problem) if self.problem else Code(self.final.problem)

    @property
    def label(self) -> dict[str, Cell | str]:
        """The first cells of its row in any table."""
        if self.problem is None:
            return {}
        return {"#": Cell(str(self.number), tone="quiet"), "shape": self.title}

    @property
    def winner(self) -> Contender | None:
        return self.final.at(self.final.winner)

    @property
    def own(self) -> Contender | None:
        return self.final.at(self.final.own)

    @property
    def baseline(self) -> Contender | None:
        return self.final.at(self.final.baseline)

    @property
    def default(self) -> Contender | None:
        return self._first("default")

    @property
    def unfused(self) -> Contender | None:
        return self._first("unfused")

    def speed_up(self, ours: Trial | None, theirs: Trial | None) -> float | None:
        """Above 1 where ours is better. A metric at or below zero has no such ratio."""
        if not (ours and theirs and ours.status == theirs.status == "ok"):
            return None
        if min(ours.value, theirs.value) <= 0:
            return None
        return theirs.value / ours.value if self.goal == "min" else ours.value / theirs.value

    def beats(self, ours: Contender, theirs: Contender, noise: float | None = None) -> bool:
        """By the final's own rule, for two that were sampled in the same rounds."""
        floor = (self.final.noise if noise is None else noise) or 0.0
        paired = len(ours.samples) == len(theirs.samples) > 1
        return paired and is_gain(ours.samples, theirs.samples, floor, self.goal)

    def _first(self, role: Role) -> Contender | None:
        return next(iter(self.final.with_role(role)), None)


def subjects(run: Run) -> list[Tuned]:
    """Raises UsageError for records that no run can have written."""
    trials = defaultdict(list)
    for trial in run.trials:
        _check_trial(trial)
        trials[trial.problem].append(trial)
    finals = {final.problem: final for final in run.finals}
    for final in finals.values():
        _check_final(final)
    rows = {row.problem.as_shape(): row for row in run.manifest.workload}
    return [
        Tuned(
            number,
            rows[name].problem if rows else None,
            rows[name].group if rows else "",
            run.manifest.goal,
            tuple(trials[name]),
            finals.get(name, Final(problem=name)),
            name in finals,
        )
        for number, name in enumerate(rows or trials | finals, 1)
    ]


def _check_final(final: Final) -> None:
    for contender in (*final.contenders, *final.neighbours):
        _check_trial(contender)
        _require(all(map(_is_sane, (*contender.samples, *(contender.interval or ())))), final)
    for position in (final.winner, final.own, final.baseline):
        _require(position is None or final.contenders[position].status == "ok", final)
    speeds = vars(final.ceilings).values() if final.ceilings else ()
    _require(all(_is_sane(speed) and speed > 0 for speed in speeds), final)
    _require(_is_sane(final.seconds) and _is_sane(final.noise or 0), final)
    _require(0 <= (final.sustained_speedup or 0) < _SANE[1], final)


def _check_trial(trial: Trial) -> None:
    if trial.status == "ok":
        _require(_is_sane(trial.value) and (trial.metric is not None or trial.value > 0), trial)


def _is_sane(value: float) -> bool:
    return value == 0 or (math.isfinite(value) and _SANE[0] < abs(value) < _SANE[1])


def _require(condition: bool, record: Trial | Final) -> None:
    if not condition:
        raise UsageError(f"the run is damaged: a record of {record.problem!r} cannot be right")
