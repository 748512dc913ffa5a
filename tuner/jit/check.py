"""The numerical check, which every kernel passes before it is timed or serves a call."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuner.backends.arguments import View
from tuner.core.config import Config
from tuner.core.problem import Problem
from tuner.families.stand_ins import stand_in
from tuner.families.user import UserKernel
from tuner.families.user_template import TemplateKernel
from tuner.jit.cases import Case, awkward_cases, awkward_problems
from tuner.jit.function import BadResult
from tuner.jit.kernel import Kernel
from tuner.operations.expected import largest_gap
from tuner.operations.inputs import Inputs, packed, torch_dtype
from tuner.operations.operands import Operand
from tuner.store.cache import cache_key, has_passed, note_passed

_GUARD_ELEMENTS = 16384
_GUARD_VALUE = 77.0
_FEWEST_AWKWARD = 3
_CHECK_VERSION = 3  # raise it when the check gets stricter, so that caches forget old passes
_STRIDES_HINT = (
    "It passes on contiguous copies of these tensors, so go by the strides, or set "
    "contiguous = true in [kernel]"
)
_LSE_HINT = "; if the kernel writes none, set lse = false in [kernel]"


@dataclass(frozen=True)
class Verdict:
    """`error` and `tolerance` are those of the case with the largest error, or that failed."""

    fault: str | None
    error: float  # infinite if the output is not finite
    tolerance: float
    compared: int  # elements compared with the reference, over all cases
    wrote_outside: bool = False  # so that no memory of its process can be trusted

    def followed_by(self, later: "Verdict") -> "Verdict":
        """Joins this verdict, which is a pass, with that on further cases."""
        worst = later if later.fault or later.error > self.error else self
        return replace(worst, compared=self.compared + later.compared)


def check(kernel: Kernel, cases: Iterable[Case]) -> Verdict:
    """Runs the cases that the kernel's family serves, up to the first fault."""
    verdict = None
    for case in cases:
        if kernel.family.refusal(case.inputs.problem, kernel.backend.device):
            continue
        latest = _run(kernel, case)
        if latest.fault and not latest.wrote_outside and _blames_strides(kernel, case):
            latest = replace(latest, fault=f"{latest.fault}. {_STRIDES_HINT}")
        verdict = verdict.followed_by(latest) if verdict else latest
        if verdict.fault:
            break
    return verdict or Verdict("it serves too few small problems to be checked", math.inf, 0, 0)


def awkward_cases_for(kernel: Kernel, served: Problem) -> tuple[Case, ...]:
    """`served` is any problem that the kernel serves. Empty if it serves too few small ones."""
    variant, device = kernel.variant, kernel.backend.torch_device
    if not isinstance(kernel.family, UserKernel):
        return awkward_cases(variant, device)
    found = stand_ins(kernel, served)
    cases = awkward_cases(variant, device, found) if found else ()
    return tuple(case for case in cases if _serves(kernel, case.inputs.problem))


def stand_ins(kernel: Kernel, served: Problem) -> tuple[Problem | None, ...]:
    """Each awkward problem, or a like one that a user's kernel serves. Empty if too few are."""
    awkward, is_served = awkward_problems(kernel.variant), functools.partial(_serves, kernel)
    found = tuple(stand_in(problem, served, is_served) for problem in awkward)
    return found if len(found) - found.count(None) >= _FEWEST_AWKWARD else ()


def _serves(kernel: Kernel, problem: Problem) -> bool:
    return isinstance(kernel.family.resolve(kernel.config, problem, kernel.backend.device), Config)


def check_fully(kernel: Kernel, served: Problem, real: Iterable[Case] = ()) -> Verdict:
    """Checks on the awkward cases and then the `real` ones, and has the cache remember a pass."""
    awkward = awkward_cases_for(kernel, served)
    verdict = check(kernel, (*awkward, *real) if awkward else ())
    if verdict.fault is None:
        remember_pass(kernel)
    return verdict


def remember_pass(kernel: Kernel) -> None:
    if kernel.digest and not passed_before(kernel):
        note_passed(_pass_key(kernel))


def passed_before(kernel: Kernel) -> bool:
    """Never for a Python function, which runs whatever its libraries hold today."""
    return bool(kernel.digest) and has_passed(_pass_key(kernel))


