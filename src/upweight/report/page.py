"""The content model of a report page, and its rendering to HTML."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
lazy from matplotlib import rc_context

from upweight.base.version import __version__
from upweight.data.formatting import MAGNITUDES, escape_control_characters, format_cell, format_time
lazy from upweight.plots.style import StandaloneFigure

type Status = Literal["good", "neutral", "alert"]

_MAX_TABLE_ROWS = 30
# At these widths, a chart's 9-point text is legible on a phone and on a desktop.
_NARROW_INCHES, _WIDE_INCHES = 4.4, 9.4
_SVG_METADATA_KEYS = ("Creator", "Date", "Format", "Type")
# Indentation, and group ids, which would repeat from chart to chart.
_SVG_REMOVABLE = re.compile(r'(?<=<g) id="[^"]*"|^ +', re.MULTILINE)


@dataclass(frozen=True)
class Chart:
    """`draw(on=figure)` draws the chart. A wide chart is also drawn narrow, for phones."""

    draw: Callable[..., object]
    caption: str
    is_wide: bool = False


@dataclass(frozen=True)
class CaptionedTable:
    """The first `key_column_count` columns identify a row, and get no thousands separator."""

    frame: pl.DataFrame
    caption: str = ""
    key_column_count: int = 0


@dataclass(frozen=True)
class Section:
    """A titled part of a page. An empty section is not rendered."""

    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[CaptionedTable] = ()
    charts: Sequence[Chart] = ()


@dataclass(frozen=True)
class Page:
    """A report. `status` sets the color of the box with `headline` and `details`."""

    title: str
    headline: str
    details: Sequence[str]
    sections: Sequence[Section]
    notes: Sequence[str]
    configuration: Sequence[str]
    status: Status = "neutral"


def render_template(name: str, **context: object) -> str:
    """Render a file of `report/templates`, with HTML autoescaping."""
    return _get_environment().get_template(name).render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("upweight.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_cell": format_cell,
        "format_compact_cell": _format_compact_cell,
        "format_time": format_time,
        "escape_controls": escape_control_characters,
        "render_svg": _render_svg,
    }
    environment.globals |= {
        "MAX_TABLE_ROWS": _MAX_TABLE_ROWS,
        "NARROW_INCHES": _NARROW_INCHES,
        "WIDE_INCHES": _WIDE_INCHES,
        "VERSION": __version__,
    }
    return environment


def _format_compact_cell(value: object) -> str:
    """Format a table cell, abbreviating a float of ten million or more as 12.34M or 1.234B."""
    if not (isinstance(value, float) and 1e7 <= abs(value) < 1e15):
        return format_cell(value)
    size, suffix = next(each for each in MAGNITUDES if abs(value) >= each[0])
    return format_cell(value / size) + suffix


def _render_svg(chart: Chart, width_inches: float) -> str:
    """Return `chart` as an inline SVG element. matplotlib escapes the text in it."""
    figure, image = StandaloneFigure(width_inches, 3.3), io.StringIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "upweight", "text.usetex": False}
    with rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser renders the text, with fonts that have the glyphs that matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        chart.draw(on=figure)
        figure.savefig(image, format="svg", metadata=dict.fromkeys(_SVG_METADATA_KEYS))
    _, view_box, body = re.split(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', image.getvalue(), maxsplit=1)
    return f'<svg {view_box} role="img">{_SVG_REMOVABLE.sub("", body)}'
