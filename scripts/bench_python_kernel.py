"""Tunes the Triton example against `triton.autotune`, over the same 100 configs. Needs a GPU.

\b
    python -m scripts.bench_python_kernel race     # both from empty caches, then the winners
    python -m scripts.bench_python_kernel flaws    # with a config that faults and a wrong one

Each time is that of a whole new process. `race` exits with status 1 unless we finish three times as
soon with a config as fast, and `flaws` unless both flawed configs are rejected.
"""

import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import torch
import triton
from triton.testing import do_bench_cudagraph

from tuner.core.space import read_space
from tuner.core.workload import parse_shape
from tuner.store.run import Run, read_run

EXAMPLE = Path(__file__).parents[1] / "examples/python_kernels/triton_flash.toml"
SHAPE = "batch=4,heads=16,q_len=2048,head_dim=64,dtype=fp16,causal=true"
PROBLEM = parse_shape(SHAPE).problem
_SOONER = 3.0  # how many times as soon as `triton.autotune` the tuner must finish
_ROUNDS = 15
_MOST_ERROR = 4e-3  # two units in the last place of fp16, for outputs from 2 to 4

_FLAWED = """
import triton
import triton.language as tl
import triton_flash


@triton.jit
def stray(pointer, distance):
    tl.store(pointer + distance, 0.0)


def attention(query, key, value, *, config, is_causal, scale, enable_gqa):
    settings = dict(config)
    flaw = settings.pop("flaw")
    if flaw == "fault":
        stray[(1,)](query, 2**44)
    if flaw == "wrong":  # it looks at the first keys only
        key, value = key[:, :, :128], value[:, :, :128]
    return triton_flash.launch(triton_flash.flash, query, key, value, is_causal, scale, **settings)
"""


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def race() -> None:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        our_s, run = _tuned(EXAMPLE, Path(ours))
        our_config = _winner(run)
        _say(seconds=our_s, trials=Counter(t.status for t in run.trials), winner=our_config)
        their_s, answer = _timed([__spec__.name, "autotune"], Path(theirs))
        _say(autotune_seconds=their_s, **answer)
    call, inputs = _module(EXAMPLE.with_suffix(".py")).attention, _inputs()
    our_us, their_us, twin_us = _in_turns(call, inputs, our_config, *[answer["winner"]] * 2)
    ratio = statistics.median(a / b for a, b in zip(our_us, their_us, strict=True))
    gaps = [abs(a / b - 1) for a, b in zip(twin_us, their_us, strict=True)]
    noise = statistics.quantiles(gaps, n=10)[-1]  # between two entries of one config
    _say(
        device=torch.cuda.get_device_name(),
        cores=len(os.sched_getaffinity(0)),
        sooner=their_s / our_s,
        our_us=statistics.median(our_us),
        autotune_us=statistics.median(their_us),
        time_ratio=ratio,
        noise=noise,
    )
    tried_all = len(run.trials) == answer["configs"] >= 100
    sys.exit(not (tried_all and their_s / our_s >= _SOONER and ratio <= 1 + noise))


@main.command()
def flaws() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), read_space(EXAMPLE).starts[0].values
        shutil.copy(EXAMPLE.with_suffix(".py"), folder)
        (folder / "flawed.py").write_text(_FLAWED)
        is_start = " and ".join(f"{key} == {value}" for key, value in start.items())
        text = EXAMPLE.read_text().replace("triton_flash.py", "flawed.py")
        text = text.replace("constraints = [", f"constraints = [\"flaw == 'none' or {is_start}\", ")
        text = text.replace("[start]", "flaw = ['none', 'fault', 'wrong']\n[start]")
        (folder / EXAMPLE.name).write_text(text)
        seconds, run = _tuned(folder / EXAMPLE.name, folder)
        flawed = {t.config["flaw"]: t for t in run.trials if t.config["flaw"] != "none"}
        winner = _winner(run)
        _say(seconds=seconds, trials=Counter(t.status for t in run.trials), winner=winner)
        _say(**{flaw: f"{trial.status}: {trial.reason}" for flaw, trial in flawed.items()})
        call, inputs = _module(folder / "flawed.py").attention, _inputs()
        times = _in_turns(call, inputs, winner, {**start, "flaw": "wrong"})
        error = _error(_bound(call, inputs, winner)(), inputs)
    winner_us, wrong_us = map(statistics.median, times)
    _say(winner_error=error, winner_us=winner_us, wrong_config_us=wrong_us)
    caught = {flaw: t.status for flaw, t in flawed.items()} == {
        "fault": "crashed",
        "wrong": "wrong",
    }
    sys.exit(not (caught and wrong_us < winner_us and error < _MOST_ERROR))


