"""The best values of a whole program's parameters on one card, for its build script."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import UsageError, Warn
from tuner.core.target import read_users_space
from tuner.jobs.lookups.places import named_files
from tuner.jobs.lookups.programs import program_standing
from tuner.jobs.program.entries import entry_in
from tuner.jobs.program.site import find_site
from tuner.jobs.program.spec import ProgramSpec, checked_words, filled, read_spec
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, lookup_places, read_files, serving_files


@dataclass(frozen=True, kw_only=True)
class Flags:
    flags: str
    config: Config
    source: Literal["exact", "related", "start"]
    lookup: Path | None
    device: Device | None
    build: str | None  # command lines for a shell in the TOML file's folder
    run: str


def flags(
    space: Path,
    paths: Sequence[Path],
    device_name: str | None,
    template: str | None,
    warn: Warn,
) -> Flags:
    """From this card's entry, or else a related card's, or else the space's start.

    Lookup files come from strangers, so every value that is returned is the space's own.
    """
    spec = read_spec(read_users_space(space), will_run=False)
    if template is None:
        words = [f"-D{name.upper()}={{{name}}}" for name in spec.space.parameters]
    else:
        words = list(checked_words("--template", [template], spec.space)) if template else []
    files = named_files(paths) if paths else read_files(lookup_places(), warn)
    device = _device(device_name, warn)
    config, file = _chosen(spec, serving_files(files, device) if device else [], warn)
    source: Literal["exact", "related", "start"] = "exact"
    if not (file and device):
        source, card = "start", device.name if device else "this machine"
        warn(f"{spec.name} has no entry for {card}, so these are its start values")
    elif file.lookup.device.identity != device.identity:
        source = "related"
        warn(f"these values were tuned on a related GPU, {file.lookup.device.name}")
    commands = spec.command_lines(config)
    return Flags(
        flags=(shlex.join if template is None else "".join)(filled(words, config)),
        config=config,
        source=source,
        lookup=file.path if file else None,
        device=device,
        build=commands.build,
        run=commands.run,
    )


def _device(name: str | None, warn: Warn) -> Device | None:
    """A lookup file stands for its card, on a build machine that lacks it."""
    if name and name.endswith(".json"):
        return read_lookup(Path(name)).device
    site = find_site(name)
    if name and site.device is None:
        raise UsageError(site.doubt)
    if site.doubt:
        warn(site.doubt)
    return site.device


def _chosen(
    spec: ProgramSpec, files: Sequence[LookupFile], warn: Warn
) -> tuple[Config, LookupFile | None]:
    for file in files:
        for unread in file.lookup.unread:
            if isinstance(unread.written, dict) and unread.written.get("program") == spec.name:
                warn(f"passing over an entry in {file.path}: {unread.reason}")
        if (entry := entry_in(file.lookup, spec)) is None:
            continue
        found = program_standing(entry, {spec.name: spec})
        if found.state == "skipped":
            warn(f"passing over the entry in {file.path}: {found.reason}")
            continue
        if found.state == "stale":
            warn(f"the entry in {file.path} is stale: {found.reason}")
        return spec.resolved(entry.config), file
    return spec.starts[0], None
