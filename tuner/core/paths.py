"""Where things are: the data that ships with the package, and the user's folders."""

import contextlib
import functools
import os
import stat
import warnings
from pathlib import Path

_APPLICATION = "attention-tuner"
_PACKAGE = Path(__file__).resolve().parent.parent


def shipped(folder: str) -> Path:
    """`kernels`, `search_spaces` or `results`: inside the package, or else in the checkout."""
    data = _PACKAGE / "data"
    return (data if data.is_dir() else _PACKAGE.parent) / folder


def results_folder() -> Path:
    return _users_folder("TUNER_RESULTS", "user_data_path", "results")


def cache_folder() -> Path:
    return _users_folder("TUNER_CACHE", "user_cache_path", "cache")


def _users_folder(variable: str, usual: str, name: str) -> Path:
    import platformdirs  # slow to import, and of no use to a compiler child

    chosen = os.environ.get(variable)
    # A container's user may have no home folder, or another user's, which it may not enter.
    with contextlib.suppress(RuntimeError, OSError):
        if chosen:
            return _anchored(Path(chosen).expanduser())
        folder: Path = getattr(platformdirs, usual)(_APPLICATION)
        if folder.is_absolute():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                folder.stat()
            return folder
    folder = _stand_in_home() / name
    if chosen:
        message = f"attention-tuner: {variable}={chosen!r} leads nowhere, so {folder} is used"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return folder


@functools.cache
def _anchored(folder: Path) -> Path:
    """A relative folder stays where it first was, though the application changes its own."""
    return folder.absolute()


def _stand_in_home() -> Path:
    """A temporary folder that only this user can write, or else a path that holds nothing."""
    import tempfile

    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"{_APPLICATION}-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        # Code is loaded from the cache, so a folder that another user has laid ready will not do.
        if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return folder
    return Path(os.devnull)
