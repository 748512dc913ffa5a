"""The `hopper` family: TMA and wgmma, for prefill and encoders on sm_90."""

from tuner.backends.plan import Launch, Plan, TensorMap
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import RELEASED_FEATURES, Problem, Variant, ceil_div, round_up
from tuner.families import warpgroups
from tuner.families.family import Family, Parameter
from tuner.families.limits import oversized_head
from tuner.families.warpgroups import PANEL_BYTES, consumers

_SWITCH = (0, 1)
_BARRIER_BYTES = 1024  # the rings and the scheduled tiles
_WORKING_REGISTERS = 28  # beside the matrices; with fewer the assembler serialises the products


class Hopper(Family):
    name = "hopper"
    path = shipped("kernels") / "hopper" / "attention.cu"
    features = RELEASED_FEATURES - {"dtype=fp32"} | {"sinks", "dropout"}
    parameters = {  # noqa: RUF012
        "nthreads": Parameter((256, 384, 512, 640), 384),
        "occupancy": Parameter((1, 2), 1),
        "nbatch_fa": Parameter(range(32, 257, 16), 64),
        "nstages": Parameter(range(1, 7), 2),
        "q_stages": Parameter((1, 2), 1),
        "q_in_registers": Parameter(_SWITCH, 0),
        "staged_output": Parameter(_SWITCH, 1),
        "take_turns": Parameter(_SWITCH, 0),
        "chain_tiles": Parameter(_SWITCH, 0),
        "cluster": Parameter((1, 2), 1),
        "overlap": Parameter(_SWITCH, 1, compiled=False),
    }

    def target(self, device: Device) -> str:
        return "sm_90a"

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if device.matrix_units != "wgmma":
            return "hopper needs an sm_90 GPU"
        return oversized_head(problem)

    def suits(self, problem: Problem) -> bool:
        # Up to one tile of rows leaves nothing to pipeline, and mma can split the keys.
        return problem.q_len > 64

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        if config["take_turns"] and consumers(config) == 1:
            return "take_turns needs two consumer warpgroups"
        return warpgroups.overfull(
            config,
            device,
            _shared_bytes(variant, config),
            _matrix_registers(variant, config) + _WORKING_REGISTERS,
            max(config["nbatch_fa"], variant.v_head_dim),
        )

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        cluster, block_rows = config["cluster"], 64 * consumers(config)
        row_tiles = ceil_div(problem.q_len, cluster * block_rows)
        resident = device.multiprocessors * config["occupancy"] // cluster
        clusters = min(resident, problem.batch * problem.heads * row_tiles)
        key_rows = config["nbatch_fa"] // cluster
        boxes = {"query": block_rows, "key": key_rows, "value": key_rows, "output": 16}
        launch = Launch(
            "attention",
            config["nthreads"],
            grid=(clusters * cluster, 1, 1),
            shared_bytes=_shared_bytes(variant, config),
            tensor_maps=tuple(TensorMap(name, rows, PANEL_BYTES) for name, rows in boxes.items()),
            integers=(_section_heads(problem, device, clusters, row_tiles),),
            cluster=cluster,
            overlap=bool(config["overlap"]),
        )
        return Plan((launch,))


def _shared_bytes(variant: Variant, config: Config) -> int:
    key_row, value_row = (2 * round_up(dim, 64) for dim in (variant.head_dim, variant.v_head_dim))
    query_row = config["q_stages"] * key_row + config["staged_output"] * value_row
    blocks = config["nstages"] * config["nbatch_fa"] * (key_row + value_row)
    return 64 * consumers(config) * query_row + blocks + _BARRIER_BYTES


def _matrix_registers(variant: Variant, config: Config) -> int:
    """The output, the scores, the previous block's probabilities, and perhaps the queries."""
    queries = config["q_in_registers"] * round_up(variant.head_dim, 16) // 4
    return variant.v_head_dim // 2 + 3 * config["nbatch_fa"] // 4 + queries


def _section_heads(problem: Problem, device: Device, clusters: int, row_tiles: int) -> int:
    """How many heads the schedule takes at a time; see kernels/hopper/scheduler.h."""
    heads, group = problem.batch * problem.heads, problem.heads // problem.kv_heads
    if not problem.banded:
        return group
    head_bytes = 2 * problem.kv_len * (problem.head_dim + problem.v_head_dim)
    cached = group * (device.cache_bytes // 3 // head_bytes)
    # A section of fewer than two rounds cannot even its tiles' costs out.
    width = max(cached, ceil_div(2 * clusters, row_tiles))
    return ceil_div(heads, max(1, heads // width))


FAMILY = Hopper()
