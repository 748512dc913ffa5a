"""FlashAttention's arguments in our terms, and our log-sum-exp in its terms."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import UsageError

DENSE = ("batch", "length", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("pages", "page_size", "heads", "dim")


def require_axes(axes: tuple[str | int, ...], **tensors: object) -> None:
    """An axis is a name, which stands for any size, or the size that it must have."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.ndim == len(axes):
            sizes = zip(axes, tensor.shape, strict=True)
            if all(isinstance(axis, str) or axis == size for axis, size in sizes):
                continue
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise UsageError(f"{name} must be a tensor [{', '.join(map(str, axes))}], not {found}")


def require_indices(axes: tuple[str | int, ...], device: torch.device, **tensors: Any) -> None:
    """Each may also be None."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        require_axes(axes, **{name: tensor})
        if tensor.dtype != torch.int32 or tensor.device != device:
            found = f"{tensor.dtype} on {tensor.device}"
            raise UsageError(f"{name} must be torch.int32 on {device}, not {found}")


def require_tables(x: Tensor, positions: int, **tables: Any) -> None:
    """The cosines and sines need that many positions, and no more pairs than `x` has."""
    (name, cos), (sin_name, sin) = tables.items()
    require_axes(("positions", "rotary_dim / 2"), **{name: cos})
    require_axes(tuple(cos.shape), **{sin_name: sin})
    if not cos.device == sin.device == x.device:
        raise UsageError(f"{name} and {sin_name} must be on {x.device}")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise UsageError(f"{name} turns {2 * cos.shape[1]} columns, and a head has {x.shape[-1]}")
    if cos.shape[0] < positions:
        raise UsageError(f"{name} has {cos.shape[0]} positions, and {positions} may be needed")


def score_options(
    q: Tensor,
    batch: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that dense and ragged calls share."""
    try:
        left, right = map(_reach, window_size)
    except (TypeError, ValueError):
        raise UsageError(
            f"window_size must be (left, right), with -1 for no bound, not {window_size!r}"
        ) from None
    if alibi_slopes is not None:
        heads = q.shape[-2]
        of_each_entry = isinstance(alibi_slopes, Tensor) and alibi_slopes.ndim > 1
        require_axes((batch, heads) if of_each_entry else (heads,), alibi_slopes=alibi_slopes)
        alibi_slopes = alibi_slopes.detach()  # FlashAttention gives them no gradient
    if causal:
        right = None
    return {
        "is_causal": bool(causal),
        "scale": softmax_scale,
        "window": None if left is None and right is None else (left, right),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
        "slopes": alibi_slopes,
    }


def _reach(end: Any) -> Any:
    if not isinstance(end, int | torch.SymInt):
        end = operator.index(end)  # FlashAttention takes tensors and NumPy's integers too
    return None if end < 0 else end


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf to a row that sees no key."""
    return lse.masked_fill(lse.isneginf(), math.inf).contiguous()
