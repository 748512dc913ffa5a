"""How many heads kernels/hopper/dense_schedule.h takes at a time, which it calls a section.

A small section keeps its keys and values in L2. Under a band tiles differ in cost, and the size
then also decides how evenly the clusters are loaded. It changes the speed, and never the result.
"""

import functools

import numpy as np

from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div
from tuner.families.hopper_shape import Shape
from tuner.families.l2 import cached_keys

_MOST_SIMULATED_TILES = 2**13  # simulating more would delay a first call
_TIE = 1.005  # loads within this factor count as equal


def section_heads(problem: Problem, shape: Shape, device: Device) -> int:
    """With `pack_heads`, the query heads of a KV head count as one."""
    packed, skips = shape.packed_heads(problem), shape.config["skip_blocks"]
    heads = problem.batch * problem.heads // packed
    group = problem.heads // problem.kv_heads // packed
    if not (problem.banded or skips):  # all tiles cost the same, so only L2 matters
        return group
    row_tiles, clusters = shape.row_tiles(problem), shape.resident_clusters(device)
    cached = group * (cached_keys(problem, device) // problem.kv_len)
    # A section of two rounds or more evens its tiles' costs out, whatever they are.
    sections = max(1, heads // max(cached, ceil_div(2 * clusters, row_tiles)))
    largest = ceil_div(heads, sections)
    # With `skip_blocks` tiles come from a queue, and a ragged batch's kernel ignores this number.
    if skips or problem.ragged:
        return largest
    # A window or too few keys cut the triangle's costs off, and small sections then balance badly.
    is_triangle = problem.window_left is None and problem.kv_len >= problem.q_len
    if is_triangle and largest > cached and clusters < heads * row_tiles <= _MOST_SIMULATED_TILES:
        return _smallest_balanced(largest, heads, row_tiles, clusters)
    return largest


@functools.lru_cache(maxsize=1024)
def _smallest_balanced(largest: int, heads: int, row_tiles: int, clusters: int) -> int:
    """Of `largest` and the powers of two below it, the smallest that ties for the best balance."""
    sizes = [*(1 << power for power in range((largest - 1).bit_length())), largest]
    loads = [_busiest_load(size, heads, row_tiles, clusters) for size in sizes]
    return next(s for s, load in zip(sizes, loads, strict=True) if load <= _TIE * min(loads))


def _busiest_load(section_heads: int, heads: int, row_tiles: int, clusters: int) -> float:
    """The most work that one cluster gets, in the order of DenseSchedule's `locate` and `index_in`.

    Costs are those of a causal triangle: tile i of a head has i + 1 squares of scores, and
    beginning and ending it counts as one more. `split_last` is ignored.
    """
    index = np.arange(heads * row_tiles)
    section, inside = np.divmod(index[::-1], section_heads * row_tiles)
    width = np.minimum(section_heads, heads - section * section_heads)
    row_tile = np.where(section % 2, row_tiles - 1 - inside // width, inside // width)
    round_number, place = np.divmod(index, clusters)
    cluster = np.where(round_number % 2, clusters - 1 - place, place)
    return float(np.bincount(cluster, weights=row_tile + 2).max())
