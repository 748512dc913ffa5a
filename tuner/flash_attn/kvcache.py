"""`flash_attn_with_kvcache`. To the kernels, a dense cache is a paged one with a page a row."""

import numbers
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.flash_attn.arguments import (
    DENSE,
    PAGED,
    flash_lse,
    require_axes,
    require_indices,
    require_tables,
    score_options,
)
from tuner.runtime.appending import Rotary, Step, append
from tuner.runtime.modes import is_readable
from tuner.runtime.varlen import attend_ragged


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, and attends to what these then hold. No gradients.

    Args:
        q, k, v: [batch, length, heads, dim].
        k_cache, v_cache: [rows, capacity, heads, dim], or with `block_table` [pages, page_size,
            heads, dim].
        rotary_cos, rotary_sin: [positions, rotary_dim / 2], to rotate `k` and `q` from position
            `cache_seqlens` on. With neither `causal` nor a window, all of `q` is at that position.
        cache_seqlens: where each sequence ends before this call; None for a full cache.
        cache_batch_idx: int32 [batch], each sequence's row of a dense cache.
        cache_leftpad: int32 [batch], where each sequence starts.
        block_table: int32 [batch, max_pages], each sequence's pages.
        rotary_interleaved: rotate neighbouring columns together, and not the two halves.
        num_splits: advice on speed, which the tuned config overrules.
        return_softmax_lse: return (output, log-sum-exp [batch, heads, length]).
    """
    require_axes(DENSE, q=q)
    batch, q_len = q.shape[:2]
    _require_caches(q, k_cache, v_cache, k, v)
    require_indices(
        (batch,), q.device, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad
    )
    options = score_options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    table = _page_table(q, k_cache, cache_batch_idx, block_table)
    capacity, new = table.shape[1] * k_cache.shape[1], 0 if k is None else k.shape[1]
    if k is not None and cache_seqlens is None:
        raise UsageError("k and v need cache_seqlens, which says where they go")
    ends, longest = _ends(capacity if cache_seqlens is None else cache_seqlens, q, new, capacity)

    spread = bool(causal or options["window"])
    to_turn: tuple[Any, ...] = ()
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise UsageError("rotary_cos and rotary_sin apply only together with new k and v")
        needed = min(longest + max((q_len if spread else 1) - new, 0), capacity)
        require_tables(q, needed, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        to_turn = (q, rotary_cos, rotary_sin)
    if k is not None and v is not None:
        step = Step(k_cache, v_cache, k, v, table, ends, *to_turn)
        ends, turned = append(step, Rotary(bool(rotary_interleaved), spread))
        q = q if turned is None else turned
    if cache_leftpad is not None:
        k_cache, v_cache, table = _from_first_key(k_cache, v_cache, table, cache_leftpad)
        ends = ends - cache_leftpad

    offsets = _range(batch + 1, q.device) if q_len == 1 else _range(batch + 1, q.device) * q_len
    result = attend_ragged(
        *(q.flatten(0, 1), k_cache, v_cache, offsets, None, q_len, max(longest, 0)),
        seqused_k=ends,
        block_table=table,
        return_lse=return_softmax_lse,
        **options,
    )
    output = (result[0] if return_softmax_lse else result).unflatten(0, (batch, q_len)).contiguous()
    if not return_softmax_lse:
        return output
    return output, flash_lse(result[1].unflatten(1, (batch, q_len)).transpose(0, 1))


def _require_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> None:
    """Checked before anything is written, so that a refused call leaves the caches alone."""
    require_axes((*PAGED[:3], q.shape[3]), k_cache=k_cache)
    require_axes((*k_cache.shape[:3], "dim"), v_cache=v_cache)
    if not k_cache.shape[2] or q.shape[2] % k_cache.shape[2]:
        raise UsageError(f"k_cache's {k_cache.shape[2]} heads do not divide q's {q.shape[2]}")
    tensors = {"k_cache": k_cache, "v_cache": v_cache}
    if k is not None or v is not None:
        require_axes((q.shape[0], "length", *k_cache.shape[2:]), k=k)
        require_axes((*k.shape[:3], v_cache.shape[3]), v=v)
        tensors |= {"k": k, "v": v}
    for name, tensor in tensors.items():
        if tensor.dtype != q.dtype or tensor.device != q.device:
            found = f"{tensor.dtype} on {tensor.device}"
            raise UsageError(f"{name} must be {q.dtype} on {q.device}, as q is, not {found}")


def _page_table(q: Tensor, cache: Tensor, rows: Tensor | None, table: Tensor | None) -> Tensor:
    batch = q.shape[0]
    if table is not None:
        if rows is not None:
            raise UsageError(
                "cache_batch_idx is for a dense cache; pick block_table's rows instead"
            )
        require_indices((batch, "max_pages"), q.device, block_table=table)
        return table
    if rows is None and cache.shape[0] < batch:
        raise UsageError(f"k_cache has {cache.shape[0]} rows for a batch of {batch}")
    return (_range(batch, q.device) if rows is None else rows)[:, None]


def _ends(lengths: Any, q: Tensor, new: int, capacity: int) -> tuple[Tensor, int]:
    """`cache_seqlens` as a tensor, and the most keys that a sequence may have after the call."""
    if isinstance(lengths, (numbers.Integral, torch.SymInt)):
        longest: Any = lengths + new
        lengths = q.new_full(q.shape[:1], longest - new, dtype=torch.int32)
    else:
        require_indices(q.shape[:1], q.device, cache_seqlens=lengths)
        longest = int(lengths.max()) + new if lengths.numel() and is_readable(lengths) else capacity
    if longest > capacity:
        raise UsageError(f"cache_seqlens and k make {longest} keys, and the cache holds {capacity}")
    return lengths, longest


def _from_first_key(
    k_cache: Tensor, v_cache: Tensor, table: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches as pages of one key, under a table that leaves out each sequence's padding."""
    size = k_cache.shape[1]
    capacity = table.shape[1] * size
    positions = (starts[:, None] + _range(capacity, starts.device)).clamp(0, capacity - 1)
    slots = table.gather(1, (positions // size).long()) * size + positions % size
    return k_cache.flatten(0, 1)[:, None], v_cache.flatten(0, 1)[:, None], slots


def _range(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)
