"""Whether a whole program's entry still fits its space, and when one such entry beats another."""

from collections.abc import Mapping

from tuner.core.errors import UsageError
from tuner.jobs.lookups.standing import CURRENT, RUN_TO_RUN, Standing
from tuner.jobs.program.spec import ProgramSpec
from tuner.store.entries import ProgramEntry

_FOREIGN = Standing("foreign", "a program's values can be judged only with its --space")
_NEW_COMMANDS = Standing("stale", "the program's commands or patterns have changed")


def program_standing(entry: ProgramEntry, specs: Mapping[str, ProgramSpec]) -> Standing:
    if (spec := specs.get(entry.program)) is None:
        return _FOREIGN
    try:
        spec.resolved(entry.config)
    except UsageError as error:
        return Standing("skipped", str(error))
    return CURRENT if entry.space_hash == spec.digest else _NEW_COMMANDS


def are_comparable(entry: ProgramEntry, other: ProgramEntry) -> bool:
    return (entry.space_hash, entry.goal) == (other.space_hash, other.goal)


def is_better(entry: ProgramEntry, other: ProgramEntry) -> bool:
    """For metrics from different runs: by more than both intervals, and than runs differ anyway."""
    assert are_comparable(entry, other), "metrics of different commands cannot be compared"
    gain = entry.metric - other.metric if entry.goal == "max" else other.metric - entry.metric
    reach = sum(high - low for low, high in (entry.interval, other.interval)) / 2
    return gain > max(reach, RUN_TO_RUN * abs(other.metric))
