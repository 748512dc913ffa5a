"""Run folders: a manifest, and a line appended for each finished trial and each final."""

import contextlib
import csv
import fcntl
import io
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from tuner.core.errors import TunerError, UsageError
from tuner.core.table import inert
from tuner.store.files import from_plain, replace_atomically, to_plain, writing
from tuner.store.privacy import anonymous
from tuner.store.records import Final, Manifest, Trial

FORMAT = 1
MANIFEST, TRIALS, FINALS, TABLE = "manifest.json", "trials.jsonl", "finals.jsonl", "trials.csv"

T = TypeVar("T")
_FREE_TEXT = ("reason", "output", "notes", "skipped", "remark")
_EXACT_TEXT = ("command", "text")  # to be run or parsed again
_COLUMNS = ("status", "time_us", "metric", "error", "tolerance", "compared", "reason")


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    trials: tuple[Trial, ...]
    finals: tuple[Final, ...]  # in the order that they ended; an unfinished run lacks some


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"


def read_run(folder: Path) -> Run:
    """Raises UsageError, naming the file, if it is missing, damaged or of a newer format."""
    manifest = read_manifest(folder)
    # A problem that was skipped is tried again on resuming, and its later line counts.
    finals = {final.problem: final for final in _read_lines(folder / FINALS, Final)}
    return Run(manifest, _read_lines(folder / TRIALS, Trial), tuple(finals.values()))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {MANIFEST}")
    with _reading(str(path)):
        plain = json.loads(path.read_bytes())
        version = plain.get("format") if isinstance(plain, dict) else None
        if type(version) is int and version > FORMAT:
            raise UsageError(f"it has format {version}; upgrade attention-tuner to read it")
        return from_plain(plain, Manifest)


class RunWriter:
    """Appends to a run folder, new or interrupted. Only one process at a time may."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        with writing(folder), contextlib.ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            self._files = {
                name: stack.enter_context((folder / name).open("a+b", buffering=0))
                for name in (TRIALS, FINALS)
            }
            try:
                fcntl.flock(self._files[TRIALS], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TunerError(f"{folder} is being written by another tuner") from None
            for file in self._files.values():
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)  # a kill may have torn the last line
            text = json.dumps({"format": FORMAT} | _published(to_plain(manifest)), indent=1)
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

    def write_table(self) -> None:
        with writing(self.folder / TABLE):
            table = trials_csv(_read_lines(self.folder / TRIALS, Trial))
            replace_atomically(self.folder / TABLE, table.encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _append(self, name: str, record: Trial | Final) -> None:
        line = json.dumps(_published(to_plain(record)), allow_nan=False).encode() + b"\n"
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


def _published(plain: Any, key: str = "") -> Any:
    """Without the fields that are None, and without private names in its free text."""
    if isinstance(plain, dict) and key != "config":
        return {name: _published(v, name) for name, v in plain.items() if v is not None}
    if isinstance(plain, list | tuple):
        return [_published(item, key) for item in plain]
    if isinstance(plain, str) and key in (*_FREE_TEXT, *_EXACT_TEXT):
        return anonymous(plain, paths_only=key in _EXACT_TEXT)
    return plain


def _read_lines(path: Path, kind: type[T]) -> tuple[T, ...]:
    with _reading(str(path)):
        # What follows the last line feed is empty, or a line that a kill has torn.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate(lines, 1):
        with _reading(f"{path} line {number}"):
            records.append(from_plain(json.loads(line), kind))
    return tuple(records)


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"cannot read {place}: {error}") from None
