"""Serves calls on real tensors. A warm call is one dictionary look-up and one launch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad

from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.operations.dropout import SEED
from tuner.operations.inputs import Inputs
from tuner.runtime import fp8, modes, pytorch, tally
from tuner.runtime.call import Call, Result
from tuner.runtime.catalog import routes
from tuner.runtime.checkpointing import is_reentrant
from tuner.runtime.dropout import draw_seed
from tuner.runtime.explanation import Selection
from tuner.runtime.modes import function_mode
from tuner.runtime.options import Options, without_causal_bias
from tuner.runtime.routes import Route, route_for, unpatched, with_strides
from tuner.runtime.selection import for_both_passes, is_ours_outside_modes, select
from tuner.runtime.signatures import read_signature


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    pytorch_layout: bool = False,
    further: Mapping[str, Tensor] | None = None,
    compiled: bool = False,
) -> Any:
    """Autocast must be off. `further` and `compiled` are those of a `Call`.

    With `pytorch_layout` it stands in for PyTorch's attention, and the output has the strides that
    this would give it.
    """
    tensors: tuple[Any, ...] = (query, key, value, mask)
    described_by: tuple[Any, ...] = (query, key, value, mask, options)
    if further:
        tensors += tuple(further.values())
        described_by = (*tensors, options)
    try:
        if function_mode():  # it would be shown each attribute that is read, at 2 us apiece
            with modes.without_function_modes():
                described = read_signature(*described_by)
        else:
            described = read_signature(*described_by)
        # All that a route depends on. Of the gradients, only the mask's changes the kernel.
        signature: object = described and (
            described,
            is_grad_enabled() and _any_requires_grad(*tensors) and 1 + _any_requires_grad(mask),
            options,
            pytorch_layout,
            (compiled, *further) if further else compiled,
        )
        route = routes.get(signature)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        signature = route = None  # a tensor is not dense, or an option cannot be hashed
    if route is None:
        given = Call(query, key, value, mask, options, further or {}, compiled)
        return _first_call(given, pytorch_layout, signature)
    return route(*tensors)


def _first_call(given: Call, pytorch_layout: bool, signature: object) -> Result:
    # A route is kept under values that cannot change, so other options are turned into those.
    constant = given.options.constant
    options = given.options if constant else given.options.validated()
    mask, options = without_causal_bias(given.mask, options)
    tensors = (given.query, given.key, given.value, mask)
    if options is not given.options and not options.tensors:
        return serve(*tensors, options, pytorch_layout, given.further, given.compiled)
    call = Call.parse(*tensors, options, **given.further)
    call = replace(call, compiled=True) if given.compiled else call
    if pytorch_layout and fp8.is_fp8(call.key):
        raise UsageError("PyTorch's attention takes no FP8; call tuner.attention")
    inputs = None if call.refusal() else call.inputs()
    if inputs is None and call.lacks_seed and is_reentrant() and is_ours_outside_modes(call):
        # The checkpoint's other pass may run outside the mode, so the operators apply our mask.
        call = replace(call, further={**call.further, SEED: draw_seed(call.query.device)})
    selection = select(call, inputs)
    route = route_for(call, inputs, selection)
    if pytorch_layout and options.dropout_p and selection.server is None:
        route = unpatched(options)  # down to the random numbers that it draws
    elif pytorch_layout and inputs:
        route = with_strides(route, call, pytorch.output_strides(call))
    if tally.recording and inputs:
        route = _counting(route, partial(tally.count, *call.problems(inputs)))
    if tally.watching:
        route = _counting(route, partial(tally.note, *served(call, inputs, selection)))
    if selection.reusable and constant and signature is not None:
        routes.remember(signature, route)
    return route(*tensors, *call.further.values())


def count_once(call: Call, selection: Selection) -> None:
    """For a call that goes to PyTorch by no route of ours."""
    inputs = None if call.refusal() else call.inputs()
    if inputs:
        tally.count(*call.problems(inputs))
    if tally.watching:
        tally.note(*served(call, inputs, for_both_passes(call, selection)))


def served(call: Call, inputs: Inputs | None, selection: Selection) -> list[tally.ServedPass]:
    """What `watch` keeps of each pass of a call, which is none of its tensors."""
    problems: Sequence[Problem | str] = call.problems(inputs) if inputs else [call.in_words()] * 2
    passes = zip(problems, (selection, selection.backward), ("forward", "backward"), strict=False)
    return [served_pass(problem, chosen, name) for problem, chosen, name in passes if chosen]


def served_pass(problem: Problem | str, selection: Selection, operation: str) -> tally.ServedPass:
    told, command = selection.explanation(), selection.tuning_command()
    return tally.ServedPass(problem, told.kernel, told.source, told.reason, command, operation)


def _counting(route: Route, count: Callable[[], None]) -> Route:
    def counting(*tensors: Tensor | None) -> Result:
        count()
        return route(*tensors)

    return counting
