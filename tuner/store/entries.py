"""What a lookup file holds: for one model of device, the winner of each problem and program."""

from dataclasses import dataclass
from typing import Any, Self

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.operations.outside import PYTORCH
from tuner.store.records import Candidate, Contender, Goal


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A kernel, and what a final measured of it."""

    kernel: str  # a family's name, or a library's with the config {"backend": name}
    config: Config
    time_us: float
    interval_us: tuple[float, float]
    error: float
    tolerance: float
    source_hash: str  # empty for a library
    compiler: str  # for a library, its version
    # These two are empty for a library, and in the entries that release 0.1 wrote.
    binary_digest: str = ""
    plan_digest: str = ""

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.kernel, self.config)


@dataclass(frozen=True)
class Baseline:
    """PyTorch's fastest back end in the same final."""

    backend: str
    time_us: float

    @classmethod
    def of(cls, rival: Contender) -> Self | None:
        """None for another library's kernel, which readers of the file would take for PyTorch's."""
        candidate = rival.candidate
        return cls(candidate.backend, rival.value) if candidate.library == PYTORCH else None

    @property
    def candidate(self) -> Candidate:
        return Candidate(PYTORCH.name, Config(backend=self.backend))


@dataclass(frozen=True, kw_only=True)
class Entry(Choice):
    """The winner of one attention problem."""

    problem: Problem
    baseline: Baseline | None = None
    run: str
    own: Choice | None = None  # the best of our kernels, where a library won
    timing: TimingMethod = TimingMethod.BACK_TO_BACK
    noisy: bool = False  # it was chosen on a busy machine, so its times prove little
    structured_masks: bool = False  # its times are means over masks with structure

    @property
    def key(self) -> Problem:
        return self.problem

    @property
    def choices(self) -> tuple[Choice, ...]:
        """The winner, and then our own best where that is another."""
        return (self, self.own) if self.own else (self,)

    @property
    def conditions(self) -> tuple[TimingMethod, bool]:
        """How it was timed. A ratio of two entries' times means something only if this is equal."""
        return self.timing, self.structured_masks

    @property
    def evidence_rank(self) -> tuple[bool, bool, bool]:
        """The lower, the more its times say of a model. Compare times only within one rank."""
        return self.noisy, self.timing is TimingMethod.BACK_TO_BACK, not self.structured_masks


@dataclass(frozen=True, kw_only=True)
class ProgramEntry:
    """The winning config of a whole program."""

    program: str  # the name of its space's file, without .toml
    config: Config
    metric: float
    interval: tuple[float, float]
    goal: Goal
    metric_name: str = ""
    unit: str = ""
    start_metric: float | None = None  # of the start config, in the same final
    noisy: bool = False
    space_hash: str  # of the space's commands and patterns, which decide what the metric means
    run: str

    @property
    def key(self) -> str:
        return self.program


@dataclass(frozen=True)
class UnreadEntry:
    """An extended entry that this release does not understand. It is kept, and never served."""

    written: Any  # the JSON value, as the file has it
    reason: str

    @property
    def run(self) -> str:
        """The run that it seems to cite, or nothing."""
        cited = self.written.get("run") if isinstance(self.written, dict) else None
        return cited if isinstance(cited, str) else ""


AnyEntry = Entry | ProgramEntry


@dataclass(frozen=True)
class Lookup:
    device: Device
    entries: tuple[Entry, ...]
    programs: tuple[ProgramEntry, ...] = ()
    unread: tuple[UnreadEntry, ...] = ()
