"""Says so, once, when a run is going to take clearly longer than its budget."""

import math
import time
from collections.abc import Callable

_LEAST_PROBLEM_S = 0.25  # a check, PyTorch's back ends and the fewest rounds of a final
_SLACK, _SLACK_S = 0.2, 3.0  # an overrun of this part of the budget, or of so long, is near enough
# The pace is judged only after this many problems ran late. The first ones include shared compiles.
_PACE_AFTER = 3


class Overrun:
    def __init__(self, budget_s: float, deadline: float, tell: Callable[[str], None]) -> None:
        self._budget_s, self._tell = budget_s, tell
        self._latest = deadline + max(_SLACK * budget_s, _SLACK_S)
        self._late = 0
        self._shortest_s = math.inf
        self._is_told = False

    def problem_ended(self, seconds: float, allotted_s: float) -> None:
        if seconds > allotted_s:
            self._late += 1
            self._shortest_s = min(self._shortest_s, seconds)

    def review(self, waiting: int) -> None:
        """Call it before each problem and after the last, with the number that are left."""
        each_s = self._shortest_s if self._late >= _PACE_AFTER else _LEAST_PROBLEM_S
        self.expect(waiting * each_s)

    def expect(self, rest_s: float) -> None:
        """`rest_s` is the time for the rest, if each problem is as quick as the quickest yet."""
        if self._is_told or time.monotonic() + rest_s <= self._latest:
            return
        self._is_told = True
        text = (
            f"the budget of {round(self._budget_s, 1):g} s {'will be' if rest_s else 'was'} "
            "overrun, since starting points and finals are never left out"
        )
        if rest_s:
            text += f"; at this pace the rest takes {math.ceil(rest_s):,} s. Ctrl-C loses no trial"
        self._tell(text)
