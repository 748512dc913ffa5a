import numpy as np
import pytest
import torch

import tuner
from tests.runtime.answers import assert_right, normal, plain_attention, qkv
from tuner.core.workload import read_workload

OPTIONS = {"enable_gqa": True, "is_causal": True, "align": "bottom_right", "window": (9, None)}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, dynamic=True):
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")


def attend(query, key, value, mask):
    return tuner.attention(query, key, value, mask, return_lse=True, **OPTIONS)


def test_one_graph_serves_every_length_through_our_kernel(device, tmp_path):
    function = compiled(attend)
    with tuner.record(tmp_path / "shapes.csv"), torch._dynamo.config.patch(error_on_recompile=True):
        for q_len, kv_len in ((11, 23), (40, 77), (9, 300)):
            tensors = qkv(3, 4, q_len, kv_len, kv_heads=2, device=device)
            tensors.append(normal(q_len, kv_len, device=device))
            assert_right(function(*tensors), *tensors, **OPTIONS)
    assert [row.problem.q_len for row in read_workload(tmp_path / "shapes.csv")] == [11, 40, 9]
    assert tuner.explain(*tensors, return_lse=True, **OPTIONS).kernel != "torch"


def test_gradients_and_autocast_survive_compiling(device):
    tensors = [t.requires_grad_() for t in qkv(3, 4, 11, 23, kv_heads=2, device=device)]
    outputs = (
        compiled(attend, dynamic=False)(*tensors, None)[0],
        plain_attention(*tensors, **OPTIONS)[0],
    )
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), tensors) for o in outputs))
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        output = compiled(tuner.attention, dynamic=False)(*tensors, enable_gqa=True)
    assert_right(output, *(tensor.bfloat16() for tensor in tensors), enable_gqa=True)


@pytest.mark.parametrize("number", [np.float64, np.float32, torch.tensor])
def test_numpy_and_tensor_numbers_compile_and_may_change(device, number):
    tensors, function = qkv(device=device), compiled(tuner.attention, dynamic=False)
    for scale, softcap in ((0.25, 4.0), (0.5, 2.0)):
        output = function(*tensors, scale=number(scale), softcap=number(softcap))
        assert_right(output, *tensors, scale=scale, softcap=softcap)


def test_a_learnt_scale_and_a_numpy_dropout_compile(device):
    tensors, scale = qkv(device=device), torch.tensor(0.25, device=device, requires_grad=True)
    function = compiled(tuner.attention, dynamic=False)
    outputs = (
        function(*tensors, dropout_p=np.float64(0), scale=scale),
        plain_attention(*tensors, scale=scale)[0],
    )
    gradients = [torch.autograd.grad(output.square().sum(), scale) for output in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_unknown_kernel_is_a_value_error_when_compiled(needs_gradient):
    tensors = [tensor.requires_grad_(needs_gradient) for tensor in qkv()]
    assert_right(compiled(tuner.attention)(*tensors, kernel="own").detach(), *qkv())
    with pytest.raises(ValueError, match="unknown kernel 'hoper'"):
        torch.compile(tuner.attention, backend="aot_eager")(*tensors, kernel="hoper")


@pytest.mark.parametrize("options", [{"scale": 10**400}, {"softcap": torch.tensor(-1.0)}])
def test_a_malformed_call_is_a_value_error_when_compiled(options):
    with pytest.raises(ValueError, match="must be"):
        torch.compile(tuner.attention, backend="aot_eager")(*qkv(), **options)


@pytest.mark.parametrize("kernel", ["own", "torch"])
@pytest.mark.parametrize("lse", [False, True])
def test_the_operator_returns_the_layout_that_it_promises(device, kernel, lse):
    views = qkv(device=device)
    for tensors in (views, [t.contiguous() for t in views], [t[0] for t in views]):
        arguments = (*tensors, None, False, None, False, "top_left", None, None, None, lse, kernel)
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(torch.ops.attention_tuner.attention, arguments, test_utils=checks)


@pytest.mark.gpu
@torch.no_grad()
def test_a_kernel_may_load_while_the_compilers_own_graphs_warm_up():
    function = torch.compile(lambda *t: tuner.attention(*t, softcap=9.0), backend="cudagraphs")
    for gain in (1, 2, 3):
        tensors = [gain * tensor for tensor in qkv(head_dim=48, dtype=torch.float16, device="cuda")]
        assert_right(function(*tensors), *tensors, softcap=9.0)
