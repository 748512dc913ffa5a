"""One family's default configs against one of PyTorch's back ends, both at sustained power.

\b
    python -m scripts.bench_family mma.backward flash --workload training --group "llm backward"

`bench` gives long samples only to the fastest back end. This shows how a portable family stands
against the one that other cards have.
"""

import statistics

import click

from scripts.turns import in_turns
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.workload import read_workload
from tuner.families import built_ins
from tuner.jit.build import Builder
from tuner.jit.cases import Case
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.jit.rotation import Rotation


@click.command(help=__doc__)
@click.argument("name", metavar="FAMILY", type=click.Choice(list(built_ins())))
@click.argument("back_end")
@click.option("--workload", required=True)
@click.option("--group", help="Only this group of its rows.")
def main(name: str, back_end: str, workload: str, group: str | None) -> None:
    backend, family, leads = open_backend(), built_ins()[name], []
    device = backend.device
    if (peer := family.operation.baseline("torch", Config(backend=back_end))) is None:
        raise click.UsageError(f"PyTorch has no back end {back_end!r}")
    rows = (row for row in read_workload(workload) if group in (None, row.group))
    problems = [row.problem for row in rows if not family.refusal(row.problem, device)]
    configs = {p: family.starts(p, p.variant(), device)[0] for p in problems}
    with Builder() as builder:
        builds = {
            p: builder.submit(family.source(p.variant(), configs[p], device)) for p in configs
        }
        binaries = {problem: build.result() for problem, build in builds.items()}
    for problem, config in configs.items():
        rotation = Rotation(problem, backend)
        first = rotation.sets[0]
        if (theirs := peer.bind(first)) is None:
            continue
        kernel = Kernel(backend, family, problem.variant(), config, binaries[problem])
        if fault := check(kernel, [Case("the timed shape", first)]).fault:
            raise click.ClickException(f"{problem}: {fault}")
        for inputs in rotation.sets:
            peer.prepare(theirs, inputs)
        timers = {name: rotation.timer(kernel.attend(first)), back_end: rotation.timer(theirs)}
        ours_us, theirs_us = in_turns(timers, len(rotation.sets)).values()
        leads.append(theirs_us / ours_us)
        print(f"{problem!s:60} {ours_us:10.1f} {theirs_us:10.1f} us {leads[-1]:5.2f}x", flush=True)
        del timers
        backend.release_memory()
    if not leads:
        raise click.UsageError(f"{name} and {back_end} have no row of {workload} in common")
    print(f"On {device.name}: {statistics.geometric_mean(leads):.2f}x, worst {min(leads):.2f}x")


if __name__ == "__main__":
    main()
