"""Times contenders in turns, in this process, for the benchmarks that call the runtime."""

import statistics
from collections.abc import Mapping

from tuner.backends.backend import Timer
from tuner.measuring.probes import HEAVY_US
from tuner.measuring.timing import SUSTAINED_SAMPLE_S

_SHORT_SAMPLE_S = 0.006
_WITHIN_REACH = 1.3


def in_turns(timers: Mapping[str, Timer], calls: int, rounds: int = 2) -> dict[str, float]:
    """Each one's time in microseconds. A timer's repeat is `calls` calls.

    The first is ours. A peer that is far behind the best peer keeps its first, short reading.
    """
    times = {name: min(timer(1), timer(1)) for name, timer in timers.items()}
    ours, *peers = times
    best_us = min((times[name] for name in peers), default=0.0)
    close = [ours, *(name for name in peers if times[name] <= _WITHIN_REACH * best_us)]
    is_heavy = times[ours] >= HEAVY_US
    half_us = 1e6 * (SUSTAINED_SAMPLE_S if is_heavy else _SHORT_SAMPLE_S) / 2
    samples: dict[str, list[float]] = {name: [] for name in close}
    for turn in range(rounds if is_heavy else 3 * rounds):
        for name in close[:: -1 if turn % 2 else 1]:
            repeats = max(1, round(half_us / (times[name] * calls)))
            timers[name](repeats)  # meanwhile the card finds the clock that this one can keep up
            samples[name].append(timers[name](repeats))
    return times | {name: statistics.median(found) for name, found in samples.items()}
