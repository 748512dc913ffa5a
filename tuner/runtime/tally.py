"""Counts calls, for every `record` and `watch` in progress."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from tuner.core import forks
from tuner.core.problem import Problem
from tuner.runtime import catalog

K = TypeVar("K")


class ServedPass(NamedTuple):
    """A call, and what served it."""

    problem: Problem | str  # in words, if it is beyond every kernel
    kernel: str
    source: str
    reason: str
    tuning_command: str | None = None  # without shapes; only if PyTorch served for want of tuning
    operation: str = "forward"


recording: dict[int, Counter[Problem]] = {}
watching: dict[int, Counter[ServedPass]] = {}
_lock = forks.lock()


def is_counting() -> bool:
    return bool(recording or watching)


def count(*problems: Problem) -> None:
    with _lock:
        for counter in recording.values():
            counter.update(problems)


def note(*served: ServedPass) -> None:
    with _lock:
        for counter in watching.values():
            counter.update(served)


def so_far(counter: Counter[K]) -> dict[K, int]:
    """A copy that other threads' calls do not change."""
    with _lock:
        return dict(counter)


@contextlib.contextmanager
def counting(counters: dict[int, Counter[K]]) -> Iterator[Counter[K]]:
    """A new counter, which is one of `recording` or `watching` inside the block."""
    counter: Counter[K] = Counter()
    with _lock:
        counters[id(counter)] = counter
    # Counting is built into the routes made meanwhile, so that it costs other calls nothing.
    catalog.forget_routes()
    try:
        yield counter
    finally:
        with _lock:
            del counters[id(counter)]
        catalog.forget_routes()
