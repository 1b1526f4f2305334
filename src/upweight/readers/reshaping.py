r"""Reshape published layouts: unpivot one column per time, and separate mixed periods.

Columns named by years (`2019`, `X2019`, `2019 [YR2019]`), dates (`1/22/20`, `2020Q1`, `2020-W05`)
or weeks (`Week 1`) are unpivoted to `time` and `value`. These are then the command line's default
time and target. The other columns repeat in each row, except a `Total` column, which is dropped.

This happens if there are at least two such columns, they outnumber the other numeric columns, and
no other column holds dates or is named like a time. `time="time"` always unpivots, and naming
another time column never does.

A table with a column of years, and columns from `Jan` to `Dec` or from `Q1` to `Q4`, is unpivoted
in the same way. Numeric columns after the last of them summarise the year, and are dropped.

In Eurostat's layout, a first column such as `freq,unit,geo\TIME_PERIOD` is split at its commas, and
status flags are removed from the values, so `2.5 p` is 2.5.
"""

import re

import polars as pl

from upweight.base.errors import Arg, format_count, format_list, format_value
from upweight.data.frames import make_unique_name
from upweight.readers.cells import (
    MONTH_NAMES,
    MONTH_PATTERN,
    TIME_NAME,
    TOTAL_LABEL,
    YEAR_PATTERN,
    CellKind,
    classify_cell,
    get_majority_kind,
    parse_time_headers,
)
from upweight.readers.options import ReaderOptions
from upweight.readers.read_log import ReadLog
from upweight.readers.time_column import split_time_option

TIME_COLUMN, VALUE_COLUMN = "time", "value"

_SAMPLE_SIZE = 50
_YEAR_NAME = re.compile(r"years?|yr|jahr|année|año", re.IGNORECASE)
# Eurostat joins its dimensions in one column, and appends status flags to values: "1.5 p".
_COMPOUND_KEY_NAME = re.compile(r"([^\\]+)\\time(_period)?", re.IGNORECASE)
_STATUS_FLAG_PATTERN = r" [a-z]{1,4}\s*$"
_YEAR_FIELD = "{year}"  # in a column's time, if that depends on the row
_YEAR_CELL = rf"^\s*({YEAR_PATTERN})(?:\.0| ?[*(\[].*)?\s*$"
# For each way to divide a year, the pattern of each column's name and its time.
_YEAR_DIVISIONS = (
    {rf"{name}[a-z]*\.?": f"{_YEAR_FIELD}-{k:02}" for k, name in enumerate(MONTH_NAMES, 1)},
    {rf"(?:q|qtr|quarter) ?{k}": f"{_YEAR_FIELD}-Q{k}" for k in range(1, 5)},
)
_PERIOD_PATTERNS = {
    "month": rf"{YEAR_PATTERN}(?:\W?m|[-/])(?:0?[1-9]|1[0-2])|{YEAR_PATTERN}\W?{MONTH_PATTERN}"
    rf"|{MONTH_PATTERN}\W{{0,2}}{YEAR_PATTERN}",
    "quarter": rf"{YEAR_PATTERN}\W?q[1-4]|q[1-4]\W?{YEAR_PATTERN}",
    "year": YEAR_PATTERN,
}
_ANY_PERIOD_PATTERN = rf"(?i)^\s*(?:{'|'.join(_PERIOD_PATTERNS.values())})\s*$"


def find_time_headers(frame: pl.DataFrame, options: ReaderOptions, log: ReadLog) -> dict[str, str]:
    """Return the time of each column to unpivot, by column name. Empty for a long table."""
    if options.unpivot is False:
        return {}
    names = frame.columns
    times = {names[index]: time for index, time in parse_time_headers(names).items()}
    if not times and (times := _find_year_divisions(frame)) and not options.time:
        return times
    if options.unpivot:
        if not times:
            log.raise_file_error(
                t"{Arg('unpivot', True)} needs column names that are years, dates or weeks.",
                f"The columns are {format_list(names)}.",
            )
        return times
    if options.time:
        parts = split_time_option(options.time, names)
        return (
            times
            if any(part.lower() == TIME_COLUMN and part not in names for part in parts)
            else {}
        )
    if len(times) < 2:
        return {}
    kinds = {name: infer_column_kind(frame[name], options) for name in names if name not in times}
    has_time_column = any(
        # Some publishers write "TIME" above the row labels, to describe the header itself.
        kind == "date" or (TIME_NAME.fullmatch(name) and (kind != "text" or name.lower() != "time"))
        for name, kind in kinds.items()
    )
    is_majority = len(times) > list(kinds.values()).count("number")
    return times if is_majority and not has_time_column else {}


def _find_year_divisions(frame: pl.DataFrame) -> dict[str, str]:
    """Return the times of adjacent columns that divide each row's year into months or quarters."""
    for division in _YEAR_DIVISIONS:
        for start in range(1, frame.width - len(division) + 1):
            names = frame.columns[start : start + len(division)]
            pairs = zip(division, names, strict=True)
            is_match = all(re.fullmatch(pattern, name, re.IGNORECASE) for pattern, name in pairs)
            if is_match and _find_year_column(frame[:, :start]):
                return dict(zip(names, division.values(), strict=True))
    return {}


def _find_year_column(frame: pl.DataFrame) -> str | None:
    """Return the column that mostly holds years, if it is named so or is the only column."""
    for column in frame:
        if frame.width == 1 or _YEAR_NAME.fullmatch(column.name):
            cells = column.head(_SAMPLE_SIZE).cast(pl.String)
            if 2 * cells.str.contains(_YEAR_CELL).sum() > len(cells):
                return column.name
    return None


