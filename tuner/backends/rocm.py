"""Finds ROCm's libraries without importing PyTorch."""

import ctypes.util
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from tuner.core.errors import TunerError

# Wheels up to ROCm 7.2 keep the libraries inside torch, later ones in a package beside it.
_WHEELS = ("torch", "_rocm_sdk_core")
_NEEDS = {"hiprtc": ("amd_comgr",), "amdhip64": ("amd_comgr", "hsa-runtime64")}


def find_library(name: str) -> str:
    """What to pass to dlopen for `amdhip64` or `hiprtc`: PyTorch's own copy, if it has one.

    A second copy of the runtime in one process would not know PyTorch's streams.
    """
    for folder in _folders():
        if copies := sorted(folder.glob(f"lib{name}.so*")):
            return str(copies[0])
    if soname := ctypes.util.find_library(name):
        return soname
    raise TunerError(
        f"lib{name} was not found; it comes with PyTorch's ROCm wheels, so install one, "
        "or set ROCM_PATH to the folder that holds ROCm"
    )


def loading_order(name: str) -> list[str]:
    """The library, after those in its folder that it needs.

    It asks for them by names with a version. The files in PyTorch's wheels have none, and answer to
    those names only once they are loaded.
    """
    library = find_library(name)
    needed = [Path(library).with_name(f"lib{other}.so") for other in _NEEDS[name]]
    return [*(str(path) for path in needed if path.is_absolute() and path.exists()), library]


def header_folders() -> list[Path]:
    """The first folder that has HIP's headers, in the order in which libraries are sought."""
    folders = (libraries.with_name("include") for libraries in _folders() if libraries.name)
    return [folder for folder in folders if (folder / "hip/hip_runtime.h").is_file()][:1]


def _folders() -> Iterator[Path]:
    for package in _WHEELS:
        if spec := importlib.util.find_spec(package):
            yield from (Path(folder, "lib") for folder in spec.submodule_search_locations or ())
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    yield Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
