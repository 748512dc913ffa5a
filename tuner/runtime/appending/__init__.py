"""Writes new keys and values into a paged cache, without waiting for the device."""

from typing import Any

import torch

from tuner.backends import open_backend
from tuner.backends.backend import Backend
from tuner.core import forks
from tuner.core.errors import TunerError
from tuner.jit.build import build
from tuner.runtime import catalog, modes
from tuner.runtime.appending import kernel
from tuner.runtime.appending.operators import by_operators
from tuner.runtime.appending.step import Appended, Rotary, Step
from tuner.runtime.signatures import read_signature
from tuner.runtime.tensors import require_memory

__all__ = ["Rotary", "Step", "append"]

_lock = forks.lock()
_modules: dict[tuple[torch.device, kernel.Dtypes], Any] = {}  # None for one that cannot serve


def append(step: Step, rotary: Rotary = Rotary()) -> Appended:  # noqa: B008 - it is immutable
    """Puts each sequence's new keys and values behind those that it has. No gradients.

    A token whose position or page is out of range is dropped. Servers pad a batch with sequences
    whose length or page is -1, which as an index would overwrite the end of the cache.
    """
    if not step.key.is_cuda or modes.tracing() or not (described := _described(step)):
        return by_operators(step, rotary)
    if route := catalog.routes.get(signature := ("append", described, rotary)):
        return route(*step)
    for name, tensor in step._asdict().items():
        if tensor is not None:
            require_memory(name, tensor)
    backend, dtypes = open_backend(str(step.key.device)), kernel.dtypes_of(step)
    if dtypes is None or (module := _module(backend, dtypes)) is None:
        return by_operators(step, rotary)
    catalog.routes.remember(signature, route := kernel.bind(backend, module, step, rotary))
    return route(*step)


def _described(step: Step) -> bytes | None:
    try:
        return read_signature(*step)
    except (BufferError, RuntimeError, ValueError):  # a tensor is not dense
        return None


def _module(backend: Backend, dtypes: kernel.Dtypes) -> Any:
    key = (backend.torch_device, dtypes)
    if key not in _modules and not modes.capturing(backend.torch_device):
        with forks.allowed(), _lock:
            _modules[key] = _checked(backend, dtypes)
    return _modules.get(key)


def _checked(backend: Backend, dtypes: kernel.Dtypes) -> Any:
    try:
        binary = build(kernel.source(dtypes, backend.device))
        with forks.delayed():
            module = backend.load(binary.code)
            if kernel.is_right(backend, module, dtypes):
                return module
        fault = "failed its check"
    except torch.OutOfMemoryError:
        raise
    except (TunerError, RuntimeError, OSError) as error:
        fault = f"cannot be built or launched ({error})"
    catalog.warn_once(f"the kernel that appends to a cache {fault}, so PyTorch's operators do it")
    return None
