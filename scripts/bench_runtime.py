"""The runtime's figures, each beside its peer in the same run.

    python scripts/bench_runtime.py                 # all of them
    python scripts/bench_runtime.py host window     # some

It tunes what those figures need into a temporary folder, so your lookup files stay as they are.
The bars are for a GPU; on a CPU the same code runs on small sizes. Exits 1 if a bar is missed.
"""

import argparse
import functools
import itertools
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tuner.backends import open_backend
from tuner.core.problem import Problem
from tuner.core.workload import Row, read_workload, workload_text
from tuner.jit.rotation import Rotation
from tuner.operations.inputs import random_inputs
from tuner.runtime import catalog
from tuner.runtime.call import Call
from tuner.runtime.options import Options
from tuner.runtime.routes import route_for
from tuner.runtime.selection import select
from tuner.runtime.selector import _first_start
from tuner.store.lookup import lookup_text, read_lookup

BACKEND = open_backend()
DEVICE = BACKEND.torch_device
ON_GPU = DEVICE.type == "cuda"
SHRINK = 1 if ON_GPU else 16

# Tuned shapes, and shapes between them.
PREFILL = Problem(4, 16, 1024 // SHRINK, 128, dtype="bf16", causal=True)
DECODE = Problem(8, 32, 1, 128, kv_heads=8, kv_len=2048 // SHRINK, dtype="bf16")
ANCHORS = [
    *(replace(PREFILL, q_len=n // SHRINK, kv_len=n // SHRINK) for n in (1024, 4096)),
    *(replace(DECODE, kv_len=n // SHRINK) for n in (2048, 8192)),
]
BETWEEN = [
    replace(PREFILL, batch=6, q_len=1500 // SHRINK, kv_len=1500 // SHRINK),
    replace(PREFILL, batch=3, q_len=2900 // SHRINK, kv_len=2900 // SHRINK),
    replace(DECODE, batch=12, kv_len=3000 // SHRINK),
    replace(DECODE, batch=5, kv_len=6000 // SHRINK),
]
CHESS = Problem(64 // SHRINK, 24, 64, 32, dtype="fp16" if ON_GPU else "fp32", mask="bias")


@dataclass(frozen=True)
class Figure:
    what: str
    ours: float
    peer: float
    unit: str
    at_least: float | None = None  # bars on ours / peer
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ours / self.peer <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        bar = (
            f">= {self.at_least}" if self.at_least else f"<= {self.at_most}" if self.at_most else ""
        )
        verdict = f"{bar} {'met' if self.met else 'MISSED'}" if bar else ""
        values = f"{self.ours:9.2f} vs {self.peer:9.2f} {self.unit:5}"
        return f"{self.what:66} {values} {self.ours / self.peer:5.2f}x {verdict}"


def medians(*measures: Callable[[], float], rounds: int = 15) -> list[float]:
    """They take turns, after one round that warms them up."""
    samples = [[measure() for measure in measures] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def host_us(call: Callable[[], object], calls: int = 200) -> float:
    """Too few calls to fill the launch queue, so the host never waits for the GPU."""
    BACKEND.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return 1e6 * (time.perf_counter() - start) / calls


def device_timer(problem: Problem, kernel: str | None = None) -> Callable[[], float]:
    """Times what serves the problem now, whichever lookup files are read later."""
    rotation = Rotation(problem, BACKEND)
    window = (problem.window_left, problem.window_right)
    options = Options(is_causal=problem.causal, enable_gqa=True, window=window, kernel=kernel)
    call = Call.parse(*rotation.sets[0].tensors, options)
    inputs = call.inputs()
    timer = rotation.timer(route_for(call, inputs, select(call, inputs)))
    return lambda: (timer(2), rotation)[0]  # the graph needs the tensors to stay alive


def host() -> Iterator[Figure]:
    shapes = {
        "prefill": Problem(1, 4, 128 // SHRINK, 128, dtype="bf16", causal=True),
        "bias": replace(CHESS, batch=1),
        "decode": replace(DECODE, batch=1, kv_len=1024 // SHRINK),
    }
    for name, problem in shapes.items():
        arguments = (*random_inputs(problem, DEVICE).tensors, 0.0, problem.causal)
        peer = functools.partial(sdpa, *arguments, enable_gqa=True)
        ours = functools.partial(tuner.attention, *arguments, enable_gqa=True, kernel="own")
        times = medians(functools.partial(host_us, ours), functools.partial(host_us, peer))
        yield Figure(f"host time of a warm call against PyTorch's, {name}", *times, "us", None, 0.7)

    query, key, value, _ = random_inputs(DECODE, DEVICE).tensors
    caches = ((key[:, :, :n], value[:, :, :n]) for n in range(DECODE.kv_len, 0, -1))
    unseen = list(caches)

    def step(attend: Callable[..., object]) -> Callable[[], float]:
        return lambda: host_us(lambda: attend(query, *unseen.pop(0), enable_gqa=True), calls=3)

    times = medians(step(functools.partial(tuner.attention, kernel="own")), step(sdpa), rounds=3)
    yield Figure("host time of a call at a new kv_len against PyTorch's", *times, "us")


def training() -> Iterator[Figure]:
    """With a bias, PyTorch's CPU attention is unfused. Tiny tensors keep the kernels' time out."""
    heads, length = (CHESS.heads, CHESS.q_len) if ON_GPU else (2, 2)
    learnt = functools.partial(torch.randn, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    rows = [learnt(1, heads, length, CHESS.head_dim) for _ in "qkv"]
    bias, d_output = learnt(1, heads, length, length), torch.randn_like(rows[0])

    @torch.enable_grad()
    def both_us(
        attend: Callable[..., torch.Tensor], tensors: list[torch.Tensor], cast: bool
    ) -> float:
        """One backward pass takes all the layers, as in a network, so its start hardly counts."""
        layers, (hidden, *others) = 15, tensors
        BACKEND.synchronize()
        start = clock()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=cast):
            for _ in range(layers):
                hidden = attend(hidden, *others)
        torch.autograd.grad(hidden, tensors, d_output)
        return 1e6 * (clock() - start) / layers

    # A CPU's calls run on this thread, whose own time leaves other processes out.
    clock = time.perf_counter if ON_GPU else time.thread_time
    own = functools.partial(tuner.attention, kernel="own")
    cases = {
        "plain": (rows, False),
        "autocast": (rows, True),
        "autocast, learnt bias": ([*rows, bias], True),
    }
    for name, case in cases.items():
        times = medians(*(functools.partial(both_us, f, *case) for f in (own, sdpa)), rounds=200)
        yield Figure(f"host time of both passes against PyTorch's, {name}", *times, "us")


def ragged() -> Iterator[Figure]:
    """Each size is called once. The first call of a bucket of sizes makes its plan."""
    cache = torch.zeros(1024, 16, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    chooser = random.Random(0)

    def batch(paged: bool) -> Callable[[], object]:
        # On a CPU the kernel's own time would count, so there the sequences are empty.
        count, max_q = chooser.randint(5, 64), chooser.choice([1, chooser.randint(2, 200)])
        max_k, tokens = max_q + chooser.randint(0, 1000), count - 1 + max_q
        offsets = (torch.arange(count + 1, device=DEVICE) * ON_GPU).int()
        query = cache.new_zeros(tokens, 32 if ON_GPU else 8, 128)
        attend = functools.partial(tuner.varlen_attention, query, is_causal=True, kernel="own")
        if not paged:
            keys = cache.flatten(0, 1)[:tokens]
            return functools.partial(attend, keys, keys, offsets, offsets, max_q, max_q)
        table = offsets.new_zeros(count, -(-max_k // 16))
        indices = {"seqused_k": offsets.diff(), "block_table": table}
        return functools.partial(attend, cache, cache, offsets, None, max_q, max_k, **indices)

    def each_us(calls: list[Callable[[], object]]) -> list[float]:
        BACKEND.synchronize()
        times = []
        for call in calls:
            start = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - start))
        return times

    for name, paged in (("paged", True), ("packed", False)):
        for _ in range(300):  # loads the kernels
            batch(paged)()
        catalog.forget_routes()
        _first_start.cache_clear()  # a bucket's first call has to find its default config too
        rounds = [[batch(paged) for _ in range(100)] for _ in range(10)]
        new, warm = zip(*((each_us(calls), each_us(calls)) for calls in rounds), strict=True)
        usual = [statistics.median(itertools.chain(*times)) for times in (new, warm)]
        what = f"host time at a new size against a warm call, {name}"
        yield Figure(f"{what}, median", *usual, "us", None, 2)
        late = (statistics.mean(itertools.chain(*times[5:])) for times in (new, warm))
        yield Figure(f"{what}, mean of sizes 501-1000", *late, "us", None, 2)
        yield Figure(f"{what}, new bucket", statistics.median(new[0][:5]), usual[1], "us")


def startup() -> Iterator[Figure]:
    program = f"""if True:
        import time, torch
        query = torch.ones(1, 4, 128, 128, dtype=torch.bfloat16, device="{DEVICE}")
        start = time.perf_counter()
        import tuner
        tuner.attention(query, query, query, kernel="own").cpu()
        print(time.perf_counter() - start)
    """
    query = torch.ones(1, 4, 128, 128, dtype=torch.bfloat16, device=DEVICE)
    tuner.attention(query, query, query, kernel="own")  # fills the cache
    seconds = float(subprocess.check_output([sys.executable, "-c", program]))
    yield Figure("import and a first call against the bar", seconds, 0.5, "s", None, 1)


def window() -> Iterator[Figure]:
    causal = Problem(1, 16, 16384 // SHRINK, 128, dtype="bf16", causal=True)
    windowed = device_timer(replace(causal, window_left=1024 // SHRINK - 1))
    ours, *full = medians(windowed, device_timer(causal, "own"), device_timer(causal, "torch"))
    yield Figure("the fastest full causal against a window of 1024, 16k", min(full), ours, "us", 5)


def nearest() -> Iterator[Figure]:
    tuned = [device_timer(problem) for problem in BETWEEN]
    (path,) = Path(os.environ["TUNER_RESULTS"]).glob("*.json")
    whole, lookup = path.read_text(), read_lookup(path)
    anchors = tuple(entry for entry in lookup.entries if entry.problem in ANCHORS)
    path.write_text(lookup_text(replace(lookup, entries=anchors)))
    catalog.refresh()
    guessed = [device_timer(problem) for problem in BETWEEN]
    path.write_text(whole)
    catalog.refresh()

    pairs = [medians(*timers) for timers in zip(guessed, tuned, strict=True)]
    for problem, times in zip(BETWEEN, pairs, strict=True):
        yield Figure(f"nearest against tuned, {problem}", *times, "us")
    means = map(statistics.geometric_mean, zip(*pairs, strict=True))
    yield Figure("nearest against tuned, geometric mean", *means, "us", None, 1.05)


def chess() -> Iterator[Figure]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "chess_network.py"))
    with torch.device(DEVICE):
        network = example["Network"](15 if ON_GPU else 1).to(torch.half if ON_GPU else torch.float)
    seconds = example["measure"](network, CHESS.batch, repeats=50 // SHRINK)
    nps = {name: CHESS.batch / statistics.mean(times) for name, times in seconds.items()}
    yield Figure("chess network against unfused", nps["tuner"], nps["unfused"], "nps", 1.18)
    yield Figure("chess network against PyTorch's fused", nps["tuner"], nps["pytorch"], "nps", 1)


class Llama:
    """Four layers as wide as Llama 3 8B's, on eight left-padded prompts of 128 to 1024 tokens."""

    new_tokens = 16

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        widths = {"hidden_size": 4096 // SHRINK, "intermediate_size": 14336 // SHRINK}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
        config = LlamaConfig(**widths, **heads, num_hidden_layers=4, eos_token_id=None)
        with torch.device(DEVICE):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            length = 1024 // SHRINK
            self.tokens = torch.randint(1, config.vocab_size, (8, length))
            self.mask = (torch.arange(length) >= torch.arange(8)[:, None] * length // 8).long()

    def seconds(self, implementation: str, cache: str, new_tokens: int) -> float:
        self.model.set_attn_implementation(implementation)
        BACKEND.synchronize()
        start = time.perf_counter()
        self.model.generate(
            self.tokens,
            attention_mask=self.mask,
            max_new_tokens=new_tokens,
            cache_implementation=cache,
            disable_compile=True,
            pad_token_id=0,
        )
        BACKEND.synchronize()
        return time.perf_counter() - start

    def record(self, path: Path) -> list[Row]:
        with tuner.record(path):
            for cache in ("dynamic", "static"):
                self.seconds("tuner", cache, self.new_tokens)
        return read_workload(path)

    def __call__(self) -> Iterator[Figure]:
        for cache in ("dynamic", "static"):
            runs = [(name, cache, n) for n in (1, self.new_tokens) for name in ("tuner", "sdpa")]
            times = medians(*(functools.partial(self.seconds, *run) for run in runs), rounds=5)
            first_ms = (1e3 * seconds for seconds in times[:2])
            yield Figure(
                f"Llama against sdpa, {cache} cache, first token", *first_ms, "ms", None, 1
            )
            later_tokens = len(self.tokens) * (self.new_tokens - 1)
            rates = (later_tokens / (times[2 + n] - times[n]) for n in (0, 1))
            yield Figure(f"Llama against sdpa, {cache} cache, later tokens", *rates, "tok/s", 1)


def tune(problems: list[Problem], workload: Path, budget_s: float) -> None:
    workload.write_text(workload_text(map(Row, problems)))
    for winner in tuner.tune(quick=True, workload=workload, budget=budget_s).winners:
        print(f"tuned {Problem(**winner.problem)}: {winner.kernel}, {winner.time_us:.1f} us")


def all_met(bench: Callable[[], Iterator[Figure]]) -> bool:
    """Prints the figures. A part that fails does not hide those after it."""
    met = True
    try:
        for figure in bench():
            print(figure)
            met &= figure.met or not ON_GPU
    except Exception:
        traceback.print_exc()
        return False
    return met


def main() -> int:
    untuned = {bench.__name__: bench for bench in (host, training, ragged, startup, window)}
    names = [*untuned, "chess", "llama", "nearest"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(names)}")
    parser.add_argument("--budget", type=float, default=40, help="seconds for tuning")
    options = parser.parse_args()
    chosen = options.figures or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no such figure: {', '.join(unknown)}")

    sys.stdout.reconfigure(line_buffering=True)
    print(f"{BACKEND.device.name}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["TUNER_RESULTS"], workload = folder, Path(folder, "shapes.csv")
        verdicts = [all_met(untuned[name]) for name in chosen if name in untuned]
        needs = {}
        if "chess" in chosen:
            needs[chess] = [CHESS]
        if "llama" in chosen:
            llama = Llama()
            needs[llama] = [row.problem for row in llama.record(workload)]
        if "nearest" in chosen:
            needs[nearest] = ANCHORS + BETWEEN
        if needs:
            tune([p for problems in needs.values() for p in problems], workload, options.budget)
        verdicts += map(all_met, needs)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
