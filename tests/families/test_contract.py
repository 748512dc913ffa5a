"""What every family owes its callers: the doctor's hard inputs, judged by the tests' answers."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.answers import assert_right
from tuner.families import NAMES
from tuner.jobs.doctor.contract.hard_inputs import GPU_ONLY, HARD_INPUTS, check_shape
from tuner.jobs.doctor.contract.served import VARIANTS, NotServed, Served


class ServedOrSkipped(Served):
    def require_served(self, *sizes):
        try:
            super().require_served(*sizes)
        except NotServed as refusal:
            pytest.skip(f"{self.family.name}: {refusal}")


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in NAMES if name != "cpu"]


@functools.cache
def prepared(name):
    served = ServedOrSkipped(name, "cpu" if name == "cpu" else "cuda", assert_right)
    served.require_served()
    served.compile_on_all_cores()
    return served


@pytest.fixture(params=["cpu", *ON_GPU])
def served(request):
    return prepared(request.param)


@pytest.mark.parametrize("name", [name for name in HARD_INPUTS if name not in GPU_ONLY])
def test_a_hard_input(served, name):
    HARD_INPUTS[name](served)


@pytest.mark.parametrize("served", ON_GPU, indirect=True)
@pytest.mark.parametrize("name", sorted(GPU_ONLY))
def test_a_hard_input_for_gpus(served, name):
    HARD_INPUTS[name](served)


@pytest.mark.parametrize("served", ON_GPU, indirect=True)
def test_tensors_on_another_device_than_the_current_one(served):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        served.check(*(tensor.to("cuda:1") for tensor in served.qkv(2, 4, 100)))
        assert torch.cuda.current_device() == 0


LENGTHS = st.integers(1, 300) | st.sampled_from([1, 2, 16, 63, 64, 65, 127, 128, 129, 256])
REACHES = st.none() | st.integers(0, 150)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_any_shape_band_and_mask_matches_float64(served, variant):
    served.require_served(*variant[:3])

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(
        sizes=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 5), LENGTHS, LENGTHS),
        broadcast=st.tuples(*[st.booleans()] * 4),
        heads_first=st.booleans(),
        is_causal=st.booleans(),
        align=st.sampled_from(["top_left", "bottom_right"]),
        window=st.none() | st.tuples(REACHES, REACHES),
        scale=st.sampled_from([None, 0.5, -0.1]),
    )
    def holds(**choices):
        check_shape(served, variant, **choices)

    holds()
