import numpy as np
import pytest
from scipy import stats

from tuner.search.effort import FULL, QUICK, default_budget_s, shares
from tuner.search.statistics import advantage, estimate, is_gain, noise_floor


def test_few_samples_get_the_plain_t_interval():
    samples = [10.0, 11.0, 13.0, 12.5]
    found = estimate(samples)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    )


@pytest.mark.parametrize("count", [5, 10, 40])
def test_the_interval_holds_the_truth_19_times_in_20(count):
    draws = np.random.default_rng(count).normal(100, 3, (1500, count))
    held = np.mean([(found := estimate(row)).low < 100 < found.high for row in draws])
    assert 0.92 < held < 0.975


def test_an_interruption_does_not_move_the_estimate():
    assert estimate([100.0] * 9 + [5000.0]).value == 100


def test_drift_that_both_share_hides_no_gain():
    theirs = np.linspace(100, 120, 10)
    assert is_gain(0.98 * theirs, theirs, noise=0.005)
    assert not is_gain(0.98 * theirs, theirs, noise=0.03)
    assert not is_gain(0.98 * theirs, theirs, noise=0.005, goal="max")


def test_metrics_may_be_negative_or_zero():
    assert advantage([-1, -1, -1], [-2, -2, -2], "max").low > 0
    assert noise_floor([0, 0, 0], [0, 0, 0]) == 0


def test_half_the_budget_goes_by_load_and_half_evenly():
    assert shares([9, 1, 0, 0]) == pytest.approx([2.3, 0.7, 0.5, 0.5])


def test_the_presets_fit_their_promised_times():
    assert default_budget_s(QUICK, problems=5, cores=16) < 50
    assert default_budget_s(QUICK, problems=5, cores=2) < 100
    assert default_budget_s(FULL, problems=5, cores=1) < 500
