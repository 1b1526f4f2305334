"""The report of a fitted forecaster."""

import warnings
from functools import partial

import numpy as np
import polars as pl

from upweight.base.errors import UpweightError, UpweightWarning, format_count, format_value
from upweight.data.durations import DAY, MICROSECONDS
from upweight.data.formatting import format_intervals, format_quantity
from upweight.data.frames import Frame, to_polars
from upweight.data.outputs import ConfidenceLevels, normalize_levels
from upweight.evaluation.backtest import backtest as run_backtest
from upweight.evaluation.result import Result
from upweight.forecast.fit import ForecastFit
from upweight.plots import error_by_lead, error_by_time, fan_chart
from upweight.plots.selection import get_group_labels, select_outputs
from upweight.report.backtest import build_scores_section, get_verdict_status
from upweight.report.page import CaptionedTable, Chart, Page, Section

_DEFAULT_LEVEL = 0.8
_MAX_SERIES_ROWS = 10
_UNITS = {int(MICROSECONDS[name[0]]): name for name in ("week", "day", "hour", "minute", "second")}


def build_forecast_page(
    fit: ForecastFit,
    history: Frame = None,
    future: Frame = None,
    backtest: Result | None = None,
    level: ConfidenceLevels = None,
) -> Page:
    """Build the page of a forecast. Given `history` and no `backtest`, it runs a backtest.

    `level` applies to the chart, the table and that backtest. By default it is the level of
    `backtest`, or else 0.8.
    """
    if level is None and backtest and backtest.levels:
        level = backtest.levels if len(backtest.levels) > 1 else backtest.levels[0]
    chart_levels = fan_chart.DEFAULT_LEVELS if level is None else level
    level = _DEFAULT_LEVEL if level is None else level
    forecasts = to_polars(fit.predict(future, level=level))
    details = ["These forecasts are untested here. Pass history= or backtest= to add a test."]
    if backtest is None and history is not None:
        try:
            with warnings.catch_warnings(action="ignore", category=UpweightWarning):
                backtest = run_backtest(fit.forecaster, history, level=level)
        except UpweightError as error:
            details = [f"These forecasts could not be tested. {error.reason}"]

    chart = Chart(
        partial(fan_chart.forecast, fit, history, level=chart_levels, future=future),
        f"Shaded: the {format_intervals(normalize_levels(chart_levels))}.",
        is_wide=True,
    )
    caption = f"lower and upper bound the {format_intervals(normalize_levels(level))}."
    past = fit.get_history(fit.forecaster.horizon, history)
    means = _summarize_series(fit, forecasts, past)
    tables = [CaptionedTable(forecasts, caption, len(fit.roles.key_columns))]
    if means.height > 1:
        is_largest = get_group_labels(forecasts, fit.roles.group) == means["group"][0]
        caption = f"The largest series in detail: {caption}"
        tables = [
            *_build_series_tables(fit, means),
            CaptionedTable(forecasts.filter(is_largest), caption, len(fit.roles.key_columns)),
        ]
    sections = [Section("The forecast", charts=[chart], tables=tables)]
    past_step_count = min(fit.forecaster.horizon, past[fit.roles.time].n_unique())
    if (effects := to_polars(fit.get_feature_effects())).height:
        caption = "The change in the forecast per unit of each feature, or from 0 to 1 for a flag."
        if effects["effect"].has_nulls():
            caption += " A feature without a value is not separable from the level and season."
        sections.append(Section("Feature effects", tables=[CaptionedTable(effects, caption, 1)]))
    configuration = [f"{name.title()}: {text}." for name, text in fit.format_fields().items()]
    if backtest:
        verdict = backtest.verdict()
        details = [f"It was backtested on the same table. {verdict.headline}", *verdict.details]
        configuration.append(verdict.setting[0])
        charts = [
            Chart(partial(plot, backtest), "Lower is better.")
            for plot in (error_by_lead, error_by_time)
        ]
        sections.append(build_scores_section(backtest))
        sections.append(Section("Errors in the backtest", charts=charts))
    return Page(
        title=f"Forecast of {format_value(fit.roles.target)}",
        headline=_format_headline(fit, means, past_step_count),
        details=details,
        sections=sections,
        notes=fit.notes,
        configuration=configuration,
        status=get_verdict_status(backtest.verdict()) if backtest else "neutral",
    )


