"""The forward pass: its tensors, and the struct in which kernels receive them."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from dataclasses import replace
from typing import TYPE_CHECKING

from tuner.core.dtypes import FP32, INT64
from tuner.core.problem import Problem
from tuner.operations.forward.baselines import BASELINES
from tuner.operations.operands import Layout, Operand
from tuner.operations.operation import Operation

if TYPE_CHECKING:
    from tuner.operations.expected import Reference
    from tuner.operations.inputs import Inputs

_QUERIES, _KEYS = ("batch", "heads", "q_len"), ("batch", "kv_heads", "kv_len")


class AttentionArgs(Structure):
    """That of kernels/common/args.h. Another operation's struct begins with it, as a subclass."""

    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "output", "mask", "lse")),
        ("workspace", c_void_p),
        *((f"{name}_strides", c_int64 * 3) for name in ("query", "key", "value", "output")),
        ("mask_strides", c_int64 * 4),
        *((name, c_int) for name in ("batch", "heads", "kv_heads", "q_len", "kv_len")),
        *((name, c_int) for name in ("band_first", "band_last")),
        *((name, c_float) for name in ("scale", "softcap", "dropout")),
        *((name, c_void_p) for name in ("dropout_seed", "sinks")),
    )


class Forward(Operation):
    name = "forward"
    read = (
        Operand("query", (*_QUERIES, "head_dim"), lambda variant: variant.element),
        Operand("key", (*_KEYS, "head_dim"), lambda variant: variant.element),
        Operand("value", (*_KEYS, "v_head_dim"), lambda variant: variant.element),
        Operand("mask", (*_QUERIES, "kv_len"), lambda variant: variant.mask_element, Layout.MASK),
        # Unit-normal sinks would weigh nothing beside a long row of scores.
        Operand(
            "sinks", ("heads",), lambda v: FP32 if v.sinks else None, Layout.CONTIGUOUS, spread=8
        ),
        Operand("dropout_seed", (), lambda v: INT64 if v.dropout else None, Layout.CONTIGUOUS),
    )
    written = (
        Operand("output", (*_QUERIES, "v_head_dim"), lambda variant: variant.element),
        Operand("lse", _QUERIES, lambda _: FP32, Layout.CONTIGUOUS, optional=True),
    )
    arguments = AttentionArgs
    baselines = BASELINES

    def flops_per_score(self, problem: Problem) -> int:
        return 2 * (problem.head_dim + problem.v_head_dim)

    def reference(self, inputs: "Inputs", exact_scores: bool = False) -> "Reference":
        from tuner.operations.forward.reference import reference

        return reference(inputs, exact_scores)

    def with_positive_scale(self, inputs: "Inputs") -> "Inputs":
        query, scale = inputs.query, inputs.scale
        return replace(inputs, query=-query if scale else query * 0, scale=-scale or 1.0)


FORWARD = Forward()
