"""`tune bench` on real kernels."""

import json

import pytest
from click.testing import CliRunner

from tuner.backends import open_backend
from tuner.cli.main import main
from tuner.core.config import Config
from tuner.core.workload import parse_shape
from tuner.families import built_in
from tuner.jobs.bench import Line, groups
from tuner.store.lookup import Entry, store_entries

pytestmark = pytest.mark.alone

TUNED = "batch=2,heads=4,q_len=96,head_dim=32,dtype=fp32"
UNTUNED = f"{TUNED},causal=true"
TOO_LARGE = "batch=4096,heads=64,q_len=65536,head_dim=32,dtype=fp32"


def bench(*words):
    return CliRunner().invoke(main, ["bench", "--budget", "0.5", *words])


def test_it_times_what_the_lookup_serves_beside_pytorch(results):
    problem, device = parse_shape(TUNED).problem, open_backend("cpu").device
    config = Config(built_in("cpu").starts(problem, problem.variant(), device)[0], nthreads=1)
    figures = {"time_us": 1.0, "interval_us": (1.0, 1.0), "error": 0.0, "tolerance": 1.0}
    names = {"kernel": "cpu", "source_hash": "", "compiler": "", "run": ""}
    lookup = store_entries(
        results, device, [Entry(problem=problem, config=config, **names, **figures)]
    )
    before = lookup.read_bytes()

    shapes = [f"--shape={shape}" for shape in (TUNED, UNTUNED, TOO_LARGE)]
    done = bench(*shapes, "--device", "cpu", "--json")
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout)
    tuned, untuned, skipped = found["rows"]
    served, backends = tuned["served"], tuned["backends"]
    assert (tuned["source"], served["kernel"], served["config"]) == ("exact", "cpu", dict(config))
    assert 0 < served["error"] < served["tolerance"]
    assert list(backends) == ["flash", "unfused"] and backends["unfused"]["time_us"] > 0
    assert tuned["speed_up"] == backends["flash"]["time_us"] / served["time_us"]
    assert tuned["speed_up_interval"][0] < tuned["speed_up"] < tuned["speed_up_interval"][1]
    assert (untuned["source"], untuned["served"]["config"]) == ("untuned", {"backend": "flash"})
    assert skipped["served"] is None and "out of memory" in skipped["notes"][0]
    assert found["groups"][-1]["geometric_mean"] == pytest.approx(tuned["speed_up"] ** 0.5)
    assert lookup.read_bytes() == before


def test_our_own_kernels_in_two_dtypes():
    done = bench("--shape", TUNED, "--device=cpu", "--kernel=own", "--dtype=fp32", "--dtype=bf16")
    assert done.exit_code == 0, done.output
    lines = [line.split() for line in done.stdout.splitlines()]
    rows = [words[5:8] for words in lines if words[:1] == ["b2"]]
    assert rows == [["fp32", "cpu", "default"], ["bf16", "cpu", "default"]]
    assert [words[0] for words in lines if words[2:3] == ["of"]] == ["fp32", "bf16", "all"]


def test_each_group_has_its_geometric_mean_and_worst_row():
    cases = [("a", "x", 4.0), ("a", "y", 1.0), ("b", "z", 0.25), ("b", "no rival", None)]
    lines = [Line(problem={}, group=g, title=t, speed_up=ratio) for g, t, ratio in cases]
    assert [tuple(vars(group).values()) for group in groups(lines)] == [
        ("a", 2, 2, pytest.approx(2), 1.0, "y"),
        ("b", 2, 1, pytest.approx(0.25), 0.25, "z"),
        ("all", 4, 3, pytest.approx(1), 0.25, "z"),
    ]


@pytest.mark.parametrize(
    "flag", ["--kernel=hoper", "--dtype=int8", "--shape=batch=0", "--workload=lc1", "--budget=0"]
)
def test_bad_input_gets_status_2(flag):
    done = bench(flag)
    assert done.exit_code == 2 and "Error: " in done.stderr


@pytest.mark.gpu
def test_on_a_gpu_every_back_end_is_forced_in_turn():
    done = bench("--shape=batch=4,heads=8,q_len=256,head_dim=64", "--kernel=own", "--json")
    assert done.exit_code == 0, done.output
    (row,) = json.loads(done.stdout)["rows"]
    times = {name: timing["time_us"] for name, timing in row["backends"].items()}
    assert times.pop("unfused") > times[row["baseline"]] > 0
    assert "efficient" in times and row["served"]["kernel"] != "torch"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_under_dropout_pytorchs_error_is_found_without_it(device):
    shape = f"batch=2,heads=4,q_len=96,head_dim=64,dtype={'fp32' if device == 'cpu' else 'fp16'}"
    shapes = [
        f"--shape={shape},dropout=0.1,{more}" for more in ("sinks=true", "operation=backward")
    ]
    done = bench(*shapes, "--kernel", "own", "--device", device, "--json")
    assert done.exit_code == 0, done.output
    with_sinks, backward = rows = json.loads(done.stdout)["rows"]
    assert list(with_sinks["backends"]) == ["unfused"]
    assert (backward["baseline"] is None) == (device == "cpu")
    assert backward["served"]["kernel"].endswith(".backward")
    for row in rows:
        for timing in (row["served"], *row["backends"].values()):
            assert timing["time_us"] > 0
            assert timing["error"] <= 2 * timing["tolerance"]


@pytest.mark.slow
def test_an_fp8_row_is_set_beside_our_kernel_in_16_bits():
    wide = "batch=2,heads=4,q_len=1,kv_len=512,head_dim=32,dtype=bf16"
    words = ("--shape", f"{wide},kv_dtype=e4m3", "--device=cpu")
    done = bench(*words, "--json")
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout)
    (row,), (gains,) = found["rows"], found["fp8_gains"]
    assert (row["served"]["kernel"], row["in_16_bits"]["kernel"]) == ("cpu", "cpu")
    assert row["in_16_bits"]["gain"] == row["in_16_bits"]["time_us"] / row["served"]["time_us"]
    assert gains["geometric_mean"] == pytest.approx(row["in_16_bits"]["gain"])
    assert "1 of these were not tuned in 16 bits" in bench(*words).stdout
