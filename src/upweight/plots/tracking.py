"""Plots of relationships through time: correlations, volatility, risk shares and slopes."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from upweight.base.errors import validate_choice
from upweight.data.frames import to_polars
from upweight.plots import selection, style
from upweight.plots.selection import downsample, get_group_labels, sample_evenly
from upweight.plots.style import (
    BLUE,
    ORANGE,
    TEXT_COLOR,
    AnyFigure,
    create_axes,
    draw_band,
    draw_line,
    escape_label,
    finalize_figure,
)
lazy from upweight.tracking.covariance import Covariance
lazy from upweight.tracking.portfolio import Portfolio
lazy from upweight.tracking.slope_result import Slopes
lazy from upweight.tracking.summaries import YearlyScale

_MAX_LINES = 6
_DEFAULT_PAIR_COUNT = 3
_WARM_UP_COUNT = 20
_MAX_MATRICES = 200
_MAX_HEATMAP_ASSETS = 20


def plot_covariance(risk: Covariance) -> Figure:
    """Plot correlations and volatilities through time, and the latest correlation matrix.

    Parameters
    ----------
    risk
        The result of `uw.covariance`.

    Returns
    -------
    Figure
    """
    if len(risk.names) < 2:
        return volatility(risk)
    plots = (correlations, volatility, correlation_matrix)
    return style.compose_plots([partial(plot, risk) for plot in plots])


def plot_portfolio(portfolio: Portfolio) -> Figure:
    """Plot a portfolio's risk shares, volatility and diversification ratio through time.

    Parameters
    ----------
    portfolio
        The result of `risk.portfolio`.

    Returns
    -------
    Figure
    """
    return style.compose_plots(
        [
            partial(risk_shares, portfolio),
            partial(plot_portfolio_metric, portfolio, "volatility"),
            partial(plot_portfolio_metric, portfolio, "diversification_ratio"),
        ]
    )


def correlations(
    risk: Covariance,
    pairs: Sequence[tuple[str, str]] | None = None,
    *,
    on: AnyFigure | None = None,
) -> Figure:
    """Plot correlations through time.

    Parameters
    ----------
    risk
        The result of `uw.covariance`.
    pairs
        The pairs of assets. Default: the three that moved most, and the mean of all pairs.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If `pairs` names an unknown asset.
    """
    axes = create_axes(on, "Correlations through time", y_label="correlation")
    if pairs is None:
        pairs = to_polars(risk.moved(_DEFAULT_PAIR_COUNT))[:, :2].rows()
        if len(risk.names) > 2:
            means = downsample(to_polars(risk.mean_correlation()))
            x = style.set_time_ticks(axes, means[:, 0])
            draw_line(axes, x, means[:, 1], "mean of all pairs", TEXT_COLOR, linewidth=2, zorder=3)
    names = [name for pair in pairs for name in pair]
    for name in names:
        validate_choice("pairs", name, risk.names)
    first, second = np.array([risk.names.index(name) for name in names], np.int64).reshape(-1, 2).T
    times = sample_evenly(risk.times[2:], _MAX_MATRICES)
    values = np.empty((len(times), len(pairs)))
    for index, time in enumerate(times):
        matrix = risk.matrix(time)
        with np.errstate(divide="ignore", invalid="ignore"):
            scales = np.sqrt(matrix[first, first] * matrix[second, second])
            values[index] = matrix[first, second] / scales
    x = style.set_time_ticks(axes, times)
    for index, pair in enumerate(pairs):
        label = " and ".join(escape_label(name, 16) for name in pair)
        draw_line(axes, x, values[:, index], label, style.get_color(index), linewidth=1.1)
    style.draw_zero_line(axes)
    return finalize_figure(axes)


def correlation_matrix(risk: Covariance, *, on: AnyFigure | None = None) -> Figure:
    """Plot the latest correlations as a heatmap, for an even sample of at most 20 assets.

    Parameters
    ----------
    risk
        The result of `uw.covariance`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    asset_count = len(risk.names)
    indices = sample_evenly(pl.Series(range(asset_count)), _MAX_HEATMAP_ASSETS).to_numpy()
    matrix = to_polars(risk.correlation())[:, 1:].to_numpy()[np.ix_(indices, indices)]
    suffix = f" ({len(indices)} of {asset_count:,} assets)" if len(indices) < asset_count else ""
    axes = create_axes(on, f"Correlations now{suffix}")
    mesh = axes.pcolormesh(matrix, cmap="RdBu", vmin=-1, vmax=1, edgecolors="white", linewidth=0.5)
    labels = [escape_label(risk.names[index], 12) for index in indices]
    for axis in (axes.xaxis, axes.yaxis):
        style.set_fixed_ticks(axis, list(np.arange(len(indices)) + 0.5), labels)
    axes.tick_params(labelsize=7.5, bottom=False)
    axes.tick_params("x", labelrotation=90)
    axes.spines["bottom"].set_visible(False)
    axes.grid(False)
    axes.invert_yaxis()
    colorbar = axes.figure.colorbar(mesh, ticks=[-1, 0, 1], boundaries=np.linspace(-1, 1, 21))
    colorbar.ax.tick_params(labelsize=8)
    return finalize_figure(axes)


