"""Lookup files on disk: finding a device's file, reading it, and changing it under a lock."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from tuner.core.device import Device
from tuner.core.errors import TunerError, UsageError, Warn
from tuner.core.limits import FILE_BYTES
from tuner.core.text import read_text
from tuner.store.entries import AnyEntry, Baseline, Choice, Entry, Lookup, ProgramEntry
from tuner.store.files import replace_atomically
from tuner.store.lookup_document import FORMAT, LookupDocument, parse_document, stored
from tuner.store.parsing import parse_json, require_file

__all__ = ["Baseline", "Choice"]  # most readers of a file need these too

SCHEMA = Path(__file__).with_name("lookup.schema.json")

_LONGEST_STEM = 120
_SHELLS_PIPES = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/[0-9]+")  # as of `<(git show ...)`

E = TypeVar("E", Entry, ProgramEntry)
Replaces = Callable[[Entry, Entry], bool]  # of a new entry and the old one for its problem


class OtherDevice(UsageError):
    """The file holds another model's entries."""


class NotALookup(UsageError):
    """The file is sound JSON of another kind."""


def read_lookup(path: Path) -> Lookup:
    """Raises UsageError, naming the file, if it is damaged or of a newer format."""
    return read_document(path).lookup


def read_document(path: Path) -> LookupDocument:
    """The same, with the JSON that each entry was read from."""
    if not _SHELLS_PIPES.fullmatch(str(path)):
        require_file(path)
    text = read_text(path)
    try:
        plain = parse_json(text)
        version = plain.get("format") if isinstance(plain, dict) else None
        if type(version) is int and version == FORMAT:
            return parse_document(plain)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is damaged ({error}); mend it or move it away") from None
    if type(version) is int and version > FORMAT:
        raise UsageError(f"{path} has format {version}; upgrade attention-tuner to read it")
    found = "it states no format" if version is None else f"its format is {version!r}, not {FORMAT}"
    raise NotALookup(f"{path} is not a lookup file: {found}")


def lookup_text(lookup: Lookup) -> str:
    document = replace(LookupDocument.empty(lookup.device), unread=list(lookup.unread))
    entries: tuple[AnyEntry, ...] = (*lookup.entries, *lookup.programs)
    for entry in entries:
        document.put(stored(entry))
    return document.text()


def lookup_path(folder: Path, device: Device, warn: Warn = lambda _: None) -> Path:
    """Where this device's file in `folder` is, or will be.

    If there is none, `warn` is told of each unreadable file that might be it under another name.
    """
    return _find(folder, device, warn)[0]


def open_lookup(folder: Path, device: Device, warn: Warn = lambda _: None) -> tuple[Path, Lookup]:
    """That path and what it holds. Raises UsageError as `read_lookup` does."""
    path, lookup = _find(folder, device, warn)
    return path, lookup or (read_lookup(path) if path.exists() else Lookup(device, ()))


def store_entries(folder: Path, device: Device, entries: Iterable[E]) -> Path:
    """Updates this device's file in `folder`, and returns its path."""
    return update_folder(folder, device, list(entries), lambda new, old: True)[0]


def update_folder(
    folder: Path,
    device: Device,
    entries: Sequence[E],
    replaces: Callable[[E, E], bool],
    likely: Path | None = None,
) -> tuple[Path, Lookup]:
    """`update_lookup` on this device's file. If that is at the `likely` path, it is read once."""
    path = likely if likely and likely.exists() else lookup_path(folder, device)
    try:
        return path, update_lookup(path, device, entries, replaces)
    except OtherDevice:  # a tuner on another model of the same name has just made that file
        path = lookup_path(folder, device)
        return path, update_lookup(path, device, entries, replaces)


def update_lookup(
    path: Path,
    device: Device,
    entries: Iterable[E],
    replaces: Callable[[E, E], bool] = lambda new, old: True,
) -> Lookup:
    """Adds the entries, each in place of one for the same problem or program if it `replaces` that.

    Returns what the file then holds.
    """
    with editing(path, device) as document:
        for entry in entries:
            old = document.held.get(entry.key)
            if old is None or (isinstance(old.entry, type(entry)) and replaces(entry, old.entry)):
                document.put(stored(entry))
    return document.lookup


@contextlib.contextmanager
def editing(path: Path, device: Device, dry_run: bool = False) -> Iterator[LookupDocument]:
    """The file's document, which is written back if it was changed. Other tuners wait meanwhile.

    Entries that are left alone stay as they were written, with any fields that we do not know.
    A `dry_run` writes nothing, not even the lock.
    """
    from filelock import FileLock

    if dry_run:
        yield read_document(path)
        return
    target = Path(os.path.realpath(path))  # replacing a link would leave its file behind
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f"{target.name}.lock")):
            old = read_document(path) if target.exists() else LookupDocument.empty(device)
            if old.device.identity != device.identity:
                raise OtherDevice(f"{path} belongs to another device, {old.device.name!r}")
            new = LookupDocument(old.device, dict(old.head), dict(old.held), list(old.unread))
            yield new
            if new != old or not target.exists():
                added = {key: one for key, one in new.held.items() if one is not old.held.get(key)}
                _require_readable(path, LookupDocument(new.device, new.head, added))
                _replace(target, new.text())
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}; it is unchanged") from None


def _require_readable(path: Path, document: LookupDocument) -> None:
    """One bad entry would cost the whole file."""
    try:
        for unread in parse_document(parse_json(document.text())).unread:
            raise ValueError(unread.reason)
    except (ValueError, msgspec.ValidationError) as error:
        raise TunerError(f"cannot write {path}: {error}; it is unchanged") from None


def _replace(path: Path, text: str) -> None:
    if len(text) > FILE_BYTES.most:  # nothing could read it again
        raise TunerError(
            f"cannot write {path}: it would be over the limit of {FILE_BYTES.most:,} bytes; "
            "it is unchanged, and --out can name another folder"
        )
    if path.exists():
        path.open("r+b").close()  # a rename would go through a file that is marked read-only
    replace_atomically(path, text.encode())


def _find(folder: Path, device: Device, warn: Warn) -> tuple[Path, Lookup | None]:
    """One model goes by several names and one name covers several models, so the facts decide.

    A damaged file under this device's name may be its own, and is not passed over in silence.
    """
    stem = device.slug[:_LONGEST_STEM]
    facts = hashlib.sha256(repr(device.identity).encode()).hexdigest()[:8]
    named = [folder / f"{stem}.json", folder / f"{stem}-{facts}.json"]
    damaged = []
    for path in filter(os.path.lexists, named):
        try:
            if (lookup := read_lookup(path)).device.identity == device.identity:
                return path, lookup
        except UsageError:
            damaged.append(path)
    if damaged:
        return damaged[0], None
    faults = []
    for path in sorted(set(folder.glob("*.json")).difference(named)):
        try:
            if (lookup := read_lookup(path)).device.identity == device.identity:
                return path, lookup
        except NotALookup:
            pass
        except UsageError as error:
            faults.append(error)
    new = next((path for path in named if not os.path.lexists(path)), named[-1])
    for fault in faults:
        warn(f"{fault}. If it is this device's, its entries are missing from the new {new.name}")
    return new, None
