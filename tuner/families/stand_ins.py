"""A problem like an awkward one, for a user's kernel that refuses the original."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tuner.core.errors import UsageError
from tuner.core.problem import HEAD_DIMS, SIZES, Problem, round_up

_MOST_SCORES = 2**27  # of a problem that is still quick to check
_TILES = (1, 8, 16, 32, 48, 64, 96, 128, 192, *(2**n for n in range(8, 18)))

_Changes = dict[str, Any]


def stand_in(
    awkward: Problem, served: Problem, is_served: Callable[[Problem], bool]
) -> Problem | None:
    """Starts from a problem that is `served`, and moves towards the awkward one while it stays so.

    Returns None if what it reaches is too large to check.
    """
    if is_served(awkward):
        return awkward
    reached: _Changes = {name: getattr(awkward, name) for name in HEAD_DIMS}

    def allows(changes: _Changes) -> bool:
        with contextlib.suppress(UsageError):  # such as kv_heads that does not divide heads
            return is_served(replace(served, **reached | changes))
        return False

    for _ in range(2):  # one rule may tie several fields, so a later move can allow an earlier one
        for alternatives in _moves(awkward, served):
            reached.update(next((changes for changes in alternatives if allows(changes)), {}))
    found = replace(served, **reached)
    is_small = found.batch * found.heads * found.q_len * found.kv_len <= _MOST_SCORES
    return found if is_small and is_served(found) else None


def _moves(awkward: Problem, served: Problem) -> Iterator[list[_Changes]]:
    """For each field, or pair of fields that go together, the values to try, the best first."""
    q_lens = [*_rounded_up(awkward.q_len), served.q_len, 1]
    kv_lens = [*_rounded_up(awkward.kv_len), served.kv_len]
    lengths = [*itertools.product(q_lens, kv_lens), *zip(kv_lens, kv_lens, strict=True)]
    # Above all it keeps its several blocks of keys, in which most faults show.
    lengths.sort(key=lambda pair: (pair[0] < awkward.q_len, pair[1] < awkward.kv_len, sum(pair)))
    yield [{"q_len": q_len, "kv_len": kv_len} for q_len, kv_len in lengths]

    groups = (awkward.heads // awkward.kv_heads, served.heads // served.kv_heads, 1)
    counts = itertools.product(groups, (awkward.kv_heads, 8, 1))
    yield [{"heads": group * kv_heads, "kv_heads": kv_heads} for group, kv_heads in counts]
    yield [{"batch": batch} for batch in (*_rounded_up(awkward.batch)[:2], 2, 1)]
    yield [{"causal": awkward.causal, "align": awkward.align}]
    for name, value in vars(awkward).items():
        if name not in SIZES:
            yield [{name: value}]


def _rounded_up(size: int) -> list[int]:
    return sorted({round_up(size, tile) for tile in _TILES})
