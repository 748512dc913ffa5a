"""What a kernel family declares, and what follows from that."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.backends.compiler import Source, source_hash
from tuner.backends.plan import Plan
from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import Problem, Variant
from tuner.core.space import Space, facts, read_space


@dataclass(frozen=True)
class Parameter:
    legal: Sequence[Value]
    default: Value
    compiled: bool = True  # False: it changes only the launch, so its values share a binary

    def allows(self, value: object) -> bool:
        return isinstance(value, Value) and any(
            type(value) is type(legal) and value == legal for legal in self.legal
        )


class Family(ABC):
    """A kernel template. A config that fits a variant is right at every size that it serves."""

    name: str
    path: Path  # the file to compile
    parameters: Mapping[str, Parameter]

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config serves this problem on this device, or None."""

    @abstractmethod
    def misfit(self, variant: Variant, config: Config, device: Device) -> str | None:
        """Why this config, whose values are legal, cannot be built or launched, or None."""

    @abstractmethod
    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan: ...

    def declines(self, problem: Problem, config: Config, device: Device) -> str | None:
        """Why a config that fits does not serve these sizes. Only users' kernels ever decline."""
        return None

    def suits(self, problem: Problem) -> bool:
        """False where it is a poor guess, so that another family's default is tried first."""
        return True

    def target(self, device: Device) -> str:
        """The architecture to compile for."""
        return device.arch

    @functools.cached_property
    def space(self) -> Space:
        return read_space(shipped("search_spaces") / f"{self.name}.toml")

    @functools.cached_property
    def source_hash(self) -> str:
        return source_hash(self.path)

    def source(self, variant: Variant, config: Config, device: Device) -> Source:
        """The template with its macros: the variant's, and each parameter's name in capitals."""
        if reason := self.illegal(config):
            raise ValueError(reason)  # lookup files come from strangers
        defines = {
            "DTYPE": f"DTYPE_{variant.dtype.upper()}",
            "MASK": f"MASK_{variant.mask.upper()}",
            "HEAD_DIM": variant.head_dim,
            "V_HEAD_DIM": variant.v_head_dim,
            "SOFTCAP": variant.softcap,
        }
        defines |= {name.upper(): config[name] for name, p in self.parameters.items() if p.compiled}
        texts = {n: str(int(v) if isinstance(v, bool) else v) for n, v in defines.items()}
        return Source(self.path, tuple(texts.items()), device.vendor, self.target(device))

    def complete(self, values: Mapping[str, Value]) -> Config:
        """The values, with the default of each parameter that they lack."""
        return Config({name: p.default for name, p in self.parameters.items()} | dict(values))

    def illegal(self, config: Config) -> str | None:
        """Why a config from a file may not reach a compiler, or None."""
        for name, value in config.items():
            if name not in self.parameters:
                return f"{self.name} has no parameter {name!r}"
            if not self.parameters[name].allows(value):
                return f"{name}={value!r} is not a legal value for {self.name}"
        return None

    def objection(
        self, problem: Problem, variant: Variant, config: Config, device: Device
    ) -> str | None:
        """Why a complete config from anywhere cannot serve this problem here, or None."""
        return (
            self.refusal(problem, device)
            or self.illegal(config)
            or self.misfit(variant, config, device)
            or self.declines(problem, config, device)
        )

    def configs(self, problem: Problem, variant: Variant, device: Device) -> Iterator[Config]:
        """Every config of the space that fits."""
        for values in self.space.configs(facts(problem, device)):
            if not self.misfit(variant, config := self.complete(values), device):
                yield config

    def starts(self, problem: Problem, variant: Variant, device: Device) -> list[Config]:
        """The starting points that fit, the default first.

        If none does, the default is the fitting config that differs least from the first.
        """
        listed = self.space.starting_points(facts(problem, device))
        points = [self.complete(values) for values in listed or [Config()]]
        if fitting := [point for point in points if not self.misfit(variant, point, device)]:
            return list(dict.fromkeys(fitting))

        def steps_away(config: Config) -> int:
            return sum(
                abs(p.legal.index(config[name]) - p.legal.index(points[0][name]))
                for name, p in self.parameters.items()
            )

        return sorted(self.configs(problem, variant, device), key=steps_away)[:1]


def likeliest_first(families: Iterable[Family], problem: Problem) -> list[Family]:
    """The order of their defaults, which the runtime, the tuner and `bench` must agree on."""
    return sorted(families, key=lambda family: not family.suits(problem))
