import ctypes
import math
import random
import re
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.devices import A100, H100, H200, MI300X, RADEON_8060S, RTX_4090, T4
from tests.jobs import exports
from tests.jobs.exports import BRIDGE, INVALID_VALUE, NOT_SUPPORTED, OTHER_TARGET, random_sizes
from tests.jobs.lookups import CHESS, choice, entry, tune, tune_json, write
from tests.samples import random_case, random_config
from tests.toolchains import require_compiler
from tuner.backends import open_backend
from tuner.backends.arguments import Arguments, View
from tuner.backends.compiler import Source
from tuner.core.config import Config
from tuner.core.workload import parse_shape
from tuner.families import built_in
from tuner.jit.build import Builder
from tuner.jobs.export.source import as_exported
from tuner.operations.forward import AttentionArgs
from tuner.operations.inputs import TORCH_DTYPES
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, Tiers

EXAMPLE = Path(__file__).parents[2] / "examples" / "chess_attention.cpp"
DECODE = "batch=1,heads=8,kv_heads=2,q_len=1,kv_len=4096,head_dim=64,dtype=fp16"
POINTERS = (0x1000, 0x2000, 0x3000, 0x4000, 0x5001, 0x6000, 0)
STREAM = 0x77


def starting_entry(shape, kernel, device, **changes):
    problem = parse_shape(shape).problem
    start = built_in(kernel).starts(problem, problem.variant(), device)[0]
    return entry(problem, kernel, config={**start, **changes})


def export(folder, *files):
    tune("export", *files, "--format", "source", "--out", folder)
    return folder


def kernel_files(folder):
    return sorted(set(folder.glob("*.cu")) - {folder / "launch.cu"})


def random_entries(device):
    """One for each variant, so that it serves every size."""
    chooser = random.Random(device.name)
    for number, head_dim in enumerate(range(8, 257, 16)):
        family = built_in(("mma", "mma", "simt")[number % 3])
        kind = {"head_dim": head_dim, "v_head_dim": chooser.choice([head_dim, 64])}
        kind |= {"mask": chooser.choice(["none", "bias", "bool"])}
        kind |= {"softcap": chooser.choice([None, None, 30.0])}
        problem = random_sizes(chooser, kind | {"dtype": chooser.choice(list(TORCH_DTYPES))}, 8)
        if family.refusal(problem, device):
            problem = replace(problem, dtype="fp16")
        config = random_config(chooser, family, problem.variant(), device)
        for name, parameter in family.parameters.items():  # the space may list only some values
            other = Config(config, **{name: chooser.choice(parameter.legal)})
            config = config if family.config_refusal(problem.variant(), other, device) else other
        yield entry(problem, family.name, config=config)


