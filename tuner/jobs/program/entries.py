"""A program's entry in its card's lookup file: the one to defend, and the one to store."""

from pathlib import Path

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.privacy import Aliases
from tuner.jobs.program.spec import ProgramSpec
from tuner.store.entries import Lookup, ProgramEntry
from tuner.store.lookup import open_lookup, update_folder
from tuner.store.records import Final, Manifest
from tuner.store.run import run_start


def entry_in(lookup: Lookup, spec: ProgramSpec) -> ProgramEntry | None:
    return next((entry for entry in lookup.programs if entry.program == spec.name), None)


def incumbents(folder: Path, device: Device, spec: ProgramSpec, warn: Warn) -> list[Config]:
    """The stored winner, if the space allows it. Raises UsageError if its file is damaged."""
    path, lookup = open_lookup(folder, device, warn)
    if entry := entry_in(lookup, spec):
        try:
            return [spec.resolved(entry.config)]
        except UsageError as error:
            warn(f"the entry for {spec.name} in {path} will be replaced unmeasured: {error}")
    return []


def store_winner(
    folder: Path, spec: ProgramSpec, manifest: Manifest, final: Final, warn: Warn
) -> Path:
    """Returns the lookup file. An entry of a run that began later stays, as after `--resume`."""
    winner, start = final.at(final.winner), final.at(final.baseline)
    assert manifest.device and winner and winner.interval
    entry = ProgramEntry(
        program=spec.name,
        config=Aliases(spec.space.parameters).hidden(winner.config),
        metric=winner.value,
        interval=winner.interval,
        goal=spec.goal,
        metric_name=spec.metric_name,
        unit=spec.unit,
        start_metric=start.value if start else None,
        noisy=final.noisy,
        space_hash=spec.digest,
        run=manifest.id,
    )

    def replaces(new: ProgramEntry, old: ProgramEntry) -> bool:
        ours, theirs = (run_start(folder / "runs", one.run) for one in (new, old))
        if is_outdated := bool(ours and theirs and theirs > ours):
            warn(f"the lookup file keeps its entry, whose run {old.run} is newer than this one")
        return not is_outdated

    return update_folder(folder, manifest.device, [entry], replaces)[0]
