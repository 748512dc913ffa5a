import json
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import amd_counts
from scripts.amd_disassembly import Instruction
from scripts.amd_paths import usual_path
from tests import devices
from tests.toolchains import require_compiler
from tuner.families.limits import resident_warps

pytestmark = pytest.mark.slow


def run(*arguments):
    """In a process of its own, whose C++ library is not older than ROCm's."""
    require_compiler("amd")
    command = [sys.executable, Path(amd_counts.__file__), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def counts_of(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def path_through(text):
    """Each line is an instruction whose address is its number, counted from 0."""
    instructions = []
    for address, line in enumerate(text.strip().splitlines()):
        name, _, operands = line.strip().partition(" ")
        target = int(operands) if "branch" in name else None
        instructions.append(Instruction(address, name, operands, target))
    return usual_path(instructions)


def test_a_step_skips_what_is_no_work_and_turns_a_counted_loop():
    path = path_through("""
        s_load_b32 s9, s[0:1], 0x0
        s_barrier
        s_cbranch_execz 4
        v_cndmask_b32 v0, v0, v1, vcc_lo
        s_cbranch_execz 6
        global_load_b128 v[4:7], v[2:3], off
        s_mov_b32 s2, -8
        v_fmac_f32 v0, v1, v2
        s_add_i32 s2, s2, 8
        s_cmp_lt_u32 s2, 16
        s_cbranch_scc1 7
        s_cmp_lt_i32 s3, s9
        s_cbranch_scc1 1
        s_endpgm
    """)
    assert [one.address for one in path.start] == [0]
    assert [one.address for one in path.step] == [1, 2, 4, 5, 6, *[7, 8, 9, 10] * 3, 11, 12]


def test_a_flag_keeps_the_path_from_skipping_both_sides_of_a_choice():
    path = path_through("""
        s_mov_b32 s4, -1
        s_cbranch_scc1 6
        v_mov_b32 v0, 1
        v_mov_b32 v1, 1
        v_mov_b32 v2, 1
        s_mov_b32 s4, 0
        s_and_not1_b32 vcc_lo, exec_lo, s4
        s_cbranch_vccnz 9
        v_mov_b32 v0, 2
        s_endpgm
    """)
    assert [one.address for one in path.step] == [0, 1, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("wait", "trips"),
    [
        ("s_waitcnt vmcnt(0)", 2),
        ("s_waitcnt vmcnt(1) lgkmcnt(0)", 1),
        ("s_waitcnt lgkmcnt(0)", 1),
        ("s_wait_loadcnt 0x0", 2),
        ("s_wait_loadcnt_dscnt 0x1", 2),
        ("s_wait_loadcnt_dscnt 0x100", 1),
    ],
)
def test_a_read_is_a_second_trip_only_if_the_first_was_waited_for(wait, trips):
    path = path_through(f"""
        global_load_b128 v[0:3], v[8:9], off
        {wait}
        global_load_b128 v[4:7], v[8:9], off
        s_waitcnt vmcnt(0)
        v_wmma_f32_16x16x16_f16 v[0:7], v[0:7], v[0:7], 0
        s_endpgm
    """)
    assert path.trips_to_memory() == trips


@pytest.mark.parametrize(
    ("card", "threads", "registers", "lds_bytes", "waves_a_simd"),
    [
        (devices.MI300X, 256, 160, 35840, 1),
        (devices.MI300X, 256, 160, 32768, 2),
        (devices.MI300X, 256, 168, 1024, 3),
        (devices.MI300X, 256, 169, 1024, 2),
        (devices.RX_7900_XTX, 128, 96, 1024, 16),
        (devices.RX_7900_XTX, 128, 97, 1024, 12),
        (devices.RX_6800, 128, 65, 1024, 12),
    ],
)
def test_registers_and_lds_both_limit_the_waves(card, threads, registers, lds_bytes, waves_a_simd):
    assert resident_warps(threads, registers, lds_bytes, card) == 4 * waves_a_simd


def test_the_real_compiler_s_step_holds_each_product_once():
    results = counts_of("gfx1151", "gfx1201", "gfx942", "--shape=prefill", "--shape=chess")
    assert [result["whole_kernel"] for result in results] == [False, True] * 3
    for result, head_dim in zip(results, [128, 32] * 3, strict=True):
        config = result["config"]
        waves = config["nthreads"] // amd_counts.CARDS[result["arch"]].warp_size
        tiles = config["block_heads"] * config["tile_q"] * config["nbatch_fa"] * head_dim // 16**3
        assert result["step"]["matrix"] == 2 * tiles // waves
        assert 0 < result["vector_registers"] <= 512


def test_prefill_s_defaults_read_v_in_wide_accesses_and_leave_cdna_two_waves():
    rdna, cdna = counts_of("gfx1151", "gfx942", "--shape=prefill")
    assert rdna["lds_a_unit"] <= 3.5 and cdna["lds_a_unit"] <= 1.2
    assert cdna["waves_a_simd"] >= 2


def test_the_chess_shape_makes_one_trip_to_memory_and_has_a_lean_start():
    published, lean, *_ = counts_of("gfx1151", "--shape=chess", "--all-starts")
    assert published["trips_to_memory"] == lean["trips_to_memory"] == 1
    assert lean["lds_a_unit"] <= 7 and lean["vector_a_unit"] <= 30


def test_simt_s_inner_loops_are_counted_at_every_turn():
    (result,) = counts_of("gfx1030", "--shape=fp32")
    config = result["config"]
    needed = config["tile_q"] * config["nbatch_fa"] * 2 * 64 // config["nthreads"]
    fmas = sum(count for name, count in result["names"].items() if name.startswith("v_fma"))
    assert needed <= fmas < 1.1 * needed


def test_it_prints_for_people_and_says_what_does_not_fit():
    assert "waves a SIMD" in run("gfx942", "--shape=prefill").stdout
    for arguments, reason in [
        (["--set=tile_q=17"], "tile_q=17 is not a legal value"),
        (["--set=tile_q"], "is not name=value"),
        (["--shape=fp32", "--kernel=mma"], "only for NVIDIA"),
    ]:
        result = run("gfx942", *arguments)
        assert result.returncode and reason in result.stderr and "Traceback" not in result.stderr
