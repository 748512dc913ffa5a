"""Kernels that are called but not compiled by us, such as PyTorch's back ends.

The worker checks and times any `OutsideKernel` beside our own. An operation lists as its
`baselines` those that take part in every final.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, final

from tuner.core.config import Config
from tuner.core.problem import Problem

if TYPE_CHECKING:
    from tuner.operations.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class OutsideKernel(ABC):
    """It is pickled to the worker, and only `_bind` may import PyTorch."""

    features: frozenset[str]  # a problem with any other is refused
    fused: bool = True  # one that stores all the scores is timed for comparison, and cannot win
    score_copies: int = 2  # how often one that is not fused holds them at once

    @property
    @abstractmethod
    def name(self) -> str:
        """The `kernel` of its trials and lookup entries."""

    @property
    @abstractmethod
    def config(self) -> Config:
        """What tells it from other kernels of that name."""

    def repeats_exactly(self, on_gpu: bool) -> bool:
        """False if its bits vary from run to run. It then wins no `deterministic` problem."""
        return True

    def prepare(self, bound: Callable[..., Any], inputs: "Inputs") -> None:  # noqa: B027
        """Does what must precede the calls on these very tensors, and is no part of their time."""

    def results(self, bound: Callable[..., Any], inputs: "Inputs") -> list[Any]:
        """Each result that a caller would use, in the operation's order."""
        return [bound(*inputs.tensors)]

    @final
    def has_features_of(self, problem: Problem) -> bool:
        return problem.features <= self.features

    @final
    def bind(self, inputs: "Inputs") -> Callable[..., Any] | None:
        """A function from tensors like these to the first result; None if it cannot serve them."""
        return self._bind(inputs) if self.has_features_of(inputs.problem) else None

    @abstractmethod
    def _bind(self, inputs: "Inputs") -> Callable[..., Any] | None:
        """The same, for a problem whose features are all listed."""


@dataclass(frozen=True)
class Library:
    """A package with kernels of its own. Each has the config {"backend": its name}."""

    name: str  # as it is installed; also the `kernel` in files, and its key in a run's versions
    title: str  # what tables and reports call it

    def installed_version(self) -> str | None:
        import importlib.metadata  # slow to import, and serving a call has no use for it

        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(self.name)
        return None


PYTORCH = Library("torch", "PyTorch")


@dataclass(frozen=True, kw_only=True)
class LibraryKernel(OutsideKernel):
    library: Library
    backend: str  # tables show it alone, so no two baselines of an operation may share it

    @property
    def name(self) -> str:
        return self.library.name

    @property
    def config(self) -> Config:
        return Config(backend=self.backend)
