"""One family on one device, called as an application would call it."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

import torch
from torch import Tensor

from tuner.backends import open_backend
from tuner.core.problem import Problem
from tuner.families import built_in
from tuner.jit.build import Builder
from tuner.operations.inputs import TORCH_DTYPES
from tuner.runtime.dispatch import attention, explain

Result = tuple[Tensor, Tensor]  # the output and the log-sum-exp
# Takes a result, or only its output, and then the arguments of `attention`. Raises AssertionError.
Judge = Callable[..., None]

# Every variant that the contract compiles: dtype, head_dim, v_head_dim, mask and softcap.
VARIANTS = (
    ("fp16", 128, 128, "none", None),
    ("fp16", 64, 64, "bool", None),
    ("fp16", 64, 64, "bias", None),
    ("bf16", 64, 64, "none", None),
    ("bf16", 64, 64, "bias", None),
    ("bf16", 36, 20, "bool", 5.0),
    ("bf16", 256, 256, "bias_fp32", 5.0),
    ("fp32", 64, 64, "bias", None),
)


class NotServed(Exception):
    """The family does not claim to serve this dtype or head size on this device."""


def require(holds: bool | Tensor, otherwise: str) -> None:
    """An `assert` that `python -O` does not remove."""
    if not holds:
        raise AssertionError(otherwise)


def normal(
    *sizes: int, dtype: torch.dtype = torch.float32, device: Any = "cpu", seed: int = 0
) -> Tensor:
    """Drawn on the CPU, so that every card gets the same numbers."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(sizes, generator=generator).to(device, dtype)


def qkv(
    batch: int = 2,
    heads: int = 4,
    q_len: int = 19,
    kv_len: int | None = None,
    head_dim: int = 64,
    *,
    kv_heads: int | None = None,
    v_head_dim: int | None = None,
    **place: Any,
) -> list[Tensor]:
    """Transposed views of [batch, length, heads, dim], as most models pass them."""
    keys = (batch, kv_len or q_len, kv_heads or heads)
    shapes = ((batch, q_len, heads, head_dim), (*keys, head_dim), (*keys, v_head_dim or head_dim))
    return [normal(*shape, seed=n, **place).transpose(1, 2) for n, shape in enumerate(shapes)]


class Served:
    """Calls one family through `tuner.attention`, and makes sure that nothing else stands in."""

    def __init__(self, family_name: str, device_name: str, judge: Judge) -> None:
        self.family = built_in(family_name)
        self.backend = open_backend(device_name)
        self.device = self.backend.torch_device
        self.judge = judge
        self.config: dict[str, object] = {}  # of the latest call

    def require_served(
        self, dtype: str = "fp16", head_dim: int = 128, v_head_dim: int | None = None
    ) -> None:
        problem = Problem(1, 1, 64, head_dim, v_head_dim=v_head_dim or head_dim, dtype=dtype)
        if refusal := self.family.refusal(problem, self.backend.device):
            raise NotServed(refusal)

    def compile_on_all_cores(self) -> None:
        """This only saves time. A build that fails here fails again in the call that needs it."""
        facts, sources = self.backend.device, []
        for dtype, head_dim, v_head_dim, mask, softcap in VARIANTS:
            for q_len in (1, 40, 100, 150, 300):
                problem = Problem(
                    *(2, 2, q_len, head_dim, 2, q_len, v_head_dim),
                    dtype=dtype,
                    mask=mask.removesuffix("_fp32"),
                    softcap=softcap,
                )
                if not self.family.refusal(problem, facts):
                    variant = problem.variant(fp32_bias=mask == "bias_fp32")
                    defaults = self.family.starts(problem, variant, facts)[:1]
                    sources += [self.family.source(variant, c, facts) for c in defaults]
        with Builder() as builder:
            wait([builder.submit(source) for source in sources])

    def qkv(
        self,
        *sizes: int,
        dtype: str = "fp16",
        head_dim: int = 128,
        v_head_dim: int | None = None,
        kv_heads: int | None = None,
    ) -> list[Tensor]:
        """Raises NotServed if the family has no kernel for such tensors."""
        self.require_served(dtype, head_dim, v_head_dim)
        more: dict[str, Any] = {
            "head_dim": head_dim,
            "v_head_dim": v_head_dim,
            "kv_heads": kv_heads,
        }
        return qkv(*sizes, dtype=TORCH_DTYPES[dtype], device=self.device, **more)

    def __call__(self, *tensors: Any, **options: Any) -> Result:
        options |= {"kernel": self.family.name, "return_lse": True}
        explanation = explain(*tensors, **options)
        self.config = explanation.config
        require(explanation.kernel == self.family.name, explanation.reason)
        return attention(*tensors, **options)

    def check(self, *tensors: Any, **options: Any) -> Result:
        result = self(*tensors, **options)
        self.judge(result, *tensors, **options)
        return result
