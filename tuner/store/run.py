"""Run folders: a manifest, and a line appended for each finished trial and each final."""

import contextlib
import csv
import fcntl
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.privacy import Parameters, anonymous, hidden
from tuner.core.table import inert
from tuner.store.damage import check_record
from tuner.store.files import from_plain, replace_atomically, to_plain, writing
from tuner.store.parsing import parse_json, require_file
from tuner.store.records import Final, Manifest, Trial

FORMAT = 1
MANIFEST, TRIALS, FINALS, TABLE = "manifest.json", "trials.jsonl", "finals.jsonl", "trials.csv"

MAX_RECORD_BYTES = 64 * 2**20  # of the manifest, and of one line
MAX_FILE_BYTES = 2**30  # some two million trials

T = TypeVar("T", Trial, Final)
# What users and their programs wrote. Any other text is ours, and only a path in it is private.
_USERS_TEXT = ("reason", "output", "notes", "skipped", "remark", "command", "text", "group")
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
    if not re.fullmatch(r"[0-9]{8}-[0-9]{6}-\w+", run_id):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(read_manifest(runs / run_id).started).astimezone(UTC)
    with contextlib.suppress(ValueError):
        return datetime.strptime(run_id[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    return None


def read_run(folder: Path) -> Run:
    """Raises UsageError, naming the file, if it is missing, damaged or of a newer format."""
    manifest = read_manifest(folder)
    # A problem that was skipped is tried again on resuming, and its later line counts.
    finals = {final.problem: final for final in _read_lines(folder / FINALS, Final)}
    return Run(manifest, _read_lines(folder / TRIALS, Trial), tuple(finals.values()))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise UsageError(f"{folder} is not a run folder: it has no {MANIFEST}")
    _require_size(path, MAX_RECORD_BYTES)
    with _reading(str(path)), path.open("rb") as file:
        plain = parse_json(file.read(path.stat().st_size).decode("utf-8-sig"))
        version = plain.get("format") if isinstance(plain, dict) else None
        if type(version) is int and version > FORMAT:
            raise UsageError(f"it has format {version}; upgrade attention-tuner to read it")
        check_record(manifest := from_plain(plain, Manifest))
        return manifest


def incomplete_files(folder: Path) -> list[Path]:
    """Those of a run's two logs that are missing, or whose last line has no end."""

    def is_whole(path: Path) -> bool:
        with _reading(str(path)), path.open("rb") as file:
            file.seek(max(path.stat().st_size - 1, 0))
            return file.read(1) in (b"", b"\n")

    paths = (folder / TRIALS, folder / FINALS)
    return [path for path in paths if not (path.is_file() and is_whole(path))]


class RunWriter:
    """Appends to a run folder, new or interrupted. Only one process at a time may.

    All that it writes is made anonymous. `parameters` has, by kernel, those of users' own spaces.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, parameters: Mapping[str, Parameters] | None = None
    ) -> None:
        self.folder, self._parameters = folder, parameters or {}
        text = json.dumps({"format": FORMAT} | self._published(to_plain(manifest)), indent=1)
        if len(text) >= MAX_RECORD_BYTES:
            raise UsageError(f"{len(manifest.workload):,} rows are too many for one run; split them")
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

    def write_table(self) -> None:
        with writing(self.folder / TABLE):
            table = trials_csv(_read_lines(self.folder / TRIALS, Trial))
            replace_atomically(self.folder / TABLE, table.encode(errors="backslashreplace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _append(self, name: str, record: Trial | Final) -> None:
        line = json.dumps(self._published(to_plain(record)), allow_nan=False).encode() + b"\n"
        with writing(self.folder / name):
            while line:  # a disk that is nearly full takes a part, and refuses the rest
                line = line[self._files[name].write(line) :]

    def _published(self, plain: Any, key: str = "") -> Any:
        """Without the fields that are None, and without private names in any text."""
        if isinstance(plain, dict):
            if "config" in plain and plain.get("kernel") in self._parameters:
                config = hidden(plain["config"], self._parameters[plain["kernel"]])
                return self._published(plain | {"config": config})
            is_ours = key != "config"  # a parameter may have the name of one of our fields
            present = ((name, value) for name, value in plain.items() if value is not None)
            return {name: self._published(value, name * is_ours) for name, value in present}
        if isinstance(plain, Config):
            return dict(plain)
        if isinstance(plain, list | tuple):
            return [self._published(item, key) for item in plain]
        return anonymous(plain, key not in _USERS_TEXT) if isinstance(plain, str) else plain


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
    _require_size(path, MAX_FILE_BYTES)
    with _reading(str(path)), path.open("rb") as file:
        while (line := file.readline(MAX_RECORD_BYTES)).endswith(b"\n"):
            yield line
        if len(line) == MAX_RECORD_BYTES:
            raise ValueError(f"a line is over the limit of {MAX_RECORD_BYTES >> 20} MiB")


def _require_size(path: Path, most_bytes: int) -> None:
    require_file(path)
    with _reading(str(path)):
        if path.stat().st_size > most_bytes:
            raise ValueError(f"it is over the limit of {most_bytes >> 20:,} MiB")


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"cannot read {place}: {error}") from None
