"""What dynamo traces in place of PyTorch's attention. Each function takes that one's arguments."""

from typing import Any, cast

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.runtime import fallback, modes
from tuner.runtime.call import Call
from tuner.runtime.compiled import traced
from tuner.runtime.options import Options
from tuner.runtime.tensors import PLAIN_TYPES


def by_pytorch(*arguments: Any, **keywords: Any) -> Tensor:
    return torch._C._nn.scaled_dot_product_attention(*arguments, **keywords)


def is_ours(*arguments: Any, **keywords: Any) -> bool:
    """False for the calls that `patch` leaves to PyTorch when nothing is compiled."""
    query, key, value, mask, options = _named(*arguments, **keywords)
    tensors = [query, key, value] if mask is None else [query, key, value, mask]
    if any(type(tensor) not in PLAIN_TYPES for tensor in tensors):
        return False
    query, key, value, mask = modes.autocast(query, key, value, mask)
    try:
        call = Call.parse(query, key, value, mask, options)
    except UsageError:
        return False
    # If PyTorch is to serve a call with dropout after all, it must get that very call.
    return not call.nested and not (options.dropout_p and fallback.one_call(call, False) is None)


def has_dropout(*arguments: Any, **keywords: Any) -> bool:
    return True if _named(*arguments, **keywords)[-1].dropout_p else False  # noqa: SIM210


def by_us(order: tuple[int, ...], pytorch_only: bool, *arguments: Any, **keywords: Any) -> Tensor:
    """`order` is that of PyTorch's result in memory, which a model's `view` may rely on."""
    output = cast(Tensor, traced(*_named(*arguments, **keywords), pytorch_only))
    return output.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _named(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Options]:
    return query, key, value, attn_mask, Options(dropout_p, is_causal, scale, enable_gqa)
