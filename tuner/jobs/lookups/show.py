"""What lookup files hold, which of them serve this machine, and how two of them differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from tuner.core.device import Device
from tuner.core.errors import Warn
from tuner.core.problem import Problem
from tuner.jobs.lookups.places import local_devices, named_files
from tuner.jobs.lookups.programs import are_comparable, is_better, program_standing
from tuner.jobs.lookups.spaces import Spaces
from tuner.jobs.lookups.standing import Judge, Standing, is_faster, overall
from tuner.store.entries import Entry, ProgramEntry, UnreadEntry
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, lookup_places, read_files, serving_files

ChangeVerdict = Literal["slower", "faster", "not comparable", "removed", "added", "same"]
VERDICTS: tuple[ChangeVerdict, ...] = get_args(ChangeVerdict)


@dataclass(frozen=True, kw_only=True)
class ListedEntry(Entry):
    standing: Standing


@dataclass(frozen=True, kw_only=True)
class ListedProgram(ProgramEntry):
    standing: Standing


@dataclass(frozen=True)
class ListedFile:
    path: Path
    device: Device
    entries: tuple[ListedEntry, ...]
    programs: tuple[ListedProgram, ...]
    unread: tuple[UnreadEntry, ...]


@dataclass(frozen=True)
class DeviceFiles:
    """One of this machine's devices, and its files in the order that the runtime tries them."""

    name: str  # as --device takes it
    device: Device
    own: tuple[Path, ...]
    related: tuple[Path, ...]


@dataclass(frozen=True)
class Listing:
    files: tuple[ListedFile, ...]
    devices: tuple[DeviceFiles, ...]


@dataclass(frozen=True)
class Change:
    problem: Problem
    verdict: ChangeVerdict
    old: Entry | None
    new: Entry | None
    speed_up: float | None  # the old time over the new


@dataclass(frozen=True)
class ProgramChange:
    program: str
    verdict: ChangeVerdict  # `faster` is better, whatever the metric and its goal
    old: ProgramEntry | None
    new: ProgramEntry | None


@dataclass(frozen=True)
class Difference:
    old_device: Device
    new_device: Device
    changes: tuple[Change, ...]
    programs: tuple[ProgramChange, ...]


def listing(paths: Sequence[Path], spaces: Spaces, warn: Warn) -> Listing:
    """Of the named files and folders or, with none, of the files that the runtime reads."""
    files = named_files(paths) if paths else read_files(lookup_places(), warn)
    devices = tuple(_served(*pair, files) for pair in local_devices(warn).items())
    # The shipped files of other GPUs are not worth minutes of compiling, unless they were named.
    serving = {path for served in devices for path in (*served.own, *served.related)}
    listed = (
        _listed(file, spaces, warn if paths or file.path in serving else None) for file in files
    )
    return Listing(tuple(listed), devices)


def difference(old_path: Path, new_path: Path) -> Difference:
    """Every problem of either file, what got slowest first."""
    old, new = read_lookup(old_path), read_lookup(new_path)
    before, after = ({entry.problem: entry for entry in file.entries} for file in (old, new))
    changes = [_change(key, before.get(key), after.get(key)) for key in before | after]
    changes.sort(key=lambda change: (VERDICTS.index(change.verdict), change.speed_up or 0))
    then, now = ({entry.program: entry for entry in file.programs} for file in (old, new))
    programs = (_program_change(name, then.get(name), now.get(name)) for name in then | now)
    return Difference(old.device, new.device, tuple(changes), tuple(programs))


def _listed(file: LookupFile, spaces: Spaces, on_compile: Warn | None) -> ListedFile:
    lookup = file.lookup
    standings = Judge(spaces.families, compilers=True, on_compile=on_compile).standings(file)
    entries = (
        ListedEntry(**vars(e), standing=overall(standings[e.problem])) for e in lookup.entries
    )
    programs = (
        ListedProgram(**vars(p), standing=program_standing(p, spaces.programs))
        for p in lookup.programs
    )
    return ListedFile(file.path, lookup.device, tuple(entries), tuple(programs), lookup.unread)


def _served(name: str, device: Device, files: list[LookupFile]) -> DeviceFiles:
    serving = serving_files(files, device)
    own = tuple(file.path for file in serving if file.lookup.device.identity == device.identity)
    return DeviceFiles(name, device, own, tuple(file.path for file in serving[len(own) :]))


def _change(problem: Problem, old: Entry | None, new: Entry | None) -> Change:
    if old is None or new is None:
        return Change(problem, "added" if old is None else "removed", old, new, None)
    if old.conditions != new.conditions:
        return Change(problem, "not comparable", old, new, None)
    verdict: ChangeVerdict = "faster" if is_faster(new, old) else "same"
    if is_faster(old, new):
        verdict = "slower"
    return Change(problem, verdict, old, new, old.time_us / new.time_us)


def _program_change(name: str, old: ProgramEntry | None, new: ProgramEntry | None) -> ProgramChange:
    verdict: ChangeVerdict
    if old is None or new is None:
        verdict = "added" if old is None else "removed"
    elif not are_comparable(old, new):
        verdict = "not comparable"
    else:
        verdict = "faster" if is_better(new, old) else "slower" if is_better(old, new) else "same"
    return ProgramChange(name, verdict, old, new)
