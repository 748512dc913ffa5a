"""The `hopper.backward` family: gradients on TMA and wgmma. It mirrors that kernel's layout.h."""

import math
from typing import NamedTuple

from tuner.backends.plan import Launch, Plan, TensorMap
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import Problem, Variant, ceil_div, round_up
from tuner.families import warpgroups
from tuner.families.family import BACKWARD_FEATURES, Parameter
from tuner.families.limits import oversized_head
from tuner.families.tile_table import PLACEMENT_BYTES, TileTable, too_many_tiles
from tuner.families.warpgroups import PANEL_BYTES, consumers
from tuner.operations.backward import BACKWARD

_ENTRY = "tuner_hopper_backward_"
_SWITCH = (0, 1)
_STAGE_BARRIER_BYTES, _DESTINATION_BYTES, _TILE_RING_BYTES = 16, 12, 88
_WORKING_REGISTERS = 24  # beside the matrices
_QUEUE_COUNTERS = 96
_FINISHING_BLOCKS = 16  # for each multiprocessor


class HopperBackward(warpgroups.WarpgroupFamily):
    name = "hopper.backward"
    path = shipped("kernels") / "hopper" / "backward" / "attention.cu"
    operation = BACKWARD
    features = BACKWARD_FEATURES - {"dtype=fp32", "mask_gradient"} | {
        "sinks",
        "dropout",
        "alibi",
        "ragged",
    }
    parameters = {  # noqa: RUF012
        "nthreads": Parameter((256, 384, 512), 384),
        "occupancy": Parameter((1, 2), 1),
        "nbatch_fa": Parameter(range(16, 129, 16), 64),
        "nstages": Parameter(range(1, 5), 2),
        "kv_stages": Parameter((1, 2), 1),
        "ds_stages": Parameter((1, 2, 3), 2),
        "kv_in_registers": Parameter(_SWITCH, 0),
        "early_dv": Parameter(_SWITCH, 0),
        "delay_dq": Parameter(_SWITCH, 0),
        "staged_dq": Parameter(_SWITCH, 1),
        "ordered": Parameter(_SWITCH, 0),
        "split_roles": Parameter(_SWITCH, 0),
        "background_rows": Parameter(_SWITCH, 0),
        "preparing_warps": Parameter((2, 3), 2),
        "section_groups": Parameter((1, 2, 4, 8, 16), 1, compiled=False),
        "tail_rounds": Parameter(range(5), 2, compiled=False),
        "overlap": Parameter(_SWITCH, 1, compiled=False),
    }

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := super()._refusal(problem, device):
            return reason
        return oversized_head(problem) or too_many_tiles(problem)

    def suits(self, problem: Problem) -> bool:
        return problem.kv_len > 64

    def repeats_exactly(self, config: Config) -> bool:
        return bool(config["ordered"])

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        if (config["ordered"] or config["background_rows"]) and not config["staged_dq"]:
            return "ordered and background_rows need staged_dq"
        if config["background_rows"] and (config["nthreads"], config["occupancy"]) != (512, 1):
            return "background_rows needs 512 threads and occupancy 1"
        if config["nbatch_fa"] * ceil_div(variant.head_dim, 64) > 256:
            return "a step's dQ is too large for one thread block to finish"
        if config["ds_stages"] <= config["delay_dq"]:
            return "delay_dq needs two ds_stages"
        if config["split_roles"] and (consumers(config) != 2 or variant.head_dim <= 64):
            return "split_roles needs two consumer warpgroups, and a piece of dQ for each"
        if config["split_roles"] and config["early_dv"]:
            return "split_roles leaves early_dv nothing to change"
        return warpgroups.overfull(
            config,
            device,
            _shared_bytes(variant, config),
            _matrix_registers(variant, config) + _WORKING_REGISTERS,
            max(config["nbatch_fa"], variant.head_dim, variant.v_head_dim),
        )

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        rows, keys, overlap = config["nbatch_fa"], _tile_keys(config), bool(config["overlap"])
        table = TileTable(problem, keys, rows)
        blocks = min(device.multiprocessors * config["occupancy"], table.key_tiles)
        schedule = _schedule(table, config, blocks)
        boxes = {"query": rows, "key": keys, "value": keys, "output_gradient": rows}
        main = Launch(
            _ENTRY + "gradients",
            config["nthreads"],
            grid=(blocks, 1, 1),
            shared_bytes=_shared_bytes(variant, config),
            tensor_maps=tuple(TensorMap(name, rows, PANEL_BYTES) for name, rows in boxes.items()),
            integers=schedule,
            overlap=overlap,
        )
        slices, pieces = ceil_div(variant.head_dim, 16), ceil_div(variant.head_dim, 64)
        row_lanes = 4 if variant.v_head_dim <= 64 else 8
        first_grid = (schedule.prepared_blocks, 1, 1)
        last_grid = (min(table.row_tiles, _FINISHING_BLOCKS * device.multiprocessors), 1, 1)
        late_tiles = config["tail_rounds"] * blocks * problem.banded
        order = table.writer(_ENTRY + "order", device, (late_tiles,), overlap)
        prepare = Launch(_ENTRY + "prepare", row_lanes * rows, first_grid, overlap=overlap)
        finish = Launch(_ENTRY + "finish", 4 * rows * pieces, last_grid, overlap=overlap)
        counters = _QUEUE_COUNTERS + problem.batch * problem.kv_heads + table.row_tiles * pieces
        block_bytes = 64 * rows * slices + _terms_bytes(variant, config)
        workspace_bytes = table.row_tiles * block_bytes + table.bytes + 4 * counters
        return Plan((*order, prepare, main, finish), workspace_bytes)


