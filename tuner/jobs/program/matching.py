"""Matches a user's pattern under a deadline, since one such as `(a+)+b` may backtrack for years.

Only a process can be stopped in the middle of a match. That process runs this file as a script,
which therefore imports only the standard library.
"""

import collections
import marshal
import re
import signal
import subprocess
import sys


def last_match(pattern: re.Pattern[str], text: str, seconds: float) -> str | None:
    """The first group of the last match, which is empty if it has none, or None for no match.

    Raises TimeoutError after so many seconds of processor time.
    """
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-W", "ignore", __file__],
        input=marshal.dumps((pattern.pattern, pattern.flags, text, seconds)),
        capture_output=True,
    )
    if done.returncode == -signal.SIGPROF:
        raise TimeoutError(f"the pattern '{pattern.pattern}' took over {seconds:.3g} s to match")
    if done.returncode:
        raise ChildProcessError(f"matching '{pattern.pattern}' ended with status {done.returncode}")
    return marshal.loads(done.stdout)


def _main() -> None:
    source, flags, text, seconds = marshal.loads(sys.stdin.buffer.read())
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # it ends this process, even with the tuner gone
    pattern = re.compile(source, flags)
    last = collections.deque(pattern.finditer(text), maxlen=1)
    found = (last[0].groups("") or [""])[0] if last else None
    sys.stdout.buffer.write(marshal.dumps(found))


if __name__ == "__main__":
    _main()
