"""The error that FP8 costs, as the table of docs/fp8.md.

    python scripts/fp8_error.py

It computes attention in float64 on the CPU, and rounds only what each row of the table names. A
tensor has one descale, which takes its largest value to that of the type.
"""

import torch
from torch import Tensor

HEADS, ROWS, KEYS, HEAD_DIM = 4, 128, 8192, 128
SPREADS = (1, 4)  # the standard deviation of the scores
E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
# The types of Q, of K and V, and of the probabilities.
CALLS = {
    "bf16": (BF16, BF16, BF16),
    "e4m3 cache": (BF16, E4M3, BF16),
    "e5m2 cache": (BF16, E5M2, BF16),
    "e4m3 Q, K and V, widened": (E4M3, E4M3, BF16),
    "e4m3 Q, K and V, with FP8 products": (E4M3, E4M3, E4M3),
}


def stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    descale = 1 if dtype == BF16 else values.abs().max() / torch.finfo(dtype).max
    return (values / descale).to(dtype).double() * descale


def attention(query: Tensor, key: Tensor, value: Tensor, weight_type: torch.dtype) -> Tensor:
    scores = query @ key.mT / HEAD_DIM**0.5
    # The gain lifts small probabilities into FP8's range, as in the check's yardstick.
    weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
    return weights.to(weight_type).double() @ value / weights.sum(-1, keepdim=True)


def relative_error(spread: float, *types: torch.dtype) -> float:
    """The error's root mean square over the output's."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(HEADS, length, HEAD_DIM, dtype=torch.float64, generator=generator)
        for length in (ROWS, KEYS, KEYS)
    )
    query *= spread
    query_type, cache_type, weight_type = types
    exact = attention(query, key, value, torch.float64)
    tensors = stored(query, query_type), stored(key, cache_type), stored(value, cache_type)
    output = stored(attention(*tensors, weight_type), BF16)
    return float((output - exact).norm() / exact.norm())


def main() -> None:
    print("| call |", " | ".join(f"scores of spread {spread}" for spread in SPREADS), "|")
    print("|---|" + "--:|" * len(SPREADS))
    for name, types in CALLS.items():
        errors = (f"{relative_error(spread, *types):.1%}" for spread in SPREADS)
        print(f"| {name} |", " | ".join(errors), "|")


if __name__ == "__main__":
    main()
