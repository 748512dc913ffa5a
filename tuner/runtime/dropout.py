"""Whether a call with dropout gets our mask or PyTorch's, and the seed of ours.

Whether the call needs gradients must not count. Reentrant checkpointing makes a call without them
and then with them, and relies on getting one mask.
"""

import torch
from torch import Tensor

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.operations.inputs import Inputs
from tuner.operations.outside import PYTORCH
from tuner.runtime import catalog
from tuner.runtime.call import Call, backward_problem
from tuner.store.tiers import Match


def draw_seed(device: torch.device) -> Tensor:
    """It stays on the device, so each replay of a graph draws another."""
    return torch.randint(2**62, (), device=device)


def deciding_match(inputs: Inputs, device: Device) -> Match | None:
    tiers = catalog.tiers(device)
    return next((match for problem in passes(inputs) for match in tiers.matches(problem)), None)


def is_left_to_pytorch(call: Call, inputs: Inputs, device: Device) -> bool:
    options = call.options
    if options.kernel is not None:
        return options.kernel == PYTORCH.name
    if needs_our_mask(call, inputs):
        return False
    if match := deciding_match(inputs, device):
        return match.entry.kernel == PYTORCH.name
    evidence = next(filter(None, map(catalog.evidence(device).about, passes(inputs))), None)
    return options.window is None and not (evidence and evidence.favours_ours)


def needs_our_mask(call: Call, inputs: Inputs) -> bool:
    """Whether it has something that only PyTorch's unfused operators could compute."""
    options = call.options
    foreign = options.return_lse or options.softcap is not None
    return foreign or bool(call.further) or inputs.variant.fp8


def passes(inputs: Inputs) -> tuple[Problem, ...]:
    """The problems whose entries decide, in that order. The slower backward pass comes first."""
    if inputs.variant.fp8:
        return (inputs.problem,)
    return backward_problem(inputs, False), backward_problem(inputs, True), inputs.problem
