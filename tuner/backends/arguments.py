"""Packs the `AttentionArgs` of kernels/common/args.h."""

import struct
from dataclasses import dataclass

from tuner.core.problem import Problem

_LAYOUT = struct.Struct("<56x16q7i2f4x")  # the launcher fills in the seven pointers at each call


@dataclass(frozen=True)
class Arguments:
    """All that a launch needs but the pointers. Strides are in elements: batch, head, row."""

    problem: Problem
    scale: float
    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]
    output: tuple[int, ...]
    mask: tuple[int, ...]  # has the stride along keys too

    def pack(self) -> bytes:
        problem = self.problem
        strides = (*self.query, *self.key, *self.value, *self.output, *self.mask)
        sizes = (problem.batch, problem.heads, problem.kv_heads, problem.q_len, problem.kv_len)
        return _LAYOUT.pack(*strides, *sizes, *problem.band, self.scale, problem.softcap or 0.0)
