"""Users' text: files as editors and spreadsheets save them, and names that are safe to show."""

import codecs
from pathlib import Path

from tuner.core.errors import UsageError


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with every line ending in a line feed."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file; save it as plain text (a workload as CSV)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """One line with its control characters spelt out, so that it gives a terminal no command."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
