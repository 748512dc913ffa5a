"""Fills in a kernel's argument struct, whose fields are matched by name."""

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.backends import launcher
from tuner.core.problem import Problem


class View(NamedTuple):
    """A tensor without its address. Strides are in elements, the outermost first."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int


class Fill(NamedTuple):
    """A field of the struct that each launch takes from an axis of one of its tensors."""

    field: str
    tensor: str
    axis: int
    item: int = 0  # of a field that is an array
    factor: int = 1  # a size is multiplied by this, and then `addend` is added
    addend: int = 0


@dataclass(frozen=True)
class Arguments:
    """All that a launch needs but the addresses, which it takes in the order of `views`.

    A pointer NAME gets that tensor's address, and the arrays NAME_strides and NAME_sizes its first
    strides and sizes. All are 0 for a tensor that is absent. Any other field is the scale, the band
    or a field of the problem.
    """

    struct: type[ctypes.Structure]
    problem: Problem
    scale: float
    views: Mapping[str, View | None]
    fills: tuple[Fill, ...] = ()
    # For each tensor whose strides are filled in: its view's varying axis, and that one's field.
    varying: Mapping[str, tuple[int, str]] = field(default_factory=dict)

    @property
    def packed_fills(self) -> tuple[launcher.Fill, ...]:
        return _packed_fills(self.struct, tuple(self.views), self.fills)

    @property
    def pointer_offsets(self) -> list[int]:
        return [self.offset(name) for name in self.views]

    def offset(self, name: str) -> int:
        return getattr(self.struct, name).offset

    def pack(self) -> bytes:
        first, last = self.problem.band
        known = {"scale": self.scale, "band_first": first, "band_last": last}
        packed = self.struct()
        for name, tensor, part, length in _arrays(self.struct):
            if view := self.views.get(tensor):
                setattr(packed, name, tuple(getattr(view, part)[:length]))
        for name in _numbers(self.struct):
            value = known[name] if name in known else getattr(self.problem, name)
            setattr(packed, name, value or 0)
        return bytes(packed)


@functools.cache
def struct_fields(struct: Any) -> list[tuple[str, Any]]:
    return [pair for base in struct.__mro__ for pair in vars(base).get("_fields_", ())]


@functools.cache
def _arrays(struct: Any) -> list[tuple[str, str, str, int]]:
    """The name of each, its tensor, whether it has "sizes" or "strides", and how many."""
    arrays = [pair for pair in struct_fields(struct) if issubclass(pair[1], ctypes.Array)]
    return [(name, *name.rpartition("_")[::2], kind._length_) for name, kind in arrays]


@functools.cache
def _numbers(struct: Any) -> list[str]:
    others = (ctypes.Array, ctypes.c_void_p)
    return [name for name, kind in struct_fields(struct) if not issubclass(kind, others)]


@functools.lru_cache(maxsize=256)
def _packed_fills(
    struct: Any, places: tuple[str, ...], fills: tuple[Fill, ...]
) -> tuple[launcher.Fill, ...]:
    found = []
    for name, tensor, axis, item, factor, addend in fills:
        is_stride = name.endswith("_strides")
        offset = getattr(struct, name).offset + item * (8 if is_stride else 4)
        found.append(launcher.Fill(places.index(tensor), axis, offset, is_stride, factor, addend))
    return tuple(found)
