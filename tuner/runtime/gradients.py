"""Puts a call into autograd's graph, and serves its backward pass when that comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuner.jit.kernel import Kernel
from tuner.operations.forward import FORWARD
from tuner.operations.inputs import Inputs
from tuner.runtime import catalog, modes
from tuner.runtime.call import Call, Result, backward_problem
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.options import Options
from tuner.runtime.selection import select_backward
from tuner.runtime.signatures import read_signature
from tuner.runtime.tensors import is_plain

# Takes a `Saved`, and gives the gradients of query, key and value, and of the mask if it has one.
_Backward = Callable[..., list[Tensor]]
# Query, key, value, mask, output, log-sum-exp, and the gradients of the last two.
Saved = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor | None]
_FURTHER = ("output", "lse", "output_gradient", "lse_gradient")


def gradients(saved: Saved, options: Options, mask_gradient: bool) -> list[Tensor]:
    """The backward pass of a call whose tensors are folded to four dimensions.

    It reads the tensors' layouts anew, since a hook may have stored and restored them in another.
    """
    try:
        described = read_signature(*saved)
    except (BufferError, RuntimeError):
        described = None  # a tensor is not dense
    signature = described and ("backward", described, options, mask_gradient)
    if (route := catalog.routes.get(signature)) is None:
        route, lasting = _route(saved, options, mask_gradient)
        if lasting and signature:
            catalog.remember(signature, route)
    return route(*saved)


@dataclass(frozen=True)
class Differentiable:
    """A route for four-dimensional tensors, made of one for each pass."""

    forward: Callable[..., Any]  # gives the output and the log-sum-exp
    options: Options
    backward: Callable[[Saved, Options, bool], list[Tensor]] = gradients

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        output, lse = _Attention.apply(query, key, value, mask, self)
        return (output, lse) if self.options.return_lse else output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.passes = arguments
        output, lse = ctx.passes.forward(*tensors)
        ctx.save_for_backward(*tensors, output, lse)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, *of_results: Any) -> tuple[Tensor | None, ...]:
        (*tensors, output, lse), (d_output, d_lse) = ctx.saved_tensors, of_results
        d_output = torch.zeros_like(output) if d_output is None else d_output
        saved: Any = (*tensors, output, lse, d_output, d_lse)
        # No kernel has a derivative of its own, which `create_graph` asks for.
        backward = _recomputed if torch.is_grad_enabled() else ctx.passes.backward
        found = backward(saved, ctx.passes.options, ctx.needs_input_grad[3])
        return tuple(found[n] if needed else None for n, needed in enumerate(ctx.needs_input_grad))


def _route(saved: Saved, options: Options, mask_gradient: bool) -> tuple[_Backward, bool]:
    """With whether equal calls may reuse it."""

    def by_operators(*saved: Any) -> list[Tensor]:
        return _recomputed(saved, options, mask_gradient)

    if modes.transforming() or not all(tensor is None or is_plain(tensor) for tensor in saved):
        return by_operators, False
    call = Call.parse(*saved[:4], options._replace(enable_gqa=True))
    inputs = call.inputs()
    problem = backward_problem(inputs, mask_gradient)
    selection = select_backward(call, inputs, problem)
    if not isinstance(selection.server, Kernel):
        return by_operators, selection.lasting
    further = dict(zip(_FURTHER, saved[4:], strict=True))
    backward = replace(inputs, problem=problem, further=further)
    return _kernel_route(selection.server, backward), True


def _kernel_route(kernel: Kernel, inputs: Inputs) -> _Backward:
    problem, scale, names = inputs.problem, inputs.scale, tuple(inputs.named)

    def conformed(tensors: Sequence[Tensor | None]) -> Inputs:
        given = Inputs.from_named(problem, dict(zip(names, tensors, strict=True)), scale)
        return kernel.conform(given if scale > 0 else FORWARD.with_positive_scale(given))

    first = conformed(inputs.tensors)
    binding = kernel.bind(first)
    if all(ours is given for ours, given in zip(first.tensors, inputs.tensors, strict=True)):
        return binding.all_results

    def copying(*tensors: Tensor | None) -> list[Tensor]:
        d_query, *others = binding.unpadded(binding.all_results(*conformed(tensors).tensors))
        # Under a scale of 0 or less the kernel saw the query times the scale's sign.
        return [d_query if scale > 0 else d_query * (-1 if scale else 0), *others]

    return copying


def _recomputed(saved: Any, options: Options, mask_gradient: bool) -> list[Tensor]:
    """By PyTorch's unfused operators, which hold all the scores but have every derivative."""
    query, key, value, mask, _, _, d_output, d_lse = saved
    create_graph = torch.is_grad_enabled()

    def leaf(tensor: Tensor) -> Tensor:
        # A view keeps the gradients apart where one tensor is both the key and the value.
        return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

    with torch.enable_grad(), modes.without_autocast():
        leaves = [leaf(tensor) for tensor in (query, key, value, *[mask] * mask_gradient)]
        options = options._replace(enable_gqa=True, return_lse=True)
        call = Call(leaves[0], leaves[1], leaves[2], leaves[3] if mask_gradient else mask, options)
        count = 1 if d_lse is None else 2
        results, of_results = by_pytorch(call)[:count], (d_output, d_lse)[:count]
        return list(torch.autograd.grad(results, leaves, of_results, create_graph=create_graph))
