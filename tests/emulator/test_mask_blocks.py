"""The summary of a mask equals one that is worked out element by element."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

from tests.devices import A100, MI300X
from tests.emulator import toolchain
from tests.emulator.emulator import Emulator
from tuner.backends import open_backend
from tuner.backends.arguments import Arguments, View
from tuner.backends.compiler import Source
from tuner.backends.plan import Launch, Plan
from tuner.core.problem import Problem, ceil_div
from tuner.families.mask_blocks import mask_bits_bytes, mask_summary
from tuner.jit.build import build
from tuner.operations.forward import AttentionArgs
from tuner.operations.inputs import kernel_strides

KINDS = {
    torch.bool: ("DTYPE_FP16", "MASK_BOOL", A100),
    torch.float16: ("DTYPE_FP16", "MASK_BIAS", MI300X),
    torch.bfloat16: ("DTYPE_BF16", "MASK_BIAS", A100),
    torch.float32: ("DTYPE_BF16", "MASK_BIAS_FP32", A100),
}
FLOATS = [dtype for dtype in KINDS if dtype != torch.bool]
SPARE_BYTES = 40


def summarised(mask, rows=32, multiprocessors=100, with_bits=False, **band):
    """Each tile's cells that are visible, those that change, and the mask as its bits have it."""
    dtype, kind, device = KINDS[mask.dtype]
    if mask.is_cuda:
        backend = open_backend(str(mask.device))
    else:
        backend = Emulator(replace(device, multiprocessors=multiprocessors))
    device = backend.device
    batch, heads, q_len, kv_len = mask.shape
    problem = Problem(batch, heads, q_len, 8, kv_len=kv_len, mask="bool", **band)
    if not mask.stride(2):
        problem = replace(problem, mask_shape="bh1k")
    macros = (("DTYPE", dtype), ("MASK", kind), ("SOFTCAP", "0"))
    source = Source(Path(__file__).with_name("mask_blocks.cu"), macros, device.vendor, device.arch)
    module = backend.load(
        (build(source) if mask.is_cuda else toolchain.submit(source).result()).code
    )
    suffix = "_with_bits" * with_bits
    summary = mask_summary(f"summarise{suffix}", problem, device, SPARE_BYTES)
    end_bytes = summary.end_bytes + with_bits * mask_bits_bytes(problem)
    grid = (ceil_div(q_len, rows), heads, batch)
    read_back = Launch(f"read_back{suffix}", 64, grid, integers=(summary.offset, rows))
    view = View(mask.shape, kernel_strides(mask), mask.element_size())
    views = {"mask": view, "output": None, "lse": None, "workspace": None}
    arguments = Arguments(AttentionArgs, problem, 1.0, views)
    launcher = backend.prepare(module, Plan((summary.launch, read_back), 1), arguments)
    workspace = torch.full((end_bytes + 64,), 255, dtype=torch.uint8, device=mask.device)
    first, mirrored = torch.zeros(2, *grid[::-1], 64, dtype=torch.int32, device=mask.device)
    copy = torch.zeros(mask.shape, device=mask.device)
    for output in (first, mirrored):
        launcher(backend.stream(), mask, output, copy, workspace)
    assert torch.equal(first, mirrored)
    assert (workspace[:SPARE_BYTES] == 255).all() and (workspace[end_bytes:] == 255).all()
    bits = first.cpu()[..., None] >> torch.arange(32) & 1 == 1
    return bits[..., ::2, :].flatten(-2), bits[..., 1::2, :].flatten(-2), copy.cpu() == 1


def cells(elements, rows=32):
    padded = pad(elements, (0, -elements.shape[3] % 16, 0, -elements.shape[2] % rows))
    found = padded.unflatten(3, (-1, 16)).any(4).unflatten(2, (-1, rows)).any(3)
    return pad(found, (0, 1024 - found.shape[3]))


def hiding(seen, dtype, lowest=False, bias=-0.0):
    if dtype == torch.bool:
        return seen
    hidden = torch.finfo(dtype).min if lowest else -math.inf
    return torch.where(seen, bias, hidden).to(dtype)


