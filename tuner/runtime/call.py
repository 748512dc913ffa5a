"""One attention call: its arguments validated, and folded to the four dimensions of a kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.core.problem import MAX_SIZE, Problem, Variant
from tuner.operations.dropout import SEED
from tuner.operations.forward import FORWARD
from tuner.operations.inputs import Inputs, torch_dtype
from tuner.operations.operands import Layout
from tuner.operations.operation import present
from tuner.runtime import fp8, modes
from tuner.runtime.options import Options, without_causal_bias
from tuner.runtime.problems import backward_of, kernel_refusal, needs_float64, problem_fields
from tuner.runtime.validation import broadcast_shape, require_table, require_tensors

Result = Tensor | tuple[Tensor, Tensor]

# The axes of each further operand, and whether it is floating-point.
_EVERY_FLAG: dict[str, Any] = {flag.name: True for flag in fields(Variant) if flag.type is bool}
_EVERY_FEATURE = Variant("fp32", 8, 8, "none", kv_dtype="e4m3", **_EVERY_FLAG)
_OPERANDS = {
    operand.name: (operand, torch_dtype(element).is_floating_point)
    for operand, element in present(FORWARD.read, _EVERY_FEATURE)
}


@dataclass(frozen=True, eq=False)
class Call:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: Options
    # Any other operands of the forward pass, by name. A call has dropout's seed only once it is
    # bound to our mask.
    further: Mapping[str, Tensor] = field(default_factory=dict)
    compiled: bool = False  # it comes from compiled code, whose masks `uncompiled.py` explains

    @classmethod
    def parse(
        cls, query: Any, key: Any, value: Any, mask: Any, options: Options, **further: Any
    ) -> Self:
        """Raises UsageError if the call is malformed."""
        mask, options = without_causal_bias(mask, options.validated())
        call = cls(query, key, value, mask, options, further)
        call._validate_types()
        if not call.nested:
            call._validate_shapes()
            call._validate_further()
        fp8.refuse_gradients(key, call.needs_gradient)
        return call

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._named.values())

    @property
    def nested(self) -> bool:
        return self.query.is_nested or self.key.is_nested or self.value.is_nested

    @property
    def needs_gradient(self) -> bool:
        return modes.needs_gradient(self.tensors + self.options.tensors)

    @property
    def lacks_seed(self) -> bool:
        return self.options.dropout_p > 0 and SEED not in self.further

    @property
    def outer_shape(self) -> tuple[int, ...]:
        """The output's dimensions before its rows: batches, then heads."""
        return self._outer_shape(self.key, self.value)

    @property
    def scale(self) -> float | Tensor:
        scale = self.options.scale
        return max(self.query.shape[-1], 1) ** -0.5 if scale is None else scale

    @property
    def needs_float64(self) -> bool:
        return needs_float64(self.options)

    def refusal(self) -> str | None:
        """Why these arguments are no `Problem`, and so beyond every kernel."""
        if reason := kernel_refusal(self.tensors, self.options, 1.0 if self.nested else self.scale):
            return reason
        key_heads, value_heads = head_count(self.key), head_count(self.value)
        if key_heads != value_heads and min(key_heads, value_heads) > 1:
            return f"key has {key_heads} heads and value has {value_heads}"
        if max(math.prod(self.outer_shape), self.query.shape[-2], self.key.shape[-2]) > MAX_SIZE:
            return f"a size is above {MAX_SIZE}"
        return None

    def inputs(self) -> Inputs:
        """The call as a problem; its tensors are views wherever views can express them."""
        query, key, value, mask = self.folded()
        batch, heads, q_len, head_dim = query.shape
        _, kv_heads, kv_len, v_head_dim = value.shape
        options, scores = self.options, (batch, heads, q_len, kv_len)
        rows = query if q_len > 1 else key
        problem = Problem(
            *(batch, heads, q_len, head_dim, kv_heads, kv_len, v_head_dim),
            align=options.align,
            mask="none" if mask is None else "bool" if mask.dtype == torch.bool else "bias",
            mask_shape="bhqk" if mask is None else _mask_shape(mask, scores, mask.stride()),
            layout="blhd" if rows.stride(1) < rows.stride(2) else "bhld",
            **problem_fields(query, self.key, self.value, options, self.further),
        )
        further = {name: _spread(name, tensor, problem) for name, tensor in self.further.items()}
        if self.lacks_seed:  # only its place is needed here, and drawing one would use a number up
            further = {**further, SEED: query.new_empty((), dtype=torch.int64)}
        return Inputs(problem, query, key, value, mask, float(self.scale), further)

    def in_words(self) -> str:
        """For a call that is no `Problem`."""
        dtype = str(self.query.dtype).removeprefix("torch.")
        return f"{'nested tensors' if self.nested else self._shapes}, {dtype}"

    def problems(self, inputs: Inputs) -> list[Problem]:
        """That of its `inputs`, and its backward pass if it needs gradients."""
        if not self.needs_gradient:
            return [inputs.problem]
        learnt_mask = self.mask is not None and self.mask.requires_grad
        return [inputs.problem, backward_problem(inputs, learnt_mask)]

    def folded(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The tensors with four dimensions each, and every broadcast but the mask's spelt out."""
        *batches, heads = self.outer_shape or (1,)
        batches = batches or [1]
        kv_heads = max(head_count(self.key), head_count(self.value))
        query = _fold(self.query, batches, heads)
        key, value = _fold(self.key, batches, kv_heads), _fold(self.value, batches, kv_heads)
        if (mask := self.mask) is not None:
            mask = mask[(None,) * (2 - mask.ndim)] if mask.ndim < 2 else mask
            shared = all(size == 1 for size in mask.shape[:-3])
            mask = _fold(mask, [1] * len(batches) if shared else batches, head_count(mask))
        return query, key, value, mask

    @property
    def _named(self) -> dict[str, Tensor]:
        mask = {} if self.mask is None else {"attn_mask": self.mask}
        return {"query": self.query, "key": self.key, "value": self.value, **mask, **self.further}

    @property
    def _shapes(self) -> str:
        query, key, value = (list(tensor.shape) for tensor in self.tensors[:3])
        return f"query {query}, key {key} and value {value}"

    def _outer_shape(self, *others: Tensor) -> tuple[int, ...]:
        grouped = self.options.enable_gqa
        shapes = [(*t.shape[:-3], 1) if grouped else tuple(t.shape[:-2]) for t in others]
        outer = broadcast_shape([tuple(self.query.shape[:-2]), *shapes])
        if outer is None:
            hint = "" if grouped else "; for grouped heads pass enable_gqa=True"
            raise UsageError(f"the batches and heads of {self._shapes} do not broadcast{hint}")
        return outer

    def _validate_types(self) -> None:
        require_tensors({fp8.PUBLIC_NAMES.get(name, name): t for name, t in self._named.items()})
        fp8.require_dtypes(self.query, self.key, self.value, self.further)
        dtype = fp8.output_dtype(self.query)
        if self.mask is not None and self.mask.dtype not in (torch.bool, torch.float32, dtype):
            raise UsageError(
                f"attn_mask must be bool, float32 or of the query's dtype, not {self.mask.dtype}"
            )

    def _validate_shapes(self) -> None:
        query, key, value, grouped = self.query, self.key, self.value, self.options.enable_gqa
        if min(query.ndim, key.ndim, value.ndim) < (3 if grouped else 2):
            least = "[heads, length, dim]" if grouped else "[length, dim]"
            raise UsageError(f"{self._shapes} must each end in {least}")
        if query.shape[-1] != key.shape[-1]:
            raise UsageError(f"query and key must have one head_dim, but there are {self._shapes}")
        if key.shape[-2] != value.shape[-2]:
            raise UsageError(f"key and value must have one length, but there are {self._shapes}")
        for heads in (head_count(key), head_count(value)) if grouped else ():
            if heads != head_count(query) and (heads == 0 or head_count(query) % heads):
                raise UsageError(f"{heads} KV heads do not divide {head_count(query)} query heads")
        self._outer_shape(key, value)
        if self.mask is not None and self.mask.is_nested:
            raise UsageError("attn_mask is a nested tensor; pad it to a dense one")
        scores = (*self._outer_shape(key), query.shape[-2], key.shape[-2])
        if self.mask is not None and broadcast_shape([scores, tuple(self.mask.shape)]) != scores:
            raise UsageError(
                f"attn_mask {list(self.mask.shape)} does not broadcast to the scores {list(scores)}"
            )

    def _validate_further(self) -> None:
        for name, tensor in self.further.items():
            operand, floating = _OPERANDS[name]
            sizes = {axis: self._size(axis) for axis in operand.axes}
            broadcasts = operand.layout is Layout.STRIDED
            require_table(fp8.PUBLIC_NAMES.get(name, name), tensor, sizes, broadcasts, floating)

    def _size(self, axis: str) -> int:
        """As in the call's problem."""
        *batches, heads = self.outer_shape or (1,)
        return {
            "batch": math.prod(batches),
            "heads": heads,
            "kv_heads": max(head_count(self.key), head_count(self.value)),
            "q_len": self.query.shape[-2],
            "kv_len": self.key.shape[-2],
            "head_dim": self.query.shape[-1],
            "v_head_dim": self.value.shape[-1],
        }[axis]


def backward_problem(forward: Inputs, mask_gradient: bool) -> Problem:
    problem, mask = forward.problem, forward.mask
    if mask is not None and mask_gradient:
        # An expanded mask is read as a broadcast one, but each element has a gradient of its own.
        scores = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
        problem = replace(problem, mask_shape=_mask_shape(mask, scores, strides=(1, 1, 1, 1)))
    return backward_of(problem, mask_gradient)


def _spread(name: str, tensor: Tensor, problem: Problem) -> Tensor:
    """A view at the same address, with the strides that a kernel reads a broadcast table by."""
    operand, _ = _OPERANDS[name]
    return tensor.expand(operand.sizes(problem)) if operand.layout is Layout.STRIDED else tensor


def head_count(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _fold(tensor: Tensor, batches: list[int], heads: int) -> Tensor:
    shape = (*batches, heads, *tensor.shape[-2:])
    return (tensor if tensor.shape == shape else tensor.expand(shape)).flatten(0, -4)


def _mask_shape(mask: Tensor, scores: tuple[int, ...], strides: tuple[int, ...]) -> str:
    batch, head, row, key = (
        full > 1 and (size == 1 or stride == 0)
        for full, size, stride in zip(scores, mask.shape, strides, strict=True)
    )
    # With one head or one query, a padding mask still goes by its usual name.
    head, row = head or (row and scores[1] == 1), row or (head and scores[2] == 1)
    broadcast = (batch, head, row, key)
    return "".join("1" if one else name for one, name in zip(broadcast, "bhqk", strict=True))
