"""The host's model of Hopper's dense schedule agrees with the kernel's own header."""

import itertools
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tuner.core.paths import shipped
from tuner.families.hopper_sections import _busiest_load

SOURCE = Path(__file__).with_name("dense_schedule.cpp")


@pytest.fixture(scope="module")
def deal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedule")
    (folder / "hopper").mkdir()
    for replaced in ("halved_blocks.h", "partial.h"):
        (folder / "hopper" / replaced).touch()
    program, includes = folder / "deal", ["-I", folder, "-I", shipped("kernels")]
    subprocess.check_call(["g++", "-std=c++17", *includes, SOURCE, "-o", program])

    def tiles(*sizes):
        printed = subprocess.check_output([program, *map(str, sizes)], text=True)
        return [tuple(map(int, line.split())) for line in printed.splitlines()]

    return tiles


@pytest.mark.parametrize("section_heads", [1, 2, 7, 64])
@pytest.mark.parametrize(
    ("heads", "row_tiles", "clusters"), [(128, 8, 132), (256, 4, 66), (37, 13, 57), (3, 5, 132)]
)
def test_each_tile_is_dealt_once_and_the_busiest_load_is_the_modelled_one(
    deal, section_heads, heads, row_tiles, clusters
):
    tiles = deal(section_heads, heads, row_tiles, clusters)
    everything = list(itertools.product(range(heads), range(row_tiles)))
    assert sorted((head, row_tile) for _, head, row_tile in tiles) == everything
    loads = Counter()
    for cluster, _, row_tile in tiles:
        loads[cluster] += row_tile + 2
    assert max(loads.values()) == _busiest_load(section_heads, heads, row_tiles, clusters)
