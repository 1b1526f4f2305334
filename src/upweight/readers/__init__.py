"""Read CSV, Excel, Parquet and JSON files into typed frames. Ambiguous input is an error.

Every format passes through the same stages: a format reader returns named columns, `reshaping`
unpivots and filters them, `type_inference` parses text, and `time_column` builds the time.

# Formats

The contents determine the format: CSV or TSV, Excel (`.xlsx`, `.xls`), Parquet, JSON Lines or a
JSON array of objects. Any of them may be gzipped, up to a [limit][upweight.base.limits]. The source
is a path, an open file, or `"-"` for standard input. The time column is parsed identically in every
format.

**Excel.** The visible sheet with the most numbers is read, unless another has over half as many. A
hidden sheet is read only by name. Every error value, such as `#N/A` or `#SPILL!`, is missing.
Dates, times and serial numbers follow the workbook's date system, 1900 or 1904.

**Parquet.** Columns keep their types, except the time. The metadata that pandas writes is applied,
also when [files are streamed][upweight.evaluation.streaming]:

| In pandas | Read as |
| --- | --- |
| An unnamed integer index | Dropped |
| A named index, including a `RangeIndex` | A column |
| A period column | The start time of each period |
| A categorical of numbers | A categorical of text |

# Speed and memory

polars parses a well-formed file. One with ragged rows, stray quotes or old Mac line ends goes
through Python's `csv` module, which is many times slower. Text is decoded once in full, and columns
other than plain decimals are held as text until they are typed, so reading needs more memory than
the frame that it returns. `python -m benchmarks` compares the reader with `polars.read_csv`.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from upweight.base.errors import Arg, ColumnError, FileError, Message, format_count, format_value
from upweight.base.progress import print_status, track_progress
from upweight.data.frames import check_columns_exist
from upweight.data.roles import normalize_column_names
from upweight.readers.localization import validate_zone
from upweight.readers.options import NO_BREAK_SPACE_PATTERN, ReaderOptions, match_column_name
from upweight.readers.read_log import ReadLog
from upweight.readers.reshaping import (
    TIME_COLUMN,
    VALUE_COLUMN,
    find_time_headers,
    infer_column_kind,
    select_granularity,
    unpivot_times,
)
from upweight.readers.source import SourceLike, get_source_name, open_source
from upweight.readers.time_column import (
    build_time_column,
    find_default_time,
    parse_time_cells,
    split_time_option,
)
from upweight.readers.type_inference import infer_types
from upweight.readers.typed_formats import read_json, read_parquet
lazy from upweight.readers.delimited import read_delimited
lazy from upweight.readers.excel import read_excel

__all__ = ["ReadResult", "ReaderOptions", "match_column_name", "read", "read_table"]

# The lambdas defer the imports.
_READERS: dict[str, Callable[..., pl.DataFrame]] = {
    "delimited": lambda *arguments: read_delimited(*arguments),
    "excel": lambda *arguments: read_excel(*arguments),
    "json": read_json,
    "parquet": read_parquet,
}
_FORMATS_BY_OPTION = {
    "sheet": ("excel",),
    "separator": ("delimited",),
    "encoding": ("delimited", "json"),
    "header_row": ("delimited", "excel"),
}
_FORMAT_SAMPLE_SIZE = 20


@dataclass(frozen=True)
class ReadResult:
    """A table, and how it was read.

    Attributes
    ----------
    frame
        The typed table.
    time
        The name of the time column in `frame`, if one was requested or detected.
    summary
        One line that describes how the file was read.
    detected_options
        The options that the file's contents determined.
    default_target
        "value" if the file was unpivoted.
    percent_columns
        The columns whose numbers were written with "%".
    """

    frame: pl.DataFrame
    time: str | None
    summary: Message
    detected_options: dict[str, str]
    default_target: str | None = None
    percent_columns: frozenset[str] = frozenset()


def read(
    source: SourceLike,
    *,
    time: str | None = None,
    sheet: str | int | None = None,
    missing: str | float | Sequence[str | float] = (),
    dates: str | None = None,
    decimal: str | None = None,
    zone: str | None = None,
    text: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    unpivot: bool | None = None,
    granularity: str | None = None,
    quiet: bool = False,
) -> pl.DataFrame:
    """Read CSV, TSV, Excel, Parquet or JSON, gzipped or not, into a polars frame.

    One line on standard error describes how the file was read.

    Parameters
    ----------
    source
        A path, an open file, or "-" for standard input.
    time
        The time column, which is then validated. "Date+Hour" or "Year+Quarter" combines columns
        into one of that name.
    sheet
        An Excel sheet's name, or its number from 1 among the visible sheets. By default, the
        visible sheet with the most numbers.
    missing
        Missing-value markers, in addition to the default ones such as NA.
    dates
        "day-first", "month-first" or "year-first". For the time column, also "serial" (a
        spreadsheet's day numbers), "number" (not dates), "%s" (Unix time) or a `strptime` format.
    decimal
        The decimal mark, "." or ",", for a file in which numbers such as 1,234 are ambiguous.
    zone
        The time column's zone, such as "Europe/Berlin" or "+05:30".
    text, drop
        Columns to keep as text, and columns to drop.
    separator, encoding, header_row
        These override detection. Rows count from 1, and 0 means that there is no header.
    unpivot
        Whether to stack columns named by years, dates or weeks into "time" and "value". By
        default they are stacked if no other column holds the time.
    granularity
        "year", "quarter", "month", "week" or "epiweek". The rows to keep if the time column mixes
        periods, or the period that a number beside the year counts.
    quiet
        Do not print the summary line.

    Returns
    -------
    pl.DataFrame
        The table, with inferred dtypes.

    Raises
    ------
    FileError
        If the file is unreadable or ambiguous. The message shows the cell, and names the argument
        that resolves the ambiguity.
    ColumnError
        If `time`, `text` or `drop` names a column that the file lacks.
    ParameterError
        If an argument is invalid.

    Examples
    --------
    >>> import io
    >>> read(io.StringIO("day;store;sales\\n31.01.2024;007;1.234,5\\n"), quiet=True).row(0)
    (datetime.date(2024, 1, 31), '007', 1234.5)
    """
    markers = [missing] if isinstance(missing, str | int | float) else missing
    options = ReaderOptions(
        time=time,
        sheet=sheet,
        missing=tuple(map(str, markers)),
        dates=dates,
        decimal=decimal,
        zone=zone,
        text=normalize_column_names(text, "text"),
        drop=normalize_column_names(drop, "drop"),
        separator=separator,
        encoding=encoding,
        header_row=header_row,
        unpivot=unpivot,
        granularity=granularity,
    )
    result = read_table(source, options, required_columns=[*options.text, *options.drop])
    if not quiet:
        print_status(result.summary)
    return result.frame


def read_table(
    source: SourceLike, options: ReaderOptions, required_columns: Sequence[str] = ()
) -> ReadResult:
    """Read a file as `read` does, and return what was detected with the frame.

    Parameters
    ----------
    source
        A path, an open file, or "-" for standard input.
    options
        Of the columns that it names, only the time must exist.
    required_columns
        Other columns that must exist.

    Returns
    -------
    ReadResult

    Raises
    ------
    FileError, ColumnError
        As for `read`.
    """
    validate_zone(options.zone)
    log = ReadLog(get_source_name(source))
    markers = (re.sub(NO_BREAK_SPACE_PATTERN, " ", marker).strip() for marker in options.missing)
    options = replace(options, missing=tuple(markers))
    with track_progress("Reading"):
        try:
            opened = open_source(source, log)
            file_format = opened.detect_format()
            frame = _READERS[file_format](opened, options, log)
        except OSError as error:
            log.raise_file_error(f"it cannot be read ({error.strerror or error}).")
        source_names = frame.columns
        frame = _drop_columns(frame, options)
        if time_headers := find_time_headers(frame, options, log):
            frame = unpivot_times(frame, time_headers, log)
            options = replace(options, time=options.time or TIME_COLUMN)
            frame = _drop_columns(frame, options)
        if not options.time and (name := _find_formatted_column(frame, options, log)):
            options = replace(options, time=name)
            log.add_note(f"time in {format_value(name)}")
        parts = split_time_option(options.time, frame.columns) if options.time else []
        _check_columns(frame.columns, parts, log)
        _check_columns([*dict.fromkeys(source_names + frame.columns)], required_columns, log)
        detects_time = options.time == ""
        value_columns = [VALUE_COLUMN] if time_headers else []
        options = _match_column_options(options, frame.columns, parts, value_columns)
        frame = frame.with_columns(pl.col(name).cast(pl.String) for name in options.text)
        frame = select_granularity(frame, options, log)
        if parts:
            frame = frame.with_columns(
                parse_time_cells(frame[parts[0]], options, log).alias(parts[0])
            )
        untyped = frame.columns
        if file_format == "parquet":
            untyped = _find_text_dates(frame, options) if detects_time else parts + value_columns
        frame = infer_types(frame, set(untyped), options, log)
        if detects_time and len(parts := find_default_time(frame)) == 1:
            log.add_note(f"time in {format_value(parts[0])}")
        if options.time is None and options.zone is not None and not detects_time:
            names = [column.name for column in frame if column.dtype == pl.Datetime]
            parts = names if len(names) == 1 else []
        if parts:
            frame = build_time_column(frame, parts, options, log)
    time_dtype = frame["+".join(parts)].dtype if parts else None
    _note_unused_options(options, file_format, time_dtype, log)
    size = f"{format_count(frame.height, 'row')} and {format_count(frame.width, 'column')}"
    summary = Message(t"Read {size} from {log.file_name}: {Message('; ').join(log.notes)}.")
    default_target = VALUE_COLUMN if time_headers else None
    time, percents = "+".join(parts) or None, frozenset(log.percent_columns)
    return ReadResult(frame, time, summary, log.detected_options, default_target, percents)


def _find_formatted_column(frame: pl.DataFrame, options: ReaderOptions, log: ReadLog) -> str | None:
    """Return the only column that matches `options.date_format`, or else the only date column."""
    if options.date_format is None:
        return None
    names = []
    for column in frame:
        with suppress(FileError):
            sample = column.drop_nulls().head(_FORMAT_SAMPLE_SIZE)
            times = parse_time_cells(sample, options, log)
            names += [column.name] * (times.dtype != column.dtype and times.count() > 0)
    if len(names) != 1:
        names = [column.name for column in frame if infer_column_kind(column, options) == "date"]
    return names[0] if len(names) == 1 else None


def _note_unused_options(
    options: ReaderOptions, file_format: str, time_dtype: pl.DataType | None, log: ReadLog
) -> None:
    """They are not errors, because one command applies its options to files of several formats."""
    is_unused = {name: file_format not in formats for name, formats in _FORMATS_BY_OPTION.items()}
    is_unused |= {
        "dates": options.date_format is not None and options.time is None,
        "zone": time_dtype != pl.Datetime,
        "granularity": "granularity" not in log.detected_options,
    }
    for name in filter(is_unused.get, is_unused):
        if (value := getattr(options, name)) is not None:
            log.add_note(t"{Arg(name, value)} had no effect")


def _drop_columns(frame: pl.DataFrame, options: ReaderOptions) -> pl.DataFrame:
    """Drop the columns in `options.drop` that exist and are not part of the time."""
    names = {match_column_name(name, frame.columns) for name in options.drop}
    names -= set(split_time_option(options.time, frame.columns) if options.time and names else ())
    return frame.drop(names, strict=False) if names else frame


def _check_columns(columns: list[str], required: Sequence[str], log: ReadLog) -> None:
    try:
        check_columns_exist(columns, [match_column_name(name, columns) for name in required])
    except ColumnError as error:
        raise ColumnError(
            t"{log.file_name}: {error.message}", column=error.column, path=log.file_name
        ) from None


def _match_column_options(
    options: ReaderOptions, columns: list[str], time_parts: list[str], value_columns: list[str]
) -> ReaderOptions:
    """Replace the column names in `options` with the matching `columns`, and drop the others."""

    def match_names(names: Sequence[str]) -> tuple[str, ...]:
        matches = (match_column_name(name, columns) for name in names)
        return tuple(dict.fromkeys(name for name in matches if name in columns))

    # Any column could be the default time, so none may stay unparsed while that is detected.
    used = None if options.time == "" else options.used_columns
    return replace(
        options,
        time=time_parts[0] if time_parts else None,
        text=match_names(options.text),
        label_columns=match_names(options.label_columns),
        used_columns=None if used is None else match_names([*used, *time_parts, *value_columns]),
    )


def _find_text_dates(frame: pl.DataFrame, options: ReaderOptions) -> list[str]:
    """Return the text columns that hold dates, unless a column already has a date dtype."""
    names = [column.name for column in frame if infer_column_kind(column, options) == "date"]
    return names if all(frame[name].dtype == pl.String for name in names) else []
