"""The hard inputs of the backward pass: the awkward and extreme cases of the numerical check."""

import functools
from collections.abc import Callable

from tuner.backends.compiler import CompileError
from tuner.core.problem import Variant
from tuner.jit.build import build
from tuner.jit.cases import real_cases
from tuner.jit.check import check_fully
from tuner.jit.kernel import Kernel
from tuner.jobs.doctor.contract.served import NotServed, Served, require
from tuner.operations.inputs import random_inputs

# Every variant that the backward pass's contract compiles.
PLAIN = Variant("fp16", 128, 128, "none", False, "backward")
BIASED = Variant("bf16", 64, 64, "bias", False, "backward", mask_gradient=True)
VARIANTS = [
    PLAIN,
    BIASED,
    Variant("fp16", 32, 32, "bias", False, "backward", mask_gradient=True),
    Variant("bf16", 64, 64, "bool", True, "backward"),
    Variant("bf16", 256, 256, "bias_fp32", True, "backward"),
    Variant("fp16", 40, 24, "bias_fp32", False, "backward", mask_gradient=True),
    Variant("fp32", 64, 64, "bias", False, "backward", mask_gradient=True),
]


def passes_the_whole_check(served: Served, variant: Variant) -> None:
    family, backend = served.family, served.backend
    problem = variant.problem(batch=2, heads=4, kv_heads=2, q_len=200, kv_len=264)
    if refusal := family.refusal(problem, backend.device):
        raise NotServed(refusal)
    if not (starts := family.starts(problem, variant, backend.device)):
        raise NotServed(f"no config fits {problem}")
    served.config = dict(starts[0])
    try:
        binary = build(family.source(variant, starts[0], backend.device))
    except CompileError as error:
        raise AssertionError(f"it cannot be built ({error})") from None
    inputs = random_inputs(problem, backend.torch_device, 0, variant.mask == "bias_fp32")
    kernel = Kernel(backend, family, variant, starts[0], binary)
    fault = check_fully(kernel, problem, real_cases(inputs)).fault
    require(fault is None, f"it failed its check {fault}")


BACKWARD_INPUTS: dict[str, Callable[[Served], None]] = {
    f"gradients, variant={(v.dtype, v.head_dim, v.v_head_dim, v.mask)}": functools.partial(
        passes_the_whole_check, variant=v
    )
    for v in VARIANTS
}
