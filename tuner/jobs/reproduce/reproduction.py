"""Checks and times the claims of a run or a lookup file again. It changes nothing of theirs.

Both may come from a stranger. So code is taken only from this installation and from the spaces that
the user passes, and a config only where each of its values is one that those allow.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.core.device import Device
from tuner.core.errors import TunerError, UsageError, Warn
from tuner.core.privacy import Aliases
from tuner.core.target import read_users_space
from tuner.families import built_ins
from tuner.families.family import Family, Refusal
from tuner.families.user import read_kernel
from tuner.jobs.program.search import EFFORTS
from tuner.jobs.program.site import Site, find_site
from tuner.jobs.program.spec import BASELINE, read_spec
from tuner.jobs.program.subject import ProgramSubject
from tuner.jobs.reproduce import claims
from tuner.jobs.reproduce.claims import FAILING, Claim, ClaimStatus, Comparison, Reading
from tuner.jobs.reproduce.originals import EnvironmentChange, Original, read_original
from tuner.measuring.subject import AttentionSubject
from tuner.measuring.supervisor import Supervisor
from tuner.operations import libraries
from tuner.search.effort import QUICK, Effort
from tuner.search.final import enter, measure_in_rounds, measure_sustained
from tuner.search.subject import Subject
from tuner.store.records import Candidate, Contender

_ROUNDS_S = 1.5  # for the short samples of one attempt, unless long ones are to replace them
_ATTEMPTS = 3  # a claim is slower only if it is so every time


@dataclass(frozen=True, kw_only=True)
class ClaimResult:
    problem: str
    verdict: ClaimStatus
    reason: str
    claimed: Reading
    claimed_baseline: Reading | None
    claimed_speed_up: float | None
    measured: Reading | None = None
    measured_baseline: Reading | None = None
    measured_speed_up: float | None = None


@dataclass(frozen=True)
class Reproduction:
    differences: list[EnvironmentChange]
    claims: list[ClaimResult]
    comparable: bool  # False on another model of device
    ok: bool  # no claim failed


@dataclass(frozen=True)
class Listener:
    """Told of the differences before anything is measured, and then of each claim's result."""

    differences: Callable[[list[EnvironmentChange]], None] = lambda _: None
    result: Callable[[ClaimResult], None] = lambda _: None
    warn: Warn = lambda _: None


def reproduce(
    path: Path, device_name: str | None, spaces: Sequence[Path], listener: Listener
) -> Reproduction:
    original = read_original(path)
    for sentence in original.left_out:
        listener.warn(sentence)
    if original.device and original.device.vendor == "cpu":
        device_name = device_name or "cpu"
    if original.is_program or original.device is None:
        return _program(original, device_name, spaces, listener)
    families = built_ins()
    families |= {family.name: family for family in map(read_kernel, spaces)}
    kernels = {claim.stated.ours.kernel for claim in original.claims}
    if kernels.isdisjoint((*libraries(), *families)):
        raise UsageError(f"{path} is of a user's kernel; {_pass_the_space(min(kernels))}")
    with Supervisor(device_name) as supervisor:
        facts = supervisor.facts
        sources = {name: families[name].source_hash for name in kernels & families.keys()}
        differences = original.differences(facts.device, facts.versions, sources)
        listener.differences(differences)
        comparable = facts.device.identity == original.device.identity
        if comparable:
            results: Iterable[ClaimResult] = _attention(supervisor, original.claims, families)
        else:
            results = _of_another_model(original, original.device)
        return _gathered(differences, results, comparable, listener)


def _gathered(
    differences: list[EnvironmentChange],
    results: Iterable[ClaimResult],
    comparable: bool,
    listener: Listener,
) -> Reproduction:
    found = []
    for result in results:
        found.append(result)
        listener.result(result)
    ok = all(result.verdict not in FAILING for result in found)
    return Reproduction(differences, found, comparable, ok)


