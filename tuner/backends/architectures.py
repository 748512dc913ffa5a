"""A card of a named architecture, for compiling where there is none."""

import re

from tuner.backends import compiler_for
from tuner.core.device import Device, cuda_target
from tuner.core.errors import UsageError, quoted, unknown

# The most shared memory that a block may have, in KB.
_SHARED_KB = {
    "sm_70": 96,
    "sm_75": 64,
    "sm_80": 163,
    "sm_87": 163,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_110": 227,
    "gfx950": 160,
}
_MULTIPROCESSORS = 64  # an architecture does not say, and no binary depends on it


def imagined_device(arch: str) -> Device:
    """Raises UsageError unless the installed compiler can build for it."""
    if match := re.fullmatch(r"sm_([1-9][0-9]{1,2})", arch):
        from tuner.backends import cuda

        vendor, sm = "nvidia", int(match[1])
        units, usual_kb = cuda.matrix_units("", sm), 48 if sm < 70 else 99
    elif re.fullmatch(r"gfx[0-9a-f]{3,4}", arch):
        from tuner.backends import hip

        vendor, units, usual_kb = "amd", hip.matrix_units(arch), 64
    else:
        raise UsageError(f"{quoted(arch)} is not an architecture, such as sm_90 or gfx1151")
    compiler = compiler_for(vendor)
    version, known = compiler.version(), compiler.architectures()
    target = cuda_target(arch, known) if vendor == "nvidia" else arch
    if known and target not in known:  # PTX would show neither registers nor spills
        raise UsageError(f"{version}: {unknown('architecture', arch, known)}")
    return Device(
        vendor=vendor,
        name=arch,
        arch=arch,
        matrix_units=units,
        multiprocessors=_MULTIPROCESSORS,
        shared_bytes=1024 * _SHARED_KB.get(arch, usual_kb),
        warp_size=64 if arch.startswith("gfx9") else 32,
    )
