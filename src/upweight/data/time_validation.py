"""Checks for mistyped times and durations that would otherwise give a wrong result silently.

Workflows and forecasters reject a time after too long a gap, unless `allow_gap=True`. Let s be the
span of the times before a gap, and d their mean spacing. The gap is too long if

- on numbers, gap > max(s, 30 d);
- on dates, gap > max(clip(s, 30 d, 100 d), 365 days).

`update` tests every gap. `fit` tests those before the last 2% of the distinct times, or before the
last 5 (at most a tenth of them) if that is more. A forecaster with `aggregate="sum"` tests its
first times in the same way, since it would fill the gap with zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import (
    Arg,
    Call,
    DataError,
    Message,
    ParameterError,
    PerInterface,
    format_count,
    format_list,
    format_value,
    warn,
)
from upweight.data import durations
from upweight.data.time_axis import TimeAxis

_MIN_YEAR, _MAX_YEAR = 1900, 2100
_MIN_STRAY_DATE_GAP = 365 * durations.DAY
_MIN_STRAY_SPACINGS, _MAX_STRAY_DATE_SPACINGS = 30, 100
_MIN_EARLIER_TIME_COUNT = 3
_MIN_SCREENED_ROW_COUNT = 1000


class TimeHistory(NamedTuple):
    """The times that precede the rows being checked: a fit's, or those of earlier chunks."""

    first_tick: float
    last_tick: float
    distinct_time_count: int


def check_minutes_unit(
    duration: object, parameter: str, time_axis: TimeAxis, ticks: Floats
) -> None:
    """Raise `ParameterError` for a duration such as "6m" (minutes) on rows that are days apart."""
    parts = durations.split_duration(duration) if isinstance(duration, str) else []
    if time_axis.is_numeric or len(parts) != 1 or parts[0][1] != "m":
        return
    length, gaps = parts[0][0] * durations.MICROSECONDS["m"], np.diff(np.unique(ticks))
    if len(gaps) and (min_gap := float(gaps.min())) >= max(0.95 * durations.DAY, 2 * length):
        raise ParameterError(
            t"{Arg(parameter, duration)} means {time_axis.format_duration(length)}, but the times "
            t"in {format_value(time_axis.name)} are at least {time_axis.format_duration(min_gap)} "
            t"apart.",
            hint=f'For months, write "{parts[0][0]:g}mo".',
        )


def check_stray_times(
    time_axis: TimeAxis,
    times: pl.Series,
    ticks: Floats,
    row_indices: Ints | None = None,
    *,
    history: TimeHistory | None = None,
    is_update: bool = False,
) -> None:
    """Reject times far beyond the rest, such as a mistyped year.

    With s the span of the times before a gap and d their mean spacing, the gap is too long if it
    exceeds max(s, 30 d) on a numeric time, or max(clip(s, 30 d, 100 d), 365 days) on dates.

    Parameters
    ----------
    time_axis : the time axis of `times`.
    times : the time column, in the user's row order.
    ticks : the sorted ticks of the rows to check.
    row_indices : the position in `times` of each tick. None if they are in the same order.
    history : the earlier times, if any.
    is_update : check every gap. Otherwise only those before the last few times are checked.

    Raises
    ------
    DataError
        Naming the first row after the gap.
    """
    if (stray := find_stray_times(time_axis, ticks, history, is_update)) is None:
        return
    first_index, gap = stray
    row = first_index if row_indices is None else int(row_indices[first_index])
    raise make_stray_time_error(time_axis, gap, len(ticks) - first_index, row, times[row])


def find_early_times(time_axis: TimeAxis, ticks: Floats) -> Message | None:
    """Describe the sorted `ticks` that precede the rest by too long a gap, if there are any."""
    if (stray := find_stray_times(time_axis, -ticks[::-1], None)) is None:
        return None
    first_index, gap = stray
    return Message(
        t"{format_value(time_axis.name)} is {time_axis.format_duration(gap)} before the rest in "
        t"{format_count(len(ticks) - first_index, 'row')}, and {Arg('aggregate', 'sum')} fills "
        t"that gap with zeros."
    )


