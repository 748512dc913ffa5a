"""A user's pattern, matched under a deadline: one such as `(a+)+b` may backtrack for years."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterator

from tuner.core import limits
from tuner.core.errors import quoted
from tuner.search.subject import Rejected


class TimedPattern:
    """Like `re.Pattern`, but a match that takes too long rejects the trial."""

    def __init__(self, text: str) -> None:
        self._compiled = re.compile(text, re.MULTILINE)
        self.pattern, self.groups = text, self._compiled.groups

    def search(self, output: str) -> re.Match[str] | None:
        with self._deadline(output):
            return self._compiled.search(output)

    def finditer(self, output: str) -> list[re.Match[str]]:
        with self._deadline(output):
            return list(self._compiled.finditer(output))

    @contextlib.contextmanager
    def _deadline(self, output: str) -> Iterator[None]:
        """Only a signal stops a match, and only the main thread, where commands run, gets one."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        seconds = limits.MATCH_SECONDS + len(output) / 1e6

        def reject(*_: object) -> None:
            fault = f"matching {quoted(self.pattern)} took over {seconds:.3g} s"
            raise Rejected("implausible", f"{fault}; repeat nothing that holds a repeat")

        handler = signal.signal(signal.SIGVTALRM, reject)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler)
