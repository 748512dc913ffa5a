"""Run folders: a manifest, and a line appended for each finished trial and each final."""

import contextlib
import csv
import fcntl
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from tuner.core import limits
from tuner.core.errors import TunerError, UsageError
from tuner.core.privacy import Aliases
from tuner.core.problem import RELEASED_FIELDS
from tuner.core.table import inert
from tuner.core.text import read_bytes
from tuner.store import released
from tuner.store.damage import check_names, check_record
from tuner.store.files import from_plain, replace_atomically, to_plain, writing
from tuner.store.parsing import parse_json, require_file
from tuner.store.publishing import with_hidden_values, without_private_text
from tuner.store.records import Final, Manifest, Trial

# A run has format 1 if release 0.1 can read its whole manifest. Otherwise it has 2, which that
# release refuses. In format 2 we refuse any field that we do not know, so it can go on growing.
FORMAT = 2
MANIFEST, TRIALS, FINALS, TABLE = "manifest.json", "trials.jsonl", "finals.jsonl", "trials.csv"

RUN_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)  # any other could lead out of `runs`

T = TypeVar("T", Trial, Final)
_COLUMNS = ("status", "time_us", "metric", "error", "tolerance", "compared", "reason")


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    trials: tuple[Trial, ...]
    finals: tuple[Final, ...]  # in the order that they ended; an unfinished run lacks some


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def run_start(runs: Path, run_id: str) -> datetime | None:
    """As its manifest states it, or else its id, to the second. None if neither does."""
    if RUN_NAME.fullmatch(run_id):
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.fromisoformat(read_manifest(runs / run_id).started).astimezone(UTC)
    with contextlib.suppress(ValueError):
        return datetime.strptime(run_id[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    return None


def read_run(folder: Path) -> Run:
    """Raises UsageError, naming the file, if it is missing, damaged or of a newer format."""
    manifest = read_manifest(folder)
    return Run(manifest, _read_lines(folder / TRIALS, Trial), read_finals(folder))


def read_finals(folder: Path) -> tuple[Final, ...]:
    """A problem that was skipped is tried again on resuming, and its later line counts."""
    return tuple({final.problem: final for final in _read_lines(folder / FINALS, Final)}.values())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise UsageError(f"{folder} is not a run folder: it has no {MANIFEST}")
    require_file(path)
    content = read_bytes(path, limits.RECORD_BYTES)
    with _reading(str(path)):
        plain = parse_json(content.decode("utf-8-sig"))
        version = plain.get("format") if isinstance(plain, dict) else None
        if type(version) is int and version > FORMAT:
            raise UsageError(f"it has format {version}; upgrade attention-tuner to read it")
        try:
            check_record(manifest := from_plain(plain, Manifest))
            if version == FORMAT:
                check_names(
                    {n: v for n, v in plain.items() if n != "format"}, manifest, allows_notes=False
                )
        except (ValueError, msgspec.ValidationError) as error:
            hint = "; if a later release wrote it, upgrade attention-tuner" * (version == FORMAT)
            raise UsageError(f"{error}{hint}") from None
        return manifest


class RunWriter:
    """Appends to a run folder, new or interrupted. Only one process at a time may.

    All that it writes is made anonymous. `aliases` has those of users' own spaces, by kernel.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, aliases: Mapping[str, Aliases] | None = None
    ) -> None:
        self.folder, self._aliases = folder, aliases or {}
        text = json.dumps(_plain_manifest(manifest), indent=1)
        limits.RECORD_BYTES.check(len(text) + 1, "the manifest of this workload")
        with writing(folder), contextlib.ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            self._files = {
                name: stack.enter_context(open(folder / name, "a+b", 0, opener=_no_link))
                for name in (TRIALS, FINALS)
            }
            try:
                fcntl.flock(self._files[TRIALS], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TunerError(f"{folder} is being written by another tuner") from None
            for name, file in self._files.items():  # a kill may have torn the last line
                file.truncate(sum(map(len, _lines(folder / name))))
            replace_atomically(folder / MANIFEST, f"{text}\n".encode())
            self._stack = stack.pop_all()

    def add_trial(self, trial: Trial) -> None:
        self._append(TRIALS, trial)

    def add_final(self, final: Final) -> None:
        self._append(FINALS, final)
        # A lookup entry is about to cite this evidence.
        with writing(self.folder):
            for file in self._files.values():
                os.fsync(file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _append(self, name: str, record: T) -> None:
        plain = _published(with_hidden_values(record, self._aliases))
        line = json.dumps(plain, allow_nan=False).encode() + b"\n"
        with writing(self.folder / name):
            while line:  # a disk that is nearly full takes a part, and refuses the rest
                line = line[self._files[name].write(line) :]


def trials_csv(trials: tuple[Trial, ...]) -> str:
    """The columns are problem, kernel, each parameter, and from `status` on the results."""
    parameters = list(dict.fromkeys(name for trial in trials for name in trial.config))
    taken = ("problem", "kernel", *_COLUMNS)
    headings = [f"config.{name}" if name in taken else name for name in parameters]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["problem", "kernel", *headings, *_COLUMNS])
    for trial in trials:
        cells = [trial.problem, trial.kernel, *map(trial.config.get, parameters)]
        cells += [getattr(trial, name) for name in _COLUMNS]
        writer.writerow(inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return text.getvalue()


def _plain_manifest(manifest: Manifest) -> dict[str, Any]:
    """With its format. A field that release 0.1 lacks is written only if it is in use."""
    plain = _published(manifest)
    are_new = [_drop_unused(plain, manifest, released.MANIFEST_FIELDS)]
    for written, row in zip(plain["workload"], manifest.workload, strict=True):
        are_new.append(_drop_unused(written, row, released.ROW_FIELDS))
        _drop_unused(written["problem"], row.problem, RELEASED_FIELDS)
        are_new.append(not released.is_released(row.problem))
    return {"format": FORMAT if any(are_new) else 1} | plain


def _drop_unused(plain: dict[str, Any], value: Any, released_fields: Sequence[str]) -> bool:
    """Removes the newer fields that are at their defaults, and says whether any is left."""
    for field in fields(value):
        if field.name not in released_fields and getattr(value, field.name) == field.default:
            plain.pop(field.name, None)
    return not plain.keys() <= set(released_fields)


def _published(record: Manifest | Trial | Final) -> dict[str, Any]:
    return _present(to_plain(without_private_text(record)))


def _present(plain: Any) -> Any:
    """Without the fields that are None."""
    if isinstance(plain, dict):
        return {name: _present(value) for name, value in plain.items() if value is not None}
    return list(map(_present, plain)) if isinstance(plain, list | tuple) else plain


def _no_link(path: str, flags: int) -> int:
    """A link in a stranger's run could lead to any file of this user's."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _read_lines(path: Path, kind: type[T]) -> tuple[T, ...]:
    records = []
    for number, line in enumerate(_lines(path), 1):
        with _reading(f"{path} line {number}"):
            check_record(record := from_plain(parse_json(line.decode("utf-8-sig")), kind))
            records.append(record)
    return tuple(records)


def _lines(path: Path) -> Iterator[bytes]:
    """Without what follows the last line feed, which is nothing or a line that a kill has torn."""
    if not os.path.lexists(path):
        return
    require_file(path)
    with _reading(str(path)), path.open("rb") as file:
        limits.LOG_BYTES.check(os.fstat(file.fileno()).st_size, "it")
        while (line := file.readline(limits.RECORD_BYTES.most + 1)).endswith(b"\n"):
            yield line
        limits.RECORD_BYTES.check(len(line), "a line")


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"cannot read {place}: {error}") from None
