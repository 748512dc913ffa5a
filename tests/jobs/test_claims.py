"""Verdicts on claims, with figures made up to lie on either side of the margin."""

from dataclasses import replace

import pytest

from tests.jobs import lookups
from tests.report import runs
from tuner.core.config import Config
from tuner.core.timing import TimingMethod
from tuner.core.workload import parse_shape
from tuner.jobs.reproduce.claims import MARGIN, Claim, Comparison, Reading, fault, judge
from tuner.jobs.reproduce.originals import read_original
from tuner.jobs.reproduce.reproduction import measure_claims
from tuner.search.effort import FULL
from tuner.search.subject import Subject
from tuner.store.hindrances import Hindrance
from tuner.store.lookup import store_entries

ROW = parse_shape("batch=2,heads=8,q_len=1000,head_dim=64")


def compared(ours, theirs, reach=0.0, goal="min"):
    baseline = Reading("torch", Config(backend="cudnn"), theirs, reach)
    return Comparison(Reading("mma", runs.BEST, ours, reach), baseline, goal)


@pytest.mark.parametrize(
    ("claimed", "measured", "verdict"),
    [
        (compared(10, 15), compared(20, 30), "holds"),  # a slower card of the same model
        (compared(10, 15), compared(10.6, 15), "holds"),
        (compared(10, 15), compared(10.8, 15), "slower"),
        (compared(10, 15), compared(10, 13), "slower"),  # PyTorch has caught up
        (compared(10, 15), compared(8, 15), "better"),
        (compared(10, 15, reach=0.1), compared(12, 15), "holds"),
        (compared(10, 15, reach=0.1), compared(13, 15), "slower"),
        (compared(15, 10, goal="max"), compared(13, 10, goal="max"), "slower"),
        (compared(15, 10, goal="max"), compared(17, 10, goal="max"), "better"),
        (compared(-5, -10, goal="max"), compared(-9, -10, goal="max"), "slower"),
        (compared(0, 10), compared(0, 12), "holds"),
        (compared(10, 15), replace(compared(10, 15), baseline=None), "not comparable"),
    ],
)
def test_a_claim_is_judged_by_its_ratio(claimed, measured, verdict):
    assert judge(Claim(ROW.problem, "row", claimed), measured, MARGIN)[0] == verdict


def test_a_back_end_that_has_left_the_tolerance_is_wrong():
    pytorch = runs.shape(ROW, 10, 8)[1].contenders[2]
    assert fault(pytorch) is None
    assert fault(replace(pytorch, error=1.0))[0] == "wrong"
    assert fault(replace(pytorch, status="timeout"))[0] == "failed"


def test_where_pytorch_won_our_best_config_is_claimed_too(tmp_path):
    original = read_original(runs.write(tmp_path, [ROW], [runs.shape(ROW, 10, 8)]))
    found = [(claim.stated.ours.kernel, claim.stated.speed_up) for claim in original.claims]
    assert found == [("torch", 1), ("mma", 0.8)]


def test_without_a_fused_back_end_unfused_attention_is_the_baseline(tmp_path):
    trials, final = runs.shape(ROW, 10, 40, unfused_us=70)
    folder = runs.write(tmp_path, [ROW], [(trials, replace(final, baseline=None))])
    assert [claim.stated.speed_up for claim in read_original(folder).claims] == [7]


class PowerLimitedCard(Subject):
    """Short samples flatter our kernel by a tenth."""

    def __init__(self, final, slowdown):
        self.checked, self.slowdown = {c.candidate: c for c in final.contenders}, slowdown

    def trial(self, candidate):
        return self.checked[candidate].trial

    def sampler(self, candidate):
        time_us = self.checked[candidate].value
        if candidate.kernel == "torch":
            return lambda seconds: time_us
        return lambda seconds: self.slowdown * time_us / (1.1 if seconds < 0.1 else 1)

    def sustained_sample_s(self):
        return 0.2


