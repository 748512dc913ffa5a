"""Times what the runtime serves beside each of PyTorch's back ends and unfused attention."""

import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import TunerError, Warn, unknown
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.core.workload import Row, merged
from tuner.families import NAMES, backward_name, built_ins
from tuner.families.family import Family, likeliest_first
from tuner.jobs.fp8_baseline import In16Bits, time_in_16_bits
from tuner.jobs.fp8_gains import Gains, in_16_bits, summed_up
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.sizing import fitted
from tuner.measuring.messages import RuntimeChoice
from tuner.measuring.subject import AttentionSubject
from tuner.measuring.supervisor import Supervisor
from tuner.measuring.timing import SUSTAINED_SAMPLE_S
from tuner.operations import libraries
from tuner.operations.cost import flops, moved_bytes
from tuner.search.final import enter, measure_sustained
from tuner.search.statistics import estimate
from tuner.search.subject import Rejected
from tuner.store.records import Candidate, Cause, Contender, Role, Trial
from tuner.store.tiers import Tiers, lookup_places, read_files

_ROW_S = 2.0
_ROUNDS = (4, 20)  # the fewest and the most
_SHORT_SAMPLE_S = 0.003
_WITHIN_REACH = 1.15  # a back end this close to the fastest on one short sample gets the rounds


@dataclass(frozen=True, kw_only=True)
class Timing:
    kernel: str
    config: Config
    status: str
    reason: str
    cause: Cause | None
    time_us: float | None
    interval_us: tuple[float, float] | None  # None for one that had a single short sample
    error: float | None
    tolerance: float | None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.kernel, self.config)


@dataclass(frozen=True, kw_only=True)
class Line:
    problem: dict[str, Any]  # as in a lookup entry
    title: str
    group: str
    source: str = ""  # as `tuner.explain` gives it
    served: Timing | None = None
    backends: dict[str, Timing] = field(default_factory=dict)  # with "unfused"
    baseline: str | None = None  # the fastest of the fused back ends
    speed_up: float | None = None  # over the baseline
    speed_up_interval: tuple[float, float] | None = None  # 95%
    tflops: float | None = None
    gbytes_per_second: float | None = None
    in_16_bits: In16Bits | None = None  # of an FP8 problem
    notes: tuple[str, ...] = ()
    failed: bool = False  # what is served is wrong, or it crashed


@dataclass(frozen=True)
class GroupSummary:
    name: str
    rows: int
    compared: int  # rows that have a speed-up
    geometric_mean: float | None
    worst: float | None
    worst_problem: str | None


@dataclass(frozen=True)
class Benchmark:
    device: Device
    versions: dict[str, str]
    rows: list[Line]
    groups: list[GroupSummary]  # the last is of all rows
    ok: bool
    timing: TimingMethod
    fp8_gains: list[Gains]  # of each group that has FP8 rows


def bench(
    request: Request,
    kernel: str | None = None,
    dtypes: Sequence[str] = (),
    on_line: Callable[[Line, int, int], None] = lambda *_: None,
    warn: Warn = lambda _: None,
    timing: TimingMethod | None = None,
) -> Benchmark:
    """`kernel` is as for `tuner.attention`. `on_line` gets each line, its number and the count."""
    if kernel is not None and kernel not in (names := ("own", *libraries(), *NAMES)):
        raise unknown("kernel", kernel, names)
    _in_dtypes(request.rows(), dtypes)  # bad input is refused before a worker is started for it
    families = built_ins()
    with Supervisor(request.device) as supervisor:
        device = supervisor.facts.device
        timing = timing or TimingMethod.for_device(device)
        for warning in (*supervisor.facts.warnings, *(h.note for h in supervisor.facts.hindrances)):
            warn(warning)
        rows = request.rows(on_cpu=device.vendor == "cpu")
        if request.is_default_workload:
            rows = fitted(rows, device, supervisor.ceilings)
        rows = _in_dtypes(rows, dtypes)
        _build_ahead(supervisor, rows, families, kernel)
        deadline = time.monotonic() + (request.budget_s or _ROW_S * len(rows))
        lines: list[Line] = []
        for row in rows:
            seconds = (deadline - time.monotonic()) / (len(rows) - len(lines))
            subject = AttentionSubject(supervisor, row.problem, families)
            row_ends = time.monotonic() + seconds
            line = _line(supervisor, subject, row, kernel, timing, row_ends)
            if row.problem.kv_dtype != "same" and line.served and (time_us := line.served.time_us):
                wide = time_in_16_bits(supervisor, families, row.problem, kernel, timing, time_us)
                line = replace(line, in_16_bits=wide, notes=(*line.notes, *wide.notes))
            lines.append(line)
            on_line(lines[-1], len(lines), len(rows))
        is_measured = any(line.served or line.backends for line in lines)
        ok = is_measured and not any(line.failed for line in lines)
        gains = summed_up(
            (n.group or "all", gain) for n in lines if (gain := n.in_16_bits and n.in_16_bits.gain)
        )
        return Benchmark(device, supervisor.facts.versions, lines, groups(lines), ok, timing, gains)


