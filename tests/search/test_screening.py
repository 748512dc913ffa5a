import math
import threading
import time
from concurrent.futures import Future

import pytest

from tests.search.landscape import GRID, Landscape, bowl, participants, point
from tuner.search.screening import Screening
from tuner.search.subject import Participants


def search(subject, trials, kernels=(), earlier=(), deadline=math.inf):
    screening, streamed = Screening(subject, participants(*kernels), trials, 0, earlier), []
    screening.run(deadline, streamed.append)
    return screening, streamed


@pytest.mark.parametrize("overlaps", [False, True])
def test_it_starts_at_the_default_and_finds_the_best_in_exactly_its_trials(overlaps):
    subject = Landscape()
    subject.overlaps = overlaps
    screening, streamed = search(subject, 45)
    assert [trial.candidate for trial in streamed] == subject.tried
    assert len(set(subject.tried)) == len(subject.tried) == 45
    assert subject.tried[0] == point(0, 0)
    assert screening.ranking()[0].candidate == point(8, 3)


def test_a_metric_can_be_maximised():
    screening, _ = search(Landscape(lambda c: 200 - bowl(c), goal="max"), 45)
    assert screening.ranking()[0].metric == 100


def test_a_hopeless_kernel_costs_one_trial_unless_the_sweep_is_exhaustive():
    subject = Landscape(width=1)
    search(subject, 30, kernels=("slow", "fast"))
    assert [c for c in subject.tried if c.kernel == "slow"] == [point(0, 0, "slow")]
    subject = Landscape(width=32)
    search(subject, 10_000, kernels=("slow", "fast"))
    assert len(set(subject.tried)) == len(subject.tried) == 2 * len(GRID)


def test_earlier_trials_count_and_are_not_repeated():
    _, earlier = search(Landscape(), 12)
    _, later = search(Landscape(), 20, earlier=earlier)
    assert len(later) == 8
    assert not {trial.candidate for trial in earlier} & {trial.candidate for trial in later}


def test_past_its_deadline_it_still_gets_one_result():
    _, streamed = search(Landscape(), 40, deadline=time.monotonic() - 1)
    assert [trial.candidate for trial in streamed] == [point(0, 0)]


def test_past_its_deadline_it_waits_for_a_start_that_is_slow_to_build():
    subject, slow = Landscape(), Future()
    subject.overlaps, build = True, subject.build
    subject.build = lambda candidate: slow if candidate.kernel == "fast" else build(candidate)
    threading.Timer(0.2, slow.set_result, [None]).start()
    screening, _ = search(subject, 4, kernels=("slow", "fast"), deadline=time.monotonic() - 1)
    assert screening.ranking()[0].candidate == point(0, 0, "fast")


def test_builds_that_have_begun_at_the_deadline_are_tried_and_those_that_wait_are_dropped():
    subject, builds = Landscape(), []
    subject.overlaps, built = True, subject.build

    def build(candidate):
        builds.append((candidate, Future() if builds else built(candidate)))
        if 1 < len(builds) <= 4:  # the last of them never ends
            builds[-1][1].set_running_or_notify_cancel()
        return builds[-1][1]

    def finish():
        for _, running in builds[1:3]:
            running.set_result(None)

    subject.build = build
    Screening(subject, participants(), 40, 0).run(time.monotonic() + 1, lambda _: None, finish, 0.5)
    assert subject.tried == [candidate for candidate, _ in builds[:3]]
    assert builds[4:] and all(waiting.cancelled() for _, waiting in builds[4:])


@pytest.mark.parametrize(("trials", "builds"), [(200, 41), (40, 20)])
def test_it_builds_well_ahead_of_its_turn_but_leaves_half_of_its_trials_open(trials, builds):
    subject, asked = Landscape(width=16), []
    subject.overlaps, subject.build = True, asked.append
    Screening(subject, participants(), trials, 0).build_ahead()
    assert len(asked) == builds


def test_a_parameter_is_not_called_idle_where_constraints_hide_its_effect():
    configs = [config for config in GRID if config["y"] < 2 or config["x"] == 11]
    subject, first = Landscape(), [point(0, 0), point(0, 1)]
    subject.fingerprint = lambda candidate: str((candidate.config["x"], candidate.config["y"] // 2))
    screening = Screening(subject, Participants({"fast": lambda: configs}, first, first[0]), 2, 0)
    screening.run(math.inf, lambda _: None)
    assert point(0, 1) not in screening.trials  # it was seen to repeat the first
    assert screening.idle_parameters() == []


@pytest.mark.parametrize(
    ("code", "distinct", "idle"),
    [(lambda x, y: x, 12, ["fast.y"]), (lambda x, y: (x, min(y, 2)), 36, [])],
    ids=["y never matters", "y matters at first"],
)
def test_duplicates_are_measured_once_and_only_an_idle_parameter_is_named(code, distinct, idle):
    subject = Landscape(width=32)
    subject.fingerprint = lambda candidate: str(code(**candidate.config))
    screening, streamed = search(subject, 1000)
    assert len(streamed) == distinct
    assert screening.idle_parameters() == idle
