"""Whether we or PyTorch serve a compiled call that needs gradients or has dropout.

Several graphs may fit one call, and a checkpoint's recomputation need not reach the one that its
first pass did. So the choice rests only on facts that each graph is guarded on, and never on the
batch, the number of heads, the lengths or the size of a window.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

from tuner.backends import open_backend
from tuner.core.device import Device
from tuner.core.problem import HEAD_DIMS, Problem
from tuner.jit.kernel import Kernel
from tuner.runtime import back_ends, catalog, dropout, pytorch
from tuner.runtime.call import Call, head_count
from tuner.runtime.explanation import Selection
from tuner.runtime.selection import select
from tuner.runtime.uncompiled import uncompiled_problems
from tuner.store.evidence import MAX_HEAD_RATIO, SOURCE, Evidence, may_lend
from tuner.store.nearest import ratio
from tuner.store.tiers import Match, device_distance

T = TypeVar("T")
Layout = tuple[tuple[int, ...], tuple[int, ...] | None]  # sizes, and strides unless contiguous

# The sizes of the call that is judged in place of the traced one.
_BATCH, _HEADS, _LENGTH, _REACH = 2, 4, 256, 64


def is_ours(call: Call) -> bool:
    """`call` has the tracer's tensors. Each of their sizes that is read here becomes a guard."""
    if has_unknown_sizes(call) or any(tensor.numel() == 0 for tensor in call.tensors):
        return False
    key_heads, value_heads = head_count(call.key), head_count(call.value)
    if key_heads != value_heads and key_heads != 1 and value_heads != 1:
        return False
    window = tuple(None if reach is None else _REACH for reach in call.options.window or ())
    return on_real_tensors(_is_ours, call, _standard_layouts(call), window)


def is_by_kernels(selection: Selection) -> bool:
    return selection.differentiates or isinstance(selection.server, Kernel)


def has_unknown_sizes(call: Call) -> bool:
    """Whether one depends on the data."""
    return any(None in examples((*t.shape, *t.stride())) for t in call.tensors)


def examples(sizes: Any) -> Any:
    """Each symbol as the value that it has in this call, which adds no guard."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


def on_real_tensors(
    function: Callable[[Call], T], call: Call, layouts: Sequence[Layout], window: Any
) -> T:
    """Gives `function` a call like the traced one, with a layout for each of its tensors."""
    training, options = call.needs_gradient, call.options._replace(window=window).validated()
    kinds = [(t.dtype, t.device, training and t.requires_grad) for t in call.tensors]

    def run() -> T:
        query, key, value, *others = (
            _empty(layout, dtype=dtype, device=device, requires_grad=learns)
            for layout, (dtype, device, learns) in zip(layouts, kinds, strict=True)
        )
        mask = None if call.mask is None else others.pop(0)
        further = dict(zip(call.further, others, strict=True))
        return function(Call(query, key, value, mask, options, further, compiled=True))

    # The tracers' modes belong to this thread, and would turn a kernel's check into symbols too.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _empty(layout: Layout, **kind: Any) -> torch.Tensor:
    sizes, strides = layout
    return torch.empty_strided(sizes, strides, **kind) if strides else torch.empty(sizes, **kind)


def _standard_layouts(call: Call) -> list[Layout]:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    grouped = call.options.enable_gqa and query.shape[-3] != key.shape[-3]
    shifted = call.options.align == "bottom_right" and query.shape[-2] != key.shape[-2]
    kv_heads, kv_len = _HEADS // 2 if grouped else _HEADS, 2 * _LENGTH if shifted else _LENGTH
    shapes: list[tuple[int, ...]] = [
        (_BATCH, _HEADS, _LENGTH, int(query.shape[-1])),
        (_BATCH, kv_heads, kv_len, int(key.shape[-1])),
        (_BATCH, kv_heads, kv_len, int(value.shape[-1])),
    ]
    if mask is not None:
        scores = (_BATCH, _HEADS, _LENGTH, kv_len)
        dims = range(-min(mask.ndim, 4), 0)
        shapes.append(
            tuple(1 if mask.shape[d] == 1 or mask.stride(d) == 0 else scores[d] for d in dims)
        )
    shapes += [(_HEADS,) if name == "sinks" else () for name in call.further]
    return [(shape, None) for shape in shapes]


def _is_ours(call: Call) -> bool:
    wanted = call.options.kernel
    if call.refusal() or wanted == "torch" or (wanted is None and _suits_pytorch(call)):
        return False
    own = replace(call, options=call.options._replace(kernel=wanted or "own"))
    return is_by_kernels(select(own, own.inputs()))


def _suits_pytorch(call: Call) -> bool:
    if back_ends.only_math():
        return True
    inputs = call.inputs()
    if call.options.dropout_p:
        is_fused = not dropout.needs_our_mask(call, inputs) and call.options.window is None
        passes = dropout.passes(inputs)
    else:
        is_fused, passes = pytorch.usual(call, inputs) is not None, (call.problems(inputs)[-1],)
    return is_fused and not _entries_favour_ours(
        passes, open_backend(str(call.query.device)).device
    )


def _entries_favour_ours(passes: Sequence[Problem], device: Device) -> bool:
    """Only the entries of the lowest rank count, each with the weight of its time."""
    ranked = list(_ranked_entries(passes, device))
    if not ranked:
        return False
    first = min(rank for rank, _ in ranked)
    witnesses = tuple(match for rank, match in ranked if rank == first)
    has_other_heads = first[0]
    if has_other_heads:
        return Evidence(passes[0], witnesses, near=True).favours_ours
    ours_us = [m.entry.time_us for m in witnesses if not m.entry.candidate.library]
    theirs_us = [m.entry.time_us for m in witnesses if m.entry.candidate.library]
    return not theirs_us or sum(ours_us) > sum(theirs_us)


def _ranked_entries(
    passes: Sequence[Problem], device: Device
) -> Iterator[tuple[tuple[float, ...], Match]]:
    """The entries of the call's class at any size, each with a rank. The lowest is most like it."""
    for order, problem in enumerate(passes):
        forms = (problem, *uncompiled_problems(problem, device))
        for file in catalog.tiers(device).files:
            place = (device_distance(device, file.lookup.device), file.place)
            for entry in file.lookup.entries:
                tuned = entry.problem
                if form := next((form for form in forms if _speaks_for(tuned, form)), None):
                    rank = (not may_lend(tuned, form), order, *place, form is not problem)
                    yield rank, Match(SOURCE, entry, file)


def _speaks_for(tuned: Problem, problem: Problem) -> bool:
    if (tuned.operation, tuned.causal) != (problem.operation, problem.causal):
        return False
    heads = {name: getattr(tuned, name) for name in HEAD_DIMS}
    if any(ratio(size, getattr(problem, name)) > MAX_HEAD_RATIO for name, size in heads.items()):
        return False
    return may_lend(tuned, replace(problem, latent=False, **heads))
