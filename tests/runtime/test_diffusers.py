"""`patch` and `record` on the models of examples/diffusers_model.py."""

import runpy
from pathlib import Path

import pytest
import torch

import tuner
from tuner.core.workload import read_workload

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "diffusers_model.py"


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("unet", {"b2 h1 q256 k256 d64 fp32": 1, "b2 h1 q256 k77 d64 fp32": 1}),
        ("flux", {"b1 h2 q288 k288 d64 fp32": 2}),
    ],
)
@torch.no_grad()
def test_our_kernels_serve_every_call_eager_and_compiled(ours_serve, device, tmp_path, name, calls):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = runpy.run_path(str(EXAMPLE))["MODELS"][name](device=device)
    model = model.to(device).eval()
    with tuner.record(tmp_path / "shapes.csv"):
        expected = model(**inputs).sample
    assert {str(row.problem): row.weight for row in read_workload(tmp_path / "shapes.csv")} == calls
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with tuner.patch(), tuner.watch() as watch:
            output = function(**inputs).sample
        assert {row.problem: row.calls for row in watch.rows if row.kernel != "torch"} == calls
        # On a GPU the convolutions round their inputs to 10 bits.
        tolerance = 1e-5 if device == "cpu" else 5e-3
        torch.testing.assert_close(output, expected, atol=tolerance, rtol=tolerance)
