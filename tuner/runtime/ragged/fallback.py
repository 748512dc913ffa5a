"""A ragged call in PyTorch's own operators, as padded batches whose sequences end together.

With that alignment they share one diagonal, so the dense fallback does the rest.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.operations.forward import DESCALES
from tuner.runtime import fallback, fp8, modes
from tuner.runtime.call import Call
from tuner.runtime.ragged.call import RaggedCall
from tuner.runtime.tensors import as_leaf

_GROUP_ELEMENTS = 2**26  # of gathered rows; it bounds the memory of one step


class Spans(NamedTuple):
    """Where each sequence lies, clamped into the tensors as kernels/common/sequence.h does."""

    first_row: Tensor
    q_len: Tensor
    first_key: Tensor
    kv_len: Tensor


def by_operators(call: RaggedCall) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    query, spans = call.tensors.query, spans_of(call)
    tokens, heads, width = call.output_shape
    dtype = fp8.output_dtype(query)
    # Padding goes to one more row, which is dropped.
    output = query.new_zeros((tokens + 1, heads, width), dtype=dtype)
    lse_dtype = torch.promote_types(dtype, torch.float32)
    lse = query.new_full((heads, tokens + 1), -math.inf, dtype=lse_dtype)
    if parts := [_attend(call, spans, *group) for group in _groups(call, spans)]:
        rows, outputs, lses = zip(*parts, strict=True)
        output = output.index_copy(0, torch.cat(rows), torch.cat(outputs))
        lse = lse.index_copy(1, torch.cat(rows), torch.cat(lses, 1))
    elif call.needs_gradient:  # a rank whose batch is empty still takes part in the backward pass
        learners = [tensor for tensor in call.present if tensor.requires_grad]
        zero = sum(tensor.flatten()[:0].sum().to(dtype) for tensor in learners)
        output, lse = output + zero, lse + zero
    output, lse = output[:-1], lse[:, :-1].contiguous()
    if _may_read(call):
        return output, lse
    factor = _nan_if_overlong(call, spans)
    return output * factor, lse * factor


def gradients_by_operators(call: RaggedCall, wanted: Sequence[str]) -> list[Tensor]:
    """Of the tensors of these names. They hold all the scores, but have every derivative."""
    assert call.results
    of_results = [gradient for gradient in call.results[2:] if gradient is not None]
    create_graph = torch.is_grad_enabled()

    with _with_autograd(), modes.without_autocast():
        leaves = {name: as_leaf(getattr(call.tensors, name)) for name in wanted}
        forward = RaggedCall(call.tensors._replace(**leaves), call.max_q, call.max_k, call.options)
        pairs = zip(by_operators(forward), of_results, strict=False)
        linked = [(result, gradient) for result, gradient in pairs if result.requires_grad]
        if not linked:
            return [torch.zeros_like(tensor) for tensor in leaves.values()]
        results, gradients = zip(*linked, strict=True)
        settings: Any = {"create_graph": create_graph, "materialize_grads": True}
        return list(torch.autograd.grad(results, list(leaves.values()), gradients, **settings))


def spans_of(call: RaggedCall) -> Spans:
    tensors = call.tensors
    first_row, q_len = _between(tensors.query_offsets, tensors.query.shape[0])
    if call.paged:
        first_key, kv_len = torch.zeros_like(q_len), torch.full_like(q_len, _key_capacity(call))
    else:
        first_key, kv_len = _between(tensors.key_offsets, _key_capacity(call))
    if tensors.key_counts is not None:
        kv_len = kv_len.minimum(tensors.key_counts.clamp(min=0))
    return Spans(first_row, q_len, first_key, kv_len)


def _nan_if_overlong(call: RaggedCall, spans: Spans) -> Tensor:
    """1, or NaN if max_q or max_k was too small. As a factor it reaches the gradients too."""
    overlong = ((spans.q_len > call.max_q) | (spans.kv_len > call.max_k)).any()
    return torch.where(overlong, math.nan, 1.0)


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """Inside an operator of compiled code, the dispatcher has switched autograd off too."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(key, False):
        yield


