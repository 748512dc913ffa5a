"""FlashAttention-2's functions, under the module name that programs import them from.

In all of them the diagonal of `causal`, `window_size` and `alibi_slopes` is at the bottom right,
keys and values may have fewer heads than queries, and a row that sees no key gives 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.flash_attn.arguments import (
    DENSE,
    PACKED,
    PAGED,
    flash_lse,
    require_axes,
    require_indices,
    score_options,
)
from tuner.flash_attn.determinism import in_fixed_order
from tuner.flash_attn.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from tuner.runtime.dispatch import attend_dense
from tuner.runtime.modes import needs_gradient
from tuner.runtime.ragged.call import readable_length
from tuner.runtime.varlen import attend_ragged


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over tensors [batch, length, heads, dim].

    Args:
        window_size: how many keys a query sees to the left and right of the diagonal; -1 is all.
        softcap: c above 0, to turn each scaled score into c * tanh(score / c).
        alibi_slopes: [heads] or [batch, heads]. A score loses slope x distance from the diagonal.
        deterministic: give the same gradients, bit for bit, in every run.
        return_attn_probs: return (output, log-sum-exp [batch, heads, length], an empty tensor).
    """
    require_axes(DENSE, q=q)
    require_axes((q.shape[0], *DENSE[1:]), k=k)
    require_axes((*k.shape[:3], "dim"), v=v)
    options = score_options(
        q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    attend = partial(attend_dense, enable_gqa=True, align="bottom_right", **options)
    tensors = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    output, *others = _results(attend, tensors, dropout_p, deterministic, return_attn_probs)
    output = output.transpose(1, 2).contiguous()
    return (output, *others) if others else output


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values in one tensor, [batch, length, 2, heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unstacked("kv", kv, DENSE)
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on one tensor, [batch, length, 3, heads, dim]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unstacked("qkv", qkv, DENSE)
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences that lie end to end in tensors [tokens, heads, dim].

    The log-sum-exp is [heads, tokens].

    Args:
        cu_seqlens_q, cu_seqlens_k: int32 [batch + 1], where each sequence starts, and the end.
        block_table: int32 [batch, max_pages]. Keys and values are then [pages, page_size, heads,
            dim], and `cu_seqlens_k` gives only their lengths.
    """
    require_axes(PACKED, q=q)
    require_axes(PACKED if block_table is None else PAGED, k=k, v=v)
    require_axes(("batch + 1",), cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    batch = cu_seqlens_q.shape[0] - 1
    require_indices((batch + 1,), q.device, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    require_indices((batch, "max_pages"), q.device, block_table=block_table)
    keys = k.shape[0] if block_table is None else block_table.shape[1] * k.shape[1]
    attend = partial(
        attend_ragged,
        cu_seq_q=cu_seqlens_q,
        cu_seq_k=cu_seqlens_k if block_table is None else None,
        max_q=readable_length(max_seqlen_q, q.shape[0]),
        max_k=readable_length(max_seqlen_k, keys),
        seqused_k=None if block_table is None else cu_seqlens_k.diff(),
        block_table=block_table,
        **score_options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    if block_table is not None and needs_gradient([q, k, v]):
        attend = partial(_forward_only, attend)
    output, *others = _results(attend, (q, k, v), dropout_p, deterministic, return_attn_probs)
    return (output.contiguous(), *others) if others else output.contiguous()


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values in one tensor, [tokens, 2, heads, dim]."""
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    k, v = _unstacked("kv", kv, PACKED)
    return flash_attn_varlen_func(q, k, v, *(lengths + options), deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on one tensor, [tokens, 3, heads, dim]."""
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    q, k, v = _unstacked("qkv", qkv, PACKED)
    return flash_attn_varlen_func(q, k, v, *(lengths + options), deterministic, return_attn_probs)


def _results(
    attend: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
) -> tuple[Tensor, ...]:
    """The output, and after it what `return_attn_probs` adds."""
    if return_attn_probs and dropout_p:
        raise UsageError(
            "return_attn_probs with dropout_p above 0 asks for the matrix of dropped weights, "
            "which no kernel stores"
        )
    attend = partial(attend, dropout_p=dropout_p, return_lse=return_attn_probs)
    result = in_fixed_order(attend, *tensors) if deterministic else attend(*tensors)
    if not return_attn_probs:
        return (result,)
    output, lse = result
    return output, flash_lse(lse), output.new_empty(0)


def _forward_only(attend: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    """Programs read pages outside `no_grad`, so only the backward pass itself may raise."""
    return _ForwardOnly.apply(partial(attend, **options), *tensors)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Any], *tensors: Tensor) -> Any:
        return attend(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UsageError("attention with block_table has no backward pass; pack the keys instead")


def _unstacked(name: str, stacked: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """One tensor for each letter of the name."""
    require_axes((*axes[:-2], len(name), *axes[-2:]), **{name: stacked})
    return stacked.unbind(-3)


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise UsageError(
            f"{name} is internal to FlashAttention, and tuner.flash_attn has only its public "
            "functions; return_attn_probs=True gives the log-sum-exp, with its gradient"
        )

    return refuse


# Libraries import these as soon as they find the package, whether or not they will call them.
_flash_attn_forward = _wrapped_flash_attn_forward = _refusing("_flash_attn_forward")
_flash_attn_backward = _wrapped_flash_attn_backward = _refusing("_flash_attn_backward")
_flash_attn_varlen_forward = _refusing("_flash_attn_varlen_forward")
_flash_attn_varlen_backward = _refusing("_flash_attn_varlen_backward")
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_get_block_size_n = _refusing("_get_block_size_n")
