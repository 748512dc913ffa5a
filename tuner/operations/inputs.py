"""The tensors that one call reads: random ones for a problem, and laid out as kernels need them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from tuner.core.dtypes import BF16, BOOL, DTYPES, FP8_DTYPES, INT64, DType
from tuner.core.problem import Problem, Variant
from tuner.operations import operation_of
from tuner.operations.indices import random_indices
from tuner.operations.operands import Layout, Operand
from tuner.operations.operation import present

ALIGNMENT_BYTES = 16


def torch_dtype(element: DType) -> torch.dtype:
    return getattr(torch, element.torch_name)


TORCH_DTYPES = {name: torch_dtype(element) for name, element in DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Inputs:
    """Tensors with the axes of the operands of their names. Every operation has the first four."""

    problem: Problem
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float
    further: Mapping[str, Any] = field(default_factory=dict)  # None for an optional one left out
    first_entry: int = 0  # of a sequence cut from a ragged batch: its number, which dropout uses

    @classmethod
    def from_named(cls, problem: Problem, named: Mapping[str, Any], scale: float) -> Self:
        further = dict(named)
        query, key, value = further.pop("query"), further.pop("key"), further.pop("value")
        return cls(problem, query, key, value, further.pop("mask", None), scale, further)

    @property
    def named(self) -> dict[str, Any]:
        usual = {"query": self.query, "key": self.key, "value": self.value, "mask": self.mask}
        return {**usual, **self.further}

    @property
    def usual(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The four that PyTorch's attention takes."""
        return self.query, self.key, self.value, self.mask

    @property
    def tensors(self) -> tuple[Any, ...]:
        """In the order of `named`, which is the order that a bound kernel takes them in."""
        return *self.usual, *self.further.values()

    @property
    def variant(self) -> Variant:
        return self.problem.variant(self.mask is not None and self.mask.dtype == torch.float32)

    @property
    def has_default_scale(self) -> bool:
        return math.isclose(self.scale, self.problem.head_dim**-0.5, rel_tol=1e-7)

    def changed(self, **changes: Any) -> "Inputs":
        """With other values of some fields, and whatever follows from those."""
        return operation_of(self.problem).consistent(replace(self, **changes))

    def without_dropout(self) -> "Inputs":
        further = {name: t for name, t in self.further.items() if name != "dropout_seed"}
        return self.changed(problem=replace(self.problem, dropout=0.0), further=further)

    def with_tensors(self, *tensors: Tensor | None) -> Self:
        named = dict(zip(self.named, tensors, strict=True))
        return self.from_named(self.problem, named, self.scale)


def random_inputs(
    problem: Problem,
    device: torch.device | str,
    seed: int = 0,
    fp32_bias: bool = False,
    optional: bool = False,
) -> Inputs:
    """Unit-normal inputs in the problem's layout, the `optional` ones only if asked for.

    PyTorch's own generator is left untouched.
    """
    generator = torch.Generator(device).manual_seed(seed)
    indices = random_indices(problem, device, seed, optional) if problem.ragged else {}

    def draw(operand: Operand, element: DType) -> Tensor | None:
        if operand.name in indices:
            return indices[operand.name]
        if operand.optional and not optional:
            return None
        sizes, dtype = operand.sizes(problem), torch_dtype(element)
        if operand.between:
            return torch.empty(sizes, device=device).uniform_(*operand.between, generator=generator)
        if element.name in FP8_DTYPES:
            return cast(Tensor, draw(operand, BF16)).to(dtype)
        if element is BOOL:
            flags = torch.empty(sizes, dtype=dtype, device=device)
            return flags.bernoulli_(0.8, generator=generator)
        if element is INT64:
            return torch.empty(sizes, dtype=dtype, device=device).random_(generator=generator)
        if operand.layout is Layout.ROWS and problem.layout == "blhd":
            swapped = (sizes[0], sizes[2], sizes[1], sizes[3])
            rows = torch.randn(swapped, dtype=dtype, device=device, generator=generator)
            return rows.transpose(1, 2)
        values = torch.randn(sizes, dtype=dtype, device=device, generator=generator)
        return values if operand.spread == 1 else values * operand.spread

    operation = operation_of(problem)
    operands = present(operation.read, problem.variant(fp32_bias))
    named = {operand.name: draw(operand, element) for operand, element in operands}
    if problem.latent:
        named["value"] = cast(Tensor, named["key"])[..., : problem.v_head_dim]
    return operation.consistent(Inputs.from_named(problem, named, problem.head_dim**-0.5))


def conform(inputs: Inputs) -> Inputs:
    """The same call as args.h promises it to kernels; `inputs` itself if it already is so."""
    problem, operation = inputs.problem, operation_of(inputs.problem)
    if inputs.scale <= 0:
        inputs = operation.with_positive_scale(inputs)
    named, copies = inputs.named, {}
    for operand, element in present(operation.read, inputs.variant):
        if (tensor := named.get(operand.name)) is None:
            continue
        if (laid_out := _laid_out(tensor.to(torch_dtype(element)), operand, problem)) is not tensor:
            copies[operand.name] = laid_out
    return Inputs.from_named(problem, named | copies, inputs.scale) if copies else inputs


def packed(inputs: Inputs) -> Inputs:
    """With every tensor contiguous, a mask in its own broadcast shape; `inputs` if it is so."""
    named, copies = inputs.named, {}
    for operand in operation_of(inputs.problem).read:
        if (tensor := named.get(operand.name)) is None:
            continue
        if operand.layout is Layout.MASK and tensor.shape != inputs.problem.mask_sizes:
            tensor = tensor[tuple(map(slice, inputs.problem.mask_sizes))]
        if (tensor := tensor.contiguous()) is not named[operand.name]:
            copies[operand.name] = tensor
    return Inputs.from_named(inputs.problem, named | copies, inputs.scale) if copies else inputs


def kernel_strides(tensor: Tensor) -> tuple[int, ...]:
    """PyTorch leaves any number as the stride of a dimension of size 1; kernels get 0."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple([stride if size > 1 else 0 for size, stride in pairs])


def has_kernel_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous and starts at an aligned address."""
    *outer, inner = kernel_strides(tensor)
    common_bytes = math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.element_size())
    return inner == 1 and common_bytes % ALIGNMENT_BYTES == 0


def _laid_out(tensor: Tensor, operand: Operand, problem: Problem) -> Tensor:
    if operand.layout is not Layout.ROWS:
        return tensor.contiguous() if operand.layout is Layout.CONTIGUOUS else tensor
    batch, heads, length, width = operand.padded_sizes(problem)
    if tensor.shape[3] == width and has_kernel_rows(tensor):
        return tensor
    if tensor.stride(1) < tensor.stride(2):
        copy = tensor.new_zeros(batch, length, heads, width).transpose(1, 2)
    else:
        copy = tensor.new_zeros(batch, heads, length, width)
    copy[..., : tensor.shape[3]] = tensor
    return copy
