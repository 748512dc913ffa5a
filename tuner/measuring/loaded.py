"""One problem on the device: its tensors and references, and the kernels being tried on them."""

import functools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tuner.backends.backend import Backend
from tuner.backends.compiler import Binary
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.families.user_function import PythonKernel
from tuner.jit.cases import Case, awkward_cases, real_cases
from tuner.jit.check import Verdict, awkward_cases_for, check, remember_pass
from tuner.jit.function import FunctionKernel
from tuner.jit.kernel import Attend, Kernel
from tuner.jit.rotation import Rotation
from tuner.measuring.first_calls import share_jit_caches
from tuner.measuring.messages import Built, Called, Outcome, Setup
from tuner.measuring.probes import eager_timer, extra_bytes
from tuner.measuring.timing import AnchoredTimer, Meter, Watchdog
from tuner.operations.cost import expected_us, flops, tensor_bytes, written_bytes
from tuner.operations.inputs import Inputs
from tuner.operations.outside import OutsideKernel
from tuner.operations.rotation import MASKS_IN_TURN, has_structured_masks, set_count
from tuner.store.records import Candidate, Ceilings, Role

_LEAST_PATIENCE_S = 4.0
_SLOWEST_KERNEL = 1500  # times the best possible time, as for scalar code that spills
_LIBRARY_PATIENCE_S = 120.0  # cuDNN compiles a kernel at its first call
_LAUNCHER_BUILD_S = 1.0
_GRAPH_US = 250.0  # long enough to hide the gap between two replays
_MOST_GRAPH_CALLS = 32
_HOPELESS = 3.0  # a kernel this many times slower than the best is timed by one eager call
_LAUNCH_US = 200.0  # what a call timed by the wall clock may have on top of its kernel
_GRAPHED_SCORES_BYTES = 2**26  # a graph's memory is held until the problem ends
_MOST_SLOW_UNFUSED_FLOPS = 4e9  # a CPU's plain 16-bit products can take seconds for so many
_REFERENCE_BYTES = 600_000_000
_NOT_CAPTURED = (
    "its output is wrong when it is timed, which on a GPU replays a graph; "
    "launch everything on PyTorch's current stream"
)


class NotEnoughMemory(Exception):
    def __init__(self, need_bytes: int, free_bytes: int) -> None:
        need, free = (f"{n / 1e9:,.{0 if n > 1e11 else 2}f} GB" for n in (need_bytes, free_bytes))
        super().__init__(f"out of memory: it needs {need}, and {free} are free")


def need_bytes(problem: Problem, backend: Backend) -> int:
    """The rotating inputs, a copy of one set, the check's outputs and a step of the reference."""
    rows = problem.batch * problem.heads * problem.q_len
    outputs = 3 * written_bytes(problem)
    inputs = (set_count(problem, backend.device) + 1) * tensor_bytes(problem)
    reference = min(_REFERENCE_BYTES, 64 * rows * problem.kv_len + 8 * tensor_bytes(problem))
    masks = 2 * MASKS_IN_TURN * math.prod(problem.mask_sizes) * problem.variant().mask_bytes
    return inputs + outputs + reference + (masks if has_structured_masks(problem) else 0)


def baselines_for(inputs: Inputs, kernels: Iterable[OutsideKernel]) -> dict[Candidate, Role]:
    """Those worth timing. Beside a rival, unfused attention is only for the report."""
    problem = inputs.problem
    # Binding an unfused kernel can exhaust the memory, which is left for its trial to find.
    able = [k for k in kernels if (k.bind(inputs) if k.fused else k.has_features_of(problem))]
    is_slow = not (inputs.query.is_cuda or problem.element.is_wide)
    if is_slow and flops(problem) > _MOST_SLOW_UNFUSED_FLOPS:
        able = [kernel for kernel in able if kernel.fused] or able
    return {Candidate(k.name, k.config): "rival" if k.fused else "unfused" for k in able}


