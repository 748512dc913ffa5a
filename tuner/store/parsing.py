"""JSON that a stranger may have written: files that do not block, and values that do no harm."""

import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tuner.core import limits
from tuner.core.errors import UsageError, quoted

_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NO_STRUCTURE = bytes(set(range(256)) - {*_STEPS, ord('"')})


def require_file(path: Path) -> None:
    """Raises UsageError for a pipe or a device, since reading one may never end."""
    try:
        is_special = path.exists() and not path.is_file()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if is_special:
        what = "a folder" if path.is_dir() else "not a regular file; move it away"
        raise UsageError(f"cannot read {path}: it is {what}")


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN and a repeated name, which Python's parser would take."""
    try:
        _check_nesting(text)
        return _DECODER.decode(text)
    except MemoryError:
        raise ValueError("it does not fit in memory") from None


def _check_nesting(text: str) -> None:
    """The parser recurses, and on a thread with a small stack that ends the process."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NO_STRUCTURE).replace(b'""', b"")
    depths = itertools.accumulate(map(_STEPS.__getitem__, re.sub(b'"[^"]*"?', b"", marks)))
    limits.JSON_NESTING.check(max(depths, default=0), "it")


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number")
    return value


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) < len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"{quoted(name)} is given twice in one object")
    return plain


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, object_pairs_hook=_table)