def groups(lines: Sequence[Line]) -> list[GroupSummary]:
    """Each group of the workload, each dtype if there are no groups, and then all rows."""
    members: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        members[line.group or line.problem["dtype"]].append(line)
    parts = list(members.items()) if len(members) > 1 else []
    return [_group(name, part) for name, part in (*parts, ("all", lines))]


def _group(name: str, lines: Sequence[Line]) -> GroupSummary:
    ranked = sorted((line.speed_up, line.title) for line in lines if line.speed_up)
    if not ranked:
        return GroupSummary(name, len(lines), 0, None, None, None)
    mean = statistics.geometric_mean(speed_up for speed_up, _ in ranked)
    return GroupSummary(name, len(lines), len(ranked), mean, *ranked[0])


def _in_dtypes(rows: list[Row], dtypes: Sequence[str]) -> list[Row]:
    def retyped(row: Row, dtype: str) -> Row:
        group = f"{row.group} {dtype}".strip() if len(dtypes) > 1 else row.group
        return replace(row, problem=replace(row.problem, dtype=dtype), group=group)

    return merged(retyped(row, dtype) for row in rows for dtype in dtypes) if dtypes else rows


def _build_ahead(
    supervisor: Supervisor, rows: list[Row], families: Mapping[str, Family], kernel: str | None
) -> None:
    """What the runtime will probably ask for, on all cores. It would build one at a time."""
    device = supervisor.facts.device
    tiers = Tiers(read_files(lookup_places(), lambda _: None), device)
    builds = []
    for problem in dict.fromkeys(p for row in rows for p in (row.problem, in_16_bits(row.problem))):
        if likely := _likely(problem, tiers, families, device, kernel):
            builds.append(AttentionSubject(supervisor, problem, families).build(likely))
    futures.wait(builds)


def _likely(
    problem: Problem,
    tiers: Tiers,
    families: Mapping[str, Family],
    device: Device,
    kernel: str | None,
) -> Candidate | None:
    named = families if kernel in (None, "own") else (kernel, backward_name(str(kernel)))
    wanted = [family for name, family in families.items() if name in named]
    wanted = [f for f in wanted if not f.refusal(problem, device)]
    for choice in (c for match in tiers.matches(problem) for c in match.entry.choices):
        if (family := families.get(choice.kernel)) and family in wanted:
            config = family.resolve(choice.config, problem, device)
            if isinstance(config, Config):
                return Candidate(family.name, config)
    for family in likeliest_first(wanted, problem) if kernel else ():
        for config in family.starts(problem, problem.variant(), device):
            return Candidate(family.name, config)
    return None


