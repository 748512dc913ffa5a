"""How `hopper`'s parameters divide a block's work; it mirrors kernels/hopper/shape.h."""

from dataclasses import dataclass

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem, Variant, ceil_div, round_up
from tuner.families.warpgroups import PANEL_BYTES, consumers

_CONSUMER_ROWS = 64
_MOST_COLUMNS = 256  # of the output, in one consumer's registers
_MOST_STAGED_COLUMNS = 128
_BARRIER_BYTES = 1024  # the rings and the scheduled tiles
_VISIBLE_BLOCKS_BYTES = 1024
_WORKING_REGISTERS = 28  # beside the matrices; with fewer the assembler serialises the products


@dataclass(frozen=True)
class Shape:
    variant: Variant
    config: Config

    @property
    def wide(self) -> bool:
        """Whether two consumers share each row, and divide the output's columns."""
        return self.variant.v_head_dim > _MOST_COLUMNS

    @property
    def value_columns(self) -> int:
        return round_up(self.variant.v_head_dim, 128 if self.wide else 1)

    @property
    def output_columns(self) -> int:
        return self.value_columns // (1 + self.wide)

    @property
    def block_rows(self) -> int:
        return _CONSUMER_ROWS * consumers(self.config) // (1 + self.wide)

    @property
    def tile_rows(self) -> int:
        return self.config["cluster"] * self.block_rows

    def packed_heads(self, problem: Problem) -> int:
        """How many heads a tile counts as one."""
        return problem.heads // problem.kv_heads if self.config["pack_heads"] else 1

    def row_tiles(self, problem: Problem) -> int:
        return ceil_div(problem.q_len * self.packed_heads(problem), self.tile_rows)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * problem.heads // self.packed_heads(problem) * self.row_tiles(problem)

    def resident_clusters(self, device: Device) -> int:
        return max(1, device.multiprocessors * self.config["occupancy"] // self.config["cluster"])

    @property
    def halves(self) -> int:
        """How many 16-bit values stand for one of a factor's."""
        return 2 if self.variant.dtype == "fp32" else 1

    @property
    def partial_bytes(self) -> int:
        """Of a Partial in kernels/hopper/partial.h."""
        return 4 * round_up(self.variant.v_head_dim, 16) + 16

    def block_bytes(self, element_bytes: int) -> int:
        """Of one block of keys, with their values."""
        variant, keys = self.variant, self.config["nbatch_fa"]
        values = 0 if variant.latent else _panels(keys, self.value_columns, element_bytes)
        return _panels(keys, variant.head_dim, element_bytes) + values

    @property
    def shared_bytes(self) -> int:
        """That of kernels/hopper/layout.h."""
        config, rows = self.config, _CONSUMER_ROWS * consumers(self.config)
        queries = _panels(self.block_rows, self.variant.head_dim, self._factor_bytes)
        total = config["q_stages"] * queries + self._ring_bytes() + _BARRIER_BYTES
        if config["staged_output"]:
            total += _panels(rows, min(self.variant.v_head_dim, _MOST_STAGED_COLUMNS), 2)
        if config["sum_steps"]:
            total += rows * self.output_columns * (2 if self.output_columns > 128 else 4)
        if config["staged_mask"] and self.variant.mask_bytes < 4:
            total += rows * (config["nbatch_fa"] * self.variant.mask_bytes | 16)
        if config["share_scores"]:
            total += 4 * rows * config["nbatch_fa"] // config["share_scores"]
        return total + config["skip_blocks"] * _VISIBLE_BLOCKS_BYTES

    @property
    def registers(self) -> int:
        """The output, the scores, the previous block's probabilities, and perhaps the queries."""
        keys, factor_bytes = self.config["nbatch_fa"], self._factor_bytes
        query_bytes = round_up(self.variant.head_dim * factor_bytes, 32 * self.halves)
        if self.config["share_scores"]:
            query_bytes = round_up(query_bytes, PANEL_BYTES) // 2
        factors = (keys * factor_bytes + self.config["q_in_registers"] * query_bytes) // 8
        return (self.halves * self.output_columns + keys) // 2 + factors + _WORKING_REGISTERS

    @property
    def _factor_bytes(self) -> int:
        return self.variant.query_element.bytes

    def _ring_bytes(self) -> int:
        """All the buffers of keys and values."""
        variant, keys = self.variant, self.config["nbatch_fa"]
        stored = self.config["nstages"] * self.block_bytes(variant.kv_element.bytes)
        stages = variant.fp8 * self.config["converted_stages"]
        if variant.fp8_query:
            return stored + _panels(self.value_columns, stages * keys, 1)
        return stored + stages * self.block_bytes(2)


def _panels(rows: int, columns: int, element_bytes: int) -> int:
    """An fp32 row is two halves of whole panels each."""
    return rows * round_up(columns * element_bytes, PANEL_BYTES * ceil_div(element_bytes, 2))
