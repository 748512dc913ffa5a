"""Candidates as points in the unit cube, where near points are likely to cost about the same."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.core.config import Value
from tuner.search.gaussian import Array

Candidates = Sequence[Mapping[str, Value]]


def features(candidates: Candidates) -> Array:
    """One row for each candidate."""
    names = dict.fromkeys(name for candidate in candidates for name in candidate)
    columns = [column for name in names for column in _columns([c.get(name) for c in candidates])]
    return np.column_stack(columns or [np.zeros(len(candidates))])


def groups(candidates: Candidates) -> NDArray[np.intp]:
    """A number for each candidate, shared by those of one kernel."""
    numbers: dict[Value | None, int] = {}
    return np.array([numbers.setdefault(c.get("kernel"), len(numbers)) for c in candidates], int)


def _columns(values: Sequence[Value | None]) -> Iterator[Array]:
    """The features of one parameter. A candidate that lacks it has None."""
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    if len(distinct) < 2:
        return
    numbers = sorted(value for value in distinct if not isinstance(value, str))
    words = [value for value in distinct if isinstance(value, str)]
    for scale in _scales(numbers):
        if span := np.ptp(scale):
            places: dict[Value | None, float]
            places = dict(zip(numbers, (scale - scale.min()) / span, strict=True))
            yield np.array([places.get(value, 0.5) for value in values])
    for word in words[:1] if len(distinct) == 2 else words:
        yield np.array([value == word for value in values], float)


def _scales(numbers: Sequence[float]) -> Iterator[Array]:
    """Ways to lay a parameter's sorted values out on a line."""
    if len(numbers) < 2:
        return
    if not all(isinstance(number, int) and number > 0 for number in numbers):
        yield np.arange(len(numbers), dtype=float)
        return
    sizes = [int(number) for number in numbers]
    yield np.array([math.log2(size) for size in sizes])
    # Warps, vectors and banks come in powers of two, so 64 is more like 128 than like 80.
    if len(sizes) > 2 and any(size.bit_count() > 1 for size in sizes):
        yield np.array([math.log2(size & -size) for size in sizes])
