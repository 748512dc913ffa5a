"""Any call in PyTorch's own operators, so with gradients, dropout, tracing and every dtype."""

import math
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.operations import dropout
from tuner.operations.forward import DESCALES
from tuner.runtime import fp8, modes
from tuner.runtime.call import Call, Result, head_count
from tuner.runtime.options import Options

MAX_GRID = 65535  # PyTorch's GPU kernels put batches and heads on grid axes that end here
_CHUNK_SCORES = 2**24  # bounds the memory of one step, whatever the lengths
_MIN_CHUNK_ROWS = 16
# Of a padded ragged batch, [batch, 3]: each entry's number, and those of its first row and key.
ORIGINS = "dropout_origins"
# The further tensors that `_unfused_rows` applies.
_KNOWN_FURTHER = ("sinks", "slopes", *DESCALES, dropout.SEED, ORIGINS)
OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_PUBLIC = torch._C._nn.scaled_dot_product_attention

intercepted = False  # whether PyTorch's public function leads back to us


def original(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any, **keywords: Any
) -> Tensor:
    """PyTorch's attention, also while `patch` stands in for it."""
    leads_back = not torch.compiler.is_compiling() and intercepted
    if leads_back and modes.is_ordinary(query, key, value, mask):
        return composite_kernel(query, key, value, mask, *options, **keywords)
    return _PUBLIC(query, key, value, mask, *options, **keywords)


def composite_kernel(*arguments: Any, **keywords: Any) -> Tensor:
    """The kernel that PyTorch itself registers for the operator, which picks a back end."""
    return OPERATOR._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def one_call(call: Call, grouped: bool) -> Callable[..., Tensor] | None:
    """PyTorch's attention with this call's options, or None if its arguments cannot state them."""
    options = call.options
    if not _pytorch_copes(call) or _needs_own_mask(call):
        return None
    first, last = _band(call) if not call.nested else _nested_band(options)
    causal = last is not None
    if first is not None or (causal and (last != 0 or call.mask is not None)):
        return None
    dropout_p, scale = options.dropout_p, options.scale

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return original(query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)

    return attend


def by_pytorch(call: Call) -> Result:
    if foreign := [name for name in call.further if name not in _KNOWN_FURTHER]:
        raise UsageError(f"only our own kernels take {foreign[0]}, and none serves this call")
    if fp8.is_fp8(call.key):
        return _widened(call)
    if isinstance(scale := call.options.scale, Tensor) and _pytorch_copes(call):
        return _with_scaled_query(call, scale)
    if (attend := one_call(call, _is_grouped(call))) is not None:
        return attend(call.query, call.key, call.value, call.mask)
    if call.nested:
        raise UsageError("nested tensors take only the arguments that PyTorch's attention has")
    q_len, kv_len = call.query.shape[-2], call.key.shape[-2]
    plain = _pytorch_copes(call)
    step = _masked_rows if plain else _unfused_rows
    if modes.building_graph():  # a loop would tie the graph to one length
        output, lse = step(call, 0, q_len)
    else:
        held = call.mask.shape[:-2] if plain and call.mask is not None else ()
        row_scores = kv_len * math.prod(held if plain else call.outer_shape)
        rows = max(_MIN_CHUNK_ROWS, _CHUNK_SCORES // max(row_scores, 1))
        parts = [step(call, at, min(at + rows, q_len)) for at in range(0, max(q_len, 1), rows)]
        output = torch.cat([part[0] for part in parts], -2)
        lse = None if plain else torch.cat([part[1] for part in parts], -1)
    return (output, lse) if call.options.return_lse else output


def _widened(call: Call) -> Result:
    """In fp32, since the product of an FP8 value and its descale would round in 16 bits."""
    dtype, further = fp8.output_dtype(call.query), dict(call.further)
    wide, outer = torch.promote_types(dtype, torch.float32), call.outer_shape
    *batches, heads = outer or (1,)
    kv_heads = max(head_count(call.key), head_count(call.value))
    tensors = [rows.to(wide) for rows in (call.query, call.key, call.value)]
    for place, name in enumerate(DESCALES):
        if (descale := further.pop(name, None)) is not None:
            group = heads // kv_heads if place == 0 else 1
            factors = descale.expand(math.prod(batches), kv_heads)[..., None].expand(-1, -1, group)
            shape = (*batches, kv_heads * group, 1, 1) if outer else (1, 1)
            tensors[place] = tensors[place] * factors.reshape(shape)
    mask = call.mask
    mask = mask.to(wide) if mask is not None and mask.is_floating_point() else mask
    result = by_pytorch(Call(tensors[0], tensors[1], tensors[2], mask, call.options, further))
    return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1])


