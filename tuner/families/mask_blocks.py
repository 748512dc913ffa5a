"""The launch that summarises a mask by blocks; kernels/common/mask_blocks.h has the format."""

from dataclasses import dataclass

from tuner.backends.plan import Launch
from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div, round_up

STRIP_ROWS = 32
CELL_KEYS = 16
WORD_KEYS = 32 * CELL_KEYS

_UNIT_BYTES = 16
_WORD_BYTES = 8
_SECTOR_BYTES = 32
_TEAM_THREADS = 32
_RESIDENT_TEAMS = 32  # of a multiprocessor, and the most of a block
_MOST_PARTS = 8


@dataclass(frozen=True)
class MaskSummary:
    launch: Launch
    offset: int  # where the summary begins, or a copy of the mask before it
    end_bytes: int  # the workspace needs this many, and `mask_bits_bytes` more for such a copy


def mask_summary(entry: str, problem: Problem, device: Device, after_bytes: int = 0) -> MaskSummary:
    """For the MASK_BLOCKS_ENTRY of this name, where the workspace's first bytes have other uses."""
    batch, heads, _, _ = problem.mask_sizes
    strips, words = ceil_div(problem.q_len, STRIP_ROWS), ceil_div(problem.kv_len, WORD_KEYS)
    blocks = batch * heads * strips

    # A small mask waits on latency alone, so teams that would idle share each word's rows.
    room = _RESIDENT_TEAMS // min(2, ceil_div(blocks, device.multiprocessors))
    spare = min(room, _RESIDENT_TEAMS * device.multiprocessors // blocks) // words
    parts = 1 << max(1, min(spare, _MOST_PARTS)).bit_length() - 1
    teams = round_up(min(words * parts, room), device.warp_size // _TEAM_THREADS)

    offset = ceil_div(after_bytes, _UNIT_BYTES)
    launch = Launch(
        entry,
        teams * _TEAM_THREADS,
        (blocks, 1, 1),
        shared_bytes=teams * _UNIT_BYTES,
        integers=(offset, teams, parts),
        overlap=device.sm >= 90,
    )
    return MaskSummary(launch, offset, offset * _UNIT_BYTES + blocks * words * _WORD_BYTES)


def mask_bits_bytes(problem: Problem) -> int:
    """Of the copy of a boolean mask that kernels/common/mask_bits.h puts before the summary."""
    batch, heads, rows, _ = problem.mask_sizes
    return (
        batch * heads * rows * round_up(ceil_div(problem.kv_len, 8), _SECTOR_BYTES) + _SECTOR_BYTES
    )
