"""A report as HTML."""

import functools
import re
import uuid
from pathlib import Path

import jinja2

from .._findings.finding import Finding, Location
from .._findings.sources import line_at
from .._findings.text import neutral
from . import drawing
from .grid import Grid
from .plot import Plot
from .table import Table


def _excerpt(place: Location, around: int) -> list[tuple[int, str]]:
    if place.doubt and not place.text:
        return []
    numbers = range(max(place.line - around, 1), place.line + around + 1)
    lines = [(number, line_at(place.file, number).rstrip()) for number in numbers]
    while lines and not lines[-1][1]:
        lines.pop()
    while lines and not lines[0][1]:
        lines.pop(0)
    return lines


def _pieces(text: str) -> list[tuple[str, bool]]:
    """Each with whether it is code: what stands in backticks, or indented on a line of its own."""
    parts = re.split(r"`([^`\n]+)`|(?<=\n    )(.+)", text)
    return [(part, index % 3 > 0) for index, part in enumerate(parts) if part]


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html", globals={"excerpt": _excerpt, "pieces": _pieces, "box": drawing})


def render(
    subject: str,
    verdict: str,
    findings: list[Finding],
    tables: list[Table],
    plots: list[Plot],
    grids: list[Grid],
    page: bool,
) -> str:
    """A whole page, or a part for a notebook, where several reports share one page and so one set of ids."""
    return neutral(
        _template().render(
            subject=subject,
            verdict=verdict,
            findings=findings,
            tables=tables,
            drawings=[drawing.Drawing(plot) for plot in plots],
            grids=grids,
            page=page,
            anchor="finding" if page else f"finding-{uuid.uuid4().hex[:8]}",
        )
    )
