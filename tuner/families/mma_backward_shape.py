"""What a config of mma.backward makes of a block, and what it costs: kernels/mma/backward/."""

from dataclasses import dataclass

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Variant, ceil_div, round_up
from tuner.families.mma_shape import TILE

_SCRATCH_BYTES = 256
_ROW_PADDING_BYTES = 16
_WIDE_OPERAND_REGISTERS = 32
_BOOKKEEPING_REGISTERS = 24  # addresses, counters and the operands in flight, at the very least


@dataclass(frozen=True)
class BackwardShape:
    variant: Variant
    config: Config
    device: Device

    @property
    def rows(self) -> int:
        return self.config["tile_q"]

    @property
    def keys(self) -> int:
        return self.config["nbatch_fa"]

    @property
    def dims(self) -> tuple[int, int]:
        """Of K and V, padded to whole tiles."""
        return round_up(self.variant.head_dim, TILE), round_up(self.variant.v_head_dim, TILE)

    def indivisible(self) -> str | None:
        """Why the warps cannot share a step evenly, or None."""
        threads, team, passes = (self.config[name] for name in ("nthreads", "team_warps", "passes"))
        teams, rest = divmod(threads, team * self.device.warp_size)
        if rest:
            return f"nthreads {threads} is not whole teams of {team} warps"
        if self.keys % (TILE * teams):
            return f"{teams} teams cannot share nbatch_fa {self.keys} in tiles of {TILE}"
        if self.rows % (TILE * passes * min(team, ceil_div(self.rows, TILE * passes))):
            return f"{team} warps cannot share tile_q {self.rows} in {passes} passes"
        if passes > 1 and self.variant.element.is_wide:
            return "fp32 scores share one scale, so they take one pass"
        return None

    @property
    def terms_bytes(self) -> int:
        """Of one tile of rows."""
        return self.rows * (
            16 if self.variant.mask.startswith("bias") or self.variant.dropout else 8
        )

    @property
    def mask_tile_bytes(self) -> int:
        element = self.variant.mask_bytes
        return self.rows * (self.keys * element + _ROW_PADDING_BYTES) if element else 0

    def key_walk_bytes(self) -> int:
        """The shared memory of the kernel for dK and dV."""
        return self._shared_bytes(self._keys_bytes, self._rows_bytes, self.config["nstages"])

    def query_walk_bytes(self) -> int:
        return self._shared_bytes(self._rows_bytes, self._keys_bytes, self.config["nstages"])

    def mask_walk_bytes(self) -> int:
        loop = self._shared_bytes(0, self._rows_bytes + self._keys_bytes, stages=1)
        return max(loop, 4 * self.rows * (self.keys + 1))

    def most_shared_bytes(self) -> int:
        """Of any kernel that this config may launch."""
        return max(
            self.key_walk_bytes(),
            self.query_walk_bytes() if self.config["ordered"] else 0,
            self.mask_walk_bytes() if self.variant.mask_gradient else 0,
        )

    def least_registers(self) -> int:
        """What a thread must hold at once; the compiler will want somewhat more."""
        team_columns = TILE * self.config["team_warps"]
        widths = [ceil_div(dim, team_columns) * team_columns for dim in self.dims]
        scores = self.keys * self.rows // self.config["passes"] * (2 + self.variant.softcap)
        passing = max(scores, self.rows * self.dims[0])
        if self.variant.element.is_wide:  # a stretch of a factor's two parts is held as well
            passing += _WIDE_OPERAND_REGISTERS * self.config["nthreads"]
        values = self.keys * sum(widths) + passing
        return values // self.config["nthreads"] + _BOOKKEEPING_REGISTERS

    @property
    def _keys_bytes(self) -> int:
        return self.keys * sum(map(self._row_bytes, self.dims))

    @property
    def _rows_bytes(self) -> int:
        return self.rows * sum(map(self._row_bytes, self.dims)) + self.terms_bytes

    @property
    def _gradients_replace_bias(self) -> bool:
        variant = self.variant
        is_same = variant.mask_gradient and variant.mask_bytes == 2 and not variant.softcap
        return is_same and self.config["team_warps"] == 1 and self.device.vendor == "nvidia"

    def _shared_bytes(self, staying: int, moving: int, stages: int) -> int:
        scratch = _SCRATCH_BYTES if self.variant.element.is_wide else 0
        scores = self.keys * self._row_bytes(self.rows) * min(self.config["team_warps"], 2)
        if self._gradients_replace_bias:
            scores = 0
        return scratch + scores + staying + stages * (moving + self.mask_tile_bytes)

    def _row_bytes(self, width: int) -> int:
        swizzled = self.config["swizzle"] and (width == 32 or width % 64 == 0)
        parts = self.variant.element_bytes // 2
        return parts * (2 * width + (0 if swizzled else _ROW_PADDING_BYTES))
