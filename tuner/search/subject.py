"""What the search needs of the thing that it tunes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from tuner.core.config import Config
from tuner.store.records import Candidate, Goal, Status, Trial

# Takes about how many seconds to spend, and returns one fresh measurement. Raises Rejected.
Sampler = Callable[[float], float]


class Rejected(Exception):
    """This candidate has failed; others may not."""

    def __init__(self, status: Status, reason: str, log: str = "") -> None:
        super().__init__(status, reason, log)
        self.status = status
        self.reason = reason
        self.log = log  # of a compiler


class Subject(ABC):
    """Builds, checks and measures candidates. Only `trial` and `sampler` must be implemented."""

    name: str  # the `problem` of its trials
    goal: Goal = "min"
    width: int = 1  # how many builds can run at once
    overlaps: bool = False  # whether builds may run while something is measured
    shares_cores: bool = False  # whether any other process can hold up a trial, as on a CPU
    built: Collection[Hashable] = ()  # the `build_key` of all that costs nothing more to build

    @abstractmethod
    def trial(self, candidate: Candidate) -> Trial:
        """Checks, and then measures cheaply. A candidate's failure is a status, never an error."""

    @abstractmethod
    def sampler(self, candidate: Candidate) -> Sampler:
        """For a candidate whose trial was ok, in this process or an earlier one."""

    def build(self, candidate: Candidate) -> Future[Any]:
        """Starts building ahead of the trial, which reports any failure. May be cancelled."""
        nothing: Future[None] = Future()
        nothing.set_result(None)
        return nothing

    def build_key(self, candidate: Candidate) -> Hashable:
        """Equal for candidates that share a build."""
        return candidate

    def sustained_sample_s(self) -> float:
        """How long a sample must be to show the speed that can be kept up; 0 if any sample does.

        It is asked straight after a final, as is `is_contended`.
        """
        return 0.0

    def is_contended(self) -> bool:
        """Whether other work is taking turns on the cores that the candidates run on."""
        return False

    def threads(self, candidate: Candidate) -> int | None:
        """How many of the host's threads it runs on, if that is known."""
        return None

    def fingerprint(self, candidate: Candidate) -> str:
        """Once built: equal for candidates that would do just the same, or empty if unknown."""
        return ""


@dataclass(frozen=True)
class Participants:
    """Who takes part in one search and its final."""

    # For each kernel, what lists its valid configs. That can be slow, so it is called at need.
    spaces: Mapping[str, Callable[[], Iterable[Config]]]
    first: Sequence[Candidate]  # tried before any other; each kernel should have one
    default: Candidate | None
    incumbents: Sequence[Candidate] = ()  # keep a tie, the first before the second
    references: Sequence[Candidate] = ()  # are in the final for comparison, and never win
    outward: bool = False  # with few trials, try only configs near the best so far
