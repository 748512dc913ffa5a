import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests import devices
from tests.drivers import pascal_environment
from tuner.core.config import Config
from tuner.core.workload import read_workload
from tuner.jobs.doctor.examination import coverage, families, precision
from tuner.store.lookup import Entry, Lookup
from tuner.store.tiers import LookupFile

ALL = ["fp16", "bf16", "fp32"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def tune(*arguments, env=None):
    command = [sys.executable, "-m", "tuner", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert "Traceback" not in done.stderr
    return done


def test_it_checks_a_kernel_on_every_device_and_warns_of_what_stops_nothing(tmp_path, results):
    results.mkdir()
    (results / "torn.json").write_text('{"format": 1, "dev')
    done = tune("doctor", "--json", env={"TUNER_CACHE": str(results / "torn.json" / "cache")})
    found = json.loads(done.stdout)
    assert (done.returncode, found["ok"]) == (0, True)
    assert len(found["devices"]) == torch.cuda.device_count() + 1
    for device in found["devices"]:
        check = device["check"]
        assert check["fault"] is None
        assert 0 < check["error"] <= check["tolerance"]
        assert check["compared"] > 1000
    assert found["devices"][-1]["families"] == {"cpu": ALL, "cpu.backward": ALL}
    problems = " ".join(fault["problem"] for fault in found["faults"])
    assert "torn.json is damaged" in problems
    assert "cannot be written (Not a directory)" in problems


def test_tune_and_doctor_agree_on_a_missing_compiler(tmp_path, results):
    bare = NO_GPU | {"PATH": str(tmp_path), "CXX": ""}
    doctor, tuning = tune("doctor", env=bare), tune("--quick", env=bare)
    assert (doctor.returncode, tuning.returncode) == (1, 1)
    for text in (doctor.stdout, tuning.stderr):
        assert "no C++ compiler was found" in text
        assert "apt install g++" in text
    assert not results.exists()


def test_a_compiler_that_is_found_but_broken_fails_the_test_kernel():
    done = tune("doctor", env=NO_GPU | {"CXX": shutil.which("false")})
    assert done.returncode == 1
    assert "on cpu the test kernel failed" in done.stdout


def test_tune_stops_beside_a_gpu_that_pytorch_cannot_use(tmp_path, results):
    done = tune("--quick", env=pascal_environment(tmp_path) | NO_GPU)
    assert done.returncode == 1
    assert "the GTX 1080 (sm_61)" in done.stderr
    assert "--device cpu" in done.stderr
    assert not results.exists()


@pytest.mark.parametrize(
    ("device", "names", "dtype"),
    [
        (devices.H100, ["hopper", "mma", "simt"], "bf16"),
        (devices.RTX_3090, ["mma", "simt"], "bf16"),
        (devices.T4, ["mma", "simt"], "fp16"),
        (devices.V100, ["simt"], "fp16"),
        (devices.GTX_1080, ["simt"], "fp32"),
        (devices.RADEON_8060S, ["mma", "simt"], "bf16"),
    ],
)
def test_families_and_precision_follow_the_card(device, names, dtype):
    served = families(device)
    assert [name for name in served if "backward" not in name] == names
    assert served["simt"] == ALL
    assert precision(device) == dtype
    assert dtype in served[names[0]]


def test_coverage_counts_the_default_workload_by_tier(tmp_path):
    rows = read_workload("default")
    entry = Entry(
        **{"kernel": "mma", "config": Config(), "time_us": 9, "interval_us": (8, 10), "run": "r"},
        **{"error": 0, "tolerance": 1, "source_hash": "", "compiler": ""},
        problem=rows[0].problem,
    )
    files = [LookupFile(tmp_path / "h100.json", Lookup(devices.H100, (entry,)))]
    rest = {"untuned": len(rows) - 1}
    assert coverage(devices.H100, files).default_workload == {"exact": 1} | rest
    assert coverage(devices.H200, files).default_workload == {"related": 1} | rest
    assert coverage(devices.T4, files).files == []
