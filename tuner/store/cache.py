"""Compiled binaries, and notes that one passed the check. Losing any of it only costs time."""

import contextlib
import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from tuner.backends.compiler import Binary, Resources
from tuner.core.paths import cache_folder
from tuner.store.files import replace_atomically

_FORMAT = 1  # part of every key; raise it when an entry's layout or the compilers' flags change
_DIGEST_BYTES = 32


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr((_FORMAT, parts)).encode()).hexdigest()[:40]


def load_binary(key: str) -> Binary | None:
    if (content := _read(_path("binaries", key))) is None:
        return None
    resources, _, code = content.partition(b"\n")
    return Binary(code, Resources(**json.loads(resources)))


def load_latest_binary(prefix: str) -> Binary | None:
    """The newest sound binary among those whose keys begin so."""
    with contextlib.suppress(OSError):
        paths = (cache_folder() / "binaries").glob(f"{prefix}*")
        for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            if binary := load_binary(path.name):
                return binary
    return None


def save_binary(key: str, binary: Binary) -> None:
    resources = json.dumps(asdict(binary.resources)).encode()
    _write(_path("binaries", key), resources + b"\n" + binary.code)


def has_passed(key: str) -> bool:
    return _read(_path("passed", key)) is not None


def note_passed(key: str) -> None:
    _write(_path("passed", key), b"")


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / key


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """The content, or None if the entry is missing, damaged or was saved under another key."""
    try:
        raw = path.read_bytes()
    except OSError:
        return None
    content = raw[_DIGEST_BYTES:]
    return content if raw[:_DIGEST_BYTES] == _digest(path, content) else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # a full or read-only cache just stays as it is
        replace_atomically(path, _digest(path, content) + content)
