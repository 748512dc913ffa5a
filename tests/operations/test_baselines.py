import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.families.test_features import DENSE, TREE
from tuner.core.problem import Problem
from tuner.measuring.loaded import baselines_for
from tuner.operations import OPERATIONS
from tuner.operations.backward import BACKWARD
from tuner.operations.forward import FORWARD
from tuner.operations.forward.baselines import needs_flash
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
ALWAYS = torch.tensor([0, 20, 40])  # keys that leave no row of a window without one
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BY_NAME = {kernel.backend: kernel for kernel in FORWARD.baselines}
FUSED, UNFUSED = ("cudnn", "flash", "efficient"), "unfused"


def baseline(backend, inputs):
    return BY_NAME[backend].bind(inputs)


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


@pytest.mark.parametrize("backend", ["flash", UNFUSED])
def test_a_feature_that_a_baseline_does_not_list_is_refused(backend):
    inputs = random_inputs(DENSE, "cpu")
    assert baseline(backend, inputs)
    assert baseline(backend, replace(inputs, problem=TREE)) is None


@pytest.mark.parametrize("operation", OPERATIONS.values())
def test_each_baseline_is_found_by_what_files_call_it(operation):
    assert all(operation.baseline(b.name, b.config) is b for b in operation.baselines)
    assert len({b.backend for b in operation.baselines}) == len(operation.baselines)


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("name", FEATURES)
def test_only_flash_attention_on_a_gpu_has_its_diagonal_at_the_bottom_right(name, on_gpu):
    problem = Problem(2, 4, 43, 32, **FEATURES[name])
    inputs = SimpleNamespace(problem=problem, query=SimpleNamespace(is_cuda=on_gpu))
    assert needs_flash(inputs) == (on_gpu and name == "bottom right")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("name", [*FEATURES, "capped"])
def test_every_backward_baseline_gives_every_gradient_of_each_set(name, dtype, device):
    options = {"dtype": dtype, "operation": "backward", "mask_gradient": True}
    problem = Problem(2, 4, 43, 32, **options, **FEATURES.get(name, {"softcap": 2.0}))
    sets = [random_inputs(problem, device, seed) for seed in (0, 1)]
    if problem.mask == "bool":
        sets = [
            inputs.changed(mask=inputs.mask.index_fill(3, ALWAYS.to(device), 1)) for inputs in sets
        ]
    served = {kernel: bound for kernel in BACKWARD.baselines if (bound := kernel.bind(sets[0]))}
    for (kernel, bound), inputs in itertools.product(served.items(), sets):
        kernel.prepare(bound, inputs)
    for inputs in sets:
        answer = BACKWARD.reference(inputs).values()
        for kernel, bound in served.items():
            for expected, found in zip(answer, bound.all_results(*inputs.tensors), strict=True):
                allowed = expected.tolerance * (1 if kernel.fused else 2)
                assert expected.error(found) <= allowed, (kernel.backend, expected.label)
    assert UNFUSED in [kernel.backend for kernel in served]
    if name in ("plain", "causal") or (problem.mask_gradient and device == "cuda"):
        assert any(kernel.fused for kernel in served)


@pytest.mark.parametrize("feature", ["sinks", "alibi"])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_only_unfused_attention_takes_sinks_and_slopes(operation, feature):
    options = {"kv_heads": 2, "causal": True, "mask": "bias", "mask_gradient": True, feature: True}
    problem = Problem(2, 4, 43, 32, kv_len=50, dtype="fp32", operation=operation.name, **options)
    inputs = random_inputs(problem, "cpu")
    [(kernel, bound)] = [(k, bound) for k in operation.baselines if (bound := k.bind(inputs))]
    kernel.prepare(bound, inputs)
    every = getattr(bound, "all_results", lambda *tensors: [bound(*tensors)])
    for expected, found in zip(operation.reference(inputs).values(), every(*inputs.tensors)):  # noqa: B905
        assert expected.error(found) <= 2 * expected.tolerance, expected.label
    assert kernel.backend == UNFUSED


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_baselines_drop_weights_at_the_problems_probability(operation, device):
    """With even weights and identity matrices, the output and dV show each weight."""
    problem = Problem(2, 4, 64, 64, dropout=0.25, operation=operation.name)
    inputs = random_inputs(problem, device)
    eye = torch.eye(64, dtype=torch.float16, device=device).repeat(2, 4, 1, 1)
    shown = {"query": eye * 0, "value": eye, "output_gradient": eye}
    inputs = inputs.with_tensors(*(shown.get(name, t) for name, t in inputs.named.items()))
    served = {k: bound for k in operation.baselines if (bound := k.bind(inputs))}
    assert len(served) > 1 if device == "cuda" else len(served) == 1
    for kernel, bound in served.items():
        kernel.prepare(bound, inputs)
        forward = operation is FORWARD
        weights = bound(*inputs.tensors) if forward else bound.all_results(*inputs.tensors)[2]
        assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02), kernel.backend
        assert weights.max().item() == pytest.approx(1 / 48, rel=0.01), kernel.backend


@pytest.mark.gpu
def test_a_graph_captures_a_backward_baseline_with_dropout_alone():
    inputs = random_inputs(Problem(2, 4, 128, 64, dropout=0.25, operation="backward"), "cuda")
    for kernel in BACKWARD.baselines:
        if bound := kernel.bind(inputs):
            kernel.prepare(bound, inputs)
            eager, graph = bound(*inputs.tensors), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = bound(*inputs.tensors)
            graph.replay()
            torch.testing.assert_close(replayed, eager, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "roles"),
    [
        ({}, ["rival"]),
        ({"heads": 1, "kv_heads": 1}, ["rival", "unfused"]),
        ({"dtype": "fp32"}, ["rival", "unfused"]),
        ({"softcap": 30.0}, ["unfused"]),
    ],
)
def test_a_cpu_is_spared_minutes_of_unfused_16_bit_attention_that_has_a_rival(changes, roles):
    inputs = random_inputs(replace(Problem(1, 8, 2048, 128), **changes), "cpu")
    assert list(baselines_for(inputs, FORWARD.baselines).values()) == roles
