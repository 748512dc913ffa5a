"""Errors that are shown to users as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class TunerError(Exception):
    """The work failed. Commands exit with status 1."""


class UsageError(TunerError, ValueError):
    """An argument or an input file is wrong. Commands exit with status 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the likely spelling."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.65)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return UsageError(f"unknown {what} {name!r}; {hint}")
