import csv
import getpass
import json
import os
import resource
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from tests.devices import H100
from tuner.backends.compiler import Resources
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.timing import TimingMethod
from tuner.core.workload import parse_shape
from tuner.store import released
from tuner.store.lookup import read_lookup
from tuner.store.records import Contender, Final, Manifest, SpaceRecord, Trial
from tuner.store.run import Run, RunWriter, read_run, trials_csv

ROW = parse_shape("batch=2,heads=4,kv_heads=2,q_len=64,head_dim=32,window_left=7,weight=3")
MANIFEST = Manifest(
    id="first",
    started="2026-01-02T03:04:05+00:00",
    command="python -m tuner --quick",
    request="key",
    effort="quick",
    seed=0,
    versions={"compiler": "nvrtc 13.0"},
    device=H100,
    spaces=(SpaceRecord("mma", "mma.toml", "[parameters]\ntiles = [16]\n", "abc"),),
    workload=(ROW,),
)
TRIAL = Trial(
    problem=ROW.problem.as_shape(),
    kernel="mma",
    config=Config(tiles=16, overlap=True),
    status="ok",
    time_us=12.5,
    resources=Resources(registers=96),
)
WINNER = Contender(**vars(TRIAL), roles=("best",), samples=(12.0, 13.0), interval=(11.0, 14.0))
FINAL = Final(problem=TRIAL.problem, contenders=(WINNER,), winner=0, own=0, noise=0.01)


def write(folder, *trials, manifest=MANIFEST):
    with RunWriter(folder, manifest) as writer:
        for trial in trials:
            writer.add_trial(trial)


def test_what_was_written_is_read(tmp_path):
    with RunWriter(tmp_path, MANIFEST) as writer:
        writer.add_trial(TRIAL)
        writer.add_final(FINAL)
        assert read_run(tmp_path) == Run(MANIFEST, (TRIAL,), (FINAL,))


def test_a_torn_last_line_is_dropped_and_does_not_spoil_the_next(tmp_path):
    write(tmp_path, TRIAL, TRIAL)
    path = tmp_path / "trials.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    assert read_run(tmp_path).trials == (TRIAL,)
    later = replace(TRIAL, time_us=9.0)
    write(tmp_path, later)
    assert read_run(tmp_path).trials == (TRIAL, later)


