"""A [command] space, read and checked: how to build, check and run a program."""

import functools
import hashlib
import math
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tuner.core import limits
from tuner.core.config import Config, Value
from tuner.core.errors import UsageError, quoted, unknown
from tuner.core.privacy import Aliases, anonymous
from tuner.core.space import Space
from tuner.core.target import blaming, contradiction, target_table
from tuner.jobs.program.matching import TimedPattern
from tuner.operations import libraries
from tuner.store.records import Commands, Goal

Step = Literal["build", "check", "run"]

BUILD_DIR = "build_dir"
BASELINE = Config()  # stands for the baseline command wherever a config is taken
_STEPS: tuple[Step, ...] = ("build", "check", "run")
_REQUIRED = {"run": '["./engine", "bench"]', "metric": "'nps: ([0-9.]+)'", "goal": '"max"'}
_COMMANDS = (*_STEPS, "baseline_build", "baseline")
_OPTIONAL = ("build", "check", "require", "timeout", "metric_name", "unit", *_COMMANDS[3:])
_DEFAULT_TIMEOUT_S = 3600
_LONGEST_LABEL = 60
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# Other braces, as in JSON or awk, are ordinary text.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|\{([A-Za-z_]\w*)\}")
_FORMATTED = re.compile(r"\{ *+(\w++)( *+[:!][^{}]*+| ++)\}")


@dataclass(frozen=True)
class ProgramSpec:
    space: Space
    commands: Mapping[str, tuple[str, ...]]  # by key, without those that the space leaves out
    metric: TimedPattern
    require: TimedPattern | None
    goal: Goal
    timeout_s: float  # of each command
    metric_name: str
    unit: str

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

    @property
    def digest(self) -> str:
        """Of all that decides what a config's metric means."""
        words = [word for step in _STEPS for word in (step, *self.commands.get(step, ()))]
        words += [self.metric.pattern, self.require.pattern if self.require else "", self.goal]
        text = ascii([anonymous(word, paths_only=True) for word in words])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def names(self, *keys: str) -> set[str]:
        """The placeholders of these commands."""
        words = [word for key in keys for word in self.commands.get(key, ())]
        return {name for word in words for _, name in _PLACEHOLDER.findall(word) if name}

    def unused_parameters(self) -> list[str]:
        used = self.names(*_STEPS)
        return [name for name in self.space.parameters if name not in used]

    def command(self, step: Step, config: Config, build_dir: str = "build") -> tuple[str, ...]:
        """Empty if there is no such step. The baseline has the start's values, and no check."""
        key: str = step
        if config == BASELINE:
            own_build = "baseline_build" if "baseline_build" in self.commands else "build"
            key, config = {"build": own_build, "check": "", "run": "baseline"}[step], self.starts[0]
        return filled(self.commands.get(key, ()), config, build_dir)

    def command_lines(self, config: Config) -> Commands:
        def line(step: Step, values: Config) -> str:
            return shlex.join(self.command(step, values))

        has_build = "baseline_build" in self.commands
        return Commands(
            build=line("build", config) or None,
            run=line("run", config),
            baseline_build=line("build", BASELINE) if has_build else None,
            baseline=line("run", BASELINE) or None,
        )

    def resolved(self, stored: Config) -> Config:
        """A config from a file, in the space's own values. Raises UsageError if it is not allowed.

        A parameter that is newer than the file takes the start's value.
        """
        parameters = self.space.parameters
        values = Config(self.starts[0], **Aliases(parameters).restored(stored))
        with blaming(self.space):
            for name, value in values.items():
                if name not in parameters:
                    raise UsageError(f"it has no parameter {quoted(name)}")
                if value not in parameters[name]:
                    raise UsageError(f"it does not list {name} = {quoted(value)}")
            part = self.space.fixed(values)
            if (config := next(part.configs({}), None)) is None:
                raise UsageError(f"with {values}, {contradiction(part, {})}")
        return config

    @functools.cached_property
    def configs(self) -> list[Config]:
        return list(self.space.configs({}))

    @functools.cached_property
    def starts(self) -> list[Config]:
        """The one to beat first. What a start leaves out takes the first allowed value."""
        starts = []
        for values in self.space.starting_points({}) or [Config()]:
            part = self.space.fixed(values)
            if (config := next(part.configs({}), None)) is None:
                raise UsageError(f"with the start {values}, {contradiction(part, {})}")
            starts.append(config)
        return starts


