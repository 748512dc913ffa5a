"""Which weights dropout keeps, as kernels/common/dropout.h decides it."""

import struct

from torch import Tensor

SEED = "dropout_seed"  # the name of its operand
_WORD = 2**32 - 1  # PyTorch has no unsigned arithmetic, so words are the low halves of int64


def kept(probability: float, seed: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """True for each weight that stays. `heads` count across the batch; the indices broadcast."""
    low, high = seed & _WORD, (seed >> 32) & _WORD
    of_rows = _mix(_mix(rows ^ high) + _mix(heads ^ low)) | 1
    of_keys = _mix(keys + (_mix(low) ^ high)) | 1
    return (of_rows * of_keys) & _WORD >= int(_as_fp32(probability) * 2**32)


def gain(probability: float) -> float:
    """What the kept weights are multiplied by."""
    return 1 / (1 - _as_fp32(probability))


def _as_fp32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = ((word ^ (word >> 16)) * 0x7FEB352D) & _WORD
    word = ((word ^ (word >> 15)) * 0x846CA68B) & _WORD
    return word ^ (word >> 16)
