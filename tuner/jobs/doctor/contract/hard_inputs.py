"""Inputs that have each broken a public kernel. A check raises AssertionError if a family fails."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tuner.jobs.doctor.contract.served import VARIANTS, Served, normal, require

F = TypeVar("F", bound=Callable[..., None])

HARD_INPUTS: dict[str, Callable[[Served], None]] = {}
GPU_ONLY: set[str] = set()


def hard(gpu_only: bool = False, **choices: Sequence[Any]) -> Callable[[F], F]:
    """Enters a check in `HARD_INPUTS`, once for each combination of its arguments' choices."""

    def enter(check: F) -> F:
        for values in itertools.product(*choices.values()):
            arguments = dict(zip(choices, values, strict=True))
            words = [check.__name__.replace("_", " "), *map("{}={}".format, choices, values)]
            HARD_INPUTS[name := ", ".join(words)] = functools.partial(check, **arguments)
            GPU_ONLY.update([name] if gpu_only else [])
        return check

    return enter


@hard(q_len=[1, 48])
def rows_beyond_the_keys_in_a_cache_are_never_used(served: Served, q_len: int) -> None:
    query, key, value = served.qkv(2, 4, q_len, 48)
    caches = torch.full((2, 2, 4, 128, 128), math.nan, dtype=key.dtype, device=key.device)
    caches[0, :, :, :48], caches[1, :, :, :48] = key, value
    output, _ = served(query, *caches[:, :, :, :48])
    _require_equal(output, served.check(query, key, value)[0])


@hard(far=["batch", "head", "row"])
def offsets_above_2_to_the_31(served: Served, far: str) -> None:
    strides = [9 * 128, 3 * 128, 128, 1]
    strides[("batch", "head", "row").index(far)] = 2**30 + 1024
    dense = served.qkv(3, 3, 3)
    # Only the pages that are written take up a CPU's memory.
    memory = torch.empty(2**31 + 2**15, dtype=torch.float16, device=served.device)
    spread = [memory.as_strided(t.shape, strides, 4096 * n).copy_(t) for n, t in enumerate(dense)]
    served.judge(served(*spread), *dense)


@hard(outer=[(65536, 1), (1, 65536), (300, 220)])
def more_heads_than_a_grid_axis_holds(served: Served, outer: tuple[int, int]) -> None:
    query, key, value = served.qkv(1, 1, 1, 2)
    last_differs = torch.linspace(-2, 2, math.prod(outer), device=served.device).half()
    served.check(query * last_differs.view(*outer, 1, 1), key, value)


@hard()
def very_low_scores_give_the_mean_of_the_values(served: Served) -> None:
    query, key, value = served.qkv(1, 2, 70, 200)
    output, _ = served(torch.full_like(query, 30), torch.full_like(key, -30), value)
    mean = value.float().mean(2, keepdim=True).expand_as(output)
    torch.testing.assert_close(output.float(), mean, rtol=1e-3, atol=1e-4)


@hard(q_len=[1, 200])
def huge_equal_scores_give_the_mean_of_the_values(served: Served, q_len: int) -> None:
    tensors = served.qkv(1, 2, q_len, 200, dtype="bf16", head_dim=64)
    output, _ = served(*(torch.full_like(tensor, 133120) for tensor in tensors))
    _require_equal(output, 133120)


@hard(dtype=["fp16"], head_dim=[128], factor=[300, 1e4], q_len=[1, 200])
@hard(dtype=["bf16"], head_dim=[64], factor=[300, 1e5], q_len=[1, 200])
def a_huge_score_gives_exactly_its_value(
    served: Served, dtype: str, head_dim: int, factor: float, q_len: int
) -> None:
    query, key, value = served.qkv(2, 2, q_len, 700, dtype=dtype, head_dim=head_dim)
    query, key = query * factor, key * factor
    best = (query.double() @ key.double().mT).topk(2)
    clear = best.values[..., 0] > 1.01 * best.values[..., 1]
    output, lse = served(query, key, value)
    require(output.isfinite().all(), "the output is not finite")
    _require_equal(output[clear], value.take_along_dim(best.indices[..., :1], 2)[clear])
    torch.testing.assert_close(lse, best.values[..., 0].float() * head_dim**-0.5, rtol=1e-4, atol=0)


