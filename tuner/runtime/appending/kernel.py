"""Building, launching and checking kernels/append/append.cu."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.backends.arguments import Arguments, View
from tuner.backends.backend import Backend
from tuner.backends.compiler import Source
from tuner.backends.plan import Launch, Plan
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.runtime.appending.operators import by_operators
from tuner.runtime.appending.step import Appended, Rotary, Step
from tuner.runtime.problems import DTYPE_NAMES

_THREADS = 128
_STRIDES = {"k_cache": 4, "v_cache": 4, "key": 4, "value": 4, "query": 4, "turned_query": 4}
_STRIDES |= {"table": 2, "lengths": 1, "cos": 2, "sin": 2}
_SIZES = {"v_cache": 4, "key": 4, "query": 4, "table": 2, "cos": 2}
_LENGTHS, _QUERY = map(Step._fields.index, ("lengths", "query"))

Dtypes = tuple[torch.dtype, torch.dtype]  # of the rows and of the angles; one binary for each


class _AppendArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*Step._fields, "turned_query", "new_lengths")),
        *((f"{name}_strides", ctypes.c_int64 * axes) for name, axes in _STRIDES.items()),
        *((f"{name}_sizes", ctypes.c_int32 * axes) for name, axes in _SIZES.items()),
    )


def dtypes_of(step: Step) -> Dtypes | None:
    """None if the kernel does not take these tensors."""
    rows = step.key.dtype
    (angles, *others) = {t.dtype for t in (step.cos, step.sin) if t is not None} or {rows}
    if rows not in DTYPE_NAMES or others or angles not in (rows, torch.float32):
        return None
    if not step.table.dtype == step.lengths.dtype == torch.int32:
        return None
    if not step.k_cache.dtype == step.v_cache.dtype == step.value.dtype == rows:
        return None
    return (rows, angles) if all(tensor is None or tensor.numel() for tensor in step) else None


def source(dtypes: Dtypes, device: Device) -> Source:
    macros = {
        "DTYPE": f"DTYPE_{DTYPE_NAMES[dtypes[0]].upper()}",
        "FP32_ANGLES": str(int(dtypes[1] == torch.float32)),
    }
    path = shipped("kernels") / "append" / "append.cu"
    return Source(path, tuple(macros.items()), device.vendor, device.arch)


def bind(backend: Backend, module: Any, step: Step, rotary: Rotary) -> Callable[..., Appended]:
    """A function of tensors that are shaped and strided like this step's."""
    batch, added, kv_heads, dim = step.key.shape
    q_len, heads = (0, 0) if step.query is None else step.query.shape[1:3]
    tokens = max(added, q_len)
    grid = (batch * tokens, kv_heads + heads, 1)
    plan = Plan((Launch("tuner_append", _THREADS, grid, integers=(tokens, *map(int, rotary))),))

    def new_query(query: Tensor | None) -> Tensor | None:
        return None if query is None else query.new_empty(batch, q_len, heads, dim)

    named = step._asdict() | {"turned_query": new_query(step.query), "new_lengths": None}
    views = {
        name: None if t is None else View(tuple(t.shape), t.stride(), t.element_size())
        for name, t in named.items()
    }
    problem = Problem(batch, kv_heads, added, dim)  # the struct has none of its fields
    launch = backend.prepare(module, plan, Arguments(_AppendArgs, problem, 1.0, views))

    def append(*tensors: Any) -> Appended:
        lengths, query = tensors[_LENGTHS].new_empty(batch), new_query(tensors[_QUERY])
        launch(backend.stream(), *tensors, query, lengths)
        return lengths, query

    return append


def is_right(backend: Backend, module: Any, dtypes: Dtypes) -> bool:
    """Whether it does what PyTorch's operators do, with odd strides and tokens out of range."""
    generator, device = torch.Generator().manual_seed(0), backend.torch_device

    def uniform(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu").to(device, dtype)

    table = torch.tensor([[3, 1], [0, -1], [2, 5], [4, 4]], dtype=torch.int32, device=device)
    lengths = torch.tensor([4, 2, 1, -2], dtype=torch.int32, device=device)
    key, value = uniform(dtypes[0], 4, 3, 2, 2, 300).unbind(3)
    to_turn = (uniform(dtypes[0], 4, 3, 4, 300).transpose(1, 2), *uniform(dtypes[1], 2, 7, 140))
    cache = uniform(dtypes[0], 5, 2, 3, 600).transpose(1, 2)
    for angles, rotary in [
        ((), Rotary()),
        (to_turn, Rotary(interleaved=True, spread=False)),
        (to_turn, Rotary(interleaved=False, spread=True)),
    ]:
        caches = cache.clone(), cache.clone()
        ours, theirs = (
            Step(c[..., :300], c[..., 300:570], key, value[..., :270], table, lengths, *angles)
            for c in caches
        )
        results = bind(backend, module, ours, rotary)(*ours), by_operators(theirs, rotary)
        for found, expected in (caches, *zip(*results, strict=True)):
            if expected is None:  # there is no query to turn
                continue
            assert found is not None
            if not (found.double() - expected).abs().max() <= 2 * torch.finfo(dtypes[0]).eps:
                return False
    return True