@main.command(hidden=True)
def autotune() -> None:
    example, inputs = _module(EXAMPLE.with_suffix(".py")), _inputs()
    settings = {}
    for config in read_space(EXAMPLE).configs({}):
        blocks = {name: value for name, value in config.items() if name.isupper()}
        launch = {name: value for name, value in config.items() if name.islower()}
        settings[triton.Config(blocks, **launch)] = dict(config)
    kernel = triton.autotune(list(settings), key=[])(example.flash)
    start = time.perf_counter()
    example.launch(kernel, *inputs, PROBLEM.causal, PROBLEM.head_dim**-0.5)
    torch.cuda.synchronize()
    search_s = time.perf_counter() - start
    _say(configs=len(settings), winner=settings[kernel.best_config], without_start_up_s=search_s)


def _tuned(space: Path, folder: Path) -> tuple[float, Run]:
    count = sum(1 for _ in read_space(space).configs({}))
    flags = ["--quick", "--space", space, "--kernel", space.stem, "--shape", SHAPE]
    seconds, answer = _timed(["tuner", *flags, "--trials", count, "--json"], folder)
    return seconds, read_run(Path(answer["run"]))


def _timed(words: list[Any], folder: Path) -> tuple[float, Any]:
    """Runs a module with every cache empty, and returns its time and the JSON that it printed."""
    names = ("TUNER_CACHE", "TUNER_RESULTS", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    environment = os.environ | {name: str(folder / name.lower()) for name in names}
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", *map(str, words)], env=environment)
    return time.perf_counter() - start, json.loads(printed)


def _winner(run: Run) -> dict[str, Any]:
    """The final's fastest config of the example. A kernel of another name may be faster still."""
    (final,) = run.finals
    entered = [c for c in final.contenders if c.kernel == EXAMPLE.stem and c.status == "ok"]
    chosen = final.at(final.own)
    if chosen not in entered:
        chosen = min((c for c in entered if "twin" not in c.roles), key=lambda c: c.value)
    return dict(chosen.config)


def _module(path: Path) -> Any:
    sys.path.append(str(path.parent))
    return importlib.import_module(path.stem)


def _inputs() -> list[torch.Tensor]:
    sizes = (PROBLEM.batch, PROBLEM.q_len, PROBLEM.heads, PROBLEM.head_dim)
    return list(torch.randn(3, *sizes, device="cuda", dtype=torch.float16).transpose(2, 3))


def _bound(
    call: Callable[..., Any], inputs: list[torch.Tensor], config: Mapping[str, Any]
) -> Callable[[], torch.Tensor]:
    options = {"is_causal": PROBLEM.causal, "scale": PROBLEM.head_dim**-0.5, "enable_gqa": False}
    return lambda: call(*inputs, config=config, **options)


def _in_turns(
    call: Callable[..., Any], inputs: list[torch.Tensor], *configs: Mapping[str, Any]
) -> list[list[float]]:
    """Each config's times in microseconds, by Triton's own timer, in an order that rotates."""
    times: list[list[float]] = [[] for _ in configs]
    for turn in range(_ROUNDS):
        for place in ((turn + step) % len(configs) for step in range(len(configs))):
            bound = _bound(call, inputs, configs[place])
            times[place].append(1e3 * do_bench_cudagraph(bound, rep=3))
    return times


def _error(output: torch.Tensor, inputs: list[torch.Tensor]) -> float:
    """On the last batch, against plain float64 attention."""
    query, key, value = (tensor[-1].double() for tensor in inputs)
    scores = query @ key.mT * PROBLEM.head_dim**-0.5
    scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -torch.inf)
    return (output[-1] - scores.softmax(-1) @ value).abs().max().item()


def _say(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
