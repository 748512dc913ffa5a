"""Joins attention over separate keys into attention over all of them."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.runtime.errors import refusing_as_ours
from tuner.runtime.tensors import require_memory


@refusing_as_ours
def merge_states(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The (output, lse) over all the keys, from the `return_lse=True` results of disjoint sets."""
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    if not outputs or len(outputs) != len(lses):
        raise UsageError(
            f"merge_states needs at least one output and an lse for each, "
            f"not {len(outputs)} and {len(lses)}"
        )
    shape, device = outputs[0].shape, outputs[0].device
    for output, lse in zip(outputs, lses, strict=True):
        if output.shape != shape or lse.shape != shape[:-1]:
            raise UsageError(
                f"merge_states needs every output {list(shape)} and every lse {list(shape[:-1])}, "
                f"not {list(output.shape)} and {list(lse.shape)}"
            )
        if output.device != device or lse.device != device:
            raise UsageError(
                f"merge_states needs every part on {device}, not {output.device} and {lse.device}"
            )
    stacked = torch.stack(lses).to(torch.promote_types(lses[0].dtype, torch.float32))
    # A row that sees no key gets finite values first, or it and its gradient would be NaN.
    blind = (stacked == -math.inf).all(0)
    stacked = stacked.masked_fill(blind, 0)
    shares = stacked.softmax(0).masked_fill(blind, 0)[..., None]
    merged = outputs[0] * shares[0]
    for index in range(1, len(outputs)):
        merged = torch.addcmul(merged, outputs[index], shares[index])
    return merged.to(outputs[0].dtype), stacked.logsumexp(0).masked_fill(blind, -math.inf)


def _parts(name: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(parts, Tensor):
        require_memory(name, parts)
    if not (parts.ndim if isinstance(parts, Tensor) else isinstance(parts, Iterable)):
        raise UsageError(f"merge_states needs {name} as a sequence of tensors, or stacked in one")
    listed = list(parts)
    for part in listed:
        if not isinstance(part, Tensor):
            raise UsageError(f"merge_states needs tensors as {name}, not {type(part).__name__}")
        if part.is_nested or part.layout != torch.strided:
            raise UsageError(
                f"merge_states needs dense tensors as {name}, not nested or sparse ones"
            )
        require_memory(f"one of the {name}", part)
    return listed
