"""A search space: parameters, constraints and starting points, read from TOML."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.errors import UsageError, unknown
from tuner.core.expression import Expression
from tuner.core.problem import Problem
from tuner.core.text import read_text

_DEVICE_FACTS = ("vendor", "arch", "matrix_units", "multiprocessors", "shared_bytes", "warp_size")
FACT_NAMES = (*(field.name for field in fields(Problem)), *_DEVICE_FACTS)
_TARGETS = ("kernel", "command")


def facts(problem: Problem, device: Device) -> dict[str, Any]:
    """What a kernel space's expressions may name beside its parameters."""
    return asdict(problem) | {name: getattr(device, name) for name in _DEVICE_FACTS}


@dataclass(frozen=True)
class Start:
    values: Config  # may leave parameters out
    when: Expression | None


@dataclass(frozen=True)
class Space:
    path: Path
    text: str
    parameters: Mapping[str, tuple[Value, ...]]
    constraints: tuple[Expression, ...]
    starts: tuple[Start, ...]
    targets: Mapping[str, Mapping[str, Any]]  # the [kernel] or [command] table, as written

    def configs(self, known: Mapping[str, Any]) -> Iterator[Config]:
        """Every combination that meets the constraints, given the `known` facts."""
        names = list(self.parameters)
        # A constraint is tested as soon as its last parameter has a value.
        due: list[list[Expression]] = [[] for _ in range(len(names) + 1)]
        for rule in self.constraints:
            depth = max((names.index(n) + 1 for n in rule.names if n in names), default=0)
            due[depth].append(rule)
        scope = dict(known)

        def extend(depth: int) -> Iterator[Config]:
            if not all(rule(scope) for rule in due[depth]):
                return
            if depth == len(names):
                yield Config({name: scope[name] for name in names})
                return
            for value in self.parameters[names[depth]]:
                scope[names[depth]] = value
                yield from extend(depth + 1)

        return extend(0)

    def fixed(self, values: Config) -> "Space":
        """The part of it in which these parameters have these values."""
        parameters = {
            name: tuple(value for value in listed if values.get(name, value) == value)
            for name, listed in self.parameters.items()
        }
        return replace(self, parameters=parameters)

    def starting_points(self, known: Mapping[str, Any]) -> list[Config]:
        return [start.values for start in self.starts if start.when is None or start.when(known)]


def read_space(path: Path) -> Space:
    return parse_space(read_text(path), path)


def parse_space(text: str, path: Path) -> Space:
    try:
        table = tomllib.loads(text)
        for key in table:
            if key not in (keys := ("constraints", "parameters", "start", *_TARGETS)):
                raise unknown("key", key, keys)
        targets = {name: _table(table[name], name) for name in _TARGETS if name in table}
        fact_names = () if "command" in targets else FACT_NAMES
        parameters = _parameters(_table(table.get("parameters", {}), "parameters"), fact_names)
        constraints = table.get("constraints", [])
        if not isinstance(constraints, list) or not all(isinstance(c, str) for c in constraints):
            raise UsageError("constraints must be a list of expressions in quotes")
        rules = tuple(Expression(rule, (*parameters, *fact_names)) for rule in constraints)
        rows = table.get("start", [])
        rows = rows if isinstance(rows, list) else [rows]
        starts = tuple(_start(_table(row, "start"), parameters, fact_names) for row in rows)
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path.name}: {error}") from None
    return Space(path, text, parameters, rules, starts, targets)


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table, written [{name}]")
    return value


def _parameters(table: dict[str, Any], taken: tuple[str, ...]) -> dict[str, tuple[Value, ...]]:
    if not table:
        raise UsageError("[parameters] is missing or empty; list each as name = [values]")
    for name, values in table.items():
        if name == "constraints":
            raise UsageError("constraints must stand above [parameters], not inside it")
        if not (name.isidentifier() and name.isascii()) or name in (*taken, "when"):
            raise UsageError(f"{name!r} cannot be a parameter's name; rename it")
        if isinstance(values, Value):
            raise UsageError(f"parameter {name} must be a list; put its value in [brackets]")
        listed = isinstance(values, list) and all(isinstance(v, Value) for v in values)
        if not (listed and values):
            raise UsageError(f"parameter {name} must be a list of numbers or strings, not empty")
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise UsageError(f"parameter {name} lists a number that is not finite")
    return {name: tuple(dict.fromkeys(values)) for name, values in table.items()}


def _start(
    row: dict[str, Any], parameters: Mapping[str, tuple[Value, ...]], fact_names: tuple[str, ...]
) -> Start:
    values = {name: value for name, value in row.items() if name != "when"}
    for name, value in values.items():
        if name not in parameters:
            raise unknown("parameter in start", name, parameters)
        if value not in parameters[name]:
            raise UsageError(f"start has {name} = {value!r}, which [parameters] does not list")
    when = Expression(str(row["when"]), fact_names) if "when" in row else None
    return Start(Config(values), when)
