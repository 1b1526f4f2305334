"""Infer whether rows are weekly or monthly, and find the days that each row covers.

A holiday counts in the row whose period contains it, in workflows and forecasters.

A daily, finer or irregular row covers its local day. For other rows, `label="start"` means the
period from the row's date, and `label="end"` the period up to it. Without `label`:

- A row of every n weeks covers the 7n days from its date.
- A monthly row covers the calendar month of its date, so a month end labels the month it closes.
- A row of every n months covers n calendar months. They end with its own month if its date is among
  that month's last 7 days, and otherwise start with it.

The period is inferred from the gaps within each group over the table's first 24 dates, so later
rows never change it, and each weekly series keeps its own weekday. Missing rows, and dates that a
holiday moved, are allowed. Pass `period=` if the frequency changes later, if rows span another
number of days (`"3d"`), or if they are single days a week apart, such as Saturday matches (`"1d"`).

A fit stores its period, and the holiday dates that it selected for 2001 to 2035. Upgrading the
`holidays` package therefore leaves its predictions in those years unchanged; fit again to use
corrected dates. Other years are read from the installed package. If that has renamed or removed a
holiday in `only=`, `predict` and `update` raise an error that names it. A change of letter case or
punctuation is not a rename.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Ints
from upweight.base.errors import ParameterError
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import DAY, MICROSECONDS, Duration
from upweight.data.roles import Roles

# Only the earliest dates are read, so that later rows never change the inferred period.
_SAMPLE_DATE_COUNT = 24
_DAYS_PER_MONTH = MICROSECONDS["mo"] / DAY
# Month lengths, weekends and 4-4-5 calendars move a monthly date by up to this many days.
_MONTH_TOLERANCE_DAYS = 5


def read_earliest_keys(chunks: Iterable[pl.DataFrame], roles: Roles) -> pl.DataFrame:
    """Return the distinct time and group values of the earliest dates in time-ordered `chunks`."""
    samples, sample_dates = [], pl.Series(dtype=pl.Date)
    for chunk in chunks:
        dates = chunk[roles.time].dt.date()
        sample_dates = sample_dates.append(dates.unique()).unique().sort()
        cutoff = sample_dates.head(_SAMPLE_DATE_COUNT).max() or date.max
        samples.append(chunk[roles.key_columns].filter(dates <= cutoff))
        if len(sample_dates) > _SAMPLE_DATE_COUNT:
            break
    return pl.concat(samples, how="vertical_relaxed").unique()


@stored
@dataclass(frozen=True)
class RowPeriod:
    """The length of time that one row covers: a number of months, or else of days."""

    months: int = 0
    days: int = 1

    @classmethod
    def from_duration(cls, period: Duration) -> Self:
        """Convert a duration. Raises ParameterError unless it is whole days or whole months."""
        length = durations.parse_duration(period, "period")
        parts = durations.split_duration(period) if isinstance(period, str) else []
        is_monthly = any(unit in ("mo", "q", "y") for _, unit in parts)
        count, remainder = divmod(length, MICROSECONDS["mo"] if is_monthly else DAY)
        if remainder or durations.is_number(period):
            raise ParameterError(
                parameter="period",
                value=period,
                expected="a whole number of days, weeks or months",
                hint='For example "1w" or "1mo". Rows of a day or less take "1d".',
            )
        return cls(months=int(count), days=0) if is_monthly else cls(days=int(count))

    @classmethod
    def from_keys(cls, keys: pl.DataFrame, roles: Roles) -> Self:
        """Infer whole weeks or months from the gaps within each group, and otherwise one day."""
        gap = pl.col(roles.time).dt.date().to_physical().diff()
        gap = gap.over(roles.group) if roles.group else gap
        gaps = keys.sort(roles.time).select(gap.drop_nulls()).to_series().to_numpy()
        if not len(gaps):
            return cls()
        months = np.rint(gaps / _DAYS_PER_MONTH).astype(np.int64)
        is_four_weekly = len(gaps) > 1 and not (gaps % 28).any()
        deviation = np.abs(gaps - months * _DAYS_PER_MONTH).max()
        if months.all() and deviation <= _MONTH_TOLERANCE_DAYS and not is_four_weekly:
            return cls(months=int(np.gcd.reduce(months)), days=0)
        # A holiday may move a weekly date, so some gaps need not be whole weeks.
        weeks = np.rint(gaps / 7).astype(np.int64)
        if weeks.all() and np.mean(gaps % 7 == 0) >= 0.5:
            return cls(days=7 * int(np.gcd.reduce(weeks)))
        return cls()

    def get_bounds(self, days: Ints, label: str | None) -> tuple[Ints, Ints]:
        """Return the first and last day that each row covers, all as days since 1970-01-01.

        With `label` "start" or "end", a date is that bound of its period. With None, it starts a
        period of days, and stands for its calendar month in a period of months: the last month
        if it is within 7 days of the month's end, and otherwise the first.
        """
        if not self.months:
            first = days + 1 - self.days if label == "end" else days
            return first, first + self.days - 1
        start, end = self._get_month_bounds(pl.Series(days).cast(pl.Date), label)
        return start.cast(pl.Int64).to_numpy(), end.cast(pl.Int64).to_numpy()

    def _get_month_bounds(self, dates: pl.Series, label: str | None) -> tuple[pl.Series, pl.Series]:
        forward, backward = f"{self.months}mo", f"-{self.months}mo"
        if label == "end":
            return dates.dt.offset_by("1d").dt.offset_by(backward), dates
        days_to_month_end = dates.dt.days_in_month() - dates.dt.day()
        if label == "start":
            stop = dates.dt.offset_by(forward)
            stop = stop.dt.month_end().zip_with(days_to_month_end == 0, stop)
            return dates, stop.dt.offset_by("-1d")
        first = dates.dt.month_start()
        first = first.dt.offset_by(f"{1 - self.months}mo").zip_with(days_to_month_end < 7, first)
        return first, first.dt.offset_by(forward).dt.offset_by("-1d")
