"""Compiles HIP with the hiprtc that PyTorch's ROCm wheels bring. It needs no GPU.

An architecture that it does not know, or another architecture's builtin, kills the process.
"""

import ctypes
import functools
import os
import re
import subprocess

from tuner.backends.compiler import Binary, CompileError, Resources, Source, failure
from tuner.backends.rocm import find_library, header_folders, loading_order
from tuner.core.errors import TunerError
from tuner.core.interpreter import python_command

# Without -cuid each build gets a symbol of its own, so no two binaries could be found equal.
_OPTIONS = ("-std=c++17", "-O3", "-cuid=tuner", "-Rpass-analysis=kernel-resource-usage")
# hiprtcVersion says 9.0 in every release, so the runtime beside it is asked.
_PRINT_VERSION = """
import ctypes, sys
*_, runtime = map(ctypes.CDLL, sys.argv[1:])
number = ctypes.c_int()
status = runtime.hipRuntimeGetVersion(ctypes.byref(number))
sys.exit(f"hipRuntimeGetVersion: error {status}") if status else print("version", number.value)
"""
# comgr holds the compiler itself. Its names are as in amdgcn-amd-amdhsa--gfx90a.
_PRINT_ARCHITECTURES = """
import ctypes, sys
comgr, count, name = ctypes.CDLL(sys.argv[1]), ctypes.c_size_t(), ctypes.c_char_p()
comgr.amd_comgr_get_isa_count(ctypes.byref(count))
for index in range(count.value):
    comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
    print(name.value.decode())
"""


@functools.cache
def version() -> str:
    answer = _ask(_PRINT_VERSION, *loading_order("hiprtc"), *loading_order("amdhip64"))
    # The exit status is lost where the application ignores SIGCHLD.
    if not (number := re.search(rb"^version (\d+)", answer.stdout, re.MULTILINE)):
        cause = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TunerError(f"hiprtc cannot be loaded ({cause}); reinstall PyTorch's ROCm wheel")
    major, rest = divmod(int(number[1]), 10_000_000)
    minor, patch = divmod(rest, 100_000)
    return f"hiprtc {major}.{minor}.{patch}"


def architectures() -> tuple[str, ...]:
    try:
        answer = _ask(_PRINT_ARCHITECTURES, find_library("amd_comgr"))
    except TunerError:  # hiprtc may find a comgr that we do not
        return ()
    return tuple(re.findall(r"gfx\S+", answer.stdout.decode(errors="replace")))


def _ask(program: str, *libraries: str) -> subprocess.CompletedProcess[bytes]:
    """In a process of its own: this one may hold an older C++ library than ROCm was built for."""
    command = [*python_command("-S"), "-c", program, *libraries]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def users_flags() -> list[str]:
    return os.environ.get("HIPRTC_COMPILE_OPTIONS_APPEND", "").split()


def build(source: Source) -> Binary:
    *_, hiprtc = map(ctypes.CDLL, loading_order("hiprtc"))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        hiprtc[f"hiprtcGet{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        hiprtc[f"hiprtcGet{what}"](program, buffer)
        return buffer.raw

    flags = [f"--offload-arch={source.arch}", *_OPTIONS, *source.flags]
    flags += (f"-I{folder}" for folder in (header_folders() if source.toolkit_headers else ()))
    words = [*map(os.fsencode, flags)]
    options = (ctypes.c_char_p * len(words))(*words)
    text, name = source.path.read_bytes(), os.fsencode(source.path.name)
    program = ctypes.c_void_p()
    if status := hiprtc.hiprtcCreateProgram(ctypes.byref(program), text, name, 0, None, None):
        raise CompileError(f"hiprtc refused {source.path.name} (error {status})")
    try:
        status = hiprtc.hiprtcCompileProgram(program, len(words), options)
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            raise failure(source, log)
        return Binary(fetch("Code"), _resources(log))
    finally:
        hiprtc.hiprtcDestroyProgram(ctypes.byref(program))


def _resources(log: str) -> Resources:
    def each_kernel(label: str) -> list[int]:
        return [int(number) for number in re.findall(rf"{re.escape(label)}: (\d+)", log)]

    # CDNA's accumulator registers come out of the same file as the vector registers.
    vector, accumulator = each_kernel("VGPRs"), each_kernel("AGPRs")
    registers = map(sum, zip(vector, accumulator, strict=True)) if accumulator else vector
    return Resources(
        registers=max(registers, default=0),
        spill_bytes=max(each_kernel("ScratchSize [bytes/lane]"), default=0),
        static_shared_bytes=max(each_kernel("LDS Size [bytes/block]"), default=0),
    )
