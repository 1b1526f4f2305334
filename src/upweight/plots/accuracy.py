"""Plots of predictive accuracy: against the actual values, by time and by lead."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import ParameterError
from upweight.data.outputs import format_level_suffixes
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.metrics import METRICS
from upweight.evaluation.walk_forward.records import ModelRun
from upweight.plots import selection, style
from upweight.plots.style import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    AnyFigure,
    draw_band,
    draw_line,
    escape_label,
    finalize_figure,
)

_TIMESTAMPS_PER_INCH = 16
_TIME_BINS = 40
_LEAD_BINS = 30
_CALIBRATION_BINS = 12
# A baseline with a higher error ratio is clipped, or it would flatten the models' lines.
_MAX_BASELINE_RATIO = 3.0


def predictions(
    result: Result,
    *,
    model: str | None = None,
    group: object = None,
    last: int | str = "auto",
    on: AnyFigure | None = None,
) -> Figure:
    """Plot actual and predicted values through time, with any intervals.

    For classification, plot the frequency and the mean probability of the last class.

    Parameters
    ----------
    result
        A backtest or a held-out test.
    model
        The model's name. Default: the first.
    group
        The group to plot. Default: the largest, or all groups for classification.
    last
        The number of latest timestamps, "all" to average over time bins, or "auto".
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If `model` or `group` is unknown, or `last` is invalid.
    """
    if last not in ("auto", "all") and not (isinstance(last, int) and last > 0):
        raise ParameterError(
            parameter="last", value=last, expected='a positive count of timestamps, or "all"'
        )
    run, roles, scored = selection.select_run(result, model), result.roles, result.scored
    actual, predicted, y_label = _get_numeric_outcomes(result, run)
    frame = pl.DataFrame(
        {"time": scored.frame[roles.time], "actual": actual, "predicted": predicted, **run.bounds}
    )
    selection.check_is_grouped(roles.group, group)
    is_classification = result.classes is not None
    qualifiers = [escape_label(run.name)] if len(result.runs) > 1 else []
    if roles.group and not (is_classification and group is None):
        labels = selection.get_group_labels(scored.frame, roles.group)
        if group is None:
            largest_group = (
                np.bincount(scored.group + 1, np.nan_to_num(np.abs(actual))).argmax() - 1
            )
            group = labels[int(np.argmax(scored.group == largest_group))]
        mask = selection.get_group_mask(labels, group)
        frame = frame.filter(mask)
        qualifiers.append(escape_label(f"{', '.join(roles.group)} {labels.filter(mask)[0]}"))

    axes = style.create_axes(on, "", y_label=y_label)
    if last == "auto" and not is_classification:
        last = int(style.get_width_inches(axes) * _TIMESTAMPS_PER_INCH)
    if isinstance(last, int) and last < frame["time"].n_unique():
        frame = frame.filter(pl.col("time") >= pl.col("time").unique().top_k(last).min())
        qualifiers.append(f"last {last:,} timestamps")
    max_points = min(frame.height // 20 + 4, 60) if is_classification else selection.MAX_POINTS
    points = selection.downsample(frame, max_points)
    x = style.set_time_ticks(axes, points["time"])
    draw_line(axes, x, points["actual"], "actual", TEXT_COLOR, linewidth=0.9, zorder=3)
    draw_line(axes, x, points["predicted"], "predicted", BLUE, linewidth=1.5)
    if points.height < frame.height:
        # A prediction interval applies to one row, so it is not drawn around a mean of rows.
        qualifiers.append(f"means of about {frame.height / points.height:,.0f} rows")
    elif run.bounds:
        for level, suffix in zip(result.levels, format_level_suffixes(result.levels), strict=True):
            lower, upper = points[f"lower{suffix}"], points[f"upper{suffix}"]
            draw_band(axes, x, lower, upper, f"{100 * level:g}% interval")
    title_suffix = f" ({'; '.join(qualifiers)})" if qualifiers else ""
    style.set_title(axes, f"Actual and predicted{title_suffix}")
    return finalize_figure(axes)


def calibration(result: Result, *, model: str | None = None, on: AnyFigure | None = None) -> Figure:
    """Plot the mean actual value against the mean prediction, in bins of equally many rows.

    Parameters
    ----------
    result
        A backtest or a held-out test.
    model
        The model's name. Default: the first.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ParameterError
        If `model` is unknown.
    """
    actual, predicted, y_label = _get_numeric_outcomes(result, selection.select_run(result, model))
    indices = result.scorer.row_indices
    bins = (
        pl.DataFrame({"actual": actual[indices], "predicted": predicted[indices]})
        .sort("predicted")
        .group_by(bin=pl.int_range(pl.len()) * _CALIBRATION_BINS // pl.len())
        .agg(
            pl.all().mean(),
            lower=pl.col("actual").quantile(0.1),
            upper=pl.col("actual").quantile(0.9),
        )
        .sort("bin")
    )
    axes = style.create_axes(on, "Actual against predicted", "predicted", y_label)
    x = bins["predicted"].to_numpy()
    draw_line(axes, x, bins["actual"], "mean", BLUE, marker="o", markersize=5)
    draw_line(axes, x[[0, -1]], x[[0, -1]], "perfect", GRAY, linestyle="--", marker="", zorder=1)
    if result.classes is None:
        draw_band(axes, x, bins["lower"], bins["upper"], "80% of rows")
    return finalize_figure(axes)


def error_by_time(result: Result, *, on: AnyFigure | None = None) -> Figure:
    """Plot the score in each time bin, beside no decay and the naive baseline.

    Parameters
    ----------
    result
        A backtest or a held-out test.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    times = result.scored.frame[result.roles.time][result.scorer.row_indices]
    bins = selection.assign_bins(times, _TIME_BINS)
    axes = style.create_axes(on, "Error through time")
    x = style.set_time_ticks(axes, times.gather(bins.arg_unique()))
    return _draw_scores(axes, result, x, bins.cast(pl.Int64).to_numpy())


