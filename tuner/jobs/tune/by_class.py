"""Tunes many rows cheaply: one row of each class is searched, and the rest try what won there."""

import functools
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from tuner.core.problem import Problem
from tuner.jobs.tune.campaign import Campaign
from tuner.jobs.tune.classes import problem_class
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.task import Task, Tuning
from tuner.measuring.supervisor import Supervisor
from tuner.search.effort import CLASS_ROW_S, briefly
from tuner.search.subject import Participants
from tuner.store.records import Candidate, Role, Trial

_ROWS_AHEAD = 4  # their compiles run meanwhile, and take about as long as so many rows
_RUNNERS_UP = 3
_FINAL_S = 0.3
_SHORTEST_SEARCH_S = 0.3
_LEAST_CPU_SEARCH = 1.0  # as Effort.least_search; a CPU's search includes its compiles
_COMPILES_PER_CORE_S = 0.6
_MOST_AHEAD = 2.5  # compiles for each core; further proposals wait for results
_PRIOR_ROWS = 2
_LAST_RESORT = "simt"  # it is many times slower than any family that has matrix units


class BriefTuning(Tuning):
    """Tries the known candidates and, for `search_s`, the configs beside the best of those."""

    def __init__(self, task: Task, supervisor: Supervisor, search_s: float) -> None:
        self._search_s, self.searched_s = search_s, 0.0
        device = supervisor.facts.device
        others = [name for name in task.searched if name != _LAST_RESORT]
        if any(not task.families[name].refusal(task.problem, device) for name in others):
            task = replace(task, searched=tuple(others))
        super().__init__(task, supervisor)

    def _list_participants(self) -> Participants:
        known = super()._list_participants()
        spaces = known.spaces if self._search_s else dict.fromkeys(known.spaces, tuple)
        return replace(known, spaces=spaces, outward=True)

    def _most_trials(self) -> int:
        further = math.ceil(self._search_s * self._subject.width * _COMPILES_PER_CORE_S)
        most = self._task.effort.trials
        # Where nothing is built ahead, the time alone can end the search, and no compile is wasted.
        further = most if further and not self._subject.overlaps else min(further, most)
        return len(self._participants.first) + further

    def _build_ahead(self) -> None:
        self._contest.screening.build_ahead(math.ceil(_MOST_AHEAD * self._subject.width))

    def _outside(self, baselines: Mapping[Candidate, Role]) -> dict[Candidate, Role]:
        """Unfused attention is slow and never wins, so it is timed only for want of a rival."""
        outside = super()._outside(baselines)
        return {c: role for c, role in outside.items() if role == "rival"} or outside

    def _search(
        self,
        start: float,
        seconds: float,
        on_trial: Callable[[Trial], None],
        on_last_builds: Callable[[], None],
    ) -> float:
        screening = self._contest.screening
        screening.try_first(on_trial)
        begun, grace_s = time.monotonic(), self._search_s / 2 if self._subject.overlaps else 0.0
        screening.run(begun + self._search_s, on_trial, on_last_builds, grace_s)
        self.searched_s = time.monotonic() - begun if self._search_s else 0.0
        return time.monotonic() + _FINAL_S


