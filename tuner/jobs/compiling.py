"""Compiles a user's template for a named architecture. Nothing runs, so it needs no GPU."""

import itertools
import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from tuner.backends.architectures import imagined_device
from tuner.backends.compiler import Binary, CompileError, Source
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.problem import Problem
from tuner.core.workload import Row
from tuner.families.user import read_kernel
from tuner.families.user_template import TemplateKernel
from tuner.jit.build import Builder
from tuner.jobs.tune.user_kernels import checked_user_kernels


@dataclass(frozen=True)
class Compiled:
    problem: str  # the first that needs this binary, as `--shape` takes it
    config: Config
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None  # of a block, static and dynamic together
    remark: str = ""  # the compiler's warning that the code will be slow
    error: str = ""
    log: str = ""  # of a build that failed


def compile_space(
    space: Path, arch: str, rows: Sequence[Row], most: int, warn: Warn
) -> list[Compiled]:
    """For each problem the starting points and then a sample, `most` configs in all."""
    kernel = read_kernel(space)
    if not isinstance(kernel, TemplateKernel):
        raise UsageError(f"{space.name}: a Python function compiles only when it is called")
    device = imagined_device(arch)
    checked_user_kernels({kernel.name: kernel}, rows, device, warn)
    wanted: dict[Source, tuple[Problem, Config]] = {}
    for problem in (row.problem for row in rows if not kernel.refusal(row.problem, device)):
        variant = problem.variant()
        configs = list(kernel.configs(problem, variant, device))
        chosen = dict.fromkeys([*kernel.starts(problem, variant, device), *_sample(configs, most)])
        if len(configs) > most:
            warn(f"{problem}: compiling {most} of {len(configs):,} configs; --trials sets how many")
        for config in itertools.islice(chosen, most):
            wanted.setdefault(kernel.source(variant, config, device), (problem, config))
    with Builder() as builder:
        builds = [(builder.submit(source), *pair) for source, pair in wanted.items()]
        return [_compiled(kernel, device, *build) for build in builds]


def _sample(configs: list[Config], most: int) -> list[Config]:
    """The same at every run, and in the space's order."""
    positions = random.Random(0).sample(range(len(configs)), min(most, len(configs)))
    return [configs[position] for position in sorted(positions)]


def _compiled(
    kernel: TemplateKernel, device: Device, build: Future[Binary], problem: Problem, config: Config
) -> Compiled:
    try:
        used = build.result().resources
    except CompileError as error:
        return Compiled(problem.as_shape(), config, error=str(error), log=error.log)
    (launch,) = kernel.plan(problem, problem.variant(), config, device).launches
    shared_bytes = launch.shared_bytes + used.static_shared_bytes
    return Compiled(
        problem.as_shape(), config, used.registers, used.spill_bytes, shared_bytes, used.remark
    )
