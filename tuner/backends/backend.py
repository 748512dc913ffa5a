"""What the rest of the package needs of a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from tuner.backends.arguments import Arguments
from tuner.backends.plan import Launch, Plan
from tuner.core.device import Device
from tuner.core.timing import TimingMethod

# Takes a stream and then, for each of the arguments' `views`, a tensor, an address or None.
Launcher = Callable[..., None]
# Runs its calls so many times over, and returns the mean time of one call in microseconds.
Timer = Callable[[int], float]


class Backend(Protocol):
    device: Device
    torch_device: torch.device

    def load(self, code: bytes) -> Any:
        """A module, which stays loaded: a captured graph may refer to it for ever."""

    def prepare(self, module: Any, plan: Plan, arguments: Arguments) -> Launcher: ...

    def stream(self) -> int:
        """The handle of PyTorch's current stream."""

    def synchronize(self) -> None: ...

    def timer(self, calls: Sequence[Callable[[], object]], method: TimingMethod) -> Timer:
        """Times the calls in this order. Each must have run once already."""

    def resident_blocks(self, module: Any, launch: Launch) -> int | None:
        """How many blocks of this launch one multiprocessor holds."""

    def release_memory(self) -> None:
        """Gives back what timers held. All of them must have been dropped."""

    def free_bytes(self) -> int:
        """How much more this process can allocate."""
