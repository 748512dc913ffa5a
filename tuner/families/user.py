"""A user's kernel: a family made from the [kernel] table of a search space."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.backends.compiler import source_hash
from tuner.backends.plan import Launch, Plan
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
from tuner.families.limits import too_much_shared
from tuner.operations import libraries

_REQUIRED = {"source": '"attention.cu"', "entry": '"attention"'}
_LAUNCH_KEYS = ("grid", "block", "shared_bytes", "threads", "workspace_bytes")
_MACROS = ("DTYPE", "MASK", "HEAD_DIM", "V_HEAD_DIM", "SOFTCAP")
_MAX_THREADS = 1024
_MAX_GRID = (2**31 - 1, 65535, 65535)


def read_kernel(path: Path) -> "UserKernel":
    """Raises UsageError for every mistake that can be seen without a device."""
    return UserKernel(read_users_space(path))


class UserKernel(Family):
    """Expressions see head_dim and v_head_dim as the macros have them: rounded up to 8."""

    def __init__(self, space: Space) -> None:
        self.space = space
        with blaming(space):
            if "kernel" not in space.targets:
                raise UsageError(
                    "it is a whole program, which the runtime cannot serve"
                    if space.targets
                    else "it has no [kernel] or [command] table to say what to tune"
                )
            table = target_table(space, "kernel", _REQUIRED, ("name", "serves", *_LAUNCH_KEYS))
            self.name, self.entry = _name(table, space), _entry(table)
            self.path = _source(table, space)
            self.parameters = _parameters(space)
            self._aliases = Aliases(space.parameters)
            self._on_gpu = "grid" in table or self.path.suffix in (".cu", ".hip")
            self._serves = _serves(table)
            self._launch = _launch(table, self._on_gpu, (*space.parameters, *FACT_NAMES))
            space.check_size([rule for rules in self._launch.values() for rule in rules])
            plain = tuple(r for r in space.constraints if set(r.names) <= set(space.parameters))
            if reason := contradiction(replace(space, constraints=plain), {}):
                raise UsageError(reason)
            try:
                text = source_hash(self.path) + repr(sorted(table.items()))
            except OSError as error:
                raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        self.source_hash = hashlib.sha256(text.encode()).hexdigest()[:16]  # a launch is code too

    def complete(self, values: Mapping[str, Value]) -> Config:
        """A file has a private path only under its alias."""
        return super().complete(self._aliases.restored(values))

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if self._on_gpu == (device.vendor == "cpu"):
            return f"it runs only on a {'GPU' if self._on_gpu else 'CPU'}"
        known = _facts(problem, device)
        try:
            unmet = next((rule for rule in self._serves if not rule(known)), None)
            return f"it serves only {printable(unmet.text)}" if unmet else None
        except UsageError as error:
            return str(error)

    def config_refusal(self, variant: Variant, config: Config, device: Device) -> str | None:
        return None  # any expression may name a size, so `size_refusal` judges them all

    def size_refusal(self, problem: Problem, config: Config, device: Device) -> str | None:
        known = _facts(problem, device) | dict(config)
        try:
            if rule := next((rule for rule in self.space.constraints if not rule(known)), None):
                return f"the constraint {rule.text!r} does not hold"
            return _beyond(self._plan(known), device)
        except UsageError as error:
            return str(error)

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        return self._plan(_facts(problem, device) | dict(config))

    def configs(self, problem: Problem, variant: Variant, device: Device) -> Iterator[Config]:
        return self._fitting(self.space, problem, device)

    def starts(self, problem: Problem, variant: Variant, device: Device) -> list[Config]:
        """What a start leaves out takes the first value that fits."""

        def first(values: Config) -> Config | None:
            try:
                return next(self._fitting(self.space.fixed(values), problem, device), None)
            except UsageError:
                return None

        points = filter(None, map(first, self.space.starting_points(_facts(problem, device))))
        return list(dict.fromkeys(points)) or list(filter(None, [first(Config())]))

    def space_refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config can be tried on this problem. Raises UsageError for a bad expression."""
        if refusal := self.refusal(problem, device):
            return refusal
        known = _facts(problem, device)
        with blaming(self.space):
            self.space.starting_points(known)
            if list(self.configs(problem, problem.variant(), device)):
                return None
            if reason := contradiction(self.space, known):
                return reason
        config = next(self.space.configs(known))
        return f"no config fits; with {config}, {self.size_refusal(problem, config, device)}"

    def _fitting(self, space: Space, problem: Problem, device: Device) -> Iterator[Config]:
        known = _facts(problem, device)
        return (c for c in space.configs(known) if not _beyond(self._plan(known | dict(c)), device))

    def _plan(self, known: Mapping[str, Any]) -> Plan:
        def count(key: str, axis: int = 0) -> int:
            rule = self._launch[key][axis]
            if not isinstance(value := rule(known), int) or value < 0:
                raise UsageError(f"{key} {rule.text!r} gives {value!r}, which is not a count")
            return int(value)

        grid = (count("grid"), count("grid", 1), count("grid", 2))
        threads = count("block" if self._on_gpu else "threads")
        launch = Launch(self.entry, threads, grid, count("shared_bytes"))
        return Plan((launch,), count("workspace_bytes"))


