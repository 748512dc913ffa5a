"""The process that runs kernels. Any of them may crash or hang it, and then it is replaced."""

import functools
import re
from collections.abc import Mapping

import torch

from tuner.backends import compiler_for, open_backend
from tuner.core.problem import Problem
from tuner.core.versions import own_versions
from tuner.families.family import Family
from tuner.jit.check import Verdict
from tuner.jobs.doctor.faults import memory_fault
from tuner.jobs.doctor.job import require_ready
from tuner.jobs.measuring import probes
from tuner.jobs.measuring.messages import Entrant, Facts, Outcome, Served, Staged
from tuner.jobs.measuring.stage import OutOfRoom, Stage, need_bytes
from tuner.jobs.measuring.timing import Meter, Watchdog
from tuner.store.records import Ceilings

_NO_ENTRY = re.compile("undefined symbol|symbol not found|NOT_FOUND|NotFound")


class Worker:
    def __init__(self, device_name: str | None, threads: int | None, first: bool) -> None:
        if threads:
            torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._warnings = require_ready(device_name) if first else []
        self._backend = open_backend(device_name)
        self._busy = probes.busy_before(self._backend) if first else []
        if self._backend.torch_device.type == "cuda":
            torch.cuda.set_device(self._backend.torch_device)
        self._product = functools.cache(self._flops_per_second)
        self._awkward_verdicts: dict[object, Verdict] = {}
        self._stage: Stage | None = None
        self._seats: dict[int, Meter] = {}

    def facts(self) -> Facts:
        device, name = self._backend.device, str(self._backend.torch_device)
        on_gpu = device.vendor != "cpu"
        versions = {
            **own_versions(),
            "torch": str(torch.__version__),
            "compiler": compiler_for(device.vendor).version(),
            "driver": on_gpu and probes.driver_version(self._backend),
            "cuda": on_gpu and torch.version.cuda,
            "cudnn": device.vendor == "nvidia" and torch.backends.cudnn.version(),
        }
        scarce = memory_fault(name, self._backend.free_bytes())
        warnings = (*self._warnings, *([str(scarce)] if scarce else []))
        known = {what: str(version) for what, version in versions.items() if version}
        return Facts(name, device, known, warnings, tuple(self._busy))

    def ceilings(self, dtype: str) -> Ceilings:
        # Where a 16-bit product is emulated, a kernel does better by converting to fp32.
        return Ceilings(self._copy_speed, max(self._product(dtype), self._product("fp32")))

    def stage(self, problem: Problem, families: Mapping[str, Family], ceilings: Ceilings) -> Staged:
        self.clear()
        need, free = need_bytes(problem, self._backend), self._backend.free_bytes()
        if need > free:
            return Staged(refusal=str(OutOfRoom(need, free)))
        try:
            self._stage = Stage(self._backend, problem, families, ceilings, self._awkward_verdicts)
        except torch.OutOfMemoryError:
            return Staged(refusal=f"out of memory: it needs more than the {free / 1e9:.3g} GB free")
        return Staged(rivals=self._stage.rivals, ceilings=ceilings)

    def clear(self) -> None:
        self._stage = None
        self._seats.clear()
        self._backend.release_memory()

    def trial(self, entrant: Entrant) -> Outcome:
        assert self._stage
        try:
            return self._stage.trial(entrant)
        except (OutOfRoom, torch.OutOfMemoryError) as error:
            sizes = re.search(r"Tried to allocate .*? is free", str(error))
            return Outcome("does_not_fit", f"out of memory: {sizes[0]}" if sizes else str(error))
        except (RuntimeError, ValueError, TypeError, AttributeError, OSError) as error:
            # This raises after a fault on the device. If it does not, a launch was only refused.
            self._backend.synchronize()
            reason = str(error).strip().partition("\n")[0]
            if _NO_ENTRY.search(reason):
                return Outcome("compile_error", 'no extern "C" function has the name in `entry`')
            return Outcome("does_not_fit", reason)
        finally:
            Watchdog.rest()

    def served(self, kernel: str | None) -> Served:
        from tuner.jobs.measuring.serving import served  # a search has no use for the runtime

        assert self._stage
        return served(self._stage.inputs, kernel)

    def seat(self, seat: int, entrant: Entrant) -> None:
        assert self._stage
        try:
            self._seats[seat] = self._stage.meter(entrant)
        finally:
            Watchdog.rest()

    def sample(self, seat: int, seconds: float) -> float:
        try:
            return self._seats[seat].sample(seconds)
        finally:
            Watchdog.rest()

    def hindrances(self, ceilings: Ceilings) -> list[str]:
        return probes.hindrances(self._backend, ceilings.bytes_per_second)

    @functools.cached_property
    def _copy_speed(self) -> float:
        return probes.copy_bytes_per_second(self._backend)

    def _flops_per_second(self, dtype: str) -> float:
        try:
            return probes.product_flops_per_second(self._backend, dtype)
        except RuntimeError:
            if dtype == "fp32":
                raise
            return 0.0  # the library has no product of this dtype for this device
