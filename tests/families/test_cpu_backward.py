"""cpu.backward on every instruction set. test_backward_contract.py has what all families share."""

from dataclasses import replace

import pytest

from tests.families.test_cpu import RUNNABLE
from tuner.backends.cpu import CpuBackend
from tuner.core.config import Config
from tuner.core.problem import Variant
from tuner.families.cpu_backward import FAMILY
from tuner.jit.build import build
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel

VARIANT = Variant("fp16", 24, 40, "bias", True, "backward", mask_gradient=True)
TILINGS = [
    {"tile_q": 16, "nbatch_fa": 16, "tiles": 2, "vectors": 5},
    {"tile_q": 48, "nbatch_fa": 96, "tiles": 4, "vectors": 3},
    {"tile_q": 256, "nbatch_fa": 512, "tiles": 8, "vectors": 1},
    {"tile_q": 128, "nbatch_fa": 80, "tiles": 8, "vectors": 3},
]


@pytest.mark.parametrize(("arch", "tiling"), list(zip(RUNNABLE, TILINGS, strict=False)), ids=str)
def test_each_instruction_set_passes_the_check_with_more_threads_than_heads(arch, tiling):
    backend = CpuBackend(threads=7)
    device = backend.device = replace(backend.device, arch=arch)
    config = Config(tiling, nthreads=7)
    assert FAMILY.config_refusal(VARIANT, config, device) is None
    kernel = Kernel(backend, FAMILY, VARIANT, config, build(FAMILY.source(VARIANT, config, device)))
    assert check(kernel, awkward_cases(VARIANT, backend.torch_device)).fault is None
