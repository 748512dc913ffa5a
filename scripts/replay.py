#!/usr/bin/env python3
"""Replays the search against a table of measured configs, beside random search.

The table has a column for each parameter and `time_ms`, which is empty for a failure. A run's
trials.csv will do too; each of its problems is then replayed on its own.
"""

import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd

from tuner.cli.output import json_option, print_json
from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.core.text import read_text
from tuner.operations import libraries
from tuner.search.sampler import Proposer
from tuner.store.run import read_manifest


@dataclass(frozen=True)
class Sweep:
    problem: str
    candidates: list[Config]
    costs: list[float | None]

    def score(self, tried: Sequence[int]) -> float:
        """The best of these candidates as a fraction of the optimum; 0 if all of them failed."""
        found = min(filter(None, (self.costs[index] for index in tried)), default=math.inf)
        return min(filter(None, self.costs)) / found


def read_sweeps(path: Path) -> list[Sweep]:
    text = read_text(path)
    try:
        table = pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise UsageError(f"{path.name}: {error}") from None
    if "time_ms" in table:
        costs = _positive(table.pop("time_ms"), path)
    elif {"problem", "kernel", "status", "time_us"} <= set(table):
        table = table[~table["kernel"].isin(list(libraries()))]
        costs = _run_costs(table, path)
        table = table.iloc[:, : list(table).index("status")]
    else:
        raise UsageError(f"{path.name} has no time_ms column, and is not a run's trials.csv")
    problems = table.pop("problem") if "problem" in table else pd.Series(path.stem, table.index)
    if table.columns.empty:
        raise UsageError(f"{path.name} has no column for a parameter")
    sweeps = [
        _sweep(str(problem), rows, costs[rows.index])
        for problem, rows in table.convert_dtypes().groupby(problems, sort=False)
    ]
    if not (measured := [sweep for sweep in sweeps if any(sweep.costs)]):
        raise UsageError(f"{path.name} holds no config that was measured")
    return measured


def _run_costs(table: pd.DataFrame, path: Path) -> pd.Series:
    passed = table["status"] == "ok"
    if table["time_us"].notna().any() or "metric" not in table:
        return _positive(table["time_us"].where(passed), path)
    metrics = _positive(table["metric"].where(passed), path)
    return 1 / metrics if read_manifest(path.parent).goal == "max" else metrics


def _positive(column: pd.Series, path: Path) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    for row, cell in column[column.notna() & ~numbers.between(0, math.inf, "neither")].items():
        raise UsageError(f"{path.name} row {row + 1}: {column.name} {cell!r} is not above 0")
    return numbers


def _sweep(problem: str, rows: pd.DataFrame, costs: pd.Series) -> Sweep:
    configs = [
        Config({name: value for name, value in row.items() if value is not None})
        for row in rows.to_dict("records")
    ]
    latest = {c: None if pd.isna(cost) else cost for c, cost in zip(configs, costs, strict=True)}
    return Sweep(problem, list(latest), list(latest.values()))


def search(sweep: Sweep, trials: int, seed: int, batch: int) -> list[int]:
    proposer = Proposer(sweep.candidates, seed=seed)
    tried: list[int] = []
    while asked := proposer.ask(min(batch, trials - len(tried))):
        for index in asked:
            proposer.tell(index, sweep.costs[index])
        tried += asked
    return tried


def random_search(sweep: Sweep, trials: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(len(sweep.costs))[:trials].tolist()


def summary(scores: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(scores), "worst": min(scores)}


@click.command(help=__doc__)
@click.argument("csv", type=click.Path(path_type=Path))
@click.option("--trials", type=click.IntRange(1), default=100, show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=10, show_default=True)
@click.option(
    "--batch", type=click.IntRange(1), default=8, show_default=True, help="Configs asked at once."
)
@json_option
def main(csv: Path, trials: int, seeds: int, batch: int, as_json: bool) -> None:
    try:
        sweeps = read_sweeps(csv)
    except UsageError as error:
        raise click.UsageError(str(error)) from None
    ours, random, problems = [], [], []
    for sweep in sweeps:
        ours += [sweep.score(search(sweep, trials, seed, batch)) for seed in range(seeds)]
        random += [sweep.score(random_search(sweep, trials, seed)) for seed in range(seeds)]
        facts = {"problem": sweep.problem, "configs": len(sweep.candidates)}
        problems.append(facts | summary(ours[-seeds:]) | {"random": summary(random[-seeds:])})
    result = summary(ours) | {"random": summary(random), "trials": trials, "seeds": seeds}
    if as_json:
        print_json(result | {"problems": problems})
    else:
        click.echo(f"Fraction of the optimum after {trials} trials, over {seeds} seeds")
        table = pd.json_normalize(problems, sep=" ")
        click.echo(table.to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