def _line(
    supervisor: Supervisor,
    subject: AttentionSubject,
    row: Row,
    kernel: str | None,
    timing: TimingMethod,
    deadline: float,
) -> Line:
    problem = row.problem
    line = Line(problem=problem.stated(), title=str(problem), group=row.group)
    try:
        loading = subject.load(timing)
        if loading.refusal:
            return replace(line, notes=(f"skipped: {loading.refusal}",))
        served: RuntimeChoice = supervisor.call("served", kernel)
    except (TunerError, Rejected) as fault:
        return replace(line, notes=(f"failed: {fault.args[-1]}",), failed=True)

    results = _measure(subject, served.candidate, loading.baselines, deadline)
    sampled = [results[c] for c in loading.baselines if results[c].samples]
    baseline = min(sampled, key=lambda contender: contender.value, default=None)
    ours = results[served.candidate] if served.candidate else None
    time_us = ours.time_us if ours else None
    notes = [*served.warnings, *(hindrance.note for hindrance in subject.hindrances())]
    if not time_us:
        notes.append(f"{ours.status}: {ours.reason}" if ours else served.reason)
    elif "rival" not in loading.baselines.values():
        notes.append("no fused kernel of PyTorch's applies, so there is no speed-up")
    return replace(
        line,
        source=served.source,
        served=_timing(ours) if ours else None,
        backends={c.backend: _timing(results[c]) for c in loading.baselines},
        baseline=baseline.candidate.backend if baseline else None,
        speed_up=baseline.value / time_us if baseline and time_us else None,
        speed_up_interval=_interval(ours, baseline) if ours and baseline else None,
        tflops=flops(problem) / time_us / 1e6 if time_us else None,
        gbytes_per_second=moved_bytes(problem) / time_us / 1e3 if time_us else None,
        notes=tuple(notes),
        failed=ours is not None and not ours.candidate.library and ours.status != "ok",
    )


def _measure(
    subject: AttentionSubject,
    served: Candidate | None,
    baselines: Mapping[Candidate, Role],
    deadline: float,
) -> dict[Candidate, Contender]:
    """The served kernel and the back ends that may be fastest get rounds, and the rest a sample."""
    first = [served] if served else []
    fused = [candidate for candidate, role in baselines.items() if role == "rival"]
    trials = {c: subject.trial(c) for c in dict.fromkeys([*first, *baselines])}
    results = {candidate: _timed_once(subject, trial) for candidate, trial in trials.items()}
    times = {c: results[c].value for c in fused if results[c].status == "ok"}
    close = [c for c in times if times[c] <= _WITHIN_REACH * min(times.values())]
    entered = [results[c] for c in dict.fromkeys([*first, *close]) if results[c].status == "ok"]
    if not entered:
        return results
    affordable = int((deadline - time.monotonic()) / (len(entered) * SUSTAINED_SAMPLE_S))
    rounds = min(max(affordable, _ROUNDS[0]), _ROUNDS[1])
    seed = zlib.crc32(subject.name.encode())
    measured = measure_sustained(subject, entered, rounds, SUSTAINED_SAMPLE_S, seed)
    return results | {contender.candidate: contender for contender in measured.contenders}


def _timed_once(subject: AttentionSubject, trial: Trial) -> Contender:
    """A trial may have timed one eager call, which is near enough only if that call is long."""
    if trial.status == "ok" and trial.value < 1e6 * _SHORT_SAMPLE_S:
        try:
            trial = trial.with_value(subject.sampler(trial.candidate)(_SHORT_SAMPLE_S))
        except Rejected as fault:
            trial = replace(trial, status=fault.status, reason=fault.reason, time_us=None)
    return enter(trial)


def _interval(ours: Contender, theirs: Contender) -> tuple[float, float] | None:
    """Of the speed-up. Samples are paired by round, so drift cancels."""
    if ours is theirs or not (ours.samples and theirs.samples):
        return None
    found = estimate([b / a for a, b in zip(ours.samples, theirs.samples, strict=True)])
    scale = theirs.value / ours.value / found.value
    return max(scale * found.low, 0.0), scale * found.high


def _timing(contender: Contender) -> Timing:
    return Timing(
        kernel=contender.kernel,
        config=contender.config,
        status=contender.status,
        reason=contender.reason,
        cause=contender.cause,
        time_us=contender.time_us,
        interval_us=contender.interval,
        error=contender.error,
        tolerance=contender.tolerance,
    )
