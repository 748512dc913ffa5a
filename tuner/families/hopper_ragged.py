"""The launches around `hopper`'s for a ragged batch; see kernels/hopper/ragged_workspace.h."""

from tuner.backends.plan import Launch, Plan
from tuner.core.device import Device
from tuner.core.problem import Problem, ceil_div
from tuner.families.hopper_shape import Shape
from tuner.families.l2 import cached_keys

_THREADS = 256  # of the planning and of the merging kernel
_HEADER_BYTES = 256
_LISTED_BYTES = 48
_MOST_CLEARING_BLOCKS = 16
_CLEARED_ROWS = 256  # by one block, if all rows are unused


def plan(attend: Launch, problem: Problem, shape: Shape, device: Device) -> Plan:
    config, blocks, rows = shape.config, attend.grid[0], problem.tokens * problem.heads
    fill, packed = config["equal_runs"] or config["split_fill"], shape.packed_heads(problem)
    team = min(problem.heads // packed * shape.row_tiles(problem), blocks)
    planning = Launch(
        "tuner_hopper_plan",
        _THREADS,
        (1 + min(ceil_div(rows, _CLEARED_ROWS), _MOST_CLEARING_BLOCKS), 1, 1),
        integers=(blocks, fill, config["streaming_percent"], cached_keys(problem, device), team),
        overlap=attend.overlap,
    )
    merge = Launch(
        "tuner_hopper_merge", _THREADS, (4 * device.multiprocessors, 1, 1), overlap=attend.overlap
    )
    # Split tiles have at most 2 * blocks * fill parts in all. The batch's rows would be no bound,
    # since sequences whose offsets overlap count the same rows many times.
    partials = 2 * blocks * fill * min(shape.tile_rows, problem.tokens * packed)
    return Plan(
        (planning, attend, merge) if fill else (planning, attend),
        _HEADER_BYTES + 2 * problem.batch * _LISTED_BYTES + partials * shape.partial_bytes,
    )
