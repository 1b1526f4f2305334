"""Figures, axes, colors and ticks that every plot shares."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FixedLocator, Formatter, MaxNLocator, NullLocator

from upweight.base.arrays import Floats
from upweight.data.durations import MICROSECONDS
from upweight.data.formatting import MAGNITUDES, escape_control_characters
from upweight.data.time_axis import TimeAxis

type AnyFigure = Figure | SubFigure

# Based on Okabe and Ito's color-blind-safe palette.
PALETTE = ("#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#6a51a3", "#7f7f00")
BLUE, ORANGE, GRAY, TEXT_COLOR = PALETTE[0], "#d55e00", "#8a939e", "#1f2933"
NAVY = "#003a63"  # for a line inside several overlapping bands
_GRID_COLOR = "#e6e9ed"
_TITLE_STYLE: dict[str, Any] = {"fontsize": 10.5, "fontweight": "bold", "color": TEXT_COLOR}
# By tick unit, from years to seconds. A day names its own month, since the offset names only the
# last tick's.
_DATE_FORMATS = {
    "formats": ["%Y", "%b", "%d\n%b", "%H:%M", "%H:%M", "%S.%f"],
    "zero_formats": ["", "%Y", "%d\n%b", "%d\n%b", "%H:%M", "%H:%M"],
    "offset_formats": ["", "%Y", "%Y", "%d %b %Y", "%d %b %Y", "%d %b %Y %H:%M"],
}
_ROUND_NUMBERS = [digit * 10.0**power for power in range(-18, 22) for digit in (1, 3)]
_ROUND_DURATIONS = [
    amount * MICROSECONDS[unit]
    for unit, amounts in {
        "ms": (1, 10, 100),
        "s": (1, 10),
        "m": (1, 10),
        "h": (1, 6),
        "d": (1, 7, 30, 90),
        "y": (1, 3, 10, 30, 100),
    }.items()
    for amount in amounts
]


class StandaloneFigure(Figure):
    """A figure that displays in a notebook without pyplot, whose registry would keep it alive."""

    def __init__(self, width: float = 8.0, height: float = 3.6) -> None:
        super().__init__((width, height), dpi=110, layout="constrained", facecolor="white")

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _QuantityFormatter(Formatter):
    """Tick labels that are complete numbers, such as 2,500 or 1.5B: no offset and no exponent."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        largest = float(np.abs(self.axis.get_view_interval()).max()) if self.axis else abs(x)
        if abs(x) <= 1e-10 * largest:
            return "0"
        size, suffix = next((each for each in MAGNITUDES if largest > 1.1 * each[0]), (1.0, ""))
        value = float(f"{x / size:.10g}")
        text = np.format_float_positional(value) if 1e-9 < abs(value) < 1 else f"{value:,.10g}"
        return self.fix_minus(text) + suffix


def escape_label(value: object, max_length: int = 40) -> str:
    """Truncate a user's name or value, and escape it so that it is not parsed as mathtext."""
    text = escape_control_characters(str(value))
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def get_color(index: int) -> str:
    """Return the palette color at `index`, cyclically."""
    return PALETTE[index % len(PALETTE)]


def get_width_inches(artist: AnyFigure | Axes) -> float:
    """Return the width of a figure, a subfigure or an axes."""
    return float(artist.bbox.width / _get_root_figure(artist).dpi)


def create_axes(on: AnyFigure | None, title: str, x_label: str = "", y_label: str = "") -> Axes:
    """Add a styled axes to `on`, or to a new figure."""
    axes = _apply_style((on or StandaloneFigure()).add_subplot())
    set_title(axes, title)
    axes.set_xlabel(x_label, fontsize=9, color=TEXT_COLOR)
    axes.set_ylabel(y_label, fontsize=9, color=TEXT_COLOR)
    return axes


def create_facets(
    on: AnyFigure | None, title: str, names: Sequence[str], *, share_y: bool = False
) -> list[Axes]:
    """Add a grid with one axes per name, in as many columns as the width allows."""
    figure = on or StandaloneFigure()
    width = get_width_inches(figure)
    row_count = math.ceil(len(names) / max(int(width / 2.1), 1))
    column_count = math.ceil(len(names) / row_count)
    if isinstance(figure, StandaloneFigure):
        figure.set_figheight(3.4 if len(names) == 1 else 0.8 + 1.85 * row_count)
    figure.suptitle(_wrap_title(title, width - 0.5), x=0.01, ha="left", **_TITLE_STYLE)
    facets: list[Axes] = []
    for number, name in enumerate(names, 1):
        shared_axes = facets[0] if share_y and facets else None
        axes = _apply_style(figure.add_subplot(row_count, column_count, number, sharey=shared_axes))
        axes.set_title(name, loc="left", fontsize=9, color=TEXT_COLOR)
        axes.tick_params(labelsize=8)
        axes.yaxis.set_major_locator(MaxNLocator(4))
        facets.append(axes)
    return facets


def compose_plots(plots: Sequence[Callable[..., object]]) -> Figure:
    """Draw three or four plots on one figure. Of three, the first spans the top row."""
    figure = StandaloneFigure(11, 6.8)
    grid = figure.add_gridspec(2, 2, hspace=0.04, wspace=0.03)
    top_cells = [grid[0, :]] if len(plots) == 3 else [grid[0, 0], grid[0, 1]]
    for plot, cell in zip(plots, [*top_cells, grid[1, 0], grid[1, 1]], strict=True):
        plot(on=figure.add_subfigure(cell))
    return figure


def set_title(axes: Axes, title: str) -> None:
    """Set a left-aligned title, wrapped to the width of `axes`."""
    axes.set_title(_wrap_title(title, get_width_inches(axes)), loc="left", **_TITLE_STYLE)


