"""Which lookup entry serves a problem on a device: exact, then nearest, then related.

Distances are products of ratios of doubles, taken in a fixed order, so that the exported C++ header
gets the same bits and picks the same entry.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.paths import results_folder, shipped
from tuner.core.problem import SIZES, Problem
from tuner.store.lookup import Entry, Lookup, read_lookup
from tuner.store.nearest import SizeIndex, Sizes, distance, ratio
from tuner.store.ragged import RAGGED_FIELDS, batch_kind, ragged_extents

MAX_RATIO = 4.0  # how far each of a problem's `extents` may be from an entry's

# An entry must equal a problem in every other field, those that are added later included.
_MATCHED_LOOSELY = {*SIZES, *RAGGED_FIELDS, "causal", "align", "mask_shape", "layout"}

_Pattern = tuple[str | None, ...]
_Group = tuple[_Pattern, tuple[str, ...]]  # with the kernels of an entry's choices


@dataclass(frozen=True)
class LookupFile:
    path: Path
    lookup: Lookup
    place: int = 0  # files of one folder share it; the lowest is read first


@dataclass(frozen=True)
class Match:
    source: str  # exact, nearest or related
    entry: Entry
    file: LookupFile


def lookup_places(used: Sequence[Path] = ()) -> list[list[Path]]:
    """The files to read: those given to `use`, then the user's folder, then the shipped one."""
    folders = dict.fromkeys((results_folder().resolve(), shipped("results").resolve()))
    return [*([path] for path in used), *(sorted(folder.glob("*.json")) for folder in folders)]


def read_files(places: Iterable[Iterable[Path]], warn: Warn) -> list[LookupFile]:
    """Every readable file. `warn` is told of each that is damaged or of a newer format."""
    files = []
    for place, paths in enumerate(places):
        for path in paths:
            try:
                files.append(LookupFile(path, read_lookup(path), place))
            except UsageError as error:
                warn(str(error))
    return files


def serving_files(files: Iterable[LookupFile], device: Device) -> list[LookupFile]:
    """This device's files and its relatives', in the order that breaks ties between entries."""

    def order(file: LookupFile) -> tuple[float, int, bool]:
        other = file.lookup.device
        return device_distance(device, other), file.place, other.name != device.name

    return sorted((file for file in files if order(file)[0] < math.inf), key=order)


def device_distance(device: Device, other: Device) -> float:
    """0 for the same model, 1 or more for a related GPU, and infinite for anything else."""
    if device.identity == other.identity:
        return 0.0
    if device.vendor == "cpu" or device.identity[:3] != other.identity[:3]:
        return math.inf
    facts = ("multiprocessors", "shared_bytes", "memory_bus_bits")
    return math.prod(
        ratio(max(getattr(device, fact), 1), max(getattr(other, fact), 1)) for fact in facts
    )


def kind(problem: Problem) -> tuple[object, ...]:
    """The fields that an entry must share with a problem, whatever their sizes."""
    # A lone query at the last key sees every key, causal or not.
    at_bottom_right = problem.align == "bottom_right" or problem.ragged
    at_last_key = problem.q_len == 1 and (at_bottom_right or problem.kv_len == 1)
    shared = (getattr(problem, f.name) for f in fields(problem) if f.name not in _MATCHED_LOOSELY)
    return problem.causal and not at_last_key, batch_kind(problem), *shared


def extents(problem: Problem) -> Sizes:
    """The sizes as a kernel feels them: heads in all, heads to a KV head, and the two lengths."""
    if problem.ragged:
        return ragged_extents(problem)
    group = problem.heads // problem.kv_heads
    return float(problem.batch) * problem.heads, group, problem.q_len, problem.kv_len


def size_distance(problem: Problem, other: Problem) -> float:
    """For two problems of one `kind`: 1 or more, and infinite if one cannot stand for the other."""
    if _are_apart(_pattern(problem), _pattern(other)):
        return math.inf
    return distance(extents(problem), extents(other), MAX_RATIO)


def in_serving_order(entries: Sequence[Entry]) -> list[Entry]:
    """Ragged entries that differ only in their lengths have one key, and tie for every call.

    The latest run's goes first, and of one run's the slowest, since it has the most to lose.
    """
    ragged = [entry for entry in entries if entry.problem.ragged]
    ragged.sort(key=lambda entry: (entry.run, entry.time_us), reverse=True)
    return [*(entry for entry in entries if not entry.problem.ragged), *ragged]


class Tiers:
    """The entries that may serve one device."""

    def __init__(self, files: Iterable[LookupFile], device: Device) -> None:
        self.files = serving_files(files, device)
        members = defaultdict(list)
        for file in self.files:
            remoteness = device_distance(device, file.lookup.device)
            for entry in in_serving_order(file.lookup.entries):
                problem = entry.problem
                group = _pattern(problem), tuple(choice.kernel for choice in entry.choices)
                members[kind(problem), remoteness].append((group, extents(problem), (entry, file)))
        # For each kind, an index for each device distance. Those ascend, as the files' do.
        self._indexes: dict[object, dict[float, SizeIndex[_Group, tuple[Entry, LookupFile]]]] = {}
        for (shared, remoteness), listed in members.items():
            index = self._indexes.setdefault(shared, {})[remoteness] = SizeIndex()
            index.extend(listed)

    def matches(
        self, problem: Problem, is_wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[Match]:
        """Every entry within reach, the best first. The first that can run serves the problem.

        They are sorted by device distance, size distance and unequal sizes. What still ties keeps
        the order of `serving_files`, and within a file `in_serving_order`. Each is found
        only when it is asked for, and an entry with no kernel that `is_wanted` costs nothing.
        """
        pattern, counts = _pattern(problem), _counts(problem)

        def penalty(group: _Group) -> float:
            other, kernels = group
            return math.inf if _are_apart(pattern, other) or not any(map(is_wanted, kernels)) else 1

        for remoteness, index in self._indexes.get(kind(problem), {}).items():
            near = index.around(extents(problem), penalty, MAX_RATIO)
            for found, ties in itertools.groupby(near, lambda pair: pair[0]):
                ranked = [(found > 1 or _counts(e.problem) != counts, e, f) for _, (e, f) in ties]
                for inexact, entry, file in sorted(ranked, key=lambda triple: triple[0]):
                    source = "related" if remoteness else "nearest" if inexact else "exact"
                    yield Match(source, entry, file)


def _counts(problem: Problem) -> tuple[int, int]:
    """With these, equal `extents` mean equal sizes."""
    return problem.batch, problem.tokens


def _pattern(problem: Problem) -> _Pattern:
    """The alignment and each dimension of the mask, or None where any would do.

    With equal lengths both alignments are one, and without a band neither means anything. Along a
    dimension of size 1 a mask is broadcast and whole at once.
    """
    align = problem.align if problem.banded and problem.q_len != problem.kv_len else None
    if problem.mask == "none":
        return (align,)
    sizes = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
    return align, *(d if n > 1 else None for d, n in zip(problem.mask_shape, sizes, strict=True))


def _are_apart(pattern: _Pattern, other: _Pattern) -> bool:
    return any(a and b and a != b for a, b in zip(pattern, other, strict=False))
