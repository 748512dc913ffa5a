"""Tells who served a call from the operators that ran, without changing the route that it takes."""

import torch

# The second begins the attention inside the fast path of `nn.MultiheadAttention`.
_ATTENTION = ("aten::_scaled_dot_product", "aten::_transform_bias_rescale_qkv")


def by_pytorch(function):
    """The result, and the names of PyTorch's attention kernels that had a part in it."""
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        result = function()
    names = {event.name for event in profile.function_events}
    return result, {name for name in names if name.startswith(_ATTENTION)}
