"""Writing files so that no reader sees half of one, and frozen values to and from JSON."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tuner.core.config import Config, Value
from tuner.core.errors import TunerError

T = TypeVar("T")


def replace_atomically(path: Path, content: bytes) -> None:
    """Leaves the old content or the new, whatever happens. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # a new file, or a disk that has no modes
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk or a read-only folder into one message."""
    try:
        yield
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}") from None


def to_plain(value: object) -> Any:
    """Dataclasses, configs and paths as what `json` can write."""
    return msgspec.to_builtins(value, enc_hook=_plain)


def from_plain(plain: object, kind: type[T]) -> T:
    """The reverse, checking every type. Raises msgspec.ValidationError, which names the place."""
    return msgspec.convert(plain, kind, dec_hook=_rich)


def _plain(value: object) -> object:
    if isinstance(value, Config):
        return dict(value)
    if isinstance(value, Path):
        return str(value)
    raise NotImplementedError(type(value))


def _rich(kind: type, plain: Any) -> object:
    if kind is Config:
        if not (isinstance(plain, dict) and all(isinstance(v, Value) for v in plain.values())):
            raise ValueError("a config maps names to numbers, strings and booleans")
        return Config(plain)
    return kind(plain)
