"""Tunes a whole program, and writes its run folder and its lookup entry."""

import functools
import math
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.core.config import Config, Value
from tuner.core.errors import TunerError, UsageError
from tuner.core.privacy import Aliases
from tuner.core.space import Space
from tuner.jobs.program.entries import incumbents, store_winner
from tuner.jobs.program.site import Site, find_site
from tuner.jobs.program.spec import BASELINE, ProgramSpec, Step, read_spec
from tuner.jobs.program.subject import ProgramSubject
from tuner.jobs.report import finish
from tuner.jobs.tune.budget import Overrun
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.resume import latest_run, new_manifest, resumed
from tuner.search.contest import FEW_ROUNDS, Contest
from tuner.search.effort import Effort
from tuner.search.final import enter
from tuner.search.subject import Participants
from tuner.store.records import Candidate, Final, SpaceRecord, Trial
from tuner.store.run import TRIALS, Run, RunWriter

# A sample is one run of the program, however long that takes.
_QUICK = Effort(
    "quick",
    trials=6,
    seconds=math.inf,
    finalists=2,
    rounds=(4, 10),
    noise=0.02,
    sample_s=(0, 0),
    neighbours=False,
    warm_rounds=0,
    final_share=0.5,
)
EFFORTS = {
    "quick": _QUICK,
    "full": replace(
        _QUICK, name="full", trials=30, finalists=3, rounds=(7, 16), noise=0.01, neighbours=True
    ),
}
_NOISY = 0.05
_SPARE_S = 60.0  # a noisy final may go on for so long beyond its fewest rounds


@dataclass(frozen=True, kw_only=True)
class ProgramWinner:
    kernel: str  # the space's name
    config: dict[str, Value]
    metric: float
    interval: tuple[float, float] | None
    start_metric: float | None  # of the start config, in the same final
    baseline_metric: float | None  # of the baseline command, in the same final
    metric_name: str
    unit: str
    build: str | None  # command lines for a shell in the TOML file's folder
    run: str


def tune_program(
    request: Request, space: Space, progress: Progress
) -> tuple[Path, Path | None, ProgramWinner]:
    """Returns the run folder and the lookup file too, which an unknown device does not have.

    A program that builds in place is left with the winning build.
    """
    spec = read_spec(space)
    _check_flags(request, spec, progress)
    aliases = {spec.name: Aliases(space.parameters)}
    run = _run_so_far(request, spec, aliases, progress)
    folder, device, lookup = request.folder / "runs" / run.manifest.id, run.manifest.device, None
    stored = incumbents(request.folder, device, spec, progress.warn) if device else []
    with ProgramSubject(spec) as subject:
        with RunWriter(folder, run.manifest, aliases) as writer:
            final = (run.finals or [_tune(request, subject, run, stored, writer, progress)])[-1]
        finish(folder, progress.warn)
        if (winner := final.at(final.winner)) is None:
            raise TunerError(f"no config passed; what each printed is in {folder / TRIALS}")
        if device:
            lookup = store_winner(request.folder, spec, run.manifest, final, progress.warn)
        if spec.builds_in_place and (build := subject.install(winner.candidate)).how != "ok":
            progress.warn(f"the winner's last build {build.cause}")
    start, baseline = final.at(final.baseline), next(iter(final.with_role("unfused")), None)
    if start is None:
        progress.warn("the start config failed, so the winner cannot be compared with it")
    if baseline and baseline.status != "ok":
        progress.warn(f"the baseline command gave no metric: {baseline.reason}")
    if final.noise and final.noise > _NOISY:
        progress.warn(f"the metric was noisy, so gains under {final.noise:.0%} went unseen")
    commands = spec.command_lines(winner.config)
    return (
        folder,
        lookup,
        ProgramWinner(
            kernel=winner.kernel,
            config=dict(winner.config),
            metric=winner.value,
            interval=winner.interval,
            start_metric=start.value if start else None,
            baseline_metric=baseline.metric if baseline else None,
            metric_name=spec.metric_name,
            unit=spec.unit,
            build=commands.build,
            run=commands.run,
        ),
    )


def _check_flags(request: Request, spec: ProgramSpec, progress: Progress) -> None:
    given = {
        "--workload": request.workloads,
        "--shape": request.shapes,
        "--kernel": request.kernels,
    }
    for flag, value in (given | {"--ray": request.ray}).items():
        if value:
            raise UsageError(f"{flag} is for kernels, and {spec.space.path.name} is a program")
    if "check" not in spec.commands:
        progress.warn("the space has no check, so correctness is not checked")
    for name in spec.unused_parameters():
        progress.warn(f"no command has {{{name}}}, so that parameter changes nothing")


def _run_so_far(
    request: Request, spec: ProgramSpec, aliases: dict[str, Aliases], progress: Progress
) -> Run:
    site = _site(request)
    if site.doubt:
        progress.warn(site.doubt + ", so the winner goes to no lookup file" * (not site.device))
    manifest = new_manifest(
        request,
        goal=spec.goal,
        versions=site.versions,
        device=site.device,
        machine=site.machine,
        metric_name=spec.metric_name,
        unit=spec.unit,
        spaces=(SpaceRecord(spec.name, spec.space.path.name, spec.space.text),),
    )
    allowed = functools.cache(lambda: {Candidate(spec.name, c) for c in spec.configs})
    run = resumed(request, manifest, progress, aliases, lambda found: found in allowed())
    # A final without a winner settles nothing, and more --trials may find one.
    return replace(run, finals=tuple(final for final in run.finals if final.winner is not None))


