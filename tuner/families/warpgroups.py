"""What Hopper's two families share: a producer warpgroup beside consumers, in a persistent grid.

It mirrors kernels/hopper/warpgroups.h.
"""

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.families.family import Family
from tuner.families.limits import RESERVED_SHARED_BYTES, too_much_shared

PANEL_BYTES = 128
_PRODUCT_REGISTERS = 28  # beside one product's sums, among those that a thread starts with


class WarpgroupFamily(Family):
    """A family whose kernels need wgmma, which only sm_90 has."""

    def target(self, device: Device) -> str:
        return "sm_90a"

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        return None if device.matrix_units == "wgmma" else "hopper needs an sm_90 GPU"


def consumers(config: Config) -> int:
    return config["nthreads"] // 128 - 1 - _background_groups(config)


def _background_groups(config: Config) -> int:
    return config.get("background_rows", 0) + config.get("converters", 0)


def overfull(
    config: Config,
    device: Device,
    shared_bytes: int,
    registers: int,
    widest_product: int,
    busy_producer: bool = False,
) -> str | None:
    """Why a block does not fit, if each of its consumer threads needs `registers`."""
    resident = device.multiprocessor_shared_bytes // config["occupancy"] - RESERVED_SHARED_BYTES
    if reason := too_much_shared(shared_bytes, min(device.shared_bytes, resident)):
        return reason
    at_start = 65536 // (config["occupancy"] * config["nthreads"]) // 8 * 8
    producer, background = (32, 32) if busy_producer else (24, 40)
    others = producer + _background_groups(config) * background
    pooled = at_start * config["nthreads"] // 128 - others
    if registers > (available := min(240, pooled // consumers(config) // 8 * 8)):
        return f"it needs {registers} of a thread's {available} registers"
    if widest_product // 2 + _PRODUCT_REGISTERS >= at_start:
        return (
            f"a product of {widest_product} columns needs more registers than a thread starts with"
        )
    return None
