import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn.functional import scaled_dot_product_attention

from tests.core.problems import problems, visible
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.operations.forward.reference import reference
from tuner.operations.inputs import random_inputs


def row_by_row(inputs):
    """The output and the log-sum-exp, from the definition, one score at a time."""
    problem, pairs = inputs.problem, visible(inputs.problem)
    query, key, value = (tensor.double().numpy() for tensor in inputs.tensors[:3])
    rows = query.shape[:3]
    if inputs.mask is not None:
        mask = inputs.mask.double().expand(*rows, problem.kv_len).numpy()
    output, totals = np.zeros((*rows, problem.v_head_dim)), np.zeros(rows)
    for b, h, (i, j) in itertools.product(range(problem.batch), range(problem.heads), pairs):
        kv_head = h * problem.kv_heads // problem.heads
        score = inputs.scale * query[b, h, i] @ key[b, kv_head, j]
        if problem.softcap:
            score = problem.softcap * math.tanh(score / problem.softcap)
        weight = math.exp(score + (mask[b, h, i, j] if problem.mask == "bias" else 0))
        weight *= mask[b, h, i, j] if problem.mask == "bool" else 1
        totals[b, h, i] += weight
        output[b, h, i] += weight * value[b, kv_head, j]
    output /= np.where(totals, totals, 1)[..., None]
    return torch.from_numpy(output), torch.from_numpy(totals).log()


@settings(max_examples=80)
@given(problems)
def test_it_equals_the_definition(problem):
    inputs = random_inputs(problem, "cpu")
    output, lse = row_by_row(inputs)
    answer = reference(inputs)["output"]
    assert answer.values.numel() == output.numel()
    assert answer.error(output) < 1e-12
    assert reference(inputs)["lse"].error(lse) < 1e-12


@pytest.mark.parametrize(("dtype", "most"), [("fp16", 2e-3), ("bf16", 2e-2), ("fp32", 3e-6)])
def test_the_tolerance_admits_pytorch_and_not_one_lost_key(dtype, most):
    inputs = random_inputs(Problem(1, 2, 256, 64, dtype=dtype), "cpu")
    query, key, value, _ = inputs.tensors
    answer = reference(inputs)["output"]
    assert answer.error(scaled_dot_product_attention(query, key, value)) < answer.tolerance < most
    short = scaled_dot_product_attention(query, key[:, :, :-1], value[:, :, :-1])
    assert answer.error(short) > answer.tolerance


def test_a_large_problem_is_sampled_with_its_corners():
    inputs = random_inputs(Problem(3, 2, 2048, 8, dtype="fp32", causal=True), "cpu")
    answer = reference(inputs)["output"]
    output = scaled_dot_product_attention(*inputs.tensors[:3], is_causal=True)
    assert answer.values.numel() < output.numel()
    assert answer.error(output) < answer.tolerance
    for corner in (0, -1):
        broken = output.clone()
        broken[corner, corner, corner, 0] = math.nan
        assert answer.error(broken) == math.inf


def test_inputs_that_are_not_finite_cannot_be_judged():
    inputs = random_inputs(Problem(1, 1, 4, 8), "cpu")
    with pytest.raises(TunerError, match="not finite"):
        reference(replace(inputs, value=inputs.value * math.inf))


def test_random_inputs_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    random_inputs(Problem(1, 1, 4, 8, mask="bool"), "cpu")
    assert torch.equal(torch.get_rng_state(), before)
