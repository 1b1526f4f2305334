"""Write a frame as CSV, TSV, JSON, Parquet or Excel, so that text stays text in a spreadsheet."""

from contextlib import nullcontext
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO
lazy import gzip

import polars as pl
import polars.selectors as cs
lazy import xlsxwriter

from upweight.base.atomic_write import atomic_write
from upweight.base.errors import ColumnError, LimitError, format_value

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".jsonl", ".ndjson", ".json")
_FORMULA_PREFIX = r"^(\s*[=+\-@]|[\t\r])"
_EXCEL_MAX_ROWS, _EXCEL_MAX_COLUMNS = 1_048_575, 16_384
_EXCEL_MAX_TEXT_LENGTH = 32_767
_EXCEL_MAX_DIGITS = 15
# Excel counts a 29 February 1900, so other programs read its earlier dates one day off.
_EXCEL_DATE_RANGE = date(1900, 3, 1), date(9999, 12, 31)
_EXCEL_FORMATS = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss", pl.Time: "hh:mm:ss"}
_OTHER_FORMAT_HINT = "Write .csv or .parquet instead."


def get_table_suffix(path: Path) -> str:
    """Return the lower-case suffix before any ".gz", or "" for a binary format with ".gz"."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return "" if path.suffix.lower() == ".gz" and suffix in (".xlsx", ".parquet") else suffix


def write_table(frame: pl.DataFrame, path: Path) -> None:
    """Atomically write `frame` in the format that the suffix of `path` names."""
    is_gzip = path.suffix.lower() == ".gz"
    with atomic_write(path) as raw_file:
        file: Any
        with (
            gzip.GzipFile(path.name, "wb", fileobj=raw_file) if is_gzip else nullcontext(raw_file)
        ) as file:
            match get_table_suffix(path):
                case ".parquet":
                    frame.write_parquet(file)
                case ".xlsx":
                    _write_excel(frame, file)
                case ".json":
                    format_iso_datetimes(frame).write_json(file)
                case ".jsonl" | ".ndjson":
                    format_iso_datetimes(frame).write_ndjson(file)
                case suffix:
                    write_csv(frame, file, separator="\t" if suffix == ".tsv" else ",")


def write_csv(frame: pl.DataFrame, file: BinaryIO | None = None, **options: Any) -> Any:
    """Like `frame.write_csv`, with an apostrophe before text that a spreadsheet would evaluate."""
    frame = _convert_to_cell_types(frame)
    frame = frame.with_columns(cs.string().str.replace(_FORMULA_PREFIX, "'$1"))
    frame.columns = pl.Series(frame.columns).str.replace(_FORMULA_PREFIX, "'$1").to_list()
    # Spreadsheets parse a space between the date and the time, but not ISO 8601's "T".
    zoned_count = frame.select(cs.datetime(time_zone="*")).width
    if zoned_count in (0, frame.select(cs.datetime()).width):
        options["datetime_format"] = "%Y-%m-%d %H:%M:%S%.f" + ("%:z" if zoned_count else "")
    return frame.write_csv(file, time_format="%H:%M:%S%.f", **options)


def format_iso_datetimes(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert datetime columns to ISO 8601 strings."""
    return frame.with_columns(cs.datetime().dt.to_string("iso:strict"))


def _convert_to_cell_types(frame: pl.DataFrame) -> pl.DataFrame:
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype == pl.Binary:
            raise ColumnError(
                f"{format_value(name)} holds lists, structs or bytes, which a cell cannot hold.",
                column=name,
                hint="Write .parquet instead, or leave the column out of the output.",
            )
    return frame.with_columns(
        (cs.categorical() | cs.enum()).cast(pl.String), cs.duration().dt.to_string("iso")
    )


def _write_excel(frame: pl.DataFrame, file: BinaryIO) -> None:
    if frame.height > _EXCEL_MAX_ROWS or frame.width > _EXCEL_MAX_COLUMNS:
        raise LimitError(
            f"An Excel sheet holds {_EXCEL_MAX_ROWS:,} rows of {_EXCEL_MAX_COLUMNS:,} columns, "
            f"but the result has {frame.height:,} of {frame.width:,}.",
            hint=_OTHER_FORMAT_HINT,
        )
    frame = pl.DataFrame([_convert_for_excel(column) for column in _convert_to_cell_types(frame)])
    with xlsxwriter.Workbook(file, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        # By default, xlsxwriter converts strings that look like formulas or URLs.
        sheet.add_write_handler(str, lambda sheet, *cell: sheet.write_string(*cell))
        for index, (name, dtype) in enumerate(frame.schema.items()):
            number_format = _EXCEL_FORMATS.get(dtype.base_type(), "General")
            if dtype.is_integer():  # "General" displays 12 digits in scientific notation
                number_format = "0"
            width = min(max(len(name), len(number_format), 14) + 2, 40)
            sheet.set_column(
                index, index, width, workbook.add_format({"num_format": number_format})
            )
        sheet.freeze_panes(1, 0)
        sheet.write_row(0, 0, frame.columns, workbook.add_format({"bold": True}))
        for index, row in enumerate(frame.iter_rows(), 1):
            sheet.write_row(index, 0, row)


def _convert_for_excel(column: pl.Series) -> pl.Series:
    """Convert `column` to values that Excel stores faithfully, or raise `LimitError`."""
    dtype = column.dtype
    if len(column.name) > _EXCEL_MAX_TEXT_LENGTH:
        raise LimitError(
            f"The column name {format_value(column.name)} is too long for an Excel cell.",
            hint=_OTHER_FORMAT_HINT,
        )
    if dtype.is_integer() or dtype.is_decimal():
        text = column.cast(pl.String)
        digits = text.str.replace(r"(\.\d*?)0+$", "$1").str.strip_chars_start("-0.")
        return text if (digits.str.count_matches(r"\d") > _EXCEL_MAX_DIGITS).any() else column
    if dtype.is_float():
        _check_excel_cells(column, column.is_infinite(), "an infinite number")
        return column.fill_nan(None)
    if dtype == pl.String:
        # Excel counts UTF-16 code units.
        lengths = column.str.len_chars() + column.str.count_matches(r"[\u{10000}-\u{10FFFF}]")
        description = f"text longer than {_EXCEL_MAX_TEXT_LENGTH:,} characters"
        _check_excel_cells(column, lengths > _EXCEL_MAX_TEXT_LENGTH, description)
    if dtype == pl.Datetime:
        column = column.dt.replace_time_zone(None)
    if dtype in (pl.Date, pl.Datetime):
        is_outside = ~column.cast(pl.Date).is_between(*_EXCEL_DATE_RANGE)
        description = "a date outside {} to {}".format(*_EXCEL_DATE_RANGE)
        _check_excel_cells(column, is_outside, description)
    return column


def _check_excel_cells(column: pl.Series, is_invalid: pl.Series, description: str) -> None:
    if is_invalid.any():
        index = is_invalid.arg_true()[0]
        raise LimitError(
            f"An Excel cell cannot hold {description}.",
            f"Output row {index + 1:,} of {format_value(column.name)} is "
            f"{format_value(column.slice(index, 1).cast(pl.String)[0])}.",
            column=column.name,
            hint=_OTHER_FORMAT_HINT,
        )
