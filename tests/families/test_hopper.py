import random
from dataclasses import replace

import pytest
import torch

from tests.devices import A100, H100
from tests.samples import assert_passes, random_case, random_padded_case
from tests.toolchains import require_compiler
from tuner.backends import open_backend
from tuner.core.problem import Problem, Variant, ragged_sizes
from tuner.families import built_in
from tuner.jit.build import Builder, build
from tuner.jit.cases import Case, peaked, real_cases
from tuner.jit.check import check, check_fully
from tuner.jit.extremes import with_nan_in_padding
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import random_inputs
from tuner.operations.masks import STRUCTURES, hiding, visible

HOPPER = built_in("hopper")


@pytest.fixture
def backend():
    backend = open_backend()
    if backend.device.matrix_units != "wgmma":
        pytest.skip("needs an sm_90 GPU")
    return backend


def kernel_for(backend, problem, values):
    variant, config = problem.variant(), HOPPER.complete(values)
    assert HOPPER.config_refusal(variant, config, backend.device) is None
    return Kernel(
        backend, HOPPER, variant, config, build(HOPPER.source(variant, config, backend.device))
    )


def splits(problem, device=H100, **values):
    """Into how many parts the last tiles are split, as the merging kernel is told."""
    last = HOPPER.plan(problem, problem.variant(), HOPPER.complete(values), device).launches[-1]
    return last.integers[-1] if last.entry == "tuner_hopper_merge_last" else 1


def prefill(head_dim, **options):
    return Problem(2, 8, 2048, head_dim, **options)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_the_default_config_compiles_without_spills_or_serialised_products(head_dim):
    require_compiler("nvidia")
    problem = prefill(head_dim, dtype="bf16")
    config = HOPPER.starts(problem, problem.variant(), H100)[0]
    with Builder() as builder:
        resources = (
            builder.submit(HOPPER.source(problem.variant(), config, H100)).result().resources
        )
    assert (resources.spill_bytes, resources.remark) == (0, "")
    assert resources.registers * config["nthreads"] <= 65536


def test_the_plan_gives_the_kernel_all_the_shared_memory_that_it_uses(tmp_path):
    require_compiler("nvidia")
    with Builder() as builder:
        builds = []
        for problem, config in sample(12, H100):
            variant = problem.variant()
            launches = HOPPER.plan(problem, variant, config, H100).launches
            launch = next(launch for launch in launches if launch.tensor_maps)
            probe = tmp_path / f"probe{len(builds)}.cu"
            claim = f"static_assert(sizeof(Shared) == {launch.shared_bytes});"
            probe.write_text(f'#include "hopper/layout.h"\n{claim}')
            builds.append(builder.submit(replace(HOPPER.source(variant, config, H100), path=probe)))
            assert launch.shared_bytes <= H100.shared_bytes
        assert all(done.result().code for done in builds)


@pytest.mark.parametrize("head_dim", range(8, 513, 8))
@pytest.mark.parametrize("q_len", [1, 100, 4096])
def test_every_head_size_has_a_default(head_dim, q_len):
    problem = Problem(1, 4, q_len, head_dim, kv_len=4096)
    assert HOPPER.starts(problem, problem.variant(), H100)


def test_a_near_config_gives_way_only_where_its_tiles_are_far_emptier_than_they_were():
    tuned = Problem(64, 16, 384, 64)
    config = HOPPER.complete({"nthreads": 512, "nbatch_fa": 96})  # tiles of 192 rows

    def threads(problem, won_on=tuned):
        return HOPPER.refitted(config, won_on, problem, problem.variant(), H100)["nthreads"]

    awkward = replace(tuned, q_len=256)
    assert threads(awkward) == 640
    assert threads(replace(tuned, q_len=1000)) == threads(replace(awkward, causal=True)) == 512
    assert threads(awkward, won_on=awkward) == threads(awkward, replace(awkward, batch=128)) == 512


