"""How hard to search, and how a run's time and trials are shared among its problems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Effort:
    name: str
    trials: int  # of an average problem
    seconds: float  # of an average problem, on a machine with 16 cores; may be infinite
    finalists: int  # how many of the search's best enter the final
    rounds: tuple[int, int]  # of the final: the fewest and the most
    noise: float  # the final ends once its twins agree to within this fraction
    # Of one sample in the final: the shortest and the longest. At 30 ms a card's power control
    # swings between samples, and the twins of an H200 differed by 3% in place of 0.3%.
    sample_s: tuple[float, float]
    neighbours: bool  # whether to measure the winner with each one value changed
    warm_rounds: int = 1  # rounds that bring the device to a steady state, and are dropped
    sustained_rounds: int = 4  # of long samples after the final, at a card's power limit
    final_share: float = 0.3  # of a problem's time
    class_seconds: float = 0.0  # of a class's search, where rows are tuned by class
    covering_seconds: float = 0.0  # of a whole run that covers a device
    least_search: float = 0.5  # of a class on a GPU, as a share of what a row costs without one


QUICK = Effort(
    "quick",
    trials=64,
    seconds=8.0,
    finalists=3,
    rounds=(10, 40),
    noise=0.01,
    sample_s=(0.004, 0.008),
    neighbours=False,
    final_share=0.2,
    class_seconds=1.0,
    covering_seconds=54.0,
    least_search=0.9,
)
FULL = Effort(
    "full",
    trials=320,
    seconds=28.0,
    finalists=5,
    rounds=(12, 100),
    noise=0.005,
    sample_s=(0.004, 0.012),
    neighbours=True,
    sustained_rounds=8,
    final_share=0.4,
    class_seconds=4.0,
    covering_seconds=440.0,
)

FEWEST_SUSTAINED_ROUNDS = 2
START_UP_S = 6.0  # the worker's start and the first compiles
CLASS_ROW_S = 1.5  # of a row that tries only the winners of its class
_EVEN_PART = 0.5  # of the budget is split evenly, so that no problem is left without a search


def briefly(effort: Effort, covers_device: bool) -> Effort:
    """For a row that is tuned by class. Its final tells apart what differs by a few percent."""
    return replace(
        effort,
        finalists=2,
        rounds=(6, 16),
        noise=0.01,
        sample_s=(0.003, 0.004),
        neighbours=False,
        sustained_rounds=FEWEST_SUSTAINED_ROUNDS if covers_device else effort.sustained_rounds // 2,
    )


def default_budget_s(effort: Effort, problems: int, cores: int) -> float:
    return _patience(cores) * (START_UP_S + problems * effort.seconds)


def class_budget_s(effort: Effort, problems: int, classes: int, cores: int) -> float:
    return _patience(cores) * (START_UP_S + problems * CLASS_ROW_S + classes * effort.class_seconds)


def covering_budget_s(effort: Effort, cores: int) -> float:
    """A slow machine covers less, and takes no longer than the full effort does on a fast one."""
    return min(_patience(cores) * effort.covering_seconds, FULL.covering_seconds)


def _patience(cores: int) -> float:
    """Compiles bound a search, so a machine with few cores gets up to twice as long."""
    return min(2.0, max(1.0, math.sqrt(16 / cores)))


def shares(loads: Sequence[float]) -> list[float]:
    """Each problem's part of the budget, given its weight times its time. They average 1."""
    mean = sum(loads) / len(loads)
    return [_EVEN_PART + (1 - _EVEN_PART) * load / mean if mean else 1.0 for load in loads]
