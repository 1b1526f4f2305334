"""Fan charts: each series' latest values, then its forecasts inside their intervals."""

from collections.abc import Sequence

import polars as pl
from matplotlib.figure import Figure

from upweight.data.formatting import format_intervals
from upweight.data.frames import Frame, to_polars
from upweight.data.outputs import ConfidenceLevels, format_level_suffixes, normalize_levels
from upweight.plots import selection, style
from upweight.plots.style import NAVY, TEXT_COLOR, AnyFigure, draw_band, draw_line, escape_label
lazy from upweight.forecast.fit import ForecastFit

DEFAULT_LEVELS = (0.5, 0.8, 0.95)
_DEFAULT_SERIES_COUNT = 6
_HISTORY_MULTIPLE = 4  # of the horizon or the seasonal period, whichever is longer


def forecast(
    fit: ForecastFit,
    history: Frame = None,
    groups: Sequence[object] | None = None,
    *,
    level: ConfidenceLevels = DEFAULT_LEVELS,
    future: Frame = None,
    on: AnyFigure | None = None,
) -> Figure:
    """Plot a fan chart for each series.

    Parameters
    ----------
    fit
        A fitted forecaster.
    history
        The training rows, to show more of them than a loaded fit holds.
    groups
        The series to plot. Default: the six with the largest forecasts.
    level
        The confidence levels of the bands.
    future
        The features' future values, as in `fit.predict`.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If a group is unknown, or a level is not in (0, 1).
    """
    roles, levels = fit.roles, normalize_levels(level)
    forecasts = to_polars(fit.predict(future, level=levels))
    period_count = _HISTORY_MULTIPLE * max(fit.forecaster.horizon, *fit.seasons[:1], 8)
    past = fit.get_history(period_count, history)
    forecast_labels = selection.get_group_labels(forecasts, roles.group)
    past_labels = selection.get_group_labels(past, roles.group)
    suffixes = format_level_suffixes(levels)
    bounds = [side + suffix for suffix in suffixes for side in ("lower", "upper")]
    forecasts = selection.select_outputs(forecasts, ["prediction", *bounds])
    title = f"Forecast of {escape_label(roles.target)}"
    if (labels := selection.parse_groups(roles.group, groups)) is None:
        sizes = (
            forecasts.group_by(forecast_labels, maintain_order=True)
            .agg(pl.col("prediction").abs().mean())
            .sort("prediction", descending=True, nulls_last=True, maintain_order=True)
        )
        labels = sizes["group"].head(_DEFAULT_SERIES_COUNT).to_list()
        if sizes.height > len(labels):
            title += f": the {len(labels)} largest of {sizes.height:,} series"

    facets = style.create_facets(on, title, [escape_label(label, 26) for label in labels])
    for axes, label in zip(facets, labels, strict=True):
        actual = past.filter(past_labels == label).select(roles.time, roles.target)
        actual = selection.downsample(actual, 2 * selection.MAX_POINTS)
        x = style.to_local_times(actual[:, 0])
        draw_line(axes, x, actual[:, 1], "actual", TEXT_COLOR, linewidth=1, marker="")
        series = forecasts.filter(selection.get_group_mask(forecast_labels, label))
        x = style.set_time_ticks(axes, series["time"])
        draw_line(axes, x, series["prediction"], "forecast", NAVY, marker="" if len(x) > 3 else "o")
        for index, suffix in enumerate(suffixes):
            lower, upper = series[f"lower{suffix}"], series[f"upper{suffix}"]
            draw_band(axes, x, lower, upper, None if index else format_intervals(levels))
    return style.finalize_figure(facets[0])
