#!/usr/bin/env python3
"""Measures the tuner itself: its pace, its false gains, its scaling and its memory.

Name the parts to run; with none, all that the device allows. It needs the `test` extra.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import psutil
import torch

from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.core.workload import read_workload
from tuner.families import NAMES, built_in
from tuner.families.family import Family
from tuner.jit.build import build
from tuner.jit.cases import real_cases
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.measuring.probes import extra_bytes
from tuner.measuring.subject import AttentionSubject
from tuner.measuring.supervisor import Supervisor
from tuner.operations.cost import tensor_bytes
from tuner.operations.inputs import random_inputs
from tuner.search.effort import QUICK
from tuner.search.final import choose, enter, measure_in_rounds
from tuner.store.records import Candidate
from tuner.store.run import Run, read_run

CAP_BYTES = 3_000_000_000
FINALS_A_PROBLEM = 8
FINAL_S = 0.3


@dataclass(frozen=True)
class MeasuredRun:
    run: Run
    seconds: float
    resident_bytes: int  # the peak of the tuner and its largest child, the worker


def run_quick(device: str, *flags: str, poll: Callable[[], None] = lambda: None) -> MeasuredRun:
    """Runs `tune --quick` with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tuner", "--quick", "--json", "--device", device, *flags]
        environment = os.environ | {"TUNER_CACHE": f"{folder}/cache", "TUNER_RESULTS": folder}
        start, peak = time.monotonic(), 0
        with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    children = [child.memory_info().rss for child in process.children()]
                    peak = max(peak, process.memory_info().rss + max(children, default=0))
                poll()
                time.sleep(0.1)
            seconds, printed = time.monotonic() - start, process.stdout.read()
        if process.returncode:
            raise click.ClickException(f"{' '.join(command)} failed")
        return MeasuredRun(read_run(Path(json.loads(printed)["run"])), seconds, peak)


def first_start(problem: Problem, device: Device) -> tuple[Family, Config]:
    family = next(f for f in map(built_in, NAMES) if not f.refusal(problem, device))
    return family, family.starts(problem, problem.variant(), device)[0]


def pace(device: str) -> Iterator[str]:
    """With no workload, so the run covers the device."""
    measured = run_quick(device)
    timed = sum(trial.status == "ok" for trial in measured.run.trials)
    yield (
        f"quick, empty cache, {len(os.sched_getaffinity(0))} cores: {timed} "
        f"checked and timed trials in {measured.seconds:.1f} s, "
        f"{timed / measured.seconds:.1f} a second"
    )


def false_gains(device: str) -> Iterator[str]:
    """One config is entered as the incumbent and as its challenger, in quick's final."""
    gains = finals = 0
    with Supervisor(device) as supervisor:
        for row in read_workload("default", on_cpu=device == "cpu"):
            family, config = first_start(row.problem, supervisor.facts.device)
            subject = AttentionSubject(supervisor, row.problem, {family.name: family})
            subject.load()
            trial = subject.trial(Candidate(family.name, config))
            entered = [enter(trial, "best"), enter(trial, "incumbent")]
            for seed in range(FINALS_A_PROBLEM):
                measured = measure_in_rounds(
                    subject, entered, QUICK, deadline=time.monotonic() + FINAL_S, seed=seed
                )
                gains, finals = gains + (choose(measured, [0, 1], [1]) == 0), finals + 1
    yield f"one config entered twice: a gain declared in {gains} of {finals} finals"


def scaling(device: str) -> Iterator[str]:
    def measure(shapes: int, trials: int) -> MeasuredRun:
        texts = (f"batch=2,heads=4,q_len={128 + n},head_dim=64" for n in range(shapes))
        return run_quick(device, f"--trials={trials}", *(f"--shape={text}" for text in texts))

    base = measure(shapes=1, trials=8)
    for name, larger in (("trials", measure(1, 80)), ("shapes", measure(10, 8))):
        yield (
            f"ten times the {name} ({len(base.run.trials)} -> {len(larger.run.trials)} trials): "
            f"{larger.seconds / base.seconds:.1f} times the time, "
            f"{larger.resident_bytes / base.resident_bytes:.2f} times the memory"
        )


def capped(device: str) -> Iterator[str]:
    """This process takes all but 3 GB, so the worker's CUDA context counts too."""
    if device == "cpu":
        return
    ballast = torch.empty(
        torch.cuda.mem_get_info(device)[0] - CAP_BYTES, dtype=torch.uint8, device=device
    )
    free = [torch.cuda.mem_get_info(device)[0]]
    run = run_quick(
        device, "--trials=6", poll=lambda: free.append(torch.cuda.mem_get_info(device)[0])
    ).run
    del ballast
    torch.cuda.empty_cache()
    tuned = sum(final.own is not None for final in run.finals)
    failed = sum(trial.status != "ok" for trial in run.trials)
    yield (
        f"with {free[0] / 1e9:.2f} GB free: {tuned} of {len(run.finals)} default problems tuned, "
        f"{failed} trials failed, at most {(free[0] - min(free)) / 1e9:.2f} GB seen in use"
    )


def long_check(device: str) -> Iterator[str]:
    """The memory that the check takes on a sequence whose scores would not fit."""
    backend = open_backend(device)
    heads = 1 if device == "cpu" else 8
    problem = Problem(1, heads, 65536, 64, dtype="bf16", causal=True)
    family, config = first_start(problem, backend.device)
    binary = build(family.source(problem.variant(), config, backend.device))
    kernel = Kernel(backend, family, problem.variant(), config, binary)
    inputs, verdicts = random_inputs(problem, backend.torch_device), []
    peak = extra_bytes(backend, lambda: verdicts.append(check(kernel, real_cases(inputs))))
    yield (
        f"checking {problem} ({verdicts[0].fault or 'passed'}): {peak / 1e9:.2f} GB beside "
        f"{tensor_bytes(problem) / 1e9:.2f} GB of tensors; its fp32 scores would take "
        f"{4 * heads * 65536**2 / 1e9:.0f} GB"
    )


PARTS = {part.__name__: part for part in (pace, false_gains, scaling, capped, long_check)}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
def main(parts: tuple[str, ...], device: str) -> None:
    for name in parts or PARTS:
        for line in PARTS[name](device):
            click.echo(line)
    click.echo(f"on {open_backend(device).device.name}")


if __name__ == "__main__":
    main()
