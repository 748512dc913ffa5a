"""What `doctor` says that FP8 gains."""

import pytest

from tests import devices
from tests.jobs.lookups import choice, entry
from tuner.cli.fp8 import advice
from tuner.core.timing import TimingMethod
from tuner.jobs.doctor.fp8 import fp8_report
from tuner.store.lookup import Lookup
from tuner.store.tiers import LookupFile

DECODE = "heads=8,head_dim=128,q_lens=1*4,page_size=16,dtype=bf16,kv_lens="
PROMPT = "batch=1,heads=8,head_dim=128,q_len=4096,dtype="


@pytest.fixture
def files(tmp_path):
    entries = (
        entry(f"{DECODE}1000*4", time_us=80),
        entry(f"{DECODE}1000*4,kv_dtype=e4m3", time_us=40),
        entry(f"{DECODE}100*4", time_us=9),
        entry(f"{DECODE}100*4,kv_dtype=e5m2", time_us=8),
        entry(f"{DECODE}100*4,kv_dtype=e4m3", time_us=1, noisy=True),
        entry(f"{DECODE}7*4,kv_dtype=e4m3", time_us=1),
        entry(f"{PROMPT}bf16", "torch", 100, own=choice(time_us=130), config={"backend": "cudnn"}),
        entry(f"{PROMPT}e4m3", time_us=100),
    )
    return [LookupFile(tmp_path / "h100.json", Lookup(devices.H100, entries))]


def test_the_gains_are_those_of_our_kernels_on_shapes_that_were_tuned_both_ways(files):
    *_, decoding, products, _ = advice(fp8_report(devices.H100, "bf16", files), "cuda:0")
    assert decoding == (
        "decoding from an FP8 cache: 1.50x the speed of 16 bits "
        "(1.12x to 2.00x over 2 tuned shapes)"
    )
    assert products == "Q, K and V in FP8: 1.30x the speed of 16 bits (one tuned shape)"


def test_times_by_different_methods_give_no_gain(tmp_path):
    def gains(timing):
        wide = entry(f"{DECODE}100*4", time_us=6, timing=timing)
        fp8 = entry(f"{DECODE}100*4,kv_dtype=e4m3", time_us=5, timing=TimingMethod.BEHIND_KERNEL)
        file = LookupFile(tmp_path / "h100.json", Lookup(devices.H100, (wide, fp8)))
        return [one.best for one in fp8_report(devices.H100, "bf16", [file]).gains]

    assert gains(TimingMethod.BEHIND_KERNEL) == [1.2]
    assert gains(TimingMethod.BACK_TO_BACK) == []


def test_another_card_is_given_no_figure_but_the_command_that_measures_one(files):
    _, products, command = advice(fp8_report(devices.H200, "bf16", files), "cuda:1")
    assert "multiplied in FP8" in products and "bench --workload fp8 --device cuda:1" in command


def test_only_hopper_is_said_to_multiply_in_fp8():
    assert fp8_report(devices.H100, "bf16", []).products
    assert not fp8_report(devices.RTX_4090, "bf16", []).products


def test_a_card_without_matrix_units_is_promised_only_the_smaller_cache():
    cache, products, _ = advice(fp8_report(devices.GTX_1080, "fp32", []), "cuda:0")
    assert cache.startswith("a cache (e4m3, e5m2") and "no faster products" in products
