"""Serves calls on real tensors. A warm call is one dictionary look-up and one launch."""

from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled

from tuner.backends.launcher import signature_reader
from tuner.core.problem import Problem
from tuner.runtime import back_ends, catalog, modes, pytorch, tally
from tuner.runtime.call import Call, Result
from tuner.runtime.catalog import routes
from tuner.runtime.options import Options, without_causal_bias
from tuner.runtime.routes import Route, route_for, with_strides
from tuner.runtime.selection import select
from tuner.runtime.tensors import PLAIN_TYPES

_read_signature = signature_reader(
    PLAIN_TYPES, (get_num_threads, *modes.TRANSFORMS, *back_ends.SETTINGS)
)


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: tuple[Any, ...],
    pytorch_layout: bool = False,
) -> Any:
    """Autocast must be off. `options` has the values of an `Options`.

    With `pytorch_layout` the output has the strides that PyTorch's attention would give it.
    """
    try:
        if modes.function_mode():  # it would be shown each attribute that is read, at 2 us apiece
            with modes.without_function_modes():
                described = _read_signature(query, key, value, mask, options)
        else:
            described = _read_signature(query, key, value, mask, options)
        # All that a route depends on.
        signature: object = described and (
            described,
            is_grad_enabled() and _any_requires_grad(query, key, value, mask),
            options,
            pytorch_layout,
        )
        route = routes.get(signature)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        signature = route = None  # a tensor is not dense, or an option cannot be hashed
    if route is None:
        return _first_call(query, key, value, mask, Options(*options), pytorch_layout, signature)
    return route(query, key, value, mask)


def _any_requires_grad(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    rows = query.requires_grad or key.requires_grad or value.requires_grad
    return rows or (mask is not None and mask.requires_grad)


def _first_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    options: Options,
    pytorch_layout: bool,
    signature: object,
) -> Result:
    # A route is kept under values that cannot change, so other options are turned into those.
    constant = options.constant
    unbiased, settled = without_causal_bias(mask, options if constant else options.validated())
    if settled is not options and not settled.tensors:
        return serve(query, key, value, unbiased, settled.values(), pytorch_layout)
    call = Call.parse(query, key, value, unbiased, settled)
    inputs = None if call.refusal() else call.inputs()
    selection = select(call, inputs)
    route = route_for(call, inputs, selection.server)
    if pytorch_layout and inputs:
        route = with_strides(route, call, pytorch.output_strides(call))
    if tally.active and inputs:
        route = _counting(route, inputs.problem)
    if selection.lasting and constant and signature is not None:
        catalog.remember(signature, route)
    return route(query, key, value, unbiased)


def _counting(route: Route, problem: Problem) -> Route:
    def counting(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        tally.count(problem)
        return route(query, key, value, mask)

    return counting
