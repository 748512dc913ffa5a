"""How many heads kernels/hopper/dense_schedule.h takes at a time."""

import functools

import numpy as np

from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div
from tuner.families.hopper_ragged import cached_keys
from tuner.families.hopper_shape import Shape

_MOST_DEALT_TILES = 2**16  # dealing out more on the host would delay a first call
_LEVEL = 1.005  # loads within this factor count as equal


def section_heads(problem: Problem, shape: Shape, device: Device) -> int:
    packed, skips = shape.packed_heads(problem), shape.config["skip_blocks"]
    heads = problem.batch * problem.heads // packed
    group = problem.heads // problem.kv_heads // packed
    if not (problem.banded or skips):
        return group
    row_tiles, clusters = shape.row_tiles(problem), shape.resident_clusters(device)
    cached = group * (cached_keys(problem, device) // problem.kv_len)
    # A section of two rounds or more evens its tiles' costs out, whatever they are.
    sections = max(1, heads // max(cached, ceil_div(2 * clusters, row_tiles)))
    even = ceil_div(heads, sections)
    if skips or problem.ragged:  # their tiles come from a queue
        return even
    if even > cached and clusters < heads * row_tiles <= _MOST_DEALT_TILES:
        return _smallest_as_even(even, heads, row_tiles, clusters)
    return even


@functools.lru_cache(maxsize=1024)
def _smallest_as_even(section: int, heads: int, row_tiles: int, clusters: int) -> int:
    """A smaller section keeps more in L2, but only some sizes share the work out as well."""
    sizes = [*(1 << power for power in range((section - 1).bit_length())), section]
    loads = [_busiest_load(size, heads, row_tiles, clusters) for size in sizes]
    return next(s for s, load in zip(sizes, loads, strict=True) if load <= _LEVEL * min(loads))


def _busiest_load(section: int, heads: int, row_tiles: int, clusters: int) -> float:
    """The most work that one cluster is dealt, in square tiles of scores.

    Any band is taken for a causal triangle, and beginning and ending a tile for one more square.
    """
    index = np.arange(heads * row_tiles)
    which, inside = np.divmod(index[::-1], section * row_tiles)
    step = inside // np.minimum(section, heads - which * section)
    row_tile = np.where(which % 2, row_tiles - 1 - step, step)
    turn, place = np.divmod(index, clusters)
    cluster = np.where(turn % 2, clusters - 1 - place, place)
    return float(np.bincount(cluster, weights=row_tile + 2).max())
