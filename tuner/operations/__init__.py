"""What kernels compute. Search, store, fleet and report reach all of it through a `Problem`.

Importing this package does not import PyTorch, which the tuner's own process does without.
"""

from tuner.core.problem import Problem
from tuner.operations.backward import BACKWARD
from tuner.operations.forward import FORWARD
from tuner.operations.operation import Operation
from tuner.operations.outside import Library

OPERATIONS = {operation.name: operation for operation in (FORWARD, BACKWARD)}


def operation_of(problem: Problem) -> Operation:
    return OPERATIONS[problem.operation]


def libraries() -> dict[str, Library]:
    """Those that supply a baseline, by the name that stands as `kernel` in files."""
    return {b.name: b.library for operation in OPERATIONS.values() for b in operation.baselines}