def filled(words: Iterable[str], config: Config, build_dir: str = "build") -> tuple[str, ...]:
    values: dict[str, Value] = {**config, BUILD_DIR: build_dir}

    def text(match: re.Match[str]) -> str:
        value = match[1] or values[match[2]]
        return str(int(value) if isinstance(value, bool) else value)

    return tuple(_PLACEHOLDER.sub(text, word) for word in words)


def read_spec(space: Space, will_run: bool = True) -> ProgramSpec:
    """Raises UsageError for every mistake that can be seen before anything runs.

    Unless its commands `will_run` here, their programs need not be installed.
    """
    with blaming(space):
        if "command" not in space.targets:
            raise UsageError("it has no [command] table, so it is not a whole program's space")
        table = target_table(space, "command", _REQUIRED, _OPTIONAL)
        if BUILD_DIR in space.parameters:
            raise UsageError(f"{BUILD_DIR!r} cannot be a parameter's name; rename it")
        if table["goal"] not in ("min", "max"):
            raise UsageError(f'goal must be "min" or "max", not {table["goal"]!r}')
        timeout_s = table.get("timeout", _DEFAULT_TIMEOUT_S)
        if type(timeout_s) not in (int, float) or not 0 < timeout_s < math.inf:
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout_s!r}")
        spec = ProgramSpec(
            space,
            {key: checked_words(key, table[key], space) for key in _COMMANDS if key in table},
            _metric(table["metric"]),
            _pattern("require", table["require"]) if "require" in table else None,
            table["goal"],
            timeout_s,
            *(_label(key, table.get(key, "")) for key in ("metric_name", "unit")),
        )
        if not spec.configs:
            raise UsageError(contradiction(space, {}))
        start = spec.starts[0]
        _check_baseline(spec)
        if will_run:
            _check_programs(spec, start)
    return spec


def checked_words(step: str, listed: Any, space: Space) -> tuple[str, ...]:
    """A command's words. Raises UsageError for a placeholder that `filled` could not fill."""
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


def _pattern(key: str, text: Any) -> TimedPattern:
    if not isinstance(text, str) or not text:
        raise UsageError(f"{key} must be a regular expression in single quotes")
    limits.PATTERN_LENGTH.check(len(text), key)
    try:
        return TimedPattern(text)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{key} {quoted(text)} is not a regular expression: {error}") from None


def _metric(text: Any) -> TimedPattern:
    pattern = _pattern("metric", text)
    if not pattern.groups:
        raise UsageError(f"metric {text!r} needs brackets round the number: {_REQUIRED['metric']}")
    return pattern


def _label(key: str, text: Any) -> str:
    """Pasted text often has a no-break space, which becomes a plain one."""
    if not isinstance(text, str) or _CONTROL.search(text) or len(text) > _LONGEST_LABEL:
        raise UsageError(
            f"{key} must be one line of at most {_LONGEST_LABEL} characters, in quotes, with no "
            "control character"
        )
    return " ".join(text.split())


def _check_baseline(spec: ProgramSpec) -> None:
    """Its build must never take the place of a config's that is not made again."""
    if "baseline_build" not in spec.commands:
        return
    for needed in ("baseline", "build"):
        if needed not in spec.commands:
            raise UsageError(f"baseline_build needs {needed} too")
    is_apart = BUILD_DIR in spec.names("baseline_build") & spec.names("baseline")
    if not (spec.builds_in_place or is_apart):
        raise UsageError(
            f"build and run have {{{BUILD_DIR}}}, so baseline_build and baseline need it too"
        )


def _check_programs(spec: ProgramSpec, start: Config) -> None:
    for step, words in spec.commands.items():
        program = filled(words, start)[0]
        if "/" in program and not step.endswith("build") and "build" in spec.commands:
            continue  # the build may make it
        if shutil.which(spec.folder / program if "/" in program else program):
            continue
        if " " in program:
            mend = "give each argument its own quotes"
        elif "/" in program:
            mend = "a path starts from the TOML file's folder, and the file must be executable"
        else:
            mend = f"install it, or write ./{program} for a file beside the TOML file"
        raise UsageError(f"{step} cannot start {quoted(program)}; {mend}")
