"""Calls with dropout: whose mask they get, and that both passes have the same one."""

import functools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import tuner
from tests.runtime.answers import choice, entry, normal, write_lookup
from tests.runtime.training import (
    assert_same,
    bias,
    compiled,
    exact,
    learning,
    weighted,
)
from tuner.core.workload import read_workload
from tuner.operations import dropout
from tuner.runtime import catalog, loading
from tuner.runtime.dropout import draw_seed

P = 0.25
SHAPE = f"batch=2,heads=4,q_len=19,head_dim=64,dtype=fp32,dropout={P}"
BACKWARD = f"{SHAPE},operation=backward"
REENTRANT = {"use_reentrant": True}  # the first of its two calls needs no gradients
ours = functools.partial(tuner.attention, dropout_p=P, kernel="own")
direct = functools.partial(tuner.attention, dropout_p=P)
theirs = functools.partial(sdpa, dropout_p=P)


def same_mask(query, key, *others, **options):
    """Float64 attention under the mask of the seed that the generator gives next."""
    outer, device = query.shape[:-2], query.device
    counts = (outer.numel(), query.shape[-2], key.shape[-2])
    heads, rows, keys = (torch.arange(count, device=device) for count in counts)
    kept = dropout.kept(P, draw_seed(device), heads.view(*outer, 1, 1), rows[:, None], keys)
    return exact(query, key, *others, factors=kept.double() / (1 - P), **options)


def step(function, *tensors, **options):
    """The output, the gradients, and a number that shows how far the generator has gone."""
    for tensor in tensors:
        tensor.grad = None
    torch.manual_seed(3)
    output = function(*tensors, **options)
    weighted(output).backward()
    after = torch.rand(1, device=output.device)
    return [output.to(tensors[0].dtype), *(tensor.grad for tensor in tensors), after]


def tune(results, forward, backward):
    """Each says who won that pass: "ours", "torch", or None for no entry."""
    entries = [
        entry(shape, family)
        if won == "ours"
        else entry(shape, won, choice(family), backend="flash")
        for shape, family, won in ((SHAPE, "cpu", forward), (BACKWARD, "cpu.backward", backward))
        if won
    ]
    write_lookup(results / "cpu.json", *entries)
    tuner.use()


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "align": "bottom_right"}, {"scale": -0.2}], ids=str
)
def test_results_and_gradients_are_the_references_under_the_same_mask(device, options):
    tensors = learning(2, 4, 19, 33, kv_heads=2, device=device)
    options = {**options, "enable_gqa": True}
    for _ in range(2):  # the first call checks the kernels, and must draw no more for that
        assert_same(step(ours, *tensors, **options), step(same_mask, *tensors, **options))
    assert tuner.explain(*tensors, None, P, kernel="own", **options).backward.kernel != "torch"
    assert not torch.equal(ours(*tensors, **options), ours(*tensors, **options))


def test_five_dimensions_a_learnt_bias_and_sinks():
    def with_sinks(function):
        return lambda *tensors: function(*tensors[:4], sinks=tensors[4])

    rows = [normal(2, 3, 2, 9, 64, seed=n).requires_grad_() for n in range(3)]
    tensors = [*rows, bias(9, 9), bias(2)]
    assert_same(step(with_sinks(ours), *tensors), step(with_sinks(same_mask), *tensors))


def test_the_mask_does_not_depend_on_the_config(results):
    tensors = learning()
    default = step(ours, *tensors)
    small = {"tile_q": 32, "nbatch_fa": 32}
    write_lookup(results / "cpu.json", entry(SHAPE, **small))
    assert small.items() <= tuner.explain(*tensors, None, P).config.items()
    assert_same(step(ours, *tensors), default)


@pytest.mark.parametrize("forward", [None, "ours", "torch"])
@pytest.mark.parametrize("backward", [None, "ours", "torch"])
def test_one_side_serves_both_passes_with_gradients_and_without(results, forward, backward):
    tune(results, forward, backward)
    tensors, is_ours = learning(), (backward or forward) == "ours"
    expected = step(same_mask if is_ours else theirs, *tensors)
    told = tuner.explain(*tensors, None, P)
    assert (told.kernel, told.backward.kernel) == (
        ("cpu", "cpu.backward") if is_ours else ("torch", "torch")
    )
    layout = theirs(*tensors).stride()
    with tuner.patch():
        assert theirs(*tensors).stride() == layout
        for function in (theirs, direct):
            found = step(function, *tensors)
            assert is_ours or all(map(torch.equal, found, expected))
            assert_same(found, expected)
    assert_same(step(functools.partial(checkpoint, direct), *tensors, **REENTRANT), expected)


def test_entries_of_another_head_size_speak_for_a_call_with_or_without_gradients(results):
    tune(results, None, "ours")
    tensors, function = learning(head_dim=32), functools.partial(checkpoint, direct)
    assert tuner.explain(*tensors, None, P).backward.source == "inferred"
    assert_same(step(function, *tensors, **REENTRANT), step(same_mask, *tensors))
    assert_same(step(compiled(lambda *t: direct(*t)), *tensors), step(same_mask, *tensors))


def test_untuned_calls_draw_what_pytorch_draws(device, monkeypatch, tmp_path):
    monkeypatch.setattr("tuner.store.tiers.shipped", lambda _: tmp_path)  # its files may serve
    catalog.refresh()
    tensors = learning(device=device)
    expected = step(theirs, *tensors, is_causal=True)
    with tuner.patch():
        found = step(theirs, *tensors, is_causal=True)
    assert torch.equal(found[0], expected[0])
    assert_same(found, expected)


