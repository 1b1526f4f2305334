"""The local calendar fields of ticks."""

from typing import NamedTuple

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.durations import DAY
from upweight.data.time_axis import TimeAxis

YEAR = 365.2425 * DAY
_MINUTES_PER_DAY = 1440
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday


class Calendar(NamedTuple):
    """One value per tick in each field."""

    hour: Floats  # fractional, in [0, 24)
    weekday: Ints  # Monday is 0
    day_of_year: Ints  # from 0
    month: Ints  # from 0
    day_of_month: Ints  # from 0


def compute_calendar(time_axis: TimeAxis, ticks: Floats) -> Calendar:
    """Return the calendar fields of `ticks` in the time zone of `time_axis`, a temporal axis."""
    microseconds = np.rint(ticks).astype(np.int64) + time_axis.epoch
    if time_axis.time_zone:
        times = pl.Series(microseconds).cast(pl.Datetime("us", time_axis.time_zone))
        microseconds = times.dt.replace_time_zone(None).to_physical().to_numpy()
    days, minutes = np.divmod(microseconds // 60_000_000, _MINUTES_PER_DAY)
    dates = days.view("datetime64[D]")
    months = dates.astype("datetime64[M]")
    return Calendar(
        minutes / 60,
        (days + _EPOCH_WEEKDAY) % 7,
        (dates - months.astype("datetime64[Y]")).view(np.int64),
        months.view(np.int64) % 12,
        (dates - months).view(np.int64),
    )


def compute_step_calendar(steps: Ints, steps_per_day: int) -> Calendar:
    """Return the calendar of numeric times. It has no months, and its year starts at step 0."""
    days, phases = np.divmod(steps, steps_per_day)
    day_of_year, zeros = (days % (YEAR / DAY)).astype(np.int64), np.zeros_like(days)
    return Calendar(24 * phases / steps_per_day, days % 7, day_of_year, zeros, zeros)
