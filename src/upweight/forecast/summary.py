"""What describes a forecast model: its summary, its seasons, and notes on its reliability."""

from typing import Any

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Ints
from upweight.base.errors import format_count, format_list, format_value
from upweight.data.formatting import escape_control_characters, format_percent, format_time
from upweight.data.roles import GroupIndex
from upweight.forecast.model import ForecastModel
from upweight.forecast.seasonality import get_calendar_periods
from upweight.forecast.spec import ForecasterSpec, Season
from upweight.models.estimators.adapter import get_estimator_notes
from upweight.pipeline.spec import format_fields

_MAX_EFFECT_COUNT = 4
_MIN_RESIDUAL_COUNT = 20  # for reliable intervals


def summarize_model(
    model: ForecastModel, horizon: int, origins: Ints, dtype: pl.DataType, unlabelled_count: int
) -> dict[str, Any]:
    """Return a fit's summary without its notes. Times have the given `dtype`."""
    series, frequency = np.arange(len(origins)), model.frequency
    ranks = frequency.to_ranks(origins + 1)
    ticks = [
        frequency.to_ticks(np.zeros(1, dtype=np.int64))[0],
        frequency.to_ticks(model.last_steps, series).max(),
        frequency.to_ticks(frequency.from_ranks(ranks), series).min(),
        frequency.to_ticks(frequency.from_ranks(ranks + horizon - 1), series).max(),
    ]
    first_time, last_time, forecast_from, forecast_to = frequency.time_axis.to_times(
        np.array(ticks), dtype
    )
    return {
        "step": str(frequency),
        "seasons": list(model.seasons),
        "horizon": horizon,
        "series": len(series),
        "rows_used": model.row_count,
        "rows_left_out": unlabelled_count,
        "first_time": first_time,
        "last_time": last_time,
        "forecast_from": forecast_from,
        "forecast_to": forecast_to,
        "forgetting_share": model.global_model.decayed_weight,
        "log_share": model.global_model.log_weight * float(model.is_nonnegative(series).mean()),
        "estimator_share": model.residual_model.weight if model.residual_model else 0.0,
        "pretrained_share": model.pretrained.weight if model.pretrained else 0.0,
    }


def format_summary(
    summary: dict[str, Any], model: ForecastModel, spec: ForecasterSpec
) -> dict[str, str]:
    """Return the horizon, step, season and rows of a fit's `summary` as text, by name."""
    start, end = format_time(summary["forecast_from"]), format_time(summary["forecast_to"])
    fields = {
        "horizon": f"{format_count(summary['horizon'], 'step')}, from {start} to {end}",
        "step": summary["step"],
        "season": format_seasons(model, spec.season),
        "rows": format_row_counts(summary),
    }
    if spec.model_name == "blend":
        fields["model"] = f"blend, {format_percent(summary['estimator_share'])} trees"
    if expert := model.pretrained:
        share, checkpoint = format_percent(expert.weight), expert.checkpoint
        fields["model"] = f"pretrained, {share} {checkpoint.name} ({checkpoint.revision[:15]})"
    return fields


def format_row_counts(summary: dict[str, Any]) -> str:
    """Describe the rows and series that a fit's `summary` counts, and their times."""
    first, last = format_time(summary["first_time"]), format_time(summary["last_time"])
    return f"{summary['rows_used']:,} in {summary['series']:,} series, from {first} to {last}"


def format_fit(fields: dict[str, str], notes: list[str]) -> str:
    """Return the text that a fit prints as."""
    text = format_fields("Forecast fit", fields)
    return "\n".join([text, *map(escape_control_characters, notes)])