class StandIn:
    """An export compiled for the host alone, on a runtime that only notes the launches."""

    def __init__(self, folder, devices, entries, *words):
        self.files = []
        for number, device in enumerate(devices):
            path = write(folder / f"{number}.json", device, *entries(device))
            self.files.append(LookupFile(path, read_lookup(path), number))
        self.out = out = export(folder / "out", *(file.path for file in self.files), *words)
        (folder / "hip").mkdir()
        for name in ("cuda_runtime_api.h", "hip/hip_runtime_api.h"):
            (folder / name).write_text(f'#include "{exports.STAND_IN}"\n')
        parts = (out / "launch.cu", *kernel_files(out), BRIDGE)
        (folder / "all.cpp").write_text("".join(f'#include "{part}"\n' for part in parts))
        flags = ["-D__HIP_PLATFORM_AMD__"] * (devices[0].vendor == "amd")
        words = (*flags, "-DWITH_LAUNCH", f"-I{folder}", f"-I{out}", folder / "all.cpp")
        self.bridge = exports.host_library(folder / "all.so", *words)
        self.machine = exports.Machine.in_dll(self.bridge.library, "machine")

    def become(self, device, max_threads=1024):
        machine = self.machine
        machine.index += 1
        machine.name, machine.arch = device.name.encode(), f"{device.arch}:xnack-".encode()
        for name in ("sm", "multiprocessors", "shared_bytes", "memory_bus_bits"):
            setattr(machine, name, getattr(device, name))
        machine.max_threads = max_threads

    def launch(self, problem, pointers=POINTERS, **options):
        self.machine.count = self.machine.borrowed_bytes = self.machine.frees = 0
        self.machine.launches = (exports.Noted(), exports.Noted())
        status = self.bridge.launch(problem, pointers, stream=STREAM, **options)
        return status, self.machine.launches[: self.machine.count]

    def addresses(self, family, problem, config, device):
        """Of the entry points in the one file that has this config's macros and target."""
        source = family.source(problem.variant(), as_exported(config), device)
        macros = "".join(f"#define {name} {value}\n" for name, value in source.defines)
        texts = (path.read_text() for path in kernel_files(self.out))
        [text] = (t for t in texts if macros in t and f"{family.name} for {device.arch}." in t)
        symbols = re.findall(r"#define (\w+) (attention_tuner_\w+)", text)
        library = self.bridge.library
        return {name: ctypes.cast(library[s], ctypes.c_void_p).value for name, s in symbols}


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("cuda"), [H100, RTX_4090, T4], random_entries)


@pytest.fixture(scope="module")
def hip(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("hip"), [RADEON_8060S, MI300X], random_entries)


def contiguous_arguments(problem):
    def strides(*sizes, order=(0, 1, 2, 3)):
        steps = {dim: math.prod(sizes[d] for d in order[order.index(dim) + 1 :]) for dim in order}
        return tuple(steps[dim] if sizes[dim] > 1 else 0 for dim in range(4))

    def rows(heads, length, dim):
        order = (0, 2, 1, 3) if problem.layout == "blhd" else (0, 1, 2, 3)
        return strides(problem.batch, heads, length, dim, order=order)[:3]

    steps = {
        "query": rows(problem.heads, problem.q_len, problem.head_dim),
        "key": rows(problem.kv_heads, problem.kv_len, problem.head_dim),
        "value": rows(problem.kv_heads, problem.kv_len, problem.v_head_dim),
        "output": rows(problem.heads, problem.q_len, problem.v_head_dim),
        "mask": (0, 0, 0, 0) if problem.mask == "none" else strides(*problem.mask_sizes),
    }
    views = {name: View((), found, 0) for name, found in steps.items()}
    return Arguments(AttentionArgs, problem, problem.head_dim**-0.5, views)


def assert_launches_as_python_does(stand_in, problem, tuned, device, addresses):
    family = built_in(tuned.kernel)
    status, launches = stand_in.launch(problem)
    if family.refusal(problem, device):
        assert (status, launches) == (NOT_SUPPORTED, [])
        return 0
    plan = family.plan(problem, problem.variant(), as_exported(tuned.config), device)
    place = f"kernels/export/plan.h differs from {family.name} on {problem} with {tuned.config}"
    assert (status, len(launches)) == (0, len(plan.launches)), place
    workspace = ctypes.addressof(stand_in.machine) if plan.workspace_bytes else 0
    args = struct.pack("7Q", *POINTERS[:6], workspace) + contiguous_arguments(problem).pack()[56:]
    for noted, launch in zip(launches, plan.launches, strict=True):
        integers = (*launch.integers, *[0] * (16 - len(launch.integers)))
        ours = (noted.function, tuple(noted.grid), noted.threads, noted.shared_bytes, noted.overlap)
        theirs = (launch.grid, launch.threads, launch.shared_bytes, launch.overlap)
        assert ours == (addresses[launch.entry], *theirs), place
        assert tuple(noted.integers) == integers, place
        assert (bytes(noted.args), noted.stream) == (args, STREAM), problem
        assert device.vendor == "amd" or noted.shared_bytes <= max(noted.allowed_bytes, 48 * 1024)
    assert stand_in.machine.borrowed_bytes == plan.workspace_bytes, place
    assert stand_in.machine.frees == bool(plan.workspace_bytes)
    assert stand_in.bridge.workspace_bytes(problem) == plan.workspace_bytes
    return len(launches)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["cuda", "hip"])
