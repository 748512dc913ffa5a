"""Fits the default workload to a device, and weighs a workload's rows against each other."""

from collections.abc import Callable
from dataclasses import replace

from tuner.core.device import Device
from tuner.core.lengths import halved
from tuner.core.problem import Problem, ceil_div, ragged_sizes
from tuner.core.workload import Row, merged
from tuner.operations.cost import expected_us
from tuner.store.records import Ceilings

_LONGEST_CALL_US = 25_000.0  # at the ceilings; real kernels on a weak card take several times that
_SHORTEST = 256
_CALL_US = 3.0
# Only the ratio matters: operations that a device does in the time that it moves one byte.
_FLOPS_PER_BYTE = {"gpu": 150.0, "gpu fp32": 30.0, "cpu": 10.0}


def fitted(
    rows: list[Row],
    device: Device,
    ceilings: Callable[[str], Ceilings],
    longest_us: float = _LONGEST_CALL_US,
) -> list[Row]:
    """The rows in dtypes that the device has, shrunk to suit its measured speed."""

    def fit(problem: Problem) -> Problem:
        if not problem.fp8_query:
            problem = replace(problem, dtype=_native(problem.dtype, device))
        speed = ceilings(problem.dtype)
        while expected_us(problem, speed.flops_per_second, speed.bytes_per_second) > longest_us:
            if (smaller := _smaller(problem)) is None:
                break
            problem = smaller
        return problem

    return merged(replace(row, problem=fit(row.problem)) for row in rows)


def _smaller(problem: Problem) -> Problem | None:
    """A ragged batch keeps its sequences, since their mix is what it stands for."""
    if problem.batch > 1 and not problem.ragged:
        return replace(problem, batch=problem.batch // 2)
    if problem.kv_len <= _SHORTEST:
        return None
    if problem.ragged:
        lengths = halved(problem.q_lens), halved(problem.kv_lens)
        return (
            replace(problem, **ragged_sizes(*lengths, problem.page_size)) if all(lengths) else None
        )
    return replace(problem, q_len=ceil_div(problem.q_len, 2), kv_len=problem.kv_len // 2)


def weighted_time(row: Row, device: Device) -> float:
    """The row's weight times its time, on a scale that only compares rows."""
    kind = "cpu" if device.vendor == "cpu" else "gpu fp32" if row.problem.element.is_wide else "gpu"
    speed = 2e10 if kind == "cpu" else device.peak_bytes_per_second or 1e12
    return row.weight * (_CALL_US + expected_us(row.problem, _FLOPS_PER_BYTE[kind] * speed, speed))


def _native(dtype: str, device: Device) -> str:
    if device.vendor == "nvidia" and device.sm < 70:
        return "fp32"
    lacks_bf16 = device.sm < 80 if device.vendor == "nvidia" else device.matrix_units == "none"
    return "fp16" if dtype == "bf16" and lacks_bf16 and device.vendor != "cpu" else dtype
