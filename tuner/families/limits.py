"""The limits that several families share. Each function says why one is exceeded, or None."""

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div

MAX_HEAD_DIM = 256
_MAX_ROWS = 2**30  # rows and heads are counted in 32 bits
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")


def oversized_head(problem: Problem) -> str | None:
    widest = max(problem.head_dim, problem.v_head_dim)
    return f"head_dim {widest} is above {MAX_HEAD_DIM}" if widest > MAX_HEAD_DIM else None


def too_many_rows(problem: Problem) -> str | None:
    rows = problem.batch * problem.heads * problem.q_len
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


def _register_limit(resident_threads: int, device: Device) -> int:
    """What the launch bounds leave a thread. A multiprocessor has four register files."""
    warps = ceil_div(resident_threads, 4 * device.warp_size)
    if device.vendor == "nvidia":
        return min(255, 512 // warps // 8 * 8)
    if device.matrix_units == "mfma":
        return 512 // warps // 8 * 8
    if device.warp_size == 64:
        return 256 // warps // 4 * 4
    return min(256, (1536 if device.arch in _LARGE_REGISTER_FILES else 1024) // warps)
