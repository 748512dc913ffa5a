"""A report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence

import jinja2

from tuner.core.text import printable
from tuner.report.document import Code, Document, Figure, parts


def page(document: Document, figures: Sequence[Figure]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tuner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "parts": parts,
        "printable": printable,
        "kind": lambda block: type(block).__name__,
    }
    environment.tests["code"] = lambda text: isinstance(text, Code)
    return environment.get_template("report.html").render(document=document, figures=figures)
