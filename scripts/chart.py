"""Draws the README's chart from outputs of `python -m tuner bench --json`, one for each card."""

import statistics
from pathlib import Path

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scripts.benches import Bench, read_benches


def draw(axes: Axes, bench: Bench) -> None:
    labels = []
    for level, (name, ratios) in enumerate(bench.speed_ups.items()):
        mean = statistics.geometric_mean(ratios)
        axes.barh(level, mean, height=0.6, color="#bcd4ee")
        axes.plot(ratios, [level] * len(ratios), "o", color="#1c4f8a", markersize=3.5)
        labels.append(f"{name}  {mean:.2f}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_title(f"{bench.card}, PyTorch {bench.pytorch}", loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)


@click.command(help=__doc__)
@click.argument("benches", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.argument("chart", type=click.Path(path_type=Path))
def main(benches: tuple[Path, ...], chart: Path) -> None:
    if chart.suffix == ".json":
        raise click.UsageError(f"the last argument is the picture to write, not {chart}")
    figure = Figure(figsize=(5 * len(benches), 2.7), layout="constrained")
    (panels,) = figure.subplots(ncols=len(benches), sharex=True, squeeze=False)
    for axes, bench in zip(panels, read_benches(benches), strict=True):
        draw(axes, bench)
    figure.supxlabel(
        "speed-up over PyTorch's fastest; a dot is a shape, a bar the geometric mean",
        fontsize="medium",
    )
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
