"""Parse dates and times of day whose format is not given, by trying the common formats."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

UNLIKELY_YEAR_FIRST = "year-first?"


class _DateFormat(NamedTuple):
    """A format of dash-separated dates. `suffix` completes a cell that names no day."""

    pattern: str
    strptime_format: str
    suffix: str = ""


_TIME_OF_DAY = (
    r"(?<hour>\d\d?)(?:[:.h](?<minute>[0-5]\d)(?:[:.](?<second>[0-5]\d(?:[.,]\d+)?))?"
    r"|(?<hour_meridiem> ?[ap]m))"
    r" ?(?<meridiem>[ap]\.?m\.?)?"
)
_DATETIME = (
    rf"(?i)^(?<date>.*?)(?:(?:[T ,]+| at |  ?-  ?){_TIME_OF_DAY}"
    r" ?(?:(?<utc>Z|UTC|GMT)?(?:(?<offset_hours>[-+]\d\d):?(?<offset_minutes>\d\d)?)?))?$"
)
_ISO_DATETIME = re.compile(
    r"\d{4}-\d\d-\d\d(?:(?P<separator>[T ])\d\d:\d\d"
    r"(?P<seconds>:\d\d(?:\.(?P<fraction>(?:\d{3}){1,3}))?)?(?P<utc>Z|\+00:?00)?)?"
)
_NUMBER, _NAME, _YEAR = r"\d\d?", r"[a-z]{3,9}", r"[12]\d{3}"
_YEAR_RANGE = rf"^({_YEAR})[-/](\d\d|\d{{4}})$"
_UNAMBIGUOUS_FORMATS = [
    _DateFormat(f"{_YEAR}-{_NUMBER}-{_NUMBER}", "%Y-%m-%d"),
    _DateFormat(f"{_YEAR}-{_NAME}-{_NUMBER}", "%Y-%B-%d"),
    _DateFormat(f"{_NUMBER}-{_NAME}-{_YEAR}", "%d-%B-%Y"),
    _DateFormat(rf"{_NUMBER}-{_NAME}-\d\d", "%d-%B-%y"),
    _DateFormat(f"{_NAME}-{_NUMBER}-{_YEAR}", "%B-%d-%Y"),
    _DateFormat(rf"{_NAME}-{_NUMBER}-\d\d", "%B-%d-%y"),
    _DateFormat(f"{_YEAR}-{_NUMBER}", "%Y-%m-%d", "-1"),
    _DateFormat(f"{_YEAR}-m-{_NUMBER}", "%Y-m-%m-%d", "-1"),
    _DateFormat(f"{_NUMBER}-{_YEAR}", "%m-%Y-%d", "-1"),
    _DateFormat(f"{_YEAR}-{_NAME}", "%Y-%B-%d", "-1"),
    _DateFormat(f"{_NAME}-{_YEAR}", "%B-%Y-%d", "-1"),
    _DateFormat(f"{_YEAR}-w-{_NUMBER}", "%G-w-%V-%u", "-1"),
    _DateFormat(r"[12]\d{7}", "%Y%m%d"),
]
_FORMATS_BY_ORDER = {
    "day-first": [
        _DateFormat(f"{_NUMBER}-{_NUMBER}-{_YEAR}", "%d-%m-%Y"),
        _DateFormat(rf"{_NUMBER}-{_NUMBER}-\d\d", "%d-%m-%y"),
    ],
    "month-first": [
        _DateFormat(f"{_NUMBER}-{_NUMBER}-{_YEAR}", "%m-%d-%Y"),
        _DateFormat(rf"{_NUMBER}-{_NUMBER}-\d\d", "%m-%d-%y"),
    ],
    "year-first": [_DateFormat(rf"\d\d-{_NUMBER}-{_NUMBER}", "%y-%m-%d")],
}
_MONTH_AND_SHORT_YEAR = _DateFormat(rf"{_NAME}-\d\d", "%B-%y-%d", "-1")
_MIN_FIRST_YEAR, _MAX_LAST_YEAR = 1940, 2069  # of a column of two-digit years


def parse_iso_dates(cells: pl.Series) -> pl.Series | None:
    """Parse a column whose cells all have the ISO format of the first. Return None otherwise."""
    first = str(cells.drop_nulls().first())
    if not (iso := _ISO_DATETIME.fullmatch(first)):
        return None
    if iso["separator"]:
        digit_count = len(iso["fraction"] or "")
        # polars has a fast parser for ".%6f", and none for "%.6f".
        date_format = f"%Y-%m-%d{iso['separator']}%H:%M" + ":%S" * bool(iso["seconds"])
        date_format += f".%{digit_count}f" * bool(digit_count) + (iso["utc"] or "")
        dtype = pl.Datetime("ns" if digit_count == 9 else "us", "UTC" if iso["utc"] else None)
        dates = cells.str.strptime(dtype, date_format, strict=False, cache=False)
    else:
        dates = cells.str.to_date("%Y-%m-%d", strict=False, cache=False)
    is_uniform = ((cells.str.len_bytes() == len(first)) & (cells >= "1")).all()
    return dates if is_uniform and dates.null_count() == cells.null_count() else None


def parse_date_candidates(cells: pl.Series) -> dict[str, pl.Series]:
    """Parse `cells` under each field order that fits any of them, with null where it does not.

    The keys are those of `DATE_ORDERS`, "" for formats with only one possible order, and
    `UNLIKELY_YEAR_FIRST` for a year-first parse that the rows do not support.
    """
    unique_cells = cells.drop_nulls().unique(maintain_order=True)
    fields = unique_cells.str.normalize("NFKC").str.extract_groups(_DATETIME).struct.unnest()
    unique_dates = fields["date"].unique(maintain_order=True)
    normalized = _normalize_dates(unique_dates)
    month, year = normalized.str.head(3), normalized.str.tail(2)
    # In "Jan-24" the number is a year if the month changes at least as often as the number.
    is_monthly = (month != month.shift()).sum() >= (year != year.shift()).sum()
    unambiguous = [*_UNAMBIGUOUS_FORMATS, *[_MONTH_AND_SHORT_YEAR] * is_monthly]
    candidates = {}
    for order, formats in {"": unambiguous, **_FORMATS_BY_ORDER}.items():
        parsed = (_parse_dates(normalized, date_format) for date_format in formats)
        dates = pl.select(pl.coalesce(parsed)).to_series()
        if dates.count():
            dates = _add_time_of_day(fields["date"].replace_strict(unique_dates, dates), fields)
            candidates[order] = cells.replace_strict(unique_cells, dates, return_dtype=dates.dtype)
    # A two-digit year rarely comes first with slashes or dots, so the rows must support that order.
    alternatives = [
        dates
        for order, dates in candidates.items()
        if order != "year-first" and dates.count() == cells.count()
    ]
    if (
        "year-first" in candidates
        and alternatives
        and not unique_dates.str.contains("-").any()
        and not _is_sorted_and_compact(candidates["year-first"], alternatives)
    ):
        candidates[UNLIKELY_YEAR_FIRST] = candidates.pop("year-first")
    return candidates


def parse_year_ranges(cells: pl.Series) -> pl.Series | None:
    """Return the first years of ranges such as 2019/20 and 2019-2020, or None for other text."""
    if not re.fullmatch(_YEAR_RANGE, str(cells.drop_nulls().first())):
        return None
    first, second = cells.str.extract_groups(_YEAR_RANGE).struct.unnest().cast(pl.Int64)
    is_range = (second == first + 1) | (second == (first + 1) % 100)
    return first.alias(cells.name) if is_range.sum() == cells.count() else None


def parse_times_of_day(cells: pl.Series) -> pl.Series:
    """Parse times such as 18:00, 18.00.00 and 6:00 PM as durations. Other cells become null."""
    unique_cells = cells.drop_nulls().unique()
    fields = unique_cells.str.extract_groups(f"(?i)^{_TIME_OF_DAY}$").struct.unnest()
    durations = fields.select(_compute_time_since_midnight()).to_series()
    return cells.replace_strict(unique_cells, durations, return_dtype=durations.dtype)


def _is_sorted_and_compact(dates: pl.Series, alternatives: list[pl.Series]) -> bool:
    """Whether `dates` is monotonic and spans fewer days than each alternative."""
    days, *alternative_days = (
        series.drop_nulls().cast(pl.Date).unique(maintain_order=True).to_physical().to_numpy()
        for series in (dates, *alternatives)
    )
    is_monotonic = len(set(np.sign(np.diff(days)))) == 1
    return is_monotonic and all(np.ptp(days) < np.ptp(other) for other in alternative_days)


def _normalize_dates(cells: pl.Series) -> pl.Series:
    """Rewrite 'Mon, 1st Sept. 2024' as '1-sep-2024', and a quarter as its first month."""
    cells = cells.str.to_lowercase()
    for pattern, replacement in (
        (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+", ""),
        (r"(\d)(st|nd|rd|th)\b( of)?", "$1"),
        (r"(\d)([a-z])", "$1-$2"),
        (r"([a-z])(\d)", "$1-$2"),
        (r"[-/., '年月]+", "-"),
        (r"[-日]$", ""),
        (r"\bsept\b", "sep"),
    ):
        cells = cells.str.replace_all(pattern, replacement)
    return cells.str.replace_many({"q-1": "jan", "q-2": "apr", "q-3": "jul", "q-4": "oct"})


def _parse_dates(cells: pl.Series, date_format: _DateFormat) -> pl.Series:
    is_mismatch = ~cells.str.contains(f"^{date_format.pattern}$").fill_null(False)
    if is_mismatch.all():  # true of most formats, and each further call costs 0.1 ms
        return pl.Series(cells.name, dtype=pl.Date).clear(len(cells))
    completed = cells.set(is_mismatch, None) + date_format.suffix
    dates = completed.str.to_date(date_format.strptime_format, strict=False)
    has_short_years = "%y" in date_format.strptime_format and dates.count()
    return _assign_centuries(dates) if has_short_years else dates


def _assign_centuries(dates: pl.Series) -> pl.Series:
    """Choose the centuries of two-digit years that minimize their span, so that 69 precedes 70."""
    years = dates.dt.year()
    short_years = (years % 100).drop_nulls().unique().sort()
    gaps = (short_years - short_years.shift(fill_value=short_years[-1] - 100)).to_list()
    first_short_year = short_years[gaps.index(max(gaps))]
    first_year = _MIN_FIRST_YEAR + (first_short_year - _MIN_FIRST_YEAR) % 100
    if first_year + 100 - max(gaps) > _MAX_LAST_YEAR:
        first_year -= 100
    offsets = first_year + (years - first_year) % 100 - years
    return dates.dt.offset_by(offsets.cast(pl.String) + "y")


def _compute_time_since_midnight() -> pl.Expr:
    """Build the duration from the groups of `_TIME_OF_DAY`. Null past 24:00."""
    hour = pl.col("hour").cast(pl.Int64, strict=False)
    minute = pl.col("minute").cast(pl.Int64, strict=False).fill_null(0)
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
    meridiem = pl.coalesce("meridiem", "hour_meridiem").str.strip_chars().str.to_lowercase()
    hour = (
        pl.when(meridiem.is_null())
        .then(hour)
        .when(hour.is_between(1, 12))
        .then(hour % 12 + 12 * meridiem.str.starts_with("p"))
    )
    seconds = 3600 * hour + 60 * minute + second
    return pl.when(seconds <= 86_400).then(seconds * 1e6).round().cast(pl.Duration("us"))


def _add_time_of_day(dates: pl.Series, fields: pl.DataFrame) -> pl.Series:
    """Add the times in `fields`. If most have a UTC offset, convert to UTC and null the others."""
    if not fields["hour"].count():
        return dates
    midnight = pl.lit(dates).cast(pl.Datetime("us"))
    times = (
        pl.when(pl.col("hour").is_null())
        .then(midnight)
        .otherwise(midnight + _compute_time_since_midnight())
    )
    has_offset = fields["utc"].is_not_null() | fields["offset_hours"].is_not_null()
    if 2 * has_offset.sum() < fields.height:
        return fields.select(pl.when(~has_offset).then(times)).to_series()
    hours = pl.col("offset_hours").fill_null("+00")
    minutes = hours.str.head(1) + pl.col("offset_minutes").fill_null("00")
    times -= pl.duration(
        hours=hours.cast(pl.Int64, strict=False), minutes=minutes.cast(pl.Int64, strict=False)
    )
    return fields.select(pl.when(has_offset).then(times).dt.replace_time_zone("UTC")).to_series()
