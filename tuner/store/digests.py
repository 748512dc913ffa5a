"""Digests of a kernel's binary and launch plan, which tell whether it still is what was timed.

They are stored in runs and lookup files, so a plan's text must never change unless its launch
does. It is spelt out here, rather than taken from `repr`, so that fields can be renamed. The words
are those from which release 0.1 made its fingerprints.
"""

import hashlib
from collections.abc import Iterable

from tuner.backends.compiler import Binary
from tuner.backends.plan import Launch, Plan, TensorMap

_DIGITS = 16


def binary_digest(binary: Binary) -> str:
    return binary.digest[:_DIGITS]


def plan_digest(plan: Plan) -> str:
    return _digest(plan_text(plan))


def fingerprint(kernel: str, binary: Binary, plan: Plan) -> str:
    """Equal for configs with the same code and launch. Runs of release 0.1 have only this."""
    return _digest(f"({kernel!r}, {binary.digest!r}, {plan_text(plan)})")


def plan_text(plan: Plan) -> str:
    """A new field is added to the end of its part, and only where it is not at its default."""
    launches = _tuple(map(_launch_text, plan.launches))
    return f"Plan(launches={launches}, workspace_bytes={plan.workspace_bytes})"


def _launch_text(launch: Launch) -> str:
    return (
        f"Launch(entry={launch.entry!r}, threads={launch.threads}, grid={_tuple(launch.grid)}, "
        f"shared_bytes={launch.shared_bytes}, "
        f"tensor_maps={_tuple(map(_tensor_map_text, launch.tensor_maps))}, "
        f"integers={_tuple(launch.integers)}, cluster={launch.cluster}, overlap={launch.overlap})"
    )


def _tensor_map_text(view: TensorMap) -> str:
    return f"TensorMap(tensor='{view.tensor}', rows={view.rows}, width_bytes={view.width_bytes})"


def _tuple(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]
