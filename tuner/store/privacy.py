"""Runs get published, so no text in them may name a user, a host or a home folder."""

import contextlib
import functools
import getpass
import re
import socket
from pathlib import Path

from tuner.core.paths import shipped

_CLUSTER = re.compile(r"(?<=--ray )\S+:\S+")  # another machine's name, which no list here holds


def anonymous(text: str, paths_only: bool = False) -> str:
    """With `paths_only`, a name outside a path or an address is kept, as an ordinary word."""
    text = text.replace(f"{shipped('kernels').parent}/kernels/", "kernels/")
    text = _CLUSTER.sub("ADDRESS", text)
    for home in _homes():
        text = re.sub(rf"(?<![\w.]){re.escape(home)}(?![\w.-])", "~", text)
    return re.sub(r"\S+", lambda found: _unnamed(found[0], paths_only), text)


def _unnamed(word: str, paths_only: bool) -> str:
    if "/" in word or "@" in word or not paths_only:
        for name, stand_in in _names():
            word = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", stand_in, word)
    return word


def _homes() -> list[str]:
    with contextlib.suppress(RuntimeError):
        return [str(home) for home in (Path.home(), Path.home().resolve()) if home.name]
    return []


@functools.cache
def _names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "HOST"), (host.partition(".")[0], "HOST")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append((getpass.getuser(), "USER"))
    return [(name, stand_in) for name, stand_in in names if name and name != "tuner"]
