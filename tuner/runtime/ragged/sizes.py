"""Calls whose sizes round up to the same powers of two are a bucket, with one config and plan."""

import functools
import operator
from collections import defaultdict
from dataclasses import replace

from tuner.core.device import Device
from tuner.core.problem import Problem, next_power_of_two, round_up
from tuner.runtime import catalog
from tuner.store.tiers import Tiers, kind

_SIZES = ("batch", "tokens", "q_len", "kv_len", "kv_tokens")
_fixed_sizes = operator.attrgetter("heads", "kv_heads", "page_size")


def largest_in_bucket(problem: Problem) -> Problem:
    """A plan for it serves every call of the bucket."""
    batch, tokens, q_len, kv_len = _rounded(problem)[:4]
    if page_size := problem.page_size:
        slots = next_power_of_two(problem.pages) * page_size
        kv_tokens = min(slots, batch * round_up(kv_len, page_size))
    else:
        kv_tokens = next_power_of_two(problem.kv_tokens)
    return replace(
        problem,
        batch=batch,
        tokens=tokens,
        q_len=q_len,
        kv_len=kv_len,
        kv_tokens=kv_tokens,
        q_lens="",
        kv_lens="",
    )


def without_spare_pages(problem: Problem) -> Problem:
    """Neither a plan nor a measurement needs the pages of a cache that the batch cannot reach."""
    if not problem.page_size:
        return problem
    reached = problem.batch * round_up(problem.kv_len, problem.page_size)
    return replace(problem, kv_tokens=min(problem.kv_tokens, reached))


def tuned_in_bucket(problem: Problem, device: Device) -> Problem | None:
    """The problem at the sizes of the first entry that is of its kind and in its bucket."""
    for tuned in _by_bucket(catalog.tiers(device)).get(_bucket_sizes(problem), ()):
        sized = replace(problem, **{name: getattr(tuned, name) for name in _SIZES})
        if kind(sized) == kind(tuned):
            return sized
    return None


@functools.lru_cache(maxsize=8)  # a changed lookup file makes new tiers
def _by_bucket(tiers: Tiers) -> dict[tuple[int, ...], list[Problem]]:
    found = defaultdict(list)
    for file in tiers.files:
        for entry in file.lookup.entries:
            if entry.problem.ragged:
                found[_bucket_sizes(entry.problem)].append(entry.problem)
    return found


def _bucket_sizes(problem: Problem) -> tuple[int, ...]:
    return *_fixed_sizes(problem), *_rounded(problem)


def _rounded(problem: Problem) -> tuple[int, ...]:
    names = _SIZES[:4] if problem.page_size else _SIZES
    return tuple([next_power_of_two(getattr(problem, name)) for name in names])
