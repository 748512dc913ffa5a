"""Standard output and error as commands see them: no control character gets through.

Names and messages come from strangers' files, in which an escape sequence could retitle a window,
hide a line or write to the clipboard.
"""

import contextlib
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

from tuner.core.text import printable


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


@contextlib.contextmanager
def escaping() -> Iterator[None]:
    """Inside it, whatever prints to `sys.stdout` or `sys.stderr` prints only lines of text."""
    with (
        contextlib.redirect_stdout(_escaping(sys.stdout)),
        contextlib.redirect_stderr(_escaping(sys.stderr)),
    ):
        yield


def unescaped(stream: TextIO) -> TextIO:
    """For a writer that sends control sequences of its own, and escapes its text itself."""
    return stream.inner if isinstance(stream, _Escaping) else stream


def _escaping(stream: TextIO | None) -> TextIO:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a name with accents, in an ASCII locale
    return cast(TextIO, _Escaping(stream or io.StringIO()))  # a closed stream is None


class _Escaping:
    encoding = "utf-8"  # it takes any text, and click would go round a stream that said ASCII

    def __init__(self, inner: TextIO) -> None:
        self.inner = inner

    def write(self, text: str) -> int:
        self.inner.write(printable_lines(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
