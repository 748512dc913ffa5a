"""Runs and lookup files get published, so no text in them may name a user, a host or a home."""

import contextlib
import fnmatch
import functools
import getpass
import glob
import itertools
import json
import os
import pwd
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from tuner.core.config import Config, Value
from tuner.core.paths import shipped

_CLUSTER = re.compile(r"(?<=--ray )\S+:\S+")  # another machine's name, which no list here holds
_LONGEST_HOME = 512
_STAND_IN = re.compile("~|USER|HOST")
# These end in a letter, and yet a word begins after them: an escape, a URL's slash and a colour.
_CODE = r"\\[nrt]|%2F|\[[0-9;]*m"


def anonymous(text: str, paths_only: bool = False) -> str:
    """With `paths_only`, a name outside a path or an address is kept, as an ordinary word."""
    text = text.replace(_kernels_folder(), "kernels/")
    text = _CLUSTER.sub("ADDRESS", text)
    for pattern in _home_patterns(os.environ.get("HOME", "")):
        text = pattern.sub(r"\1~", text)
    if any(name in text for name, _ in _names()):
        text = re.sub(r"\S+", lambda found: _unnamed(found[0], paths_only), text)
    return text


def excerpt(text: str, length: int, from_end: bool = False) -> str:
    """At most `length` characters, made anonymous first: half a home path would go unnoticed."""
    reach = length + 8 * _LONGEST_HOME  # the text may be huge
    part = anonymous(text[-reach:] if from_end else text[:reach])
    if len(text) > reach:
        part = part[_LONGEST_HOME:] if from_end else part[:-_LONGEST_HOME]
    return part[-length:] if from_end else part[:length]


class Aliases:
    """What files hold in place of those values of a user's space that are private paths."""

    def __init__(self, parameters: Mapping[str, Sequence[Value]]) -> None:
        self._texts = {name: _distinct_texts(values) for name, values in parameters.items()}
        self._values = {
            name: {text: value for value, text in texts.items()}
            for name, texts in self._texts.items()
        }

    def hidden(self, config: Mapping[str, Value]) -> Config:
        return Config({name: self._texts.get(name, {}).get(v, v) for name, v in config.items()})

    def restored(self, config: Mapping[str, Value]) -> Config:
        """The reverse of `hidden`. A text that stands for no one value stays as it is."""
        return Config({name: self._value(name, text) for name, text in config.items()})

    def _value(self, name: str, text: Value) -> Value:
        values = self._texts.get(name, {})
        if not isinstance(text, str) or text in values or not _STAND_IN.search(text):
            return text
        if text in self._values.get(name, ()):
            return self._values[name][text]
        # Under another account or on another machine, what was hidden is not known.
        found = fnmatch.filter(map(str, values), _STAND_IN.sub("*", glob.escape(text)))
        return found[0] if len(found) == 1 else text


def _distinct_texts(values: Sequence[Value]) -> dict[Value, Value]:
    """For each string its anonymous text, numbered if another value has that text already."""
    taken = set(values)
    texts: dict[Value, Value] = {}
    for value in (value for value in values if isinstance(value, str)):
        if (text := anonymous(value, paths_only=True)) != value:
            choices = itertools.chain([text], (f"{text} #{n}" for n in itertools.count(2)))
            taken.add(text := next(free for free in choices if free not in taken))
        texts[value] = text
    return texts


def _unnamed(word: str, paths_only: bool) -> str:
    if "/" in word or "@" in word or not paths_only:
        for name, stand_in in _names():
            pattern = rf"({_CODE}|(?<![A-Za-z0-9])){re.escape(name)}(?![A-Za-z0-9])"
            word = re.sub(pattern, rf"\1{stand_in}", word)
    return word


@functools.cache
def _kernels_folder() -> str:
    return f"{shipped('kernels')}/"


@functools.cache
def _home_patterns(variable: str) -> list[re.Pattern[str]]:
    """For $HOME and the account's own home, with and without links, the longest first."""
    given = [variable]
    with contextlib.suppress(KeyError):  # a container's user may have no account
        given.append(pwd.getpwuid(os.getuid()).pw_dir)
    homes = [Path(home) for home in given if home.startswith("/")]
    homes += [Path(os.path.realpath(home)) for home in homes]
    named = {str(home) for home in homes if home.name}
    return [_home_pattern(home) for home in sorted(named, key=len, reverse=True)]


def _home_pattern(home: str) -> re.Pattern[str]:
    """It matches the path as it is, and as JSON, a shell or a URL spells it."""
    escaped, raw = json.dumps(home)[1:-1], os.fsencode(home)
    spellings = {home, escaped, escaped.replace("/", r"\/"), quote(raw), quote(raw, safe="")}
    spellings |= {home.replace("'", "'\"'\"'"), re.sub(r"([ '()])", r"\\\1", home)}
    # A home such as /root is also the end of many a path that has nothing to do with it.
    start = rf"{_CODE}|(?<![\w./-])-\w+|(?<![\w.~])" if home.count("/") == 1 else ""
    return re.compile(rf"({start})(?:{'|'.join(map(re.escape, spellings))})(?![\w-]|\.\w)")


@functools.cache
def _names() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "HOST"), (host.partition(".")[0], "HOST")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append((getpass.getuser(), "USER"))
    return [(name, stand_in) for name, stand_in in names if name and name != "tuner"]
