"""Runs and lookup files get published, so no text in them may name a user, a host or a home."""

import contextlib
import fnmatch
import functools
import getpass
import glob
import html.entities
import itertools
import os
import pwd
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tuner.core.config import Config, Value
from tuner.core.paths import shipped

Parameters = Mapping[str, Sequence[Value]]  # of a user's space

_CLUSTER = re.compile(r"(?<=--ray )\S+:\S+")  # another machine's name, which no list here holds
_STAND_INS = re.compile("~|USER|HOST")
# What may stand before an absolute path: an option such as -I, an escape, a colour, or no word.
_PATH_START = r"(?<![\w./-])-\w+|\\[nrt]|\[[0-9;]*m|(?<![\w.}~])"
_ABSOLUTE_PATH = re.compile(rf"(?:{_PATH_START})((?:/[\w.+@-]+)+)")
# An account or a machine of such a name is nobody in particular, and commands and spaces are full
# of these words. So they are hidden only in a path or an address.
_ORDINARY_NAME = re.compile(
    r".{1,2}|[0-9]+|root|user|admin|guest|nobody|local|localhost|host|runner|ubuntu|debian|test|dev"
    r"|app|main|build|check|run|bench|start|min|max|cpu|gpu|cuda|python|torch|default|lc0|llm"
)


def anonymous(text: str, paths_only: bool = False) -> str:
    """With `paths_only`, a name outside a path or an address is kept, as an ordinary word."""
    text = text.replace(f"{shipped('kernels').parent}/kernels/", "kernels/")
    text = _CLUSTER.sub("ADDRESS", text)
    for home in sorted(_homes(text), key=len, reverse=True):
        text = _home_pattern(home).sub(r"\1~", text)
    for name, stand_in in _names():
        if name in text:
            is_word = paths_only or bool(_ORDINARY_NAME.fullmatch(name))
            text = _without_name(text, name, stand_in, is_word)
    return text


def hidden(config: Mapping[str, Value], parameters: Parameters) -> Config:
    """The config as a file may hold it. Two values of one parameter never get the same text."""

    def stored(name: str, value: Value) -> Value:
        if not isinstance(value, str) or (text := anonymous(value)) == value:
            return value
        return _stand_ins(parameters.get(name, ())).get(value, text)

    return Config({name: stored(name, value) for name, value in config.items()})


def restored(config: Mapping[str, Value], parameters: Parameters) -> Config:
    """The reverse of `hidden`. A text that stands for none of the listed values stays as it is."""

    def listed(name: str, text: Value) -> Value:
        values = parameters.get(name, ())
        if not isinstance(text, str) or text in values:
            return text
        ours = [value for value, stand_in in _stand_ins(values).items() if stand_in == text]
        # Under another account or on another machine, what was hidden is not known.
        pattern = _STAND_INS.sub("*", glob.escape(text))
        found = ours or fnmatch.filter((v for v in values if isinstance(v, str)), pattern)
        return found[0] if len(found) == 1 else text

    return Config({name: listed(name, value) for name, value in config.items()})


def _stand_ins(values: Sequence[Value]) -> dict[str, str]:
    taken, stand_ins = set(values), {}
    for value in values:
        if isinstance(value, str) and (text := anonymous(value)) != value:
            texts = itertools.chain([text], (f"{text} #{n}" for n in itertools.count(2)))
            stand_ins[value] = next(free for free in texts if free not in taken)
            taken.add(stand_ins[value])
    return stand_ins


def _without_name(text: str, name: str, stand_in: str, is_word: bool) -> str:
    # An escape or a colour may end in a letter, and is no part of the word after it.
    pattern = re.compile(rf"((?<![^\W_])|\\[nrt]|%2[Ff]|\[[0-9;]*m){re.escape(name)}(?![^\W_])")

    def unnamed(word: re.Match[str]) -> str:
        is_kept = is_word and "/" not in word[0] and "@" not in word[0]
        return word[0] if is_kept else pattern.sub(rf"\1{stand_in}", word[0])

    return re.sub(r"\S+" if is_word else "(?s).+", unnamed, text)


@functools.lru_cache(maxsize=64)
def _home_pattern(home: str) -> re.Pattern[str]:
    # A home such as /root is also the end of many a path that has nothing to do with it.
    start = _PATH_START if home.count("/") == 1 else ""
    spelt = "".join(f"(?:{'|'.join(_spellings(character))})" for character in home)
    return re.compile(rf"({start}){spelt}(?![\w-]|\.\w)")


def _spellings(character: str) -> Iterator[str]:
    """Patterns of the character as it is, and as JSON, TOML, a shell, HTML or a URL has it."""
    yield re.escape(character)
    if character.isascii() and character.isalnum():
        return
    code, raw = ord(character), os.fsencode(character)
    wide = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escape = r"\\{1,4}"  # text that was quoted twice has more backslashes
    yield escape + re.escape(character)
    yield "(?i:" + "".join(f"{escape}u{unit}" for unit in wide) + f"|{escape}u{code:08x})"
    for prefix in ("%", f"{escape}x"):
        yield "(?i:" + "".join(f"{prefix}{byte:02x}" for byte in raw) + ")"
    yield f"(?i:&#0*{code};|&#x0*{code:x};)"
    yield from (f"&{name}" for name, text in html.entities.html5.items() if text == character)
    if character == "'":
        yield from (re.escape(quoted) for quoted in ("'\"'\"'", "'\\''"))


def _homes(text: str) -> set[str]:
    """The home folder by its own paths, and by any link that leads there in the text."""
    given = (os.environ.get("HOME", ""), *(account.pw_dir for account in _account()))
    homes = {os.path.normpath(home) for home in given if os.path.isabs(home)}
    targets = {target for home in homes if (target := os.path.realpath(home)) != "/"}
    for path in set(_ABSOLUTE_PATH.findall(text)):
        steps = itertools.accumulate(path[1:].split("/"), "{}/{}".format, initial="")
        existing = itertools.takewhile(os.path.isdir, itertools.islice(steps, 1, None))
        homes.update(next(([s] for s in existing if os.path.realpath(s) in targets), ()))
    return {home for home in homes | targets if Path(home).name}


def _names() -> list[tuple[str, str]]:
    """The longest first, since one may be a part of another."""
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    names |= {account.pw_name: "USER" for account in _account()}
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    known = (pair for pair in names.items() if pair[0] not in ("", "tuner"))
    return sorted(known, key=lambda pair: -len(pair[0]))


@functools.cache
def _account() -> list[pwd.struct_passwd]:
    """Empty in a container whose user has no name."""
    with contextlib.suppress(KeyError):
        return [pwd.getpwuid(os.getuid())]
    return []