@pytest.mark.parametrize(
    ("problem", "default_threads", "served_threads"),
    [
        (Problem(32, 16, 256, 72), 512, 384),  # tiles of 192 rows would spend 384 on each head
        (Problem(32, 16, 384, 72), 512, 512),
        (Problem(2, 32, 132, 72, kv_len=8192), 512, 512),  # split keys fill the card
        (Problem(32, 16, 256, 128, dtype="bf16", kv_dtype="e4m3", fp8_query=True), 512, 512),
        # The start with tiles of 192 rows would skip no blocks, or stage no bias.
        (Problem(32, 16, 192, 128, kv_len=1024, mask="bool", mask_shape="b1qk"), 384, 384),
        (Problem(32, 16, 192, 128, kv_len=1024, mask="bias", mask_shape="1hqk"), 384, 384),
    ],
    ids=str,
)
def test_a_default_gives_way_where_another_start_is_far_fuller_and_no_less_able(
    problem, default_threads, served_threads
):
    default = HOPPER.starts(problem, problem.variant(), H100)[0]
    served = HOPPER.refitted(default, None, problem, problem.variant(), H100)
    assert (default["nthreads"], served["nthreads"]) == (default_threads, served_threads)


def test_a_growing_cache_changes_its_config_only_when_it_has_doubled():
    problems = [Problem(1, 16, 128, 128, kv_len=kv_len) for kv_len in range(1025, 2049)]
    variant = problems[0].variant()
    default = HOPPER.starts(problems[0], variant, H100)[0]
    assert len({HOPPER.refitted(default, None, p, variant, H100) for p in problems}) == 1


def test_what_cannot_run_is_refused_before_compiling():
    assert "sm_90" in HOPPER.refusal(prefill(64), A100)
    assert "above 128" in HOPPER.refusal(prefill(136, dtype="fp32"), H100)
    packed = Problem(heads=8, head_dim=64, dtype="fp32", **ragged_sizes("9 70", "9 70"))
    assert "fp32 only for dense" in HOPPER.refusal(packed, H100)
    assert "1 GiB" in HOPPER.refusal(Problem(256, 16, 512, 64, kv_len=32768, dtype="fp32"), H100)
    fp32 = prefill(64, dtype="fp32").variant()
    assert "fp32 has no staged_output" in HOPPER.config_refusal(fp32, HOPPER.complete({}), H100)
    assert "above 512" in HOPPER.refusal(prefill(520), H100)
    wide = Variant("fp16", 256, 256, "none", softcap=False)
    assert "shared memory" in HOPPER.config_refusal(wide, HOPPER.complete({"nstages": 4}), H100)
    long_step = HOPPER.complete({"nthreads": 256, "occupancy": 2, "nbatch_fa": 208, "nstages": 1})
    assert "208 columns" in HOPPER.config_refusal(prefill(64).variant(), long_step, H100)
    crowded = HOPPER.complete({"nthreads": 512, "staged_output": 0, "nstages": 1})
    assert "registers" in HOPPER.config_refusal(wide, crowded, H100)


@pytest.mark.gpu
def test_random_legal_configs_pass_the_check(backend):
    with Builder() as builder:
        builds = [
            (
                problem,
                config,
                builder.submit(HOPPER.source(problem.variant(), config, backend.device)),
            )
            for problem, config in sample(48, backend.device)
        ]
        for problem, config, done in builds:
            kernel = Kernel(backend, HOPPER, problem.variant(), config, done.result())
            verdict = check_fully(
                kernel, problem, real_cases(random_inputs(problem, backend.torch_device))
            )
            assert verdict.fault is None, (problem, config)
            if problem.ragged:
                continue
            padded = replace(problem, mask_shape="bh1k")
            inputs, answer = with_nan_in_padding(random_inputs(padded, backend.torch_device))
            verdict = check(kernel, [Case("NaN in padding", inputs, answer=answer)])
            assert verdict.fault is None, (problem, config)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["bool", "bias"])
def test_a_mask_applies_beyond_the_blocks_that_a_tile_maps(backend, mask):
    problem = Problem(1, 2, 200, 64, kv_len=40_003, mask=mask, mask_shape="11qk")
    kernel = kernel_for(backend, problem, {"nbatch_fa": 32, "skip_blocks": 1, "staged_mask": 1})
    inputs = peaked(random_inputs(problem, backend.torch_device))
    masks = [visible(structure, problem, backend.torch_device) for structure in STRUCTURES.values()]
    structured = (replace(inputs, mask=hiding(seen, inputs.mask)) for seen in masks)
    assert_passes(kernel, inputs, *structured)


