"""How much of K and V may count on staying in L2. Schedules take that many heads at a time."""

from tuner.core.device import Device
from tuner.core.problem import Problem, Variant


def cached_heads(problem: Problem, variant: Variant, device: Device) -> int:
    """For `mma` and `simt`: the KV heads that fit in half of the cache, and at least one."""
    head_bytes = problem.kv_len * (variant.head_dim + variant.v_head_dim) * variant.kv_element.bytes
    return max(1, device.cache_bytes // 2 // head_bytes)


def cached_keys(problem: Problem, device: Device) -> int:
    """For `hopper`: the keys that fit in a third of the cache, with their values."""
    key_bytes = problem.variant().kv_element.bytes * (problem.head_dim + problem.v_head_dim)
    return device.cache_bytes // 3 // key_bytes
