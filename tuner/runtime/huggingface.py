"""`attn_implementation="tuner"` in Transformers. Importing this module registers it.

A model gets the same dense mask as with "sdpa", so its own code can do with that what it likes.
Where the mask is only padding, or a causal band over padded keys, it carries a note that says so.
Unless the mask is changed, the kernels get the band and the padding, and skip what those hide.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils, modeling_utils
from transformers.integrations import sdpa_attention

from tuner.runtime.dispatch import attention

NAME = "tuner"
_NOTE = "_attention_tuner_band"


@dataclass(frozen=True, eq=False)
class _Band:
    kv_len: int  # the keys in use; a static cache has more
    causal: bool
    window_left: int | None
    padding: Tensor | None  # [batch, 1, 1, kv_len]
    version: int  # of the dense mask, which a change in place raises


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
    **_: Any,
) -> tuple[Tensor, None]:
    mask, q_len, align, window = attention_mask, query.shape[2], "top_left", None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = True if q_len > 1 and mask is None and causal else False  # noqa: SIM210 - no SymBool
    if position_bias is not None:
        mask = sdpa_attention.create_position_bias_mask(position_bias, mask, causal, query, key)
        causal = False
    elif band := _band_of(mask):
        key, value = _first_rows(key, band.kv_len), _first_rows(value, band.kv_len)
        mask, causal, align, window = (
            band.padding,
            band.causal,
            "bottom_right",
            (band.window_left, None),
        )
    elif causal:  # a prompt at the start of a static cache
        key, value = _first_rows(key, q_len), _first_rows(value, q_len)
    output = attention(
        *(query, key, value, mask, dropout, causal),
        scale=scaling,
        enable_gqa=True,
        align=align,
        window=window,
        softcap=softcap,
        return_lse=s_aux is not None,
    )
    if s_aux is not None:  # a sink is one more score for each head, whose value is 0
        output, lse = output
        output = output * torch.sigmoid(lse - s_aux[:, None])[..., None].to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def make_mask(**arguments: Any) -> Tensor | None:
    """Called once for each forward pass, not for each layer."""
    # With one query the dense mask is a padding mask already.
    if torch.compiler.is_compiling() or arguments.get("q_length", 1) == 1:
        return masking_utils.sdpa_mask(**arguments)
    with torch.inference_mode(False):  # or the mask would not count its changes
        mask = masking_utils.sdpa_mask(**arguments)
    if mask is not None and not (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        setattr(mask, _NOTE, _describe(mask, **arguments))
    return mask


def _describe(
    mask: Tensor,
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> _Band | None:
    band_function = masking_utils.causal_mask_function
    if local_size is not None:
        band_function = masking_utils.sliding_window_causal_mask_function(local_size)
    if torch.jit.is_tracing():
        return None
    if causal := _same(mask_function, band_function):
        kv_len = int(q_offset) - kv_offset + q_length
        if not q_length <= kv_len <= kv_length:
            return None
    elif mask_function is masking_utils.bidirectional_mask_function:
        kv_len, local_size = kv_length, None
    else:
        return None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + kv_len].bool()
    window_left = None if local_size is None or local_size >= kv_len else local_size - 1
    return _Band(kv_len, causal, window_left, padding, mask._version)


def _same(first: Any, second: Any) -> bool:
    """Equality, which for two closures means the same code over the same values."""
    if inspect.isfunction(first) and inspect.isfunction(second):
        cells = [tuple(c.cell_contents for c in f.__closure__ or ()) for f in (first, second)]
        return first.__code__ is second.__code__ and _same(*cells)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return type(first) is type(second) and first == second


def _band_of(mask: Tensor | None) -> _Band | None:
    if mask is None or torch.compiler.is_compiling():
        return None
    band = getattr(mask, _NOTE, None)
    return band if band and band.version == mask._version else None


def _first_rows(cache: Tensor, count: int) -> Tensor:
    return cache[:, :, :count] if cache.shape[2] > count else cache


modeling_utils.AttentionInterface.register(NAME, forward)
masking_utils.AttentionMaskInterface.register(NAME, make_mask)
