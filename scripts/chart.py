#!/usr/bin/env python3
"""Draws the README's chart from outputs of `python -m tuner bench --json`, one for each card."""

import json
import statistics
from pathlib import Path
from typing import Any

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def speed_up(row: dict[str, Any]) -> float:
    """Over the fastest of PyTorch's back ends and unfused attention."""
    times = [peer["time_us"] for peer in row["backends"].values() if peer["time_us"]]
    return min(times) / row["served"]["time_us"]


def draw(axes: Axes, results: dict[str, Any]) -> None:
    groups: dict[str, list[float]] = {}
    for row in results["rows"]:
        groups.setdefault(row["group"], []).append(speed_up(row))
    labels = []
    for level, (name, ratios) in enumerate(groups.items()):
        mean = statistics.geometric_mean(ratios)
        axes.barh(level, mean, height=0.6, color="#bcd4ee")
        axes.plot(ratios, [level] * len(ratios), "o", color="#1c4f8a", markersize=3.5)
        labels.append(f"{name}  {mean:.2f}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_title(
        f"{results['device']['name']}, PyTorch {results['versions']['torch']}",
        loc="left",
        fontsize="medium",
    )
    axes.spines[["top", "right"]].set_visible(False)


@click.command(help=__doc__)
@click.argument("benches", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.argument("chart", type=click.Path(path_type=Path))
def main(benches: tuple[Path, ...], chart: Path) -> None:
    if chart.suffix == ".json":
        raise click.UsageError(f"the last argument is the picture to write, not {chart}")
    figure = Figure(figsize=(5 * len(benches), 2.7), layout="constrained")
    (panels,) = figure.subplots(ncols=len(benches), sharex=True, squeeze=False)
    for axes, bench in zip(panels, benches, strict=True):
        try:
            draw(axes, json.loads(bench.read_text()))
        except (KeyError, TypeError, ValueError):
            raise click.UsageError(f"{bench} is not the output of `bench --json`") from None
    figure.supxlabel(
        "speed-up over PyTorch's fastest; a dot is a shape, a bar the geometric mean",
        fontsize="medium",
    )
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
