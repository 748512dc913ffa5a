"""A run's records, gathered by what they are about: a shape, or a whole program."""

from collections import defaultdict
from dataclasses import dataclass

from tuner.core.errors import UsageError
from tuner.core.limits import LARGEST_FIGURE, SMALLEST_FIGURE
from tuner.core.problem import Problem
from tuner.core.text import printable
from tuner.report.document import Cell, Code
from tuner.search.statistics import is_gain
from tuner.store.records import Contender, Final, Goal, Role, Trial, rivals_title
from tuner.store.run import Run


@dataclass(frozen=True)
class Tuned:
    """All that a run holds of one shape, or of its whole program."""

    number: int  # from 1, in the workload's order
    problem: Problem | None  # None for a whole program
    group: str
    goal: Goal
    trials: tuple[Trial, ...]
    final: Final  # an empty one if the run ended first
    finished: bool
    rivals: str  # whose kernels the run's baselines are, such as "PyTorch"
    metric_heading: str = "metric"  # of a whole program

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

    def speed_up(self, ours: Contender | None, theirs: Contender | None) -> float | None:
        """Above 1 where ours is better. A metric at or below zero has no such ratio."""
        if self.final.sustained_speedup and ours is self.own and theirs is self.baseline:
            return self.final.sustained_speedup
        if not (ours and theirs and ours.status == theirs.status == "ok"):
            return None
        ours, theirs = self.alike(ours, theirs)
        if min(ours.value, theirs.value) <= 0:
            return None
        return theirs.value / ours.value if self.goal == "min" else ours.value / theirs.value

    def alike(self, ours: Contender, theirs: Contender) -> tuple[Contender, Contender]:
        """The two on samples of one length: long ones if both have those, and otherwise short."""
        if "sustained" in ours.roles and "sustained" in theirs.roles:
            return ours, theirs
        return self.final.on_short_samples(ours), self.final.on_short_samples(theirs)

    def beats(self, ours: Contender, theirs: Contender, noise: float | None = None) -> bool:
        """By the final's own rule, for two that were sampled in the same rounds."""
        floor = (self.final.noise if noise is None else noise) or 0.0
        paired = len(ours.samples) == len(theirs.samples) > 1
        return paired and is_gain(ours.samples, theirs.samples, floor, self.goal)

    def _first(self, role: Role) -> Contender | None:
        return next(iter(self.final.with_role(role)), None)


def subjects(run: Run) -> list[Tuned]:
    """Raises UsageError for a metric that is too large or too small to compute with."""
    trials = defaultdict(list)
    for trial in run.trials:
        _check_metric(trial)
        trials[trial.problem].append(trial)
    finals = {final.problem: final for final in run.finals}
    for final in finals.values():
        for contender in (*final.contenders, *final.neighbours):
            _check_metric(contender, *contender.samples, *(contender.interval or ()))
    rows = {row.problem.as_shape(): row for row in run.manifest.workload}
    rivals = rivals_title(run.finals)
    return [
        Tuned(
            number,
            rows[name].problem if rows else None,
            printable(rows[name].group) if rows else "",  # pandas takes no lone surrogate
            run.manifest.goal,
            tuple(trials[name]),
            finals.get(name, Final(problem=name)),
            name in finals,
            rivals,
            printable(run.manifest.metric_heading),
        )
        for number, name in enumerate(rows or trials | finals, 1)
    ]


def _check_metric(trial: Trial, *more: float) -> None:
    for value in () if trial.metric is None else (trial.metric, *more):
        if value and not SMALLEST_FIGURE < abs(value) < LARGEST_FIGURE:
            raise UsageError(
                f"{trial.problem!r} has a metric of {value:g}, and the limits are "
                f"{SMALLEST_FIGURE} to {LARGEST_FIGURE}; the run is damaged, or needs another unit"
            )
