"""The commands, on problems of the backward pass."""

from dataclasses import dataclass, replace

import pytest

import tuner
from tuner.core.errors import UsageError
from tuner.core.workload import parse_shape, read_workload
from tuner.jobs.bench import bench
from tuner.jobs.export.exporting import Format, export
from tuner.jobs.lookups.audit import audit
from tuner.jobs.lookups.spaces import read_spaces
from tuner.jobs.tune.request import Request
from tuner.operations.backward import BACKWARD
from tuner.operations.backward.baselines import PyTorchBackward
from tuner.operations.inputs import random_inputs
from tuner.search.final import may_win
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run

pytestmark = pytest.mark.alone
SHAPE = "batch=1,heads=4,q_len=64,head_dim=64,dtype=fp32,causal=true,operation=backward"
PROBLEM = parse_shape(SHAPE).problem


@pytest.mark.slow
def test_a_tuned_backward_pass_is_audited_served_benched_and_not_exported(results, tmp_path):
    tuner.tune(quick=True, shape=SHAPE, kernel="cpu", trials=1, device="cpu", budget=10)
    (path,) = results.glob("*.json")
    (entry,) = read_lookup(path).entries
    assert (entry.problem, entry.choices[-1].kernel) == (PROBLEM, "cpu.backward")
    assert entry.baseline.backend == "flash"
    assert audit([path], read_spaces([])).ok

    tensors = [tensor.requires_grad_() for tensor in random_inputs(PROBLEM, "cpu").usual[:3]]
    told = tuner.explain(*tensors, is_causal=True).backward
    assert (told.kernel, told.source) == (entry.kernel, "exact")

    (line,) = bench(Request(shapes=(SHAPE,), device="cpu", budget_s=1), kernel="cpu").rows
    assert (line.served.kernel, line.served.status, line.source) == ("cpu.backward", "ok", "exact")
    assert (line.baseline, list(line.backends)) == ("flash", ["flash", "unfused"])
    assert line.backends["flash"].error <= line.backends["flash"].tolerance

    with pytest.raises(UsageError, match="only dense, forward attention"):
        export([path], Format.HEADER, tmp_path / "table.h", [], lambda _: None)


@dataclass(frozen=True, kw_only=True)
class AsOnAGpu(PyTorchBackward):
    def repeats_exactly(self, on_gpu):
        return super().repeats_exactly(True)


def test_a_rival_that_adds_in_any_order_wins_no_deterministic_problem(monkeypatch):
    rivals = tuple(AsOnAGpu(**vars(kernel)) for kernel in BACKWARD.baselines if kernel.fused)
    monkeypatch.setattr(BACKWARD, "baselines", rivals)
    shapes = [SHAPE, f"{SHAPE},deterministic=true"]
    result = tuner.tune(quick=True, shape=shapes, trials=1, device="cpu", budget=10)
    timed = {final.problem: final.at(final.baseline) for final in read_run(result.run).finals}
    assert {"deterministic" in name: may_win(rival) for name, rival in timed.items()} == {
        False: True,
        True: False,
    }


def test_the_training_workload_has_both_passes_of_each_shape():
    problems = [row.problem for row in read_workload("training")]
    backward = [problem for problem in problems if problem.operation == "backward"]
    assert [replace(problem, operation="forward") for problem in backward] + backward == problems
    assert all(problem.mask_gradient == (problem.mask == "bias") for problem in backward)
