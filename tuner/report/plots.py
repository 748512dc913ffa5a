"""The page's figures. One that a run has no data for is left out."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from tuner.core.problem import Problem
from tuner.core.text import printable
from tuner.report import why
from tuner.report.document import Figure
from tuner.report.drawing import GREY, INK, PALETTE, logarithmic, svg
from tuner.report.importance import importance
from tuner.report.subjects import Tuned
from tuner.report.wording import MICROSECONDS, TIMES, counted

Legend = Sequence[tuple[str, str]]

_MOST_BARS = 12
_LONGEST_LABEL = 18


def figures(tuned: list[Tuned]) -> list[Figure]:
    searched = [s for s in tuned if any(trial.status == "ok" for trial in s.trials)]
    is_one = len(searched) == 1 or not all(subject.problem for subject in searched)
    found = [
        None if not searched else _one_search(searched[0]) if is_one else _searches(searched),
        _importance(tuned),
        _roofline(why.points(tuned)),
        _speed_up(tuned, "length", "key length", lambda problem: problem.kv_len),
        _speed_up(tuned, "batch", "batch", lambda problem: problem.batch),
    ]
    return [figure for figure in found if figure]


def _figure(
    title: str,
    caption: str,
    draw: Callable[[Axes], None],
    legend: Legend = (),
    linked: Sequence[Tuned] = (),
) -> Figure:
    titles = {_place(shape): f"{shape.number}. {shape.title}" for shape in linked}
    return Figure(title, caption, svg(title, draw, titles), tuple(legend))


def _place(shape: Tuned) -> str:
    return f"#shape-{shape.number}"


def _values(subject: Tuned) -> pd.Series:
    """By the trial's number; NaN where it failed."""
    values = [trial.value if trial.status == "ok" else np.nan for trial in subject.trials]
    return pd.Series(values, index=range(1, len(values) + 1))


def _best_so_far(subject: Tuned) -> pd.Series:
    values = _values(subject)
    return (values.cummin() if subject.goal == "min" else values.cummax()).ffill()


def _steps(axes: Axes, line: pd.Series, **style: object) -> None:
    corners = line[(line != line.shift()) | (line.index == line.index[-1])].dropna()
    axes.plot(corners.index, corners.to_numpy(), drawstyle="steps-post", **style)  # type: ignore[arg-type]
    axes.set_xlabel("trials")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _one_search(subject: Tuned) -> Figure:
    values, baseline = _values(subject).dropna(), subject.baseline
    legend = [(PALETTE[0], "best so far"), (GREY, "one trial")]
    legend += [(PALETTE[1], subject.rivals if subject.problem else "the start")] if baseline else []

    def draw(axes: Axes) -> None:
        shown = values.iloc[:: 1 + len(values) // 400]  # each point costs the file 100 bytes
        axes.plot(shown.index, shown.to_numpy(), "o", markersize=3, color=GREY, alpha=0.6)
        _steps(axes, _best_so_far(subject), color=PALETTE[0], linewidth=2)
        if baseline:
            axes.axhline(baseline.value, color=PALETTE[1], linestyle="--", linewidth=1.2)
        axes.set_ylabel(f"time ({MICROSECONDS})" if subject.problem else subject.metric_heading)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
        if values.min() > 0 and (span := values.max() / values.min()) > 8:
            axes.set_yscale("log")
            logarithmic(axes.yaxis, 10, span, _short)

    caption = "The search's own rough measurements; the final measures the best again."
    return _figure("Best so far against trials", caption, draw, legend)


def _searches(shapes: list[Tuned]) -> Figure:
    lines = [(best := _best_so_far(shape)).iloc[-1] / best for shape in shapes]
    are_few = len(shapes) <= len(PALETTE)
    legend = [(c, f"{s.number}. {s.title}") for c, s in zip(PALETTE, shapes, strict=False)]

    def draw(axes: Axes) -> None:
        for position, line in enumerate(lines):
            style = {"color": PALETTE[position]} if are_few else {"color": GREY, "alpha": 0.4}
            _steps(axes, line, linewidth=1.6 if are_few else 0.8, **style)
        if not are_few:
            median = pd.concat(lines, axis="columns").sort_index().ffill().median(axis="columns")
            _steps(axes, median, color=PALETTE[0], linewidth=2.2)
        axes.set_ylabel("speed, of the best found")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.4g}%"))

    caption = "A line that still climbs at its end would gain from more trials."
    summary = [(PALETTE[0], f"median of {counted(len(shapes), 'shape')}"), (GREY, "one shape")]
    return _figure("Best so far against trials", caption, draw, legend if are_few else summary)


