"""A loaded binary, and calling it on tensors."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner.backends.arguments import Arguments
from tuner.backends.backend import Backend
from tuner.backends.compiler import Binary
from tuner.backends.plan import Plan
from tuner.core.config import Config
from tuner.core.inputs import Inputs
from tuner.core.problem import Problem, Variant
from tuner.families.family import Family

ALIGNMENT_BYTES = 16

# Takes query, key, value and mask, and returns the output.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_modules: dict[tuple[torch.device, str], Any] = {}


class Kernel:
    """One config of a family, built for a variant and loaded on a device. It is not yet checked."""

    def __init__(
        self, backend: Backend, family: Family, variant: Variant, config: Config, binary: Binary
    ) -> None:
        self.backend = backend
        self.family = family
        self.variant = variant
        self.config = config
        self.binary = binary
        key = (backend.torch_device, binary.digest)
        if key not in _modules:
            _modules[key] = backend.load(binary.code)
        self.module = _modules[key]

    def plan(self, problem: Problem) -> Plan:
        return self.family.plan(problem, self.variant, self.config, self.backend.device)

    def bind(self, inputs: Inputs) -> "Binding":
        """Prepares calls on tensors shaped and strided like these, which `conform` has returned."""
        return Binding(self, inputs)

    def attend(self, inputs: Inputs) -> Attend:
        """A callable for tensors shaped, strided and aligned like these, whatever that is."""
        conformed = conform(inputs)
        binding = self.bind(conformed)
        return binding if conformed is inputs else functools.partial(_copy_first, binding, inputs)

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, for any inputs of this variant."""
        conformed = conform(inputs)
        lse = inputs.query.new_empty(inputs.query.shape[:3], dtype=torch.float32)
        output = self.bind(conformed)(*conformed.tensors, lse)
        return output[..., : inputs.problem.v_head_dim], lse


class Binding:
    """A kernel with everything settled but the tensors' addresses, so that a call is cheap."""

    def __init__(self, kernel: Kernel, inputs: Inputs) -> None:
        problem, query = inputs.problem, inputs.query
        width = kernel.variant.v_head_dim
        self.output_shape = (problem.batch, problem.heads, problem.q_len, width)
        # The output follows the query's layout.
        heads_inside = query.stride(1) < query.stride(2)
        inner = (width, problem.heads * width) if heads_inside else (problem.q_len * width, width)
        self.output_strides = (problem.heads * problem.q_len * width, *inner, 1)

        mask = (0, 0, 0, 0) if inputs.mask is None else _strides(inputs.mask)
        rows = [_strides(tensor)[:3] for tensor in (query, inputs.key, inputs.value)]
        arguments = Arguments(
            problem, inputs.scale, rows[0], rows[1], rows[2], self.output_strides[:3], mask
        )
        plan = kernel.plan(problem)
        self._launch = kernel.backend.prepare(kernel.module, plan, arguments)
        self._stream = kernel.backend.stream
        self._new_output = _allocator(
            query.device, self.output_shape, self.output_strides, query.dtype
        )
        self._new_workspace = None
        if plan.workspace_bytes:
            self._new_workspace = _allocator(
                query.device, (plan.workspace_bytes,), (1,), torch.uint8
            )

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        lse: Tensor | None = None,
        output: Tensor | None = None,
    ) -> Tensor:
        if output is None:
            output = self._new_output()
        workspace = self._new_workspace() if self._new_workspace else None
        self._launch(
            query.data_ptr(),
            key.data_ptr(),
            value.data_ptr(),
            output.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if workspace is None else workspace.data_ptr(),
            self._stream(),
        )
        return output


def conform(inputs: Inputs) -> Inputs:
    """The same call as args.h promises it to kernels; `inputs` itself if it already is so."""
    variant, query, scale = inputs.variant, inputs.query, inputs.scale
    if scale <= 0:
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    query = _aligned_rows(query, variant.head_dim)
    key = _aligned_rows(inputs.key, variant.head_dim)
    value = _aligned_rows(inputs.value, variant.v_head_dim)
    if query is inputs.query and key is inputs.key and value is inputs.value:
        return inputs
    return replace(inputs, query=query, key=key, value=value, scale=scale)


def _allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Allocates as Inductor's code does, past the dispatcher: 1.2 us where `new_empty` takes 3."""
    direct: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return functools.partial(direct._empty_strided_cpu, shape, strides, dtype)
    index, current, on_current = device.index, torch._C._cuda_getDevice, direct._empty_strided_cuda

    def allocate() -> Tensor:
        if current() == index:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def _aligned_rows(tensor: Tensor, width: int) -> Tensor:
    *outer, inner = _strides(tensor)
    common_bytes = math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.element_size())
    if tensor.shape[3] == width and inner == 1 and common_bytes % ALIGNMENT_BYTES == 0:
        return tensor
    batch, heads, length, _ = tensor.shape
    if tensor.stride(1) < tensor.stride(2):
        copy = tensor.new_zeros(batch, length, heads, width).transpose(1, 2)
    else:
        copy = tensor.new_zeros(batch, heads, length, width)
    copy[..., : tensor.shape[3]] = tensor
    return copy


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """PyTorch leaves any number as the stride of a dimension of size 1; kernels get 0."""
    (batch, heads, length, dim), (outer, head, row, inner) = tensor.shape, tensor.stride()
    return outer * (batch > 1), head * (heads > 1), row * (length > 1), inner * (dim > 1)


def _copy_first(
    binding: Binding, like: Inputs, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    conformed = conform(Inputs(like.problem, query, key, value, mask, like.scale))
    return binding(*conformed.tensors)[..., : like.problem.v_head_dim]
