"""The arguments of `attention` that are not tensors, in whatever types a program has them."""

import math
import numbers
import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tuner.core.errors import UsageError, unknown
from tuner.core.problem import CHOICES
from tuner.runtime import modes, tensors

Window = tuple[int | None, int | None]

# A longer reach hides no key, and would overflow PyTorch's integers or a workload's numbers.
_MAX_REACH = 2**53
_MAX_WHOLE = int(sys.float_info.max)


class Options(NamedTuple):
    """In the order of `attention`. As a tuple it is hashed and compared without running Python."""

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | Tensor | None = None
    enable_gqa: bool = False
    align: str = "top_left"
    window: Window | None = None
    softcap: float | Tensor | None = None
    return_lse: bool = False
    kernel: str | None = None

    @property
    def constant(self) -> bool:
        """False if a value can change in place, as a tensor or a list can."""
        return _is_constant(self)

    @property
    def tensors(self) -> list[Tensor]:
        return [number for number in (self.scale, self.softcap) if isinstance(number, Tensor)]

    def validated(self) -> "Options":
        """The same options in Python's own types. Raises UsageError if one is malformed.

        A scale or a cap stays a tensor where a gradient or a tracer has to pass through it. Under
        dropout it always does, so that a call has one mask with gradients and without.
        """
        dropout_p = float(_number("dropout_p", self.dropout_p))
        scale = None if self.scale is None else _number("scale", self.scale, dropout_p > 0)
        softcap = None if self.softcap is None else _number("softcap", self.softcap, dropout_p > 0)
        if not 0 <= dropout_p <= 1:
            raise UsageError(f"dropout_p must be from 0 to 1, not {dropout_p}")
        if softcap is not None and not (isinstance(softcap, Tensor) and modes.tracing()):
            _require_cap(softcap)
        if not isinstance(self.align, str) or self.align not in CHOICES["align"]:
            raise unknown("align", _shown(self.align).strip("'"), CHOICES["align"])
        if not (self.kernel is None or isinstance(self.kernel, str)):
            raise UsageError(f"kernel must be a name or None, not {_shown(self.kernel)}")
        return Options(
            dropout_p,
            _flag("is_causal", self.is_causal),
            scale,
            _flag("enable_gqa", self.enable_gqa),
            self.align,
            _window(self.window),
            softcap,
            _flag("return_lse", self.return_lse),
            self.kernel,
        )


def without_causal_bias(mask: Any, options: Options) -> tuple[Any, Options]:
    """A `CausalBias` has no data, only a variant. Its module is slow to import, so we never do."""
    if mask is None or type(mask) is Tensor:
        return mask, options
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(mask, module.CausalBias):
        return mask, options
    options = options.validated()
    align = "bottom_right" if mask.variant == module.CausalVariant.LOWER_RIGHT else "top_left"
    if align != options.align and (options.is_causal or options.window is not None):
        raise UsageError(f"attn_mask is a CausalBias at the {align}; pass align={align!r} too")
    return None, options._replace(is_causal=True, align=align)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (int, float, str, np.number, np.bool_))


def _number(name: str, value: Any, keeps_tensor: bool = False) -> float | Tensor:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        value = torch.as_tensor(value)  # dynamo takes a NumPy scalar for an array
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise UsageError(f"{name} must be one number, not a tensor {list(value.shape)}")
        tensors.require_memory(name, value)
        if keeps_tensor or modes.tracing() or modes.needs_gradient([value]):
            return value.reshape(()) if value.ndim else value
    if isinstance(value, int) and abs(value) > _MAX_WHOLE:  # dynamo cannot catch an overflow
        raise UsageError(f"{name} must be a number that fits a float")
    try:
        number = value.item() if isinstance(value, (Tensor, np.generic)) else value
        if isinstance(number, complex) and not number.imag:
            number = number.real
        if isinstance(number, (numbers.Real, torch.SymInt, torch.SymFloat)):
            return float(number)
    except (OverflowError, RuntimeError) as error:
        raise UsageError(f"{name} must be a number that fits a float: {error}") from None
    raise UsageError(f"{name} must be a number, not {_shown(value)}")


def _require_cap(softcap: float | Tensor) -> None:
    if not 0 < softcap < math.inf:
        raise UsageError(f"softcap must be above 0 and finite, not {softcap}; pass None for none")


def _flag(name: str, value: Any) -> bool:
    try:
        return True if value else False  # noqa: SIM210 - dynamo's bool() may stay symbolic
    except (RuntimeError, TypeError, ValueError):
        raise UsageError(f"{name} must be True or False, not {_shown(value)}") from None


def _window(window: Any) -> Window | None:
    if window is None:
        return None
    if isinstance(window, (tuple, list)) and len(window) == 2:
        left, right = _reach(window[0]), _reach(window[1])
        return None if left is None and right is None else (left, right)
    raise UsageError(f"window must be (left, right) or None, not {_shown(window)}")


def _reach(end: Any) -> int | None:
    if end is None:
        return None
    if isinstance(end, np.ndarray) and torch.compiler.is_dynamo_compiling():
        end = end.item()
    if isinstance(end, numbers.Integral):
        end = int(end)
    if not isinstance(end, (int, torch.SymInt)) or end < 0:
        raise UsageError(
            "window must be (left, right), each a whole number from 0 or None for no bound, "
            f"not {_shown(end)}"
        )
    return None if isinstance(end, int) and end > _MAX_REACH else end  # type: ignore[return-value]


def _shown(value: object) -> str:
    """Printing a tensor would read its memory, which may be gone."""
    return "a tensor" if isinstance(value, Tensor) else repr(value)
