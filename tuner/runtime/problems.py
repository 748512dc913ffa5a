"""The refusals and the fields of a `Problem` that dense and ragged calls share."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner.core.problem import LATENT_DIMS, MAX_DROPOUT, Problem
from tuner.operations.dropout import SEED
from tuner.operations.forward import DESCALES
from tuner.operations.inputs import TORCH_DTYPES
from tuner.runtime import fp8, modes
from tuner.runtime.options import Options
from tuner.runtime.tensors import is_plain

_FLAGS = {"slopes": "alibi"}  # where a problem's flag has another name than its tensor
_FLAGLESS = {SEED, *DESCALES, "query_offsets", "key_offsets", "key_counts", "page_table"}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# Kernels multiply and divide the scale, the cap and the scores by each other in fp32. Between this
# factor and its reciprocal, those results stay far from both ends of that type's range.
_MAX_FACTOR = 2.0**32


def kernel_refusal(tensors: list[Tensor], options: Options, scale: Any) -> str | None:
    """The reasons that dense and ragged calls share. The query is the first of the tensors."""
    query = tensors[0]
    if modes.transforming():
        return "a tracer or a function transform has to see PyTorch's own operators"
    if not all(map(is_plain, tensors)):
        return "the kernels take plain dense tensors, not nested, sparse, lazy or subclassed ones"
    if options.tensors:
        return "the scale or the cap may need gradients, which the kernels do not compute"
    if query.device.type not in ("cpu", "cuda"):
        return f"no kernel runs on {query.device.type} tensors"
    if fp8.output_dtype(query) not in DTYPE_NAMES:
        return f"the kernels compute in fp16, bf16 and fp32, not {query.dtype}"
    if fp8.is_fp8(query) and not (fp8.NAMES[query.dtype].startswith("e4m3") and scale > 0):
        return "the kernels take a query in FP8 only as e4m3, and with a scale above 0"
    if options.dropout_p > MAX_DROPOUT:
        return f"the kernels' dropout ends at {MAX_DROPOUT}"
    if not all(tensor.numel() for tensor in tensors):
        return "a tensor is empty"
    if not math.isfinite(scale):
        return f"the scale is {scale}"
    if needs_float64(options):
        return "the kernels compute in fp32, so a scale or a cap must be from 2^-32 to 2^32"
    return None


def problem_fields(
    query: Tensor, key: Tensor, value: Tensor, options: Options, further: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Those that dense and ragged calls have alike."""
    left, right = options.window or (None, None)
    return {
        "dtype": DTYPE_NAMES[fp8.output_dtype(query)],
        "kv_dtype": fp8.NAMES.get(key.dtype, "same"),
        "fp8_query": fp8.is_fp8(query),
        "latent": _is_latent(key, value),
        "causal": options.is_causal,
        "window_left": left,
        "window_right": right,
        "softcap": None if options.softcap is None else float(options.softcap),
        "dropout": options.dropout_p,
        **{_FLAGS.get(name, name): True for name in further if name not in _FLAGLESS},
    }


def backward_of(problem: Problem, mask_gradient: bool = False) -> Problem:
    ordered = torch.are_deterministic_algorithms_enabled()
    return replace(
        problem,
        operation="backward",
        mask_gradient=mask_gradient,
        deterministic=ordered,
        latent=False,
    )


def _is_latent(key: Tensor, value: Tensor) -> bool:
    if (key.shape[-1], value.shape[-1]) != LATENT_DIMS or key.shape[:-1] != value.shape[:-1]:
        return False
    return key.data_ptr() == value.data_ptr() and key.stride() == value.stride()


def needs_float64(options: Options) -> bool:
    """Whether the scale or the cap is too large or too small to be applied in fp32."""
    for number in (options.scale, options.softcap):
        if isinstance(number, Tensor) and not (modes.tracing() or number.is_meta):
            number = number.item()
        size = abs(number) if isinstance(number, float) else 1.0
        if 0 < size < 1 / _MAX_FACTOR or _MAX_FACTOR < size < math.inf:
            return True
    return False
