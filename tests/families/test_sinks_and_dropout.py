"""Every family that claims sinks or dropout, in either pass, against the reference."""

from dataclasses import replace

import pytest
import torch

from tests import devices
from tests.emulator.emulator import Emulator
from tuner.backends import open_backend
from tuner.core.problem import Problem, Variant
from tuner.families import ALL_NAMES, built_in
from tuner.jit.build import build
from tuner.jit.cases import Case, awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import random_inputs

CLAIMING = [name for name in ALL_NAMES if "sinks" in built_in(name).features]
REAL = [pytest.param(n, marks=() if n.startswith("cpu") else pytest.mark.gpu) for n in CLAIMING]
EMULATED = [
    ("mma", devices.A100),
    ("mma", devices.RX_7900_XTX),
    ("simt", devices.GTX_1080),
    ("mma.backward", devices.A100),
]
VARIANTS = [Variant("bf16", 64, 64, "none", False), Variant("fp16", 128, 128, "bias", True)]


def with_claims(family, variant):
    dropout = "dropout" in family.features
    return replace(variant, operation=family.operation.name, sinks=True, dropout=dropout)


def defaults(family, variant, device):
    """Those for a prompt and for a decoding step, which splits the keys."""
    for q_len in (1024, 1):
        problem = variant.problem(batch=1, heads=8, kv_heads=2, q_len=q_len, kv_len=1024)
        if refusal := family.refusal(problem, device):
            pytest.skip(refusal)
        yield family.starts(problem, variant, device)[0]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.dtype)
@pytest.mark.parametrize("name", REAL)
def test_the_defaults_pass_the_whole_check(name, variant):
    family, backend = built_in(name), open_backend("cpu" if name.startswith("cpu") else "cuda")
    variant = with_claims(family, variant)
    for config in dict.fromkeys(defaults(family, variant, backend.device)):
        binary = build(family.source(variant, config, backend.device))
        kernel = Kernel(backend, family, variant, config, binary)
        assert check(kernel, awkward_cases(variant, backend.torch_device)).fault is None


@pytest.mark.parametrize(
    ("name", "device"), EMULATED, ids=lambda value: getattr(value, "arch", value)
)
def test_an_emulated_default_passes(name, device):
    family = built_in(name)
    variant = with_claims(family, Variant("fp16", 32, 32, "none", False))
    cases = awkward_cases(variant, torch.device("cpu"))[:4]
    for config in dict.fromkeys(defaults(family, variant, device)):
        assert check(Emulator(device).kernel(family, variant, config), cases).fault is None


def test_sinks_without_dropout_reach_the_cpus_decoding_path():
    family, backend = built_in("cpu"), open_backend("cpu")
    variant, config = Variant("fp32", 32, 32, "none", False, sinks=True), family.complete({})
    binary = build(family.source(variant, config, backend.device))
    kernel = Kernel(backend, family, variant, config, binary)
    assert check(kernel, awkward_cases(variant, backend.torch_device)).fault is None
    inputs = random_inputs(Problem(1, 1, 1, 32, kv_len=700, dtype="fp32", sinks=True), "cpu")
    for sink in (-torch.inf, 7.0, 1e30):
        case = Case("one sink", replace(inputs, further={"sinks": torch.tensor([sink])}))
        assert check(kernel, [case]).fault is None
