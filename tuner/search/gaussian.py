"""A Gaussian process with a Matern-3/2 covariance and a length scale for each feature."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

Array = NDArray[np.float64]

# Log-normal priors as (median, sigma). Features span 0 to 1 and targets have unit variance.
# The lengths' is narrow: a few results can make a feature look idle, and it is then never varied.
_LENGTH = (1.5, 0.5)
_SIGNAL = (1.0, 1.0)
_NOISE = (0.01, 1.5)
_JITTER = 1e-6
_SHORTLIST = 256  # a batch is chosen among this many of the most promising points


@dataclass(frozen=True)
class Matern:
    lengths: Array
    signal: float
    noise: float

    @classmethod
    def from_logs(cls, logs: Array) -> "Matern":
        values = np.exp(logs)
        return cls(values[:-2], values[-2], values[-1])

    def distances(self, a: Array, b: Array) -> Array:
        """Between every row of `a` and of `b`, in length scales, times the root of three."""
        a, b = a * (3**0.5 / self.lengths), b * (3**0.5 / self.lengths)
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        return np.sqrt(np.maximum(squares, 0))

    def __call__(self, a: Array, b: Array) -> Array:
        r = self.distances(a, b)
        return self.signal * (1 + r) * np.exp(-r)

    def cholesky(self, x: Array) -> Array:
        return linalg.cholesky(self(x, x) + (self.noise + _JITTER) * np.eye(len(x)), lower=True)


def fit(x: Array, y: Array) -> Matern:
    """The most probable covariance, given targets `y` with no mean at the points `x`."""
    medians, sigmas = np.array([_LENGTH] * x.shape[1] + [_SIGNAL, _NOISE]).T
    centres = np.log(medians)

    def objective(logs: Array) -> tuple[float, Array]:
        loss, gradient = negative_log_likelihood(Matern.from_logs(logs), x, y)
        z = (logs - centres) / sigmas
        return loss + z @ z / 2, gradient + z / sigmas

    bounds = optimize.Bounds(centres - 4 * sigmas, centres + 4 * sigmas)
    found = optimize.minimize(
        objective, centres, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 25}
    )
    return Matern.from_logs(found.x)


def negative_log_likelihood(matern: Matern, x: Array, y: Array) -> tuple[float, Array]:
    """Returns the value, and its gradient in the logs of the fields of `matern`."""
    factor = matern.cholesky(x)
    inverse = linalg.cho_solve((factor, True), np.eye(len(x)))
    weights = inverse @ y
    slope = (inverse - np.outer(weights, weights)) / 2  # of the loss, in each covariance
    r = matern.distances(x, x)
    decay = slope * matern.signal * np.exp(-r)
    # The sum over pairs of decay * (x_i - x_j)**2, expanded so that no pair of rows is stored.
    spread = 2 * (decay.sum(1) @ (x * x) - (x * (decay @ x)).sum(0))
    gradient = np.append(
        3 * spread / matern.lengths**2, [(decay * (1 + r)).sum(), matern.noise * np.trace(slope)]
    )
    return y @ weights / 2 + np.log(np.diag(factor)).sum(), gradient


class Posterior:
    """The mean and variance at `points` after seeing `y` at `x`."""

    def __init__(self, matern: Matern, x: Array, y: Array, points: Array) -> None:
        factor = matern.cholesky(x)
        self._matern, self._points = matern, points
        self._explained = linalg.solve_triangular(factor, matern(x, points), lower=True)
        self.mean = linalg.solve_triangular(factor, y, lower=True) @ self._explained
        self.variance = matern.signal - (self._explained**2).sum(0)

    def covariance(self, rows: NDArray[np.intp]) -> Array:
        points, explained = self._points[rows], self._explained[:, rows]
        return self._matern(points, points) - explained.T @ explained

    def choose(self, count: int, to_beat: Array, appeal: Array, pending: int) -> list[int]:
        """The `count` points most likely to fall far below `to_beat`, weighted by `appeal`.

        The first `pending` points are being measured. They, and each point chosen, are assumed to
        come out as predicted, which spreads a batch out instead of choosing many similar points.
        """
        margin = to_beat - self.mean
        promise = (appeal * expected_improvement(margin, self.variance))[pending:]
        shortlist = pending + np.argsort(-promise, kind="stable")[: max(count, _SHORTLIST)]
        rows = np.append(np.arange(pending), shortlist)
        margin, appeal, covariance = margin[rows], appeal[rows], self.covariance(rows)
        taken: list[int] = []
        for step in range(min(pending + count, len(rows))):
            promise = appeal * expected_improvement(margin, np.diag(covariance))
            promise[taken] = -np.inf
            row = step if step < pending else int(promise.argmax())
            taken.append(row)
            column = covariance[row] / np.sqrt(covariance[row, row] + self._matern.noise + _JITTER)
            covariance -= np.outer(column, column)
        return rows[taken[pending:]].tolist()


def expected_improvement(margin: Array, variance: Array) -> Array:
    """The mean of max(0, gain), for a normal gain with mean `margin`."""
    sigma = np.sqrt(np.maximum(variance, _JITTER))
    z = margin / sigma
    return margin * special.ndtr(z) + sigma * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
