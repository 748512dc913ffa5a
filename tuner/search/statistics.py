"""Estimates from noisy samples, and when a difference may be called a gain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from tuner.store.records import Goal

LEAST_GAIN = 0.003  # two copies of one kernel can differ by this, from their memory addresses
_TRIM = 0.2  # of the samples at each end: timings have a long tail of interruptions


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def estimate(samples: Sequence[float]) -> Estimate:
    """The trimmed mean of two samples or more, with its 95% interval (Tukey and McLaughlin)."""
    ordered = np.sort(samples)
    count, cut = len(ordered), int(_TRIM * len(ordered))
    kept = ordered[cut : count - cut]
    spread = np.clip(ordered, kept[0], kept[-1]).std(ddof=1)
    error = spread * math.sqrt(count * (count - 1) / (len(kept) * (len(kept) - 1))) / count**0.5
    value, reach = float(kept.mean()), float(stdtrit(len(kept) - 1, 0.975) * error)
    return Estimate(value, value - reach, value + reach)


def advantage(ours: Sequence[float], theirs: Sequence[float], goal: Goal = "min") -> Estimate:
    """By what fraction we are better. Samples are paired by round, so drift cancels."""
    a, b = np.asarray(ours, float), np.asarray(theirs, float)
    sizes = (np.abs(a) + np.abs(b)) / 2
    leads = (b - a if goal == "min" else a - b) / np.where(sizes > 0, sizes, 1)
    return estimate(leads.tolist())


def noise_floor(first: Sequence[float], second: Sequence[float]) -> float:
    """The largest difference that two entries of one contender may have, as a fraction."""
    difference = advantage(first, second)
    return max(abs(difference.low), abs(difference.high))


def is_gain(
    ours: Sequence[float], theirs: Sequence[float], noise: float, goal: Goal = "min"
) -> bool:
    lead = advantage(ours, theirs, goal)
    return lead.low > 0 and lead.value > max(noise, LEAST_GAIN)
