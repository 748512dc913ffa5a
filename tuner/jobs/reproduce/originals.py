"""A run folder or a lookup file as `reproduce` sees it: claims, and their environment."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.privacy import anonymous
from tuner.core.problem import Problem
from tuner.jobs.reproduce.claims import Claim, entry_claims, run_claims
from tuner.store.lookup import read_lookup
from tuner.store.run import MANIFEST, read_run


@dataclass(frozen=True)
class EnvironmentChange:
    what: str
    claimed: str
    here: str


@dataclass(frozen=True)
class Original:
    claims: tuple[Claim, ...]
    device: Device | None  # None for a whole program whose device is not known
    versions: tuple[tuple[str, str], ...]  # a lookup file may have several of one thing
    sources: tuple[tuple[str, str], ...]  # a kernel, and the hash of its source
    space_text: str = ""  # these two are a whole program's
    machine: str = ""
    left_out: tuple[str, ...] = ()  # a sentence for each entry of a lookup file that gives no claim

    @property
    def is_program(self) -> bool:
        return self.claims[0].problem is None

    def differences(
        self, device: Device | None, versions: Mapping[str, str], sources: Mapping[str, str]
    ) -> list[EnvironmentChange]:
        triples = []
        if self.device and device:
            # Of another kind of device, every fact differs, and the name says it all.
            names = vars(device) if device.arch == self.device.arch else ("name", "arch")
            triples += [
                (f"device {name}", getattr(self.device, name), getattr(device, name))
                for name in names
            ]
        here = {what: anonymous(version, paths_only=True) for what, version in versions.items()}
        triples += [(what, then, here.get(what, "none")) for what, then in self.versions]
        triples += [
            (f"source of {kernel}", then, sources[kernel])
            for kernel, then in self.sources
            if kernel in sources
        ]
        unequal = (EnvironmentChange(what, str(a), str(b)) for what, a, b in triples if a != b)
        return list(dict.fromkeys(unequal))

    def changed_space(self, text: str) -> list[EnvironmentChange]:
        texts = (anonymous(one, paths_only=True) for one in (self.space_text, text))
        then, now = (hashlib.sha256(t.encode(errors="replace")).hexdigest()[:16] for t in texts)
        return [] if then == now else [EnvironmentChange("search space", then, now)]


def read_original(path: Path) -> Original:
    if not path.exists():
        raise UsageError(f"{path} does not exist; give a run folder or a lookup file")
    folder = path.parent if path.name == MANIFEST else path
    original = _of_run(folder) if folder.is_dir() else _of_lookup(path)
    if not original.claims:
        raise UsageError(f"{path} has no winner, so there is nothing to reproduce")
    return original


def _of_run(folder: Path) -> Original:
    run = read_run(folder)
    manifest = run.manifest
    return Original(
        tuple(run_claims(run)),
        manifest.device,
        tuple(manifest.versions.items()),
        tuple((space.kernel, space.source_hash) for space in manifest.spaces),
        "".join(space.text for space in manifest.spaces),
        manifest.machine,
    )


def _of_lookup(path: Path) -> Original:
    @functools.cache
    def evidence(run_id: str) -> dict[Problem | None, Claim]:
        """The first claim of each problem."""
        try:
            claims = _of_run(path.parent / "runs" / Path(run_id).name).claims
        except (UsageError, OSError):
            return {}  # a lookup file often travels alone
        return {claim.problem: claim for claim in reversed(claims)}

    lookup = read_lookup(path)
    runs = [path.parent / "runs" / Path(program.run).name for program in lookup.programs]
    if runs and not lookup.entries:
        raise UsageError(
            f"{path} has only whole programs; give a program's run folder, as {runs[0]}"
        )
    left_out = [f"a whole program is reproduced only from its run folder, {run}" for run in runs]
    left_out += [f"an entry that cannot be read is left out: {one.reason}" for one in lookup.unread]
    choices = [choice for entry in lookup.entries for choice in entry.choices]
    return Original(
        tuple(c for e in lookup.entries for c in entry_claims(e, evidence(e.run).get(e.problem))),
        lookup.device,
        tuple((c.kernel if c.candidate.library else "compiler", c.compiler) for c in choices),
        tuple((choice.kernel, choice.source_hash) for choice in choices),
        left_out=tuple(left_out),
    )