class _Schedule(NamedTuple):
    """That of kernels/hopper/backward/workspace.h."""

    section_groups: int
    last_section: int
    prepared_blocks: int


def _schedule(table: TileTable, config: Config, blocks: int) -> _Schedule:
    """A ragged batch begins with its longest sequence, so those lengths stand for all."""
    problem, width = table.problem, config["section_groups"]
    groups = problem.batch * problem.kv_heads
    round_groups = blocks / ceil_div(problem.kv_len, table.keys)  # a tile for each thread block
    tail = math.ceil(config["tail_rounds"] * round_groups) if problem.banded else 0
    last_section = max(groups - max(tail, 1), 0) // width * width
    prepared = round_up(math.ceil(round_groups), width)
    if not config["background_rows"] or prepared > last_section:
        return _Schedule(width, last_section, table.row_tiles)
    group_blocks = problem.heads // problem.kv_heads * ceil_div(problem.q_len, table.rows)
    return _Schedule(width, last_section, min(prepared * group_blocks, table.row_tiles))


def _tile_keys(config: Config) -> int:
    return 64 if config["split_roles"] else 64 * consumers(config)


def _terms_bytes(variant: Variant, config: Config) -> int:
    """Of a StepTerms in kernels/hopper/backward/layout.h."""
    row_floats = 2 + variant.mask.startswith("bias") + variant.dropout + variant.alibi
    return 4 * row_floats * config["nbatch_fa"]


def _shared_bytes(variant: Variant, config: Config) -> int:
    rows, keys = config["nbatch_fa"], _tile_keys(config)
    pair_bytes = sum(2 * round_up(dim, 64) for dim in (variant.head_dim, variant.v_head_dim))
    piece_bytes = 4 * rows * min(round_up(variant.head_dim, 16), 64)
    used = (
        config["kv_stages"] * keys * pair_bytes
        + config["nstages"] * (rows * pair_bytes + _terms_bytes(variant, config))
        + config["ds_stages"] * 2 * rows * keys
        + config["split_roles"] * 4 * rows * keys
        + config["staged_dq"] * consumers(config) * piece_bytes
        + _STAGE_BARRIER_BYTES * (config["kv_stages"] + config["nstages"] + config["ds_stages"] + 1)
        + (_STAGE_BARRIER_BYTES + _DESTINATION_BYTES) * consumers(config)
        + _TILE_RING_BYTES
        + variant.ragged * 2 * (PLACEMENT_BYTES - 4)
    )
    return round_up(used, 1024)


def _matrix_registers(variant: Variant, config: Config) -> int:
    """dK and dV, the scores and their gradients, and perhaps the packed weights, K and V."""
    of_both = max if config["split_roles"] else sum
    dims = (variant.head_dim, variant.v_head_dim)
    held = config["kv_in_registers"] * of_both([round_up(dim, 16) // 4 for dim in dims])
    scores = config["nbatch_fa"] + config["early_dv"] * config["nbatch_fa"] // 4
    return of_both(dims) // 2 + scores + held


FAMILY = HopperBackward()
