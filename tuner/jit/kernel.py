"""A loaded binary, and calling it on tensors."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tuner.backends.arguments import Arguments, View
from tuner.backends.backend import Backend
from tuner.backends.compiler import Binary
from tuner.backends.launcher import allocating, allocating_all
from tuner.backends.plan import Plan
from tuner.core.config import Config
from tuner.core.dtypes import DType
from tuner.core.problem import Problem, Variant
from tuner.families.family import Family
from tuner.operations.inputs import Inputs, conform, kernel_strides, packed, torch_dtype
from tuner.operations.operands import Layout, Operand
from tuner.operations.operation import present

# Takes the tensors of an `Inputs`, and returns the first result.
Attend = Callable[..., Tensor]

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
        self.written = written_operands(family, variant)
        key = (backend.torch_device, binary.digest)
        if key not in _modules:
            _modules[key] = backend.load(binary.code)
        self.module = _modules[key]

    @property
    def digest(self) -> str | None:
        """Of all the code that a call runs; None where that cannot be known."""
        return self.binary.digest

    def plan(self, problem: Problem) -> Plan:
        return self.family.plan(problem, self.variant, self.config, self.backend.device)

    def conform(self, inputs: Inputs) -> Inputs:
        """The same call as this kernel needs it; `inputs` itself if it already is so."""
        return packed(conform(inputs)) if self.family.contiguous else conform(inputs)

    def bind(self, inputs: Inputs) -> "Binding":
        """Prepares calls on tensors shaped and strided like these, which `conform` has returned."""
        return Binding(self, inputs)

    def attend(self, inputs: Inputs) -> Attend:
        """A callable for tensors shaped, strided and aligned like these, whatever that is."""
        conformed = self.conform(inputs)
        binding = self.bind(conformed)
        if conformed is inputs:
            return binding.first_result

        def copy_first(*read: Tensor | None) -> Tensor:
            result = binding.first_result(*self.conform(inputs.with_tensors(*read)).tensors)
            return binding.unpadded([result])[0]

        return copy_first

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        """Every result, for any inputs of this variant."""
        conformed = self.conform(inputs)
        binding = self.bind(conformed)
        return binding.unpadded(binding.all_results(*conformed.tensors))


class Binding:
    """A kernel with everything settled but the tensors' addresses, so that a call is cheap."""

    def __init__(self, kernel: Kernel, inputs: Inputs) -> None:
        problem, query, plan = inputs.problem, inputs.query, kernel.plan(inputs.problem)
        heads_inside = query.stride(1) < query.stride(2)  # results follow the query's layout
        self.written = {
            operand: new_view(operand, problem, element.bytes, heads_inside)
            for operand, element in kernel.written.items()
        }
        views = {
            name: None if t is None else View(t.shape, kernel_strides(t), t.element_size())
            for name, t in inputs.named.items()
        }
        views |= {operand.name: view for operand, view in self.written.items()}
        arguments = Arguments(
            kernel.family.operation.arguments, problem, inputs.scale, views | {"workspace": None}
        )
        self._problem, self._stream = problem, kernel.backend.stream
        self._launch = kernel.backend.prepare(kernel.module, plan, arguments)

        new_results = [
            _allocator(query.device, view.sizes, view.strides, torch_dtype(kernel.written[operand]))
            for operand, view in self.written.items()
        ]
        self._new_workspace: Callable[[], Tensor] | None = None
        if size := plan.workspace_bytes:
            self._new_workspace = _allocator(query.device, (size,), (1,), torch.uint8)
        pairs = zip(self.written, new_results, strict=True)
        needed = [None if operand.optional else new for operand, new in pairs]
        # Takes the tensors that are read. Optional results are not computed.
        self.first_result: Attend = allocating(
            self._launch, self._stream, [*needed, self._new_workspace]
        )
        self.all_results: Callable[..., list[Tensor]] = allocating_all(
            self._launch, self._stream, [*new_results, self._new_workspace]
        )

    def launch(self, *tensors: Tensor | None) -> None:
        """Takes the inputs and then a tensor for each of `written`; None for an unwanted one."""
        self._launch(self._stream(), *tensors, self._new_workspace and self._new_workspace())

    def unpadded(self, results: Iterable[Tensor]) -> list[Tensor]:
        """Views of the first results without the columns that round a row up."""
        widths = (operand.sizes(self._problem)[-1] for operand in self.written)
        return [result[..., :width] for result, width in zip(results, widths, strict=False)]


def written_operands(family: Family, variant: Variant) -> dict[Operand, DType]:
    written = present(family.operation.written, variant)
    return {o: element for o, element in written if family.writes_lse or o.name != "lse"}


def new_view(operand: Operand, problem: Problem, element_bytes: int, heads_inside: bool) -> View:
    sizes = operand.padded_sizes(problem)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if heads_inside and operand.layout is Layout.ROWS:
        strides[1:3] = sizes[3], sizes[1] * sizes[3]
    if operand.layout is Layout.MASK:
        strides = [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
    return View(sizes, tuple(strides), element_bytes)


def _allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    return functools.partial(allocator(device), shape, strides, dtype)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """It takes sizes, strides and a dtype.

    It allocates as Inductor's code does, past the dispatcher: 1.2 us where `new_empty` takes 3.
    """
    direct: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return direct._empty_strided_cpu
    index, current, on_current = device.index, torch._C._cuda_getDevice, direct._empty_strided_cuda
    if torch.cuda.device_count() == 1:  # which is then always the current one
        return on_current

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if current() == index:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate
