"""Indicator columns for public holidays and user-defined dates."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import date
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Ints
from upweight.base.errors import (
    DataError,
    ParameterError,
    StorageError,
    format_list,
    format_value,
    suggest_closest_match,
    validate_choice,
)
from upweight.base.stored import stored
from upweight.data.durations import Duration
from upweight.data.roles import normalize_column_names
from upweight.steps.base import Step, StepContext
from upweight.steps.dates import check_temporal_axis
from upweight.steps.holiday_calendars import (
    get_supported_years,
    list_holiday_names,
    make_slug,
    read_holiday_dates,
)
from upweight.steps.periods import RowPeriod

# Outside these years the `holidays` package warns that some calendars are incomplete.
_STORED_YEARS = range(2001, 2036)
_MONTH_DAY_LENGTH = len("05-01")


@stored
@dataclass(frozen=True)
class HolidaySelection:
    """What planning resolved: the rows' period, and each column's public holidays in `years`.

    `days` holds days since 1970-01-01. Storing them keeps a fit's predictions independent of
    the installed release of the `holidays` package.
    """

    period: RowPeriod
    years: range
    days: dict[str, Ints]


@stored
@dataclass(frozen=True, repr=False)
class Holidays(Step):
    """Indicators, 1 or 0, of whether a row's local day, week or month contains a holiday.

    Parameters
    ----------
    country : str, optional
        A country, a region ("DE-BY") or an exchange ("NYSE"). It creates one column, "holiday".
    only : str or list of str, optional
        Holidays that get one column each, such as "holiday_christmas_day". "each" selects all.
    dates : list or dict of lists, optional
        Custom dates: a list for one column, or a dict for one column per key. "05-01" recurs
        every year.
    observed : bool
        Whether to also flag the substitute day of a holiday that falls on a weekend.
    period : duration, optional
        The time that one row covers, such as "1d", "1w" or "1mo". By default, weekly and monthly
        rows are detected from the earliest training dates, and any other row covers its day.
    label : {"start", "end"}, optional
        Whether a row's date is the first or the last day of its period. By default it is the
        first day of a week, and a monthly row covers the calendar month of its date.

    Raises
    ------
    ParameterError
        If the country, a holiday, a date, the period or the label is invalid.

    Examples
    --------
    >>> Holidays("US", only="Christmas Day", dates={"May Day": "05-01"})
    Holidays('US', only='Christmas Day', dates={'May Day': ['05-01']})
    """

    country: str | None = None
    _: KW_ONLY
    only: str | Sequence[str] | None = None
    dates: Any = None
    observed: bool = False
    period: Duration | None = None
    label: str | None = None
    learned: HolidaySelection | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.country is None and (self.dates is None or self.only is not None):
            raise ParameterError(
                "Holidays needs a country, or custom dates.",
                parameter="country",
                hint='Write Holidays("US"), or Holidays(dates={"sale": ["2024-11-29"]}).',
            )
        validate_choice("label", self.label, [None, "start", "end"])
        if self.period is not None:
            RowPeriod.from_duration(self.period)
        if self.dates is not None:
            by_name = self.dates if isinstance(self.dates, Mapping) else {"own": self.dates}
            dates = {str(name): _normalize_dates(values) for name, values in by_name.items()}
            object.__setattr__(self, "dates", dates)
        if self.country is not None:
            get_supported_years(str(self.country))
        if self.only is not None:
            requested = normalize_column_names(self.only, "only")
            object.__setattr__(self, "only", _resolve_names(str(self.country), requested))

    def plan(self, context: StepContext) -> Self:
        check_temporal_axis(self, context)
        if self.period is None:
            period = RowPeriod.from_keys(context.read_earliest_keys(), context.roles)
        else:
            period = RowPeriod.from_duration(self.period)
        days = self._read_public_days(_STORED_YEARS)
        return self.changed(learned=HolidaySelection(period, _STORED_YEARS, days))

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        selection = self.learned or HolidaySelection(RowPeriod(), range(0), {})
        row_days = rows.to_series().dt.date().to_physical().to_numpy().astype(np.int64)
        # Flags are computed once per distinct day, in a table indexed by days since the earliest.
        earliest = row_days.min() if len(row_days) else 0
        row_days -= earliest
        row_counts = np.bincount(row_days)
        offsets = np.flatnonzero(row_counts)
        self._validate_calendar(set(_to_years(earliest + offsets)))
        first, last = selection.period.get_bounds(earliest + offsets, self.label)
        year_bounds = set(zip(_to_years(first), _to_years(last), strict=True))
        years = {year for low, high in year_bounds for year in range(low, high + 1)}
        flags = {}
        for name, days in self._collect_days(selection, years).items():
            table = np.zeros(len(row_counts), np.int8)
            table[offsets] = days.searchsorted(last, "right") > days.searchsorted(first)
            flags[name] = table[row_days]
        return pl.DataFrame(flags)

    def _collect_days(self, selection: HolidaySelection, years: set[int]) -> dict[str, Ints]:
        """Return each column's sorted days. Years that are not stored are read from the package."""
        unstored = [range(year, year + 1) for year in years if year not in selection.years]
        sources = [selection.days or self._read_public_days(range(0))]
        sources += map(self._read_public_days, unstored)
        for name, texts in (self.dates or {}).items():
            sources.append({f"holiday_{make_slug(name)}": _expand_dates(texts, years)})
        names = dict.fromkeys(name for source in sources for name in source)
        return {
            name: np.sort(np.concatenate([source[name] for source in sources if name in source]))
            for name in names
        }

    def _read_public_days(self, years: range) -> dict[str, Ints]:
        """Return each column's public holidays in `years`, from the installed package."""
        if self.country is None:
            return {}
        dates = read_holiday_dates(self.country, years, self.observed)
        by_column: dict[str, list[date]] = {
            name: [] for name in [f"holiday_{make_slug(n)}" for n in self.only or ()] or ["holiday"]
        }
        for name in dates:
            column = f"holiday_{make_slug(name)}" if self.only else "holiday"
            if column in by_column:
                by_column[column] += dates[name]
        return {column: _to_days(values) for column, values in by_column.items()}

    def _validate_calendar(self, years: Iterable[int]) -> None:
        """Check that the installed package covers `years` and still has the selected names."""
        if self.country is None:
            return
        supported = get_supported_years(self.country)
        for year in years:
            if year not in supported:
                raise DataError(
                    f"Holidays in {format_value(self.country)} are known from {supported[0]} to "
                    f"{supported[-1]}, but there are rows in {year}.",
                    hint="Drop those rows, or give the step custom dates.",
                )
        names = list_holiday_names(self.country) if self.only else ()
        slugs = set(map(make_slug, names))
        for name in self.only or ():
            if make_slug(name) not in slugs:
                raise StorageError(
                    f"This fit uses the holiday {format_value(name)}, which the installed "
                    f"holidays package has renamed or removed in {format_value(self.country)}.",
                    f"Its holidays are now {format_list(names, 40)}.",
                    hint="Fit again with the new name, or install the earlier holidays release.",
                )


