"""Serves both passes of ragged calls on real tensors. A bucket of sizes shares one route."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad

from tuner.backends import open_backend
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import Inputs
from tuner.runtime import modes, tally
from tuner.runtime.catalog import bucket_routes
from tuner.runtime.errors import refusing_as_ours
from tuner.runtime.explanation import Selection
from tuner.runtime.gradients import of_sinks
from tuner.runtime.modes import function_mode
from tuner.runtime.options import Options
from tuner.runtime.ragged import flash, launching
from tuner.runtime.ragged.call import RaggedCall, Results, Tensors
from tuner.runtime.ragged.counting import counting
from tuner.runtime.ragged.fallback import by_operators, gradients_by_operators
from tuner.runtime.ragged.launching import Route
from tuner.runtime.ragged.sizes import tuned_in_bucket
from tuner.runtime.selection import select_pass
from tuner.runtime.signatures import bucket_reader

# Patterns of axes, as backends/signature.h reads them. t counts the queries, k the keys or the
# pages, and b the sequences. The tables that are not listed are [batch, heads].
_AXES = {"query": "t", "key": "k", "value": "k", "query_offsets": "B", "key_offsets": "B"}
_AXES |= {"key_counts": "b", "page_table": "b*", "sinks": "", "dropout_seed": ""}
_OF_TENSORS = [_AXES.get(name, "b.") for name in Tensors._fields]
_read_forward = bucket_reader([*_OF_TENSORS, "t"])
_read_backward = bucket_reader([*_OF_TENSORS, "t", ".t", "t", ".t"])
_UNREADABLE = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)
_ROWS = Tensors._fields[:3]
_by_operators = refusing_as_ours(by_operators)


def serve(
    tensors: tuple[Any, ...],
    out: Any,
    max_q: Any,
    max_k: Any,
    options: Options,
    defers: bool = False,
) -> Any:
    """Takes the values of a `Tensors`. Autocast must be off.

    With `defers` it returns None where PyTorch's kernel would serve, and the caller runs that.
    """
    try:
        if function_mode():  # it would be shown each attribute that is read
            with modes.without_function_modes():
                described = _read_forward(*tensors, out, max_q, max_k, options)
        else:
            described = _read_forward(*tensors, out, max_q, max_k, options)
        learns = is_grad_enabled() and _any_requires_grad(*tensors, out)
        signature: object = described and (described, learns, options, defers)
        route = bucket_routes.get(signature)
    except _UNREADABLE:
        signature = route = None  # a tensor is not dense, or an option cannot be hashed
    if route is not None:
        return route(tensors, out, max_q, max_k)
    call = RaggedCall.parse(Tensors(*tensors), max_q, max_k, options, out)
    is_settled = options.constant and type(max_q) is int and type(max_k) is int
    if not is_settled and not call.options.tensors:  # a route is kept under plain values
        return serve(tensors, out, int(call.max_q), int(call.max_k), call.options, defers)
    route, reusable = _forward_route(call, out, defers)
    if reusable and signature:
        bucket_routes.remember(signature, route)
    return route(tensors, out, call.max_q, call.max_k)


def serve_backward(
    tensors: tuple[Any, ...],
    results: Results,
    max_q: int,
    max_k: int,
    options: Options,
    defers: bool = False,
) -> Any:
    """The gradients of query, key and value, for a call that `serve` has taken."""
    try:
        described = _read_backward(*tensors, *results, max_q, max_k, options)
    except _UNREADABLE:
        described = None
    signature = described and ("backward", described, options, defers)
    if (route := bucket_routes.get(signature)) is None:
        call = RaggedCall(Tensors(*tensors), max_q, max_k, options.validated(), results)
        route, reusable = _backward_route(call, defers)
        if reusable and signature:
            bucket_routes.remember(signature, route)
    return route(tensors, results, max_q, max_k)


def select(call: RaggedCall, backward: bool = False) -> Selection:
    """For the call's own pass, or for the `backward` one that will follow it."""
    if call.refusal():
        return select_pass(call, None, None)
    query = call.tensors.query
    if backward:  # the choice asks only which of these there are
        call = replace(call, results=Results(query, query, query, None))
    # The choice must not depend on which of the bucket's calls comes first.
    problem = tuned_in_bucket(call.problem, open_backend(str(query.device)).device) or call.bucket
    forward = replace(problem, operation="forward") if call.results else problem
    return select_pass(call, Inputs(forward, *call.tensors[:3], None, float(call.scale)), problem)


