"""Problems like an awkward one that meet a user's rules, for a kernel that refuses the original."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.core.expression import Expression
from tuner.core.problem import CHOICES, MAX_SIZE, SIZES, Problem, round_up
from tuner.core.space import Space

_MOST_SCORES = 2**27
_MOST_TRIES = 20_000
_MOST_STEPS = 10_000_000  # rules that name many sizes and numbers may reject billions of tries
_TILES = (8, 64, 128, 256)
_OPTIONS = {
    "causal": (False, True),
    "align": CHOICES["align"],
    "mask_shape": ("bhqk", "b11k", "1hqk", "11qk", "b1qk"),
    "window_left": (None, 70, 0),
    "window_right": (None, 9, 0),
}


def stand_ins(
    problem: Problem, rules: Sequence[Expression], known: Mapping[str, Any]
) -> Iterator[Problem]:
    """Small problems of the same variant, those with the fewest changes first."""
    values = {field.name: _values(problem, field.name, rules, known) for field in fields(Problem)}
    values = {name: listed for name, listed in values.items() if len(listed) > 1}
    lenient = tuple(_Lenient(rule.text, rule.names) for rule in rules)
    space = Space(Path(), "", values, lenient, (), {})
    found = itertools.islice(space.configs(known, _MOST_STEPS), _MOST_TRIES)
    places = {name: {value: at for at, value in enumerate(values[name])} for name in values}

    def distance(changes: Config) -> tuple[int, int]:
        steps = [places[name][value] for name, value in changes.items()]
        return sum(map(bool, steps)), sum(steps)

    for changes in sorted(found, key=distance):
        with contextlib.suppress(UsageError):  # such as kv_heads that does not divide heads
            other = replace(problem, **changes)
            if other.batch * other.heads * other.q_len * other.kv_len <= _MOST_SCORES:
                yield other


class _Lenient(Expression):
    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return super().__call__(values)
        except UsageError:  # such as a window of None in a comparison
            return False


def _values(
    problem: Problem, name: str, rules: Sequence[Expression], known: Mapping[str, Any]
) -> tuple[Any, ...]:
    """A field's own value, and then others that the rules about it may want."""
    own, about = getattr(problem, name), [rule for rule in rules if name in rule.names]
    marks = [number for rule in about for number in _numbers(rule, known) if number > 0]
    whole = [int(number) for number in marks if number >= 1]
    others: list[Any] = []
    if name in SIZES and about:
        # Rounded up, it keeps its several tiles; moved past a bound, it keeps its ragged end.
        others = [*(round_up(own, n) for n in whole), *(own + n for n in whole)]
        others += [*whole, *(max(n - 1, 1) for n in whole)]
        partners = ("q_len", "kv_len") if name.endswith("_len") else ("heads", "kv_heads")
        others += [getattr(problem, partner) for partner in partners]
        others += [round_up(size, n) for size in others[-2:] for n in (*whole, *_TILES)] + [1]
    elif name == "kv_heads":
        others = [1]  # divides whatever heads becomes
    elif name == "heads" and any("kv_heads" in rule.names for rule in rules):
        others = [n for rule in rules if "kv_heads" in rule.names for n in _numbers(rule, known)]
        others = [n for n in others if type(n) is int]
    elif name == "softcap" and own:
        others = marks
    elif name in _OPTIONS and about:
        others = [*_OPTIONS[name], *(whole if name.startswith("window") else ())]
    return tuple(dict.fromkeys([own, *others]))


def _numbers(rule: Expression, known: Mapping[str, Any]) -> list[float]:
    values: list[Any] = [*rule.constants, *(known[n] for n in rule.names if n not in SIZES)]
    return [value for value in values if type(value) in (int, float) and value <= MAX_SIZE]
