"""What the [kernel] and [command] tables of a user's space have in common."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core import limits
from tuner.core.errors import UsageError, quoted, unknown
from tuner.core.expression import Expression
from tuner.core.space import Space, read_space
from tuner.core.text import expanded, printable


def read_users_space(path: Path) -> Space:
    """Its path is made absolute, since what it names is relative to its folder."""
    space = read_space(expanded(path))
    with blaming(space):
        if len(space.targets) > 1:
            raise UsageError("it has both [kernel] and [command]; keep one")
        space = space.limited()  # the built-in spaces are known to prune early
    return replace(space, path=space.path.absolute())


@contextlib.contextmanager
def blaming(space: Space) -> Iterator[None]:
    """Puts the file's name before any complaint."""
    try:
        yield
    except UsageError as error:
        raise UsageError(printable(f"{space.path.name}: {error}")) from None


def target_table(
    space: Space, name: str, required: Mapping[str, str], optional: Sequence[str]
) -> Mapping[str, Any]:
    """The table, with its keys checked. `required` has an example of each key's value."""
    table = space.targets[name]
    for key in table:
        if key == "constraints":
            raise UsageError(f"constraints must stand at the top of the file, not inside [{name}]")
        if key not in (*required, *optional):
            raise unknown(f"key in [{name}]", key, (*required, *optional))
    for key, example in required.items():
        if key not in table:
            raise UsageError(f"[{name}] lacks {key}, such as {key} = {example}")
    return table


def contradiction(space: Space, known: Mapping[str, Any]) -> str | None:
    """Which constraints leave no config, or None if some config meets them all."""

    def part(rules: Sequence[Expression]) -> Space:
        named = {name for rule in rules for name in rule.names}
        parameters = {name: values for name, values in space.parameters.items() if name in named}
        return replace(space, parameters=parameters, constraints=tuple(rules))

    def can_hold(rules: Sequence[Expression]) -> bool:
        return next(part(rules).configs(known), None) is not None

    conflicting = list(space.constraints)
    if can_hold(conflicting):
        return None
    steps = 0
    for rule in reversed(space.constraints):
        rest = [other for other in conflicting if other is not rule]
        if (steps := steps + part(rest).steps()) > limits.STEPS.most:
            break  # the shortest list is not worth a longer wait
        with contextlib.suppress(UsageError):  # this rule may guard another's division
            conflicting = conflicting if can_hold(rest) else rest
    listed = " and ".join(quoted(rule.text) for rule in conflicting)
    if len(conflicting) == 1:
        return f"the constraint {listed} leaves no config"
    return f"the constraints {listed} together leave no config"
