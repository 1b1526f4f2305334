"""Faceted plots: coefficients through time, and the trajectories of a panel's groups."""

from collections.abc import Sequence

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from upweight.base.errors import Arg, ParameterError, validate_choice
from upweight.data.frames import (
    Frame,
    check_columns_exist,
    check_not_empty,
    to_float_array,
    to_polars,
)
from upweight.data.roles import normalize_column_names
from upweight.data.time_axis import TimeAxis
from upweight.evaluation.result import Result
from upweight.inference.sandwich import compute_critical_values
from upweight.plots import selection, style
from upweight.plots.selection import MAX_FACETS, get_group_labels, sample_evenly
from upweight.plots.style import BLUE, GRAY, AnyFigure, draw_band, draw_line, escape_label

_DEFAULT_TERM_COUNT = 6
_MAX_ORIGINS = 200
_MAX_TOTAL_LINES = 120
_MAX_LINES_PER_FACET = 40
_MAX_POINTS_PER_LINE = 150


def coefficients(
    result: Result,
    terms: str | Sequence[str] | None = None,
    *,
    model: str | None = None,
    group: object = None,
    on: AnyFigure | None = None,
) -> Figure:
    """Plot the coefficients at each origin, with 95% confidence bands.

    Parameters
    ----------
    result
        A backtest of a linear model.
    terms
        The terms to plot. Default: the six that varied most, relative to their bands.
    model
        The model's name. Default: the first.
    group
        Under `per_group=True`, the group to plot. Default: the median and middle 80% of groups.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    UpweightError
        If `result` has no coefficients, or a term, `model` or `group` is unknown.
    """
    run = selection.select_run(result, model)
    if run.get_coefficients is None or result.kind != "backtest":
        raise result.make_unavailable_error("coefficients through time", 'Use model="linear".')
    frame = run.get_coefficients(2 * _MAX_ORIGINS)
    group_columns = [name for name in result.roles.group if name in frame.columns]
    selection.check_is_grouped(group_columns, group)
    if group is not None:
        frame = frame.filter(
            selection.get_group_mask(get_group_labels(frame, group_columns), group)
        )
    is_summary = bool(group_columns) and group is None
    title = "Coefficients through time"
    output_columns = frame.columns[1 + len(group_columns) :]
    if class_column := next((name for name in output_columns if name.rstrip("_") == "class"), None):
        last_class = frame[class_column][-1]
        frame = frame.filter(frame[class_column] == last_class)
        title += f", for {escape_label(f'{result.roles.target} = {last_class}')}"
    origins = sample_evenly(frame[:, 0].unique().sort(), _MAX_ORIGINS)
    frame = frame.filter(frame[:, 0].is_in(origins.implode()))
    paths = selection.select_outputs(frame, ["term", "estimate", "std_error", "degrees"])
    estimate = pl.col("estimate")
    if is_summary:
        paths = paths.group_by("time", "term", maintain_order=True).agg(
            estimate.median(), lower=estimate.quantile(0.1), upper=estimate.quantile(0.9)
        )
    else:
        critical_values = compute_critical_values(paths["degrees"].to_numpy(), 0.95)
        margin = paths["std_error"] * pl.Series(critical_values)
        paths = paths.with_columns(lower=estimate - margin, upper=estimate + margin).fill_nan(None)

    all_terms = paths["term"].unique(maintain_order=True).to_list()
    selected_terms = list(normalize_column_names(terms, "terms"))
    for term in selected_terms:
        validate_choice("terms", term, all_terms)
    if not selected_terms and len(all_terms) > _DEFAULT_TERM_COUNT:
        selected_terms = _rank_terms_by_variation(paths)[:_DEFAULT_TERM_COUNT]
        title += f": the {_DEFAULT_TERM_COUNT} of {len(all_terms):,} that moved most"
    selected_terms = selected_terms or all_terms
    facets = style.create_facets(on, title, [escape_label(term, 26) for term in selected_terms])
    for axes, term in zip(facets, selected_terms, strict=True):
        path = paths.filter(term=term).sort("time")
        x = style.set_time_ticks(axes, path["time"])
        draw_line(axes, x, path["estimate"], "median" if is_summary else "estimate", BLUE)
        if path["lower"].is_not_null().any():
            label = "80% of groups" if is_summary else "95% band"
            draw_band(axes, x, path["lower"], path["upper"], label)
        style.set_robust_y_limits(axes, path["estimate"], path["upper"] - path["lower"])
    return style.finalize_figure(facets[0])


