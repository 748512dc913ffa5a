import itertools
import math
import statistics

import optuna
import pytest

from tuner.search import gaussian, sampler
from tuner.search.sampler import Proposer, SpaceSampler

SIZES = [16, 24, 32, 48, 64, 96, 128, 256]


def grid(**values):
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


TILED = grid(kernel=["tiled"], rows=SIZES, keys=SIZES, stages=[1, 2, 3, 4], order=["a", "b", "c"])


def tiled_cost(config):
    """A bowl with a penalty off the powers of two, and a corner that fails. Its least is 1."""
    rows, keys, stages = config["rows"], config["keys"], config["stages"]
    if rows * keys * stages > 40_000:
        return None
    bowl = 1 + 0.1 * math.log2(rows / 64) ** 2 + 0.1 * math.log2(keys * stages / 256) ** 2
    uneven = sum(size.bit_count() > 1 for size in (rows, keys))
    return (
        bowl * 1.2**uneven * (1 + 0.05 * abs(stages - 2)) * (1 if config["order"] == "b" else 1.1)
    )


def search(candidates, cost, trials, batch=8, **options):
    proposer, tried = Proposer(candidates, **options), []
    while asked := proposer.ask(min(batch, trials - len(tried))):
        for index in asked:
            proposer.tell(index, cost(candidates[index]))
        tried += [candidates[index] for index in asked]
    return tried


def best(tried, cost):
    return min(value for value in map(cost, tried) if value is not None)


def test_it_finds_the_optimum_of_768_configs_in_64_trials():
    found = [best(search(TILED, tiled_cost, 64, seed=seed), tiled_cost) for seed in range(10)]
    assert statistics.fmean(found) < 1.01


def test_a_large_slow_family_costs_few_trials():
    slow = grid(kernel=["slow"], rows=SIZES, width=SIZES, depth=SIZES, threads=SIZES, unroll=[1, 2])

    def cost(config):
        if config["kernel"] == "tiled":
            return tiled_cost(config)
        return 12 * (1 + abs(math.log2(config["width"] * config["threads"] / 4096)) / 3)

    runs = [search(slow + TILED, cost, 72, seed=seed) for seed in range(4)]
    assert max(sum(config["kernel"] == "slow" for config in tried) for tried in runs) <= 12
    assert statistics.fmean(best(tried, cost) for tried in runs) < 1.02


@pytest.mark.parametrize("outward", [False, True])
@pytest.mark.parametrize(
    "cost", [tiled_cost, lambda c: None, lambda c: 0.0, lambda c: -c["keys"], lambda c: math.nan]
)
def test_every_candidate_is_proposed_once_whatever_the_costs(cost, outward):
    tried = search(TILED[:41], cost, 100, seed=1, first=[7, 3, 7], outward=outward)
    assert tried[:2] == [TILED[7], TILED[3]]
    assert sorted(map(TILED.index, tried)) == list(range(41))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_spaces(count):
    assert len(search(TILED[:count], tiled_cost, 5, seed=0, outward=True)) == count


def test_neither_pending_nor_resumed_candidates_are_proposed():
    proposer = Proposer(TILED[:60], seed=0, first=[0, 59])
    for index in range(20):
        proposer.tell(index, tiled_cost(TILED[index]) if index % 5 else None)
    asked = [index for _ in range(9) for index in proposer.ask(5)]
    assert asked[0] == 59
    assert sorted(asked) == list(range(20, 60))
    assert len(proposer.study.trials) == 60


def test_a_resumed_search_uses_what_was_measured():
    proposer = Proposer(TILED, seed=0)
    for index in range(0, len(TILED), 11):
        proposer.tell(index, tiled_cost(TILED[index]))
    assert best([TILED[index] for index in proposer.ask(4)], tiled_cost) < 1.12


def test_a_seed_decides_the_search():
    first, again, other = (search(TILED, tiled_cost, 32, seed=seed) for seed in (5, 5, -5))
    assert first == again != other


def test_compiled_candidates_win_ties():
    def after_starts():
        proposer = Proposer(grid(size=list(range(1, 9)), name=list("abcdefgh")), seed=0)
        for index in range(0, 64, 8):
            proposer.tell(index, 1.0 + index)
            proposer.tell(index + 1, 1.0 + index)
        return proposer

    for twin in (3, 6):
        assert after_starts().ask(1, cheap={twin}) == [twin]


def test_outward_begins_beside_the_start_and_climbs_in_few_trials():
    space = grid(threads=[32, 64, 128, 256, 512], tiles=[8, 16, 32, 64], stages=[1, 2, 3, 4])
    start = {"threads": 64, "tiles": 16, "stages": 1}

    def cost(config):  # a rate to maximise, negated
        steps = math.log2(config["threads"] / 256), math.log2(config["tiles"] / 32)
        return -100 + 3 * steps[0] ** 2 + 5 * steps[1] ** 2 + 2 * (config["stages"] - 2) ** 2

    options = {"batch": 1, "first": [space.index(start)], "outward": True}
    runs = [search(space, cost, 16, seed=seed, **options) for seed in range(6)]
    for tried in runs:
        assert tried[0] == start
        assert sum(tried[1][name] != start[name] for name in start) == 1
    assert statistics.fmean(best(tried, cost) for tried in runs) < -99


def test_the_model_stays_bounded_in_a_long_search_of_a_large_space(monkeypatch):
    sizes = []

    class Watched(gaussian.Posterior):
        def __init__(self, kernel, x, y, points):
            sizes.append((len(x), len(points)))
            super().__init__(kernel, x, y, points)

    monkeypatch.setattr(gaussian, "Posterior", Watched)
    space = grid(a=range(30), b=range(30), c=range(30))
    search(space, lambda config: 1 + sum(config.values()), 400, batch=100, seed=0)
    observed, scored = map(max, zip(*sizes, strict=True))
    assert observed == sampler.MAX_OBSERVED
    assert scored <= sampler.MAX_SCORED


def test_it_is_a_sampler_for_any_optuna_study():
    def objective(trial):
        return tiled_cost(TILED[trial.suggest_int("candidate", 0, 23)])

    study = optuna.create_study(sampler=SpaceSampler(TILED[:24], seed=0))
    study.optimize(objective, n_trials=25)
    assert sorted(trial.params["candidate"] for trial in study.trials[:24]) == list(range(24))
    assert study.trials[24].state == optuna.trial.TrialState.PRUNED
