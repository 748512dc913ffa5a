"""Finds the items whose sizes are nearest to given ones, without looking at the rest."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

Sizes = tuple[float, ...]  # each above 0
G = TypeVar("G", bound=Hashable)
T = TypeVar("T")

# Shapes of one token budget lie on a plane, and no box rules out any of them. Large leaves keep
# that case to a few passes over arrays.
_LEAF_POINTS = 1024


def ratio(first: float, second: float) -> float:
    return first / second if first > second else second / first


def distance(sizes: Sizes, others: Iterable[float], reach: float) -> float:
    """The product of their ratios, or infinity if one of those is above `reach`."""
    ratios = list(map(ratio, sizes, others))
    return math.prod(ratios) if max(ratios) <= reach else math.inf


class SizeIndex(Generic[G, T]):
    """Items in groups, each group in k-d trees. A search can leave out or hold back a group."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._sizes: list[Sizes] = []
        self._trees: dict[G, list[_Tree]] = defaultdict(list)

    def extend(self, members: Iterable[tuple[G, Sizes, T]]) -> None:
        added: dict[G, list[int]] = defaultdict(list)
        for group, sizes, item in members:
            added[group].append(len(self._items))
            self._items.append(item)
            self._sizes.append(sizes)
        for group, positions in added.items():
            trees = self._trees[group]
            # Trees of like size are joined, so there are few, and a point is seldom sorted anew.
            while trees and len(trees[-1].positions) < 2 * len(positions):
                positions = trees.pop().positions + positions
            points = np.array([self._sizes[position] for position in positions], np.float64)
            trees.append(_Tree(np.array(positions), points.T))

    def around(
        self, sizes: Sizes, penalty: Callable[[G], float], reach: float = math.inf
    ) -> Iterator[tuple[float, T]]:
        """Each item whose `distance` times its group's `penalty` is finite, with that product.

        The nearest come first, and equally near ones in the order that they were added.
        """
        # A tree waits under a negative rank, so it is opened before any item that it could tie
        # with. An opened leaf waits under the position of its nearest item.
        queue: list[tuple[float, int, float, Any]] = []
        tree_ranks = itertools.count(-1, -1)

        def offer(tree: _Tree, factor: float) -> None:
            if (least := distance(sizes, tree.closest(sizes), reach)) < math.inf:
                heapq.heappush(queue, (factor * least, next(tree_ranks), factor, tree))

        def advance(leaf: Iterator[tuple[float, int]], factor: float) -> None:
            if nearest := next(leaf, None):
                heapq.heappush(queue, (factor * nearest[0], nearest[1], factor, leaf))

        for group, trees in self._trees.items():
            if (factor := penalty(group)) < math.inf:
                for tree in trees:
                    offer(tree, factor)
        while queue:
            found, rank, factor, source = heapq.heappop(queue)
            if rank >= 0:
                yield found, self._items[rank]
                advance(source, factor)
            elif source.halves:
                for half in source.halves:
                    offer(half, factor)
            else:
                advance(source.scan(sizes, reach), factor)


class _Tree:
    """`points` has a row for each size, and a column for each of the ascending `positions`."""

    def __init__(self, positions: np.ndarray, points: np.ndarray) -> None:
        self.positions: list[int] = positions.tolist()
        self._points = np.ascontiguousarray(points)
        self._low, self._high = points.min(axis=1).tolist(), points.max(axis=1).tolist()
        self.halves: list[_Tree] = []
        if len(positions) > _LEAF_POINTS:
            widest = points[np.divide(self._high, self._low).argmax()]
            halves = map(np.sort, np.array_split(widest.argsort(), 2))
            self.halves = [_Tree(positions[half], points[:, half]) for half in halves]

    def closest(self, sizes: Sizes) -> Iterator[float]:
        """No point here has a smaller `distance` than this, since rounding keeps every order."""
        return map(min, map(max, sizes, self._low), self._high)

    def scan(self, sizes: Sizes, reach: float) -> Iterator[tuple[float, int]]:
        """Each finite `distance`, bit for bit, with its position, the least first."""
        column = np.array(sizes, np.float64)[:, None]
        ratios = np.maximum(column / self._points, self._points / column)
        found = np.where(ratios.max(axis=0) <= reach, math.prod(ratios), math.inf)
        while (least := found.item(nearest := int(found.argmin()))) < math.inf:
            yield least, self.positions[nearest]
            found[nearest] = math.inf
