"""A subject whose true values are known, measured with seeded noise and drift."""

import itertools
import random

from tuner.core.config import Config
from tuner.search.subject import Participants, Rejected, Subject
from tuner.store.records import Candidate, Trial

GRID = [Config(x=x, y=y) for x, y in itertools.product(range(12), repeat=2)]


def point(x, y, kernel="fast"):
    return Candidate(kernel, Config(x=x, y=y))


def bowl(candidate):
    """100 at (8, 3), and ten times that for the kernel named slow."""
    x, y = candidate.config["x"], candidate.config["y"]
    return (100 + 3 * (x - 8) ** 2 + 3 * (y - 3) ** 2) * (10 if candidate.kernel == "slow" else 1)


def participants(*kernels, **more):
    first = [point(0, 0, kernel) for kernel in kernels or ["fast"]]
    return Participants({c.kernel: lambda: GRID for c in first}, first, first[0], **more)


class Landscape(Subject):
    name = "landscape"

    def __init__(self, truth=bowl, noise=0.0, drift=0.0, seed=0, width=4, goal="min"):
        self.truth, self.noise, self.drift, self.width, self.goal = truth, noise, drift, width, goal
        self.random = random.Random(seed)
        self.screened = {}  # values that a trial reports in place of the truth
        self.dies_after = {}  # how many samples a candidate gives before it crashes
        self.tried, self.sampled = [], []

    def trial(self, candidate):
        self.tried.append(candidate)
        value = self.screened.get(candidate) or self._measure(candidate)
        return Trial(
            problem=self.name,
            **vars(candidate),
            **{"time_us" if self.goal == "min" else "metric": value},
            status="ok",
            fingerprint=self.fingerprint(candidate),
        )

    def sampler(self, candidate):
        def sample(seconds):
            if self.sampled.count(candidate) == self.dies_after.get(candidate):
                raise Rejected("crashed", "it died")
            self.sampled.append(candidate)
            return self._measure(candidate) * (1 + self.drift * len(self.sampled))

        return sample

    def _measure(self, candidate):
        interruption = 10 * self.noise * (self.random.random() < 0.05)
        return self.truth(candidate) * (1 + self.random.gauss(0, self.noise) + interruption)