@hard()
def rows_that_the_mask_hides_are_zero(served: Served) -> None:
    query, key, value = served.qkv(2, 2, 70, 150, head_dim=64)
    mask = normal(2, 1, 70, 150, device=served.device) > 0
    mask[:, :, [0, 33, 69]] = False
    output, lse = served.check(query, key, value, mask)
    _require_equal(output[:, :, [0, 33, 69]], 0)
    _require_equal(lse[:, :, [0, 33, 69]], -math.inf)


@hard()
def rows_above_a_bottom_right_diagonal_are_zero(served: Served) -> None:
    output, lse = served.check(*served.qkv(1, 2, 5, 2), is_causal=True, align="bottom_right")
    _require_equal(output[:, :, :3], 0)
    _require_equal(lse[:, :, :3], -math.inf)


@hard(dtype=["fp16", "bf16", "fp32"], q_len=[1, 70])
def a_mask_of_the_most_negative_finite_value(served: Served, dtype: str, q_len: int) -> None:
    query, key, value = served.qkv(2, 2, q_len, 300, dtype=dtype, head_dim=64)
    mask = query.new_zeros(2, 1, q_len, 300)
    mask[0] = mask[1, ..., :200] = torch.finfo(query.dtype).min
    output, lse = served(query, key, value, mask)
    require(output.isfinite().all(), "the output is not finite")
    require(lse.isfinite().all(), "the log-sum-exp is not finite")
    served.judge(output[1:], query[1:], key[1:, :, 200:], value[1:, :, 200:])


@hard(q_len=[1, 64])
def a_long_sum_does_not_overflow_fp16(served: Served, q_len: int) -> None:
    query, key, value = served.qkv(1, 1, q_len, 4096)
    output, _ = served(torch.zeros_like(query), key, torch.full_like(value, 1000))
    _require_equal(output, 1000)


@hard()
def only_the_values_are_transposed(served: Served) -> None:
    query, key, value = served.qkv(2, 2, 40, 128)
    served.check(query, key, value.mT.contiguous().mT)


@hard()
def a_contiguous_bias_with_43_keys(served: Served) -> None:
    query, key, value = served.qkv(2, 3, 43, head_dim=64)
    served.check(query, key, value, normal(2, 3, 43, 43, dtype=query.dtype, device=query.device))


@hard(which=["query", "key", "value", "mask"])
def a_pointer_off_by_one_element(served: Served, which: str) -> None:
    query, key, value = (tensor.contiguous() for tensor in served.qkv(2, 2, 64, head_dim=64))
    mask = normal(2, 2, 64, 64, dtype=torch.float16, device=served.device)
    tensors = {"query": query, "key": key, "value": value, "mask": mask}
    served.check(*tensors.values())  # the same shapes and strides, aligned, have been seen before
    aligned = tensors[which]
    tensors[which] = aligned.new_empty(aligned.numel() + 1)[1:].view_as(aligned).copy_(aligned)
    served.check(*tensors.values())


@hard(q_len=[1, 200])
def padding_on_either_side(served: Served, q_len: int) -> None:
    query, key, value = served.qkv(3, 4, q_len, 700, head_dim=64, kv_heads=2)
    mask = torch.ones(3, 1, 1, 700, dtype=torch.bool, device=served.device)
    mask[0, ..., :650] = mask[1, ..., 3:] = mask[2, ..., 100:600] = False
    served.check(query, key, value, mask, enable_gqa=True, is_causal=True, align="bottom_right")


