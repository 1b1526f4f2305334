"""Fiscal periods of whole weeks: 4-4-5, 4-5-4, 5-4-4 or thirteen of four weeks.

- **4-4-5, 4-5-4 or 5-4-4 weeks**: Detected from six or more times, and continued.
- **Years of 53 weeks, with 12 or 13 periods**: Continued once the data include one. Where several
  year ends fit, the weekday nearest to a month's end is preferred. If an update brings the first
  such year, fit again.
- **An exchange's or a country's holidays**: With `steps=[uw.steps.Holidays("NYSE")]`, if the table
  has no row on any of them, they get no forecast.

`horizon`, and a backtest's `"step"` and integer `every`, count open steps. The weekly cycle keeps
its weekdays across a holiday. Closures are stored for 20 years after the fit. They are not applied
to a panel whose series have different times of day.
"""

from collections.abc import Iterator

import numpy as np

from upweight.base.arrays import Floats
from upweight.data.durations import DAY, MICROSECONDS
from upweight.data.time_axis import TimeAxis
from upweight.forecast.frequency import WEEK, Frequency, count_days_before, to_months

_QUARTER_WEEKS = 13
_MIN_TIME_COUNT = 6
# The earliest day of the month on which a year starts (0 is the day before the 1st), for years that
# end on the weekday nearest to a month's end or on its last. A row may carry either date.
_CONVENTIONAL_DAYS = (-2, -3, -5, -6, 1, 0)


def iterate_fiscal_frequencies(time_axis: TimeAxis, local: Floats) -> Iterator[Frequency]:
    """Yield the fiscal calendars that the distinct `local` timestamps may follow."""
    weeks, remainders = np.divmod(local - local[0], WEEK)
    if len(local) < _MIN_TIME_COUNT or remainders.any() or np.diff(weeks).min() != 4:
        return
    if _is_quarter(positions := np.unique(weeks % _QUARTER_WEEKS)):
        yield Frequency(time_axis, float(local[0]), _QUARTER_WEEKS * WEEK, positions * WEEK, True)
    # A 53rd week shows where a year starts.
    weekmask = "".join("01"[day == int(local[0] // DAY + 3) % 7] for day in range(7))
    for period_count in 12, 13:
        if 53 not in weeks[period_count:] - weeks[:-period_count]:
            continue
        for first in range(2 * period_count):
            offsets = weeks[first : first + period_count] - weeks[first : first + 1]
            gaps = np.diff(offsets, append=52)
            if len(offsets) < period_count or not np.isin(gaps, (4, 5)).all():
                continue
            month_start = count_days_before(to_months(local[first] + 2 * WEEK))
            latest = int(local[first] // DAY - month_start + 1)
            days = [latest - shift for shift in (3, 2, 4, 1, 5, 0, 6)]
            origin, year = float(month_start * DAY + local[0] % DAY), 12 * MICROSECONDS["mo"]
            for day in sorted(days, key=lambda day: day not in _CONVENTIONAL_DAYS):
                yield Frequency(time_axis, origin, year, day + 7 * offsets, True, 12, weekmask)


def _is_quarter(positions: Floats) -> bool:
    return sorted(np.diff(positions, append=_QUARTER_WEEKS).tolist()) == [4, 4, 5]
