"""Calls that no entry is within reach of, served by what the entries of their class say."""

from dataclasses import replace

import pytest
import torch

import tuner
from tests.runtime.answers import assert_right, choice, entry, plain_attention, qkv, write_lookup
from tests.runtime.watching import by_pytorch
from tuner.families import backward_name
from tuner.runtime import loading
from tuner.store.entries import Baseline

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64"


def served(tensors, **options):
    told = tuner.explain(*tensors, **options)
    output, pytorch_served = by_pytorch(lambda: tuner.attention(*tensors, **options))
    assert bool(pytorch_served) == (told.kernel == "torch")
    assert_right(output, *tensors, **{name: o for name, o in options.items() if name != "kernel"})
    return told


@pytest.mark.parametrize(
    ("tuned", "dtype", "options"),
    [
        ("dtype=fp16", torch.bfloat16, {}),
        ("dtype=fp32,window_left=3,window_right=0", torch.float32, {"window": (9, 2)}),
        ("dtype=fp32,softcap=30", torch.float32, {"softcap": 2.0}),
    ],
)
def test_a_config_is_lent_and_computes_the_call_that_was_made(results, tuned, dtype, options):
    lender = entry(f"{SHAPE},{tuned}", tile_q=64)
    write_lookup(results / "cpu.json", replace(lender, baseline=Baseline("flash", 15.0)))
    told = served(qkv(dtype=dtype), **options)
    assert (told.kernel, told.source, told.config["tile_q"]) == ("cpu", "inferred", 64)
    assert f"cpu won {lender.problem} by 1.50x" in told.reason
    assert told.reason.endswith(f"cpu.json). The config is that of {lender.problem}")


def test_the_default_serves_other_heads_and_far_sizes_and_stands_in_for_a_bad_config(results):
    entries = [entry(f"{SHAPE},dtype=fp32,kv_len={n}", tile_q=64) for n in (19, 30)]
    calls = [qkv(head_dim=32), qkv(kv_len=500), qkv(dtype=torch.bfloat16)]
    defaults = [tuner.explain(*tensors, kernel="own").config for tensors in calls]
    write_lookup(results / "cpu.json", *entries, entry(SHAPE, tile_q="64; evil()"))
    for tensors, default in zip(calls, defaults, strict=True):
        told = served(tensors)
        assert (told.kernel, told.source, told.config) == ("cpu", "inferred", default)
        assert told.reason.endswith("The config is the default")
    assert served(calls[0], kernel="torch").kernel == "torch"


def test_where_pytorch_won_its_best_serves_and_ours_keeps_its_config(results):
    write_lookup(results / "cpu.json", entry(SHAPE, "torch", choice(tile_q=64), backend="flash"))
    tensors = qkv(dtype=torch.bfloat16)
    with tuner.watch() as watch:
        told = served(tensors)
    assert (told.kernel, told.source, told.config) == ("torch", "untuned", {"backend": "flash"})
    assert "torch won b2 h4 q19 k19 d64 fp16" in told.reason
    assert watch.commands[0] in told.reason
    ours = served(tensors, kernel="own")
    assert (ours.source, ours.config["tile_q"]) == ("inferred", 64)


def test_a_kernel_that_is_unknown_here_wins_nothing_for_another(results):
    write_lookup(results / "cpu.json", entry(SHAPE, "somebody_elses"))
    assert served(qkv(dtype=torch.bfloat16)).source == "untuned"


def test_both_passes_of_training_are_inferred(results):
    backward = entry(f"{SHAPE},dtype=fp32,operation=backward", backward_name("cpu"))
    write_lookup(results / "cpu.json", entry(f"{SHAPE},dtype=fp32"), backward)
    tensors = [tensor.requires_grad_() for tensor in qkv(head_dim=32)]
    told = tuner.explain(*tensors)
    assert (told.source, told.backward.source) == ("inferred", "inferred")
    outputs = (tuner.attention(*tensors), plain_attention(*tensors)[0])
    ours, exact = (torch.autograd.grad(output.square().sum(), tensors) for output in outputs)
    torch.testing.assert_close(ours, exact)


def test_preload_loads_the_configs_that_may_be_lent(results, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    write_lookup(results / "cpu.json", entry(SHAPE, tile_q=256))
    (tmp_path / "w.csv").write_text("batch,heads,q_len,head_dim,dtype\n1,1,900,64,bf16\n")
    tuner.preload(tmp_path / "w.csv")
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("it was not loaded ahead"))
    assert served(qkv(dtype=torch.bfloat16)).config["tile_q"] == 256
