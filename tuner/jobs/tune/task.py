"""Tuning one problem on one device: a unit of work that can be pickled and run anywhere."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.families.family import Family, Refusal, likeliest_first, of_operation
from tuner.measuring.subject import AttentionSubject
from tuner.measuring.supervisor import Supervisor
from tuner.operations import operation_of
from tuner.operations.rotation import has_structured_masks
from tuner.search.contest import Contest
from tuner.search.effort import Effort
from tuner.search.subject import Participants
from tuner.store.records import Candidate, Contender, Final, Role, Trial

_NOISY = 0.05
_LEAST_SHARE = 0.7  # of a problem's time, for its search and its final
_GRACE = 0.5  # of a search's time, for the builds that are under way at its end


@dataclass(frozen=True, kw_only=True)
class Task:
    problem: Problem
    families: Mapping[str, Family]  # all that a candidate may name
    searched: tuple[str, ...]  # those whose spaces are searched, in the order of preference
    effort: Effort
    trials: int
    seed: int
    incumbents: tuple[Candidate, ...] = ()  # the lookup entry's choice, and then its own best
    hints: tuple[Candidate, ...] = ()  # winners on similar problems, the nearest first
    earlier: tuple[Trial, ...] = ()  # of an interrupted run
    strict_budget: bool = False  # the user set the budget, so late builds may not extend it


class Tuning:
    """A task on a device. On a GPU its first compiles start at once, so make it ahead of time."""

    def __init__(self, task: Task, supervisor: Supervisor) -> None:
        self._task, self._supervisor = task, supervisor
        self._subject = AttentionSubject(supervisor, task.problem, task.families)
        self._participants = self._list_participants()
        self.most_trials = self._most_trials()
        self._contest = Contest(
            self._subject,
            self._participants,
            task.effort,
            trials=self.most_trials,
            seed=task.seed,
            earlier=task.earlier,
        )
        if self._subject.overlaps and self._participants.spaces:
            self._build_ahead()

    def run(
        self,
        on_trial: Callable[[Trial], None],
        seconds: float = math.inf,
        on_baseline: Callable[[Contender | None], None] = lambda _: None,
        on_last_builds: Callable[[list[Trial]], None] = lambda _: None,
        on_final: Callable[[], None] = lambda: None,
    ) -> Final:
        """`on_last_builds` gets the ranking so far, as soon as the compilers are free for more."""
        start, screening = time.monotonic(), self._contest.screening
        skipped = functools.partial(Final, problem=self._subject.name)
        if not self._participants.spaces:
            return skipped(skipped=_refusals(self._task, self._supervisor.facts.device))
        try:
            loading = self._subject.load(structured_masks=True)
        except TunerError as error:
            return skipped(skipped=str(error))
        if loading.refusal:
            return skipped(skipped=loading.refusal)

        on_baseline(self._contest.measure_outside(self._outside(loading.baselines)))
        final_ends = self._search(
            start, seconds, on_trial, lambda: on_last_builds(screening.ranking())
        )
        on_final()
        final = self._with_conditions(self._contest.decide(final_ends))
        return replace(
            final,
            ceilings=loading.ceilings,
            structured_masks=has_structured_masks(self._task.problem) or None,
            seconds=round(time.monotonic() - start, 3),
        )

    def _list_participants(self) -> Participants:
        return _participants_of(self._task, self._supervisor.facts.device)

    def _most_trials(self) -> int:
        return self._task.trials

    def _build_ahead(self) -> None:
        self._contest.screening.build_ahead()

    def _outside(self, baselines: Mapping[Candidate, Role]) -> dict[Candidate, Role]:
        """An incumbent that can no longer run here is still a rival, and fails as one."""
        return {**baselines, **{c: "rival" for c in self._participants.incumbents if c.library}}

    def _search(
        self,
        start: float,
        seconds: float,
        on_trial: Callable[[Trial], None],
        on_last_builds: Callable[[], None],
    ) -> float:
        """Returns when the final should end."""
        # A slow set-up, as on a worker's first problem, must not leave this one without a search.
        seconds = max(seconds, time.monotonic() - start + _LEAST_SHARE * seconds)
        search_s, grace_s, least_final_s = phases_s(self._task, start + seconds - time.monotonic())
        grace_s = grace_s if self._subject.overlaps else 0.0
        self._contest.screening.run(time.monotonic() + search_s, on_trial, on_last_builds, grace_s)
        return max(start + seconds, time.monotonic() + least_final_s)

    def _with_conditions(self, final: Final) -> Final:
        hindrances = (*self._supervisor.facts.hindrances, *self._subject.hindrances())
        notes = [hindrance.note for hindrance in hindrances]
        if final.noise and final.noise > _NOISY:
            notes.append(
                f"timings were noisy, so gains under {final.noise:.0%} went unseen; "
                "tune again on an idle device"
            )
        if final.noisy:
            notes.append("the winner is a cautious choice, and its entry is marked as noisy")
        return replace(final, hindrances=hindrances, notes=tuple(notes))


def phases_s(task: Task, seconds: float) -> tuple[float, float, float]:
    """The search's time, the most that late builds may add to it, and the least for the final."""
    search_s = seconds * (1 - task.effort.final_share)
    half_final_s = seconds * task.effort.final_share / 2
    return search_s, half_final_s if task.strict_budget else _GRACE * search_s, half_final_s


def _participants_of(task: Task, device: Device) -> Participants:
    problem, variant = task.problem, task.problem.variant()
    searched = likeliest_first((task.families[name] for name in task.searched), problem)
    serving = [family for family in searched if not family.refusal(problem, device)]
    starts = [
        [Candidate(family.name, config) for config in family.starts(problem, variant, device)]
        for family in serving
    ]
    starts = [points for points in starts if points]
    kernels = [points[0].kernel for points in starts]
    incumbents = [found for c in task.incumbents if (found := _usable(c, task, device))]
    hints = [found for c in task.hints if (found := _usable(c, task, device))]
    # Each family's default goes before any family's second start.
    first = [*incumbents, *hints[:1], *(points[0] for points in starts), *hints[1:]]
    first += [point for points in starts for point in points[1:]]
    return Participants(
        spaces={
            name: functools.partial(task.families[name].configs, problem, variant, device)
            for name in kernels
        },
        first=list(dict.fromkeys(c for c in first if c.kernel in kernels)),
        default=starts[0][0] if starts else None,
        incumbents=incumbents,
    )


def _usable(candidate: Candidate, task: Task, device: Device) -> Candidate | None:
    """A config from a file or from another problem, made complete, if it can run here."""
    if baseline := operation_of(task.problem).baseline(candidate.kernel, candidate.config):
        return candidate if baseline.fused else None
    if (family := task.families.get(candidate.kernel)) is None:
        return None
    config = family.resolve(candidate.config, task.problem, device)
    return None if isinstance(config, Refusal) else Candidate(candidate.kernel, config)


def _refusals(task: Task, device: Device) -> str:
    families = of_operation((task.families[name] for name in task.searched), task.problem)
    reasons = {family.name: family.refusal(task.problem, device) for family in families}
    listed = "; ".join(f"{name}: {why or 'no config fits'}" for name, why in reasons.items())
    return f"no kernel serves it ({listed})"
