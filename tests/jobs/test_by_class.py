"""Covering a device, and tuning rows by class."""

from collections import Counter
from dataclasses import replace

import pytest

import tuner
from tests.devices import GTX_1080, H100, T4
from tuner.core.problem import Problem
from tuner.core.workload import Row, read_workload, workload_text
from tuner.families import built_in, built_ins
from tuner.jobs.tune import tuning
from tuner.jobs.tune.classes import by_value, problem_class
from tuner.jobs.tune.coverage import ALWAYS_TUNED, covering_rows
from tuner.jobs.tune.request import Request
from tuner.operations.cost import expected_us
from tuner.search.effort import FULL, QUICK, covering_budget_s
from tuner.store.lookup import read_lookup
from tuner.store.records import Ceilings
from tuner.store.run import read_run

pytestmark = [pytest.mark.alone, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

FAST, SLOW = Ceilings(3e12, 7e14), Ceilings(2e11, 8e12)
SMALL = Problem(1, 2, 96, 16, dtype="fp32")


def covering(device=H100, speed=FAST, families=None):
    return covering_rows(device, lambda _: speed, families or built_ins().values())


def test_the_default_rows_come_first_and_every_group_comes_early():
    rows = by_value(covering(), H100)
    default = {row.problem for row in read_workload("default")}
    assert {row.problem for row in rows[:5]} == default
    assert {row.group for row in rows[: len(rows) // 2]} == {row.group for row in rows}
    assert Counter(rows) == Counter(covering())


def test_a_card_is_covered_for_training_serving_and_fp8_with_far_fewer_searches_than_rows():
    problems = [row.problem for row in covering()]
    for feature in ("operation=backward", "ragged", "kv_dtype=e4m3", "dropout", "dtype=fp32"):
        assert sum(feature in problem.features for problem in problems) >= 4
    assert len(set(map(problem_class, problems))) < len(problems) / 2.5


@pytest.mark.parametrize("device", [T4, GTX_1080])
def test_a_small_card_gets_short_calls_that_it_can_serve(device):
    for row in covering(device, SLOW):
        problem = row.problem
        assert any(not family.refusal(problem, device) for family in built_ins().values())
        if row.group != ALWAYS_TUNED and problem.kv_len > 256:
            assert expected_us(problem, SLOW.flops_per_second, SLOW.bytes_per_second) <= 2500


def test_rows_that_the_asked_family_cannot_serve_are_left_out():
    rows = covering(families=[built_in("hopper")])
    assert not any(row.problem.operation == "backward" for row in rows)


def test_covering_takes_under_a_minute_or_eight():
    assert covering_budget_s(QUICK, cores=16) <= 55  # the last row and the report follow it
    assert covering_budget_s(FULL, cores=1) == covering_budget_s(FULL, cores=16) <= 450


@pytest.mark.parametrize(
    ("flags", "rows", "covers", "by_class"),
    [
        ({}, 160, True, True),
        ({"budget_s": 9000}, 160, True, True),
        ({"trials": 3}, 160, False, False),
        ({"workload": "default"}, 5, False, False),
        ({"workload": "serving"}, 30, False, True),
        ({"workload": "serving", "budget_s": 300}, 30, False, False),
        ({"workload": "mine.csv"}, 30, False, False),
        ({"workload": "mine.csv", "budget_s": 60}, 30, False, True),
    ],
)
def test_what_is_tuned_by_class(flags, rows, covers, by_class):
    request = Request(**flags)
    assert (request.covers_device, request.is_by_class(rows)) == (covers, by_class)


def test_the_default_workload_is_another_command_than_none():
    named, bare = Request(workload="default"), Request()
    assert named.key != bare.key and "--workload default" in named.command


def test_a_spent_budget_leaves_rows_out_for_resuming(monkeypatch):
    rows = [Row(SMALL, 100, ALWAYS_TUNED), *(Row(replace(SMALL, batch=n)) for n in range(2, 12))]
    monkeypatch.setattr(tuning, "covering_rows", lambda *_: rows)
    result = tuner.tune(quick=True, device="cpu", budget=0.01)
    assert [winner.problem for winner in result.winners] == [SMALL.stated()]
    report = (result.run / "report.md").read_text()
    assert "--resume" in report and "of 11 shapes" not in report
    run = read_run(result.run)
    assert len(run.manifest.workload) == 11 and len(run.trials) > 1


def test_the_rows_of_a_class_try_what_won_on_its_first(tmp_path):
    rows = [Row(replace(SMALL, batch=n)) for n in range(1, 10)]
    (path := tmp_path / "shapes.csv").write_text(workload_text(rows))
    result = tuner.tune(workload=path, device="cpu", budget=0.01)
    assert {e.problem for e in read_lookup(result.lookup).entries} == {r.problem for r in rows}
    run = read_run(result.run)
    first, *others = run.finals
    for final in others:
        tried = {trial.candidate for trial in run.trials if trial.problem == final.problem}
        assert first.at(first.own).candidate in tried and len(tried) <= 8
