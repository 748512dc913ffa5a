import json

import pytest

from tests.devices import H100
from tests.jobs.lookups import CHESS, choice, entry, tune, tune_json, write
from tests.store.test_lookup import PROGRAM
from tuner.store.lookup import update_lookup

LATER = {"convolution": {"size": 3}, "run": "r2"}


def shape(batch):
    return CHESS.replace("batch=64", f"batch={batch}")


@pytest.fixture
def path(tmp_path):
    entries = (
        entry(shape(1), run="r1"),
        entry(shape(2), run="r2", source_hash="older"),
        entry(shape(3), "mine", run="r2"),
        entry(shape(4), "torch", config={"backend": "cudnn"}, own=choice("mine"), run="r1"),
        entry(shape(5), config={"nthreads": 7}, run="r1"),
    )
    plain = json.loads(write(path := tmp_path / "a.json", H100, *entries).read_text())
    plain["entries"][0]["note"] = "kept"
    path.write_text(json.dumps(plain | {"comment": "kept", "extended_entries": [LATER]}))
    update_lookup(path, H100, [PROGRAM])
    return path


def held(path):
    """By batch, program, or `later`."""
    plain = json.loads(path.read_text())
    entries = plain["entries"] + plain.get("extended_entries", [])
    return {
        e["problem"]["batch"] if "problem" in e else e.get("program", "later"): e for e in entries
    }


@pytest.mark.parametrize(
    ("words", "gone"),
    [
        (["--shape", shape(1), "--shape", shape(3)], {1, 3}),
        (["--kernel", "mine"], {3, 4}),
        (["--kernel", "engine"], {"engine"}),
        (["--run", "r2"], {2, 3, "later"}),
        (["--run", "r2", "--kernel", "mine"], {3}),
        (["--state", "skipped", "--state", "unread"], {5, "later"}),
        (["--state", "unread"], {"later"}),
        (["--state", "stale", "--run", "r2"], {2}),
        (["--state", "foreign"], {3, "engine"}),
        (["--shape", shape(6)], set()),
    ],
)
def test_only_the_chosen_entries_go(path, words, gone):
    before, text = held(path), path.read_text()
    planned = tune_json("remove", path, *words, "--dry-run")["files"]
    assert path.read_text() == text
    (done,) = tune_json("remove", path.parent, path, *words)["files"]
    assert [done] == planned
    assert held(path) == {key: value for key, value in before.items() if key not in gone}
    assert [e["written"] for e in done["removed"]] == [before[key] for key in before if key in gone]
    assert json.loads(path.read_text())["comment"] == "kept"


def test_a_workload_chooses_its_rows(path, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("batch,heads,q_len,head_dim,mask\n2,24,64,32,bias\n4,24,64,32,none\n")
    assert "removed 1, leaving 6\n  b2 " in tune("remove", path, "--workload", rows).stdout
    assert "no entry matches" in tune("remove", path, "--workload", rows).stderr


def test_bad_input_removes_nothing(path):
    text = path.read_text()
    assert "say which entries" in tune("remove", path, status=2).stderr
    assert "--shape" in tune("remove", path, "--shape", "", status=2).stderr
    (path.parent / "b.json").write_text("{")
    assert "b.json is damaged" in tune("remove", path.parent, "--run", "r1", status=2).stderr
    assert path.read_text() == text
