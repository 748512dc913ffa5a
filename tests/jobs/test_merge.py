import json
from dataclasses import replace

import pytest

from tests.devices import H100, H200
from tests.jobs.lookups import CHESS, choice, entry, tune, tune_json, write
from tuner.core.timing import TimingMethod
from tuner.store.lookup import read_lookup

OTHER = CHESS.replace("batch=64", "batch=8")
STALE, ILLEGAL = {"source_hash": "older"}, {"config": {"nthreads": 7}}
TORCH = {"kernel": "torch", "config": {"backend": "cudnn"}}
BEHIND = {"timing": TimingMethod.BEHIND_KERNEL}
TWO_LONG_SAMPLES = {**BEHIND, "interval_us": (50.0, 150.0)}


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ({}, {"time_us": 90.0}, "second"),
        ({}, {"time_us": 110.0}, "first"),
        ({}, {"time_us": 98.5}, "first"),
        ({"interval_us": (80.0, 120.0)}, {"time_us": 90.0}, "first"),
        (TWO_LONG_SAMPLES, {**BEHIND, "time_us": 96.0}, "first"),
        (TWO_LONG_SAMPLES, {**BEHIND, "time_us": 90.0}, "second"),
        ({**TWO_LONG_SAMPLES, "noisy": True}, {**BEHIND, "time_us": 90.0, "noisy": True}, "first"),
        (STALE, {"time_us": 200.0}, "second"),
        ({}, {"time_us": 200.0, **BEHIND}, "second"),
        (BEHIND, {"time_us": 50.0}, "first"),
        (BEHIND, {"time_us": 50.0, "noisy": True, **BEHIND}, "first"),
        ({}, {"time_us": 50.0, **STALE}, "first"),
        (STALE, {"time_us": 50.0, **STALE}, "second"),
        (ILLEGAL, {"time_us": 200.0, **STALE}, "second"),
        (STALE, {"time_us": 50.0, **ILLEGAL}, "first"),
        (STALE, {"time_us": 200.0, **TORCH, "own": choice(time_us=300.0)}, "second"),
        (STALE, {"time_us": 200.0, **TORCH, "own": choice(time_us=300.0, **STALE)}, "first"),
    ],
)
def test_the_rule(tmp_path, first, second, winner):
    a = write(tmp_path / "a.json", H100, entry(run="first", **first))
    b = write(tmp_path / "b.json", replace(H100, name="H100"), entry(run="second", **second))
    tune("merge", a, b, "--out", tmp_path / "c.json")
    tune("merge", b, "--out", a)
    for path in (tmp_path / "c.json", a):
        assert [kept.run for kept in read_lookup(path).entries] == [winner]


@pytest.mark.parametrize("better", [{"timing": TimingMethod.BEHIND_KERNEL}, {"noisy": False}])
def test_the_better_evidence_wins_whatever_the_times(tmp_path, better):
    worse = replace(entry(time_us=10.0), noisy=True)
    a = write(tmp_path / "a.json", H100, worse)
    b = write(tmp_path / "b.json", H100, replace(entry(), **{"noisy": True} | better))
    for order in ((a, b), (b, a)):
        tune("merge", *order, "--out", out := tmp_path / f"{order[0].stem}-first.json")
        assert [kept.time_us for kept in read_lookup(out).entries] == [100.0]


def test_a_folder_gets_every_problem_and_the_runs(tmp_path, results):
    ours = write(results / "any-name.json", H100, entry(OTHER, **ILLEGAL))
    theirs = write(tmp_path / "theirs" / "a.json", H100, entry(run="r1"))
    (run := theirs.parent / "runs" / "r1").mkdir(parents=True)
    (run / "report.md").write_text("evidence")
    done = tune_json("merge", theirs.parent, "--out", results)
    assert (done["lookup"], done["taken"]) == (str(ours), {str(ours): 1, str(theirs): 1})
    assert [kept.problem.batch for kept in read_lookup(ours).entries] == [64, 8]
    assert [path.name for path in (results / "runs").iterdir()] == ["r1"]
    assert (results / "runs" / "r1" / "report.md").read_text() == "evidence"


