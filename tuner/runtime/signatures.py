"""Reads all that a route depends on off some tensors and PyTorch's settings, as one key."""

from torch import get_num_threads

from tuner.backends.launcher import signature_reader
from tuner.runtime import back_ends, modes
from tuner.runtime.tensors import PLAIN_TYPES

read_signature = signature_reader(
    PLAIN_TYPES, (get_num_threads, *modes.TRANSFORMS, *back_ends.SETTINGS)
)
