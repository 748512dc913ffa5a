"""PyTorch's fused kernel for ragged batches, held to our contract.

It believes the offsets and the longest lengths, and leaves the rows of no sequence unwritten. So it
is given offsets inside the tensors, and those rows are set afterwards. The tuner times the bare
operators, through `operations/varlen.py`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tuner.core.problem import next_power_of_two
from tuner.operations.inputs import has_kernel_rows
from tuner.operations.varlen import score_keywords
from tuner.runtime import back_ends
from tuner.runtime.fallback import MAX_GRID
from tuner.runtime.ragged.call import RaggedCall

BACK_END = "flash"
_aten = torch.ops.aten


def serves(call: RaggedCall) -> bool:
    """The answer is the same for a whole bucket.

    Its pages must be multiples of 256 and it believes the table, so a cache is left to our kernels.
    """
    query, key, value = call.tensors[:3]
    options, results = call.options, call.results
    if not query.is_cuda or torch.version.hip or not back_ends.may_choose(BACK_END):
        return False
    if call.further.keys() != {"query_offsets", "key_offsets"} or options.softcap is not None:
        return False
    if call.scale <= 0 or key.dtype != query.dtype or query.shape[-1] % 8:
        return False
    if max(next_power_of_two(call.batch), query.shape[1]) > MAX_GRID:
        return False
    if results and (
        results.lse_gradient is not None or torch.are_deterministic_algorithms_enabled()
    ):
        return False
    if not all(map(has_kernel_rows, (query, key, value))):
        return False
    # PyTorch judges the card, the dtype and the heads as it would those of a dense call.
    with torch.inference_mode(False), torch.enable_grad():
        shapes = ((1, t.shape[1], 2, t.shape[2]) for t in (query, key, value))
        like: Any = {"dtype": query.dtype, "device": query.device, "requires_grad": bool(results)}
        dense = [torch.empty(shape, **like) for shape in shapes]
        asked = torch.backends.cuda.SDPAParams(*dense, None, 0.0, False, True)  # type: ignore
        return torch.backends.cuda.can_use_flash_attention(asked)


def forward(call: RaggedCall) -> Any:
    rows, keys = _offsets(call)
    lengths = _stated_lengths(call)
    arguments = (*call.tensors[:3], rows, keys, *lengths, 0.0, call.options.is_causal, False)
    output, lse, *_ = _aten._flash_attention_forward(*arguments, **_keywords(call))
    idle, overlong = _idle(rows, len(output)), _overlong(call, rows, keys)
    output = _finished(output, idle, overlong)
    if not call.options.return_lse:
        return output
    lse.masked_fill_(idle | lse.isposinf(), -math.inf)
    return output, lse.masked_fill_(overlong, math.nan)


def backward(call: RaggedCall) -> list[Tensor]:
    assert call.results
    (rows, keys), (output, lse, d_output, _) = _offsets(call), call.results
    lse = lse.masked_fill(lse.isneginf(), math.inf).contiguous()  # its mark of a row with no key
    state = lse.new_empty(2, dtype=torch.uint64)  # of dropout
    found = _aten._flash_attention_backward(
        *(d_output.contiguous(), *call.tensors[:3], output.contiguous(), lse, rows, keys),
        *(*_stated_lengths(call), 0.0, call.options.is_causal, state, state),
        **_keywords(call),
    )
    idle = _idle(rows, len(output)), *[_idle(keys, len(call.tensors.key))] * 2
    overlong = _overlong(call, rows, keys)
    return [_finished(g, unused, overlong) for g, unused in zip(found, idle, strict=True)]


def _offsets(call: RaggedCall) -> list[Tensor]:
    query, key, _, rows, keys = call.tensors[:5]
    inside = rows.clamp(0, len(query)).cummax(0).values
    is_same = keys is rows and len(key) == len(query)
    return [inside, inside if is_same else keys.clamp(0, len(key)).cummax(0).values]


def _stated_lengths(call: RaggedCall) -> tuple[int, int]:
    # Told of one query, it takes every sequence to have exactly one. And it drops a bound of the
    # window that reaches past the longest keys, whatever the queries.
    q_len = max(min(call.max_q, len(call.tensors.query)), 2)
    kv_len = max(min(call.max_k, len(call.tensors.key)), 1)
    return q_len, max(q_len, kv_len) if call.options.window else kv_len


def _keywords(call: RaggedCall) -> dict[str, Any]:
    window = call.options.window or (None, None)
    return score_keywords(call.scale, call.options.is_causal, window, _stated_lengths(call)[1])


def _idle(offsets: Tensor, count: int) -> Tensor:
    numbers = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return (numbers < offsets[0]) | (numbers >= offsets[-1])


def _overlong(call: RaggedCall, rows: Tensor, keys: Tensor) -> Tensor:
    q_len, kv_len = _stated_lengths(call)
    return (rows.diff() > q_len).logical_or_(keys.diff() > kv_len).any()


def _finished(rows: Tensor, idle: Tensor, overlong: Tensor) -> Tensor:
    """In one pass: 0 in the idle rows, or NaN in all if max_q or max_k was too small."""
    filler = rows.new_zeros(()).masked_fill_(overlong, math.nan)
    return torch.where((idle | overlong)[:, None, None], filler, rows)
