"""A library other than PyTorch as the baseline, through the ordinary pipeline."""

import functools
import time
from dataclasses import dataclass

import pytest
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.jobs.broken import Broken
from tuner.core.config import Config
from tuner.jobs.bench import bench
from tuner.jobs.lookups.standing import Judge
from tuner.jobs.reproduce.originals import read_original
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.tuning import run
from tuner.operations.backward import BACKWARD
from tuner.operations.backward.baselines import PyTorchBackward
from tuner.operations.forward import FORWARD
from tuner.operations.outside import Library, LibraryKernel
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run
from tuner.store.tiers import LookupFile

pytestmark = [pytest.mark.alone, pytest.mark.slow]
OTHER = Library("other", "Other")


@dataclass(frozen=True, kw_only=True)
class Plain(LibraryKernel):
    library: Library = OTHER
    factor: float = 1.0  # any other makes it wrong

    def _bind(self, inputs):
        def attend(query, key, value, mask):
            weights = (inputs.scale * query.double() @ key.double().mT + mask).softmax(-1)
            return (self.factor * weights @ value.double()).float()

        return attend


def test_it_is_checked_wins_and_is_named_in_the_entry_and_the_report(monkeypatch, tmp_path):
    features = frozenset({"dtype=fp32", "mask=bias"})
    baselines = (
        Plain(backend="right", features=features),
        Plain(backend="wrong", features=features, factor=2.0),
        Plain(backend="maskless", features=features - {"mask=bias"}),
    )
    monkeypatch.setattr(FORWARD, "baselines", baselines)
    shape = "batch=1,heads=1,q_len=256,head_dim=128,dtype=fp32,mask=bias"
    asked = Request(quick=True, shapes=(shape,), device="cpu", out=tmp_path, trials=1)
    result = run(asked, Progress(), {"broken": Broken("none")})

    (final,) = read_run(result.run).finals
    assert {c.candidate.backend for c in final.with_role("rival")} == {"right", "wrong"}
    lookup = read_lookup(result.lookup)
    (entry,) = lookup.entries
    assert (entry.candidate.short_name, entry.own.kernel) == ("other right", "broken")
    assert entry.baseline is None  # that field is PyTorch's
    standings = Judge().standings(LookupFile(result.lookup, lookup))
    assert standings[entry.problem][0].state == "current"
    assert {c.stated.baseline.kernel for c in read_original(result.run).claims} == {"other"}
    text = (result.run / "report.md").read_text()
    assert "Other stays" in text and "Other right" in text
    assert "PyTorch's fastest" not in text


@functools.cache
def plan(seconds, problem):
    time.sleep(seconds)


@dataclass(frozen=True, kw_only=True)
class Planner(LibraryKernel):
    """It makes a plan at its first call on each problem, as cuDNN does."""

    library: Library = OTHER
    features: frozenset[str] = frozenset({"dtype=fp32", "dropout"})
    planning_s: float

    def _bind(self, inputs):
        return lambda *tensors: plan(self.planning_s, inputs.problem) or sdpa(*tensors[:3])


def test_bench_leaves_planning_out_of_a_time_under_dropout(monkeypatch):
    baselines = (Planner(backend="ready", planning_s=0), Planner(backend="plans", planning_s=1))
    monkeypatch.setattr(FORWARD, "baselines", baselines)
    shape = "batch=1,heads=1,q_len=64,head_dim=64,dtype=fp32,dropout=0.1"
    (line,) = bench(Request(shapes=(shape,), device="cpu", budget_s=1), "own").rows
    assert line.backends["plans"].time_us < 1e6


@dataclass(frozen=True, kw_only=True)
class WrongKeyGradient(PyTorchBackward):
    def results(self, bound, inputs):
        query, key, *others = super().results(bound, inputs)
        return [query, 2 * key, *others]


def test_a_backward_pass_is_judged_on_every_gradient(monkeypatch, tmp_path):
    flash = BACKWARD.baseline("torch", Config(backend="flash"))
    monkeypatch.setattr(BACKWARD, "baselines", (WrongKeyGradient(**vars(flash)),))
    shape = "batch=1,heads=1,q_len=64,head_dim=64,dtype=fp32,operation=backward"
    result = run(
        Request(quick=True, shapes=(shape,), device="cpu", out=tmp_path, trials=1), Progress()
    )
    (final,) = read_run(result.run).finals
    (rival,) = final.with_role("rival")
    assert rival.error > 1000 * rival.tolerance
    assert read_lookup(result.lookup).entries[0].kernel == "cpu.backward"
