"""TOML from a stranger, read in bounded time and memory."""

import re
import tomllib
from typing import Any

from tuner.core import limits
from tuner.core.errors import UsageError, quoted

# The parser needs memory that grows with the square of a dotted key's length, so such a key must
# be found before it runs.
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{limits.NESTING.most}}}")
_TOO_LARGE = 10**limits.DIGITS.most


def parse_toml(text: str) -> dict[str, Any]:
    """Raises UsageError for a mistake, and for nesting, a number or a string past its limit."""
    if key := _DEEP_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise limits.NESTING.error(f"the key in line {line}")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise limits.NESTING.error("a list or table") from None
    except ValueError:  # Python converts no more than some thousands of digits
        raise limits.DIGITS.error("a number") from None
    for name, value in table.items():
        _check(value, quoted(name), depth=1)
    return table


def _check(value: object, key: str, depth: int) -> None:
    limits.NESTING.check(depth, key)
    if isinstance(value, dict):
        for name, item in value.items():
            _check(item, quoted(name), depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check(item, key, depth + 1)
    elif isinstance(value, str):
        limits.STRING_LENGTH.check(len(value), f"a string in {key}")
    elif isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise limits.DIGITS.error(f"a number in {key}")
