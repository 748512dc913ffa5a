"""`patch` and `record` catch PyTorch's attention however it is reached."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tests.runtime.answers import assert_right, entry, normal, qkv, write_lookup
from tests.runtime.watching import by_pytorch
from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.workload import parse_shape, read_workload
from tuner.runtime.buckets import bucketed
from tuner.store.tiers import size_distance

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64,dtype=fp32"


@pytest.fixture
def tuned(results, device):
    default = tuner.explain(*qkv(device=device), kernel="own")
    write_lookup(
        results / "tuned.json", entry(SHAPE, default.kernel, **default.config), device=device
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_patch_serves_from_imports_until_it_ends(tuned, device, mode):
    tensors = qkv(device=device)
    with mode():
        with tuner.patch():
            with tuner.patch():
                pass
            output, pytorch_served = by_pytorch(lambda: sdpa(*tensors))
        assert not pytorch_served
        assert_right(output, *tensors)
        assert by_pytorch(lambda: sdpa(*tensors))[1]


@torch.no_grad()
def test_patch_reaches_pytorchs_own_modules(tuned, device):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 32, batch_first=True, device=device).eval()
    tokens = normal(2, 19, 256, device=device)
    with tuner.patch():
        output, pytorch_served = by_pytorch(lambda: layer(tokens))
    assert not pytorch_served
    torch.testing.assert_close(output, layer(tokens), atol=1e-5, rtol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


def test_patch_keeps_gradients_causal_biases_autocast_and_errors(tuned, device):
    tensors = [tensor.requires_grad_() for tensor in qkv(device=device)]
    expected = torch.autograd.grad(sdpa(*tensors).square().sum(), tensors)
    short = qkv(q_len=5, kv_len=9, device=device)
    with tuner.patch():
        gradients = torch.autograd.grad(sdpa(*tensors).square().sum(), tensors)
        biased = sdpa(*short, causal_lower_right(5, 9))
        with torch.autocast(device, torch.bfloat16):
            narrow = sdpa(*short)
        with pytest.raises(RuntimeError, match="same dtype"):
            sdpa(short[0].half(), *short[1:])
    torch.testing.assert_close(gradients, expected)
    assert_right(biased, *short, is_causal=True, align="bottom_right")
    assert_right(narrow, *(tensor.bfloat16() for tensor in short))


@pytest.mark.parametrize("padding", ["none", "right", "holes", "causal", "nested"])
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_an_encoders_fast_path_gives_the_same_rows(
    ours_serve, device, tmp_path, norm_first, padding
):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 2, 32, batch_first=True, norm_first=norm_first)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    encoder, tokens = encoder.to(device).eval(), normal(2, 19, 128, device=device)
    positions = torch.arange(19, device=device)
    right = positions >= torch.tensor([[19], [8]], device=device)
    arguments = {
        "none": (tokens,),
        "right": (tokens, None, right),
        "holes": (tokens, None, right & (positions % 2 == 0)),
        "causal": (tokens, positions > positions[:, None], right),
        "nested": (torch.nested.as_nested_tensor([tokens[0], tokens[1, :8]]),),
    }[padding]

    def encode():
        return torch.cat(encoder(*arguments).unbind())

    expected, pytorch_served = by_pytorch(encode)
    assert pytorch_served
    with tuner.record(tmp_path / "shapes.csv"):
        assert torch.equal(encode(), expected)
    [row] = read_workload(tmp_path / "shapes.csv")
    assert (row.problem.heads, row.problem.q_len, row.weight) == (2, 19, 2)
    with tuner.patch():
        output, pytorch_served = by_pytorch(encode)
    assert not pytorch_served
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_patch_leaves_pytorch_the_weights_and_the_subclasses(ours_serve, device):
    class Tagged(torch.Tensor):
        pass

    module = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=device).eval()
    tokens, (query, key, value) = normal(2, 19, 128, device=device), qkv(device=device)

    def run():
        return *module(tokens, tokens, tokens), sdpa(query, key.as_subclass(Tagged), value)

    with tuner.patch():
        results = run()
    assert type(results[-1]) is Tagged
    torch.testing.assert_close(results, run(), atol=0, rtol=0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2)])
@pytest.mark.parametrize("mask_shape", [None, (19, 19), (4, 19, 19)])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.half, marks=pytest.mark.gpu)])
def test_a_patched_call_can_be_viewed_as_pytorchs_can(ours_serve, device, dtype, mask_shape, order):
    sizes, place = (2, 4, 19, 64)[-len(order) :], {"dtype": dtype, "device": device}
    rows = torch.empty_permuted(sizes, order, **place).copy_(normal(*sizes))
    tensors = (rows, rows, rows, mask_shape and normal(*mask_shape, **place))
    tuner.attention(*tensors)  # its route keeps our own layout
    with tuner.patch():
        output = sdpa(*tensors)
    assert output.stride() == sdpa(*tensors).stride()
    assert_right(output, *tensors)


def test_a_block_may_end_while_other_threads_are_in_a_call():
    script = """if True:
        import time, torch, tuner
        from concurrent.futures import ThreadPoolExecutor

        def call():
            while running:
                torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)

        rows, running = torch.ones(1, 1, 4, 8), True
        with ThreadPoolExecutor(3) as pool:
            callers = [pool.submit(call) for _ in range(3)]
            for _ in range(60):
                with tuner.patch():
                    time.sleep(0.001)
            running = False
            for caller in callers:
                caller.result()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_an_error_inside_ends_the_patch(tuned, device):
    with pytest.raises(KeyError), tuner.patch():
        raise KeyError
    assert by_pytorch(lambda: sdpa(*qkv(device=device)))[1]


