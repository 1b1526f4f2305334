"""Build the time column: formats, packed dates, serial numbers and times in several columns.

Naming the time column enables conversions that would be wrong for other columns. Without `--time`,
the command line uses the only column of dates. If there is none, it uses a `Year` column, combined
with any `Quarter`, `Week`, or `Month`, `Day` and `Hour` columns. Without `time`, a `dates` format
applies to the only column that matches it, and `zone` to the only column of datetimes.

| The file has | Pass, with your column names | Result |
| --- | --- | --- |
| `20240131`, `202401`, `2024.01`, `20241` (a quarter), `202452` (a week) | `time="day"` | Date |
| Fiscal years such as `2019/20` or `2019-2020` | `time="year"` | The first year |
| `2024013118`, with or without minutes and seconds | `time="t"` | Datetime |
| Spreadsheet serials such as `45322` | `time="day", dates="serial"` | Date |
| Dates, and times of day beside them or in a column "Time" | `time="Date"` | Datetime |
| Dates and a count of hours | `time="Date+Hour"` | Datetime |
| Years, then quarters, months or weeks, and optionally days | `time="Year+Month"` | Date |
| Unix times such as `1706659200` | `time="t", dates="%s"` | Datetime in UTC or `zone` |
| Anything else | `time="day", dates="%Y.%j"` | As `datetime.strptime` |

The result is in a column with the name that you passed, such as `Date+Hour`. `dates="number"` keeps
a packed date as a number, and a Unix time stays a number without `dates`. Serials need no `dates`
if the column's name contains "date". A format with no time of day gives dates.

The period that a number beside the year counts comes from its label (`Q3`, `W05`), then from
`granularity=`, then from the column's name, then from its range. Unlabelled numbers from 1 to 4
over several years require `granularity=`. Weeks are ISO weeks, which start on Monday.
`granularity="epiweek"` selects the Sunday-based weeks of disease surveillance, which are also used
if only they have a week 53 that the file contains. In a format, a week with no weekday means its
first day.
"""

import re
from collections.abc import Sequence
from datetime import datetime

import polars as pl

from upweight.base.errors import Arg, format_list, format_value
from upweight.readers.localization import apply_time_zone
from upweight.readers.options import ReaderOptions, match_column_name
from upweight.readers.read_log import ReadLog
from upweight.readers.type_inference import clean_cells
lazy from upweight.readers.date_formats import parse_with_format
lazy from upweight.readers.date_parsing import parse_year_ranges
lazy from upweight.readers.periods import build_period_dates, match_period_label

_SAMPLE_SIZE = 200
_LIKELY_SERIAL_RANGE = (32_874, 54_789)  # 1990 to 2050
_SERIAL_RANGE = (1, 2_958_465)
_UNIX_EPOCH_SERIAL = 25_569
_1904_SERIAL_OFFSET = 1_462
_DATE_NAME = re.compile(r"date|datum|fecha", re.IGNORECASE)
_YEAR_NAME = re.compile(r"year|yr|jahr|année|año|ano", re.IGNORECASE)
_PACKED_YEAR, _PACKED_MONTH = r"(?:1[89]|20)\d\d", r"(?:0[1-9]|1[0-2])"
_PACKED_DATE = rf"^{_PACKED_YEAR}{_PACKED_MONTH}[0-3]\d(?:[0-2]\d(?:[0-5]\d){{0,2}})?$"
_PACKED_PERIOD = rf"^{_PACKED_YEAR}(?:0[1-9]|[1-4]\d|5[0-3])$"
_PACKED_QUARTER = rf"^{_PACKED_YEAR}[1-4]$"
_YEAR_DOT_MONTH = rf"^{_PACKED_YEAR}\.{_PACKED_MONTH}$"
_MONTH_DOT_YEAR = rf"^(?:0?[1-9]|1[0-2])\.{_PACKED_YEAR}$"
_NUMERIC_DIRECTIVES = re.compile(r"(%[YGymdjHMSUWVuw]|\.)+")
_PLAIN_NUMBER_HINT = t"If the times are plain numbers, pass {Arg('dates', 'number')}."
_SECONDS_PER_UNIT = {"hours": 3600, "minutes": 60, "seconds": 1}


def split_time_option(time: str, columns: Sequence[str]) -> list[str]:
    """Return the columns that the `time` option names: one, or several joined by "+"."""
    if (name := match_column_name(time, columns)) in columns:
        return [name]
    return [match_column_name(part, columns) for part in re.split("[+,]", time)]


