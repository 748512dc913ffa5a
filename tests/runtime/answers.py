"""Right answers that share no code with the product, and lookup files made to order."""

import math
from dataclasses import replace

import torch

from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.workload import parse_shape
from tuner.jobs.doctor.contract.served import normal as normal
from tuner.jobs.doctor.contract.served import qkv as qkv
from tuner.store.lookup import Choice, Entry, Lookup, lookup_text


def plain_attention(
    query,
    key,
    value,
    attn_mask=None,
    *,
    precision=torch.float64,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    align="top_left",
    window=None,
    softcap=None,
    sinks=None,
    factors=1,
):
    """The output and the log-sum-exp. In fp32 it rounds as the error rule's yardstick does.

    `factors` multiply the weights, as dropout does.
    """
    stored = precision if precision == torch.float64 else query.dtype
    query, key, value = (tensor.to(precision) for tensor in (query, key, value))
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / (softcap * torch.ones_like(scores))).tanh()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.where(attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.to(precision)

    q_len, kv_len = scores.shape[-2:]
    own_key = torch.arange(q_len) + (kv_len - q_len if align == "bottom_right" else 0)
    ahead = (torch.arange(kv_len) - own_key[:, None]).to(scores.device)
    left, right = (math.inf if end is None else end for end in window or (None, None))
    scores = scores.where((ahead >= -left) & (ahead <= (0 if is_causal else right)), -math.inf)

    if sinks is not None:
        column = sinks.to(precision).view(*scores.shape[-3:-2], 1, 1)
        scores = torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)
    weights = (scores.softmax(-1).nan_to_num(0)[..., :kv_len] * factors).to(stored).to(precision)
    return (weights @ value).to(stored), scores.logsumexp(-1)


def assert_right(result, query, key, value, attn_mask=None, **options):
    """Allows twice the error of plain fp32 attention, and the rounding of scores and output."""
    output, lse = result if isinstance(result, tuple) else (result, None)
    tensors = (query, key, value, attn_mask)
    exact, exact_lse = plain_attention(*tensors, **options)
    plain, _ = plain_attention(*tensors, precision=torch.float32, **options)
    assert (output.shape, output.dtype, output.device) == (exact.shape, query.dtype, query.device)

    scale = abs(options.get("scale") or query.shape[-1] ** -0.5)
    largest_score = scale * query.float().norm(dim=-1).max() * key.float().norm(dim=-1).max()
    rounding = torch.finfo(query.dtype).eps + torch.finfo().eps * (1 + largest_score.item())
    tolerance = 2 * (plain - exact).abs().max().item() + rounding * exact.abs().max().item()
    assert math.isfinite(tolerance)
    torch.testing.assert_close(output.double(), exact, rtol=0, atol=tolerance)
    if lse is not None:
        assert lse.dtype == torch.promote_types(query.dtype, torch.float32)
        torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-6, atol=4 * rounding)


def choice(kernel="cpu", **config):
    return Choice(
        kernel=kernel,
        config=Config(config),
        time_us=10.0,
        interval_us=(9.0, 11.0),
        error=0.0,
        tolerance=1.0,
        source_hash="",
        compiler="",
    )


def entry(shape, kernel="cpu", own=None, **config):
    fields = vars(choice(kernel, **config))
    return Entry(**fields, problem=parse_shape(shape).problem, run="made-to-order", own=own)


def write_lookup(path, *entries, device="cpu", **other_facts):
    facts = replace(open_backend(device).device, **other_facts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(lookup_text(Lookup(facts, entries)))
    return path
