"""The backward pass on the mma family's matrix layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate

from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import Problem, Variant, ceil_div
from tuner.core.space import facts
from tuner.families import mma
from tuner.families.family import BACKWARD_FEATURES, Family, Parameter
from tuner.families.limits import (
    blocks_in_shared_memory,
    overcrowded,
    oversized_head,
    too_much_shared,
)
from tuner.families.mma_backward_shape import BackwardShape
from tuner.families.mma_shape import TILE
from tuner.families.tile_table import TileTable, too_many_tiles
from tuner.operations.backward import BACKWARD

_Grid = tuple[int, int, int]

_SMALL_THREADS = 256  # of the kernels before and after the products
_MAX_BLOCKS = 2**31 - 1
_FEWEST_SPLIT_STEPS = 4
_MOST_TILES_ALONE = 8  # of keys, that one block of a ragged batch is expected to take
_SWITCH = (False, True)
_SMALLEST = {"nbatch_fa": TILE, "tile_q": TILE, "team_warps": 2, "nstages": 1}


class _MaskRoute(IntEnum):
    """That of kernels/mma/backward/mask_gradient.h."""

    NOWHERE = 0
    DIRECT = 1
    ATOMIC = 2


class MmaBackward(Family):
    name = "mma.backward"
    path = shipped("kernels") / "mma" / "backward" / "backward.cu"
    operation = BACKWARD
    features = BACKWARD_FEATURES | {"sinks", "dropout", "alibi", "ragged"}
    parameters = {  # noqa: RUF012 - never changed
        "nthreads": Parameter(range(32, 513, 32), 128),
        "occupancy": Parameter(range(1, 17), 1),
        "nbatch_fa": Parameter(range(TILE, 257, TILE), 64),
        "nstages": Parameter(range(1, 5), 2),
        "tile_q": Parameter(range(TILE, 129, TILE), 64),
        "team_warps": Parameter((1, 2, 4, 8), 1),
        "passes": Parameter((1, 2, 4, 8), 1),
        "swizzle": Parameter(_SWITCH, False),
        "ordered": Parameter(_SWITCH, False),
        "one_kernel": Parameter(_SWITCH, False),
        # Rows are split while the blocks make no more than this many waves; 0 never splits.
        "split_fill": Parameter(range(17), 2, compiled=False),
    }

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := mma.FAMILY._refusal(problem, device):
            return reason
        if reason := oversized_head(problem) or too_many_tiles(problem):
            return reason
        if (tiles := TileTable(problem, TILE, TILE).key_tiles) * _group(problem) > _MAX_BLOCKS:
            return f"{tiles * _group(problem) * TILE} keys in all are more than a grid can hold"
        smallest = BackwardShape(problem.variant(fp32_bias=True), self.complete(_SMALLEST), device)
        return too_much_shared(smallest.most_shared_bytes(), device.shared_bytes)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        shape, blocks = BackwardShape(variant, config, device), config["occupancy"]
        if reason := shape.indivisible():
            return reason
        if config["swizzle"] and device.vendor == "amd":
            return "AMD's matrix layer reads whole rows of a tile, which must not be swizzled"
        if reason := too_much_shared(shape.most_shared_bytes(), device.shared_bytes):
            return reason
        resident_blocks = blocks_in_shared_memory(shape.key_walk_bytes(), device)
        if device.vendor == "nvidia" and blocks > resident_blocks:
            return f"a multiprocessor has too little shared memory for occupancy {blocks}"
        return overcrowded(config, shape.least_registers(), device)

    def repeats_exactly(self, config: Config) -> bool:
        return config["ordered"]

    def starts(self, problem: Problem, variant: Variant, device: Device) -> list[Config]:
        """If none fits there is no default: no other config is searched for."""
        points = self.space.starting_points(facts(problem, device))
        return self.settled(points, problem, variant, device)

    def settled(
        self, points: Sequence[Config], problem: Problem, variant: Variant, device: Device
    ) -> list[Config]:
        """The problem and the card settle the switches, so the space lists each start only once."""
        switches = {"ordered": problem.deterministic, "swizzle": device.vendor == "nvidia"}

        def switched(values: Config) -> Config:
            is_one_tile = problem.kv_len <= self.complete(values)["nbatch_fa"]
            return Config({**switches, "one_kernel": is_one_tile, **values})

        return super().settled([*map(switched, points)], problem, variant, device)

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        return _Planner(problem, BackwardShape(variant, config, device)).plan()


class _Planner:
    """Chooses the kernels of one call, and lays out the workspace that they share."""

    def __init__(self, problem: Problem, shape: BackwardShape) -> None:
        self._problem, self._shape, config = problem, shape, shape.config
        self._row_tiles = ceil_div(problem.q_len, shape.rows)
        self._key_tiles = ceil_div(problem.kv_len, shape.keys)
        self._table = TileTable(problem, shape.keys, shape.rows)
        self._all_row_tiles = self._table.row_tiles
        *mask_heads, mask_rows, mask_keys = problem.mask_sizes
        self._mask_tiles = math.prod(
            (*mask_heads, ceil_div(mask_rows, shape.rows), ceil_div(mask_keys, shape.keys))
        )

        self._wave = config["occupancy"] * shape.device.multiprocessors
        self._alone = config["one_kernel"] and self._heads_are_short()
        self._key_blocks = (
            problem.batch * problem.kv_heads if self._alone else self._table.key_tiles
        )
        self._splits = self._splits_of(self._key_blocks)

        self._route = _mask_route(problem, config["ordered"])
        self._mask_blocks = self._mask_tiles if self._route is _MaskRoute.ATOMIC else 0
        self._adds_queries = not (self._alone or config["ordered"])
        self._walks_mask = problem.mask_gradient and self._route is _MaskRoute.NOWHERE
        self._stores_terms = self._walks_mask or not self._alone
        *self._starts_kb, self._workspace_kb = accumulate(
            ceil_div(size, 1024) for size in self._array_bytes()
        )

    def plan(self) -> Plan:
        return Plan(tuple(self._launches()), 1024 * self._workspace_kb)

    def _heads_are_short(self) -> bool:
        """Whether one block should take a whole KV head."""
        if not self._problem.ragged:
            return self._key_tiles == 1
        heads = self._problem.batch * self._problem.kv_heads
        return self._key_tiles <= _MOST_TILES_ALONE and self._splits_of(heads) == 1

    def _splits_of(self, blocks: int) -> int:
        room = self._shape.config["split_fill"] * self._wave // blocks
        return max(1, min(room, _group(self._problem) * self._row_tiles // _FEWEST_SPLIT_STEPS))

    def _array_bytes(self) -> Iterator[int]:
        """Of the arrays of kernels/mma/backward/workspace.h. One that is not used is empty."""
        shape = self._shape
        yield self._stores_terms * self._all_row_tiles * shape.terms_bytes
        sums_queries = self._adds_queries or (self._alone and self._problem.ragged)
        yield sums_queries * self._all_row_tiles * shape.rows * shape.dims[0] * 4
        yield self._mask_blocks * shape.rows * shape.keys * 4
        parts = self._splits * self._key_blocks if self._splits > 1 else 0
        yield parts * shape.keys * sum(shape.dims) * 4
        yield self._table.bytes

    def _launches(self) -> Iterator[Launch]:
        problem, shape, row_tiles = self._problem, self._shape, self._all_row_tiles
        order = self._launch("order", (1, 1, 1), late=2 * self._wave * problem.causal)
        yield from self._table.writer(order.entry, shape.device, order.integers, order.overlap)
        if blocks := self._mask_blocks + self._stores_terms * row_tiles:
            yield self._launch("prepare", (blocks, 1, 1))

        entry = "all_gradients" if self._alone else "key_gradients"
        grid = (self._key_blocks, self._splits, 1)
        late_heads = self._late_heads(problem.kv_heads, self._key_tiles)
        yield self._walk(entry, grid, shape.key_walk_bytes(), late_heads)
        if self._splits > 1:
            yield self._launch("join_key_gradients", (self._key_blocks, shape.keys // TILE, 1))
        if not (self._alone or self._adds_queries):
            late_heads = self._late_heads(problem.heads, self._row_tiles)
            yield self._walk(
                "query_gradient", (row_tiles, 1, 1), shape.query_walk_bytes(), late_heads
            )
        if self._walks_mask:
            yield self._walk("mask_gradient", (self._mask_tiles, 1, 1), shape.mask_walk_bytes())

        if blocks := self._mask_blocks + self._adds_queries * row_tiles:
            shared_bytes = shape.mask_tile_bytes if self._mask_blocks else 0
            yield self._launch("finish", (blocks, 1, 1), shared_bytes)

    def _late_heads(self, heads: int, tiles: int) -> int:
        """The last two waves of a causal grid start their longest tiles first."""
        wanted = ceil_div(2 * self._wave, tiles) if self._problem.causal else 0
        return min(wanted, self._problem.batch * heads)

    def _walk(self, entry: str, grid: _Grid, shared_bytes: int, late_heads: int = 0) -> Launch:
        launch = self._launch(entry, grid, shared_bytes, late_heads)
        return replace(launch, threads=self._shape.config["nthreads"])

    def _launch(self, entry: str, grid: _Grid, shared_bytes: int = 0, late: int = 0) -> Launch:
        choices = (self._route, late, self._splits, self._mask_blocks, self._alone)
        return Launch(
            f"tuner_mma_backward_{entry}",
            _SMALL_THREADS,
            grid,
            shared_bytes,
            integers=(*self._starts_kb, *map(int, choices)),
            overlap=self._shape.device.sm >= 90,
        )


def _group(problem: Problem) -> int:
    return problem.heads // problem.kv_heads


def _mask_route(problem: Problem, ordered: bool) -> _MaskRoute:
    if not problem.mask_gradient or problem.mask_sizes[2:] != (problem.q_len, problem.kv_len):
        return _MaskRoute.NOWHERE
    if problem.mask_sizes[:2] == (problem.batch, problem.heads):
        return _MaskRoute.DIRECT
    return _MaskRoute.NOWHERE if ordered else _MaskRoute.ATOMIC


FAMILY = MmaBackward()
