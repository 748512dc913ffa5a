"""Plain float64 attention, and how far from it a correct kernel may be."""

import math
import random

import torch
from torch import Tensor

from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.operations.expected import Expected, Reference, largest_gap
from tuner.operations.inputs import Inputs

_CHUNK_ELEMENTS = 2**23  # bounds the memory of one step, whatever the problem's size
_SAMPLE_SCORES = 2**23
_NEGLIGIBLE_DISTANCE = 16.0  # a score so far below its row's largest weighs less than fp32 shows
_FP32_EPSILON = torch.finfo(torch.float32).eps


def reference(inputs: Inputs, exact_scores: bool = False) -> Reference:
    problem, device = inputs.problem, inputs.query.device
    heads, rows = (torch.tensor(picks, device=device) for picks in _sample(problem))
    head_elements = problem.kv_len * (problem.head_dim + problem.v_head_dim + len(rows))
    parts, plain_error, plain_lse_error, largest_score = [], 0.0, 0.0, 0.0
    with torch.autocast(device.type, enabled=False), torch.no_grad():
        for chunk in heads.split(max(1, _CHUNK_ELEMENTS // head_elements)):
            output, lse, score = _attend(inputs, chunk, rows, torch.float64)
            plain, plain_lse, _ = _attend(inputs, chunk, rows, torch.float32)
            plain_error = max(plain_error, largest_gap(plain, output))
            plain_lse_error = max(plain_lse_error, largest_gap(plain_lse, lse))
            largest_score = max(largest_score, score)
            parts.append((output, lse))
    output, lse = (torch.cat(pieces) for pieces in zip(*parts, strict=True))

    # The rounding term has the output's own rounding, and that of an fp32 score, which the
    # exponential turns into a relative error of the probability.
    score_rounding = _FP32_EPSILON * (1 + largest_score)
    weight_rounding = _FP32_EPSILON * _NEGLIGIBLE_DISTANCE if exact_scores else score_rounding
    rounding = (torch.finfo(inputs.query.dtype).eps + weight_rounding) * output.abs().max().item()
    tolerance = 2 * plain_error + rounding
    if not math.isfinite(tolerance):
        raise TunerError(f"{problem}: the reference is not finite, so nothing can be checked")
    # A kernel may sum the probabilities after rounding them to the input type.
    lse_tolerance = 2 * plain_lse_error + torch.finfo(inputs.query.dtype).eps + 8 * score_rounding
    index = (heads[:, None] // problem.heads, heads[:, None] % problem.heads, rows)
    return {
        "output": Expected("output", index, output, plain_error, tolerance),
        "lse": Expected("log-sum-exp", index, lse, plain_lse_error, lse_tolerance),
    }


def _sample(problem: Problem) -> tuple[list[int], list[int]]:
    """Which heads (counted across the batch) and rows to compute; always the first and last."""
    chooser = random.Random(0)

    def pick(total: int, count: int) -> list[int]:
        if total <= max(count, 2):
            return list(range(total))
        return sorted([0, total - 1, *chooser.sample(range(1, total - 1), max(count - 2, 0))])

    lines = _SAMPLE_SCORES // problem.kv_len
    heads = problem.batch * problem.heads
    rows = pick(problem.q_len, max(32, lines // min(heads, 16)))
    return pick(heads, max(4, lines // max(len(rows), 16))), rows


def _attend(
    inputs: Inputs, heads: Tensor, rows: Tensor, precision: torch.dtype
) -> tuple[Tensor, Tensor, float]:
    """The output, the log-sum-exp and the largest score's size. fp32 rounds as a kernel does."""
    problem = inputs.problem
    stored = precision if precision == torch.float64 else inputs.query.dtype
    batch, head = heads // problem.heads, heads % problem.heads
    kv_head = head // (problem.heads // problem.kv_heads)
    index = (batch[:, None], head[:, None], rows)

    keys = inputs.key[batch, kv_head].to(precision)
    scores = _product(inputs.query[index].to(precision), keys.mT) * inputs.scale
    largest_score = scores.abs().max().item()
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if inputs.mask is not None:
        mask = inputs.mask.expand(problem.batch, problem.heads, problem.q_len, -1)[index]
        scores = scores.masked_fill(~mask, -math.inf) if problem.mask == "bool" else scores + mask
    first, last = problem.band
    offsets = torch.arange(problem.kv_len, device=rows.device) - rows[:, None]
    scores = scores.masked_fill((offsets < first) | (offsets > last), -math.inf)

    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse[..., None] == -math.inf, 0)
    values = inputs.value[batch, kv_head].to(precision)
    return _product(weights.to(stored).to(precision), values).to(stored), lse, largest_score


def _product(left: Tensor, right: Tensor) -> Tensor:
    # An application that allows TF32 must not widen the tolerance.
    if left.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (left.cpu() @ right.cpu()).to(left.device)
    return left @ right
