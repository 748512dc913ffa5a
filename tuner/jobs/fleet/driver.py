"""Gives Ray one task for each problem and model of device, and records what comes back."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.core.workload import Row
from tuner.families.family import Family
from tuner.jobs.fleet.cluster import living_nodes
from tuner.jobs.fleet.family_files import FamilyFiles
from tuner.jobs.fleet.pools import Pool, cause, find_pools
from tuner.jobs.fleet.remote import TrialLog, tune_problem
from tuner.jobs.tune.campaign import Campaign
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.store.records import Ceilings, Final, Trial

# The workload's rows for a device, given its measured speed in each dtype.
RowsFor = Callable[[Request, Device, Callable[[str], Ceilings]], list[Row]]

_RETRIES = 5
_POLL_S = 0.1
_REVIEW_S = 5.0
_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # a cluster does not outlive its head anyway


@dataclass
class _Job:
    pool: Pool
    campaign: Campaign
    problem: Problem
    trials: list[Trial] = field(default_factory=list)


class _MessagesOnly(Progress):
    """Passes on only notes and warnings, since trials of many problems arrive interleaved."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str) -> None:
        self._progress.warn(text)


class FleetDriver:
    """Needs a connection to Ray."""

    def __init__(
        self, request: Request, families: Mapping[str, Family], progress: Progress
    ) -> None:
        self._request, self._families, self._progress = request, families, progress
        self._family_files = FamilyFiles(families)
        self._jobs: list[_Job] = []
        self._running: dict[Any, _Job] = {}
        self._recorded = self._finished = 0
        self._status = ""

    def run(self, rows_for: RowsFor) -> list[Campaign]:
        started = time.monotonic()
        pools = find_pools(self._request, self._family_files, self._progress)
        start_up_s = time.monotonic() - started
        for warning in dict.fromkeys(w for pool in pools for w in pool.survey.facts.warnings):
            self._progress.warn(warning)
        campaigns = [self._campaign(pool, rows_for) for pool in pools]
        trial_log = ray.remote(TrialLog).options(num_cpus=0, resources=_ON_THE_HEAD)
        self._trial_log: Any = trial_log.remote()
        with contextlib.ExitStack() as stack:
            for campaign in campaigns:
                stack.enter_context(campaign.open())
            stack.callback(self._cancel_all)
            for pool, campaign in zip(pools, campaigns, strict=True):
                self._submit(pool, campaign, start_up_s)
            self._collect()
        if missing := len(self._jobs) - self._finished:
            raise TunerError(
                f"{missing} of {len(self._jobs)} problems were not finished. To go on:\n"
                f"  {self._request.command} --resume"
            )
        return campaigns

    def _campaign(self, pool: Pool, rows_for: RowsFor) -> Campaign:
        facts = pool.survey.facts
        rows = rows_for(self._request, facts.device, pool.survey.ceilings.__getitem__)
        return Campaign(self._request, rows, self._families, facts, _MessagesOnly(self._progress))

    def _submit(self, pool: Pool, campaign: Campaign, start_up_s: float) -> None:
        self._progress.run_started(campaign.manifest, campaign.folder, 0, math.inf)
        self._progress.note(f"Problems: {len(campaign.waiting)}. Devices: {pool.cards}.")
        remote = ray.remote(tune_problem).options(max_retries=_RETRIES, **pool.options)
        budget_s, all_shares = campaign.budget_s(), sum(map(campaign.share, campaign.waiting))
        if self._request.budget_s and campaign.waiting:  # each problem starts a worker of its own
            overrun = campaign.overrun(time.monotonic() + budget_s - start_up_s)
            overrun.expect(math.ceil(len(campaign.waiting) / pool.cards) * start_up_s)
        # The longest first, so that the cards finish together.
        for problem in sorted(campaign.waiting, key=campaign.share, reverse=True):
            part = campaign.share(problem) / all_shares
            seconds = part * budget_s
            if self._request.budget_s:  # a budget is wall time, during which all the cards work
                allotted_s = min(pool.cards * part, 1) * (budget_s - start_up_s)
                seconds = max(allotted_s - start_up_s, 0)
            task = campaign.task(problem)
            self._jobs.append(job := _Job(pool, campaign, problem, list(task.earlier)))
            arguments = (
                self._family_files,
                pool.survey.facts,
                seconds,
                self._trial_log,
                len(self._jobs) - 1,
            )
            self._running[remote.remote(replace(task, families={}), *arguments)] = job

    def _collect(self) -> None:
        reviewed = time.monotonic()
        while self._running:
            ended, _ = ray.wait(list(self._running), timeout=_POLL_S)
            self._record_trials()  # a task's trials are all in the log before it ends
            for answer in ended:
                job = self._running.pop(answer)
                try:
                    self._record_final(job, ray.get(answer))
                except RayError as error:
                    self._progress.warn(f"{job.problem} failed: {cause(error)}")
            if time.monotonic() > reviewed + _REVIEW_S:
                self._review()
                reviewed = time.monotonic()

    def _record_trials(self) -> None:
        for index, trial in ray.get(self._trial_log.since.remote(self._recorded)):
            job = self._jobs[index]
            self._recorded += 1
            # A node that Ray has given up for lost may still be at work beside its successor.
            if all(trial.candidate != other.candidate for other in job.trials):
                job.trials.append(trial)
                job.campaign.add_trial(trial)

    def _record_final(self, job: _Job, final: Final) -> None:
        job.campaign.add_final(final)
        self._finished += 1
        self._progress.problem_started(str(job.problem), len(job.trials), tuple(job.trials))
        self._progress.problem_ended(final)

    def _review(self) -> None:
        """Ray would keep a task waiting for ever once all the nodes that suit it are gone."""
        alive = {node.id for node in living_nodes()}
        for answer, job in list(self._running.items()):
            if not any(node.id in alive for node in job.pool.nodes):
                ray.cancel(answer)
                del self._running[answer]
                name = job.pool.survey.facts.device.name
                self._progress.warn(f"{job.problem} failed: no node with {name} is left")
        done = f"{self._finished} of {len(self._jobs)} problems done"
        status = f"{done}; trials: {self._recorded}; nodes alive: {len(alive)}"
        if status != self._status:
            self._progress.note(status)
        self._status = status

    def _cancel_all(self) -> None:
        """Frees the cards after Ctrl-C or an error, even if the connection stays."""
        with contextlib.suppress(RayError):
            for answer in self._running:
                ray.cancel(answer, force=True)
            ray.kill(self._trial_log)
