"""Stands in for the operators behind PyTorch's `varlen_attn`, which have one for each pass.

Only their device kernels are replaced, so autograd and compiled code reach them as before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.jit import function
from tuner.runtime import hooks, tally
from tuner.runtime.options import Options
from tuner.runtime.ragged import counting, serving
from tuner.runtime.ragged.call import RaggedCall, Results, Tensors

NAMESPACE = "torch_attn"


def kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """They may be registered before PyTorch has defined the operators, or where it never does."""
    yield "_varlen_attn", functools.partial(_or_original, "_varlen_attn", _forward)
    yield "_varlen_attn_out", functools.partial(_or_original, "_varlen_attn_out", _into_out)
    yield (
        "_varlen_attn_backward",
        functools.partial(_or_original, "_varlen_attn_backward", _backward),
    )


def _or_original(name: str, stand_in: Callable[..., Any], *arguments: Any) -> Any:
    """A stand-in returns None for a call that it leaves to PyTorch."""
    if not function.this_thread.in_function:
        # A malformed call is PyTorch's to judge, with the error that callers expect.
        with contextlib.suppress(UsageError), torch.no_grad():
            if (result := stand_in(*arguments)) is not None:
                return result
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)


def _forward(query: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    output = torch.empty_like(query)  # compiled code counts on these strides
    if (lse := _into_out(output, query, *others)) is None:
        return None
    return output, lse, query.new_zeros(2, dtype=torch.uint64)  # the state of its dropout


def _into_out(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    _enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor | None:
    cu_seq_k = cu_seq_k if block_table is None else None
    tensors = Tensors(query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table)
    options = _options(is_causal, scale, window_size)
    # Whoever fixes the splits wants bits that do not depend on the batch, and ours may.
    if hooks.patched and num_splits is None:
        both = serving.serve(tensors, out, max_q, max_k, options, defers=True)
        return both and both[1]
    if tally.recording:
        counting.record(RaggedCall.parse(tensors, max_q, max_k, options))
    return None


def _backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    is_causal: bool,
    _dropout_state: Tensor,
    scale: float | None = None,
    window_size: list[int] | None = None,
) -> tuple[Tensor, ...] | None:
    tensors, results = (
        Tensors(query, key, value, cu_seq_q, cu_seq_k),
        Results(output, lse, d_output, None),
    )
    options = _options(is_causal, scale, window_size)
    if not hooks.patched:
        if tally.recording:
            counting.record(RaggedCall(tensors, max_q, max_k, options.validated(), results))
        return None
    if lse.shape != (query.shape[1], query.shape[0]):  # PyTorch's forward pass on ROCm pads it
        return None
    # PyTorch's forward pass marks a row that sees no key with +inf.
    results = results._replace(lse=lse.masked_fill(lse.isposinf(), -torch.inf))
    found = serving.serve_backward(tensors, results, max_q, max_k, options, defers=True)
    return found and tuple(map(_laid_out_like, tensors, found))


def _options(is_causal: bool, scale: float | None, window_size: list[int] | None) -> Options:
    left, right = (None if reach < 0 else reach for reach in window_size or (-1, -1))
    is_causal = is_causal or right == 0
    window = (left, None if is_causal else right)
    return Options(0.0, is_causal, scale, True, "bottom_right", window, return_lse=True)


def _laid_out_like(tensor: Tensor, gradient: Tensor) -> Tensor:
    like = torch.empty_like(tensor, device="meta")
    is_so = like.stride() == gradient.stride()
    return gradient if is_so else torch.empty_like(tensor).copy_(gradient)
