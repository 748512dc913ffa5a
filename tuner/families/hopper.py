"""The `hopper` family: TMA and wgmma, for prefill, encoders and mixed batches on sm_90."""

import math
from collections.abc import Iterator

from tuner.backends.plan import Launch, Plan, TensorMap
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.dtypes import FP32
from tuner.core.paths import shipped
from tuner.core.problem import LATENT_DIMS, RELEASED_FEATURES, Problem, Variant, round_up
from tuner.families import hopper_dense, hopper_ragged, hopper_refit, warpgroups
from tuner.families.family import SERVING_FEATURES, Parameter
from tuner.families.hopper_dense import LastRound, Settings
from tuner.families.hopper_sections import section_heads
from tuner.families.hopper_shape import Shape
from tuner.families.limits import oversized_head, too_many_rows
from tuner.families.mask_blocks import mask_bits_bytes, mask_summary
from tuner.families.warpgroups import PANEL_BYTES, consumers

_SWITCH = (0, 1)
_COUNTER_BYTES = 16
_WIDEST_FP32_HEAD = 128
_MOST_HALVED_BYTES = 2**30
_NOT_IN_FP32 = ("staged_output", "pack_heads", "staged_mask", "skip_blocks")
_LEAST_GOOD_FP32_LENGTH = 384
_LEAST_GOOD_BOX_KEYS = 8  # smaller copies leave TMA too few bytes for each


class Hopper(warpgroups.WarpgroupFamily):
    name = "hopper"
    path = shipped("kernels") / "hopper" / "attention.cu"
    features = (RELEASED_FEATURES | SERVING_FEATURES | {"dropout"}) - {"kv_dtype=e4m3fnuz"}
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
        "pack_heads": Parameter(_SWITCH, 0),
        "staged_mask": Parameter(_SWITCH, 0),
        "skip_blocks": Parameter(_SWITCH, 0),
        "split_last": Parameter(_SWITCH, 1),
        "equal_runs": Parameter(_SWITCH, 0),
        "share_scores": Parameter((0, 1, 2), 0),
        "converters": Parameter(_SWITCH, 0),
        "converted_stages": Parameter(range(1, 5), 2),
        "sum_steps": Parameter(range(33), 0),
        "split_fill": Parameter(range(9), 0, compiled=False),
        "streaming_percent": Parameter(range(0, 401, 25), 100, compiled=False),
        "overlap": Parameter(_SWITCH, 1, compiled=False),
    }

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if reason := super()._refusal(problem, device):
            return reason
        if problem.latent and problem.kv_dtype != "same":
            return "hopper has no latent values in FP8"
        if problem.latent and round_up(problem.v_head_dim, 128) > round_up(problem.head_dim, 64):
            return "hopper reads latent values in whole pairs of panels, and the keys have too few"
        if problem.dtype == "fp32":
            return _fp32_refusal(problem) or too_many_rows(problem)
        return oversized_head(problem, *LATENT_DIMS) or too_many_rows(problem)

    def suits(self, problem: Problem) -> bool:
        if problem.dtype == "fp32":
            # The kernel that halves K and V pays only if many rows then read them.
            is_long = min(problem.q_len, problem.kv_len) >= _LEAST_GOOD_FP32_LENGTH
            return is_long and not problem.mask_has_blocks  # which only mma skips in fp32
        if not problem.ragged:
            # Up to one tile of rows leaves nothing to pipeline, and mma can split the keys.
            return problem.q_len > 64
        rows = problem.q_len * problem.heads // problem.kv_heads
        return rows > 32 and problem.page_size % _LEAST_GOOD_BOX_KEYS == 0

    def refitted(
        self,
        config: Config,
        tuned: Problem | None,
        problem: Problem,
        variant: Variant,
        device: Device,
    ) -> Config:
        return hopper_refit.refitted(self, config, tuned, problem, variant, device)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        shape = Shape(variant, config)
        broken = next((rule for holds, rule in _rules(shape) if not holds), None)
        return broken or warpgroups.overfull(
            config,
            device,
            shape.shared_bytes,
            shape.registers,
            max(config["nbatch_fa"], shape.output_columns),
            busy_producer=any(
                (variant.ragged, variant.fp8, config["skip_blocks"], shape.halves > 1)
            ),
        )

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        shape = Shape(variant, config)
        settings = _settings(problem, shape, device)
        attend = _main_launch(problem, shape, device, settings)
        if variant.ragged:
            return hopper_ragged.plan(attend, problem, shape, device)
        if config["skip_blocks"]:
            summary = mask_summary("tuner_hopper_mask_blocks", problem, device, _COUNTER_BYTES)
            bits_bytes = mask_bits_bytes(problem) if variant.mask == "bool" else 0
            return Plan((summary.launch, attend), summary.end_bytes + bits_bytes)
        return hopper_dense.plan(attend, settings, problem, shape)


