"""Convert a year and the number of a quarter, month, week or day to the period's first date.

If the time column mixes `2024`, `2024 Q1` and `2024 JAN`, only the period with the most rows is
kept, and the summary line counts the others. `granularity="year"`, `"quarter"` or `"month"` selects
one.
"""

import re

import polars as pl

from upweight.base.errors import Arg, Text, format_value
from upweight.readers.cells import MONTH_NAMES, MONTH_PATTERN
from upweight.readers.options import ReaderOptions
from upweight.readers.read_log import ReadLog

# Each matches a column name, or the letters beside the number in a cell such as "Q3".
_PERIOD_LABELS = {
    "quarter": re.compile(r"quart|qtr|trimest|^q$", re.IGNORECASE),
    "week": re.compile(r"week|wk|woche|semaine|semana|^k?w$", re.IGNORECASE),
    "month": re.compile(r"month|monat|mois|^(mes|mon?|mm?)$", re.IGNORECASE),
    "day": re.compile(r"^(day|doy|day.?of.?(the.)?year|julian.?(day)?)$", re.IGNORECASE),
}
_MONDAY, _SUNDAY = 1, 7


def match_period_label(label: str) -> str | None:
    """Return "quarter", "week", "month" or "day" if `label` names that period."""
    return next((period for period, name in _PERIOD_LABELS.items() if name.search(label)), None)


def build_period_dates(
    years: pl.Series,
    periods: pl.Series,
    days: pl.Series | None,
    cells: pl.Series,
    options: ReaderOptions,
    log: ReadLog,
    hint: Text = "",
) -> pl.Series:
    """Return the first date of each period, or the date of its day number `days`.

    Parameters
    ----------
    years, periods, days
        Numbers or text. `periods` may hold month names, or labels such as "Q3" and "W05".
    cells
        The text that error messages show for each row.
    hint
        The last line of the error for an invalid period.
    """
    text = periods.cast(pl.String).str.to_lowercase()
    is_month_name = text.str.contains(rf"^{MONTH_PATTERN}\.?$").fill_null(False)
    month_numbers = {name: str(number) for number, name in enumerate(MONTH_NAMES, 1)}
    fields = text.str.extract_groups(r"^([a-z]*)\W?(\d{1,3})(?:\.0)?([a-z]*)$").struct.unnest()
    numbers = text.str.head(3).replace(month_numbers).zip_with(is_month_name, fields["2"])
    numbers, years = numbers.cast(pl.Int64, strict=False), _cast_integers(years)
    cell_label = "month" if is_month_name.any() else (fields["1"] + fields["3"]).max()
    period = match_period_label(str(cell_label or ""))
    if period is None or (period == "week" and options.granularity == "epiweek"):
        period = options.granularity or match_period_label(periods.name)
    if period is None:
        period = "month" if days is not None else _infer_period(years, numbers, cells, log)
    dates = _compute_start_dates(years, numbers, period)
    if period == "week" and options.granularity is None and dates.count() < cells.count():
        # Week 53 of 2014, for example, exists only in the calendar of disease surveillance.
        alternative = _compute_start_dates(years, numbers, "epiweek")
        if alternative.count() == cells.count():
            period, dates = "epiweek", alternative
    if days is not None:
        shifted = (dates.to_physical() + _cast_integers(days) - 1).cast(pl.Date)
        length = {"quarter": "3mo", "month": "1mo", "day": "1d"}.get(period, "7d")
        is_inside = (shifted >= dates) & (shifted < dates.dt.offset_by(length))
        dates = shifted.set(~is_inside.fill_null(False), None)
    if dates.count() < cells.count():
        advice = t"If the number counts another period, name it with {Arg('granularity')}."
        log.raise_cell_error(
            cells,
            cells.is_not_null() & dates.is_null(),
            f"is not a year and {period}" if days is None else "is not a date",
            advice if days is None and options.granularity is None else "Correct it.",
            hint=hint,
        )
    if period != "day":
        log.detected_options["granularity"] = period
    log.add_note(f"{format_value(cells.drop_nulls()[0])} as {dates.drop_nulls()[0]}")
    return dates


def _cast_integers(column: pl.Series) -> pl.Series:
    """Cast to integers from 0 to 9999, with null for any other value."""
    numbers = column.cast(pl.String).cast(pl.Float64, strict=False)
    is_valid = (numbers % 1 == 0) & numbers.is_between(0, 9999)
    return numbers.set(~is_valid.fill_null(False), None).cast(pl.Int64)


def _infer_period(years: pl.Series, numbers: pl.Series, cells: pl.Series, log: ReadLog) -> str:
    """Infer the period that unlabelled numbers count from their range."""
    unique_numbers = numbers.drop_nulls().unique()
    if unique_numbers.max() == 4 and years.n_unique() > 1:
        log.raise_cell_error(
            cells,
            numbers == 4,
            "could be a quarter or a month, and no row determines which",
            hint=t"Pass {Arg('granularity', 'quarter')} or {Arg('granularity', 'month')}.",
        )
    # One mistyped month must not turn every month into a week.
    return "week" if 3 * (unique_numbers > 12).sum() > len(unique_numbers) else "month"


def _compute_start_dates(years: pl.Series, numbers: pl.Series, period: str) -> pl.Series:
    """Return the first date of period number `numbers`, or null if the year has no such period."""
    year, index = pl.col("year"), pl.col("number") - 1
    if period in ("week", "epiweek"):
        # Week 1 contains 4 January, and a week belongs to the year of its fourth day.
        fourth = pl.date(year, 1, 4)
        first_weekday = _MONDAY if period == "week" else _SUNDAY
        start = fourth + pl.duration(days=7 * index - (fourth.dt.weekday() - first_weekday) % 7)
        reference = start + pl.duration(days=3)
    else:
        unit = {"year": "y", "quarter": "q", "month": "mo", "day": "d"}[period]
        start = reference = pl.date(year, 1, 1).dt.offset_by(index.cast(pl.String) + unit)
    frame = pl.DataFrame({"year": years, "number": numbers})
    pairs = frame.unique().with_columns(date=pl.when(reference.dt.year() == year).then(start))
    return frame.join(pairs, on=frame.columns, how="left", maintain_order="left")["date"]
