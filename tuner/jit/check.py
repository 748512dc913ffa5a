"""The numerical check, which every kernel passes before it is timed or serves a call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tuner.core.config import Config
from tuner.core.problem import Problem
from tuner.families.stand_ins import stand_in
from tuner.families.user import UserKernel
from tuner.jit.cases import Case, awkward_cases, awkward_problems
from tuner.jit.kernel import Kernel, conform
from tuner.store.cache import cache_key, has_passed, note_passed

WROTE_OUTSIDE = "it wrote outside its output"

_GUARD_ELEMENTS = 16384
_GUARD_VALUE = 77.0
_FEWEST_AWKWARD = 3
_CHECK_VERSION = 2  # raise it when the check gets stricter, so that caches forget old passes


@dataclass(frozen=True)
class Verdict:
    """`error` and `tolerance` are those of the case with the largest error, or that failed."""

    fault: str | None
    error: float  # infinite if the output is not finite
    tolerance: float
    compared: int  # elements compared with the reference, over all cases

    def followed_by(self, later: "Verdict") -> "Verdict":
        """This pass and a verdict on further cases, as one."""
        worst = later if later.fault or later.error > self.error else self
        return replace(worst, compared=self.compared + later.compared)


def check(kernel: Kernel, cases: Iterable[Case]) -> Verdict:
    """Runs the cases that the kernel's family serves, up to the first fault."""
    verdict = None
    for case in cases:
        if kernel.family.refusal(case.inputs.problem, kernel.backend.device):
            continue
        fault, error = _run(kernel, case)
        fault = fault and f"on {case.name}: {fault}"
        latest = Verdict(fault, error, case.tolerance, case.reference.output.numel())
        verdict = verdict.followed_by(latest) if verdict else latest
        if fault:
            break
    return verdict or Verdict("it serves too few small problems to be checked", math.inf, 0, 0)


def awkward_cases_for(kernel: Kernel, served: Problem) -> tuple[Case, ...]:
    """A user's kernel that refuses one gets a stand-in for it. Empty if that leaves too few.

    `served` is any problem that the kernel serves.
    """
    family, variant, backend = kernel.family, kernel.variant, kernel.backend
    if not isinstance(family, UserKernel):
        return awkward_cases(variant, backend.torch_device)

    def is_served(problem: Problem) -> bool:
        return isinstance(family.resolve(kernel.config, problem, backend.device), Config)

    found = tuple(stand_in(awkward, served, is_served) for awkward in awkward_problems(variant))
    is_enough = len(found) - found.count(None) >= _FEWEST_AWKWARD
    return awkward_cases(variant, backend.torch_device, found) if is_enough else ()


def check_fully(kernel: Kernel, served: Problem, real: Iterable[Case] = ()) -> Verdict:
    """Checks on the awkward cases and then the `real` ones, and has the cache remember a pass."""
    awkward = awkward_cases_for(kernel, served)
    verdict = check(kernel, (*awkward, *real) if awkward else ())
    if verdict.fault is None:
        remember_pass(kernel)
    return verdict


def remember_pass(kernel: Kernel) -> None:
    if not passed_before(kernel):
        note_passed(_pass_key(kernel))


def passed_before(kernel: Kernel) -> bool:
    return has_passed(_pass_key(kernel))


def _pass_key(kernel: Kernel) -> str:
    config, device = sorted(kernel.config.items()), kernel.backend.device
    code = (kernel.binary.digest, kernel.family.source_hash)  # a user's launch is in the second
    return cache_key(_CHECK_VERSION, code, kernel.variant, config, device.identity)


def _run(kernel: Kernel, case: Case) -> tuple[str | None, float]:
    inputs = conform(case.inputs)
    binding = kernel.bind(inputs)
    size = math.prod(binding.output_shape)
    buffers = [_Guarded(inputs.query, size, inputs.query.dtype) for _ in range(2)]
    output, repeat = (
        buffer.inside.as_strided(binding.output_shape, binding.output_strides) for buffer in buffers
    )
    buffers.append(_Guarded(inputs.query, size // binding.output_shape[3], torch.float32))
    lse = buffers[2].inside.view(binding.output_shape[:3])
    binding(*inputs.tensors, lse, output)
    binding(*inputs.tensors, None, repeat)

    error = case.reference.error(output[..., : inputs.problem.v_head_dim])
    if case.restore():
        return "it changed its inputs", error
    if not torch.cat([buffer.guards_intact() for buffer in buffers]).all():
        return WROTE_OUTSIDE, error
    if not (finite := output.isfinite()).all():
        bad = size - int(finite.sum())
        return f"{bad} of {size} output elements are unwritten or not finite", math.inf
    if error > case.tolerance:
        return f"error {error:.3g} is above the tolerance {case.tolerance:.3g}", error
    if not torch.equal(output, repeat):
        return "two launches on the same inputs gave different outputs", error
    lse_error, lse_tolerance = case.reference.lse_error(lse), case.reference.lse_tolerance
    if lse_error > lse_tolerance:
        return f"log-sum-exp error {lse_error:.3g} is above {lse_tolerance:.3g}", error
    return None, error


class _Guarded:
    """A buffer of NaN, so that nothing old can pass for a result, between two guard bands."""

    def __init__(self, like: Tensor, size: int, dtype: torch.dtype) -> None:
        self._whole = like.new_full((size + 2 * _GUARD_ELEMENTS,), _GUARD_VALUE, dtype=dtype)
        self.inside = self._whole[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].fill_(math.nan)

    def guards_intact(self) -> Tensor:
        guards = (self._whole[:_GUARD_ELEMENTS], self._whole[-_GUARD_ELEMENTS:])
        return torch.cat(guards) == _GUARD_VALUE
