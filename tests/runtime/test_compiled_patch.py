"""`patch` reaches models that `torch.compile` compiles."""

import contextlib

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tests.runtime.answers import assert_right, normal, qkv
from tests.runtime.watching import by_pytorch

pytestmark = pytest.mark.usefixtures("ours_serve")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def calls_of_ours(watch):
    return sum(row.calls for row in watch.rows if row.kernel != "torch")


def test_compiled_code_follows_the_patch_as_it_begins_and_ends(device):
    function, tensors = compiled(lambda *t: sdpa(*t, is_causal=True)), qkv(device=device)
    for _ in range(2):
        function(*tensors)
        with tuner.watch() as watch:
            assert by_pytorch(lambda: function(*tensors))[1]
        assert not watch.rows
        with tuner.patch():
            function(*tensors)
            output, pytorch_served = by_pytorch(lambda: function(*tensors))
        assert not pytorch_served
        assert_right(output, *tensors, is_causal=True)


def test_one_graph_serves_every_length_with_pytorchs_keywords(device):
    def attend(query, key, value, mask):
        return sdpa(query=query, key=key, value=value, attn_mask=mask, scale=0.2, enable_gqa=True)

    function = compiled(attend, dynamic=True)
    with tuner.patch(), tuner.watch() as watch, torch._dynamo.config.patch(error_on_recompile=True):
        for q_len, kv_len in ((11, 23), (40, 77)):
            tensors = qkv(3, 4, q_len, kv_len, kv_heads=2, device=device)
            tensors.append(normal(q_len, kv_len, device=device))
            assert_right(function(*tensors), *tensors, scale=0.2, enable_gqa=True)
    assert calls_of_ours(watch) == 2


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2)])
def test_the_result_can_be_viewed_as_pytorchs_can(device, order):
    sizes = (2, 4, 19, 64)[-len(order) :]
    rows = torch.empty_permuted(sizes, order, device=device).copy_(normal(*sizes))
    with tuner.patch():
        output = compiled(lambda rows: sdpa(rows, rows, rows))(rows)
    assert output.stride() == sdpa(rows, rows, rows).stride()
    assert_right(output, rows, rows, rows)


def test_gradients_dropout_autocast_and_errors_survive(device):
    tensors = [tensor.requires_grad_() for tensor in qkv(device=device)]
    expected = torch.autograd.grad(sdpa(*tensors).square().sum(), tensors)
    function, plain = compiled(lambda *arguments: sdpa(*arguments)), qkv(device=device)
    with tuner.patch():
        gradients = torch.autograd.grad(function(*tensors).square().sum(), tensors)
        dropped = function(*plain, None, 1.0)
        with torch.autocast(device, torch.bfloat16):
            narrow = function(*plain)
        with pytest.raises(RuntimeError, match="same dtype"):
            function(plain[0].half(), *plain[1:])
    # PyTorch drops everything as zeros on a CPU, and as NaN on a GPU.
    torch.testing.assert_close(dropped, sdpa(*plain, None, 1.0), equal_nan=True)
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
    assert_right(narrow, *(tensor.bfloat16() for tensor in plain))


@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_pytorchs_own_modules_are_reached(device, batch_first):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 32, batch_first=batch_first, device=device)
    layer, tokens = layer.eval(), normal(3, 19, 128, device=device)
    function = compiled(layer)
    with tuner.patch():
        function(tokens)  # compiling may itself run the layer once
        with tuner.watch() as watch:
            output = function(tokens)
    assert calls_of_ours(watch) == 1
    torch.testing.assert_close(output, layer(tokens), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_inside_a_patch_needs_nothing_of_ours(strict):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return sdpa(*tensors)

    with tuner.patch():
        program = torch.export.export(Model(), tuple(qkv()), strict=strict)
    assert "attention_tuner" not in program.graph_module.code


def test_what_is_compiled_after_a_patch_still_has_gradients():
    tensors = [tensor.requires_grad_() for tensor in qkv()]
    expected = torch.autograd.grad(sdpa(*tensors).square().sum(), tensors)
    torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()  # as at the start
    for block in (tuner.patch(), contextlib.nullcontext()):
        torch._dynamo.reset()
        with block:
            output = torch.compile(lambda *t: sdpa(*t), backend="aot_eager")(*tensors)
        torch.testing.assert_close(torch.autograd.grad(output.square().sum(), tensors), expected)
