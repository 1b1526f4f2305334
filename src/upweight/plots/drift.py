"""Plots of change points and of the cost of staleness."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from upweight.data.frames import to_polars
from upweight.evaluation.drift.result import Drift
from upweight.evaluation.drift.staleness import MAX_RMSE_INCREASE
from upweight.plots import style
from upweight.plots.style import BLUE, GRAY, ORANGE, AnyFigure, escape_label

_MAX_POINTS = 300


def plot_drift(drift: Drift) -> Figure:
    """Plot `change_points` above `staleness`.

    Parameters
    ----------
    drift
        The result of `uw.detect_drift`.

    Returns
    -------
    Figure
    """
    figure = style.StandaloneFigure(9, 6.8)
    grid = figure.add_gridspec(2, 1)
    upper, lower = (figure.add_subfigure(grid[row]) for row in range(2))
    change_points(drift, on=upper)
    return staleness(drift, on=lower)


def change_points(drift: Drift, *, on: AnyFigure | None = None) -> Figure:
    """Plot the target's mean through time, with each change and the bounds on its time.

    Parameters
    ----------
    drift
        The result of `uw.detect_drift`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    target, y = drift.target, drift.rows.y
    name = escape_label(target.name)
    if target.classes is not None:
        index = int(target.get_display_order()[-1])
        y, name = (y == index) * 1.0, f"Share of {name} = {escape_label(target.classes[index])}"
    axes = style.create_axes(on, f"{name}, and when its behaviour changed")
    starts = np.arange(0, len(drift.times), -(-len(drift.times) // _MAX_POINTS))
    offsets = drift.design.time_offsets[starts]
    means = np.add.reduceat(y, offsets) / np.diff(offsets, append=len(y))
    x = style.set_time_ticks(axes, drift.times.gather(starts))
    style.draw_line(axes, x, np.exp(means) if target.is_log else means, "mean", BLUE)
    changes = to_polars(drift.change_points).unique("time", keep="first", maintain_order=True)
    times = (style.to_local_times(changes[name]) for name in ("time", "time_lower", "time_upper"))
    labels = {"break": "break", "shock": "shock", "recovery": "end of shock", "gradual": "gradual"}
    for kind, time, lower, upper in zip(changes["kind"], *times, strict=True):
        color, dashes = (
            (GRAY, ":") if kind == "gradual" else (ORANGE, "-" if kind == "break" else "--")
        )
        axes.axvline(
            time,
            color=color,
            linestyle=":" if kind == "recovery" else dashes,
            label=labels.pop(kind, ""),
        )
        axes.axvspan(lower, upper, color=color, alpha=0.12, linewidth=0)
    return style.finalize_figure(axes)


def staleness(drift: Drift, *, on: AnyFigure | None = None) -> Figure:
    """Plot the increase in RMSE against the age of a fit that is not updated.

    Parameters
    ----------
    drift
        The result of `uw.detect_drift`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    table, time_axis = to_polars(drift.staleness), drift.table.time_axis
    axes = style.create_axes(on, "What an old fit costs", "Age of the fit", "Increase in RMSE")
    ages = table["age"].to_physical().cast(pl.Float64).to_numpy()
    style.draw_line(axes, ages, table["rmse_increase"], "measured", BLUE)
    axes.axhline(MAX_RMSE_INCREASE, color=ORANGE, linestyle="--", label="refit threshold")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(ages):
        axes.set_xscale("log")
        ticks = style.select_duration_ticks(
            ages, time_axis, int(style.get_width_inches(axes) * 1.2)
        )
        style.set_fixed_ticks(axes.xaxis, ticks, [time_axis.format_duration(t) for t in ticks])
    return style.finalize_figure(axes)
