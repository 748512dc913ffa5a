"""A family whose parameter `fault` builds one really broken kernel after another."""

from pathlib import Path

from tuner.backends.plan import Launch, Plan
from tuner.core.problem import ceil_div
from tuner.core.space import parse_space
from tuner.families.family import Family, Parameter

SHAPE = "batch=2,heads=4,kv_heads=2,q_len=64,head_dim=8,dtype=fp32,causal=true,mask=bias"

# Each fault's status, and what its reason must say.
FAULTS = {
    "writes_nothing": ("wrong", "unwritten or not finite"),
    "skips_last_block": ("wrong", "ragged lengths.*above the tolerance"),
    "drops_bias": ("wrong", "above the tolerance"),
    "misplaces_diagonal": ("wrong", "causal diagonal.*above the tolerance"),
    "omits_rescale": ("wrong", "above the tolerance"),
    "reads_wrong_head": ("wrong", "grouped heads.*above the tolerance"),
    "writes_one_nan": ("wrong", ": 1 of \\d+ output elements"),
    "writes_past_output": ("wrong", "wrote outside its output"),
    "changes_inputs": ("wrong", "changed its inputs"),
    "varies": ("wrong", "different outputs"),
    "accesses_illegal_memory": ("crashed", "Segmentation fault|illegal memory access|Aborted"),
    "never_returns": ("timeout", "did not return"),
    "does_not_compile": ("compile_error", "no_such_name"),
    "kills_compiler": ("compile_error", "Segmentation fault|compiler died|command failed"),
}


class Broken(Family):
    """No code reads `unused`. The first of the `faults` is the default."""

    name = "broken"
    path = Path(__file__).with_suffix(".cpp")

    def __init__(self, *faults):
        self.parameters = {"fault": Parameter(faults, faults[0]), "unused": Parameter((0, 1), 0)}
        self.space = parse_space(
            "constraints = [\"unused == 0 or fault == 'none'\"]\n"
            f"[parameters]\nfault = {list(faults)}\nunused = [0, 1]\n",
            Path("broken.toml"),
        )

    def _refusal(self, problem, device):
        return None

    def config_refusal(self, variant, config, device):
        return None

    def plan(self, problem, variant, config, device):
        blocks = ceil_div(problem.batch * problem.heads * problem.q_len, 64)
        return Plan((Launch("attention", 64, (blocks, 1, 1)),))
