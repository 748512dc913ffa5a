"""Which lookup entry serves a problem on a device: exact, then nearest, then related.

Distances are products of ratios of doubles, taken in a fixed order, so that the exported C++ header
gets the same bits and picks the same entry.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.paths import results_folder, shipped
from tuner.core.problem import Problem
from tuner.store.lookup import Entry, Lookup, read_lookup

MAX_RATIO = 4.0  # how far each of a problem's `extents` may be from an entry's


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


def read_files(
    places: Iterable[Iterable[Path]], complain: Callable[[str], None]
) -> list[LookupFile]:
    """Every readable file. `complain` is told of each that is damaged or of a newer format."""
    files = []
    for place, paths in enumerate(places):
        for path in paths:
            try:
                files.append(LookupFile(path, read_lookup(path), place))
            except UsageError as error:
                complain(str(error))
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
        _ratio(max(getattr(device, fact), 1), max(getattr(other, fact), 1)) for fact in facts
    )


def kind(problem: Problem) -> tuple[object, ...]:
    """The fields that an entry must share with a problem, whatever their sizes."""
    # A lone query at the last key sees every key, causal or not.
    at_last_key = problem.q_len == 1 and (problem.align == "bottom_right" or problem.kv_len == 1)
    return (
        *(problem.dtype, problem.head_dim, problem.v_head_dim, problem.mask, problem.softcap),
        *(problem.causal and not at_last_key, problem.window_left, problem.window_right),
    )


def extents(problem: Problem) -> tuple[float, float, float, float]:
    """The sizes as a kernel feels them: heads in all, heads to a KV head, and the two lengths."""
    group = problem.heads // problem.kv_heads
    return float(problem.batch) * problem.heads, group, problem.q_len, problem.kv_len


def size_distance(problem: Problem, other: Problem) -> float:
    """For two problems of one `kind`: 1 or more, and infinite if one cannot stand for the other."""
    ratios = list(map(_ratio, extents(problem), extents(other)))
    if max(ratios) > MAX_RATIO or _aligned_apart(problem, other) or _masked_apart(problem, other):
        return math.inf
    return math.prod(ratios)


class Tiers:
    """The entries that may serve one device."""

    def __init__(self, files: Iterable[LookupFile], device: Device) -> None:
        self.files = serving_files(files, device)
        self._by_kind: dict[object, list[tuple[float, Entry, LookupFile]]] = defaultdict(list)
        for file in self.files:
            distance = device_distance(device, file.lookup.device)
            for entry in file.lookup.entries:
                self._by_kind[kind(entry.problem)].append((distance, entry, file))

    def matches(self, problem: Problem) -> list[Match]:
        """Every entry within reach, the best first. The first that can run serves the problem.

        They are sorted by device distance, size distance and unequal sizes. What still ties keeps
        the order of `serving_files`, and within a file the order of its entries.
        """
        ranked = []
        for remoteness, entry, file in self._by_kind.get(kind(problem), ()):
            if (distance := size_distance(problem, entry.problem)) < math.inf:
                inexact = distance > 1 or entry.problem.batch != problem.batch
                source = "related" if remoteness else "nearest" if inexact else "exact"
                ranked.append(((remoteness, distance, inexact), Match(source, entry, file)))
        return [match for _, match in sorted(ranked, key=lambda pair: pair[0])]


def _ratio(first: float, second: float) -> float:
    return first / second if first > second else second / first


def _aligned_apart(problem: Problem, other: Problem) -> bool:
    """With equal lengths both alignments are one, and without a band neither means anything."""
    both_matter = all(p.banded and p.q_len != p.kv_len for p in (problem, other))
    return both_matter and problem.align != other.align


def _masked_apart(problem: Problem, other: Problem) -> bool:
    """Along a dimension of size 1 a mask is broadcast and whole at once."""
    return problem.mask_shape != other.mask_shape and any(
        mine != theirs and getattr(problem, size) > 1 and getattr(other, size) > 1
        for mine, theirs, size in zip(
            problem.mask_shape, other.mask_shape, ("batch", "heads", "q_len", "kv_len"), strict=True
        )
    )
