"""Swaps a `hopper` config that was not tuned for a problem for a start whose tiles fit it."""

import functools

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem, Variant, ceil_div
from tuner.core.space import facts
from tuner.families.family import Family, with_rounded_keys
from tuner.families.hopper_dense import last_round
from tuner.families.hopper_shape import Shape

_LEAST_GAIN = 1.3  # about what a row costs more in the smallest tiles than in the largest
_MASK_AIDS = ("staged_mask", "skip_blocks")  # they gain more than well-filled tiles do


def refitted(
    family: Family,
    config: Config,
    tuned: Problem | None,
    problem: Problem,
    variant: Variant,
    device: Device,
) -> Config:
    # A band makes the partial tile the cheapest, and a ragged batch has lengths of its own.
    # In FP8 and fp32 the starts differ in much more than their tiles.
    if problem.ragged or problem.banded or variant.fp8 or variant.dtype == "fp32":
        return config
    tuned = with_rounded_keys(tuned) if tuned else None
    return _fuller(family, Shape(variant, config), tuned, with_rounded_keys(problem), device)


@functools.lru_cache(maxsize=256)
def _fuller(
    family: Family, shape: Shape, tuned: Problem | None, problem: Problem, device: Device
) -> Config:
    """The first start that saves enough rows, or else the shape's own config."""

    def gain(start: Config, on: Problem) -> float:
        other = Shape(shape.variant, start)
        return _busiest_rows(on, shape, device) / _busiest_rows(on, other, device)

    even_rows = problem.batch * problem.heads * problem.q_len / device.multiprocessors
    if _busiest_rows(problem, shape, device) < _LEAST_GAIN * even_rows:  # no start can gain enough
        return shape.config
    points = family.space.starting_points(facts(problem, device))
    for start in family.settled(points, problem, shape.variant, device):
        keeps_aids = all(start[name] >= shape.config[name] for name in _MASK_AIDS)
        # What the start would have saved on the tuned problem was not enough for it to win.
        in_vain = max(1.0, gain(start, tuned)) if tuned else 1.0
        if keeps_aids and gain(start, problem) >= _LEAST_GAIN * in_vain:
            return start
    return shape.config


def _busiest_rows(problem: Problem, shape: Shape, device: Device) -> float:
    """The rows of all the tiles that the busiest multiprocessor gets, the empty ones included.

    A part of a split tile counts for its share of the keys.
    """
    last, clusters = last_round(problem, shape, device), shape.resident_clusters(device)
    rounds = ceil_div(last.whole_tiles, clusters) + ceil_div(last.parts, clusters) / last.splits
    return rounds * shape.config["occupancy"] * shape.block_rows
