"""`doctor --contract`. tests/families/test_contract.py runs the same inputs under another judge."""

import getpass
import json
import re
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from tests import devices
from tests.drivers import pascal_environment
from tests.jobs.test_doctor import NO_GPU, tune
from tests.runtime.answers import plain_attention, qkv
from tuner.cli.main import main
from tuner.jobs.doctor.contract import attempts, findings
from tuner.jobs.doctor.contract.attempts import Status, judge
from tuner.jobs.doctor.contract.backward import BACKWARD_INPUTS
from tuner.jobs.doctor.contract.hard_inputs import GPU_ONLY, HARD_INPUTS
from tuner.jobs.doctor.contract.ragged import RAGGED_INPUTS

pytestmark = pytest.mark.slow

LONG_SUM = "a long sum does not overflow fp16, q_len=1"
BIAS = "a contiguous bias with 43 keys"


def test_every_family_passes_and_the_file_names_nobody(tmp_path):
    path = tmp_path / "new" / "card.json"
    done = tune("doctor", "--contract", path, "--json")
    found = json.loads(text := path.read_text())
    assert (done.returncode, found["ok"], json.loads(done.stdout)) == (0, True, found)
    assert found["versions"]["torch"] == torch.__version__
    on_gpu = torch.cuda.is_available()
    tried = {family["family"]: family["attempts"] for family in found["families"]}
    forward = [name for name in HARD_INPUTS if on_gpu or name not in GPU_ONLY]
    *ragged, packed_gradients = RAGGED_INPUTS
    expected = {"mma" if on_gpu else "cpu": [*forward, *ragged]}
    expected["mma.backward" if on_gpu else "cpu.backward"] = [*BACKWARD_INPUTS, packed_gradients]
    for family, names in expected.items():
        assert [attempt["input"] for attempt in tried[family]] == names
    passed = tried["simt"][: len(forward)] if on_gpu else tried["cpu"] + tried["cpu.backward"]
    assert all(attempt["status"] == "passed" and attempt["config"] for attempt in passed)
    for private in (Path.home(), tmp_path, Path.cwd(), socket.gethostname(), getpass.getuser()):
        assert not re.search(rf"(?<![\w-]){re.escape(str(private))}\b", text)


def test_a_kernel_that_does_not_build_fails_and_its_error_names_no_home(tmp_path, monkeypatch):
    (home := tmp_path / "someone").mkdir()
    (home / "broken.h").write_text("#error this compiler is broken\n#include <absent>\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("CXX", f"c++ -include {home}/broken.h")
    names = {"cpu": [LONG_SUM], "cpu.backward": list(BACKWARD_INPUTS)[:1]}
    monkeypatch.setattr(findings, "input_names", lambda family, _: names[family.name])
    monkeypatch.setattr(findings, "likely_sources", lambda *_: [])
    monkeypatch.setattr(findings, "contract_devices", lambda found: found.devices[-1:])
    done = CliRunner().invoke(main, ["doctor", "--contract", str(tmp_path / "card.json")])
    assert done.exit_code == 1
    assert f"1 failed\n  failed: {LONG_SUM}\n" in done.stdout
    text = (tmp_path / "card.json").read_text()
    forward, backward = (family["attempts"] for family in json.loads(text)["families"])
    for (attempt,) in (forward, backward):
        assert attempt["status"] == "failed"
        assert "~/broken.h" in attempt["detail"]
    assert "someone" not in text


def test_a_crash_costs_one_input_and_too_many_end_the_family(tmp_path, monkeypatch):
    """Kernels for head_dim 128 really crash when they are loaded, and the others are sound."""
    bomb = "#if HEAD_DIM == 128\nstatic int crashes = (__builtin_trap(), 0);\n#endif\n"
    (tmp_path / "bomb.h").write_text(bomb)
    monkeypatch.setenv("CXX", f"c++ -include {tmp_path}/bomb.h")
    monkeypatch.setattr(attempts, "_MOST_CRASHES", 2)
    with attempts.Runners("cpu", jobs=1) as runners:
        tried = [runners.submit("cpu", name).result() for name in [LONG_SUM, BIAS] * 2]
    assert [a.status for a in tried] == ["crashed", "passed", "crashed", "skipped"]
    assert tried[0].detail.startswith("the process died (")
    assert tried[3] == attempts.Attempt(BIAS, Status.SKIPPED, "not tried after 2 crashes")


@pytest.mark.parametrize(("part", "label"), [(0, "output"), (1, "log-sum-exp")])
@pytest.mark.parametrize("offset", [0.01, torch.nan])
def test_the_judge_finds_one_wrong_element(part, label, offset):
    tensors = qkv(dtype=torch.float16)
    result = plain_attention(*tensors, precision=torch.float32, is_causal=True)
    judge(result, *tensors, is_causal=True)
    result[part][1, 2, 7:8].view(-1)[0] += offset
    with pytest.raises(AssertionError, match=f"{label} error"):
        judge(result, *tensors, is_causal=True)


def test_one_card_of_each_model_is_tried_and_the_cpu_is_not():
    cards = {"cuda:0": devices.H100, "cuda:1": devices.H100, "cuda:2": devices.T4}
    reports = [SimpleNamespace(name=name, device=card) for name, card in cards.items()]
    reports.append(SimpleNamespace(name="cpu", device=None))
    examination = SimpleNamespace(machine=SimpleNamespace(cards=cards), devices=reports)
    assert [r.name for r in findings.contract_devices(examination)] == ["cuda:0", "cuda:2"]


def test_a_card_that_does_not_open_is_in_the_file_with_its_fault(tmp_path):
    path = tmp_path / "card.json"
    done = tune("doctor", "--contract", path, env=pascal_environment(tmp_path) | NO_GPU)
    found = json.loads(path.read_text())
    assert (done.returncode, found["ok"], found["families"]) == (1, False, [])
    assert found["cards"] == [{"vendor": "nvidia", "name": "GTX 1080", "arch": "sm_61"}]
    assert "the GTX 1080 (sm_61)" in found["faults"][0]
    assert "No hard input ran" in done.stdout


def test_a_file_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    done = CliRunner().invoke(main, ["doctor", "--contract", f"{tmp_path}/file/card.json"])
    assert (done.exit_code, done.stdout) == (2, "")
    assert "card.json: Not a directory" in done.stderr
