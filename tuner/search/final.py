"""The final: contenders interleaved in shuffled order on fresh samples, and who wins it."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuner.search.effort import FULL, Effort
from tuner.search.statistics import estimate, is_gain, noise_floor
from tuner.search.subject import Rejected, Subject
from tuner.store.records import ROLES_THAT_NEVER_WIN, Candidate, Contender, Goal, Role, Trial

_ROUNDS_TO_PLAN = 1.5  # samples are sized so that this many times the fewest rounds fit in time
_SLOW_FINAL_S = 10.0  # past its deadline and this time, a final may end after _SLOW_ROUNDS
_SLOW_ROUNDS = 5


@dataclass(frozen=True)
class Measurements:
    contenders: tuple[Contender, ...]  # in the order that they were entered, and then the twin
    noise: float | None  # None without twins


def enter(trial: Trial, *roles: Role) -> Contender:
    return Contender(**vars(trial), roles=roles)


def measure_in_rounds(
    subject: Subject,
    entered: Sequence[Contender],
    effort: Effort,
    *,
    deadline: float = math.inf,
    seed: int = 0,
    twin: bool = True,
) -> Measurements:
    """Samples those whose trial was ok, and the first of them twice, until the noise is small.

    The fewest rounds are run whatever the `deadline`. If one fails, the rest start again.
    """
    contenders = list(entered)
    running = [
        position for position, contender in enumerate(contenders) if contender.status == "ok"
    ]
    twins = (running[0], len(contenders)) if twin and running else ()
    if twins:
        running.append(len(contenders))
        contenders.append(replace(contenders[running[0]], roles=("twin",)))
    samplers = {position: subject.sampler(contenders[position].candidate) for position in running}
    samples: dict[int, list[float]] = {position: [] for position in running}
    seconds = _sample_s(effort, len(running), deadline)
    patience = max(deadline, time.monotonic() + _SLOW_FINAL_S)
    (fewest, most), shuffler, noise = effort.rounds, random.Random(seed), None

    for rounds in range(1 - effort.warm_rounds, most + 1):
        for position in shuffler.sample(running, len(running)):
            try:
                value = samplers[position](seconds)
            except Rejected as fault:
                rest = _without(entered, contenders[position].candidate, fault)
                return measure_in_rounds(
                    subject, rest, effort, deadline=deadline, seed=seed, twin=twin
                )
            if rounds > 0:
                samples[position].append(_rounded(value))
        if rounds >= fewest or (rounds >= _SLOW_ROUNDS and time.monotonic() > patience):
            noise = noise_floor(*(samples[position] for position in twins)) if twins else None
            if noise is None or noise <= effort.noise or time.monotonic() >= deadline:
                break
    return Measurements(
        tuple(_with_estimate(c, samples.get(position)) for position, c in enumerate(contenders)),
        noise,
    )


def measure_sustained(
    subject: Subject, entered: Sequence[Contender], rounds: int, sample_s: float, seed: int = 0
) -> Measurements:
    """A fixed number of rounds on samples so long that each contender runs at its own clock.

    On short samples all share one clock, which at a card's power limit flatters the kernel that
    draws more: on an H200 a lead of 1.21 over cuDNN was 1.14 when sustained.
    """
    effort = replace(FULL, rounds=(rounds, rounds), sample_s=(sample_s, sample_s), warm_rounds=0)
    return measure_in_rounds(subject, entered, effort, seed=seed, twin=False)


def choose(
    measured: Measurements,
    among: Sequence[int],
    preferred: Sequence[int | None],
    goal: Goal = "min",
) -> int | None:
    """The position of the winner `among` these positions, or None if none may win.

    It is the first of the `preferred` over which the fastest shows no gain, or else the fastest.
    """
    standing = [position for position in among if may_win(measured.contenders[position])]
    if not standing:
        return None
    best = (min if goal == "min" else max)(
        standing, key=lambda position: measured.contenders[position].value
    )
    leading = measured.contenders[best].samples
    for position in preferred:
        if position is not None and position in standing:
            samples = measured.contenders[position].samples
            if not is_gain(leading, samples, measured.noise or 0.0, goal):
                return position
    return best


def may_win(contender: Contender) -> bool:
    """A rival that misses the tolerance is still timed, as the baseline, but it cannot win."""
    if contender.status != "ok" or ROLES_THAT_NEVER_WIN.intersection(contender.roles):
        return False
    if contender.unordered:
        return False
    if contender.tolerance is None:
        return True
    return contender.error is not None and contender.error <= contender.tolerance


def _sample_s(effort: Effort, contenders: int, deadline: float) -> float:
    planned = _ROUNDS_TO_PLAN * effort.rounds[0] * max(contenders, 1)
    shortest, longest = effort.sample_s
    return min(max((deadline - time.monotonic()) / planned, shortest), longest)


def _without(entered: Sequence[Contender], loser: Candidate, fault: Rejected) -> list[Contender]:
    return [
        replace(c, status=fault.status, reason=fault.reason) if c.candidate == loser else c
        for c in entered
    ]


def _rounded(value: float) -> float:
    return float(f"{value:.9g}")


def _with_estimate(contender: Contender, samples: list[float] | None) -> Contender:
    if samples is None:
        return contender.with_value(None)
    found = estimate(samples)
    value, low, high = map(_rounded, (found.value, found.low, found.high))
    if min(samples) > 0:
        low = max(low, min(samples) / 2)  # the interval of a few wild times can reach below zero
    return replace(contender.with_value(value), samples=tuple(samples), interval=(low, high))
