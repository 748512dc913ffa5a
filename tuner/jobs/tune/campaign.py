"""A workload on one model of device: its tasks, its run folder and its lookup file."""

import contextlib
import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from tuner.core.cores import usable_cores
from tuner.core.errors import TunerError, UsageError
from tuner.core.privacy import Aliases
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.core.workload import Row
from tuner.families.family import Family, of_operation
from tuner.jobs.tune.budget import Overrun
from tuner.jobs.tune.classes import by_value, problem_class
from tuner.jobs.tune.coverage import ALWAYS_TUNED
from tuner.jobs.tune.entries import candidates, entry_of, shipped_entries
from tuner.jobs.tune.hints import Hints
from tuner.jobs.tune.precedence import Precedence
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.publisher import Publisher
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.resume import new_manifest, resumed
from tuner.jobs.tune.sizing import weighted_time
from tuner.jobs.tune.task import Task, Tuning
from tuner.jobs.tune.user_kernels import checked_user_kernels
from tuner.measuring.messages import Facts
from tuner.measuring.supervisor import Supervisor
from tuner.operations import libraries
from tuner.search.effort import (
    START_UP_S,
    class_budget_s,
    covering_budget_s,
    default_budget_s,
    shares,
)
from tuner.store.lookup import Entry, Lookup
from tuner.store.publishing import with_hidden_values
from tuner.store.ragged import sharing_a_key
from tuner.store.records import Candidate, Final, Manifest, SpaceRecord, Trial
from tuner.store.run import RunWriter
from tuner.store.tiers import LookupFile, Tiers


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
        user_kernels = checked_user_kernels(families, rows, device, progress.warn)
        asked = request.asked_families(families)
        self._searched = tuple(
            name
            for name, family in families.items()
            if name in (*user_kernels, *asked)
            and any(not family.refusal(row.problem, device) for row in rows)
        )
        if not self._searched:
            named = of_operation((families[name] for name in asked), rows[0].problem)
            why = "; ".join(f"{f.name}: {f.refusal(rows[0].problem, device)}" for f in named)
            raise UsageError(f"no kernel serves {rows[0].problem} on {device.name} ({why})")
        self._aliases = {name: Aliases(families[name].space.parameters) for name in user_kernels}
        new = self._new_manifest(rows, facts)
        run = resumed(request, new, progress, self._aliases, self._is_known)
        self.manifest, runs = run.manifest, request.folder / "runs"
        self.folder = runs / self.manifest.id
        self._precedence = Precedence(runs, self.manifest, is_resumed=self.manifest.id != new.id)
        self._publisher = Publisher(
            request.folder, device, self._precedence.replaces, progress.warn
        )
        self._precedence.at_start = dict(self._publisher.stored)

        same_model, relatives = shipped_entries(device, self._searched, progress.warn)
        # The user's file takes precedence over a shipped one, so a shipped entry competes too.
        self._entries = {entry.problem: entry for entry in same_model} | self._publisher.stored
        self._hints = Hints(
            ((problem, candidates(entry)[-1]) for problem, entry in self._entries.items()),
            ((entry.problem, candidates(entry)[-1]) for entry in relatives),
        )
        self._problems = {row.problem.as_shape(): row.problem for row in rows}
        self.finals = {
            f.problem: f for f in run.finals if f.problem in self._problems and not f.skipped
        }
        self._earlier: dict[str, list[Trial]] = defaultdict(list)
        for trial in run.trials:
            self._earlier[trial.problem].append(trial)
        portions = shares([weighted_time(row, device) for row in rows])
        self._shares = {row.problem: share for row, share in zip(rows, portions, strict=True)}
        self.waiting = [p for name, p in self._problems.items() if name not in self.finals]
        self._rows = {row.problem: row for row in rows}
        self.is_by_class = request.is_by_class(len(rows))
        self.covers_device = self.is_by_class and request.covers_device
        self._warn_of_absent_kernels()
        for alike in sharing_a_key(self._problems.values()):
            progress.warn(
                f"no call can tell {' from '.join(map(str, alike[:2]))}, since lengths stay on the "
                f"device; each of {len(alike)} such rows is tuned, and the slowest's config serves"
            )

    @property
    def lookup(self) -> Path:
        return self._publisher.path

    def open(self) -> contextlib.AbstractContextManager[RunWriter]:
        """Once it is left, even by an error, the lookup file has the winner of every final."""
        self._writer = RunWriter(self.folder, self.manifest, self._aliases)
        return self._publishing()

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[RunWriter]:
        with self._writer:
            for name, final in self.finals.items():
                hidden = with_hidden_values(final, self._aliases)
                self._precedence.note_earlier(self._problems[name], hidden)
            # An interrupted run may not have stored these winners, or its file may be gone.
            self._publish(*self.finals.values())
            try:
                yield self._writer
            except BaseException:
                with contextlib.suppress(TunerError):  # the first error is the one to report
                    self._publisher.flush()
                raise
            self._publisher.flush()

    def stored(self, problem: Problem) -> Entry | None:
        return self._publisher.stored.get(problem)

    def is_outranked(self, problem: Problem) -> bool:
        """Whether its entry is newer than this run, and was kept in place of the run's winner."""
        return problem in self._precedence.outranked

    def task(self, problem: Problem) -> Task:
        entry = self._entries.get(problem) or self._unsearched_neighbour(problem)
        return Task(
            problem=problem,
            families=self._families,
            searched=self._searched,
            effort=self._request.effort,
            trials=self.trials(problem),
            seed=self._request.seed,
            incumbents=candidates(entry) if entry else (),
            hints=self._hints.of(problem),
            earlier=self.earlier(problem),
            strict_budget=self._request.budget_s is not None,
        )

    def earlier(self, problem: Problem) -> tuple[Trial, ...]:
        """Its trials from before an interruption."""
        return tuple(self._earlier[problem.as_shape()])

    def note_leader(self, problem: Problem, leader: Candidate) -> None:
        """Later problems may start from it before this one's final is over."""
        self._hints.note(problem, leader)

    def waiting_by_value(self) -> list[Problem]:
        rows = map(self._rows.__getitem__, self.waiting)
        return [row.problem for row in by_value(rows, self._device)]

    def may_leave_out(self, problem: Problem) -> bool:
        return self.covers_device and self._rows[problem].group != ALWAYS_TUNED

    def share(self, problem: Problem) -> float:
        """Its part of the budget, where an average problem has 1."""
        return self._shares[problem]

    def trials(self, problem: Problem) -> int:
        return self._request.trials or round(self._request.effort.trials * self._shares[problem])

    def budget_s(self) -> float:
        """For the problems that are waiting. With `--trials` alone there is no limit."""
        request, cores = self._request, usable_cores()
        if request.budget_s is None and request.trials:
            return math.inf
        if self.covers_device:
            return request.budget_s or covering_budget_s(request.effort, cores)
        usual = default_budget_s(request.effort, len(self._shares), cores)
        if self.is_by_class:
            classes = len(set(map(problem_class, self._shares)))
            usual = class_budget_s(request.effort, len(self._shares), classes, cores)
        whole = request.budget_s or usual
        return whole * sum(map(self._shares.__getitem__, self.waiting)) / len(self._shares)

    def deadline(self, started: float) -> float:
        """A slow start-up counts in full against `--budget`, but only in part against a default."""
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

    def run_on(self, supervisor: Supervisor, started: float) -> None:
        """The waiting problems in turn. Time that one leaves or overdraws goes to the rest."""
        deadline, waiting = self.deadline(started), self.waiting
        to_come = sum(self.trials(p) - len(self._earlier[p.as_shape()]) for p in waiting)
        self._progress.run_started(self.manifest, self.folder, to_come, deadline - time.monotonic())
        overrun = self.overrun(deadline)
        shares_left = [*itertools.accumulate(map(self.share, reversed(waiting)))][::-1]
        prepared: dict[Problem, Tuning] = {}

        def prepare_next(position: int, ranking: list[Trial]) -> None:
            if ranking:
                self.note_leader(waiting[position], ranking[0].candidate)
            for problem in waiting[position + 1 : position + 2]:
                prepared[problem] = Tuning(self.task(problem), supervisor)

        for position, problem in enumerate(waiting):
            overrun.review(len(waiting) - position)
            self._progress.problem_started(
                str(problem), self.trials(problem), self.earlier(problem)
            )
            tuning = prepared.pop(problem, None) or Tuning(self.task(problem), supervisor)
            seconds = self.share(problem) / shares_left[position] * (deadline - time.monotonic())
            final = tuning.run(
                self.add_trial,
                seconds=seconds,
                on_baseline=self._progress.baseline_measured,
                on_last_builds=functools.partial(prepare_next, position),
                on_final=self._progress.final_started,
            )
            self.add_final(final)
            if not final.skipped:
                overrun.problem_ended(final.seconds, seconds)
        if waiting:
            overrun.review(0)

    def overrun(self, deadline: float) -> Overrun:
        """A budget that the user has not set is only a plan, so missing it is no warning."""
        if self._request.budget_s:
            return Overrun(self.budget_s(), deadline, self._progress.warn)
        return Overrun(self.budget_s(), deadline, lambda text: self._progress.note(f"Note: {text}"))

    def _publish(self, *finals: Final) -> None:
        entries = []
        for final in finals:
            problem = self._problems[final.problem]
            if own := final.at(final.own):
                self._hints.note(problem, own.candidate)
            hidden = with_hidden_values(final, self._aliases)
            entry = entry_of(hidden, problem, self.manifest, self._families)
            # Where no config passed, a library has beaten nothing, and would hide a nearest entry.
            if entry and (own or problem in self._entries):
                entries.append(entry)
        self._publisher.add(*entries)

    def _is_known(self, candidate: Candidate) -> bool:
        if (family := self._families.get(candidate.kernel)) is None:
            return candidate.library is not None
        config = candidate.config
        return config.keys() == family.parameters.keys() and not family.value_refusal(config)

    def _unsearched_neighbour(self, problem: Problem) -> Entry | None:
        """What serves the problem today as `nearest`, if `--kernel` has left its family out."""
        match = next(self._tiers.matches(problem), None)
        competing = (*libraries(), *self._searched)
        return match.entry if match and match.entry.kernel not in competing else None

    @functools.cached_property
    def _tiers(self) -> Tiers:
        lookup = Lookup(self._device, tuple(self._entries.values()))
        return Tiers([LookupFile(self.lookup, lookup)], self._device)

    def _warn_of_absent_kernels(self) -> None:
        for entry in filter(None, map(self._entries.get, self.waiting)):
            if entry.kernel not in (*libraries(), *self._families):
                self._progress.warn(
                    f"the entry for {entry.problem} will be replaced: its kernel {entry.kernel!r} "
                    "competes only if you pass its --space"
                )

    def _new_manifest(self, rows: list[Row], facts: Facts) -> Manifest:
        request, families = self._request, [self._families[name] for name in self._searched]
        return new_manifest(
            request,
            timing=TimingMethod.for_device(facts.device),
            versions=facts.versions,
            device=facts.device,
            spaces=tuple(
                SpaceRecord(f.name, f.space.path.name, f.space.text, f.source_hash)
                for f in families
            ),
            workload=tuple(rows),
        )
