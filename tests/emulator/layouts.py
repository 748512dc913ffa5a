"""Which lane holds which element in each matrix instruction, written apart from the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Operand:
    values: int  # a lane
    place: Callable[[int, int], tuple[int, int]]  # from lane and value to row and column

    def transposed(self):
        return replace(self, place=lambda lane, i: self.place(lane, i)[::-1])


@dataclass(frozen=True)
class Layout:
    """D (16 x columns) += A (16 x depth) B (depth x columns)."""

    columns: int
    depth: int
    a: Operand
    b: Operand
    d: Operand


def _nvidia(depth):
    """mma.sync. Four lanes share a row of A or D, or a column of B, and each holds pairs."""

    def in_16_rows(lane, i):
        return lane // 4 + 8 * (i // 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i // 4)

    def in_8_columns(lane, i):
        return 2 * (lane % 4) + i % 2 + 8 * (i // 2), lane // 4

    a, b = Operand(depth // 2, in_16_rows), Operand(depth // 4, in_8_columns)
    return Layout(8, depth, a, b, Operand(4, in_16_rows))


def _amd(inputs, k, accumulators, row):
    """WMMA and MFMA. `k` and `row` take the lane's group of 16, and the value's index."""
    a = Operand(inputs, lambda lane, i: (lane % 16, k(lane // 16, i)))
    d = Operand(accumulators, lambda lane, i: (row(lane // 16, i), lane % 16))
    return Layout(16, 16, a, a.transposed(), d)


M16N8K8, M16N8K16 = _nvidia(8), _nvidia(16)
GFX11 = _amd(16, lambda g, i: i, 8, lambda g, i: 2 * i + g)
GFX12 = _amd(8, lambda g, i: 8 * (i // 4) + 4 * g + i % 4, 8, lambda g, i: 8 * g + i)
CDNA = _amd(4, lambda g, i: 4 * g + i, 4, lambda g, i: 4 * g + i)


def layouts_of(device):
    if device.matrix_units == "none":
        return ()
    if device.vendor == "nvidia":
        return (M16N8K8, M16N8K16) if device.sm >= 80 else (M16N8K8,)
    if device.matrix_units == "mfma":
        return (CDNA,)
    return (GFX11,) if device.arch.startswith("gfx11") else (GFX12,)
