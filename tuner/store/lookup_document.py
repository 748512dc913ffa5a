"""A lookup file's JSON: checked on the way in, and written back with all that was not understood.

Release 0.1 calls a whole file damaged if it cannot read one of its `entries`, but keeps top-level
keys that it does not know. So whatever it cannot express goes under `extended_entries`. Those are
read one by one, which lets later releases add to them in turn.
"""

import json
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Self, TypeVar

import msgspec

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.store.damage import check_device, check_entry, check_names
from tuner.store.entries import AnyEntry, Entry, Lookup, ProgramEntry, UnreadEntry
from tuner.store.files import from_plain, to_plain
from tuner.store.released import is_released

FORMAT = 1
ENTRIES, EXTENDED = "entries", "extended_entries"

E = TypeVar("E", bound=AnyEntry, covariant=True)


@dataclass(frozen=True)
class Stored(Generic[E]):
    """An entry beside the JSON that it was read from, which may have more fields."""

    entry: E
    written: dict[str, Any]


def stored(entry: E) -> Stored[E]:  # type: ignore[misc]
    """A new entry as it will be written: its key first, and no field that is at its default."""
    written = _without_defaults(entry)
    if isinstance(entry, Entry):
        written = {"problem": None} | written | {"problem": entry.problem.stated()}
        if entry.own:
            written["own"] = _without_defaults(entry.own)
    return Stored(entry, written)


@dataclass
class LookupDocument:
    device: Device
    head: dict[str, Any]  # every top-level key but the two lists of entries
    held: dict[Problem | str, Stored[AnyEntry]] = field(default_factory=dict)  # by `entry.key`
    unread: list[UnreadEntry] = field(default_factory=list)

    @classmethod
    def empty(cls, device: Device) -> Self:
        return cls(device, {"format": FORMAT, "device": to_plain(device)})

    @property
    def lookup(self) -> Lookup:
        entries = [item.entry for item in self.held.values()]
        return Lookup(
            self.device,
            tuple(entry for entry in entries if isinstance(entry, Entry)),
            tuple(entry for entry in entries if isinstance(entry, ProgramEntry)),
            tuple(self.unread),
        )

    def put(self, item: Stored[AnyEntry]) -> None:
        self.held.pop(item.entry.key, None)  # or the old key would stay, with its problem's layout
        self.held[item.entry.key] = item

    def text(self) -> str:
        """Sorted, with one field a line, so that diffs are short."""
        lists: dict[str, list[Any]] = {ENTRIES: [], EXTENDED: []}
        for key in sorted(self.held, key=_sort_key):
            is_plain = isinstance(key, Problem) and is_released(key)
            lists[ENTRIES if is_plain else EXTENDED].append(self.held[key].written)
        lists[EXTENDED] += (entry.written for entry in self.unread)
        parts = [_members(self.head, " ")]
        for name, listed in lists.items():
            if listed or name == ENTRIES:
                parts.append(f'"{name}": [\n' + ",\n".join(map(_element, listed)) + "\n]")
        return "{" + ",\n ".join(parts) + "}\n"


@dataclass(frozen=True)
class _Outline:
    device: Device
    entries: tuple[Entry, ...]
    extended_entries: tuple[Any, ...] = ()


def parse_document(plain: dict[str, Any]) -> LookupDocument:
    """Raises ValueError or msgspec.ValidationError for a fault outside the extended entries."""
    outline = from_plain(plain, _Outline)
    check_names(plain["device"], outline.device)
    check_device(outline.device)
    head = {name: value for name, value in plain.items() if name not in (ENTRIES, EXTENDED)}
    document = LookupDocument(outline.device, head)
    for number, (entry, written) in enumerate(zip(outline.entries, plain[ENTRIES], strict=True), 1):
        try:
            check_names(written, entry)
            check_entry(entry)
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
        if entry.problem in document.held:
            first = list(document.held).index(entry.problem) + 1
            raise ValueError(f"entries {first} and {number} are both for {entry.problem}")
        document.held[entry.problem] = Stored(entry, written)
    for written in outline.extended_entries:
        try:
            if (extended := _extended_entry(written)).key in document.held:
                raise ValueError(f"an earlier entry is for {extended.key} too")
            document.held[extended.key] = Stored(extended, written)
        except (ValueError, msgspec.ValidationError) as error:
            document.unread.append(UnreadEntry(written, str(error)))
    return document


def _extended_entry(written: Any) -> AnyEntry:
    """It may come from a later release, so a field that we do not know may change its meaning."""
    if not (isinstance(written, dict) and written.keys() & {"problem", "program"}):
        raise ValueError("it has neither a problem nor a program")
    entry: AnyEntry
    if "program" in written:
        entry = from_plain(written, ProgramEntry)
    else:
        entry = from_plain(written, Entry)
    check_names(written, entry, allows_notes=False)
    check_entry(entry)
    return entry


def _without_defaults(value: Any) -> dict[str, Any]:
    changed = (f.name for f in fields(value) if getattr(value, f.name) != f.default)
    plain = to_plain(value)
    return {name: plain[name] for name in changed}


def _sort_key(key: Problem | str) -> tuple[bool, str]:
    return (True, key) if isinstance(key, str) else (False, key.as_shape())


def _members(plain: dict[str, Any], indent: str) -> str:
    return f",\n{indent}".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in plain.items())


def _element(written: Any) -> str:
    if isinstance(written, dict):
        return "  {\n    " + _members(written, "    ") + "\n  }"
    return f"  {json.dumps(written)}"
