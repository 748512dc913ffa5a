"""Dilated attention: short segments see every token, and long ones every second or fourth.

    python examples/dilated_attention.py

Each (segment length, dilation rate) is one call on strided views, and `merge_states` joins them.
As in LongNet, a key that several of them show to a query counts once for each.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import tuner

Patterns = Sequence[tuple[int, int]]  # (segment length, dilation rate)


def dilated_attention(
    query: Tensor, key: Tensor, value: Tensor, patterns: Patterns, is_causal: bool = False
) -> Tensor:
    """Takes and returns [batch, length, heads, dim]. Every segment length divides the length."""
    outputs, lses = [], []
    for segment, rate in patterns:
        views = (_dilated(tensor, segment, rate) for tensor in (query, key, value))
        part, part_lse = tuner.attention(*views, is_causal=is_causal, return_lse=True)
        # The rows that this pattern steps over have seen no key in it.
        outputs.append(query.new_zeros(*query.shape[:3], value.shape[3]))
        lses.append(torch.full(query.shape[:3], -math.inf, device=query.device))
        _dilated(outputs[-1], segment, rate).copy_(part)
        _dilated(lses[-1], segment, rate).copy_(part_lse)
    return tuner.merge_states(outputs, lses)[0]


def _dilated(tensor: Tensor, segment: int, rate: int) -> Tensor:
    """A view [batch, segments, heads, segment / rate, ...] of [batch, length, heads, ...]."""
    return tensor.unflatten(1, (-1, segment))[:, :, ::rate].transpose(2, 3)


def dense_reference(
    query: Tensor, key: Tensor, value: Tensor, patterns: Patterns, is_causal: bool = False
) -> Tensor:
    """The same in float64, with a mask of length x length."""
    place = torch.arange(query.shape[1], device=query.device)
    shown = torch.zeros(len(place), len(place), dtype=torch.float64, device=query.device)
    for segment, rate in patterns:
        kept = place % segment % rate == 0
        shown += (place[:, None] // segment == place // segment) & kept[:, None] & kept
    bias = (shown.tril() if is_causal else shown).log()
    heads_first = (tensor.double().transpose(1, 2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, bias).transpose(1, 2)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    query, key, value = torch.randn(3, 2, 1024, 4, 64, device=device)
    patterns = [(64, 1), (256, 2), (1024, 4)]
    output = dilated_attention(query, key, value, patterns, is_causal=True)
    error = (output - dense_reference(query, key, value, patterns, is_causal=True)).abs().max()
    print(f"largest difference from dense masked attention: {error:.1e}")


if __name__ == "__main__":
    main()
