"""The HIP back end's own code, driven through a stand-in for libamdhip64."""

import ctypes
import functools
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.devices import GPUS, MI300X, RX_7900_XTX
from tests.toolchains import require_compiler
from tuner.backends import hip
from tuner.backends.arguments import Arguments, View
from tuner.backends.compiler import Source
from tuner.backends.gpu import GpuBackend
from tuner.backends.launcher import Driver, MissingEntry
from tuner.backends.plan import Launch, Plan, TensorMap
from tuner.backends.rocm import find_library
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.jit.build import build
from tuner.operations.forward import AttentionArgs

STREAM = 0x5EA
LAUNCH_US = 250  # what the stand-in's clock charges for a launch
POINTERS = tuple(range(2**40, 2**40 + 7 * 16, 16))
PROBLEM = Problem(2, 6, 5, 32, kv_heads=3, kv_len=9, causal=True, softcap=30.0)
STRIDES = {
    "query": (2**33, 2, 3, 1),
    "key": (4, 5, 6, 1),
    "value": (7, 8, 9, 1),
    "output": (10, 11, 12, 1),
    "mask": (13, 0, 15, 1),
}
VIEWS = {name: View((2, 3, 9, 32), strides, 2) for name, strides in STRIDES.items()}
ARGUMENTS = Arguments(AttentionArgs, PROBLEM, 0.5, VIEWS | {"lse": None, "workspace": None})
FIRST = Launch("first", 256, (70000, 3, 2), 40960, integers=(-7, 8))
SECOND = Launch("second", 64, integers=(1, 2))
KERNELS = """
#include "common/args.h"
extern "C" __global__ void first(AttentionArgs args, int a, int b) { *args.lse = a; }
extern "C" __global__ void second(AttentionArgs args, int a, int b) { *args.lse = b; }
"""
ASK_THE_REAL_RUNTIME = """
import ctypes, sys
runtime = ctypes.CDLL(sys.argv[1])
print([name for name in sys.argv[2:] if not hasattr(runtime, name)])
from tuner.backends.launcher import Driver, MissingEntry
Driver(sys.argv[1], hip=True, index=999).attribute(5)
"""


