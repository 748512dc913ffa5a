"""Errors that are shown to users as one message, without a traceback."""

import difflib
from collections.abc import Callable, Iterable

Warn = Callable[[str], None]  # shows the user a message, after which the work goes on

_LONGEST_QUOTE = 200
_MOST_CHOICES = 50


class TunerError(Exception):
    """The work failed. Commands exit with status 1."""


class UsageError(TunerError, ValueError):
    """An argument or an input file is wrong. Commands exit with status 2."""


def quoted(value: object) -> str:
    """Its `repr`, with the middle cut out if it is too long for a message."""
    text, half = repr(value), _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the likely spelling."""
    # Comparing two names takes time that grows with the product of their lengths.
    known = [choice[:_LONGEST_QUOTE] for choice in known]
    close = difflib.get_close_matches(name[:_LONGEST_QUOTE], known, n=1, cutoff=0.65)
    choices = ", ".join(known[:_MOST_CHOICES]) + ", ..." * (len(known) > _MOST_CHOICES)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {choices}"
    return UsageError(f"unknown {what} {quoted(name)}; {hint}")