def _with_scaled_query(call: Call, scale: Tensor) -> Tensor:
    """PyTorch's attention takes only a number. In 16 bits the product would round or overflow."""
    wide = torch.promote_types(call.query.dtype, torch.float32)
    query, key, value, mask = call.query, call.key, call.value, call.mask
    mask = mask.to(wide) if mask is not None and mask.is_floating_point() else mask
    options = call.options._replace(scale=1.0)
    output = by_pytorch(Call(query.to(wide) * scale, key.to(wide), value.to(wide), mask, options))
    return cast(Tensor, output).to(query.dtype)


def _is_grouped(call: Call) -> bool:
    if not call.options.enable_gqa:
        return False
    # The older ONNX exporter refuses the flag even where it changes nothing.
    return not modes.exporting_onnx() or not _has_equal_heads(call)


def _has_equal_heads(call: Call) -> bool:
    return bool(call.query.shape[:-2] == call.key.shape[:-2] == call.value.shape[:-2])


def _needs_own_mask(call: Call) -> bool:
    """True where an exported graph would otherwise be wrong for some of its inputs."""
    if call.nested or torch.compiler.is_dynamo_compiling():
        return False
    # ONNX's translation does not give 0 for a row that sees no key, and TorchScript's tracer does
    # not notice that the diagonal depends on the lengths.
    masked = call.mask is not None and modes.exporting_onnx()
    return masked or (call.options.align == "bottom_right" and torch.jit.is_tracing())


def _pytorch_copes(call: Call) -> bool:
    """False for calls that PyTorch's attention has no argument for, or would fail on."""
    mask, query = call.mask, call.query
    if call.options.softcap is not None or call.options.return_lse or call.further:
        return False
    if fp8.is_fp8(call.key):
        return False
    if call.nested:
        return True
    if call.needs_float64 or (mask is not None and mask.ndim < 2):
        return False
    if modes.exporting_onnx():  # no other form has a translation in both exporters
        return query.ndim == 4 and _has_equal_heads(call)
    if not query.is_cuda:
        return True
    if query.ndim == 4 and max(query.shape[0], query.shape[1]) > MAX_GRID:
        return False
    if mask is None:
        return True
    return mask.dtype in (torch.bool, query.dtype) and mask.shape[-1] == call.key.shape[-2]


def _band(call: Call) -> tuple[int | None, int | None]:
    """Query i sees key j if first <= j - i <= last. None stands for a side that hides nothing."""
    options, q_len, kv_len = call.options, call.query.shape[-2], call.key.shape[-2]
    left, right = options.window or (None, None)
    right = 0 if options.is_causal else right
    diagonal = kv_len - q_len if options.align == "bottom_right" else 0
    if options.align == "bottom_right" and not torch.jit.is_tracing() and q_len == 1:
        right = None
    return None if left is None else diagonal - left, None if right is None else diagonal + right


def _nested_band(options: Options) -> tuple[int | None, int | None]:
    foreign = options.window is not None or options.align != "top_left"
    return 0 if foreign else None, 0 if options.is_causal else None


