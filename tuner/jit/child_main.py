"""The script that a `Child` runs. It starts with nothing but the standard library."""

import contextlib
import pickle
import socket
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _ParentsModules:
    """A finder that takes each package from the folder that the parent took it from."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def main(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    connection.settimeout(None)
    requests = connection.makefile("rb")
    _import_like_the_parent(*pickle.load(requests))
    factory, factory_arguments = pickle.load(requests)
    target = failure = None
    try:
        target = factory(*factory_arguments)
    except Exception as error:
        failure = error
    while True:
        method, arguments = pickle.load(requests)
        try:
            if failure:
                raise failure
            answer = pickle.dumps((True, getattr(target, method)(*arguments)))
        except Exception as error:
            answer = pickle.dumps((False, _portable(error)))
        connection.sendall(answer)


def _import_like_the_parent(libraries: list[str], own: list[str], folders: dict[str, str]) -> None:
    """But the application's own folders come last, so that no file there shadows a module."""
    library = Path(traceback.__file__).parent
    standard = [entry for entry in sys.path if Path(entry) in (library, library / "lib-dynload")]
    sys.path[:] = dict.fromkeys([*standard, *libraries, *sys.path, *own])
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ParentsModules(folders))


def _portable(error: Exception) -> Exception:
    """The error in a form that the parent can load without importing PyTorch."""
    if type(error).__module__.partition(".")[0] in ("tuner", "builtins"):
        with contextlib.suppress(Exception):
            portable = pickle.loads(pickle.dumps(error))
            portable.add_note("".join(traceback.format_exception(error)))
            return portable
    return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
