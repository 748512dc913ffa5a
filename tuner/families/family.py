"""What a kernel family declares, and what follows from that."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

from tuner.backends.compiler import Source, files_hash, source_files
from tuner.backends.plan import Plan
from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.dtypes import FP8_DTYPES
from tuner.core.paths import shipped
from tuner.core.problem import RELEASED_FEATURES, Problem, Variant, next_power_of_two
from tuner.core.space import Space, facts, read_space
from tuner.operations.forward import FORWARD
from tuner.operations.operation import Operation

SERVING_FEATURES = frozenset(
    {"sinks", "alibi", "ragged", "page_size", "latent", "fp8_query"}
    | {f"kv_dtype={name}" for name in FP8_DTYPES}
)
BACKWARD_FEATURES = RELEASED_FEATURES | {"operation=backward", "mask_gradient", "deterministic"}


@dataclass(frozen=True)
class Parameter:
    legal: Sequence[Value]
    default: Value
    compiled: bool = True  # False: it changes only the launch, so its values share a binary

    def allows(self, value: object) -> bool:
        return isinstance(value, Value) and any(
            type(value) is type(legal) and value == legal for legal in self.legal
        )


@dataclass(frozen=True)
class Refusal:
    """Why a stored config cannot serve a problem."""

    reason: str
    of_problem: bool  # False: the config is at fault, and serves no problem of this variant

    def __str__(self) -> str:
        return self.reason


class Family(ABC):
    """A kernel template. Each method named `refusal` says why it cannot serve, or returns None."""

    name: str
    path: Path  # the file to compile
    parameters: Mapping[str, Parameter]
    operation: Operation = FORWARD
    features: frozenset[str] = RELEASED_FEATURES  # a problem with any other is refused
    contiguous: bool = False  # it ignores strides, so that other tensors are copied for it
    takes_scale: bool = True  # one that does not serves only the default scale
    writes_lse: bool = True  # one that does not serves no call that needs the log-sum-exp

    @final
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config serves this problem on this device."""
        if problem.operation != self.operation.name:
            return f"it computes only the {self.operation.name} pass"
        if reason := self._refusal(problem, device):
            return reason
        foreign = ", ".join(sorted(problem.features - self.features))
        return f"it does not serve {foreign}" if foreign else None

    @abstractmethod
    def _refusal(self, problem: Problem, device: Device) -> str | None:
        """Its reasons other than the features, such as the device or a head that is too wide."""

    @abstractmethod
    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        """Why this config, whose values are legal, cannot be built or launched at any size."""

    def size_refusal(self, problem: Problem, config: Config, device: Device) -> str | None:
        """Why this config does not serve this problem. A built-in config serves every size."""
        if self._breaks_determinism(problem, config):
            return "it adds in no fixed order, and the same bits on every run were asked for"
        return None

    @abstractmethod
    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan: ...

    def repeats_exactly(self, config: Config) -> bool:
        """False for a config that adds in whatever order its blocks arrive, so that bits vary."""
        return True

    def suits(self, problem: Problem) -> bool:
        """False where it is a poor guess, so that another family's default is tried first."""
        return True

    def refitted(
        self,
        config: Config,
        tuned: Problem | None,
        problem: Problem,
        variant: Variant,
        device: Device,
    ) -> Config:
        """`config`, or a start whose tiles fit `problem` far better.

        `tuned` is the problem on which the config won, and None for a default.
        """
        return config

    def target(self, device: Device) -> str:
        """The architecture to compile for."""
        return device.arch

    @functools.cached_property
    def space(self) -> Space:
        return read_space(shipped("search_spaces") / f"{self.name}.toml")

    @functools.cached_property
    def source_hash(self) -> str:
        return files_hash(self.files())

    def files(self) -> dict[Path, bytes]:
        """Its source, and then all that this includes, as they are on the disk now."""
        return source_files(self.path)

    def source(self, variant: Variant, config: Config, device: Device) -> Source:
        """The template with its macros: the variant's, and each parameter's name in capitals."""
        if reason := self.value_refusal(config):
            raise ValueError(reason)  # lookup files come from strangers
        compiled = {name.upper(): config[name] for name, p in self.parameters.items() if p.compiled}
        defines = variant.macros | compiled
        texts = {n: str(int(v) if isinstance(v, bool) else v) for n, v in defines.items()}
        return Source(self.path, tuple(texts.items()), device.vendor, self.target(device))

    def complete(self, values: Mapping[str, Value]) -> Config:
        """The values, with the default of each parameter that they lack."""
        return Config({name: p.default for name, p in self.parameters.items()} | dict(values))

    def value_refusal(self, config: Config) -> str | None:
        """Why a config from a file may not reach a compiler."""
        for name, value in config.items():
            if name not in self.parameters:
                return f"{self.name} has no parameter {name!r}"
            if not self.parameters[name].allows(value):
                return f"{name}={value!r} is not a legal value for {self.name}"
        return None

    def resolve(
        self, values: Config, problem: Problem, device: Device, variant: Variant | None = None
    ) -> Config | Refusal:
        """Values from a file as a complete config that serves this problem here, or why not."""
        if reason := self.refusal(problem, device):
            return Refusal(reason, of_problem=True)
        # 64.0 equals 64 and true equals 1, but only one of each pair is legal.
        config = _resolved(self, values, repr(values), variant or problem.variant(), device)
        if isinstance(config, Config) and (reason := self.size_refusal(problem, config, device)):
            return Refusal(reason, of_problem=True)
        return config

    def configs(self, problem: Problem, variant: Variant, device: Device) -> Iterator[Config]:
        """Every config of the space that fits."""
        for values in self.space.configs(facts(problem, device)):
            if self._fits(problem, variant, config := self.complete(values), device):
                yield config

    def starts(self, problem: Problem, variant: Variant, device: Device) -> list[Config]:
        """The starting points that fit, the default first.

        If none does, the default is the fitting config that differs least from the first.
        """
        points = self.space.starting_points(facts(problem, device)) or [Config()]
        if fitting := self.settled(points, problem, variant, device):
            return fitting
        first = self.complete(points[0])

        def steps_away(config: Config) -> int:
            return sum(
                abs(p.legal.index(config[name]) - p.legal.index(first[name]))
                for name, p in self.parameters.items()
            )

        nearest = sorted(self.configs(problem, variant, device), key=steps_away)[:1]
        return self.settled(nearest, problem, variant, device)

    def settled(
        self, points: Sequence[Config], problem: Problem, variant: Variant, device: Device
    ) -> list[Config]:
        """The starting points as whole configs for this problem, less those that do not fit."""
        configs = dict.fromkeys(map(self.complete, points))
        return [config for config in configs if self._fits(problem, variant, config, device)]

    def _fits(self, problem: Problem, variant: Variant, config: Config, device: Device) -> bool:
        varies = self._breaks_determinism(problem, config)
        return not (varies or _config_refusal(self, variant, config, device))

    def _breaks_determinism(self, problem: Problem, config: Config) -> bool:
        return problem.deterministic and not self.repeats_exactly(config)


