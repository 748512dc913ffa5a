"""Under `torch.compile`, what becomes of a call that needs gradients or has dropout.

Dynamo sees one operator. Autograd's tracer opens it, and finds either an opaque operator for each
pass or, where PyTorch would serve the uncompiled call, PyTorch's own attention.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.jit.kernel import Kernel
from tuner.operations.dropout import SEED
from tuner.runtime import compiled, modes, tally
from tuner.runtime.call import Call, backward_problem
from tuner.runtime.dropout import draw_seed
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.gradients import Saved, differentiable, further_of, gradients
from tuner.runtime.options import Options
from tuner.runtime.routes import folding
from tuner.runtime.selection import select, select_backward
from tuner.runtime.serving import served_pass

_OPERATORS = torch.ops.attention_tuner


def open_up(
    _lookups: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    """`_lookups` only keeps the compiler's caches from outliving the files that decide this."""
    if modes.is_ordinary(query, key, value, mask):  # a back end that runs dynamo's graph as it is
        return compiled.run(query, key, value, mask, *arguments)
    options, further, _ = compiled.unpack(*arguments)
    call = Call(query, key, value, mask, options, further)
    with modes.without_autocast():
        if not _is_ours(call):
            return compiled.as_described(by_pytorch(call), query)
        if call.lacks_seed:  # out here the compiler sees a random operator, and merges no two calls
            further = {**further, SEED: draw_seed(query.device)}
        names, folded = tuple(further), options._replace(enable_gqa=True, return_lse=True)
        route = differentiable(partial(_forward, folded, names), options, names, _by_operator)
        result = folding(route, call)(query, key, value, mask, *further.values())
        return compiled.as_described(result, query)


def run_backward(*arguments: Any) -> list[Tensor]:
    *of_results, mask_gradient = arguments[:5]
    query, key, value, mask = arguments[5:9]
    options, further, _ = compiled.unpack(*arguments[9:])
    if tally.active or tally.watching:
        _count(Call(query, key, value, mask, options.validated(), further, True), mask_gradient)
    saved = (query, key, value, mask, *of_results, *further.values())
    found = gradients(saved, options, tuple(further), mask_gradient, compiled=True)
    of_rows = (compiled.laid_out(gradient, query) for gradient in found[:3])
    return [*of_rows, *(gradient.contiguous() for gradient in found[3:])]


def describe_backward(*arguments: Any) -> list[Tensor]:
    mask_gradient, query, key, value, mask = arguments[4:9]
    of_rows = (compiled.laid_out(rows.new_empty(rows.shape), query) for rows in (query, key, value))
    return [*of_rows, mask.new_empty(mask.shape)] if mask_gradient else list(of_rows)


def _forward(options: Options, names: tuple[str, ...], *tensors: Any) -> tuple[Tensor, Tensor]:
    if not names:
        return _OPERATORS.attention(*tensors, *compiled.pack(options))
    extended = compiled.pack_extended(options, dict(zip(names, tensors[4:], strict=True)))
    return _OPERATORS.extended_attention(*tensors[:4], *extended)


def _by_operator(
    saved: Saved, options: Options, names: tuple[str, ...], mask_gradient: bool
) -> list[Tensor]:
    arguments = (*saved[4:8], mask_gradient, *saved[:4])
    folded = compiled.pack_extended(options._replace(enable_gqa=True), further_of(saved, names))
    return _OPERATORS.attention_backward(*arguments, *folded)


def _count(call: Call, mask_gradient: bool) -> None:
    """The forward operator runs without gradients, and so has counted only its own pass."""
    inputs = call.inputs()
    problem = backward_problem(inputs, mask_gradient)
    tally.count(problem)
    tally.note(served_pass(problem, select_backward(call, inputs, problem), problem.operation))


def _is_ours(call: Call) -> bool:
    """Whether a kernel of ours would serve real tensors of the sizes that are being traced."""
    tensors = call.tensors
    layouts = [(_examples(tensor.shape), _examples(tensor.stride())) for tensor in tensors]
    if any(None in (*sizes, *strides) for sizes, strides in layouts):
        return False  # a size depends on the data
    options = call.options._replace(window=_examples(call.options.window))
    training = call.needs_gradient
    kinds = [(t.dtype, t.device, training and t.requires_grad) for t in tensors]

    def is_ours() -> bool:
        query, key, value, *others = (
            torch.empty_strided(*layout, dtype=dtype, device=device, requires_grad=learns)
            for layout, (dtype, device, learns) in zip(layouts, kinds, strict=True)
        )
        mask = None if call.mask is None else others.pop(0)
        further = dict(zip(call.further, others, strict=True))
        real = replace(Call.parse(query, key, value, mask, options, **further), compiled=True)
        if real.refusal():
            return False
        selection = select(real, real.inputs())
        return selection.differentiates or isinstance(selection.server, Kernel)

    # The tracers' modes belong to this thread, and would turn a kernel's check into symbols too.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(is_ours).result()


def _examples(sizes: Any) -> Any:
    """Each symbol as the value that it has in this call, which adds no guard."""
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)
