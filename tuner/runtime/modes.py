"""The states of PyTorch that decide whether a kernel may simply be launched."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

any_autocast = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast  # a tenth of the cost of `torch.autocast`

_functorch_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing


def transforming() -> bool:
    """Whether vmap, forward-mode gradients or a tracer is at work: none of them sees a launch."""
    return bool(
        _functorch_active() or _dispatch_modes() or _jit_tracing() or forward_ad._current_level >= 0
    )


def mapping() -> bool:
    """The part of `transforming` that dynamo can trace: vmap, grad and forward-mode gradients."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    plain_type = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain_type and tensor.layout == torch.strided and not tensor.is_neg()


def needs_gradient(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def autocast(*arguments: Any) -> list[Any]:
    """The arguments as autocast would hand them to PyTorch's attention."""

    def cast(tensor: Any) -> Any:
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            return tensor
        device = tensor.device.type
        if tensor.dtype == torch.float64 or device == "meta":
            return tensor
        enabled = torch.is_autocast_enabled(device)
        return tensor.to(torch.get_autocast_dtype(device)) if enabled else tensor

    return [cast(argument) for argument in arguments]
