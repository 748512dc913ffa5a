"""Compilers that not every machine has. A test that needs one is skipped with the reason."""

import contextlib
import ctypes
import sys
from pathlib import Path

import pytest

from tuner.backends import compiler_for, nvrtc
from tuner.backends.compiler import source_hash
from tuner.core.errors import TunerError
from tuner.jit.child import Child
from tuner.store.cache import cache_key, load_binary, save_binary

_NVRTC_12_FOLDER = Path(sys.prefix, "nvrtc12")
_NVRTC_12 = _NVRTC_12_FOLDER / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"


def require_compiler(vendor):
    try:
        compiler_for(vendor).version()
    except TunerError as error:
        pytest.skip(str(error))


def build_with_nvrtc_12(source):
    """For the cards before sm_75, which NVRTC 13 refuses."""
    key = cache_key(source_hash(source.path), source.defines, source.arch, "nvrtc 12")
    if binary := load_binary(key):
        return binary
    require_compiler("nvidia")
    if not (_NVRTC_12.exists() or nvrtc.version().startswith("nvrtc 12.")):
        pytest.skip(
            "cards before sm_75 need NVRTC 12: "
            f"pip install --no-deps --target {_NVRTC_12_FOLDER} 'nvidia-cuda-nvrtc-cu12==12.6.*'"
        )
    with contextlib.closing(Child(_Nvrtc12)) as child:
        binary = child.call("build", source, timeout_s=180)
    save_binary(key, binary)
    return binary


class _Nvrtc12:
    """In a process of its own, since cuda-bindings keeps to the first NVRTC that is loaded."""

    def __init__(self):
        if _NVRTC_12.exists():
            ctypes.CDLL(str(_NVRTC_12))
        assert nvrtc.version().startswith("nvrtc 12.")

    def build(self, source):
        return nvrtc.build(source)