def _facts(problem: Problem, device: Device) -> dict[str, Any]:
    variant = problem.variant()
    return facts(problem, device) | {"head_dim": variant.head_dim, "v_head_dim": variant.v_head_dim}


def _beyond(plan: Plan, device: Device) -> str | None:
    (launch,) = plan.launches
    if not 1 <= launch.threads <= _MAX_THREADS:
        return f"it would have {launch.threads} threads, and may have 1 to {_MAX_THREADS}"
    if not all(1 <= size <= most for size, most in zip(launch.grid, _MAX_GRID, strict=True)):
        return f"the grid {launch.grid} is empty or exceeds {_MAX_GRID}"
    return too_much_shared(launch.shared_bytes, device.shared_bytes)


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


def _entry(table: Mapping[str, Any]) -> str:
    entry = table["entry"]
    if not (isinstance(entry, str) and entry.isidentifier() and entry.isascii()):
        raise UsageError(f'entry must be the name of an extern "C" function, not {quoted(entry)}')
    return entry


def _source(table: Mapping[str, Any], space: Space) -> Path:
    name = table["source"]
    with contextlib.suppress(OSError):  # such as a name that is too long
        if isinstance(name, str) and (path := space.path.parent / name).is_file():
            limits.SOURCE_BYTES.check(path.stat().st_size, f"source {quoted(name)}")
            return path
    raise UsageError(f"source {quoted(name)} is not a file; a path starts from {space.path.parent}")


def _parameters(space: Space) -> dict[str, Parameter]:
    macros = set(_MACROS)
    for name in space.parameters:
        if name.upper() in macros:
            raise UsageError(f"parameter {name} would redefine the macro {name.upper()}; rename it")
        macros.add(name.upper())
    start = space.fixed(space.starts[0].values if space.starts else Config())
    return {n: Parameter(values, start.parameters[n][0]) for n, values in space.parameters.items()}


def _serves(table: Mapping[str, Any]) -> tuple[Expression, ...]:
    listed = table.get("serves", [])
    listed = [listed] if isinstance(listed, str) else listed
    if not (isinstance(listed, list) and all(isinstance(text, str) for text in listed)):
        raise UsageError("serves must be a list of expressions in quotes")
    limits.LISTED.check(len(listed), "serves")
    # The runtime passes any strides, so a kernel cannot choose its layout.
    return tuple(Expression(text, (n for n in FACT_NAMES if n != "layout")) for text in listed)


def _launch(
    table: Mapping[str, Any], on_gpu: bool, names: Sequence[str]
) -> dict[str, list[Expression]]:
    for key in ("threads",) if on_gpu else ("block", "shared_bytes"):
        if key in table:
            kinds = "a GPU kernel has grid and block, and a CPU kernel has threads"
            raise UsageError(f"{key} does not go with the rest of [kernel]: {kinds}")
    for key, example in (("grid", '["q_len", "heads", "batch"]'), ("block", '"nthreads"')):
        if on_gpu and key not in table:
            raise UsageError(f"[kernel] lacks {key}, such as {key} = {example}")
    launch = {}
    defaults = {"grid": 1, "block": 1, "threads": "multiprocessors"}
    for key in _LAUNCH_KEYS:
        written = table.get(key, defaults.get(key, 0))
        listed = written if isinstance(written, list) else [written]
        most = 3 if key == "grid" else 1
        if not (1 <= len(listed) <= most and all(type(text) in (str, int) for text in listed)):
            amount = "up to three expressions" if key == "grid" else "one expression"
            raise UsageError(f"{key} must be {amount} in quotes, not {quoted(written)}")
        if any("/" in str(text).replace("//", "") for text in listed):
            raise UsageError(f"{key} needs whole numbers; divide as in (q_len + 63) // 64")
        launch[key] = [Expression(str(text), names) for text in (*listed, 1, 1)[:most]]
    return launch
