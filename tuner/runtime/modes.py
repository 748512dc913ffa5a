"""The states of PyTorch that decide whether a kernel may simply be launched."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tuner.runtime.tensors import PLAIN_TYPES, require_memory

any_autocast = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast  # a tenth of the cost of `torch.autocast`
function_mode = torch._C._is_torch_function_mode_enabled  # as after `torch.set_default_device`
without_function_modes = torch._C.DisableTorchFunction

_functorch_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_forward_level = functools.partial(getattr, forward_ad, "_current_level")

TRANSFORMS = (_functorch_active, _dispatch_modes, _jit_tracing, _forward_level)


def transforming() -> bool:
    """Whether vmap, forward-mode gradients or a tracer is at work: none of them sees a launch."""
    return bool(_functorch_active() or _dispatch_modes() or _jit_tracing() or _forward_level() >= 0)


def tracing() -> bool:
    """Whether a tensor may stand for values that cannot be read now, or that will change."""
    return torch.compiler.is_compiling() or transforming()


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can read its values without waiting for a device or upsetting a tracer."""
    return tensor.is_cpu and not tracing()


def building_graph() -> bool:
    """Whether the operators that run are kept, to be run again on other sizes."""
    return torch.compiler.is_compiling() or _jit_tracing()


def exporting_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling() or not tracing():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def mapping() -> bool:
    """The part of `transforming` that dynamo can trace: vmap, grad and forward-mode gradients."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_ordinary(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether no subclass, tracer or transform has to see a call on these tensors."""
    rows = type(query) in PLAIN_TYPES and type(key) in PLAIN_TYPES and type(value) in PLAIN_TYPES
    return rows and (mask is None or type(mask) in PLAIN_TYPES) and not tracing()


def needs_gradient(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_cast(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """Whether they are plain tensors that have autocast's dtype already, as a projection's do."""
    rows = type(query) in PLAIN_TYPES and type(key) in PLAIN_TYPES and type(value) in PLAIN_TYPES
    if not (rows and (query.is_cuda or query.is_cpu)):
        return False
    dtype = torch.get_autocast_dtype("cuda" if query.is_cuda else "cpu")
    if not (query.dtype is key.dtype is value.dtype is dtype):
        return False
    return mask is None or (type(mask) in PLAIN_TYPES and mask.dtype in (dtype, torch.bool))


def autocast(*arguments: Any) -> list[Any]:
    """The arguments as autocast would hand them to PyTorch's attention."""
    return [_autocast(argument) for argument in arguments]


def _autocast(tensor: Any) -> Any:
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        return tensor
    # Making a device object would take as long as all the rest.
    device = "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.element_size() in (1, 8) or device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    if (dtype := torch.get_autocast_dtype(device)) == tensor.dtype:
        return tensor
    require_memory("a tensor", tensor)
    return tensor.to(dtype)
