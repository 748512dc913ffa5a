"""Compiles CPU kernels with the system's C++ compiler, driven by ninja."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tuner.backends.compiler import Binary, CompileError, Resources, Source, first_errors
from tuner.core.errors import TunerError

_FLAGS = ("-std=c++17", "-O2", "-fopenmp", "-ffp-contract=fast")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-s", "-Wl,--build-id=none")
# Named one by one, because compilers before GCC 11 do not know -march=x86-64-v3.
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_ARCH_FLAGS = {
    "avx512_bf16": (*_AVX512, "-mavx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "sse2": (),
    "neon": (),
}
# Only in the console pool does the compiler stay in our process group, and so die with us.
_NINJA_FILE = """\
rule compile
  command = {command} -o $out 2>&1
  description = compiling
  pool = console
build kernel.so: compile
"""


@functools.cache
def version() -> str:
    answer = subprocess.run([_compiler(), "--version"], capture_output=True, text=True, check=False)
    return answer.stdout.partition("\n")[0]


def flags(source: Source) -> list[str]:
    """What a compiler needs for this source, as a library or as part of a program."""
    return [*_FLAGS, *_ARCH_FLAGS[source.arch], *source.flags]


def build(source: Source) -> Binary:
    import ninja

    command = [_compiler(), *flags(source), *_LIBRARY_FLAGS, str(source.path)]
    with tempfile.TemporaryDirectory(prefix="attention-tuner-") as folder:
        script = _NINJA_FILE.format(command=ninja.escape(shlex.join(command)))
        Path(folder, "build.ninja").write_text(script)
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        result = subprocess.run([program], cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode and "-lomp" in result.stdout:
            raise CompileError("clang++ lacks OpenMP; install it, as with `apt install libomp-dev`")
        if result.returncode:
            raise CompileError(first_errors(result.stdout.partition("FAILED: ")[0]))
        return Binary(Path(folder, "kernel.so").read_bytes(), Resources())


def _compiler() -> str:
    for name in (os.environ.get("CXX"), "c++", "g++", "clang++"):
        if name and (path := shutil.which(name)):
            return path
    raise TunerError("no C++ compiler was found; install one, as with `apt install g++`")
