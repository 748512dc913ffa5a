#!/usr/bin/env python3
"""Says whether two source trees give the same binary and launch plan for every shipped entry.

\b
    git worktree add ../before HEAD~3
    python scripts/compare_kernels.py ../before .

It needs no GPU. OLD and NEW are checkouts, or files that --save wrote. Both compile the entries of
this checkout's results/, each into an empty cache. Exits with 1 if any kernel differs.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

RESULTS = Path(__file__).resolve().parent.parent / "results"


@dataclass(frozen=True)
class Digests:
    binary: str
    plan: str


@click.command(help=__doc__)
@click.argument("old", type=click.Path(exists=True, path_type=Path))
@click.argument("new", type=click.Path(exists=True, path_type=Path))
@click.option("--match", default="", help="Only the entries whose name holds this text.")
@click.option("--save", type=Path, help="A folder for old.json and new.json, to compare later.")
def main(old: Path, new: Path, match: str, save: Path | None) -> None:
    before, after = (digests_of(place, match) for place in (old, new))
    if save:
        save.mkdir(parents=True, exist_ok=True)
        for name, found in (("old.json", before), ("new.json", after)):
            (save / name).write_text(json.dumps(found, indent=1, default=vars))
    if not before:
        raise click.UsageError(f"no entry's name holds {match!r}")
    changed = 0
    for name in before | after:
        then, now = before.get(name), after.get(name)
        if then != now:
            changed += 1
            parts = ["presence"]
            if then and now:
                parts = [p for p in ("binary", "plan") if getattr(then, p) != getattr(now, p)]
            click.echo(f"{name}: changed {' and '.join(parts)}")
    binaries = len({found.binary for found in after.values()})
    click.echo(f"{len(after)} entries, {binaries} binaries; {changed} entries changed.")
    sys.exit(bool(changed))


def digests_of(place: Path, match: str) -> dict[str, Digests]:
    if place.is_file():
        text = place.read_text()
    elif not (place / "tuner").is_dir():
        raise click.UsageError(f"{place} is not a checkout: it has no folder tuner")
    else:
        with tempfile.TemporaryDirectory() as cache:
            # The cache's keys do not cover the compiler's flags, which a refactoring may change.
            variables = os.environ | {"PYTHONPATH": str(place.resolve()), "TUNER_CACHE": cache}
            words = [sys.executable, __file__, "--print-digests", match]
            done = subprocess.run(words, env=variables, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            raise click.ClickException(f"{place} could not compile the entries")
        text = done.stdout.decode()
    listed = json.loads(text).items()
    return {name: Digests(d["binary"], d["plan"]) for name, d in listed if match in name}


def print_digests(match: str) -> None:
    """Runs on another tree's package, so it uses only what release 0.1 already had."""
    import tuner
    from tuner import families
    from tuner.jit.build import Builder
    from tuner.store.lookup import read_lookup

    package = Path(tuner.__file__).parent
    assert package.parent == Path(os.environ["PYTHONPATH"]), f"{package} was imported instead"
    built_ins = getattr(families, "ALL_NAMES", families.NAMES)  # 0.1 had no backward families
    plan_text = repr  # in 0.1; the later function gives the same text for the same plan
    if (package / "store" / "digests.py").exists():
        from tuner.store.digests import plan_text

    pending = {}
    with Builder() as builder:
        for path in sorted(RESULTS.glob("*.json")):
            lookup = read_lookup(path)
            for entry in lookup.entries:
                choice, problem, device = entry.choices[-1], entry.problem, lookup.device
                name = f"{path.stem} {choice.kernel} {problem.as_shape()}"
                if choice.kernel in built_ins and match in name:
                    family, variant = families.built_in(choice.kernel), problem.variant()
                    config = family.complete(choice.config)
                    plan = plan_text(family.plan(problem, variant, config, device))
                    build = builder.submit(family.source(variant, config, device))
                    pending[name] = build, hashlib.sha256(plan.encode()).hexdigest()[:16]
        found = {
            name: Digests(build.result().digest[:16], plan_digest)
            for name, (build, plan_digest) in pending.items()
        }
    print(json.dumps(found, default=vars))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--print-digests"]:
        print_digests(sys.argv[2])
    else:
        main()
