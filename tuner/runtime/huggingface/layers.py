"""The attention function that a model's layers call."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves
from transformers.utils import output_capturing

from tuner.runtime.dispatch import attention
from tuner.runtime.huggingface import batching
from tuner.runtime.huggingface.masks import (
    LazyMask,
    Pattern,
    pattern_of,
    sees_all_without_mask,
    with_offsets,
)
from tuner.runtime.huggingface.models import (
    ModelRefused,
    eager_function,
    eager_keywords,
    knows_other_attention,
    padding_is_read,
)

# Models pass every keyword of theirs on to their layers. These do not bear on attention.
_WITHOUT_EFFECT = frozenset(
    {
        # What the mask and the positions say already.
        *("sliding_window", "position_ids", "cache_position", "seq_idx"),
        # `with_offsets` puts these into the mask.
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        # For the embeddings, the cache, the head and the loss.
        *("token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping"),
        *("length", "overflow_to_sample_mapping", "overflowing_tokens", "num_truncated_tokens"),
        *("input_ids", "pixel_values", "image_sizes", "image_grid_thw", "video_grid_thw"),
        *("use_cache", "logits_to_keep", "labels", "shift_labels", "num_items_in_batch"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    }
)


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    flag = getattr(module, "is_causal", None) if is_causal is None else is_causal
    if batching.is_step(others):
        sinks = sinks if s_aux is None else s_aux
        sinks = _sinks_of_step(module, attention_mask, position_bias, sinks, query, others)
        options = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": sinks}
        options["is_causal"] = flag is None or bool(flag)
        return batching.attend(query, key, value, others, **options), None
    q_len, kv_len = query.shape[2], key.shape[2]
    # A layer without a mask and without the flag is causal, as Transformers reads it.
    causal = attention_mask is None and (flag is None or flag) and q_len > 1
    causal = True if causal and not sees_all_without_mask(module) else False  # noqa: SIM210 - no SymBool
    in_doubt = causal and _doubted(type(module), flag)
    needs_eager = _keywords_need_eager(module, attention_mask, others) or _unvouched(type(module))
    fills_blind_rows = attention_mask is not None and padding_is_read(module)
    # Eager also drops out and differentiates the even weights of a row that sees no key.
    if fills_blind_rows and (dropout or query.requires_grad or key.requires_grad):
        needs_eager = needs_eager or _has_eager(type(module))
    attention_mask = with_offsets(attention_mask, causal and not in_doubt, query, kv_len, others)
    if needs_eager or in_doubt or _wants_weights(type(module), others):
        given: dict[str, Any] = {
            "position_bias": position_bias,
            "s_aux": s_aux,
            "sinks": sinks,
            "softcap": softcap,
            "is_causal": is_causal,
            "scaling": scaling,
            "dropout": dropout,
        }
        others |= {
            name: option
            for name, option in given.items()
            if option is not None or _eager_requires(type(module), name)
        }
        mask = _for_eager(attention_mask, causal and not in_doubt, query, kv_len)
        return _eager(module, query, key, value, mask, others)
    pattern, bias = _split(attention_mask, causal, q_len, kv_len)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if bias is not None:
        pattern, mask = Pattern(kv_len), _hide(bias, pattern, query, kv_len)
    else:
        if pattern.packing is not None and pattern.visible is not None:
            pattern = Pattern(kv_len, pattern.as_boolean(q_len, kv_len, query.device))
        mask = pattern.visible
    all_values = value
    if pattern.kv_len < kv_len:
        key, value = key[:, :, : pattern.kv_len], value[:, :, : pattern.kv_len]
    of_heads, of_rows = _sinks(module, sinks if s_aux is None else s_aux, query.shape[1])
    fills_blind_rows = fills_blind_rows and of_heads is None
    output = _attend(
        *(query, key, value, mask, pattern),
        dropout_p=dropout,
        scale=scaling,
        softcap=softcap,
        return_lse=of_rows is not None or fills_blind_rows,
        sinks=of_heads,
    )
    if of_rows is not None:  # a sink is one more score, whose value is 0
        output, lse = output
        output = output * torch.sigmoid(lse[..., None] - of_rows).to(output.dtype)
    elif fills_blind_rows:
        output, lse = output
        output = _with_mean_in_blind_rows(output, lse, all_values)
    return output.transpose(1, 2).contiguous(), None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, pattern: Pattern, **options: Any
) -> Any:
    options["is_causal"] = pattern.causal
    options["window"] = None if pattern.window_left is None else (pattern.window_left, None)
    if pattern.packing is not None:
        return pattern.packing.attend(query, key, value, **options)
    align = "bottom_right" if pattern.causal and query.shape[2] < pattern.kv_len else "top_left"
    return attention(query, key, value, mask, enable_gqa=True, align=align, **options)


def _sinks_of_step(
    module: torch.nn.Module,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    query: Tensor,
    keywords: dict[str, Any],
) -> Tensor | None:
    """The sinks, if nothing else changes the scores. No eager function knows such a batch."""
    layer = type(module)
    keywords = {name: keywords[name] for name in keywords if name not in batching.KEYWORDS}
    of_heads, of_rows = _sinks(module, sinks, query.shape[1])
    needs_eager = _keywords_need_eager(module, mask, keywords) or _unvouched(layer)
    if needs_eager or any(tensor is not None for tensor in (mask, bias, of_rows)):
        raise ModelRefused(
            f"{layer.__name__} changes its scores in a way that continuous batching cannot follow",
            "Use generate",
        )
    return of_heads


def _with_mean_in_blind_rows(output: Tensor, lse: Tensor, value: Tensor) -> Tensor:
    """Eager's mask is finite, so a row that sees no key weighs all keys evenly."""
    mean = value.mean(2, keepdim=True).repeat_interleave(output.shape[1] // value.shape[1], 1)
    return torch.where(lse[..., None].isneginf(), mean.to(output.dtype), output)


def _split(
    mask: Tensor | None, causal: bool, q_len: int, kv_len: int
) -> tuple[Pattern, Tensor | None]:
    """The mask as the keys that are seen and what is added to their scores."""
    if mask is None:
        return Pattern(min(q_len, kv_len), causal=True) if causal else Pattern(kv_len), None
    if (pattern := pattern_of(mask)) and _is_of_size(mask, q_len, kv_len):
        return pattern, None
    if isinstance(mask, LazyMask):
        mask = mask.dense()
    return (Pattern(kv_len, mask), None) if mask.dtype == torch.bool else (Pattern(kv_len), mask)


def _is_of_size(mask: Tensor, q_len: int, kv_len: int) -> bool:
    """After an `==`, Inductor would read the lengths off a mask that its graph does not get."""
    return q_len <= mask.shape[2] <= q_len and kv_len <= mask.shape[3] <= kv_len


def _hide(bias: Tensor, pattern: Pattern, query: Tensor, kv_len: int) -> Tensor:
    if bias.dtype not in (query.dtype, torch.float32):
        bias = bias.float()
    hides_some = pattern.visible is not None or pattern.causal or pattern.packing is not None
    if not hides_some and pattern.kv_len == kv_len:
        return bias
    seen = pattern.as_boolean(query.shape[2], kv_len, query.device)
    return torch.where(seen, bias, max(torch.finfo(t.dtype).min for t in (bias, query)))


def _sinks(
    module: torch.nn.Module, sinks: Tensor | None, heads: int
) -> tuple[Tensor | None, Tensor | None]:
    """Either [heads], as kernels take them, or one for each query, [batch, heads, q_len, 1]."""
    if sinks is None:
        return None, None
    if sinks.ndim == 1:
        return sinks.expand(heads), None
    if sinks.ndim == 4 and sinks.shape[3] == 1:
        return None, sinks
    raise ModelRefused(f"{type(module).__name__} passes sinks of shape {list(sinks.shape)}")


@torch.compiler.assume_constant_result
def _has_eager(layer: type) -> bool:
    return eager_function(layer) is not None


@torch.compiler.assume_constant_result
def _doubted(layer: type, flag: bool | None) -> bool:
    """Whether a layer with no mask may only seem causal, as eager attention ignores `is_causal`."""
    return eager_function(layer) is not None and (flag is None or not knows_other_attention(layer))


@torch.compiler.assume_constant_result
def _unvouched(layer: type) -> bool:
    """Whether its eager function is from outside Transformers, and may compute anything."""
    function = eager_function(layer)
    if function is None or function.__module__.startswith("transformers."):
        return False
    if not (vouched := knows_other_attention(layer)):
        _warn_of_eager(f"{layer.__name__} has its own function and does not claim _supports_sdpa")
    return not vouched


def _keywords_need_eager(
    module: torch.nn.Module, mask: Tensor | None, keywords: dict[str, Any]
) -> bool:
    """Whether only the layer's eager function can apply them. Raises if not even that can."""
    needed = False
    for name, option in keywords.items():
        if option is None or name == "output_attentions":
            continue
        # Sparse models make a mask of the keys that they select, and pass the selection too.
        in_mask = name == "indices" and mask is not None and pattern_of(mask) is None
        if _eager_reads(type(module), name):
            needed = True
        elif name in _WITHOUT_EFFECT or in_mask:
            continue
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(option)):
            raise ModelRefused(
                f"{type(module).__name__} passes the tensor `{name}`, whose meaning is unknown",
                'Use attn_implementation="eager", or leave it out if it comes from your call',
            )
    return needed


