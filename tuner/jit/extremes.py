"""Turns random inputs into extreme ones, and gives the right answer for them."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from tuner.operations import operation_of
from tuner.operations.expected import Reference
from tuner.operations.inputs import Inputs

# The shares of a row's keys at which its padding ends and begins again. The last leaves nothing.
_UNPADDED = ((0.0, 0.29), (0.355, 1.0), (0.105, 0.61), (0.0, 1.0), (0.5, 0.5))


def with_huge_scores(inputs: Inputs) -> tuple[Inputs, Reference]:
    """Rows of either sign, whose scores run from about 1e6 to 1e10.

    Q and K are small whole numbers times powers of two, so fp32 holds each score exactly, and a
    row must be the mean of the values whose keys tie for its largest score.
    """

    def whole(tensor: Tensor) -> Tensor:
        return (2 * tensor.abs()).ceil().clamp(1, 4)

    rows = torch.arange(inputs.problem.q_len, device=inputs.query.device)[:, None]
    factors = ((1 - rows % 2 * 2) << rows // 2 % 14).to(inputs.query.dtype)
    query, key, mask = whole(inputs.query) * factors, whole(inputs.key) * 2**13, inputs.mask
    if mask is not None and mask.dtype != torch.bool:
        mask = torch.zeros_like(mask)  # fp32 could add no other bias to such scores
    huge = replace(inputs, query=query, key=key, mask=mask, scale=1.0)
    return huge, operation_of(huge.problem).reference(huge, exact_scores=True)


def with_nan_in_padding(inputs: Inputs) -> tuple[Inputs, Reference]:
    """K and V hold NaN at either end, wherever the band or a padding mask hides them."""
    problem, mask = inputs.problem, inputs.mask
    keys = torch.arange(problem.kv_len, device=inputs.key.device)
    first, last = problem.band
    unseen = (keys < first) | (keys >= problem.q_len + last)
    if mask is not None:
        heads = min(mask.shape[1], problem.kv_heads)
        shares = itertools.islice(itertools.cycle(_UNPADDED), problem.batch * heads)
        ends = [(round(a * problem.kv_len), round(b * problem.kv_len)) for a, b in shares]
        padding = torch.stack([(keys < begin) | (keys >= end) for begin, end in ends])
        padding = padding.view(problem.batch, heads, -1)
        of_queries = padding.repeat_interleave(mask.shape[1] // heads, 1)[:, :, None]
        mask = mask.masked_fill(of_queries, False if mask.dtype == torch.bool else -math.inf)
        unseen = unseen | padding
    clean = inputs.changed(mask=mask)
    key, value = (t.masked_fill(unseen[..., None], math.nan) for t in (clean.key, clean.value))
    return replace(clean, key=key, value=value), operation_of(problem).reference(clean)


def with_very_low_scores(inputs: Inputs) -> tuple[Inputs, Reference]:
    """A key past the end scores 0, and gets an infinite weight unless the kernel hides it."""
    query, key = torch.full_like(inputs.query, 30), torch.full_like(inputs.key, -30)
    low = inputs.changed(query=query, key=key, scale=0.125)
    return low, operation_of(low.problem).reference(low)


def with_lowest_bias(inputs: Inputs) -> tuple[Inputs, Reference]:
    """Pads on the left with the lowest finite bias, as Transformers does.

    The first rows see only padding and weigh it evenly, which their log-sum-exp is too large to
    show. fp16's lowest value is too high to swallow a score, so such a bias stays as it is.
    """
    mask = inputs.mask
    if mask is not None and mask.dtype in (torch.bfloat16, torch.float32):
        mask[..., : mask.shape[3] // 8] = torch.finfo(mask.dtype).min
    padded = inputs.changed(mask=mask)
    return padded, operation_of(padded.problem).reference(padded)
