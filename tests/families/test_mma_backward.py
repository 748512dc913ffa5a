"""What `mma.backward` offers on cards that need not be here. tests/emulator checks its results."""

from dataclasses import replace

import pytest

from tests import devices
from tests.toolchains import require_compiler
from tuner.core.problem import Problem
from tuner.families import built_in
from tuner.jit.build import build

FAMILY = built_in("mma.backward")
CARDS = [card for card in devices.GPUS if card.matrix_units != "none"]


def backward(*sizes, **options):
    return Problem(*sizes, operation="backward", mask_gradient=True, **options)


CHESS = backward(256, 24, 64, 32, mask="bias")
LLM = backward(1, 32, 8192, 128, kv_heads=8, dtype="bf16", causal=True)


def default_plan(problem, card=devices.H100):
    config = FAMILY.starts(problem, problem.variant(), card)[0]
    return FAMILY.plan(problem, problem.variant(), config, card)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.slug)
def test_whatever_it_does_not_refuse_has_a_default_that_fits(card):
    for head_dim in range(8, 257, 8):
        for dtype in ("fp16", "fp32"):
            for options in ({}, {"mask": "bias", "softcap": 9.0, "deterministic": True}):
                problem = backward(1, 2, 4096, head_dim, dtype=dtype, **options)
                if FAMILY.refusal(problem, card):
                    assert dtype == "fp32"
                    continue
                variant = problem.variant(fp32_bias=True)
                config = FAMILY.starts(problem, variant, card)[0]
                assert FAMILY.repeats_exactly(config) or not problem.deterministic
                launches = FAMILY.plan(problem, variant, config, card).launches
                assert max(launch.shared_bytes for launch in launches) <= card.shared_bytes


@pytest.mark.parametrize(
    ("problem", "card", "reason"),
    [
        (LLM, devices.T4, "no bf16"),
        (LLM, devices.GTX_1080, "no matrix units"),
        (replace(LLM, dtype="fp32"), devices.MI300X, "only for NVIDIA"),
        (backward(1, 1, 64, 256, dtype="fp32"), devices.T4, "shared memory"),
        (backward(1, 1, 64, 264), devices.H100, "above 256"),
        (replace(LLM, operation="forward"), devices.H100, "only the backward"),
    ],
)
def test_it_refuses(problem, card, reason):
    assert reason in FAMILY.refusal(problem, card)


def test_the_chess_shape_takes_one_kernel_and_no_workspace():
    plan = default_plan(CHESS)
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_workspace_is_linear_in_the_length(deterministic):
    short = replace(LLM, batch=4, deterministic=deterministic)
    long = replace(short, q_len=4 * short.q_len, kv_len=4 * short.kv_len)
    assert default_plan(long).workspace_bytes == 4 * default_plan(short).workspace_bytes


@pytest.mark.parametrize(
    ("problem", "card"),
    [
        (LLM, devices.A100),
        (CHESS, devices.T4),
        (LLM, devices.MI300X),
        (LLM, devices.RX_7900_XTX),
        (backward(8, 12, 512, 64, mask="bool", mask_shape="b11k"), devices.RX_9070_XT),
    ],
    ids=lambda value: getattr(value, "arch", ""),
)
def test_a_default_config_compiles_without_spills(problem, card):
    require_compiler(card.vendor)
    config = FAMILY.starts(problem, problem.variant(), card)[0]
    resources = build(FAMILY.source(problem.variant(), config, card)).resources
    assert resources.registers > 0
    assert resources.spill_bytes == 0, config