def all_gradients(
    call: RaggedCall, needed: Sequence[bool], of_rows: Callable[..., list[Tensor]] = serve_backward
) -> list[Tensor | None]:
    """One for each of a backward call's tensors, or None where it is not needed."""
    assert call.results
    wanted = [name for name, is_needed in zip(Tensors._fields, needed, strict=False) if is_needed]
    found: dict[str, Tensor] = {}
    # No kernel has a derivative of its own, which `create_graph` asks for.
    if not is_grad_enabled() and set(wanted) & set(_ROWS):
        arguments = (call.tensors, call.results, call.max_q, call.max_k, call.options)
        found |= zip(_ROWS, of_rows(*arguments), strict=True)
    if "sinks" in wanted:
        found["sinks"] = _of_sinks(call.results, call.tensors)
    if others := [name for name in wanted if name not in found]:
        found |= zip(others, gradients_by_operators(call, others), strict=True)
    return [found[name] if name in wanted else None for name in Tensors._fields]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, ctx.others = arguments[:-3], arguments[-3:]
        output, lse = serve(tensors, None, *ctx.others)
        ctx.save_for_backward(*tensors, output, lse)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, d_output: Any, d_lse: Any) -> tuple[Tensor | None, ...]:
        call = backward_call(ctx.saved_tensors, d_output, d_lse, *ctx.others)
        return *all_gradients(call, ctx.needs_input_grad), None, None, None


def backward_call(
    saved: Sequence[Any], d_output: Any, d_lse: Any, max_q: int, max_k: int, options: Options
) -> RaggedCall:
    """`saved` are the values of a `Tensors`, the output and the log-sum-exp."""
    *tensors, output, lse = saved
    d_output = torch.zeros_like(output) if d_output is None else d_output
    results = Results(output, lse, d_output, d_lse)
    return RaggedCall(Tensors(*tensors), max_q, max_k, options, results)


def _of_sinks(results: Results, tensors: Tensors) -> Tensor:
    output, lse, d_output, d_lse = results
    idle = lse.isneginf()  # the gradient of such a row may hold anything
    d_output = d_output.transpose(0, 1).masked_fill(idle[..., None], 0)
    d_lse = None if d_lse is None else d_lse.masked_fill(idle, 0)[None]
    return of_sinks(output.transpose(0, 1)[None], lse[None], d_output[None], d_lse, tensors.sinks)


def _forward_route(call: RaggedCall, out: Tensor | None, defers: bool) -> tuple[Route, bool]:
    """With whether the rest of the bucket may reuse it."""
    options = call.options
    if call.needs_gradient and not call.refusal():
        select(call, backward=True)  # now, so that a graph can capture that pass
        return _differentiable(options), True
    selection = select(call)
    if isinstance(selection.server, Kernel):
        route = launching.forward_route(selection.server, call, out)
    elif defers and selection.server:
        route = _left_to_caller
    else:
        compute = flash.forward if selection.server else _unfused

        def route(tensors: tuple[Any, ...], _out: None, max_q: int, max_k: int) -> Any:
            return compute(RaggedCall(Tensors(*tensors), max_q, max_k, options))

        route = route if out is None else launching.into_out(route)
    return counting(route, call, selection) if tally.is_counting() else route, selection.reusable


def _backward_route(call: RaggedCall, defers: bool) -> tuple[Route, bool]:
    selection, options = select(call), call.options
    if isinstance(selection.server, Kernel):
        route = launching.backward_route(selection.server, call)
    elif defers and selection.server:
        route = _left_to_caller
    else:

        def route(tensors: tuple[Any, ...], results: Results, max_q: int, max_k: int) -> Any:
            similar = RaggedCall(Tensors(*tensors), max_q, max_k, options, results)
            if selection.server:
                return flash.backward(similar)
            return gradients_by_operators(similar, _ROWS)

    return counting(route, call, selection) if tally.is_counting() else route, selection.reusable


def _differentiable(options: Options) -> Route:
    with_lse = options._replace(return_lse=True)

    def route(tensors: tuple[Any, ...], _out: None, max_q: int, max_k: int) -> Any:
        both = _Attention.apply(*tensors, max_q, max_k, with_lse)
        return both if options.return_lse else both[0]

    return route


def _unfused(call: RaggedCall) -> Any:
    both = _by_operators(call)
    return both if call.options.return_lse else both[0]


def _left_to_caller(*_arguments: Any) -> None:
    return None
