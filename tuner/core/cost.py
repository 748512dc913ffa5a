"""The least work that a problem needs."""

import math

from tuner.core.problem import Problem


def visible_pairs(problem: Problem) -> int:
    """How many (query, key) pairs of one head lie inside the band."""

    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    def up_to(offset: int) -> int:
        # The pairs with j - i <= offset: a triangle, less what sticks out of the rectangle.
        side = problem.q_len + offset
        outside = triangle(offset) + triangle(side - problem.kv_len)
        return triangle(side) - outside + triangle(offset - problem.kv_len)

    first, last = problem.band
    return up_to(last) - up_to(first - 1)


def flops(problem: Problem) -> int:
    pairs = problem.batch * problem.heads * visible_pairs(problem)
    return 2 * pairs * (problem.head_dim + problem.v_head_dim)


def tensor_bytes(problem: Problem) -> int:
    """The size of the inputs and the output together."""
    return _row_bytes(problem, problem.kv_len) + _mask_bytes(problem)


def moved_bytes(problem: Problem) -> int:
    """What must cross the memory bus: `tensor_bytes`, less what lies outside the band."""
    first, last = problem.band
    keys = min(problem.kv_len, problem.q_len + last) - max(0, first)
    share = visible_pairs(problem) / (problem.q_len * problem.kv_len)
    return _row_bytes(problem, keys) + int(_mask_bytes(problem) * share)


def expected_us(problem: Problem, flops_per_second: float, bytes_per_second: float) -> float:
    """The time at these speeds, whichever of the two bounds it."""
    return 1e6 * max(flops(problem) / flops_per_second, moved_bytes(problem) / bytes_per_second)


def _row_bytes(problem: Problem, keys: int) -> int:
    rows = problem.batch * (problem.heads * problem.q_len + problem.kv_heads * keys)
    return rows * (problem.head_dim + problem.v_head_dim) * problem.element.bytes


def _mask_bytes(problem: Problem) -> int:
    return math.prod(problem.mask_sizes) * problem.variant().mask_bytes
