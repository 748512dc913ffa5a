"""What `mma` does differently on AMD's cards, on the emulator."""

import random
from dataclasses import replace

import pytest
import torch

from tests.devices import GPUS, MI300X, RX_7900_XTX, RX_9070_XT
from tests.emulator.emulator import Emulator
from tests.samples import random_case, random_padded_case
from tuner.core.config import Config
from tuner.core.problem import Problem
from tuner.families.mma import FAMILY
from tuner.families.mma_shape import Shape
from tuner.jit.check import check
from tuner.operations.inputs import random_inputs

PATHS = (RX_7900_XTX, RX_9070_XT, MI300X)
CHESS = Problem(64, 24, 64, 32, mask="bias")
PREFILL = Problem(1, 32, 2048, 128, kv_heads=8, dtype="bf16", causal=True)
DECODING = Problem(1, 32, 1, 128, kv_heads=8, kv_len=8192)


def default(problem, card):
    return FAMILY.starts(problem, problem.variant(), card)[0]


def assert_right(problem, config, card):
    variant, chooser = problem.variant(), random.Random(str(problem))
    assert FAMILY.config_refusal(variant, config, card) is None
    cases = [draw(chooser, variant) for draw in (random_case, random_case, random_padded_case)]
    assert check(Emulator(card).kernel(FAMILY, variant, config), cases).fault is None


@pytest.mark.parametrize("card", PATHS, ids=lambda card: card.arch)
@pytest.mark.parametrize("problem", [PREFILL, DECODING], ids=["prefill", "decoding"])
def test_a_default_is_right(problem, card):
    assert_right(problem, default(problem, card), card)


@pytest.mark.parametrize("card", PATHS, ids=lambda card: card.arch)
def test_an_odd_number_of_slices_with_tiles_in_groups_of_four_and_of_one(card):
    problem = Problem(1, 1, 64, 64, v_head_dim=104, mask="bool")
    config = FAMILY.complete({"nthreads": 256, "tile_q": 32, "nstages": 3, "q_in_registers": True})
    assert_right(problem, config, card)


def test_a_nan_that_rounding_a_weight_to_bf16_would_lose_reaches_the_output():
    problem = replace(PREFILL, heads=1, kv_heads=1, q_len=2, kv_len=40, causal=False, mask="bias")
    inputs = random_inputs(problem, "cpu", fp32_bias=True)
    inputs.mask.view(torch.int32)[..., 0, 7] = 0x7FFFFFFF
    variant = problem.variant(fp32_bias=True)
    output, _ = Emulator(RX_7900_XTX).kernel(FAMILY, variant, default(problem, RX_7900_XTX))(inputs)
    assert output[0, 0, 0].isnan().all() and output[0, 0, 1].isfinite().all()


@pytest.mark.parametrize(
    "card",
    [card for card in GPUS if card.matrix_units in ("wmma", "mfma")],
    ids=lambda card: card.arch,
)
def test_shared_memory_allows_the_occupancy_of_every_start(card):
    for problem in (CHESS, PREFILL, DECODING):
        for start in FAMILY.starts(problem, problem.variant(), card):
            assert start["occupancy"] <= Shape(problem.variant(), start, card).resident_blocks()


def test_an_occupancy_that_shared_memory_denies_is_served_but_not_searched():
    fitting = Config(default(CHESS, MI300X), nthreads=256)
    denied = Config(fitting, occupancy=6)
    searched = set(FAMILY.configs(CHESS, CHESS.variant(), MI300X))
    assert fitting in searched and denied not in searched
    assert FAMILY.resolve(denied, CHESS, MI300X) == denied
