"""A search space: parameters, constraints and starting points, read from TOML."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tuner.core import limits
from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.errors import UsageError, quoted, unknown
from tuner.core.expression import REMEMBERED, Expression
from tuner.core.problem import RELEASED_FIELDS, Problem
from tuner.core.text import printable, read_text
from tuner.core.toml import parse_toml

_DEVICE_FACTS = ("vendor", "arch", "matrix_units", "multiprocessors", "shared_bytes", "warp_size")
FACT_NAMES = (*(field.name for field in fields(Problem)), *_DEVICE_FACTS)
# A parameter may share its name with a later field of `Problem`, and then hides that fact.
_RESERVED_NAMES = (*RELEASED_FIELDS, *_DEVICE_FACTS)
_TARGETS = ("kernel", "command")
_REMEMBERED_IN_ALL = 2**17  # results, shared among the constraints
_NO_MORE: Any = object()


def facts(problem: Problem, device: Device) -> dict[str, Any]:
    """What a kernel space's expressions may name beside its parameters."""
    # Not `vars`: in a problem that was read from a file, that lacks the fields at their defaults.
    return {n: getattr(device if n in _DEVICE_FACTS else problem, n) for n in FACT_NAMES}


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
    # Whether `configs` holds itself to the limits, because `check_size` cannot tell in advance.
    counted: bool = False

    def configs(self, known: Mapping[str, Any]) -> Iterator[Config]:
        """Every combination that meets the constraints, given the `known` facts.

        A constraint is tested as soon as its parameters have values, which prunes all the rest.
        """
        names, due = self._order(), self._due()
        lists, scope = [self.parameters[name] for name in names], dict(known)
        untried: list[Iterator[Value]] = []  # the other values of each parameter that has one
        found = steps = 0
        while True:
            steps += 1
            for rule in due[len(untried)]:
                steps += 1 - rule.terms_computed
                holds = rule(scope)
                steps += rule.terms_computed
                if not holds:
                    break
            else:
                if len(untried) < len(names):
                    untried.append(iter(lists[len(untried)]))
                else:
                    found += 1
                    if self.counted:
                        _check_count(found, len(names), "what the constraints leave")
                    yield Config({name: scope[name] for name in self.parameters})
            if self.counted:
                limits.PRUNING_STEPS.check(steps, "finding the configs that the constraints leave")
            while untried and (value := next(untried[-1], _NO_MORE)) is _NO_MORE:
                untried.pop()
            if not untried:
                return
            scope[names[len(untried) - 1]] = value

    @property
    def combinations(self) -> int:
        return math.prod(map(len, self.parameters.values()))

    def limited(self) -> "Space":
        """The same space, held to the limits on users' files. Raises UsageError if too large."""
        space = replace(self, counted=self.combinations > limits.CONFIGS.most)
        space.check_size()
        return space

    def steps(self, of_each_config: Sequence[Expression] = ()) -> int:
        """The most work that listing the configs can take: results recalled and terms computed."""

        def steps(rule: Expression, calls: int) -> int:
            cases = math.prod(len(self.parameters[n]) for n in rule.names if n in self.parameters)
            return calls + rule.terms * (cases if cases <= rule.remembered else calls)

        due = self._due()
        due[-1] += of_each_config
        sizes = (len(self.parameters[name]) for name in self._order())
        calls = itertools.accumulate(sizes, operator.mul, initial=1)
        return sum(steps(rule, n) for rules, n in zip(due, calls, strict=True) for rule in rules)

    def check_size(self, of_each_config: Sequence[Expression] = ()) -> None:
        """Raises UsageError if listing the configs could take too much time or memory."""
        if self.counted:
            named = {name for rule in self.constraints for name in rule.names}
            free = math.prod(len(v) for name, v in self.parameters.items() if name not in named)
            stated = f"{free:,}" if free < 10**18 else f"about 1e{math.log10(free):.0f}"
            _check_count(
                free, len(self.parameters), f"the part that no constraint names, {stated},"
            )
            return
        size, width = self.combinations, len(self.parameters)
        _check_count(size, width, f"a list of {size:,} configs of {width} values")
        steps = 0
        for part in itertools.chain([self], (self.fixed(start.values) for start in self.starts)):
            limits.STEPS.check(steps := steps + part.steps(of_each_config), "testing every config")

    def _order(self) -> list[str]:
        """The order in which parameters get their values. A huge space has to prune early."""
        if not self.counted:
            return list(self.parameters)
        order: dict[str, None] = {}
        for names in (*(rule.names for rule in self.constraints), self.parameters):
            order |= dict.fromkeys(name for name in self.parameters if name in names)
        return list(order)

    def _due(self) -> list[list[Expression]]:
        """The constraints that can first be tested once 0, 1, 2... parameters have a value."""
        counts = {name: count for count, name in enumerate(self._order(), 1)}
        due: list[list[Expression]] = [[] for _ in range(len(counts) + 1)]
        for rule in self.constraints:
            due[max((counts.get(name, 0) for name in rule.names), default=0)].append(rule)
        return due

    def fixed(self, values: Config) -> "Space":
        """The part of it in which these parameters have these values."""
        parameters = dict(self.parameters)
        for name in parameters.keys() & values.keys():
            listed, value = parameters[name], values[name]
            parameters[name] = (listed[listed.index(value)],) if value in listed else ()
        return replace(self, parameters=parameters)

    def starting_points(self, known: Mapping[str, Any]) -> list[Config]:
        return [start.values for start in self.starts if start.when is None or start.when(known)]


