"""Reads all that a route depends on off some tensors and PyTorch's settings, as one key."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import get_num_threads
from torch._C import _get_deterministic_algorithms

from tuner.backends import launcher
from tuner.runtime import back_ends, modes
from tuner.runtime.tensors import PLAIN_TYPES

_OF_OUR_KERNELS: tuple[Any, ...] = (
    get_num_threads,
    _get_deterministic_algorithms,
    *modes.TRANSFORMS,
)
_SETTINGS = (*_OF_OUR_KERNELS, *back_ends.SETTINGS)

read_signature = launcher.signature_reader(PLAIN_TYPES, _SETTINGS)
# For a pass that none of PyTorch's back ends can serve, whichever of them are enabled.
read_own_signature = launcher.signature_reader(PLAIN_TYPES, _OF_OUR_KERNELS)


def bucket_reader(axes: Sequence[str]) -> Callable[..., bytes | None]:
    """Its key leaves out what a launch fills in. `backends/signature.h` explains the axes."""
    return launcher.bucket_reader(PLAIN_TYPES, _SETTINGS, axes)