def format_seasons(model: ForecastModel, season: Season) -> str:
    """Describe the periods in use and, if `season` is "auto", where they came from."""
    units = {"y": "a year", "w": "a week", "d": "a day"}
    names = {model.frequency.count_steps_per(unit): [name] for unit, name in units.items()}
    parts = []
    for period in model.seasons:
        details = names.get(period, []) + ["not yet in use"] * (period > model.end_step)
        parts.append(f"{period:,} steps" + f" ({', '.join(details)})" * bool(details))
    if season != "auto":
        return " and ".join(parts) or "none"
    if not parts:
        return "none found"
    is_calendar = model.seasons == get_calendar_periods(model.frequency)
    return " and ".join(parts) + (", from the calendar" if is_calendar else ", found from the data")


def format_effects(effects: pl.DataFrame) -> str:
    """Describe the largest rows of a table of feature effects."""
    known = effects.drop_nulls("effect")
    largest = known.sort(pl.col("effect").abs(), descending=True).head(_MAX_EFFECT_COUNT)
    parts = [
        f"{term} {effect:{'+,.0f' if abs(effect) >= 100 else '+.3g'}}"
        + ("" if relative_effect is None else f" ({relative_effect:+.1%})")
        for term, effect, relative_effect in largest.iter_rows()
    ]
    hidden_count, unknown_count = known.height - len(parts), effects.height - known.height
    text = ", ".join(parts) + (f" and {hidden_count:,} more" if hidden_count else "")
    if unknown_count:
        unknown = format_list(effects.filter(pl.col("effect").is_null())["term"].to_list())
        text += f"{'; ' if text else ''}not separable from the level and season: {unknown}"
    return text


def collect_series_notes(model: ForecastModel, groups: GroupIndex, origins: Ints) -> list[str]:
    """Return notes on missing steps, and on stale or short series. `origins` is per series."""
    notes, lengths, min_age = [], model.series_lengths, model.global_model.min_age
    if missing_count := int(lengths.sum()) - model.row_count:
        notes.append(
            f"{format_count(missing_count, 'step')} inside a series had no value: unknown, not "
            "zero."
        )
    if (is_stale := model.last_steps < origins).any():
        notes.append(
            f"{_format_series(groups, is_stale)} ended before the others. Their forecasts are "
            "further from their last value, and have wider intervals."
        )
    if (is_in_outage := model.zero_screen.is_in_outage).any():
        notes.append(
            f"{_format_series(groups, is_in_outage)} ended in zeros, which were taken for an "
            "outage. They count as values once they last longer than one cycle."
        )
    if model.intermittent_demand and (mask := model.intermittent_demand.is_intermittent).any():
        notes.append(
            f"{_format_series(groups, mask)} had frequent zeros, so the prediction, a mean, may "
            "lie between values that occur."
        )
    if (is_short := lengths < min_age).all():
        notes.append(
            f"With under {min_age} steps of history, the forecasts are from smoothers alone."
        )
    elif is_short.any():
        notes.append(
            f"{_format_series(groups, is_short)} had under {min_age} steps of history, and used "
            "the panel's seasonality and scale."
        )
    residual_count = max(
        model.row_count - model.horizon * len(groups), int(lengths.max()) - model.horizon
    )
    if residual_count < _MIN_RESIDUAL_COUNT:
        notes.append("There are few past errors so far ahead, so the intervals are rough.")
    return notes


def collect_model_notes(model: ForecastModel, imputed_counts: dict[str, int]) -> list[str]:
    """Return notes on imputed features and on the residual model's estimator."""
    notes = [
        f"{format_value(name)} was missing in {format_count(count, 'row')}, and took its mean "
        "so far."
        for name, count in imputed_counts.items()
    ]
    if model.residual_model and model.residual_model.estimator is None:
        notes.append("There were too few rows to train the estimator: the linear model was used.")
    elif model.residual_model and not isinstance(model.residual_model.model, str):
        notes += get_estimator_notes(model.residual_model.model)
    return notes


def _format_series(groups: GroupIndex, mask: Bools) -> str:
    if not groups.keys.width:
        return "The series"
    keys = groups.keys.filter(mask)
    names = format_list(key if len(key) > 1 else key[0] for key in keys.head(3).iter_rows())
    return f"{keys.height:,} series ({names}{', ...' * (keys.height > 3)})"
