"""The inputs that a kernel is checked on, each with its reference."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuner.core.problem import SIZES, Problem, Variant
from tuner.jit.extremes import (
    very_low,
    with_huge_scores,
    with_lowest_bias,
    with_nan_in_padding,
    with_very_low_scores,
)
from tuner.jit.fp8_cases import fp8_inputs, long_rows
from tuner.jit.mask_cases import with_lone_elements, with_only_the_lowest_bias, with_structures
from tuner.jit.ragged_cases import problem_for_extremes, ragged_inputs, ragged_problems
from tuner.operations import operation_of
from tuner.operations.expected import Reference
from tuner.operations.inputs import Inputs, random_inputs

_PEAK = 4.0  # unit-normal scores give a softmax so flat that a skipped block hides in it


class Case:
    """Inputs, the right answer for them, and a copy to tell whether a kernel changed them.

    `reference` has every result, and `expected` is the first.
    """

    def __init__(
        self,
        name: str,
        inputs: Inputs,
        unit_normal: bool = False,
        twin: "Case | None" = None,
        answer: Reference | None = None,
    ) -> None:
        """The reference is computed unless it is given as `answer`.

        With `unit_normal` the dtype's limit for such inputs applies too. `twin` is a case with some
        of the same tensors, whose copies of those are shared to save memory.
        """
        self.name = name
        self.inputs = inputs
        operation = operation_of(inputs.problem)
        self.reference = dict(answer or operation.reference(inputs))
        first, self.expected = next(iter(self.reference.items()))
        if unit_normal and (limit := operation.unit_normal_limit(inputs.problem.element)):
            # The limit is no evidence against a kernel where plain fp32 itself comes near it.
            tolerance = min(self.expected.tolerance, max(limit, 2 * self.expected.plain_error))
            self.reference[first] = self.expected = replace(self.expected, tolerance=tolerance)
        memories = [_memory(tensor) for tensor in inputs.tensors if tensor is not None]
        known = {memory.data_ptr(): copy for memory, copy in twin._copies} if twin else {}
        self._copies: list[tuple[Tensor, Tensor]] = [
            (memory, known[at] if (at := memory.data_ptr()) in known else memory.clone())
            for memory in memories
        ]

    def restore(self) -> bool:
        """Puts the inputs back as they were, and says whether they had changed."""
        changed = [(memory, copy) for memory, copy in self._copies if not torch.equal(memory, copy)]
        for memory, copy in changed:
            memory.copy_(copy)
        return bool(changed)


def real_cases(inputs: Inputs) -> tuple[Case, Case]:
    """The timed shape, on the unit-normal inputs that are timed and with peaked scores."""
    plain = Case("the timed shape", inputs, unit_normal=True)
    return plain, Case("the timed shape with peaked scores", peaked(inputs), twin=plain)


def peaked(inputs: Inputs) -> Inputs:
    return inputs.changed(scale=inputs.scale * _PEAK)


@dataclass(frozen=True, eq=False)
class _Awkward:
    """A small problem, for any variant."""

    name: str
    sizes: tuple[int, int, int, int, int]  # batch, heads, kv_heads, q_len, kv_len
    options: dict[str, Any]

    def problem(self, variant: Variant) -> Problem:
        return variant.problem(**dict(zip(SIZES, self.sizes, strict=True)), **self.options)


_DECODING = {"causal": True, "align": "bottom_right"}
_WINDOW = {"window_left": 70, "window_right": 9, "align": "bottom_right", "mask_shape": "1hqk"}
_AWKWARD = (
    _Awkward("ragged lengths and grouped heads", (2, 4, 2, 77, 333), {}),
    _Awkward("a causal diagonal", (1, 3, 1, 296, 296), {"causal": True, "layout": "bhld"}),
    _Awkward("rows that see no key", (1, 2, 2, 5, 2), _DECODING),
    _Awkward("a decoding step", (3, 8, 2, 1, 1031), {**_DECODING, "mask_shape": "b11k"}),
    _Awkward("padded sequences", (3, 2, 2, 24, 600), {"mask_shape": "b11k"}),
    _Awkward("a sliding window", (2, 1, 1, 200, 450), _WINDOW),
    _Awkward("whole tiles", (1, 2, 2, 64, 64), {}),
    _Awkward("many small heads", (35, 8, 8, 3, 9), {}),
)
# The keys fit one step, each KV head has padding of its own, and the window hides the first few.
_SHORT_CACHE = {"mask_shape": "bh1k", "window_left": 44, "align": "bottom_right"}
# Prompts at the start of a longer cache, whose other slots the diagonal hides.
_PROMPTS = {"mask_shape": "b11k", "causal": True}
_FORWARD_EXTREMES = {
    _Awkward("huge scores", (1, 2, 1, 28, 300), {}): with_huge_scores,
    _Awkward("NaN around a short cache", (3, 6, 2, 1, 48), _SHORT_CACHE): with_nan_in_padding,
    _Awkward("NaN around padded prompts", (5, 1, 1, 150, 200), _PROMPTS): with_nan_in_padding,
}
_BACKWARD_EXTREMES = {
    _Awkward("one key", (1, 2, 1, 76, 1), _DECODING): with_very_low_scores,
    _Awkward("many tiles of keys", (1, 2, 1, 700, 650), {"causal": True}): with_lowest_bias,
}
_BLOCK_MASKS = {
    _Awkward("masks with structure", (3, 1, 1, 230, 420), {"mask_shape": "b1qk"}): with_structures,
    _Awkward("lone elements of a mask", (1, 2, 1, 200, 660), {}): with_lone_elements,
}
_BLOCK_BIASES = _BLOCK_MASKS | {
    _Awkward("rows with only the lowest bias", (1, 1, 1, 140, 300), {}): with_only_the_lowest_bias
}
_VERY_LOW = "very low scores"
_EXTREMES = {"forward": _FORWARD_EXTREMES, "backward": _BACKWARD_EXTREMES}


def awkward_problems(variant: Variant) -> tuple[Problem, ...]:
    """Small problems of this variant, each made to expose one kind of fault."""
    if variant.ragged:
        return tuple(problem for _, problem in ragged_problems(variant))
    return tuple(awkward.problem(variant) for awkward in _AWKWARD)


@functools.lru_cache(maxsize=8)
def awkward_cases(
    variant: Variant, device: torch.device, stand_ins: tuple[Problem | None, ...] = ()
) -> tuple[Case, ...]:
    """What a built-in family is checked on, or with `stand_ins` a user's kernel.

    They replace the awkward problems one for one, and None leaves one out. A user's kernel makes no
    promise about extreme values, so it is spared those.
    """
    cases = [Case(name, inputs) for name, inputs in awkward_inputs(variant, device, stand_ins)]
    if not stand_ins:
        cases += [*_extreme_cases(variant, device), *_mask_cases(variant, device)]
    if variant.fp8:
        cases += [Case(name, peaked(inputs)) for name, inputs in fp8_inputs(variant, device)]
    for name, inputs in long_rows(variant, device) if variant.fp8_query else ():
        answer = operation_of(inputs.problem).reference(inputs, exact_scores=True)
        cases.append(Case(name, inputs, answer=answer))
    return tuple(cases)


def _extreme_cases(variant: Variant, device: torch.device) -> Iterator[Case]:
    if not variant.ragged:
        extremes = _EXTREMES[variant.operation].items()
        recipes = [(awkward.name, awkward.problem(variant), make) for awkward, make in extremes]
        if variant.fp8:
            recipes.append((_VERY_LOW, _AWKWARD[0].problem(variant), with_very_low_scores))
    else:
        problem = problem_for_extremes(variant)
        recipes = [(_VERY_LOW, problem, with_very_low_scores)]
        if variant.operation == "forward":
            recipes.append(("huge scores", problem, with_huge_scores))
    for name, problem, make_extreme in recipes:
        plain = random_inputs(problem, device, 0, variant.mask == "bias_fp32")
        inputs, answer = make_extreme(plain)
        yield Case(name, inputs, answer=answer)


def _mask_cases(variant: Variant, device: torch.device) -> Iterator[Case]:
    if variant.mask == "none" or variant.operation != "forward":
        return
    for awkward, make in (_BLOCK_MASKS if variant.mask == "bool" else _BLOCK_BIASES).items():
        plain = random_inputs(awkward.problem(variant), device, 0, variant.mask == "bias_fp32")
        inputs, answer = make(peaked(plain))
        yield Case(awkward.name, inputs, answer=answer)


def awkward_inputs(
    variant: Variant, device: torch.device, stand_ins: tuple[Problem | None, ...] = ()
) -> list[tuple[str, Inputs]]:
    """The names and inputs of `awkward_cases`, less those with extreme values."""
    if variant.ragged:
        return [(name, peaked(inputs)) for name, inputs in ragged_inputs(variant, device)]
    named, fp32_bias = [], variant.mask == "bias_fp32"
    originals = awkward_problems(variant)
    for seed, problem in enumerate(stand_ins or originals):
        if problem is None:
            continue
        inputs = random_inputs(problem, device, seed, fp32_bias, optional=seed % 2 == 0)
        if inputs.mask is not None:
            _hide_keys(inputs.mask)
        key, value = _followed_by_nan(inputs.key), _followed_by_nan(inputs.value)
        value = key[..., : problem.v_head_dim] if problem.latent else value
        inputs = inputs.changed(key=key, value=value, scale=inputs.scale * _PEAK)
        named.append((_AWKWARD[seed].name if problem == originals[seed] else str(problem), inputs))
    if named and not variant.fp8:  # an FP8 variant has them among its extremes, without descales
        named.append((_VERY_LOW, very_low(named[0][1])))
    return named


def _hide_keys(mask: Tensor) -> None:
    """Pads a padding mask's sequences on the left, on the right and wholly; else hides a row."""
    hidden = False if mask.dtype == torch.bool else -math.inf
    if mask.shape[2] == 1:
        half = mask.shape[3] // 2
        mask[:1, ..., : min(300, half)] = mask[1:2, ..., min(130, half) :] = mask[2:3] = hidden
    else:
        mask[:, :, -2] = hidden


def _followed_by_nan(rows: Tensor) -> Tensor:
    """The same values as the first rows of a cache whose other rows must never be used."""
    batch, heads, length, dim = rows.shape
    cache = rows.new_full((batch, heads, length + 19, dim), math.nan)
    return cache[:, :, :length].copy_(rows)


def _memory(tensor: Tensor) -> Tensor:
    """The tensor's whole storage as integers, since NaN is unequal to itself."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)
