"""Lookup files: for one model of device, the best kernel for each problem."""

import contextlib
import difflib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import msgspec

from tuner.core.config import Config
from tuner.core.device import VENDORS, Device
from tuner.core.errors import TunerError, UsageError, unknown
from tuner.core.limits import FILE_BYTES, LARGEST_FIGURE, SMALLEST_FIGURE
from tuner.core.problem import Problem
from tuner.core.text import read_text
from tuner.core.timing import TimingMethod
from tuner.store.files import from_plain, replace_atomically, to_plain
from tuner.store.parsing import parse_json, require_file

FORMAT = 1
SCHEMA = Path(__file__).with_name("lookup.schema.json")

# By vendor, the patterns of `arch` and the choices of `matrix_units`.
_ARCHS = {
    "nvidia": "sm_[1-9][0-9]{1,2}",
    "amd": "gfx[0-9a-f]{3,4}",
    "cpu": "avx512_bf16|avx512|avx2|sse2|neon",
}
_UNITS = {"nvidia": ("none", "mma", "wgmma"), "amd": ("none", "wmma", "mfma"), "cpu": ("none",)}
_LONGEST_STEM = 120
_SHELLS_PIPES = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/[0-9]+")  # as of `<(git show ...)`


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A kernel, and what a final measured of it."""

    kernel: str  # a family's name, or "torch" with the config {"backend": name}
    config: Config
    time_us: float
    interval_us: tuple[float, float]
    error: float
    tolerance: float
    source_hash: str  # empty for PyTorch
    compiler: str  # for PyTorch, its version


@dataclass(frozen=True)
class Baseline:
    """PyTorch's fastest back end in the same final."""

    backend: str
    time_us: float


@dataclass(frozen=True, kw_only=True)
class Entry(Choice):
    problem: Problem
    baseline: Baseline | None = None
    run: str
    own: Choice | None = None  # the best of our kernels, where PyTorch won
    timing: TimingMethod = TimingMethod.BACK_TO_BACK
    noisy: bool = False  # it was chosen on a busy machine, so its times prove little

    @property
    def choices(self) -> tuple[Choice, ...]:
        """The winner, and then our own best where that is another."""
        return (self, self.own) if self.own else (self,)

    @property
    def evidence_rank(self) -> tuple[bool, bool]:
        """The lower, the more its times say of a model. Compare times only within one rank."""
        return self.noisy, self.timing is TimingMethod.BACK_TO_BACK


@dataclass(frozen=True)
class Lookup:
    device: Device
    entries: tuple[Entry, ...]


Replaces = Callable[[Entry, Entry], bool]  # of a new entry and the old one for its problem


class OtherDevice(UsageError):
    """The file holds another model's entries."""


def read_lookup(path: Path) -> Lookup:
    """Raises UsageError, naming the file, if it is damaged or of a newer format."""
    return _read(path)[0]


def lookup_text(lookup: Lookup) -> str:
    """Sorted by problem, with one field a line, so that diffs are short."""
    written = {entry.problem: _plain_entry(entry) for entry in lookup.entries}
    return _text({"format": FORMAT, "device": to_plain(lookup.device)}, written)


def lookup_path(folder: Path, device: Device) -> Path:
    """Where this device's file in `folder` is, or will be."""
    return _find(folder, device)[0]


def open_lookup(folder: Path, device: Device) -> tuple[Path, Lookup]:
    """That path and what it holds. Raises UsageError as `read_lookup` does."""
    path, lookup = _find(folder, device)
    return path, lookup or (read_lookup(path) if path.exists() else Lookup(device, ()))


def store_entries(folder: Path, device: Device, entries: Iterable[Entry]) -> Path:
    """Updates this device's file in `folder`, and returns its path."""
    return update_folder(folder, device, list(entries), lambda new, old: True)[0]


def update_folder(
    folder: Path,
    device: Device,
    entries: Sequence[Entry],
    replaces: Replaces,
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
    entries: Iterable[Entry],
    replaces: Replaces = lambda new, old: True,
) -> Lookup:
    """Adds the entries, each in place of one for the same problem if it `replaces` that.

    The rest stay as they are written, with whatever fields this release does not know. A file
    in which nothing changes is not written. Returns what the file then holds.
    """
    from filelock import FileLock

    target = Path(os.path.realpath(path))  # replacing a link would leave its file behind
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f"{target.name}.lock")):
            empty = Lookup(device, ())
            old, head = _read(path) if target.exists() else (empty, json.loads(lookup_text(empty)))
            if old.device.identity != device.identity:
                raise OtherDevice(f"{path} belongs to another device, {old.device.name!r}")
            held = {entry.problem: entry for entry in old.entries}
            written = dict(zip(held, head.pop("entries"), strict=True))
            added = {}
            for entry in entries:
                if entry.problem not in held or replaces(entry, held[entry.problem]):
                    written.pop(entry.problem, None)  # the key has a layout too
                    held[entry.problem] = entry
                    written[entry.problem] = added[entry.problem] = _plain_entry(entry)
            if added or not target.exists():
                _require_readable(path, _text(head, added))
                _replace(target, _text(head, written))
            return Lookup(old.device, tuple(held.values()))
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}; it is unchanged") from None


