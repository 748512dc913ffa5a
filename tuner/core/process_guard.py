"""A script that runs one command, and kills all that it started when its parent asks or ends.

Standard input is a socket to the parent. The order arrives there, the end of input asks for the
kill, and the answer says how the command ended. Standard output and error go to the command.
Every child's start waits for this script's, so it imports little.
"""

import contextlib
import ctypes
import marshal
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TICK_S = 0.25


def main() -> None:
    parent = os.getppid()
    # Orphans come to us, so that none escapes by leaving its process group, as ninja's jobs do.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    terminated = threading.Event()
    _reset_signals()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    words, environment, descriptors, own_temporary_folder = marshal.load(sys.stdin.buffer)

    def is_wanted() -> bool:
        # A fork of the parent keeps the socket open, so its closing is not enough to go by.
        return os.getppid() == parent and not terminated.is_set()

    with contextlib.ExitStack() as stack:
        if own_temporary_folder:
            environment |= stack.enter_context(_temporary_folder())
            stack.callback(_kill_descendants)  # none may be writing there while it is removed
        answer = _run(words, environment, descriptors, is_wanted)
    os.write(0, marshal.dumps(answer))
    os._exit(0)  # the parent is waiting, and nothing is left to clean up


def _reset_signals() -> None:
    """The signals that the application ignores or blocks are inherited, even through exec."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _temporary_folder() -> Iterator[dict[str, str]]:
    """Yields the variable that names it, or nothing if there is nowhere to make one."""
    import tempfile

    for parent in (None, "/dev/shm"):  # a read-only container still has the second
        try:
            folder = tempfile.TemporaryDirectory("", "attention-tuner-", parent, True)
        except OSError:
            continue
        with folder:
            yield {"TMPDIR": folder.name}
        return
    yield {}


def _run(
    words: list[str],
    environment: dict[str, str],
    descriptors: list[int],
    is_wanted: Callable[[], bool],
) -> int | str:
    """The exit status, minus the fatal signal, or why the command did not start."""
    try:
        process = subprocess.Popen(
            words,
            env=environment,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", str(error))
    for descriptor in descriptors:
        os.close(descriptor)
    ended, ending = os.pipe()

    def wait() -> None:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        os.close(ending)

    waiter = threading.Thread(target=wait)
    waiter.start()
    ready: list[int] = []
    while not ready and is_wanted():
        ready, _, _ = select.select([0, ended], [], [], _TICK_S)
    # After a normal end too: what is left in the background would disturb the next measurement.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    waiter.join()
    status = process.wait()
    if ended not in ready:
        _kill_descendants()
    return status


def _die_with_parent() -> None:
    """This script may itself be killed outright, as when Ray ends a worker's children."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _kill_descendants() -> None:
    """A generation at a time, since each one's orphans become our children."""
    with contextlib.suppress(PermissionError, ChildProcessError):
        os.waitpid(-1, os.WNOHANG)  # raises if there are none, which saves reading all of /proc
        while children := _children():
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)


def _children() -> list[int]:
    from pathlib import Path

    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.name))
    return children


if __name__ == "__main__":
    main()
