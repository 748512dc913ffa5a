"""What FP8 gains on a device: the time of a problem in 16 bits over its time in FP8."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tuner.core.device import Device
from tuner.core.problem import FEW_QUERIES, Problem
from tuner.store.tiers import LookupFile, serving_files


@dataclass(frozen=True)
class Gains:
    name: str
    rows: int
    geometric_mean: float
    worst: float
    best: float


def in_16_bits(problem: Problem) -> Problem:
    return replace(problem, kv_dtype="same", fp8_query=False)


def stored_gains(device: Device, files: Iterable[LookupFile]) -> list[Gains]:
    """From the problems that this model of device timed alike in FP8 and in 16 bits."""
    times: dict[tuple[Problem, object], float] = {}
    for file in serving_files(files, device):
        if file.lookup.device.identity == device.identity:
            for entry in file.lookup.entries:
                ours = entry.choices[-1]
                if not (entry.noisy or ours.candidate.library):
                    times.setdefault((entry.problem, entry.conditions), ours.time_us)
    return summed_up(
        (_use(problem), wide_us / fp8_us)
        for (problem, conditions), fp8_us in times.items()
        if problem.kv_dtype != "same" and (wide_us := times.get((in_16_bits(problem), conditions)))
    )


def summed_up(named_gains: Iterable[tuple[str, float]]) -> list[Gains]:
    members = defaultdict(list)
    for name, gain in named_gains:
        members[name].append(gain)
    return [
        Gains(name, len(gains), statistics.geometric_mean(gains), min(gains), max(gains))
        for name, gains in members.items()
    ]


def _use(problem: Problem) -> str:
    if problem.fp8_query:
        return "Q, K and V in FP8"
    if problem.q_len <= FEW_QUERIES:
        return "decoding from an FP8 cache"
    return "prompts on an FP8 cache"
