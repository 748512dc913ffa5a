"""The check's extreme cases catch built-in kernels that lack their guards, and spare users'."""

import copy
import shutil
from pathlib import Path

import pytest

from tests import devices
from tests.emulator.emulator import Emulator
from tuner.backends import open_backend
from tuner.core.problem import Problem, Variant
from tuner.families import built_in
from tuner.families.user import read_kernel
from tuner.jit.build import build
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check, check_fully
from tuner.jit.kernel import Kernel

CLEARS = "if (MASK == MASK_NONE || "
SHORT_CACHE = "on NaN around a short cache"
FAULTS = {
    "keeps hidden keys": ("padding.h", CLEARS, "if (kIsKeys || ", SHORT_CACHE),
    "keeps hidden values": ("padding.h", CLEARS, "if (!kIsKeys || ", SHORT_CACHE),
    "clears one head's padding": ("padding.h", "head == 0) break", "head >= 0) break", SHORT_CACHE),
    "rounds a large offset": ("softmax.h", "(offset) > 256", "(offset) > 1e30f", "on huge scores"),
}


def mma_with(folder, header, right, wrong):
    """A header beside the compiled file takes the place of the shipped one."""
    family = copy.copy(built_in("mma"))
    text = family.path.with_name(header).read_text()
    assert text.count(right) == 1
    (folder / "mma").mkdir()
    (folder / "mma" / header).write_text(text.replace(right, wrong))
    family.path = Path(shutil.copy(family.path, folder))
    return family


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_without_a_guard_fails_on_the_case_for_it(tmp_path, fault):
    *change, case = FAULTS[fault]
    family = mma_with(tmp_path, *change)
    variant = Variant("fp16", 16, 16, "none" if "offset" in fault else "bias", softcap=False)
    config = family.complete({"nthreads": 64, "tile_q": 16, "nbatch_fa": 32, "block_heads": 2})
    kernel = Emulator(devices.A100).kernel(family, variant, config)
    verdict = check(kernel, awkward_cases(variant, Emulator.torch_device))
    assert verdict.fault.startswith(case)


def test_a_user_s_kernel_may_multiply_padding_by_zero():
    backend = open_backend("cpu")
    family = read_kernel(Path(__file__).parent.parent / "release/0.1/kernel/rows.toml")
    variant = Variant("fp32", 32, 32, "bool", softcap=False)
    config = family.complete({"skip_hidden": False})
    binary = build(family.source(variant, config, backend.device))
    kernel = Kernel(backend, family, variant, config, binary)
    assert check_fully(kernel, Problem(1, 1, 8, 32, dtype="fp32", mask="bool")).fault is None
    assert check(kernel, awkward_cases(variant, backend.torch_device)).fault.startswith(SHORT_CACHE)
