"""Read one sheet of an Excel workbook."""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from typing import Any

import fastexcel
import polars as pl

from upweight.base.errors import Arg, format_list, format_value, suggest_closest_match
from upweight.readers.header_detection import HEAD_ROW_COUNT, detect_layout
from upweight.readers.options import ReaderOptions, match_column_name
from upweight.readers.read_log import ReadLog
from upweight.readers.source import Source
from upweight.readers.table_body import extract_columns
from upweight.readers.type_inference import clean_cells

_ERROR_CELL = re.compile(rb'(\bt="e"[^<>]*(?<!/)>\s*(?:<f[^<>]*>(?:[^<]*</f>)?\s*)?<v>)#[^<]*')
_XLSX_1904_FLAG = re.compile(rb'date1904="(1|true)"')
_XLS_DATE_MODE_RECORD = re.compile(rb"\x22\x00\x02\x00([\x00\x01])\x00")
_MAX_WORKBOOK_XML_BYTES = 1 << 20
_MAX_REWRITE_BYTES = 2 * 10**9
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_MIDNIGHT = " 00:00:00"


def read_excel(source: Source, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    """Return the table of one sheet. Numeric and date columns are typed, and others are text."""
    data = source.read_bytes()
    try:
        try:
            return _read_workbook(data, options, log)
        except fastexcel.CalamineError:
            return _read_workbook(_replace_error_values(data), options, log)
    except fastexcel.FastExcelError as error:
        log.raise_file_error(
            f"it is not a readable Excel workbook ({str(error).splitlines()[0]}).",
            hint="If it is truncated or has a password, save it again. If it is a zip, extract it.",
        )


def _read_workbook(data: bytes, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    workbook = fastexcel.read_excel(data)
    sheet_name, grid = _select_sheet(workbook, options.sheet, log)
    is_1904 = _uses_1904_date_system(data)
    log.detected_options["date_system"] = "1904" if is_1904 else "1900"
    head = grid.head(HEAD_ROW_COUNT + (options.header_row or 0)).fill_null("")
    layout = detect_layout(head.select(pl.all().str.strip_suffix(_MIDNIGHT)).rows(), options, log)
    columns = extract_columns(grid.slice(layout.data_start), layout, options, log)
    row_range = {"skip_rows": layout.data_start, "n_rows": log.row_numbers[-1] - layout.data_start}
    row_indices = log.row_numbers - (layout.data_start + 1)
    # The float load also parses text cells. The Boolean load is null for text and dates.
    floats, booleans = (
        pl.DataFrame(_load_sheet(workbook, sheet_name, dtypes=dtype, **row_range))[row_indices]
        for dtype in ("float", "boolean")
    )
    text_columns = {match_column_name(name, layout.names) for name in options.text}
    typed = []
    for index, text in columns.items():
        is_number = booleans.to_series(index).is_not_null() & ~text.is_in(["true", "false"])
        numbers = floats.to_series(index).set(~is_number.fill_null(False), None).alias(text.name)
        if numbers.count():
            typed.append(_restore_numbers(text, numbers, text.name in text_columns, options))
        else:
            typed.append(_restore_times(text, is_1904))
    return pl.DataFrame(typed)


def _load_sheet(workbook: fastexcel.ExcelReader, name: str, **options: Any) -> fastexcel.ExcelSheet:
    sheet: fastexcel.ExcelSheet = workbook.load_sheet(
        name, header_row=None, schema_sample_rows=None, **options
    )
    return sheet


def _select_sheet(
    workbook: fastexcel.ExcelReader, requested: str | int | None, log: ReadLog
) -> tuple[str, pl.DataFrame]:
    """Load, as text, the requested sheet or else the visible sheet with the most numbers."""
    names = workbook.sheet_names
    name = None if requested is None else match_column_name(str(requested), names)
    sheets = {
        candidate: _load_sheet(workbook, candidate, dtypes="string", skip_rows=0)
        for candidate in ([name] if name in names else names)
    }
    candidates = [key for key, sheet in sheets.items() if sheet.visible == "visible" or key == name]
    visible_count = len(candidates)
    if name is not None and name not in names:
        by_number = {str(number): key for number, key in enumerate(candidates, 1)}
        if name not in by_number:
            log.raise_file_error(
                f"there is no sheet {format_value(requested)}.",
                suggest_closest_match(requested, names),
                hint=f"The visible sheets are {format_list(candidates, max_count=30)}.",
            )
        candidates = [by_number[name]]
    if not candidates:
        log.raise_file_error("it has no visible sheet.", hint=t"Name one with {Arg('sheet')}.")
    grids = {key: pl.DataFrame(sheets[key]) for key in candidates}
    number_counts = {
        key: sum(column.cast(pl.Float64, strict=False).count() for column in grid)
        for key, grid in grids.items()
    }
    selected = max(candidates, key=lambda key: (number_counts[key], grids[key].height))
    similar = [key for key in candidates if 2 * number_counts[key] > number_counts[selected]]
    if len(similar) > 1:
        log.raise_file_error(
            f"the sheets {format_list(similar)} each hold a table.",
            hint=t"Choose one, as with {Arg('sheet', selected)}.",
        )
    total = f" of {visible_count}" if len(candidates) > 1 else ""
    hidden = f" ({len(names) - visible_count} hidden)" * (
        name is None and len(names) > visible_count
    )
    log.add_note(f"sheet {format_value(selected)}{total}{hidden}")
    return selected, grids[selected]


def _restore_numbers(
    text: pl.Series, numbers: pl.Series, keep_text: bool, options: ReaderOptions
) -> pl.Series:
    """Use the stored `numbers`, which are null for other cells: their text is rounded."""
    other_text, other_values = clean_cells(text.set(numbers.is_not_null(), None), options)
    is_label = (
        keep_text or match_column_name(text.name, options.label_columns) in options.label_columns
    )
    if not (other_text if is_label else other_values).count():
        is_integral = (numbers % 1 == 0).all() and (numbers.abs() < 2**53).all()
        return numbers.cast(pl.Int64 if is_integral else pl.Float64)
    is_rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    text = numbers.cast(pl.String).zip_with(is_rounded, text)
    if not is_label and (options.decimal == "," or other_values.str.contains(r"\d,\d").any()):
        # Beside decimal commas in text cells, the number 1.234 would parse as 1234.
        is_ambiguous = numbers.is_not_null() & text.str.contains(r"\.\d{3}$")
        text = (text + "0").zip_with(is_ambiguous, text)
    return text


def _restore_times(text: pl.Series, is_1904: bool) -> pl.Series:
    """Convert date cells, which load as ISO datetimes, to dates, datetimes or times of day."""
    # A time of day is stored as a datetime on day 0, and 24:00 as midnight of day 1.
    day_0, day_1 = ("1904-01-01", "1904-01-02") if is_1904 else ("1899-12-3", "1900-01-01")
    is_day_0, is_hour_24 = text.str.starts_with(day_0), text == day_1 + _MIDNIGHT
    if is_day_0.any() and (is_day_0 | is_hour_24).all():
        return text.str.slice(11).set(is_hour_24.fill_null(False), "24:00:00")
    if not text.head(HEAD_ROW_COUNT).str.contains(r"^\d{4}-\d\d-\d\d \d").any():
        return text
    times = text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    is_midnight = text.filter(times.is_not_null()).str.ends_with(_MIDNIGHT).all()
    if times.count() < text.count():
        return text.str.strip_suffix(_MIDNIGHT) if is_midnight else text
    return times.dt.date() if is_midnight else times


def _uses_1904_date_system(data: bytes) -> bool:
    """Read the flag that fastexcel applies to date cells, but does not expose."""
    if not data.startswith(b"PK"):
        record = _XLS_DATE_MODE_RECORD.search(data)
        return record is not None and record[1] == b"\x01"
    with (
        suppress(KeyError, *_ZIP_ERRORS),
        zipfile.ZipFile(io.BytesIO(data)) as archive,
        archive.open("xl/workbook.xml") as file,
    ):
        return bool(_XLSX_1904_FLAG.search(file.read(_MAX_WORKBOOK_XML_BYTES)))
    return False


def _replace_error_values(data: bytes) -> bytes:
    """Rewrite every error value as #N/A: fastexcel rejects a sheet with a newer one (#SPILL!)."""
    output = io.BytesIO()
    with suppress(*_ZIP_ERRORS), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) <= _MAX_REWRITE_BYTES:
            with zipfile.ZipFile(output, "w") as rewritten:
                for name in dict.fromkeys(archive.namelist()):
                    rewritten.writestr(name, _ERROR_CELL.sub(rb"\1#N/A", archive.read(name)))
            return output.getvalue()
    return data
