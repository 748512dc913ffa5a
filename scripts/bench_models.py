"""What models that nobody tuned get from a card that `tune --full` has covered.

    python -m scripts.bench_models                    # all parts
    python -m scripts.bench_models calls training     # some; the others are flux and bert

No `kernel=` is passed. The bars are for a GPU; on a CPU the same code runs on small sizes. Exits 1
if a bar is missed.
"""

import contextlib
import functools
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import replace
from typing import Any

import click
import torch

import tuner
from scripts import model_blocks
from scripts.turns import in_turns
from scripts.unseen_models import CALLS
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.problem import Problem
from tuner.core.workload import Row
from tuner.families.family import Family, likeliest_first
from tuner.jit.build import Builder
from tuner.jit.rotation import Rotation
from tuner.jobs.tune.sizing import fitted
from tuner.measuring.probes import eager_timer
from tuner.operations.backward.pytorch import needing_gradients
from tuner.operations.forward import FORWARD
from tuner.operations.inputs import random_inputs
from tuner.runtime import catalog
from tuner.store.records import Ceilings

BACKEND = open_backend()
DEVICE = BACKEND.torch_device
ON_GPU = DEVICE.type == "cuda"
LEAST_SHARE, LEAST_MEAN, LEAST_EACH = 0.9, 1.45, 0.97
_MOST_GAP = 0.05  # between our output and PyTorch's, as a share of the largest value
_A_CPU = Ceilings(2e10, 1e11)


def calls() -> bool:
    """Each call behind a small kernel, against the fastest of PyTorch's fused back ends."""
    problems = [_sized(call.problem) for call in CALLS]
    _compile_ahead(problems)
    leads, served = {}, 0
    for call, problem in zip(CALLS, problems, strict=True):
        rotation = Rotation(problem, BACKEND)
        for inputs in rotation.sets if problem.mask == "bool" else ():
            assert inputs.mask is not None
            inputs.mask[..., 0] = True  # back ends differ on a row that sees no key
        first, options = rotation.sets[0], _options(problem)
        contenders = {"ours": functools.partial(tuner.attention, **options)}
        peers = {str(k.config["backend"]): k.bind(first) for k in FORWARD.baselines if k.fused}
        contenders |= {name: attend for name, attend in peers.items() if attend}
        timers = {name: rotation.timer(attend) for name, attend in contenders.items()}
        times = in_turns(timers, len(rotation.sets))
        found, ours_us = tuner.explain(*first.usual, **options), times.pop("ours")
        served += found.kernel != "torch"
        line = f"{call.model:34} {problem!s:60} {found.kernel:7}{found.source:9}{ours_us:8.1f} us"
        if peer := min(times, key=times.__getitem__, default=None):
            _require_alike(call.model, *(contenders[n](*first.usual) for n in ("ours", peer)))
            leads[f"{call.model}, {problem}"] = lead = times[peer] / ours_us
            line += f" {lead:5.2f}x {peer}"
        print(line, flush=True)
        del timers
        BACKEND.release_memory()
    mean, worst = statistics.geometric_mean(leads.values()), min(leads, key=leads.__getitem__)
    print(f"Ours served {served} of {len(CALLS)} calls (bar {LEAST_SHARE:.0%}).")
    print(f"Geometric mean of the {len(leads)} that have a peer: {mean:.2f}x (bar {LEAST_MEAN}).")
    print(f"Worst: {leads[worst]:.2f}x (bar {LEAST_EACH}), on {worst}.")
    return served >= LEAST_SHARE * len(CALLS) and mean >= LEAST_MEAN and leads[worst] >= LEAST_EACH


