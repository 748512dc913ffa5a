"""`mma` and `simt` on cards that need not be here: real compilers, fit, and older cards' PTX."""

import copy
import random
from dataclasses import dataclass, replace

import pytest

from tests import devices
from tests.samples import random_config, random_variant
from tests.toolchains import build_with_nvrtc_12, require_compiler
from tuner.backends import open_backend
from tuner.core.dtypes import DTYPES
from tuner.core.problem import Problem
from tuner.families import built_in
from tuner.jit.build import Builder
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel

FAMILIES = ("mma", "simt")
CARDS = {card.arch: card for card in devices.GPUS}  # of two with one architecture, the later
PROBLEMS = {
    "chess": Problem(64, 24, 64, 32, mask="bias"),
    "encoder": Problem(8, 12, 512, 64, mask="bool", mask_shape="b11k"),
    "prefill": Problem(1, 32, 2048, 128, kv_heads=8, dtype="bf16", causal=True),
    "wide": Problem(1, 8, 2048, 256, causal=True, softcap=50.0),
    "biased": Problem(1, 8, 2048, 128, dtype="bf16", mask="bias", softcap=50.0),
    "decode": Problem(1, 32, 1, 128, kv_heads=8, kv_len=8192),
    "fp32": Problem(8, 8, 512, 64, dtype="fp32"),
}


@dataclass(frozen=True)
class Default:
    """A family's default config for one of the problems on one architecture."""

    name: str
    arch: str
    kind: str
    ptx: bool = False

    def __str__(self):
        return f"{self.name}-{self.arch}-{self.kind}"

    @property
    def card(self):
        return CARDS[self.arch]

    @property
    def needs_nvrtc_12(self):
        return 0 < self.card.sm < 75

    def choice(self):
        family, problem = built_in(self.name), PROBLEMS[self.kind]
        return family, problem.variant(), family.starts(problem, problem.variant(), self.card)[0]

    def source(self):
        family, variant, config = self.choice()
        source = family.source(variant, config, self.card)
        return replace(source, arch=f"compute_{self.card.sm}") if self.ptx else source


def defaults(kinds_by_arch, ptx=False):
    return [
        Default(name, arch, kind, ptx)
        for arch, kinds in kinds_by_arch.items()
        for kind in kinds
        for name in FAMILIES
        if not built_in(name).refusal(PROBLEMS[kind], CARDS[arch])
    ]


AMD = defaults(
    dict.fromkeys(["gfx90a", "gfx942", "gfx1100", "gfx1151", "gfx1201"], PROBLEMS)
    | {"gfx1030": ["chess", "wide"], "gfx1101": ["chess"]}
)
NVIDIA = defaults(
    {
        "sm_52": ["chess"],
        "sm_61": ["prefill", "fp32"],
        "sm_70": ["decode"],
        "sm_75": ["chess", "fp32"],
        "sm_80": ["prefill"],
        "sm_86": ["encoder"],
        "sm_89": ["fp32"],
        "sm_90": ["decode"],
        "sm_100": ["chess"],
        "sm_120": ["prefill"],
    }
)
PTX = defaults(
    dict.fromkeys(["sm_61", "sm_75", "sm_80"], ("chess", "prefill", "decode", "fp32")), ptx=True
)


@pytest.fixture(scope="module")
def binary(request):
    """Builds what the selected tests need on all cores, and returns the function to get one."""

    def binary(default):
        if default.needs_nvrtc_12:
            return build_with_nvrtc_12(default.source())
        require_compiler(default.card.vendor)
        return builder.submit(default.source()).result()

    with Builder() as builder:
        for item in request.session.items:
            if "binary" in item.fixturenames and item.module is request.module:
                default = item.callspec.params["default"]
                if not default.needs_nvrtc_12:
                    builder.submit(default.source())
        yield binary


@pytest.mark.slow
@pytest.mark.parametrize("default", AMD + NVIDIA, ids=str)
def test_a_default_config_compiles_without_spills_and_fits(binary, default):
    family, variant, config = default.choice()
    plan = family.plan(PROBLEMS[default.kind], variant, config, default.card)
    resources = binary(default).resources
    assert resources.registers > 0
    assert resources.spill_bytes == 0, config
    shared_bytes = resources.static_shared_bytes + plan.launches[0].shared_bytes
    assert shared_bytes <= default.card.shared_bytes


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("arch", "recommended"),
    [
        ("gfx1151", (256, 2, 64, 32, 2)),
        ("gfx1100", (256, 4, 64, 32, 2)),
        ("gfx1101", (256, 4, 64, 32, 2)),
        ("gfx1201", (256, 2, 64, 32, 2)),
        ("gfx942", (512, 4, 64, 64, 2)),
    ],
)
def test_amd_s_recommended_config_comes_first_on_the_chess_shape(name, arch, recommended):
    family, _, config = Default(name, arch, "chess").choice()
    names = ("nthreads", "occupancy", "nbatch_fa", "tiles", "nstages")
    assert tuple(config[parameter] for parameter in names) == recommended
    assert family.resolve(config, PROBLEMS["chess"], CARDS[arch]) == config


@pytest.mark.slow
@pytest.mark.parametrize("card", devices.GPUS, ids=lambda card: card.slug)
def test_every_head_dim_has_a_default_and_no_config_exceeds_shared_memory(card):
    """The emulator's bounds check shows that a plan asks for all that its kernel uses."""
    chooser = random.Random(card.name)
    for family in map(built_in, FAMILIES):
        for dtype in DTYPES:
            for head_dim in range(8, 257, 8):
                mask = random_variant(chooser, family, card, dtype).mask
                problem = Problem(
                    *(1, 2, chooser.choice([1, 64, 4096]), head_dim),
                    kv_len=4096,
                    dtype=dtype,
                    mask=mask.removesuffix("_fp32"),
                )
                if family.refusal(problem, card):
                    continue
                variant = problem.variant(fp32_bias=mask == "bias_fp32")
                starts = family.starts(problem, variant, card)
                assert starts, (family.name, variant)
                for config in (*starts, random_config(chooser, family, variant, card)):
                    launches = family.plan(problem, variant, config, card).launches
                    assert max(launch.shared_bytes for launch in launches) <= card.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("default", PTX, ids=str)
def test_an_older_card_s_code_is_right_through_its_ptx(binary, default):
    backend = copy.copy(open_backend("cuda"))
    if (
        backend.device.sm < default.card.sm
        or backend.device.shared_bytes < default.card.shared_bytes
    ):
        pytest.skip(f"{backend.device.name} cannot stand in for {default.arch}")
    backend.device = default.card
    kernel = Kernel(backend, *default.choice(), binary(default))
    assert f".target {default.arch}".encode() in kernel.binary.code
    assert check(kernel, awkward_cases(kernel.variant, backend.torch_device)).fault is None
