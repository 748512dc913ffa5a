"""A real Ray cluster with the CPU back end."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import tuner
from tests.devices import H100
from tests.jobs.clusters import LoopbackCluster
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.workload import parse_shape
from tuner.families.user import read_kernel
from tuner.jit.child import Child
from tuner.jobs.fleet.cluster import Node
from tuner.jobs.fleet.family_files import FamilyFiles
from tuner.jobs.tune.task import Task
from tuner.measuring.messages import Facts
from tuner.measuring.supervisor import Supervisor
from tuner.search.effort import QUICK
from tuner.store.lookup import read_lookup
from tuner.store.records import Trial
from tuner.store.run import read_run

pytest.importorskip("ray", reason="pip install '.[ray]'")

SPACE = Path(__file__).parents[2] / "examples/cpu_kernel/plain_cpu.toml"
SHAPES = [f"batch=1,heads=2,q_len=64,head_dim={size},dtype=fp32" for size in (8, 16)]
TRIALS = 5

# Each problem's fifth compile waits for the gate, which holds both nodes in mid-search.
GATED_COMPILER = """#!/bin/sh
size=$(echo "$*" | sed -n 's/.* -DHEAD_DIM=\\([0-9]*\\) .*/\\1/p')
take() {{ mkdir "{folder}/$size.$1" 2> /dev/null; }}
[ -z "$size" ] || take 1 || take 2 || take 3 || take 4 ||
  until [ -e "{folder}/gate" ]; do sleep 0.1; done
exec {compiler} "$@"
"""


@pytest.fixture(autouse=True)
def private_ray(monkeypatch, tmp_path):
    """Loopback only, no statistics, and a token of its own in place of the user's."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", tmp_path.name.encode().hex())


@contextlib.contextmanager
def cluster_of(*cores):
    with contextlib.closing(Child(LoopbackCluster, *cores)) as cluster:
        yield cluster
        cluster.call("shut_down", timeout_s=120)


def start_tuner(*flags, shapes=SHAPES, trials=TRIALS):
    words = ["--quick", "--json", "--device", "cpu", "--space", SPACE, "--kernel", "plain_cpu"]
    words += [f"--trials={trials}", *(f"--shape={shape}" for shape in shapes), *flags]
    return subprocess.Popen([sys.executable, "-m", "tuner", *words], stdout=subprocess.PIPE)


def result_of(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(printed)


def problems_in(result):
    return {entry.problem.as_shape() for entry in read_lookup(Path(result["lookup"])).entries}


def run_when(results, process, condition):
    while process.poll() is None:
        for manifest in results.glob("runs/*/manifest.json"):
            if condition(run := read_run(manifest.parent)):
                return run
        time.sleep(0.05)
    pytest.fail("the tuner ended too soon")


@pytest.mark.slow
def test_a_lost_node_loses_no_trial_and_the_lookup_matches_a_local_run(
    tmp_path, results, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that a node and this machine are one model
    gate, compiler = tmp_path / "gate", tmp_path / "c++"
    compiler.write_text(GATED_COMPILER.format(folder=tmp_path, compiler=shutil.which("c++")))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))

    with cluster_of(1, 1) as cluster:
        process = start_tuner("--ray", cluster.call("address", timeout_s=120))
        before = run_when(results, process, lambda run: len({t.problem for t in run.trials}) == 2)
        assert not before.finals  # so each node has a problem in flight
        cluster.call("kill", 1, timeout_s=120)
        gate.touch()
        result = result_of(process)

    folder = Path(result["run"])
    run = read_run(folder)
    assert run.trials[: len(before.trials)] == before.trials
    assert len({(t.problem, t.config) for t in run.trials}) == len(run.trials) == 2 * TRIALS
    assert {trial.status for trial in run.trials} == {"ok"}
    assert (folder / "report.md").exists()
    local = result_of(start_tuner("--out", tmp_path / "local", trials=1))
    assert problems_in(result) == problems_in(local) == set(SHAPES)
    assert Path(result["lookup"]).name == Path(local["lookup"]).name

    # As if the driver had been killed before its last final.
    finals = folder / "finals.jsonl"
    finals.write_text(finals.read_text().splitlines(keepends=True)[0])
    assert result_of(start_tuner("--ray", "local", "--resume"))["run"] == str(folder)
    resumed = read_run(folder)
    assert resumed.trials == run.trials
    assert {final.problem for final in resumed.finals} == set(SHAPES)


@pytest.mark.slow
def test_a_ragged_row_is_tuned_on_a_node():
    shape = "heads=4,head_dim=128,q_lens=1*3,kv_lens=20..90*3,page_size=16"
    result = tuner.tune(quick=True, shape=shape, device="cpu", ray="local", trials=1, budget=2)
    (entry,) = read_lookup(result.lookup).entries
    assert (entry.problem, entry.kernel) == (parse_shape(shape).problem, "cpu")


def test_times_from_another_card_pick_no_finalist():
    from tuner.jobs.fleet.remote import retimed

    problem, family = parse_shape(SHAPES[0]).problem, read_kernel(SPACE)
    effort, families = replace(QUICK, finalists=1), {family.name: family}
    task = Task(problem=problem, families=families, searched=(), effort=effort, trials=3, seed=0)
    configs = [Config(tile_q=size, nbatch_fa=64) for size in (16, 4, 64)]
    first = Trial(
        problem=SHAPES[0], kernel=family.name, config=configs[0], status="ok", time_us=0.01
    )
    second = replace(first, config=configs[1], time_us=0.02)
    failed = replace(first, config=configs[2], status="wrong", time_us=None)
    with Supervisor("cpu") as supervisor:
        leader, follower, kept = retimed([first, second, failed], task, supervisor)
    assert leader.compared > 0 and leader.value > 1
    assert follower.value == pytest.approx(2 * leader.value)
    assert kept == failed


def test_a_gpu_task_takes_a_whole_card_of_its_own_model():
    from tuner.jobs.fleet.pools import Pool
    from tuner.jobs.fleet.remote import Survey

    nodes = (Node("aa", "", cores=64, gpus=8), Node("bb", "", cores=12, gpus=2))
    pool = Pool(Survey(Facts("cuda:0", H100, {}, (), ()), {}), nodes)
    assert pool.cards == 10
    assert pool.options == {
        "num_gpus": 1,
        "num_cpus": 6,
        "label_selector": {"ray.io/node-id": "in(aa,bb)"},
    }


def test_a_users_kernel_reaches_a_node_that_lacks_its_files(tmp_path):
    folder = shutil.copytree(SPACE.parent, tmp_path / "project/kernel")
    (folder.parent / "extra.h").write_text("// beside the kernel's folder\n")
    source = folder / "attention.cpp"
    source.write_text(text := f'#include "../extra.h"\n{source.read_text()}')
    family_files = FamilyFiles({"plain_cpu": read_kernel(folder / SPACE.name)})
    shutil.rmtree(folder.parent)

    path = family_files.unpack()["plain_cpu"].path
    assert path.read_text() == text
    assert (path.parent / "../extra.h").exists()


def test_a_wrong_address_or_device_is_refused_at_once(results):
    with pytest.raises(UsageError, match="local, auto or HOST:PORT"):
        tuner.tune(ray="6379")
    with pytest.raises(UsageError, match="every card"):
        tuner.tune(ray="local", device="cuda:1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TunerError, match="no Ray cluster answers"):
            tuner.tune(ray=f"127.0.0.1:{deaf.getsockname()[1]}")
    assert not results.exists()
