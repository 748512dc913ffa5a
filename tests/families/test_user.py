"""Users' kernels, through the examples and altered copies of them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tuner
from tests.devices import H100, MI300X, RADEON_8060S, T4
from tests.toolchains import require_compiler
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.problem import Problem
from tuner.core.workload import Row
from tuner.families.stand_ins import stand_in
from tuner.families.user import read_kernel
from tuner.jit.build import build
from tuner.jit.cases import awkward_problems
from tuner.jit.check import check_fully, passed_before
from tuner.jit.kernel import Kernel
from tuner.jobs.tune.user_kernels import checked_user_kernels
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run

pytestmark = pytest.mark.alone

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU_SPACE, GPU_SPACE = (
    EXAMPLES / "cpu_kernel/plain_cpu.toml",
    EXAMPLES / "gpu_kernel/plain_gpu.toml",
)
CHESS = Problem(2, 4, 64, 32, mask="bias")
SMALL = Problem(1, 2, 64, 8, dtype="fp32")

# A new process, as an application is. It prints what served the call before and after `use`.
APPLICATION = """
import json, pathlib, sys, warnings, torch, tuner, tuner.store.tiers
tuner.store.tiers.shipped = lambda _: pathlib.Path("/nowhere")  # its files may serve the call
space, device, dtype = sys.argv[1], sys.argv[2], getattr(torch, sys.argv[3])
q, k, v = torch.randn(3, 2, 4, 64, 32, device=device, dtype=dtype)
bias = torch.randn(2, 4, 64, 64, device=device, dtype=dtype)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    before = tuner.explain(q, k, v, bias, return_lse=True)
tuner.use(space)
after = tuner.explain(q, k, v, bias, kernel="own")
expected = torch.softmax(q.double() @ k.double().mT / 32**0.5 + bias, -1) @ v.double()
error = (tuner.attention(q, k, v, bias, kernel="own") - expected).abs().max().item()
refused = tuner.explain(q, k, v, bias > 0, kernel=after.kernel)
warned = " ".join(str(warning.message) for warning in caught)
print(json.dumps([vars(before), warned, vars(after), error, vars(refused)]))
"""


def altered(example, folder, *replacements):
    shutil.copytree(example.parent, folder / "kernel", dirs_exist_ok=True)
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        (path,) = [p for p in (folder / "kernel").glob("*.*") if old in p.read_text()]
        path.write_text(path.read_text().replace(old, new))
    return folder / "kernel" / example.name


def cpu_kernel(space):
    family, backend = read_kernel(space), open_backend("cpu")
    config = family.starts(SMALL, SMALL.variant(), backend.device)[0]
    binary = build(family.source(SMALL.variant(), config, backend.device))
    return Kernel(backend, family, SMALL.variant(), config, binary)


@pytest.mark.parametrize(
    ("space", "device", "dtype", "limit"),
    [
        (CPU_SPACE, "cpu", "fp32", 3e-6),
        pytest.param(GPU_SPACE, "cuda:0", "fp16", 2e-3, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_an_example_is_tuned_and_then_served(space, device, dtype, limit):
    name, shape = space.stem, replace(CHESS, dtype=dtype).as_shape()
    result = tuner.tune(quick=True, space=space, kernel=name, shape=shape, device=device, trials=3)
    trials = read_run(result.run).trials
    assert [(t.kernel, t.status) for t in trials] == [(name, "ok")] * 3
    assert all(t.compared > 0 and t.error <= t.tolerance for t in trials)
    assert name in (result.run / "report.md").read_text()
    (entry,) = read_lookup(result.lookup).entries
    ours = entry.own or entry
    assert (ours.kernel, ours.source_hash) == (name, read_kernel(space).source_hash)

    torch_dtype = {"fp32": "float32", "fp16": "float16"}[dtype]
    printed = subprocess.check_output(
        [sys.executable, "-c", APPLICATION, space, device, torch_dtype]
    )
    before, warned, after, error, refused = json.loads(printed)
    assert before["kernel"] != name
    assert "tuner.use" in warned and "tuner.use" in before["reason"]
    assert (after["kernel"], after["config"], after["source"]) == (name, ours.config, "exact")
    assert error < limit
    assert (refused["kernel"], refused["source"]) == ("torch", "unsupported")
    assert "mask != 'bool'" in refused["reason"]


@pytest.mark.slow
def test_a_run_in_which_no_config_passes_fails_and_writes_no_entry(tmp_path, results):
    space = altered(CPU_SPACE, tmp_path, 'entry = "attention"', 'entry = "absent"')
    shape = "batch=1,heads=2,q_len=64,head_dim=8,dtype=fp32"
    with pytest.warns(RuntimeWarning), pytest.raises(TunerError, match="nothing could be tuned"):
        tuner.tune(quick=True, space=space, kernel="plain_cpu", shape=shape, device="cpu", trials=1)
    assert not list(results.glob("*.json"))
    (report,) = results.glob("runs/*/report.md")
    assert "no config of ours passed the check" in report.read_text("utf-8")
    assert "has the name in `entry`" in (report.parent / "trials.csv").read_text()

    tuner.tune(quick=True, shape=shape, device="cpu", trials=1)  # an entry is no excuse
    with pytest.warns(RuntimeWarning), pytest.raises(TunerError, match="nothing could be tuned"):
        tuner.tune(quick=True, space=space, kernel="plain_cpu", shape=shape, device="cpu", trials=1)


def test_it_competes_with_the_built_in_family_and_a_wrong_config_loses(tmp_path):
    wrong_at_16 = "std::exp(previous - maximum) * (NBATCH_FA == 16 ? 2 : 1)"
    space = altered(
        *(CPU_SPACE, tmp_path, "std::exp(previous - maximum)", wrong_at_16),
        *("[start]", "[[start]]\ntile_q = 64\nnbatch_fa = 16\n\n[[start]]"),
    )
    result = tuner.tune(quick=True, space=space, shape=SMALL.as_shape(), device="cpu", trials=3)
    run = read_run(result.run)
    assert sorted((t.kernel, t.config["nbatch_fa"], t.status) for t in run.trials) == [
        ("cpu", 64, "ok"),
        ("plain_cpu", 16, "wrong"),
        ("plain_cpu", 64, "ok"),
    ]
    (final,) = run.finals
    assert final.at(final.own).status == "ok"


@pytest.mark.parametrize("device", [T4, H100, MI300X, RADEON_8060S], ids=lambda d: d.arch)
def test_the_gpu_example_compiles(device):
    require_compiler(device.vendor)
    family, variant = read_kernel(GPU_SPACE), CHESS.variant()
    (config,) = family.starts(CHESS, variant, device)
    resources = build(family.source(variant, config, device)).resources
    assert resources.registers > 32
    assert resources.spill_bytes == 0


def test_the_launch_follows_the_expressions_and_the_padded_head():
    family, problem = read_kernel(GPU_SPACE), Problem(3, 5, 130, 20)
    config = Config(nthreads=64, nbatch_fa=32)
    (launch,) = family.plan(problem, problem.variant(), config, H100).launches
    assert (launch.grid, launch.threads, launch.shared_bytes) == ((3, 5, 3), 64, 4 * 32 * 48)


def test_a_config_declines_what_its_launch_or_constraints_cannot_take():
    family, wide = read_kernel(GPU_SPACE), Problem(1, 1, 64, 64)
    small_card, config = replace(T4, shared_bytes=48 * 1024), Config(nthreads=128, nbatch_fa=128)
    assert family.size_refusal(wide, config, H100) is None
    assert "65536 bytes of shared memory" in family.size_refusal(wide, config, small_card)
    assert config not in list(family.configs(wide, wide.variant(), small_card))
    assert "grid" in family.size_refusal(replace(wide, batch=70_000), config, H100)
    assert "nbatch_fa <= nthreads" in family.size_refusal(wide, Config(config, nthreads=32), H100)


@pytest.mark.parametrize(
    ("rules", "tuned_for"),
    [
        (["q_len % 64 == 0", "kv_len % 64 == 0", "heads == kv_heads", "not causal"], {}),
        (["q_len == kv_len", "causal", "window_left == None"], {"causal": True}),
        (["q_len == kv_len and q_len % 128 == 0"], {"q_len": 2**15, "kv_len": 2**15}),
        (["q_len == 1", "kv_len >= 2048"], {"batch": 512, "q_len": 1, "kv_len": 2**20}),
        (
            ["batch == 1", "heads == 24", "kv_heads == 24", "q_len == 64", "kv_len == 64"],
            {"batch": 1, "heads": 24, "kv_heads": 24},
        ),
        (["q_len == kv_len == 197"], {"batch": 4096, "q_len": 197, "kv_len": 197}),
        (["heads // kv_heads == 4"], {"heads": 64, "kv_heads": 16}),
        (["window_left < 100"], {"window_left": 31}),
    ],
    ids=str,
)
def test_a_choosy_kernel_gets_several_stand_ins(tmp_path, rules, tuned_for):
    served = replace(CHESS, **tuned_for)
    family = read_kernel(altered(GPU_SPACE, tmp_path, '"not softcap"', json.dumps(rules)[1:-1]))
    config, problems = Config(nthreads=64, nbatch_fa=32), awkward_problems(CHESS.variant())

    def is_served(problem):
        return family.resolve(config, problem, H100) == config

    found = [other for p in problems if (other := stand_in(p, served, is_served))]
    assert len(found) >= 6
    assert all(family.refusal(p, H100) is None and p.variant() == CHESS.variant() for p in found)


def test_a_kernel_is_checked_on_what_it_serves_and_only_on_that(tmp_path):
    whole_blocks = ("std::min(NBATCH_FA, end - first)", "NBATCH_FA")
    assert (
        "ragged"
        in check_fully(cpu_kernel(altered(CPU_SPACE, tmp_path, *whole_blocks)), SMALL).fault
    )

    rules = '"kv_len % 64 == 0", "not causal", "window_left == window_right == None"'
    honest = (*whole_blocks, '"not softcap"', rules)
    assert check_fully(cpu_kernel(altered(CPU_SPACE, tmp_path, *honest)), SMALL).fault is None
    # The pass belongs to those promises, not to the binary alone.
    assert not passed_before(cpu_kernel(altered(CPU_SPACE, tmp_path, *whole_blocks)))

    # Of the awkward problems as they stand it serves only one, with a single block of keys.
    no_rescale = (*honest, "std::exp(previous - maximum)", "1")
    assert (
        "tolerance"
        in check_fully(cpu_kernel(altered(CPU_SPACE, tmp_path, *no_rescale)), SMALL).fault
    )


def test_a_kernel_that_serves_nothing_small_does_not_pass(tmp_path):
    kernel = cpu_kernel(altered(CPU_SPACE, tmp_path, '"not softcap"', '"q_len * kv_len > 2 ** 40"'))
    assert "too few small problems" in check_fully(kernel, SMALL).fault


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[kernel]", "[kernal]", "did you mean 'kernel'"),
        ("[kernel]", "[command]\n[kernel]", "both"),
        ("shared_bytes =", "shared_byte =", "did you mean 'shared_bytes'"),
        ('entry = "attention"', "", "lacks entry"),
        ('entry = "attention"', 'entry = "my kernel"', "extern"),
        ('source = "attention.cu"', 'source = "missing.cu"', "'missing.cu' is not a file"),
        ('source = "attention.cu"', "source = 3", "not a file"),
        ('block = "nthreads"', "", "lacks block"),
        ('block = "nthreads"', 'block = "nthread"', "did you mean 'nthreads'"),
        ('block = "nthreads"', 'block = ["nthreads", 2]', "one expression"),
        ('block = "nthreads"', 'threads = "nthreads"', "a CPU kernel has threads"),
        ('"heads", "batch"]', '"heads", "batch", 1]', "up to three"),
        ("1) // nthreads", "1) / nthreads", "whole numbers"),
        ('"not softcap"', '"nthreads > 1"', "unknown name 'nthreads'"),
        ('"not softcap"', "\"open('x')\"", "only arithmetic"),
        ("[kernel]", '[kernel]\nname = "mma"', "is taken"),
        ("[kernel]", '[kernel]\nname = "a b"', "cannot be a kernel's name"),
        ("[parameters]", "[parameters]\nNTHREADS = [1]", "redefine the macro"),
        ("nbatch_fa <= nthreads", "nbatch_fa > 999", "'nbatch_fa > 999' leaves no config"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(tmp_path, results, old, new, message):
    space = altered(GPU_SPACE, tmp_path, old, new)
    with pytest.raises(UsageError, match=f"^plain_gpu.toml: .*{message}"):
        tuner.tune(space=space)
    with pytest.raises(UsageError, match=message):
        tuner.use(space)
    assert not results.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nbatch_fa <= nthreads", "nbatch_fa > q_len * 4", "q_len \\* 4' leaves no config"),
        ("4 * nbatch_fa", "4000 * nbatch_fa", "no config fits.*shared memory"),
        ('"heads", "batch"]', '"heads", "batch // (q_len - 64)"]', "by zero"),
        ('block = "nthreads"', 'block = "dtype"', "not a count"),
        ("== 'fp16'", "== 'bf16'", "it serves only dtype == 'bf16'"),
    ],
)
def test_a_mistake_that_shows_only_on_a_problem_is_named_too(tmp_path, old, new, message):
    family = read_kernel(altered(GPU_SPACE, tmp_path, old, new))
    with pytest.raises(UsageError, match=f"^plain_gpu.toml: .*{message}"):
        checked_user_kernels({family.name: family}, [Row(CHESS)], H100, pytest.fail)


def test_the_runtime_passes_over_sizes_that_a_config_declines(tmp_path):
    space = altered(CPU_SPACE, tmp_path, "tile_q * nbatch_fa >= 256", "kv_len % nbatch_fa == 0")
    tuner.use(space)
    try:
        served = [
            tuner.explain(*torch.randn(3, 1, 2, length, 8), kernel="plain_cpu")
            for length in (128, 48, 50)
        ]
    finally:
        sys.modules["tuner.runtime.catalog"]._kernels.clear()
    assert [choice.config.get("nbatch_fa") for choice in served] == [64, 16, None]
    assert f"--space {space} --kernel plain_cpu " in served[0].reason


def test_a_value_under_the_home_is_in_no_file_and_is_still_served(tmp_path, monkeypatch, results):
    monkeypatch.setenv("HOME", str(tmp_path))
    space = altered(CPU_SPACE, tmp_path, "[start]", f"table = ['\"{tmp_path}/t.bin\"']\n[start]")
    flags = {"space": space, "kernel": space.stem, "shape": SMALL.as_shape(), "device": "cpu"}
    for resume in (False, True):
        result = tuner.tune(quick=True, trials=1, resume=resume, **flags)
    files = [path for path in results.rglob("*") if path.is_file()]
    assert [path.name for path in files if str(tmp_path) in path.read_text()] == []
    (entry,), family = read_lookup(result.lookup).entries, read_kernel(space)
    config = family.complete(entry.choices[-1].config)
    assert (config["table"], family.value_refusal(config)) == (f'"{tmp_path}/t.bin"', None)
