"""The command that tunes calls for which nothing was measured."""

import os
import shlex
from collections.abc import Iterable

from tuner.backends.backend import Backend
from tuner.core.problem import Problem
from tuner.families.family import Family
from tuner.families.user import UserKernel


def tuning_command(backend: Backend, family: Family) -> str:
    """It lacks only its shapes. `family` is one that can take part."""
    command = f"python -m tuner --quick --device {backend.torch_device}"
    if isinstance(family, UserKernel):
        command += f" --space {shlex.quote(str(family.space.path))}"
        command += f" --kernel {shlex.quote(family.name)}"
    # A CPU's entries serve only the number of threads that they were tuned with.
    threads = str(backend.device.multiprocessors)
    usual_threads = os.environ.get("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    if backend.device.vendor == "cpu" and threads != usual_threads:
        # Left dynamic, MKL would lower the number to that of the physical cores.
        return f"OMP_NUM_THREADS={threads} MKL_DYNAMIC=false {command}"
    return command


def with_shapes(command: str, problems: Iterable[Problem]) -> str:
    return " ".join([command, *(f"--shape {problem.as_shape()}" for problem in problems)])
