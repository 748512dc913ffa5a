"""Finds what a command's arguments stand for: lookup files, their runs, this machine's devices."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import TunerError, UsageError
from tuner.store.lookup import Entry, read_lookup
from tuner.store.run import RUN_NAME
from tuner.store.tiers import LookupFile

Complain = Callable[[str], None]


def expand(paths: Iterable[Path]) -> list[list[Path]]:
    """For each path, that file or the lookup files in that folder."""
    places = [sorted(path.glob("*.json")) if path.is_dir() else [path] for path in paths]
    for place in places:
        for path in place:
            if not path.exists():
                raise UsageError(f"{path} does not exist")
    return places


def is_folder(out: Path) -> bool:
    """Of an --out that may be either. One that is yet to be made is a file if it has a suffix."""
    return out.is_dir() if out.exists() else not out.suffix


def named_files(paths: Sequence[Path]) -> list[LookupFile]:
    """Whoever names a file wants an error for it, not a warning."""
    places = list(enumerate(expand(paths)))
    files = [LookupFile(path, read_lookup(path), n) for n, place in places for path in place]
    if not files:
        raise UsageError(f"there is no lookup file in {', '.join(map(str, paths))}")
    return files


def run_folder(lookup: Path, entry: Entry) -> Path | None:
    """Where the entry's evidence belongs, or None if its `run` would lead anywhere else."""
    return lookup.parent / "runs" / entry.run if RUN_NAME.fullmatch(entry.run) else None


def local_devices(complain: Complain) -> dict[str, Device]:
    import torch

    from tuner.backends import open_backend

    devices = {}
    for name in (*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"):
        try:
            devices[name] = open_backend(name).device
        except (TunerError, RuntimeError) as error:
            complain(f"{name} cannot be opened ({error}); see `python -m tuner doctor`")
    return devices
