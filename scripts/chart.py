#!/usr/bin/env python3
"""Draws the README's chart from the output of `python -m tuner bench --json`."""

import json
import statistics
from pathlib import Path
from typing import Any

import click
import matplotlib
from matplotlib.figure import Figure


def speed_up(row: dict[str, Any]) -> float:
    """Over the fastest of PyTorch's back ends and unfused attention."""
    times = [peer["time_us"] for peer in row["backends"].values() if peer["time_us"]]
    return min(times) / row["served"]["time_us"]


@click.command(help=__doc__)
@click.argument("bench", type=click.Path(exists=True, path_type=Path))
@click.argument("chart", type=click.Path(path_type=Path))
def main(bench: Path, chart: Path) -> None:
    results = json.loads(bench.read_text())
    groups: dict[str, list[float]] = {}
    for row in results["rows"]:
        groups.setdefault(row["group"], []).append(speed_up(row))
    means = {name: statistics.geometric_mean(ratios) for name, ratios in groups.items()}
    names = sorted(groups, key=means.__getitem__)

    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    axes = figure.subplots()
    for level, name in enumerate(names):
        axes.barh(level, means[name], height=0.6, color="#bcd4ee")
        axes.plot(groups[name], [level] * len(groups[name]), "o", color="#1c4f8a", markersize=3.5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), [f"{name}  {means[name]:.2f}x" for name in names])
    axes.set_xlabel("speed-up over PyTorch's fastest; a dot is a shape, a bar the geometric mean")
    axes.set_title(
        f"{results['device']['name']}, PyTorch {results['versions']['torch']}", loc="left"
    )
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
