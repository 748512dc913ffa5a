"""The examples for the runtime, run as their readers would run them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tuner
from tests.runtime.answers import normal, plain_attention
from tuner.operations.inputs import random_inputs
from tuner.store.lookup import read_lookup

pytestmark = [pytest.mark.alone, pytest.mark.slow]

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_chess_network_prints_a_line_for_each_attention_and_batch(capsys):
    example("chess_network")["main"](["--layers", "1", "--batch", "1", "2", "--repeats", "3"])
    header, *lines = (line.split() for line in capsys.readouterr().out.splitlines())
    assert " ".join(header[1:]) == "size mean nps mean ms sdev cv max nps median min nps"
    names = ("unfused", "pytorch", "tuner")
    assert [line[:2] for line in lines] == [[name, batch] for batch in "12" for name in names]
    for line in lines:
        batch, mean_nps, mean_ms, _, _, best, median, worst = map(float, line[1:])
        assert mean_nps == pytest.approx(1e3 * batch / mean_ms, rel=0.01, abs=1)
        assert worst <= median <= best


@torch.no_grad()
def test_the_chess_network_is_the_same_under_each_attention(device):
    chess = example("chess_network")
    network, planes = chess["Network"](layers=1).to(device), normal(2, 64, 112, device=device)
    unfused, *fused = (network(planes, attend) for attend in chess["ATTENTIONS"].values())
    for output in fused:
        torch.testing.assert_close(output, unfused, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_causal", [False, True])
def test_dilated_attention_equals_the_dense_reference(device, is_causal):
    dilated = example("dilated_attention")
    tensors = normal(3, 2, 120, 3, 64, device=device).requires_grad_()
    arguments = (*tensors, [(20, 1), (60, 2), (120, 7)], is_causal)
    output, expected = (
        dilated["dilated_attention"](*arguments),
        dilated["dense_reference"](*arguments),
    )
    torch.testing.assert_close(output.double(), expected, atol=3e-6, rtol=0)
    gradients = (
        torch.autograd.grad(o.sin().sum(), tensors, retain_graph=True) for o in (output, expected)
    )
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=0)


@torch.no_grad()
def test_continuous_batching_chooses_the_tokens_of_one_request_at_a_time(device):
    batching = example("continuous_batching")
    torch.manual_seed(0)
    model = batching["Model"]().to(device, torch.float16 if device == "cuda" else torch.float32)
    requests = batching["random_requests"](12)
    prompted = [len(request.tokens) for request in requests]
    with tuner.watch() as watched:
        server = batching["Server"](model)
        server.cache.fill_(torch.nan)
        server.serve(requests)
    assert watched.rows and all(row.kernel != "torch" for row in watched.rows)

    def attend(layer, *tensors):
        heads_first = (tensor.transpose(0, 1) for tensor in tensors)
        return plain_attention(*heads_first, is_causal=True, enable_gqa=True)[0].transpose(0, 1)

    model.double()
    for request, start in zip(requests, prompted, strict=True):
        tokens = torch.tensor(request.tokens, device=device)
        assert len(tokens) == request.final_length
        logits = model(tokens, torch.arange(len(tokens), device=device), attend)[start - 1 : -1]
        # Rounding may decide a near tie the other way.
        shortfall = logits.amax(1) - logits.gather(1, tokens[start:, None])[:, 0]
        assert shortfall.max() < (1e-2 if device == "cuda" else 1e-5)


def test_ring_attention_on_two_ranks_equals_the_dense_reference():
    command = [sys.executable, EXAMPLES / "ring_attention.py", "--ranks", "2"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    errors = re.findall(r"dense attention: (\S+)", printed)
    limits = [3e-6, 2e-5] * 2  # of the output and of the gradients, plain and causal
    assert all(float(error) < limit for error, limit in zip(errors, limits, strict=True))


@pytest.mark.parametrize(
    "arguments",
    [["language", "--length", "128", "--batch", "2"], ["chess", "--batch", "4"]],
    ids=["language", "chess"],
)
def test_the_loss_in_training_follows_pytorchs_step_for_step(arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    with tuner.watch() as watched:
        example("training")["main"]([*arguments, "--layers", "1", "--steps", "12"])
    lines = capsys.readouterr().out.splitlines()[1:-1]
    theirs, ours = ([float(line.split()[column]) for line in lines] for column in (1, 2))
    # A GPU trains in bf16, whose roundings differ between kernels.
    assert ours == pytest.approx(theirs, abs=3e-2 if torch.cuda.is_available() else 1e-4)
    assert min(ours[-3:]) < ours[0] - 0.1
    (backward,) = (row for row in watched.rows if row.operation == "backward")
    assert (backward.kernel.endswith(".backward"), backward.calls) == (True, 12)


@pytest.mark.network
def test_a_pretrained_model_is_recorded_tuned_and_served(results, capsys):
    try:
        example("transformers_model")["main"](["--tokens", "3", "--trials", "1"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    sdpa, ours = (
        line.partition("second: ")[2] for line in capsys.readouterr().out.splitlines()[-2:]
    )
    assert ours == sdpa != ""
    (lookup,) = map(read_lookup, results.glob("*.json"))
    assert sorted(entry.problem.q_len > 1 for entry in lookup.entries) == [False, True]
    for entry in lookup.entries:
        problem = entry.problem
        tensors = random_inputs(problem, "cpu" if lookup.device.vendor == "cpu" else "cuda").tensors
        assert tuner.explain(*tensors, is_causal=problem.causal).source == "exact"