def trajectories(
    data: Frame | Result,
    *,
    time: str | None = None,
    target: str | None = None,
    group: str | Sequence[str] | None = None,
    by: str | None = None,
    on: AnyFigure | None = None,
) -> Figure:
    """Plot each group's target through time: an even sample of groups, and the median of all.

    Parameters
    ----------
    data
        A frame, or a result, whose predicted rows are plotted.
    time, target, group
        The columns of a frame. A result supplies its own.
    by
        A column with one facet per value.
    on
        The figure or subfigure to draw on. Default: a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    UpweightError
        If a frame comes without `time` and `target`, or a column is missing or invalid.
    """
    if isinstance(data, Result):
        frame, values = data.scored.frame, data.scored.actual
        time, target, group_columns = data.roles.time, data.roles.target, data.roles.group
        facet_keys = pl.DataFrame(data.get_columns(by)) if by else None
    elif time is None or target is None:
        raise ParameterError(t"{Arg('time')} and {Arg('target')} are required to plot a frame.")
    else:
        group_columns = normalize_column_names(group, "group")
        columns = [time, target, *group_columns, *normalize_column_names(by, "by")]
        frame = to_polars(data, columns)
        check_columns_exist(frame.columns, columns)
        check_not_empty(frame)
        TimeAxis.from_times(frame[time])  # validates the time column
        values, facet_keys = to_float_array(frame[target]), frame[by].to_frame() if by else None
    panel = pl.DataFrame(
        {
            "time": frame[time],
            "value": pl.Series(values, nan_to_null=True),
            "group": get_group_labels(frame, group_columns),
            "facet": "" if facet_keys is None else get_group_labels(facet_keys, facet_keys.columns),
        }
    )
    labels = [""]
    if facet_keys is not None:
        labels = get_group_labels(facet_keys.unique().sort(pl.all()), facet_keys.columns).to_list()
    title = escape_label(target) + (f" by {escape_label(by)}" if by else " through time")
    if len(labels) > MAX_FACETS:
        title += f": the first {MAX_FACETS} of {len(labels):,}"
        labels = labels[:MAX_FACETS]
    facet_titles = [escape_label(f"{by} {label}" if by else "", 30) for label in labels]
    facets = style.create_facets(on, title, facet_titles, share_y=True)
    max_lines = min(_MAX_TOTAL_LINES // len(labels), _MAX_LINES_PER_FACET)
    for axes, label in zip(facets, labels, strict=True):
        _draw_groups(axes, panel.filter(facet=label), max_lines)
    return style.finalize_figure(facets[0])


def _draw_groups(axes: Axes, panel: pl.DataFrame, max_lines: int) -> None:
    """Draw "value" by "time" for a sample of groups, and the median over all groups."""
    groups = panel["group"].unique().sort()
    if len(groups) > 1:
        sampled_groups = sample_evenly(groups, max_lines)
        sample = panel.filter(pl.col("group").is_in(sampled_groups.implode()))
        sample_label = "each group" if len(groups) <= max_lines else "a sample of groups"
        for index, series in enumerate(sample.partition_by("group")):
            points = selection.downsample(series.select("time", "value"), _MAX_POINTS_PER_LINE)
            x, label = style.to_local_times(points["time"]), None if index else sample_label
            draw_line(axes, x, points["value"], label, GRAY, linewidth=0.7, alpha=0.5, marker="")
    medians = panel.group_by("time").agg(pl.col("value").median())
    points = selection.downsample(medians, _MAX_POINTS_PER_LINE)
    x = style.set_time_ticks(axes, points["time"])
    draw_line(axes, x, points["value"], "median" if len(groups) > 1 else None, BLUE, marker="")


def _rank_terms_by_variation(paths: pl.DataFrame) -> list[str]:
    """Sort terms by std(estimate) / median(band width), in descending order."""
    variation = pl.col("estimate").std() / (pl.col("upper") - pl.col("lower")).median()
    ranked = paths.group_by("term", maintain_order=True).agg(variation=variation.fill_nan(None))
    ranked = ranked.sort("variation", descending=True, nulls_last=True, maintain_order=True)
    return ranked["term"].to_list()
