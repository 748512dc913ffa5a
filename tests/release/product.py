"""How these tests reach the product. Nothing else in this folder knows any of its internals."""

import contextlib
import os
import pkgutil
import subprocess
import tomllib
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

import tuner
from tuner.core.workload import read_workload
from tuner.store.files import from_plain, to_plain
from tuner.store.records import Manifest
from tuner.store.run import RunWriter, read_run

ROOT = Path(__file__).parents[2]
KERNEL_HEADERS = ROOT / "kernels"
(RUNTIME_STAND_IN,) = ROOT.glob("tests/**/runtime_stand_in.h")


def workload_rows(name_or_path, on_cpu=False):
    """No command prints a workload's rows without timing them."""
    return [asdict(row) for row in read_workload(str(name_or_path), on_cpu)]


def write_run_again(old, new, **changes):
    """As this commit writes it, with these fields of the manifest changed."""
    run = read_run(old)
    with RunWriter(new, from_plain(to_plain(run.manifest) | changes, Manifest)) as writer:
        for trial in run.trials:
            writer.add_trial(trial)
        for final in run.finals:
            writer.add_final(final)


def programs():
    """The click command behind each installed program."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    return {name: pkgutil.resolve_name(target) for name, target in scripts.items()}


@contextlib.contextmanager
def working_in(folder):
    """Its `results` stands in for the user's own, and a child imports the package under test."""
    paths = [str(Path(tuner.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    variables = {
        "TUNER_RESULTS": str(folder / "results"),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    with contextlib.chdir(folder), mock.patch.dict(os.environ, variables):
        yield


def command(*words):
    return CliRunner().invoke(programs()["tune"], list(map(str, words)), catch_exceptions=False)


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