def _bias_rows(call: Call, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """The mask and the band of some query rows, as one term to add to the scores."""
    device, mask = call.query.device, call.mask
    first, last = _band(call)
    rows = torch.arange(start, stop, device=device)[:, None]
    keys = torch.arange(call.key.shape[-2], device=device)
    visible = keys >= (torch.zeros_like(rows) if first is None else rows + first)
    visible = visible if last is None else visible & (keys <= rows + last)
    if mask is not None and mask.ndim >= 2 and mask.shape[-2] != 1:
        mask = mask[..., start:stop, :]
    if mask is not None and mask.dtype != torch.bool:
        return torch.where(visible, mask, -math.inf).to(dtype)
    zero = torch.zeros((), dtype=dtype, device=device)
    return torch.where(visible if mask is None else visible & mask, zero, -math.inf)


def _masked_rows(call: Call, start: int, stop: int) -> tuple[Tensor, Any]:
    options, query = call.options, call.query[..., start:stop, :]
    like = query if call.mask is None or call.mask.dtype == torch.bool else call.mask
    bias = _bias_rows(call, start, stop, like.dtype)
    blind = (bias == -math.inf).all(-1, keepdim=True)
    output = original(
        *(query, call.key, call.value, bias.masked_fill(blind, 0), options.dropout_p),
        scale=options.scale,
        enable_gqa=_is_grouped(call),
    )
    return output.masked_fill(blind, 0), None


def _unfused_rows(call: Call, start: int, stop: int) -> tuple[Tensor, Any]:
    options, lse_dtype = call.options, torch.promote_types(call.query.dtype, torch.float32)
    dtype = torch.float64 if call.needs_float64 else lse_dtype
    query = call.query[..., start:stop, :].to(dtype)
    scores = _product(query, call.key.to(dtype).transpose(-2, -1), options.enable_gqa) * call.scale
    if (cap := options.softcap) is not None:
        # On a GPU PyTorch multiplies by a number's reciprocal, which is infinite for a subnormal.
        scores = cap * torch.tanh(scores / (cap + sys.float_info.min))
    scores = scores + _bias_rows(call, start, stop, dtype)
    if (slopes := call.further.get("slopes")) is not None:
        scores = scores - _alibi_rows(call, slopes.to(dtype), start, stop)
    if (sinks := call.further.get("sinks")) is not None:
        scores = scores.expand(*call.outer_shape, -1, -1)
        column = sinks.to(dtype).reshape(*call.outer_shape[-1:], 1, 1)
        scores = torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)
    # A row that sees no key gets finite scores first, or its gradient would be NaN.
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    if sinks is not None:
        weights = weights[..., :-1]
    if options.dropout_p:
        weights = _dropped(call, weights, start)
    output = _product(weights, call.value.to(dtype), options.enable_gqa).to(call.query.dtype)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return output, lse.to(lse_dtype).expand(output.shape[:-1])


def _alibi_rows(call: Call, slopes: Tensor, start: int, stop: int) -> Tensor:
    """Each head's slope times a key's distance from the bottom-right diagonal."""
    q_len, kv_len, outer = call.query.shape[-2], call.key.shape[-2], call.outer_shape
    own_keys = torch.arange(start, stop, device=slopes.device)[:, None] + kv_len - q_len
    distances = (torch.arange(kv_len, device=slopes.device) - own_keys).abs()
    *batches, heads = outer or (1,)
    return slopes.expand(math.prod(batches), heads).reshape(*outer, 1, 1) * distances


def _dropped(call: Call, weights: Tensor, start: int) -> Tensor:
    """With a seed the mask is that of our kernels, and otherwise PyTorch's."""
    probability, outer = call.options.dropout_p, call.outer_shape
    if (seed := call.further.get(dropout.SEED)) is None:
        return torch.nn.functional.dropout(weights, probability)
    counts = (math.prod(outer), *weights.shape[-2:])
    heads, rows, keys = (torch.arange(count, device=weights.device) for count in counts)
    heads, rows = heads.view(*outer, 1, 1), start + rows[:, None]
    if (origins := call.further.get(ORIGINS)) is not None:
        entry, first_row, first_key = origins.T[..., None, None, None]
        heads, rows, keys = heads[:1] + entry * outer[1], rows + first_row, keys + first_key
    kept = dropout.kept(probability, seed, heads, rows, keys)
    return weights.where(kept, 0) * dropout.gain(probability)


def _product(rows: Tensor, shared: Tensor, grouped: bool) -> Tensor:
    """`rows @ shared`, where a group of heads of `rows` may meet one head of `shared`."""
    if not grouped or rows.shape[-3] == shared.shape[-3]:
        return rows @ shared
    heads, kv_heads, length = rows.shape[-3], shared.shape[-3], rows.shape[-2]
    stacked = rows.reshape(*rows.shape[:-3], kv_heads, heads // kv_heads * length, rows.shape[-1])
    product = stacked @ shared
    return product.reshape(*product.shape[:-3], heads, length, product.shape[-1])
