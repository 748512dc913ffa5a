"""A script that runs one command, and kills all that it started once standard input closes.

The tuner holds that pipe, so it closes at a timeout and when the tuner ends, however it ends.
Standard error goes to the command, and standard output tells the tuner how the command ended.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    # Orphans come to us, so that none escapes by leaving its process group, as ninja's jobs do.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    words, environment = json.loads(sys.stdin.readline())
    try:
        process = subprocess.Popen(
            words, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
    except (OSError, ValueError) as error:
        print(json.dumps(getattr(error, "strerror", str(error))))
        return
    ended, ending = os.pipe()

    def wait() -> None:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        os.close(ending)

    waiter = threading.Thread(target=wait)
    waiter.start()
    ready, _, _ = select.select([sys.stdin, ended], [], [])
    # After a normal end too: what is left in the background would disturb the next measurement.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    waiter.join()
    if ended in ready:
        print(process.wait())
    else:
        _kill_descendants()


def _kill_descendants() -> None:
    """A generation at a time, since each one's orphans become our children."""
    with contextlib.suppress(PermissionError):
        while children := _children():
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.name))
    return children


if __name__ == "__main__":
    main()
