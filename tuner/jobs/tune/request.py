"""What a user asks `tune` for, checked before anything starts."""

import functools
import hashlib
import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tuner.core.errors import UsageError
from tuner.core.paths import results_folder
from tuner.core.text import expanded
from tuner.core.workload import BUILT_IN, Row, merged, parse_shape, read_workload
from tuner.families import backward_name, built_in
from tuner.search.effort import FULL, QUICK, Effort

_MOST_ROWS_SEARCHED = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    quick: bool = False
    full: bool = False  # also what neither asks for
    workload: str | tuple[str, ...] = ()  # one name or file, or several
    shapes: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    space: Path | None = None
    device: str | None = None
    out: Path | None = None
    trials: int | None = None
    budget_s: float | None = None
    seed: int = 0
    resume: bool = False
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.quick and self.full:
            raise UsageError("--quick and --full exclude each other; give one")
        if self.trials is not None and (type(self.trials) is not int or self.trials < 1):
            raise UsageError(f"--trials must be a whole number above 0, not {self.trials!r}")
        budget = self.budget_s
        if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
            raise UsageError(f"--budget must be a number of seconds above 0, not {budget!r}")
        if type(self.seed) is not int:
            raise UsageError(f"--seed must be a whole number, not {self.seed!r}")
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"{self.folder} is a file; give --out a folder")
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray.strip()):
            raise UsageError(f"--ray must be local or a cluster's address, not {self.ray!r}")
        for name in () if self.space else self.kernels:
            built_in(name)

    @property
    def effort(self) -> Effort:
        return QUICK if self.quick else FULL

    @property
    def folder(self) -> Path:
        return (expanded(self.out) if self.out else results_folder()).absolute()

    @property
    def workloads(self) -> tuple[str, ...]:
        """Each once, since a repeat would double its weights."""
        given = [self.workload] if isinstance(self.workload, str) else self.workload
        return tuple(dict.fromkeys(given))

    @property
    def is_default_workload(self) -> bool:
        return not self.shapes and self.workloads in ((), ("default",))

    @property
    def covers_device(self) -> bool:
        """Whether to tune for real models at large. That needs a time limit, and one machine."""
        return not (self.shapes or self.workloads or self.trials or self.space or self.ray)

    def is_by_class(self, rows: int) -> bool:
        """Whether so many rows share their searches. A user's own do only for lack of time."""
        if self.trials or self.space or self.ray or rows <= _MOST_ROWS_SEARCHED:
            return False
        if self.budget_s and not self.covers_device:
            return self.budget_s < rows * QUICK.seconds
        return not self.shapes and set(self.workloads) <= set(BUILT_IN)

    @property
    def command(self) -> str:
        words = ["python", "-m", "tuner", f"--{self.effort.name}"]
        flags = [*self._subject, ("--space", self.space), ("--device", self.device)]
        flags += [("--ray", self.ray), ("--out", self.out)]
        flags += [("--trials", self.trials), ("--budget", self.budget_s and f"{self.budget_s:g}")]
        for flag, value in (*flags, ("--seed", self.seed)):
            words += [flag, str(value)] if value else []
        return shlex.join(words)

    @property
    def key(self) -> str:
        """Equal for two requests to tune the same things, however hard."""
        space = [str(expanded(self.space).resolve())] if self.space else []
        return hashlib.sha256(repr([*self._subject, *space]).encode()).hexdigest()[:16]

    def asked_families(self, known: Collection[str]) -> list[str]:
        """Those of `known` that `--kernel` names, with their backward passes; without it, all."""
        if not self.kernels:
            return list(known)
        return [
            name for name in (*self.kernels, *map(backward_name, self.kernels)) if name in known
        ]

    def rows(self, on_cpu: bool = False) -> list[Row]:
        names = ("default",) if self.is_default_workload else self.workloads
        listed = [
            row for name in names for row in self._files.get(name) or read_workload(name, on_cpu)
        ]
        return merged([*listed, *map(parse_shape, self.shapes)])

    @functools.cached_property
    def _files(self) -> dict[str, list[Row]]:
        """Read once, since a pipe cannot be read again."""
        return {name: read_workload(name) for name in self.workloads if name not in BUILT_IN}

    @property
    def _subject(self) -> list[tuple[str, object]]:
        return [
            *(("--workload", name) for name in self.workloads or [None]),  # stored keys have None
            *(("--shape", shape) for shape in self.shapes),
            *(("--kernel", kernel) for kernel in self.kernels),
        ]
