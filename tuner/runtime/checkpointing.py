"""Tells whether a call is made in one of the two passes of a reentrant checkpoint.

Such a checkpoint compares nothing, so two different dropout masks would go unnoticed. The other
kind compares what its passes save, and raises if we serve only one of them.
"""

import torch

_forward_gradients = torch._C._is_fwd_grad_enabled
_backward_pass = torch._C._current_graph_task_id


def is_reentrant() -> bool:
    """The answer is the same in both passes, also for other libraries' checkpoints of this kind."""
    if not _forward_gradients():  # they are off in the `forward` of every `autograd.Function`
        return not torch.is_inference_mode_enabled()
    if _backward_pass() < 0:
        return False
    # The other kind needs hooks to collect what it recomputes. Offloading has hooks too.
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is None:
        return True
    collects = getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook")
    node = torch._C._current_autograd_node()  # compiled autograd has none
    return not collects and (node is None or "checkpoint" in type(node).__name__.lower())
