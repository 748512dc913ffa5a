"""A whole program on a card: its report, its lookup entry and the commands that take that."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

import tuner
from tests.devices import H100, H200, RX_7900_XTX
from tests.jobs.lookups import HOSTILE, entry, tune, tune_json
from tests.jobs.test_program import sh, write_space
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.jobs.lookups import flags
from tuner.jobs.program import search
from tuner.jobs.program.site import Site, find_site
from tuner.jobs.reproduce import reproduction
from tuner.store.lookup import read_lookup, store_entries, update_lookup
from tuner.store.run import read_run

pytestmark = pytest.mark.slow

HEAD = """constraints = ["x + y < 12"]
[parameters]
x = [1, 2, 3, 4, 5, 6, 7, 8, 9]
y = [1, 2, 4]
[start]
x = 3
y = 2"""
HILL = "$((2279 - 16 * ({x} - 5) * ({x} - 5) - 90 * ({y} - 2) * ({y} - 2)))"
TABLE = {
    "build": sh("echo tuned nps: " + HILL + " > built"),
    "check": ["true"],
    "run": ["cat", "built"],
    "require": "tuned",
    "metric_name": "search speed",
    "unit": "nps",
}
BASELINE = {"baseline_build": sh("echo nps: 3000 > built"), "baseline": ["cat", "built"]}


def plug_in(monkeypatch, device, machine="Some CPU, 8 threads"):
    """The programs here are shell scripts, so any card will do."""
    for module in (search, reproduction, flags):
        monkeypatch.setattr(module, "find_site", lambda _: Site(device, machine, doubt=""))


@pytest.fixture(autouse=True)
def radeon(monkeypatch):
    plug_in(monkeypatch, RX_7900_XTX)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    with pytest.MonkeyPatch.context() as monkeypatch:
        plug_in(monkeypatch, RX_7900_XTX)
        space = write_space(folder, HEAD, **TABLE, **BASELINE)
        words = ("--full", "--trials", 1, "--space", space, "--out", folder / "tuned")
        return folder, tune(*words).stdout


@pytest.fixture
def tuned(original, tmp_path):
    """A copy's space, lookup file and run."""
    folder = shutil.copytree(original[0], tmp_path / "copy")
    return folder / "toy/toy.toml", *folder.glob("tuned/*.json"), *folder.glob("tuned/runs/*")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_report_names_the_card_the_unit_the_commands_and_the_baseline(original, tuned):
    _, lookup, run = tuned
    report = (run / "report.md").read_text("utf-8")
    for text in (
        f"# Tuning the program toy on {RX_7900_XTX.name}",
        "`x=5 y=2` wins with search speed of 2,279 nps, +2.9% against the start config",
        "The baseline command scores 3,000 nps, and the winner -24.0% against that.",
        "| config | role | search speed (nps) |",
        "| the baseline command | baseline | **3,000**",
        "| machine | Some CPU, 8 threads |",
        "(5 - 5) * (5 - 5)",
        "```\ncat built\n```",
        "--space PATH/TO/toy.toml",
    ):
        assert text in report
    assert f"{lookup.name}\n" in original[1] and "baseline" in original[1]
    assert (original[0] / "toy/built").read_text() == "tuned nps: 2279\n"
    assert json.loads((run / "manifest.json").read_text())["format"] == 2


def test_full_measures_and_logs_every_neighbour_of_the_winner(tuned):
    run = read_run(tuned[2])
    around = {(x, 2) for x in range(1, 10)} | {(5, 1), (5, 4)}
    measured = {tuple(c.config.values()): c for c in run.finals[0].neighbours}
    assert measured.keys() == around <= {tuple(trial.config.values()) for trial in run.trials}
    assert set(measured[5, 4].samples) == {2279 - 360}
    report = (tuned[2] / "report.md").read_text("utf-8")
    assert "### `x`" in report and "### `y`" in report and "\N{DAGGER}" not in report


def test_a_neighbour_that_is_better_after_the_last_final_is_named(tmp_path):
    head = "[parameters]\n" + "\n".join(f"{name} = [0, 1]" for name in "abc")
    run = sh("echo nps: $((100 + 40 * {a} + 20 * {b} + 10 * {c}))")
    space = write_space(tmp_path, head, run=run)
    with pytest.warns(RuntimeWarning) as caught:
        result = tuner.tune(full=True, trials=1, space=space, out=tmp_path / "tuned")
    assert result.winners[0].config == {"a": 1, "b": 1, "c": 0}
    assert any("a=1 b=1 c=1 beat the winner" in str(warning.message) for warning in caught)


def test_a_metric_in_the_millions_is_written_out(tmp_path):
    space = write_space(tmp_path, "[parameters]\nx = [1]", run=sh("echo nps: 1234567{x}"))
    ended = tune("--quick", "--space", space, "--out", tmp_path / "tuned")
    assert "12345671 to 12345671" in ended.stdout and "best 12345671" in ended.stderr
    assert "12,345,671" in tune("show", tmp_path / "tuned").stdout


