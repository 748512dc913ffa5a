"""Seeded random variants, configs and inputs to check a kernel on."""

from dataclasses import replace

import torch

from tuner.core.problem import CHOICES, Problem, Variant
from tuner.jit.cases import Case
from tuner.jit.check import check
from tuner.jit.extremes import with_nan_in_padding
from tuner.operations.inputs import random_inputs

_HEAD_DIMS = (8, 16, 32, 32, 40, 64, 64, 72, 96, 128, 136, 256)
_LENGTHS = (1, 2, 7, 16, 43, 64, 65, 100, 128, 191)
_MASK_SHAPES = ("bhqk", "bhqk", "b11k", "bh1k", "11qk", "bhq1")


def random_variant(chooser, family, device, dtype):
    """Of this dtype, or else fp16."""
    if family.refusal(Problem(1, 1, 64, 64, dtype=dtype), device):
        dtype = "fp16"
    head_dim = chooser.choice(_HEAD_DIMS)
    v_head_dim = chooser.choice([head_dim, head_dim, chooser.choice(_HEAD_DIMS)])
    mask = chooser.choice(["none", "bias", "bool", "bias" if dtype == "fp32" else "bias_fp32"])
    return Variant(dtype, head_dim, v_head_dim, mask, softcap=chooser.random() < 0.25)


def random_config(chooser, family, variant, device):
    """Any that fits, whether or not the space's constraints think it worth a trial."""
    lists = family.space.parameters.items()
    for attempt in range(100_000):
        # Switches are redrawn rarely, or the setting with which more configs fit would crowd out
        # the other.
        if attempt % 500 == 0:
            values = {name: chooser.choice(listed) for name, listed in lists}
        values |= {name: chooser.choice(listed) for name, listed in lists if len(listed) > 2}
        if not family.config_refusal(variant, config := family.complete(values), device):
            return config
    raise AssertionError(f"no config of {family.name} fits {variant} on {device.name}")


def random_case(chooser, variant, device="cpu"):
    """A small problem with peaked scores, in which a skipped or misplaced key shows."""
    inputs = _random_inputs(chooser, variant, device)
    return Case(str(inputs.problem), replace(inputs, scale=4 * inputs.scale))


def random_padded_case(chooser, variant, device="cpu"):
    """One whose keys and values hold NaN wherever padding or the band hides them."""
    inputs, answer = with_nan_in_padding(_random_inputs(chooser, variant, device, ["b11k", "bh1k"]))
    return Case(f"{inputs.problem} with NaN in its padding", inputs, answer=answer)


def _random_inputs(chooser, variant, device, mask_shapes=_MASK_SHAPES):
    kv_heads = chooser.randint(1, 2)
    problem = Problem(
        batch=chooser.randint(1, 2),
        heads=kv_heads * chooser.choice([1, 1, 3, 4]),
        kv_heads=kv_heads,
        q_len=chooser.choice(_LENGTHS),
        kv_len=chooser.choice([*_LENGTHS, 320, 517]),
        head_dim=variant.head_dim,
        v_head_dim=variant.v_head_dim,
        dtype=variant.dtype,
        causal=chooser.random() < 0.4,
        align=chooser.choice(CHOICES["align"]),
        mask=variant.mask.removesuffix("_fp32"),
        mask_shape=chooser.choice(mask_shapes),
        window_left=chooser.choice([None, None, None, None, chooser.randint(0, 90)]),
        window_right=chooser.choice([None, None, None, None, chooser.randint(0, 90)]),
        softcap=8.0 if variant.softcap else None,
        layout=chooser.choice(CHOICES["layout"]),
    )
    seed, fp32_bias = chooser.randrange(2**31), variant.mask == "bias_fp32"
    return random_inputs(problem, torch.device(device), seed, fp32_bias)


def biased(q_len, kv_len, **more):
    return random_inputs(Problem(1, 2, q_len, 32, kv_len=kv_len, mask="bias", **more), "cpu")


def assert_passes(kernel, *inputs, unit_normal=False):
    assert check(kernel, [Case("the case", one, unit_normal) for one in inputs]).fault is None
