"""Finds what a command's arguments stand for: lookup files, their runs, this machine's devices."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import TunerError, UsageError, Warn
from tuner.core.problem import Problem
from tuner.core.workload import parse_shape, read_workload
from tuner.store.lookup import read_lookup
from tuner.store.run import MANIFEST, RUN_NAME, TRIALS
from tuner.store.tiers import LookupFile


def expand(paths: Iterable[Path]) -> list[list[Path]]:
    """For each path, that file or the lookup files in that folder."""
    places = [sorted(path.glob("*.json")) if path.is_dir() else [path] for path in paths]
    for place in places:
        for path in place:
            if not path.exists():
                raise UsageError(f"{path} does not exist")
            if path.name == MANIFEST and path.with_name(TRIALS).exists():
                raise UsageError(
                    f"{path.parent} is a run folder, not a lookup file; `python -m tuner report "
                    f"{shlex.quote(str(path.parent))}` describes it, and its winners are in the "
                    f"lookup file in {os.path.normpath(path.parent / '..' / '..')}"
                )
    return places


def is_folder(out: Path) -> bool:
    """Of an --out that may be either. One that is yet to be made is a file if it has a suffix."""
    return out.is_dir() if out.exists() else not out.suffix


def named_paths(paths: Sequence[Path]) -> list[list[Path]]:
    """As `expand`, but there must be at least one file."""
    if not any(places := expand(paths)):
        raise UsageError(f"there is no lookup file in {', '.join(map(str, paths))}")
    return places


def named_files(paths: Sequence[Path]) -> list[LookupFile]:
    """Whoever names a file wants an error for it, not a warning."""
    places = enumerate(named_paths(paths))
    return [LookupFile(path, read_lookup(path), n) for n, place in places for path in place]


def named_problems(workloads: Iterable[str], shapes: Iterable[str]) -> list[Problem]:
    rows = [*(row for name in workloads for row in read_workload(name)), *map(parse_shape, shapes)]
    return list(dict.fromkeys(row.problem for row in rows))


def run_folder(lookup: Path, run: str) -> Path | None:
    """Where an entry's evidence belongs, or None if its `run` would lead anywhere else."""
    return lookup.parent / "runs" / run if RUN_NAME.fullmatch(run) else None


def local_devices(warn: Warn) -> dict[str, Device]:
    import torch

    from tuner.backends import open_backend

    devices = {}
    for name in (*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"):
        try:
            devices[name] = open_backend(name).device
        except (TunerError, RuntimeError) as error:
            warn(f"{name} cannot be opened ({error}); see `python -m tuner doctor`")
    return devices