def scattered(*sizes):
    """Blocks that are hidden or visible, but for single elements, and a key for every row."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.rand(*sizes[:2], sizes[2] // 64 + 1, sizes[3] // 80 + 1, generator=generator)
    seen = (blocks < 0.5).repeat_interleave(64, 2).repeat_interleave(80, 3)
    seen = seen[:, :, : sizes[2], : sizes[3]] ^ (torch.rand(sizes, generator=generator) < 4e-4)
    return seen | torch.eye(*sizes[2:], dtype=torch.bool)


LAYOUTS = {
    "aligned": lambda mask: pad(mask, (0, -mask.shape[3] % 16))[..., : mask.shape[3]],
    "shifted": lambda mask: pad(mask, (1, 0))[..., 1:],
    "transposed": lambda mask: mask.mT.contiguous().mT,
    "expanded": lambda mask: mask[:, :1].expand(mask.shape),
}


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(
    ("layout", "sizes", "multiprocessors"),
    [
        ("aligned", (2, 2, 70, 1100), 100),
        ("aligned", (1, 1, 40, 9000), 1),
        ("shifted", (2, 1, 97, 515), 4),
        ("transposed", (1, 2, 64, 200), 1),
        ("expanded", (2, 3, 33, 512), 100),
    ],
)
def test_every_element_counts(dtype, layout, sizes, multiprocessors):
    seen = LAYOUTS[layout](scattered(*sizes))
    mask = LAYOUTS[layout](hiding(seen, dtype, lowest=layout != "shifted"))
    visible, changes, _ = summarised(mask, multiprocessors=multiprocessors)
    assert torch.equal(visible, cells(seen)) and torch.equal(changes, cells(~seen))


@pytest.mark.parametrize("layout", [*LAYOUTS, "one row"])
@pytest.mark.parametrize("multiprocessors", [1, 100])
def test_the_bits_are_the_mask(layout, multiprocessors):
    seen = scattered(2, 2, 70, 1100)
    seen = seen[:, :, :1].expand(seen.shape) if layout == "one row" else LAYOUTS[layout](seen)
    visible, changes, copy = summarised(seen, multiprocessors=multiprocessors, with_bits=True)
    assert torch.equal(visible, cells(seen)) and torch.equal(changes, cells(~seen))
    assert torch.equal(copy, seen)


def test_the_bits_cover_the_band():
    seen, band = scattered(1, 1, 150, 640), {"causal": True, "align": "bottom_right"}
    copy = summarised(seen, with_bits=True, window_left=70, **band)[2]
    assert torch.equal(copy.tril(490).triu(420), seen.tril(490).triu(420))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", KINDS)
def test_every_element_counts_on_a_gpu(dtype):
    for layout, sizes in (("aligned", (2, 2, 2100, 4200)), ("shifted", (1, 1, 97, 9000))):
        seen = scattered(*sizes)
        mask = LAYOUTS[layout](hiding(seen, dtype, lowest=layout == "aligned").cuda())
        visible, changes, _ = summarised(mask)
        assert torch.equal(visible, cells(seen)) and torch.equal(changes, cells(~seen))
        if dtype == torch.bool:
            assert torch.equal(summarised(mask, with_bits=True)[2], seen)


def test_a_tile_gets_all_its_strips():
    seen = scattered(1, 1, 400, 600)
    seen[:, :, 192:384] = False
    visible, changes, _ = summarised(seen, rows=192)
    assert torch.equal(visible, cells(seen, 192)) and torch.equal(changes, cells(~seen, 192))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_cells_outside_the_band_are_clear(dtype):
    seen = torch.ones(1, 1, 150, 640, dtype=torch.bool)
    band = {"causal": True, "window_left": 70, "align": "bottom_right"}
    visible, changes, _ = summarised(hiding(seen, dtype), **band)
    assert torch.equal(visible, cells(seen.tril(490).triu(420))) and not changes.any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_lowest_float_hides_only_beside_a_far_higher_bias_in_the_band(dtype):
    everything = torch.ones(1, 1, 192, 192, dtype=torch.bool)
    seen = everything.tril().triu(-3)
    mask, lowest = hiding(seen, dtype, lowest=True), torch.finfo(dtype).min
    mask[0, 0, [70, 100, 130]] = lowest
    mask[0, 0, 100, 101] = 0  # outside the band, in a cell that the band reaches
    mask[0, 0, 130, 130] = 0.99 * lowest
    mask[0, 0, 170] = -math.inf  # gives 0 whatever is skipped
    expected = cells(seen)
    expected[:, :, 2:5] = cells(everything.tril())[:, :, 2:5]
    assert torch.equal(summarised(mask, causal=True)[0], expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_dense_bias_is_skipped_where_it_is_padded(dtype):
    seen = (torch.arange(1200) < 608).expand(1, 1, 64, -1)
    visible, changes, _ = summarised(hiding(seen, dtype, lowest=True, bias=0.5))
    assert torch.equal(visible, cells(seen)) and torch.equal(changes, cells(seen | True))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_are_visible(dtype):
    mask = torch.full((1, 1, 32, 64), -math.inf, dtype=dtype)
    mask[0, 0, 5, 3], mask[0, 0, 9, 20] = math.nan, math.inf
    mask.view(torch.uint8)[0, 0, 31, -mask.element_size() :] = 255  # a NaN with its sign set
    assert summarised(mask)[0][0, 0, 0, :4].tolist() == [True, True, False, True]
