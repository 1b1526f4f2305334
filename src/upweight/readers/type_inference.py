"""Infer the dtype of each text column, or report the cell that prevents it.

Every row counts towards a column's type. No-break spaces equal spaces.

- **Numbers** may be written `1,234.5`, `1.234,5`, `1 234,5`, `1'234.5`, `(12)`, `12-` or `1e3`. A
  currency or unit that the column uses throughout is removed, so `12%` is 12. The decimal mark
  comes from the column itself if possible, then from `decimal=`, then from the file's other
  columns. In comma-separated text, JSON and Excel, a plain `1.234` is then a fraction; anything
  else is an error.
- **Identifiers** stay text: digits with a leading zero, or too many for a 64-bit integer.
- **Missing values** among numbers and dates are empty cells, `NA`, `n/a`, `NaN`, `null`, `None`,
  `-`, `?`, `:`, `.`, `..` and spreadsheet errors such as `#N/A`. In a text column, only empty cells
  and your own markers are missing: `NA` is also Namibia.
- **Other text** in a column that is at least half numbers or dates is an error, with its row.
- **Dates** may be ISO, `31/01/2024`, `1/31/24`, `31 Jan 2024`, `January 31st, 2024`, `2024-01`,
  `Jan-24`, `2024M01`, `2024 Q1` or `2024-W05`, with or without a time. A month, quarter or week is
  its first day. Month names are English. A column's two-digit years get the centuries that minimize
  their range, which starts from 1940 to 2039 (earlier, if it would end after 2069).
- **`true` and `false`,** in any letter case, are Booleans.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import polars as pl

from upweight.base.errors import Arg, FileError, Message, format_count, format_list, format_value
from upweight.base.parallel import map_parallel
from upweight.readers.options import (
    DATE_ORDERS,
    DEFAULT_MISSING_MARKERS,
    NO_BREAK_SPACE_PATTERN,
    ReaderOptions,
)
from upweight.readers.read_log import ReadLog
lazy from upweight.readers.date_parsing import (
    UNLIKELY_YEAR_FIRST,
    parse_date_candidates,
    parse_iso_dates,
    parse_times_of_day,
    parse_year_ranges,
)
lazy from upweight.readers.number_parsing import (
    NumberCandidates,
    are_identifiers,
    parse_formatted_numbers,
    parse_plain_numbers,
)

_SAMPLE_SIZE = 200
_MACHINE_MISSING_MARKERS = ["", "NA", "N/A", "#N/A", "null", "NULL"]


def infer_types(
    frame: pl.DataFrame, names: Collection[str], options: ReaderOptions, log: ReadLog
) -> pl.DataFrame:
    """Parse the text columns among `names`, and replace missing-value markers with null.

    The column names in `options` must already match those of `frame`.
    """

    def try_fast_path(cells: pl.Series) -> pl.Series | NumberCandidates | None:
        is_text = cells.dtype == pl.String and cells.name in names
        return _parse_fast_path(cells, options) if is_text else _replace_nan(cells)

    columns = frame.get_columns()
    results = map_parallel(try_fast_path, columns)
    # The general path writes to the log, so it runs in column order.
    for index, cells in enumerate(columns):
        if results[index] is None:
            with _suppress_if_unused(cells.name, options):
                results[index] = _parse_general(cells, options, log)
    marks = {
        result.infer_decimal_mark()
        for result in results
        if isinstance(result, NumberCandidates) and result.has_mark
    } - {None}
    if "separator" in log.detected_options and pl.Float64 in frame.dtypes:
        marks.add(".")
    default_mark = options.decimal or (marks.pop() if len(marks) == 1 else None)
    if default_mark:
        log.detected_options["decimal"] = default_mark
    for index, result in enumerate(results):
        if isinstance(result, NumberCandidates):
            with _suppress_if_unused(columns[index].name, options):
                columns[index] = _resolve_numbers(
                    columns[index], result, default_mark, options, log
                )
        elif result is not None:
            columns[index] = result
    return pl.DataFrame(_replace_missing_markers(columns, options, log))


def clean_cells(cells: pl.Series, options: ReaderOptions) -> tuple[pl.Series, pl.Series]:
    """Normalize whitespace and Unicode, and null the missing cells.

    Returns
    -------
    text, values
        In `text`, empty cells and `options.missing` are null. In `values`, so are the default
        missing-value markers.
    """
    unique_cells = cells.drop_nulls().unique()
    text = unique_cells.str.strip_chars().str.strip_chars("\0\u200b\ufeff").str.normalize("NFC")
    text = text.str.replace_all(NO_BREAK_SPACE_PATTERN, " ")
    text = text.str.replace(r'^="(.*)"$', "$1")  # exports write ="007" to keep Excel's zeros
    text = text.set(text.is_in(["", *options.missing]), None)
    is_marker = text.str.to_lowercase().is_in(list(DEFAULT_MISSING_MARKERS)).fill_null(False)
    cleaned_text, cleaned_values = (
        cells if cleaned.equals(unique_cells) else cells.replace_strict(unique_cells, cleaned)
        for cleaned in (text, text.set(is_marker, None))
    )
    return cleaned_text, cleaned_values


@contextmanager
def _suppress_if_unused(name: str, options: ReaderOptions) -> Iterator[None]:
    try:
        yield
    except FileError:
        if options.used_columns is None or name in options.used_columns:
            raise


def _parse_fast_path(
    cells: pl.Series, options: ReaderOptions
) -> pl.Series | NumberCandidates | None:
    """Parse unformatted numbers or uniform ISO dates. Return None for any other column."""
    if cells.name in options.text or not cells.count():
        return None
    if numbers := parse_plain_numbers(cells) or parse_plain_numbers(_null_machine_markers(cells)):
        has_fractions = cells.head(_SAMPLE_SIZE).str.contains("[.,]").any()
        fits_int64 = numbers.with_point.dtype == pl.Int64
        return numbers if has_fractions or not are_identifiers(cells, fits_int64) else None
    return parse_iso_dates(cells)


def _null_machine_markers(cells: pl.Series) -> pl.Series:
    """Null the markers that programs write, if the column's first cells include a number."""
    if not cells.head(_SAMPLE_SIZE).str.contains(r"^-?\d[\d.,]*$").any():
        return cells
    return cells.set(cells.is_in(_MACHINE_MISSING_MARKERS).fill_null(False), None)