def find_default_time(frame: pl.DataFrame) -> list[str]:
    """Return the only column of dates, or else a year column and the finer periods beside it."""
    if dates := [column.name for column in frame if column.dtype in (pl.Date, pl.Datetime)]:
        return dates if len(dates) == 1 else []
    years = [column for column in frame if _YEAR_NAME.fullmatch(column.name)]
    if len(years) != 1 or not (years[0].dtype.is_numeric() and _is_within(years[0], 1000, 9999)):
        return []
    names = {name.lower(): name for name in frame.columns}
    periods = ("quarter", "month", "week", "day", "hour", "minute")
    match present := [period for period in periods if period in names]:
        case [] | ["quarter" | "month" | "week"] | ["month", "day"] | ["month", "day", "hour"]:
            return [years[0].name, *(names[period] for period in present)]
    return []


def parse_time_cells(column: pl.Series, options: ReaderOptions, log: ReadLog) -> pl.Series:
    """Parse the time column by `options.date_format`, or as packed dates such as 20240131.

    The result does not depend on whether the file stores the cells as numbers or as text. Any
    other column is returned for type inference.
    """
    column = column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column
    if (years := _parse_fiscal_years(column, options, log)) is not None:
        return years
    is_parsable = column.dtype == pl.String or column.dtype.is_numeric()
    if not is_parsable or options.dates in ("number", "serial"):
        return column
    if options.date_format:
        cells = _restore_zeros(_format_cells(column, options), options.date_format)
        return parse_with_format(cells, options.date_format, options.zone, log)
    sample = column.head(_SAMPLE_SIZE)
    if column.dtype.is_integer() and _is_within(sample, 0, 9999):  # too short to be packed
        return column
    if _find_packed_pattern(_format_cells(sample, options)) is None:
        return column
    cells = _format_cells(column, options)
    pattern = _find_packed_pattern(cells)
    if pattern == _PACKED_DATE:
        return _parse_packed_dates(cells, log)
    if pattern == _PACKED_QUARTER:
        period = options.granularity or match_period_label(column.name)
        if period != "quarter" and cells.str.head(4).n_unique() == 1:
            return column
        years, periods = cells.str.head(4), "q" + cells.str.tail(1)
    elif pattern == _PACKED_PERIOD:
        years, periods = cells.str.head(-2), cells.str.tail(2)
        years = years.set(~years.str.contains(f"^{_PACKED_YEAR}$").fill_null(False), None)
    elif pattern is not None:
        padded = _pad_fractions(cells)
        years = padded.str.extract(r"(\d{4})")
        periods = "m" + padded.str.replace(r"\d{4}\.|\.\d{4}", "")
    else:
        return column
    return build_period_dates(years, periods, None, cells, options, log, _PLAIN_NUMBER_HINT)


def _parse_fiscal_years(
    column: pl.Series, options: ReaderOptions, log: ReadLog
) -> pl.Series | None:
    """Return the first year of each range such as 2019/20, or None for any other column."""
    if column.dtype != pl.String or options.date_format:
        return None
    if parse_year_ranges(_format_cells(column.head(_SAMPLE_SIZE), options)) is None:
        return None
    if (years := parse_year_ranges(cells := _format_cells(column, options))) is None:
        return None
    first_cell = cells.drop_nulls()[0]
    could_be_month = years.n_unique() == 1 and 1 <= int(first_cell[5:]) <= 12  # 2011-12
    if could_be_month and options.dates != "number":
        return None
    log.add_note(f"{format_value(first_cell)} as the year {years.drop_nulls()[0]}")
    return years


def _format_cells(column: pl.Series, options: ReaderOptions) -> pl.Series:
    """Return cleaned text, with integers that are stored as floats written as integers."""
    _, cells = clean_cells(column.cast(pl.String), options)
    is_integral = cells.str.contains(r"^\d{5,}(\.0+)?$|^\d+$").all() or (
        column.dtype.is_float() and (column % 1 == 0).all()
    )
    return cells.str.replace(r"\.0+$", "") if is_integral else cells


