"""Parse times with an explicit format, with the semantics of `datetime.strptime`."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import polars as pl

from upweight.base.errors import Arg, format_value
from upweight.readers.read_log import ReadLog

_DIRECTIVE = re.compile(r"%[-:EO]?(.)")
_TIME_DIRECTIVES = frozenset("HIklMSfpPzZcXTRr")
_POLARS_DIRECTIVES = frozenset("YmdHMSfIpbBj")
_LEADING_ZERO_PATTERN = r"(^|[^\d.])0(\d)\b"
_ZONE_NAME = re.compile(r"[A-Z][A-Za-z]+(?:/[\w+-]+)+|[A-Z]+")
_MAX_UNIX_SECONDS = 253_402_300_799  # the end of the year 9999


class _UnresolvedZoneError(ValueError):
    """A zone abbreviation is unknown, or stands for several UTC offsets."""


def parse_with_format(
    cells: pl.Series, date_format: str, zone: str | None, log: ReadLog
) -> pl.Series:
    """Parse text as `datetime.strptime` does, with three extensions.

    "%s" is Unix time. `%Z` accepts any IANA zone name or abbreviation, and applies it. A week
    number with no weekday means the first day of that week.

    Returns
    -------
    pl.Series
        Dates if the format has no time of day. Datetimes otherwise, in UTC if the cells have zones.
    """
    if date_format == "%s":
        return _parse_unix_times(cells, log)
    directives = set(_DIRECTIVE.findall(date_format))
    full_format, suffix = date_format, ""
    if directives & set("UWV") and not directives & set("aAwudj"):
        full_format, suffix = f"{date_format}|%w", "|0" if "U" in directives else "|1"
    times = _parse_fast_path(cells, date_format, directives)
    pending = cells.filter(times.is_null()).drop_nulls().unique(maintain_order=True)
    parsed = []
    for cell in pending:
        try:
            if "Z" in directives:
                parsed.append(_parse_with_zone_name(cell + suffix, full_format, zone))
            else:
                parsed.append(datetime.strptime(cell + suffix, full_format))
        except _UnresolvedZoneError as error:
            hint = t"Pass its IANA zone, such as {Arg('zone', 'America/Chicago')}."
            log.raise_cell_error(cells, cells == cell, str(error), hint="" if zone else hint)
        except (ValueError, OverflowError, re.PatternError) as error:
            log.raise_cell_error(
                cells,
                cells == cell,
                f"does not match the format {format_value(date_format)}",
                f"strptime reports: {str(error)[:200]}",
                hint='Write the format for Python\'s strptime, such as "%d/%m/%Y %H:%M".',
            )
    if parsed:
        is_naive = pl.Series([time.tzinfo is None for time in parsed])
        if is_naive.any() and not is_naive.all():
            is_invalid = cells.is_in(pending.filter(is_naive).to_list())
            log.raise_cell_error(cells, is_invalid, "has no UTC offset, but other rows have one")
        dtype = pl.Datetime("us", None if is_naive.all() else "UTC")
        mapped = cells.replace_strict(pending, pl.Series(parsed, dtype=dtype), default=None)
        times = times.fill_null(mapped) if times.count() else mapped
    return times if directives & _TIME_DIRECTIVES else times.dt.date()


def _parse_fast_path(cells: pl.Series, date_format: str, directives: set[str]) -> pl.Series:
    """Parse with polars, whose syntax differs. A result counts only if it formats to its cell."""
    if "Y" in directives and directives <= _POLARS_DIRECTIVES and "%-" not in date_format:
        polars_format = date_format.replace("%f", "%6f")
        with suppress(pl.exceptions.PolarsError):
            times = cells.str.to_datetime(polars_format, time_unit="us", strict=False)
            expected, actual = (
                text.str.replace_all(_LEADING_ZERO_PATTERN, "$1$2")
                for text in (cells, times.dt.to_string(polars_format))
            )
            is_exact = (actual == expected) & times.dt.year().is_between(1, 9999)
            return times.set(~is_exact.fill_null(False), None)
    return cells.clear(len(cells)).cast(pl.Datetime("us"))


def _parse_unix_times(cells: pl.Series, log: ReadLog) -> pl.Series:
    seconds = cells.cast(pl.Float64, strict=False)
    is_invalid = cells.is_not_null() & ~(seconds.abs() <= _MAX_UNIX_SECONDS).fill_null(False)
    if is_invalid.any():
        log.raise_cell_error(cells, is_invalid, "is not a Unix time in seconds")
    return (seconds * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC"))


def _parse_with_zone_name(cell: str, date_format: str, zone: str | None) -> datetime:
    """Parse a format with `%Z`. `strptime` alone accepts few names, and ignores their offsets."""
    for match in reversed(list(_ZONE_NAME.finditer(cell))):
        try:
            time = datetime.strptime(
                f"{cell[: match.start()]}UTC{cell[match.end() :]}", date_format
            )
        except ValueError:
            continue
        if time.tzinfo is None:
            time = time.replace(tzinfo=timezone(_find_utc_offset(match[0], time, zone)))
        return time
    return datetime.strptime(cell, date_format).replace(tzinfo=UTC)  # "utc", or raises


def _find_utc_offset(name: str, local_time: datetime, zone: str | None) -> timedelta:
    """Return the offset of a zone name or abbreviation. Abbreviations of `zone` take precedence."""
    if name in ("UTC", "GMT", "Z"):
        return timedelta(0)
    if "/" in name:
        times = [local_time.replace(tzinfo=ZoneInfo(name))] if name in _get_zone_keys() else []
        offsets = {time.utcoffset() for time in times}
    else:
        local_times = (
            local_time.replace(tzinfo=ZoneInfo(key), fold=fold)
            for key in {zone or ""} & _get_zone_keys()
            for fold in (0, 1)
        )
        offsets = {time.utcoffset() for time in local_times if time.tzname() == name}
        offsets = offsets or _find_abbreviation_offsets(name, local_time.year)
    if len(offsets) != 1:
        kind = "ambiguous" if offsets else "unknown"
        raise _UnresolvedZoneError(f"has the {kind} time zone {format_value(name)}")
    return next(iter(offsets)) or timedelta(0)


@cache
def _get_zone_keys() -> set[str]:
    return available_timezones()


@cache
def _load_zones() -> list[ZoneInfo]:
    return [ZoneInfo(key) for key in _get_zone_keys()]


@cache
def _find_abbreviation_offsets(name: str, year: int) -> set[timedelta | None]:
    """Return every UTC offset that any zone abbreviated as `name` in `year`."""
    times = (datetime(year, month, 15, tzinfo=zone) for zone in _load_zones() for month in (1, 7))
    return {time.utcoffset() for time in times if time.tzname() == name}
