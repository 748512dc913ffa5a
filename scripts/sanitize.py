#!/usr/bin/env python3
"""Runs a sample of each GPU family's configs under compute-sanitizer's memcheck and racecheck.

It needs an NVIDIA GPU and the CUDA toolkit, and exits with 1 if a tool finds a fault.
"""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for tests.samples

FAMILIES = ("hopper", "mma", "simt")
TOOLS = ("memcheck", "racecheck")


@click.command(help=__doc__)
@click.option("--kernel", "names", type=click.Choice(FAMILIES), multiple=True, default=FAMILIES)
@click.option("--configs", type=click.IntRange(1), default=6, help="Configs a family.")
@click.option("--seed", default=0)
@click.option("--inside", is_flag=True, hidden=True)
def main(names: tuple[str, ...], configs: int, seed: int, inside: bool) -> None:
    if inside:
        sys.exit(0 if launch_sample(names[0], configs, seed) else 1)
    if not shutil.which("compute-sanitizer"):
        raise click.UsageError("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    # Starting up under a tool takes longer than the kernels do, so all the runs start at once.
    with ThreadPoolExecutor(len(names) * len(TOOLS)) as pool:
        runs = [pool.submit(sanitize, tool, n, configs, seed) for n in names for tool in TOOLS]
    sys.exit(0 if all(run.result() for run in runs) else 1)


def sanitize(tool: str, name: str, configs: int, seed: int) -> bool:
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
    options += ["--target-processes", "application-only"]
    program = [sys.executable, __file__, "--inside", f"--kernel={name}"]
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


def launch_sample(name: str, configs: int, seed: int) -> bool:
    """Inputs and references stay on the CPU, so the tool sees no kernel but ours."""
    from tests.samples import random_case, random_config, random_padded_case, random_variant
    from tuner.backends import open_backend
    from tuner.core.dtypes import DTYPES
    from tuner.core.problem import Problem
    from tuner.families import built_in
    from tuner.jit.build import Builder
    from tuner.jit.kernel import Kernel

    backend, family, chooser = open_backend("cuda"), built_in(name), random.Random(seed)
    device, all_right = backend.device, True
    if refusal := family.refusal(Problem(1, 1, 64, 64), device):
        print(f"nothing to run: {refusal}")
        return True
    # The default for long sequences, and then random ones.
    prefill = Problem(4, 16, 4096, 128, causal=True)
    sample = [(prefill.variant(), family.starts(prefill, prefill.variant(), device)[0])]
    for turn in range(1, configs):
        variant = random_variant(chooser, family, device, list(DTYPES)[turn % len(DTYPES)])
        sample.append((variant, random_config(chooser, family, variant, device)))
    with Builder() as builder:
        builds = [builder.submit(family.source(*choice, device)) for choice in sample]
        for (variant, config), build in zip(sample, builds, strict=True):
            kernel = Kernel(backend, family, variant, config, build.result())
            for draw in (random_case, random_case, random_padded_case):
                case = draw(chooser, variant)
                on_gpu = {
                    field: tensor.to(backend.torch_device)
                    for field in ("query", "key", "value", "mask")
                    if (tensor := getattr(case.inputs, field)) is not None
                }
                output, _ = kernel(replace(case.inputs, **on_gpu))
                right = case.expected.error(output.cpu()) <= case.expected.tolerance
                print(f"{'right' if right else 'WRONG'}: {case.name}; {config}", flush=True)
                all_right &= right
    return all_right


if __name__ == "__main__":
    main()