def error_by_lead(result: Result, *, on: AnyFigure | None = None) -> Figure:
    """Plot the score by lead, beside no decay and the naive baseline.

    Parameters
    ----------
    result
        A backtest or a held-out test.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure
    """
    leads, x_label = get_leads(result)
    bins = selection.assign_bins(pl.Series(leads), _LEAD_BINS).cast(pl.Int64).to_numpy()
    axes = style.create_axes(on, "Error by how far ahead", x_label)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return _draw_scores(axes, result, np.bincount(bins, leads) / np.bincount(bins), bins)


def get_leads(result: Result) -> tuple[Floats, str]:
    """Return each scored row's lead in a readable unit, and an axis label that names the unit."""
    extra_columns, scorer = result.scored.extra_columns, result.scorer
    if extra_columns is not None and "step" in extra_columns.columns:
        steps = extra_columns["step"].to_numpy()[scorer.row_indices]
        return steps.astype(np.float64), "steps ahead"
    leads = np.nan_to_num(scorer.lead, posinf=0)
    unit_ticks, unit = style.select_duration_unit(float(leads.max()), result.time_axis)
    return leads / unit_ticks, f"{unit or escape_label(result.roles.time)} since the newest label"


def _draw_scores(axes: Axes, result: Result, x: Floats, bins: Ints) -> Figure:
    scorer, baseline = result.scorer, result.best_baseline
    segments, max_score = scorer.make_segments(bins), 0.0
    for index, model in enumerate(scorer.models):
        scores = [scorer.compute_metric(model, segments)]
        color = style.get_color(index)
        draw_line(axes, x, scores[0], escape_label(model.name), color, linewidth=1.8, zorder=3)
        if len(scorer.models) == 1 and (undecayed := scorer.undecayed.get(model.name)):
            scores.append(scorer.compute_metric(undecayed, segments))
            draw_line(axes, x, scores[1], escape_label(undecayed.name), ORANGE)
        max_score = max(max_score, float(np.nan_to_num(scores).max()))
    baseline_scores = scorer.compute_metric(baseline, segments)
    is_clipped = 0 < _MAX_BASELINE_RATIO * max_score < np.nan_to_num(baseline_scores).max()
    is_invisible = is_clipped and not (baseline_scores < 1.5 * max_score).any()
    label = baseline.name + (" (off the chart)" if is_invisible else "")
    draw_line(axes, x, baseline_scores, label, GRAY, linestyle="--")
    axes.set_ylim(0, (1.1 if is_invisible else 1.5) * max_score if is_clipped else None)
    axes.set_ylabel(METRICS[scorer.metric].label, fontsize=9, color=TEXT_COLOR)
    return finalize_figure(axes)


def _get_numeric_outcomes(result: Result, run: ModelRun) -> tuple[Floats, Floats, str]:
    """Return actual values, predictions and their label. Classes reduce to the last class."""
    actual, classes, target = result.scored.actual, result.classes, result.roles.target
    if classes is None:
        return actual, run.prediction, escape_label(target)
    is_last_class = np.where(np.isnan(actual), np.nan, actual == len(classes) - 1)
    label = f"share of {escape_label(target, 20)} = {escape_label(classes[-1], 20)}"
    return is_last_class, run.prediction[:, -1], label
