"""Combines lookup files of one model of device."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.limits import LOG_BYTES
from tuner.core.problem import Problem
from tuner.core.text import read_bytes
from tuner.jobs.lookups.places import is_folder, named_files, run_folder
from tuner.jobs.lookups.standing import entry_standing, is_faster
from tuner.store.lookup import Entry, lookup_path, read_lookup, update_lookup
from tuner.store.run import FINALS
from tuner.store.tiers import LookupFile

RULE = (
    "For each problem, an entry that can run beats one that cannot, one from the current kernel "
    "source beats a stale one, one from a quiet machine beats a noisy one, one timed behind a "
    "kernel beats one timed back to back, and then the faster wins. Times that differ by less than "
    "their intervals or 2% tie, and the earlier file keeps a tie; the output, if it exists, comes "
    "first."
)

_RANKS = {"current": 0, "foreign": 0, "stale": 1, "skipped": 2}


@dataclass(frozen=True)
class Merged:
    lookup: Path
    device: Device
    entries: int
    taken: dict[str, int]  # how many of the entries came from each file
    runs: tuple[Path, ...]  # the run folders that were copied beside the output
    rule: str = RULE


def merge(paths: Sequence[Path], out: Path) -> Merged:
    """`out` is a lookup file, or a folder that has or will get this device's file."""
    files = named_files(paths)
    device = files[0].lookup.device
    if is_folder(out):
        out = lookup_path(out, device)
    if out.exists():
        files.insert(0, LookupFile(out, read_lookup(out)))
    _refuse_mixing(files)

    def replaces(new: Entry, old: Entry) -> bool:
        ours, theirs = (
            (_RANKS[entry_standing(entry, device, compilers=False).state], entry.evidence_rank)
            for entry in (new, old)
        )
        return ours < theirs or (ours == theirs and is_faster(new, old))

    chosen: dict[Problem, tuple[Entry, Path]] = {}
    for file in files:
        for entry in file.lookup.entries:
            if entry.problem not in chosen or replaces(entry, chosen[entry.problem][0]):
                chosen[entry.problem] = entry, file.path
    # The evidence goes first, and the rule is applied again under the lock: a tuner may be writing.
    copies = [copy for pair in chosen.values() if (copy := _copy_run(*pair, out))]
    update_lookup(out, device, [entry for entry, _ in chosen.values()], replaces)
    counts = Counter(path for _, path in chosen.values())
    taken = {str(file.path): counts[file.path] for file in files}
    return Merged(out, device, len(chosen), taken, tuple(copies))


def _refuse_mixing(files: Sequence[LookupFile]) -> None:
    first = files[0]
    for file in files:
        ours, theirs = first.lookup.device, file.lookup.device
        if ours.identity != theirs.identity:
            facts = [
                f"{name} {value!r} and {getattr(theirs, name)!r}"
                for name, value in asdict(ours).items()
                if value in ours.identity and value != getattr(theirs, name)
            ]
            raise UsageError(
                f"{first.path} is for {ours.name!r} and {file.path} for {theirs.name!r}, which are "
                f"different devices ({', '.join(facts)}); keep a file for each"
            )


def _copy_run(entry: Entry, lookup: Path, out: Path) -> Path | None:
    """So that `show --check` and `reproduce` find the evidence beside the output too."""
    source, target = run_folder(lookup, entry), run_folder(out, entry)
    if source is None or target is None or source.is_symlink() or not source.is_dir():
        return None
    if target.exists() and not _goes_on(source / FINALS, target / FINALS):
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as draft:
        # Links stay links: following a stranger's would copy this user's files into a pull request.
        copy = Path(shutil.copytree(source, Path(draft, entry.run), symlinks=True))
        if target.exists():
            target.rename(Path(draft, ".earlier"))
        copy.rename(target)
    return target


def _goes_on(log: Path, copy: Path) -> bool:
    """Whether the run was resumed after the copy was made."""
    if not (log.is_file() and copy.is_file()) or log.stat().st_size <= copy.stat().st_size:
        return False
    whole_lines = read_bytes(copy, LOG_BYTES).rpartition(b"\n")[0]
    return read_bytes(log, LOG_BYTES).startswith(whole_lines)
