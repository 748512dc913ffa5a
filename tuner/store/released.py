"""What release 0.1 can read. Anything else is stored where that release will not misread it."""

from tuner.core.problem import RELEASED_FEATURES, Problem

MANIFEST_FIELDS = (
    *("id", "started", "command", "request", "effort", "seed", "trials", "budget_s", "goal"),
    *("versions", "device", "spaces", "workload"),
)
ROW_FIELDS = ("problem", "weight", "group")


def is_released(problem: Problem) -> bool:
    """Whether release 0.1 has every field and value that it takes to state this problem."""
    return problem.features <= RELEASED_FEATURES
