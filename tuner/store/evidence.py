"""What a device's entries say of a problem that none of them is within reach of.

Entries speak for the problems of their class, which leaves out what seldom changes who wins: fp16
or bf16, the size of a window, a cap or dropout, and the head size up to a factor of 2.
"""

import functools
import itertools
import math
import operator
import statistics
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from tuner.core.device import Device
from tuner.core.problem import FEW_QUERIES, RELEASED_FIELDS, Problem, round_up
from tuner.operations.outside import PYTORCH
from tuner.store.entries import Entry
from tuner.store.nearest import SizeIndex, ratio
from tuner.store.ragged import RAGGED_FIELDS, batch_kind
from tuner.store.tiers import MAX_RATIO, LookupFile, Match, device_distance, extents

SOURCE = "inferred"
MAX_HEAD_RATIO = 2.0
WITNESSES = 4  # how many of the nearest entries are asked
# A config that was tuned for another problem gives a little away, so a near tie proves nothing.
MIN_LEAD = 1.05

_ONE_TILE = 64  # of queries; kernels and back ends change their ways here, as at FEW_QUERIES
_OTHER_DTYPE, _OTHER_BROADCAST = 1.1, 2.0  # as factors of distance

# A field that is added to `Problem` divides classes until it is given a rule here.
_RULED = (*RELEASED_FIELDS, *RAGGED_FIELDS, "dropout")
_later_fields = operator.attrgetter(*(f.name for f in fields(Problem) if f.name not in _RULED))


@dataclass(frozen=True)
class Evidence:
    """The nearest entries of a problem's class, its witnesses, and what follows from them."""

    problem: Problem
    witnesses: tuple[Match, ...]  # the nearest first
    near: bool  # whether their sizes are within reach

    @property
    def suffices(self) -> bool:
        """One entry is enough if its sizes are near the problem's. Otherwise it takes two."""
        return self.near or len(self.witnesses) > 1

    @property
    def favours_ours(self) -> bool:
        """Whether our kernels won every witness, and led PyTorch by `MIN_LEAD` in the mean."""
        if not self.suffices or any(match.entry.candidate.library for match in self.witnesses):
            return False
        return not self._leads or statistics.geometric_mean(self._leads) >= MIN_LEAD

    @property
    def lenders(self) -> list[Match]:
        """The witnesses whose configs may serve the problem: near in size, and of its head size."""
        nearby = self.witnesses if self.near else ()
        return [match for match in nearby if may_lend(match.entry.problem, self.problem)]

    @property
    def pytorchs_best(self) -> Match | None:
        """The nearest witness that timed PyTorch, as if its fastest back end had won."""
        for match in self.witnesses:
            entry = match.entry
            if entry.candidate.library == PYTORCH:
                return match
            if entry.baseline:
                rival = entry.baseline.candidate
                won = replace(entry, kernel=rival.kernel, config=rival.config, own=entry)
                return replace(match, entry=won)
        return None

    def __str__(self) -> str:
        files = dict.fromkeys(str(match.file.path) for match in self.witnesses)
        results = "; ".join(_result(match.entry) for match in self.witnesses)
        device = self.witnesses[0].file.lookup.device.name
        return f"of problems like it on {device}, {results} (in {', '.join(files)})"

    @property
    def _leads(self) -> list[float]:
        return [lead for match in self.witnesses if (lead := _lead(match.entry))]


class _Traits(NamedTuple):
    """What may differ within a class, apart from the sizes. Few entries differ in it."""

    dtype: str
    head_dims: tuple[int, int]
    rows: int  # 0 for a few queries, 1 for up to a tile of them, and 2 for more
    window_octave: int
    align: str | None  # here and in `mask`, None where any would do
    mask: tuple[str | None, ...]


