"""What passes between the tuner and its worker. Loading any of it must not import PyTorch."""

from dataclasses import dataclass

from tuner.backends.compiler import Binary
from tuner.core.device import Device
from tuner.store.hindrances import Hindrance
from tuner.store.records import Candidate, Ceilings, Status


@dataclass(frozen=True)
class Facts:
    name: str  # as `--device` takes it
    device: Device
    versions: dict[str, str]
    warnings: tuple[str, ...]
    hindrances: tuple[Hindrance, ...]  # those that were there before the worker ran anything


@dataclass(frozen=True)
class Built:
    candidate: Candidate
    binary: Binary | None  # None for PyTorch


@dataclass(frozen=True)
class Loading:
    """A problem's tensors are ready, or `refusal` says why they cannot be."""

    refusal: str = ""
    rivals: tuple[str, ...] = ()  # PyTorch's fused back ends that can serve it
    ceilings: Ceilings | None = None


@dataclass(frozen=True)
class Served:
    """What the runtime chooses for the loaded problem."""

    candidate: Candidate | None  # None where PyTorch composes the call from several operators
    source: str
    reason: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """The part of a trial that the worker learns."""

    status: Status
    reason: str = ""
    time_us: float | None = None
    error: float | None = None
    tolerance: float | None = None
    compared: int = 0
    resident_blocks: int | None = None
    peak_bytes: int | None = None
    spoiled: bool = False  # the worker's memory can no longer be trusted