def _parse_general(
    cells: pl.Series, options: ReaderOptions, log: ReadLog
) -> pl.Series | NumberCandidates:
    """Parse a column as the type of at least half of a sample of its cells."""
    text, values = clean_cells(cells, options)
    if cells.name in options.text or (cells.name in options.label_columns and not values.count()):
        return text
    if not values.count():
        return values.cast(pl.Float64)
    if (parsed := _parse_fast_path(values, options)) is not None:
        return parsed
    filled = values.drop_nulls()
    sample = filled.gather_every(1 + len(filled) // _SAMPLE_SIZE)

    def is_majority(parsed_sample: pl.Series) -> bool:
        return 2 * parsed_sample.count() >= len(sample)

    if sample.str.contains("(?i)^(true|false)$").all():
        unique_cells = filled.unique()
        booleans = unique_cells.str.to_lowercase().replace_strict(
            {"true": True, "false": False}, default=None
        )
        return text if booleans.has_nulls() else values.replace_strict(unique_cells, booleans)
    if 2 * sample.str.contains(r"\d").sum() < len(sample):
        return text
    numbers = parse_formatted_numbers(sample)
    is_number = is_majority(numbers.with_point) or is_majority(numbers.with_comma)
    # "2024 Q3" also parses as a number with a unit.
    is_date = (not is_number or numbers.unit) and any(
        map(is_majority, parse_date_candidates(sample).values())
    )
    if is_number and not is_date:
        numbers = parse_formatted_numbers(values)
        is_mixed = max(numbers.with_point.count(), numbers.with_comma.count()) < values.count()
        is_label = is_mixed and cells.name in options.label_columns
        return text if is_label or are_identifiers(values) else numbers
    if not parse_times_of_day(sample).has_nulls() and (times := _parse_times(values)) is not None:
        return times
    return _resolve_dates(values, text, options, log) if is_date else text


def _parse_times(values: pl.Series) -> pl.Series | None:
    """Parse times of day. Return None if any cell is not one, or if all are dates (10.11.12)."""
    durations = parse_times_of_day(values)
    date_counts = [dates.count() for dates in parse_date_candidates(values).values()]
    if durations.count() < values.count() or values.count() in date_counts:
        return None
    microseconds = durations.dt.total_microseconds()
    has_hour_24 = (microseconds == 86_400e6).any()  # which pl.Time cannot represent
    return durations if has_hour_24 else (microseconds * 1000).cast(pl.Time)


def _resolve_dates(
    values: pl.Series, text: pl.Series, options: ReaderOptions, log: ReadLog
) -> pl.Series:
    """Parse dates in the field order that `options.dates` or the cells determine."""
    if (years := parse_year_ranges(values)) is not None and years.drop_nulls().n_unique() > 1:
        return text
    candidates = parse_date_candidates(values)
    unlikely = candidates.pop(UNLIKELY_YEAR_FIRST, None)
    if options.dates in DATE_ORDERS and set(candidates) != {""}:
        requested = candidates.get(
            options.dates, unlikely if options.dates == "year-first" else None
        )
        candidates = {options.dates: values.clear(len(values)) if requested is None else requested}
    order = max(candidates, key=lambda order: candidates[order].count())
    dates = candidates[order]
    if dates.count() < values.count():
        is_time = values.name == options.time
        is_year_range = not is_time and values.str.contains(r"^\d{4}[-/]\d\d$").all()  # 2012-13
        if is_year_range or values.name in options.label_columns:
            return text
        log.raise_cell_error(
            values,
            values.is_not_null() & dates.is_null(),
            f"is not a {order} date" if order else "is not a date like the others",
            "Correct it, so that every date in the column has the same format.",
            hint="" if is_time else t"If the column is not dates, pass {Arg('text', values.name)}.",
        )
    complete = {name: other for name, other in candidates.items() if other.count() == dates.count()}
    if conflicts := [name for name, other in complete.items() if not other.equals(dates)]:
        differs = (dates != complete[conflicts[0]]).fill_null(False)
        first, second = (
            f"{complete[name].filter(differs)[0]:%d %B %Y}".lstrip("0")
            for name in (order, conflicts[0])
        )
        choices = Message(" or ").join(Arg("dates", name) for name in (order, *conflicts))
        log.raise_cell_error(
            values,
            differs,
            f"could be {first} or {second}, and no row determines which",
            hint=t"Pass {choices}.",
        )
    first_cell, first_date = values.drop_nulls().head(1), dates.drop_nulls()[0]
    has_offset = first_cell.str.contains(r":\d\d.*[-+](?:0[1-9]|1\d)").any()
    if has_offset and dates.dtype == pl.Datetime("us", "UTC") and options.zone is None:
        log.add_note(t"times in UTC ({Arg('zone')} keeps local days and hours)")
    if order:
        log.add_note(f"{order} dates")
        if len(complete) == 1:
            log.detected_options["dates"] = order
    elif not str(first_date).startswith(first_cell[0]):
        log.add_note(f"{format_value(first_cell[0])} as {first_date}")
    return dates


def _resolve_numbers(
    cells: pl.Series,
    candidates: NumberCandidates,
    default_mark: str | None,
    options: ReaderOptions,
    log: ReadLog,
) -> pl.Series:
    """Return the numbers under the column's own decimal mark, or else under `default_mark`."""
    mark = candidates.infer_decimal_mark() or default_mark
    # In comma-separated text, JSON and Excel, a plain 1.234 is a decimal fraction.
    if not mark and (
        log.detected_options.get("separator", ",") != "," or cells.str.contains(",").any()
    ):
        differs = (candidates.with_point != candidates.with_comma).fill_null(False)
        if differs.any():
            first, second = (candidates.get_numbers(mark).filter(differs)[0] for mark in ".,")
            log.raise_cell_error(
                cells,
                differs,
                f"could be {first} or {second}, and no row determines which",
                hint=t"Pass the decimal mark: {Arg('decimal', '.')} reads {first}, "
                t"and {Arg('decimal', ',')} reads {second}.",
            )
    numbers = candidates.get_numbers(mark or ".")
    if numbers.null_count() > cells.null_count():
        _, unparsed = clean_cells(cells.set(numbers.is_not_null(), None), options)
        if unparsed.count():
            log.raise_cell_error(
                unparsed,
                unparsed.is_not_null(),
                "is not a number like the others",
                t"Correct it. If it marks a missing value, pass "
                t"{Arg('missing', unparsed.drop_nulls()[0])}.",
                hint=t"If the column holds identifiers, pass {Arg('text', cells.name)}.",
            )
    if mark == "," and candidates.has_mark:
        log.add_note("decimal commas")
    if candidates.unit:
        log.add_note(f"{format_value(cells.name)} without its {format_value(candidates.unit)}")
    if candidates.unit == "%":
        log.percent_columns.add(cells.name)
    return _replace_nan(numbers)


def _replace_nan(column: pl.Series) -> pl.Series:
    may_have_nan = column.dtype.is_float() and math.isnan(column.sum())
    return column.fill_nan(None) if may_have_nan else column


def _replace_missing_markers(
    columns: list[pl.Series], options: ReaderOptions, log: ReadLog
) -> list[pl.Series]:
    """Null the cells in `options.missing`. Numbers match by value, so -200 matches -200,0."""
    if not options.missing:
        return columns
    numbers = pl.Series(options.missing).str.replace(",", ".").cast(pl.Float64, strict=False)
    results = []
    for column in columns:
        if column.dtype.is_numeric():
            is_marker = column.cast(pl.Float64).is_in(numbers.drop_nulls().to_list())
            column = column.set(is_marker.fill_null(False), None)
        elif column.dtype == pl.String:
            column = column.set(column.is_in(options.missing).fill_null(False), None)
        results.append(column)
    null_count = sum(column.null_count() for column in results)
    log.add_note(
        f"{format_list(options.missing)} as missing ({format_count(null_count, 'null')} in all)"
    )
    return results