def _check_count(configs: int, parameters: int, what: str) -> None:
    limits.CONFIGS.check(configs, what)
    limits.CONFIG_VALUES.check(configs * parameters, what)


def read_space(path: Path) -> Space:
    return parse_space(read_text(path, limits.SPACE_BYTES), path)


def parse_space(text: str, path: Path) -> Space:
    try:
        table = parse_toml(text)
        for key in table:
            if key not in (keys := ("constraints", "parameters", "start", *_TARGETS)):
                raise unknown("key", key, keys)
        targets = {name: _table(table[name], name) for name in _TARGETS if name in table}
        fact_names, reserved = ((), ()) if "command" in targets else (FACT_NAMES, _RESERVED_NAMES)
        parameters = _parameters(_table(table.get("parameters", {}), "parameters"), reserved)
        may_be_function = "kernel" in targets and "source" not in targets["kernel"]
        if not (parameters or may_be_function):
            raise UsageError("[parameters] is missing or empty; list each as name = [values]")
        constraints = table.get("constraints", [])
        if not isinstance(constraints, list) or not all(isinstance(c, str) for c in constraints):
            raise UsageError("constraints must be a list of expressions in quotes")
        limits.LISTED.check(len(constraints), "constraints")
        share = min(REMEMBERED, _REMEMBERED_IN_ALL // max(len(constraints), 1))
        rules = tuple(Expression(rule, (*parameters, *fact_names), share) for rule in constraints)
        rows = table.get("start", [])
        rows = rows if isinstance(rows, list) else [rows]
        limits.LISTED.check(len(rows), "[[start]]")
        starts = tuple(_start(_table(row, "start"), parameters, fact_names) for row in rows)
    except UsageError as error:
        raise UsageError(printable(f"{path.name}: {error}")) from None
    return Space(path, text, parameters, rules, starts, targets)


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a table, written [{name}]")
    return value


def _parameters(table: dict[str, Any], taken: tuple[str, ...]) -> dict[str, tuple[Value, ...]]:
    limits.PARAMETERS.check(len(table), "[parameters]")
    for name, values in table.items():
        if name == "constraints":
            raise UsageError("constraints must stand above [parameters], not inside it")
        if not (name.isidentifier() and name.isascii()) or name in (*taken, "when"):
            raise UsageError(f"{quoted(name)} cannot be a parameter's name; rename it")
        if isinstance(values, Value):
            raise UsageError(f"parameter {name} must be a list; put its value in [brackets]")
        listed = isinstance(values, list) and all(isinstance(v, Value) for v in values)
        if not (listed and values):
            raise UsageError(f"parameter {name} must be a list of numbers or strings, not empty")
        limits.VALUES.check(len(values), f"parameter {name}")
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
            raise UsageError(
                f"start has {name} = {quoted(value)}, which [parameters] does not list"
            )
    when = Expression(str(row["when"]), fact_names) if "when" in row else None
    return Start(Config(values), when)
