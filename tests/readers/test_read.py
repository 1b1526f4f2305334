"""`uw.read` on whole files: formats, dialects, encodings and corrupt input."""

import gzip
import json
import random
from datetime import date

import polars as pl
import pytest
from file_builders import build_workbook, make_sales, read_column, read_content, write_parquet
from polars.testing import assert_frame_equal

import upweight as uw


def write_csv(
    frame, sep=",", end="\n", date_format="%Y-%m-%d", number=str, cell=str, above=(), below=()
):
    rows = [
        [f"{day:{date_format}}", store, city, "" if price is None else number(price), number(sales)]
        for day, store, city, price, sales in frame.rows()
    ]
    lines = [sep.join(map(cell, row)) for row in [frame.columns, *rows]]
    return end.join([*above, *lines, *below]) + end


def format_german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def format_accounting(value):
    return f"(${-value:,})" if value < 0 else f"${value:,}"


DIALECTS = {
    "plain": write_csv,
    "crlf": lambda f: write_csv(f, end="\r\n"),
    "cr": lambda f: write_csv(f, end="\r"),
    "blank lines": lambda f: write_csv(f, end="\n\n"),
    "no final newline": lambda f: write_csv(f).rstrip(),
    "tabs": lambda f: write_csv(f, sep="\t"),
    "pipes": lambda f: write_csv(f, sep="|"),
    "padded": lambda f: write_csv(f, cell=" {} ".format),
    "padded with tabs": lambda f: write_csv(f, sep=",\t"),
    "padded quotes": lambda f: write_csv(f, sep=", ", cell='"{}"'.format),
    "no-break spaces": lambda f: write_csv(f, cell=" {} ".format).replace(" ", "\xa0"),
    "german": lambda f: write_csv(f, sep=";", date_format="%d.%m.%Y", number=format_german),
    "french": lambda f: write_csv(f, ";", number=lambda x: format_german(x).replace(".", "\u202f")),
    "american": lambda f: write_csv(
        f, date_format="%m/%d/%y", number="{:,}".format, cell='"{}"'.format
    ),
    "accounting": lambda f: write_csv(f, "\t", number=format_accounting),
    "month names": lambda f: write_csv(f, sep=";", date_format="%a, %B %d, %Y"),
    "title": lambda f: write_csv(f, above=["Sales, by day", "Exported,2024-05-01", ""]),
    "declared separator": lambda f: write_csv(f, sep=";", above=["sep=;"]),
    "group names": lambda f: write_csv(f, above=["Where,,,How much,"]),
    "units": lambda f: write_csv(f).replace("sales\n", "sales\n,,,EUR,units\n"),
    "footer": lambda f: write_csv(f, below=["Total,,,12.5,99", "", "Source: the tills"]),
    "empty columns": lambda f: write_csv(f, end=",,\n", below=[",,,,"]),
    "bom": lambda f: write_csv(f).encode("utf-8-sig"),
    "utf-16": lambda f: write_csv(f, sep="\t").encode("utf-16"),
    "cp1252": lambda f: write_csv(f).encode("cp1252"),
    "gzip": lambda f: gzip.compress(write_csv(f).encode()),
    "json lines": lambda f: f.write_ndjson(),
    "json array": lambda f: f.write_json(),
    "parquet": write_parquet,
    "excel": lambda f: build_workbook(
        {"About": [["Notes"]], "Data": [["Title"], [], f.columns, *f.rows()]}
    ),
}


@pytest.mark.parametrize("row_count", [20, 300])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_returns_same_frame_for_every_dialect(tmp_path, dialect, row_count):
    expected = make_sales(row_count)
    content = DIALECTS[dialect](expected)
    (tmp_path / "sales").write_bytes(content.encode() if isinstance(content, str) else content)
    assert_frame_equal(read_content(content), expected)
    assert_frame_equal(uw.read(tmp_path / "sales", quiet=True), expected)


def test_read_prints_one_summary_line(tmp_path, capsys):
    path = tmp_path / "[1] shop.csv"
    text = write_csv(make_sales(20), ";", date_format="%d/%m/%Y", number=format_german)
    path.write_bytes(text.encode("cp1252"))
    uw.read(path)

    assert capsys.readouterr().err == (
        f"Read 20 rows and 5 columns from {path}: "
        "cp1252 text; semicolon-separated; day-first dates; decimal commas.\n"
    )


