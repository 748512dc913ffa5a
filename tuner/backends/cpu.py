"""The CPU: its facts, and loading, calling and timing shared libraries."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tuner.backends.arguments import Arguments
from tuner.backends.backend import Launcher, Timer
from tuner.backends.launcher import MissingEntry, cpu_launcher
from tuner.backends.plan import Launch, Plan
from tuner.core.device import Device
from tuner.core.memory_file import memory_file
from tuner.core.timing import TimingMethod

_AVX2 = {"avx2", "fma", "f16c", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_INSTRUCTION_SETS = {"avx512_bf16": _AVX512 | {"avx512_bf16"}, "avx512": _AVX512, "avx2": _AVX2}
_OMP_PAUSE_SOFT = 1
# A burst of other work can make each repeat a thousand times slower than the last reading's. A
# timer then stops early, so that a sound kernel is not taken for a hung one.
_LONGEST_READING_S = 1.0


class _ThreadState(threading.local):
    starts_threads = False


_this_thread = _ThreadState()
_loads = itertools.count(1)


class CpuBackend:
    def __init__(self, threads: int) -> None:
        self.device = _facts(threads)
        self.torch_device = torch.device("cpu")

    def load(self, code: bytes) -> ctypes.CDLL:
        # A file in memory needs no writable folder. The loader knows a library by its path, and
        # descriptors' numbers come round again, so each load spells the path in a way of its own.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        with os.fdopen(memory_file("attention-kernel"), "wb") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")

    def prepare(self, module: ctypes.CDLL, plan: Plan, arguments: Arguments) -> Launcher:
        _this_thread.starts_threads |= self.device.multiprocessors > 1
        launches = [(_address(module, launch.entry), launch.threads) for launch in plan.launches]
        offsets, fills = arguments.pointer_offsets, arguments.packed_fills
        return cpu_launcher(launches, arguments.pack(), offsets, fills)

    def stream(self) -> int:
        return 0

    def synchronize(self) -> None:
        """Calls on the CPU return only when they are done."""

    def timer(self, calls: Sequence[Callable[[], object]], method: TimingMethod) -> Timer:
        if method is not TimingMethod.BACK_TO_BACK:
            raise ValueError(f"calls on a CPU cannot be timed {method.phrase}")

        def time_us(repeats: int) -> float:
            start, done, elapsed_s = time.perf_counter(), 0, 0.0
            while done < repeats and elapsed_s < _LONGEST_READING_S:
                for call in calls:
                    call()
                done, elapsed_s = done + 1, time.perf_counter() - start
            return 1e6 * elapsed_s / (done * len(calls))

        return time_us

    def resident_blocks(self, module: ctypes.CDLL, launch: Launch) -> None:
        return None

    def release_memory(self) -> None:
        """Timers on the CPU hold none."""

    def free_bytes(self) -> int:
        return available_host_bytes()


def available_host_bytes() -> int:
    return 1024 * int(_field("/proc/meminfo", "MemAvailable").split()[0])


def _end_openmp_threads() -> None:
    """A fork would wait for ever for those that our kernels and their check have started.

    GNU OpenMP keeps a pool for each calling thread, and starts it again on demand.
    """
    if _this_thread.starts_threads:
        with contextlib.suppress(OSError, AttributeError):  # another OpenMP, or one before GCC 9
            ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_end_openmp_threads)


@functools.cache
def _address(module: ctypes.CDLL, entry: str) -> int:
    try:
        return ctypes.cast(module[entry], ctypes.c_void_p).value or 0
    except AttributeError:
        raise MissingEntry(f"the library has no function {entry!r}") from None


@functools.cache
def _facts(threads: int) -> Device:
    flags = set(_field("/proc/cpuinfo", "flags").split())
    oldest = "neon" if platform.machine() == "aarch64" else "sse2"
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    part = _field("/proc/cpuinfo", "CPU part")
    return Device(
        vendor="cpu",
        name=_field("/proc/cpuinfo", "model name") or f"{platform.machine()} {part}".strip(),
        arch=next((name for name, needs in _INSTRUCTION_SETS.items() if needs <= flags), oldest),
        matrix_units="none",
        multiprocessors=threads,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        cache_bytes=max((1024 * int(size.read_text().strip("K\n")) for size in caches), default=0),
        warp_size=1,
    )


def _field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*:(.*)$", Path(path).read_text(), re.MULTILINE)
    return match[1].strip() if match else ""
