"""The emulator notices each kind of fault that it is there to find."""

import math
from pathlib import Path

import pytest
import torch

from tests.devices import A100, MI300X, RX_7900_XTX
from tests.emulator import layouts, toolchain
from tests.emulator.emulator import Emulator, GpuFault
from tuner.backends.arguments import Arguments
from tuner.backends.compiler import Source
from tuner.backends.plan import Launch, Plan
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.operations.forward import AttentionArgs

THREADS = list(range(128))
SHARED_BYTES = 4096
POISON = -1


def run(entry, integer, device=A100, query=None):
    """The outputs of a plain launch and of a mirrored one."""
    query = torch.full((128,), 7, dtype=torch.int32) if query is None else query
    source = Source(Path(__file__).with_name("faults.cu"), (), device.vendor, device.arch)
    emulator = Emulator(device)
    module = emulator.load(toolchain.submit(source).result().code)
    launch = Launch(entry, 128, (len(query) // 128, 1, 1), SHARED_BYTES, integers=(integer,))
    arguments = Arguments(AttentionArgs, Problem(1, 1, 1, 8), 1.0, {"query": None, "output": None})
    launcher = emulator.prepare(module, Plan((launch,)), arguments)
    outputs = [torch.zeros_like(query) for _ in range(2)]
    for output in outputs:
        launcher(0, query, output)
    return [output.tolist() for output in outputs]


def test_a_missing_barrier_gives_wrong_and_differing_answers():
    rotated = [*THREADS[1:], 0]
    assert run("rotate", True) == [rotated, rotated]
    assert run("rotate", False) == [[POISON] * 127 + [0], [*THREADS[1:], POISON]]


@pytest.mark.parametrize(
    ("byte", "fault"),
    [(SHARED_BYTES, "outside its shared"), (-16, "outside its shared"), (8, "misaligned")],
)
def test_shared_memory_is_bounds_checked(byte, fault):
    with pytest.raises(GpuFault, match=fault):
        run("read_shared", byte)
    assert run("read_shared", SHARED_BYTES - 16)[0] == [POISON] * 128


@pytest.mark.parametrize("device", [A100, MI300X], ids=lambda device: device.arch)
def test_a_shuffle_spans_the_warp_and_needs_all_of_it(device):
    assert run("mirror_warp", 0, device)[0] == [n ^ (device.warp_size - 1) for n in THREADS]
    with pytest.raises(GpuFault, match=r"thread 0 .* needs its whole warp"):
        run("mirror_warp", 1, device)


def test_a_copy_lands_only_when_it_is_waited_for():
    assert [run("copy", group)[0][0] for group in (0, 1)] == [7, POISON]
    assert [run("copy", group, MI300X)[0][0] for group in (0, 1)] == [7, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_equals_torch_s(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    ties = (every / 2 + every.roll(1) / 2)[1:]
    values = torch.cat([every, ties, ties * 1.0001, torch.tensor([65519.0, 65520.0])])
    values = values.nan_to_num(0, math.inf, -math.inf)
    assert run("round_trip", dtype == torch.bfloat16, query=values)[0] == values.to(dtype).tolist()


def test_gfx11_needs_the_same_inputs_in_both_halves_of_the_wave():
    assert run("multiply_lanes", 16, RX_7900_XTX)[0] == ([2 * 6] * 16 + [2 * 7] * 16) * 4
    with pytest.raises(GpuFault, match="halves hold different inputs"):
        run("multiply_lanes", 32, RX_7900_XTX)


@pytest.mark.parametrize("name", ["M16N8K8", "M16N8K16", "GFX11", "GFX12", "CDNA"])
def test_a_layout_covers_its_matrices(name):
    layout, lanes = getattr(layouts, name), range(64 if name == "CDNA" else 32)
    for operand, rows, columns in (
        (layout.a, 16, layout.depth),
        (layout.b, layout.depth, layout.columns),
        (layout.d, 16, layout.columns),
    ):
        held = {operand.place(lane, i) for lane in lanes for i in range(operand.values)}
        assert held == {(row, column) for row in range(rows) for column in range(columns)}


def test_the_emulator_refuses_to_time():
    with pytest.raises(NotImplementedError, match="emulated time"):
        Emulator(A100).timer([], TimingMethod.BEHIND_KERNEL)
