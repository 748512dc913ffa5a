"""`attention` and `explain`. A warm call is one dictionary look-up and one launch."""

from dataclasses import replace
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled
from torch.compiler import is_compiling

from tuner.backends.launcher import signature_reader
from tuner.core.problem import Problem
from tuner.runtime import catalog, tally
from tuner.runtime.call import Call, Options, Result, Window, without_causal_bias
from tuner.runtime.catalog import routes
from tuner.runtime.compiled import traced
from tuner.runtime.modes import any_autocast, autocast, transforming, without_autocast
from tuner.runtime.routes import Route, route_for
from tuner.runtime.selection import Explanation, select

_tensor_signature = signature_reader(Tensor.__dlpack_c_exchange_api__)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: Window | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, by the fastest kernel known.

    Args:
        align: where the diagonal of `is_causal` and `window` lies. With "top_left" query i meets
            key i; with "bottom_right" the last query meets the last key, as decoding needs.
        window: (left, right), how many keys a query sees on each side of the diagonal; None is
            no bound.
        softcap: c, to turn each scaled score into c * tanh(score / c) before the mask.
        return_lse: return (output, log-sum-exp), the second in fp32 and [batch, heads, q_len].
        kernel: a family's name, "own" for the best of ours, or "torch".
    """
    options = (dropout_p, is_causal, scale, enable_gqa, align, window, softcap, return_lse, kernel)
    if is_compiling():
        return traced(query, key, value, attn_mask, Options(*options))
    if any_autocast():
        attn_mask, settled = without_causal_bias(attn_mask, Options(*options))
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
        with without_autocast():
            return serve(query, key, value, attn_mask, settled.values())
    return serve(query, key, value, attn_mask, options)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: Window | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
) -> Explanation:
    """What would serve this call of `attention`: `.kernel`, `.config`, `.source`, `.reason`.

    It loads that kernel, because only one that has passed its check may serve.
    """
    catalog.refresh()
    options = (dropout_p, is_causal, scale, enable_gqa, align, window, softcap, return_lse, kernel)
    attn_mask, settled = without_causal_bias(attn_mask, Options(*options))
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    with without_autocast():
        call = Call.parse(query, key, value, attn_mask, settled)
        return select(call, None if call.obstacle() else call.inputs()).explanation()


def serve(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: tuple[Any, ...]
) -> Any:
    """Serves real tensors, with autocast off. `options` has the values of an `Options`."""
    try:
        # All that a route depends on.
        signature: object = (
            _tensor_signature(query, key, value, mask),
            is_grad_enabled() and _any_requires_grad(query, key, value, mask),
            options,
            transforming(),
            get_num_threads(),
        )
        route = routes.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # not dense tensors, or a list as the window
        signature = route = None
    if route is None:
        return _first_call(query, key, value, mask, Options(*options), signature)
    return route(query, key, value, mask)


def _any_requires_grad(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    rows = query.requires_grad or key.requires_grad or value.requires_grad
    return rows or (mask is not None and mask.requires_grad)


def _first_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Options, signature: object
) -> Result:
    unbiased, settled = without_causal_bias(mask, options)
    if isinstance(options.window, list):
        settled = replace(settled, window=tuple(options.window))
    if settled is not options:
        return serve(query, key, value, unbiased, settled.values())
    call = Call.parse(query, key, value, mask, options)
    inputs = None if call.obstacle() else call.inputs()
    selection = select(call, inputs)
    route = route_for(call, inputs, selection.server)
    if tally.active and inputs:
        route = _counting(route, inputs.problem)
    # A tensor that stands for a number can change while its signature stays.
    constant = not any(isinstance(option, Tensor) for option in options.values())
    if selection.lasting and constant and signature is not None:
        catalog.remember(signature, route)
    return route(query, key, value, mask)


def _counting(route: Route, problem: Problem) -> Route:
    def counting(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Result:
        tally.count(problem)
        return route(query, key, value, mask)

    return counting
