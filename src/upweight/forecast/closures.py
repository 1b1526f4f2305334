"""Holidays on which a table never has a row, such as an exchange's."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.durations import DAY
from upweight.forecast.frequency import Frequency
from upweight.steps.base import Step
from upweight.steps.holiday_calendars import get_supported_years, read_holiday_dates
from upweight.steps.holidays import Holidays

_YEAR_COUNT = 20  # after the last row, for which closures are stored
_MAX_STEP_COUNT = 50_000_000
_MAX_CHANCE = 0.02  # that the holidays lack rows only as other steps do


def add_closed_steps(frequency: Frequency, ticks: Floats, steps: Sequence[Step]) -> Frequency:
    """Mark the holidays of `steps` as closed, if the distinct `ticks` omit all of a calendar's."""
    countries = [step.country for step in steps if isinstance(step, Holidays) and step.country]
    time_axis = frequency.time_axis
    if not countries or time_axis.is_numeric or frequency.step_length > 3 * DAY:
        return frequency
    present = np.unique(frequency.find_nearest_steps(ticks)[0])
    ends = time_axis.to_times(ticks[[0, -1]], pl.Datetime("us", time_axis.time_zone)).dt.year()
    closed = np.zeros(0, np.int64)
    for country in countries:
        supported = get_supported_years(country)
        years = range(max(ends[0], supported.start), min(ends[1] + _YEAR_COUNT, supported.stop))
        by_name = read_holiday_dates(country, years, True).values()
        starts, stops = _find_step_ranges(frequency, sorted({d for ds in by_name for d in ds}))
        is_past = (stops > starts) & (starts <= present[-1])
        if (np.searchsorted(present, starts) < np.searchsorted(present, stops)).any():
            continue
        other_count = present[-1] + 1 - (stops - starts)[is_past].sum()
        if max(1 - len(present) / max(other_count, 1), 0) ** is_past.sum() < _MAX_CHANCE:
            closed = np.unique(
                np.concatenate([closed, *map(np.arange, starts, stops, strict=True)])
            )
    return replace(frequency, closed_steps=closed)


def _find_step_ranges(frequency: Frequency, days: list[date]) -> tuple[Ints, Ints]:
    """Return the first step of each local day and of the next, or 0 if that is earlier."""
    time_axis, bounds = frequency.time_axis, []
    for offset in "0d", "1d":
        midnights = pl.Series(days, dtype=pl.Date).dt.offset_by(offset).cast(pl.Datetime("us"))
        steps, deviations = frequency.find_nearest_steps(
            time_axis.to_ticks(time_axis.localize(midnights))
        )
        bounds.append(np.clip(steps + (deviations > 0), 0, _MAX_STEP_COUNT))
    return bounds[0], bounds[1]
