#!/usr/bin/env python3
"""Runs a sample of each GPU family's configs under compute-sanitizer's memcheck and racecheck.

Both passes are run, on dense and ragged batches. It needs an NVIDIA GPU and the CUDA toolkit, and
exits with 1 if a tool finds a fault or a result is wrong.
"""

import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for tests.samples

from tests.samples import random_config, random_variant
from tuner.backends import open_backend
from tuner.backends.compiler import Source
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.dtypes import DTYPES
from tuner.core.problem import Problem, Variant
from tuner.families import built_in
from tuner.families.family import Family
from tuner.families.warpgroups import WarpgroupFamily
from tuner.jit.build import Builder, build
from tuner.jit.cases import Case, awkward_inputs
from tuner.jit.extremes import with_nan_in_padding
from tuner.jit.kernel import Kernel
from tuner.operations.inputs import random_inputs

FAMILIES = ("hopper", "mma", "simt", "hopper.backward", "mma.backward")
TOOLS = ("memcheck", "racecheck")
CASES = 3  # for each config
# Launches are planned for this many, so that a persistent block gets several tiles of a small case.
MULTIPROCESSORS = 4


@click.command(help=__doc__)
@click.option("--kernel", "names", type=click.Choice(FAMILIES), multiple=True, default=FAMILIES)
@click.option("--configs", type=click.IntRange(1), default=4, help="Configs a family.")
@click.option("--seed", default=0)
@click.option("--inside", type=click.Choice(TOOLS), hidden=True)
def main(names: tuple[str, ...], configs: int, seed: int, inside: str | None) -> None:
    if inside:
        sys.exit(0 if launch_sample(built_in(names[0]), configs, seed, inside) else 1)
    if not shutil.which("compute-sanitizer"):
        raise click.UsageError("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    # Starting up under a tool is slow, so all the runs start at once, and the binaries are built
    # meanwhile. The runs find them in the cache.
    with ThreadPoolExecutor(len(names) * len(TOOLS)) as pool, Builder() as builder:
        runs = [pool.submit(sanitize, tool, n, configs, seed) for n in names for tool in TOOLS]
        device = open_backend("cuda").device
        for family in map(built_in, names):
            for choice in sample(family, device, configs, seed):
                for tool in TOOLS:
                    builder.submit(source_for(tool, family, *choice, device))
        clean = [run.result() for run in runs]
    sys.exit(0 if all(clean) else 1)


def sanitize(tool: str, name: str, configs: int, seed: int) -> bool:
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    options += ["--target-processes", "application-only"]
    program = [sys.executable, __file__, f"--inside={tool}", f"--kernel={name}"]
    result = subprocess.run(
        ["compute-sanitizer", *options, *program, f"--configs={configs}", f"--seed={seed}"],
        # PyTorch's allocator would hide an overrun in the next tensor of its pool.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    verdict = "FAILED" if result.returncode else "clean"
    print(f"{name}, {tool}: {verdict}\n{result.stdout}", flush=True)
    return result.returncode == 0


def source_for(
    tool: str, family: Family, variant: Variant, config: Config, device: Device
) -> Source:
    """kernels/common/sm90a_async.h says what racecheck needs changed, and why."""
    source = family.source(variant, config, device)
    if tool == "racecheck" and isinstance(family, WarpgroupFamily):
        return replace(source, defines=(*source.defines, ("FOR_RACECHECK", "1")))
    return source


def sample(family: Family, device: Device, count: int, seed: int) -> list[tuple[Variant, Config]]:
    """Dense and ragged in turn: two defaults for long sequences, then random configs; and fp32."""
    chooser, found = random.Random(seed), []
    for turn in range(count):
        for variant in variants(chooser, family, device, turn):
            if family.refusal(problem := prefill(variant), device):
                continue
            if turn < 2:
                found.append((variant, family.starts(problem, variant, device)[0]))
            else:
                found.append((variant, random_config(chooser, family, variant, device)))
            break
    wide = Variant("fp32", 128, 64, "none", False, family.operation.name)
    if not family.refusal(prefill(wide), device):
        found += [(wide, config) for config in family.starts(prefill(wide), wide, device)[:1]]
    return found


def variants(
    chooser: random.Random, family: Family, device: Device, turn: int
) -> Iterator[Variant]:
    """Up to 20 candidates for this turn. The caller takes the first that the family serves."""
    operation, ragged = family.operation.name, turn % 2 == 1
    for _ in range(20):
        variant = Variant("fp16", 128, 128, "none", False)
        if turn >= 2:
            variant = random_variant(
                chooser, built_in("simt"), device, chooser.choice(list(DTYPES))
            )
            flags = ("sinks", "alibi", "dropout", "mask_gradient")
            variant = replace(variant, **{flag: chooser.random() < 0.4 for flag in flags})
        mask = "none" if ragged else variant.mask
        yield replace(
            variant,
            operation=operation,
            mask=mask,
            mask_gradient=variant.mask_gradient and operation == "backward" and "bias" in mask,
            ragged=ragged,
            paged=turn % 4 == 1 and operation == "forward",
        )


def prefill(variant: Variant) -> Problem:
    totals = {"tokens": 4 * 4096, "kv_tokens": 4 * 4096, "page_size": 16 * variant.paged}
    sizes = {"batch": 4, "heads": 16, "q_len": 4096, **(totals if variant.ragged else {})}
    return variant.problem(**sizes, causal=True)


def cases(chooser: random.Random, variant: Variant) -> Iterator[Case]:
    for name, inputs in chooser.sample(awkward_inputs(variant, torch.device("cpu")), CASES):
        yield Case(name, inputs)
    if variant.operation == "forward" and not variant.ragged:
        padded = variant.problem(batch=3, heads=2, q_len=43, kv_len=320, mask_shape="b11k")
        inputs, answer = with_nan_in_padding(
            random_inputs(padded, "cpu", 0, variant.mask == "bias_fp32")
        )
        yield Case("NaN in padding", inputs, answer=answer)
        one_tile = variant.problem(batch=1, heads=1, q_len=50, kv_len=2500)
        yield Case("split keys", random_inputs(one_tile, "cpu", 0, variant.mask == "bias_fp32"))


def launch_sample(family: Family, configs: int, seed: int, tool: str) -> bool:
    """Inputs and references stay on the CPU, so the tool sees no kernel but ours."""
    backend, chooser, all_right = open_backend("cuda"), random.Random(seed), True
    choices = sample(family, backend.device, configs, seed)
    sources = [source_for(tool, family, *choice, backend.device) for choice in choices]
    backend.device = replace(backend.device, multiprocessors=MULTIPROCESSORS)
    if not choices:
        print(f"nothing to run: it serves nothing on {backend.device.name}")
    for (variant, config), source in zip(choices, sources, strict=True):
        kernel = Kernel(backend, family, variant, config, build(source))
        print(f"{prefill(variant)}; {config}", flush=True)
        for case in cases(chooser, variant):
            on_gpu = (t if t is None else t.to(backend.torch_device) for t in case.inputs.tensors)
            results = zip(
                case.reference.values(), kernel(case.inputs.with_tensors(*on_gpu)), strict=True
            )
            right = all(e.error(result.cpu()) <= e.tolerance for e, result in results)
            print(f"  {'right' if right else 'WRONG'}: {case.name}", flush=True)
            all_right &= right
    return all_right


if __name__ == "__main__":
    main()
