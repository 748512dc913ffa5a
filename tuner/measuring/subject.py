"""An attention problem as the search sees it."""

import contextlib
import itertools
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from typing import Any

from tuner.backends.compiler import Binary, CompileError
from tuner.backends.plan import Plan
from tuner.core import limits
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.privacy import excerpt
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.families.family import Family
from tuner.families.user_function import PythonKernel
from tuner.measuring.first_calls import FirstCalls
from tuner.measuring.messages import Built, Called, Loading, Outcome, Setup
from tuner.measuring.supervisor import Supervisor
from tuner.measuring.timing import SUSTAINED_SAMPLE_S
from tuner.operations import operation_of
from tuner.operations.floor import floor_us
from tuner.operations.rotation import has_structured_masks
from tuner.search.subject import Rejected, Sampler, Subject
from tuner.store import digests
from tuner.store.hindrances import Hindrance
from tuner.store.records import Candidate, Trial

_meter_ids = itertools.count()


class AttentionSubject(Subject):
    """Candidates can be built at any time. Call `load` before the first trial."""

    def __init__(
        self, supervisor: Supervisor, problem: Problem, families: Mapping[str, Family]
    ) -> None:
        self._supervisor, self._problem, self._families = supervisor, problem, families
        self._device, self._variant = supervisor.facts.device, problem.variant()
        self._operation = operation_of(problem)
        self._compiled = {
            name: [key for key, parameter in family.parameters.items() if parameter.compiled]
            for name, family in families.items()
        }
        self.name = problem.as_shape()
        self.width = supervisor.builder.jobs
        self.shares_cores = self._device.vendor == "cpu"
        self.overlaps = not self.shares_cores  # the kernel needs the cores that a build would take
        self.built = self._built = supervisor.built[self._variant]
        self.floor_us = floor_us(problem, self._device)

    def load(self, timing: TimingMethod | None = None, structured_masks: bool = False) -> Loading:
        """`timing` is for a comparison with times that were taken in another way than today's."""
        timing = timing or TimingMethod.for_device(self._device)
        structured = structured_masks and has_structured_masks(self._problem)
        setup = Setup(self._problem, self._families, self._operation.baselines, timing, structured)
        loading = self._supervisor.load(setup)
        self.floor_us = floor_us(self._problem, self._device, loading.ceilings)
        return loading

    def hindrances(self) -> list[Hindrance]:
        """What is holding the device back; ask straight after timing."""
        try:
            return self._supervisor.call(
                "hindrances", self._supervisor.ceilings(self._problem.product_element.name)
            )
        except Rejected:
            return []

    def sustained_sample_s(self) -> float:
        try:
            return SUSTAINED_SAMPLE_S if self._supervisor.call("may_be_power_limited") else 0.0
        except Rejected:
            return 0.0

    def is_contended(self) -> bool:
        return self._device.vendor == "cpu" and Hindrance.CPU_BUSY in self.hindrances()

    def threads(self, candidate: Candidate) -> int | None:
        if self._device.vendor != "cpu" or candidate.kernel not in self._families:
            return None
        try:
            return max(launch.threads for launch in self._plan(candidate).launches)
        except Rejected:
            return None

    def build(self, candidate: Candidate) -> Future[Any]:
        if candidate.library:
            return super().build(candidate)
        family = self._families[candidate.kernel]
        if isinstance(family, PythonKernel):
            return self._first_calls(family, candidate.config)
        return self._supervisor.builder.submit(
            family.source(self._variant, candidate.config, self._device)
        )

    def build_key(self, candidate: Candidate) -> Hashable:
        return (candidate.kernel, *(candidate.config[n] for n in self._compiled[candidate.kernel]))

    def fingerprint(self, candidate: Candidate) -> str:
        with contextlib.suppress(Rejected):
            if isinstance(code := self._built_candidate(candidate).code, Binary):
                return digests.fingerprint(candidate.kernel, code, self._plan(candidate))
        return ""

    def trial(self, candidate: Candidate) -> Trial:
        found: dict[str, Any] = {"fingerprint": self.fingerprint(candidate)}
        try:
            built = self._built_candidate(candidate)
            if isinstance(binary := built.code, Binary):
                found |= self._resources(candidate, binary)
                found["binary_digest"] = digests.binary_digest(binary)
                found["plan_digest"] = digests.plan_digest(self._plan(candidate))
                self._supervisor.make_room(binary.digest)
            outcome: Outcome = self._supervisor.call("trial", built)
            found |= vars(outcome)
            if found.pop("wrote_outside"):
                self._supervisor.renew()
            if outcome.time_us is not None:
                self._plausible(outcome.time_us)
        except Rejected as fault:
            found |= {"status": fault.status, "reason": fault.reason, "time_us": None}
            found["output"] = excerpt(fault.log, limits.COMPILER_LOG_CHARACTERS)
        return Trial(problem=self.name, kernel=candidate.kernel, config=candidate.config, **found)

    def sampler(self, candidate: Candidate) -> Sampler:
        meter_id, opened_in = next(_meter_ids), None

        def sample(seconds: float) -> float:
            nonlocal opened_in
            self._supervisor.first_calls.wait()
            if opened_in != self._supervisor.epoch:
                self._supervisor.call("open_meter", meter_id, self._built_candidate(candidate))
                opened_in = self._supervisor.epoch
            return self._plausible(self._supervisor.call("sample", meter_id, seconds))

        return sample

    def _first_calls(self, family: PythonKernel, config: Config) -> Future[float]:
        supervisor = self._supervisor
        with contextlib.suppress(TunerError):  # `load` reports it
            # These are measured before other processes use the device.
            supervisor.ceilings(self._problem.product_element.name)
        calls = FirstCalls(family, config, self._problem, supervisor.facts.name, self._device)
        return supervisor.first_calls.submit(calls)

    def _built_candidate(self, candidate: Candidate) -> Built:
        if library := candidate.library:
            if kernel := self._operation.baseline(candidate.kernel, candidate.config):
                return Built(candidate, kernel)
            raise Rejected("does_not_fit", f"{library.title} has no {candidate.backend} back end")
        try:
            made = self.build(candidate).result()
        except CompileError as error:
            raise Rejected("compile_error", str(error), error.log) from None
        self._built.add(self.build_key(candidate))
        return Built(candidate, made if isinstance(made, Binary) else Called(made))

    def _plan(self, candidate: Candidate) -> Plan:
        family = self._families[candidate.kernel]
        try:
            return family.plan(self._problem, self._variant, candidate.config, self._device)
        except UsageError as error:  # from an expression in a user's space
            raise Rejected("does_not_fit", str(error)) from None

    def _resources(self, candidate: Candidate, binary: Binary) -> dict[str, Any]:
        dynamic = max(launch.shared_bytes for launch in self._plan(candidate).launches)
        if self._device.vendor == "cpu":
            return {}  # a C++ compiler reports none
        shared_bytes = dynamic + binary.resources.static_shared_bytes
        return {"resources": binary.resources, "shared_bytes": shared_bytes}

    def _plausible(self, time_us: float) -> float:
        if time_us <= (self.floor_us or 0.0):
            floor = f"{self.floor_us or 0:.3g} us that the device needs at twice its peak speed"
            raise Rejected("implausible", f"{time_us:.3g} us is below the {floor}")
        return time_us
