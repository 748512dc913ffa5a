"""Makes a lookup entry from a final, and reads the candidates for a final from entries."""

from collections.abc import Callable, Container, Mapping

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.paths import shipped
from tuner.core.privacy import anonymous
from tuner.core.problem import Problem
from tuner.families.family import Family
from tuner.store.lookup import Baseline, Choice, Entry
from tuner.store.records import Candidate, Contender, Final, Manifest
from tuner.store.tiers import read_files, serving_files

_OUTDATED = 1.5  # no drift explains a stored time that is off by this factor


def entry_of(
    final: Final, problem: Problem, manifest: Manifest, families: Mapping[str, Family]
) -> Entry | None:
    def choice(contender: Contender) -> Choice:
        if not contender.interval or contender.error is None:
            raise UsageError(f"run {manifest.id} is damaged: its winner on {problem} has no check")
        library = contender.candidate.library
        version = manifest.versions.get(library.name if library else "compiler", "")
        return Choice(
            kernel=contender.kernel,
            config=contender.config,
            time_us=contender.value,
            interval_us=contender.interval,
            error=contender.error,
            tolerance=contender.tolerance or 0.0,
            source_hash="" if library else families[contender.kernel].source_hash,
            compiler=anonymous(version, paths_only=True),
            binary_digest=contender.binary_digest,
            plan_digest=contender.plan_digest,
        )

    winner, own, baseline = map(final.at, (final.winner, final.own, final.baseline))
    if winner is None:
        return None
    return Entry(
        **vars(choice(winner)),
        problem=problem,
        baseline=Baseline.of(baseline) if baseline else None,
        run=manifest.id,
        own=choice(own) if own and winner.candidate.library else None,
        timing=manifest.timing,
        noisy=final.noisy,
        structured_masks=bool(final.structured_masks),
    )


def still_holds(old: Entry, new: Entry) -> bool:
    """Whether a new final only confirms an old entry, so that its file need not change."""
    if _identities(old) != _identities(new):
        return False
    if new.noisy:  # its times are no better than whatever the file has
        return True
    pairs = zip(old.choices, new.choices, strict=True)
    timely = all(1 / _OUTDATED < a.time_us / b.time_us < _OUTDATED for a, b in pairs)
    return timely and old.evidence_rank == new.evidence_rank


def _identities(entry: Entry) -> list[tuple[object, ...]]:
    return [(c.kernel, c.config, c.source_hash, c.compiler, c.plan_digest) for c in entry.choices]


def candidates(entry: Entry) -> tuple[Candidate, ...]:
    """The entry's choice, and then our own best where that is another."""
    return tuple(choice.candidate for choice in entry.choices)


def shipped_entries(
    device: Device, kernels: Container[str], warn: Callable[[str], None]
) -> tuple[list[Entry], list[Entry]]:
    """The shipped entries of this model, and those of related GPUs with the closest first.

    An entry is left out unless our best config in it belongs to one of `kernels`.
    """
    ours: list[Entry] = []
    relatives: list[Entry] = []
    files = read_files([sorted(shipped("results").glob("*.json"))], warn)
    for file in serving_files(files, device):
        found = ours if file.lookup.device.identity == device.identity else relatives
        found += (entry for entry in file.lookup.entries if entry.choices[-1].kernel in kernels)
    return ours, relatives