def volatility(risk: Covariance, *, on: AnyFigure | None = None) -> Figure:
    """Plot each asset's volatility through time, or the median and middle 80% of many assets.

    Parameters
    ----------
    risk
        The result of `uw.covariance`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    axes = create_axes(on, "Volatility through time")
    points = _scale_to_year(axes, downsample(to_polars(risk.volatility())), risk.yearly_scale)
    if points.width - 1 <= _MAX_LINES:
        _draw_columns(axes, points)
    else:
        x = style.set_time_ticks(axes, points[:, 0])
        volatilities = points[:, 1:].select(pl.concat_list(pl.all())).to_series()
        lower, median, upper = (
            volatilities.list.eval(pl.element().quantile(probability)).list.first()
            for probability in (0.1, 0.5, 0.9)
        )
        draw_line(axes, x, median, "median", BLUE)
        draw_band(axes, x, lower, upper, "80% of assets")
    axes.set_ylim(bottom=0)
    return finalize_figure(axes)


def risk_shares(portfolio: Portfolio, *, on: AnyFigure | None = None) -> Figure:
    """Plot the share of variance through time, for the six holdings with the largest share now.

    Parameters
    ----------
    portfolio
        The result of `risk.portfolio`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    points = downsample(_drop_warm_up(to_polars(portfolio.risk_shares)), 200)
    time, *names = points.columns
    names.sort(key=lambda name: -abs(points[name][-1] or 0))
    suffix = f" (the largest {_MAX_LINES} of {len(names):,})" if len(names) > _MAX_LINES else ""
    axes = create_axes(on, f"Shares of the risk{suffix}", y_label="share of variance")
    _draw_columns(axes, points[[time, *names[:_MAX_LINES]]])
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    style.draw_zero_line(axes)
    return finalize_figure(axes)


def plot_portfolio_metric(
    portfolio: Portfolio, metric: str, *, on: AnyFigure | None = None
) -> Figure:
    """Plot the column `metric` of a portfolio's history."""
    points = downsample(_drop_warm_up(to_polars(portfolio.history)))
    axes = create_axes(on, f"The portfolio's {metric.replace('_', ' ')}")
    if metric == "volatility":
        points = _scale_to_year(axes, points[[points.columns[0], metric]], portfolio.yearly_scale)
    draw_line(axes, style.set_time_ticks(axes, points[:, 0]), points[metric], None, BLUE)
    return finalize_figure(axes)


def plot_slopes(
    slopes: Slopes, groups: Sequence[object] | None = None, *, on: AnyFigure | None = None
) -> Figure:
    """Plot slopes through time, with their confidence bands.

    Parameters
    ----------
    slopes
        The result of `uw.slopes`.
    groups
        The groups to plot. Default: the six whose change has the smallest p-value.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If a group is unknown.
    """
    history, latest = to_polars(slopes.history), to_polars(slopes.latest)
    title = f"Slope of {escape_label(slopes.y)} on {escape_label(slopes.x)}"
    if (labels := selection.parse_groups(slopes.group, groups)) is None:
        ranked = latest.sort(pl.nth(-1), nulls_last=True, maintain_order=True)
        labels = get_group_labels(ranked.head(_MAX_LINES), slopes.group).to_list()
        if latest.height > _MAX_LINES:
            title += f": the {_MAX_LINES} of {latest.height:,} that changed most"
    row_labels = get_group_labels(history, slopes.group)
    facets = style.create_facets(on, title, [escape_label(label, 26) for label in labels])
    for axes, label in zip(facets, labels, strict=True):
        path = history.filter(selection.get_group_mask(row_labels, label))
        path = selection.select_outputs(path, ["slope", "lower", "upper", "all_history"])
        points = downsample(path, 200)
        x = style.set_time_ticks(axes, points["time"])
        draw_line(axes, x, points["slope"], "slope", BLUE)
        draw_line(axes, x, points["all_history"], "all history", ORANGE, linewidth=1.1)
        draw_band(axes, x, points["lower"], points["upper"], f"{100 * slopes.level:g}% band")
        style.set_robust_y_limits(axes, points["slope"], points["upper"] - points["lower"])
    return finalize_figure(facets[0])


def _scale_to_year(axes: Axes, points: pl.DataFrame, scale: YearlyScale | None) -> pl.DataFrame:
    """Convert the volatilities after the time column to the verdict's unit, and label the axis."""
    if scale is None:
        axes.set_ylabel("standard deviation of a row")
        return points
    axes.set_ylabel("% a year" if scale.is_fraction else "standard deviation of a year")
    factor = scale.factor * (100 if scale.is_fraction else 1)
    return points.with_columns(column * factor for column in points[:, 1:])


def _drop_warm_up(history: pl.DataFrame) -> pl.DataFrame:
    """Drop the first estimates, whose noise would set the scale of the axis."""
    return history[min(_WARM_UP_COUNT, history.height // 10) :]


def _draw_columns(axes: Axes, points: pl.DataFrame) -> None:
    x = style.set_time_ticks(axes, points[:, 0])
    for index, column in enumerate(points[:, 1:]):
        label = escape_label(column.name, 20)
        draw_line(axes, x, column, label, style.get_color(index), linewidth=1.2)