def _require_readable(path: Path, text: str) -> None:
    """One bad entry would cost the whole file."""
    try:
        _parse(parse_json(text))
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


def _plain_entry(entry: Entry) -> dict[str, Any]:
    plain = {"problem": None} | to_plain(entry) | {"problem": entry.problem.stated()}
    defaults = {"timing": Entry.timing, "noisy": Entry.noisy}
    return {name: value for name, value in plain.items() if value != defaults.get(name)}


def _text(head: dict[str, Any], entries: dict[Problem, dict[str, Any]]) -> str:
    def lines(plain: dict[str, Any], indent: str) -> str:
        return f",\n{indent}".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in plain.items())

    ordered = sorted(entries, key=Problem.as_shape)
    body = ",\n".join("  {\n    " + lines(entries[key], "    ") + "\n  }" for key in ordered)
    return "{" + lines(head, " ") + f',\n "entries": [\n{body}\n]}}\n'


def _find(folder: Path, device: Device) -> tuple[Path, Lookup | None]:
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
    for path in sorted(set(folder.glob("*.json")).difference(named)):
        with contextlib.suppress(UsageError):
            if (lookup := read_lookup(path)).device.identity == device.identity:
                return path, lookup
    return next((path for path in named if not os.path.lexists(path)), named[-1]), None


def _read(path: Path) -> tuple[Lookup, dict[str, Any]]:
    if not _SHELLS_PIPES.fullmatch(str(path)):
        require_file(path)
    text = read_text(path)
    try:
        plain = parse_json(text)
        version = plain.get("format") if isinstance(plain, dict) else None
        if type(version) is int and version == FORMAT:
            return _parse(plain), plain
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is damaged ({error}); mend it or move it away") from None
    if type(version) is int and version > FORMAT:
        raise UsageError(f"{path} has format {version}; upgrade attention-tuner to read it")
    found = "it states no format" if version is None else f"its format is {version!r}, not {FORMAT}"
    raise UsageError(f"{path} is not a lookup file: {found}")


def _parse(plain: dict[str, Any]) -> Lookup:
    lookup = from_plain(plain, Lookup)
    _check_names(plain["device"], lookup.device)
    check_device(lookup.device)
    numbers: dict[Problem, int] = {}
    for number, (entry, written) in enumerate(
        zip(lookup.entries, plain["entries"], strict=True), 1
    ):
        try:
            _check_names(written, entry)
            _check_figures(entry)
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
        if (first := numbers.setdefault(entry.problem, number)) != number:
            raise ValueError(f"entries {first} and {number} are both for {entry.problem}")
    return lookup


def _check_names(plain: dict[str, Any], value: Any) -> None:
    """A misspelt field would silently take its default, and a problem has no room for notes."""
    known = [field.name for field in fields(value)]
    for name in plain:
        if name not in known:
            absent = [other for other in known if other not in plain]
            if isinstance(value, Problem) or difflib.get_close_matches(name, absent, cutoff=0.85):
                raise unknown(f"{type(value).__name__.lower()} field", name, known)
        elif is_dataclass(inner := getattr(value, name)):
            _check_names(plain[name], inner)


def check_device(device: Device) -> None:
    """Raises ValueError for facts that no device has."""
    if device.vendor not in VENDORS:
        raise unknown("vendor", device.vendor, VENDORS)
    if not re.fullmatch(_ARCHS[device.vendor], device.arch):
        raise ValueError(f"{device.arch!r} is not an arch of the vendor {device.vendor}")
    if device.matrix_units not in _UNITS[device.vendor]:
        raise unknown(f"{device.vendor} matrix_units", device.matrix_units, _UNITS[device.vendor])
    if device.vendor != "cpu" and device.warp_size not in (32, 64):
        raise ValueError(f"a GPU's warp_size must be 32 or 64, not {device.warp_size}")
    for name, value in vars(device).items():
        least = 1 if name == "multiprocessors" else 0
        most = 2**50 if name in ("memory_bytes", "cache_bytes") else 2**24
        if isinstance(value, int) and not least <= value <= most:
            raise ValueError(f"the device's {name} must be from {least} to {most}, not {value}")


def _check_figures(entry: Entry) -> None:
    timed: tuple[Choice | Baseline | None, ...] = (entry, entry.own, entry.baseline)
    if (shortest := min(one.time_us for one in timed if one)) <= 0:
        raise ValueError(f"time_us must be above 0, not {shortest}")
    figures = [one.time_us for one in timed if one]
    figures += (x for c in entry.choices for x in (*c.interval_us, c.error, c.tolerance))
    if shortest < SMALLEST_FIGURE or max(figures) > LARGEST_FIGURE:
        raise ValueError(f"a figure is outside the limits, {SMALLEST_FIGURE} to {LARGEST_FIGURE}")
    for choice in entry.choices:
        if not 0 <= choice.interval_us[0] <= choice.interval_us[1]:
            raise ValueError(f"interval_us {list(choice.interval_us)} must be [low, high]")
        if min(choice.error, choice.tolerance) < 0:
            raise ValueError("error and tolerance cannot be negative")
