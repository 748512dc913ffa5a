"""Counts the calls of each problem, for every `record` in progress."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from tuner.core import forks
from tuner.core.problem import Problem
from tuner.runtime import catalog

active: dict[int, Counter[Problem]] = {}
_lock = forks.lock()


def count(problem: Problem) -> None:
    with _lock:
        for counter in active.values():
            counter[problem] += 1


@contextlib.contextmanager
def counting() -> Iterator[Counter[Problem]]:
    counter: Counter[Problem] = Counter()
    with _lock:
        active[id(counter)] = counter
    # Counting is built into the routes made meanwhile, so that it costs other calls nothing.
    catalog.forget_routes()
    try:
        yield counter
    finally:
        with _lock:
            del active[id(counter)]
        catalog.forget_routes()
