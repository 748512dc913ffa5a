"""The tune command as users run it, on the CPU."""

import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from click.testing import CliRunner

import tuner
from tuner.cli.display import closing_table, summary
from tuner.cli.main import main
from tuner.cli.output import console
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run

pytestmark = pytest.mark.alone

SHAPE = "batch=2,heads=4,q_len=96,head_dim=32,dtype=fp32"
TOO_LARGE = "batch=4096,heads=64,q_len=65536,head_dim=32,dtype=fp32"
FLAGS = ["--quick", "--device", "cpu", "--shape", TOO_LARGE, "--shape", SHAPE, "--trials", "6"]


def start(out, *more):
    command = [sys.executable, "-m", "tuner", *FLAGS, "--out", str(out), *more]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def lines(out):
    return [
        line for path in out.glob("runs/*/trials.jsonl") for line in path.read_text().splitlines()
    ]


def interrupt(out, signal_number, after_trials, *more):
    """The exit status, the messages, the seconds to end, and the processes that outlived it."""
    process = start(out, *more)
    while len(lines(out)) < after_trials:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    family, sent = psutil.Process(process.pid).children(recursive=True), time.monotonic()
    process.send_signal(signal_number)
    _, messages = process.communicate()
    seconds = time.monotonic() - sent
    _, left = psutil.wait_procs(family, timeout=2)
    assert family
    left = [p for p in left if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    return SimpleNamespace(status=process.returncode, messages=messages, seconds=seconds, left=left)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """One run that is interrupted, resumed, killed in the middle of a line, and resumed again."""
    out = tmp_path_factory.mktemp("out")
    interrupted = interrupt(out, signal.SIGINT, 1)
    killed = interrupt(out, signal.SIGKILL, len(lines(out)) + 1, "--resume")
    before = lines(out)
    with next(out.glob("runs/*/trials.jsonl")).open("a") as file:
        file.write('{"problem": "batch=2,he')
    process = start(out, "--resume", "--json")
    printed, messages = process.communicate()
    assert process.returncode == 0, messages
    (folder,) = out.glob("runs/*")
    return SimpleNamespace(**locals(), result=json.loads(printed), run=read_run(folder))


def test_ctrl_c_ends_promptly_and_says_how_to_resume(story):
    assert story.interrupted.status == 130
    assert story.interrupted.seconds < 5
    assert f"--shape {SHAPE} --device cpu --out {story.out} --trials 6 --resume" in (
        story.interrupted.messages
    )
    assert "Traceback" not in story.interrupted.messages


def test_workers_and_compilers_die_with_the_tuner(story):
    assert story.killed.status == -signal.SIGKILL
    assert story.interrupted.left == story.killed.left == []


def test_resume_keeps_every_finished_trial_and_repeats_none(story):
    assert lines(story.out)[: len(story.before)] == story.before
    assert len({trial.candidate for trial in story.run.trials}) == len(story.run.trials) == 6
    assert {trial.status for trial in story.run.trials} == {"ok"}
    assert len((story.folder / "trials.csv").read_text().splitlines()) == 7


def test_a_shape_that_does_not_fit_is_skipped_with_its_need_and_what_is_free(story):
    (warning,) = [line for line in story.messages.splitlines() if "out of memory" in line]
    assert "b4096" in warning
    assert "GB, and" in warning
    assert [final.problem for final in story.run.finals].count(TOO_LARGE) == 1
    assert [winner["problem"]["batch"] for winner in story.result["winners"]] == [2]


def test_the_entry_is_the_finals_winner_and_the_json_names_it(story):
    (entry,) = read_lookup(next(story.out.glob("*.json"))).entries
    final = story.run.finals[-1]
    winner, (reported,) = final.at(final.winner), story.result["winners"]
    assert (entry.time_us, entry.interval_us) == (winner.time_us, winner.interval)
    assert entry.baseline.time_us == final.at(final.baseline).time_us
    assert (reported["kernel"], reported["config"]) == (entry.kernel, dict(entry.config))
    assert (story.result["run"], entry.run) == (str(story.folder), story.folder.name)
    roles = {role for contender in final.contenders for role in contender.roles}
    assert roles == {"best", "default", "rival", "unfused", "twin"}


def test_peak_memory_shows_the_scores_that_unfused_attention_holds(story):
    final, tensors = story.run.finals[-1], 4 * (2 * 4 * 96 * 32) * 4
    assert final.at(final.own).peak_bytes == tensors
    assert final.with_role("unfused")[0].peak_bytes > tensors + 2 * 4 * 96 * 96 * 4


def test_progress_is_plain_lines_and_the_table_fits_a_terminal(story, capsys):
    assert "b2 h4 q96 k96 d32 fp32: done, 6 trials, best " in story.messages
    assert "\x1b" not in story.messages
    for width, has_config in ((400, True), (90, False)):
        console().print(closing_table(story.run, width))
        table = capsys.readouterr().out
        assert ("nbatch_fa=" in table, "skipped" in table) == (has_config, True)
        assert max(map(len, table.splitlines())) <= width
    assert summary(story.run).startswith("6 trials, of which 6 passed the check.")


def test_tuning_again_enters_the_incumbent_and_this_process_serves_it(story, results):
    results.mkdir()
    old = next(story.out.glob("*.json"))
    (results / old.name).write_bytes(old.read_bytes())
    shape = {"batch": 2, "heads": 4, "q_len": 96, "head_dim": 32, "dtype": "fp32"}
    result = tuner.tune(quick=True, shape=shape, device="cpu", trials=1)
    (entry,), (final,) = read_lookup(old).entries, read_run(result.run).finals
    assert (entry.kernel, entry.config) in [
        (c.kernel, c.config) for c in final.with_role("incumbent")
    ]
    served = tuner.explain(*[torch.randn(2, 4, 96, 32)] * 3)
    assert (served.source, served.kernel) == ("exact", result.winners[0].kernel)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quick --full", "exclude each other"),
        ("--trials 0", "--trials must be"),
        ("--budget nan", "--budget must be"),
        ("--kernel hoper", "did you mean 'hopper'"),
        ("--workload lcO", "unknown workload"),
        ("--shape batch=1,heads=32,kv_heads=5,q_len=8,head_dim=8", "does not divide"),
        ("--device tpu", "unknown device"),
        ("--device cpu --kernel hopper --workload lc0", "no kernel serves"),
        (f"--out {__file__}", "is a file"),
        ("--quick doctor", "go after its name"),
        ("--quik", "No such option"),
    ],
)
def test_bad_usage_gets_one_message_and_writes_nothing(flags, message, results):
    outcome = CliRunner().invoke(main, flags.split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert not results.exists()
