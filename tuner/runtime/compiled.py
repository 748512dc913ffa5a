"""Under `torch.compile` a call is one opaque operator, which picks its kernel when it runs."""

import torch
from torch import Tensor

from tuner.runtime import modes
from tuner.runtime.call import Call, Options, Result, without_causal_bias
from tuner.runtime.fallback import by_pytorch

# `torch.library.custom_op` would import dynamo at the first call, which takes a second.
_LIBRARY = torch.library.Library("attention_tuner", "DEF")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, "
    "bool enable_gqa, str align, SymInt? left, SymInt? right, float? softcap, bool return_lse, "
    "str? kernel) -> (Tensor, Tensor)",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


def traced(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> Result:
    mask, options = without_causal_bias(mask, options)
    query, key, value, mask = modes.autocast(query, key, value, mask)
    call = Call.parse(query, key, value, mask, options)
    if options.dropout_p or call.nested or modes.needs_gradient(call.tensors) or modes.mapping():
        with torch.autocast(query.device.type, enabled=False):
            return by_pytorch(call)
    output, lse = torch.ops.attention_tuner.attention(
        *(query, key, value, mask, options.is_causal, options.scale, options.enable_gqa),
        *(options.align, *(options.window or (None, None)), options.softcap),
        *(options.return_lse, options.kernel),
    )
    return (output, lse) if options.return_lse else output


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    align: str,
    left: int | None,
    right: int | None,
    softcap: float | None,
    return_lse: bool,
    kernel: str | None,
) -> tuple[Tensor, Tensor]:
    from tuner.runtime.dispatch import serve

    options = (0.0, is_causal, scale, enable_gqa, align, (left, right), softcap, return_lse, kernel)
    with modes.without_autocast():
        result = serve(query, key, value, mask, options)
    output, lse = result if return_lse else (result, query.new_empty(0, dtype=torch.float32))
    # The compiler has planned on the strides that `_describe` promised, whoever served.
    if not _heads_inside(query, output.ndim):
        return output.contiguous(), lse.contiguous()
    return output.transpose(1, 2).contiguous().transpose(1, 2), lse.contiguous()


def _describe(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: object
) -> tuple[Tensor, Tensor]:
    _, _, enable_gqa, *_, return_lse, _ = options
    outer = Call(query, key, value, mask, Options(enable_gqa=bool(enable_gqa))).outer_shape
    q_len, width = query.shape[-2], value.shape[-1]
    if _heads_inside(query, len(outer) + 2):
        output = query.new_empty(outer[0], q_len, outer[1], width).transpose(1, 2)
    else:
        output = query.new_empty(*outer, q_len, width)
    if not return_lse:
        return output, query.new_empty(0, dtype=torch.float32)
    dtype = torch.promote_types(query.dtype, torch.float32)
    return output, query.new_empty(*outer, q_len, dtype=dtype)


def _heads_inside(query: Tensor, output_rank: int) -> bool:
    return query.ndim == output_rank == 4 and query.stride(1) < query.stride(2)


_LIBRARY.impl("attention", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("attention", _describe, "Meta")
