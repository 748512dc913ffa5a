"""One problem from start to end: the rivals, the search, the final and the winner's neighbours."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import replace

from tuner.search.effort import Effort
from tuner.search.final import (
    Measurements,
    choose,
    enter,
    may_win,
    measure_in_rounds,
    measure_sustained,
)
from tuner.search.screening import Screening
from tuner.search.subject import Participants, Subject
from tuner.store.records import Candidate, Contender, Final, Role, Trial

_WITHIN_REACH = 0.2  # an undisturbed trial is off by less, so one further behind cannot win
FEW_ROUNDS = 3  # for contenders that are only there to be compared with
_MOST_FINALS = 3
_CLOSE = 1.06  # the most by which short samples were seen to wrong a config
_CLEAR_LEAD = 1.01
_ROUNDS_TO_CHOOSE = 4  # fewer long samples cannot tell two of our configs apart
_CHECKING_SHARE = 0.6  # of the time left for neighbours; the rest is for their rounds
_TOO_NOISY = 0.15  # a noise floor above this hides most of what tuning gains


class Contest:
    """Call `measure_outside` if there are rivals, then `screening.run`, and then `decide`."""

    def __init__(
        self,
        subject: Subject,
        participants: Participants,
        effort: Effort,
        *,
        trials: int,
        seed: int,
        earlier: Iterable[Trial] = (),
        on_extra_trial: Callable[[Trial], None] = lambda _: None,
    ) -> None:
        """`on_extra_trial` is told of each trial outside the search, such as a neighbour's."""
        self._on_extra_trial = on_extra_trial
        self.screening = Screening(subject, participants, trials, seed, earlier)
        self._subject, self._participants = subject, participants
        self._effort, self._seed = effort, seed
        self._extra_trials: dict[Candidate, Trial] = {}
        self._failed: dict[Candidate, Trial] = {}  # passed their trials, and failed later
        self._outside: list[Contender] = []
        self._rivals: Sequence[Candidate] | None = None
        self.better_neighbour: Candidate | None = None  # found when no final was left to hold

    def measure_outside(self, outside: Mapping[Candidate, Role]) -> Contender | None:
        """Measures other people's kernels briefly, and returns the baseline.

        That is the fastest of those whose role is `rival`. The rest are only for comparison.
        """
        self._rivals = [candidate for candidate, role in outside.items() if role == "rival"]
        entered = [enter(self._trial(candidate), role) for candidate, role in outside.items()]
        brief = replace(self._effort, rounds=(FEW_ROUNDS, FEW_ROUNDS), warm_rounds=0)
        measured = measure_in_rounds(self._subject, entered, brief, deadline=0, twin=False)
        self._outside = list(measured.contenders)
        return next(iter(self._rivals_in_reach()), None)

    def decide(self, deadline: float, neighbours_deadline: float | None = None) -> Final:
        """Holds the final, and again while a neighbour of its winner proves better.

        The neighbours share the `deadline`, unless they have one of their own.
        """
        idle = self.screening.idle_parameters()
        finalists = self._finalists()
        if finalists and self._effort.neighbours and self._subject.overlaps:
            for neighbour in self.screening.proposals.around(finalists[0]):
                self._subject.build(neighbour)  # these compile while the final runs
        for _ in range(_MOST_FINALS):
            halfway = (time.monotonic() + deadline) / 2
            ends = halfway if self._effort.neighbours and not neighbours_deadline else deadline
            final = self._final(finalists, ends)
            sample_s = self._subject.sustained_sample_s()
            if not (self._effort.neighbours and (own := final.at(final.own))):
                break
            sustained_s = 2 * self._effort.sustained_rounds * sample_s
            cutoff = (neighbours_deadline or deadline) - sustained_s
            measured = self._neighbours(own.candidate, cutoff)
            final = replace(final, neighbours=measured.contenders)
            better = choose(measured, range(len(measured.contenders)), [0], self._subject.goal)
            if not better or time.monotonic() >= cutoff:
                break
            if (challenger := measured.contenders[better].candidate) in finalists:
                break
            finalists = [challenger, own.candidate, *finalists[:2]]
        else:
            self.better_neighbour = finalists[0]
        final = self._at_sustained_power(final, sample_s) if sample_s else final
        return replace(final, idle_parameters=tuple(idle))

    def _finalists(self) -> list[Candidate]:
        """The search's best few, and on shared cores also the best of each other kernel.

        There a burst of other work can make a trial a thousand times too slow, and a kernel may
        have had only that one.
        """
        ranking = self.screening.ranking()
        best = self._within_reach(ranking)[: self._effort.finalists]
        if self._subject.shares_cores:
            for trial in ranking:
                if all(trial.kernel != entered.kernel for entered in best):
                    best.append(trial)
        return [trial.candidate for trial in best]

    def _final(self, finalists: list[Candidate], deadline: float) -> Final:
        participants, goal = self._participants, self._subject.goal
        stand_in = self._stand_in_for_default()
        groups: dict[Role, Sequence[Candidate]] = {
            "best": [*finalists, *stand_in],
            "default": [participants.default] if participants.default else [],
            "incumbent": participants.incumbents,
            "unfused": participants.references,
            "rival": [rival.candidate for rival in self._rivals_in_reach()],
        }
        names = list(dict.fromkeys(c for group in groups.values() for c in group))
        groups["rival"] = self._rivals or ()
        futures.wait([self._subject.build(candidate) for candidate in names])
        entered = [
            enter(self._trial(c), *(role for role, group in groups.items() if c in group))
            for c in names
        ]
        measured = measure_in_rounds(
            self._subject, entered, self._effort, deadline=deadline, seed=self._seed
        )
        noisy = (measured.noise or 0.0) > _TOO_NOISY or self._subject.is_contended()

        contenders, everyone = measured.contenders, range(len(names))
        theirs = [p for p in everyone if "rival" in contenders[p].roles]
        timed = [p for p in theirs if contenders[p].samples]
        rival = min(timed, key=lambda p: self.screening.cost(contenders[p]), default=None)
        incumbents = [names.index(candidate) for candidate in participants.incumbents]
        default = names.index(participants.default) if participants.default else None
        ours, preferred = [p for p in everyone if p not in theirs], [*incumbents, default]
        if noisy:
            ours = self._with_usual_threads(
                measured, ours, [*preferred, *map(names.index, stand_in)]
            )
        own = choose(measured, ours, preferred, goal)
        if noisy and rival is not None:
            winner = self._noisy_winner(measured, [*theirs, own], incumbents)
        else:
            winner = choose(measured, [*ours, *theirs], [*incumbents, rival, own], goal)
        started = default is not None and contenders[default].status == "ok"
        return Final(
            problem=self._subject.name,
            contenders=(*contenders, *(c for c in self._outside if c.candidate not in names)),
            winner=winner,
            own=own,
            baseline=default if started and self._rivals is None else rival,
            noise=measured.noise,
            noisy=noisy,
        )

    def _stand_in_for_default(self) -> list[Candidate]:
        """The config that gives the usual number of threads, if the default's is unknown."""
        default, threads = self._participants.default, self._subject.threads
        if default is None or threads(default) is not None:
            return []
        passed = {trial.candidate for trial in self.screening.ranking()}
        return [c for c in self._participants.first if c in passed and threads(c) is not None][:1]

    def _with_usual_threads(
        self, measured: Measurements, ours: list[int], preferred: list[int | None]
    ) -> list[int]:
        """Those that use as many threads as the first of `preferred`, or an unknown number.

        Beside other work fewer threads are truly faster, but only until that work ends.
        """
        threads = {
            position: self._subject.threads(measured.contenders[position].candidate)
            for position in ours
            if may_win(measured.contenders[position])
        }
        known = (threads[p] for p in preferred if p in threads and threads[p] is not None)
        usual = next(known, None)
        return ours if usual is None else [p for p in threads if threads[p] in (usual, None)]

    def _noisy_winner(
        self, measured: Measurements, among: list[int | None], incumbents: list[int]
    ) -> int | None:
        """The winner of a final so noisy that the usual rule would call everything a tie.

        Other work only ever adds to a time, so each contender counts by the best that it has
        shown, here or in the search. An incumbent still stays unless it is clearly beaten.
        """

        def least_cost(position: int) -> float:
            contender = measured.contenders[position]
            shown = [
                self._trial(contender.candidate),
                *map(contender.with_value, contender.samples),
            ]
            return min(map(self.screening.cost, shown))

        standing = [p for p in among if p is not None and may_win(measured.contenders[p])]
        kept = choose(measured, standing, incumbents, self._subject.goal)
        return kept if kept in incumbents else min(standing, key=least_cost, default=None)

    def _at_sustained_power(self, final: Final, sample_s: float) -> Final:
        """Times our choice and any baseline again on long samples, which then count.

        Long samples are fair to a rival but far noisier, so short ones have chosen among our
        configs, all but a default that was close behind. A winner of ours that is new must be
        ahead here too.
        """
        if final.winner is None or final.own is None:
            return final
        close = self._close_default(final)
        timed = (final.own, final.baseline, final.winner, close)
        again = list(dict.fromkeys(position for position in timed if position is not None))
        entered = [enter(self._trial(final.contenders[p].candidate), "sustained") for p in again]
        measured = measure_sustained(
            self._subject, entered, self._effort.sustained_rounds, sample_s, self._seed
        )
        if any(contender.status != "ok" for contender in measured.contenders):
            # One has failed under the long load. It is out, and the final is held without it.
            self._failed |= {c.candidate: c.trial for c in measured.contenders if c.status != "ok"}
            finalists = [contender.candidate for contender in final.with_role("best")]
            return self._at_sustained_power(self._final(finalists, deadline=0), sample_s)
        keeps_a_tie = final.noisy or {"incumbent", "rival"} & {
            *final.contenders[final.winner].roles
        }
        preferred = [again.index(final.winner)] if keeps_a_tie else []
        measured = replace(measured, noise=final.noise)
        if close is not None:
            measured = _with_the_faster_first(measured)
        winner = choose(measured, range(len(again) - (close is not None)), preferred)
        first = len(final.contenders)
        contenders = (*final.contenders, *measured.contenders)
        final = replace(final, contenders=contenders, winner=first + (winner or 0), own=first)
        if final.baseline is None:
            return final
        own, baseline = measured.contenders[:2]
        return replace(final, baseline=first + 1, sustained_speedup=baseline.value / own.value)

    def _close_default(self, final: Final) -> int | None:
        """The default config's position, if it lost so narrowly that long samples should decide.

        Short samples share one clock, and so cannot show that a config draws less power.
        """
        own = final.at(final.own)
        if own is None or final.noisy or self._effort.sustained_rounds < _ROUNDS_TO_CHOOSE:
            return None
        for position, contender in enumerate(final.contenders):
            if "default" in contender.roles and position not in (final.own, final.winner):
                is_close = may_win(contender) and contender.value <= _CLOSE * own.value
                return position if is_close else None
        return None

    def _neighbours(self, centre: Candidate, deadline: float) -> Measurements:
        """Measures the neighbours that the search tried, and as many others as time allows."""
        around, width = self.screening.proposals.around(centre), self._subject.width
        untried = [c for c in around if not self._is_tried(c)]
        cutoff = time.monotonic() + _CHECKING_SHARE * (deadline - time.monotonic())
        for start in range(0, len(untried), width):
            if time.monotonic() < cutoff:
                batch = untried[start : start + width]
                self._check_in_time(batch, cutoff)
        entered = [enter(self._trial(centre), "winner")]
        entered += [enter(self._trial(c), "neighbour") for c in around if self._is_tried(c)]
        rounds = max(FEW_ROUNDS, self._effort.rounds[0] // 2)
        brief = replace(self._effort, rounds=(rounds, rounds), warm_rounds=0)
        return measure_in_rounds(self._subject, entered, brief, deadline=deadline, seed=self._seed)

    def _check_in_time(self, batch: list[Candidate], deadline: float) -> None:
        builds = [self._subject.build(candidate) for candidate in batch]
        may_leave = self._subject.overlaps and deadline < math.inf
        futures.wait(builds, max(deadline - time.monotonic(), 0) if may_leave else None)
        for candidate, build in zip(batch, builds, strict=True):
            if build.done():
                self._trial(candidate)

    def _is_tried(self, candidate: Candidate) -> bool:
        return candidate in self.screening.trials or candidate in self._extra_trials

    def _trial(self, candidate: Candidate) -> Trial:
        """The search's trial, or else one that counts towards no limit."""
        if known := self._failed.get(candidate) or self.screening.trials.get(candidate):
            return known
        if candidate not in self._extra_trials:
            self._extra_trials[candidate] = self._subject.trial(candidate)
            self._on_extra_trial(self._extra_trials[candidate])
        return self._extra_trials[candidate]

    def _rivals_in_reach(self) -> list[Contender]:
        timed = [c for c in self._outside if c.status == "ok" and "rival" in c.roles]
        ranked = sorted(timed, key=self.screening.cost)
        # One that misses the tolerance cannot win, so it must not push out one that can.
        first = next((place for place, rival in enumerate(ranked) if may_win(rival)), 0)
        return ranked[: first + len(self._within_reach(ranked[first:]))]

    def _within_reach(self, ranked: Sequence[Trial]) -> list[Trial]:
        costs = [self.screening.cost(trial) for trial in ranked]
        pairs = zip(ranked, costs, strict=True)
        return [trial for trial, cost in pairs if cost - costs[0] <= _WITHIN_REACH * abs(costs[0])]


def _with_the_faster_first(measured: Measurements) -> Measurements:
    """Swaps the first and the last contender if the last is faster.

    A few long samples seldom prove a gain, so a clear lead is enough.
    """
    first, *others, last = measured.contenders
    is_gain = choose(measured, [0, len(others) + 1], [0]) != 0
    if is_gain or last.value * _CLEAR_LEAD < first.value:
        return replace(measured, contenders=(last, *others, first))
    return measured
