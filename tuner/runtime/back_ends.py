"""What `sdpa_kernel` and `torch.backends.cuda.enable_*_sdp` allow PyTorch to run."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_IS_ENABLED = {
    "flash": torch._C._get_flash_sdp_enabled,
    "efficient": torch._C._get_mem_efficient_sdp_enabled,
    "math": torch._C._get_math_sdp_enabled,
    "cudnn": torch._C._get_cudnn_sdp_enabled,
}
# PyTorch starts with the first order, and changes to the second by itself on some GPUs.
_OWN_ORDERS = (("flash", "efficient", "math", "cudnn"), ("cudnn", "flash", "efficient", "math"))

# All that PyTorch's choice depends on, apart from the call and deterministic mode.
SETTINGS = (*_IS_ENABLED.values(), torch._C._get_sdp_priority_order)


def enabled() -> list[str]:
    """Their names, in the order of priority."""
    return _by_priority([name for name, is_enabled in _IS_ENABLED.items() if is_enabled()])


def is_enabled(name: str) -> bool:
    return _IS_ENABLED[name]()


def only_math() -> bool:
    """Whether the application asks for PyTorch's plain computation, as it does for a reference."""
    return all(is_enabled() == (name == "math") for name, is_enabled in _IS_ENABLED.items())


def may_choose(name: str) -> bool:
    """False if the application has switched this back end off, or has put another before it."""
    names = enabled()
    reordered = all(names != [n for n in order if n in names] for order in _OWN_ORDERS)
    return name in (names[:1] if reordered else names)


@contextlib.contextmanager
def limited_to(names: list[str]) -> Iterator[None]:
    """Enables only these, in this order of priority."""
    order, reorders = torch._C._get_sdp_priority_order(), names != _by_priority(names)
    try:
        with sdpa_kernel([_BACK_ENDS[name] for name in names], set_priority=reorders):
            yield
    finally:
        if reorders:  # `sdpa_kernel` restores the order only among those that were enabled
            torch._C._set_sdp_priority_order(order)


def _by_priority(names: list[str]) -> list[str]:
    order = torch._C._get_sdp_priority_order()
    return sorted(names, key=lambda name: order.index(_BACK_ENDS[name].value))