class LoadedProblem:
    def __init__(
        self,
        backend: Backend,
        setup: Setup,
        ceilings: Ceilings,
        awkward_verdicts: dict[object, Verdict],
    ) -> None:
        start, problem = time.monotonic(), setup.problem
        self._backend, self._problem, self._families = backend, problem, setup.families
        self._timing = setup.timing
        self._awkward_verdicts = awkward_verdicts  # these do not depend on the problem's sizes
        self._rotation = Rotation(problem, backend)
        self.inputs = self._rotation.sets[0]
        self._real = [*real_cases(self.inputs)]
        for name, inputs in (self._rotation.structure_masks() if setup.structured else {}).items():
            self._real.append(Case(f"the timed shape with {name}", inputs, twin=self._real[0]))
        awkward_cases(self.inputs.variant, backend.torch_device)  # made now, outside any deadline
        self.baselines = baselines_for(self.inputs, setup.baselines)
        self._anchored = AnchoredTimer()
        self.least_us = expected_us(problem, ceilings.flops_per_second, ceilings.bytes_per_second)
        calls = (
            min(_GRAPH_US / self.least_us, _MOST_GRAPH_CALLS) if self.inputs.query.is_cuda else 1
        )
        self._passes = max(1, round(calls / len(self._rotation.sets)))
        # A slow set-up means a slow or overloaded machine, where kernels get longer deadlines.
        patience_s = max(_LEAST_PATIENCE_S, min(2 * (time.monotonic() - start), 60))
        self._watchdog = Watchdog(patience_s + 2e-6 * _SLOWEST_KERNEL * self.least_us)

    def trial(self, built: Built) -> Outcome:
        outcome = self._check_outside(built) if _is_outside(built) else self._check_kernel(built)
        if outcome.status != "ok":
            return outcome
        attend, tensors = self._attend(built), self.inputs.tensors
        if _is_outside(built) and self._problem.dropout:
            attend(*tensors)  # its check had no dropout, and a first call may make a plan
        time_us = self._once_us(attend)
        if time_us < _HOPELESS * self._anchored.anchor_us + _LAUNCH_US:
            time_us = self._anchored.time_us(self._meter(built, attend, time_us))
        self._watchdog.feed(1e-6 * time_us + _LEAST_PATIENCE_S)
        memories = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
        held = sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())
        peak_bytes = held + extra_bytes(self._backend, lambda: attend(*tensors))
        self._backend.synchronize()
        return replace(outcome, time_us=float(f"{time_us:.6g}"), peak_bytes=peak_bytes)

    def meter(self, built: Built) -> Meter:
        """A meter for a candidate whose trial was ok."""
        self._watchdog.feed(_LIBRARY_PATIENCE_S if _is_outside(built) else _first_call_s(built))
        attend = self._attend(built)
        meter = self._meter(built, attend, self._once_us(attend))
        meter.read()
        return meter

    def _check_kernel(self, built: Built) -> Outcome:
        self._watchdog.feed(_LEAST_PATIENCE_S)  # the driver may have to finish compiling it
        kernel, first_call_s = self._kernel(built), _first_call_s(built)
        key = (kernel.digest or kernel.family.source_hash, kernel.variant, kernel.config)
        if key not in self._awkward_verdicts:
            Watchdog.rest()  # the references of a user's kernel may be new
            cases = awkward_cases_for(kernel, self._problem)
            self._awkward_verdicts[key] = check(kernel, self._watched(cases, first_call_s))
        verdict = self._awkward_verdicts[key]
        if not verdict.fault:
            verdict = verdict.followed_by(check(kernel, self._watched(self._real, first_call_s)))
        if verdict.fault:
            wrong = replace(_outcome(verdict), status="wrong", reason=verdict.fault)
            return replace(wrong, wrote_outside=verdict.wrote_outside)
        if isinstance(kernel, FunctionKernel):
            if self._is_right_when_timed(kernel):
                return _outcome(verdict)
            return replace(_outcome(verdict), status="wrong", reason=_NOT_CAPTURED)
        remember_pass(kernel)
        launch = max(kernel.plan(self._problem).launches, key=lambda one: one.shared_bytes)
        blocks = self._backend.resident_blocks(kernel.module, launch)
        return replace(_outcome(verdict), resident_blocks=blocks)

    def _is_right_when_timed(self, kernel: Kernel) -> bool:
        """A GPU's timer replays a graph, which lacks whatever was launched on another stream."""
        attend, outputs = kernel.attend(self.inputs), []
        timer = self._backend.timer(
            [lambda: outputs.append(attend(*self.inputs.tensors))], TimingMethod.BACK_TO_BACK
        )
        self._backend.synchronize()
        for output in outputs:
            output.fill_(math.nan)
        timer(1)
        expected = self._real[0].expected
        return expected.error(outputs[-1]) <= expected.tolerance

    def _check_outside(self, built: Built) -> Outcome:
        """It is timed whatever its error, since people run it. Too large an error bars a win."""
        self._watchdog.feed(_LIBRARY_PATIENCE_S)
        kernel = built.code
        assert isinstance(kernel, OutsideKernel)
        if not kernel.fused:
            need, free = kernel.score_copies * self._scores_bytes(), self._backend.free_bytes()
            if need > free:
                raise NotEnoughMemory(need + tensor_bytes(self._problem), free)
        case = self._for_outside
        results = kernel.results(_bound(built, case.inputs), case.inputs)
        errors = [(e.error(r), e) for e, r in zip(case.reference.values(), results, strict=False)]
        error, expected = next((pair for pair in errors if pair[0] > pair[1].tolerance), errors[0])
        outcome = _outcome(Verdict(None, error, expected.tolerance, expected.values.numel()))
        varies = not kernel.repeats_exactly(self.inputs.query.is_cuda)
        return (
            replace(outcome, unordered=True) if varies and self._problem.deterministic else outcome
        )

    @functools.cached_property
    def _for_outside(self) -> Case:
        """An outside kernel's dropout has a mask of its own, so its error is found without any."""
        timed = self._real[0]
        if not self._problem.dropout:
            return timed
        return Case(timed.name, self.inputs.without_dropout(), unit_normal=True, twin=timed)

    def _once_us(self, attend: Attend) -> float:
        return eager_timer(self._backend, lambda: attend(*self.inputs.tensors))(1)

    def _meter(self, built: Built, attend: Attend, time_us: float) -> Meter:
        self._watchdog.feed(1e-6 * time_us)
        if _is_unfused(built) and self._scores_bytes() > _GRAPHED_SCORES_BYTES:
            timer = eager_timer(self._backend, lambda: attend(*self.inputs.tensors))
            return Meter(timer, 1, time_us, self._watchdog)
        if isinstance(built.code, OutsideKernel):
            for inputs in self._rotation.sets[1:]:
                self._watchdog.feed(1e-6 * time_us)
                built.code.prepare(attend, inputs)
        calls = self._passes * len(self._rotation.sets)
        timer = self._rotation.timer(attend, self._passes, self._timing)
        return Meter(timer, calls, time_us, self._watchdog)

    def _attend(self, built: Built) -> Attend:
        if not isinstance(built.code, OutsideKernel):
            return self._kernel(built).attend(self.inputs)
        return _bound(built, self.inputs)

    def _kernel(self, built: Built) -> Kernel:
        family, config = self._families[built.candidate.kernel], built.candidate.config
        if isinstance(family, PythonKernel):
            share_jit_caches()
            return FunctionKernel(self._backend, family, self.inputs.variant, config)
        assert isinstance(built.code, Binary)
        return Kernel(self._backend, family, self.inputs.variant, config, built.code)

    def _watched(self, cases: Iterable[Case], expected_s: float) -> Iterator[Case]:
        """Each case gets the whole deadline, so a slow kernel is not taken for a hung one."""
        for case in cases:
            self._watchdog.feed(expected_s)
            yield case

    def _scores_bytes(self) -> int:
        problem = self._problem
        scores = problem.batch * problem.heads * problem.q_len * problem.kv_len
        return scores * problem.element.bytes


def _is_outside(built: Built) -> bool:
    return isinstance(built.code, OutsideKernel)


def _first_call_s(built: Built) -> float:
    """A function may have to compile again here, or to build what launches its kernel."""
    return built.code.first_call_s + _LAUNCHER_BUILD_S if isinstance(built.code, Called) else 0.0


def _bound(built: Built, inputs: Inputs) -> Attend:
    assert isinstance(built.code, OutsideKernel)
    if (attend := built.code.bind(inputs)) is None:
        raise ValueError(f"{built.candidate} cannot serve this problem")
    built.code.prepare(attend, inputs)
    return attend


def _is_unfused(built: Built) -> bool:
    return isinstance(built.code, OutsideKernel) and not built.code.fused


def _outcome(verdict: Verdict) -> Outcome:
    error = verdict.error if math.isfinite(verdict.error) else None
    return Outcome("ok", error=error, tolerance=verdict.tolerance, compared=verdict.compared)