def test_running_out_of_room_is_one_error_and_keeps_the_finished_trials(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with RunWriter(tmp_path, MANIFEST) as writer:
        writer.add_trial(TRIAL)
        room = (tmp_path / "trials.jsonl").stat().st_size + 30
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(TunerError, match=r"cannot write .*trials.jsonl"):
                writer.add_trial(TRIAL)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_run(tmp_path).trials == (TRIAL,)


def test_a_run_has_one_writer_at_a_time(tmp_path):
    with RunWriter(tmp_path, MANIFEST), pytest.raises(TunerError, match="another tuner"):
        RunWriter(tmp_path, MANIFEST)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.json", '{"format": 3}', "format 3; upgrade"),
        ("manifest.json", "[1", "manifest.json"),
        ("trials.jsonl", '{"status": "fine"}\n', "trials.jsonl line 1"),
        ("finals.jsonl", '{"problem": "p", "winner": 3}\n', "finals.jsonl line 1"),
        (
            "trials.jsonl",
            '{"problem": "p", "kernel": "k", "config": {}, "status": "ok"}\n',
            "line 1",
        ),
    ],
)
def test_damage_is_named(tmp_path, name, content, message):
    write(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read_run(tmp_path)


def test_a_problem_with_a_newer_feature_makes_the_format_2(tmp_path, monkeypatch):
    monkeypatch.setattr(released, "RELEASED_FEATURES", frozenset())
    write(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 2
    assert read_run(tmp_path).manifest == MANIFEST


@pytest.mark.parametrize("place", ['"effort"', '"weight"', '"heads"'])
def test_format_2_refuses_a_field_that_a_later_release_has_added(tmp_path, place):
    write(tmp_path, manifest=replace(MANIFEST, timing=TimingMethod.BEHIND_KERNEL))
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace(place, f'"tree_depth": 4, {place}'))
    with pytest.raises(UsageError, match=r"tree_depth.*upgrade attention-tuner"):
        read_run(tmp_path)


def past_the_limit(path):
    os.truncate(path, 5 * 2**30)  # sparse


def one_endless_line(path):
    os.truncate(path, 65 * 2**20)


def deep(path):
    path.write_text('{"note": "]]]", "a": ' + "[" * 100_000 + "\n")


def pipe(path):
    path.unlink()
    os.mkfifo(path)


def endless_device(path):
    path.unlink()
    path.symlink_to("/dev/zero")


@pytest.mark.parametrize("name", ["manifest.json", "trials.jsonl", "finals.jsonl"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (past_the_limit, "over the limit"),
        (one_endless_line, "over the limit"),
        (deep, "100 levels of nesting"),
        (pipe, "not a regular file"),
        (endless_device, "not a regular file"),
    ],
)
def test_a_strangers_files_are_read_within_limits(tmp_path, name, spoil, message):
    write(tmp_path)
    spoil(tmp_path / name)
    readers = [read_run, lambda folder: read_lookup(folder / name)]
    for read in readers[: 1 if spoil is one_endless_line else 2]:
        with pytest.raises(UsageError, match=f"{name}.*{message}"):
            read(tmp_path)


def test_brackets_and_quotes_in_text_are_no_nesting(tmp_path):
    trial = replace(TRIAL, output='\\"[{' * 200 + "\\", reason="[" * 200)
    write(tmp_path, trial)
    assert read_run(tmp_path).trials == (trial,)


def test_a_writer_does_not_follow_a_link_out_of_its_folder(tmp_path):
    (victim := tmp_path / "notes.txt").write_text("no line feed")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/trials.jsonl").symlink_to(victim)
    with pytest.raises(TunerError, match="cannot write"):
        write(tmp_path / "run", TRIAL)
    assert victim.read_text() == "no line feed"


def test_no_file_names_the_user_the_host_or_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/jd")
    user, host = getpass.getuser(), socket.gethostname()
    text = f"{Path.home()}/k.cu(3): error in /tmp/{user}/x.h, built by {user}@{host}"
    spaces = (SpaceRecord("mma", "mma.toml", f"# {text}"),)
    manifest = replace(MANIFEST, command=text, spaces=spaces)
    write(tmp_path, replace(TRIAL, reason=text, output=text), manifest=manifest)
    assert read_run(tmp_path).trials[0].reason == (
        "~/k.cu(3): error in /tmp/USER/x.h, built by USER@HOST"
    )
    for path in tmp_path.iterdir():
        assert not any(private in path.read_text() for private in ("/srv/", f"/{user}", f"@{host}"))


@pytest.mark.parametrize(
    ("address", "shown"),
    [("head.lab:6379", "ADDRESS"), ("ray://10.1.2.3:10001", "ADDRESS"), ("local", "local")],
)
def test_the_command_names_no_cluster(tmp_path, address, shown):
    command = "python -m tuner --ray {} --device cuda:1"
    write(tmp_path, TRIAL, manifest=replace(MANIFEST, command=command.format(address)))
    assert read_run(tmp_path).manifest.command == command.format(shown)


def test_the_table_has_a_column_a_parameter_and_no_formula(tmp_path):
    other = replace(TRIAL, config=Config(flag="=1+1", status=3), status="wrong", time_us=None)
    write(tmp_path, TRIAL, other)
    first, second = csv.DictReader(trials_csv(read_run(tmp_path).trials).splitlines())
    assert (first["tiles"], first["flag"], first["time_us"]) == ("16", "", "12.5")
    assert (second["flag"], second["config.status"], second["status"]) == ("'=1+1", "3", "wrong")
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 1
