"""Whole programs: shell scripts whose metric is known, and the example engine."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tuner
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.target import read_users_space
from tuner.jobs.lookups.flags import flags
from tuner.jobs.program.spec import read_spec
from tuner.jobs.program.subject import ProgramSubject
from tuner.jobs.reproduce.reproduction import Listener, reproduce
from tuner.store.lookup import read_lookup
from tuner.store.records import Candidate
from tuner.store.run import read_run

pytestmark = [pytest.mark.alone, pytest.mark.slow]

ENGINE = Path(__file__).parents[2] / "examples/engine/engine.toml"
HILL = "echo nps: $((1000 - 30 * ({x} - 5) * ({x} - 5)))"


def sh(script):
    return ["sh", "-c", script]


def write_space(folder, head="[parameters]\nx = [1, 2, 3, 4, 5, 6, 7, 8]", **table):
    table = {"run": sh(HILL), "metric": "nps: (\\S+)", "goal": "max"} | table
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]
    (folder / "toy").mkdir(exist_ok=True)
    (path := folder / "toy/toy.toml").write_text("\n".join([head, "[command]", *lines]))
    return path


def subject_of(space):
    return ProgramSubject(read_spec(read_users_space(space)))


def one_trial(space, x=1):
    with subject_of(space) as subject:
        return subject.trial(Candidate("toy", Config(x=x)))


def command(space, *words):
    return [sys.executable, "-m", "tuner", "--quick", "--space", space, *words]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_example_engine_is_tuned(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    done = subprocess.run(command(ENGINE, "--trials", "2"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder,) = Path(os.environ["TUNER_RESULTS"]).glob("runs/*")
    run = read_run(folder)
    assert [trial.status for trial in run.trials] == ["ok", "ok"]
    assert run.trials[0].config == {"tile_q": 64, "nbatch_fa": 32, "tiles": 4, "q_vectors": 2}
    for trial in run.trials:
        assert "tile_q {tile_q}, nbatch_fa {nbatch_fa}\n".format(**trial.config) in trial.output
        assert f"median nps: {trial.metric:.0f}," in trial.output
    winner = run.finals[0].at(run.finals[0].winner).config
    flags = " ".join(f"-D{name.upper()}={value}" for name, value in winner.items())
    assert shlex.split(done.stdout.splitlines()[-1]) == ["make", "BUILD=build", f"FLAGS={flags}"]
    assert "Expected duration" in done.stderr
    assert not (ENGINE.parent / "build").exists()


def test_builds_in_place_are_always_the_measured_configs_own(tmp_path):
    """An ordinary Makefile, which sees no reason to build again when only a flag has changed."""
    space = write_space(
        tmp_path,
        "[parameters]\nx = [1, 2, 3, 4, 5, 6, 7, 8]\n[start]\nx = 3",
        build=["make", "X={x}"],
        run=sh("echo nps: $((1000 - 30 * ($(cat built) - 5) * ($(cat built) - 5)))"),
    )
    (space.parent / "Makefile").write_text("built:\n\techo $(X) > built\n")
    with pytest.warns(RuntimeWarning, match="correctness is not checked"):
        result = tuner.tune(quick=True, space=space)

    run, (winner,) = read_run(result.run), result.winners
    assert len({trial.config for trial in run.trials}) == len(run.trials) == 6
    assert run.trials[0].config == {"x": 3}
    assert abs(run.trials[1].config["x"] - 3) <= 2
    for position in run.finals[0].contenders:
        assert set(position.samples) == {1000 - 30 * (position.config["x"] - 5) ** 2}
    assert (winner.config, winner.metric, winner.start_metric) == ({"x": 5}, 1000, 880)
    assert (winner.build, read_lookup(result.lookup).programs[0].config) == ("make X=5", {"x": 5})
    assert (space.parent / "built").read_text() == "5\n"
    assert "not checked" in (result.run / "report.md").read_text()


def test_builds_overlap_only_in_folders_of_their_own(tmp_path):
    def log_of(name, place):
        script = f"echo in >> {name}; sleep 0.4; echo {{x}} > {place}/built; echo out >> {name}"
        space = write_space(tmp_path, build=sh(script), run=sh(f"echo nps: $(cat {place}/built)"))
        candidates = [Candidate("toy", Config(x=x)) for x in (1, 2, 1)]
        with subject_of(space) as subject:
            for candidate in candidates:
                subject.build(candidate)
            assert [subject.trial(candidate).metric for candidate in candidates] == [1, 2, 1]
        return (space.parent / name).read_text().split()

    assert log_of("in_place", ".") == ["in", "out"] * 3
    together = ["in", "in", "out", "out"] if len(os.sched_getaffinity(0)) > 1 else ["in", "out"] * 2
    assert log_of("apart", "{build_dir}") == together


def test_two_tuners_cannot_build_in_one_place(tmp_path):
    space = write_space(tmp_path, build=["true"])
    with subject_of(space), pytest.raises(TunerError, match="another tuner"), subject_of(space):
        pass


@pytest.mark.parametrize(
    ("table", "status", "reason"),
    [
        ({"build": sh("echo kept; exit 3")}, "compile_error", "build ended with exit status 3"),
        ({"check": sh("echo kept; exit 1")}, "wrong", "check ended with exit status 1"),
        ({"check": sh("echo kept; kill -SEGV $$")}, "crashed", "check died (Segmentation"),
        ({"run": sh("echo kept nps: 5; kill -SEGV $$")}, "crashed", "run died (Segmentation"),
        ({"run": sh("echo kept nps: 5 >&2; exit 1")}, "crashed", "exit status 1"),
        ({"run": ["echo", "kept"]}, "implausible", "no match for the metric"),
        ({"run": ["echo", "kept nps: nan"]}, "implausible", "not a finite number"),
        ({"run": ["echo", "kept nps: 1,5"]}, "implausible", "'1,5'"),
        ({"run": ["echo", "kept nps: 5"], "require": "fast path"}, "wrong", "'fast path'"),
        ({"build": sh("echo kept; sleep 60"), "timeout": 1}, "timeout", "build did not end"),
    ],
)
def test_each_failure_has_its_status_and_keeps_the_output(tmp_path, table, status, reason):
    trial = one_trial(write_space(tmp_path, **table))
    assert (trial.status, trial.metric) == (status, None)
    assert reason in trial.reason
    assert "kept" in trial.output


def test_a_program_that_the_build_does_not_make_has_crashed(tmp_path):
    trial = one_trial(write_space(tmp_path, build=["true"], run=["./engine"]))
    assert trial.status == "crashed"
    assert "could not start ./engine" in trial.reason


@pytest.mark.parametrize(
    ("printed", "metric"),
    [
        (r"nps: 1\rnps: 2\nnps: 3.5e3\n", 3500),
        (r"nps: \033[1m1,234,567.5\033[0m", 1234567.5),
        (r"\377\000 nps: -2.", -2),
    ],
)
def test_the_metric_is_the_last_match(tmp_path, printed, metric):
    assert one_trial(write_space(tmp_path, run=["printf", printed])).metric == metric


def test_values_stay_single_arguments_and_reach_no_shell(tmp_path):
    value = "a b; $(touch made) '{x}' *"
    run = ["printf", "[%s] nps: 1\\n", "{x}", "{{x}}", '{"a": {"b": 1}}']
    space = write_space(tmp_path, f"[parameters]\nx = [{json.dumps(value)}]", run=run)
    lines = one_trial(space, value).output.splitlines()
    assert lines == [f"[{word}] nps: 1" for word in (value, "{x}", '{"a": {"b": 1}}')]
    assert list(space.parent.iterdir()) == [space]


def test_a_timeout_kills_the_children_even_in_other_sessions(tmp_path):
    script = "sleep 60 & echo $!; (setsid sleep 60 & echo $!); wait"
    trial = one_trial(write_space(tmp_path, run=sh(script), timeout=1))
    assert trial.status == "timeout"
    assert [is_running(int(pid)) for pid in trial.output.split()] == [False, False]


@pytest.mark.parametrize("interruption", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_run_leaves_no_process_and_resumes(tmp_path, results, interruption):
    stall = "[ $(wc -l < log) = 3 ] && echo $$ > pid && exec sleep 60"
    space = write_space(tmp_path, run=sh(f"echo {{x}} >> log; {stall}; {HILL}"), goal="min")
    pid = space.parent / "pid"
    with subprocess.Popen(command(space), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: pid.exists() and pid.read_text())
        process.send_signal(interruption)
        assert ("--resume" in process.stderr.read()) == (interruption == signal.SIGINT)
    wait_until(lambda: not is_running(int(pid.read_text())))
    (folder,) = results.glob("runs/*")
    before = read_run(folder).trials
    assert len(before) == 2

    original = space.read_text()
    space.write_text(original.replace("1000", "2000"))
    with pytest.raises(UsageError, match=r"toy\.toml changed"), pytest.warns(RuntimeWarning):
        tuner.tune(quick=True, space=space, resume=True)
    if interruption == signal.SIGKILL:
        space.write_text(original)
        printed = json.loads(subprocess.check_output(command(space, "--resume", "--json")))
        assert (printed["run"], printed["lookup"]) == (
            str(folder),
            *map(str, results.glob("*.json")),
        )
        assert printed["winners"][0]["config"] == {"x": 1}
        trials = read_run(folder).trials
        assert trials[:2] == before
        assert len({trial.config for trial in trials}) == len(trials) == 6


def test_a_space_may_have_any_file_name(tmp_path):
    space = write_space(tmp_path).rename(tmp_path / os.fsdecode(b"caf\xe9.toml"))
    assert read_spec(read_users_space(space)).name.encode().startswith(b"caf")


def test_a_pasted_unit_keeps_its_words(tmp_path):
    space = write_space(tmp_path, unit=" n\u0153uds\u00a0/ s")
    assert read_spec(read_users_space(space)).unit == "n\u0153uds / s"


def test_a_run_in_which_nothing_passes_fails_and_keeps_its_trials(tmp_path, results):
    with pytest.raises(TunerError, match="no config passed"):
        tuner.tune(space=write_space(tmp_path, check=["false"]))
    (folder,) = results.glob("runs/*")
    assert [trial.status for trial in read_run(folder).trials] == ["wrong"] * 8


TWO = "[parameters]\nx = [1, 2]\ntile = [1, 2]"
APART = {"build": ["touch", "{build_dir}/a"], "run": ["cat", "{build_dir}/a"]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"run": None}, "lacks run"),
        ({"goal": None}, "lacks goal"),
        ({"goal": "fast"}, '"min" or "max"'),
        ({"timout": 3}, "did you mean 'timeout'"),
        ({"timeout": "10m"}, "number of seconds"),
        ({"timeout": 0}, "number of seconds"),
        ({"run": "./engine bench"}, "list of arguments"),
        ({"run": []}, "list of arguments"),
        ({"run": ["echo hello"]}, "its own quotes"),
        ({"run": ["./engine"]}, "cannot start './engine'"),
        ({"build": ["no-such-compiler"]}, "install it"),
        ({"head": TWO, "run": ["echo", "{tiles}"]}, "did you mean 'tile'"),
        ({"run": ["echo", "{x:03d}"]}, "bare name"),
        ({"metric": "nps: [0-9]+"}, "needs brackets"),
        ({"metric": "nps: ([0-9]+"}, "not a regular expression"),
        ({"require": 3}, "regular expression"),
        ({"unit": 3}, "unit must be one line"),
        ({"metric_name": "a\nb"}, "metric_name must be one line"),
        ({"baseline": ["no-such-engine"]}, "baseline cannot start"),
        ({"baseline_build": ["true"], "build": ["true"]}, "needs baseline too"),
        ({"baseline_build": ["true"], "baseline": ["true"]}, "needs build too"),
        (APART | {"baseline_build": ["true"], "baseline": ["true"]}, "need it too"),
        ({"constraints": ["x > 1"]}, "top of the file"),
        ({"head": "[parameters]\nbuild_dir = [1]"}, "cannot be a parameter's name"),
        ({"head": f'constraints = ["tiles > 1"]\n{TWO}'}, "did you mean 'tile'"),
        ({"head": f'constraints = ["x / (tile - 1)"]\n{TWO}'}, "by zero"),
        ({"head": f"constraints = [\"__import__('os')\"]\n{TWO}"}, "only arithmetic"),
        ({"head": f'constraints = ["x > 1", "tile > 2"]\n{TWO}'}, "constraint 'tile > 2' leaves"),
        (
            {"head": f'constraints = ["x > tile", "x > 0", "tile > 1"]\n{TWO}'},
            "constraints 'x > tile' and 'tile > 1' together",
        ),
        ({"head": f'constraints = ["x > 1"]\n{TWO}\n[start]\nx = 1'}, "start x=1, .* 'x > 1'"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(tmp_path, results, mistake, message):
    with pytest.raises(UsageError, match=f"^toy.toml: .*{message}"):
        tuner.tune(space=write_space(tmp_path, **mistake))
    assert not results.exists()


def test_the_command_refuses_flags_that_are_for_kernels(tmp_path, results):
    words = command(write_space(tmp_path), "--workload", "llm")
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "Error: --workload is for kernels, and toy.toml is a program\n"
    assert not results.exists()


def test_a_home_path_reaches_no_file_and_the_run_is_resumed_and_reproduced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    for name, score in (("a", 10), ("b", 20)):
        (home / name).write_text(f"nps: {score}")
    head = f"[parameters]\nnet = {json.dumps([str(home / name) for name in 'abc'])}"
    space = write_space(home, head, run=sh("echo -I{net}; cat {net}"), check=["true"])
    folder = tuner.tune(quick=True, space=space).run
    for cut in (lambda: None, lambda: os.truncate(folder / "finals.jsonl", 0)):
        cut()
        (winner,) = tuner.tune(quick=True, space=space, resume=True).winners
        assert (winner.config, winner.metric) == ({"net": str(home / "b")}, 20)
    assert len(read_run(folder).trials) == 3
    assert [path.name for path in folder.iterdir() if str(home) in path.read_text()] == []
    (lookup,) = folder.parents[1].glob("*.json")
    assert read_lookup(lookup).programs[0].config == {"net": "~/b"}
    assert flags(space, [], str(lookup), "{net}", pytest.fail).flags == str(home / "b")
    (claim,) = reproduce(folder, None, [space], Listener()).claims
    assert (claim.verdict, claim.measured.value) == ("holds", 20)
