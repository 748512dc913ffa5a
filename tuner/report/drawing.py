"""Matplotlib figures as SVG for a page: scalable, in the page's ink, and with real text."""

import html
import io
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

# These read on a light and on a dark page, and to the colour-blind.
PALETTE = ("#2f7ed8", "#e0762b", "#1fa187", "#c85a9e", "#8d77d9", "#b59a1a", "#56b4e9", "#d1495b")
GREY = "#8a94a0"
INK = "#010203"  # stands for the colour of the page's text

_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GREY,
    "grid.alpha": 0.2,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def svg(name: str, draw: Callable[[Axes], None], titles: Mapping[str, str]) -> str:
    """A point whose URL is a key of `titles` links to that place, and has that tooltip."""
    text = io.StringIO()
    # The salt keeps the ids of two figures apart, and the same from one build to the next.
    style = _STYLE | {"svg.hashsalt": name}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts set the text
        figure = Figure(figsize=(4.2, 3.0))
        draw(figure.add_axes((0.17, 0.15, 0.8, 0.82)))
        figure.patch.set_visible(False)
        figure.axes[0].patch.set_visible(False)
        FigureCanvasSVG(figure).print_svg(text)
    return _inlined(text.getvalue(), name, titles)


def logarithmic(axis: Axis, base: int, span: float, text: Callable[[float], str]) -> None:
    """Plain numbers on an axis whose ends differ by the factor `span`."""
    between = (1.0, 2.0, 5.0) if base == 10 and span < 300 else (1.0,)
    axis.set_major_locator(LogLocator(base, between, numticks=8))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def _inlined(text: str, name: str, titles: Mapping[str, str]) -> str:
    def link(match: re.Match[str]) -> str:
        return f'<a href="{match[1]}"><title>{html.escape(titles[match[1]])}</title>'

    def tidy(tag: re.Match[str]) -> str:
        short = re.sub(r"(\.\d\d)\d+", r"\1", " ".join(tag[0].split()))
        short = re.sub(r"font-family: [^;\"]*;? ?", "", short)
        return re.sub(r"font: ([\d.]+px)[^;\"]*", r"font-size: \1", short)

    box = re.findall('viewBox="[^"]*"', text)[0]
    body = text[text.index('<g id="figure') :].replace(INK, "currentColor")
    body = re.sub(r'(?<=<g) id="[^"]*"|(?<=>)\s+(?=<)', "", body)
    body = re.sub(r'<a xlink:href="([^"]*)"[^>]*>', link, re.sub("<[^>]*>", tidy, body))
    return f'<svg {box} role="img" aria-label="{html.escape(name)}" stroke-linejoin="round">{body}'
