"""Under `torch.compile`, what becomes of a call that needs gradients or has dropout.

Dynamo sees one operator. Autograd's tracer decomposes it into either an opaque operator for each
pass or, where `compiled_side.py` chooses PyTorch, PyTorch's own attention.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tuner.operations.dropout import SEED
from tuner.runtime import compiled, compiled_side, modes, tally
from tuner.runtime.call import Call, backward_problem
from tuner.runtime.compiled_side import examples
from tuner.runtime.dropout import draw_seed
from tuner.runtime.explanation import Selection
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.gradients import Saved, differentiable, further_of, gradients
from tuner.runtime.options import Options
from tuner.runtime.routes import folding
from tuner.runtime.selection import REENTRANT, for_both_passes, select, select_backward
from tuner.runtime.serving import count_once, served, served_pass
from tuner.store.evidence import SOURCE

_OPERATORS = torch.ops.attention_tuner
_UNKNOWN_SIZES = "a size depends on the data, so the compiled call is PyTorch's"
_OUTVOTED = "a compiled call has one side at all sizes, and the entries of its class favour PyTorch"


def decompose(_choice_key: str, pytorch_only: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The body of `trained_attention`: our operators for both passes, or PyTorch's attention.

    `_choice_key` changes with whatever decides that, so no compiler's cache keeps an old choice.
    """
    query, key, value, mask = arguments[:4]
    # A back end may run dynamo's graph as it is.
    if modes.is_ordinary(query, key, value, mask) and not pytorch_only:
        return compiled.run(*arguments)
    options, further, _ = compiled.unpack(*arguments[4:])
    call = Call(query, key, value, mask, options, further)
    with modes.without_autocast():
        if pytorch_only or not compiled_side.is_ours(call):
            # Only dynamo's own pass has bare fake tensors, and no cache on disk stands in for it.
            if tally.is_counting() and isinstance(query, FakeTensor):
                _count_as_pytorchs(call, pytorch_only)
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
    if tally.recording or tally.watching:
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


def _count_as_pytorchs(call: Call, pytorch_only: bool) -> None:
    """No code of ours will run in its graph, so it is counted now, at the sizes that it has now."""
    if compiled_side.has_unknown_sizes(call):
        unknown = Selection(lambda: ("unsupported", _UNKNOWN_SIZES))
        tally.note(*served(call, None, for_both_passes(call, unknown)))
        return

    def count(real: Call) -> None:
        selection = (
            REENTRANT if pytorch_only else select(real, None if real.refusal() else real.inputs())
        )
        is_outvoted = compiled_side.is_by_kernels(selection)
        count_once(real, Selection(lambda: (SOURCE, _OUTVOTED)) if is_outvoted else selection)

    layouts = [(examples(tensor.shape), examples(tensor.stride())) for tensor in call.tensors]
    compiled_side.on_real_tensors(count, call, layouts, examples(call.options.window))
