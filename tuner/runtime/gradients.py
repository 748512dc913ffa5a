"""Puts a call into autograd's graph, and serves its backward pass when that comes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from tuner.jit.kernel import Kernel
from tuner.operations.forward import FORWARD
from tuner.operations.inputs import Inputs
from tuner.runtime import catalog, modes
from tuner.runtime.call import Call, Result, backward_problem
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.options import Options
from tuner.runtime.selection import select_backward
from tuner.runtime.signatures import read_own_signature
from tuner.runtime.tensors import as_leaf, is_plain

# Takes a `Saved`, and gives the gradients of query, key and value, and of the mask if it has one.
_Backward = Callable[..., list[Tensor]]
# The tensors of `_USUAL` and of `_OF_RESULTS`, and then the call's further ones.
Saved = tuple[Any, ...]
_Names = tuple[str, ...]  # of a call's further tensors
_AnyBackward = Callable[[Saved, Options, _Names, bool], list[Tensor]]  # as `gradients`
_USUAL = ("query", "key", "value", "mask")
_OF_RESULTS = ("output", "lse", "output_gradient", "lse_gradient")


def further_of(saved: Saved, names: _Names) -> dict[str, Tensor]:
    return dict(zip(names, saved[8:], strict=True))


def gradients(
    saved: Saved, options: Options, names: _Names, mask_gradient: bool, compiled: bool = False
) -> list[Tensor]:
    """The backward pass of a call whose tensors are folded to four dimensions.

    It reads the tensors' layouts anew, since a hook may have stored and restored them in another.
    """
    try:
        described = read_own_signature(*saved)
    except (BufferError, RuntimeError, ValueError):
        described = None  # a tensor is not dense, or there are too many
    signature = described and ("backward", described, options, names, mask_gradient, compiled)
    if (route := catalog.routes.get(signature)) is None:
        route, reusable = _route(saved, options, names, mask_gradient, compiled)
        if reusable and signature:
            catalog.routes.remember(signature, route)
    return route(*saved)


@dataclass(frozen=True, slots=True)
class _Passes:
    forward: Callable[..., Sequence[Tensor]]
    backward: _AnyBackward
    options: Options
    names: _Names
    saved_mask: Callable[[Any], Tensor] | None


def differentiable(
    forward: Callable[..., Any],
    options: Options,
    names: _Names,
    backward: _AnyBackward = gradients,
    mask: Tensor | None = None,
) -> Callable[..., Result]:
    """A route for four-dimensional tensors. `forward` gives the output and the log-sum-exp.

    `mask` is laid out like those of the calls to come, if they may need a copy.
    """
    saved_mask = None if mask is None else _mask_saver(mask)
    route = partial(_apply, _Passes(forward, backward, options, names, saved_mask))
    if options.return_lse or not names:
        return route
    return lambda *tensors: route(*tensors)[0]


def _mask_saver(like: Tensor) -> Callable[[Tensor], Tensor]:
    """PyTorch saves its own conversion of a boolean mask, so a program may refill the original.

    Its math back end saves no mask at all, so any may come from inference mode.
    """
    sizes, strides = like.shape, like.stride()
    stored = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]

    def unexpanded_copy(mask: Tensor) -> Tensor:
        return mask.as_strided(stored, strides).clone().expand(sizes)

    copy = Tensor.clone if stored == list(sizes) else unexpanded_copy
    if like.dtype == torch.bool:
        return copy
    return lambda mask: copy(mask) if mask.is_inference() else mask


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: Tensor | None) -> Result:
        ctx.passes = passes
        output, lse = passes.forward(*tensors)
        if passes.saved_mask:
            tensors = (*tensors[:3], passes.saved_mask(tensors[3]), *tensors[4:])
        ctx.save_for_backward(output, lse, *tensors)
        # Each result costs autograd time. The sinks' second derivative goes through the lse.
        if not (passes.options.return_lse or passes.names):
            return output
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, d_output: Any, d_lse: Any = None) -> tuple[Tensor | None, ...]:
        (output, lse, query, key, value, mask, *further), passes = ctx.saved_tensors, ctx.passes
        d_output = torch.zeros_like(output) if d_output is None else d_output
        saved = (query, key, value, mask, output, lse, d_output, d_lse, *further)
        options, names, needed = passes.options, passes.names, ctx.needs_input_grad
        # No kernel has a derivative of its own, which `create_graph` asks for.
        backward = _recomputed if is_grad_enabled() else passes.backward
        found = backward(saved, options, names, needed[4])
        # Autograd drops those of query, key and value that it does not need.
        of_all = [None, *found] if needed[4] else [None, *found, None]
        for name in names:
            is_needed = needed[len(of_all)]
            of_all.append(_of_further(saved, options, names, name) if is_needed else None)
        return tuple(of_all)


# `Function.apply` wraps this in Python that only function transforms need, and none gets here.
_apply: Callable[..., Any] = super(torch.autograd.Function, _Attention).apply
# The engine calls the node's `apply`, which would look for `backward` anew in Python each time.
_Attention._backward_cls.apply = _Attention.backward


def _of_further(saved: Saved, options: Options, names: _Names, name: str) -> Tensor:
    if formula := _FORMULAS.get(name):
        output, lse, d_output, d_lse = saved[4:8]
        return formula(output, lse, d_output, d_lse, further_of(saved, names)[name])
    return _by_autograd(saved, options, names, [name])[0]


def of_sinks(output: Tensor, lse: Tensor, d_output: Tensor, d_lse: Any, sinks: Tensor) -> Tensor:
    """A sink is a score whose value is 0, so each row gives minus its weight times delta."""
    delta = (d_output.float() * output).sum(-1)
    delta = delta if d_lse is None else delta - d_lse
    weights = (sinks.float()[:, None] - lse.masked_fill(lse.isneginf(), 0)).exp()
    return -(weights * delta).sum((0, 2)).to(sinks.dtype)


_FORMULAS = {"sinks": of_sinks}  # they need no scores, unlike autograd


def _route(
    saved: Saved, options: Options, names: _Names, mask_gradient: bool, compiled: bool
) -> tuple[_Backward, bool]:
    """With whether equal calls may reuse it."""

    def by_operators(*saved: Any) -> list[Tensor]:
        return _recomputed(saved, options, names, mask_gradient)

    if modes.transforming() or not all(tensor is None or is_plain(tensor) for tensor in saved):
        return by_operators, False
    query, key, value, mask = saved[:4]
    folded = options._replace(enable_gqa=True)
    call = Call.parse(query, key, value, mask, folded, **further_of(saved, names))
    inputs = call.inputs()
    problem = backward_problem(inputs, mask_gradient)
    selection = select_backward(replace(call, compiled=compiled), inputs, problem)
    if not isinstance(selection.server, Kernel):
        return by_operators, selection.reusable
    further = {**dict(zip(_OF_RESULTS, saved[4:8], strict=True)), **inputs.further}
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


def _recomputed(saved: Saved, options: Options, names: _Names, mask_gradient: bool) -> list[Tensor]:
    return _by_autograd(saved, options, names, _USUAL[: 3 + mask_gradient])


def _by_autograd(
    saved: Saved, options: Options, names: _Names, wanted: Sequence[str]
) -> list[Tensor]:
    """By PyTorch's unfused operators, which hold all the scores but have every derivative."""
    named = dict(zip(_USUAL, saved, strict=False)) | further_of(saved, names)
    of_results = [gradient for gradient in saved[6:8] if gradient is not None]
    create_graph = is_grad_enabled()

    with torch.enable_grad(), modes.without_autocast():
        leaves = {name: as_leaf(named[name]) for name in wanted}
        named |= leaves
        query, key, value, mask = map(named.pop, _USUAL)
        options = options._replace(enable_gqa=True, return_lse=True)
        results = by_pytorch(Call(query, key, value, mask, options, named))[: len(of_results)]
        inputs = list(leaves.values())
        return list(torch.autograd.grad(results, inputs, of_results, create_graph=create_graph))
