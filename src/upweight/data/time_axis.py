"""Convert a time column of any type to ticks: float64 elapsed time since an epoch.

Ticks are microseconds for dates and datetimes, and the column's own unit for numbers.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import (
    Arg,
    ColumnError,
    ParameterError,
    PerInterface,
    format_list,
    format_value,
)
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import DAY, Duration
from upweight.data.frames import check_row_values

_UNIT_MICROSECONDS = {"d": int(DAY), "ms": 1000, "us": 1}


@stored
@dataclass(frozen=True)
class TimeAxis:
    """The kind, epoch and time zone of a time column, so that later rows convert identically."""

    name: str
    is_numeric: bool
    epoch: int
    time_zone: str | None = None

    @classmethod
    def from_times(cls, times: pl.Series) -> Self:
        """Return the axis of a non-empty column. Its epoch is the earliest time, or 0 if float."""
        _validate_times(times)
        if times.dtype.is_float():
            return cls(times.name, True, 0)
        if times.dtype.is_numeric():
            return cls(times.name, True, int(times.min()))  # type: ignore[arg-type]
        earliest, unit = int(times.to_physical().min()), _get_unit(times)  # type: ignore[arg-type]
        epoch = earliest // 1000 if unit == "ns" else earliest * _UNIT_MICROSECONDS[unit]
        return cls(times.name, False, epoch, _get_time_zone(times))

    def to_ticks(self, times: pl.Series) -> Floats:
        """Convert times to ticks. Nulls, and times of another kind than the axis', are errors."""
        if times.is_empty():
            return np.empty(0)
        _validate_times(times)
        dtype, has_time_zone = times.dtype, bool(_get_time_zone(times))
        if dtype.is_numeric() != self.is_numeric or has_time_zone != bool(self.time_zone):
            kind = f"datetimes in {self.time_zone}" if self.time_zone else "dates with no time zone"
            raise ColumnError(
                f"{format_value(self.name)} held {'numbers' if self.is_numeric else kind} before, "
                f"but now its type is {dtype}.",
                f"It holds {format_list(times.head(3))}.",
                column=self.name,
                hint="Convert it to the earlier type.",
            )
        if dtype.is_integer():
            wide = times if isinstance(dtype, pl.Int64 | pl.Int32) else times.cast(pl.Int64)
            return self._subtract_epoch(wide.to_numpy())
        if self.is_numeric:
            return np.asarray(times.cast(pl.Float64).to_numpy() - float(self.epoch))
        physical = times.to_numpy().view(np.int64)
        if (unit := _get_unit(times)) == "ns":
            microseconds, nanoseconds = np.divmod(physical, 1000)
            return np.asarray((microseconds - self.epoch) + nanoseconds / 1000)
        return self._subtract_epoch(physical * np.int64(_UNIT_MICROSECONDS[unit]))

    def to_times(self, ticks: Floats, dtype: pl.DataType) -> pl.Series:
        """Convert ticks to a column of `dtype`: the inverse of `to_ticks`."""
        if self.is_numeric and not dtype.is_integer():
            return pl.Series(self.name, ticks + self.epoch).cast(dtype)
        times = pl.Series(self.name, np.rint(ticks).astype(np.int64) + self.epoch)
        if not self.is_numeric:
            times = times.cast(pl.Datetime("us", self.time_zone))
        return times.cast(dtype)

    def to_durations(self, spans: Floats, name: str) -> pl.Series:
        """Convert spans in ticks to a column of durations or numbers. Infinity becomes null."""
        column = pl.Series(name, np.where(np.isfinite(spans), spans, np.nan), nan_to_null=True)
        if self.is_numeric:
            return column
        return column.round().cast(pl.Int64, strict=False).cast(pl.Duration("us"))

    def to_local_zone(self, times: pl.Series) -> pl.Series:
        """Convert times to the axis' time zone, which calendar features and lags follow."""
        if self.time_zone and _get_time_zone(times):
            return times.dt.convert_time_zone(self.time_zone)
        return times

    def localize(self, local_times: pl.Series) -> pl.Series:
        """Attach the time zone. A nonexistent time moves on an hour; an ambiguous one is early."""
        if not self.time_zone:
            return local_times
        exact, shifted = (
            times.dt.replace_time_zone(self.time_zone, ambiguous="earliest", non_existent="null")
            for times in (local_times, local_times + timedelta(hours=1))
        )
        return exact.fill_null(shifted)

    def parse_time(self, value: Any, parameter: str) -> pl.Series:
        """Parse the value of `parameter` as a one-row column, or raise `ParameterError`."""
        with suppress(ValueError, TypeError, pl.exceptions.PolarsError):
            parsed = value
            if isinstance(value, np.datetime64):
                parsed = value.astype("datetime64[us]").item()
            elif isinstance(value, str):
                parsed = float(value) if self.is_numeric else datetime.fromisoformat(value.strip())
            time = pl.Series(self.name, [parsed])
            if self.time_zone and time.dtype.is_temporal() and not _get_time_zone(time):
                time = time.cast(pl.Datetime).dt.replace_time_zone(self.time_zone)
            self.to_ticks(time)
            return self.to_local_zone(time)
        raise ParameterError(
            t"{Arg(parameter, value)} is not a time like those in {format_value(self.name)}.",
            hint="Pass a number." if self.is_numeric else 'Pass a date, such as "2024-01-31".',
        )

    def parse_tick(self, value: Any, parameter: str) -> float:
        """Parse the value of `parameter` as a tick, or raise `ParameterError`."""
        return float(self.to_ticks(self.parse_time(value, parameter))[0])

    def parse_duration(
        self, duration: Duration, parameter: str, *, allow_zero: bool = False
    ) -> float:
        """Convert a duration to elapsed ticks ("1d" is 24 hours, "1mo" is 30.4375 days)."""
        length = durations.parse_duration(duration, parameter, allow_zero=allow_zero)
        if length and durations.is_number(duration) != self.is_numeric:
            raise ParameterError(
                t"{Arg(parameter, duration)} does not suit {format_value(self.name)}, which holds "
                t"{'numbers' if self.is_numeric else 'dates or datetimes'}.",
                hint="Pass a number, in that column's own unit."
                if self.is_numeric
                else f'Give it a unit, such as "{length:g}d" for days.',
            )
        return length

    def add_duration(self, times: pl.Series, duration: Duration, by: Any = 1) -> Floats:
        """Return the ticks of `times + by * duration` on the local calendar. `by` is integral.

        "1d" keeps the hour across a daylight saving change, and "1mo" keeps the day of the month.
        """
        length = self.parse_duration(duration, "duration", allow_zero=True)
        parts = durations.split_duration(duration) if isinstance(duration, str) else []
        months = sum(n * {"y": 12, "q": 3, "mo": 1}.get(unit, 0) for n, unit in parts)
        days = sum(n * {"w": 7, "d": 1}.get(unit, 0) for n, unit in parts)
        if not (months or (days and self.time_zone)) or months % 1 or days % 1:
            return np.asarray(self.to_ticks(times) + length * np.asarray(by))
        remainder = length - months * durations.MICROSECONDS["mo"] - days * DAY
        counts = pl.Series(np.atleast_1d(by), dtype=pl.Int64)
        local = self.to_local_zone(times).cast(pl.Datetime("us", self.time_zone))
        local = local.dt.replace_time_zone(None)
        if len(local) == 1:
            local = local.new_from_index(0, len(counts))
        if months:
            local = local.dt.offset_by((counts * int(months)).cast(pl.String) + "mo")
        local = local + (counts * int(days * DAY)).cast(pl.Duration("us"))
        return np.asarray(self.to_ticks(self.localize(local)) + remainder * np.asarray(by))

    def format_duration(self, span: float) -> str:
        """Format a span in ticks, with a unit unless the axis is numeric."""
        return f"{float(f'{span:.4g}'):,g}" if self.is_numeric else durations.format_duration(span)

    def _subtract_epoch(self, integers: Ints) -> Floats:
        """Subtract in integer arithmetic, which is exact, and then convert to float."""
        np.subtract(integers, np.int64(self.epoch), out=(ticks := np.empty(len(integers))))
        return ticks


def _get_unit(times: pl.Series) -> str:
    dtype = times.dtype
    return dtype.time_unit if isinstance(dtype, pl.Datetime) else "d"


def _get_time_zone(times: pl.Series) -> str | None:
    dtype = times.dtype
    return dtype.time_zone if isinstance(dtype, pl.Datetime) else None


def _validate_times(times: pl.Series) -> None:
    dtype, hint = times.dtype, "Give them a time, or drop them."
    if times.has_nulls():
        check_row_values(times, times.is_null().to_numpy(), "null", hint)
    if not (dtype.is_numeric() or dtype in (pl.Date, pl.Datetime)):
        raise ColumnError(
            f"{format_value(times.name)} should hold dates, datetimes or numbers, not {dtype}.",
            f"It holds {format_list(times.head(3))}.",
            column=times.name,
            hint=PerInterface(
                python="Parse it first, or read the file with uw.read(path), which parses dates.",
                cli=t"Choose another {Arg('time')}, or give its format with {Arg('dates')}.",
            ),
        )
    if dtype.is_float():
        check_row_values(times, ~np.isfinite(times.to_numpy()), "not a finite time", hint)
