"""Enough sets of inputs that a timed kernel never finds its data in the last-level cache."""

import functools

from tuner.backends.backend import Backend, Timer
from tuner.core.cost import tensor_bytes
from tuner.core.device import Device
from tuner.core.inputs import random_inputs
from tuner.core.problem import Problem, ceil_div
from tuner.jit.kernel import Attend

_CACHES_TO_FILL = 3  # a cache that is only just exceeded still serves a good share of the reads
_MAX_GPU_SETS = 256
_MAX_CPU_SETS = 4  # a model's activations do stay in a CPU's cache


def set_count(problem: Problem, device: Device) -> int:
    needed = ceil_div(_CACHES_TO_FILL * device.cache_bytes, tensor_bytes(problem))
    return max(1, min(needed, _MAX_CPU_SETS if device.vendor == "cpu" else _MAX_GPU_SETS))


class Rotation:
    def __init__(self, problem: Problem, backend: Backend, seed: int = 0) -> None:
        self.backend = backend
        count = set_count(problem, backend.device)
        self.sets = [random_inputs(problem, backend.torch_device, seed + n) for n in range(count)]

    def timer(self, attend: Attend, passes: int = 1) -> Timer:
        """Times `attend`, made for the first set. One repeat is `passes` calls on each set."""
        attend(*self.sets[0].tensors)
        calls = [functools.partial(attend, *inputs.tensors) for inputs in self.sets]
        return self.backend.timer(calls * passes)
