"""Classify single cells and column names by pattern, for layout detection."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from upweight.readers.options import DEFAULT_MISSING_MARKERS, ReaderOptions

type CellKind = Literal["", "number", "date", "text"]  # "" is empty or missing

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_PATTERN = rf"(?:{'|'.join(MONTH_NAMES)})[a-z]*"
YEAR_PATTERN = r"(?:1[7-9]|2[01])\d\d"
# What remains in padding cells after a second program has saved the file with another separator.
PADDING_CHARACTERS = ",; \t\x1a\N{NO-BREAK SPACE}"
TIME_NAME = re.compile(
    r"t|date|date.?time|time(stamp)?|day|week|month|quarter|year|period|datum|fecha", re.IGNORECASE
)
TOTAL_LABEL = re.compile(
    r"\W*((grand |sub.?)?totals?|sum|summe|gesamt|average|mean)\b", re.IGNORECASE
)

_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}($|[ T,])|\d{{4}}[-/ ]?[-/QMW]\d\d?$|Q\d\W\d{{4}}$"
    rf"|\d\d?[-/]{YEAR_PATTERN}$|\d{{4}}\W?{MONTH_PATTERN}(\W\d\d?)?$"
    rf"|([a-z]+,? )?(\d\d?[a-z]{{0,2}}\W{{0,2}})?{MONTH_PATTERN}\W{{0,2}}\d[\d\W]*"
    r"(st|nd|rd|th|am|pm|$)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\W{0,3}\d[\d\s.,:'’]*(e[-+]?\d+)?\W{0,3}$", re.IGNORECASE)  # noqa: RUF001
# 2019, with a prefix that makes it an identifier (X2019) or a footnote (2019*, 2019 [YR2019]).
_YEAR_HEADER = re.compile(rf"(?:[XYF]|FY|YR|(?i:year))?[ _]?({YEAR_PATTERN})(?:\.0| ?[*(\[].*)?")
_WEEK_HEADER = re.compile(r"(w|wk|week)[ _.]?(\d{1,3})", re.IGNORECASE)
_MIN_SHORT_WEEK_HEADERS = 13  # fewer of w1, w2, ... are more often weights or survey waves


def classify_cell(cell: str, options: ReaderOptions) -> CellKind:
    """Return the kind of value that `cell` appears to hold."""
    if cell.lstrip("-").replace(".", "", 1).isdecimal() and not options.missing:
        return "number"  # the common case needs no regular expression
    cell = unicodedata.normalize("NFKC", cell[:200]).strip()
    is_marker = cell.lower() in DEFAULT_MISSING_MARKERS or cell in options.missing
    if is_marker or not cell.strip(PADDING_CHARACTERS):
        return ""
    return "date" if _DATE.match(cell[:60]) else "number" if _NUMBER.match(cell[:60]) else "text"


def get_majority_kind(kinds: Sequence[CellKind]) -> CellKind:
    """Return "date" or "number" if at least half of the non-empty cells are, or else "text"."""
    filled_count = len(kinds) - kinds.count("")
    if 0 < filled_count <= 2 * kinds.count("date"):
        return "date"
    return "number" if 0 < filled_count <= 2 * kinds.count("number") else "text"


def parse_time_headers(names: Sequence[str]) -> dict[int, str]:
    """Return the time that each name holds, by column index: a date, a year or a week number.

    Years and week numbers count only if they are strictly monotonic.

    >>> parse_time_headers(["Country", "X2019", "2020 [YR2020]", "2021 Q1"])
    {1: '2019', 2: '2020', 3: '2021 Q1'}
    """
    dates, years, weeks = {}, {}, {}
    min_week_count = 1
    for index, name in enumerate(names):
        if year := _YEAR_HEADER.fullmatch(name):
            years[index] = year[1]
        elif week := _WEEK_HEADER.fullmatch(name):
            weeks[index] = str(int(week[2]))
            min_week_count = _MIN_SHORT_WEEK_HEADERS if len(week[1]) == 1 else 1
        elif _DATE.match(date := name.removeprefix("X")[:60]):
            dates[index] = date
    if not (years or dates):
        return weeks if len(weeks) >= min_week_count and _is_monotonic(weeks) else {}
    return dict(sorted((dates | years).items())) if _is_monotonic(years) else {}


def _is_monotonic(numbers: dict[int, str]) -> bool:
    differences = [int(right) - int(left) for left, right in pairwise(numbers.values())]
    return all(step > 0 for step in differences) or all(step < 0 for step in differences)
