"""Chooses what to measure next: an Optuna sampler over an enumerated list of valid candidates.

Optuna's own samplers draw each parameter separately, so in a constrained space they spend most
asks on repeats and invalid configs. This one has a single parameter, the candidate's index, and
ranks the untried candidates by a Gaussian process's expected improvement.
"""

import math
from collections import deque
from collections.abc import Sequence, Set
from functools import cache
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from tuner.search import gaussian
from tuner.search.features import Candidates, features, groups
from tuner.search.gaussian import Array

Indices = NDArray[np.intp]

PARAMETER = "candidate"
RANDOM_STARTS = 16
# These two bound the work of one ask, however long the search and however large the space.
MAX_OBSERVED = 192
MAX_SCORED = 6144
_REFIT_GROWTH = 1.15  # the length scales are fitted again when the results have grown by this
_CHEAP_APPEAL = 1.5
# Only a gain above this many standard deviations counts, so the search leaves a local optimum.
_AMBITION = 0.4


class SpaceSampler(optuna.samplers.BaseSampler):
    """Suggests the parameter `candidate`: an index into `candidates` that no trial has had.

    Those in `first` come first. With `outward`, the search stays beside the best candidate so far,
    beginning at the first, which suits a budget too small for random starts.
    """

    def __init__(
        self, candidates: Candidates, *, seed: int, first: Sequence[int] = (), outward: bool = False
    ) -> None:
        self._points, self._groups = features(candidates), groups(candidates)
        self._random = np.random.default_rng(seed % 2**64)
        self._first = list(dict.fromkeys(first or ([0] if outward and candidates else [])))
        self._outward = outward
        self._tried = np.zeros(len(candidates), bool)
        self._costs: dict[int, float] = {}  # NaN for a failure
        self._running: dict[int, int] = {}  # from a trial's number to its candidate
        self._trials_read = 0
        self._planned: deque[int] = deque()
        self._matern: gaussian.Matern | None = None
        self._fitted_on = 0

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> int:
        if param_name != PARAMETER:
            raise ValueError(f"SpaceSampler suggests only {PARAMETER!r}, not {param_name!r}")
        if not (self._planned or self.plan(study, 1)):
            raise optuna.TrialPruned("every candidate has been tried")
        return self._planned.popleft()

    def plan(self, study: optuna.Study, count: int, cheap: Set[int] = frozenset()) -> int:
        """Chooses the next `count` trials together, and returns how many there were to choose."""
        self._read(study)
        self._planned.clear()
        count = min(count, int((~self._tried).sum()))
        self._take([index for index in self._first if not self._tried[index]][: max(count, 0)])
        while len(self._planned) < count and self._starting():
            self._take([self._start(cheap)])
        while len(self._planned) < count:
            # A second BLAS thread gains nothing at these sizes and spins beside the compilers.
            with _thread_pools().limit(limits=1, user_api="blas"):
                self._take(self._most_promising(count - len(self._planned), cheap))
        return len(self._planned)

    def _take(self, indices: list[int]) -> None:
        self._planned.extend(indices)
        self._tried[indices] = True

    def _read(self, study: optuna.Study) -> None:
        """Catches up with the trials that began or ended since the last call."""
        trials = study.get_trials(deepcopy=False)
        unread = [trials[number] for number in self._running] + trials[self._trials_read :]
        self._trials_read = len(trials)
        self._running = {}
        for trial in unread:
            index = trial.params.get(PARAMETER, -1)  # a trial that has just begun has none
            if not trial.state.is_finished():
                self._running[trial.number] = index
            elif index >= 0:
                self._costs[index] = math.nan if trial.value is None else trial.value
            if index >= 0:
                self._tried[index] = True

    def _starting(self) -> bool:
        """Whether too little is known for a model."""
        if np.isfinite(list(self._costs.values())).sum() < 2:
            return True
        return not self._outward and self._tried.sum() < RANDOM_STARTS

    def _start(self, cheap: Set[int]) -> int:
        untried = np.flatnonzero(~self._tried)
        if self._outward:
            return int(self._nearest(untried, self._best(), 1)[0])
        # Every kernel gets an equal share, however many configs it has.
        shares = np.bincount(self._groups, weights=self._tried)[self._groups[untried]]
        untried = untried[shares == shares.min()]
        odds = _appeal(untried, cheap)
        return int(self._random.choice(untried, p=odds / odds.sum()))

    def _best(self) -> int:
        measured = [index for index, cost in self._costs.items() if math.isfinite(cost)]
        return min(measured, key=self._costs.__getitem__) if measured else self._first[0]

    def _nearest(self, among: Indices, centre: int, count: int) -> Indices:
        """Ranked by how many features differ, then by how much; ties fall at random."""
        steps = np.abs(self._points[among] - self._points[centre])
        distances = (steps > 0).sum(1) + steps.sum(1) + 1e-6 * self._random.random(len(among))
        return among[np.argsort(distances)[:count]]

    def _most_promising(self, count: int, cheap: Set[int]) -> list[int]:
        seen = np.array(list(self._costs))
        means, residuals = _targets(np.array(list(self._costs.values())), seen, self._groups)
        levels = means[seen] + residuals
        kept = self._informative(levels)
        x, y = self._points[seen[kept]], residuals[kept]
        if self._matern is None or len(seen) >= _REFIT_GROWTH * self._fitted_on:
            self._matern, self._fitted_on = gaussian.fit(x, y), len(seen)
        pending = [index for index in (*self._running.values(), *self._planned) if index >= 0]
        pending = pending[-MAX_OBSERVED:]
        pool = np.append(np.array(pending, int), self._pool())
        posterior = gaussian.Posterior(self._matern, x, y, self._points[pool])
        to_beat = levels.min() - means[pool] - (0 if self._outward else _AMBITION)
        rows = posterior.choose(
            min(count, MAX_OBSERVED), to_beat, _appeal(pool, cheap), len(pending)
        )
        return pool[rows].tolist()

    def _informative(self, levels: Array) -> Indices:
        """The results to model: the best, and a sample of the rest."""
        order = np.argsort(levels)
        half = MAX_OBSERVED // 2
        return np.append(order[:half], self._random.permutation(order[half:])[:half])

    def _pool(self) -> Indices:
        """The untried candidates to score: those beside the best, and a sample of the rest."""
        untried = np.flatnonzero(~self._tried)
        if self._outward:
            return self._nearest(untried, self._best(), 8 * self._points.shape[1])
        if len(untried) <= MAX_SCORED:
            return untried
        near = self._nearest(untried, self._best(), MAX_SCORED // 2)
        return np.union1d(near, self._random.choice(untried, MAX_SCORED // 2, replace=False))


def _targets(costs: Array, seen: Indices, groups: Indices) -> tuple[Array, Array]:
    """Every candidate's prior mean, and how far each cost is from its own, in standard deviations.

    Each kernel has its own mean, so a few trials rule out a slow one however large it is.
    """
    failed = ~np.isfinite(costs)
    least = costs[~failed].min()
    # Costs become speeds, so that the model fits the differences among the fast configs best.
    levels = -least / costs if least > 0 else costs.copy()
    means = np.full(groups.max() + 1, levels[~failed].mean())
    worst = levels[~failed].max()
    for group in np.unique(groups[seen]):
        own = groups[seen] == group
        levels[own & failed] = max(levels[own & ~failed], default=worst)
        means[group] = levels[own].mean()
    residuals = levels - means[groups[seen]]
    scale = residuals.std() or 1.0
    return means[groups] / scale, residuals / scale


def _appeal(indices: Indices, cheap: Set[int]) -> Array:
    return np.where(np.isin(indices, list(cheap)), _CHEAP_APPEAL, 1.0)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Proposer:
    """An in-memory study that is asked for candidates and told their costs, in any order."""

    def __init__(
        self, candidates: Candidates, *, seed: int, first: Sequence[int] = (), outward: bool = False
    ) -> None:
        self._sampler = SpaceSampler(candidates, seed=seed, first=first, outward=outward)
        self._space: dict[str, BaseDistribution] = {
            # Optuna skips the sampler where a range holds a single value.
            PARAMETER: IntDistribution(0, max(len(candidates) - 1, 1))
        }
        self._asked: dict[int, optuna.Trial] = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces every new study
        self.study = optuna.create_study(sampler=self._sampler, direction="minimize")
        optuna.logging.set_verbosity(verbosity)

    def ask(self, count: int, cheap: Set[int] = frozenset()) -> list[int]:
        """Up to `count` untried indices. Those in `cheap`, already compiled, are preferred."""
        planned = self._sampler.plan(self.study, count, cheap)
        trials = [self.study.ask(self._space) for _ in range(planned)]
        asked = {trial.params[PARAMETER]: trial for trial in trials}
        self._asked |= asked
        return list(asked)

    def tell(self, index: int, cost: float | None) -> None:
        """Records a result, asked for or not. Lower is better, and None is a failure."""
        if cost is not None and not math.isfinite(cost):
            cost = None
        state = TrialState.FAIL if cost is None else TrialState.COMPLETE
        if index in self._asked:
            self.study.tell(self._asked.pop(index), cost, state)
        else:
            trial = optuna.trial.create_trial(
                state=state, value=cost, params={PARAMETER: index}, distributions=self._space
            )
            self.study.add_trial(trial)
