"""Load a command's input file, and apply `--where`, `--drop` and `--keep` to it."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from upweight.base.errors import (
    ColumnError,
    DataError,
    ParameterError,
    format_count,
    format_list,
    warn,
)
from upweight.cli.flags import KeyFlags, ReaderFlags, ScaleFlags, format_flag
from upweight.cli.messages import print_status
from upweight.cli.parsing import resolve_columns, split_values
from upweight.cli.row_filter import filter_rows, get_filter_columns, translate_filter_errors
from upweight.data.parquet_reader import scan_parquet_source, translate_read_errors
from upweight.readers import ReadResult, read_table
from upweight.readers.options import ReaderOptions, match_column_name

# Reader options by name. Those in `_REUSED_OPTIONS` apply to every file from the same source, and
# are saved with a fit. Others, such as the sheet or the separator, are detected in each file.
type SourceOptions = dict[str, Any]

_REUSED_OPTIONS = ("missing", "dates", "decimal", "zone", "granularity", "drop", "where")
_LIST_OPTIONS = ("missing", "text", "drop")
_SAMPLE_ROW_COUNT = 10_000
_SENTINEL_PATTERN = re.compile(r"-(9{2,}|[1-9]0{2,})")


@dataclass(frozen=True)
class InputTable:
    """The rows of an input file, after `--where` and `--drop`."""

    frame: pl.DataFrame  # only a sample of the rows if `stream` is set
    time: str
    kept: pl.DataFrame  # the `--keep` columns, row-aligned with `frame`
    source_options: SourceOptions
    default_target: str | None = None
    stream: str | pl.LazyFrame | None = None
    percent_columns: frozenset[str] = frozenset()  # their numbers were written with "%"

    @property
    def data(self) -> Any:
        """All rows, as the library's `data` argument."""
        return self.frame if self.stream is None else self.stream


def load_table(
    file: str,
    reader: ReaderFlags,
    keys: KeyFlags,
    used_columns: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
) -> InputTable:
    """Read a file into memory. If `used_columns` is given, other columns may fail to parse."""
    options = _get_explicit_options(reader) | {"time": "+".join(keys.time or ())}
    if used_columns is not None:
        used_columns = [*used_columns, *split_values(used_columns)]
    required_columns = [*options.get("text", ()), *options.get("drop", ())]
    result = _read_file(
        file, options, used_columns, keep, split_values(keys.group), required_columns
    )
    if (time := result.time) is None:
        raise _make_missing_time_error(result.frame)
    frame, kept = _shape_frame(result.frame, time, options, keep)

    columns = frame.columns
    used = {match_column_name(name, columns) for name in used_columns or ()}
    checked = [name for name in columns if name != time and (used_columns is None or name in used)]
    _warn_of_sentinels(frame.select(checked))

    known = result.detected_options | options
    source_options = {name: known[name] for name in _REUSED_OPTIONS if name in known}
    if frame[time].dtype.is_numeric():
        source_options.setdefault("dates", "number")
    source_options["text"] = [column.name for column in frame if column.dtype == pl.String]
    return InputTable(
        frame, time, kept, source_options, result.default_target, None, result.percent_columns
    )


def load_related_table(
    file: str,
    reader: ReaderFlags,
    time: str,
    source_options: SourceOptions,
    used_columns: Sequence[str],
    keep: Sequence[str] | None = None,
    *,
    training_only_columns: Sequence[str] | None = None,
    is_keep_optional: bool = False,
) -> InputTable:
    """Read a file with the options of an earlier one, and name `used_columns` as they were there.

    For rows to predict, pass `training_only_columns`. The earlier `--where` is then skipped if it
    reads one of those columns, or a column that this file lacks.
    """
    options = source_options | _get_explicit_options(reader) | {"time": time}
    for name in _LIST_OPTIONS:
        options[name] = tuple(
            dict.fromkeys([*source_options.get(name, ()), *options.get(name, ())])
        )
    result = _read_file(file, options, used_columns, keep)
    frame = result.frame.rename({str(result.time): time})
    names = {match_column_name(name, frame.columns): name for name in used_columns}
    frame = frame.rename(names, strict=False)
    if training_only_columns is not None and not reader.where:
        available = [name for name in frame.columns if name not in training_only_columns]
        if not all(_has_column(available, x) for x in get_filter_columns(options.get("where"))):
            print_status(f"The training filter is not applied to {file}: {options.pop('where')}.")
    if is_keep_optional:
        keep = [name for name in keep or () if _has_column(frame.columns, name)]
    frame, kept = _shape_frame(frame, time, options, keep)
    return InputTable(frame, time, kept, source_options)


def is_streamed(file: str, scale: ScaleFlags) -> bool:
    """Return whether `file` is read in chunks instead of being loaded."""
    return is_parquet(file) and (scale != ScaleFlags() or Path(file).expanduser().is_dir())


def is_parquet(file: str) -> bool:
    """Return whether `file` names a Parquet file, or a directory of them."""
    path = Path(file).expanduser()
    return path.suffix.lower() == ".parquet" or (bool(file) and path.is_dir())