def _restore_zeros(cells: pl.Series, date_format: str) -> pl.Series:
    """Restore the zeros that a date loses when stored as a number: 1022024 and 2024.1."""
    if not _NUMERIC_DIRECTIVES.fullmatch(date_format) or date_format.count(".") > 1:
        return cells
    integer_part, _, fraction = datetime(2000, 11, 11).strftime(date_format).partition(".")
    if fraction:
        # Where other cells have no leading zero, 2024.1 beside 2024.2 is January.
        is_padded = cells.str.contains(r"\.0").any() or len(fraction) == 4
        return _pad_fractions(cells, len(fraction)) if is_padded else cells
    is_short = cells.str.len_bytes() == len(integer_part) - 1
    return cells if date_format[1] in "YG" else cells.zip_with(~is_short, "0" + cells)


def _pad_fractions(cells: pl.Series, digit_count: int | None = None) -> pl.Series:
    """Pad with trailing zeros to `digit_count` decimals, by default the column's maximum."""
    fields = cells.str.split_exact(".", 1).struct.unnest()
    integers, fractions = fields.get_columns()
    width = digit_count or fractions.str.len_bytes().fill_null(0).sort()[-1]
    return (integers + "." + fractions.str.pad_end(width, "0")).fill_null(cells).alias(cells.name)


def _find_packed_pattern(cells: pl.Series) -> str | None:
    """Return the pattern of packed dates that the cells match."""
    if not cells.count():
        return None
    # These two are distinctive, so a minority that does not match them is an error in the data.
    for pattern, min_fraction in ((_PACKED_DATE, 0.5), (_PACKED_PERIOD, 0.9)):
        if cells.str.contains(pattern).sum() > min_fraction * cells.count():
            return pattern
    if cells.str.contains(_PACKED_QUARTER).all():
        return _PACKED_QUARTER
    padded = _pad_fractions(cells)
    patterns = (_YEAR_DOT_MONTH, _MONTH_DOT_YEAR)
    return next((pattern for pattern in patterns if padded.str.contains(pattern).all()), None)


def _parse_packed_dates(cells: pl.Series, log: ReadLog) -> pl.Series:
    """Parse YYYYMMDD, optionally followed by HH, HHMM or HHMMSS."""
    matches = cells.set(~cells.str.contains(_PACKED_DATE).fill_null(False), None)
    times = matches.str.head(8).str.to_date("%Y%m%d", strict=False)
    if (matches.str.len_bytes() > 8).any():
        digits = matches.str.slice(8).str.pad_end(6, "0").cast(pl.Int64)
        seconds = digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100
        seconds = seconds.set((seconds > 86_400).fill_null(False), None)
        times = times.cast(pl.Datetime("us")) + (seconds * 1_000_000).cast(pl.Duration("us"))
    if times.count() < cells.count():
        log.raise_cell_error(
            cells,
            cells.is_not_null() & times.is_null(),
            "is not a date like the others",
            "Correct it.",
            hint=_PLAIN_NUMBER_HINT,
        )
    log.add_note(f"{format_value(cells.drop_nulls()[0])} as {times.drop_nulls()[0]}")
    return times


def build_time_column(
    frame: pl.DataFrame, parts: list[str], options: ReaderOptions, log: ReadLog
) -> pl.DataFrame:
    """Combine the typed columns `parts` into one time column, named by joining them with "+"."""
    times = frame[parts[0]]
    if times.dtype.is_numeric() and len(parts) > 1 and _is_within(times, 1, 9999):
        times, time_of_day_parts = _combine_date_parts(frame, parts[:3], options, log), parts[3:]
    else:
        times, time_of_day_parts = _convert_serial_dates(times, options, log), parts[1:]
    if len(parts) == 1 and times.dtype == pl.Date:
        time_of_day_parts = _find_time_of_day_column(frame, parts[0])
    _check_times(times, options, log, require_dates=bool(time_of_day_parts))
    for part, unit in zip(time_of_day_parts, _SECONDS_PER_UNIT, strict=False):
        durations = _convert_to_duration(frame[part], unit, log)
        times = (times.cast(pl.Datetime("us")) if times.dtype == pl.Date else times) + durations
    if time_of_day_parts or len(parts) > 1:
        log.add_note(f"time from {format_list(dict.fromkeys([*parts, *time_of_day_parts]))}")
    consumed = [part for part in time_of_day_parts if not frame[part].dtype.is_numeric()]
    frame = frame.with_columns(times.alias(parts[0])).drop(consumed)
    if options.zone is not None and times.dtype == pl.Datetime:
        frame = frame.with_columns(apply_time_zone(frame, parts[0], options, log))
    return frame.rename({parts[0]: "+".join(parts)})


