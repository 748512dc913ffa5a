import numpy as np
import pytest
from scipy import optimize, stats

from tuner.search import gaussian
from tuner.search.gaussian import Matern, Posterior

X = np.random.default_rng(0).random((40, 3))
Y = np.sin(6 * X[:, 0]) + X[:, 1] - 0.5


def test_the_likelihood_and_its_gradient():
    def loss(logs):
        return gaussian.negative_log_likelihood(Matern.from_logs(logs), X, Y)[0]

    logs = np.log([0.5, 1.0, 2.0, 1.5, 0.05])
    matern = Matern.from_logs(logs)
    density = stats.multivariate_normal(cov=matern(X, X) + 0.05 * np.eye(40)).logpdf(Y)
    assert loss(logs) + 20 * np.log(2 * np.pi) == pytest.approx(-density, rel=1e-4)
    numeric = optimize.approx_fprime(logs, loss, 1e-6)
    assert gaussian.negative_log_likelihood(matern, X, Y)[1] == pytest.approx(numeric, rel=1e-3)


def test_a_fit_finds_the_features_that_matter_and_predicts_new_points():
    matern = gaussian.fit(X[:30], Y[:30])
    assert matern.lengths[0] < matern.lengths[1] < matern.lengths[2]
    posterior = Posterior(matern, X[:30], Y[:30], X)
    assert posterior.mean == pytest.approx(Y, abs=0.25)
    assert posterior.variance[:30].mean() < posterior.variance[30:].mean()


def test_expected_improvement_is_the_mean_gain():
    expected = stats.norm(-0.3, 0.5).expect(lambda gain: gain, lb=0)
    assert gaussian.expected_improvement(np.array(-0.3), np.array(0.25)) == pytest.approx(expected)
