"""What the [kernel] and [command] tables of a user's space have in common."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import UsageError, unknown
from tuner.core.expression import Expression
from tuner.core.space import Space, read_space

# The built-in spaces may have more, since their constraints are known to prune early.
_MAX_COMBINATIONS = 1_000_000


def read_users_space(path: Path) -> Space:
    """Its path is made absolute, since what it names is relative to its folder."""
    space = read_space(path.expanduser())
    if len(space.targets) > 1:
        raise UsageError(f"{path.name}: it has both [kernel] and [command]; keep one")
    if (size := math.prod(map(len, space.parameters.values()))) > _MAX_COMBINATIONS:
        raise UsageError(
            f"{path.name}: the space has {size:,} combinations, over the limit of "
            f"{_MAX_COMBINATIONS:,}; list fewer values"
        )
    return replace(space, path=space.path.absolute())


@contextlib.contextmanager
def blaming(space: Space) -> Iterator[None]:
    """Puts the file's name before any complaint."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{space.path.name}: {error}") from None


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

    def can_hold(rules: Sequence[Expression]) -> bool:
        named = {name for rule in rules for name in rule.names}
        parameters = {name: values for name, values in space.parameters.items() if name in named}
        part = replace(space, parameters=parameters, constraints=tuple(rules))
        return next(part.configs(known), None) is not None

    guilty = list(space.constraints)
    if can_hold(guilty):
        return None
    for rule in reversed(space.constraints):
        rest = [other for other in guilty if other is not rule]
        with contextlib.suppress(UsageError):  # this rule may guard another's division
            guilty = guilty if can_hold(rest) else rest
    listed = " and ".join(repr(rule.text) for rule in guilty)
    if len(guilty) == 1:
        return f"the constraint {listed} leaves no config"
    return f"the constraints {listed} together leave no config"
