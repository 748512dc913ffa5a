"""Gathers the many sizes that a server's calls take into a few buckets."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from tuner.core.problem import Problem
from tuner.core.workload import Row

# A kind of call with more of either takes whatever size its data has.
_MAX_FIXED_LENGTHS = 16
_MAX_FIXED_BATCHES = 4


def bucketed(counts: Mapping[Problem, int]) -> list[Row]:
    """A row for each bucket, from which `nearest` reaches every call in it."""
    return [middle_row(problems, counts) for problems in buckets(counts)]


def buckets(problems: Collection[Problem]) -> list[list[Problem]]:
    """One for each fixed size. Lengths and batches that vary get one for each factor of four."""
    lengths: dict[Problem, set[tuple[int, int]]] = defaultdict(set)
    batches: dict[Problem, set[int]] = defaultdict(set)
    for problem in problems:
        kind = _without_sizes(problem)
        lengths[kind].add((problem.q_len, problem.kv_len))
        batches[kind].add(problem.batch)
    gathered: dict[object, list[Problem]] = defaultdict(list)
    for problem in problems:
        kind, own = _without_sizes(problem), (problem.q_len, problem.kv_len)
        growing = _is_growing(own, lengths[kind])
        varying = len(batches[kind]) > _MAX_FIXED_BATCHES
        batch = _factors_of_four(problem.batch) if varying else problem.batch
        spans = tuple(map(_factors_of_four, own)) if growing else own
        gathered[kind, problem.align, batch, growing, spans].append(problem)
    return list(gathered.values())


def middle_row(problems: list[Problem], counts: Mapping[Problem, int]) -> Row:
    """The bucket's median call, with the weight of them all."""
    calls, passed = sum(counts[problem] for problem in problems), 0
    for problem in sorted(problems, key=lambda p: (p.batch * p.kv_len, p.q_len)):
        passed += counts[problem]
        if 2 * passed >= calls:
            break
    return Row(problem, float(calls))


def _without_sizes(problem: Problem) -> Problem:
    """Decoding steps stay apart from prompts, which they have little in common with."""
    length = min(problem.q_len, 2)
    return replace(problem, batch=1, q_len=length, kv_len=length)


def _is_growing(lengths: tuple[int, int], seen: set[tuple[int, int]]) -> bool:
    q_len, kv_len = lengths
    steps = ((0, 1), (1, 1), (0, -1), (-1, -1))  # a token more or less, with a cache or without
    return len(seen) > _MAX_FIXED_LENGTHS or any((q_len + q, kv_len + k) in seen for q, k in steps)


def _factors_of_four(size: int) -> int:
    return (size.bit_length() + 1) // 2
