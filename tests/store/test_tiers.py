from dataclasses import replace
from pathlib import Path

import pytest

from tests import devices
from tests.runtime.answers import entry
from tuner.core.device import Device
from tuner.core.workload import parse_shape
from tuner.store.lookup import Lookup, lookup_text
from tuner.store.tiers import LookupFile, Tiers, lookup_places, read_files, serving_files

TUNED = "batch=4,heads=8,q_len=512,head_dim=64"
EPYC = Device("cpu", "AMD EPYC 9654 96-Core Processor", "avx512_bf16", "none", 16)


def file(device, *shapes, place=0):
    entries = tuple(entry(shape) for shape in shapes or [TUNED])
    return LookupFile(Path(f"{device.slug}-{place}.json"), Lookup(device, entries), place)


def matches(files, device, shape=TUNED):
    return Tiers(files, device).matches(parse_shape(shape).problem)


def shape(changes):
    fields = dict(pair.split("=") for pair in f"{TUNED},{changes}".strip(",").split(","))
    return ",".join(map("=".join, fields.items()))


@pytest.mark.parametrize(
    ("tuned", "called", "source"),
    [
        ("", "", "exact"),
        ("", "layout=bhld", "exact"),
        ("", "batch=8,heads=4", "nearest"),
        ("", "q_len=2048", "nearest"),
        ("", "q_len=2049", None),
        ("", "kv_len=128", "nearest"),
        ("", "kv_len=127", None),
        ("", "batch=16", "nearest"),
        ("", "batch=17", None),
        ("", "kv_heads=2", "nearest"),
        ("", "kv_heads=1", None),
        ("", "dtype=bf16", None),
        ("", "head_dim=72", None),
        ("", "v_head_dim=32", None),
        ("", "causal=true", None),
        ("", "mask=bool", None),
        ("", "window_left=64", None),
        ("softcap=30", "softcap=50", None),
        ("mask=bias", "mask=bias,mask_shape=1hqk", None),
        ("mask=bias,batch=1", "mask=bias,batch=1,mask_shape=1hqk", "exact"),
        ("causal=true", "causal=true,kv_len=600,align=bottom_right", "nearest"),
        ("causal=true,kv_len=600", "causal=true,kv_len=600,align=bottom_right", None),
        ("q_len=1,kv_len=900", "q_len=1,kv_len=900,causal=true,align=bottom_right", "exact"),
        ("q_len=1,kv_len=900", "q_len=1,kv_len=900,causal=true", None),
    ],
)
def test_which_problems_an_entry_serves(tuned, called, source):
    found = matches([file(devices.H100, shape(tuned))], devices.H100, shape(called))
    assert [match.source for match in found] == ([source] if source else [])


@pytest.mark.parametrize(
    ("tuned_on", "running_on", "source"),
    [
        (devices.H100, replace(devices.H100, name="NVIDIA H800", clock_mhz=1755), "exact"),
        (devices.H100, replace(devices.H100, multiprocessors=16), "related"),  # a MIG slice
        (devices.H100, devices.H200, "related"),
        (devices.RX_7900_XTX, replace(devices.RX_7900_XTX, multiprocessors=42), "related"),
        (devices.T4, devices.GTX_1650_TI, None),
        (devices.A100, devices.RTX_3090, None),
        (devices.RX_7900_XTX, devices.RADEON_8060S, None),
        (EPYC, EPYC, "exact"),
        (EPYC, replace(EPYC, multiprocessors=8), None),
        (EPYC, replace(EPYC, name="Intel(R) Xeon(R) Platinum 8480+"), None),
    ],
)
def test_which_devices_a_file_serves(tuned_on, running_on, source):
    found = matches([file(tuned_on)], running_on)
    assert [match.source for match in found] == ([source] if source else [])


def test_own_entries_come_by_distance_and_before_the_closest_relatives():
    pcie = replace(devices.H100, name="NVIDIA H100 PCIe", multiprocessors=114)
    own = file(devices.H200, shape("q_len=1024"), shape("q_len=400"), TUNED, place=2)
    found = matches([file(pcie), file(devices.H100, place=1), own], devices.H200)
    assert [(m.source, m.entry.problem.q_len, m.file.lookup.device) for m in found] == [
        ("exact", 512, devices.H200),
        ("nearest", 400, devices.H200),
        ("nearest", 1024, devices.H200),
        ("related", 512, devices.H100),
        ("related", 512, pcie),
    ]


def test_ties_go_to_the_place_then_the_name_then_the_earlier_entry():
    renamed = replace(devices.H100, name="NVIDIA H800")
    files = [file(devices.H100, place=1), file(renamed), file(devices.H100)]
    assert serving_files(files, devices.H100) == files[::-1]
    both_sides = file(devices.H100, shape("q_len=1024"), shape("q_len=256"))
    assert [m.entry.problem.q_len for m in matches([both_sides], devices.H100)] == [1024, 256]


def test_used_files_are_read_first_and_bad_ones_are_named(results, tmp_path):
    results.mkdir()
    used, good = tmp_path / "used.json", results / "good.json"
    for path in (used, good):
        path.write_text(lookup_text(file(devices.T4).lookup))
    (results / "newer.json").write_text('{"format": 99}')
    (results / "torn.json").write_text(good.read_text()[:-9])
    complaints = []
    files = read_files(lookup_places([used]), complaints.append)
    assert [(file.path, file.place) for file in files[:2]] == [(used, 0), (good, 1)]
    newer, torn = complaints
    assert "newer.json has format 99" in newer
    assert "torn.json is damaged" in torn
