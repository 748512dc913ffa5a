"""Programs that call `tuner.attention`, saved by `torch.export` or as ONNX."""

import io
import subprocess
import sys

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import tuner
from tests.runtime.answers import assert_right, normal, plain_attention, qkv

OPTIONS = {"enable_gqa": True, "align": "bottom_right", "window": (5, 0), "softcap": 4.0}


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, query, key, value, mask):
        return tuner.attention(query, key, value, mask, **self.options)


def arguments(kv_heads=2, device="cpu"):
    mask = normal(7, 11, device=device) > -1
    mask[2] = False
    return (*qkv(q_len=7, kv_len=11, kv_heads=kv_heads, device=device), mask)


def test_the_operator_exists_also_if_pytorch_is_imported_first():
    script = "import torch, tuner; torch.ops.attention_tuner.attention"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_saved_program_runs_after_a_bare_import(device, tmp_path):
    tensors = arguments(device=device)
    torch.export.save(torch.export.export(Model(**OPTIONS), tensors), tmp_path / "model.pt2")
    script = """if True:
        import sys, tuner, torch
        program = torch.export.load(sys.argv[1] + "/model.pt2")
        torch.save(program.module()(*program.example_inputs[0]), sys.argv[1] + "/output.pt")
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=300)
    assert_right(torch.load(tmp_path / "output.pt"), *tensors, **OPTIONS)


def test_a_program_exported_for_inference_still_has_gradients(device):
    query, *others = tensors = arguments(device=device)
    module = torch.export.export(Model(**OPTIONS), tensors).module()
    query.requires_grad_()
    outputs = module(query, *others), plain_attention(query, *others, **OPTIONS)[0]
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), query) for o in outputs))


@pytest.mark.parametrize(
    ("exporter", "options"),
    [
        *(("dynamo", OPTIONS), ("program", {}), ("program", {"sinks": normal(4)})),
        *(("tracer", OPTIONS), ("tracer", {"is_causal": True}), ("tracer", {"sinks": normal(4)})),
    ],
)
def test_onnx_gets_standard_operators(exporter, options):
    model, tensors = Model(**options).eval(), arguments(2 if "enable_gqa" in options else 4)
    if exporter == "tracer":
        torch.onnx.export(model, tensors, file := io.BytesIO(), dynamo=False)
        exported = onnx.load_from_string(file.getvalue())
    else:
        source = torch.export.export(model, tensors) if exporter == "program" else model
        exported = torch.onnx.export(source, tensors, dynamo=True, verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    feeds = {slot.name: t.numpy() for slot, t in zip(exported.graph.input, tensors, strict=True)}
    [output] = ReferenceEvaluator(exported).run(None, feeds)
    assert_right(torch.from_numpy(output), *tensors, **options)