def _pass_key(kernel: Kernel) -> str:
    config, device = sorted(kernel.config.items()), kernel.backend.device
    code = (kernel.digest, kernel.family.source_hash)  # a user's launch is in the second
    return cache_key(_CHECK_VERSION, code, kernel.variant, config, device.identity)


def _blames_strides(kernel: Kernel, failed: Case) -> bool:
    """Whether a user's kernel passes the case that it failed once the tensors are contiguous."""
    if not isinstance(kernel.family, UserKernel) or kernel.family.contiguous:
        return False
    if (copies := packed(failed.inputs)) is failed.inputs:
        return False
    return not _run(kernel, Case(failed.name, copies, answer=failed.reference)).fault


def _run(kernel: Kernel, case: Case) -> Verdict:
    """Launches twice, the second time without the optional results."""
    inputs = kernel.conform(case.inputs)
    if isinstance(kernel.family, UserKernel) and inputs is not case.inputs:
        case = _restated(case, inputs)
    binding, device = kernel.bind(inputs), inputs.query.device

    def guarded(operand: Operand) -> _Guarded:
        return _Guarded(binding.written[operand], torch_dtype(kernel.written[operand]), device)

    first = {operand: guarded(operand) for operand in binding.written}
    second = {operand: guarded(operand) for operand in binding.written if not operand.optional}
    try:
        for buffers in (first, second):
            binding.launch(
                *inputs.tensors, *(buffers[o].inside if o in buffers else None for o in first)
            )
    except BadResult as fault:
        case.restore()
        return Verdict(f"on {case.name}: {fault}", math.inf, case.expected.tolerance, 0)
    results = binding.unpadded(buffer.inside for buffer in first.values())
    errors = {o: case.reference[o.name].error(r) for o, r in zip(first, results, strict=True)}
    passed = Verdict(
        None, next(iter(errors.values())), case.expected.tolerance, case.expected.values.numel()
    )

    def failed(fault: str, **changes: Any) -> Verdict:
        return replace(passed, fault=f"on {case.name}: {fault}", **changes)

    if case.restore():
        return failed("it changed its inputs")
    if not torch.cat([b.guards_intact() for b in (*first.values(), *second.values())]).all():
        return failed("it wrote outside its output", wrote_outside=True)
    for operand, error in errors.items():
        result, expected = first[operand].inside, case.reference[operand.name]
        if operand in second and (bad := int((~result.isfinite()).sum())):
            count = f"{bad} of {result.numel()} {expected.label} elements"
            return failed(f"{count} are unwritten or not finite", error=math.inf)
        if error > expected.tolerance:
            above = f"is above the tolerance {expected.tolerance:.3g}"
            is_template = isinstance(kernel.family, TemplateKernel)
            if is_template and operand.optional and result.isnan().all():
                above += _LSE_HINT
            return failed(f"{expected.label} error {error:.3g} {above}")
        if operand not in second or torch.equal(result, again := second[operand].inside):
            continue
        if kernel.family.repeats_exactly(kernel.config):
            return failed("two launches on the same inputs gave different outputs")
        if largest_gap(result.float(), again.float()) > expected.tolerance:
            return failed(f"two launches differ by more than the tolerance in the {expected.label}")
    return passed


def _restated(case: Case, given: Inputs) -> Case:
    """The case on the copies that a kernel is given, so that a change to those is noticed too."""
    # A scale that has moved into the query has rounded it, unless by a power of two.
    is_exact = math.log2(case.inputs.scale / given.scale).is_integer()
    return Case(case.name, given, answer=case.reference if is_exact else None)


class _Guarded:
    """A buffer of NaN, so that nothing old can pass for a result, between two guard bands."""

    def __init__(self, view: View, dtype: torch.dtype, device: torch.device) -> None:
        size = math.prod(view.sizes) + 2 * _GUARD_ELEMENTS
        self._whole = torch.full((size,), _GUARD_VALUE, dtype=dtype, device=device)
        inside = self._whole[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].fill_(math.nan)
        self.inside = inside.as_strided(view.sizes, view.strides)

    def guards_intact(self) -> Tensor:
        guards = (self._whole[:_GUARD_ELEMENTS], self._whole[-_GUARD_ELEMENTS:])
        return torch.cat(guards) == _GUARD_VALUE
