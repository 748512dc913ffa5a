"""The main job: tune a workload, and write its lookup entries and its run folder."""

import functools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.core.config import Value
from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.core.target import read_users_space
from tuner.core.workload import Row
from tuner.families import built_ins
from tuner.families.family import Family
from tuner.families.user import user_kernel
from tuner.families.user_function import PythonKernel
from tuner.jobs import report
from tuner.jobs.tune.coverage import covering_rows
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.resume import latest_run
from tuner.jobs.tune.sizing import fitted
from tuner.jobs.tune.user_kernels import with_kernel
from tuner.measuring.supervisor import Supervisor
from tuner.store.records import Ceilings, Final, Manifest
from tuner.store.run import read_run

if TYPE_CHECKING:
    from tuner.jobs.program.search import ProgramWinner
    from tuner.jobs.tune.campaign import Campaign

Shape = str | Mapping[str, Value]
Workload = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Winner:
    problem: dict[str, Any]  # as in a lookup entry
    kernel: str
    config: dict[str, Value]
    time_us: float | None
    interval_us: tuple[float, float] | None
    baseline_us: float | None  # of PyTorch's fastest fused back end, in the same final


@dataclass(frozen=True)
class Result:
    run: Path
    lookup: Path | None
    winners: Sequence["Winner | ProgramWinner"]
    others: Sequence["Result"] = ()  # on a fleet, one for each further model of device


def tune(
    *,
    quick: bool = False,
    full: bool = False,
    workload: Workload | Iterable[Workload] | None = None,
    shape: Shape | Iterable[Shape] = (),
    kernel: str | Iterable[str] = (),
    space: str | os.PathLike[str] | None = None,
    device: str | None = None,
    out: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    budget: float | None = None,
    seed: int = 0,
    resume: bool = False,
    ray: str | None = None,
) -> Result:
    """What `python -m tuner` does, with its flags as keywords. A shape may be a dict too.

    Raises ValueError for a bad argument or input file. This process serves the new entries at once.
    """
    shapes = [shape] if isinstance(shape, str | Mapping) else shape or ()
    workloads = [workload] if isinstance(workload, str | os.PathLike) else workload or ()
    request = Request(
        quick=quick,
        full=full,
        workload=tuple(os.fspath(name) for name in workloads),
        shapes=tuple(map(_shape_text, shapes)),
        kernels=(kernel,) if isinstance(kernel, str) else tuple(kernel or ()),
        space=None if space is None else Path(space),
        device=None if device is None else str(device),
        out=None if out is None else Path(out),
        trials=trials,
        budget_s=budget,
        seed=seed,
        resume=resume,
        ray=ray,
    )
    try:
        return run(request, Progress())
    finally:
        if catalog := sys.modules.get("tuner.runtime.catalog"):
            catalog.refresh()


def run(
    request: Request, progress: Progress, families: Mapping[str, Family] | None = None
) -> Result:
    space = read_users_space(request.space) if request.space else None
    try:
        if space and "command" in space.targets:
            from tuner.jobs.program.search import tune_program

            folder, lookup, winner = tune_program(request, space, progress)
            return Result(folder, lookup, [winner])
        request.rows()  # a bad workload is refused before a worker is started for it
        families = families or built_ins()
        if space:
            families = with_kernel(families, user_kernel(space), request.kernels)
        campaigns = (_on_a_fleet if request.ray else _on_this_machine)(request, families, progress)
    except KeyboardInterrupt:
        hint = f"No finished trial is lost. To go on:\n  {request.command} --resume"
        raise KeyboardInterrupt(hint) from None

    first, *others = (_result(campaign, progress) for campaign in campaigns)
    if not any(_with_a_pass(campaign.folder) for campaign in campaigns):
        raise TunerError(f"nothing could be tuned; the run is in {first.run}")
    return replace(first, others=others)


def _on_this_machine(
    request: Request, families: Mapping[str, Family], progress: Progress
) -> list["Campaign"]:
    started = time.monotonic()
    with Supervisor(request.device) as supervisor:
        for family in families.values():
            if isinstance(family, PythonKernel):
                supervisor.first_calls.prepare(family, request.trials or request.effort.trials)
        # Optuna and SciPy load here, while the worker is loading PyTorch.
        from tuner.jobs.tune.by_class import ClassRun
        from tuner.jobs.tune.campaign import Campaign

        report.warm_up()
        rows = _rows(request, supervisor.facts.device, supervisor.ceilings, families)
        campaign = Campaign(request, rows, families, supervisor.facts, progress)
        for warning in supervisor.facts.warnings:
            progress.warn(warning)
        with campaign.open():
            if campaign.is_by_class:
                ClassRun(campaign, supervisor, progress).run(started)
            else:
                campaign.run_on(supervisor, started)
    return [campaign]


