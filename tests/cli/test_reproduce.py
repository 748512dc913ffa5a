"""`tune reproduce` on real runs, of kernels and programs that really turn slow or wrong."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.jobs.broken import SHAPE, Broken
from tests.report import runs
from tuner.cli.main import main
from tuner.core.workload import parse_shape

pytestmark = [pytest.mark.alone, pytest.mark.slow]

_KERNEL = """#define FAULT {fault}
#include "broken.cpp"
extern "C" void repeated(const AttentionArgs* args, int threads) {{
  for (int i = 0; i < {repeats}; ++i) attention(args, threads);
}}
"""
_SPACE = '[parameters]\nunused = [0]\n[kernel]\nsource = "mine.cpp"\nentry = "repeated"\n'
_PROGRAM = """[parameters]
mode = [1, 2]
[command]
run = ["sh", "-c", "touch ran; cat speed{mode}"]
check = ["test", "!", "-e", "broken{mode}"]
metric = 'nps: ([0-9]+)'
goal = "max"
"""


def command(*words):
    """The exit status and the JSON. With one thread, other load moves the ratios least."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    words = [sys.executable, "-m", "tuner", *map(str, words), "--json"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def here(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def kernel(folder, fault="none", repeats=1):
    shutil.copy(Broken.path, folder)
    (folder / "mine.cpp").write_text(_KERNEL.format(fault=fault, repeats=repeats))
    (folder / "mine.toml").write_text(_SPACE)
    return folder / "mine.toml"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ours(found):
    (claim,) = (claim for claim in found["claims"] if claim["claimed"]["kernel"] == "mine")
    return claim


def tune(tmp_path_factory):
    space, out = kernel(tmp_path_factory.mktemp("kernel")), tmp_path_factory.mktemp("out")
    flags = ["--space", space, "--kernel", "mine", "--shape", SHAPE, "--device", "cpu"]
    status, result = command("--quick", *flags, "--out", out, "--budget", 2)
    assert status == 0
    return SimpleNamespace(space=space, out=out, run=Path(result["run"]), lookup=result["lookup"])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return tune(tmp_path_factory)


def test_a_run_ends_with_the_report_that_the_command_rebuilds(tuned, tmp_path):
    copy = shutil.copytree(tuned.run, tmp_path / "run", ignore=shutil.ignore_patterns("report.*"))
    assert here("report", copy).exit_code == 0
    assert (copy / "report.md").read_bytes() == (tuned.run / "report.md").read_bytes()
    assert "<svg" in (tuned.run / "report.html").read_text("utf-8")


def test_most_honest_runs_hold_and_each_is_left_as_it_was(tmp_path_factory):
    """The best of five, since one run says little on a shared host.

    Another guest slows the kernel and PyTorch by different factors, so a ratio can truly be lost
    between the two commands. And a noisy run has so wide a margin that a false claim would hold.
    """
    held, lost = [], []
    while len(held) < 3 and len(lost) < 3:
        tuned = tune(tmp_path_factory)
        before = contents(tuned.out)
        status, found = command("reproduce", tuned.run, "--space", tuned.space)
        claim = ours(found)
        assert (status, claim["verdict"]) in [(0, "holds"), (0, "better"), (1, "slower")], claim
        assert found["differences"] == [] and claim["measured_speed_up"] > 0
        assert contents(tuned.out) == before
        (lost if status else held).append(claim["reason"])
    assert len(held) == 3, lost


def test_a_stale_entry_whose_kernel_has_become_slower_fails(tuned, tmp_path):
    status, found = command("reproduce", tuned.lookup, "--space", kernel(tmp_path, repeats=25))
    assert (status, ours(found)["verdict"]) == (1, "slower")
    assert [difference["what"] for difference in found["differences"]] == ["source of mine"]


