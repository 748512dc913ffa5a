"""The calls that a model makes uncompiled where its compiled code passes a dense mask.

Transformers cannot look at a mask's values while it is being compiled. So it spells out what it
would otherwise pass as `is_causal`, as a window, as one row of padding or not at all.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.runtime import catalog
from tuner.store.tiers import Match, size_distance


def uncompiled_matches(
    problem: Problem, device: Device, is_wanted: Callable[[str], bool]
) -> list[Match]:
    """The best entry of each such call, the nearest first."""
    tiers, found = catalog.tiers(device), []
    for uncompiled in uncompiled_problems(problem, device):
        if match := next(tiers.matches(uncompiled, is_wanted), None):
            remoteness = (match.source == "related", size_distance(uncompiled, match.entry.problem))
            found.append((remoteness, match))
    return [match for _, match in sorted(found, key=lambda pair: pair[0])]


def uncompiled_problems(problem: Problem, device: Device) -> Iterator[Problem]:
    """The calls that this one's dense mask may stand for.

    Causal ones come first, since the kernels skip what a dense mask hides.
    """
    of_each_head = problem.mask_shape[1] == "h" and problem.heads > 1
    if problem.mask == "none" or problem.banded or problem.mask_gradient or of_each_head:
        return
    bands: list[Problem] = []
    if problem.q_len > 1 and problem.mask_shape[2] == "q":
        # A prompt in a static cache is passed without the slots after it.
        lengths = dict.fromkeys((problem.kv_len, min(problem.q_len, problem.kv_len)))
        alike = (p for p in catalog.tuned_problems(device) if p.head_dim == problem.head_dim)
        windows = sorted({p.window_left for p in alike if p.window_left is not None})
        for left, kv_len in itertools.product([None, *windows], lengths):
            band = replace(problem, causal=True, window_left=left, kv_len=kv_len)
            bands.append(replace(band, align="bottom_right"))
    masks = (("bool", "b11k"), ("bias", "b11k"), ("none", "bhqk"))
    for band, (mask, shape) in itertools.product([*bands, problem], masks):
        yield replace(band, mask=mask, mask_shape=shape)
    yield replace(problem, mask="bias" if problem.mask == "bool" else "bool")