def _on_a_fleet(
    request: Request, families: Mapping[str, Family], progress: Progress
) -> list["Campaign"]:
    from tuner.jobs.fleet.entry import tune_fleet

    return tune_fleet(request, families, progress, functools.partial(_rows, families=families))


def _result(campaign: "Campaign", progress: Progress) -> Result:
    report.finish(campaign.folder, progress.warn)
    for warning in _warnings(campaign.manifest, campaign.finals, _with_a_pass(campaign.folder)):
        progress.warn(warning)
    listed = (row.problem for row in campaign.manifest.workload)
    problems = [problem for problem in listed if problem.as_shape() in campaign.finals]
    if kept := list(filter(campaign.is_outranked, problems)):
        progress.warn(
            f"{kept[0] if len(kept) == 1 else f'{len(kept)} problems'}: the lookup file keeps its "
            "entry, which is newer than this run; a new run would challenge it"
        )
    winners = [winner for problem in problems if (winner := _winner(campaign, problem))]
    return Result(campaign.folder, campaign.lookup, winners)


def _rows(
    request: Request,
    device: Device,
    ceilings: Callable[[str], Ceilings],
    families: Mapping[str, Family],
) -> list[Row]:
    rows = request.rows(on_cpu=device.vendor == "cpu")
    if not request.is_default_workload:
        return rows
    # Another measurement could give other sizes.
    if request.resume and (earlier := latest_run(request.folder / "runs", request.key, device)):
        return list(earlier.manifest.workload)
    if not request.covers_device:
        return fitted(rows, device, ceilings)
    asked = (families[name] for name in request.asked_families(families))
    return covering_rows(device, ceilings, asked)


def _winner(campaign: "Campaign", problem: Problem) -> Winner | None:
    """Only what the lookup file holds is reported as a winner."""
    final, entry = campaign.finals[problem.as_shape()], campaign.stored(problem)
    winner, baseline = final.at(final.winner), final.at(final.baseline)
    if winner is None or entry is None:
        return None
    if campaign.is_outranked(problem):
        return Winner(
            problem=problem.stated(),
            kernel=entry.kernel,
            config=dict(entry.config),
            time_us=entry.time_us,
            interval_us=entry.interval_us,
            baseline_us=entry.baseline.time_us if entry.baseline else None,
        )
    return Winner(
        problem=problem.stated(),
        kernel=winner.kernel,
        config=dict(winner.config),
        time_us=winner.time_us,
        interval_us=winner.interval,
        baseline_us=baseline.time_us if baseline else None,
    )


def _with_a_pass(folder: Path) -> set[str]:
    """The problems on which a config passed. An older entry may win a final without that."""
    return {trial.problem for trial in read_run(folder).trials if trial.status == "ok"}


def _warnings(manifest: Manifest, finals: Mapping[str, Final], passed: set[str]) -> list[str]:
    """Each once, with the problems that it is about."""
    about: dict[str, list[str]] = defaultdict(list)
    for row in manifest.workload:
        if (final := finals.get(row.problem.as_shape())) is None:
            continue
        texts = [f"skipped: {final.skipped}"] if final.skipped else list(final.notes)
        if not final.skipped and (final.own is None or final.problem not in passed):
            texts.append("no config of ours passed; trials.csv gives the reasons")
        for name in final.idle_parameters:
            kernel, _, parameter = name.rpartition(".")
            texts.append(f"the parameter {parameter} of {kernel} changes neither code nor launch")
        for text in texts:
            about[text].append(str(row.problem))
    return [
        f"{titles[0] if len(titles) == 1 else f'{len(titles)} problems'}: {text}"
        for text, titles in about.items()
    ]


def _shape_text(shape: Shape) -> str:
    if isinstance(shape, str):
        return shape
    return ",".join(f"{name}={value}" for name, value in shape.items() if value is not None)
