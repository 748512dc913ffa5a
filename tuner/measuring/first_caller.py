"""What a child of `FirstCallPool` hosts. It checks and times nothing."""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from tuner.backends import open_backend
from tuner.backends.compiler import CompileError
from tuner.core.problem import Problem
from tuner.jit.cases import awkward_inputs, peaked
from tuner.jit.check import stand_ins
from tuner.jit.function import BadResult, FunctionError, FunctionKernel
from tuner.measuring.first_calls import FirstCalls
from tuner.measuring.timing import Watchdog
from tuner.operations.inputs import Inputs, random_inputs


class FirstCaller:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)  # as in the worker, since a compiled graph depends on it
        self._slowest_s = 0.0  # of all configs, because only the first pays for the imports

    def call(self, calls: FirstCalls, launch: bool) -> float:
        """Without `launch`, Triton only compiles, which leaves the GPU to the worker."""
        if calls.device.vendor == "cpu":
            torch.set_num_threads(calls.device.multiprocessors)
        backend = open_backend(calls.device_name)
        if calls.device.vendor != "cpu":
            torch.cuda.set_device(backend.torch_device)
        kernel = FunctionKernel(backend, calls.family, calls.problem.variant(), calls.config)
        small = stand_ins(kernel, calls.problem)
        try:
            every = _inputs(calls.problem, small, backend.torch_device)
            for inputs in every[calls.part :: calls.parts]:
                Watchdog(calls.family.timeout_s).feed()
                start = time.monotonic()
                kernel.load()
                with contextlib.nullcontext() if launch else _without_triton_launches():
                    _call(kernel, inputs)
                backend.synchronize()
                self._slowest_s = max(self._slowest_s, time.monotonic() - start)
        except torch.OutOfMemoryError:
            return calls.family.timeout_s  # the worker may have the room, and then compiles
        except FunctionError as error:
            backend.synchronize()  # this raises after a fault on the device
            log = "".join(traceback.format_exception(error.__cause__))
            raise CompileError(str(error), log) from None
        finally:
            Watchdog.rest()
        return self._slowest_s


@functools.lru_cache(maxsize=1)
def _inputs(
    problem: Problem, small: tuple[Problem | None, ...], device: torch.device
) -> list[Inputs]:
    """With the sizes, strides and scales of the worker's, on which a JIT may specialise."""
    awkward = awkward_inputs(problem.variant(), device, small) if small else ()
    timed = random_inputs(problem, device)
    return [*(inputs for _, inputs in awkward), timed, peaked(timed)]


def _call(kernel: FunctionKernel, inputs: Inputs) -> None:
    with contextlib.suppress(BadResult):  # that is for the check to report
        kernel(inputs)
        if kernel.family.writes_lse:
            kernel.attend(inputs)(*inputs.tensors)


@contextlib.contextmanager
def _without_triton_launches() -> Iterator[None]:
    """Makes `kernel[grid](...)` mean `kernel.warmup(..., grid=grid)`."""

    def warm_up(kernel: Any, grid: object) -> object:
        return functools.partial(kernel.warmup, grid=grid)

    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            stack.enter_context(mock.patch.object(triton.JITFunction, "__getitem__", warm_up))
        yield