@hard(kind=["bool", "bias", "bias for each head"], slots=[32, 128, 2048], q_len=[1, 100])
def padding_at_either_end_never_reaches_the_output(
    served: Served, kind: str, slots: int, q_len: int
) -> None:
    ends = [(0, 32), (0, 64), (0, 96), (0, 48), (0, 37), (37, 128), (5, 30), (127, 128), (9, 9)]
    keys = torch.arange(slots, device=served.device) * 128 / slots
    padding = torch.stack([(keys < begin) | (keys >= end) for begin, end in ends])[:, None]
    tensors = served.qkv(len(ends), 4, q_len, slots, head_dim=64, kv_heads=2)
    if kind == "bool":
        mask = ~padding[:, :, None]
    elif kind == "bias":
        mask = torch.where(padding[:, :, None], -math.inf, 0).half()
    else:
        padding = torch.cat([padding, padding.flip(0)], 1)
        mask = normal(len(ends), 4, 1, slots, dtype=torch.float16, device=served.device)
        mask[padding.repeat_interleave(2, 1)[:, :, None]] = -math.inf
    for filling in (math.nan, math.inf):
        _require_never_used(served, padding, filling, [*tensors, mask], enable_gqa=True)


@hard(q_len=[1, 37, 300])
def keys_outside_every_band_never_reach_the_output(served: Served, q_len: int) -> None:
    tensors = served.qkv(2, 2, q_len, 2048)
    keys = torch.arange(2048, device=served.device)
    _require_never_used(served, keys >= q_len, math.nan, tensors, is_causal=True)
    window = {"window": (501, 0), "align": "bottom_right"}
    _require_never_used(served, keys < 2048 - q_len - 501, math.nan, tensors, **window)


@hard()
def the_output_follows_the_layout_of_the_query(served: Served) -> None:
    transposed, key, value = served.qkv(2, 3, 20)
    for query in (transposed, transposed.contiguous()):
        strides = served(query, key, value)[0].stride()
        require(strides == query.stride(), f"its strides are {strides}, not {query.stride()}")


@hard(gpu_only=True, q_len=[1, 200])
def a_graph_captured_on_a_side_stream_sees_new_inputs(served: Served, q_len: int) -> None:
    tensors = served.qkv(2, 4, q_len, 2000)
    served(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = served(*tensors)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    served.judge(result, *tensors)


@hard(variant=VARIANTS)
def ragged_prompts_and_decoding(served: Served, variant: tuple[Any, ...]) -> None:
    check_shape(served, variant, (2, 2, 3, 129, 257))
    check_shape(served, variant, (1, 1, 2, 300, 300), heads_first=True, window=(70, 9))
    padding = (False, True, True, False)
    check_shape(served, variant, (3, 2, 4, 1, 299), padding, is_causal=True, align="bottom_right")


def check_shape(
    served: Served,
    variant: tuple[Any, ...],
    sizes: tuple[int, ...],
    broadcast: tuple[bool, ...] = (False,) * 4,
    heads_first: bool = False,
    **options: Any,
) -> None:
    """`sizes` are batch, KV heads, heads in a group, q_len and kv_len. The mask may `broadcast`."""
    dtype, head_dim, v_head_dim, mask_kind, softcap = variant
    batch, kv_heads, group, q_len, kv_len = sizes
    scores = (batch, kv_heads * group, q_len, kv_len)
    dims = {"head_dim": head_dim, "v_head_dim": v_head_dim, "kv_heads": kv_heads}
    tensors = served.qkv(*scores, dtype=dtype, **dims)
    tensors = [tensor.contiguous() if heads_first else tensor for tensor in tensors]
    mask_sizes = (1 if one else size for one, size in zip(broadcast, scores, strict=True))
    noise = normal(*mask_sizes, device=served.device, seed=7)
    masks = {"bool": noise > -0.5, "bias": noise.to(tensors[0].dtype), "bias_fp32": noise}
    served.check(*tensors, masks.get(mask_kind), enable_gqa=True, softcap=softcap, **options)


def _require_equal(actual: Tensor, expected: Tensor | float) -> None:
    whole = expected if isinstance(expected, Tensor) else torch.full_like(actual, expected)
    torch.testing.assert_close(actual, whole, rtol=0, atol=0)


def _require_never_used(
    served: Served, unused: Tensor, filling: float, tensors: list[Tensor], **options: Any
) -> None:
    query, key, value, *mask = tensors
    filled = (rows.masked_fill(unused[..., None], filling) for rows in (key, value))
    served.judge(served(query, *filled, *mask, **options), *tensors, **options)
