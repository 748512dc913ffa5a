"""The cpu family on every instruction set. test_contract.py has what all families share."""

import ctypes
import functools
import math
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.devices import H100
from tuner.backends import cxx, open_backend
from tuner.backends.compiler import Binary, Resources
from tuner.backends.cpu import CpuBackend
from tuner.core.config import Config
from tuner.core.problem import Problem, Variant
from tuner.families.cpu import FAMILY
from tuner.jit.build import build
from tuner.jit.cases import Case, awkward_cases, real_cases
from tuner.jit.check import check, check_fully
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import Inputs, random_inputs

HOST = open_backend("cpu").device
X86 = ("sse2", "avx2", "avx512", "avx512_bf16")
RUNNABLE = X86[: X86.index(HOST.arch) + 1] if HOST.arch in X86 else (HOST.arch,)

FP16 = Variant("fp16", 24, 40, "bool", softcap=False)
BF16 = Variant("bf16", 40, 24, "bias_fp32", softcap=True)
FP32 = Variant("fp32", 64, 64, "none", softcap=False)


def name_of(value):
    return value.dtype if isinstance(value, Variant) else None


def problem_of(variant, batch, heads, q_len, **fields):
    fields |= {"v_head_dim": variant.v_head_dim, "dtype": variant.dtype}
    fields |= {"mask": variant.mask.removesuffix("_fp32"), "softcap": 9.0 * variant.softcap or None}
    return Problem(batch, heads, q_len, variant.head_dim, **fields)


def inputs_of(variant, *sizes, **fields):
    return random_inputs(problem_of(variant, *sizes, **fields), "cpu", fp32_bias=variant is BF16)


def start(variant, device, **values):
    return Config(FAMILY.starts(problem_of(variant, 1, 1, 64), variant, device)[0], **values)


@functools.cache
def kernel_for(variant, arch=HOST.arch, **values):
    if arch not in RUNNABLE:
        pytest.skip(f"this CPU cannot run {arch}")
    backend = CpuBackend(threads=8)
    device = backend.device = replace(backend.device, arch=arch)
    config = start(variant, device, **values)
    assert FAMILY.config_refusal(variant, config, device) is None
    return Kernel(backend, FAMILY, variant, config, build(FAMILY.source(variant, config, device)))


class Program(CpuBackend):
    """A back end that builds cpu_program.cpp and runs it once for each launch."""

    def __init__(self, folder, arch, compiler, runner=()):
        super().__init__(threads=3)
        self.device = replace(self.device, arch=arch)
        self.path, self.compiler, self.runner = folder / "program", compiler, runner

    def kernel(self, variant, **values):
        config = start(variant, self.device, **values)
        assert FAMILY.config_refusal(variant, config, self.device) is None
        flags = cxx.flags(FAMILY.source(variant, config, self.device))
        source = Path(__file__).with_name("cpu_program.cpp")
        warnings = ("-Wall", "-Wextra", "-Werror")
        subprocess.run([*self.compiler, *flags, *warnings, source, "-o", self.path], check=True)
        return Kernel(self, FAMILY, variant, config, Binary(self.path.read_bytes(), Resources()))

    def load(self, code):
        return None

    def prepare(self, module, plan, arguments):
        header = arguments.pack() + struct.pack("i", plan.launches[0].threads)
        sizes = [reached_bytes(view) for view in arguments.views.values()]

        def launch(_stream, *tensors):
            *read, output, lse, _workspace = (0 if t is None else t.data_ptr() for t in tensors)
            pairs = zip((*read, output, lse), sizes[:-1], strict=True)
            buffers = [ctypes.string_at(at, size) if at else b"" for at, size in pairs]
            request = header + b"".join(struct.pack("q", len(b)) + b for b in buffers)
            answer = subprocess.check_output([*self.runner, self.path], input=request)
            ctypes.memmove(output, answer, sizes[4])
            ctypes.memmove(lse, answer[sizes[4] :], len(buffers[5]))

        return launch


def reached_bytes(view):
    """From a tensor's first element to the end of its last."""
    if view is None:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
    return (last + 1) * view.element_bytes


def require_programs(*names, packages):
    if not all(map(shutil.which, names)):
        pytest.skip(f"needs {' and '.join(names)}: apt install {packages}")


def assert_passes(kernel, *inputs):
    cases = [Case(str(each.problem), each) for each in inputs]
    verdict = check(kernel, cases or awkward_cases(kernel.variant, torch.device("cpu")))
    assert verdict.fault is None