class EvidenceIndex:
    """`files` are in the order of `serving_files`."""

    def __init__(self, files: list[LookupFile], device: Device) -> None:
        self._members: dict[object, dict[float, dict[Problem, Match]]] = defaultdict(dict)
        for file in files:
            remoteness = device_distance(device, file.lookup.device)
            for entry in file.lookup.entries:
                # A problem counts once for a card, however many files hold it.
                listed = self._members[_class_of(entry.problem)].setdefault(remoteness, {})
                listed.setdefault(entry.problem, Match(SOURCE, entry, file))
        self._indexes = functools.cache(self._build)

    def about(self, problem: Problem) -> Evidence | None:
        """From the closest device whose entries suffice, or else the closest that has any."""
        scant = None
        for index in self._indexes(_class_of(problem)):
            evidence = _ask(index, problem, near=True) or _ask(index, problem, near=False)
            if evidence and evidence.suffices:
                return evidence
            scant = scant or evidence
        return scant

    def _build(self, problem_class: object) -> list[SizeIndex[_Traits, Match]]:
        indexes: list[SizeIndex[_Traits, Match]] = []
        for listed in self._members.get(problem_class, {}).values():
            indexes.append(SizeIndex())
            indexes[-1].extend((_traits(p), extents(p), match) for p, match in listed.items())
        return indexes


def may_lend(tuned: Problem, problem: Problem) -> bool:
    """Whether a config of the first may come to serve the second, at some size, causal or not."""
    return _head_dims(tuned) == _head_dims(problem) and _features(tuned) == _features(problem)


def _ask(index: SizeIndex[_Traits, Match], problem: Problem, near: bool) -> Evidence | None:
    penalty = functools.partial(_penalty, _traits(problem), near)
    found = index.around(extents(problem), penalty, MAX_RATIO if near else math.inf)
    witnesses = tuple(match for _, match in itertools.islice(found, WITNESSES))
    # Another head size is another kernel, ours and PyTorch's, so it is only a last resort.
    alike = tuple(w for w in witnesses if may_lend(w.entry.problem, problem))
    if alike and (evidence := Evidence(problem, alike, near)).suffices:
        return evidence
    return Evidence(problem, witnesses, near) if witnesses else None


def _class_of(problem: Problem) -> object:
    # A few queries at the end of a cache see nearly every key, causal or not.
    at_end = problem.q_len <= FEW_QUERIES and (problem.align == "bottom_right" or problem.ragged)
    padded = _head_dims(problem) != (problem.head_dim, problem.v_head_dim)  # that costs a copy
    return problem.causal and not at_end, padded, _features(problem)


def _features(problem: Problem) -> object:
    return (
        "16 bits" if problem.element.bytes == 2 else problem.dtype,
        problem.mask,
        (problem.window_left, problem.window_right) != (None, None),
        problem.softcap is not None,
        problem.dropout > 0,
        batch_kind(problem),
        _later_fields(problem),
    )


def _head_dims(problem: Problem) -> tuple[int, int]:
    step = problem.head_step
    return round_up(problem.head_dim, step), round_up(problem.v_head_dim, step)


def _traits(problem: Problem) -> _Traits:
    sizes = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
    return _Traits(
        problem.dtype,
        _head_dims(problem),
        (problem.q_len > FEW_QUERIES) + (problem.q_len > _ONE_TILE),
        ((problem.window_left or 0) + (problem.window_right or 0)).bit_length(),
        problem.align if problem.banded and problem.q_len != problem.kv_len else None,
        tuple(d if n > 1 else None for d, n in zip(problem.mask_shape, sizes, strict=True)),
    )


def _penalty(ours: _Traits, near: bool, theirs: _Traits) -> float:
    """How much further away an entry is for its traits; infinite if it says nothing."""
    heads = list(map(ratio, ours.head_dims, theirs.head_dims))
    batch, head, *decisive = (
        bool(a and b and a != b)
        for a, b in zip((*ours.mask, ours.align), (*theirs.mask, theirs.align), strict=True)
    )
    # Up to a tile of queries lies between the other two ranges, so both of those speak for it.
    in_range = near or ours.rows in (theirs.rows, 1)
    if max(heads) > MAX_HEAD_RATIO or any(decisive) or not in_range:
        return math.inf
    return (
        math.prod(heads) ** 2  # so that an entry that can lend its config is seldom crowded out
        * (1 + abs(ours.window_octave - theirs.window_octave))
        * _OTHER_BROADCAST ** (batch + head)
        * _OTHER_DTYPE ** (ours.dtype != theirs.dtype)
    )


def _lead(entry: Entry) -> float | None:
    baseline = entry.baseline
    return baseline.time_us / entry.time_us if baseline and entry.time_us else None


def _result(entry: Entry) -> str:
    lead = None if entry.candidate.library else _lead(entry)
    return f"{entry.kernel} won {entry.problem}" + (f" by {lead:.2f}x" if lead else "")