def _summarize_series(
    fit: ForecastFit, forecasts: pl.DataFrame, past: pl.DataFrame
) -> pl.DataFrame:
    """Return each series' "group" label, mean "forecast" and mean "past" value, largest first."""

    def average_by_series(frame: pl.DataFrame, values: pl.Series) -> pl.DataFrame:
        rows = pl.DataFrame([get_group_labels(frame, fit.roles.group), values])
        return rows.group_by("group", maintain_order=True).mean()

    predictions = select_outputs(forecasts, ["prediction"])["prediction"].alias("forecast")
    past_means = average_by_series(past, past[fit.roles.target].alias("past"))
    return (
        average_by_series(forecasts, predictions)
        .join(past_means, "group", "left", maintain_order="left")
        .sort(pl.col("forecast").abs(), descending=True, nulls_last=True, maintain_order=True)
    )


def _build_series_tables(fit: ForecastFit, means: pl.DataFrame) -> list[CaptionedTable]:
    """Build the tables of the largest series and, if that omits some, of the largest changes."""
    means = means.with_columns(change=pl.col("forecast") - pl.col("past"))
    changes = means.sort(pl.col("change").abs(), descending=True, nulls_last=True)
    span = _format_span(fit, fit.forecaster.horizon)
    caption = f"Means over the next {span} and the last {span}"
    if means.height <= _MAX_SERIES_ROWS:
        return [CaptionedTable(means, f"{caption}, largest first.", 1)]
    scope = f"{_MAX_SERIES_ROWS} of {means.height:,} series"
    return [
        CaptionedTable(means[:_MAX_SERIES_ROWS], f"{caption}, for the largest {scope}.", 1),
        CaptionedTable(
            changes[:_MAX_SERIES_ROWS], f"The same for the {scope} that change most.", 1
        ),
    ]


def _format_headline(fit: ForecastFit, means: pl.DataFrame, past_step_count: int) -> str:
    """Compare the means of `_summarize_series`, over the series that have a past value."""
    compared, comparison = means.drop_nulls("past"), ""
    scope = f" across {means.height:,} series" if means.height > 1 else ""
    if compared.height:
        past = format_quantity(compared["past"].to_numpy().mean())
        comparison = f", after {past} over the last {_format_span(fit, past_step_count)}"
        if compared.height < means.height:
            scope = f" across the {compared.height:,} of {means.height:,} series with recent values"
    mean = (compared if compared.height else means)["forecast"].to_numpy().mean()
    return (
        f"{format_value(fit.roles.target)} is forecast to average {format_quantity(mean)}{scope} "
        f"over the next {_format_span(fit, fit.forecaster.horizon)}{comparison}."
    )


def _format_span(fit: ForecastFit, step_count: int) -> str:
    """Format `step_count` steps in the calendar's unit, such as "12 weeks", if they have one."""
    frequency, name = fit.model.frequency, fit.roles.time.lower()
    if fit.time_axis.is_numeric:
        is_unit = frequency.period == 1 and name in ("hour", "day", "week", "month", "year")
        return format_count(step_count, name if is_unit else "step")
    if len(frequency.offsets) > 1:
        is_daily = not (frequency.months or np.ptp(frequency.offsets % DAY))
        return format_count(step_count, "working day" if is_daily else "step")
    units = {12: "year", 3: "quarter", 1: "month"} if frequency.months else _UNITS
    length = frequency.months or frequency.period
    size = next((size for size in units if not length % size), None)
    if size is None:
        return format_count(step_count, "step")
    return format_count(int(step_count * length // size), units[size])
