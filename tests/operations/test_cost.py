from dataclasses import replace

from hypothesis import given, settings

from tests.core.problems import problems, visible
from tuner.operations import cost
from tuner.operations.inputs import random_inputs


@settings(max_examples=400)
@given(problems)
def test_work_equals_a_count_of_the_pairs(problem):
    pairs = visible(problem)
    assert cost.visible_pairs(problem) == len(pairs)
    width = problem.head_dim + problem.v_head_dim
    assert cost.flops(problem) == 2 * problem.batch * problem.heads * len(pairs) * width
    rows = problem.heads * problem.q_len + problem.kv_heads * len({key for _, key in pairs})
    unmasked = problem.batch * rows * width * problem.element.bytes
    assert cost.moved_bytes(replace(problem, mask="none")) == unmasked


@given(problems)
def test_tensor_bytes_are_those_of_real_tensors(problem):
    inputs = random_inputs(problem, "cpu")
    output = inputs.query.new_empty(*inputs.query.shape[:3], problem.v_head_dim)
    held = sum(tensor.nbytes for tensor in (*inputs.tensors, output) if tensor is not None)
    assert cost.moved_bytes(problem) <= cost.tensor_bytes(problem) == held
