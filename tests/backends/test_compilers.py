"""NVRTC and hiprtc keep one contract, and neither needs a GPU."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import GB10, MI355X
from tests.toolchains import build_with_nvrtc_12, require_compiler
from tuner.backends import compiler_for
from tuner.backends.compiler import CompileError, Source
from tuner.backends.rocm import find_library
from tuner.core.device import cuda_target
from tuner.core.errors import TunerError
from tuner.jit.build import Builder

HUNGRY = """
#include "common/args.h"
extern "C" __global__ void __launch_bounds__(1024) modest(AttentionArgs args) { *args.lse = 0; }
extern "C" __global__ void __launch_bounds__(1024) hungry(AttentionArgs args) {
  __shared__ float staged[100];
  staged[threadIdx.x] = args.scale;
  volatile float* memory = args.lse + threadIdx.x;
  float live[LIVE];
  _Pragma("unroll") for (int i = 0; i < LIVE; ++i) live[i] = memory[i];
  __syncthreads();
  _Pragma("unroll") for (int i = 0; i < LIVE; ++i) memory[i] = live[i] * staged[args.batch];
}
"""
TARGETS = [("nvidia", "sm_80"), ("amd", "gfx1151"), ("amd", "gfx942")]


@pytest.fixture(scope="module")
def builder():
    with Builder() as builder:
        yield builder


@pytest.fixture
def compile_text(builder, tmp_path):
    def compile_text(text, vendor, arch, **defines):
        require_compiler(vendor)
        path = tmp_path / "a folder" / "kernel.cu"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return builder.submit(Source(path, tuple(defines.items()), vendor, arch)).result()

    return compile_text


@pytest.mark.parametrize(("vendor", "arch"), TARGETS)
def test_resources_are_those_of_the_most_demanding_kernel(compile_text, vendor, arch):
    roomy, spilling = (compile_text(HUNGRY, vendor, arch, LIVE=n).resources for n in ("40", "260"))
    assert 40 <= roomy.registers <= spilling.registers <= 256
    assert roomy.spill_bytes == 0 < spilling.spill_bytes
    assert roomy.static_shared_bytes == 400


@pytest.mark.parametrize(("vendor", "arch"), TARGETS[:2])
def test_a_comment_leaves_the_binary_as_it_was(compile_text, vendor, arch):
    plain = compile_text(HUNGRY, vendor, arch, LIVE="8")
    commented = compile_text(HUNGRY + "// A remark.", vendor, arch, LIVE="8", UNUSED="1")
    assert plain.digest == commented.digest


@pytest.mark.parametrize(("vendor", "arch"), TARGETS[:2])
def test_a_compile_error_names_the_cause(compile_text, vendor, arch):
    with pytest.raises(CompileError, match="LIVE"):
        compile_text(HUNGRY, vendor, arch)


def test_an_architecture_that_kills_hiprtc_costs_one_error(compile_text):
    with pytest.raises(CompileError):
        compile_text(HUNGRY, "amd", "gfx9999", LIVE="1")
    assert compile_text(HUNGRY, "amd", "gfx1201", LIVE="1").code.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "target"),
    [
        *[(known, known) for known in ("sm_86", "sm_87", "sm_90a", "compute_75")],
        *[("sm_103", "sm_100"), ("sm_121", "sm_120"), ("sm_130", "compute_120"), ("sm_61", None)],
    ],
)
def test_a_card_gets_the_newest_code_that_it_runs(arch, target):
    known = [f"sm_{number}" for number in (75, 80, 86, 87, 89, 90, 100, 101, 120)]
    assert cuda_target(arch, known) == target


def test_nvrtc_builds_for_a_card_that_is_newer_than_itself(compile_text, tmp_path):
    assert compile_text(HUNGRY, "nvidia", "sm_129", LIVE="1").resources.static_shared_bytes == 400
    (tmp_path / "new.cu").write_text(HUNGRY)
    binary = build_with_nvrtc_12(Source(tmp_path / "new.cu", (("LIVE", "1"),), "nvidia", GB10.arch))
    assert b"hungry" in binary.code


def test_hiprtc_lists_the_architectures_that_it_compiles_for(compile_text):
    require_compiler("amd")
    listed = compiler_for("amd").architectures()
    assert {"gfx90a", "gfx1031", "gfx1201"} <= set(listed)
    with contextlib.nullcontext() if MI355X.arch in listed else pytest.raises(CompileError):
        compile_text(HUNGRY, "amd", MI355X.arch, LIVE="1")


def test_gfx1170_is_not_given_the_wmma_of_gfx11(compile_text):
    """It is newer than the compiler here, so its macro is added to a gfx11 target."""
    text = '#include "common/gpu.h"\nstatic_assert(MATRIX == WANTED);\n' + HUNGRY
    compile_text(text, "amd", "gfx1151", LIVE="1", WANTED="MATRIX_GFX11")
    compile_text(text, "amd", "gfx1151", LIVE="1", WANTED="MATRIX_NONE", __gfx1170__="1")


def test_hiprtc_reports_its_release_and_never_imports_torch():
    require_compiler("amd")
    script = "import sys, tuner.backends.hiprtc as h; print(h.version(), 'torch' in sys.modules)"
    answer = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert answer == f"{compiler_for('amd').version()} False\n"
    assert re.match(r"hiprtc \d+\.\d+\.\d{3,}", answer)


def test_the_wheel_s_rocm_comes_before_the_system_s(tmp_path, monkeypatch):
    wheel, system = tmp_path / "site/_rocm_sdk_core/lib", tmp_path / "rocm/lib"
    for folder, names in ((wheel, ["libpart.so.7"]), (system, ["libpart.so", "libother.so"])):
        folder.mkdir(parents=True)
        for name in names:
            (folder / name).touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("ROCM_PATH", str(system.parent))
    assert find_library("part") == str(wheel / "libpart.so.7")
    assert find_library("other") == str(system / "libother.so")
    with pytest.raises(TunerError, match=r"libabsent was not found.*ROCm wheels"):
        find_library("absent")


BUILD = """
import sys, pathlib
from tuner.backends.compiler import Source
from tuner.backends.rocm import find_library
from tuner.jit.build import build
binary = build(Source(pathlib.Path(sys.argv[1]), (("LIVE", "1"),), "amd", "gfx1151"))
print(find_library("hiprtc"), binary.resources.static_shared_bytes)
"""


def test_hiprtc_compiles_from_a_wheel_whose_files_have_no_version_in_their_names(tmp_path):
    require_compiler("amd")
    (wheel := tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    for library in Path(find_library("hiprtc")).parent.glob("*.so*"):
        if not re.match(r"lib(amd_comgr|hiprtc|amdhip64|hsa-runtime64)\.so\.", library.name):
            (wheel / library.name).symlink_to(library)
    (tmp_path / "kernel.cu").write_text(HUNGRY)
    variables = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "TUNER_CACHE": str(tmp_path / "cache"),
        "ROCM_PATH": str(tmp_path / "absent"),
    }
    command = [sys.executable, "-c", BUILD, tmp_path / "kernel.cu"]
    answer = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert answer == f"{wheel}/libhiprtc.so 400\n"
