"""A new run's manifest, and finding the run that `--resume` goes on with."""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.store.privacy import anonymous
from tuner.store.records import Manifest
from tuner.store.run import Run, new_run_id, read_manifest, read_run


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


def resumed(request: Request, manifest: Manifest, progress: Progress) -> Run:
    """With `--resume` the run to go on with, and else an empty one with this manifest."""
    if not request.resume:
        return Run(manifest, (), ())
    run = latest_run(request.folder / "runs", request.key, manifest.device)
    if run is None:
        progress.note("There is no run of this command to resume, so a new one starts.")
        return Run(manifest, (), ())
    run = replace(run, manifest=continued(run.manifest, manifest))
    progress.note(f"Resuming run {run.manifest.id} after {len(run.trials)} trials.")
    return run


def latest_run(runs: Path, request: str, device: Device | None = None) -> Run | None:
    """The newest run of a request with this key: on this model of device, if there is one."""
    found = []
    for folder in runs.glob("*/"):
        with contextlib.suppress(UsageError):  # killed before it had a manifest, or not ours
            if (manifest := read_manifest(folder)).request == request:
                is_here = device and manifest.device and manifest.device.identity == device.identity
                found.append((bool(is_here), manifest.started, folder))
    if not found:
        return None
    folder = max(found)[-1]
    run = read_run(folder)
    return replace(run, manifest=replace(run.manifest, id=folder.name))


def continued(old: Manifest, new: Manifest) -> Manifest:
    """The old run under the new limits. Raises UsageError if its trials no longer hold."""
    if changes := _changes(old, new):
        raise UsageError(
            f"run {old.id} cannot be resumed: {' and '.join(changes)} changed since; "
            "leave out --resume to start a new run"
        )
    return replace(new, id=old.id, started=old.started)


def _changes(old: Manifest, new: Manifest) -> list[str]:
    if (old.device and old.device.identity) != (new.device and new.device.identity):
        return [f"the device (it was {old.device.name if old.device else 'none'})"]
    changes = ["the workload"] if old.workload != new.workload else []
    # The manifest has one effort and one seed, and the report states them of every trial.
    if old.effort != new.effort:
        changes.append(f"the effort (it was --{old.effort})")
    if old.seed != new.seed:
        changes.append(f"the seed (it was {old.seed})")
    before, after = ({space.kernel: space for space in m.spaces} for m in (old, new))
    if before.keys() != after.keys():
        changes.append("the choice of kernels")
    for name in before.keys() & after.keys():
        if before[name].text != anonymous(after[name].text, paths_only=True):
            changes.append(f"the search space {after[name].file}")
        if before[name].source_hash != after[name].source_hash:
            changes.append(f"the source of {name}")
    if old.versions.get("compiler") != new.versions.get("compiler"):
        changes.append(f"the compiler (it was {old.versions.get('compiler')})")
    return changes
