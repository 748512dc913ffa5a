"""The description of one tensor, from which its random values, bytes, checks and launch follow."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tuner.core.dtypes import DType
from tuner.core.problem import Problem, Variant, round_up


class Layout(Enum):
    """What a kernel may assume of a tensor's memory."""

    ROWS = auto()  # any outer strides; a row is adjacent, aligned, and padded to 8 elements
    MASK = auto()  # nothing; it is broadcast as the problem's `mask_shape` says
    CONTIGUOUS = auto()


@dataclass(frozen=True)
class Operand:
    name: str  # of its pointer in the argument struct, where NAME_strides may go with it
    axes: tuple[str, ...]  # fields of the problem
    element: Callable[[Variant], DType | None]  # None where the variant has no such tensor
    layout: Layout = Layout.ROWS
    optional: bool = False  # a call may leave it out, and the kernel then gets a null pointer
    spread: float = 1.0  # of its random values

    def sizes(self, problem: Problem) -> tuple[int, ...]:
        if self.layout is Layout.MASK:
            return problem.mask_sizes
        return tuple([getattr(problem, axis) for axis in self.axes])

    def padded_sizes(self, problem: Problem) -> tuple[int, ...]:
        """As a kernel has them."""
        sizes = self.sizes(problem)
        return (*sizes[:-1], round_up(sizes[-1], 8)) if self.layout is Layout.ROWS else sizes
