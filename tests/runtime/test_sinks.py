"""`sinks`, and through them any tensor beside the usual four, on every route."""

import pytest
import torch

import tuner
from tests.runtime.answers import assert_right, normal, qkv
from tests.runtime.training import (
    assert_same,
    assert_trains,
    bias,
    compiled,
    exact,
    learning,
    ours,
    weighted,
)
from tuner.core.workload import read_workload


def sinks(heads=4, **place):
    return 3 * normal(heads, seed=7, **place)


def gradients(function, *tensors, loss=weighted, **options):
    """The last tensor is the sinks."""
    result = function(*tensors[:-1], sinks=tensors[-1], **options)
    return torch.autograd.grad(loss(result), [t for t in tensors if t.requires_grad])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kernel", [None, "torch"])
def test_sinks_of_any_dtype_and_stride(device, kernel, dtype):
    tensors = qkv(2, 4, 19, 7, kv_heads=2, device=device)
    options = {"is_causal": True, "align": "bottom_right", "enable_gqa": True}
    for values in (sinks(dtype=dtype, device=device), sinks(8, dtype=dtype, device=device)[::2]):
        for given in (values, values.flip(0)):  # the second may take the first's route
            result = tuner.attention(
                *tensors, sinks=given, return_lse=True, kernel=kernel, **options
            )
            assert_right(result, *tensors, sinks=given, **options)
    told = tuner.explain(*tensors, sinks=values, kernel=kernel, **options)
    assert (told.kernel == "torch") == (kernel == "torch")
    assert_right(tuner.attention(*tensors, kernel=kernel, **options), *tensors, **options)


@pytest.mark.parametrize("kernel", ["own", "torch"])
@pytest.mark.parametrize("outer", [(), (4,), (2, 3, 4)])
def test_other_ranks(kernel, outer):
    tensors = [normal(*outer, 9, 64, seed=n).requires_grad_() for n in range(3)]
    tensors.append(sinks(4 if outer else 1).requires_grad_())
    assert_same(gradients(tuner.attention, *tensors, kernel=kernel), gradients(exact, *tensors))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (torch.zeros(3), r"sinks must be \[heads\], here \[4\], not \[3\]"),
        (torch.zeros(4, dtype=torch.int32), "sinks must have a floating-point dtype"),
        ([0.0] * 4, "sinks must be a tensor"),
        (torch.zeros(4, device="meta"), "sinks is on meta"),
    ],
)
def test_bad_sinks_are_refused(given, words):
    with pytest.raises(ValueError, match=words):
        tuner.attention(*qkv(), sinks=given)


@pytest.mark.parametrize("alone", [False, True])
def test_the_gradient_of_sinks_beside_our_backward_pass(device, alone):
    tensors = [t.requires_grad_(not alone) for t in learning(device=device)]
    learnt = sinks(device=device).requires_grad_()
    options = {"return_lse": True, "window": (5, 2)}
    found = gradients(tuner.attention, *tensors, learnt, **options)
    assert_same(found, gradients(exact, *tensors, learnt, **options))
    assert tuner.explain(*tensors, sinks=learnt, **options).backward.kernel.endswith(".backward")


def test_a_tensor_with_no_formula_gets_its_gradient_from_autograd(monkeypatch):
    monkeypatch.setattr("tuner.runtime.gradients._FORMULAS", {})
    tensors = [*learning(), sinks().requires_grad_()]
    for function in (ours, compiled(ours)):
        assert_same(gradients(function, *tensors), gradients(exact, *tensors))


def test_sinks_beside_a_learnt_bias_of_lower_rank():
    assert not assert_trains(ours, *learning(), bias(19, 19), sinks=sinks(dtype=torch.bfloat16))


def test_a_sink_of_minus_infinity_in_a_row_that_sees_no_key_has_no_gradient():
    tensors = [*learning(2, 4, 19, 7), torch.full((4,), -torch.inf, requires_grad=True)]
    for kernel in ("own", "torch"):
        options = {"is_causal": True, "align": "bottom_right", "kernel": kernel}
        *others, of_sinks = gradients(tuner.attention, *tensors, **options)
        assert not of_sinks.any()
        assert all(gradient.isfinite().all() for gradient in others)


def test_second_derivatives():
    *rows, learnt = leaves = [*learning(1, 4, 7), sinks().requires_grad_()]

    def penalty(function):
        loss = function(*rows, sinks=learnt).square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    assert_same(penalty(ours), penalty(exact))


def test_compiled_with_gradients_and_without(device):
    function = compiled(tuner.attention, dynamic=True)
    tensors = [*learning(device=device), sinks(device=device).requires_grad_()]
    with tuner.watch() as watched:
        assert_same(gradients(function, *tensors), gradients(exact, *tensors))
        with torch.no_grad():
            assert_right(function(*tensors[:3], sinks=tensors[3]), *tensors[:3], sinks=tensors[3])
    assert [(r.operation, r.calls) for r in watched.rows] == [("forward", 2), ("backward", 1)]
    assert all(row.kernel != "torch" and "sinks" in row.problem for row in watched.rows)


@pytest.mark.parametrize("learnt", [False, True])
def test_an_exported_program_keeps_its_sinks(learnt):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sinks = torch.nn.Parameter(sinks(), requires_grad=learnt)

        def forward(self, *tensors):
            return tuner.attention(*tensors, sinks=self.sinks)

    program = torch.export.export(Model(), tuple(qkv()))
    assert ("attention_tuner" in program.graph_module.code) != learnt
    output = program.module()(*qkv())
    assert_right(output, *qkv(), sinks=sinks())


def test_record_notes_sinks(tmp_path):
    with tuner.record(tmp_path / "shapes.csv"):
        tuner.attention(*learning(), sinks=sinks())
    problems = [row.problem for row in read_workload(tmp_path / "shapes.csv")]
    assert [(p.operation, p.sinks) for p in problems] == [("forward", True), ("backward", True)]
