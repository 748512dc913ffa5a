"""Builds, loads and checks each kernel once in a process."""

from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

import torch

from tuner.backends.backend import Backend
from tuner.backends.compiler import Binary
from tuner.core import forks
from tuner.core.config import Config
from tuner.core.errors import TunerError
from tuner.core.problem import Problem, Variant
from tuner.families.family import Family
from tuner.families.user_function import PythonKernel
from tuner.jit.build import Builder
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check_fully, passed_before
from tuner.jit.function import FunctionKernel
from tuner.jit.kernel import Kernel


@dataclass(frozen=True)
class Recipe:
    """A legal config that fits its variant."""

    family: Family
    variant: Variant
    config: Config
    example: Problem = field(compare=False)  # one that it serves


_lock = forks.lock()
_outcomes: dict[object, Kernel | str] = {}


def outcome(backend: Backend, recipe: Recipe) -> Kernel | str | None:
    """The checked kernel, or why there is none, or None if `load` has not been asked for it."""
    return _outcomes.get(_key(backend, recipe))


def load(backend: Backend, recipes: Iterable[Recipe]) -> None:
    """Compiles what the cache lacks, on all cores, and checks what has not passed before."""
    with forks.allowed(), _lock, Builder() as builder:
        with forks.delayed():
            missing = [recipe for recipe in dict.fromkeys(recipes) if not outcome(backend, recipe)]
            sources = {
                r: r.family.source(r.variant, r.config, backend.device)
                for r in missing
                if not isinstance(r.family, PythonKernel)
            }
        builds = {recipe: builder.submit(source) for recipe, source in sources.items()}
        try:
            for recipe in missing:
                if build := builds.get(recipe):
                    wait([build])
                with forks.delayed():
                    _outcomes[_key(backend, recipe)] = _checked(backend, recipe, build)
        finally:
            awkward_cases.cache_clear()  # the application has better uses for the memory


def _checked(backend: Backend, recipe: Recipe, build: Future[Binary] | None) -> Kernel | str:
    try:
        kernel = _kernel(backend, recipe, build)
        return _fault(kernel, recipe.example) or kernel
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's, so the next call may try again
    except (TunerError, RuntimeError, OSError) as error:
        return f"it cannot be built or launched ({error})"


def _kernel(backend: Backend, recipe: Recipe, build: Future[Binary] | None) -> Kernel:
    if isinstance(recipe.family, PythonKernel):
        return FunctionKernel(backend, recipe.family, recipe.variant, recipe.config)
    assert build
    return Kernel(backend, recipe.family, recipe.variant, recipe.config, build.result())


def _key(backend: Backend, recipe: Recipe) -> object:
    return backend.torch_device, backend.device.multiprocessors, recipe


def _fault(kernel: Kernel, served: Problem) -> str | None:
    if passed_before(kernel):
        return None
    with torch.inference_mode(), torch.device("cpu"):
        fault = check_fully(kernel, served).fault
    return f"it failed its check {fault}" if fault else None
