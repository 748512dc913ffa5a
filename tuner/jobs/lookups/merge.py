"""Combines lookup files of one model of device."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.limits import LOG_BYTES
from tuner.core.problem import Problem
from tuner.core.text import read_bytes
from tuner.jobs.lookups.places import is_folder, named_paths, run_folder
from tuner.jobs.lookups.programs import are_comparable, is_better
from tuner.jobs.lookups.standing import Judge, is_faster, overall
from tuner.store.entries import AnyEntry, Entry, ProgramEntry
from tuner.store.files import writing
from tuner.store.lookup import editing, lookup_path, read_document
from tuner.store.lookup_document import LookupDocument
from tuner.store.run import FINALS
from tuner.store.tiers import LookupFile

RULE = (
    "For each problem, an entry that can run beats one that cannot, a current one beats a stale "
    "one, one from a quiet machine beats a noisy one, one timed behind a kernel beats one timed "
    "back to back, one timed on masks with structure beats one that was not, and then the faster "
    "wins. Times that differ by less than their noise or 2% tie, and the earlier file keeps a "
    "tie; the output, if it exists, comes first."
)

_RANKS = {"current": 0, "foreign": 0, "stale": 1, "skipped": 2}


@dataclass(frozen=True)
class Merged:
    lookup: Path
    device: Device
    entries: int
    taken: dict[str, int]  # how many of the entries came from each file
    runs: tuple[Path, ...]  # the run folders that were copied beside the output
    unread: int  # entries that this release does not understand, which were all kept
    rule: str = RULE


def merge(paths: Sequence[Path], out: Path, warn: Warn) -> Merged:
    """`out` is a lookup file, or a folder that has or will get this device's file."""
    sources = {path: read_document(path) for place in named_paths(paths) for path in place}
    device = next(iter(sources.values())).device
    if is_folder(out):
        out = lookup_path(out, device, warn)
    if out.exists():
        sources = {out: read_document(out)} | sources
    _refuse_mixing(sources)
    # Compiling may take minutes, so it is done before the lock, which a tuner may be waiting for.
    ranks = _ranks(sources, Judge(on_compile=warn))

    def replaces(new: AnyEntry, old: AnyEntry) -> bool:
        if isinstance(new, ProgramEntry) and isinstance(old, ProgramEntry):
            return _replaces_program(new, old, warn)
        assert isinstance(new, Entry) and isinstance(old, Entry)
        # An entry that a tuner has stored meanwhile has no rank yet, and is current.
        ours, theirs = ((ranks.get(entry, 0), entry.evidence_rank) for entry in (new, old))
        return ours < theirs or (ours == theirs and is_faster(new, old))

    with editing(out, device) as merged:
        if not out.exists():
            merged.head = {}  # so that it takes the first file's `device` as that is written
        origins: dict[Problem | str, Path] = dict.fromkeys(merged.held, out)
        evidence = []
        for path, source in sources.items():
            _add_head(merged, source, path, warn)
            for key, item in source.held.items():
                if key not in merged.held or replaces(item.entry, merged.held[key].entry):
                    merged.put(item)
                    origins[key] = path
            for unread in source.unread:
                if all(unread.written != other.written for other in merged.unread):
                    merged.unread.append(unread)
                    evidence.append((path, unread.run))
        evidence += [(path, merged.held[key].entry.run) for key, path in origins.items()]
        # The evidence is in place before the entries that cite it are written.
        copies = [copy for pair in dict.fromkeys(evidence) if (copy := _copy_run(*pair, out))]
    counts = Counter(origins.values())
    taken = {str(path): counts[path] for path in sources}
    return Merged(out, device, len(origins), taken, tuple(copies), len(merged.unread))


def _refuse_mixing(sources: dict[Path, LookupDocument]) -> None:
    first, ours = next((path, source.device) for path, source in sources.items())
    for path, source in sources.items():
        if ours.identity != (theirs := source.device).identity:
            facts = [
                f"{name} {value!r} and {getattr(theirs, name)!r}"
                for name, value in asdict(ours).items()
                if value in ours.identity and value != getattr(theirs, name)
            ]
            raise UsageError(
                f"{first} is for {ours.name!r} and {path} for {theirs.name!r}, which are "
                f"different devices ({', '.join(facts)}); keep a file for each"
            )


def _ranks(sources: dict[Path, LookupDocument], judge: Judge) -> dict[Entry, int]:
    """Of the entries that have a rival; the lowest rank wins."""
    files = [LookupFile(path, source.lookup) for path, source in sources.items()]
    rivals = Counter(entry.problem for entry in {e for f in files for e in f.lookup.entries})
    ranks: dict[Entry, int] = {}
    for file in files:
        contested = [entry for entry in file.lookup.entries if rivals[entry.problem] > 1]
        standings = judge.standings(file, contested)
        for entry in contested:
            rank = _RANKS[overall(standings[entry.problem]).state]
            ranks[entry] = min(rank, ranks.get(entry, rank))  # one copy may lack its run
    return ranks


def _replaces_program(new: ProgramEntry, old: ProgramEntry, warn: Warn) -> bool:
    """Metrics of different commands cannot be compared, so there the later run wins."""
    if not are_comparable(new, old):
        warn(
            f"the entries for {new.program} were measured by different commands, so that of the "
            f"later run, {max(new.run, old.run)}, is kept"
        )
        return new.run > old.run
    return old.noisy if new.noisy != old.noisy else is_better(new, old)


def _add_head(merged: LookupDocument, source: LookupDocument, path: Path, warn: Warn) -> None:
    """The top-level keys that this release does not know. The earlier file keeps a clash."""
    for name, value in source.head.items():
        if merged.head.setdefault(name, value) != value and name != "device":
            warn(f"{path} has another {name!r} than an earlier file, whose value is kept")


def _copy_run(lookup: Path, run: str, out: Path) -> Path | None:
    """So that `show --check` and `reproduce` find the evidence beside the output too."""
    source, target = run_folder(lookup, run), run_folder(out, run)
    if source is None or target is None or source.is_symlink() or not source.is_dir():
        return None
    if target.exists() and not _was_resumed(source / FINALS, target / FINALS):
        return None
    with writing(target), _replacing(target) as draft:
        # Links stay links: following a stranger's would copy this user's files into a pull request.
        shutil.copytree(source, draft, symlinks=True)
        if target.exists():
            _copy_absent(target, draft)
    return target


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Where to make the folder that will take this one's place, once it is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        yield (draft := Path(scratch, "new"))
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft.rename(folder)


def _copy_absent(earlier: Path, draft: Path) -> None:
    """Brings over the files that the user has added to the earlier copy."""
    for path in earlier.iterdir():
        twin = draft / path.name
        is_real_folder = path.is_dir() and not path.is_symlink()
        if is_real_folder and not os.path.lexists(twin):
            shutil.copytree(path, twin, symlinks=True)
        elif not os.path.lexists(twin):
            shutil.copy2(path, twin, follow_symlinks=False)
        elif is_real_folder and twin.is_dir() and not twin.is_symlink():
            _copy_absent(path, twin)


def _was_resumed(log: Path, copy: Path) -> bool:
    """Whether the run's log has grown since the copy was made."""
    if not (log.is_file() and copy.is_file()) or log.stat().st_size <= copy.stat().st_size:
        return False
    whole_lines = read_bytes(copy, LOG_BYTES).rpartition(b"\n")[0]
    return read_bytes(log, LOG_BYTES).startswith(whole_lines)
