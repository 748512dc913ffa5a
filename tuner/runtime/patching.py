"""Stands in for PyTorch's attention operator.

Replacing the Python function would miss from-imports and `nn.MultiheadAttention`, so this registers
kernels with the dispatcher, where they take the place of PyTorch's composite one. The fast
path of `nn.MultiheadAttention` has an operator of its own, which gets a kernel too.
"""

import contextlib
import functools
import itertools
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tuner.core import forks
from tuner.core.errors import UsageError
from tuner.jit import function
from tuner.runtime import back_ends, catalog, fallback, hooks, modes, tally
from tuner.runtime.call import Call
from tuner.runtime.checkpointing import is_reentrant
from tuner.runtime.errors import ImpossibleCall
from tuner.runtime.multihead import MultiheadCall
from tuner.runtime.options import Options
from tuner.runtime.ragged import patching as ragged
from tuner.runtime.selection import REENTRANT
from tuner.runtime.serving import count_once, serve

# Inference mode skips the autograd keys, and all other calls must be caught before autograd.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
# Every call passes this key just before the device's kernel, which so stays registered.
_BEFORE_DEVICE = torch._C.DispatchKey.BackendSelect
_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(_BEFORE_DEVICE)
_MULTIHEAD = torch.ops.aten._native_multi_head_attention.default


class _Thread(threading.local):
    in_multihead = False  # PyTorch's GPU kernel for it may call the attention operator in turn


_lock = forks.lock()
_users: Counter[str] = Counter()
_installed = contextlib.ExitStack()
_thread = _Thread()
# Another thread may have looked a kernel up and be waiting for the GIL when the block ends. PyTorch
# would free that kernel under it, so the latest ones are kept.
_recent_kernels: deque[object] = deque(maxlen=4096)


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Inside it, in every thread, PyTorch's attention and its `varlen_attn` are ours."""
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
        hooks.patched = _users["patch"] > 0
    try:
        yield
    finally:
        with _lock:
            _users[user] -= 1
            hooks.patched = _users["patch"] > 0
            if not _users.total():
                _installed.close()


def _install() -> None:
    _installed.callback(setattr, fallback, "intercepted", False)
    fallback.intercepted = True
    _installed.callback(_forget_dispatch)
    library = torch.library.Library("aten", "IMPL")
    _installed.callback(library._destroy)
    for key in _DISPATCH_KEYS:
        library.impl(fallback.OPERATOR, _stand_in, key)
        _recent_kernels.append(torch.library.get_kernel(fallback.OPERATOR, key))
    library.impl(_MULTIHEAD, _multihead_stand_in, _BEFORE_DEVICE.name, with_keyset=True)
    _recent_kernels.append(torch.library.get_kernel(_MULTIHEAD, _BEFORE_DEVICE))
    _forget_dispatch()
    _install_ragged()


def _install_ragged() -> None:
    library = torch.library.Library(ragged.NAMESPACE, "IMPL")
    _installed.callback(library._destroy)
    for (name, kernel), key in itertools.product(ragged.kernels(), ("CPU", "CUDA")):
        library.impl(name, kernel, key)
        with contextlib.suppress(RuntimeError):  # no thread runs an operator that is not defined
            _recent_kernels.append(torch.library.get_kernel(f"{ragged.NAMESPACE}::{name}", key))


def _forget_dispatch() -> None:
    """Tracers remember which key has a kernel. One that has gone would lose them the gradients."""
    for operator in (fallback.OPERATOR, _MULTIHEAD):
        operator._dispatch_cache.clear()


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
    options = Options(dropout_p, is_causal, scale, enable_gqa)
    is_inner = _thread.in_multihead or function.this_thread.in_function
    if modes.is_ordinary(query, key, value, attn_mask) and not is_inner:
        try:
            if not _users["patch"]:
                _count(Call.parse(query, key, value, attn_mask, options))
            elif not (dropout_p and is_reentrant()):
                return serve(query, key, value, attn_mask, options, pytorch_layout=True)
            elif tally.is_counting():
                count_once(Call.parse(query, key, value, attn_mask, options), REENTRANT)
        except ImpossibleCall:
            raise
        except UsageError:
            pass  # it is PyTorch's to judge, with the error that callers expect
    return fallback.composite_kernel(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _multihead_stand_in(keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
    call = MultiheadCall(*arguments)
    if modes.is_ordinary(call.query, call.key, call.value, call.mask) and call.is_attention:
        if _users["patch"] and not back_ends.only_math():
            return call.output(functools.partial(serve, options=Options())), None
        if tally.recording:
            _count(Call(*call.placeholders(), Options()))
    _thread.in_multihead = True
    try:
        return _MULTIHEAD.redispatch(keys & _DEVICE_KEYS, *arguments)
    finally:
        _thread.in_multihead = False


def _count(call: Call) -> None:
    if tally.recording and not call.refusal():
        tally.count(*call.problems(call.inputs()))
