"""Chooses what serves a call: its passes together, where one restricts the other."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch.utils._python_dispatch import _disable_current_modes

from tuner.backends import open_backend
from tuner.core import forks
from tuner.core.errors import unknown
from tuner.core.problem import Problem
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import Inputs
from tuner.runtime import back_ends, catalog, dropout, pytorch
from tuner.runtime.call import Call
from tuner.runtime.explanation import Selection
from tuner.runtime.ragged.call import RaggedCall
from tuner.runtime.selector import NotLoaded, Selector, provenance

_ONLY_MATH = (
    "only PyTorch's math back end is enabled, as in sdpa_kernel(SDPBackend.MATH), so that serves; "
    'pass kernel="own" for one of ours'
)
_NOT_LOADED = (
    "a kernel cannot be loaded during a graph capture, so PyTorch serves its calls in this graph; "
    "call tuner.preload(workload) before capturing"
)
_REENTRANT = (
    "a reentrant checkpoint may recompute it outside patch(), so its dropout is PyTorch's; "
    "pass use_reentrant=False"
)
REENTRANT = Selection(lambda: ("unsupported", _REENTRANT))


def require_kernel_name(wanted: str | None) -> None:
    if wanted is not None and wanted not in (names := ("own", "torch", *catalog.family_names())):
        raise unknown("kernel", wanted, names)


@forks.delayed()
def select(call: Call, inputs: Inputs | None) -> Selection:
    """`inputs` is None if the call is beyond every kernel."""
    return for_both_passes(call, _unless_capturing(lambda: _select(call, inputs)))


def for_both_passes(call: Call, selection: Selection) -> Selection:
    if selection.backward is None and call.needs_gradient:  # PyTorch computes both passes
        return replace(selection, backward=selection)
    return selection


def is_ours_outside_modes(call: Call) -> bool:
    """Whether a kernel of ours would serve it if no dispatch mode were open."""
    with _disable_current_modes():
        return not call.refusal() and isinstance(select(call, call.inputs()).server, Kernel)


@forks.delayed()
def select_backward(call: Call, inputs: Inputs, problem: Problem) -> Selection:
    """The best of our kernels, for a call whose forward pass has run and counts on one."""
    call = replace(call, options=call.options._replace(kernel=call.options.kernel or "own"))
    return _unless_capturing(Selector(call, inputs, problem).best)


@forks.delayed()
def select_pass(call: RaggedCall, inputs: Inputs | None, problem: Problem | None) -> Selection:
    """Any forward pass of a ragged call suits any backward pass, so each is chosen by itself."""
    if settled := _without_a_choice(call, inputs):
        return settled
    assert inputs and problem
    return _unless_capturing(Selector(call, inputs, problem).best)


def _unless_capturing(choose: Callable[[], Selection]) -> Selection:
    try:
        return choose()
    except NotLoaded:
        catalog.warn_once(_NOT_LOADED)
        return Selection(lambda: ("unsupported", _NOT_LOADED), reusable=False)


def _without_a_choice(call: Call | RaggedCall, inputs: Inputs | None) -> Selection | None:
    wanted = call.options.kernel
    require_kernel_name(wanted)
    if inputs is None:
        return Selection(lambda: ("unsupported", call.refusal() or ""), reusable=False)
    if wanted in (None, "torch") and back_ends.only_math():
        return Selection(lambda: ("unsupported", _ONLY_MATH), back_end="math")
    return None


def _select(call: Call, inputs: Inputs | None) -> Selection:
    if settled := _without_a_choice(call, inputs):
        return settled
    assert inputs
    if call.options.dropout_p:
        return _with_dropout(call, inputs)
    if not call.needs_gradient:
        return Selector(call, inputs, inputs.problem).best()
    # The backward pass takes most of the time, so it decides. PyTorch's needs PyTorch's forward.
    backward = Selector(call, inputs, call.problems(inputs)[-1]).best()
    if not isinstance(backward.server, Kernel):
        return backward if backward.back_end else replace(backward, server=None)
    forward = _forward_with_lse(call, inputs)
    return replace(forward, backward=backward) if forward.server else forward


def _with_dropout(call: Call, inputs: Inputs) -> Selection:
    """Both passes must have one mask, so both are PyTorch's or neither is."""
    wanted, last_pass = call.options.kernel, call.problems(inputs)[-1]
    device = open_backend(str(inputs.query.device)).device
    if dropout.is_left_to_pytorch(call, inputs, device):
        match = dropout.deciding_match(inputs, device)
        if match and match.entry.kernel == "torch":
            return Selection(functools.partial(provenance, match))
        return Selector(call, inputs, last_pass).as_it_came()
    why = "one of ours was asked for" if wanted else "its dropout has our mask"
    own = replace(call, options=call.options._replace(kernel=wanted or "own"))
    selector = Selector(own, inputs, inputs.problem)
    forward = selector.measured() or selector.default(why)
    if forward.server is None or not call.needs_gradient:
        return forward
    selector = Selector(own, inputs, last_pass)
    backward = _unless_capturing(lambda: selector.measured() or selector.default(why))
    return replace(forward, backward=backward, reusable=backward.reusable)


def _forward_with_lse(call: Call, inputs: Inputs) -> Selection:
    fastest = Selector(call, inputs, inputs.problem).measured()
    if fastest and fastest.back_end and (both := pytorch.with_lse(fastest.back_end, inputs)):
        return replace(fastest, server=both)
    with_lse = replace(call, options=call.options._replace(return_lse=True))
    selector = Selector(with_lse, inputs, inputs.problem)
    return selector.measured() or selector.default("the backward pass is ours")