@pytest.mark.parametrize(
    ("rounds", "slowdown", "verdict"),
    [(6, 1, "holds"), (6, 1.12, "slower"), (12, 1.1, "holds")],
)
def test_a_released_claim_is_measured_on_samples_as_long_as_its_own(
    tmp_path, rounds, slowdown, verdict
):
    trials, final = runs.shape(ROW, 10, 15)
    contenders = tuple(replace(c, samples=c.samples[:1] * rounds) for c in final.contenders)
    final = replace(
        final, contenders=contenders, notes=("the GPU was throttled by its power limit",)
    )
    stated = read_original(runs.write(tmp_path, [ROW], [(trials, final)])).claims
    (found,) = measure_claims(PowerLimitedCard(final, slowdown), stated, FULL, lambda: MARGIN)
    assert found.verdict == verdict


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, "holds"), (1.12, "slower")])
def test_a_claim_at_sustained_power_is_measured_on_long_samples(tmp_path, slowdown, verdict):
    trials, final = runs.shape(ROW, 9, 15)
    final = runs.at_sustained_power(final, 10, 15)
    stated = read_original(runs.write(tmp_path, [ROW], [(trials, final)])).claims
    (found,) = measure_claims(PowerLimitedCard(final, slowdown), stated, FULL, lambda: MARGIN)
    assert (found.claimed_speed_up, found.verdict) == (1.5, verdict)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.1, "holds"), (1.14, "slower")])
def test_the_wide_interval_of_two_long_samples_hides_no_loss(tmp_path, slowdown, verdict):
    trials, final = runs.shape(ROW, 9, 15)
    final = runs.at_sustained_power(final, 10, 15)
    contenders = list(final.contenders)
    contenders[final.own] = replace(final.at(final.own), samples=(9.6, 10.4), interval=(4.9, 15.1))
    final = replace(final, contenders=tuple(contenders))
    stated = read_original(runs.write(tmp_path, [ROW], [(trials, final)])).claims
    assert [claim.long_samples.rounds for claim in stated] == [2]
    (found,) = measure_claims(PowerLimitedCard(final, slowdown), stated, FULL, lambda: MARGIN)
    assert found.verdict == verdict


@pytest.mark.parametrize("timing", TimingMethod)
def test_a_claim_keeps_the_method_of_its_run_or_entry(tmp_path, timing):
    run = runs.write(tmp_path / "run", [ROW], [runs.shape(ROW, 10, 15)], timing=timing)
    lookup = store_entries(tmp_path, runs.H100, [replace(lookups.entry(), timing=timing)])
    assert [c.timing for path in (run, lookup) for c in read_original(path).claims] == [timing] * 2


@pytest.mark.parametrize(
    ("recorded", "was_busy"),
    [
        ({"hindrances": (Hindrance.GPU_BUSY,)}, True),
        ({"noisy": True}, True),
        ({"hindrances": (Hindrance.POWER_LIMIT,)}, False),
        ({"notes": ("the GPU was 87% busy before tuning began",)}, True),
        ({"notes": ("the CPU was busy with other work",)}, True),
        ({"notes": ("the GPU was throttled by its temperature",)}, False),
    ],
)
def test_a_run_says_whether_other_work_disturbed_it(tmp_path, recorded, was_busy):
    trials, final = runs.shape(ROW, 10, 15)
    folder = runs.write(tmp_path, [ROW], [(trials, replace(final, **recorded))])
    assert [claim.was_busy for claim in read_original(folder).claims] == [was_busy]


def test_only_what_differs_is_listed(tmp_path):
    original = read_original(runs.write(tmp_path, [ROW], [runs.shape(ROW, 10, 40)]))
    versions = {"torch": "2.11.0", "compiler": "nvrtc 13.1", "driver": "580.65"}
    found = original.differences(replace(runs.H100, clock_mhz=1), versions, {"mma": "f00"})
    assert [(difference.what, difference.here) for difference in found] == [
        ("device clock_mhz", "1"),
        ("compiler", "nvrtc 13.1"),
        ("source of mma", "f00"),
    ]


@pytest.mark.parametrize("structured", [False, True])
def test_an_entry_is_timed_again_on_the_masks_that_it_was_timed_on(structured, tmp_path):
    entry = replace(lookups.entry(), structured_masks=structured)
    (claim,) = read_original(store_entries(tmp_path, runs.H100, [entry])).claims
    assert claim.structured_masks is structured