def test_a_short_run_meets_the_stored_winner_and_an_older_run_does_not_replace_it(tuned):
    space, lookup, first = tuned
    options = {"space": space, "out": lookup.parent, "trials": 1}
    second = tuner.tune(quick=True, **options)
    (stored,) = read_lookup(second.lookup).programs
    assert (stored.config, stored.run) == ({"x": 5, "y": 2}, second.run.name)
    assert (second.winners[0].baseline_metric, second.winners[0].unit) == (3000, "nps")

    update_lookup(lookup, RX_7900_XTX, [newer := replace(stored, run="29990101-000000-aaaaaa")])
    with pytest.warns(RuntimeWarning, match="is newer than this one"):
        assert tuner.tune(quick=True, resume=True, **options).run != first
    assert read_lookup(lookup).programs == (newer,)


def test_a_baseline_without_a_build_takes_the_starts_and_may_fail(tmp_path):
    table = TABLE | {"baseline": sh("cat built; exit $(cat status)")}
    space = write_space(tmp_path, HEAD, **table)
    (space.parent / "status").write_text("0")
    assert tuner.tune(quick=True, space=space).winners[0].baseline_metric == 2215
    (space.parent / "status").write_text("3")
    with pytest.warns(RuntimeWarning, match="baseline command gave no metric.*exit status 3"):
        result = tuner.tune(quick=True, space=space)
    assert result.winners[0].baseline_metric is None
    assert "| the baseline command | baseline | crashed" in (result.run / "report.md").read_text()


def test_another_card_neither_reproduces_nor_resumes_a_run(tuned, monkeypatch):
    space, lookup, run = tuned
    assert tune_json("reproduce", run, "--space", space)["claims"][0]["verdict"] == "holds"
    tuner.tune(quick=True, space=space, trials=1)
    plug_in(monkeypatch, RX_7900_XTX, "Another CPU")
    (difference,) = tune_json("reproduce", run, "--space", space)["differences"]
    assert (difference["what"], difference["here"]) == ("machine", "Another CPU")

    plug_in(monkeypatch, H100)
    (space.parent / "built").unlink()
    done = tune_json("reproduce", run, "--space", space)
    assert (done["comparable"], done["claims"][0]["verdict"]) == (False, "not comparable")
    assert done["differences"][0]["here"] == H100.name
    assert not (space.parent / "built").exists()
    with pytest.raises(UsageError, match=r"the device .* changed"):
        tuner.tune(quick=True, space=space, resume=True)
    assert run.name in tune("reproduce", lookup, "--space", space, status=2).stderr
    store_entries(lookup.parent, RX_7900_XTX, [entry()])
    assert run.name in tune("reproduce", lookup, "--device", "cpu").stderr


def test_the_real_device_is_found_and_an_unknown_one_gets_no_entry(tmp_path, monkeypatch, results):
    site, cpu = find_site("cpu"), open_backend("cpu").device
    assert (site.device, site.doubt, site.machine.startswith(cpu.name)) == (cpu, "", True)
    monkeypatch.setattr(search, "find_site", find_site)
    space = write_space(tmp_path, check=["true"])
    with pytest.warns(RuntimeWarning, match="no device cuda:99.*goes to no lookup file"):
        result = tuner.tune(quick=True, space=space, device="cuda:99", trials=1)
    assert (result.lookup, list(results.glob("*.json"))) == (None, [])
    assert read_run(result.run).manifest.machine.startswith(cpu.name)


def test_flags_are_this_cards_or_a_relatives_or_the_starts(tuned, monkeypatch):
    space, lookup, _ = tuned
    words = ("flags", lookup, "--space", space)
    assert tune(*words).output == "-DX=5 -DY=2\n"
    assert tune(*words, "--template", "A={x} {{y}}").stdout == "A=5 {y}\n"
    assert "unknown name 'z'" in tune(*words, "--template", "{z}", status=2).stderr
    for device, source, x in (
        (replace(RX_7900_XTX, multiprocessors=40), "related", 5),
        (H100, "start", 3),
    ):
        plug_in(monkeypatch, device)
        done = tune(*words, "--json")
        found = json.loads(done.stdout)
        assert (found["source"], found["config"]["x"], source in done.stderr) == (source, x, True)
    assert tune(*words, "--device", lookup).output == "-DX=5 -DY=2\n"


@pytest.mark.parametrize(
    ("config", "printed", "fault"),
    [
        ({"x": "5; touch made", "y": 2}, "-DX=3 -DY=2", "does not list x"),
        ({"x": 9, "y": 4}, "-DX=3 -DY=2", "'x + y < 12'"),
        ({"x": 5, "y": 2, "z": 1}, "-DX=3 -DY=2", "no parameter 'z'"),
        ({"x": 6}, "-DX=6 -DY=2", ""),
        ({"y": True, "x": 6.0}, "-DX=6 -DY=1", ""),
    ],
)
def test_flags_gives_only_what_the_space_lists(tuned, config, printed, fault):
    space, lookup, _ = tuned
    (stored,) = read_lookup(lookup).programs
    update_lookup(lookup, RX_7900_XTX, [replace(stored, config=Config(config))])
    done = tune("flags", lookup, "--space", space)
    assert (done.stdout, bool(done.stderr)) == (f"{printed}\n", bool(fault))
    assert fault in done.stderr