def test_a_kernel_that_has_become_wrong_fails_untimed(tuned, tmp_path):
    status, found = command("reproduce", tuned.run, "--space", kernel(tmp_path, "drops_bias"))
    assert (status, ours(found)["verdict"], ours(found)["measured"]) == (1, "wrong", None)


def test_a_strangers_kernel_and_values_reach_no_compiler(tuned, tmp_path, monkeypatch):
    lookup = json.loads(Path(tuned.lookup).read_text())
    (entry,) = lookup["entries"]
    mine = entry | entry.pop("own", {})
    mine.pop("own", None)
    smuggled = {
        "kernel": "cpu",
        "config": {"tiles": "1 -o x"},
        "problem": mine["problem"] | {"batch": 9},
    }
    (tmp_path / "lookup.json").write_text(json.dumps(lookup | {"entries": [mine, mine | smuggled]}))
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    status, found = command("reproduce", tmp_path / "lookup.json")
    skipped, illegal = found["claims"]
    assert skipped["verdict"] == "skipped" and "--space" in skipped["reason"]
    assert (status, illegal["verdict"]) == (1, "failed") and "not a legal" in illegal["reason"]
    assert not contents(tmp_path / "cache")


def test_an_entry_that_gives_no_claim_is_named(tuned, tmp_path):
    lookup = json.loads(Path(tuned.lookup).read_text())
    (entry,) = lookup["entries"]
    future = entry | {"problem": entry["problem"] | {"rings": 2}}
    elsewhere = lookup["device"] | {"name": "Another CPU", "multiprocessors": 999}
    changed = lookup | {"device": elsewhere, "extended_entries": [future]}
    (tmp_path / "lookup.json").write_text(json.dumps(changed))
    done = here("reproduce", tmp_path / "lookup.json", "--space", tuned.space)
    assert "left out" in done.stderr and "rings" in done.stderr


def test_another_model_of_device_is_not_comparable(tmp_path):
    row = parse_shape(SHAPE)
    done = here(
        "reproduce", runs.write(tmp_path, [row], [runs.shape(row, 10, 15)]), "--device", "cpu"
    )
    assert done.exit_code == 0
    assert (
        done.stdout.index("H100") < done.stdout.index("1.50x") < done.stdout.index("not comparable")
    )


def test_a_program_runs_only_from_the_space_that_is_passed(tmp_path):
    def verdict():
        done = here("reproduce", run, "--space", space, "--json")
        return done.exit_code, json.loads(done.stdout)["claims"][0]["verdict"]

    (space := tmp_path / "engine.toml").write_text(_PROGRAM)
    (tmp_path / "speed1").write_text("nps: 100")
    (tmp_path / "speed2").write_text("nps: 150")
    run = json.loads(here("--quick", "--space", space, "--json").stdout)["run"]
    assert "`mode=2` wins with a metric of 150" in Path(run, "report.md").read_text("utf-8")
    (tmp_path / "ran").unlink()

    refused = here("reproduce", run)
    assert refused.exit_code == 2 and "--space" in refused.stderr
    (other := tmp_path / "other.toml").write_text(_PROGRAM.replace("[1, 2]", "[1, 3]"))
    assert "does not allow mode=2" in here("reproduce", run, "--space", other).stderr
    assert not (tmp_path / "ran").exists()

    assert verdict() == (0, "holds")
    (tmp_path / "speed2").write_text("nps: 120")
    assert verdict() == (1, "slower")
    (tmp_path / "broken2").touch()
    assert verdict() == (1, "wrong")


@pytest.mark.parametrize("name", ["report", "reproduce"])
@pytest.mark.parametrize("path", ["missing", ".", "text"])
def test_what_is_no_run_gets_one_message(tmp_path, name, path):
    (tmp_path / "text").write_text("hello")
    done = here(name, tmp_path / path)
    assert done.exit_code == 2 and len(done.stderr.splitlines()) == 1
    assert [file.name for file in tmp_path.iterdir()] == ["text"]
