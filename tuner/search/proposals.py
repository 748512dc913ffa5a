"""What to try next, over several kernels of which some are hopeless."""

import functools
from collections import defaultdict
from collections.abc import Hashable

from tuner.core.config import Config
from tuner.search.sampler import Proposer
from tuner.search.subject import Participants, Subject
from tuner.store.records import Candidate

_HOPELESS = 2.0  # a kernel whose first configs are so many times slower is searched last


class Proposals:
    """The sampler sees only the kernels that are worth a search, until it has used those up."""

    def __init__(self, subject: Subject, participants: Participants, seed: int) -> None:
        self._subject, self._participants, self._seed = subject, participants, seed
        self.configs = functools.cache(self._list)
        self._costs: dict[Candidate, float | None] = {}
        self._asked: set[Candidate] = set()
        self._kernels: list[str] = []
        self._positions: dict[Candidate, int] = {}
        self._exhausted = False

    def ask(self, count: int) -> list[Candidate]:
        """Up to `count` candidates that were neither asked for nor told before."""
        first = [c for c in dict.fromkeys(self._participants.first) if c not in self._asked]
        chosen = first[:count]
        self._asked.update(chosen)
        while len(chosen) < count:
            self._focus(self._promising())
            cheap = {i for key in self._subject.built for i in self._sharing.get(key, ())}
            picks = [self._candidates[i] for i in self._proposer.ask(count - len(chosen), cheap)]
            chosen += [pick for pick in picks if pick not in self._asked]
            self._asked.update(picks)
            if not picks:
                if self._exhausted or not self._asked <= self._costs.keys():
                    break
                self._exhausted = True
        return chosen

    def tell(self, candidate: Candidate, cost: float | None) -> None:
        self._asked.add(candidate)
        self._costs[candidate] = cost
        if candidate in self._positions:
            self._proposer.tell(self._positions[candidate], cost)

    def around(self, centre: Candidate) -> list[Candidate]:
        """The valid configs that differ from this one in a single value."""
        configs = self.configs(centre.kernel) if centre.kernel in self._participants.spaces else []
        near = (c for c in configs if len(c.items() - centre.config.items()) == 1)
        return [Candidate(centre.kernel, config) for config in near]

    def _list(self, kernel: str) -> list[Config]:
        return list(self._participants.spaces[kernel]())

    def _promising(self) -> list[str]:
        kernels, first = list(self._participants.spaces), self._participants.first
        if self._exhausted or not first:
            return kernels
        if any(candidate not in self._costs for candidate in first):
            return [first[0].kernel]  # a guess, which keeps the compilers busy meanwhile
        measured = [(c.kernel, cost) for c in first if (cost := self._costs[c]) is not None]
        best = dict(sorted(measured, key=lambda pair: -pair[1]))  # a kernel's lowest comes last
        leader = min(best.values(), default=0.0)
        return [k for k in kernels if best.get(k, leader) - leader <= (_HOPELESS - 1) * abs(leader)]

    def _focus(self, kernels: list[str]) -> None:
        """Starts a study over these kernels, with all that is known of them."""
        if kernels == self._kernels:
            return
        self._kernels = kernels
        listed = [
            Candidate(kernel, config) for kernel in kernels for config in self.configs(kernel)
        ]
        first = [candidate for candidate in self._participants.first if candidate.kernel in kernels]
        self._candidates = list(dict.fromkeys([*listed, *first]))
        self._positions = {candidate: i for i, candidate in enumerate(self._candidates)}
        self._sharing: dict[Hashable, list[int]] = defaultdict(list)
        for candidate, position in self._positions.items():
            self._sharing[self._subject.build_key(candidate)].append(position)
        self._proposer = Proposer(
            [{**c.config, "kernel": c.kernel} for c in self._candidates],
            seed=self._seed,
            first=[self._positions[candidate] for candidate in first],
            outward=self._participants.outward,
        )
        for candidate, cost in self._costs.items():
            if candidate in self._positions:
                self._proposer.tell(self._positions[candidate], cost)
