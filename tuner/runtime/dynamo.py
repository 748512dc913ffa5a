"""Makes `torch.compile` trace PyTorch's attention as our operator while `patch` is on.

The change is made in dynamo's own graph and under a guard. So compiled code follows `patch` as it
begins and ends, and no cache on disk mistakes one of the two graphs for the other.

It is imported as soon as dynamo is, which may be in the middle of importing any other module of
ours, so it imports none until a call is traced.
"""

import importlib
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tuner.runtime import hooks


def _attention(variable: Any, tx: Any, *arguments: Any, **keywords: Any) -> Any:
    """A handler of dynamo's. With None it traces the call as usual."""
    if not _is_patched(tx):
        return None
    stand_ins = importlib.import_module("tuner.runtime.traced_patch")
    # PyTorch judges the call first, with the errors that callers expect, and lays out its result.
    theirs = _inline(tx, stand_ins.by_pytorch, arguments, keywords)
    if not _inline(tx, stand_ins.is_ours, arguments, keywords).as_python_constant():
        return theirs
    node = theirs.as_proxy().node
    order = ConstantVariable.create(_outermost_first(node.meta["example_value"].stride()))
    tx.output.remove_node(node)
    drops = _inline(tx, stand_ins.has_dropout, arguments, keywords).as_python_constant()
    pytorch_only = ConstantVariable.create(drops and _is_reentrant(tx))
    return _inline(tx, stand_ins.by_us, (order, pytorch_only, *arguments), keywords)


def _multihead(variable: Any, tx: Any, *arguments: Any, **keywords: Any) -> Any:
    """Dynamo would put this function in the graph whole, with its attention out of sight."""
    return _inline(tx, variable.value, arguments, keywords) if _is_patched(tx) else None


def _is_patched(tx: Any) -> bool:
    # An exported program outlives the block, and our own calls of PyTorch's function mean it.
    if torch.compiler.is_exporting() or tx.f_globals.get("__package__") == __package__:
        return False
    flag = AttrSource(tx.import_source(hooks.__name__), "patched")
    install_guard(flag.make_guard(GuardBuilder.CONSTANT_MATCH))
    return hooks.patched


def _is_reentrant(tx: Any) -> bool:
    """Whether the compiled code is called by a reentrant checkpoint, which is not compiled."""
    module = importlib.import_module("tuner.runtime.checkpointing")
    answer = CallFunctionNoArgsSource(AttrSource(tx.import_source(module.__name__), "is_reentrant"))
    install_guard(answer.make_guard(GuardBuilder.CONSTANT_MATCH))
    return module.is_reentrant()


def _inline(tx: Any, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return tx.inline_user_function_return(UserFunctionVariable(function), list(arguments), keywords)


def _outermost_first(strides: tuple[Any, ...]) -> tuple[int, ...]:
    """The dimensions by falling stride. Strides may be symbols, which `sorted` cannot compare."""
    order: list[int] = []
    for dim, stride in enumerate(strides):
        order.insert(sum(not guard_or_false(strides[other] < stride) for other in order), dim)
    return tuple(order)


TorchInGraphFunctionVariable._get_handlers().update(
    {
        torch._C._nn.scaled_dot_product_attention: _attention,
        torch.nn.functional.multi_head_attention_forward: _multihead,
    }
)