def make_stray_time_error(
    time_axis: TimeAxis, gap: float, row_count: int, row: int, time: object
) -> DataError:
    """Return the error for `row_count` rows after a `gap` in ticks. The first is `row`."""
    return DataError(
        _format_stray_times(time_axis, gap, row_count),
        f"The first is row {row:,} (counting from 0), which holds {format_value(time)}.",
        column=time_axis.name,
        hint=t"Correct that time. If the gap is real, pass {Arg('allow_gap', True)}.",
    )


def warn_of_stray_times(
    time_axis: TimeAxis, ticks: Floats, history: TimeHistory | None = None
) -> None:
    """Warn of the sorted `ticks` that `check_stray_times` would reject."""
    if stray := find_stray_times(time_axis, ticks, history):
        first_index, gap = stray
        warn(
            f"{_format_stray_times(time_axis, gap, len(ticks) - first_index)} Ages count from the "
            "latest time, so every other row is old. If that time is mistyped, correct it."
        )


def _format_stray_times(time_axis: TimeAxis, gap: float, row_count: int) -> str:
    return (
        f"{format_value(time_axis.name)} is {time_axis.format_duration(gap)} beyond the rest in "
        f"{format_count(row_count, 'row')}."
    )


def get_max_stray_count(distinct_time_count: int) -> int:
    """Return how many of a fit's latest distinct times can be stray."""
    return max(min(5, distinct_time_count // 10), distinct_time_count // 50, 1)


def find_stray_times(
    time_axis: TimeAxis, ticks: Floats, history: TimeHistory | None, is_update: bool = False
) -> tuple[int, float] | None:
    """Return the index of the first tick after a gap that is too long, and that gap."""
    if not len(ticks):
        return None
    first_tick, last_tick, earlier_count = history or (ticks[0], ticks[0], 1)
    if history is None and len(ticks) > _MIN_SCREENED_ROW_COUNT:
        # No gap is longer than the interval between the sampled ticks around it.
        sample = ticks[np.linspace(len(ticks) // 4, len(ticks) - 1, 256).astype(np.int64)]
        min_gaps = sample[:-1] - first_tick if time_axis.is_numeric else _MIN_STRAY_DATE_GAP
        if (np.diff(sample) <= min_gaps).all():
            return None
    offsets = find_run_offsets(ticks)[:-1]
    offsets = offsets[np.searchsorted(ticks[offsets], last_tick, side="right") :]
    max_stray_count = get_max_stray_count(earlier_count + len(offsets))
    skipped = 0 if is_update else max(len(offsets) - max_stray_count, 0)
    later = ticks[offsets[skipped:]]
    earlier = np.append(ticks[offsets[skipped - 1]] if skipped else last_tick, later)[:-1]
    counts, spans = earlier_count + skipped + np.arange(len(later)), earlier - first_tick
    spacings = spans / np.maximum(counts - 1, 1)
    max_gaps = np.maximum(spans, _MIN_STRAY_SPACINGS * spacings)
    if not time_axis.is_numeric:
        max_gaps = np.minimum(max_gaps, _MAX_STRAY_DATE_SPACINGS * spacings)
        max_gaps = np.maximum(max_gaps, _MIN_STRAY_DATE_GAP)
    is_stray = (later - earlier > max_gaps) & (counts >= _MIN_EARLIER_TIME_COUNT)
    if not is_stray.any():
        return None
    index = int(is_stray.argmax())
    return int(offsets[skipped + index]), float(later[index] - earlier[index])


class _PackedFormat(NamedTuple):
    """A way to write a date as an integer that starts with a four-digit year."""

    description: str
    date_format: str
    year_unit: int  # the integer difference of one year
    carry: int  # the modulus of the last field
    is_valid: Callable[[Ints], bool]


def _is_period_number(max_number: int, modulus: int, values: Ints) -> bool:
    numbers = values % modulus
    return bool(((numbers >= 1) & (numbers <= max_number)).all())


def _is_timestamp(clock_digit_count: int, values: Ints) -> bool:
    dates, clocks = np.divmod(values, 10**clock_digit_count)
    clocks = clocks * 10 ** (6 - clock_digit_count)
    if ((clocks > 240_000) | (clocks // 100 % 100 > 59) | (clocks % 100 > 59)).any():
        return False
    return not pl.Series(dates).cast(pl.String).str.to_date("%Y%m%d", strict=False).has_nulls()


_PACKED_FORMATS = (
    _PackedFormat("a year and a quarter", "", 10, 10, partial(_is_period_number, 4, 10)),
    _PackedFormat("a year and a month", "%Y%m", 100, 100, partial(_is_period_number, 12, 100)),
    _PackedFormat("a year and a week", "%G%V", 100, 100, partial(_is_period_number, 53, 100)),
    _PackedFormat("a year and a day", "%Y%j", 1000, 1000, partial(_is_period_number, 366, 1000)),
    _PackedFormat("a date", "%Y%m%d", 10**4, 100, partial(_is_timestamp, 0)),
    _PackedFormat("a date and an hour", "%Y%m%d%H", 10**6, 100, partial(_is_timestamp, 2)),
    _PackedFormat("a date and a time", "%Y%m%d%H%M", 10**8, 100, partial(_is_timestamp, 4)),
    _PackedFormat("a date and a time", "%Y%m%d%H%M%S", 10**10, 100, partial(_is_timestamp, 6)),
)
_SHORT_DATE = _PackedFormat("a date", "%y%m%d", 10**4, 100, partial(_is_timestamp, 0))
_MIN_SHORT_DATE_COUNT = 20


def check_packed_dates(time_axis: TimeAxis, ticks: Floats, *, is_continued: bool = False) -> None:
    """Reject integer times such as 20240131 or 202452, whose differences are not elapsed time.

    Parameters
    ----------
    time_axis : the time axis of `ticks`.
    ticks : sorted ticks.
    is_continued : whether later times will be generated from these. If not, times that never
        carry into a higher field, such as the days of one month, are accepted.

    Raises
    ------
    DataError
        If every time is valid in one of the packed formats.
    """
    if not (time_axis.is_numeric and len(ticks)):
        return
    first, last = ticks[0] + time_axis.epoch, ticks[-1] + time_axis.epoch
    for packed in (*_PACKED_FORMATS, _SHORT_DATE):
        is_short = packed is _SHORT_DATE
        century = 2000 * packed.year_unit * is_short
        min_year, max_year = (2010, 2099) if is_short else (_MIN_YEAR, _MAX_YEAR)
        first_year, last_year = ((value + century) // packed.year_unit for value in (first, last))
        has_carry = first // packed.carry != last // packed.carry
        if first_year < min_year or last_year > max_year:
            continue
        if not has_carry and (is_short or not is_continued):
            continue
        distinct = ticks[find_run_offsets(ticks)[:-1]]
        if (distinct % 1).any() or (is_short and len(distinct) < _MIN_SHORT_DATE_COUNT):
            return
        values = distinct.astype(np.int64) + time_axis.epoch
        # Times that differ only in the year are evenly spaced as numbers too.
        if np.ptp(values % packed.year_unit) and packed.is_valid(values + century):
            raise _make_packed_date_error(time_axis.name, values, packed)


def _make_packed_date_error(name: str, values: Ints, packed: _PackedFormat) -> DataError:
    option = Arg("dates", packed.date_format)
    reader_hint = PerInterface(
        python=t", for example with {option} in {Call('uw.read')}", cli=t", with {option}"
    )
    return DataError(
        f"{format_value(name)} holds dates written as numbers: they seem to pack "
        f"{packed.description} into one integer, so their differences are not elapsed time.",
        f"It holds {format_list(values[:3].tolist())}.",
        column=name,
        hint=t"Convert them to dates{reader_hint if packed.date_format else ''}. If they are plain "
        t"numbers, subtract the first from each.",
    )
