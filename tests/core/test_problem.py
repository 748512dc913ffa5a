import itertools
import math

import pytest
from hypothesis import given

from tests.core.problems import problems, visible
from tuner.core.errors import UsageError
from tuner.core.problem import Problem, Variant
from tuner.core.workload import parse_shape
from tuner.store.files import from_plain


@given(problems)
def test_the_band_is_what_the_flags_mean(problem):
    first, last = problem.band
    pairs = itertools.product(range(problem.q_len), range(problem.kv_len))
    assert {(i, j) for i, j in pairs if first <= j - i <= last} == visible(problem)


@given(problems)
def test_its_text_names_it_whatever_order_a_file_gave_the_fields(problem):
    assert vars(parse_shape(problem.as_shape()).problem) == vars(problem)
    backwards = dict(reversed(problem.stated().items()))
    assert from_plain(backwards, Problem).as_shape() == problem.as_shape()


def test_only_fields_that_matter_tell_problems_apart():
    plain = Problem(1, 2, 3, 8, kv_len=5)
    assert (plain.kv_heads, plain.v_head_dim) == (2, 8)
    for idle in ({"layout": "bhld"}, {"align": "bottom_right"}, {"mask_shape": "b11k"}):
        assert {Problem(1, 2, 3, 8, kv_len=5, **idle)} == {plain}
    causal = Problem(1, 2, 3, 8, kv_len=5, causal=True)
    assert causal != Problem(1, 2, 3, 8, kv_len=5, causal=True, align="bottom_right")


def test_a_variant_pads_head_sizes_and_ignores_other_sizes():
    problem = Problem(7, 2, 100, 33, v_head_dim=8, mask="bias", softcap=30.0)
    assert problem.variant() == Variant("fp16", 40, 8, "bias", True)
    assert problem.variant(fp32_bias=True).mask_bytes == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_len": 0}, "kv_len must be from 1"),
        ({"kv_len": 2**31}, "kv_len must be from 1"),
        ({"kv_heads": 3}, "kv_heads 3 does not divide heads 4"),
        ({"mask": "bais"}, "did you mean 'bias'"),
        ({"mask": "bool", "mask_shape": "bk"}, "such as b11k"),
        ({"window_left": -1}, "leave it out for no bound"),
        ({"softcap": math.nan}, "softcap must be above 0"),
    ],
)
def test_impossible_values_are_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        Problem(1, 4, 3, 8, **fields)