def _importance(tuned: list[Tuned]) -> Figure | None:
    shares = importance(tuned).head(_MOST_BARS)
    if shares.empty:
        return None
    names = [printable(str(name))[:_LONGEST_LABEL] for name in shares.index]

    def draw(axes: Axes) -> None:
        left = 0.05 + 0.02 * max(map(len, names))
        axes.set_position((left, 0.15, 0.95 - left, 0.82))
        axes.barh(range(len(names)), shares.to_numpy(), height=0.65, color=PALETTE[0])
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(max(len(names), 5) - 0.4, -0.6)
        axes.grid(axis="y", visible=False)
        axes.set_xlabel("share of the explained variance")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    caption = "Estimated by an additive model of the winning kernel's trials in the search."
    return _figure("Parameter importance", caption, draw)


def _roofline(points: list[why.Point]) -> Figure | None:
    if not points:
        return None
    roofs = {point.dtype: point.ceilings for point in points}
    colours = dict(zip(roofs, PALETTE, strict=False))
    ridges = {dtype: c.flops_per_second / c.bytes_per_second for dtype, c in roofs.items()}
    across = [*ridges.values(), *(point.flops_per_byte for point in points)]

    def draw(axes: Axes) -> None:
        for dtype, roof in roofs.items():
            x = np.array([min(across) / 2, ridges[dtype], max(across) * 2])
            y = np.minimum(x * roof.bytes_per_second, roof.flops_per_second) / 1e12
            axes.plot(x, y, color=colours[dtype], linewidth=1.2, alpha=0.7)
        for point in points:
            spot = (point.flops_per_byte, point.flops_per_second / 1e12)
            _dot(axes, point.shape, spot, colours[point.dtype], len(points))
        axes.set(xscale="log", yscale="log", xlabel="FLOP a byte", ylabel="TFLOP/s")
        for axis in (axes.xaxis, axes.yaxis):
            low, high = axis.get_view_interval()
            logarithmic(axis, 10, high / low, _short)

    caption = "Our best config of each shape, under the measured ceilings."
    legend = [(colour, dtype) for dtype, colour in colours.items()]
    return _figure("Roofline", caption, draw, legend, [point.shape for point in points])


def _speed_up(
    tuned: list[Tuned], name: str, label: str, size: Callable[[Problem], int]
) -> Figure | None:
    fused = any(shape.baseline for shape in tuned)
    spots = [
        (shape, shape.problem.causal, (size(shape.problem), ratio))
        for shape in tuned
        if shape.problem
        if (ratio := shape.speed_up(shape.own, shape.baseline if fused else shape.unfused))
    ]
    if not spots:
        return None
    sizes, ratios = zip(*(spot for *_, spot in spots), strict=True)

    def draw(axes: Axes) -> None:
        axes.axhline(1, color=GREY, linewidth=1.2)
        for shape, causal, spot in spots:
            _dot(axes, shape, spot, PALETTE[causal], len(spots))
        axes.set_xscale("log", base=2)
        axes.set(xlim=(min(sizes) / 1.8, max(sizes) * 1.8), ylim=(0, 1.15 * max(1, *ratios)))
        axes.set(xlabel=label, ylabel="speed-up")
        logarithmic(axes.xaxis, 2, 1, functools.partial(_short, thousand=1024))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{TIMES}"))

    rival = f"{tuned[0].rivals}'s fastest back end" if fused else "unfused attention"
    caption = f"Our best config against {rival}, which wins below the line."
    kinds = sorted({causal for _, causal, _ in spots})
    legend = [(PALETTE[causal], "causal" if causal else "not causal") for causal in kinds]
    return _figure(f"Speed-up against {name}", caption, draw, legend, [s for s, *_ in spots])


def _dot(axes: Axes, shape: Tuned, spot: tuple[float, float], colour: str, count: int) -> None:
    """With the shape's number, where there are few enough to read."""
    axes.plot(*spot, "o", markersize=6, color=colour, mew=0, alpha=0.85, url=_place(shape))
    if count <= len(PALETTE):
        axes.annotate(str(shape.number), spot, (5, -3), textcoords="offset points", color=INK)


def _short(value: float, thousand: int = 1000) -> str:
    for power, prefix in ((3, "G"), (2, "M"), (1, "k")):
        if abs(value) >= thousand**power:
            return f"{value / thousand**power:.4g}{prefix}"
    return f"{value:.4g}"
