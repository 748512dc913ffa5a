"""Takes entries out of lookup files. Their run folders stay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.errors import UsageError, Warn
from tuner.core.problem import Problem
from tuner.jobs.lookups.places import named_files
from tuner.jobs.lookups.programs import program_standing
from tuner.jobs.lookups.spaces import Spaces
from tuner.jobs.lookups.standing import Judge, overall
from tuner.store.entries import AnyEntry, Entry, ProgramEntry, UnreadEntry
from tuner.store.lookup import editing
from tuner.store.tiers import LookupFile


@dataclass(frozen=True, kw_only=True)
class EntryFilter:
    """An entry must meet one value of each kind that is given."""

    problems: Collection[Problem] = ()
    kernels: Collection[str] = ()  # or programs
    runs: Collection[str] = ()
    states: Collection[str] = ()

    def takes(self, entry: AnyEntry | UnreadEntry) -> bool:
        """Apart from its state, which may take compiling."""
        problem = entry.problem if isinstance(entry, Entry) else None
        names = {choice.kernel for choice in entry.choices} if isinstance(entry, Entry) else set()
        names |= {entry.program} if isinstance(entry, ProgramEntry) else set()
        return (
            (not self.problems or problem in self.problems)
            and (not self.kernels or not names.isdisjoint(self.kernels))
            and (not self.runs or entry.run in self.runs)
        )


@dataclass(frozen=True)
class Removed:
    title: str
    written: Any  # the entry, as the file had it


@dataclass(frozen=True)
class FileRemoval:
    path: Path
    removed: tuple[Removed, ...]
    left: int


@dataclass(frozen=True)
class Removal:
    dry_run: bool
    files: tuple[FileRemoval, ...]


def remove(
    paths: Sequence[Path], wanted: EntryFilter, spaces: Spaces, dry_run: bool, warn: Warn
) -> Removal:
    """Every file is read and judged before any is changed."""
    if not any(vars(wanted).values()):
        raise UsageError("say which entries, with --shape, --workload, --kernel, --run or --state")
    files = {file.path.resolve(): file for file in named_files(paths)}.values()
    judge = Judge(spaces.families, compilers=True, on_compile=warn)
    chosen = [(file, _chosen(file, wanted, spaces, judge)) for file in files]
    return Removal(dry_run, tuple(_without(*pair, dry_run) for pair in chosen))


def _chosen(
    file: LookupFile, wanted: EntryFilter, spaces: Spaces, judge: Judge
) -> tuple[set[AnyEntry], list[UnreadEntry]]:
    lookup, states = file.lookup, wanted.states
    entries = list(filter(wanted.takes, lookup.entries))
    programs = list(filter(wanted.takes, lookup.programs))
    unread = list(filter(wanted.takes, lookup.unread))
    if states:
        standings = judge.standings(file, entries if {*states} != {"unread"} else ())
        entries = [
            e for e in entries if e.key in standings and overall(standings[e.key]).state in states
        ]
        programs = [p for p in programs if program_standing(p, spaces.programs).state in states]
        unread = unread if "unread" in states else []
    return {*entries, *programs}, unread


def _without(
    file: LookupFile, chosen: tuple[set[AnyEntry], list[UnreadEntry]], dry_run: bool
) -> FileRemoval:
    """An entry that a tuner has replaced since it was judged stays."""
    entries, unread = chosen
    with editing(file.path, file.lookup.device, dry_run or not (entries or unread)) as document:
        keys = [key for key, item in document.held.items() if item.entry in entries]
        removed = [Removed(str(key), document.held.pop(key).written) for key in keys]
        removed += [
            Removed(f"unread: {e.reason}", e.written) for e in document.unread if e in unread
        ]
        document.unread = [entry for entry in document.unread if entry not in unread]
    return FileRemoval(file.path, tuple(removed), len(document.held) + len(document.unread))