def _fp32_refusal(problem: Problem) -> str | None:
    if problem.ragged or problem.latent or problem.variant().fp8:
        return "hopper has fp32 only for dense batches, with neither latent values nor FP8"
    keys = problem.batch * problem.kv_heads * 64 * hopper_dense.seen_blocks(problem, 64)
    columns = round_up(problem.head_dim, 64) + round_up(problem.v_head_dim, 64)
    # A broadcast K and V may take far less memory than their copy, so its size needs a limit.
    if keys * columns * FP32.bytes > _MOST_HALVED_BYTES:
        return f"its copy of K and V in fp32 would pass {_MOST_HALVED_BYTES >> 30} GiB"
    return oversized_head(problem, _WIDEST_FP32_HEAD)


def _rules(shape: Shape) -> Iterator[tuple[bool, str]]:
    """The rules that a config must keep: whether each holds, and the refusal if it does not."""
    variant, config = shape.variant, shape.config
    masked, count = variant.mask != "none", consumers(config)
    yield count > 0, "converters leave no consumer warpgroup"
    if config["take_turns"]:
        yield count > 1, "take_turns needs two consumer warpgroups"
    if config["cluster"] > 1:
        yield not (variant.ragged or config["skip_blocks"]), "a cluster cannot queue for tiles"
    if config["pack_heads"]:
        yield not (masked or config["staged_output"]), "pack_heads takes no mask or staged_output"
    if variant.dtype == "fp32":
        unused = [name for name in _NOT_IN_FP32 if config[name]]
        yield not unused and config["cluster"] == 1, f"fp32 has no {', '.join(unused) or 'cluster'}"
    if config["equal_runs"]:
        yield variant.ragged, "equal_runs is for ragged batches"
    if config["staged_mask"]:
        yield masked, "staged_mask needs a mask"
    if config["skip_blocks"]:
        yield masked, "skip_blocks needs a mask"
    if shape.wide:
        yield count == 2, "heads above 256 need two consumer warpgroups"
        yield not config["staged_output"], "heads above 256 have no staged_output"
    if config["share_scores"]:
        yield (
            shape.wide and not config["take_turns"],
            "share_scores is for wide heads, with no turns",
        )
    if variant.latent:
        yield config["nstages"] > 1, "latent values need two stages"
    if variant.fp8:
        yield config["nbatch_fa"] % 32 == 0, "FP8 is converted 32 keys at a time"
    else:
        yield not config["converters"], "converters are for FP8"
    if config["sum_steps"]:
        yield variant.fp8_query, "sum_steps is for FP8 products"


def _settings(problem: Problem, shape: Shape, device: Device) -> Settings:
    config, group = shape.config, problem.heads // problem.kv_heads
    box_keys = math.gcd(problem.page_size, config["nbatch_fa"] // config["cluster"])
    last = LastRound(0) if problem.ragged else hopper_dense.last_round(problem, shape, device)
    return Settings(section_heads(problem, shape, device), group, box_keys, last)


def _main_launch(problem: Problem, shape: Shape, device: Device, settings: Settings) -> Launch:
    config, clusters, last = shape.config, shape.resident_clusters(device), settings.last_round
    if not problem.ragged:
        clusters = min(clusters, last.whole_tiles + last.parts)
    keys = settings.box_keys
    boxes = {"query": shape.block_rows, "key": keys, "value": keys, "output": 16}
    return Launch(
        "tuner_hopper_forward",
        config["nthreads"],
        grid=(clusters * config["cluster"], 1, 1),
        shared_bytes=shape.shared_bytes,
        tensor_maps=tuple(TensorMap(name, rows, PANEL_BYTES) for name, rows in boxes.items()),
        integers=settings.integers,
        cluster=config["cluster"],
        overlap=bool(config["overlap"]),
    )


FAMILY = Hopper()
