"""Extract a table's named columns, without its empty rows, row numbers and footer."""

import polars as pl

from upweight.base.errors import format_count
from upweight.data.frames import make_unique_name
from upweight.readers.cells import PADDING_CHARACTERS, TOTAL_LABEL, classify_cell
from upweight.readers.header_detection import TableLayout
from upweight.readers.options import ReaderOptions
from upweight.readers.read_log import ReadLog

_MAX_FOOTER_ROW_COUNT = 40


def extract_columns(
    body: pl.DataFrame, layout: TableLayout, options: ReaderOptions, log: ReadLog
) -> dict[int, pl.Series]:
    """Return the named columns by index, and set `log.row_numbers`.

    `body` holds the file's rows from `layout.data_start` on.
    """
    is_kept = _find_non_empty_rows(body)
    body = body if is_kept.all() else body.filter(is_kept)
    body = body.head(body.height - _count_footer_rows(body, layout, options, log))
    log.row_numbers = (is_kept.arg_true() + layout.data_start + 1).head(body.height)
    check_has_rows(body, log)
    names, columns = layout.names, {}
    for index, column in enumerate(body):
        if index < len(names) and names[index]:
            columns[index] = column.alias(names[index])
        elif (is_filled := _find_filled_cells(column)).any():
            name = f"column_{index + 1}"
            if names and index >= len(names):
                log.raise_cell_error(
                    column.alias(name),
                    is_filled,
                    f"lies beyond the header's {format_count(len(names), 'column')}",
                    hint="Quote values that contain the separator, or name every column.",
                )
            if names and index == 0 and _is_row_index(column) and options.time != name:
                log.add_note("dropped the unnamed column of row numbers")
            else:
                columns[index] = column.alias(make_unique_name(name, names))
    return columns


def check_has_rows(frame: pl.DataFrame, log: ReadLog) -> None:
    """Raise a `FileError` if `frame` is empty."""
    if frame.is_empty():
        log.raise_file_error(
            "the table has no rows.", hint="Check the export or filter that produced it."
        )


def _find_non_empty_rows(body: pl.DataFrame) -> pl.Series:
    # Comparing the first column decides most rows. Padding sorts before "-", or starts with ";"
    # or a no-break space.
    first = body.to_series()
    is_kept = first.is_not_null()
    if first.dtype == pl.String:
        is_kept &= first >= "-"
        if (is_after_digits := first >= ";").any():
            is_kept &= ~is_after_digits | ((first >= "<") & (first < "\x80"))
    if is_kept.all():
        return is_kept
    undecided = (~is_kept).arg_true()
    has_cells = pl.select(pl.any_horizontal(map(_find_filled_cells, body[undecided])))
    return is_kept.scatter(undecided, has_cells.to_series())


def _find_filled_cells(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column.is_not_null()
    return (column.str.strip_chars(PADDING_CHARACTERS) != "").fill_null(False)


def _is_row_index(column: pl.Series) -> bool:
    numbers = column.cast(pl.Int64, strict=False)
    return numbers[0] in (0, 1) and bool((numbers.diff() > 0).fill_null(False)[1:].all())


def _count_footer_rows(
    body: pl.DataFrame, layout: TableLayout, options: ReaderOptions, log: ReadLog
) -> int:
    """Count the trailing rows that hold totals or notes."""
    key_columns = layout.value_columns if layout.date_column is None else [layout.date_column]
    key_columns = [column for column in key_columns if column < body.width]
    footer_row_count = 0
    for values in reversed(body.tail(_MAX_FOOTER_ROW_COUNT).rows()):
        row = ["" if value is None else str(value) for value in values]
        kinds = [classify_cell(cell, options) for cell in row]
        filled_kinds = [kind for kind in kinds if kind]
        is_note = set(filled_kinds) == {"text"} and 2 * len(filled_kinds) <= len(row)
        is_total = any(
            TOTAL_LABEL.match(cell) and (layout.date_column is not None or column in key_columns)
            for column, cell in enumerate(row)
        )
        has_keys = all(kinds[column] in ("date", "number") for column in key_columns)
        if has_keys or not (is_note or is_total):
            break
        footer_row_count += 1
    if footer_row_count:
        log.add_note(
            f"dropped {format_count(footer_row_count, 'row')} of totals or notes at the end"
        )
    return footer_row_count
