from dataclasses import replace

import pytest
import torch

from tests.devices import H100, H200
from tests.jobs.lookups import CHESS, HOSTILE, choice, entry, tune, tune_json, write
from tuner.backends import cxx, open_backend
from tuner.core.paths import shipped
from tuner.core.timing import TimingMethod


def shape(batch):
    return CHESS.replace("batch=64", f"batch={batch}")


def test_each_entry_has_its_standing(tmp_path):
    now = {"compiler": cxx.version()}
    entries = [
        entry(shape(1), "cpu", **now),
        entry(shape(2), "cpu", source_hash="older", **now),
        entry(shape(3), "cpu", compiler="g++ 4.8"),
        entry(shape(4), "cpu", config={"tile_q": 17}, **now),
        entry(shape(5), "hopper"),
        entry(shape(6), "mine"),
        entry(shape(7), "torch", config={"backend": "flash"}, compiler=str(torch.__version__)),
        entry(shape(8), "torch", config={"backend": "flash"}, compiler="1.13.1", own=choice("cpu")),
    ]
    path = write(tmp_path / "a.json", open_backend("cpu").device, *entries)
    [file] = tune_json("show", path)["files"]
    states = "current stale stale skipped skipped foreign current stale"
    assert [listed["standing"]["state"] for listed in file["entries"]] == states.split()
    text = tune("show", path).stdout
    for expected in ("2 current, 3 stale", "tile_q=17 is not a legal value", "tuned with g++ 4.8"):
        assert expected in text
    assert "our best, 100.00 us +-0.5%: cpu" in text


def test_it_says_which_file_serves_this_machine_and_names_a_damaged_one(results):
    device = open_backend("cpu").device
    assert f"cpu ({device.name}) has no file" in tune("show").stdout
    ours = write(results / "b.json", device, entry(kernel="cpu"))
    write(results / "a.json", replace(device, multiprocessors=999), entry(kernel="cpu"))
    (results / "c.json").write_text("{")
    assert tune_json("show")["devices"][-1]["own"] == [str(ours)]
    result = tune("show")
    assert f"cpu ({device.name}) is served by {ours}\n" in result.stdout
    assert f"cpu ({device.name}) can be served by {ours}\n" in tune("show", ours).stdout
    assert "c.json is damaged" in result.stderr
    assert "c.json is damaged" in tune("show", results / "c.json", status=2).stderr


def test_names_stay_text_in_the_terminal(tmp_path):
    odd = entry(kernel=HOSTILE, config={HOSTILE: HOSTILE}, run=HOSTILE)
    first = write(tmp_path / "[b]a.json", replace(H100, name=HOSTILE), odd)
    second = write(tmp_path / "b.json", H200, entry(time_us=1.0))
    outputs = [
        tune("show", first),
        tune("show", "--diff", first, second),
        tune("show", "--check", first, status=1),
        tune("merge", first, "--out", tmp_path / "c.json"),
        tune("merge", first, second, "--out", tmp_path / "d.json", status=2),
    ]
    for result in outputs:
        assert "[red]x[/]" in result.output and "\\x1b[2J\\n#error" in result.output
        assert "\n#error" not in result.output


def test_times_by_different_methods_are_not_compared(tmp_path):
    old = write(tmp_path / "old.json", H100, entry())
    behind = replace(entry(time_us=130.0), timing=TimingMethod.BEHIND_KERNEL, noisy=True)
    new = write(tmp_path / "new.json", H100, behind)
    (change,) = tune_json("show", "--diff", old, new)["changes"]
    assert (change["verdict"], change["speed_up"]) == ("not comparable", None)
    listed = tune("show", new).stdout
    assert "timed behind a small kernel: 1" in listed and "noisy" in listed


def test_times_on_different_masks_are_not_compared(tmp_path):
    old = write(tmp_path / "old.json", H100, entry())
    new = write(tmp_path / "new.json", H100, replace(entry(time_us=50.0), structured_masks=True))
    (change,) = tune_json("show", "--diff", old, new)["changes"]
    assert (change["verdict"], change["speed_up"]) == ("not comparable", None)
    assert (
        "timed on a random mask -> masks with structure" in tune("show", "--diff", old, new).stdout
    )


def test_a_difference_inside_the_noise_is_not_called_a_change(tmp_path):
    old = write(tmp_path / "old.json", H100, *(entry(shape(batch)) for batch in range(1, 6)))
    changed = [
        entry(shape(1), time_us=80.0, config={"tiles": 64}),
        entry(shape(2), "mma", 125.0),
        entry(shape(3), time_us=98.5),
        entry(shape(4), time_us=90.0, interval_us=(78.0, 102.0)),
        entry(shape(6)),
    ]
    new = write(tmp_path / "new.json", H100, *changed)
    changes = tune_json("show", "--diff", old, new)["changes"]
    assert [(change["problem"]["batch"], change["verdict"]) for change in changes] == [
        *((2, "slower"), (1, "faster"), (5, "removed"), (6, "added"), (3, "same"), (4, "same"))
    ]
    assert [change["speed_up"] for change in changes[:3]] == [0.8, 1.25, None]
    text = tune("show", "--diff", old, new).stdout
    assert "simt -> mma" in text and "tiles default -> 64" in text
    assert "1 slower, 1 faster, 1 removed, 1 added, 2 same" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--diff", "a.json"], "takes two lookup files"),
        (["--diff", "a.json", "b.json"], "cannot read a.json"),
        (["--diff", "--check"], "exclude each other"),
        (["--check", "a.json"], "a.json does not exist"),
        (["."], "there is no lookup file in ."),
    ],
)
def test_bad_usage_gets_one_message(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in tune("show", *words, status=2).stderr


@pytest.mark.parametrize("words", [["show"], ["show", "--check"], ["export"]])
def test_a_run_folder_is_told_from_a_lookup_file(words):
    run = next(shipped("results").glob("runs/*"))
    message = tune(*words, run, status=2).stderr
    assert f"is a run folder, not a lookup file; `python -m tuner report {run}`" in message
    assert message.rstrip().endswith(str(shipped("results")))
