"""`attention` and `explain`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from tuner.runtime import catalog
from tuner.runtime.call import Call
from tuner.runtime.compiled import traced
from tuner.runtime.modes import any_autocast, autocast, without_autocast
from tuner.runtime.options import Options, Window, without_causal_bias
from tuner.runtime.selection import Explanation, select
from tuner.runtime.serving import serve

_new_tuple = tuple.__new__  # a named tuple's own constructor would slow a warm call


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: Window | None = None,
    softcap: float | Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
    sinks: Tensor | None = None,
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
        sinks: [heads], one more score for each head. It is not scaled, its value is 0, and it is
            part of the log-sum-exp.
    """
    given = (dropout_p, is_causal, scale, enable_gqa, align, window, softcap, return_lse, kernel)
    further = None if sinks is None else {"sinks": sinks}
    if is_compiling():
        return traced(query, key, value, attn_mask, Options(*given), **further or {})
    options = _new_tuple(Options, given)
    if any_autocast():
        attn_mask, options = without_causal_bias(attn_mask, options)
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
        with without_autocast():
            return serve(query, key, value, attn_mask, options, False, further)
    return serve(query, key, value, attn_mask, options, False, further)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window: Window | None = None,
    softcap: float | Tensor | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
    sinks: Tensor | None = None,
) -> Explanation:
    """What would serve this call of `attention`: `.kernel`, `.config`, `.source`, `.reason`.

    If the call needs gradients, `.backward` has the same four for its backward pass.
    It loads that kernel, because only one that has passed its check may serve.
    """
    catalog.refresh()
    options = Options(
        dropout_p, is_causal, scale, enable_gqa, align, window, softcap, return_lse, kernel
    )
    attn_mask, options = without_causal_bias(attn_mask, options)
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    further = {} if sinks is None else {"sinks": sinks}
    with without_autocast():
        call = Call.parse(query, key, value, attn_mask, options, **further)
        return select(call, None if call.refusal() else call.inputs()).explanation()