def _site(request: Request) -> Site:
    """A run that began without naming its card may hold another card's measurements."""
    site = find_site(request.device)
    runs = request.folder / "runs"
    earlier = latest_run(runs, request.key, site.device) if request.resume else None
    if earlier and earlier.manifest.device is None:
        doubt = site.doubt if site.device is None else f"run {earlier.manifest.id} names no device"
        return Site(None, earlier.manifest.machine, doubt=doubt)
    return site


def _tune(
    request: Request,
    subject: ProgramSubject,
    run: Run,
    stored: list[Config],
    writer: RunWriter,
    progress: Progress,
) -> Final:
    spec, effort, started = subject.spec, EFFORTS[request.effort.name], time.monotonic()
    budget_s, trials = request.budget_s or math.inf, request.trials or effort.trials
    starts, holders = ([Candidate(spec.name, c) for c in cs] for cs in (spec.starts, stored))
    participants = Participants(
        {spec.name: lambda: spec.configs},
        list(dict.fromkeys([*starts, *holders])),
        starts[0],
        holders,
        references=[Candidate(spec.name, BASELINE)] * ("baseline" in spec.commands),
        outward=True,
    )

    def on_extra_trial(trial: Trial) -> None:
        """Each took a build and a run, so its output is kept and `--resume` need not repeat it."""
        if trial.config != BASELINE:
            writer.add_trial(trial)
            progress.trial_ended(trial)

    contest = Contest(
        subject,
        participants,
        effort,
        trials=trials,
        seed=request.seed,
        earlier=run.trials,
        on_extra_trial=on_extra_trial,
    )
    trials = max(min(trials, len(spec.configs)), len(run.trials))
    progress.run_started(run.manifest, writer.folder, trials - len(run.trials), budget_s)
    progress.problem_started(spec.name, trials, run.trials)
    progress.note(f"Up to {trials} of {len(spec.configs)} configs, from {starts[0].config}")
    overrun = Overrun(budget_s, started + budget_s, progress.warn)

    def on_trial(trial: Trial) -> None:
        writer.add_trial(trial)
        if trial.status == "ok" and trial.candidate == starts[0]:
            progress.baseline_measured(enter(trial))
        progress.trial_ended(trial)
        if trial.status == "ok" and len(subject.seconds["run"]) == 1:
            search_s = _search_s(subject, trials - len(contest.screening.trials) - 1)
            search_s = min(search_s, budget_s * (1 - effort.final_share))
            rest_s = search_s + _final_s(subject, effort)
            if effort.neighbours:
                count = len(contest.screening.proposals.around(trial.candidate))
                rest_s += min(_neighbours_s(subject, count), max(budget_s - rest_s, 0))
            progress.duration_expected(rest_s)
            overrun.expect(rest_s)

    contest.screening.run(started + budget_s * (1 - effort.final_share), on_trial)
    progress.final_started()
    spare_s = max(_SPARE_S, 1.5 * _final_s(subject, effort))
    final = contest.decide(min(started + budget_s, time.monotonic() + spare_s), started + budget_s)
    if winner := final.at(final.winner):
        final = replace(final, commands=spec.command_lines(winner.config))
        around = contest.screening.proposals.around(winner.candidate) if effort.neighbours else []
        if missed := set(around) - {neighbour.candidate for neighbour in final.neighbours}:
            progress.warn(f"--budget ended before {len(missed)} of the {len(around)} neighbours")
    if better := contest.better_neighbour:
        progress.warn(
            f"{better.config} beat the winner after the last final; "
            "tune again to go on from this winner, or raise --trials"
        )
    writer.add_final(final := replace(final, seconds=round(time.monotonic() - started, 3)))
    progress.problem_ended(final)
    overrun.expect(0)
    return final


def _search_s(subject: ProgramSubject, trials: int) -> float:
    build_s = _mean_s(subject, "build") / subject.width
    return trials * (build_s + _mean_s(subject, "check") + _mean_s(subject, "run"))


def _final_s(subject: ProgramSubject, effort: Effort) -> float:
    """Its fewest rounds, of the finalists, the start, the baseline and a twin."""
    contenders = effort.finalists + 2 + ("baseline" in subject.spec.commands)
    return effort.rounds[0] * _round_s(subject, contenders)


def _neighbours_s(subject: ProgramSubject, count: int) -> float:
    """If the search has tried half of them. The winner and its twin are in their rounds too."""
    return _search_s(subject, count // 2) + FEW_ROUNDS * _round_s(subject, count + 2)


def _round_s(subject: ProgramSubject, contenders: int) -> float:
    """In place, most need a build."""
    rebuilds = contenders - 1 if subject.spec.builds_in_place else 0
    return rebuilds * _mean_s(subject, "build") + contenders * _mean_s(subject, "run")


def _mean_s(subject: ProgramSubject, step: Step) -> float:
    return statistics.fmean(subject.seconds[step] or [0.0])