def _resolve_names(country: str, requested: tuple[str, ...]) -> tuple[str, ...]:
    """Return the requested holidays, named as in the country's calendar."""
    names = list_holiday_names(country)
    if requested == ("each",):
        return names
    by_slug = {make_slug(name): name for name in names}
    for name in requested or [""]:
        if make_slug(name) not in by_slug:
            raise ParameterError(
                f"{format_value(name)} is not a holiday in {format_value(country)}.",
                suggest_closest_match(name, names),
                parameter="only",
                value=name,
                hint=f"Choose from {format_list(names, 40)}, or give the step custom dates.",
            )
    return tuple(dict.fromkeys(by_slug[make_slug(name)] for name in requested))


def _normalize_dates(values: Any) -> list[str]:
    """Format dates of any type as "2024-05-01", or as "05-01" if they recur every year."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    texts = []
    for value in values if is_collection else [values]:
        text = str(value).strip()[:10]
        is_recurring = len(text) == _MONTH_DAY_LENGTH
        try:
            iso_date = date.fromisoformat(f"2000-{text}" if is_recurring else text).isoformat()
        except ValueError:
            raise ParameterError(
                f"dates contains {format_value(value)}, which is not a date.",
                parameter="dates",
                value=value,
                hint='Write "2024-05-01" for one day, or "05-01" for that day in every year.',
            ) from None
        texts.append(iso_date[-_MONTH_DAY_LENGTH:] if is_recurring else iso_date)
    return texts


def _expand_dates(texts: list[str], years: set[int]) -> Ints:
    """Convert normalized dates to days, repeating recurring ones in each of `years`."""
    dates = []
    for text in texts:
        is_recurring = len(text) == _MONTH_DAY_LENGTH
        for iso_date in [f"{year:04}-{text}" for year in years] if is_recurring else [text]:
            with suppress(ValueError):  # 29 February in a common year
                dates.append(date.fromisoformat(iso_date))
    return _to_days(dates)


def _to_days(dates: list[date]) -> Ints:
    """Convert dates to days since 1970-01-01."""
    return np.array([day.toordinal() for day in dates], np.int64) - date(1970, 1, 1).toordinal()


def _to_years(days: Ints) -> list[int]:
    """Convert days since 1970-01-01 to calendar years."""
    return list((days.astype("datetime64[D]").astype("datetime64[Y]").astype(int) + 1970).tolist())