def test_launches_are_those_of_python_on_thousands_of_shapes(runtime, request):
    stand_in, chooser, counts = request.getfixturevalue(runtime), random.Random(0), []
    for file in stand_in.files:
        device = file.lookup.device
        stand_in.become(device)
        for tuned in file.lookup.entries:
            addresses = stand_in.addresses(
                built_in(tuned.kernel), tuned.problem, tuned.config, device
            )
            names = ("head_dim", "v_head_dim", "dtype", "mask", "softcap")
            kind = {name: getattr(tuned.problem, name) for name in names}
            for _ in range(60):
                reaches = (None, None, None, chooser.randrange(300), 2**40)
                windows = {f"window_{side}": chooser.choice(reaches) for side in ("left", "right")}
                problem = random_sizes(chooser, kind | windows, chooser.choice([7, 7, 12, 20]))
                counts.append(
                    assert_launches_as_python_does(stand_in, problem, tuned, device, addresses)
                )
    assert counts.count(1) > 1000 and counts.count(2) > 100 and 0 in counts


def test_the_entry_is_that_of_the_lookup_and_beyond_its_reach_the_closest(tmp_path):
    def entries(device):
        sizes = ((4, 64), (64, 128), (1024, 256))
        for batch, threads in sizes:
            config = {"nthreads": threads, "tile_q": 32 if device == H100 else 64}
            yield entry(CHESS.replace("batch=64", f"batch={batch}"), config=config)
        yield entry(CHESS.replace("batch=64", "batch=200"), "hopper")
        pytorch = {"config": {"backend": "cudnn"}, "own": choice(config={"nthreads": 256})}
        yield entry(f"{CHESS},causal=true", "torch", **pytorch)

    stand_in, chess = StandIn(tmp_path, [H100, H200], entries), parse_shape(CHESS).problem
    smaller = replace(H200, multiprocessors=114)

    def launched(problem):
        _, [noted] = stand_in.launch(problem)
        return noted.threads, noted.grid[0] // (problem.batch * 24)

    for device, tiles in ((H100, 2), (H200, 1), (smaller, 1)):
        stand_in.become(device)
        tiers = Tiers(stand_in.files, device)
        for batch in (1, 15, 16, 17, 200, 256, 257, 4096):
            matches = tiers.matches(problem := replace(chess, batch=batch))
            best = next(match.entry for match in matches if match.entry.kernel == "simt")
            assert launched(problem) == (best.config["nthreads"], tiles)
        assert launched(replace(chess, batch=100_000)) == (256, tiles)
        assert launched(replace(chess, batch=1, causal=True))[0] == 256
        assert launched(replace(chess, batch=4, window_left=3)) == (64, tiles)


def test_a_workload_gets_only_the_kernels_that_the_whole_export_would_launch(tmp_path):
    def entries(device):
        for batch, threads in ((4, 64), (64, 128), (1024, 256)):
            config = {"nthreads": threads, "tile_q": 32 if device == H100 else 64}
            yield entry(CHESS.replace("batch=64", f"batch={batch}"), config=config)
        yield entry(CHESS.replace("batch=64", "batch=100"), "hopper")
        yield entry(DECODE)

    shapes = [CHESS.replace("batch=64", f"batch={batch}") for batch in (100, 100_000)]
    words = [word for shape in shapes for word in ("--shape", shape)]
    stand_in = StandIn(tmp_path, [H100, H200], entries, *words)
    assert len(kernel_files(stand_in.out)) == 4
    for device, tiles in ((H100, 2), (H200, 1)):
        stand_in.become(device)
        for shape, threads in zip(shapes, (128, 256), strict=True):
            _, [noted] = stand_in.launch(problem := parse_shape(shape).problem)
            assert (noted.threads, noted.grid[0]) == (threads, tiles * problem.batch * 24)

    command = ("export", tmp_path / "0.json", "--format", "source", "--out", stand_in.out)
    unserved = ("--shape", CHESS.replace("fp16", "bf16"))
    assert "nothing serves 1 of the 3 problems" in tune(*command, *words, *unserved).stderr
    assert "no entry serves any" in tune(*command, *unserved, status=2).stderr


