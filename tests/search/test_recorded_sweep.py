"""The sampler against every config of a real space.

hopper-h200.csv was measured on an H200 by `python -m tuner --quick --trials 5000 --kernel hopper
--shape batch=32,heads=12,q_len=512,head_dim=64`.
"""

import statistics
from pathlib import Path

from scripts.replay import random_search, read_sweeps, search
from tuner.search.effort import QUICK

(SWEEP,) = read_sweeps(Path(__file__).with_name("hopper-h200.csv"))
SEEDS = range(10)


def test_quick_s_trials_come_within_a_hundredth_of_the_optimum_where_random_ones_do_not():
    ours = [SWEEP.score(search(SWEEP, QUICK.trials, seed, batch=8)) for seed in SEEDS]
    random = [SWEEP.score(random_search(SWEEP, QUICK.trials, seed)) for seed in SEEDS]
    assert min(ours) >= 0.97
    assert statistics.fmean(ours) >= 0.99 > statistics.fmean(random)
