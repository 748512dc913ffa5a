"""After `preload` nothing is compiled, and without it nothing is compiled during a capture."""

import gc
import itertools
import random
import sys

import pytest
import torch

import tuner
from tests import devices
from tests.runtime.answers import assert_right, entry, normal, qkv, write_lookup
from tuner.core.problem import Problem
from tuner.families import ALL_NAMES, built_in
from tuner.runtime import catalog, loading, preloading

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where `preload` loads


@pytest.fixture
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(loading, "_outcomes", {})
    catalog.forget_routes()


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("batch,heads,q_len,kv_len,head_dim,dtype\n1,1,1,100,64,fp32\n")
    return path


def test_a_long_generation_loads_nothing_more_and_holds_bounded_memory(
    nothing_loaded, workload, results, tmp_path, monkeypatch
):
    if DEVICE == "cpu":
        far = "batch=1,heads=1,q_len=1,kv_len=20000,head_dim=64,dtype=fp32"
        write_lookup(results / "cpu.json", entry(far, nthreads=1, nbatch_fa=128))
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "file" / "unwritable"))
    tuner.preload(workload)
    loaded = dict(loading._outcomes)

    query, cache = normal(1, 1, 1, 64, device=DEVICE), normal(1, 1, 2**15, 64, device=DEVICE)
    blocks = []
    for lengths in (range(1, 1500), range(1500, 2**15 + 1, 23)):
        for keys in (cache[:, :, :length] for length in lengths):
            output = tuner.attention(
                query, keys, keys, is_causal=True, align="bottom_right", kernel="own"
            )
        assert_right(output, query, keys, keys)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    tuner.attention(cache[:, :, :300], keys, keys, is_causal=True, kernel="own")
    assert loading._outcomes == loaded
    assert len(catalog.routes) == catalog.MAX_ROUTES
    assert blocks[1] - blocks[0] < len(lengths)


@pytest.mark.gpu
def test_a_capture_gets_pytorch_and_one_warning_until_preload(nothing_loaded, workload):
    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            kernel = tuner.explain(*tensors, kernel="own").kernel
            outputs = [tuner.attention(*tensors, kernel="own") for _ in range(2)]
        tensors[0].normal_()
        graph.replay()
        assert_right(outputs[1], *tensors)
        return kernel

    tensors = qkv(q_len=200, device="cuda")
    with pytest.warns(RuntimeWarning, match="tuner.preload") as caught:
        assert capture() == "torch"
    assert len(caught) == 1
    assert not loading._outcomes
    tuner.preload(workload)
    assert capture() != "torch"


KINDS = {
    "plain": {},
    "masked": {"mask": "bool", "mask_shape": "b1qk"},
    "biased": {"mask": "bias", "mask_shape": "1hqk"},
    "fp32": {"dtype": "fp32"},
    "fp8": {"kv_dtype": "e4m3"},
    "fp8_products": {"dtype": "bf16", "kv_dtype": "e4m3", "fp8_query": True},
    "backward": {"operation": "backward"},
    "deterministic": {"operation": "backward", "deterministic": True},
}


@pytest.mark.parametrize("gpu", [devices.H100, devices.T4, devices.MI300X], ids=lambda d: d.slug)
@pytest.mark.parametrize("head_dim", [32, 128, 256])
@pytest.mark.parametrize("kind", KINDS)
def test_preload_knows_every_default_of_a_gpu(gpu, head_dim, kind):
    step, chooser = Problem(1, 8, 1, head_dim, kv_len=100, **KINDS[kind]), random.Random(0)
    variant = step.variant()
    for family in (f for f in map(built_in, ALL_NAMES) if not f.refusal(step, gpu)):
        known = {recipe.config for recipe in preloading._defaults(family, step, variant, gpu)}
        for _ in range(30):
            batch, q_len, kv_len = (round(2 ** chooser.uniform(0, top)) for top in (7, 11, 15))
            sizes = (batch, 8, q_len, head_dim, chooser.choice([1, 8]), kv_len)
            problem = Problem(*sizes, **KINDS[kind])
            default = family.starts(problem, variant, gpu)[0]
            refitted = family.refitted(default, None, problem, variant, gpu)
            assert {default, refitted} <= known, (family.name, problem)


def test_preload_leaves_out_the_starts_of_other_cards_and_of_other_kinds_of_call():
    mma, step, gpu = built_in("mma"), Problem(1, 8, 1, 64, kv_len=100), devices.H100
    known = {recipe.config for recipe in preloading._defaults(mma, step, step.variant(), gpu)}
    lengths = itertools.product((1, 16, 64, 80, 300, 4096), repeat=2)
    problems = (Problem(8, 8, q_len, 64, kv_len=kv_len) for q_len, kv_len in lengths)
    assert known <= {config for p in problems for config in mma.starts(p, step.variant(), gpu)}