class ClassRun:
    """A campaign's waiting rows in turn. Searches get the time that the rows themselves leave."""

    def __init__(self, campaign: Campaign, supervisor: Supervisor, progress: Progress) -> None:
        self._campaign, self._supervisor, self._progress = campaign, supervisor, progress
        self._waiting = waiting = campaign.waiting_by_value()
        self._classes = {problem: problem_class(problem) for problem in waiting}
        ranks: Counter[Hashable] = Counter()
        self._ranks: dict[Problem, int] = {}  # from 1, within its class
        for problem in waiting:
            ranks[self._classes[problem]] += 1
            self._ranks[problem] = ranks[self._classes[problem]]
        claims = (_claim(self._ranks[problem]) for problem in reversed(waiting))
        self._claims_left = [*itertools.accumulate(claims)][::-1]
        self._runners_up: dict[Hashable, list[Candidate]] = defaultdict(list)
        self._screened: set[Hashable] = set()
        self._prepared: dict[Problem, BriefTuning] = {}
        self._rows_s: list[float] = []  # what each took, less its search
        self._deadline = math.inf
        self._is_cpu = supervisor.facts.device.vendor == "cpu"

    def run(self, started: float) -> None:
        campaign, waiting = self._campaign, self._waiting
        self._deadline = deadline = campaign.deadline(started)
        most_trials = sum(map(campaign.trials, waiting))
        left_s = deadline - time.monotonic()
        self._progress.run_started(campaign.manifest, campaign.folder, most_trials, left_s)
        overrun = campaign.overrun(deadline)
        for position, problem in enumerate(waiting):
            if campaign.may_leave_out(problem) and time.monotonic() + self._row_s() > deadline:
                self._progress.note(
                    f"The time is spent, and {len(waiting) - position} less common problems are "
                    "left; the same command with --resume goes on with them."
                )
                return
            self._tune(position)
            if not campaign.covers_device:
                overrun.expect((len(waiting) - position - 1) * min(self._rows_s, default=0.0))

    def _tune(self, position: int) -> None:
        campaign, progress, problem = self._campaign, self._progress, self._waiting[position]
        self._prepare(position)
        tuning = self._prepared.pop(problem)
        progress.problem_started(str(problem), tuning.most_trials, campaign.earlier(problem))
        final = tuning.run(
            campaign.add_trial,
            on_baseline=progress.baseline_measured,
            on_last_builds=functools.partial(self._note_ranking, position),
            on_final=progress.final_started,
        )
        campaign.add_final(final)
        self._screened.add(self._classes[problem])
        # The first row also pays for loading libraries and for compiles that nothing overlapped.
        if position and not final.skipped:
            self._rows_s.append(final.seconds - tuning.searched_s)

    def _note_ranking(self, position: int, ranking: list[Trial]) -> None:
        problem = self._waiting[position]
        self._screened.add(self._classes[problem])
        if ranking:
            self._campaign.note_leader(problem, ranking[0].candidate)
        if self._ranks[problem] == 1:
            self._runners_up[self._classes[problem]] = [t.candidate for t in ranking[:_RUNNERS_UP]]
        self._prepare(position + 1)

    def _prepare(self, position: int) -> None:
        """Starts the next rows' compiles, but for those that wait for their class's search."""
        ahead = 1 if self._is_cpu else _ROWS_AHEAD
        for problem in self._waiting[position : position + ahead]:
            kind = self._classes[problem]
            is_ready = self._ranks[problem] == 1 or kind in self._screened
            if is_ready and problem not in self._prepared:
                task = self._campaign.task(problem)
                effort = briefly(task.effort, self._campaign.covers_device)
                task = replace(task, effort=effort, hints=(*task.hints, *self._runners_up[kind]))
                search_s = self._search_s(task, position)
                self._prepared[problem] = BriefTuning(task, self._supervisor, search_s)

    def _search_s(self, task: Task, position: int) -> float:
        """Its part of the time that the rows from `position` on leave."""
        row_s = self._row_s()
        spare_s = self._deadline - time.monotonic() - (len(self._waiting) - position) * row_s
        rank = self._ranks[task.problem]
        seconds = spare_s * _claim(rank) / self._claims_left[position]
        if rank == 1 and (self._campaign.covers_device or not task.strict_budget):
            least = _LEAST_CPU_SEARCH if self._is_cpu else task.effort.least_search
            return max(seconds, least * row_s)
        return seconds if seconds >= _SHORTEST_SEARCH_S else 0.0

    def _row_s(self) -> float:
        return (sum(self._rows_s) + _PRIOR_ROWS * CLASS_ROW_S) / (len(self._rows_s) + _PRIOR_ROWS)


def _claim(rank: int) -> float:
    """A row's weight in sharing out the time for searches, by its rank within its class."""
    return 1 / rank**3
