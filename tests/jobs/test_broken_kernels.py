"""Really broken kernels, through the ordinary pipeline."""

import os
import re
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.devices import H100
from tests.jobs.broken import FAULTS, SHAPE, Broken
from tuner.backends.compiler import CompileError, Source
from tuner.core.workload import parse_shape
from tuner.jit.build import Builder, build
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.tuning import run
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def tuned(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("broken")
    asked = Request(quick=True, shapes=(SHAPE,), device=request.param, out=out, trials=100)
    slow = ["is_slow"] if request.param == "cpu" else []
    with pytest.warns(RuntimeWarning) as warned:
        result = run(asked, Progress(), {"broken": Broken(*FAULTS, *slow, "none")})
    finished = read_run(result.run)
    return SimpleNamespace(
        all_trials=finished.trials,
        trials={trial.config["fault"]: trial for trial in finished.trials},
        final=finished.finals[0],
        entry=read_lookup(result.lookup).entries[0],
        warnings=[str(warning.message) for warning in warned],
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_gets_its_status_and_a_reason_and_no_time(tuned, fault):
    status, reason = FAULTS[fault]
    trial = tuned.trials[fault]
    assert trial.status == status, trial.reason
    assert re.search(reason, trial.reason)
    assert trial.time_us is None
    assert not any(c.samples for c in tuned.final.contenders if c.config.get("fault") == fault)


def test_the_run_goes_on_to_the_good_config_though_its_default_is_broken(tuned):
    assert (tuned.entry.own or tuned.entry).config["fault"] == "none"
    assert [c.status for c in tuned.final.with_role("default")] == ["wrong"]


def test_trials_record_their_error_and_what_was_compared(tuned):
    good, bad = tuned.trials["none"], tuned.trials["drops_bias"]
    assert 0 < good.error <= good.tolerance
    assert bad.error > 1000 * bad.tolerance
    assert bad.compared == 2 * 4 * 77 * 8  # the first awkward case, all of it
    assert good.compared > bad.compared + 2 * (2 * 4 * 64 * 8)  # the rest, and the real shape twice


@pytest.mark.parametrize("tuned", ["cpu"], indirect=True)
def test_a_slow_kernel_is_not_called_hung(tuned):
    assert tuned.trials["is_slow"].status == "ok"
    assert tuned.trials["is_slow"].time_us > 100_000


def test_equal_code_is_measured_once_and_the_idle_parameter_is_named(tuned):
    assert [trial.config["fault"] for trial in tuned.all_trials].count("none") == 1
    assert tuned.final.idle_parameters == ("broken.unused",)
    assert any("parameter unused of broken" in warning for warning in tuned.warnings)


def test_nvrtc_is_really_killed():
    family, variant = Broken("kills_compiler"), parse_shape(SHAPE).problem.variant()
    with pytest.raises(CompileError, match="the compiler died"):
        build(family.source(variant, family.complete({}), H100))


def test_a_hung_compiler_dies_with_its_builder(tmp_path):
    os.mkfifo(tmp_path / "silence")
    (source := tmp_path / "hangs.cpp").write_text("#include <silence>")

    def compilers():
        return [
            p for p in psutil.process_iter(["cmdline"]) if str(source) in (p.info["cmdline"] or ())
        ]

    with Builder(jobs=1) as builder:
        builder.submit(Source(source, (), "cpu", "sse2"))
        while not (hung := compilers()):
            time.sleep(0.05)
    psutil.wait_procs(hung, timeout=2)
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in hung)
