"""A new run's manifest, and finding the run that `--resume` goes on with."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tuner.core import limits
from tuner.core.device import Device
from tuner.core.errors import UsageError, quoted
from tuner.core.privacy import Aliases
from tuner.core.text import read_bytes
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.store.parsing import require_file
from tuner.store.publishing import with_restored_values, without_private_text
from tuner.store.records import Candidate, Manifest
from tuner.store.run import (
    FINALS,
    MANIFEST,
    TRIALS,
    Run,
    new_run_id,
    read_manifest,
    read_run,
    run_start,
)

_STATED_KEY = re.compile(rb'"request": "([0-9a-f]{16})"')


def new_manifest(request: Request, **subject: Any) -> Manifest:
    """`subject` has the fields that say what is tuned, and where."""
    return Manifest(
        id=new_run_id(),
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=request.command,
        request=request.key,
        effort=request.effort.name,
        seed=request.seed,
        trials=request.trials,
        budget_s=request.budget_s,
        **subject,
    )


def resumed(
    request: Request,
    manifest: Manifest,
    progress: Progress,
    aliases: Mapping[str, Aliases],
    is_known: Callable[[Candidate], bool],
) -> Run:
    """With `--resume` the run to go on with, and else an empty one with this manifest.

    A run's configs get built and run, so each must be one that `is_known`.
    """
    if not request.resume:
        return Run(manifest, (), ())
    runs = request.folder / "runs"
    run = latest_run(runs, request.key, manifest.device, progress.warn)
    if run is None:
        progress.note("There is no run of this command to resume, so a new one starts.")
        return Run(manifest, (), ())
    run = Run(
        continued(run.manifest, manifest),
        tuple(with_restored_values(trial, aliases) for trial in run.trials),
        tuple(with_restored_values(final, aliases) for final in run.finals),
    )
    folder = runs / run.manifest.id
    chosen = (final.at(position) for final in run.finals for position in (final.winner, final.own))
    for candidate in dict.fromkeys(trial.candidate for trial in (*run.trials, *chosen) if trial):
        if not is_known(candidate):
            raise UsageError(
                f"{folder} is damaged: it holds {quoted(str(candidate))}, which no space allows; "
                "leave out --resume to start a new run"
            )
    for name in (name for name in (TRIALS, FINALS) if not (folder / name).exists()):
        progress.warn(f"{folder / name} is missing, so the run goes on without what it held")
    progress.note(f"Resuming run {run.manifest.id} after {len(run.trials)} trials.")
    return run


def latest_run(
    runs: Path,
    request: str,
    device: Device | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> Run | None:
    """The newest run of a request with this key: on this model of device, if there is one.

    Raises UsageError if a damaged run may be that one. `warn` is told of any other.
    """
    found, damaged = [], {}
    for folder in sorted(filter(_has_begun, runs.glob("*/"))):
        try:
            manifest = read_manifest(folder)
        except UsageError as error:
            damaged[folder] = error
            continue
        if manifest.request == request:
            is_here = device and manifest.device and manifest.device.identity == device.identity
            found.append((bool(is_here), manifest.started, folder))
    is_here, _, latest = max(found, default=(False, "", None))
    for folder, fault in damaged.items():
        is_outdated = latest and (is_here or not device) and _began_before(folder, latest)
        if not is_outdated and _stated_key(folder) in (request, None):
            raise UsageError(
                f"{fault}. It may be the run to resume: mend it, move {folder} away, "
                "or leave out --resume to start a new run"
            )
        warn(f"{fault}. It is not the run to resume")
    if latest is None:
        return None
    run = read_run(latest)
    return replace(run, manifest=replace(run.manifest, id=latest.name))


def continued(old: Manifest, new: Manifest) -> Manifest:
    """The old run under the new limits. Raises UsageError if its trials no longer hold."""
    if changes := _changes(without_private_text(old), without_private_text(new)):
        raise UsageError(
            f"run {old.id} cannot be resumed: {' and '.join(changes)} changed since; "
            "leave out --resume to start a new run"
        )
    return replace(new, id=old.id, started=old.started)


def _has_begun(folder: Path) -> bool:
    """A run that was killed before it had a manifest has nothing in its logs either."""
    with contextlib.suppress(OSError):
        logs = (path for name in (TRIALS, FINALS) if (path := folder / name).exists())
        has_records = any(path.stat().st_size for path in logs)
        return not folder.name.startswith(".") and (has_records or (folder / MANIFEST).exists())
    return True


def _began_before(damaged: Path, other: Path) -> bool:
    """Only its name dates a damaged run, and only to the second."""
    first, second = (run_start(folder.parent, folder.name) for folder in (damaged, other))
    return bool(first and second and first < second.replace(microsecond=0))


def _stated_key(folder: Path) -> str | None:
    """The key of the request, if what is left of a damaged manifest still has it."""
    with contextlib.suppress(UsageError):
        require_file(folder / MANIFEST)
        if found := _STATED_KEY.search(read_bytes(folder / MANIFEST, limits.RECORD_BYTES)):
            return found[1].decode()
    return None


def _changes(old: Manifest, new: Manifest) -> list[str]:
    if (old.device and old.device.identity) != (new.device and new.device.identity):
        return [f"the device (it was {old.device.name if old.device else 'none'})"]
    changes = ["the workload"] if old.workload != new.workload else []
    # The manifest has one effort and one seed, and the report states them of every trial.
    if old.effort != new.effort:
        changes.append(f"the effort (it was --{old.effort})")
    if old.machine != new.machine:
        changes.append(f"the machine (it was {old.machine})")
    if old.seed != new.seed:
        changes.append(f"the seed (it was {old.seed})")
    if old.timing is not new.timing:
        changes.append(f"the timing method (it was {old.timing.phrase})")
    before, after = ({space.kernel: space for space in m.spaces} for m in (old, new))
    if before.keys() != after.keys():
        changes.append("the choice of kernels")
    for name in before.keys() & after.keys():
        if before[name].text != after[name].text:
            changes.append(f"the search space {after[name].file}")
        if before[name].source_hash != after[name].source_hash:
            changes.append(f"the source of {name}")
    if old.versions.get("compiler") != new.versions.get("compiler"):
        changes.append(f"the compiler (it was {old.versions.get('compiler')})")
    return changes