def open_stream(
    file: str, reader: ReaderFlags, saved_filter: str | None = None
) -> tuple[str | pl.LazyFrame, int]:
    """Return Parquet files as a `data` argument that the library streams, and their row count."""
    options, rows = _get_explicit_options(reader), scan_parquet_source(file)
    if unsupported := [format_flag(name) for name in options if name not in ("drop", "where")]:
        raise ParameterError(
            f"{unsupported[0]} does not apply to streamed Parquet files, which are not parsed.",
            hint="Remove it.",
        )
    dropped = resolve_columns(reader.drop, rows.collect_schema().names())
    with translate_read_errors():
        row_count = rows.select(pl.len()).collect().item()
    size = format_count(len(rows.collect_schema()) - len(dropped), "column")
    print_status(f"Found {format_count(row_count, 'row')} and {size} in {file}.")
    if condition := reader.where or saved_filter:
        rows, total_count = filter_rows(rows, condition), row_count
        with translate_filter_errors(condition):
            row_count = rows.select(pl.len()).collect().item()
        _report_filter(condition, row_count, total_count)
    return rows.drop(dropped) if condition or dropped else file, row_count


def load_stream(file: str, reader: ReaderFlags, keys: KeyFlags) -> InputTable:
    """Open Parquet files for streaming, and read a sample of their rows."""
    stream, _ = open_stream(file, reader)
    with translate_read_errors():
        sample = scan_parquet_source(stream).head(_SAMPLE_ROW_COUNT).collect()
    times = resolve_columns(keys.time, sample.columns)
    if len(times) > 1:
        raise ParameterError(
            "Streamed Parquet files need a single time column.",
            hint=f"Combine {format_list(times)} into one column first.",
        )
    times = times or [column.name for column in sample if column.dtype in (pl.Date, pl.Datetime)]
    if len(times) != 1:
        raise _make_missing_time_error(sample)
    return InputTable(sample, times[0], pl.DataFrame(), {"where": reader.where}, stream=stream)


def _read_file(
    file: str,
    options: SourceOptions,
    used_columns: Sequence[str] | None,
    keep: Sequence[str] | None,
    label_columns: Sequence[str] = (),
    required_columns: Sequence[str] = (),
) -> ReadResult:
    """Read `file`, but retain the `--drop` columns that `--where` or `--keep` refers to."""
    filter_columns, drop = get_filter_columns(options.get("where")), options.get("drop", ())
    referenced = [*filter_columns, *(keep or ()), *split_values(keep)]
    retained = [name for name in drop if any(_has_column([name], x) for x in referenced)]
    reader_options: SourceOptions = {
        name: value for name, value in options.items() if name != "where"
    } | {
        "drop": tuple(name for name in drop if name not in retained),
        "label_columns": (*label_columns, *retained),
        "used_columns": None if used_columns is None else (*used_columns, *filter_columns),
    }
    result = read_table(file, ReaderOptions(**reader_options), required_columns)
    print_status(result.summary)
    return result


def _shape_frame(
    frame: pl.DataFrame, time: str, options: SourceOptions, keep: Sequence[str] | None
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Apply `--where`. Return the frame without its `--drop` columns, and the `--keep` ones."""
    if condition := options.get("where"):
        row_count = frame.height
        with translate_filter_errors(condition):
            frame = filter_rows(frame.lazy(), condition).collect()
        _report_filter(condition, frame.height, row_count)
    columns = frame.columns
    dropped = {match_column_name(name, columns) for name in options.get("drop", ())} - {time}
    kept = list(dict.fromkeys(resolve_columns(keep, columns)))
    return frame.drop(dropped, strict=False), pl.DataFrame([frame[name] for name in kept])


def _has_column(columns: Sequence[str], name: str) -> bool:
    return match_column_name(name, columns) in columns


def _report_filter(condition: str, match_count: int, row_count: int) -> None:
    if row_count and not match_count:
        raise DataError(
            f"None of the {format_count(row_count, 'row')} matches the condition: {condition}",
            hint="Check its values: text is case-sensitive. To replace a condition that is saved "
            "with a fit, pass another, such as --where true.",
        )
    print_status(f"Kept {match_count:,} of {format_count(row_count, 'row')} where {condition}.")


def _get_explicit_options(reader: ReaderFlags) -> SourceOptions:
    options = {name: value for name, value in asdict(reader).items() if value is not None}
    for name in _LIST_OPTIONS:
        if name in options:
            # A missing-value marker may contain a decimal comma.
            options[name] = tuple(
                options[name] if name == "missing" else split_values(options[name])
            )
    return options


def _warn_of_sentinels(frame: pl.DataFrame) -> None:
    """Warn if a value such as -999 repeats far below the other values of a column."""
    columns_by_sentinel: dict[int, list[str]] = {}
    for column in frame:
        minimum: Any = column.min() if column.dtype.is_numeric() else None
        if minimum is None or not _SENTINEL_PATTERN.fullmatch(f"{float(minimum):.15g}"):
            continue
        others = column.filter(column > minimum)
        is_outlier = others.head(_SAMPLE_ROW_COUNT).n_unique() > 2 and (others > minimum / 2).all()
        if is_outlier and column.count() - len(others) > 1:
            columns_by_sentinel.setdefault(int(minimum), []).append(column.name)
    for sentinel, names in columns_by_sentinel.items():
        warn(
            f"{sentinel} repeats far below the other values of {format_list(names, max_count=3)}. "
            f"If it represents a missing value, pass --missing {sentinel}."
        )


def _make_missing_time_error(frame: pl.DataFrame) -> ColumnError:
    return ColumnError(
        "Several columns hold dates, or none does, so the time column must be named.",
        parameter="time",
        hint=f"Pass --time with one of {format_list(frame.columns, max_count=30)}.",
    )
