import pytest
import torch

from tuner.core.problem import Problem
from tuner.jit.baselines import FUSED, UNFUSED, baseline
from tuner.operations.forward.reference import reference
from tuner.operations.inputs import random_inputs

FEATURES = {
    "plain": {},
    "causal": {"causal": True},
    "causal, more keys": {"causal": True, "kv_len": 75},
    "bottom right": {"causal": True, "kv_len": 75, "align": "bottom_right"},
    "window": {"window_left": 7, "window_right": 3},
    "grouped heads": {"kv_heads": 2, "layout": "bhld"},
    "bias": {"mask": "bias"},
    "causal with a shared bias": {"mask": "bias", "mask_shape": "1hqk", "causal": True},
    "padding in a window": {"mask": "bool", "mask_shape": "b11k", "window_left": 20},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("name", FEATURES)
def test_every_back_end_that_serves_a_problem_computes_it(name, dtype, device):
    inputs = random_inputs(Problem(2, 4, 43, 32, dtype=dtype, **FEATURES[name]), device)
    if inputs.problem.mask == "bool":
        inputs.mask[..., -1] = True  # unfused attention has no answer for a row with no key
    served = {backend: baseline(backend, inputs) for backend in (*FUSED, UNFUSED)}
    answer = reference(inputs)["output"]
    for backend, attend in served.items():
        if attend:
            # Unfused attention also rounds its scores to the input type, as models do.
            allowed = answer.tolerance * (2 if backend == UNFUSED else 1)
            assert answer.error(attend(*inputs.tensors)) <= allowed, backend
    assert served[UNFUSED]
    if device == "cpu" or dtype == "fp16":
        assert any(served[backend] for backend in FUSED)


@pytest.mark.parametrize("feature", [{"softcap": 2.0}, {"v_head_dim": 16}])
def test_only_unfused_attention_serves_what_the_fused_operator_cannot(feature):
    inputs = random_inputs(Problem(1, 2, 20, 32, dtype="fp32", **feature), "cpu")
    assert [baseline(backend, inputs) for backend in FUSED] == [None] * len(FUSED)
    answer = reference(inputs)["output"]
    assert answer.error(baseline(UNFUSED, inputs)(*inputs.tensors)) <= answer.tolerance


@pytest.mark.parametrize("backend", ["flash", UNFUSED])
def test_a_callable_reads_the_tensors_that_it_is_given_and_changes_none(backend):
    problem = Problem(1, 2, 20, 32, dtype="fp32", mask="bias", window_left=5)
    attend = baseline(backend, random_inputs(problem, "cpu", seed=1))
    other, copy = (random_inputs(problem, "cpu", seed=2) for _ in range(2))
    answer = reference(copy)["output"]
    assert answer.error(attend(*other.tensors)) <= answer.tolerance
    assert all(map(torch.equal, other.tensors, copy.tensors))
