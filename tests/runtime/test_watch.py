"""`watch` tells what served each call."""

import gc
import shlex
import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tests.runtime.answers import entry, qkv, write_lookup
from tuner.core.workload import parse_shape

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64,dtype=fp32"


@pytest.fixture
def tuned(results):
    write_lookup(results / "t.json", entry(SHAPE, **tuner.explain(*qkv(), kernel="own").config))


def advised(watch):
    words = shlex.split(str(watch).splitlines()[-1])
    assert "-m tuner --quick --device cpu" in " ".join(words)
    return [parse_shape(words[at + 1]).problem for at, w in enumerate(words) if w == "--shape"]


def test_each_row_is_what_explain_says_and_no_result_changes(tuned):
    calls = [
        (qkv(), {}, 4),
        (qkv(head_dim=8), {}, 3),
        (qkv(), {"softcap": 5.0}, 2),
        (qkv(dtype=torch.float64), {}, 1),
    ]
    told = [tuner.explain(*tensors, **options) for tensors, options, _ in calls]
    before = [tuner.attention(*tensors, **options) for tensors, options, _ in calls]
    with tuner.watch() as watch:
        for (tensors, options, count), expected in zip(calls, before, strict=True):
            for _ in range(count):
                assert torch.equal(tuner.attention(*tensors, **options), expected)
    tuner.attention(*qkv())
    assert [(row.kernel, row.source, row.calls) for row in watch.rows] == [
        ("cpu", "exact", 4),
        ("torch", "untuned", 3),
        ("cpu", "default", 2),
        ("torch", "unsupported", 1),
    ]
    assert [row.reason for row in watch.rows] == [explanation.reason for explanation in told]
    assert (watch.rows[0].problem, watch.rows[0].operation) == ("b2 h4 q19 k19 d64 fp32", "forward")
    assert "not torch.float64" in str(watch)
    assert "served 6 of 10 calls" in str(watch)
    assert advised(watch) == [parse_shape(SHAPE.replace("64", "8")).problem]


def test_pytorchs_calls_show_only_inside_a_patch(tuned, tmp_path):
    with tuner.watch() as outer, tuner.record(tmp_path / "shapes.csv"):
        sdpa(*qkv())
        assert "No attention call reached" in str(outer)
        with tuner.patch():
            sdpa(*qkv())
            with tuner.watch() as inner:
                sdpa(*qkv())
            sdpa(*qkv(), dropout_p=1.0)
    assert [(row.kernel, row.calls) for row in outer.rows] == [("cpu", 2), ("torch", 1)]
    assert [(row.kernel, row.calls) for row in inner.rows] == [("cpu", 1)]
    assert "dropout ends at 0.999" in str(outer)
    assert "python -m tuner" not in str(outer)


def test_a_generation_takes_a_few_rows_and_shapes():
    query, key, value = qkv(q_len=1, kv_len=99, head_dim=8)
    with tuner.watch() as watch:
        for length in range(20, 100):
            tuner.attention(query, key[:, :, :length], value[:, :, :length])
    assert [(row.problem, row.calls) for row in watch.rows] == [
        ("b2 h4 q1 k20..63 d8 fp32", 44),
        ("b2 h4 q1 k64..99 d8 fp32", 36),
    ]
    assert [problem.kv_len for problem in advised(watch)] == [41, 81]


def test_training_shows_both_passes_and_advises_both():
    with tuner.patch(), tuner.watch() as watch:
        sdpa(*(tensor.requires_grad_() for tensor in qkv())).sum().backward()
    assert [(row.problem, row.operation, row.calls) for row in watch.rows] == [
        ("b2 h4 q19 k19 d64 fp32", "forward", 1),
        ("b2 h4 q19 k19 d64 fp32", "backward", 1),
    ]
    assert [problem.operation for problem in advised(watch)] == ["forward", "backward"]


def test_backward_problems_that_have_entries_of_their_own_read_differently():
    tensors, bias = [tensor.requires_grad_() for tensor in qkv()], torch.zeros(2, 4, 19, 19)
    with tuner.watch() as watch:
        for mask in (bias, bias.clone().requires_grad_()):
            tuner.attention(*tensors, mask)
    titles = [row.problem for row in watch.rows if row.operation == "backward"]
    assert titles == [f"b2 h4 q19 k19 d64 fp32 bias{end}" for end in ("", " mask_gradient")]


def test_a_watch_keeps_no_tensor():
    tensors = qkv()
    query = weakref.ref(tensors[0])
    with tuner.watch() as watch:
        tuner.attention(*tensors)
        del tensors
        gc.collect()
        assert query() is None
    assert len(watch.rows) == 1
