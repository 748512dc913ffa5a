"""The tensors of one attention call, and random ones for a problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tuner.core.dtypes import DTYPES
from tuner.core.problem import Problem, Variant

TORCH_DTYPES = {name: getattr(torch, dtype.torch_name) for name, dtype in DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Inputs:
    """Tensors indexed [batch, heads, length, dim]. The mask has four dimensions, or is None."""

    problem: Problem
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float

    @property
    def variant(self) -> Variant:
        return self.problem.variant(self.mask is not None and self.mask.dtype == torch.float32)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.query, self.key, self.value, self.mask


def random_inputs(
    problem: Problem, device: torch.device | str, seed: int = 0, fp32_bias: bool = False
) -> Inputs:
    """Unit-normal inputs in the problem's layout. PyTorch's own generator is left untouched."""
    generator = torch.Generator(device).manual_seed(seed)
    dtype = TORCH_DTYPES[problem.dtype]

    def normal(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device, generator=generator)

    def rows(heads: int, length: int, dim: int) -> Tensor:
        if problem.layout == "bhld":
            return normal(problem.batch, heads, length, dim)
        return normal(problem.batch, length, heads, dim).transpose(1, 2)

    query = rows(problem.heads, problem.q_len, problem.head_dim)
    key = rows(problem.kv_heads, problem.kv_len, problem.head_dim)
    value = rows(problem.kv_heads, problem.kv_len, problem.v_head_dim)
    mask = None
    if problem.mask == "bias":
        mask = normal(*problem.mask_sizes, dtype=torch.float32 if fp32_bias else dtype)
    elif problem.mask == "bool":
        mask = torch.empty(problem.mask_sizes, dtype=torch.bool, device=device)
        mask.bernoulli_(0.8, generator=generator)
    return Inputs(problem, query, key, value, mask, problem.head_dim**-0.5)
