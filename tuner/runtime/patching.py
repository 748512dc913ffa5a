"""Stands in for PyTorch's attention operator.

Replacing the Python function would miss from-imports and `nn.MultiheadAttention`, so this registers
kernels with the dispatcher, where they take the place of PyTorch's composite one.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.runtime import catalog, fallback, modes, tally
from tuner.runtime.call import Call, Options
from tuner.runtime.dispatch import serve

# Inference mode skips the autograd keys, and all other calls must be caught before autograd.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")

_lock = threading.Lock()
_users: Counter[str] = Counter()
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Inside it, in every thread, `scaled_dot_product_attention` is `tuner.attention`."""
    catalog.refresh()
    with intercepting("patch"):
        yield


@contextlib.contextmanager
def intercepting(user: str) -> Iterator[None]:
    """Calls are served while a user is "patch", and otherwise only counted."""
    with _lock:
        if not _users.total():
            _install()
        _users[user] += 1
    try:
        yield
    finally:
        with _lock:
            _users[user] -= 1
            if not _users.total():
                _installed.close()


def _install() -> None:
    mha = torch.backends.mha  # its fast path never calls the operator
    _installed.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    _installed.callback(setattr, fallback, "intercepted", False)
    fallback.intercepted = True
    library = torch.library.Library("aten", "IMPL")
    _installed.callback(library._destroy)
    for key in _DISPATCH_KEYS:
        library.impl("scaled_dot_product_attention", _stand_in, key)


def _stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    options = (dropout_p, is_causal, scale, enable_gqa, "top_left", None, None, False, None)
    # A call that we take for malformed is PyTorch's to judge, with the error that callers expect.
    if modes.is_plain(query) and not torch.compiler.is_compiling():
        with contextlib.suppress(UsageError):
            if _users["patch"]:
                return serve(query, key, value, attn_mask, options)
            call = Call.parse(query, key, value, attn_mask, Options(*options))
            if not call.obstacle():
                tally.count(call.inputs().problem)
    return fallback.composite_kernel(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
