"""What a device can do, what a call takes of its memory, and whether something holds it back."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tuner.backends.backend import Backend, Timer
from tuner.core.dtypes import DTYPES, FP8_DTYPES
from tuner.operations.inputs import torch_dtype
from tuner.store.hindrances import Hindrance

HEAVY_US = 25.0  # a longer call can bring a card to its power limit
_PROBE_US = 10_000  # several of a GPU's time slices, so that another process's turn shows
_COPY_BYTES = 2**28  # far beyond any last-level cache but the largest servers'
_LARGEST_MATRIX = 4096
_BUSY_PERCENT = 30
_HELD_BACK = 0.75
# Bits of NVML's reasons for a lowered clock.
_THROTTLES = {
    0x04: Hindrance.POWER_LIMIT,
    0x60: Hindrance.TEMPERATURE,
    0x88: Hindrance.HARDWARE_SLOWDOWN,
}


def eager_timer(backend: Backend, call: Callable[[], object]) -> Timer:
    """By the wall clock, for calls so long or so large that a graph is of no use."""

    def time_us(repeats: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        backend.synchronize()
        return 1e6 * (time.perf_counter() - start) / repeats

    return time_us


def copy_bytes_per_second(backend: Backend, tries: int = 3) -> float:
    size = min(_COPY_BYTES, backend.free_bytes() // 8) // 4
    source = torch.ones(size, device=backend.torch_device)
    target = source.clone()
    return 2e6 * source.nbytes / _steady_us(backend, lambda: target.copy_(source), tries)


def product_flops_per_second(backend: Backend, dtype: str) -> float:
    """Of square matrix products, grown until one takes milliseconds."""
    if dtype in FP8_DTYPES and backend.device.vendor == "cpu":
        return 0.0  # PyTorch would widen the factors
    best, time_us, size = 0.0, 0.0, 128
    # On a busy machine even a tiny product can take milliseconds, so that alone ends nothing.
    while size <= _LARGEST_MATRIX and time_us < _PROBE_US * (0.25 if size > 1024 else 5):
        matrix = torch.randn(size, size, device=backend.torch_device)
        time_us = _steady_us(backend, _squaring(matrix, dtype), tries=2)
        best = max(best, 2e6 * size**3 / time_us)
        size *= 4 if time_us < _PROBE_US / 100 and size < _LARGEST_MATRIX // 2 else 2
    return best


def _squaring(values: torch.Tensor, dtype: str) -> Callable[[], object]:
    matrix = values.to(torch_dtype((DTYPES | FP8_DTYPES)[dtype]))
    if dtype in DTYPES:
        return lambda: matrix @ matrix.T
    one = values.new_ones(())
    return lambda: torch._scaled_mm(
        matrix, matrix.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _steady_us(backend: Backend, call: Callable[[], object], tries: int) -> float:
    timer = eager_timer(backend, call)
    timer(1)
    repeats = max(1, min(int(_PROBE_US / timer(1)), 64))
    return min(timer(repeats) for _ in range(tries))


def extra_bytes(backend: Backend, call: Callable[[], object]) -> int:
    """The most memory that PyTorch holds during the call, beyond what it held before."""
    if (device := backend.torch_device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.max_memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    held = peak = 0
    events = profile.kineto_results.events() if profile.kineto_results else []
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return peak


def driver_version(backend: Backend) -> str | None:
    with _management(backend) as (nvml, _):
        return str(nvml.nvmlSystemGetDriverVersion()) if nvml else torch.version.hip
    return None


def busy_before(backend: Backend) -> list[Hindrance]:
    """Call it before running anything, since a GPU's load does not say whose it is."""
    percent = 0
    with _management(backend) as (nvml, card):
        if nvml:
            percent = nvml.nvmlDeviceGetUtilizationRates(card).gpu
        elif backend.device.vendor == "amd":
            percent = torch.cuda.utilization(backend.torch_device)
    return [Hindrance.GPU_BUSY] if percent > _BUSY_PERCENT else []


def hindrances(backend: Backend, usual_bytes_per_second: float) -> list[Hindrance]:
    """Call it straight after timing."""
    if backend.device.vendor == "cpu":
        return [Hindrance.CPU_BUSY] if _core_share() < _HELD_BACK else []
    found = _throttles(backend) or []
    if copy_bytes_per_second(backend, tries=1) < _HELD_BACK * usual_bytes_per_second:
        found.append(Hindrance.SLOW_COPY)
    return found


def may_be_power_limited(backend: Backend, least_us: float) -> bool:
    """Call it straight after timing a problem that no kernel does in less than `least_us`.

    A GPU that cannot be asked is taken to be at its limit. So is one with a heavy problem, since
    the driver's answer is that of one moment, and short samples can stay just under the limit.
    """
    if backend.device.vendor == "cpu":
        return False
    if least_us >= HEAVY_US:
        return True
    throttles = _throttles(backend)
    return throttles is None or Hindrance.POWER_LIMIT in throttles


def _throttles(backend: Backend) -> list[Hindrance] | None:
    """What is lowering the GPU's clock, or None if the driver does not say."""
    with _management(backend) as (nvml, card):
        if nvml:
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
            return [hindrance for bits, hindrance in _THROTTLES.items() if reasons & bits]
    return None


def _core_share() -> float:
    """How much of the time a thread that wants to run does run, with all our threads at work."""
    matrix = torch.ones(384, 384)
    start, used = time.perf_counter(), time.thread_time()
    while time.perf_counter() - start < 4e-6 * _PROBE_US:
        matrix @ matrix
    return (time.thread_time() - used) / (time.perf_counter() - start)


@contextlib.contextmanager
def _management(backend: Backend) -> Iterator[tuple[Any, Any]]:
    """NVML and its handle of the card, or two Nones. Containers and WSL2 refuse many questions."""
    found: tuple[Any, Any] = (None, None)
    with contextlib.suppress(Exception):
        if backend.device.vendor == "nvidia":
            import pynvml

            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(backend.torch_device).uuid
            found = (pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    with contextlib.suppress(Exception):
        yield found
