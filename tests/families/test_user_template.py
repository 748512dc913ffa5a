"""What a template may ask for in [kernel], and what its author is told when it fails."""

import json
import pickle
import shutil

import pytest
import torch
from click.testing import CliRunner

import tuner
from tests.devices import GPUS, H100, MI300X
from tests.families.test_user import CHESS, CPU_SPACE, GPU_SPACE, SMALL, altered, cpu_kernel
from tests.toolchains import require_compiler
from tuner.backends.architectures import imagined_device
from tuner.backends.compiler import CompileError
from tuner.cli.main import main
from tuner.core.errors import TunerError, UsageError
from tuner.families.user import read_kernel
from tuner.jit.build import build
from tuner.jit.check import check_fully
from tuner.jobs.fleet.family_files import FamilyFiles
from tuner.runtime import catalog
from tuner.store.run import read_run

ARGS = '#include "common/args.h"'
NO_LSE = ("if (args->lse) args->lse[index] = lse;", "")
# Rows are taken to follow one another, and the bias to have no gaps between its keys.
NO_STRIDES = (
    *("row * strides.row;", "row * (sizeof strides > 24 ? strides.row : HEAD_DIM);"),
    *("(first + j) * args.mask_strides.key", "first + j"),
)


def keys(text):
    return "[kernel]", f"[kernel]\n{text}"


def start_source(space, device):
    family, variant = read_kernel(space), CHESS.variant()
    return family.source(variant, family.starts(CHESS, variant, device)[0], device)


@pytest.fixture(autouse=True)
def forget_kernels():
    yield
    catalog._kernels.clear()
    catalog.forget_routes()


def test_a_kernel_that_ignores_strides_is_told_so_and_may_ask_for_copies(tmp_path):
    fault = check_fully(cpu_kernel(altered(CPU_SPACE, tmp_path, *NO_STRIDES)), SMALL).fault
    assert "contiguous = true" in fault
    wrong = altered(CPU_SPACE, tmp_path, *NO_STRIDES, "std::exp(previous - maximum)", "1")
    assert "contiguous" not in check_fully(cpu_kernel(wrong), SMALL).fault

    tuner.use(altered(CPU_SPACE, tmp_path, *NO_STRIDES, *keys("contiguous = true")))
    q, k, v = torch.randn(3, 2, 40, 3, 8).transpose(2, 3)
    for bias in (torch.randn(40, 40).T, torch.randn(40, 2)[:, 0].expand(2, 3, 40, 40)):
        expected = torch.softmax(q.double() @ k.double().mT / 8**0.5 + bias, -1) @ v.double()
        assert tuner.explain(q, k, v, bias, kernel="plain_cpu").kernel == "plain_cpu"
        assert (tuner.attention(q, k, v, bias, kernel="plain_cpu") - expected).abs().max() < 1e-5


def test_a_change_to_the_contiguous_copies_is_noticed(tmp_path):
    spoils = ("  const long long rows", "  *(float*)args->key += 1;\n  const long long rows")
    space = altered(CPU_SPACE, tmp_path, *spoils, *keys("contiguous = true"))
    kernel = cpu_kernel(space)
    assert "changed its inputs" in check_fully(kernel, SMALL).fault


def test_a_kernel_without_a_log_sum_exp_serves_only_calls_that_need_none(tmp_path):
    fault = check_fully(cpu_kernel(altered(CPU_SPACE, tmp_path, *NO_LSE)), SMALL).fault
    assert "lse = false" in fault

    tuner.use(altered(CPU_SPACE, tmp_path, *NO_LSE, *keys("lse = false")))
    q, k, v = torch.randn(3, 1, 2, 64, 8)
    assert tuner.explain(q, k, v, kernel="plain_cpu").kernel == "plain_cpu"
    refused = tuner.explain(q, k, v, kernel="plain_cpu", return_lse=True)
    assert refused.kernel == "torch" and "no log-sum-exp" in refused.reason
    _, lse = tuner.attention(q, k, v, kernel="plain_cpu", return_lse=True)
    assert (lse - (q.double() @ k.double().mT / 8**0.5).logsumexp(-1)).abs().max() < 1e-5


@pytest.mark.parametrize("device", [H100, MI300X], ids=lambda device: device.arch)
def test_include_folders_and_flags_reach_the_compiler_and_the_cache(tmp_path, device):
    require_compiler(device.vendor)
    (tmp_path / "library").mkdir()
    (header := tmp_path / "library/limit.h").write_text("static_assert(LIMIT == 3);")

    def source(limit):
        table = keys(f'include = ["../library"]\nflags = ["-DLIMIT={limit}"]')
        space = altered(GPU_SPACE, tmp_path, ARGS, f"{ARGS}\n#include <limit.h>", *table)
        return start_source(space, device)

    assert build(source(3)).code
    with pytest.raises(CompileError, match="static assertion"):
        build(source(4))
    header.write_text("static_assert(LIMIT == 4);")
    with pytest.raises(CompileError, match="static assertion"):
        build(source(3))


