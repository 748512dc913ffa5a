"""A route serves every call of one signature. It holds none of the first call's tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.core.inputs import Inputs
from tuner.jit.kernel import ALIGNMENT_BYTES, Attend, Kernel, conform
from tuner.runtime import modes
from tuner.runtime.call import Call, Result
from tuner.runtime.errors import refusing_as_ours
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.tensors import is_plain

Route = Callable[[Tensor, Tensor, Tensor, Any], Result]  # query, key, value and mask

_by_pytorch = refusing_as_ours(by_pytorch)


def route_for(call: Call, inputs: Inputs | None, server: Kernel | Attend | None) -> Route:
    options = call.options
    if inputs is None or server is None:
        if any(map(_misleads_pytorch, call.tensors)):
            return lambda q, k, v, mask: _by_pytorch(
                Call(_sound(q), _sound(k), _sound(v), _sound(mask), options)
            )
        return lambda query, key, value, mask: _by_pytorch(Call(query, key, value, mask, options))
    route = (
        _kernel_route(server, inputs, options.return_lse) if isinstance(server, Kernel) else server
    )
    if not (inputs.query is call.query and inputs.key is call.key and inputs.value is call.value):
        return _folding(route, call)
    # Beside four-dimensional rows a mask only gains leading ones, and a kernel takes its address.
    if inputs.mask is None or inputs.mask is call.mask or isinstance(server, Kernel):
        return route
    mask_shape = inputs.mask.shape
    return lambda query, key, value, mask: route(query, key, value, mask.view(mask_shape))


def with_strides(route: Route, like: Call, strides: tuple[int, ...]) -> Route:
    """Wraps a route that returns only the output, and copies that if it is laid out otherwise."""
    rows = (*like.outer_shape, like.query.shape[-2])
    significant = operator.itemgetter(*(dim for dim, size in enumerate(rows) if size > 1), -1)
    wanted = significant(strides)

    def strided(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        output: Any = route(query, key, value, mask)
        if significant(output.stride()) == wanted:
            return output
        return output.new_empty_strided(output.shape, strides).copy_(output)

    return strided


def _kernel_route(kernel: Kernel, inputs: Inputs, return_lse: bool) -> Route:
    problem, scale = inputs.problem, inputs.scale
    conformed = conform(inputs)
    launch, copies = kernel.bind(conformed).__call__, conformed is not inputs
    if not (copies or return_lse):
        return launch
    lse_shape = (problem.batch, problem.heads, problem.q_len)
    padded = problem.v_head_dim != kernel.variant.v_head_dim

    def route(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        if copies:
            query, key, value, _ = conform(Inputs(problem, query, key, value, mask, scale)).tensors
        lse = query.new_empty(lse_shape, dtype=torch.float32) if return_lse else None
        output = launch(query, key, value, mask, lse)
        if padded:  # dense, so that the caller can view it
            output = output[..., : problem.v_head_dim].clone()
        return output if lse is None else (output, lse)

    return route


def _folding(route: Route, like: Call) -> Route:
    """Wraps a route that wants four dimensions and no broadcast."""
    options, rows = like.options, (*like.outer_shape, like.query.shape[-2])

    def folding(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        result = route(*Call(query, key, value, mask, options).folded())
        if isinstance(result, Tensor):
            return result.view(*rows, -1)
        return result[0].view(*rows, -1), result[1].view(rows)

    return folding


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
