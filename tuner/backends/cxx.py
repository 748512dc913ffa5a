"""Compiles CPU kernels with the system's C++ compiler, driven by ninja."""

import functools
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from tuner.backends.compiler import Binary, CompileError, Resources, Source, failure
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
# The command comes in a variable, since ninja's syntax cannot spell every path. In the console
# pool the compiler stays in our process group, and its output comes before ninja's own.
_NINJA_FILE = """\
rule compile
  command = eval "$$COMPILE" -o $out 2>&1
  description = compiling
  pool = console
build kernel.so: compile
"""


def version() -> str:
    """Empty if the program does not answer, as a launcher does whose compiler is missing."""
    return _version(compiler())


def architectures() -> tuple[str, ...]:
    return ()


def users_flags() -> list[str]:
    return list(itertools.dropwhile(lambda word: not word.startswith("-"), _chosen()))


def compiler() -> tuple[str, ...]:
    """The first words of a command: CXX, which may hold a launcher and flags, or the system's."""
    chosen = _chosen()
    for words in (chosen, ["c++"], ["g++"], ["clang++"]):
        if words and (program := shutil.which(words[0])):
            if chosen and words is not chosen:
                message = f"attention-tuner: CXX={chosen[0]!r} was not found; using {program}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            # It runs in another folder, where a relative path would not be found.
            rest = (_absolute(word) if _is_program(word) else word for word in words[1:])
            return _absolute(program), *rest
    raise TunerError("no C++ compiler was found; install one, as with `apt install g++`")


def flags(source: Source) -> list[str]:
    """What a compiler needs for this source, as a library or as part of a program."""
    return [*_FLAGS, *_ARCH_FLAGS[source.arch], *source.flags]


def build(source: Source) -> Binary:
    import ninja

    # The linker heeds a user's -l only if it follows the source.
    command = shlex.join([*compiler(), str(source.path), *flags(source), *_LIBRARY_FLAGS])
    with tempfile.TemporaryDirectory(prefix="attention-tuner-") as folder:
        Path(folder, "build.ninja").write_bytes(_NINJA_FILE.encode())
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        status, log = _run([program], folder, COMPILE=command)
        if status and "-lomp" in log:
            raise CompileError("clang++ lacks OpenMP; install it, as with `apt install libomp-dev`")
        if status:
            raise failure(source, log.partition("FAILED: ")[0])
        return Binary(Path(folder, "kernel.so").read_bytes(), Resources())


def _chosen() -> list[str]:
    text = os.environ.get("CXX", "")
    try:
        return [text] if shutil.which(text) else shlex.split(text)
    except ValueError:  # a quote that is never closed
        return [text]


def _is_program(word: str) -> bool:
    return "/" in word and shutil.which(word) is not None


def _absolute(path: str) -> str:
    return str(Path(path).absolute())


@functools.cache
def _version(words: tuple[str, ...]) -> str:
    try:
        return _run([*words, "--version"])[1].partition("\n")[0]
    except OSError as error:
        raise TunerError(f"{words[0]} cannot be run ({error.strerror}); set CXX") from None


def _run(words: list[str], folder: str | None = None, **variables: str) -> tuple[int, str]:
    # GCC needs a PATH to find its linker, and errors are found by their English words.
    env = {"PATH": os.defpath, **os.environ, **variables, "LC_ALL": "C"}
    done = subprocess.run(words, cwd=folder, env=env, input=b"", capture_output=True, check=False)
    return done.returncode, done.stdout.decode(errors="replace")
