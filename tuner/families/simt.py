"""The simt family: register-tiled FMA in fp32, for every GPU."""

from dataclasses import dataclass

from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import LATENT_DIMS, RELEASED_FEATURES, Problem, Variant, ceil_div
from tuner.families.divisor import divisor
from tuner.families.family import SERVING_FEATURES, Family, Parameter
from tuner.families.l2 import cached_heads
from tuner.families.limits import overcrowded, oversized_head, too_many_rows, too_much_shared
from tuner.families.splits import choose_splits, with_merge

_PADDING = 4  # floats after each row in shared memory
_ROW_MASK_BYTES = 16
_ROW_SLOPE_BYTES = 8
_BOOKKEEPING_REGISTERS = 24


class Simt(Family):
    name = "simt"
    path = shipped("kernels") / "simt" / "attention.cu"
    features = RELEASED_FEATURES | SERVING_FEATURES
    parameters = {  # noqa: RUF012 - never changed
        "nthreads": Parameter((64, 128, 256, 512), 128),
        "occupancy": Parameter(range(1, 17), 2),
        "nbatch_fa": Parameter((16, 32, 64, 128), 64),
        "tiles": Parameter((16, 32, 64, 128), 32),
        "nstages": Parameter((1, 2, 3, 4), 2),
        "tile_q": Parameter((4, 8, 16, 32, 64, 128, 256), 16),
        "row_lanes": Parameter((8, 16), 16),  # threads that share a query row
        "loop_depth": Parameter((4, 8, 16), 8),  # how far the products are unrolled
        # Keys are split until each multiprocessor has this many blocks; 0 never splits.
        "split_fill": Parameter(range(17), 2, compiled=False),
    }

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if device.vendor == "cpu":
            return "simt runs on GPUs"
        return too_many_rows(problem) or oversized_head(problem, *LATENT_DIMS)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        shape = _Shape(variant, config)
        if shape.rows < 1 or config["tiles"] < 2 * config["row_lanes"]:
            return "the tile is too small to give each thread a row and two columns"
        if shape.slices % max(config["nstages"] - 1, 1):
            return f"nstages - 1 does not divide the {shape.slices} slices of a step"
        if reason := too_much_shared(shape.shared_bytes, device.shared_bytes):
            return reason
        return overcrowded(config, shape.least_registers, device)

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        make_launch = _ragged_launch if variant.ragged else _dense_launch
        launch = make_launch(problem, _Shape(variant, config), device)
        splits = launch.integers[0]
        return with_merge(launch, splits, problem, variant, device, "tuner_simt_merge")


def _dense_launch(problem: Problem, shape: "_Shape", device: Device) -> Launch:
    variant, config = shape.variant, shape.config
    kv_heads, group = problem.batch * problem.kv_heads, problem.heads // problem.kv_heads
    tiles = kv_heads * ceil_div(problem.q_len * group, config["tile_q"])
    splits = _splits(problem, config, tiles, device)
    # Blocks that run together should find their K and V in the cache.
    heads_together = min(kv_heads, cached_heads(problem, variant, device))
    grid, integers = (tiles * splits, 1, 1), (splits, heads_together)
    return Launch(
        "tuner_simt_forward", config["nthreads"], grid, shape.shared_bytes, integers=integers
    )


def _ragged_launch(problem: Problem, shape: "_Shape", device: Device) -> Launch:
    """The grid has the slots of kernels/simt/place.h, of which some stay spare."""
    config = shape.config
    full_tiles = problem.tokens * problem.heads // problem.kv_heads // config["tile_q"]
    splits = _splits(problem, config, problem.kv_heads * max(full_tiles, problem.batch), device)
    grid = (problem.kv_heads * (full_tiles + problem.batch) * splits, 1, 1)
    entry = "tuner_simt_paged" if problem.page_size else "tuner_simt_packed"
    pages = divisor(problem.page_size) if problem.page_size else ()
    return Launch(entry, config["nthreads"], grid, shape.shared_bytes, integers=(splits, *pages))


def _splits(problem: Problem, config: Config, tiles: int, device: Device) -> int:
    first, last = problem.band
    keys = min(problem.kv_len, config["tile_q"] + last - first)
    if not problem.ragged:  # whose band counts from a diagonal that only the device knows
        keys = min(keys, problem.q_len + last)
    blocks_wanted = config["split_fill"] * device.multiprocessors
    return choose_splits(keys, config["nbatch_fa"], tiles, blocks_wanted).count


@dataclass(frozen=True)
class _Shape:
    """The sizes of kernels/simt/shape.h."""

    variant: Variant
    config: Config

    @property
    def rows(self) -> int:
        return self.config["tile_q"] * self.config["row_lanes"] // self.config["nthreads"]

    @property
    def slice_width(self) -> int:
        widest = max(self.variant.head_dim, self.variant.v_head_dim, 2 * self.config["row_lanes"])
        return min(self.config["tiles"], 1 << (widest - 1).bit_length())

    @property
    def slices(self) -> int:
        dims = (self.variant.head_dim, self.variant.v_head_dim)
        return sum(ceil_div(dim, self.slice_width) for dim in dims)

    @property
    def shared_bytes(self) -> int:
        tile_q, keys = self.config["tile_q"], self.config["nbatch_fa"]
        query_and_weights = tile_q * (self.variant.head_dim + keys + 2 * _PADDING)
        slices = min(self.config["nstages"], 2) * keys * (self.slice_width + _PADDING)
        row_bytes = _ROW_MASK_BYTES + _ROW_SLOPE_BYTES * self.variant.alibi
        return 4 * (query_and_weights + slices) + tile_q * row_bytes

    @property
    def least_registers(self) -> int:
        keys, lanes = self.config["nbatch_fa"], self.config["row_lanes"]
        # A row has its scores, its output, its maximum and sum, and four values of an operand.
        a_row = keys // lanes + ceil_div(self.variant.v_head_dim, lanes) + 6
        slice_words = keys * self.slice_width * self.variant.kv_element.bytes // 4
        arriving = (self.config["nstages"] - 1) * slice_words // self.config["nthreads"]
        return self.rows * a_row + arriving + _BOOKKEEPING_REGISTERS


FAMILY = Simt()