def test_flags_names_an_entry_that_cannot_be_read(tuned):
    space, lookup, _ = tuned
    edit(lookup, '"metric": 2279.0', '"metric": "n/a"')
    done = tune("flags", lookup, "--space", space)
    assert (done.stdout, "at `$.metric`" in done.stderr) == ("-DX=3 -DY=2\n", True)


def test_show_lists_it_and_judges_it_by_its_space(tuned):
    space, lookup, _ = tuned

    def state(*words):
        return tune_json("show", lookup, *words)["files"][0]["programs"][0]["standing"]["state"]

    listed = tune("show", lookup).stdout
    assert all(text in listed for text in ("search speed 2,279 nps", "+2.9%", "x=5 y=2"))
    assert (state(), state("--space", space)) == ("foreign", "current")
    assert "warnings: 1" in tune("show", "--check", lookup).stdout
    assert "faults: 0, warnings: 0" in tune("show", "--check", lookup, "--space", space).stdout
    edit(space, "2279", "2280")
    assert state("--space", space) == "stale"
    edit(space, "4, 5, 6", "4, 6")
    assert "not list x = 5" in tune("show", "--check", lookup, "--space", space, status=1).stdout


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"metric": 2279.0', '"metric": 2400.0', "it claims 2400, and its final's samples give"),
        ('"start_metric": 2215.0', '"start_metric": 1.0', "start: it claims 1,"),
        ("[2279.0, 2279.0]", "[2278.0, 2279.0]", "its interval is not"),
        ('"x": 5', '"x": 6', "its final chose x=5 y=2"),
        ('"nps"', '"knps"', "is not that of its run"),
        ('"toy"', '"other"', "has no final"),
        ('"gfx1100"', '"gfx1101"', "made on another device"),
    ],
)
def test_an_edited_entry_fails_the_check(tuned, old, new, fault):
    edit(tuned[1], old, new)
    assert fault in tune("show", "--check", tuned[1], status=1).stdout


@pytest.mark.parametrize(
    ("changes", "verdict", "is_taken"),
    [
        ({"metric": 2400.0}, "faster", True),
        ({"metric": 2400.0, "noisy": True}, "faster", False),
        ({"metric": 2290.0}, "same", False),
        ({"metric": 2000.0}, "slower", False),
        ({"metric": 1.0, "space_hash": "other"}, "not comparable", True),
    ],
)
def test_merge_and_diff_compare_only_like_with_like(tuned, tmp_path, changes, verdict, is_taken):
    _, lookup, run = tuned
    (ours,) = read_lookup(lookup).programs
    theirs = replace(ours, run="29990101-000000-aaaaaa", **changes)
    other = store_entries(tmp_path / "theirs", RX_7900_XTX, [theirs])
    assert tune_json("show", "--diff", lookup, other)["programs"][0]["verdict"] == verdict
    assert f"1 {verdict}" in tune("show", "--diff", lookup, other).stdout
    tune("merge", lookup, other, "--out", out := tmp_path / "out/all.json")
    assert read_lookup(out).programs == (theirs if is_taken else ours,)
    assert (out.parent / "runs" / run.name).is_dir() != is_taken


@pytest.mark.parametrize("with_attention", [False, True])
def test_the_header_gives_each_cards_values_at_compile_time(tuned, tmp_path, with_attention):
    _, lookup, _ = tuned
    (ours,) = read_lookup(lookup).programs
    theirs = replace(ours, config=Config(x=7, y=HOSTILE), unit=HOSTILE)
    other = store_entries(tmp_path / "theirs", H100, [theirs, *[entry()] * with_attention])
    assert tune_json("export", lookup, other, "--out", tmp_path)["programs"] == 2
    (tmp_path / "main.cpp").write_text(f"""#include "attention_tuner.h"
        using namespace attention_tuner;
        constexpr Device kRelated{{"nvidia", "", "sm_90", "wgmma", 132, 1, {H200.memory_bus_bits}}};
        static_assert(select_program(kDevices[0], "toy")->config.get("x") == 5);
        static_assert(select_program(kRelated, "toy")->config.get("x") == 7);
        static_assert(!select_program(kDevices[0], "other") && !select_program({{}}, "toy"));
        bool serves() {{ return bool(select(kRelated, {{}})); }}""")
    words = ["g++", "-std=c++17", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "main.cpp"]
    subprocess.run(words, cwd=tmp_path, check=True)
    assert "only --format header" in tune("export", lookup, "--format", "source", status=2).stderr
