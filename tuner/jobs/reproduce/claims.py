"""What a run or a lookup file claims, and whether a new measurement bears it out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from tuner.core.config import Config
from tuner.core.problem import Problem
from tuner.core.timing import LONG_SAMPLE_NOISE, TimingMethod
from tuner.measuring.timing import SUSTAINED_SAMPLE_S
from tuner.operations import OPERATIONS
from tuner.report.subjects import subjects
from tuner.search.effort import FEWEST_SUSTAINED_ROUNDS, FULL, QUICK
from tuner.search.final import may_win
from tuner.store.hindrances import Hindrance, from_released_notes
from tuner.store.lookup import Choice, Entry
from tuner.store.records import Candidate, Contender, Final, Goal
from tuner.store.run import Run

ClaimStatus = Literal["holds", "better", "slower", "wrong", "failed", "not comparable", "skipped"]
FAILING: tuple[ClaimStatus, ...] = ("slower", "wrong", "failed")

# How far a ratio may move beyond its intervals, which cover one run's noise and not another
# card of the model or another temperature.
MARGIN = 0.07
WIDE_MARGIN = 0.20  # a CPU shares its caches, and a run times unfused attention outside its final
BUSY_MARGIN = 1.0  # on a busy device, only a kernel that takes twice as long stands out


@dataclass(frozen=True)
class LongSamples:
    """How a claim was measured at a card's power limit."""

    rounds: int
    seconds: float


_RELEASED_LONG_SAMPLES = LongSamples(6, 0.12)  # release 0.1 took these in some finals of --full


@dataclass(frozen=True)
class Reading:
    """A time in microseconds, or a program's metric."""

    kernel: str
    config: Config
    value: float
    reach: float  # half the width of its interval, as a fraction

    @classmethod
    def of(cls, source: Contender | Choice) -> Self:
        if isinstance(source, Choice):
            value, (low, high) = source.time_us, source.interval_us
        else:
            value, (low, high) = source.value, source.interval or (0, 0)
        reach = (high - low) / (abs(high) + abs(low)) if high > low else 0.0
        return cls(source.kernel, source.config, value, reach)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.kernel, self.config)


@dataclass(frozen=True)
class Comparison:
    ours: Reading
    baseline: Reading | None
    goal: Goal = "min"

    @property
    def speed_up(self) -> float | None:
        """Above 1 where ours is better."""
        if self.baseline is None:
            return None
        ours, theirs = self.ours.value, self.baseline.value
        if min(ours, theirs) > 0:
            ratio = theirs / ours
        else:  # a metric such as a log-likelihood; for small differences the two forms agree
            ratio = math.exp(2 * (theirs - ours) / (abs(theirs) + abs(ours) or 1))
        return ratio if self.goal == "min" else 1 / ratio


@dataclass(frozen=True)
class Claim:
    problem: Problem | None  # None for a whole program
    title: str
    stated: Comparison
    timing: TimingMethod = TimingMethod.BACK_TO_BACK
    was_busy: bool = False
    long_samples: LongSamples | None = None
    structured_masks: bool = False


def run_claims(run: Run) -> Iterator[Claim]:
    """Each winner, and our best config where PyTorch won."""
    for tuned in subjects(run):
        fallbacks = [c for c in (tuned.baseline, tuned.unfused) if c and c.status == "ok"]
        baseline = Reading.of(fallbacks[0]) if fallbacks else None
        was_busy = tuned.final.noisy or any(h.is_other_work for h in _hindrances(tuned.final))
        for position in dict.fromkeys((tuned.final.winner, tuned.final.own)):
            if ours := tuned.final.at(position):
                stated = Comparison(Reading.of(ours), baseline, tuned.goal)
                yield Claim(
                    tuned.problem,
                    str(tuned.title),
                    stated,
                    timing=run.manifest.timing,
                    was_busy=was_busy,
                    long_samples=_long_samples(ours, tuned.final),
                    structured_masks=bool(tuned.final.structured_masks),
                )


def _hindrances(final: Final) -> tuple[Hindrance, ...]:
    return final.hindrances or from_released_notes(final.notes)


def _long_samples(ours: Contender, final: Final) -> LongSamples | None:
    if "sustained" in ours.roles:
        rounds = min(max(len(ours.samples), FEWEST_SUSTAINED_ROUNDS), FULL.sustained_rounds)
        return LongSamples(rounds, SUSTAINED_SAMPLE_S)
    was_limited = not final.hindrances and Hindrance.POWER_LIMIT in _hindrances(final)
    was_long = was_limited and len(ours.samples) == _RELEASED_LONG_SAMPLES.rounds
    return _RELEASED_LONG_SAMPLES if was_long else None


def entry_claims(entry: Entry, known: Claim | None = None) -> Iterator[Claim]:
    """What is `known` from its run adds what a lookup file does not hold of the baseline."""
    problem = entry.problem
    known = known if known and known.timing is entry.timing else None
    baseline = known.stated.baseline if known else None
    if entry.baseline:
        rival = entry.baseline.candidate
        reach = (baseline or Reading.of(entry)).reach
        baseline = Reading(rival.kernel, rival.config, entry.baseline.time_us, reach)
    # A run that timed behind a kernel took long samples whenever its card was at the power limit.
    long_samples = None
    if entry.timing is TimingMethod.BEHIND_KERNEL and entry.baseline:
        long_samples = LongSamples(QUICK.sustained_rounds, SUSTAINED_SAMPLE_S)
    for choice in entry.choices:
        stated = Comparison(Reading.of(choice), baseline)
        if known:
            yield replace(known, stated=stated, structured_masks=entry.structured_masks)
        else:
            how = entry.timing, entry.noisy, long_samples, entry.structured_masks
            yield Claim(problem, str(problem), stated, *how)


def fault(ours: Contender) -> tuple[ClaimStatus, str] | None:
    """What is wrong with it, apart from its speed."""
    if ours.status == "wrong":
        return "wrong", ours.reason
    if ours.status != "ok":
        return "failed", f"{ours.status.replace('_', ' ')}: {ours.reason}"
    return None if may_win(ours) else ("wrong", "its error is above the tolerance")


def judge(claim: Claim, measured: Comparison, margin: float) -> tuple[ClaimStatus, str]:
    """By the ratio to the baseline, since absolute times move between machines."""
    claimed = claim.stated
    then, now = claimed.speed_up, measured.speed_up
    if then is None:
        return "holds", "it passes the check; with no baseline, its speed is not judged"
    if now is None:
        return "not comparable", "it passes the check, but its baseline does not run here"
    if claimed.baseline and _is_unfused(claimed.baseline.candidate):
        margin = max(margin, WIDE_MARGIN)
    readings = (claimed.ours, claimed.baseline, measured.ours, measured.baseline)
    noise = math.hypot(*(reading.reach for reading in readings if reading))
    allowed = (1 + margin) * (1 + (min(noise, LONG_SAMPLE_NOISE) if claim.long_samples else noise))
    if now * allowed < then:
        return (
            "slower",
            f"its ratio is {1 - now / then:.0%} lower; {1 - 1 / allowed:.0%} is allowed",
        )
    return "better" if now > then * allowed else "holds", ""


def _is_unfused(candidate: Candidate) -> bool:
    named = (o.baseline(candidate.kernel, candidate.config) for o in OPERATIONS.values())
    return any(kernel and not kernel.fused for kernel in named)