@torch.compiler.assume_constant_result
def _eager_reads(layer: type, name: str) -> bool:
    if name not in eager_keywords(layer):
        return False
    _warn_of_eager(f"{layer.__name__} passes `{name}`")
    return True


@torch.compiler.assume_constant_result
def _eager_requires(layer: type, name: str) -> bool:
    """A layer may pass None for a parameter that has no default in its eager function."""
    function = eager_function(layer)
    parameter = inspect.signature(function).parameters.get(name) if function else None
    return parameter is not None and parameter.default is parameter.empty


def _warn_of_eager(reason: str) -> None:
    message = f"attention-tuner: {reason}, so its eager attention runs and no kernel does"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _wants_weights(layer: type, keywords: dict[str, Any]) -> bool:
    """Not every model passes `output_attentions` down to its attention function."""
    if keywords.get("output_attentions"):
        return True
    # Newer ones have hooks collect what the layers return.
    collector = output_capturing._active_collector
    collected = collector.global_var if is_compiling() else collector.get()
    if any(name.endswith("attentions") for name in collected or ()):
        return True
    # Older ones hand it from one `forward` to the next, and stop short.
    frame = None if is_compiling() else inspect.currentframe()
    while frame is not None:
        variables = frame.f_code.co_varnames if frame.f_code.co_name == "forward" else ()
        if "output_attentions" in variables:
            return bool(frame.f_locals.get("output_attentions"))
        # Where only "eager" was thought of, weights are taken for granted.
        eager_only = "kwargs" in variables and not knows_other_attention(layer)
        if eager_only and frame.f_locals.get("kwargs", {}).get("output_attentions"):
            return True
        frame = frame.f_back
    return False


def _for_eager(mask: Tensor | None, causal: bool, query: Tensor, kv_len: int) -> Tensor | None:
    """An eager function knows neither boolean masks nor `is_causal`."""
    if not causal and (mask is None or mask.dtype != torch.bool):
        return mask
    pattern, _ = _split(mask, causal, query.shape[2], kv_len)
    return _hide(query.new_zeros(()), pattern, query, kv_len)


def _eager(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    layer: type = type(module)
    if (function := eager_function(layer)) is None:
        raise ModelRefused(f"output_attentions needs weights, which {layer.__name__} cannot give")
    return function(module, query, key, value, mask, **keywords)
