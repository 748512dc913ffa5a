"""The commands, on ragged batches and FP8: each either takes them or refuses them by name."""

import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import tuner
from tests.devices import H100, T4
from tests.families.test_user import EXAMPLES, altered
from tests.families.test_user_function import written
from tests.jobs.lookups import entry
from tuner.backends import open_backend
from tuner.cli.main import main
from tuner.core.config import Config
from tuner.core.workload import parse_shape, read_workload
from tuner.families import built_in
from tuner.families.user import read_kernel
from tuner.jit.cases import real_cases
from tuner.jit.check import check_fully
from tuner.jit.function import FunctionKernel
from tuner.jobs.tune.sizing import fitted
from tuner.measuring.serving import served
from tuner.operations.cost import expected_us
from tuner.operations.inputs import random_inputs
from tuner.store.lookup import read_lookup, store_entries
from tuner.store.records import Ceilings

pytestmark = pytest.mark.alone

HEADS = "heads=4,kv_heads=2,head_dim=128,dtype=bf16,causal=true,"
PACKED = HEADS + "q_lens=20..90*3"
PAGED = HEADS + "q_lens=1*3,kv_lens=20..90*3,page_size=16"
DENSE = HEADS + "batch=1,q_len=64"
BY_FEATURE = {
    "ragged": PACKED,
    "page_size": PAGED,
    "latent": "heads=4,kv_heads=1,head_dim=576,v_head_dim=512,q_lens=1,kv_lens=9,page_size=64",
    "alibi": f"{DENSE},alibi=true",
    "kv_dtype=e4m3": f"{DENSE},kv_dtype=e4m3",
}
TEMPLATE = EXAMPLES / "gpu_kernel/plain_gpu.toml"
WITH_DESCALE = """
def attention(q, k, v, *, scale, descale):
    q, k, v = (
        t.double() * (1 if factor is None else factor[..., None, None])
        for t, factor in zip((q, k, v), (descale[i] for i in ORDER))
    )
    return plain(q, k, v, scale).bfloat16()
"""


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def answer(*words):
    done = run(*words, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.slow
def test_rows_with_no_baseline_go_through_every_command(results, tmp_path):
    result = tuner.tune(quick=True, shape=[PACKED, PAGED], trials=1, device="cpu", budget=2)
    entries = read_lookup(result.lookup).entries
    assert {e.problem for e in entries} == {parse_shape(s).problem for s in (PACKED, PAGED)}
    assert [(e.kernel, e.baseline) for e in entries] == [("cpu", None)] * 2
    report = (result.run / "report.md").read_text()
    assert "PyTorch has no fused kernel for these 2 shapes" in report
    assert "speed of" not in report
    assert answer("show", "--check", result.lookup)["ok"]

    claims = answer("reproduce", result.lookup)["claims"]
    assert [(c["verdict"], c["measured_speed_up"]) for c in claims] == [("holds", None)] * 2
    assert all(c["measured"]["value"] > 0 and "no baseline" in c["reason"] for c in claims)

    shapes = (f"--shape={shape}" for shape in (PACKED, PAGED))
    benched = answer("bench", *shapes, "--device=cpu", "--budget=0.1", "--back-to-back")
    for row in benched["rows"]:
        assert (row["source"], row["served"]["status"], row["speed_up"]) == ("exact", "ok", None)
        assert any("no fused kernel" in note for note in row["notes"])

    merged = answer("merge", result.lookup, "--out", tmp_path / "merged.json")
    assert read_lookup(Path(merged["lookup"])).entries == entries
    run("remove", merged["lookup"], "--shape", PAGED)
    assert [e.problem.page_size for e in read_lookup(Path(merged["lookup"])).entries] == [0]


@pytest.mark.gpu
def test_bench_times_pages_alone_and_a_packed_backward_pass_beside_pytorch():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 and PyTorch's FlashAttention need Ampere")
    shapes = (f"--shape={shape}" for shape in (PAGED, f"{PACKED},operation=backward"))
    benched = answer("bench", *shapes, "--kernel=own", "--budget=0.1", "--back-to-back")
    paged, packed = benched["rows"]
    assert benched["timing"] == "back_to_back"
    assert [row["served"]["status"] for row in (paged, packed)] == ["ok", "ok"]
    assert (paged["baseline"], packed["baseline"]) == (None, "flash")


@pytest.mark.parametrize(
    "shape",
    [
        *BY_FEATURE.values(),
        f"{PACKED},operation=backward",
        f"{PACKED},alibi=true,dropout=0.1,sinks=true,window_left=9",
        f"{PAGED},kv_dtype=e4m3,layout=bhld",
    ],
)
def test_bench_asks_the_runtime_about_the_very_problem_of_its_row(results, shape):
    problem, device = parse_shape(shape).problem, open_backend("cpu").device
    family = built_in("cpu" if problem.operation == "forward" else "cpu.backward")
    config = Config(family.starts(problem, problem.variant(), device)[0], nthreads=1)
    store_entries(results, device, [entry(problem, kernel=family.name, config=config)])
    choice = served(random_inputs(problem, "cpu"), None)
    assert (choice.source, choice.candidate.config) == ("exact", config)


@pytest.mark.parametrize("feature", BY_FEATURE)
def test_an_export_leaves_the_entry_out_and_names_the_feature(tmp_path, feature):
    tuned = [entry(parse_shape(shape).problem) for shape in (DENSE, BY_FEATURE[feature])]
    done = answer("export", store_entries(tmp_path, H100, tuned), "--out", tmp_path / "table.h")
    (omitted,) = done["omitted"]
    assert (done["entries"], omitted["problem"]) == (1, tuned[1].problem.as_shape())
    assert feature in omitted["reason"]


@pytest.mark.parametrize("feature", BY_FEATURE)
def test_a_users_template_is_not_compiled_for_it(tmp_path, feature):
    for_all = altered(TEMPLATE, tmp_path, "serves = ", "# serves = ")
    done = run("compile", "--space", for_all, "--arch", "sm_90", "--shape", BY_FEATURE[feature])
    assert done.exit_code == 2
    assert feature in done.stderr.partition("does not serve")[2]


@pytest.mark.parametrize("feature", BY_FEATURE)
def test_a_users_function_is_not_offered_it(tmp_path, feature):
    code = "def attention(q, k, v, *, is_causal, scale, enable_gqa, **others): ..."
    refusal = read_kernel(written(tmp_path, code)).refusal(
        parse_shape(BY_FEATURE[feature]).problem, H100
    )
    assert ("does not take descale" if "e4m3" in feature else feature) in refusal


@pytest.mark.parametrize(("order", "is_right"), [((0, 1, 2), True), ((0, 2, 1), False)])
def test_a_function_that_names_descale_is_checked_on_fp8(tmp_path, order, is_right):
    problem = parse_shape("batch=2,heads=2,q_len=40,head_dim=32,dtype=bf16,kv_dtype=e4m3").problem
    family = read_kernel(written(tmp_path, f"ORDER = {order}{WITH_DESCALE}"))
    kernel = FunctionKernel(open_backend("cpu"), family, problem.variant(), Config())
    fault = check_fully(kernel, problem, real_cases(random_inputs(problem, "cpu"))).fault
    assert fault is None if is_right else "above the tolerance" in fault


def test_a_weak_card_gets_the_same_sequences_shorter():
    rows = [row for row in read_workload("serving") if row.problem.ragged]
    smaller = [row.problem for row in fitted(rows, T4, lambda _: Ceilings(3e10, 1e12))]
    assert [p.batch for p in smaller] == [row.problem.batch for row in rows]
    assert all(p.kv_len <= 256 or expected_us(p, 1e12, 3e10) <= 25_000 for p in smaller)
    assert all(q <= k for p in smaller for q, k in p.lengths)
