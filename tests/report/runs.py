"""Made-up run folders whose every figure is known, for reports to be checked against."""

import random
from dataclasses import replace

from tests.devices import H100
from tuner.backends.compiler import Resources
from tuner.core.config import Config
from tuner.core.workload import read_workload
from tuner.operations.cost import expected_us
from tuner.search.statistics import estimate
from tuner.store.records import Ceilings, Contender, Final, Manifest, SpaceRecord, Trial
from tuner.store.run import RunWriter

CEILINGS = Ceilings(bytes_per_second=2e12, flops_per_second=500e12)
# What each value multiplies the time by. The first values make the winner.
EFFECTS = {
    "nthreads": {128: 1, 64: 1.5, 256: 1.2},
    "occupancy": {2: 1, 1: 1.001},
    "nbatch_fa": {64: 1, 32: 1.1, 128: 1.06},
    "tiles": {32: 1, 16: 1.04},
    "nstages": {2: 1, 1: 1.08, 3: 1.02},
    **{f"switch_{letter}": {0: 1, 1: 1.03} for letter in "abcdef"},
}
BEST = Config({name: next(iter(values)) for name, values in EFFECTS.items()})
JITTER = (0.998, 1.002, 1.0, 0.999, 1.001)  # a mean of 1, and a standard deviation of 0.158%


def changed(**values):
    return Config(BEST, **values)


def contender(trial, *roles, jitter=JITTER):
    if trial.status != "ok":
        return Contender(**vars(trial), roles=roles)
    samples = tuple(trial.value * factor for factor in jitter)
    found = estimate(samples)
    return Contender(**vars(trial), roles=roles, samples=samples, interval=(found.low, found.high))


def shape(row, time_us, pytorch_us, *, kernel="mma", unfused_us=None, trials=40):
    """The trials and the final of one row. Without `unfused_us`, that runs out of memory."""
    name, picker = row.problem.as_shape(), random.Random(str(row.problem))

    def ours(config):
        time = time_us
        for parameter, value in config.items():
            time *= EFFECTS[parameter][value]
        facts = {"resources": Resources(168, 24), "shared_bytes": 49152, "resident_blocks": 2}
        return passed(kernel, config, time, peak_bytes=12_000_000, **facts)

    def passed(kernel, config, time_us, **facts):
        check = {"error": 2e-3, "tolerance": 8e-3, "compared": 1000, "status": "ok"}
        return Trial(problem=name, kernel=kernel, config=config, time_us=time_us, **check, **facts)

    default = ours(changed(nthreads=256, nstages=1))
    drawn = [{n: picker.choice(list(v)) for n, v in EFFECTS.items()} for _ in range(trials - 2)]
    searched = [default, *(ours(Config(values)) for values in drawn), ours(BEST)]
    unfused = passed("torch", Config(backend="unfused"), unfused_us or 1, peak_bytes=3_000_000_000)
    if unfused_us is None:
        unfused = replace(unfused, status="does_not_fit", reason="out of memory", time_us=None)
    around = [changed(**{n: v}) for n in EFFECTS for v in EFFECTS[n] if v != BEST[n]]
    final = Final(
        problem=name,
        contenders=(
            contender(ours(BEST), "best"),
            contender(default, "default"),
            contender(passed("torch", Config(backend="cudnn"), pytorch_us), "rival"),
            contender(unfused, "unfused"),
        ),
        winner=0 if time_us < pytorch_us else 2,
        own=0,
        baseline=2,
        noise=0.004,
        neighbours=(
            contender(ours(BEST), "winner"),
            *(contender(ours(config), "neighbour") for config in around),
            contender(ours(BEST), "twin", jitter=JITTER[::-1]),
        ),
        ceilings=CEILINGS,
        seconds=10,
    )
    return searched, final


def at_sustained_power(final, time_us, pytorch_us):
    """The final, with our best config and PyTorch timed again on long samples."""
    timed = zip((final.own, final.baseline), (time_us, pytorch_us), strict=True)
    again = [contender(final.at(p).trial.with_value(us), "sustained") for p, us in timed]
    first = len(final.contenders)
    return replace(
        final,
        contenders=(*final.contenders, *again),
        winner=first + (pytorch_us < time_us),
        own=first,
        baseline=first + 1,
        sustained_speedup=pytorch_us / time_us,
    )


def write(folder, rows, records, **facts):
    """`records` has the trials and the final, or None, of each problem."""
    facts = {
        "id": "20260102-030405-abcdef",
        "started": "2026-01-02T03:04:05+00:00",
        "command": "python -m tuner --full --seed 7",
        "request": "0",
        "effort": "full",
        "seed": 7,
        "versions": {"torch": "2.11.0", "compiler": "nvrtc 13.0", "driver": "580.65"},
        "device": H100,
        "spaces": (SpaceRecord("mma", "mma.toml", "", "0123456789abcdef"),),
    } | facts
    with RunWriter(folder, Manifest(workload=tuple(rows), **facts)) as writer:
        for trials, final in records:
            for trial in trials:
                writer.add_trial(trial)
            if final:
                writer.add_final(final)
    return folder


def write_benchmark(folder):
    """All 48 shapes of the built-in benchmark."""
    rows, picker, records = read_workload("benchmark"), random.Random(0), []
    for row in rows:
        ideal_us = expected_us(row.problem, CEILINGS.flops_per_second, CEILINGS.bytes_per_second)
        time_us = 2 + ideal_us / picker.uniform(0.5, 0.9)
        unfused_us = 6 * time_us if row.problem.q_len < 16384 else None
        records.append(
            shape(row, time_us, time_us * picker.uniform(0.9, 1.8), unfused_us=unfused_us)
        )
    return write(folder, rows, records)


def write_program(folder, metrics, goal="max", check=True, name="engine"):
    """`metrics` maps each value of the parameter `mode` to its metric. The first is the start."""
    trials = [
        Trial(problem=name, kernel=name, config=Config(mode=mode), status="ok", metric=metric)
        for mode, metric in metrics.items()
    ]
    entered = [contender(trials[0], "default"), *(contender(t, "best") for t in trials[1:])]
    best = entered.index((max if goal == "max" else min)(entered, key=lambda c: c.value))
    final = Final(
        problem=name, contenders=tuple(entered), winner=best, own=best, baseline=0, noise=0.004
    )
    text = '[command]\nrun = ["./engine"]\n' + 'check = ["./engine", "test"]\n' * check
    facts = {"device": None, "goal": goal, "spaces": (SpaceRecord(name, f"{name}.toml", text),)}
    return write(folder, (), [(trials, final)], **facts)