def test_read_keeps_parquet_dtypes_except_for_text_time():
    frame = pl.DataFrame({"t": ["31/01/2024"], "code": ["12"], "y": [-200.0]})
    actual = read_content(write_parquet(frame), time="T", missing=-200)
    assert actual.row(0) == (date(2024, 1, 31), "12", None)


@pytest.mark.parametrize("name", ["x^2", "xگ"])
def test_read_header_that_starts_with_zlib_magic_bytes(name):
    actual = read_content(f"{name},y\n" + "".join(f"{row**2},{row}\n" for row in range(3000)))
    assert (actual.columns, actual.height) == ([name, "y"], 3000)


def test_read_decodes_late_non_utf8_byte():
    assert read_content(b"x,y\n" + b"a,1\n" * 20_000 + b"\xe9,2\n")["x"][-1] == "é"


def test_read_decodes_bytes_that_cp1252_does_not_define(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"x,y\n\xe9\x81,1\n")
    assert uw.read(tmp_path / "a.csv", quiet=True)["x"][0] == "\xe9\x81"


def test_read_uses_requested_encoding():
    content = "город,y\nМосква,1\n".encode("cp1251")  # noqa: RUF001
    assert read_content(content, encoding="cp1251").row(0) == ("Москва", 1)
    with pytest.raises(uw.FileError, match="cannot be decoded as 'utf-8'"):
        read_content(content, encoding="utf-8")


def test_read_accepts_late_stray_quotes():
    assert read_column(["a"] * 20_000 + ['5" nail', '6" nail'])[-1] == '6" nail'


def test_read_treats_json_nan_as_missing():
    lines = [json.dumps({"y": value}) for value in (1.5, float("nan"))]
    assert read_content("\n".join(lines))["y"].to_list() == [1.5, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n", "has no rows"),
        (random.Random(0).randbytes(5000), "is binary"),
        (b"a,b,a\n1,2,3\n", "columns 1 and 3 are both named 'a'"),
        (b"a,b,c\n1,2,3\n4,5", "truncated in row 3, after '5' in column 'b'"),
        (b'a,b\n1,"x\n2,y\n', "row 2 opens a quote"),
        (b"a,b\n1,2\n3,1,234\n5,6\n", "row 3, column 'column_3': '234' lies beyond"),
        (b"Title\n\na,b\nabout 1,2\n3,4\n5,6\n7,8\n", "row 4, column 'a': 'about 1'"),
        (b"t,y\nsoon,1\n2024-01-02,2\n2024-01-03,3\n", "row 2, column 't': 'soon'"),
        (b"t,y\n1,1\nt,y\n3,3\n4,4\n5,5\n", "row 3, column 't': 't'"),
        (b"t,y\n2024-02-28,1\n2024-02-29,2\n2024-02-30,3\n", "row 4, column 't'"),
        (b"a,b\n$1,2\n$3,4\n\xe2\x82\xac5,6\n", "row 4, column 'a'"),
        (b'{"a": 1}\n{"a": ', "line 2 is not valid JSON"),
        (gzip.compress(write_csv(make_sales(50)).encode())[:-20], "gzip file is truncated"),
        (build_workbook({"A": [["x"], [1]]})[:-40], "not a readable Excel workbook"),
        (b"PAR1" + bytes(50), "Parquet file is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_error_names_file_and_position(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(uw.FileError, match=f"bad.*{message}"):
        uw.read(tmp_path / "bad")


def test_read_suggests_closest_path(tmp_path):
    (tmp_path / "sales.csv").touch()
    with pytest.raises(uw.FileError, match=r"Did you mean 'sales\.csv'"):
        uw.read(tmp_path / "sale.csv")


def test_read_reports_missing_column_with_file_name():
    with pytest.raises(uw.ColumnError, match="the stream: There is no column 'day'") as error:
        read_content("t,y\n1,2\n", time="day")
    assert error.value.column == "day"


def test_read_raises_only_upweight_errors_for_corrupt_files():
    rng = random.Random(1)
    writers = [writer for name, writer in DIALECTS.items() if name != "parquet"]
    for _ in range(80):
        content = rng.choice(writers)(make_sales(rng.choice([1, 8])))
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(rng.randint(1, 4)):
            index = rng.randrange(len(data))
            data[index : index + rng.randint(0, 9)] = rng.choices(b',;"\n-.:/ 09a\xff', k=2)
        try:
            assert read_content(bytes(data), time=rng.choice([None, "date"])).height
        except uw.UpweightError:
            continue
