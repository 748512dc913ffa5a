"""A [command] space, read and checked: how to build, check and run a program."""

import functools
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tuner.core import limits
from tuner.core.config import Config, Value
from tuner.core.errors import UsageError, quoted, unknown
from tuner.core.space import Space
from tuner.core.target import blaming, contradiction, target_table
from tuner.jobs.program.matching import Pattern
from tuner.operations import libraries
from tuner.store.records import Goal

Step = Literal["build", "check", "run"]

BUILD_DIR = "build_dir"
_STEPS: tuple[Step, ...] = ("build", "check", "run")
_REQUIRED = {"run": '["./engine", "bench"]', "metric": "'nps: ([0-9.]+)'", "goal": '"max"'}
_DEFAULT_TIMEOUT_S = 3600
# Other braces, as in JSON or awk, are ordinary text.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|\{([A-Za-z_]\w*)\}")
_FORMATTED = re.compile(r"\{ *+(\w++)( *+[:!][^{}]*+| ++)\}")


@dataclass(frozen=True)
class Recipe:
    space: Space
    commands: Mapping[Step, tuple[str, ...]]  # without the steps that the space leaves out
    metric: Pattern
    require: Pattern | None
    goal: Goal
    timeout_s: float  # of each command

    @property
    def name(self) -> str:
        stem = os.fsencode(self.space.path.stem).decode(errors="replace")  # in any locale
        return "program" if stem in libraries() else stem

    @property
    def folder(self) -> Path:
        return self.space.path.parent

    @property
    def builds_in_place(self) -> bool:
        """Whether one build replaces another."""
        apart = BUILD_DIR in self.names("build") & self.names("run")
        return "build" in self.commands and not apart

    def names(self, *steps: Step) -> set[str]:
        """The placeholders of these steps."""
        words = [word for step in steps for word in self.commands.get(step, ())]
        return {name for word in words for _, name in _PLACEHOLDER.findall(word) if name}

    def unused_parameters(self) -> list[str]:
        used = self.names(*_STEPS)
        return [name for name in self.space.parameters if name not in used]

    def command(self, step: Step, config: Config, build_dir: str = "build") -> tuple[str, ...]:
        """Empty if the space has no such step."""
        values: dict[str, Value] = {**config, BUILD_DIR: build_dir}

        def filled(match: re.Match[str]) -> str:
            value = match[1] or values[match[2]]
            return str(int(value) if isinstance(value, bool) else value)

        return tuple(_PLACEHOLDER.sub(filled, word) for word in self.commands.get(step, ()))

    @functools.cached_property
    def configs(self) -> list[Config]:
        return list(self.space.configs({}))

    @functools.cached_property
    def starts(self) -> list[Config]:
        """The baseline first. What a start leaves out takes the first value that is allowed."""
        starts = []
        for values in self.space.starting_points({}) or [Config()]:
            part = self.space.fixed(values)
            if (config := next(part.configs({}), None)) is None:
                raise UsageError(f"with the start {values}, {contradiction(part, {})}")
            starts.append(config)
        return starts


def read_recipe(space: Space) -> Recipe:
    """Raises UsageError for every mistake that can be seen before anything runs."""
    with blaming(space):
        table = target_table(space, "command", _REQUIRED, ("build", "check", "require", "timeout"))
        if BUILD_DIR in space.parameters:
            raise UsageError(f"{BUILD_DIR!r} cannot be a parameter's name; rename it")
        if table["goal"] not in ("min", "max"):
            raise UsageError(f'goal must be "min" or "max", not {table["goal"]!r}')
        timeout_s = table.get("timeout", _DEFAULT_TIMEOUT_S)
        if type(timeout_s) not in (int, float) or not 0 < timeout_s < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout_s!r}")
        recipe = Recipe(
            space,
            {step: _words(step, table[step], space) for step in _STEPS if step in table},
            _metric(table["metric"]),
            _pattern("require", table["require"]) if "require" in table else None,
            table["goal"],
            timeout_s,
        )
        if not recipe.configs:
            raise UsageError(contradiction(space, {}))
        _check_programs(recipe, recipe.starts[0])
    return recipe


def _words(step: Step, listed: Any, space: Space) -> tuple[str, ...]:
    is_list = isinstance(listed, list) and all(type(word) in (str, int, float) for word in listed)
    if not (is_list and listed and listed[0]):
        raise UsageError(
            f'{step} must be a list of arguments, such as ["./engine", "--tile={{tile}}"]; '
            "it is run without a shell"
        )
    words = tuple(map(str, listed))
    longest = {name: max(len(str(v)) for v in values) for name, values in space.parameters.items()}
    longest[BUILD_DIR] = 0
    length = sum(map(len, words))
    for word in words:
        for _, name in _PLACEHOLDER.findall(word):
            if name and name not in longest:
                fault = unknown("name", name, longest)
                hint = f"(for the text itself, write {{{{{name}}}}})"
                raise UsageError(f"{step} has {quoted(word)}: {fault} {hint}")
            length += longest.get(name, 0)
        if odd := next((m for m in _FORMATTED.finditer(word) if m[1] in longest), None):
            raise UsageError(f"{step} has {odd[0]}, but a placeholder is a bare name: {{{odd[1]}}}")
    limits.COMMAND_LENGTH.check(length, f"{step}, with its values filled in,")
    return words


def _pattern(key: str, text: Any) -> Pattern:
    if not isinstance(text, str) or not text:
        raise UsageError(f"{key} must be a regular expression in single quotes")
    limits.PATTERN_LENGTH.check(len(text), key)
    try:
        return Pattern(text)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{key} {quoted(text)} is not a regular expression: {error}") from None


def _metric(text: Any) -> Pattern:
    pattern = _pattern("metric", text)
    if not pattern.groups:
        raise UsageError(f"metric {text!r} needs brackets round the number: {_REQUIRED['metric']}")
    return pattern


def _check_programs(recipe: Recipe, start: Config) -> None:
    for step in recipe.commands:
        program = recipe.command(step, start)[0]
        if "/" in program and step != "build" and "build" in recipe.commands:
            continue  # the build may make it
        if shutil.which(recipe.folder / program if "/" in program else program):
            continue
        if " " in program:
            mend = "give each argument its own quotes"
        elif "/" in program:
            mend = "a path starts from the TOML file's folder, and the file must be executable"
        else:
            mend = f"install it, or write ./{program} for a file beside the TOML file"
        raise UsageError(f"{step} cannot start {quoted(program)}; {mend}")
