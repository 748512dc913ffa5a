"""What a large lookup file costs: finding a new shape's entry, and storing a run's winners.

    python scripts/bench_lookup.py

It needs no GPU and compiles nothing. Times are processor time. It exits with 1 if finding an entry
takes over 2 ms, or if storing a winner costs twice as much in a run that is four times as long.
"""

import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.jobs.tune.publisher import Publisher
from tuner.store.evidence import EvidenceIndex
from tuner.store.lookup import Entry, Lookup
from tuner.store.tiers import LookupFile, Tiers

DEVICE = Device("cpu", "any", "avx2", "none", 1)
ENTRIES, SHAPES, LONGEST_LOOK_UP_MS = 15_000, 500, 2.0
rng = random.Random(0)


def shape(batch: int, q_len: int, kv_len: int) -> Problem:
    return Problem(batch=batch, heads=8, q_len=q_len, kv_len=kv_len, head_dim=64)


def spread_out() -> Problem:
    return shape(*(round(2 ** rng.uniform(0, most)) for most in (8, 14, 14)))


def clustered() -> Problem:
    return shape(rng.randint(8, 11), rng.randint(1000, 1100), rng.randint(1000, 1100))


def of_equal_work() -> Problem:
    """All are about as far from any smaller shape, which is the worst case for the index."""
    batch, q_len = rng.randint(100, 180), rng.randint(1000, 1800)
    return shape(batch, q_len, 320_000_000 // (batch * q_len))


def smaller() -> Problem:
    return shape(rng.randint(90, 99), rng.randint(900, 999), rng.randint(900, 980))


def of_many_kinds() -> Problem:
    head_dim, dtype = 8 * rng.randint(4, 16), rng.choice(["fp16", "bf16"])
    return replace(clustered(), head_dim=head_dim, v_head_dim=head_dim, dtype=dtype)


def out_of_reach() -> Problem:
    return shape(rng.randint(1, 9), rng.randint(100, 200), rng.randint(100, 200))


# In each pair the first draws the tuned problems, and the second the calls that are looked up.
CASES = (
    (spread_out, spread_out),
    (clustered, clustered),
    (of_equal_work, smaller),
    (of_equal_work, out_of_reach),
    (of_many_kinds, out_of_reach),
)


def entry(problem: Problem) -> Entry:
    figures = {"time_us": 1.0, "interval_us": (1.0, 1.0), "error": 0.0, "tolerance": 1.0}
    names = {"kernel": "cpu", "source_hash": "", "compiler": "", "run": ""}
    return Entry(problem=problem, config=Config(), **figures, **names)


def look_up_ms(tuned: list[Problem], called: list[Problem]) -> float:
    lookup = Lookup(DEVICE, tuple(map(entry, tuned)))
    tiers = Tiers([LookupFile(Path("lookup.json"), lookup)], DEVICE)
    evidence = EvidenceIndex(tiers.files, DEVICE)
    evidence.about(called[0])  # the first question about a class sorts its entries
    start = time.process_time()
    for problem in called:
        _ = next(tiers.matches(problem), None) or evidence.about(problem)
    return (time.process_time() - start) / len(called) * 1e3


def storing_ms(rows: int) -> float:
    """For each winner, where they come so fast that only the size of the file sets the pace."""
    with tempfile.TemporaryDirectory() as folder:
        publisher = Publisher(Path(folder), DEVICE, lambda *_: True, print)
        start = time.process_time()
        for length in range(1, rows + 1):
            publisher.add(entry(shape(1, length, length)))
        publisher.flush()
        return (time.process_time() - start) / rows * 1e3


def main() -> int:
    slowest_ms = 0.0
    for tuned, called in CASES:
        problems: dict[Problem, None] = {}
        while len(problems) < ENTRIES:
            problems[tuned()] = None
        found_ms = look_up_ms(list(problems), [called() for _ in range(SHAPES)])
        slowest_ms = max(slowest_ms, found_ms)
        name = ", ".join(dict.fromkeys((tuned.__name__, called.__name__))).replace("_", " ")
        print(f"a new shape among {ENTRIES:,} entries, {name}: {found_ms:.2f} ms")
    few_ms, many_ms = storing_ms(1000), storing_ms(4000)
    print(f"storing a winner: {few_ms:.1f} ms in a run of 1,000 rows, {many_ms:.1f} ms of 4,000")
    return int(slowest_ms > LONGEST_LOOK_UP_MS or many_ms > 2 * few_ms)


if __name__ == "__main__":
    sys.exit(main())
