"""A run's records as they may be published: with no private name in any of their text."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.privacy import Aliases, anonymous
from tuner.core.problem import Problem
from tuner.store.records import Final, Trial

T = TypeVar("T")
R = TypeVar("R", Trial, Final)

# Any other text may be run, parsed or compared again, so only its paths and addresses change.
_FREE_TEXT = ("reason", "output", "notes", "skipped", "remark")


def without_private_text(record: T) -> T:
    """Its configs stay as they are, since only their space can tell what may stand for a value."""
    return _anonymous(record, "")


def with_hidden_values(record: R, aliases: Mapping[str, Aliases]) -> R:
    """`aliases` has those of each user's kernel or program, by its name."""
    return _with_configs(record, aliases, Aliases.hidden)


def with_restored_values(record: R, aliases: Mapping[str, Aliases]) -> R:
    return _with_configs(record, aliases, Aliases.restored)


def _anonymous(value: Any, field: str) -> Any:
    if isinstance(value, str) and not isinstance(value, Enum):
        return anonymous(value, paths_only=field not in _FREE_TEXT)
    if isinstance(value, tuple):
        return tuple(_anonymous(item, field) for item in value)
    if isinstance(value, dict):
        return {name: _anonymous(item, field) for name, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type | Device | Problem):
        return replace(value, **{name: _anonymous(v, name) for name, v in vars(value).items()})
    return value


def _with_configs(
    record: R, aliases: Mapping[str, Aliases], change: Callable[[Aliases, Config], Config]
) -> R:
    def changed(trial: Any) -> Any:
        known = aliases.get(trial.kernel)
        return replace(trial, config=change(known, trial.config)) if known else trial

    if isinstance(record, Trial):
        return changed(record)
    return replace(
        record,
        contenders=tuple(map(changed, record.contenders)),
        neighbours=tuple(map(changed, record.neighbours)),
    )
