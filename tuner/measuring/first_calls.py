"""A Python function's first calls, in which it compiles, are made in children of their own.

They run side by side and fill the disk cache of whatever JIT the function uses. So the worker finds
each kernel compiled, and a compile that never ends costs one config.
"""

import os
import signal
import threading
from concurrent import futures
from dataclasses import dataclass, replace

from tuner.backends.compiler import CompileError
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import cache_folder
from tuner.core.problem import Problem
from tuner.families.user_function import PythonKernel
from tuner.jit.child import ChildDied, ChildTimeout
from tuner.jit.pool import Pool
from tuner.operations.cost import tensor_bytes
from tuner.search.subject import Rejected

_CONTEXT_BYTES = 2**30  # of a GPU's memory, for one more process
_START_S = 900  # of a child, whose own watchdog then keeps the deadline of each call
_MOST_CALLS = 32
_MOST_PARTS = 6


@dataclass(frozen=True)
class FirstCalls:
    """One config's calls: on the problem, and on each of the check's small ones."""

    family: PythonKernel
    config: Config
    problem: Problem
    device_name: str
    device: Device
    part: int = 0  # of those calls, where several children share them
    parts: int = 1


class FirstCallPool(Pool):
    def __init__(self) -> None:
        super().__init__(_caller)
        self._room: dict[int, threading.Semaphore] = {}

    def prepare(self, family: PythonKernel, trials: int) -> None:
        """Starts the children, which take as long as the worker to load PyTorch."""
        self.start_children(min(family.space.combinations, trials) * _parts(family))

    def submit(self, calls: FirstCalls) -> futures.Future[float]:
        """It gives the seconds that a first call may take, or raises CompileError or Rejected."""
        children = self.jobs
        if calls.device.vendor != "cpu":  # the worker keeps half of the memory
            each_bytes = _CONTEXT_BYTES + 2 * tensor_bytes(calls.problem)
            children = max(1, min(children, calls.device.memory_bytes // (2 * each_bytes)))
        room = self._room.setdefault(children, threading.Semaphore(children))
        count = min(_parts(calls.family), children)
        parts = [replace(calls, part=part, parts=count) for part in range(count)]

        def make_all() -> float:
            with futures.ThreadPoolExecutor(count) as threads:
                return max(threads.map(lambda part: self._make(part, room), parts))

        return self._once(calls, make_all)

    def wait(self) -> None:
        """Until no child uses the device, so that nothing disturbs a time that will be reported."""
        futures.wait([future for future in self._futures.values() if not future.done()])

    def _make(self, calls: FirstCalls, room: threading.Semaphore) -> float:
        with room:
            if calls.device.vendor != "cpu":
                try:
                    return self._try(calls, launch=False)
                except Rejected as fault:
                    if fault.status == "timeout":
                        raise
                except CompileError:
                    pass  # either may come of the results that were left unwritten
            return self._try(calls, launch=True)

    def _try(self, calls: FirstCalls, launch: bool) -> float:
        timeout_s = calls.family.timeout_s
        try:
            return self._call("call", calls, launch, timeout_s=_START_S + _MOST_CALLS * timeout_s)
        except ChildDied as error:
            if isinstance(error, ChildTimeout) or error.signal_number == signal.SIGALRM:
                late = f"a first call took over {timeout_s:g} s; timeout in [kernel] sets that"
                raise Rejected("timeout", late) from None
            raise Rejected("crashed", f"its first call {error}") from None
        except RuntimeError as error:  # a fault on the device
            raise Rejected("crashed", str(error).partition("\n")[0]) from None


def share_jit_caches() -> None:
    """Inductor's cache is in the temporary folder, of which each of our children has its own."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # there is a child for each core


def _parts(family: PythonKernel) -> int:
    """A function with one config may compile for each shape, and has the cores to itself."""
    return _MOST_PARTS if family.space.combinations == 1 else 1


def _caller() -> object:
    os.nice(5)  # the process that is timing kernels comes first
    share_jit_caches()
    from tuner.measuring.first_caller import FirstCaller

    return FirstCaller()
