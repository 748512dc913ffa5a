"""Defines the operators that stand for `attention` in compiled and exported programs.

A saved program loads only if they exist, so this module is imported as soon as PyTorch is. That may
be in the middle of importing any other module of ours, so it imports none until an operator runs.
"""

import functools
import importlib
from typing import Any

import torch

# Saved programs hold these arguments by name, so they never change.
_OPTIONS = (
    "bool is_causal, float? scale, bool enable_gqa, str align, SymInt? left, SymInt? right, "
    "float? softcap, bool return_lse, str? kernel"
)
_ARGUMENTS = f"Tensor query, Tensor key, Tensor value, Tensor? mask, {_OPTIONS}"
# For a compiled block of `sdpa_kernel`, for any other tensors, with their names, and for dropout.
_EXTENDED = f"{_ARGUMENTS}, str? block, str names, Tensor[] others, float dropout_p=0.0"
_OPERATORS = {"attention": _ARGUMENTS, "extended_attention": _EXTENDED}
_RAGGED = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor? key_offsets, "
    "Tensor? key_counts, Tensor? page_table, Tensor? sinks, Tensor? slopes, Tensor? query_descale, "
    "Tensor? key_descale, Tensor? value_descale, Tensor? dropout_seed, SymInt max_q, SymInt max_k, "
    f"float dropout_p, {_OPTIONS}"
)
_RESULTS = "Tensor output, Tensor lse, Tensor output_gradient, Tensor? lse_gradient"

# `torch.library.custom_op` would import dynamo at the first call, which takes a second.
_LIBRARY = torch.library.Library("attention_tuner", "DEF")


@functools.cache
def _compiled() -> Any:
    return importlib.import_module("tuner.runtime.compiled")


@functools.cache
def _training() -> Any:
    return importlib.import_module("tuner.runtime.compiled_training")


@functools.cache
def _ragged() -> Any:
    return importlib.import_module("tuner.runtime.ragged.compiled")


def _define(name: str, arguments: str) -> None:
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    _LIBRARY.define(f"{name}({arguments}) -> (Tensor, Tensor)", tags=tags)
    _LIBRARY.impl(name, lambda *values: _compiled().run(*values), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *values: _compiled().describe(*values), "Meta")
    # Only tracers call a kernel that is registered in this way, so it costs a served call nothing.
    operator = getattr(torch.ops.attention_tuner, name).default
    register = operator.py_impl(torch._C.DispatchKey.Autograd)
    register(lambda *values: _compiled().retrace(operator, *values))


def _define_training() -> None:
    """These two are only ever compiled, and no exported program has them."""
    schema = (
        f"trained_attention(str choice_key, bool pytorch_only, {_EXTENDED}) -> (Tensor, Tensor)"
    )
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, lambda *values: _training().decompose(*values), "CompositeImplicitAutograd")
    schema = f"attention_backward({_RESULTS}, bool mask_gradient, {_EXTENDED}) -> Tensor[]"
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, lambda *v: _training().run_backward(*v), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *v: _training().describe_backward(*v), "Meta")


def _define_ragged() -> None:
    tags = (torch.Tag.pt2_compliant_tag,)
    name = _LIBRARY.define(f"varlen_attention({_RAGGED}) -> (Tensor, Tensor)", tags=tags)
    _LIBRARY.impl(name, lambda *v: _ragged().run(*v), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *v: _ragged().describe(*v), "Meta")
    torch.library.register_autograd(
        f"attention_tuner::{name}",
        lambda *values: _ragged().differentiate(*values),
        setup_context=lambda ctx, inputs, output: _ragged().save(ctx, inputs, output),
        lib=_LIBRARY,
    )
    name = _LIBRARY.define(f"varlen_backward({_RESULTS}, {_RAGGED}) -> Tensor[]", tags=tags)
    _LIBRARY.impl(name, lambda *v: _ragged().run_backward(*v), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *v: _ragged().describe_backward(*v), "Meta")


_define_training()
_define_ragged()
for _name, _arguments in _OPERATORS.items():
    _define(_name, _arguments)
