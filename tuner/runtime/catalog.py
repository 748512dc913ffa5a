"""What the runtime knows: the families, the lookup files, and the routes made from them."""

import os
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tuner.core import forks
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.core.text import expanded, printable
from tuner.families import BACKWARD_NAMES, NAMES, built_in
from tuner.families.family import Family
from tuner.families.user import read_kernel
from tuner.runtime.errors import require_path
from tuner.store.cache import cache_key
from tuner.store.evidence import EvidenceIndex
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, Tiers, lookup_places, read_files

MAX_ROUTES = 1024
MAX_BUCKET_ROUTES = 8192  # a server comes back to each of several hundred, for each kind of layer


class Routes(OrderedDict[object, Callable[..., Any]]):
    """From a call's signature to what serves it. Only this module writes it."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def remember(self, signature: object, route: Callable[..., Any]) -> None:
        with _lock:
            self[signature] = route
            if len(self) > self._most:
                self.popitem(last=False)


routes = Routes(MAX_ROUTES)
bucket_routes = Routes(MAX_BUCKET_ROUTES)  # those of ragged calls

files_key = ""  # it changes with the files that have been read; compiled code is guarded on it

_lock = forks.lock()
_used: list[Path] = []
_kernels: dict[str, Family] = {}
_stamps: object = None
_files: list[LookupFile] = []
_tiers: dict[Device, Tiers] = {}
_evidence: dict[Device, EvidenceIndex] = {}
_problems: dict[Device, list[Problem]] = {}
_warned: set[str] = set()


@forks.delayed()
def use(*paths: str | os.PathLike[str]) -> None:
    """Adds lookup files, and the `.toml` search spaces of your own kernels, to what is served.

    The lookup files are read ahead of the usual ones, the latest first.
    """
    named = [expanded(require_path("path", path)) for path in paths]
    kernels = [read_kernel(path) for path in named if path.suffix.lower() == ".toml"]
    files = [path.resolve() for path in named if path.suffix.lower() != ".toml"]
    for path in files:
        read_lookup(path)  # whoever names a file wants an error, not a warning
    with _lock:
        _kernels.update({kernel.name: kernel for kernel in kernels})
        _clear_routes()
        _used[:] = dict.fromkeys([*reversed(files), *_used])
        refresh()


def family_names(operation: str = "forward") -> tuple[str, ...]:
    """Every family that a lookup entry may name, in the order of preference."""
    return BACKWARD_NAMES if operation == "backward" else (*NAMES, *_kernels)


def family(name: str) -> Family:
    return _kernels.get(name) or built_in(name)


@forks.delayed()
def tiers(device: Device) -> Tiers:
    with _lock:
        read_once()
        if device not in _tiers:
            _tiers[device] = Tiers(_files, device)
        return _tiers[device]


@forks.delayed()
def evidence(device: Device) -> EvidenceIndex:
    with _lock:
        if device not in _evidence:
            _evidence[device] = EvidenceIndex(tiers(device).files, device)
        return _evidence[device]


@forks.delayed()
def tuned_problems(device: Device) -> list[Problem]:
    """Those that have an entry for the device, in the order of their files."""
    with _lock:
        if device not in _problems:
            files = tiers(device).files
            _problems[device] = [entry.problem for file in files for entry in file.lookup.entries]
        return _problems[device]


@forks.delayed()
def refresh() -> None:
    """Reads the lookup files again if any has come, gone or changed."""
    global _stamps, files_key
    with _lock:
        places = lookup_places(_used)
        stamps = [[(path, _stamp(path)) for path in paths] for paths in places]
        if stamps == _stamps:
            return
        complaints: list[str] = []
        _files[:] = read_files(places, complaints.append)
        _tiers.clear()
        _evidence.clear()
        _problems.clear()
        _clear_routes()
        _stamps, files_key = stamps, cache_key(stamps)
    for complaint in complaints:
        warn_once(f"{complaint}. Going on without that file")


def read_once() -> None:
    if _stamps is None:
        refresh()


def forget_routes() -> None:
    with _lock:
        _clear_routes()


def warn_once(message: str) -> None:
    with _lock:
        if message in _warned:
            return
        _warned.add(message)
    warnings.warn(f"attention-tuner: {printable(message)}", RuntimeWarning, stacklevel=2)


def _clear_routes() -> None:
    routes.clear()
    bucket_routes.clear()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