def test_a_call_that_cannot_run_is_refused_and_launches_nothing(cuda):
    cuda.become(H100)
    entries = cuda.files[0].lookup.entries
    problem = next(e.problem for e in entries if e.problem.mask == "bias")
    assert cuda.launch(problem)[0] == 0
    for changes in ({"batch": 0}, {"kv_heads": 1021}, {"head_dim": 20}, {"scale": -1.0}):
        assert cuda.launch(problem, **changes) == (INVALID_VALUE, []), changes
    for position, address in ((0, 0), (1, 0x2008), (3, 0), (4, 0), (6, 0x7004)):
        pointers = (*POINTERS[:position], address, *POINTERS[position + 1 :])
        assert cuda.launch(problem, pointers) == (INVALID_VALUE, []), position
    assert cuda.launch(problem, mask_shape="bh") == (INVALID_VALUE, [])
    assert cuda.launch(replace(problem, mask="none")) == (NOT_SUPPORTED, [])
    cuda.become(A100)
    assert cuda.launch(problem) == (NOT_SUPPORTED, [])
    cuda.become(H100, max_threads=1)
    assert cuda.launch(problem) == (OTHER_TARGET, [])


def test_a_callers_workspace_is_used_and_none_is_allocated(cuda):
    cuda.become(H100)
    steps = (
        replace(e.problem, batch=1, q_len=1, kv_len=9999, causal=False)
        for e in cuda.files[0].lookup.entries
    )
    problem = next(step for step in steps if cuda.bridge.workspace_bytes(step))
    _, launches = cuda.launch(problem, (*POINTERS[:6], 0x7000))
    assert [struct.unpack_from("Q", noted.args, 48) for noted in launches] == [(0x7000,)] * 2
    assert cuda.machine.borrowed_bytes == cuda.machine.frees == 0


def test_a_file_with_nothing_portable_says_how_to_tune_for_export(tmp_path):
    lookup = write(tmp_path / "h100.json", H100, entry(CHESS, "hopper"))
    result = tune("export", lookup, "--format", "source", "--out", tmp_path / "out", status=2)
    assert "hopper" in result.stderr and "--kernel mma --kernel simt" in result.stderr
    assert not (tmp_path / "out").exists()

    write(lookup, H100, entry(CHESS, "hopper"), entry(DECODE))
    done = tune_json("export", lookup, "--format", "source", "--out", tmp_path / "out")
    assert (done["entries"], done["kernels"]) == (1, 1)
    assert [omission["problem"] for omission in done["omitted"]] == [CHESS]


def test_exporting_again_removes_old_kernels_and_keeps_the_users_files(tmp_path):
    lookup, out = write(tmp_path / "a.json", H100, entry(CHESS), entry(DECODE)), tmp_path / "out"
    assert len(kernel_files(export(out, lookup))) == 2
    (out / "engine.cu").write_text("int main() {}")
    export(out, write(lookup, H100, entry(CHESS)))
    assert [path.name for path in kernel_files(out)] == ["engine.cu", "simt_0.cu"]
    assert (
        "is a file" in tune("export", lookup, "--format=source", "--out", lookup, status=2).stderr
    )