def training() -> bool:
    """Who would serve the backward pass of those calls that training makes. Nothing is timed."""
    trained = {call: _sized(call.training) for call in CALLS if call.training}
    _compile_ahead([*trained.values(), *map(_forward, trained.values())])
    served = 0
    for call, problem in trained.items():
        inputs = replace(random_inputs(_forward(problem), DEVICE), problem=problem)
        with torch.enable_grad():
            found = tuner.explain(*needing_gradients(inputs).usual, **_options(problem)).backward
        assert found
        served += found.kernel != "torch"
        print(f"{call.model:34} {problem!s:78} {found.kernel:16}{found.source}", flush=True)
    print(f"Our backward pass served {served} of {len(trained)} calls (bar {LEAST_SHARE:.0%}).")
    return served >= LEAST_SHARE * len(trained)


def end_to_end(build: Callable[[int, torch.dtype], model_blocks.Stack]) -> bool:
    """The compiled layers with PyTorch's attention and inside `patch`, by the wall clock."""
    torch.manual_seed(0)
    with DEVICE:
        stack = build(1, torch.bfloat16) if ON_GPU else build(6, torch.float32)
    expected = stack()
    with tuner.patch():
        _require_alike(stack.title, stack(), expected)
        with tuner.watch() as watched:
            stack()

    def timer(context: Callable[[], Any]) -> Callable[[int], float]:
        def time_us(repeats: int) -> float:
            with context():
                return eager_timer(BACKEND, stack)(repeats)

        return time_us

    times = in_turns({"ours": timer(tuner.patch), "theirs": timer(contextlib.nullcontext)}, 1, 24)
    servers = ", ".join(f"{row.kernel} ({row.source})" for row in watched.rows)
    print(
        f"{stack.title}: {times['ours'] / 1e3:.2f} ms by {servers}, against "
        f"{times['theirs'] / 1e3:.2f} ms: {times['theirs'] / times['ours']:.3f}x"
    )
    return times["ours"] < times["theirs"]


PARTS: dict[str, Callable[[], bool]] = {
    "calls": calls,
    "training": training,
    "flux": functools.partial(end_to_end, model_blocks.flux),
    "bert": functools.partial(end_to_end, model_blocks.bert),
}


def _sized(problem: Problem) -> Problem:
    if ON_GPU:
        return problem
    (row,) = fitted([Row(replace(problem, dtype="fp32"))], BACKEND.device, lambda _: _A_CPU, 5000)
    return row.problem


def _forward(problem: Problem) -> Problem:
    return replace(problem, operation="forward")


def _options(problem: Problem) -> dict[str, Any]:
    return {
        "dropout_p": problem.dropout,
        "is_causal": problem.causal,
        "enable_gqa": problem.heads != problem.kv_heads,
        "align": problem.align,
        "window": None if problem.window_left is None else (problem.window_left, None),
    }


def _require_alike(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if not (gap := ((ours - theirs).abs().max() / theirs.abs().max()).item()) <= _MOST_GAP:
        raise click.ClickException(f"{name}: our output differs from PyTorch's by {gap:.1%}")


def _compile_ahead(problems: Iterable[Problem]) -> None:
    """What the runtime will probably ask for, on all cores. It would build one at a time."""
    device = BACKEND.device
    with Builder() as builder:
        futures.wait(
            builder.submit(family.source(problem.variant(), config, device))
            for problem in problems
            for family, config in _likely(problem)
        )


def _likely(problem: Problem) -> Iterator[tuple[Family, Config]]:
    device, names = BACKEND.device, catalog.family_names(problem.operation)
    evidence = catalog.evidence(device).about(problem)
    for match in (*catalog.tiers(device).matches(problem), *(evidence.lenders if evidence else ())):
        if (ours := match.entry.choices[-1]).kernel in names:
            family = catalog.family(ours.kernel)
            if isinstance(config := family.resolve(ours.config, problem, device), Config):
                yield family, config
                return
    able = (family for family in map(catalog.family, names) if not family.refusal(problem, device))
    for family in likeliest_first(able, problem)[:2]:
        for config in family.starts(problem, problem.variant(), device)[:1]:
            yield family, config


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    print(f"On {BACKEND.device.name}, with PyTorch {torch.__version__}")
    with torch.no_grad():
        met = [PARTS[name]() for name in parts or PARTS]
    sys.exit(ON_GPU and not all(met))


if __name__ == "__main__":
    main()