def _is_within(numbers: pl.Series, low: float, high: float) -> bool:
    return bool(numbers.count() and numbers.is_between(low, high).all())


def _find_time_of_day_column(frame: pl.DataFrame, date_name: str) -> list[str]:
    """Return the only column of times of day, if it follows the dates or is named "time"."""
    columns = [column for column in frame if column.dtype in (pl.Time, pl.Duration)]
    if len(columns) != 1:
        return []
    name = columns[0].name
    is_next = frame.get_column_index(name) == frame.get_column_index(date_name) + 1
    return [name] if (is_next and columns[0].dtype == pl.Time) or name.lower() == "time" else []


def _check_times(
    times: pl.Series, options: ReaderOptions, log: ReadLog, *, require_dates: bool
) -> None:
    if times.has_nulls():
        log.raise_cell_error(
            times.cast(pl.String).fill_null(""),
            times.is_null(),
            "is not a time",
            hint="Fill it in, or delete the row.",
        )
    if times.dtype not in (pl.Date, pl.Datetime) and (
        require_dates or not times.dtype.is_numeric()
    ):
        log.raise_cell_error(
            times,
            times.is_not_null(),
            "is not a date" if require_dates else "is neither a date nor a number",
            hint="Name another column."
            if options.date_format
            else t"Name another column, or pass its format, such as {Arg('dates', '%d.%m.%Y')}.",
        )


def _combine_date_parts(
    frame: pl.DataFrame, parts: list[str], options: ReaderOptions, log: ReadLog
) -> pl.Series:
    """Build dates from a year column, a period column and, optionally, a day column."""
    fields = [pl.col(part).cast(pl.String).fill_null("") for part in parts]
    cells = frame.select(pl.concat_str(fields, separator="-").alias("+".join(parts))).to_series()
    days = frame[parts[2]] if len(parts) > 2 else None
    return build_period_dates(frame[parts[0]], frame[parts[1]], days, cells, options, log)


def _convert_serial_dates(serials: pl.Series, options: ReaderOptions, log: ReadLog) -> pl.Series:
    """Convert a spreadsheet's day numbers. Return any other column unchanged."""
    if not serials.dtype.is_numeric() or options.dates == "number":
        return serials
    if options.dates != "serial" and not _is_within(serials, *_LIKELY_SERIAL_RANGE):
        return serials
    if not _is_within(serials, *_SERIAL_RANGE):
        is_invalid = ~serials.is_between(*_SERIAL_RANGE).fill_null(False)
        log.raise_cell_error(serials, is_invalid, "is not a spreadsheet serial date")
    days = serials.cast(pl.Float64) - _UNIX_EPOCH_SERIAL
    if log.detected_options.get("date_system") == "1904":
        days += _1904_SERIAL_OFFSET
    # Serials are often saved with five decimals, which resolve one second.
    times = ((days * 86_400).round().cast(pl.Int64) * 1_000_000).cast(pl.Datetime("us"))
    times = times.dt.date() if (days % 1 == 0).all() else times
    if options.dates != "serial" and not _DATE_NAME.search(serials.name):
        log.raise_cell_error(
            serials,
            serials.is_not_null(),
            f"could be a plain number, or the spreadsheet serial for {times.drop_nulls()[0]}",
            hint=t"Pass {Arg('dates', 'serial')} or {Arg('dates', 'number')}.",
        )
    log.add_note(f"{format_value(serials.name)} as spreadsheet serial dates")
    return times


def _convert_to_duration(column: pl.Series, unit: str, log: ReadLog) -> pl.Series:
    """Convert times of day, or counts of `unit`, to durations."""
    if column.dtype in (pl.Time, pl.Duration):
        durations = column.cast(pl.Duration("us"))
    else:
        counts = column.cast(pl.String).cast(pl.Float64, strict=False)
        is_valid = (counts % 1 == 0) & counts.is_between(0, 24 if unit == "hours" else 59)
        counts = counts.set(~is_valid.fill_null(False), None)
        durations = (counts * _SECONDS_PER_UNIT[unit] * 1e6).cast(pl.Int64).cast(pl.Duration("us"))
    if durations.has_nulls():
        log.raise_cell_error(
            column,
            durations.is_null(),
            f"is neither a time of day nor a count of {unit}",
            hint="Write it like 18:30, or name another column.",
        )
    return durations