def assert_rounds_to_nearest_even(kernel):
    """Each row takes the mean of two values: a finite one, and itself or the next one up."""
    variant = kernel.variant
    inputs = inputs_of(variant, 2**17 // variant.v_head_dim + 1, 1, 1, kv_len=2)
    codes = torch.arange(inputs.value.numel() // 2).view(-1, 1, 1, variant.v_head_dim)
    value = torch.cat([codes // 2, (codes + 1) // 2], 2).short().view(inputs.value.dtype)
    # fp32 holds the sum of two such values, and never as a subnormal.
    value = value.where((value.abs() > 1e-30) & (value.abs().float() < 1e38), 0)
    query, mask = torch.zeros_like(inputs.query), torch.ones_like(inputs.mask)
    output, _ = kernel(Inputs(inputs.problem, query, inputs.key, value, mask, 1.0))
    assert torch.equal(output, value.float().mean(2, keepdim=True).to(value.dtype))


@pytest.mark.slow
@pytest.mark.hardware
@pytest.mark.parametrize("arch", X86)
@pytest.mark.parametrize("variant", [FP16, BF16], ids=name_of)
def test_every_x86_instruction_set(variant, arch):
    kernel = kernel_for(variant, arch)
    assert check_fully(kernel, problem_of(variant, 1, 1, 8)).fault is None
    assert_rounds_to_nearest_even(kernel)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [FP16, BF16], ids=name_of)
def test_neon_under_an_emulator(variant, tmp_path):
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    require_programs(compiler, emulator, packages="g++-aarch64-linux-gnu qemu-user")
    kernel = Program(tmp_path, "neon", [compiler, "-static"], [emulator]).kernel(variant)
    assert_passes(kernel)
    assert_rounds_to_nearest_even(kernel)


def test_clang_builds_it_and_nothing_past_a_tensor_is_read(tmp_path):
    require_programs("clang++", packages="clang libomp-dev")
    probe = ["clang++", "-fopenmp", "-shared", "-xc++", "/dev/null", "-o", tmp_path / "empty.so"]
    if subprocess.run(probe, check=False).returncode:
        pytest.skip("clang++ lacks OpenMP: apt install libomp-dev")
    kernel = Program(tmp_path, HOST.arch, ["clang++"]).kernel(BF16)
    assert_passes(kernel)


def test_the_largest_tile_runs_on_a_stack_of_64_kibibytes(tmp_path):
    runner = ["prlimit", f"--stack={2**16}", "env", "OMP_STACKSIZE=64K"]
    variant = Variant("fp32", 256, 256, "bias", softcap=False)
    kernel = Program(tmp_path, HOST.arch, ["c++"], runner).kernel(variant, nbatch_fa=128)
    assert FAMILY.config_refusal(variant, Config(kernel.config, nbatch_fa=144), HOST)
    decoding = inputs_of(variant, 1, 4, 1, kv_heads=1, kv_len=700)
    assert_passes(kernel, inputs_of(variant, 1, 2, 150), decoding)


@pytest.mark.parametrize(
    "values",
    [
        {"tile_q": 16, "nbatch_fa": 16, "tiles": 8, "q_vectors": 1},
        {"tile_q": 496, "nbatch_fa": 496, "tiles": 2, "q_vectors": 5},
    ],
    ids=["smallest", "largest"],
)
def test_the_ends_of_the_legal_ranges(values):
    assert check_fully(kernel_for(BF16, **values), problem_of(BF16, 1, 1, 8)).fault is None


def test_every_parameter_changes_the_code_or_the_launch():
    base, problem = kernel_for(FP32), problem_of(FP32, 1, 1, 64)
    for name, value in {"tile_q": 64, "nbatch_fa": 32, "tiles": 2, "q_vectors": 1}.items():
        assert kernel_for(FP32, **{name: value}).binary.code != base.binary.code, name
    alone = kernel_for(FP32, nthreads=1)
    assert alone.binary.code == base.binary.code
    assert [k.plan(problem).launches[0].threads for k in (alone, base)] == [1, 8]


@pytest.mark.hardware
def test_dot_bf16_changes_the_code():
    dotted, widened = kernel_for(BF16, "avx512_bf16"), kernel_for(BF16, "avx512")
    assert dotted.config == Config(widened.config, dot_bf16=True)
    assert dotted.binary.code != widened.binary.code


def test_fp32_keeps_its_precision_over_long_rows():
    inputs = inputs_of(FP32, 1, 1, 256, kv_len=2048)
    assert check(kernel_for(FP32), real_cases(inputs)).fault is None


def test_fp32_keeps_its_precision_over_wide_heads():
    wide = replace(FP32, head_dim=248)
    problem = problem_of(wide, 1, 4, 3, kv_heads=1, kv_len=5)
    cases = [case for n in range(30) for case in real_cases(random_inputs(problem, "cpu", n))]
    verdict = check(kernel_for(wide), cases)
    assert verdict.fault is None and verdict.error < 0.6 * verdict.tolerance


@pytest.mark.parametrize("nthreads", [1, 3, 8])
@pytest.mark.parametrize(("heads", "q_len"), [(1, 1), (7, 1), (1, 2)])
def test_threads_share_out_the_keys_of_a_decoding_step(nthreads, heads, q_len):
    inputs = inputs_of(FP16, 1, heads, q_len, kv_heads=1, kv_len=1100)
    inputs.mask[..., 200:900] = False  # some threads see no key
    assert_passes(kernel_for(FP16, nthreads=nthreads), inputs)


def test_the_thread_count_does_not_change_a_tile():
    inputs = inputs_of(FP32, 3, 4, 300, causal=True)
    assert torch.equal(kernel_for(FP32)(inputs)[0], kernel_for(FP32, nthreads=1)(inputs)[0])


@pytest.mark.parametrize("variant", [FP16, BF16], ids=name_of)
@pytest.mark.parametrize("q_len", [1, 50])
def test_keys_that_a_padding_mask_hides_are_skipped(variant, q_len):
    inputs = inputs_of(variant, 1, 2, q_len, kv_len=900, mask_shape="b11k")
    padding = torch.ones(900, dtype=torch.bool)
    padding[101:300] = padding[600:777] = False
    inputs.mask[..., padding] = False if variant.mask == "bool" else -math.inf
    expected, _ = kernel_for(variant)(inputs)
    inputs.value[:, :, padding] = math.nan  # 0 * NaN is NaN, so any use would show
    assert torch.equal(kernel_for(variant)(inputs)[0], expected)


@pytest.mark.parametrize("variant", [FP16, BF16, FP32], ids=name_of)
@pytest.mark.parametrize("q_len", [2, 50])
def test_nan_in_a_query_reaches_its_row_and_no_other(variant, q_len):
    inputs = inputs_of(variant, 1, 1, q_len, kv_len=300)
    inputs.query[0, 0, 1, 3] = math.nan
    output, _ = kernel_for(variant)(inputs)
    assert torch.equal(output[0, 0].isnan().T, (torch.arange(q_len) == 1).expand_as(output[0, 0].T))


@pytest.mark.parametrize("arch", [*X86, "neon"])
@pytest.mark.parametrize("threads", [1, 6, 192])
@pytest.mark.parametrize("q_len", [1, 512])
def test_the_starts_lie_in_the_space_and_use_every_thread(arch, threads, q_len):
    device = replace(HOST, arch=arch, multiprocessors=threads)
    problem = Problem(1, 8, q_len, 256, dtype="bf16")
    variant = problem.variant()
    starts = FAMILY.starts(problem, variant, device)
    assert starts and set(starts) <= set(FAMILY.configs(problem, variant, device))
    assert {FAMILY.plan(problem, variant, s, device).launches[0].threads for s in starts} == {
        threads
    }


@pytest.mark.parametrize(
    ("variant", "arch", "values", "reason"),
    [
        (FP16, "avx512_bf16", {"dot_bf16": True}, "needs bf16 inputs"),
        (BF16, "avx512", {"dot_bf16": True}, "AVX512-BF16"),
        (FP32, "avx2", {"q_vectors": 4}, "21 vector registers"),
        (FP32, "avx512", {"tile_q": 16}, "more than tile_q"),
    ],
    ids=name_of,
)
def test_configs_that_do_not_fit(variant, arch, values, reason):
    assert reason in FAMILY.config_refusal(
        variant, FAMILY.complete(values), replace(HOST, arch=arch)
    )


def test_it_refuses_gpus_and_wide_heads():
    assert "CPU" in FAMILY.refusal(Problem(1, 1, 1, 64), H100)
    assert "584 is above 576" in FAMILY.refusal(Problem(1, 1, 1, 584, v_head_dim=8), HOST)
    assert "520 is above 512" in FAMILY.refusal(Problem(1, 1, 1, 520), HOST)
