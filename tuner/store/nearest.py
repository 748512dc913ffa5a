"""Finds the items whose sizes are nearest to given ones, without looking at the rest."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

Sizes = tuple[float, ...]  # each above 0
G = TypeVar("G", bound=Hashable)
T = TypeVar("T")

_Point = tuple[Sizes, int]  # with the position of its item
_LEAF_POINTS = 8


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
        self._trees: dict[G, list[_Tree]] = defaultdict(list)

    def extend(self, members: Iterable[tuple[G, Sizes, T]]) -> None:
        added: dict[G, list[_Point]] = defaultdict(list)
        for group, sizes, item in members:
            added[group].append((sizes, len(self._items)))
            self._items.append(item)
        for group, points in added.items():
            trees = self._trees[group]
            # Trees of like size are joined, so there are few, and a point is seldom sorted anew.
            while trees and len(trees[-1].points) < 2 * len(points):
                points += trees.pop().points
            trees.append(_Tree(points))

    def around(
        self, sizes: Sizes, penalty: Callable[[G], float], reach: float = math.inf
    ) -> Iterator[tuple[float, T]]:
        """Each item whose `distance` times its group's `penalty` is finite, with that product.

        The nearest come first, and equally near ones in the order that they were added.
        """
        # Trees have negative ranks, so one is opened before any item that it could tie with.
        queue: list[tuple[float, int, float, Any]] = []
        tree_ranks = itertools.count(-1, -1)

        def offer(closest: Iterable[float], rank: int, factor: float, tree: _Tree | None) -> None:
            if (found := factor * distance(sizes, closest, reach)) < math.inf:
                heapq.heappush(queue, (found, rank, factor, tree))

        for group, trees in self._trees.items():
            if (factor := penalty(group)) < math.inf:
                for tree in trees:
                    offer(tree.closest(sizes), next(tree_ranks), factor, tree)
        while queue:
            found, rank, factor, tree = heapq.heappop(queue)
            if tree is None:
                yield found, self._items[rank]
            elif tree.halves:
                for half in tree.halves:
                    offer(half.closest(sizes), next(tree_ranks), factor, half)
            else:
                for others, position in tree.points:
                    offer(others, position, factor, None)


class _Tree:
    def __init__(self, points: Sequence[_Point]) -> None:
        self.points = points
        axes = list(zip(*(sizes for sizes, _ in points), strict=True))
        self._low, self._high = tuple(map(min, axes)), tuple(map(max, axes))
        self.halves: tuple[_Tree, ...] = ()
        if len(points) > _LEAF_POINTS:
            spans = list(map(ratio, self._low, self._high))
            widest, middle = spans.index(max(spans)), len(points) // 2
            ordered = sorted(points, key=lambda point: point[0][widest])
            self.halves = (_Tree(ordered[:middle]), _Tree(ordered[middle:]))

    def closest(self, sizes: Sizes) -> Iterator[float]:
        """No point here has a smaller `distance` than this, since rounding keeps every order."""
        return map(min, map(max, sizes, self._low), self._high)