def _between(offsets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    inside = offsets.long().clamp(0, size)
    return inside[:-1], (inside[1:] - inside[:-1]).clamp(min=0)


def _key_capacity(call: RaggedCall) -> int:
    key, table = call.tensors.key, call.tensors.page_table
    if table is None or key.shape[0] == 0:
        return key.shape[0]
    return table.shape[1] * key.shape[1]


def _may_read(call: RaggedCall) -> bool:
    """Whether reading the lengths neither waits for a device nor fixes them in a graph."""
    return modes.is_readable(call.tensors.query)


def _groups(call: RaggedCall, spans: Spans) -> Iterator[tuple[slice, int, int]]:
    """Sequences that are computed together, and the lengths that they are padded to."""
    if _may_read(call):
        lengths = zip(spans.q_len.tolist(), spans.kv_len.tolist(), strict=True)
        yield from ((slice(n, n + 1), q, k) for n, (q, k) in enumerate(lengths) if q)
        return
    query, key = call.tensors[:2]
    q_len = min(max(call.max_q, 1), query.shape[0])
    kv_len = min(max(call.max_k, 1), _key_capacity(call))
    elements = (q_len * query.shape[1] + kv_len * key.shape[-2]) * query.shape[2]
    step = max(_GROUP_ELEMENTS // max(elements, 1), 1)
    for first in range(0, call.batch if q_len else 0, step):
        yield slice(first, first + step), q_len, kv_len


def _attend(
    call: RaggedCall, all_spans: Spans, group: slice, q_len: int, kv_len: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The numbers of the group's rows, their outputs and their log-sum-exps."""
    tensors, spans = call.tensors, Spans(*(part[group] for part in all_spans))
    tokens, device = tensors.query.shape[0], tensors.query.device
    # These count from the start of each sequence, so they are negative in its padding.
    rows = torch.arange(-q_len, 0, device=device) + spans.q_len[:, None]
    keys = torch.arange(-kv_len, 0, device=device) + spans.kv_len[:, None]
    visible = keys >= 0
    if (left := (call.options.window or (None,))[0]) is not None:
        visible &= keys >= (spans.kv_len - spans.q_len - left)[:, None]
    packed_rows = spans.first_row[:, None] + rows.clamp(min=0)
    query = _gathered(tensors.query, (packed_rows.clamp(max=tokens - 1),), rows >= 0)
    slots = _slots(call, group, spans.first_key[:, None] + keys)
    key, value = (_gathered(tensor, slots, visible) for tensor in tensors[1:3])

    further = {name: t for name, t in call.further.items() if name in ("sinks", "dropout_seed")}
    for name in ("slopes", *DESCALES):
        if (table := getattr(tensors, name)) is not None:
            further[name] = table.expand(call.batch, table.shape[-1] if table.ndim else 1)[group]
    if call.options.dropout_p:
        entries = torch.arange(call.batch, device=device)[group]
        further[fallback.ORIGINS] = torch.stack([entries, rows[:, 0], spans.kv_len - kv_len], 1)
    options = call.options._replace(return_lse=True)
    padded = Call(query, key, value, visible[:, None, None], options, further)
    output, lse = fallback.by_pytorch(padded)
    numbers = packed_rows.where(rows >= 0, tokens).flatten()
    return numbers, output.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)


def _slots(call: RaggedCall, group: slice, keys: Tensor) -> tuple[Tensor, ...]:
    """An index into the keys and the values."""
    keys, cache = keys.clamp(0, max(_key_capacity(call) - 1, 0)), call.tensors.key
    if not call.paged:
        return (keys,)
    pages = call.tensors.page_table[group].gather(1, keys // max(cache.shape[1], 1))
    return pages.clamp(0, cache.shape[0] - 1), keys % max(cache.shape[1], 1)


def _gathered(tensor: Tensor, index: tuple[Tensor, ...], used: Tensor) -> Tensor:
    """[sequences, heads, length, dim], with 0 where it is not `used` and so may hold NaN."""
    if fp8.is_fp8(tensor):  # few operators take FP8, and its 0 is a byte of 0
        return _gathered(tensor.view(torch.uint8), index, used).view(tensor.dtype)
    return tensor[index].masked_fill(~used[..., None, None], 0).transpose(1, 2)
