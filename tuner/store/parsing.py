"""JSON that a stranger may have written: files that do not block, and values that do no harm."""

import itertools
import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tuner.core.errors import UsageError

MAX_NESTING = 100  # our own files reach 5
# Ratios and squares of such figures stay finite.
SMALLEST_FIGURE, LARGEST_FIGURE = 1e-30, 1e30

_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


def require_file(path: Path) -> None:
    """Raises UsageError for a pipe or a device, since reading one may never end."""
    try:
        is_special = path.exists() and not path.is_file()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if is_special:
        raise UsageError(f"cannot read {path}: it is not a regular file; move it away")


def parse_json(text: str) -> Any:
    """Raises ValueError, also for NaN and a repeated name, which Python's parser would take."""
    if _is_too_deep(text):
        raise ValueError(f"it nests over the limit of {MAX_NESTING} levels")
    try:
        return _DECODER.decode(text)
    except MemoryError:
        raise ValueError("it does not fit in memory") from None


def _is_too_deep(text: str) -> bool:
    """The parser recurses, and on a thread with a small stack that ends the process."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    outside_strings = text.replace("\\\\", "").replace('\\"', "").split('"')[::2]
    brackets = re.sub(r"[^][{}]+", "", "".join(outside_strings))
    depths = itertools.accumulate(map(_STEPS.__getitem__, brackets))
    # The parser stops where the outermost value ends.
    return any(depth > MAX_NESTING for depth in itertools.takewhile((0).__lt__, depths))


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:40]} is not a finite number")
    return value


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) < len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"{name!r} is given twice in one object")
    return plain


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, object_pairs_hook=_table)
