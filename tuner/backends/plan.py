"""How a binary is launched for one problem."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorMap:
    """A TMA view of one tensor, copied in boxes of `rows` rows by `width_bytes`, swizzled alike."""

    tensor: str  # the name of an operand with four axes
    rows: int
    width_bytes: int


@dataclass(frozen=True)
class Launch:
    """On a GPU: `entry(AttentionArgs, *tensor_maps, *integers)`.

    On the CPU: `entry(const AttentionArgs*, int threads)`.
    """

    entry: str
    threads: int
    grid: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    integers: tuple[int, ...] = ()
    cluster: int = 1  # blocks along x that form a cluster; sm_90 and later
    # The kernel may start before the previous one ends, and waits for it before touching memory;
    # sm_90 and later.
    overlap: bool = False


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