def test_fp32_copies_only_the_keys_that_the_band_leaves():
    window = {"causal": True, "align": "bottom_right", "window_left": 1024}
    problem = Problem(1, 32, 512, 128, kv_len=262144, dtype="fp32", **window)
    config = HOPPER.complete({"staged_output": 0, "split_last": 0})
    seen_bytes = 32 * 1536 * 2 * 128 * 4
    needed = HOPPER.plan(problem, problem.variant(), config, H100).workspace_bytes
    assert seen_bytes <= needed < 1.01 * seen_bytes


def test_fp32_under_a_mask_with_blocks_is_left_to_the_family_that_skips_them():
    assert HOPPER.suits(prefill(64, dtype="fp32", mask="bool", mask_shape="b11k"))
    assert not HOPPER.suits(prefill(64, dtype="fp32", mask="bool", mask_shape="11qk"))


def section(problem, device=H100, **values):
    plan = HOPPER.plan(problem, problem.variant(), HOPPER.complete(values), device)
    return next(one for one in plan.launches if one.entry == "tuner_hopper_forward").integers[0]


def test_a_section_that_overflows_l2_shrinks_only_to_a_size_that_keeps_the_blocks_level():
    # With 8 tiles a head, 132 blocks take tile i of one head and then tile 7 - i of another.
    assert section(Problem(16, 8, 1024, 256, causal=True)) == 1
    # With 4 tiles a head, sections of one would give each block the same tile in every round.
    assert section(Problem(32, 8, 512, 256, causal=True)) == 2
    assert section(Problem(2, 8, 1024, 64, causal=True)) == 16  # all of them fit
    masked = Problem(16, 8, 1024, 256, causal=True, mask="bool")
    assert section(masked, skip_blocks=1) >= 33  # two rounds, since costs are unknown


@pytest.mark.parametrize("cut_off", [{"window_left": 4095}, {"kv_len": 4096}], ids=str)
def test_a_section_stays_whole_where_costs_are_not_those_of_a_triangle(cut_off):
    triangle = Problem(1, 8, 8192, 256, causal=True)
    assert section(triangle) == 4
    assert section(replace(triangle, **cut_off)) == 8  # with the window, 4 was a fifth slower


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1, 2])
def test_small_sections_reach_every_tile(backend, cluster):
    problem = Problem(1, 97, 1000, 256, causal=True)
    if section(problem, backend.device, cluster=cluster) > 1:
        pytest.skip("these sizes suit a card with 132 multiprocessors")
    inputs = random_inputs(problem, backend.torch_device)
    assert_passes(kernel_for(backend, problem, {"cluster": cluster}), inputs)


