"""The mma family: one CUDA/HIP source over each architecture's 16-bit matrix instruction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import LATENT_DIMS, RELEASED_FEATURES, Problem, Variant, ceil_div
from tuner.families.divisor import divisor
from tuner.families.family import SERVING_FEATURES, Family, Parameter
from tuner.families.l2 import cached_heads
from tuner.families.limits import overcrowded, oversized_head, too_many_rows, too_much_shared
from tuner.families.mask_blocks import mask_summary
from tuner.families.mma_ragged import ragged_plan
from tuner.families.mma_shape import TILE, Shape
from tuner.families.splits import choose_splits, with_merge

_MAX_GRID_Z = 65535
_SUMMARY_SCORES = 2**21  # for each multiprocessor
_SWITCH = (False, True)


class Mma(Family):
    name = "mma"
    path = shipped("kernels") / "mma" / "attention.cu"
    features = RELEASED_FEATURES | SERVING_FEATURES | {"dropout"}
    parameters = {  # noqa: RUF012 - never changed
        "nthreads": Parameter(range(32, 513, 32), 128),
        "occupancy": Parameter(range(1, 17), 1),
        "nbatch_fa": Parameter(range(TILE, 257, TILE), 64),
        "tiles": Parameter(range(TILE, LATENT_DIMS[0] + 1, TILE), 64),
        "nstages": Parameter(range(1, 9), 2),
        "tile_q": Parameter(range(TILE, 257, TILE), 64),
        "q_in_registers": Parameter(_SWITCH, False),
        "pack_heads": Parameter(_SWITCH, False),
        "one_step": Parameter(_SWITCH, False),
        "block_heads": Parameter((1, 2, 4), 1),
        "column_warps": Parameter((1, 2, 4), 1),
        "mask_blocks": Parameter(_SWITCH, False),
        # Keys are split until each multiprocessor has this many blocks; 0 never splits.
        "split_fill": Parameter(range(17), 0, compiled=False),
        # On an H200 the best was 7 to 13 MB in all: less lets the bus rest between two kernels, and
        # more holds up the end of the first.
        "prefetch_percent": Parameter(range(101), 50, compiled=False),
        # For ragged batches: the steps that a tile's start and end are taken to cost, and the keys
        # that a block asks L2 for while the previous kernel runs.
        "tile_cost": Parameter(range(17), 2, compiled=False),
        "prefetch_keys": Parameter(range(0, 1025, TILE), 128, compiled=False),
    }

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if device.matrix_units == "none":
            return f"{device.name} has no matrix units that mma can use"
        if problem.dtype == "bf16" and device.sm == 75:
            return f"the matrix units of {device.name} have no bf16"
        if problem.element.is_wide and device.vendor == "amd":
            return "fp32 from split products is only for NVIDIA's matrix units"
        if problem.element.is_wide and problem.kv_dtype != "same":
            return "FP8 keys need a 16-bit query"
        limits = () if problem.element.is_wide else LATENT_DIMS
        return too_many_rows(problem) or oversized_head(problem, *limits)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        shape, blocks = Shape(variant, config, device), config["occupancy"]
        if reason := shape.indivisible():
            return reason
        if config["block_heads"] > 1 and variant.element.is_wide:
            return "heads in one block would share a scale, which costs fp32 its accuracy"
        if variant.ragged and (config["block_heads"] > 1 or config["one_step"]):
            return "block_heads and one_step are for dense batches"
        if config["mask_blocks"] and (config["block_heads"] > 1 or config["one_step"]):
            return (
                "mask_blocks needs a loop over one head's keys, so neither block_heads nor one_step"
            )
        if reason := too_much_shared(shape.shared_bytes(), device.shared_bytes):
            return reason
        if device.vendor == "nvidia" and blocks > shape.resident_blocks():
            return f"a multiprocessor has too little shared memory for occupancy {blocks}"
        return overcrowded(config, shape.least_registers(), device)

    def configs(self, problem: Problem, variant: Variant, device: Device) -> Iterator[Config]:
        # On AMD's cards too, an occupancy that shared memory denies only costs registers. It is not
        # refused there, because lookup files of release 0.1 may hold one.
        for config in super().configs(problem, variant, device):
            if config["occupancy"] <= Shape(variant, config, device).resident_blocks():
                yield config

    def settled(
        self, points: Sequence[Config], problem: Problem, variant: Variant, device: Device
    ) -> list[Config]:
        """Where a summary of the mask costs little, the default is the first start with one."""
        starts = super().settled(points, problem, variant, device)
        scores = problem.batch * problem.heads * problem.q_len * problem.kv_len
        if not (
            starts
            and problem.mask_has_blocks
            and scores >= _SUMMARY_SCORES * device.multiprocessors
        ):
            return starts
        skipping = Config(starts[0], mask_blocks=True)
        return starts if self.config_refusal(variant, skipping, device) else [skipping, *starts]

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        if problem.ragged:
            return ragged_plan(problem, Shape(variant, config, device))
        group = problem.heads // problem.kv_heads
        packed = group if config["pack_heads"] else 1
        entry_heads = ceil_div(problem.heads // packed, config["block_heads"])
        heads = problem.batch * entry_heads  # as the grid counts them
        tiles = ceil_div(problem.q_len * packed, config["tile_q"])
        splits = choose_splits(
            _most_keys(problem, config["tile_q"]),
            config["nbatch_fa"],
            heads * tiles,
            config["split_fill"] * device.multiprocessors,
        )
        cached = cached_heads(problem, variant, device) * group // packed
        shift = _section_shift(
            heads, heads if tiles == 1 else ceil_div(cached, config["block_heads"])
        )
        steps = splits.keys // config["nbatch_fa"]
        one_step = config["one_step"] and steps * splits.count == 1
        share = config["prefetch_percent"]
        early_percent = max(100, config["occupancy"] * share) if share else 0
        early_blocks = early_percent * device.multiprocessors // 100
        launch = Launch(
            "tuner_mma_forward_in_one_step" if one_step else "tuner_mma_forward",
            config["nthreads"],
            (tiles << shift, splits.count, ceil_div(heads, 1 << shift)),
            Shape(variant, config, device).shared_bytes(steps),
            integers=(*divisor(entry_heads), *divisor(group), shift, splits.keys, early_blocks),
            overlap=device.sm >= 90,
        )
        plan = with_merge(launch, splits.count, problem, variant, device, "tuner_mma_merge")
        skips = config["mask_blocks"] and variant.mask != "none"
        return _by_blocks(plan, problem, device) if skips else plan


def _by_blocks(plan: Plan, problem: Problem, device: Device) -> Plan:
    """The same plan for the entry point that takes a summary of the mask, after the summary."""
    first, *merge = plan.launches

    def taking(offset: int) -> Launch:
        return replace(
            first, entry="tuner_mma_forward_by_blocks", integers=(*first.integers, offset)
        )

    if not problem.mask_has_blocks:
        return Plan((taking(-1), *merge), plan.workspace_bytes)
    summary = mask_summary("tuner_mma_mask_blocks", problem, device, plan.workspace_bytes)
    return Plan((summary.launch, taking(summary.offset), *merge), summary.end_bytes)


def _most_keys(problem: Problem, tile_q: int) -> int:
    """No tile walks over more keys than this. Its first is rounded down to a multiple of 16."""
    first, last = problem.band
    end = min(problem.kv_len, problem.q_len + last)
    window = last - first + min(tile_q, problem.q_len) + TILE - 1
    return min(end - max(first, 0) // TILE * TILE, window)


def _section_shift(heads: int, wanted: int) -> int:
    """log2 of the heads in a section of the grid."""
    # The last section's spare blocks leave at once, but still cost a launch each.
    shift = min(wanted, heads).bit_length() - 1
    while -heads % (1 << shift) > heads // 16:
        shift -= 1
    return max(shift, (ceil_div(heads, _MAX_GRID_Z) - 1).bit_length())


FAMILY = Mma()