@pytest.fixture(scope="module")
def two_vendors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    for device in (H100, RADEON_8060S):
        entries = starting_entry(CHESS, "mma", device), starting_entry(DECODE, "simt", device)
        write(folder / f"{device.vendor}.json", device, *entries)
    return export(folder / "out", folder)


@pytest.mark.slow
def test_nvcc_builds_the_example(two_vendors, tmp_path):
    sources = [*two_vendors.glob("*.cu"), EXAMPLE]
    flags = ("-arch=sm_90", "--no-compress", f"-I{two_vendors}")
    objects = exports.nvcc_objects(sources, tmp_path, *flags)
    exports.nvcc("-arch=sm_90", *objects, "-o", tmp_path / "chess")
    program = (tmp_path / "chess").read_bytes()
    assert b"mma.sync" in program and b"fma.rn.f32" in program  # its PTX has more than stubs


def test_hiprtc_compiles_the_kernels_for_gfx1151(two_vendors):
    require_compiler("amd")
    files = [path for path in kernel_files(two_vendors) if "for gfx1151" in path.read_text()]
    with Builder() as builder:
        futures = [builder.submit(Source(path, (), "amd", "gfx1151")) for path in files]
        binaries = [future.result() for future in futures]
    assert len(binaries) == 2
    for path, binary in zip(files, binaries, strict=True):
        assert f"attention_tuner_{path.stem}_attention.kd".encode() in binary.code
        assert binary.resources.registers > 32  # a stub has none


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Several kernels of both families, as objects for this machine's GPU."""
    folder, device = tmp_path_factory.mktemp("gpu"), open_backend("cuda").device
    if device.vendor != "nvidia":
        pytest.skip("this test builds with nvcc")
    best = "simt" if device.matrix_units == "none" else "mma"
    entries = [
        starting_entry(CHESS, best, device),
        starting_entry(DECODE, best, device, split_fill=2),
        starting_entry("batch=2,heads=4,q_len=512,head_dim=256,mask=bool,causal=1", best, device),
        starting_entry(f"{DECODE.replace('fp16', 'fp32')},softcap=8", "simt", device, split_fill=2),
    ]
    out = export(folder / "out", write(folder / "gpu.json", device, *entries))
    flags = (f"-arch={device.arch}", f"-I{out}", "-DWITH_LAUNCH", "-O2")
    sources = [BRIDGE, EXAMPLE, *out.glob("*.cu")]
    bridge, example, *objects = exports.nvcc_objects(sources, folder, *flags)
    return entries, bridge, example, [flags[0], *objects]


@pytest.mark.gpu
def test_the_example_matches_the_reference_at_any_batch_size(on_gpu, tmp_path):
    _, _, example, objects = on_gpu
    exports.nvcc(*objects, example, "-o", tmp_path / "chess")
    assert exports.run(tmp_path / "chess", 1, 3, 64, 300).count("passed") == 4


@pytest.mark.gpu
def test_every_exported_kernel_matches_the_reference(on_gpu, tmp_path):
    entries, bridge, _, objects = on_gpu
    exports.nvcc(*objects, bridge, "-shared", "-o", tmp_path / "bridge.so")
    library, chooser, splits = exports.Bridge(tmp_path / "bridge.so"), random.Random(0), 0
    for tuned in entries * 12:
        case = random_case(chooser, tuned.problem.variant(), "cuda")
        inputs, problem = case.inputs, case.inputs.problem
        output = torch.full_like(inputs.query, math.nan)
        lse = torch.full(output.shape[:3], math.nan, device="cuda")
        tensors = (*inputs.tensors[:3], output, inputs.mask, lse, None)
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = torch.cuda.current_stream().cuda_stream
        assert library.launch(problem, pointers, inputs.scale, stream) == 0
        for expected, result in zip(case.reference.values(), (output, lse), strict=True):
            assert expected.error(result) <= expected.tolerance, problem
        splits += library.workspace_bytes(problem) > 0
    assert splits > 4