class BackendWithoutTorch(GpuBackend):
    """Leaves out the two things that are PyTorch's: its current stream and its graphs."""

    def stream(self):
        return STREAM

    def _capture(self, calls):
        return lambda: [call() for call in calls]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("rocm") / "libamdhip64.so"
    source = Path(__file__).with_name("hip_stand_in.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{shipped('kernels')}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    runtime = ctypes.CDLL(str(library))
    runtime.take_launches.restype = ctypes.c_char_p
    return runtime


@pytest.fixture(scope="module")
def radeon_code(tmp_path_factory):
    require_compiler("amd")
    path = tmp_path_factory.mktemp("source") / "kernels.cu"
    path.write_text(KERNELS)
    return build(Source(path, (), "amd", "gfx1100")).code


@pytest.fixture
def radeon(stand_in):
    """Device 1, while device 0 is current."""
    stand_in.take_launches()
    return BackendWithoutTorch(Driver(stand_in._name, hip=True, index=1), RX_7900_XTX, 1)


def launches(stand_in):
    lines = stand_in.take_launches().decode().splitlines()
    return [dict(re.findall("(\\w+)=(.*?) ;", line)) for line in lines]


def current_device(stand_in):
    device = ctypes.c_int(-1)
    stand_in.hipGetDevice(ctypes.byref(device))
    return device.value


@pytest.mark.parametrize(
    ("index", "target", "expected"),
    [(0, "gfx942:sramecc+:xnack-", MI300X), (1, "gfx1100", RX_7900_XTX)],
)
def test_facts_include_the_infinity_cache_and_paired_compute_units(
    stand_in, monkeypatch, index, target, expected
):
    card = SimpleNamespace(
        name=expected.name, gcnArchName=target, total_memory=expected.memory_bytes
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", {index: card}.get)
    monkeypatch.setattr(hip, "find_library", {"amdhip64": stand_in._name}.get)
    backend = hip.open_gpu(index)
    assert (backend.device, backend.torch_device) == (expected, torch.device("cuda", index))


def test_matrix_units_follow_the_architecture():
    known = {gpu.arch: gpu.matrix_units for gpu in GPUS if gpu.vendor == "amd"}
    known |= {"gfx906": "none", "gfx908": "none", "gfx1103": "wmma", "gfx1250": "none"}
    known |= {"gfx950": "mfma", "gfx1170": "none"}
    assert {arch: hip.matrix_units(arch) for arch in known} == known


def test_a_launch_arrives_whole_on_its_own_device(stand_in, radeon, radeon_code):
    launcher = radeon.prepare(radeon.load(radeon_code), Plan((FIRST, SECOND)), ARGUMENTS)
    launcher(STREAM, *POINTERS)

    query, key, value, output, mask, lse, workspace = POINTERS
    first, second = launches(stand_in)
    assert first == {
        "entry": "first",
        "place": f"1 {STREAM}",
        "grid": "70000 3 2",
        "block": "256 1 1 40960",
        "query": f"{query} {2**33} 2 3",
        "key": f"{key} 4 5 6",
        "value": f"{value} 7 8 9",
        "output": f"{output} 10 11 12",
        "mask": f"{mask} 13 0 15 1",
        "extras": f"{lse} {workspace}",
        "sizes": "2 6 3 5 9 -5 0",
        "factors": "0.5 30",
        "integers": "-7 8",
    }
    assert second == first | {
        "entry": "second",
        "grid": "1 1 1",
        "block": "64 1 1 0",
        "integers": "1 2",
    }
    assert current_device(stand_in) == 0


def test_the_timer_reports_the_mean_of_a_call(stand_in, radeon, radeon_code):
    launcher = radeon.prepare(radeon.load(radeon_code), Plan((FIRST, SECOND)), ARGUMENTS)
    timer = radeon.timer(
        [functools.partial(launcher, STREAM, *POINTERS)] * 3, TimingMethod.BACK_TO_BACK
    )
    assert [timer(1), timer(4)] == pytest.approx([2 * LAUNCH_US] * 2)
    assert len(launches(stand_in)) == (1 + 4 + 2) * 3 * 2  # each timing starts with an untimed pass


def test_each_call_follows_a_spacer_whose_shortest_time_is_taken_off(stand_in, radeon, radeon_code):
    def launching(*plan):
        launcher = radeon.prepare(radeon.load(radeon_code), Plan(plan), ARGUMENTS)
        return functools.partial(launcher, STREAM, *POINTERS)

    call, spacer, spacer_launches = launching(FIRST, FIRST, FIRST), launching(SECOND), 2
    radeon._spacer = lambda: [spacer() for _ in range(spacer_launches)]
    early = radeon.timer([call] * 2, TimingMethod.BEHIND_KERNEL)
    spacer_launches = 1  # the card has reached its full clock
    late = radeon.timer([call] * 2, TimingMethod.BEHIND_KERNEL)
    launches(stand_in)
    assert [early(1), late(4)] == pytest.approx([3 * LAUNCH_US] * 2)
    order = [launch["entry"] for launch in launches(stand_in)]
    assert order == ["second", "first", "first", "first"] * 2 * (2 + 5)

    assert radeon.timer([lambda: None], TimingMethod.BEHIND_KERNEL)(1) == LAUNCH_US / 2
    spacer_launches = 4  # another process is using the card
    radeon.timer([call], TimingMethod.BEHIND_KERNEL)
    assert radeon.spacer_us == pytest.approx(LAUNCH_US)
    launches(stand_in)


def test_resident_blocks_follow_threads_and_shared_memory(radeon, radeon_code):
    module = radeon.load(radeon_code)
    assert [radeon.resident_blocks(module, launch) for launch in (FIRST, SECOND)] == [1, 32]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entry": "third"}, "hipModuleGetFunction: named symbol not found"),
        ({"shared_bytes": 65537}, "hipModuleLaunchKernel: invalid argument"),
        ({"grid": (2**24, 1, 1)}, "hipModuleLaunchKernel: invalid configuration"),
        ({"cluster": 2}, "no clusters"),
        ({"tensor_maps": (TensorMap("key", 64, 64),)}, "lacks a call"),
    ],
)
def test_a_refused_launch_is_named_and_leaves_no_error_for_torch_to_find(
    stand_in, radeon, radeon_code, change, message
):
    plan = Plan((replace(FIRST, **change),))
    with pytest.raises(RuntimeError, match=message) as raised:
        radeon.prepare(radeon.load(radeon_code), plan, ARGUMENTS)(STREAM, *POINTERS)
    assert (raised.type is MissingEntry) == ("entry" in change)
    assert (launches(stand_in), stand_in.hipGetLastError(), current_device(stand_in)) == ([], 0, 0)


def test_code_for_another_architecture_is_refused(stand_in, radeon_code):
    instinct = BackendWithoutTorch(Driver(stand_in._name, hip=True, index=0), MI300X, 0)
    with pytest.raises(RuntimeError, match="hipModuleLoadData: device kernel image is invalid"):
        instinct.load(radeon_code)


def test_every_symbol_resolves_in_the_real_runtime():
    require_compiler("amd")
    names = set(
        re.findall('"(hip[A-Z]\\w+)"', Path(hip.__file__).with_name("driver.h").read_text())
    )
    assert len(names) > 10
    command = [sys.executable, "-c", ASK_THE_REAL_RUNTIME, find_library("amdhip64"), *names]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    assert answer.stdout == "[]\n"
    assert re.search(r"RuntimeError: hipDeviceGetAttribute: .*device.* \(10[01]\)", answer.stderr)
