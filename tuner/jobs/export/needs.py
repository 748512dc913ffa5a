"""The entries that an export needs for a workload: those that its C++ would choose among all."""

import math
from collections.abc import Iterable, Sequence

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.jobs.export.header import HeaderRow
from tuner.jobs.export.source import is_portable
from tuner.store.nearest import distance
from tuner.store.tiers import LookupFile, device_distance, extents, kind, size_distance


def selected(
    files: Sequence[LookupFile], rows: Sequence[HeaderRow], device: Device, problem: Problem
) -> list[HeaderRow]:
    """What `select` in attention_tuner.h gives, without `own` and with it."""
    reached = [row for row in rows if _is_within_reach(problem, row)]
    pools = (reached, [row for row in reached if row.own])
    return [row for pool in pools if (row := _closest(files, pool, device, problem))]


def launched(
    files: Sequence[LookupFile], rows: Sequence[HeaderRow], device: Device, problem: Problem
) -> list[HeaderRow]:
    """What `choose` in launch.cu gives, if anything."""
    variant = problem.variant()
    fitting = [row for row in rows if is_portable(row) and row.problem.variant() == variant]
    akin = [row for row in fitting if kind(row.problem) == kind(problem)]
    pools = ([row for row in akin if _is_within_reach(problem, row)], akin, fitting)
    return [row for pool in pools if (row := _closest(files, pool, device, problem))][:1]


def _is_within_reach(problem: Problem, row: HeaderRow) -> bool:
    return kind(problem) == kind(row.problem) and size_distance(problem, row.problem) < math.inf


def _closest(
    files: Sequence[LookupFile], rows: Iterable[HeaderRow], device: Device, problem: Problem
) -> HeaderRow | None:
    def rank(row: HeaderRow) -> tuple[float, float, bool, int, bool]:
        apart = distance(extents(problem), extents(row.problem), math.inf)
        is_inexact = apart > 1 or problem.batch != row.problem.batch
        remoteness, is_renamed = device_distance(device, row.device), device.name != row.device.name
        return remoteness, apart, is_inexact, files[row.file].place, is_renamed

    related = (row for row in rows if device_distance(device, row.device) < math.inf)
    return min(related, key=rank, default=None)