@pytest.mark.parametrize("options", [{"window": (5, 2)}, {"softcap": 3.0}], ids=str)
def test_ours_serve_untuned_where_pytorch_has_no_kernel(options):
    found = step(tuner.attention, *(tensors := learning()), dropout_p=P, **options)
    assert_same(found, step(same_mask, *tensors, **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(device, reentrant):
    tensors, function = learning(device=device), functools.partial(checkpoint, ours)
    assert_same(step(function, *tensors, use_reentrant=reentrant), step(same_mask, *tensors))


def test_a_learnt_scale_keeps_its_mask_under_checkpointing():
    def layer(query, key, value, scale):
        return ours(query, key, value, scale=scale / 8)

    tensors = [*learning(), bias(1)]
    assert_same(
        step(functools.partial(checkpoint, layer), *tensors, **REENTRANT), step(layer, *tensors)
    )


def test_second_derivatives_have_the_forward_passes_mask(device):
    tensors = learning(1, 2, 7, device=device)

    def penalty(function):
        torch.manual_seed(1)
        loss = function(*tensors).float().square().sum()
        first = torch.autograd.grad(loss, tensors, create_graph=True)
        return *first, *torch.autograd.grad(sum(g.float().square().sum() for g in first), tensors)

    assert_same(penalty(ours), penalty(same_mask))


def test_without_a_backward_kernel_the_gradients_are_recomputed_under_our_mask(monkeypatch):
    monkeypatch.setattr(catalog, "BACKWARD_NAMES", ("hopper.backward",))
    monkeypatch.setattr("tuner.runtime.fallback._CHUNK_SCORES", 1)
    told = tuner.explain(*(tensors := learning()), None, P, kernel="own")
    assert (told.kernel, told.backward.kernel) == ("cpu", "torch")
    assert_same(step(ours, *tensors), step(same_mask, *tensors))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_calls_have_a_mask_each_and_keep_it_for_the_backward_pass(device, backend):
    def thrice(*tensors):
        if backend == "eager":  # its checkpoints do not restore the generator, for any operator
            return torch.stack([ours(*tensors) for _ in range(3)])
        again = checkpoint(ours, *tensors, use_reentrant=False)
        return torch.stack([ours(*tensors), ours(*tensors), again])

    query, key, value = learning(2, 4, 19, 64, device=device)
    with torch.no_grad():
        value.copy_(torch.eye(64))  # so that the output shows the weights
    function, tensors = compiled(thrice, backend=backend), (query, key, value)
    *found, _ = step(function, *tensors)
    kept = found[0] != 0
    assert kept.float().mean().item() == pytest.approx(1 - P, abs=0.02)
    assert len(kept.unique(dim=0)) == 3
    assert_same(found, step(exact, *tensors, factors=kept.double() / (1 - P))[:-1])
    # On a GPU a compiled checkpoint may have a generator of its own, which a seed does not reset.
    assert torch.equal(step(function, *tensors)[0][:2], found[0][:2])
    assert not torch.equal(function(*tensors)[:2], found[0][:2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_call_without_gradients_has_our_mask_too(mode):
    function, tensors = compiled(tuner.attention, dynamic=True), learning()
    with mode():
        torch.manual_seed(0)
        found = function(*tensors, None, P, kernel="own")
        torch.manual_seed(0)
        assert_same([found.double()], [same_mask(*tensors)])


@pytest.mark.parametrize("won", [None, "ours", "torch"])
def test_patch_reaches_compiled_dropout(results, won):
    tune(results, won, won)
    tensors = learning()
    expected = step(same_mask if won == "ours" else theirs, *tensors)
    with tuner.patch(), tuner.watch() as watched:
        assert_same(step(compiled(lambda *t: sdpa(*t, dropout_p=P)), *tensors), expected)
    kernels = ["cpu", "cpu.backward"] if won == "ours" else ["torch", "torch"]
    assert [row.kernel for row in watched.rows] == kernels


def test_record_and_preload(tmp_path):
    tensors = learning()
    expected = step(theirs, *tensors)
    with tuner.record(tmp_path / "shapes.csv"):
        assert all(map(torch.equal, step(theirs, *tensors), expected))
    problems = [row.problem for row in read_workload(tmp_path / "shapes.csv")]
    assert [(p.operation, p.dropout) for p in problems] == [("forward", P), ("backward", P)]
    if not torch.cuda.is_available():  # or else that is what is prepared
        loading._outcomes.clear()
        tuner.preload(tmp_path / "shapes.csv")
        loaded = len(loading._outcomes)
        step(ours, *tensors)
        assert len(loading._outcomes) == loaded


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_a_new_mask_for_both_passes():
    tensors = learning(2, 4, 300, 64, device="cuda")
    with torch.no_grad():
        tensors[2].copy_(torch.eye(64))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    weights = normal(2, 4, 300, 64, device="cuda", dtype=torch.float16, seed=9)

    def both(function, **options):
        output = function(*tensors, **options)
        return output.detach().half(), *torch.autograd.grad((output * weights).sum(), tensors)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both(ours)
    with torch.cuda.graph(graph, stream=stream):
        found = both(ours)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(found[0] != 0)
        assert_same(found, both(exact, factors=masks[-1].double() / (1 - P)))
    assert not torch.equal(*masks)