def _of_another_model(original: Original, device: Device) -> list[ClaimResult]:
    reason = f"it was measured on another model of device, {device.name}"
    return [_result(claim, "not comparable", reason) for claim in original.claims]


def _pass_the_space(kernel: str) -> str:
    return f"nothing of {kernel!r} is built or run unless you pass its TOML file with --space"


def _attention(
    supervisor: Supervisor, stated: Sequence[Claim], families: Mapping[str, Family]
) -> Iterator[ClaimResult]:
    device = supervisor.facts.device
    completed = [_completed(claim, families) for claim in stated]
    refusals = {claim: _refusal(claim, families, device) for claim in completed}
    futures.wait(
        AttentionSubject(supervisor, claim.problem, families).build(claim.stated.ours.candidate)
        for claim in completed
        if claim.problem and not refusals[claim]
    )
    for problem, group in itertools.groupby(completed, lambda claim: claim.problem):
        assert problem
        members = list(group)
        yield from filter(None, map(refusals.get, members))
        if sound := [claim for claim in members if not refusals[claim]]:
            yield from _loaded_and_measured(
                supervisor, AttentionSubject(supervisor, problem, families), sound
            )


def _completed(claim: Claim, families: Mapping[str, Family]) -> Claim:
    """As the runtime does: a parameter that is newer than the claim takes its default."""
    ours = claim.stated.ours
    if family := families.get(ours.kernel):
        ours = replace(ours, config=family.complete(ours.config))
    return replace(claim, stated=replace(claim.stated, ours=ours))


def _refusal(claim: Claim, families: Mapping[str, Family], device: Device) -> ClaimResult | None:
    assert claim.problem
    ours, baseline = claim.stated.ours, claim.stated.baseline
    library = ours.candidate.library
    if (baseline and not baseline.candidate.backend) or (library and not ours.candidate.backend):
        owners = " or ".join(f"{known.title}'s" for known in libraries().values())
        return _result(claim, "failed", f"it does not name one of {owners} back ends")
    if library:
        return None
    if ours.kernel not in families:
        return _result(claim, "skipped", _pass_the_space(ours.kernel))
    config = families[ours.kernel].resolve(ours.config, claim.problem, device)
    return _result(claim, "failed", config.reason) if isinstance(config, Refusal) else None


def _loaded_and_measured(
    supervisor: Supervisor, subject: AttentionSubject, stated: list[Claim]
) -> list[ClaimResult]:
    try:
        refusal = subject.load(stated[0].timing, stated[0].structured_masks).refusal
    except TunerError as error:
        return [_result(claim, "failed", str(error)) for claim in stated]
    if refusal:
        return [_result(claim, "skipped", refusal) for claim in stated]

    def margin() -> float:
        hindrances = (*supervisor.facts.hindrances, *subject.hindrances())
        if stated[0].was_busy or any(hindrance.is_other_work for hindrance in hindrances):
            return claims.BUSY_MARGIN
        return claims.WIDE_MARGIN if supervisor.facts.device.vendor == "cpu" else claims.MARGIN

    # The margin is 7%, so the rounds need no more precision than quick's.
    return measure_claims(subject, stated, QUICK, margin)


