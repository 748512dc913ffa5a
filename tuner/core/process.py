"""A command that ends with this process, and takes along every process that it started.

It relies on nothing that an application may have changed: not on the handling of signals, the
standard streams, a temporary folder or the sockets' default timeout.
"""

import contextlib
import fcntl
import marshal
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.core import forks
from tuner.core.interpreter import python_command
from tuner.core.memory_file import memory_file

_GUARD = Path(__file__).with_name("process_guard.py").absolute()
_KILL_S = 30.0  # a process that is stuck in a driver may never die
_ANSWER_BYTES = 4096


class Process:
    """Runs `words` under `process_guard.py`. Its standard output and error are kept together.

    Args:
        descriptors: those that it inherits, under the same numbers.
        own_temporary_folder: whether its TMPDIR is a new folder, removed however it ends.
    """

    def __init__(
        self,
        words: Sequence[str],
        *,
        folder: Path | None = None,
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        own_temporary_folder: bool = False,
    ) -> None:
        self._owner = os.getpid()
        self._ending: int | str | None = None
        with forks.delayed(), contextlib.ExitStack() as stack:
            self._output = _above_standard_streams(memory_file("attention-tuner-output"))
            stack.callback(os.close, self._output)
            self._socket, theirs = socket_pair()
            stack.enter_context(self._socket)
            with theirs:
                self._guard = subprocess.Popen(
                    [*python_command("-S"), _GUARD],
                    cwd=folder or _working_folder(),
                    pass_fds=descriptors,
                    stdin=theirs.fileno(),
                    stdout=self._output,
                    stderr=self._output,
                    start_new_session=True,  # out of Ctrl-C's reach, so that it can clean up
                )
            self._files = stack.pop_all()
        environment = {**os.environ, **(variables or {})}
        order = (list(words), environment, list(descriptors), own_temporary_folder)
        with contextlib.suppress(ConnectionError):  # `wait` tells of a guard that has died
            self._socket.sendall(marshal.dumps(order), socket.MSG_NOSIGNAL)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork of the process that started it, and so must leave it alone."""
        return os.getpid() != self._owner

    def wait(self, timeout_s: float) -> int | str | None:
        """The exit status, minus the fatal signal, or why it did not start. None while it runs."""
        if self._ending is None:
            self._socket.settimeout(timeout_s)
            try:
                # The answer is left in place for any other thread that waits.
                answer = self._socket.recv(_ANSWER_BYTES, socket.MSG_PEEK)
            except TimeoutError:
                return None
            except ConnectionError:
                answer = b""
            self._ending = marshal.loads(answer) if answer else -signal.SIGKILL
        return self._ending

    @property
    def output_bytes(self) -> int:
        return os.fstat(self._output).st_size

    def output(self, start: int, most_bytes: int) -> str:
        count = min(most_bytes, self.output_bytes - start)
        return os.pread(self._output, count, start).decode(errors="replace")

    def kill(self, wait: bool = True) -> None:
        """With `wait` it returns when all of its processes are gone. Safe from any thread."""
        if self._guard.returncode is None and not self.is_inherited:
            with contextlib.suppress(OSError):  # it is closed already
                self._socket.shutdown(socket.SHUT_WR)
            if wait and self.wait(_KILL_S) is not None:
                self._guard.wait()

    def close(self) -> None:
        self.kill()
        self._ending = -signal.SIGKILL if self._ending is None else self._ending
        self._files.close()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two blocking sockets. Call it inside `forks.delayed`, and hand one end on there too."""
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(end) for end in socket.socketpair()]
        ours, theirs = (socket.socket(fileno=_above_standard_streams(end.detach())) for end in pair)
    ours.settimeout(None)
    os.set_blocking(theirs.fileno(), True)
    return ours, theirs


def _above_standard_streams(descriptor: int) -> int:
    """Moves it, since a daemon that has closed its standard output may still print there."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)


def _working_folder() -> str | None:
    """None, to stay in this one, unless it has been deleted: PyTorch cannot be imported there."""
    try:
        Path.cwd()
    except OSError:
        return "/"
    return None