def infer_column_kind(column: pl.Series, options: ReaderOptions) -> CellKind:
    """Return the kind of a column from its dtype or, for text, from its first cells."""
    if column.dtype == pl.String:
        cells = column.head(_SAMPLE_SIZE).drop_nulls()
        return get_majority_kind([classify_cell(cell, options) for cell in cells])
    if column.dtype in (pl.Date, pl.Datetime):
        return "date"
    return "number" if column.dtype.is_numeric() else "text"


def unpivot_times(frame: pl.DataFrame, times: dict[str, str], log: ReadLog) -> pl.DataFrame:
    """Stack the columns in `times` into `time` and `value`, and repeat the others as keys."""
    keys, values = frame.drop(list(times)), frame[list(times)].get_columns()
    # A total over all times would put later values in every row.
    totals, years = [name for name in keys.columns if TOTAL_LABEL.fullmatch(name)], None
    if times[values[0].name].startswith(_YEAR_FIELD):
        start = frame.get_column_index(values[0].name)
        year_name = _find_year_column(frame[:, :start])
        assert year_name is not None
        keys, years = keys.drop(year_name), keys[year_name].cast(pl.String)
        years = years.str.replace(_YEAR_CELL, "$1")
        later = frame.get_columns()[start + len(times) :]
        summaries = [
            each.name for each in later if infer_column_kind(each, ReaderOptions()) != "text"
        ]
        totals = list(dict.fromkeys(totals + summaries))
    if totals:
        keys = keys.drop(totals)
        log.add_note(f"dropped the column {format_list(totals)}")
    if not all(column.dtype.is_numeric() for column in values):
        values = [column.cast(pl.String) for column in values]
    stacked = pl.DataFrame(values).unpivot(variable_name=TIME_COLUMN, value_name=VALUE_COLUMN)
    if keys.width and (compound := _COMPOUND_KEY_NAME.fullmatch(keys.columns[0])):
        keys = _split_compound_key(keys, compound[1].split(","))
        if stacked[VALUE_COLUMN].dtype == pl.String:
            stacked = stacked.with_columns(
                pl.col(VALUE_COLUMN).str.replace(_STATUS_FLAG_PATTERN, "")
            )
            log.add_note("values without their status flags")
    row_indices = pl.int_range(stacked.height, eager=True) % frame.height
    log.select_rows(row_indices)
    log.source_columns = dict.fromkeys(stacked.columns, stacked[TIME_COLUMN])
    log.add_note(
        f"{format_count(len(times), 'column')} unpivoted to "
        f"{format_value(TIME_COLUMN)} and {format_value(VALUE_COLUMN)}"
    )
    keys = keys.rename(
        {name: make_unique_name(name, keys.columns) for name in stacked.columns if name in keys}
    )
    row_times = stacked[TIME_COLUMN].replace_strict(times)
    if years is not None:
        row_times = years.gather(row_indices) + row_times.str.strip_prefix(_YEAR_FIELD)
    return pl.DataFrame(
        [
            *(key.gather(row_indices) for key in keys),
            row_times.alias(TIME_COLUMN),
            stacked[VALUE_COLUMN],
        ]
    )


def _split_compound_key(keys: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Split the first column at its commas, if each cell has one field per name."""
    fields = keys.to_series().cast(pl.String).str.split(",")
    are_distinct = len({*names, *keys.columns}) == len(names) + keys.width
    if not (are_distinct and (fields.list.len() == len(names)).all()):
        return keys
    columns = [fields.list.get(index).alias(name) for index, name in enumerate(names)]
    return pl.DataFrame([*columns, *keys.get_columns()[1:]])


def select_granularity(frame: pl.DataFrame, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    """Keep the rows of one period length, if the time column mixes years, quarters and months.

    The default is the period with the most rows. `options.time` is a column name, or None to
    use the column of periods, if no other column holds dates.
    """
    candidates = [frame[options.time]] if options.time else frame.get_columns()
    column = next((column for column in candidates if _holds_periods(column, options)), None)
    if column is None or any(
        other.name != column.name and infer_column_kind(other, options) == "date"
        for other in candidates
    ):
        return frame
    masks = {
        period: column.str.contains(rf"(?i)^\s*(?:{pattern})\s*$").fill_null(False)
        for period, pattern in _PERIOD_PATTERNS.items()
    }
    counts = {period: int(mask.sum()) for period, mask in masks.items() if mask.any()}
    if len(counts) == 1 and options.granularity is None:
        return frame
    selected = options.granularity or max(counts, key=counts.__getitem__)
    if selected not in counts:
        log.raise_file_error(
            t"{Arg('granularity', selected)} matches no row of {format_value(column.name)}.",
            hint=f"Choose from {format_list(counts)}.",
        )
    log.detected_options["granularity"] = selected
    if not (dropped := [period for period in counts if period != selected]):
        return frame
    dropped_counts = " and ".join(format_count(counts[p], f"{p}ly row") for p in dropped)
    log.add_note(t"kept the {selected}ly rows, and not {dropped_counts} (see {Arg('granularity')})")
    # A row with no time is kept, so that it is reported like any other.
    indices = (masks[selected] | column.is_null()).arg_true()
    log.select_rows(indices)
    return frame[indices]


def _holds_periods(column: pl.Series, options: ReaderOptions) -> bool:
    """Whether every cell is a year, quarter or month. False for a column of years alone."""
    excluded = (*options.text, *options.label_columns)
    if column.dtype != pl.String or column.name in excluded:
        return False
    sample = column.head(_SAMPLE_SIZE).drop_nulls()
    if sample.is_empty() or not re.match(_ANY_PERIOD_PATTERN, sample[0]):
        return False
    return all(
        cells.str.contains(_ANY_PERIOD_PATTERN).all() for cells in (sample, column.unique())
    ) and bool((column.str.len_bytes() > 4).any())
