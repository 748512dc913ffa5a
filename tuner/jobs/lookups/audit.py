"""Judges a contributed lookup file by the runs beside it. It needs no GPU."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import UsageError
from tuner.core.paths import results_folder, shipped
from tuner.core.problem import Problem
from tuner.jobs.lookups.places import expand, run_folder
from tuner.jobs.lookups.programs import program_standing
from tuner.jobs.lookups.spaces import Spaces
from tuner.jobs.lookups.standing import Judge
from tuner.operations import operation_of
from tuner.operations.floor import floor_us
from tuner.search.effort import FEWEST_SUSTAINED_ROUNDS
from tuner.search.final import Measurements, choose
from tuner.search.statistics import estimate
from tuner.store.entries import AnyEntry, Choice, Entry, ProgramEntry
from tuner.store.lookup import read_lookup
from tuner.store.records import Ceilings, Contender, Final, Goal, Manifest
from tuner.store.run import read_run
from tuner.store.tiers import LookupFile

_FEWEST_SAMPLES = 3
_STORED_DIGITS = 1e-5  # the relative rounding of a figure in a file


@dataclass(frozen=True)
class Finding:
    problem: str  # empty for the file as a whole
    message: str


@dataclass(frozen=True)
class FileAudit:
    path: Path
    entries: int
    faults: tuple[Finding, ...]
    warnings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Audit:
    ok: bool
    files: tuple[FileAudit, ...]


@dataclass(frozen=True)
class _Evidence:
    manifest: Manifest
    finals: dict[Problem | str, Final]  # by an entry's key, without those that were skipped


def audit(paths: Sequence[Path], spaces: Spaces) -> Audit:
    """Of the named files and folders or, with none, of the files that the runtime reads."""
    places = expand(paths or _default_folders())
    # A stale entry is only a warning, which is not worth minutes of compiling.
    judge = Judge(spaces.families)
    files = tuple(_audit_file(path, judge, spaces) for place in places for path in place)
    return Audit(not any(file.faults for file in files), files)


def _default_folders() -> list[Path]:
    """An installed package has the shipped files without their runs, and a checkout has both."""
    with_runs = [shipped("results")] if (shipped("results") / "runs").is_dir() else []
    return list(dict.fromkeys(f.resolve() for f in (results_folder(), *with_runs) if f.is_dir()))


def _audit_file(path: Path, judge: Judge, spaces: Spaces) -> FileAudit:
    try:
        lookup = read_lookup(path)
    except UsageError as error:
        return FileAudit(path, 0, (Finding("", str(error)),))
    faults = [Finding("", f"an extended entry cannot be judged: {e.reason}") for e in lookup.unread]
    warnings = []
    standings = judge.standings(LookupFile(path, lookup))
    read = functools.cache(_evidence)
    for entry in lookup.entries:
        name = str(entry.problem)
        floor = floor_us(entry.problem, lookup.device, _ceilings(path, entry, read)) or 0
        if entry.noisy:
            warnings.append(Finding(name, "noisy: it was chosen on a busy machine"))
        judged = zip(("", "own: "), entry.choices, standings[entry.problem], strict=False)
        for label, choice, found in judged:
            if found.state == "stale":
                warnings.append(Finding(name, f"{label}stale: {found.reason}"))
            elif found.state == "foreign":
                reason = "is not a built-in family, so its fit cannot be judged without --space"
                faults.append(Finding(name, f"{label}{choice.kernel} {reason}"))
            elif found.state == "skipped":
                faults.append(Finding(name, f"{label}{choice.kernel} cannot run: {found.reason}"))
            limits = _limit_faults(choice, entry.problem, floor)
            faults += [Finding(name, label + fault) for fault in limits]
        faults += [Finding(name, fault) for fault in _run_faults(path, entry, lookup.device, read)]
    for program in lookup.programs:
        name, found = program.program, program_standing(program, spaces.programs)
        if program.noisy:
            warnings.append(Finding(name, "noisy: it was chosen on a busy machine"))
        if found.reason:
            listed = faults if found.state == "skipped" else warnings
            listed.append(Finding(name, f"{found.state}: {found.reason}"))
        faults += [Finding(name, f) for f in _run_faults(path, program, lookup.device, read)]
    entries = len(lookup.entries) + len(lookup.programs)
    return FileAudit(path, entries, tuple(faults), tuple(warnings))


def _ceilings(
    path: Path, entry: Entry, read: Callable[[Path], _Evidence | UsageError]
) -> Ceilings | None:
    """What the device was measured to do in the entry's run, if that can be read."""
    run = (folder := run_folder(path, entry.run)) and read(folder)
    final = run.finals.get(entry.problem) if isinstance(run, _Evidence) else None
    return final.ceilings if final else None


