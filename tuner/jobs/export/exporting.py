"""Which entries an export takes, and writing its files without harming any other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.problem import RELEASED_FEATURES, Problem
from tuner.families import NAMES, built_in
from tuner.jobs.export.header import HEADER, HeaderRow, header_text
from tuner.jobs.export.needs import launched, selected
from tuner.jobs.export.source import PORTABLE, is_portable, source_texts
from tuner.jobs.lookups.places import is_folder, local_devices, named_files
from tuner.jobs.lookups.standing import Judge
from tuner.store.files import replace_atomically, writing
from tuner.store.lookup import Choice, Entry
from tuner.store.released import is_released
from tuner.store.tiers import LookupFile, lookup_places, read_files, serving_files

_STAMP = b"// Written by `python -m tuner export`, which will replace this file.\n"
_TUNE_FOR_EXPORT = (
    f"only {' and '.join(PORTABLE)} kernels can be exported; to tune for export, on the GPU run "
    f"`python -m tuner {' '.join(f'--kernel {name}' for name in PORTABLE)} --out NEW_FOLDER` with "
    "your --workload or --shape, and export that folder"
)


class Format(StrEnum):
    HEADER = "header"  # the tables, and the choice among them
    SOURCE = "source"  # the kernels and their launcher too


@dataclass(frozen=True)
class Omission:
    lookup: Path
    problem: str  # as --shape takes it; empty for an entry that could not be read
    reason: str


@dataclass(frozen=True)
class Exported:
    out: Path
    files: tuple[Path, ...]
    lookups: tuple[Path, ...]
    entries: int
    programs: int
    kernels: int  # each has a .cu file
    archs: tuple[str, ...]  # that those were tuned on
    omitted: tuple[Omission, ...]


def export(
    paths: Sequence[Path],
    form: Format,
    out: Path | None,
    problems: Sequence[Problem],
    warn: Warn,
) -> Exported:
    """Of the named files and folders or, with none, of the files that serve this machine.

    With `problems`, it takes only the entries that serve those, on the files' or this machine's
    devices.
    """
    devices = [] if paths else list(local_devices(warn).values())
    files = named_files(paths) if paths else _serving(devices, warn)
    omitted: list[Omission] = []
    rows = list(_rows(files, omitted, warn))
    programs = sum(len(file.lookup.programs) for file in files)
    if not (rows or (programs and form is Format.HEADER)):
        why = f" ({omitted[0].reason})" if omitted else ""
        why += "; only --format header carries whole programs" * bool(programs)
        raise UsageError(f"{', '.join(str(file.path) for file in files)}: no entry can run{why}")
    if problems:
        devices = devices or list(dict.fromkeys(row.device for row in rows))
        rows = _needed(files, rows, devices, problems, form, warn)

    texts = {HEADER: header_text(files, rows)}
    if form is Format.HEADER:
        out = out or Path(HEADER)
        out = out / HEADER if is_folder(out) else out
        contents, portable = {out: texts[HEADER]}, []
    else:
        out = out or Path("attention_tuner")
        portable = _portable(files, rows, omitted, warn)
        texts |= source_texts(rows)
        contents = {out / name: text for name, text in texts.items()}
    _write(contents, out if portable else None)
    return Exported(
        out=out,
        files=tuple(contents),
        lookups=tuple(file.path for file in files),
        entries=len(portable or rows),
        programs=programs,
        kernels=sum(name.endswith(".cu") and name != "launch.cu" for name in texts),
        archs=tuple(dict.fromkeys(row.device.arch for row in portable)),
        omitted=tuple(omitted),
    )


def _serving(devices: Sequence[Device], warn: Warn) -> list[LookupFile]:
    found = read_files(lookup_places(), warn)
    serving = {file.path for device in devices for file in serving_files(found, device)}
    if not serving:
        raise UsageError("no lookup file serves this machine; tune first, or name a file to export")
    return [file for file in found if file.path in serving]


def _rows(files: Sequence[LookupFile], omitted: list[Omission], warn: Warn) -> Iterator[HeaderRow]:
    for number, file in enumerate(files):
        device, stale = file.lookup.device, 0
        entries = _expressible(file, omitted, warn)
        standings = Judge().standings(file, entries)
        for entry in entries:
            usable = []
            for choice, found in zip(entry.choices, standings[entry.problem], strict=True):
                stale += found.state == "stale"
                if found.state != "skipped":
                    usable.append(_completed(choice))
                    continue
                omitted.append(Omission(file.path, entry.problem.as_shape(), found.reason))
                warn(f"{file.path}: leaving out {_name(choice, entry)}: {found.reason}")
            if usable:
                own = next((c for c in usable if not c.candidate.library), None)
                yield HeaderRow(number, device, entry.problem, usable[0], own)
        if stale:
            warn(
                f"{file.path} was tuned with another kernel source (stale entries: {stale}); "
                f"`python -m tuner reproduce {file.path}` checks and times them again"
            )


def _needed(
    files: Sequence[LookupFile],
    rows: Sequence[HeaderRow],
    devices: Sequence[Device],
    problems: Sequence[Problem],
    form: Format,
    warn: Warn,
) -> list[HeaderRow]:
    serving = selected if form is Format.HEADER else launched
    needed: set[HeaderRow] = set()
    gaps = []
    for device in devices:
        found = {p: serving(files, rows, device, p) if is_released(p) else [] for p in problems}
        needed.update(*found.values())
        unserved = [problem for problem in problems if not found[problem]]
        # A CPU with no entry at all is only there because every machine has one.
        if unserved and (device.vendor != "cpu" or len(unserved) < len(problems)):
            gaps.append(
                f"on {device.name}, nothing serves {len(unserved)} of the {len(problems)} problems "
                f"(such as {unserved[0]})"
            )
    mend = "tune them first" if form is Format.HEADER else _TUNE_FOR_EXPORT
    if not needed:
        raise UsageError(f"no entry serves any of these problems; {mend}")
    for gap in gaps:
        warn(f"{gap}; {mend}")
    return [row for row in rows if row in needed]


def _expressible(file: LookupFile, omitted: list[Omission], warn: Warn) -> list[Entry]:
    """In C++, an entry with a feature that `Problem` lacks there would pass for one without it."""
    beyond = [entry.problem for entry in file.lookup.entries if not is_released(entry.problem)]
    omitted += (Omission(file.path, problem.as_shape(), _lack(problem)) for problem in beyond)
    if beyond:
        first = beyond[0]
        warn(f"{file.path}: leaving out {first} (entries: {len(beyond)}): {_lack(first)}")
    for unread in file.lookup.unread:
        omitted.append(Omission(file.path, "", f"this release cannot read it: {unread.reason}"))
        warn(f"{file.path}: leaving out an entry, since {omitted[-1].reason}")
    return [entry for entry in file.lookup.entries if is_released(entry.problem)]


def _lack(problem: Problem) -> str:
    unknown = ", ".join(sorted(problem.features - RELEASED_FEATURES))
    return f"the exported C++ knows only dense, forward attention, and not {unknown}"


def _name(choice: Choice, entry: Entry) -> str:
    return f"the {choice.kernel} entry for {entry.problem}"


def _completed(choice: Choice) -> Choice:
    if choice.kernel not in NAMES:
        return choice
    return replace(choice, config=built_in(choice.kernel).complete(choice.config))


def _portable(
    files: Sequence[LookupFile],
    rows: Sequence[HeaderRow],
    omitted: list[Omission],
    warn: Warn,
) -> list[HeaderRow]:
    others = [row for row in rows if not is_portable(row)]
    names = ", ".join(dict.fromkeys((row.own or row.fastest).kernel for row in others))
    if len(others) == len(rows):
        raise UsageError(f"every entry is won by {names}, and {_TUNE_FOR_EXPORT}")
    for row in others:
        reason = f"{(row.own or row.fastest).kernel} cannot be exported"
        omitted.append(Omission(files[row.file].path, row.problem.as_shape(), reason))
    if others:
        warn(
            f"no kernel is written for {len(others)} of the {len(rows)} entries, won by {names} "
            f"(such as {others[0].problem}), so their calls fail or take a kernel tuned for other "
            f"sizes: {_TUNE_FOR_EXPORT}"
        )
    return [row for row in rows if is_portable(row)]


def _write(contents: dict[Path, str], folder: Path | None) -> None:
    """An earlier export's kernels are removed from `folder`, since a build would take them too."""
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and --format source writes a folder")
    for path in contents:
        if path.exists() and not _is_ours(path):
            raise UsageError(
                f"{path} was not written by an export; move it or choose another --out"
            )
    for path, text in contents.items():
        with writing(path):
            replace_atomically(path, _STAMP + text.encode())
    for path in folder.glob("*.cu") if folder else ():
        with writing(path):
            if path not in contents and _is_ours(path) and path.stat().st_size:
                path.unlink()


def _is_ours(path: Path) -> bool:
    """An empty file has nothing to lose."""
    return path.is_file() and path.read_bytes()[: len(_STAMP) - 1] in (b"", _STAMP[:-1])
