"""The limits that several families share: on heads, rows, shared memory, threads and registers.

A function that returns a string says why its limit is exceeded, and returns None if it is not.
"""

from dataclasses import dataclass

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div, round_up

MAX_HEAD_DIM = 256
RESERVED_SHARED_BYTES = 1024  # for each resident block, from sm_80 on
_MAX_ROWS = 2**30  # rows and heads are counted in 32 bits
_FILES = 4  # of registers, in a multiprocessor
_LDS_GRANULE_BYTES = 512
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")


def oversized_head(
    problem: Problem, limit: int = MAX_HEAD_DIM, v_limit: int | None = None
) -> str | None:
    """`limit` holds for V too, unless it has one of its own."""
    for width, most in ((problem.head_dim, limit), (problem.v_head_dim, v_limit or limit)):
        if width > most:
            return f"head_dim {width} is above {most}"
    return None


def too_many_rows(problem: Problem) -> str | None:
    rows = problem.heads * problem.query_tokens
    return f"{rows} query rows in all are more than {_MAX_ROWS}" if rows > _MAX_ROWS else None


def too_much_shared(needed_bytes: int, block_bytes: int) -> str | None:
    if needed_bytes > block_bytes:
        return f"it needs {needed_bytes} bytes of shared memory, and a block has {block_bytes}"
    return None


def overcrowded(config: Config, registers: int, device: Device) -> str | None:
    """For `occupancy` blocks of `nthreads` on a multiprocessor, with `registers` in each thread."""
    threads = config["occupancy"] * config["nthreads"]
    if threads > device.multiprocessor_threads:
        return f"a multiprocessor has too few threads for occupancy {config['occupancy']}"
    if registers > (limit := _register_limit(threads, device)):
        return f"it needs at least {registers} registers a thread, and would have {limit}"
    return None


def resident_warps(threads: int, registers: int, shared_bytes: int, device: Device) -> int:
    """How many a multiprocessor holds of a compiled kernel, in blocks of `threads`."""
    file, block_warps = _register_file(device), threads // device.warp_size
    blocks = min(
        file.registers // round_up(registers, file.granule) * _FILES // block_warps,
        blocks_in_shared_memory(shared_bytes, device),
        device.multiprocessor_threads // threads,
    )
    return blocks * block_warps


def blocks_in_shared_memory(shared_bytes: int, device: Device) -> int:
    return device.multiprocessor_shared_bytes // _occupied_shared_bytes(shared_bytes, device)


def _occupied_shared_bytes(shared_bytes: int, device: Device) -> int:
    """What one block takes from its multiprocessor."""
    if device.vendor == "amd":
        return round_up(shared_bytes, _LDS_GRANULE_BYTES)
    return shared_bytes + (RESERVED_SHARED_BYTES if device.sm >= 80 else 0)


@dataclass(frozen=True)
class _RegisterFile:
    registers: int  # a lane
    granule: int  # a warp is given a multiple of this
    most: int  # that one thread can address


def _register_file(device: Device) -> _RegisterFile:
    if device.vendor == "nvidia":
        return _RegisterFile(512, 8, 255)
    if device.matrix_units == "mfma":
        return _RegisterFile(512, 8, 512)
    if device.warp_size == 64:
        return _RegisterFile(256, 4, 256)
    if device.arch in _LARGE_REGISTER_FILES:
        return _RegisterFile(1536, 24, 256)
    return _RegisterFile(1024, 16, 256)


def _register_limit(resident_threads: int, device: Device) -> int:
    """What the launch bounds leave a thread."""
    file, warps = _register_file(device), ceil_div(resident_threads, _FILES * device.warp_size)
    return min(file.most, file.registers // warps // file.granule * file.granule)
