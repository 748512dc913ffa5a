"""Compiles the emulator, and GPU kernels for it, with the system's C++ compiler."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tuner.backends import cxx
from tuner.backends.compiler import Binary, CompileError, Resources, first_errors, source_hash
from tuner.backends.cpu import CpuBackend
from tuner.core.paths import shipped
from tuner.store.cache import cache_key, load_binary, save_binary

_HERE = Path(__file__).parent
_HOST = CpuBackend(threads=1)
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-s", "-march=native", "-fno-strict-aliasing", "-w")
# A GPU faults on a misaligned vector, where a CPU would not.
_KERNEL_FLAGS = (
    *("-O1", "-nostdlib", "-fno-exceptions", "-fvisibility-inlines-hidden"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
)
_pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))


@functools.cache
def machine():
    """The scheduler and the instructions, which every kernel finds when it is loaded."""
    # The fortified longjmp refuses to change stacks.
    files = [_HERE / "machine.cpp", _HERE / "instructions.cpp"]
    binary = _compile(files, ["-O3", "-U_FORTIFY_SOURCE", f"-I{shipped('kernels')}"])
    library = ctypes.CDLL(load(binary.code)._name, ctypes.RTLD_GLOBAL)
    library.run.restype = ctypes.c_char_p
    return library


def load(code):
    return _HOST.load(code)


@functools.cache
def submit(source):
    """Starts building what `source` would give on its GPU, and returns the binary's future."""
    flags = [*_KERNEL_FLAGS, *source.flags, _architecture_macro(source)]
    return _pool.submit(_compile, [source.path], [*flags, f'-DGPU_LAYER="{_HERE / "layer.h"}"'])


def _architecture_macro(source):
    if source.vendor == "nvidia":
        return f"-D__CUDA_ARCH__={re.search('[0-9]+', source.arch)[0]}0"
    return f"-D__GFX{source.arch.removeprefix('gfx')[:-2]}__"


def _compile(files, flags):
    hashes = [source_hash(file) for file in (*files, _HERE / "layer.h")]
    key = cache_key("emulator", hashes, _FLAGS, flags, cxx.version(), _HOST.device.identity)
    if binary := load_binary(key):
        return binary
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "emulated.so")
        command = [os.environ.get("CXX", "c++"), *_FLAGS, *flags, "-x", "c++", *files]
        result = subprocess.run([*command, "-o", library], capture_output=True, text=True)
        if result.returncode:
            raise CompileError(first_errors(result.stderr))
        binary = Binary(library.read_bytes(), Resources())
    save_binary(key, binary)
    return binary
