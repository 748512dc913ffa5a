"""The real source of `mma` and `simt`, emulated for each architecture, against the reference."""

import random
from dataclasses import dataclass, replace

import pytest

from tests import devices
from tests.emulator.emulator import Emulator
from tests.emulator.layouts import layouts_of
from tests.samples import random_case, random_config, random_padded_case, random_variant
from tuner.core import dtypes
from tuner.families import built_in
from tuner.jit.cases import awkward_cases
from tuner.jit.check import check

pytestmark = pytest.mark.slow

# One card for each code path; the others' architectures take fewer samples.
MATRIX_PATHS = (devices.T4, devices.A100, devices.MI300X, devices.RX_7900_XTX, devices.RX_9070_XT)
PLAIN_PATHS = (devices.GTX_1080, devices.MI210)
DTYPES = tuple(dtypes.DTYPES)
CASES = 4


@dataclass(frozen=True)
class Sample:
    name: str
    device: devices.Device
    seed: int

    def __str__(self):
        return f"{self.name}-{self.device.arch}-{self.seed}"

    def draw(self):
        """The family, variant and config, which are the same at every call."""
        chooser, family = random.Random(str(self)), built_in(self.name)
        variant = random_variant(chooser, family, self.device, DTYPES[self.seed % len(DTYPES)])
        return family, variant, random_config(chooser, family, variant, self.device)

    def cases(self, variant):
        chooser = random.Random(f"cases of {self}")
        return [random_case(chooser, variant) for _ in range(CASES)]


def samples(name, main_cards):
    cards = {card.arch: card for card in (*devices.GPUS, *main_cards)}.values()
    for turn, card in enumerate(cards):
        if name == "simt" or card.matrix_units != "none":
            for seed in range(len(DTYPES)) if card in main_cards else [turn]:
                yield Sample(name, card, seed)


SAMPLES = [*samples("mma", MATRIX_PATHS), *samples("simt", PLAIN_PATHS)]


@pytest.fixture(scope="module", autouse=True)
def build_on_all_cores(request):
    for item in request.session.items:
        if sample := item.module is request.module and item.callspec.params["sample"]:
            Emulator(sample.device).submit(*sample.draw())


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_random_config_is_right_on_random_shapes(sample):
    kernel = Emulator(sample.device).kernel(*sample.draw())
    verdict = check(kernel, sample.cases(kernel.variant))
    assert verdict.fault is None, (kernel.variant, kernel.config)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_random_config_keeps_nan_in_padding_out(sample):
    kernel = Emulator(sample.device).kernel(*sample.draw())
    chooser = random.Random(f"padding of {sample}")
    verdict = check(kernel, [random_padded_case(chooser, kernel.variant) for _ in range(2)])
    assert verdict.fault is None, (kernel.variant, kernel.config)


@pytest.mark.parametrize("sample", [Sample("mma", card, 0) for card in MATRIX_PATHS], ids=str)
def test_each_matrix_path_passes_the_tuner_s_own_check(sample):
    kernel = Emulator(sample.device).kernel(*sample.draw())
    verdict = check(kernel, awkward_cases(kernel.variant, Emulator.torch_device))
    assert verdict.fault is None, (kernel.variant, kernel.config)


@pytest.mark.parametrize("operand", ["a", "b", "d"])
@pytest.mark.parametrize("sample", [Sample("mma", card, 0) for card in MATRIX_PATHS], ids=str)
def test_a_wrong_lane_layout_fails(sample, operand):
    def with_values_swapped(layout):
        right = getattr(layout, operand)
        wrong = replace(right, place=lambda lane, i: right.place(lane, i ^ 1))
        return replace(layout, **{operand: wrong})

    wrong_layouts = [with_values_swapped(layout) for layout in layouts_of(sample.device)]
    kernel = Emulator(sample.device, wrong_layouts).kernel(*sample.draw())
    assert "above the tolerance" in check(kernel, sample.cases(kernel.variant)).fault