def _limit_faults(choice: Choice, problem: Problem, floor: float) -> Iterator[str]:
    if choice.error > choice.tolerance:
        yield f"error {choice.error:.3g} is above the tolerance {choice.tolerance:.3g}"
    element = problem.product_element
    if choice.tolerance > (loosest := operation_of(problem).loosest_tolerance(problem)):
        needed = f"the {loosest:.3g} that {element.name} needs"
        yield f"tolerance {choice.tolerance:.3g} is above {needed}"
    if choice.time_us <= floor:
        yield f"{choice.time_us:.4g} us is below the device's floor of {floor:.4g} us"


def _evidence(folder: Path) -> _Evidence | UsageError:
    """The error is returned, so that a damaged run too is read once for all its entries."""
    try:
        run = read_run(folder)
    except UsageError as error:
        return error
    problems: dict[str, Problem | str]
    problems = {row.problem.as_shape(): row.problem for row in run.manifest.workload}
    problems = problems or {space.kernel: space.kernel for space in run.manifest.spaces}
    held = (final for final in run.finals if final.problem in problems and not final.skipped)
    return _Evidence(run.manifest, {problems[final.problem]: final for final in held})


def _run_faults(
    path: Path, entry: AnyEntry, device: Device, read: Callable[[Path], _Evidence | UsageError]
) -> Iterator[str]:
    if (folder := run_folder(path, entry.run)) is None:
        yield f"run {entry.run!r} is not the name of a run folder"
        return
    if isinstance(run := read(folder), UsageError):
        yield f"its evidence cannot be read: {run}"
        return
    if run.manifest.device is None or run.manifest.device.identity != device.identity:
        yield f"run {entry.run} was made on another device"
        return
    if entry.key not in run.finals:
        yield f"run {entry.run} has no final for this problem"
    elif isinstance(entry, ProgramEntry):
        yield from _program_faults(entry, run.finals[entry.key], run.manifest)
    else:
        yield from _final_faults(entry, run.finals[entry.key], run.manifest)


def _program_faults(entry: ProgramEntry, final: Final, manifest: Manifest) -> Iterator[str]:
    winner, start = final.at(final.winner), final.at(final.baseline)
    if winner is None or winner.config != entry.config:
        yield f"its final chose {winner.config if winner else 'nothing'}, not this config"
        return
    stated = (entry.goal, entry.metric_name, entry.unit, entry.noisy)
    if stated != (manifest.goal, manifest.metric_name, manifest.unit, final.noisy):
        yield "its goal, metric_name, unit or noisy is not that of its run"
    yield from _value_faults(entry.metric, winner, entry.interval, unit="")
    if entry.start_metric is not None:
        faults = _value_faults(entry.start_metric, start, unit="") if start else ["it had failed"]
        yield from (f"start: {fault}" for fault in faults)
    if not (final.noisy or _is_unbeaten(winner, final.contenders, final.noise, manifest.goal)):
        yield "another contender of its final is better by more than the noise"


def _final_faults(entry: Entry, final: Final, manifest: Manifest) -> Iterator[str]:
    contenders: dict[int | None, Contender] = dict(enumerate(final.contenders))
    winner, own, rival = map(contenders.get, (final.winner, final.own, final.baseline))
    yield from _choice_faults(entry, winner, manifest)
    if entry.own:
        yield from (f"own: {fault}" for fault in _choice_faults(entry.own, own, manifest))

    if entry.timing is not manifest.timing:
        yield f"it claims to be timed {entry.timing.phrase}, and its run was not"
    if entry.noisy != final.noisy:
        yield "`noisy` is not that of its final"
    if entry.structured_masks != bool(final.structured_masks):
        yield "`structured_masks` is not that of its final"
    long = winner if winner and "sustained" in winner.roles else None
    if long and len(final.on_short_samples(long).samples) < _FEWEST_SAMPLES:
        yield "its final has too few short samples"
    if not (final.noisy or _holds_its_place(final)):
        yield "another contender of its final is faster by more than the noise"
    if entry.baseline is None:
        return
    if rival is None or rival.candidate != entry.baseline.candidate:
        yield f"{entry.baseline.backend} is not the baseline of its final"
    else:
        yield from (f"baseline: {fault}" for fault in _value_faults(entry.baseline.time_us, rival))


