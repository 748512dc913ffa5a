"""The check against backward kernels that are really broken."""

import re
from pathlib import Path

import pytest

from tuner.backends import open_backend
from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.problem import Variant
from tuner.families.family import BACKWARD_FEATURES, Family, Parameter
from tuner.jit.build import build
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.operations.backward import BACKWARD

VARIANT = Variant("fp32", 8, 8, "bias", False, "backward", mask_gradient=True)
FAULTS = {
    "drops_a_block": "many tiles of keys: query gradient error",
    "misses_a_head_of_a_group": "decoding step: key gradient error",
    "keeps_a_stale_sum": "two launches",
    "races": "value gradient error",
    "leaves_unseen_keys": "sliding window: .* key gradient elements are unwritten",
    "ignores_the_lse_gradient": "query gradient error",
    "overwrites_a_broadcast_bias": "mask gradient error",
    "trusts_a_huge_lse": "many tiles of keys: query gradient error",
    "adds_in_any_order": "two launches on the same inputs gave different outputs",
}


class Broken(Family):
    name, operation, features = "broken", BACKWARD, BACKWARD_FEATURES
    path = Path(__file__).with_name("broken_backward.cpp")

    def __init__(self, claims_exact_repeats):
        self.parameters = {"fault": Parameter(("none", "races_at_times", *FAULTS), "none")}
        self.repeats_exactly = lambda config: claims_exact_repeats

    def _refusal(self, problem, device):
        return None

    def config_refusal(self, variant, config, device):
        return None

    def plan(self, problem, variant, config, device):
        return Plan((Launch("attention", 1),))


def found(fault, claims_exact_repeats=True):
    backend, family, config = open_backend("cpu"), Broken(claims_exact_repeats), Config(fault=fault)
    binary = build(family.source(VARIANT, config, backend.device))
    kernel = Kernel(backend, family, VARIANT, config, binary)
    return check(kernel, awkward_cases(VARIANT, backend.torch_device)).fault


def test_the_kernel_passes_until_it_is_broken():
    assert found("none") is None


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    assert re.search(FAULTS[fault], found(fault))


def test_a_config_that_adds_in_any_order_is_excused_only_its_last_bits():
    assert found("adds_in_any_order", claims_exact_repeats=False) is None
    assert "two launches differ" in found("races_at_times", claims_exact_repeats=False)
