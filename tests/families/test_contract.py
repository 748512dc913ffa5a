"""What every family owes its callers. The inputs here have each broken a public kernel."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.runtime.answers import assert_right, normal, qkv
from tuner.backends import open_backend
from tuner.core.problem import Problem
from tuner.families import NAMES, built_in
from tuner.jit.build import Builder
from tuner.operations.inputs import TORCH_DTYPES

# Every variant that this file compiles: dtype, head_dim, v_head_dim, mask and softcap.
VARIANTS = [
    ("fp16", 128, 128, "none", None),
    ("fp16", 64, 64, "bool", None),
    ("fp16", 64, 64, "bias", None),
    ("bf16", 64, 64, "none", None),
    ("bf16", 64, 64, "bias", None),
    ("bf16", 36, 20, "bool", 5.0),
    ("bf16", 256, 256, "bias_fp32", 5.0),
    ("fp32", 64, 64, "bias", None),
]


class Served:
    """Calls one family through `tuner.attention`, and makes sure that nothing else stands in."""

    def __init__(self, name):
        self.family = built_in(name)
        self.backend = open_backend("cpu" if name == "cpu" else "cuda")
        self.device = self.backend.torch_device

    def require(self, dtype="fp16", head_dim=128, v_head_dim=None):
        problem = Problem(1, 1, 64, head_dim, v_head_dim=v_head_dim, dtype=dtype)
        if refusal := self.family.refusal(problem, self.backend.device):
            pytest.skip(f"{self.family.name}: {refusal}")

    def compile_on_all_cores(self):
        facts = self.backend.device
        with Builder() as builder:
            builds = []
            for dtype, head_dim, v_head_dim, mask, softcap in VARIANTS:
                for q_len in (1, 40, 100, 150, 300):
                    problem = Problem(
                        *(2, 2, q_len, head_dim, 2, q_len, v_head_dim, dtype),
                        mask=mask.removesuffix("_fp32"),
                        softcap=softcap,
                    )
                    if not self.family.refusal(problem, facts):
                        variant = problem.variant(fp32_bias=mask == "bias_fp32")
                        config = self.family.starts(problem, variant, facts)[0]
                        builds.append(builder.submit(self.family.source(variant, config, facts)))
            for build in builds:
                build.result()

    def qkv(self, *sizes, dtype=torch.float16, head_dim=128, **more):
        return qkv(*sizes, head_dim=head_dim, dtype=dtype, device=self.device, **more)

    def __call__(self, *tensors, **options):
        options |= {"kernel": self.family.name, "return_lse": True}
        explanation = tuner.explain(*tensors, **options)
        assert explanation.kernel == self.family.name, explanation.reason
        return tuner.attention(*tensors, **options)

    def check(self, *tensors, **options):
        result = self(*tensors, **options)
        assert_right(result, *tensors, **options)
        return result


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in NAMES if name != "cpu"]


@functools.cache
def prepared(name):
    served = Served(name)
    served.require()
    served.compile_on_all_cores()
    return served


@pytest.fixture(params=["cpu", *ON_GPU])
def served(request):
    return prepared(request.param)


@pytest.mark.parametrize("q_len", [1, 48])
def test_rows_beyond_the_keys_in_a_cache_are_never_used(served, q_len):
    query, key, value = served.qkv(2, 4, q_len, 48)
    caches = torch.full((2, 2, 4, 128, 128), math.nan, dtype=key.dtype, device=key.device)
    caches[0, :, :, :48], caches[1, :, :, :48] = key, value
    output, _ = served(query, *caches[:, :, :, :48])
    assert torch.equal(output, served.check(query, key, value)[0])


@pytest.mark.parametrize("far_dim", [0, 1, 2], ids=["batch", "head", "row"])
def test_offsets_above_2_to_the_31(served, far_dim):
    strides = [9 * 128, 3 * 128, 128, 1]
    strides[far_dim] = 2**30 + 1024
    # Only the pages that are written take up a CPU's memory.
    memory = torch.empty(2**31 + 2**15, dtype=torch.float16, device=served.device)
    dense = served.qkv(3, 3, 3)
    far = [memory.as_strided(t.shape, strides, 4096 * n).copy_(t) for n, t in enumerate(dense)]
    assert_right(served(*far), *dense)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536), (300, 220)])
def test_more_heads_than_a_grid_axis_holds(served, batch, heads):
    query, key, value = served.qkv(1, 1, 1, 2)
    last_differs = torch.linspace(-2, 2, batch * heads, device=served.device).half()
    queries = query * last_differs.view(batch, heads, 1, 1)
    served.check(queries, key, value)


def test_very_low_scores_give_the_mean_of_the_values(served):
    query, key, value = served.qkv(1, 2, 70, 200)
    output, _ = served(torch.full_like(query, 30), torch.full_like(key, -30), value)
    mean = value.float().mean(2, keepdim=True).expand_as(output)
    torch.testing.assert_close(output.float(), mean, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("q_len", [1, 200])
def test_huge_equal_scores_give_the_mean_of_the_values(served, q_len):
    tensors = served.qkv(1, 2, q_len, 200, dtype=torch.bfloat16, head_dim=64)
    query, key, value = (torch.full_like(tensor, 133120) for tensor in tensors)
    assert (served(query, key, value)[0] == 133120).all()


@pytest.mark.parametrize("q_len", [1, 200])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "factor"),
    [("fp16", 128, 300), ("fp16", 128, 1e4), ("bf16", 64, 300), ("bf16", 64, 1e5)],
)
def test_a_huge_score_gives_exactly_its_value(served, dtype, head_dim, factor, q_len):
    query, key, value = served.qkv(2, 2, q_len, 700, dtype=TORCH_DTYPES[dtype], head_dim=head_dim)
    query, key = query * factor, key * factor
    best = (query.double() @ key.double().mT).topk(2)
    clear = best.values[..., 0] > 1.01 * best.values[..., 1]
    output, lse = served(query, key, value)
    assert output.isfinite().all()
    assert torch.equal(output[clear], value.take_along_dim(best.indices[..., :1], 2)[clear])
    torch.testing.assert_close(lse, best.values[..., 0].float() * head_dim**-0.5, rtol=1e-4, atol=0)


def test_rows_that_the_mask_hides_are_zero(served):
    query, key, value = served.qkv(2, 2, 70, 150, head_dim=64)
    mask = normal(2, 1, 70, 150, device=served.device) > 0
    mask[:, :, [0, 33, 69]] = False
    output, lse = served.check(query, key, value, mask)
    assert not output[:, :, [0, 33, 69]].any()
    assert (lse[:, :, [0, 33, 69]] == -math.inf).all()


def test_rows_above_a_bottom_right_diagonal_are_zero(served):
    output, lse = served.check(*served.qkv(1, 2, 5, 2), is_causal=True, align="bottom_right")
    assert not output[:, :, :3].any()
    assert (lse[:, :, :3] == -math.inf).all()


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_a_mask_of_the_most_negative_finite_value(served, dtype, q_len):
    served.require(dtype, 64)
    query, key, value = served.qkv(2, 2, q_len, 300, dtype=TORCH_DTYPES[dtype], head_dim=64)
    mask = query.new_zeros(2, 1, q_len, 300)
    mask[0] = mask[1, ..., :200] = torch.finfo(query.dtype).min
    output, lse = served(query, key, value, mask)
    assert output.isfinite().all()
    assert lse.isfinite().all()
    assert_right(output[1], query[1], key[1, :, 200:], value[1, :, 200:])


@pytest.mark.parametrize("q_len", [1, 64])
def test_a_long_sum_does_not_overflow_fp16(served, q_len):
    query, key, value = served.qkv(1, 1, q_len, 4096)
    output, _ = served(torch.zeros_like(query), key, torch.full_like(value, 1000))
    assert (output == 1000).all()


def test_only_the_values_are_transposed(served):
    query, key, value = served.qkv(2, 2, 40, 128)
    served.check(query, key, value.mT.contiguous().mT)


def test_a_contiguous_bias_with_43_keys(served):
    query, key, value = served.qkv(2, 3, 43, head_dim=64)
    served.check(query, key, value, normal(2, 3, 43, 43, dtype=query.dtype, device=query.device))


@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "mask"])
def test_a_pointer_off_by_one_element(served, which):
    tensors = [tensor.contiguous() for tensor in served.qkv(2, 2, 64, head_dim=64)]
    tensors.append(normal(2, 2, 64, 64, dtype=torch.float16, device=served.device))
    served.check(*tensors)  # the same shapes and strides, aligned, have been seen before
    aligned = tensors[which]
    tensors[which] = aligned.new_empty(aligned.numel() + 1)[1:].view_as(aligned).copy_(aligned)
    served.check(*tensors)


@pytest.mark.parametrize("q_len", [1, 200])
def test_padding_on_either_side(served, q_len):
    query, key, value = served.qkv(3, 4, q_len, 700, head_dim=64, kv_heads=2)
    mask = torch.ones(3, 1, 1, 700, dtype=torch.bool, device=served.device)
    mask[0, ..., :650] = mask[1, ..., 3:] = mask[2, ..., 100:600] = False
    served.check(query, key, value, mask, enable_gqa=True, is_causal=True, align="bottom_right")


def assert_never_used(served, unused, filling, query, key, value, mask=None, **options):
    filled = (rows.masked_fill(unused[..., None], filling) for rows in (key, value))
    assert_right(served(query, *filled, mask, **options), query, key, value, mask, **options)


@pytest.mark.parametrize("q_len", [1, 100])
@pytest.mark.parametrize("slots", [32, 128, 2048])
@pytest.mark.parametrize("kind", ["bool", "bias", "bias for each head"])
def test_padding_at_either_end_never_reaches_the_output(served, kind, slots, q_len):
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
        assert_never_used(served, padding, filling, *tensors, mask, enable_gqa=True)


@pytest.mark.parametrize("q_len", [1, 37, 300])
def test_keys_outside_every_row_s_band_never_reach_the_output(served, q_len):
    tensors = served.qkv(2, 2, q_len, 2048)
    keys = torch.arange(2048, device=served.device)
    assert_never_used(served, keys >= q_len, math.nan, *tensors, is_causal=True)
    window = {"window": (501, 0), "align": "bottom_right"}
    assert_never_used(served, keys < 2048 - q_len - 501, math.nan, *tensors, **window)


def test_the_output_follows_the_querys_layout(served):
    query, key, value = served.qkv(2, 3, 20)
    assert served(query, key, value)[0].stride() == query.stride()
    assert served(query.contiguous(), key, value)[0].is_contiguous()


@pytest.mark.parametrize("served", ON_GPU, indirect=True)
@pytest.mark.parametrize("q_len", [1, 200])
def test_a_graph_captured_on_a_side_stream_sees_new_inputs(served, q_len):
    tensors = served.qkv(2, 4, q_len, 2000)
    served(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = served(*tensors)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_right(result, *tensors)


@pytest.mark.parametrize("served", ON_GPU, indirect=True)
def test_tensors_on_another_device_than_the_current_one(served):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        served.check(*(tensor.to("cuda:1") for tensor in served.qkv(2, 4, 100)))
        assert torch.cuda.current_device() == 0


LENGTHS = st.integers(1, 300) | st.sampled_from([1, 2, 16, 63, 64, 65, 127, 128, 129, 256])
REACHES = st.none() | st.integers(0, 150)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_any_shape_band_and_mask_matches_float64(served, variant):
    dtype, head_dim, v_head_dim, mask_kind, softcap = variant
    served.require(dtype, head_dim, v_head_dim)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(
        sizes=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 5), LENGTHS, LENGTHS),
        broadcast=st.tuples(*[st.booleans()] * 4),
        heads_first=st.booleans(),
        is_causal=st.booleans(),
        align=st.sampled_from(["top_left", "bottom_right"]),
        window=st.none() | st.tuples(REACHES, REACHES),
        scale=st.sampled_from([None, 0.5, -0.1]),
    )
    def holds(sizes, broadcast, heads_first, **options):
        batch, kv_heads, group, q_len, kv_len = sizes
        scores = (batch, kv_heads * group, q_len, kv_len)
        dims = {"head_dim": head_dim, "v_head_dim": v_head_dim, "kv_heads": kv_heads}
        tensors = served.qkv(*scores, dtype=TORCH_DTYPES[dtype], **dims)
        tensors = [tensor.contiguous() if heads_first else tensor for tensor in tensors]
        mask_sizes = (1 if one else size for one, size in zip(broadcast, scores, strict=True))
        noise = normal(*mask_sizes, device=served.device, seed=7)
        masks = {"bool": noise > -0.5, "bias": noise.to(tensors[0].dtype), "bias_fp32": noise}
        served.check(*tensors, masks.get(mask_kind), enable_gqa=True, softcap=softcap, **options)

    holds()