def test_record_counts_each_call_once_and_changes_nothing(tuned, device, tmp_path):
    tensors, longer = qkv(device=device), qkv(q_len=24, kv_heads=2, device=device)
    padding = torch.ones(2, 1, 1, 24, dtype=torch.bool, device=device).expand(2, 4, 24, 24)
    tuner.attention(*tensors)
    with tuner.record(tmp_path / "new" / "shapes.csv"):
        assert by_pytorch(lambda: sdpa(*tensors))[1]
        sdpa(tensors[0].clone().requires_grad_(), *tensors[1:])
        tuner.attention(*tensors)
        tuner.attention(*tensors, kernel="torch")
        with tuner.patch():
            sdpa(*tensors)
            sdpa(*longer, padding, enable_gqa=True)
        tuner.attention(*tensors, window=(5, 0))
        sdpa(*(tensor.double() for tensor in tensors))
    tuner.attention(*tensors)
    padded = SHAPE.replace("19", "24") + ",kv_heads=2,mask=bool,mask_shape=b11k"
    expected = [f"{SHAPE},weight=5", f"{SHAPE},operation=backward", padded]
    expected.append(f"{SHAPE},window_left=5,window_right=0")
    assert read_workload(tmp_path / "new" / "shapes.csv") == list(map(parse_shape, expected))


def test_record_keeps_an_old_file_when_it_has_nothing_and_writes_when_interrupted(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("old")
    with pytest.warns(RuntimeWarning, match="no call"), tuner.record(path):
        pass
    assert path.read_text() == "old"
    with pytest.raises(KeyboardInterrupt), tuner.record(path):
        sdpa(*qkv())
        raise KeyboardInterrupt
    assert read_workload(path) == [parse_shape(SHAPE)]


@pytest.mark.parametrize("name", ["", "file/shapes.csv", pytest.param("x" * 300, id="long")])
def test_record_refuses_a_bad_path_before_the_model_runs(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot record to"), tuner.record(tmp_path / name):
        pytest.fail("the body ran")


@pytest.mark.parametrize("cached", [True, False])
def test_a_generation_gives_a_few_rows_that_reach_every_call(cached):
    prompt = Problem(1, 8, 20, 64, causal=True)
    steps = [Problem(1, 8, 1 if cached else n, 64, kv_len=n) for n in range(21, 4000)]
    rows = bucketed(Counter(dict.fromkeys((prompt, *steps), 6)))
    assert rows[0].problem == prompt
    assert len(rows) == 1 + 4
    assert sum(row.weight for row in rows) == 6 * (1 + len(steps))
    assert all(any(size_distance(step, row.problem) <= 16 for row in rows[1:]) for step in steps)


def test_fixed_lengths_are_not_bucketed():
    problems = [Problem(1, 8, length, 64) for length in (64, 77, 80, 96, 128)]
    assert [row.problem for row in bucketed(Counter(problems))] == problems


def test_a_server_with_many_batch_sizes_gives_a_few_rows_that_reach_every_call():
    calls = [Problem(batch, 8, length, 64) for batch in range(1, 33) for length in range(8, 201, 7)]
    rows = bucketed(Counter(calls))
    assert len(rows) == 3 * 3
    assert sum(row.weight for row in rows) == len(calls)
    assert all(any(size_distance(call, row.problem) <= 64 for row in rows) for call in calls)


def test_a_few_fixed_batch_sizes_are_not_bucketed():
    problems = [Problem(batch, 8, 64, 64) for batch in (1, 2, 3, 64)]
    assert [row.problem for row in bucketed(Counter(problems))] == problems
