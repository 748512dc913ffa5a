"""Users' text: files as editors and spreadsheets save them, and names that are safe to show."""

import os
import stat
from pathlib import Path

import charset_normalizer

from tuner.core import limits
from tuner.core.errors import UsageError

_CHUNK_BYTES = 2**20


def expanded(path: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises where that is unknown."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path, limit: limits.Limit = limits.FILE_BYTES) -> str:
    """The file's text, with no byte-order mark and with every line ending in a line feed."""
    match = charset_normalizer.from_bytes(
        read_bytes(path, limit),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        # With no sample to judge, it takes the first encoding in which every byte is valid. Judged
        # by its looks, UTF-8 that is full of symbols would be read as cp1252, or not at all.
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,  # words such as `coding: cp1252` in the file decide nothing
    ).best()
    if match is None or "\0" in (text := str(match)):
        mend = "save it as UTF-8 text (a workload as CSV)"
        raise UsageError(f"{printable(str(path))} is not a text file; {mend}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, limit: limits.Limit) -> bytes:
    """All that a file or a pipe holds. It reads little more than the limit of an endless one."""
    name = printable(str(path))
    chunks: list[bytes] = []
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) and not file.isatty():
                raise UsageError(f"cannot read {name}: it is a device, not a file")
            limit.check(status.st_size, name)
            while chunk := file.read(_CHUNK_BYTES):
                limit.check(len(chunks) * _CHUNK_BYTES + len(chunk), name)
                chunks.append(chunk)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    return b"".join(chunks)


def printable(text: str) -> str:
    """One line with its control characters spelt out, so that it gives a terminal no command."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
