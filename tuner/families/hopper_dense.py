"""The launches around `hopper`'s for a dense batch: halving fp32, and merging the last tiles."""

from dataclasses import dataclass

from tuner.backends.plan import Launch, Plan
from tuner.core.device import Device
from tuner.core.dtypes import FP32
from tuner.core.problem import Problem, ceil_div, round_up
from tuner.families.divisor import divisor
from tuner.families.hopper_shape import Shape

_THREADS = 256  # of the halving and of the merging kernel
_MOST_SPLITS = 8
_MOST_ROUNDS = 2  # of parts
_PART_KEYS = 256  # beginning and ending a part takes about as long as so many 16-bit keys
_MERGE_WORK = 20e6  # the merging kernel takes as long as so many of a block's multiply-adds
_SOFTMAX_WORK = 48  # and so does one score's softmax


@dataclass(frozen=True)
class LastRound:
    """How kernels/hopper/dense_schedule.h ends: all tiles after `whole_tiles` are split."""

    whole_tiles: int
    split_tiles: int = 0
    splits: int = 1

    @property
    def parts(self) -> int:
        return self.split_tiles * self.splits


@dataclass(frozen=True)
class Settings:
    """As in kernels/hopper/tile.h."""

    section_heads: int
    group: int
    box_keys: int
    last_round: LastRound

    @property
    def integers(self) -> tuple[int, ...]:
        last = self.last_round
        divisors = (*divisor(self.group), *divisor(self.box_keys))
        return self.section_heads, *divisors, last.whole_tiles, last.splits


def last_round(problem: Problem, shape: Shape, device: Device) -> LastRound:
    tiles, clusters = shape.tiles(problem), shape.resident_clusters(device)
    if not shape.config["split_last"] or shape.config["skip_blocks"]:
        return LastRound(tiles)
    # Under a band, several rounds end on the first rows, and a single round waits for the last.
    row = 0 if tiles > clusters else max(problem.q_len - shape.tile_rows, 0)
    first, last = problem.band
    keys = min(row + shape.tile_rows + last, problem.kv_len) - max(row + first, 0)
    left, step = tiles % clusters, shape.config["nbatch_fa"]
    steps = ceil_div(max(keys, 1), step)

    score_work = (2 * shape.halves - 1) * (problem.head_dim + problem.v_head_dim) + _SOFTMAX_WORK
    merge_keys = _MERGE_WORK / (shape.config["occupancy"] * shape.block_rows * score_work)

    def cost_keys(splits: int) -> float:
        each = ceil_div(steps, splits) * step + _PART_KEYS / shape.halves
        return ceil_div(left * splits, clusters) * each + (splits > 1) * merge_keys

    most = min(_MOST_SPLITS, _MOST_ROUNDS * clusters // max(left, 1))
    splits = min(range(1, most + 1), key=cost_keys)
    return LastRound(tiles - left, left, splits) if splits > 1 else LastRound(tiles)


def plan(attend: Launch, settings: Settings, problem: Problem, shape: Shape) -> Plan:
    launches, workspace_bytes, last = [attend], 0, settings.last_round
    if shape.halves > 1:
        blocks = problem.batch * problem.kv_heads * seen_blocks(problem, shape.config["nbatch_fa"])
        halve = Launch("tuner_hopper_halve", _THREADS, (blocks, 2, 1), overlap=attend.overlap)
        launches.insert(0, halve)
        unit_bytes = FP32.bytes * round_up(blocks, 32)  # of K, and again of V
        workspace_bytes += blocks * shape.block_bytes(FP32.bytes) + 2 * unit_bytes
    if last.parts:
        row_lanes = 16 if shape.variant.v_head_dim <= 64 else 32  # as in dense_merge.h
        grid = (last.split_tiles * shape.tile_rows * row_lanes // _THREADS, 1, 1)
        launches.append(
            Launch(
                "tuner_hopper_merge_last",
                _THREADS,
                grid,
                integers=settings.integers,
                overlap=attend.overlap,
            )
        )
        workspace_bytes += last.parts * shape.tile_rows * shape.partial_bytes
    return Plan(tuple(launches), workspace_bytes)


def seen_blocks(problem: Problem, step: int) -> int:
    """How many blocks of a KV head kernels/hopper/halved_blocks.h halves."""
    first, last = problem.band
    return ceil_div(min(problem.q_len + last, problem.kv_len), step) - max(first, 0) // step
