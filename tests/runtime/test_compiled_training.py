"""Calls that need gradients, under `torch.compile`."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils import checkpoint

import tuner
from tests.runtime.answers import entry, qkv, write_lookup
from tests.runtime.training import (
    BACKWARD,
    SHAPE,
    assert_same,
    assert_trains,
    bias,
    compiled,
    learning,
    ours,
    weighted,
)
from tuner.core.workload import read_workload


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_call_trains_through_our_kernels(device, backend):
    function = compiled(ours, backend=backend, dynamic=True)
    options = {"enable_gqa": True, "window": (9, 2), "return_lse": True}
    for q_len, kv_len in ((11, 23), (40, 77)):
        tensors = learning(3, 4, q_len, kv_len, kv_heads=2, device=device)
        mask = bias(q_len, kv_len, device=device)
        assert not assert_trains(function, *tensors, mask, **options)


def test_a_compiled_call_follows_the_lookup_files(results, tmp_path):
    assert_trains(compiled(tuner.attention, backend="inductor"), *learning(), by_ours=False)
    write_lookup(results / "cpu.json", entry(SHAPE), entry(BACKWARD, "cpu.backward"))
    tuner.use()
    function = compiled(tuner.attention, backend="inductor")
    assert not assert_trains(function, *learning())
    with tuner.record(tmp_path / "shapes.csv"), tuner.watch() as watched:
        function(*learning()).sum().backward()
    assert [row.kernel for row in watched.rows] == ["cpu", "cpu.backward"]
    rows = read_workload(tmp_path / "shapes.csv")
    assert [row.problem.operation for row in rows] == ["forward", "backward"]


@pytest.mark.parametrize("longer", ["cpu.backward", "torch"])
def test_the_longer_of_two_entries_chooses_the_side_of_a_compiled_call(results, longer):
    def won(shape, by_ours, time_us):
        won = entry(shape, "cpu.backward") if by_ours else entry(shape, "torch", backend="flash")
        return replace(won, time_us=time_us)

    by_ours = longer != "torch"
    long = won(BACKWARD.replace("19", "900"), by_ours, 500.0)
    write_lookup(results / "cpu.json", won(BACKWARD, not by_ours, 10.0), long)
    tuner.use()
    with tuner.watch() as watched:
        assert_trains(compiled(tuner.attention), *learning(), by_ours=by_ours)
    assert [row.kernel for row in watched.rows if row.operation == "backward"] == [longer]


def test_a_compiled_dense_mask_follows_the_entries_of_the_uncompiled_model(results):
    write_lookup(results / "cpu.json", entry(f"{BACKWARD},causal=true", "cpu.backward"))
    tuner.use()
    mask = torch.ones(2, 1, 19, 19, dtype=torch.bool).tril()
    assert_trains(compiled(tuner.attention), *learning(), mask)


def test_a_compiled_call_that_pytorch_serves_is_counted_once(tmp_path):
    def layer(*tensors):
        return sdpa(*tensors)

    for path in (tmp_path / "first.csv", tmp_path / "from the cache.csv"):
        function = compiled(layer, backend="inductor")
        with tuner.patch(), tuner.record(path), tuner.watch() as watched:
            assert_trains(function, *learning(), by_ours=False)
        assert [(row.operation, row.kernel, row.source, row.calls) for row in watched.rows] == [
            ("forward", "torch", "untuned", 1),
            ("backward", "torch", "untuned", 1),
        ]
        assert f"--shape {BACKWARD}" in watched.commands[0]
        assert [row.problem.operation for row in read_workload(path)] == ["forward", "backward"]


def test_patch_reaches_a_compiled_training_step(tuned):
    with tuner.patch():
        assert not assert_trains(compiled(lambda *tensors: sdpa(*tensors)), *learning())


def test_a_compiled_call_with_checkpointing_autocast_and_padded_heads():
    def layer(*tensors):
        with torch.autocast("cpu", torch.float16):
            return checkpoint.checkpoint(ours, *tensors, use_reentrant=False)

    tensors = [tensor.contiguous() for tensor in learning(head_dim=60)]
    found, expected = (
        torch.autograd.grad(weighted(f(*tensors)), tensors) for f in (compiled(layer), layer)
    )
    assert_same(found, expected)


def test_the_compiled_backward_operator_is_right_where_no_kernel_serves_it():
    tensors = qkv(1, 1, 5, head_dim=264)
    output, lse = tuner.attention(*tensors, return_lse=True)
    options = (False, None, True, "top_left", None, None, None, False, None)
    with torch.no_grad():
        found = torch.ops.attention_tuner.attention_backward(
            output, lse, output, None, False, *tensors, None, *options, None, "", []
        )
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert_same(found, torch.autograd.grad(sdpa(*leaves), leaves, output))