def _program(
    original: Original, device_name: str | None, spaces: Sequence[Path], listener: Listener
) -> Reproduction:
    if len(spaces) != 1:
        raise UsageError(
            "this run is of a whole program, and no command is taken from a run folder; "
            "pass its one TOML file with --space"
        )
    spec = read_spec(read_users_space(spaces[0]))
    aliases = Aliases(spec.space.parameters)
    original = replace(original, claims=tuple(_restored(c, aliases) for c in original.claims))
    others = [BASELINE] * ("baseline" in spec.commands)  # it stands in for a start that failed
    for claim in original.claims:
        for reading in filter(None, (claim.stated.ours, claim.stated.baseline)):
            if reading.config not in spec.configs and reading.config not in others:
                raise UsageError(
                    f"{spaces[0]} does not allow {reading.config}; pass the run's space"
                )
        if claim.stated.goal != spec.goal:
            raise UsageError(f"{spaces[0]} has another goal than the run; pass the run's space")
    # A run of release 0.1 says nothing of where it was made.
    site = find_site(device_name) if original.machine else Site(None)
    if original.device and site.device is None:
        raise TunerError(f"the run was made on {original.device.name}, and here {site.doubt}")
    differences = original.differences(site.device, site.versions, {})
    if original.machine != site.machine:
        differences.append(EnvironmentChange("machine", original.machine, site.machine))
    differences += original.changed_space(spec.space.text)
    listener.differences(differences)
    if original.device and site.device and original.device.identity != site.device.identity:
        return _gathered(differences, _of_another_model(original, original.device), False, listener)
    with ProgramSubject(spec) as subject:
        results = measure_claims(subject, original.claims, EFFORTS["quick"], lambda: claims.MARGIN)
        if spec.builds_in_place:  # as tuning leaves it, and not with whichever ran last
            subject.install(original.claims[0].stated.ours.candidate)
    return _gathered(differences, results, True, listener)


def _restored(claim: Claim, aliases: Aliases) -> Claim:
    def restored(reading: Reading) -> Reading:
        return replace(reading, config=aliases.restored(reading.config))

    ours, baseline = claim.stated.ours, claim.stated.baseline
    stated = replace(claim.stated, ours=restored(ours), baseline=baseline and restored(baseline))
    return replace(claim, stated=stated)


def measure_claims(
    subject: Subject, stated: Sequence[Claim], effort: Effort, margin: Callable[[], float]
) -> list[ClaimResult]:
    """For the claims of one problem, which share their baseline and their rounds."""
    readings = [*(claim.stated.ours for claim in stated), stated[0].stated.baseline]
    names = dict.fromkeys(reading.candidate for reading in readings if reading)
    entered = [enter(subject.trial(name), "best") for name in names]
    results: dict[Claim, ClaimResult] = {}
    long = stated[0].long_samples
    for attempt in range(_ATTEMPTS):
        deadline = time.monotonic() + (0 if long else _ROUNDS_S)
        measured = measure_in_rounds(subject, entered, effort, deadline=deadline, seed=attempt)
        # At the power limit short samples give another ratio, which would hide a loss of a tenth.
        if long and subject.sustained_sample_s():
            measured = measure_sustained(subject, entered, long.rounds, long.seconds, seed=attempt)
        contenders, allowed = dict(zip(names, measured.contenders, strict=False)), margin()
        for claim in stated:
            if claim not in results or results[claim].verdict == "slower":
                results[claim] = _judged(claim, contenders, allowed)
        if all(result.verdict != "slower" for result in results.values()):
            break
    return list(results.values())


def _judged(claim: Claim, contenders: Mapping[Candidate, Contender], margin: float) -> ClaimResult:
    stated = claim.stated
    ours = contenders[stated.ours.candidate]
    if fault := claims.fault(ours):
        return _result(claim, *fault)
    theirs = contenders[stated.baseline.candidate] if stated.baseline else None
    baseline = Reading.of(theirs) if theirs and theirs.status == "ok" else None
    measured = Comparison(Reading.of(ours), baseline, stated.goal)
    verdict, reason = claims.judge(claim, measured, margin)
    if margin == claims.BUSY_MARGIN and not reason:
        reason = "the device was busy, then or now, so only a large loss would show"
    return replace(
        _result(claim, verdict, reason),
        measured=measured.ours,
        measured_baseline=measured.baseline,
        measured_speed_up=measured.speed_up,
    )


def _result(claim: Claim, verdict: ClaimStatus, reason: str) -> ClaimResult:
    return ClaimResult(
        problem=claim.title,
        verdict=verdict,
        reason=reason,
        claimed=claim.stated.ours,
        claimed_baseline=claim.stated.baseline,
        claimed_speed_up=claim.stated.speed_up,
    )