def test_an_include_folder_travels_to_a_node(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/one.h").write_text("// found")
    table = keys('include = "../library"')
    space = altered(CPU_SPACE, tmp_path, ARGS, f"{ARGS}\n#include <one.h>", *table)
    parcel = pickle.dumps(FamilyFiles({"plain_cpu": read_kernel(space)}))
    for folder in ("library", "kernel"):
        shutil.rmtree(tmp_path / folder)
    assert b"// found" in pickle.loads(parcel).unpack()["plain_cpu"].files().values()


def test_a_template_finds_the_headers_beside_rocms_libraries(tmp_path, monkeypatch):
    require_compiler("amd")
    (folder := tmp_path / "rocm/include/hip").mkdir(parents=True)
    (folder / "hip_runtime.h").write_text("#error this very header")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "rocm/lib"))
    source = start_source(
        altered(GPU_SPACE, tmp_path, ARGS, "#include <hip/hip_runtime.h>"), MI300X
    )
    with pytest.raises(CompileError, match="this very header"):
        build(source)


def test_a_template_finds_the_headers_of_cuda(tmp_path):
    require_compiler("nvidia")
    if not pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart"):
        pytest.skip("CUDA's headers are missing: pip install nvidia-cuda-runtime")
    uses = f"#include <cuda_fp16.h>\n{ARGS}\nstatic_assert(sizeof(__half2) == 4);"
    assert build(start_source(altered(GPU_SPACE, tmp_path, ARGS, uses), H100)).code


@pytest.mark.parametrize("device", [H100, MI300X], ids=lambda device: device.arch)
@pytest.mark.parametrize(
    ("line", "clash"),
    [
        ("template <int HEAD_DIM> void old();", "HEAD_DIM"),
        ("enum { NTHREADS = 4 };", "NTHREADS"),
        ("static_assert(NTHREADS == 1);", None),
    ],
)
def test_a_clashing_macro_is_named(tmp_path, device, line, clash):
    require_compiler(device.vendor)
    with pytest.raises(CompileError) as caught:
        build(start_source(altered(GPU_SPACE, tmp_path, ARGS, f"{ARGS}\n{line}"), device))
    said = str(caught.value)
    assert said.startswith(f"the tuner defines {clash} ") if clash else "defines" not in said


def test_a_trial_keeps_the_whole_log(tmp_path, results):
    errors = "".join(f"\nint n{n} = undeclared_{n};" for n in range(9))
    space = altered(CPU_SPACE, tmp_path, ARGS, f"{ARGS}\nconstexpr int TILE_Q = 4;{errors}")
    with pytest.warns(RuntimeWarning), pytest.raises(TunerError, match="nothing could be tuned"):
        tuner.tune(space=space, kernel=space.stem, shape=SMALL.as_shape(), device="cpu", trials=1)
    (trial,) = read_run(next(results.glob("runs/*"))).trials
    assert trial.reason.startswith("the tuner defines TILE_Q ")
    assert all(f"undeclared_{n}" in trial.output for n in range(9))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('include = ["nowhere"]', "'nowhere' is not a folder"),
        ("include = [3]", "list of folders"),
        ('flags = ["-Iheaders"]', "list folders as include"),
        ('flags = "-O3 -g"', "a string of its own"),
        ('lse = "false"', "true or false"),
        ("contiguous = 1", "true or false"),
    ],
)
def test_a_bad_value_is_named(tmp_path, line, message):
    with pytest.raises(UsageError, match=f"^plain_gpu.toml: .*{message}"):
        read_kernel(altered(GPU_SPACE, tmp_path, *keys(line)))


def compiled(space, arch, *flags):
    words = ["compile", "--space", space, "--arch", arch, "--shape", CHESS.as_shape(), *flags]
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.mark.parametrize("device", [H100, MI300X], ids=lambda device: device.arch)
def test_a_space_compiles_for_an_absent_card(tmp_path, device):
    require_compiler(device.vendor)
    space = altered(
        *(GPU_SPACE, tmp_path, "[32, 64, 128, 256]", "[64]", "[16, 32, 64, 128]", "[16, 32]"),
        *(ARGS, f'{ARGS}\nstatic_assert(NBATCH_FA > 16, "too few keys");'),
    )
    done = compiled(space, device.arch, "--json")
    good, bad = json.loads(done.stdout)["builds"]
    assert done.exit_code == 1 and "too few keys" in bad["log"]
    assert good["registers"] == build(start_source(space, device)).resources.registers > 0
    assert (good["spill_bytes"], good["shared_bytes"]) == (0, 4 * 32 * 64)
    done = compiled(space, device.arch, "--trials", 1)
    assert done.exit_code == 0 and str(good["registers"]) in done.stdout


@pytest.mark.parametrize("arch", ["hopper", "sm_10", "sm_990", "gfx999"])
def test_an_unknown_architecture_is_refused(arch):
    require_compiler("amd" if arch.startswith("gfx") else "nvidia")
    with pytest.raises(UsageError, match="architecture"):
        imagined_device(arch)


def test_an_imagined_card_has_the_limits_of_the_real_ones():
    for card in {card.arch: card for card in GPUS if not 0 < card.sm < 75}.values():
        require_compiler(card.vendor)
        imagined = imagined_device(card.arch)
        for fact in ("vendor", "matrix_units", "shared_bytes", "warp_size"):
            assert getattr(imagined, fact) == getattr(card, fact), card.arch
