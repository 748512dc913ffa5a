"""CUDA, HIP and the CPU behind one protocol. Compilers never import PyTorch; devices do."""

import functools
import importlib
import re
from typing import TYPE_CHECKING

from tuner.backends.compiler import Compiler
from tuner.core.errors import UsageError

if TYPE_CHECKING:
    from tuner.backends.backend import Backend

_COMPILERS = {"nvidia": "nvrtc", "amd": "hiprtc", "cpu": "cxx"}


def compiler_for(vendor: str) -> Compiler:
    return importlib.import_module(f"tuner.backends.{_COMPILERS[vendor]}")


def open_backend(name: str | None = None) -> "Backend":
    """The back end of `cpu`, `cuda` or `cuda:N`; by default the first GPU, or else the CPU."""
    import torch

    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        from tuner.backends.cpu import CpuBackend

        return CpuBackend(torch.get_num_threads())
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise UsageError(f"unknown device {name!r}; choose cpu or cuda:N (AMD cards are cuda too)")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"there is no device {name}: PyTorch sees {count} GPUs; see `python -m tuner doctor`"
        )
    return _open_gpu(index, on_rocm=torch.version.hip is not None)


@functools.cache
def _open_gpu(index: int, on_rocm: bool) -> "Backend":
    module = importlib.import_module("tuner.backends.hip" if on_rocm else "tuner.backends.cuda")
    return module.open_gpu(index)
