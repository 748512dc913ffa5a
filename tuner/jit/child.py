"""An object in a disposable process, which dies with its parent and takes its own children along.

The script `child_main.py` is the other end. It never imports the application's `__main__`.
"""

import contextlib
import inspect
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from tuner.core import forks
from tuner.core.errors import TunerError
from tuner.core.interpreter import python_command
from tuner.core.process import Process, socket_pair

_MAIN = Path(__file__).with_name("child_main.py").absolute()
_DYING_S = 5.0
_LAST_WORDS_BYTES = 4096


class ChildDied(TunerError):
    """The process ended in the middle of a call."""

    signal_number: int | None = None  # what it died of


class ChildTimeout(ChildDied):
    """A call outlasted its deadline, and the process was killed."""


class Child:
    """Runs `factory(*arguments)` in a new process; `call` runs the result's methods there."""

    def __init__(
        self, factory: Callable[..., object], *arguments: object, own_temporary_folder: bool = False
    ) -> None:
        """Whatever compiles needs `own_temporary_folder`: a killed compiler removes no files."""
        imports = (*_search_path(), _module_folders())
        introduction = pickle.dumps(imports) + pickle.dumps((factory, arguments))
        with forks.delayed(), contextlib.ExitStack() as stack:
            self._socket, theirs = socket_pair()
            stack.enter_context(self._socket)
            with theirs:
                self._process = Process(
                    [*python_command(), str(_MAIN), str(theirs.fileno())],
                    descriptors=[theirs.fileno()],
                    own_temporary_folder=own_temporary_folder,
                )
            stack.pop_all()
        self._answers = self._socket.makefile("rb")
        self._answered = False
        with contextlib.suppress(ConnectionError):  # the first call tells why it died
            self._socket.sendall(introduction, socket.MSG_NOSIGNAL)

    def call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """Returns or raises what the method does. After ChildDied no further call works."""
        if self._process.is_inherited:
            raise ChildDied("belongs to the process that this one was forked from")
        printed = self._process.output_bytes if self._answered else 0
        try:
            self._socket.settimeout(timeout_s)
            self._socket.sendall(pickle.dumps((method, arguments)), socket.MSG_NOSIGNAL)
            returned, outcome = pickle.load(self._answers)
        except TimeoutError:
            self.kill()
            raise ChildTimeout(f"gave no answer in {timeout_s:.0f} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(printed) from None
        self._answered = True
        if not returned:
            raise outcome
        return outcome

    def kill(self, wait: bool = True) -> None:
        """Safe from any thread; a call in progress raises ChildDied."""
        self._process.kill(wait)

    def close(self) -> None:
        self._process.close()
        # In a fork, the reader's lock may be held by a thread that was left behind.
        if not self._process.is_inherited:
            self._answers.close()
            self._socket.close()

    def _death(self, start: int) -> ChildDied:
        """Says how it ended, and the last line that it printed during the fatal call."""
        process = self._process
        ending = process.wait(_DYING_S)
        process.kill()
        if isinstance(ending, str):
            return ChildDied(f"could not start ({ending})")
        status = -signal.SIGKILL if ending is None else ending
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        start = max(start, process.output_bytes - _LAST_WORDS_BYTES)
        lines = process.output(start, _LAST_WORDS_BYTES).strip().splitlines()
        death = ChildDied(": ".join([f"died ({cause})", *lines[-1:]]))
        death.signal_number = -status if status < 0 else None
        return death


def _search_path() -> tuple[list[str], list[str]]:
    """`sys.path` as imports read it: the libraries' folders, and the application's own."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    own = ["", "."]
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        own += [str(Path(script).resolve().parent)] if script else []
        own.append(str(Path.cwd()))
    # A relative entry stands for the folder that it named when it was first searched.
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    folders = [getattr(sys.path_importer_cache.get(entry), "path", entry) for entry in entries]
    return [f for f in folders if f not in own], [f for f in folders if f in own]


def _module_folders() -> dict[str, str]:
    """Where each package that is imported came from, which `sys.path` may no longer say."""
    folders = {}
    for name, module in sys.modules.copy().items():
        if "." in name or name in sys.stdlib_module_names:
            continue
        spec = inspect.getattr_static(module, "__spec__", None)  # a lazy module stays unloaded
        if isinstance(spec, ModuleSpec) and spec.has_location and spec.origin:
            folder = Path(spec.origin).parent
            folders[name] = str(folder.parent if spec.submodule_search_locations else folder)
    return folders
