"""Timing on one problem: cheap screening for the search, and steady samples for the final."""

import signal
import statistics
from dataclasses import dataclass

from tuner.backends.backend import Timer

_SCREEN_US = 1000.0
_PAIRS = (3, 7)  # the fewest and the most
_PAIRS_US = 30_000.0
_CLEARLY_SLOWER = 1.35  # more than a card drifts between a burst and sustained load
_NEW_ANCHOR = 0.95

# At its power limit a card needs some 90 ms to find the clock that a kernel can keep up. A sample
# of this length spends its first half on that, and is timed only in its second.
SUSTAINED_SAMPLE_S = 0.2


@dataclass(frozen=True)
class Watchdog:
    """Ends the process unless fed. The signal needs no Python, which a hung kernel would block."""

    patience_s: float

    def feed(self, expected_s: float = 0.0) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # a parent may have set it to be ignored
        signal.setitimer(signal.ITIMER_REAL, self.patience_s + 5 * expected_s)

    @staticmethod
    def rest() -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Meter:
    """A timer that remembers its latest time, and so can repeat for a given duration."""

    def __init__(self, timer: Timer, calls: int, time_us: float, watchdog: Watchdog) -> None:
        self._timer, self._calls, self._watchdog = timer, calls, watchdog
        self.time_us = time_us  # the latest

    @property
    def repeat_us(self) -> float:
        return max(self.time_us * self._calls, 1.0)

    def read(self, duration_us: float = 0.0) -> float:
        repeats = max(1, round(duration_us / self.repeat_us))
        self._watchdog.feed(1e-6 * repeats * self.repeat_us)
        self.time_us = self._timer(repeats)
        return self.time_us

    def sample(self, seconds: float) -> float:
        """Its start goes untimed, while clocks and caches forget the previous contender."""
        untimed_us = 1e6 * seconds / (2 if seconds >= SUSTAINED_SAMPLE_S else 3)
        if untimed_us > self.repeat_us:
            self.read(untimed_us)
        return self.read(1e6 * seconds - untimed_us)


class AnchoredTimer:
    """Times a promising candidate in turns with an anchor, one of the fastest so far.

    A card runs up to 20% faster in a burst than sustained, but the ratio of two kernels holds. So
    the result is that ratio times the anchor's own result, and the order of trials does not matter.
    """

    def __init__(self) -> None:
        self._anchor: Meter | None = None
        self.anchor_us = float("inf")

    def time_us(self, meter: Meter) -> float:
        time_us = meter.read()
        if time_us > _CLEARLY_SLOWER * self.anchor_us:
            time_us = min(time_us, meter.read()) if meter.repeat_us < _PAIRS_US else time_us
        if time_us > _CLEARLY_SLOWER * self.anchor_us:
            return time_us
        pairs = min(max(int(_PAIRS_US / (4 * meter.repeat_us)), _PAIRS[0]), _PAIRS[1])
        time_us = statistics.median(self._turn(meter) for _ in range(pairs))
        if time_us < _NEW_ANCHOR * self.anchor_us:
            self._anchor, self.anchor_us = meter, time_us
        return time_us

    def _turn(self, meter: Meter) -> float:
        drift = self._anchor.read(_SCREEN_US) / self.anchor_us if self._anchor else 1.0
        return meter.read(_SCREEN_US) / drift
