"""Calls that need gradients."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils import checkpoint

import tuner
from tests.runtime.answers import entry, normal, qkv, write_lookup
from tests.runtime.training import (
    BACKWARD,
    DTYPES,
    SHAPE,
    assert_same,
    assert_trains,
    bias,
    exact,
    learning,
    ours,
    weighted,
)
from tests.runtime.watching import by_pytorch
from tuner.core.workload import read_workload
from tuner.families import built_in
from tuner.runtime import loading


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "align": "bottom_right", "return_lse": True},
        {"window": (5, 2), "scale": 0.3},
        {"scale": -0.2, "return_lse": True},
        {"scale": 0},
    ],
    ids=str,
)
def test_our_kernels_give_the_gradients(device, options):
    tensors = learning(2, 4, 19, 33, kv_heads=2, device=device)
    assert not assert_trains(ours, *tensors, enable_gqa=True, **options)
    told = tuner.explain(*tensors, enable_gqa=True, kernel="own", **options)
    assert told.kernel != "torch"
    assert told.backward.kernel.endswith(".backward")
    with torch.no_grad():
        assert tuner.explain(*tensors, enable_gqa=True, kernel="own", **options).backward is None


@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "mask"])
def test_only_one_input_needs_a_gradient(device, which):
    tensors = [*learning(device=device), bias(4, 19, 19, device=device)]
    assert_trains(ours, *(t if n == which else t.detach() for n, t in enumerate(tensors)))


@pytest.mark.parametrize("sizes", [(19,), (19, 19), (2, 1, 1, 19), (1, 4, 19, 1), (2, 4, 19, 19)])
def test_a_bias_gets_its_gradient_however_it_is_broadcast(device, sizes):
    tensors, mask = learning(device=device), bias(*sizes, device=device)
    assert_trains(ours, *tensors, mask.detach())  # the same layouts, with no gradient for the mask
    assert_trains(ours, *tensors, mask)


def test_an_expanded_bias_has_a_gradient_for_each_element(device):
    tensors, mask = learning(device=device), bias(19, 19, device=device)
    assert_trains(ours, *tensors, mask.detach().expand(2, 4, 19, 19).requires_grad_())
    loss = weighted(ours(*tensors, mask.expand(2, 4, 19, 19)))
    expected = torch.autograd.grad(weighted(exact(*tensors, mask)), mask)
    assert_same(torch.autograd.grad(loss, mask), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 64), (11, 64), (11, 64)],
        [(2, 3, 2, 9, 64), (3, 1, 11, 64), (2, 1, 2, 11, 64), (2, 1, 1, 9, 11)],
        [(2, 2, 9, 60), (2, 2, 11, 60), (2, 2, 11, 58)],
    ],
    ids=["two dimensions", "five, broadcast", "padded heads"],
)
def test_other_ranks_broadcasts_and_head_sizes(device, shapes):
    place = {"device": device, "dtype": DTYPES[device]}
    assert_trains(
        ours, *(normal(*s, seed=n, **place).requires_grad_() for n, s in enumerate(shapes))
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda result: result[0].sum(),
        lambda result: weighted(result[0].mT.contiguous()),
        lambda result: weighted(result[0][:, :, 3:7]),
        lambda result: result[1].square().sum() + 0 * result[0].detach().sum(),
        lambda result: result[1].sum() + weighted(result[0]),
    ],
    ids=["expanded", "transposed", "sliced", "lse alone", "expanded lse"],
)
def test_the_results_gradients_have_any_layout(device, loss):
    query, key, value = learning(device=device)
    assert_trains(ours, query, key, value.detach(), loss=loss, return_lse=True)


def test_one_tensor_in_every_role(device):
    assert_trains(ours, *learning(device=device)[:1] * 3)


def test_merged_parts_have_the_gradients_of_the_whole(device):
    def in_parts(query, key, value, is_causal):
        # Rows before the second part's first key see nothing in it.
        options = {"is_causal": True, "return_lse": True}
        early = ours(query, key[:, :, :8], value[:, :, :8], **options)
        late = ours(query, key[:, :, 8:], value[:, :, 8:], align="bottom_right", **options)
        return tuner.merge_states(*zip(early, late, strict=True))[0]

    tensors = learning(device=device)
    found, expected = (weighted(f(*tensors, is_causal=True)) for f in (in_parts, exact))
    assert_same(*(torch.autograd.grad(loss, tensors) for loss in (found, expected)))


def test_without_an_entry_pytorch_serves_the_whole_call_unless_it_has_no_kernel(results):
    write_lookup(results / "cpu.json", entry(SHAPE))
    tensors = learning()
    told = tuner.explain(*tensors)
    assert (told.kernel, told.source, told.backward.kernel) == ("torch", "untuned", "torch")
    assert f"--shape {BACKWARD}" in told.reason
    found, expected = (
        torch.autograd.grad(weighted(f(*tensors)), tensors) for f in (tuner.attention, sdpa)
    )
    assert all(map(torch.equal, found, expected))

    assert_trains(tuner.attention, *tensors, bias(19, 19))
    told = tuner.explain(*tensors, bias(19, 19)).backward
    assert (told.kernel, told.source) == ("cpu.backward", "default")


def test_each_pass_takes_its_own_entry(tuned):
    assert not assert_trains(tuner.attention, *learning())
    told = tuner.explain(*learning())
    assert (told.kernel, told.source) == ("cpu", "exact")
    assert (told.backward.kernel, told.backward.source) == ("cpu.backward", "exact")
    assert told.backward.config["vectors"] == 2
    assert_trains(lambda *t: tuner.attention(*t, kernel="torch"), *learning(), by_ours=False)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("device", "back_end"),
    [
        ("cpu", "flash"),
        *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in ("cudnn", "flash", "efficient")),
    ],
)
def test_pytorch_wins_either_pass(results, device, back_end, causal):
    tensors = learning(device=device)
    shape = f"{SHAPE},causal={causal}".replace("fp32", "fp32" if device == "cpu" else "fp16")
    own = tuner.explain(*tensors, is_causal=causal, kernel="own").backward
    forward = entry(shape, "torch", backend=back_end)
    for backward in (
        entry(f"{shape},operation=backward", own.kernel, **own.config),
        entry(f"{shape},operation=backward", "torch", backend=back_end),
    ):
        write_lookup(results / "here.json", forward, backward, device=device)
        told = tuner.explain(*tensors, is_causal=causal)
        assert (told.config, told.backward.kernel) == ({"backend": back_end}, backward.kernel)
        by_ours = backward.kernel != "torch"
        ran = assert_trains(tuner.attention, *tensors, is_causal=causal, by_ours=by_ours)
        assert any(back_end in name for name in ran)


def test_a_family_without_a_backward_pass_leaves_the_call_to_pytorch():
    told = tuner.explain(*learning(), kernel="simt")
    assert (told.kernel, told.source) == ("torch", "unsupported")
    assert "simt has no backward pass" in told.reason
    assert tuner.explain(*learning(), kernel="cpu").backward.kernel == "cpu.backward"


def test_patch_trains_through_our_kernels_and_leaves_dropout_alone(tuned):
    tensors, layer = learning(), torch.nn.MultiheadAttention(256, 4, batch_first=True)
    rows, theirs = normal(2, 19, 256), sdpa(*tensors).stride()

    def step():
        loss = weighted(layer(rows, rows, rows, need_weights=False)[0])
        return torch.autograd.grad(loss, list(layer.parameters()))

    def dropping():
        torch.manual_seed(0)
        return torch.autograd.grad(weighted(sdpa(*tensors, dropout_p=0.5)), tensors)

    expected, dropped = step(), dropping()
    with tuner.patch():
        assert not assert_trains(sdpa, *tensors)
        assert sdpa(*tensors).stride() == theirs
        found, ran = by_pytorch(step)
        assert all(map(torch.equal, dropping(), dropped))
    assert not ran
    assert_same(found, expected)


def test_autocast_with_an_overflowing_loss_scale(device):
    tensors = [tensor.requires_grad_() for tensor in qkv(device=device)]
    with torch.autocast(device, torch.float16):
        output = ours(*tensors)
    rounded = [tensor.half() for tensor in tensors]
    expected = torch.autograd.grad(weighted(exact(*rounded)), tensors)
    found = torch.autograd.grad(1024 * weighted(output), tensors, retain_graph=True)
    torch.testing.assert_close([gradient / 1024 for gradient in found], expected, rtol=0, atol=1e-2)
    assert not any(g.isfinite().all() for g in torch.autograd.grad(1e6 * weighted(output), tensors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, reentrant):
    tensors = learning(device=device)
    weighted(checkpoint.checkpoint(ours, *tensors, use_reentrant=reentrant)).backward()
    assert_same([t.grad for t in tensors], torch.autograd.grad(weighted(ours(*tensors)), tensors))


def test_selective_checkpointing_sees_pytorchs_operators(device):
    def selective(*tensors):
        def contexts():
            return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])

        return checkpoint.checkpoint(ours, *tensors, use_reentrant=False, context_fn=contexts)

    assert_trains(selective, *learning(device=device), by_ours=False)


def test_a_hook_may_restore_saved_tensors_in_another_layout(device):
    def offloaded(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
            return ours(*tensors)

    tensors = [*learning(device=device), bias(19, 19, device=device)]
    assert_trains(ours, *tensors)
    assert_trains(offloaded, *tensors)


def test_an_input_that_changes_before_the_backward_pass_is_an_error():
    query, key, value = learning()
    output = ours(query, key := key * 1, value)
    key.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("heads", [1, 4], ids=["whole", "expanded"])
def test_a_boolean_mask_may_be_refilled_before_the_backward_pass(device, heads):
    tensors = learning(device=device)
    stored = torch.ones(19, 19, dtype=torch.bool, device=device).tril()
    expected = torch.autograd.grad(weighted(exact(*tensors, stored)), tensors)
    output = ours(*tensors, stored.expand(heads, 19, 19))
    saved = [t for t in output.grad_fn.saved_tensors if t is not None and t.dtype == torch.bool]
    assert [mask.untyped_storage().nbytes() for mask in saved] == [19 * 19]
    stored.fill_(True)
    assert_same(torch.autograd.grad(weighted(output), tensors), expected)


@pytest.mark.parametrize("kind", ["bool", "bias"])
def test_under_patch_a_mask_may_come_from_inference_mode(results, kind):
    masked = f"mask={kind},mask_shape=11qk"
    write_lookup(results / "cpu.json", entry(f"{BACKWARD},{masked}", "cpu.backward"))
    mask = torch.ones(19, 19, dtype=torch.bool).tril() if kind == "bool" else normal(19, 19)
    with torch.inference_mode():
        cached = mask.clone()
    with tuner.patch():
        assert_trains(lambda *tensors: sdpa(*tensors[:3], cached), *learning(), mask)


def test_second_derivatives(device):
    query, key, _ = learning(1, 2, 7, device=device)
    leaves = (query, key, bias(7, 7, device=device))

    def penalty(function):
        result = function(query, key, key, leaves[2], is_causal=True, return_lse=True)
        loss = result[0].float().square().sum() + weighted(result[1])
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(
            sum(gradient.float().square().sum() for gradient in first), leaves
        )

    assert_same(penalty(ours), penalty(exact))


def test_transforms_and_batched_gradients():
    query, key, value = learning(1, 1, 3)
    found, expected = (
        torch.func.grad(lambda q, f=f: weighted(f(q, key, value)))(query) for f in (ours, exact)
    )
    assert_same([found], [expected])
    many = normal(5, 1, 1, 3, 64)
    found, expected = (
        torch.autograd.grad(f(query, key, value).float(), (query, key), many, is_grads_batched=True)
        for f in (ours, exact)
    )
    assert_same(found, expected)
    output = ours(query, key, value)
    mapped = torch.vmap(lambda g: torch.autograd.grad(output, (query, key), g, retain_graph=True))
    assert_same(mapped(many), expected)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_give_the_same_bits(device, deterministic):
    tensors = learning(2, 4, 600, kv_heads=2, device=device)
    options = {"is_causal": True, "enable_gqa": True}
    told = tuner.explain(*tensors, kernel="own", **options).backward
    assert "deterministic" in told.reason
    assert built_in(told.kernel).repeats_exactly(told.config)
    first, *others = (
        torch.autograd.grad(weighted(ours(*tensors, **options)), tensors) for _ in range(4)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_record_writes_both_passes_of_a_call_that_needs_gradients(tmp_path):
    tensors = learning()
    with tuner.record(tmp_path / "shapes.csv"):
        sdpa(*tensors), tuner.attention(*tensors), sdpa(*tensors, bias(1, 4, 19, 19))
        with torch.no_grad():
            sdpa(*tensors)
    rows = {str(row.problem): row.weight for row in read_workload(tmp_path / "shapes.csv")}
    plain = "b2 h4 q19 k19 d64 fp32"
    assert rows == {
        plain: 3,
        f"{plain} backward": 2,
        f"{plain} bias:1hqk": 1,
        f"{plain} bias:1hqk backward mask_gradient": 1,
    }


def test_watch_has_a_row_for_each_pass(tuned):
    with tuner.watch() as watched, tuner.patch():
        sdpa(*learning()), sdpa(*learning(), is_causal=True), sdpa(*learning(), dropout_p=0.5)
    assert sorted((row.operation, row.kernel, row.source) for row in watched.rows) == [
        ("backward", "cpu.backward", "exact"),
        ("backward", "torch", "untuned"),
        ("backward", "torch", "untuned"),
        ("forward", "cpu", "exact"),
        ("forward", "torch", "untuned"),
        ("forward", "torch", "untuned"),
    ]
    assert watched.commands[0].count("causal=true") == 2


def test_after_preload_a_training_step_loads_nothing(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("preload prepares the GPU where there is one")
    dtype = "fp32" if device == "cpu" else "fp16"
    (tmp_path / "shapes.csv").write_text(
        f"batch,heads,q_len,head_dim,dtype,operation\n2,4,19,64,{dtype},backward\n"
    )
    loading._outcomes.clear()
    tuner.preload(tmp_path / "shapes.csv")
    loaded = len(loading._outcomes)
    assert_trains(ours, *learning(device=device))
    assert len(loading._outcomes) == loaded


@pytest.mark.gpu
def test_a_captured_training_step_sees_new_inputs():
    tensors, graph, stream = (
        learning(2, 4, 300, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    weights = normal(2, 4, 300, 64, device="cuda", dtype=torch.float16, seed=9)

    def step(function=ours):
        return torch.autograd.grad((function(*tensors, is_causal=True) * weights).sum(), tensors)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    for tensor in tensors:
        tensor.detach().normal_()
    graph.replay()
    assert_same(found, step(exact))


@pytest.mark.parametrize("learns", [False, True])
def test_the_output_and_the_lse_come_as_a_tuple(learns):
    with torch.set_grad_enabled(learns):
        assert type(ours(*learning(), return_lse=True)) is tuple
