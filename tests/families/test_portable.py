"""Hard inputs that `mma` and `simt` must both get right, on the emulator."""

from dataclasses import replace

import pytest
import torch

from tests.devices import GTX_1080, H100
from tests.emulator.emulator import Emulator
from tests.samples import assert_passes, biased
from tuner.core.problem import Problem
from tuner.families import built_in
from tuner.operations.inputs import random_inputs


@pytest.fixture(params=["mma", "simt"])
def kernel(request):
    """For fp16 heads of 32 with a bias."""
    family, problem = built_in(request.param), Problem(1, 2, 256, 32, mask="bias")
    variant = problem.variant()
    if family.name == "mma":
        return Emulator(H100).kernel(family, variant, family.complete({}))
    return Emulator(GTX_1080).kernel(family, variant, family.starts(problem, variant, GTX_1080)[0])


def test_a_long_sum_does_not_overflow_fp16(kernel):
    inputs = biased(1, 4096)
    inputs.query.zero_(), inputs.mask.zero_(), inputs.value.fill_(1000)
    assert (kernel(inputs)[0] == 1000).all()


def test_a_bias_may_have_any_strides_and_alignment(kernel):
    odd, even = biased(43, 43), biased(128, 128)
    shifted = even.mask.new_empty(even.mask.numel() + 1)[1:].view_as(even.mask).copy_(even.mask)
    others = [replace(even, mask=mask) for mask in (shifted, even.mask.mT)]
    assert_passes(kernel, odd, even, *others)


@pytest.mark.parametrize("far_dim", [0, 1, 2], ids=["batch", "head", "row"])
def test_offsets_above_2_to_the_31(kernel, far_dim):
    dense = random_inputs(Problem(3, 3, 3, 32, mask="bias"), "cpu")
    strides = [9 * 32, 3 * 32, 32, 1]
    strides[far_dim] = 2**30 + 1024
    memory = torch.empty(2**31 + 2**15, dtype=torch.float16)  # only written pages are real
    query, key, value, mask = (
        memory.as_strided(t.shape, strides, 4096 * n).copy_(t) for n, t in enumerate(dense.tensors)
    )
    far = replace(dense, query=query, key=key, value=value, mask=mask)
    assert torch.equal(kernel(far)[0], kernel(dense)[0])
