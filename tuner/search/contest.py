"""One problem from start to end: the rivals, the search, the final and the winner's neighbours."""

import math
import time
from collections.abc import Iterable, Sequence
from concurrent import futures
from dataclasses import replace

from tuner.search.effort import Effort
from tuner.search.final import Measurements, choose, enter, measure_in_rounds
from tuner.search.screening import Screening
from tuner.search.subject import Participants, Subject
from tuner.store.records import TORCH, Candidate, Contender, Final, Role, Trial

_WITHIN_REACH = 0.2  # screening never errs by so much, so what is further behind cannot win
_SIDE_ROUNDS = 3  # for contenders that are only there to be compared with
_MOST_FINALS = 3
_CHECKING_SHARE = 0.6  # of the time left for neighbours; the rest is for their rounds


class Contest:
    """Call `survey` if there are rivals, then `screening.run`, and then `decide`."""

    def __init__(
        self,
        subject: Subject,
        participants: Participants,
        effort: Effort,
        *,
        trials: int,
        seed: int,
        earlier: Iterable[Trial] = (),
    ) -> None:
        self.screening = Screening(subject, participants, trials, seed, earlier)
        self._subject, self._participants, self._effort, self._seed = (
            subject,
            participants,
            effort,
            seed,
        )
        self._unlogged: dict[Candidate, Trial] = {}
        self._outsiders: list[Contender] = []
        self._rivals: Sequence[Candidate] | None = None

    def survey(self, rivals: Sequence[Candidate], unfused: Candidate) -> Contender | None:
        """Measures other people's kernels briefly, and returns the fastest rival: the baseline."""
        self._rivals = rivals
        entered = [enter(self._trial(rival), "rival") for rival in rivals]
        entered.append(enter(self._trial(unfused), "unfused"))
        brief = replace(self._effort, rounds=(_SIDE_ROUNDS, _SIDE_ROUNDS), warm_rounds=0)
        measured = measure_in_rounds(self._subject, entered, brief, deadline=0, twin=False)
        self._outsiders = list(measured.contenders)
        return next(iter(self._rivals_in_reach()), None)

    def decide(self, deadline: float) -> Final:
        """Holds the final, and again while a neighbour of its winner proves better."""
        idle = self.screening.idle_parameters()
        best = self._within_reach(self.screening.ranking())[: self._effort.finalists]
        finalists = [trial.candidate for trial in best]
        if finalists and self._effort.neighbours and self._subject.overlaps:
            for neighbour in self.screening.proposals.around(finalists[0]):
                self._subject.build(neighbour)  # of the likely winner, while the final runs
        for _ in range(_MOST_FINALS):
            halfway = (time.monotonic() + deadline) / 2
            ends = halfway if self._effort.neighbours else deadline
            final = self._final(finalists, self._effort, ends)
            settling_s = self._subject.settling_s() if self._effort.settled_rounds else 0.0
            if not (self._effort.neighbours and (own := final.at(final.own))):
                break
            measured = self._neighbours(own.candidate, deadline)
            final = replace(final, neighbours=measured.contenders)
            better = choose(measured, range(len(measured.contenders)), [0], self._subject.goal)
            if not better or time.monotonic() >= deadline:
                break
            if (challenger := measured.contenders[better].candidate) in finalists:
                break
            finalists = [challenger, own.candidate, *finalists[:2]]
        return replace(self._settled(final, settling_s, deadline), idle_parameters=tuple(idle))

    def _settled(self, final: Final, sample_s: float, deadline: float) -> Final:
        """Again on long samples, if time allows. They are fair to rivals, but ten times as noisy.

        So the short ones have chosen among our configs, and only that choice goes on.
        """
        rounds, own = self._effort.settled_rounds, final.at(final.own)
        if not (own and sample_s) or time.monotonic() + 3 * rounds * sample_s > deadline:
            return final
        long = replace(self._effort, rounds=(rounds, rounds), sample_s=(sample_s, sample_s))
        settled = self._final([own.candidate], long, deadline, after=final)
        return replace(settled, neighbours=final.neighbours)

    def _final(
        self,
        finalists: list[Candidate],
        effort: Effort,
        deadline: float,
        after: Final | None = None,
    ) -> Final:
        participants, goal = self._participants, self._subject.goal
        groups: dict[Role, Sequence[Candidate]] = {
            "best": finalists,
            "default": [participants.default] if participants.default else [],
            "incumbent": participants.incumbents,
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
            self._subject, entered, effort, deadline=deadline, seed=self._seed
        )

        ours = [position for position, candidate in enumerate(names) if candidate.kernel != TORCH]
        timed = [s for s in range(len(names)) if s not in ours and measured.contenders[s].samples]
        rival = min(timed, key=lambda s: self.screening.cost(measured.contenders[s]), default=None)
        incumbents = [names.index(candidate) for candidate in participants.incumbents]
        default = names.index(participants.default) if participants.default else None
        own = choose(measured, ours, [0] if after else [*incumbents, default], goal)
        if won := after and after.at(after.winner):  # a beaten incumbent has no second tie to keep
            incumbents = [position for position in incumbents if names[position] == won.candidate]
        started = default is not None and measured.contenders[default].status == "ok"
        return Final(
            problem=self._subject.name,
            contenders=(
                *measured.contenders,
                *(c for c in self._outsiders if c.candidate not in names),
            ),
            winner=choose(measured, range(len(names)), [*incumbents, rival, own], goal),
            own=own,
            baseline=default if started and self._rivals is None else rival,
            noise=measured.noise,
        )

    def _neighbours(self, centre: Candidate, deadline: float) -> Measurements:
        """Those that the search tried, and as many more as there is time to build and check."""
        around, width = self.screening.proposals.around(centre), self._subject.width
        untried = [c for c in around if not self._is_tried(c)]
        last_call = time.monotonic() + _CHECKING_SHARE * (deadline - time.monotonic())
        for start in range(0, len(untried), width):
            if time.monotonic() < last_call:
                batch = untried[start : start + width]
                self._check_in_time(batch, last_call)
        entered = [enter(self._trial(centre), "winner")]
        entered += [enter(self._trial(c), "neighbour") for c in around if self._is_tried(c)]
        rounds = max(_SIDE_ROUNDS, self._effort.rounds[0] // 2)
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
        return candidate in self.screening.trials or candidate in self._unlogged

    def _trial(self, candidate: Candidate) -> Trial:
        """The search's trial, or else one that counts towards no limit."""
        if candidate in self.screening.trials:
            return self.screening.trials[candidate]
        if candidate not in self._unlogged:
            self._unlogged[candidate] = self._subject.trial(candidate)
        return self._unlogged[candidate]

    def _rivals_in_reach(self) -> list[Contender]:
        timed = [c for c in self._outsiders if c.status == "ok" and "rival" in c.roles]
        ranked = sorted(timed, key=self.screening.cost)
        return ranked[: len(self._within_reach(ranked))]

    def _within_reach(self, ranked: Sequence[Trial]) -> list[Trial]:
        costs = [self.screening.cost(trial) for trial in ranked]
        pairs = zip(ranked, costs, strict=True)
        return [trial for trial, cost in pairs if cost - costs[0] <= _WITHIN_REACH * abs(costs[0])]
