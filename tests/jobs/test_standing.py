"""An entry's state after real edits to a kernel that was really tuned."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.jobs.lookups import tune, tune_json
from tuner.families.user import read_kernel
from tuner.jobs.lookups import standing
from tuner.jobs.lookups.standing import Judge, overall
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile

KERNEL = Path(__file__).parents[1] / "release" / "0.1" / "kernel"
SHAPE = "batch=1,heads=1,q_len=16,head_dim=16,dtype=fp32"
COMMENT = "// Only a comment.\n"
CODE = 'extern "C" int one_more() { return 1; }\n'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = Path(shutil.copytree(KERNEL, tmp_path_factory.mktemp("standing") / "kernel"))
    words = f"--quick --device cpu --kernel by_rows --trials 1 --shape {SHAPE}".split()
    tune_json(*words, "--space", folder / "rows.toml", "--out", folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "kernel"))


def append(folder, text):
    with (folder / "rows.cpp").open("a") as file:
        file.write(text)


def judged(folder, family=None, on_compile=lambda message: None):
    (path,) = folder.glob("*.json")
    family = family or read_kernel(folder / "rows.toml")
    judge = Judge({family.name: family}, on_compile=on_compile)
    (standings,) = judge.standings(LookupFile(path, read_lookup(path))).values()
    return overall(standings)


def as_the_release_wrote_it(folder):
    (path,) = folder.glob("*.json")
    plain = json.loads(path.read_text())
    for entry in plain["entries"]:
        del entry.get("own", entry)["binary_digest"], entry.get("own", entry)["plan_digest"]
    path.write_text(json.dumps(plain))


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    ("text", "state"), [("", "current"), (COMMENT, "current"), (CODE, "stale"), ("}", "stale")]
)
def test_only_a_change_to_the_binary_counts(folder, text, state, is_released):
    if is_released:
        as_the_release_wrote_it(folder)
    append(folder, text)
    assert judged(folder).state == state


def test_only_an_entry_of_the_release_needs_its_run(folder):
    append(folder, COMMENT)
    shutil.rmtree(folder / "runs")
    assert judged(folder).state == "current"
    as_the_release_wrote_it(folder)
    assert judged(folder).state == "stale"


def test_a_changed_plan_is_stale_with_the_same_source(folder):
    family = read_kernel(folder / "rows.toml")
    plan = family.plan
    family.plan = lambda *arguments: replace(plan(*arguments), workspace_bytes=64)
    assert "launch plan has changed" in judged(folder, family).reason


def test_a_kernel_is_compiled_once_and_only_where_that_is_allowed(folder):
    append(folder, f"// {folder}\n")  # so that no cache has it
    assert judged(folder, on_compile=None).state == "stale"
    notes = []
    assert [judged(folder, on_compile=notes.append).state for _ in range(2)] == ["current"] * 2
    assert len(notes) == 1
    assert judged(folder, on_compile=None).state == "current"


@pytest.mark.parametrize("installed", [None, "g++ 99"])
def test_without_the_same_compiler_the_source_decides(folder, monkeypatch, installed):
    monkeypatch.setattr(standing, "_installed", lambda maker: installed)
    assert judged(folder, on_compile=pytest.fail).state == "current"
    append(folder, COMMENT)
    assert judged(folder, on_compile=pytest.fail).state == "stale"


def test_the_check_judges_a_users_kernel_by_the_space_that_is_passed(folder):
    words = ("show", "--check", folder, "--space", space := folder / "rows.toml")
    assert "cannot be judged without --space" in tune(*words[:3], status=1).stdout
    assert tune_json(*words, "--space", space)["ok"]
    twin = shutil.copy(space, folder / "twin.toml")
    assert "second space for by_rows" in tune(*words, "--space", twin, status=2).stderr
    space.write_text(space.read_text().replace("head_dim <= 64", "head_dim <= 8"))
    assert "by_rows cannot run" in tune(*words, status=1).stdout
