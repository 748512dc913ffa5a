"""A workload on one model of device: its tasks, its run folder and its lookup file."""

import functools
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping

from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.workload import Row
from tuner.families.family import Family
from tuner.jobs.measuring.messages import Facts
from tuner.jobs.measuring.rig import Rig
from tuner.jobs.tune.entries import choices, entry_of, hints, shipped_entries, still_holds
from tuner.jobs.tune.guests import welcomed
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.resume import new_manifest, resumed
from tuner.jobs.tune.sizing import load
from tuner.jobs.tune.task import Task, Tuning
from tuner.search.effort import START_UP_S, default_budget_s, shares
from tuner.store.lookup import Entry, lookup_path, read_lookup, store_entries
from tuner.store.records import TORCH, Final, Manifest, SpaceRecord, Trial
from tuner.store.run import RunWriter
from tuner.store.tiers import kind, size_distance


class Campaign:
    """Reads and checks all that a run starts from, and writes nothing until `open`."""

    def __init__(
        self,
        request: Request,
        rows: list[Row],
        families: Mapping[str, Family],
        facts: Facts,
        progress: Progress,
    ) -> None:
        self._request, self._families, self._progress = request, families, progress
        self._device = device = facts.device
        guests = welcomed(families, rows, device, progress.warn)
        self._searched = tuple(
            name
            for name, family in families.items()
            if name in (*guests, *(request.kernels or families))
            and any(not family.refusal(row.problem, device) for row in rows)
        )
        if not self._searched:
            asked = request.kernels or families
            why = "; ".join(f"{n}: {families[n].refusal(rows[0].problem, device)}" for n in asked)
            raise UsageError(f"no kernel serves {rows[0].problem} on {device.name} ({why})")
        self.lookup = lookup_path(request.folder, device)
        same_model, relatives = shipped_entries(device, self._searched, progress.warn)
        # Ours would hide a shipped entry from the runtime, so that one has to be beaten too.
        self._entries = {entry.problem: entry for entry in same_model} | self._stored()
        self._relatives = [(entry.problem, choices(entry)[-1]) for entry in relatives]
        self._leaders = {p: choices(entry)[-1] for p, entry in self._entries.items()}
        self.manifest = self._new_manifest(rows, facts)
        self.finals: dict[str, Final] = {}
        self._earlier: dict[str, list[Trial]] = defaultdict(list)
        self._resume()
        self.folder = request.folder / "runs" / self.manifest.id
        portions = shares([load(row, device) for row in rows])
        self._shares = {row.problem: share for row, share in zip(rows, portions, strict=True)}
        self.waiting = [row.problem for row in rows if row.problem.as_shape() not in self.finals]
        self._warn_of_absent_kernels()

    def open(self) -> RunWriter:
        self._writer = RunWriter(self.folder, self.manifest)
        if self.finals:  # a kill may have come between the last final and its entry
            self._publish(list(self.finals.values())[-1])
        return self._writer

    def task(self, problem: Problem) -> Task:
        entry = self._entries.get(problem) or self._unsearched_neighbour(problem)
        return Task(
            problem=problem,
            families=self._families,
            searched=self._searched,
            effort=self._request.effort,
            trials=self.trials(problem),
            seed=self._request.seed,
            incumbents=choices(entry) if entry else (),
            hints=hints(problem, [*self._leaders.items(), *self._relatives]),
            earlier=tuple(self._earlier[problem.as_shape()]),
            punctual=self._request.budget_s is not None,
        )

    def share(self, problem: Problem) -> float:
        """Of the budget; an average problem has 1."""
        return self._shares[problem]

    def trials(self, problem: Problem) -> int:
        return self._request.trials or round(self._request.effort.trials * self._shares[problem])

    def budget_s(self) -> float:
        """For the problems that are waiting. With `--trials` alone there is no limit."""
        request, cores = self._request, len(os.sched_getaffinity(0))
        if request.budget_s is None and request.trials:
            return math.inf
        whole = request.budget_s or default_budget_s(request.effort, len(self._shares), cores)
        return whole * sum(map(self._shares.__getitem__, self.waiting)) / len(self._shares)

    def deadline(self, started: float) -> float:
        """Only the user's own budget pays for all of a slow start-up, as from a cold disk."""
        if self._request.budget_s is None:
            started = max(started, time.monotonic() - START_UP_S)
        return started + self.budget_s()

    def add_trial(self, trial: Trial) -> None:
        self._writer.add_trial(trial)
        self._progress.trial_ended(trial)

    def add_final(self, final: Final) -> None:
        self._writer.add_final(final)
        self.finals[final.problem] = final
        self._publish(final)
        self._progress.problem_ended(final)

    def run_on(self, rig: Rig, started: float) -> None:
        """The waiting problems in turn. Time that one leaves or overdraws goes to the rest."""
        deadline, waiting = self.deadline(started), list(self.waiting)
        to_come = sum(self.trials(p) - len(self._earlier[p.as_shape()]) for p in waiting)
        self._progress.run_started(self.manifest, self.folder, to_come, deadline - time.monotonic())
        prepared: dict[Problem, Tuning] = {}

        def prepare_next(problem: Problem, ranking: list[Trial]) -> None:
            if ranking:
                self._leaders[problem] = ranking[0].candidate
            prepared.update({p: Tuning(self.task(p), rig) for p in waiting[:1]})

        while waiting:
            part = self._shares[waiting[0]] / sum(map(self._shares.__getitem__, waiting))
            problem = waiting.pop(0)
            earlier = tuple(self._earlier[problem.as_shape()])
            self._progress.problem_started(str(problem), self.trials(problem), earlier)
            tuning = prepared.pop(problem, None) or Tuning(self.task(problem), rig)
            final = tuning.run(
                self.add_trial,
                seconds=part * (deadline - time.monotonic()),
                on_baseline=self._progress.baseline_measured,
                on_last_builds=functools.partial(prepare_next, problem),
                on_final=self._progress.final_started,
            )
            self.add_final(final)

    def _publish(self, final: Final) -> None:
        problem = next(p for p in self._shares if p.as_shape() == final.problem)
        self._note_leader(problem, final)
        entry = entry_of(final, problem, self.manifest, self._families)
        # Where no config passed, PyTorch has beaten nothing, and would only hide a nearest entry.
        if entry is None or (final.own is None and problem not in self._entries):
            return
        if not still_holds(self._stored().get(problem), entry):
            self.lookup = store_entries(self._request.folder, self._device, [entry])

    def _stored(self) -> dict[Problem, Entry]:
        self.lookup = lookup_path(self._request.folder, self._device)
        entries = read_lookup(self.lookup).entries if self.lookup.exists() else ()
        return {entry.problem: entry for entry in entries}

    def _unsearched_neighbour(self, problem: Problem) -> Entry | None:
        """What serves the problem today as `nearest`, if `--kernel` has left its family out."""
        akin = [other for other in self._entries if kind(other) == kind(problem)]
        nearest = min(akin, key=lambda other: size_distance(problem, other), default=None)
        if nearest is None or size_distance(problem, nearest) == math.inf:
            return None
        entry = self._entries[nearest]
        return None if entry.kernel in (TORCH, *self._searched) else entry

    def _warn_of_absent_kernels(self) -> None:
        for entry in filter(None, map(self._entries.get, self.waiting)):
            if entry.kernel not in (TORCH, *self._families):
                self._progress.warn(
                    f"the entry for {entry.problem} will be replaced: its kernel {entry.kernel!r} "
                    "competes only if you pass its --space"
                )

    def _new_manifest(self, rows: list[Row], facts: Facts) -> Manifest:
        request, families = self._request, [self._families[name] for name in self._searched]
        return new_manifest(
            request,
            versions=facts.versions,
            device=facts.device,
            spaces=tuple(
                SpaceRecord(f.name, f.space.path.name, f.space.text, f.source_hash)
                for f in families
            ),
            workload=tuple(rows),
        )

    def _resume(self) -> None:
        run = resumed(self._request, self.manifest, self._progress)
        self.manifest = run.manifest
        self.finals = {final.problem: final for final in run.finals if not final.skipped}
        for trial in run.trials:
            self._earlier[trial.problem].append(trial)
        for row in self.manifest.workload:
            if final := self.finals.get(row.problem.as_shape()):
                self._note_leader(row.problem, final)

    def _note_leader(self, problem: Problem, final: Final) -> None:
        if own := final.at(final.own):
            self._leaders[problem] = own.candidate
