"""An object in a disposable process, which dies with its parent and takes its own children along.

`python -m tuner.jit.child` is the other end. It never imports the application's `__main__`.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tuner.core.errors import TunerError


class ChildDied(TunerError):
    """The process ended in the middle of a call."""


class ChildTimeout(ChildDied):
    """A call outlasted its deadline, and the process was killed."""


class Child:
    """Runs `factory(*arguments)` in a new process; `call` runs the result's methods there."""

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the child
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(lifeline)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(p or "." for p in sys.path)},
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,  # a group to kill as one, and out of Ctrl-C's reach
        )
        self._killed = self._answered = False
        theirs.close()
        os.close(lifeline)
        self._connection = Connection(ours.detach())
        self._connection.send((factory, arguments))

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """Returns or raises what the method does. After ChildDied this object is spent."""
        printed = os.fstat(self._output.fileno()).st_size if self._answered else 0
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout_s):
                self.kill()
                raise ChildTimeout(f"gave no answer in {timeout_s:.0f} s")
            returned, outcome = self._connection.recv()
        except (EOFError, OSError):
            raise ChildDied(self._last_words(printed)) from None
        self._answered = True
        if not returned:
            raise outcome
        return outcome

    def kill(self) -> None:
        """Safe from any thread; a call in progress raises ChildDied."""
        # Also after a crash, for its helpers. Until then the watcher holds the group's number.
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        if not self._connection.closed:
            self._connection.close()
            self._output.close()
            os.close(self._lifeline)

    def _last_words(self, start: int) -> str:
        """How it ended, and the last line that it printed during the fatal call."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.returncode
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._output.seek(start)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"died ({cause})", *lines[-1:]])


def _serve(descriptor: int, lifeline: int) -> None:
    # A watcher of its own, because a hung kernel may never let this process run Python again.
    # The pipe closes when the parent ends, however it ends.
    if os.fork() == 0:
        os.close(descriptor)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    factory, factory_arguments = connection.recv()
    target = failure = None
    try:
        target = factory(*factory_arguments)
    except Exception as error:
        failure = error
    while True:
        method, arguments = connection.recv()
        try:
            if failure:
                raise failure
            connection.send((True, getattr(target, method)(*arguments)))
        except Exception as error:
            connection.send((False, _portable(error)))


def _portable(error: Exception) -> Exception:
    """The error in a form that the parent can load without importing PyTorch."""
    if type(error).__module__.partition(".")[0] in ("tuner", "builtins"):
        with contextlib.suppress(Exception):
            portable = pickle.loads(pickle.dumps(error))
            portable.add_note("".join(traceback.format_exception(error)))
            return portable
    return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
