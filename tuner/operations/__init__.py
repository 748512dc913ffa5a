"""What kernels compute. Search, store, fleet and report reach all of it through a `Problem`.

Importing this package does not import PyTorch, which the tuner's own process does without.
"""

from tuner.core.problem import Problem
from tuner.operations.backward import BACKWARD
from tuner.operations.forward import FORWARD
from tuner.operations.operation import Operation

OPERATIONS = {operation.name: operation for operation in (FORWARD, BACKWARD)}


def operation_of(problem: Problem) -> Operation:
    return OPERATIONS[problem.operation]
