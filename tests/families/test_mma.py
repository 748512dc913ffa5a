"""The mma family, on the emulator and on a GPU. test_contract.py has what all families owe."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.devices import A100, GTX_1650_TI, H100, MI300X, RTX_4090, RX_7900_XTX, T4, V100
from tests.emulator.emulator import Emulator
from tests.samples import (
    assert_passes,
    biased,
    random_case,
    random_config,
    random_padded_case,
    random_variant,
)
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.dtypes import DTYPES
from tuner.core.problem import Problem, ragged_sizes
from tuner.core.workload import read_workload
from tuner.families.mma import FAMILY
from tuner.jit.build import Builder, build
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import random_inputs

CHESS = Problem(64, 24, 64, 32, mask="bias")
DECODING = Problem(1, 32, 1, 128, kv_heads=8, kv_len=8192, dtype="bf16")

PAGED = replace(DECODING, **ragged_sizes("1*8", "8192*8", 16))
RAGGED_PARAMETERS = {"tile_cost": 5, "prefetch_keys": 16}


def default(problem, device=H100, **changes):
    return Config(FAMILY.starts(problem, problem.variant(), device)[0], **changes)


def plan(problem, config, device=H100):
    return FAMILY.plan(problem, problem.variant(), config, device)


def emulated(problem, device=H100, **values):
    """Equal variants and compiled values share one build."""
    return Emulator(device).kernel(FAMILY, problem.variant(), FAMILY.complete(values))


@pytest.mark.parametrize(
    ("problem", "device"),
    [(CHESS, H100), (CHESS, MI300X), (replace(DECODING, head_dim=40, v_head_dim=24), H100)],
    ids=["chess", "chess-cdna", "decoding"],
)
def test_a_specialist_default_is_right_at_every_size(problem, device):
    kernel = emulated(problem, device, **default(problem, device))
    assert check(kernel, awkward_cases(kernel.variant, Emulator.torch_device)).fault is None


@pytest.mark.parametrize("tiles", [32, 64])
def test_fp32_is_accurate_and_has_fp32_s_range(tiles):
    inputs = random_inputs(Problem(1, 1, 64, 64, kv_len=1024, dtype="fp32"), "cpu")
    extreme = replace(inputs, query=inputs.query * 1e-20, key=inputs.key * 1e20)
    kernel = emulated(inputs.problem, tiles=tiles)
    assert_passes(kernel, inputs, extreme, unit_normal=True)
    uneven = inputs.value * torch.logspace(-30, 30, 1024)[:, None]
    assert_passes(kernel, *(replace(inputs, value=v) for v in (uneven, inputs.value * 1e-30)))


@pytest.mark.parametrize("split_fill", [0, 4])
def test_the_most_negative_bias_hides_nothing_from_a_row_that_is_full_of_it(split_fill):
    problem = Problem(1, 1, 2, 32, kv_len=300, dtype="bf16", mask="bias")
    inputs = random_inputs(problem, "cpu")
    inputs.mask[..., 0, :] = inputs.mask[..., 1, :200] = torch.finfo(torch.bfloat16).min
    assert_passes(emulated(problem, tile_q=16, split_fill=split_fill), inputs)


@pytest.mark.parametrize("rise", [0.02, 0.08, 0.1, 3.0])
def test_scores_that_keep_rising_never_overflow_a_stale_reference(rise):
    inputs = biased(20, 512)
    inputs.mask.add_(rise * torch.arange(512))
    assert_passes(emulated(inputs.problem), inputs)


def test_huge_scores_pick_the_best_key():
    inputs = biased(20, 300)
    inputs.query.mul_(1e4), inputs.key.mul_(1e4)
    best = (inputs.query.double() @ inputs.key.double().mT).argmax(-1)
    expected = inputs.value.take_along_dim(best[..., None], dim=2)
    assert torch.equal(emulated(inputs.problem)(inputs)[0], expected)


@pytest.mark.parametrize("split_fill", [0, 1])
@pytest.mark.parametrize("hidden_by", ["padding", "window"])
def test_hidden_keys_are_never_read(hidden_by, split_fill):
    if hidden_by == "padding":
        inputs = biased(20, 1500, mask_shape="b11k")
        inputs.mask[..., :650] = inputs.mask[..., 720:] = -math.inf
    else:
        inputs = biased(20, 720, window_left=50, align="bottom_right")
    kernel = emulated(inputs.problem, split_fill=split_fill)
    clean, _ = kernel(inputs)
    inputs.value[:, :, :640] = inputs.value[:, :, 768:] = math.nan
    assert torch.equal(kernel(inputs)[0], clean)


def test_heads_that_do_not_fill_the_last_section_of_the_grid():
    problem = Problem(33, 1, 70, 32, causal=True, mask="bias", mask_shape="11qk")
    kernel = emulated(problem)
    tiles_by_heads, _, sections = kernel.plan(problem).launches[0].grid
    assert tiles_by_heads // 2 * sections > 33
    assert_passes(kernel, random_inputs(problem, "cpu"))


@given(st.integers(1, 2**15), st.integers(1, 2**15))
def test_the_grid_holds_any_batch_and_its_last_block_finds_its_head(batch, heads):
    problem = Problem(batch, heads, 1, 32, kv_len=2**20)
    launch = plan(problem, FAMILY.complete({})).launches[0]
    x, y, z = launch.grid
    assert max(y, z) <= 65535
    assert batch * heads <= x * z < 2**31
    _, multiplier, shift = launch.integers[:3]
    for flat_head in (batch * heads - 1, batch * heads - heads, x * z - 1):
        assert flat_head * (multiplier % 2**32) >> shift == flat_head // heads


@pytest.mark.parametrize("kv_len", [300, 1024, 8192, 2**20])
def test_one_decoding_config_packs_a_group_and_splits_to_suit_the_length(kv_len):
    config = default(DECODING)
    attention, merge = plan(replace(DECODING, kv_len=kv_len), config).launches
    x, splits, z = attention.grid
    wanted = config["split_fill"] * H100.multiprocessors // 8
    assert (x * z, merge.entry) == (8, "tuner_mma_merge")
    assert min(kv_len // config["nbatch_fa"], 0.7 * wanted) <= splits <= wanted


def test_a_full_card_needs_no_split_and_no_workspace():
    many = plan(replace(DECODING, batch=256), default(DECODING))
    assert (len(many.launches), many.workspace_bytes) == (1, 0)


def test_the_chess_shape_takes_one_step_in_no_more_memory_than_q_k_and_v():
    (launch,) = plan(CHESS, default(CHESS)).launches
    assert launch.entry == "tuner_mma_forward_in_one_step"
    assert launch.shared_bytes == default(CHESS)["block_heads"] * 3 * 64 * 32 * 2
    assert plan(replace(CHESS, kv_len=65), default(CHESS)).launches[0].entry == "tuner_mma_forward"


@pytest.mark.parametrize(
    ("occupancy", "percent", "blocks"),
    [(4, 50, 264), (6, 65, 514), (1, 50, 132), (4, 1, 132), (4, 0, 0)],
)
def test_a_share_of_the_resident_blocks_prefetches_and_one_on_each_at_least(
    occupancy, percent, blocks
):
    config = Config(default(CHESS), occupancy=occupancy, prefetch_percent=percent)
    assert plan(CHESS, config).launches[0].integers[-1] == blocks


@pytest.mark.slow
def test_every_parameter_changes_the_code_or_the_launch():
    problem = Problem(1, 8, 512, 32, kv_heads=2, mask="bool")
    base = FAMILY.complete({"occupancy": 3})
    others = {"nthreads": 64, "occupancy": 8, "nbatch_fa": 32, "tiles": 16, "nstages": 3}
    others |= {"tile_q": 32, "q_in_registers": True, "pack_heads": True, "one_step": True}
    others |= {"split_fill": 4, "block_heads": 2, "prefetch_percent": 25}
    others |= {"column_warps": 2, "mask_blocks": True}
    assert others.keys() == FAMILY.parameters.keys() - RAGGED_PARAMETERS.keys()
    configs = [base, *(Config(base, **{name: value}) for name, value in others.items())]
    with Builder() as builder:
        builds = [builder.submit(FAMILY.source(problem.variant(), c, H100)) for c in configs]
        digests = [one.result().digest for one in builds]
    assert len({*zip(digests, (plan(problem, c) for c in configs), strict=True)}) == len(configs)
    assert len(set(digests)) == 1 + sum(p.compiled for p in FAMILY.parameters.values())


@pytest.mark.parametrize(("name", "value"), RAGGED_PARAMETERS.items())
def test_a_ragged_batch_s_parameter_changes_its_launch(name, value):
    assert plan(PAGED, default(PAGED, **{name: value})) != plan(PAGED, default(PAGED))


@pytest.mark.parametrize("device", [A100, H100, RTX_4090], ids=lambda device: device.arch)
@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_a_chess_shape_s_default_lies_in_its_space_and_so_has_neighbours(device, head_dim):
    problem = Problem(64, 24, 64, head_dim, mask="bias")
    assert default(problem, device) in FAMILY.configs(problem, problem.variant(), device)


@pytest.mark.parametrize("device", [H100, RTX_4090, RX_7900_XTX], ids=lambda device: device.arch)
def test_each_kind_of_problem_has_a_space_worth_searching(device):
    for row in {row.group: row for row in read_workload("benchmark")}.values():
        if not FAMILY.refusal(row.problem, device):
            size = sum(1 for _ in FAMILY.configs(row.problem, row.problem.variant(), device))
            assert 50 <= size <= 5000, row.problem


@pytest.mark.parametrize(
    ("values", "device", "reason"),
    [
        ({"nbatch_fa": 128, "tiles": 128, "nstages": 4}, RTX_4090, "bytes of shared memory"),
        ({"tile_q": 256}, A100, "registers"),
        ({"occupancy": 8}, A100, "too little shared memory"),
        ({"tile_q": 16, "nbatch_fa": 32}, A100, "cannot share nbatch_fa"),
        ({"tile_q": 96}, A100, "cannot share tile_q"),
        ({"nthreads": 96}, MI300X, "whole warps"),
    ],
)
def test_a_config_that_cannot_work_says_why(values, device, reason):
    assert reason in FAMILY.config_refusal(DECODING.variant(), FAMILY.complete(values), device)


@pytest.mark.parametrize(
    ("problem", "device", "reason"),
    [
        (CHESS, GTX_1650_TI, "no matrix units"),
        (CHESS, V100, "no matrix units"),
        (DECODING, T4, "no bf16"),
        (replace(CHESS, dtype="fp32"), MI300X, "only for NVIDIA"),
        (replace(CHESS, head_dim=584), H100, "above 576"),
        (replace(CHESS, head_dim=264, dtype="fp32"), H100, "above 256"),
        (replace(CHESS, kv_dtype="e4m3", dtype="fp32"), H100, "16-bit query"),
        (replace(CHESS, batch=2**20), H100, "query rows"),
    ],
)
def test_a_problem_that_it_cannot_serve_is_refused(problem, device, reason):
    assert reason in FAMILY.refusal(problem, device)


@pytest.fixture
def card():
    backend = open_backend("cuda")
    if reason := FAMILY.refusal(CHESS, backend.device):
        pytest.skip(reason)
    return backend


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_configs_are_right_on_the_card(card, dtype):
    chooser = random.Random(dtype)
    variants = [random_variant(chooser, FAMILY, card.device, dtype) for _ in range(10)]
    draws = [(v, random_config(chooser, FAMILY, v, card.device)) for v in variants]
    with Builder() as builder:
        builds = [builder.submit(FAMILY.source(*draw, card.device)) for draw in draws]
        for (variant, config), built in zip(draws, builds, strict=True):
            cases = [random_case(chooser, variant, "cuda") for _ in range(6)]
            cases += [random_padded_case(chooser, variant, "cuda") for _ in range(3)]
            verdict = check(Kernel(card, FAMILY, variant, config, built.result()), cases)
            assert verdict.fault is None, (variant, config)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [CHESS, replace(DECODING, dtype="fp16")], ids=str)
def test_a_launch_that_starts_early_still_sees_the_previous_one_s_output(card, problem):
    variant, config = problem.variant(), default(problem, card.device)
    binary = build(FAMILY.source(variant, config, card.device))
    inputs = replace(random_inputs(problem, "cuda"), scale=1.0)
    attend = Kernel(card, FAMILY, variant, config, binary).attend(inputs)

    def chain(between):
        query = inputs.query
        for _ in range(20):
            query = attend(query, *inputs.tensors[1:])
            between()
        return query

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = chain(lambda: None)
    graph.replay()
    assert torch.equal(output, expected)
