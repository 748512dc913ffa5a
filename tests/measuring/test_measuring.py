import itertools
import time
from types import SimpleNamespace

import pytest
import torch

from tests.devices import H100
from tests.jobs.broken import SHAPE, Broken
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.timing import TimingMethod
from tuner.core.workload import parse_shape
from tuner.measuring import probes
from tuner.measuring.subject import AttentionSubject
from tuner.measuring.supervisor import Supervisor
from tuner.measuring.timing import SUSTAINED_SAMPLE_S, AnchoredTimer, Meter
from tuner.search.subject import Rejected
from tuner.store.records import Candidate, Cause

pytestmark = pytest.mark.alone

FAMILY = Broken("none")
GOOD = Candidate("broken", FAMILY.complete({}))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def supervisor(request):
    with Supervisor(request.param) as held:
        yield held


def loading(supervisor, shape=SHAPE):
    subject = AttentionSubject(supervisor, parse_shape(shape).problem, {"broken": FAMILY})
    assert not subject.load().refusal
    return subject


def test_a_time_below_the_floor_is_implausible_in_a_trial_and_in_a_final(supervisor):
    subject = loading(supervisor)
    honest = subject.trial(GOOD)
    subject.floor_us = 1000 * honest.time_us
    trial = subject.trial(GOOD)
    assert (honest.status, trial.status, trial.time_us) == ("ok", "implausible", None)
    with pytest.raises(Rejected, match="twice its peak"):
        subject.sampler(GOOD)(0.001)


def test_unfused_attention_running_out_of_memory_is_a_result(supervisor):
    sizes = "batch=1,heads=1,q_len=2097152,kv_len=65536,head_dim=8"
    subject = loading(supervisor, f"{sizes},dtype=fp32,mask=bias,mask_shape=111k")
    trial = subject.trial(Candidate("torch", Config(backend="unfused")))
    assert trial.status == "does_not_fit"
    assert trial.reason.startswith("out of memory: it needs 1,100 GB")
    assert trial.cause is Cause.OUT_OF_MEMORY


@pytest.mark.parametrize(("seconds", "untimed_us"), [(0.012, 4000), (SUSTAINED_SAMPLE_S, 100_000)])
def test_a_sustained_sample_leaves_the_card_time_to_find_its_clock(seconds, untimed_us):
    repeats, no_watchdog = [], SimpleNamespace(feed=lambda _: None)
    Meter(lambda count: repeats.append(count) or 100, 1, 100, no_watchdog).sample(seconds)
    assert [100 * count for count in repeats] == [untimed_us, 1e6 * seconds - untimed_us]


def test_a_cpu_refuses_to_claim_that_it_timed_behind_a_kernel():
    with pytest.raises(ValueError, match="behind a small kernel"):
        open_backend("cpu").timer([], TimingMethod.BEHIND_KERNEL)


def test_a_cpu_that_has_slowed_down_cuts_a_reading_short_of_the_deadline():
    made = []
    calls = [lambda: made.append(time.sleep(0.025))] * 2
    time_us = open_backend("cpu").timer(calls, TimingMethod.BACK_TO_BACK)(100)
    assert 2 <= len(made) <= 40
    assert time_us >= 25_000


@pytest.mark.gpu
def test_on_a_gpu_a_spacer_runs_before_each_call():
    backend = open_backend("cuda:0")
    calls = torch.ones(1, device="cuda:0").add_(-1)
    timer = backend.timer([lambda: calls.add_(1)] * 3, TimingMethod.BEHIND_KERNEL)
    sign = float(backend._spacer()[0])
    assert timer(2) >= backend.spacer_us / 2 > 0
    assert float(calls) == 9  # an untimed pass and two timed ones
    assert float(backend._spacer()[0]) == sign  # it has been negated ten times


def test_screening_ranks_by_ratios_when_the_device_slows_down():
    slowdown, screen = itertools.count(1, 0.002), AnchoredTimer()

    def screened(time_us):
        no_watchdog = SimpleNamespace(feed=lambda _: None)
        return screen.time_us(Meter(lambda _: time_us * next(slowdown), 1, time_us, no_watchdog))

    times = [screened(time_us) for time_us in (100, *[104] * 6, 98)]
    assert next(slowdown) > 1.2
    assert times[-1] / times[0] == pytest.approx(0.98, abs=0.005)


def test_a_heavy_problem_gets_long_samples_whatever_the_driver_says(monkeypatch):
    monkeypatch.setattr(probes, "_throttles", lambda backend: [])
    gpu = SimpleNamespace(device=H100)
    assert [probes.may_be_power_limited(gpu, us) for us in (5.0, 400.0)] == [False, True]
    assert not probes.may_be_power_limited(open_backend("cpu"), 400.0)