@functools.lru_cache(maxsize=4096)  # the runtime asks again at each new length
def _resolved(
    family: Family, values: Config, _spelling: str, variant: Variant, device: Device
) -> Config | Refusal:
    config = family.complete(values)
    reason = family.value_refusal(config) or family.config_refusal(variant, config, device)
    return Refusal(reason, of_problem=False) if reason else config


@functools.lru_cache(maxsize=4096)  # each new bucket or length asks about the same starts
def _config_refusal(family: Family, variant: Variant, config: Config, device: Device) -> str | None:
    return family.config_refusal(variant, config, device)


def of_operation(families: Iterable[Family], problem: Problem) -> list[Family]:
    """The families of this problem's operation, to name in a message; all, if it has none."""
    listed = list(families)
    return [family for family in listed if family.operation.name == problem.operation] or listed


def with_rounded_keys(problem: Problem) -> Problem:
    """For choosing a config, so that a growing cache asks anew only when it has doubled."""
    if problem.q_len < problem.kv_len < (rounded := next_power_of_two(problem.kv_len)):
        return replace(problem, kv_len=rounded)
    return problem


def likeliest_first(families: Iterable[Family], problem: Problem) -> list[Family]:
    """Those that suit the problem first. The runtime, the tuner and `bench` all use this order."""
    return sorted(families, key=lambda family: not family.suits(problem))
