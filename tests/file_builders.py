"""Build files in memory for the reader's tests."""

import io
import zipfile
from datetime import date, timedelta

import polars as pl
import xlsxwriter

import upweight as uw


def read_content(content, **options):
    data = content.encode() if isinstance(content, str) else content
    return uw.read(io.BytesIO(data), quiet=True, **options)


def read_column(cells, delimiter=";", **options):
    rows = "".join(f"{cell}{delimiter}1\n" for cell in cells)
    return read_content(f"x{delimiter}y\n{rows}", **options)["x"]


def build_workbook(sheets, hidden=(), **options):
    """Return an .xlsx file with the rows of `sheets`, a mapping from sheet name to rows."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(
        buffer, {"default_date_format": "yyyy-mm-dd hh:mm", **options}
    ) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            if name in hidden:
                sheet.hide()
            else:
                sheet.activate()
    return buffer.getvalue()


def build_workbook_with_error(error_value):
    """Return an .xlsx file whose column y holds 1.5, a formula with `error_value`, and 3.5."""
    source, output = io.BytesIO(), io.BytesIO()
    with xlsxwriter.Workbook(source) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([["t", "y"], [1, 1.5], [2], [3, 3.5]]):
            sheet.write_row(index, 0, row)
        sheet.write_formula(2, 1, "=1/0", None, "#NUM!")
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(output, "w") as rewritten:
        for name in archive.namelist():
            rewritten.writestr(name, archive.read(name).replace(b"#NUM!", error_value.encode()))
    return output.getvalue()


def write_parquet(frame):
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "excel": lambda frame: build_workbook({"data": [frame.columns, *frame.rows()]}),
    "json": pl.DataFrame.write_ndjson,
    "parquet": write_parquet,
}


def make_sales(row_count):
    indices = range(row_count)
    return pl.DataFrame(
        {
            "date": [date(2024, 1, 1) + timedelta(i) for i in indices],
            "store": [f"{i % 3:03}" for i in indices],
            "city": [("Zürich", "NA", "São Paulo")[i % 3] for i in indices],
            "price": [None if i % 7 == 3 else (i - 9) * 250.25 for i in indices],
            "sales": [900 + 37 * i for i in indices],
        }
    )