def test_the_last_tiles_are_split_only_where_that_shortens_the_launch():
    half_a_round_over = Problem(198, 1, 128, 128, kv_len=4096)  # 132 multiprocessors
    assert splits(half_a_round_over) == 2
    assert splits(replace(half_a_round_over, batch=132 + 44)) == 3
    assert splits(replace(half_a_round_over, causal=True, align="bottom_right")) == 2
    assert splits(half_a_round_over, split_last=0) == 1
    assert splits(replace(half_a_round_over, batch=264)) == 1
    assert splits(replace(half_a_round_over, kv_len=256)) == 1
    assert splits(Problem(1, 6, 4224, 128, causal=True)) == 1  # it ends on its cheapest tiles


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 30], ids=["one round", "two rounds"])
@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({"head_dim": 40, "sinks": True, "mask": "bias"}, {"chain_tiles": 1}),
        ({"causal": True, "align": "bottom_right"}, {"nthreads": 256, "cluster": 2}),
        ({"kv_heads": 2, "dropout": 0.2}, {"pack_heads": 1, "staged_output": 0}),
        ({"head_dim": 256, "mask": "bool", "mask_shape": "b11k"}, {}),
        ({"dtype": "bf16", "kv_dtype": "e4m3", "fp8_query": True}, {"sum_steps": 4}),
        ({"dtype": "fp32"}, {"staged_output": 0}),
    ],
    ids=["sinks", "cluster", "packed heads", "padding", "fp8", "fp32"],
)
def test_split_last_tiles_are_joined_rightly(backend, heads, options, values):
    problem = Problem(
        **{"batch": 1, "heads": heads, "q_len": 601, "head_dim": 128} | options, kv_len=3003
    )
    assert splits(problem, backend.device, **values) > 1
    inputs = random_inputs(problem, backend.torch_device, optional=True)
    assert_passes(kernel_for(backend, problem, values), inputs, peaked(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("q_in_registers", [0, 1])
def test_fp32_is_accurate_and_has_fp32_s_range(backend, q_in_registers):
    problem = Problem(1, 2, 130, 64, kv_len=16384, dtype="fp32")
    values = {"staged_output": 0, "split_last": 0, "q_in_registers": q_in_registers}
    kernel, inputs = (
        kernel_for(backend, problem, values),
        random_inputs(problem, backend.torch_device),
    )
    extreme = replace(inputs, query=inputs.query * 1e-20, key=inputs.key * 1e20)
    assert_passes(kernel, inputs, extreme, unit_normal=True)
    uneven = inputs.value * torch.logspace(-30, 30, 16384, device=inputs.value.device)[:, None]
    assert_passes(kernel, *(replace(inputs, value=v) for v in (uneven, inputs.value * 1e-30)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_fp32_configs_pass_the_check(backend, seed):
    chooser = random.Random(seed)
    widths = {name: chooser.choice([8, 40, 64, 72, 128]) for name in ("head_dim", "v_head_dim")}
    mask, softcap = chooser.choice(["none", "bias", "bool"]), chooser.choice([None, None, 20.0])
    problem = Problem(3, 8, 900, dtype="fp32", mask=mask, softcap=softcap, **widths)
    variant, device = problem.variant(), backend.torch_device
    config = chooser.choice(list(HOPPER.configs(problem, variant, backend.device)))
    kernel = kernel_for(backend, problem, config)
    cases = [*real_cases(random_inputs(problem, device))]
    cases += [make(chooser, variant, device) for make in 3 * [random_case, random_padded_case]]
    assert check_fully(kernel, problem, cases).fault is None, config


def sample(count, device):
    """Problems of many tiles a block, with configs from the whole legal range."""
    choose = random.Random(0).choice
    while count:
        problem = random_problem(choose)
        if HOPPER.refusal(problem, device):
            continue
        for _ in range(2000):
            config = HOPPER.complete({n: choose(p.legal) for n, p in HOPPER.parameters.items()})
            if problem.fp8_query and not 1 <= config["sum_steps"] <= 4:
                continue  # the check is right to reject these
            if not HOPPER.config_refusal(problem.variant(), config, device):
                count -= 1
                yield problem, config
                break


def random_problem(choose):
    head_dim = choose([24, 40, 64, 72, 96, 128, 192, 256, 320, 512])
    kv_dtype = choose(["same", "same", "same", "e4m3", "e5m2"])
    dtype = choose(["fp16", "bf16", "fp32"])
    if page_size := choose([None, None, None, 0, 16, 40]):
        sizes = ragged_sizes("1*20 3*4 700 129", "50..3000*24 1500 129", page_size)
    elif page_size == 0:
        sizes = ragged_sizes("1..900*12", "1..900*12")
    else:
        sizes = {
            "batch": 3,
            "q_len": choose([700, 1024]),
            "kv_len": choose([650, 1024, 1500]),
            "align": choose(["top_left", "bottom_right"]),
            "mask": choose(["none", "bias", "bool"]),
            "mask_shape": choose(["bhqk", "b11k", "11qk"]),
        }
    return Problem(
        heads=24,
        kv_heads=choose([24, 6]),
        head_dim=head_dim,
        v_head_dim=choose([head_dim, head_dim, 64]),
        dtype=dtype,
        kv_dtype=kv_dtype,
        fp8_query=(kv_dtype, dtype) == ("e4m3", "bf16"),
        causal=choose([False, True]),
        window_left=choose([None, None, 300]),
        softcap=choose([None, None, None, 30.0]),
        alibi=choose([False, False, False, True]),
        **sizes,
    )