def finalize_figure(axes: Axes) -> Figure:
    """Add a legend below `axes` if any artist has a label, and return the root figure."""
    # matplotlib's automatic legend would also skip a user's name that starts with an underscore.
    artists = (*axes.lines, *axes.collections)
    handles = [artist for artist in artists if not str(artist.get_label()).startswith("_child")]
    if handles and (figure := axes.get_figure(root=False)):
        labels = [str(handle.get_label()) for handle in handles]
        max_columns = int(get_width_inches(figure) / (0.6 + 0.062 * max(map(len, labels))))
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=max(min(max_columns, len(labels)), 1),
            frameon=False,
            fontsize=9,
            labelcolor=TEXT_COLOR,
            handlelength=1.5,
            columnspacing=1.2,
        )
    return _get_root_figure(axes)


def draw_line(axes: Axes, x: Any, y: Any, label: str | None, color: str, **style: Any) -> None:
    """Draw a line. A short one gets markers, so that a single point is visible."""
    defaults: dict[str, Any] = {
        "linewidth": 1.4,
        "marker": "o" if len(x) <= 24 else "",
        "markersize": 3,
    }
    axes.plot(x, y, color=color, label=label, **(defaults | style))


def draw_band(axes: Axes, x: Any, lower: Any, upper: Any, label: str | None) -> None:
    """Shade the area between `lower` and `upper`."""
    axes.fill_between(x, lower, upper, color=BLUE, alpha=0.15, linewidth=0, label=label)


def draw_zero_line(axes: Axes) -> None:
    """Draw y = 0, if it is within the y limits."""
    bottom, top = axes.get_ylim()
    if bottom < 0 < top:
        axes.axhline(0, color=GRAY, linewidth=0.8, zorder=1)


def set_robust_y_limits(axes: Axes, values: pl.Series, band_widths: pl.Series) -> None:
    """Limit y to the middle 96% of `values`, padded by half that range and the median band."""
    if len(finite_values := values.filter(values.is_finite()).to_numpy()):
        (lower, upper), (bottom, top) = np.quantile(finite_values, [0.02, 0.98]), axes.get_ylim()
        finite_widths = band_widths.filter(band_widths.is_finite()).to_numpy()
        padding = (upper - lower) / 2 + (np.median(finite_widths) if len(finite_widths) else 0.0)
        if padding > 1e-9 * max(abs(lower), abs(upper)):
            axes.set_ylim(max(lower - padding, bottom), min(upper + padding, top))
    draw_zero_line(axes)


def set_time_ticks(axes: Axes, times: pl.Series) -> Any:
    """Configure the x axis for the dtype of `times`, and return them as x values."""
    max_ticks = max(int(get_width_inches(axes) * 1.25), 3)
    if times.dtype.is_numeric():
        axes.xaxis.set_major_locator(MaxNLocator(max_ticks, integer=times.dtype.is_integer()))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.10g}")
    else:
        locator = AutoDateLocator(minticks=2, maxticks=max(max_ticks + 1, 6))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, **_DATE_FORMATS))  # type: ignore[no-untyped-call]
    return to_local_times(times)


def to_local_times(times: pl.Series) -> Any:
    """Convert `times` to a NumPy array, in local time if they have a time zone."""
    return (times.dt.replace_time_zone(None) if times.dtype == pl.Datetime else times).to_numpy()


def select_duration_unit(max_ticks: float, time_axis: TimeAxis) -> tuple[float, str]:
    """Return the size in ticks and the name of a unit for durations up to `max_ticks`."""
    if time_axis.is_numeric:
        return 1.0, ""
    units = {"y": (3, "years"), "d": (1, "days"), "h": (1, "hours"), "m": (1, "minutes")}
    for unit, (min_amount, name) in units.items():
        if max_ticks >= min_amount * MICROSECONDS[unit]:
            return MICROSECONDS[unit], name
    return MICROSECONDS["s"], "seconds"


def select_duration_ticks(durations: Floats, time_axis: TimeAxis, max_count: int) -> list[float]:
    """Return round durations to label on a log axis that covers `durations`."""
    shortest, longest = durations.min(), durations.max()
    ticks = np.array(_ROUND_NUMBERS if time_axis.is_numeric else _ROUND_DURATIONS)
    ticks = ticks[(ticks >= shortest * 0.99) & (ticks <= longest * 1.01)]
    if len(ticks) < 2:
        return sorted({float(shortest), float(longest)})
    return [float(tick) for tick in ticks[:: math.ceil(len(ticks) / max_count)]]


def set_fixed_ticks(axis: Axis, positions: Sequence[float], labels: Sequence[str]) -> None:
    """Put a labelled major tick at each position, and remove the minor ticks."""
    axis.set_major_locator(FixedLocator(positions))
    axis.set_minor_locator(NullLocator())
    axis.set_ticklabels(labels)


def _get_root_figure(artist: AnyFigure | Axes) -> Figure:
    figure = artist.get_figure(root=True)
    assert figure is not None
    return figure


def _wrap_title(title: str, width_inches: float) -> str:
    return textwrap.fill(title, max(int(width_inches * 11.5), 20), break_long_words=False)


def _apply_style(axes: Axes) -> Axes:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GRAY)
    axes.grid(axis="y", color=_GRID_COLOR, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.set_facecolor("white")
    axes.tick_params(which="both", labelsize=9, color=GRAY, labelcolor=TEXT_COLOR, left=False)
    axes.margins(x=0.02)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_QuantityFormatter())
        axis.get_offset_text().set_fontsize(8)
    return axes
