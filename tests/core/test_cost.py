from dataclasses import replace

import pytest
from hypothesis import given, settings

from tests.core.problems import problems, visible
from tests.devices import H100
from tuner.core import cost
from tuner.core.device import Device
from tuner.core.inputs import random_inputs
from tuner.core.problem import DTYPE_BYTES, Problem


@settings(max_examples=400)
@given(problems)
def test_work_equals_a_count_of_the_pairs(problem):
    pairs = visible(problem)
    assert cost.visible_pairs(problem) == len(pairs)
    width = problem.head_dim + problem.v_head_dim
    assert cost.flops(problem) == 2 * problem.batch * problem.heads * len(pairs) * width
    rows = problem.heads * problem.q_len + problem.kv_heads * len({key for _, key in pairs})
    unmasked = problem.batch * rows * width * DTYPE_BYTES[problem.dtype]
    assert cost.moved_bytes(replace(problem, mask="none")) == unmasked


@given(problems)
def test_tensor_bytes_are_those_of_real_tensors(problem):
    inputs = random_inputs(problem, "cpu")
    output = inputs.query.new_empty(*inputs.query.shape[:3], problem.v_head_dim)
    held = sum(tensor.nbytes for tensor in (*inputs.tensors, output) if tensor is not None)
    assert cost.moved_bytes(problem) <= cost.tensor_bytes(problem) == held


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    chess = Problem(64, 24, 64, 32, mask="bias")
    assert cost.floor_us(chess, H100) == pytest.approx(37.7e6 / 3.35e6, rel=0.01)
    long = Problem(1, 32, 8192, 128)
    assert cost.floor_us(long, H100) == pytest.approx(4 * 32 * 8192**2 * 128 / 1070e6, rel=0.01)


def test_there_is_no_floor_where_the_peaks_or_the_work_are_unknown():
    assert cost.floor_us(Problem(1, 1, 64, 32), Device("cpu", "any", "avx2", "none", 2)) is None
    assert cost.floor_us(Problem(1, 1, 64, 32, mask="bool"), H100) is None
