"""Read public holidays from the `holidays` package."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from functools import lru_cache
from typing import Any

lazy import holidays
lazy from holidays.registry import COUNTRIES, FINANCIAL

from upweight.base.errors import (
    ParameterError,
    format_list,
    format_value,
    suggest_closest_match,
)

# Names are listed from fixed years, so that the columns never depend on the data.
_NAMING_YEARS = range(2000, 2031)
_QUALIFIER = re.compile(r" \((?:observed|estimated|observed, estimated)\)$")


def make_slug(name: str) -> str:
    """Convert a holiday's name to the lower-case form that column names use."""
    return re.sub(r"\W+", "_", name.casefold().replace("'", "")).strip("_")


@lru_cache(maxsize=64)
def get_supported_years(country: str) -> range:
    """Return the years that the calendar covers. Raises ParameterError for an unknown country."""
    calendar = _create_calendar(country, (), False)
    return range(calendar.start_year, calendar.end_year + 1)


def list_holiday_names(country: str) -> tuple[str, ...]:
    """Return the sorted names of the country's holidays from 2000 to 2030."""
    return tuple(sorted(read_holiday_dates(country, _NAMING_YEARS, False)))


@lru_cache(maxsize=4096)
def read_holiday_dates(country: str, years: range, observed: bool) -> dict[str, list[date]]:
    """Return each holiday's dates in `years`, by name. The result is cached: do not modify it."""
    calendar, dates = _create_calendar(country, years, observed), defaultdict(list)
    for day in calendar:
        for name in calendar.get_list(day):
            dates[_QUALIFIER.sub("", name)].append(day)
    return dict(dates)


def _create_calendar(country: str, years: Iterable[int], observed: bool) -> Any:
    entries = [*COUNTRIES.values(), *FINANCIAL.values()]
    codes = {alias.casefold(): entry[1] for entry in entries for alias in entry}
    name, _, region = country.strip().partition("-")
    if (code := codes.get(name.replace(" ", "").casefold())) is None:
        raise ParameterError(
            f"{format_value(country)} is not a country whose holidays are known.",
            suggest_closest_match(name, [entry[0] for entry in entries]),
            parameter="country",
            value=country,
            hint='Give a name or an ISO code, such as "US", "GB" or "DE-BY".',
        )
    regions = {name.upper(): name for name in holidays.country_holidays(code).subdivisions}
    if region and region.upper() not in regions:
        raise ParameterError(
            f"{format_value(region)} is not a region of {format_value(code)}.",
            parameter="country",
            value=country,
            hint=f"Choose from {format_list(regions.values(), 60)}." if regions else "It has none.",
        )
    return holidays.country_holidays(
        code, subdiv=regions.get(region.upper()), years=years, observed=observed, language="en_US"
    )
