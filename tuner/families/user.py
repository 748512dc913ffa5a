"""A user's kernel: a family made from the [kernel] table of a search space."""

import contextlib
import copy
import hashlib
import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tuner.backends.compiler import files_hash
from tuner.core import limits
from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.errors import UsageError, quoted
from tuner.core.expression import Expression
from tuner.core.privacy import Aliases
from tuner.core.problem import Problem, Variant
from tuner.core.space import FACT_NAMES, Space, facts
from tuner.core.target import blaming, contradiction, read_users_space, target_table
from tuner.core.text import printable
from tuner.families import NAMES
from tuner.families.family import Family, Parameter
from tuner.operations import libraries


def read_kernel(path: Path) -> "UserKernel":
    """Raises UsageError for every mistake that can be seen without a device."""
    return user_kernel(read_users_space(path))


def user_kernel(space: Space) -> "UserKernel":
    # Both import this module.
    from tuner.families.user_function import PythonKernel
    from tuner.families.user_template import TemplateKernel

    is_function = "python" in space.targets.get("kernel", ())
    return PythonKernel(space) if is_function else TemplateKernel(space)


class UserKernel(Family):
    """Expressions see head_dim and v_head_dim as the kernel gets them: rounded up to 8."""

    _REQUIRED: tuple[tuple[str, str], ...]  # keys of [kernel], each with an example of its value
    _OPTIONAL: tuple[str, ...]
    include: tuple[Path, ...] = ()  # folders in which its other files are sought

    def __init__(self, space: Space) -> None:
        self.space = space
        with blaming(space):
            if "kernel" not in space.targets:
                raise UsageError(
                    "it is a whole program, which the runtime cannot serve"
                    if space.targets
                    else "it has no [kernel] or [command] table to say what to tune"
                )
            optional = ("name", "serves", "contiguous", *self._OPTIONAL)
            table = target_table(space, "kernel", dict(self._REQUIRED), optional)
            self.name, self.parameters = _name(table, space), _parameters(space)
            self.contiguous = switch(table, "contiguous", default=False)
            self._aliases, self._serves = Aliases(space.parameters), _serves(table)
            self._read(table)
            plain = tuple(r for r in space.constraints if set(r.names) <= set(space.parameters))
            if reason := contradiction(replace(space, constraints=plain), {}):
                raise UsageError(reason)
            try:
                text = files_hash(self.files()) + repr(sorted(table.items()))
            except OSError as error:
                raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        self.source_hash = hashlib.sha256(text.encode()).hexdigest()[:16]  # a launch is code too

    @abstractmethod
    def _read(self, table: Mapping[str, Any]) -> None:
        """Sets `path` and all else that this kind of kernel takes from [kernel]."""

    def complete(self, values: Mapping[str, Value]) -> Config:
        """A file has a private path only under its alias."""
        return super().complete(self._aliases.restored(values))

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        known = padded_facts(problem, device)
        try:
            unmet = next((rule for rule in self._serves if not rule(known)), None)
            return f"it serves only {printable(unmet.text)}" if unmet else None
        except UsageError as error:
            return str(error)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        return None  # any expression may name a size, so `size_refusal` judges them all

    def size_refusal(self, problem: Problem, config: Config, device: Device) -> str | None:
        known = padded_facts(problem, device) | dict(config)
        try:
            if rule := next((rule for rule in self.space.constraints if not rule(known)), None):
                return f"the constraint {rule.text!r} does not hold"
            return self._launch_refusal(known, device)
        except UsageError as error:
            return str(error)

    def configs(self, problem: Problem, variant: Variant, device: Device) -> Iterator[Config]:
        return self._fitting(self.space, problem, device)

    def starts(self, problem: Problem, variant: Variant, device: Device) -> list[Config]:
        listed = self.space.starting_points(padded_facts(problem, device))
        fitting = self.settled(listed, problem, variant, device)
        return fitting or self.settled([Config()], problem, variant, device)

    def settled(
        self, points: Sequence[Config], problem: Problem, variant: Variant, device: Device
    ) -> list[Config]:
        """What a start leaves out takes the first value that fits."""

        def first(values: Config) -> list[Config]:
            try:
                fitting = self._fitting(self.space.fixed(values), problem, device)
                return list(itertools.islice(fitting, 1))
            except UsageError:
                return []

        return list(dict.fromkeys(config for values in points for config in first(values)))

    def space_refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config can be tried on this problem. Raises UsageError for a bad expression."""
        if refusal := self.refusal(problem, device):
            return refusal
        known = padded_facts(problem, device)
        with blaming(self.space):
            self.space.starting_points(known)
            if list(self.configs(problem, problem.variant(), device)):
                return None
            if reason := contradiction(self.space, known):
                return reason
        config = next(self.space.configs(known))
        return f"no config fits; with {config}, {self.size_refusal(problem, config, device)}"

    def moved(self, place: Callable[[Path], Path]) -> Self:
        """The same kernel where each of its files and folders has another place."""
        other = copy.copy(self)
        other.path, other.include = place(self.path), tuple(map(place, self.include))
        return other

    def _fitting(self, space: Space, problem: Problem, device: Device) -> Iterator[Config]:
        known = padded_facts(problem, device)
        return (
            c for c in space.configs(known) if not self._launch_refusal(known | dict(c), device)
        )

    def _launch_refusal(self, known: Mapping[str, Any], device: Device) -> str | None:
        """Why the launch for these facts and values does not fit the device."""
        return None


def existing_file(name: object, key: str, space: Space) -> Path:
    with contextlib.suppress(OSError):  # such as a name that is too long
        if isinstance(name, str) and (path := space.path.parent / name).is_file():
            limits.SOURCE_BYTES.check(path.stat().st_size, f"{key} {quoted(name)}")
            return path
    raise UsageError(f"{key} {quoted(name)} is not a file; a path starts from {space.path.parent}")


def strings(table: Mapping[str, Any], key: str, what: str) -> tuple[str, ...]:
    """An optional list, whose brackets may be left out around a single item."""
    listed = table.get(key, [])
    listed = [listed] if isinstance(listed, str) else listed
    if not (isinstance(listed, list) and all(isinstance(text, str) for text in listed)):
        raise UsageError(f"{key} must be a list of {what} in quotes")
    limits.LISTED.check(len(listed), key)
    return tuple(listed)


def switch(table: Mapping[str, Any], key: str, default: bool) -> bool:
    if not isinstance(value := table.get(key, default), bool):
        raise UsageError(f"{key} must be true or false, without quotes, not {quoted(value)}")
    return value


def padded_facts(problem: Problem, device: Device) -> dict[str, Any]:
    variant = problem.variant()
    return facts(problem, device) | {"head_dim": variant.head_dim, "v_head_dim": variant.v_head_dim}


def _name(table: Mapping[str, Any], space: Space) -> str:
    name = table.get("name", space.path.stem)
    if name in (*NAMES, *libraries(), "own"):
        raise UsageError(f'the name {name!r} is taken; set another in [kernel], as name = "mine"')
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII)):
        raise UsageError(
            f"{quoted(name)} cannot be a kernel's name; set one of letters, digits, - and _ in "
            '[kernel], as name = "mine"'
        )
    return name


def _parameters(space: Space) -> dict[str, Parameter]:
    start = space.fixed(space.starts[0].values if space.starts else Config())
    return {n: Parameter(values, start.parameters[n][0]) for n, values in space.parameters.items()}


def _serves(table: Mapping[str, Any]) -> tuple[Expression, ...]:
    names = [name for name in FACT_NAMES if name != "layout"]  # one entry serves every layout
    return tuple(Expression(text, names) for text in strings(table, "serves", "expressions"))