def _holds_its_place(final: Final) -> bool:
    """Whether nothing in the final beats its winner by more than the noise.

    If long samples chose the winner, a config of ours that was unbeaten on short samples must have
    been among those that got them.
    """
    winner, sustained = final.at(final.winner), final.with_role("sustained")
    if winner is None or "sustained" not in winner.roles:
        return winner is None or _is_unbeaten(winner, final.contenders, final.noise)
    ours = [c for c in final.contenders if not {"rival", "sustained"} & {*c.roles}]
    before = (c for c in map(final.on_short_samples, sustained) if c in ours)
    return _is_unbeaten(winner, sustained, final.noise) and any(
        _is_unbeaten(contender, ours, final.noise) for contender in before
    )


def _fewest_samples(contender: Contender) -> int:
    """Long samples only follow a final on short ones, which needs its own."""
    return FEWEST_SUSTAINED_ROUNDS if "sustained" in contender.roles else _FEWEST_SAMPLES


def _is_unbeaten(
    holder: Contender, others: Sequence[Contender], noise: float | None, goal: Goal = "min"
) -> bool:
    """The final's own rule, on times taken afresh from the samples of the same rounds."""
    rounds = len(holder.samples)
    if rounds < _fewest_samples(holder):
        return True  # that is a fault of its own
    paired = (c for c in (holder, *others) if len(c.samples) == rounds)
    timed = tuple(c.with_value(estimate(c.samples).value) for c in paired)
    return choose(Measurements(timed, noise), range(len(timed)), [0], goal) in (0, None)


def _choice_faults(choice: Choice, chosen: Contender | None, manifest: Manifest) -> Iterator[str]:
    if chosen is None or chosen.candidate != choice.candidate:
        other = f"{chosen.kernel} {chosen.config}" if chosen else "nothing"
        yield f"its final chose {other}, not this config"
        return
    if chosen.status != "ok" or not chosen.compared:
        yield "this config did not pass the check in its final"
    if not (_equal(choice.error, chosen.error) and _equal(choice.tolerance, chosen.tolerance)):
        yield "error and tolerance are not those of its final"
    hashes = {space.kernel: space.source_hash for space in manifest.spaces}
    # An incumbent competes even where `--kernel` keeps its family out of the manifest.
    is_unlisted = "incumbent" in chosen.roles and choice.kernel not in hashes
    exempt = choice.candidate.library or is_unlisted
    if not exempt and hashes.get(choice.kernel) != choice.source_hash:
        yield "source_hash is not that of its run"
    for name in ("binary_digest", "plan_digest"):  # runs of release 0.1 have neither
        if getattr(chosen, name) and getattr(choice, name) not in ("", getattr(chosen, name)):
            yield f"{name} is not that of its final"
    yield from _value_faults(choice.time_us, chosen, choice.interval_us)


def _value_faults(
    value: float,
    contender: Contender,
    interval: tuple[float, float] | None = None,
    unit: str = " us",
) -> Iterator[str]:
    if len(contender.samples) < _fewest_samples(contender):
        yield f"its final has only {len(contender.samples)} samples"
        return
    found, least = estimate(contender.samples), min(contender.samples)
    if not _equal(value, found.value):
        yield f"it claims {value:.6g}{unit}, and its final's samples give {found.value:.6g}{unit}"
    # A final cuts off the low end of an interval that reaches towards zero.
    low, high = max(found.low, least / 2) if least > 0 else found.low, found.high
    if interval and not all(map(_equal, interval, (low, high))):
        yield f"its interval is not the {low:.6g} to {high:.6g}{unit} that its final's samples give"


def _equal(claimed: float, recorded: float | None) -> bool:
    return recorded is not None and math.isclose(claimed, recorded, rel_tol=_STORED_DIGITS)
