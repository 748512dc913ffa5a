"""Which problems share their best configs, and in what order rows are worth tuning."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from tuner.core.device import Device
from tuner.core.problem import FEW_QUERIES, Problem
from tuner.core.workload import Row
from tuner.jobs.tune.sizing import weighted_time
from tuner.store.ragged import batch_kind

_ONE_STEP = 80  # so many queries or keys fill one tile, and leave nothing to pipeline
_TYPICAL_US = 100.0  # a call of this length is bound by neither its launch nor a last wave
_REPEAT = 0.7  # how much a class's earlier rows count against another, beside its size
_WINDOW = 64  # of a group's rows to choose among, so that thousands are ordered quickly


def tile_kind(problem: Problem) -> Hashable:
    """A config carries over only within a pass, and where tiles have the same width and fill."""
    variant = problem.variant()
    widths = variant.query_element.bytes, variant.kv_element.bytes, variant.head_dim
    is_short = min(problem.q_len, problem.kv_len) <= _ONE_STEP
    fill = batch_kind(problem) or (problem.q_len <= FEW_QUERIES, is_short)
    return problem.operation, fill, widths


def problem_class(problem: Problem) -> Hashable:
    """A mask with rows of its own takes registers, so other configs win with one."""
    return tile_kind(problem), problem.mask_has_rows


def by_value(rows: Iterable[Row], device: Device) -> list[Row]:
    """Groups take turns in proportion to their weights, so any first part is a fair sample.

    A group offers a row of a typical size first, since its class's search is made on it. One whose
    class has had its turns waits longer.
    """
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    turns = [
        ((turn + 0.5) / weight, group)
        for group, members in groups.items()
        for weight in [sum(row.weight for row in members)]
        for turn in range(len(members))
    ]
    listed = [row for members in groups.values() for row in members]
    classes = {row: problem_class(row.problem) for row in listed}
    from_typical = {
        row: abs(math.log(weighted_time(Row(row.problem), device) / _TYPICAL_US)) for row in listed
    }
    seen: Counter[Hashable] = Counter()

    def lateness(row: Row) -> float:
        return from_typical[row] + _REPEAT * math.log1p(seen[classes[row]]) - math.log(row.weight)

    ordered = []
    for _, group in sorted(turns):
        ordered.append(row := min(groups[group][:_WINDOW], key=lateness))
        groups[group].remove(row)
        seen[classes[row]] += 1
    return ordered
