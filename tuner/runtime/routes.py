"""A route serves every call of one signature. It holds none of the first call's tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.families.user import UserKernel
from tuner.jit.kernel import Kernel
from tuner.operations.forward import FORWARD
from tuner.operations.inputs import ALIGNMENT_BYTES, Inputs
from tuner.operations.operands import Layout
from tuner.runtime import modes
from tuner.runtime.call import Call, Result
from tuner.runtime.dropout import draw_seed
from tuner.runtime.errors import refusing_as_ours
from tuner.runtime.explanation import Selection
from tuner.runtime.fallback import by_pytorch, composite_kernel
from tuner.runtime.gradients import differentiable
from tuner.runtime.options import Options
from tuner.runtime.tensors import is_plain

Route = Callable[..., Result]  # takes query, key, value, mask and any further tensors

_CONTIGUOUS = {operand.name for operand in FORWARD.read if operand.layout is Layout.CONTIGUOUS}
_by_pytorch = refusing_as_ours(by_pytorch)


def route_for(call: Call, inputs: Inputs | None, selection: Selection) -> Route:
    options, server = call.options, selection.server
    if inputs is None or server is None:
        similar = _calls_like(call)
        if any(map(_misleads_pytorch, call.tensors)):
            return lambda *tensors: _by_pytorch(similar(*map(_sound, tensors)))
        return lambda *tensors: _by_pytorch(similar(*tensors))
    return_lse = options.return_lse or selection.differentiates
    route: Route = (
        _kernel_route(server, inputs, return_lse) if isinstance(server, Kernel) else server
    )
    if selection.differentiates:
        route = differentiable(route, options, tuple(inputs.further), mask=inputs.mask)
    elif return_lse:
        route = _as_tuple(route)
    if call.lacks_seed:
        route = _seeding(route, call.query.device)
    if not (inputs.query is call.query and inputs.key is call.key and inputs.value is call.value):
        return folding(route, call)
    # Beside four-dimensional rows a mask only gains leading ones, and our kernels take its address.
    built_in = isinstance(server, Kernel) and not isinstance(server.family, UserKernel)
    if (
        inputs.mask is None
        or inputs.mask is call.mask
        or (built_in and not selection.differentiates)
    ):
        return route
    mask_shape = inputs.mask.shape
    return lambda q, k, v, mask, *further: route(q, k, v, mask.view(mask_shape), *further)


def unpatched(options: Options) -> Route:
    """What PyTorch's attention would do with its own arguments if `patch` were off."""
    usual, keywords = options[:2], {"scale": options.scale, "enable_gqa": options.enable_gqa}
    return lambda *tensors: composite_kernel(*tensors, *usual, **keywords)


def with_strides(route: Route, like: Call, strides: tuple[int, ...]) -> Route:
    """Wraps a route that returns only the output, and copies that if it is laid out otherwise."""
    rows = (*like.outer_shape, like.query.shape[-2])
    significant = operator.itemgetter(*(dim for dim, size in enumerate(rows) if size > 1), -1)
    wanted = significant(strides)

    def strided(*tensors: Tensor | None) -> Result:
        output: Any = route(*tensors)
        if significant(output.stride()) == wanted:
            return output
        return output.new_empty_strided(output.shape, strides).copy_(output)

    return strided


def _calls_like(call: Call) -> Callable[..., Call]:
    options, names = call.options, tuple(call.further)

    def similar(query: Tensor, key: Tensor, value: Tensor, mask: Any, *further: Tensor) -> Call:
        return Call(query, key, value, mask, options, dict(zip(names, further, strict=True)))

    return similar


def _seeding(route: Route, device: torch.device) -> Route:
    return lambda *tensors: route(*tensors, draw_seed(device))


def _as_tuple(route: Callable[..., Any]) -> Route:
    return lambda *tensors: tuple(route(*tensors))


def _kernel_route(kernel: Kernel, inputs: Inputs, return_lse: bool) -> Callable[..., Any]:
    """With `return_lse` it gives a sequence of the two results."""
    problem, scale, names = inputs.problem, inputs.scale, tuple(inputs.named)
    conformed = kernel.conform(inputs)
    binding, copies = kernel.bind(conformed), conformed is not inputs
    copied = {name for name, tensor in conformed.named.items() if tensor is not inputs.named[name]}
    if copied and conformed.further.keys() <= _CONTIGUOUS and copied <= _CONTIGUOUS:
        return _casting_further(_kernel_route(kernel, conformed, return_lse), conformed)
    if not (copies or return_lse):
        return binding.first_result
    padded = problem.v_head_dim != kernel.variant.v_head_dim
    if not (copies or padded):
        return binding.all_results

    def route(*tensors: Tensor | None) -> Result:
        if copies:
            named = dict(zip(names, tensors, strict=True))
            tensors = kernel.conform(Inputs.from_named(problem, named, scale)).tensors
        output, *lse = (
            binding.all_results(*tensors) if return_lse else [binding.first_result(*tensors)]
        )
        if padded:  # dense, so that the caller can view it
            output = output[..., : problem.v_head_dim].clone()
        return (output, lse[0]) if return_lse else output

    return route


def _casting_further(route: Route, conformed: Inputs) -> Route:
    """A model has its sinks in 16 bits, and conforming every tensor would slow each step."""
    dtypes = [tensor.dtype for tensor in conformed.further.values()]

    def casting(query: Tensor, key: Tensor, value: Tensor, mask: Any, *further: Tensor) -> Result:
        cast = [t.to(dtype).contiguous() for t, dtype in zip(further, dtypes, strict=True)]
        return route(query, key, value, mask, *cast)

    return casting


def folding(route: Route, like: Call) -> Route:
    """Wraps a route that wants four dimensions and no broadcast."""
    options, rows = like.options, (*like.outer_shape, like.query.shape[-2])

    def folded(query: Tensor, key: Tensor, value: Tensor, mask: Any, *further: Tensor) -> Result:
        result = route(*Call(query, key, value, mask, options).folded(), *further)
        if isinstance(result, Tensor):
            return result.view(*rows, -1)
        return result[0].view(*rows, -1), result[1].view(rows)

    return folded


def _misleads_pytorch(tensor: Tensor) -> bool:
    """Its fused kernels return garbage for lazy zeros, and fault on a misaligned GPU address."""
    if tensor._is_zerotensor():
        return True
    on_gpu = tensor.is_cuda and is_plain(tensor) and not modes.transforming()
    return on_gpu and tensor.data_ptr() % ALIGNMENT_BYTES != 0


def _sound(tensor: Any) -> Any:
    if tensor is None or not _misleads_pytorch(tensor):
        return tensor
    return torch.empty_like(tensor).copy_(tensor)
