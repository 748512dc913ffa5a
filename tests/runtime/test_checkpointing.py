"""A checkpoint's recomputation repeats its first pass, whatever has changed between the two."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tuner
from tests.runtime.answers import entry, write_lookup
from tests.runtime.test_dropout import (
    BACKWARD,
    SHAPE,
    P,
    direct,
    ours,
    same_mask,
    step,
    theirs,
    tune,
)
from tests.runtime.training import assert_same, compiled, learning, weighted

plain = contextlib.nullcontext
counting_flops = functools.partial(FlopCounterMode, display=False)
offloading = torch.autograd.graph.save_on_cpu


def in_two_passes(function, first, second, tensors, reentrant=True):
    """The output and the gradients, with a block of its own around each pass."""
    for tensor in tensors:
        tensor.grad = None
    torch.manual_seed(3)
    with first():
        output = checkpoint(function, *tensors, use_reentrant=reentrant)
    loss = weighted(output)
    with second():
        loss.backward()
    return [output, *(tensor.grad for tensor in tensors)]


def assert_one_mask(function, calls, reentrant):
    """The output is linear in the values, so under one mask <dV, V> is the loss."""
    losses = [weighted(checkpoint(function, *call, use_reentrant=reentrant)) for call in calls]
    sum(losses).backward()
    found = [(value.grad * value).sum() for _, _, value in calls]
    torch.testing.assert_close(found, losses, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("first", "second"), [(tuner.patch, plain), (plain, tuner.patch)])
def test_only_one_pass_of_a_reentrant_checkpoint_is_patched(results, first, second, compiles):
    tune(results, "ours", "ours")
    function, tensors = compiled(lambda *t: theirs(*t)) if compiles else theirs, learning()
    expected = step(theirs, *tensors)[:-1]
    with tuner.patch():  # this leaves a route, and a graph for each mode, that have our mask
        assert_same(step(function, *tensors), step(same_mask, *tensors))
        with torch.no_grad():
            function(*tensors)
    assert_same(in_two_passes(function, first, second, tensors), expected)


@pytest.mark.parametrize("block", [counting_flops, offloading])
def test_patch_leaves_a_reentrant_checkpoints_dropout_to_pytorch(results, block):
    tune(results, "ours", "ours")
    expected = step(theirs, *(tensors := learning()))[:-1]
    with tuner.patch(), tuner.watch() as watched:
        assert_same(in_two_passes(theirs, plain, block, tensors), expected)
        assert_same(in_two_passes(theirs, block, plain, tensors), expected)
    assert watched.rows
    assert all(row.kernel == "torch" and "use_reentrant" in row.reason for row in watched.rows)


def test_compiled_autograd_recomputes_a_reentrant_checkpoint_with_its_mask(results):
    def compiling():
        return torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))

    tune(results, "ours", "ours")
    torch._dynamo.reset()
    expected = step(theirs, *(tensors := learning()))[:-1]
    with tuner.patch():
        assert_same(in_two_passes(theirs, plain, compiling, tensors), expected)


def test_patch_serves_the_dropout_of_the_other_kind_of_checkpoint(results):
    tune(results, "ours", "ours")
    expected = step(same_mask, *(tensors := learning()))[:-1]
    assert_same(in_two_passes(theirs, tuner.patch, tuner.patch, tensors, False), expected)
    with pytest.raises(CheckpointError):
        in_two_passes(theirs, tuner.patch, plain, tensors, False)


@pytest.mark.parametrize(("first", "second"), [(counting_flops, plain), (plain, counting_flops)])
def test_only_one_pass_of_a_reentrant_checkpoint_has_a_dispatch_mode(device, first, second):
    tensors = learning(device=device)
    assert_same(in_two_passes(ours, first, second, tensors), step(same_mask, *tensors)[:-1])


@pytest.mark.parametrize("won", ["ours", "torch"])
def test_under_a_dispatch_mode_the_entries_still_decide_the_mask(results, won):
    tune(results, won, won)
    tensors = learning()
    expected = step(same_mask if won == "ours" else theirs, *tensors)[:-1]
    assert_same(in_two_passes(direct, plain, counting_flops, tensors), expected)


@pytest.mark.parametrize(("reentrant", "dropout_p"), [(True, P), (False, P), (False, 0.0)])
@pytest.mark.parametrize("untuned", [{"q_len": 3}, {"head_dim": 24}], ids=str)
def test_every_graph_that_fits_a_call_chooses_the_same_side(results, untuned, reentrant, dropout_p):
    """The second call brings a graph for any size, which the first one's recomputation reaches."""
    shape = SHAPE.replace(f"dropout={P}", f"dropout={dropout_p}")
    backward = entry(f"{shape},operation=backward", "cpu.backward")
    write_lookup(results / "cpu.json", entry(shape), backward)
    tuner.use()
    function = compiled(lambda *tensors: tuner.attention(*tensors, dropout_p=dropout_p))
    with tuner.watch() as watched:
        assert_one_mask(function, [learning(**untuned), learning()], reentrant)
    assert "cpu.backward" in {row.kernel for row in watched.rows}


def test_graphs_from_before_a_tuning_are_not_mixed_with_later_ones(results):
    function = compiled(lambda *t: direct(*t))
    assert_one_mask(function, [learning()], True)
    write_lookup(results / "cpu.json", entry(SHAPE), entry(BACKWARD, "cpu.backward"))
    tuner.use()
    assert_one_mask(function, [learning(), learning(2, 4, 33)], True)
