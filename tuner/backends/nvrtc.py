"""Compiles CUDA with the NVRTC that PyTorch's wheels bring. It needs no GPU and no toolkit."""

import functools
import os
import re
from typing import Any

from tuner.backends.compiler import Binary, Resources, Source, failure
from tuner.core.device import cuda_target
from tuner.core.errors import TunerError


@functools.cache
def version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's error types differ between releases
        raise TunerError(
            f"NVRTC cannot be loaded ({error}); it comes with PyTorch's CUDA wheels, so install "
            "one: pip install --force-reinstall torch"
        ) from None
    return f"nvrtc {major}.{minor}"


def architectures() -> tuple[str, ...]:
    from cuda.bindings import nvrtc

    return tuple(f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1])


def users_flags() -> list[str]:
    return []


def build(source: Source) -> Binary:
    from cuda.bindings import nvrtc

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        read(program, buffer)
        return bytes(buffer)

    target = cuda_target(source.arch, architectures()) or source.arch
    options = [f"--gpu-architecture={target}", "--std=c++17", "--ptxas-options=-v"]
    options += source.flags
    options += (f"-I{folder}" for folder in (_header_folders() if source.toolkit_headers else ()))
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache logs no registers or spills
    text, name = source.path.read_bytes(), os.fsencode(source.path.name)
    _, program = nvrtc.nvrtcCreateProgram(text, name, 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        raw_log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise failure(source, log)
        if target.startswith("compute_"):
            return Binary(fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), Resources())
        return Binary(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), _resources(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _header_folders() -> list[str]:
    """CUDA's, from the wheels that come with PyTorch or else from a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [*filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]


def _resources(log: str) -> Resources:
    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    remark = re.search(r"Potential Performance Loss: (.*?)(?: in (?:the )?function.*)?$", log, re.M)
    return Resources(
        registers=most(r"Used (\d+) registers"),
        spill_bytes=most(r"(\d+) bytes spill stores"),
        static_shared_bytes=most(r"(\d+) bytes smem"),
        remark=remark[1] if remark else "",
    )
