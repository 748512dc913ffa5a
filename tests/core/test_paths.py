import os
import pwd
import tempfile
from pathlib import Path

import pytest

from tuner.core.paths import cache_folder, results_folder


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Where things go for a user who has no entry in the list of users."""
    for name in ("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "TUNER_RESULTS", "TUNER_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"attention-tuner-{os.geteuid()}"


@pytest.mark.parametrize(
    "variables",
    [{}, {"HOME": "relative"}, {"HOME": "/" + "x" * 300}],
    ids=["none", "relative", "cannot be entered"],
)
def test_a_private_temporary_folder_stands_in_for_a_home(variables, stand_in, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (cache_folder(), results_folder()) == (stand_in / "cache", stand_in / "results")
    assert stand_in.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("variable", ["TUNER_CACHE", "TUNER_RESULTS"])
def test_a_named_folder_is_not_replaced_silently(variable, stand_in, monkeypatch):
    monkeypatch.setenv(variable, "~/mine")
    with pytest.warns(RuntimeWarning, match=f"{variable}='~/mine' leads nowhere"):
        assert (cache_folder(), results_folder()) == (stand_in / "cache", stand_in / "results")


def test_a_stand_in_that_others_can_write_is_not_used(stand_in):
    stand_in.mkdir()
    stand_in.chmod(0o777)
    assert cache_folder().parent == Path(os.devnull)


def test_a_home_that_is_still_empty_is_used(stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/attention-tuner"
    assert not stand_in.exists()


def test_a_relative_folder_stays_where_it_first_was(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", tmp_path.name)
    for folder in (tmp_path.parent, "/"):
        monkeypatch.chdir(folder)
        assert cache_folder() == tmp_path