@pytest.mark.parametrize(("later", "kept"), [("a\nb\n", "a\nb\n"), ("c\nd\n", "a\n")])
def test_a_run_is_copied_again_if_it_has_gone_on(tmp_path, later, kept):
    source, out = tmp_path / "theirs", tmp_path / "out"
    (source / "runs" / "r1").mkdir(parents=True)
    for log, shapes in (("a\n", [CHESS]), (later, [CHESS, OTHER])):
        write(source / "a.json", H100, *(entry(shape, run="r1") for shape in shapes))
        (source / "runs" / "r1" / "finals.jsonl").write_text(log)
        tune("merge", source, "--out", out)
    assert [path.read_text() for path in out.glob("runs/*/finals.jsonl")] == [kept]


def test_copying_a_run_again_keeps_what_was_added_to_the_first_copy(tmp_path):
    source, out = tmp_path / "theirs", tmp_path / "out"
    (run := source / "runs" / "r1").mkdir(parents=True)
    write(source / "a.json", H100, entry(run="r1"))
    (run / "finals.jsonl").write_text("a\n")
    tune("merge", source, "--out", out)
    (copy := out / "runs" / "r1").joinpath("plots").mkdir()
    added = {"notes.txt": "mine", "plots/clock.svg": "<svg/>"}
    for name, text in added.items():
        (copy / name).write_text(text)
    write(source / "a.json", H100, entry(run="r1"), entry(OTHER, run="r1"))
    (run / "finals.jsonl").write_text("a\nb\n")
    tune("merge", source, "--out", out)
    held = {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*.*")}
    assert held == added | {"finals.jsonl": "a\nb\n"}


def test_what_is_not_understood_comes_through_whole_and_once(tmp_path):
    plain = json.loads(write(path := tmp_path / "a.json", H100, entry()).read_text())
    later = {"convolution": {"size": 3}, "run": "r9"}
    plain["entries"][0]["power_watts"], plain["device"]["owner"] = 70, "lab"
    path.write_text(json.dumps(plain := plain | {"comment": "x", "extended_entries": [later]}))
    (tmp_path / "runs" / "r9").mkdir(parents=True)
    for _ in range(2):
        assert tune_json("merge", path, "--out", out := tmp_path / "out" / "b.json")["unread"] == 1
        assert json.loads(out.read_text()) == plain
    assert (out.parent / "runs" / "r9").is_dir()

    assert tune_json("show", out)["files"][0]["unread"][0]["written"] == later
    assert "neither a problem nor a program" in tune("show", out).stdout
    assert "cannot be judged" in tune("show", "--check", out, status=1).stdout
    assert "leaving out an entry" in tune("export", out, "--out", tmp_path / "a.h").stderr


def test_a_run_is_a_name_and_never_a_path(tmp_path):
    (tmp_path / "a" / "runs").mkdir(parents=True)
    (tmp_path / "a" / "private").mkdir()
    lookup = write(tmp_path / "a" / "a.json", H100, entry(run="../private"))
    assert tune_json("merge", lookup, "--out", tmp_path / "b")["runs"] == []
    assert not (tmp_path / "b" / "private").exists()


def test_gpus_are_never_mixed(tmp_path):
    a = write(tmp_path / "a.json", H100, entry())
    b = write(tmp_path / "b.json", replace(H200, name=H100.name), entry(OTHER))
    before = b.read_bytes()
    for words in ((a, b, "--out", tmp_path / "c.json"), (a, "--out", b)):
        assert "different devices (memory_bus_bits " in tune("merge", *words, status=2).stderr
    assert b.read_bytes() == before and not (tmp_path / "c.json").exists()


@pytest.mark.parametrize("content", ["{", '{"format": 2}', "notes"])
def test_an_output_that_cannot_be_read_is_not_replaced(tmp_path, content):
    (out := tmp_path / "out.json").write_text(content)
    lookup = write(tmp_path / "a.json", H100, entry())
    assert str(out) in tune("merge", lookup, "--out", out, status=2).stderr
    assert out.read_text() == content


def test_an_unreadable_file_under_another_name_is_not_passed_over_in_silence(tmp_path):
    source = write(tmp_path / "a.json", H100, entry())
    (out := tmp_path / "out").mkdir()
    (out / "renamed.json").write_text(source.read_text()[:-9])
    (out / "other.json").write_text("[1]")
    message = tune("merge", source, "--out", out).stderr
    assert ("renamed.json is damaged" in message, "other.json" in message) == (True, False)
    assert tune("merge", source, "--out", out).stderr == ""
