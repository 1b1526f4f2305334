"""Headers, preambles and wide layouts that publishers use. The values are invented."""

import io
from datetime import date

import polars as pl
import pytest
from file_builders import WRITERS, build_workbook, read_content

import upweight as uw
from upweight.readers import ReaderOptions, read_table

DATED_ROWS = "2024-01-02,1.5,1.4\n2024-01-03,1.6,1.5\n2024-01-04,1.7,1.6\n"
PREAMBLE = (
    '"Title","WIDGET INDEX"\n"CDID","ABCD"\n"Unit","Index"\n"Release date","25-03-2026"\n'
    '"Next release","22 April 2026"\n"Notes",\n'
)


def test_header_may_be_numeric_or_absent():
    assert read_content("date,101,102\n2024-01-01,1,2\n").columns == ["date", "101", "102"]
    assert read_content("2024-01-01,1\n2024-01-02,2\n").shape == (2, 2)
    assert read_content(",t,y\n0,5,1\n1,6,2\n").columns == ["t", "y"]
    assert read_content("a,b\nt,y\n1,2\n", header_row=2).columns == ["t", "y"]


def test_comment_is_not_header():
    assert read_content("# rain, in mm\nd,y\n2024-01-01,1\n2024-01-02,2\n").columns == ["d", "y"]


def test_sparse_leading_rows_are_kept():
    rows = [f"2024-01-{day:02},{'1,2,3' if day > 5 else ',,'}" for day in range(1, 29)]
    assert read_content("\n".join(["date,a,b,c", *rows])).height == 28
    rows = ["p,1,,,,", "q,,,,,", *["r,1,2,3,4,5"] * 6]
    assert read_content("\n".join(["name,a,b,c,d,e", *rows])).height == 8


def test_key_value_preamble_is_skipped():
    months = [f"{year} {month}" for year in range(2015, 2025) for month in ("JAN", "FEB", "MAR")]
    actual = read_content(PREAMBLE + "".join(f'"{month}","100.5"\n' for month in months))
    assert actual.height == 30
    assert actual["WIDGET INDEX"].to_list() == [100.5] * 30


@pytest.mark.parametrize("header", ["", "\nDate,Rain\n"])
def test_key_value_preamble_with_numbers_is_skipped(header):
    rows = "".join(f"2024-01-{day},2.5\n" for day in range(10, 20))
    actual = read_content(f"Station,Leuchars\nLatitude,56.4\nElevation,10\n{header}{rows}")
    assert actual.to_series(1).to_list() == [2.5] * 10


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Price,Close,Open\nTicker,ABC,ABC\nDate,,\n", ["Date", "Close", "Open"]),
        ("Price,Close,Close\nTicker,A,B\nDate,,\n", ["Date", "Close (A)", "Close (B)"]),
        (",North,South\nDate,Sales,Sales\n", ["Date", "Sales (North)", "Sales (South)"]),
        ("Date,Sales,\n,North,South\n", ["Date", "North", "South"]),
    ],
)
def test_multi_row_header(header, expected):
    actual = read_content(header + DATED_ROWS)
    assert (actual.columns, actual.height) == (expected, 3)


def test_merged_header_cells_qualify_repeated_names():
    text = "Date,Sales,,Cost,\n,N,S,N,S\n" + DATED_ROWS.replace("\n", ",1,2\n")
    assert read_content(text).columns == ["Date", "N (Sales)", "S (Sales)", "N (Cost)", "S (Cost)"]


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(
    ("names", "times"),
    [
        (["2019", "2020", "2021"], [2019, 2020, 2021]),
        (["2021 [YR2021]", "2020 [YR2020]", "2019 [YR2019]"], [2021, 2020, 2019]),
        (
            ["1/30/20", "1/31/20", "2/1/20"],
            [date(2020, 1, 30), date(2020, 1, 31), date(2020, 2, 1)],
        ),
        (["2024-W01", "2024-W02", "2024-W03"], [date(2024, 1, day) for day in (1, 8, 15)]),
        (["Week 1", "Week 2", "Week 3"], [1, 2, 3]),
    ],
)
def test_time_header_is_unpivoted(names, times, file_format):
    rows = [["A", 1.5, 2.5, 3.5], ["B", 4.5, None, 6.5], ["C", 7.5, 8.5, 9.5]]
    actual = read_content(
        WRITERS[file_format](pl.DataFrame(rows, ["Country", *names], orient="row"))
    )

    assert actual.columns == ["Country", "time", "value"]
    assert actual.rows() == [(row[0], times[i], row[i + 1]) for i in range(3) for row in rows]


def test_excel_header_of_date_cells_is_unpivoted():
    days = [date(2024, 1, day) for day in (1, 2, 3)]
    workbook = build_workbook(
        {"A": [["Sales"], ["Store", *days, "Total"], ["A", 1, 2, 3, 6]] + [["B", 1, 1, 1, 3]] * 3}
    )
    actual = read_content(workbook).filter(Store="A")
    assert actual.rows() == [("A", days[0], 1), ("A", days[1], 2), ("A", days[2], 3)]


def test_unpivoted_file_has_default_time_and_target():
    text = '"Data Source","Indicators",\n\n"Name","Code","2019","2020","2021",\n'
    text += '"A","a","","","3",\n"B","b","","","",\n' + '"C","c","1","2","3",\n' * 4
    result = read_table(io.StringIO(text), ReaderOptions(time=""))
    assert (result.time, result.default_target, result.frame.height) == ("time", "value", 18)


def test_requested_time_unpivots_single_column():
    assert read_content("Country,2024\nA,1.5\nB,2\n", time="time").row(0) == ("A", 2024, 1.5)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Country,2019,2020,2021\nA,1,2,3\nB,4,5,6\n", {"unpivot": False}),
        ("date,2001,2002,2003\n2024-01-01,1,2,3\n2024-01-02,4,5,6\n", {}),
        ("t,2001,2002,2003\n1,1,2,3\n2,4,5,6\n", {}),
        ("step,2001,2002,2003\n1,1,2,3\n2,4,5,6\n", {"time": "step"}),
        ("name,w1,w2,w3\nA,1,2,3\nB,4,5,6\n", {}),
        ("name,born,wed,died\nA,1901,1930,1980\nB,4,5,6\n", {}),
    ],
)
def test_long_table_is_not_unpivoted(text, options):
    actual = read_content(text, **options)
    assert (actual.columns, actual.height) == (text.partition("\n")[0].split(","), 2)


def test_unpivot_error_shows_original_cell():
    with pytest.raises(uw.FileError, match="row 3, column '2020': 'lots'"):
        read_content("Country,2019,2020,2021\nA,1,2,3\nB,4,lots,6\nC,7,8,9\n")


def test_tab_separated_rows_with_commas_in_key():
    text = "name\ty\n" + "".join(f"Smith, J, {row}\t{row}\n" for row in range(20))
    assert read_content(text).row(3) == ("Smith, J, 3", 3)


def test_compound_key_is_split_and_status_flags_are_removed():
    text = "freq,unit,geo\\TIME_PERIOD\t2019 \t2020 \t2021 \n"
    text += "A,PC,AT\t1.5 \t: \t2.5 p\nA,PC,BE\t: c\t3.0 be\t4.5 p\n"
    actual = read_content(text)

    assert actual.columns == ["freq", "unit", "geo", "time", "value"]
    assert actual["value"].to_list() == [1.5, None, None, 3.0, 2.5, 4.5]


@pytest.mark.parametrize(
    ("granularity", "row_count", "first_row"),
    [
        (None, 480, (date(1980, 1, 1), 3)),
        ("quarter", 160, (date(1980, 1, 1), 2)),
        ("year", 40, (1980, 1)),
    ],
)
def test_mixed_periods_keep_one_granularity(granularity, row_count, first_row):
    years = range(1980, 2020)
    rows = [f"{year},1" for year in years]
    rows += [f"{year} Q{quarter},2" for year in years for quarter in range(1, 5)]
    rows += [f"{date(year, month, 1):%Y %b},3".upper() for year in years for month in range(1, 13)]
    actual = read_content(PREAMBLE + "\n".join(rows), granularity=granularity)
    assert (actual.height, actual.row(0)) == (row_count, first_row)


def test_mixed_periods_are_reported(capsys):
    uw.read(io.StringIO("Period,y\n2020-Q3,1\n2020-Q4,2\n2020,3\n2021-Q1,4\n"), time="Period")
    assert "kept the quarterly rows, and not 1 yearly row" in capsys.readouterr().err


def test_headerless_rows_of_years_are_not_a_time_header():
    assert read_content("1990,2001,2002\n1991,3005,1500\n1992,1,2\n").shape == (3, 3)


def test_title_row_does_not_name_unnamed_column():
    assert read_content("Source,ONS\n,a,b\nx,1,2\ny,1,2\nz,1,2\n").columns == ["column_1", "a", "b"]


def test_mixed_periods_beside_dates_lose_no_row():
    text = "season,d\n2020,2020-01-01\n2020 Q1,2020-01-02\n2020 Q2,2020-01-03\n"
    with pytest.raises(uw.FileError, match="column 'season': '2020' is not a date"):
        read_content(text)


@pytest.mark.parametrize(
    ("names", "second_time"),
    [
        ("Jan,Feb,Mar,Apr,May,Jun,Jul,Aug,Sep,Oct,Nov,Dec", date(2020, 2, 1)),
        ("Q1,Q2,Q3,Q4", date(2020, 4, 1)),
    ],
)
@pytest.mark.parametrize("key", ["", "Station,"])
def test_row_per_year_is_unpivoted_without_its_summary(names, second_time, key, tmp_path):
    count = names.count(",") + 1
    values = [[100.5 * row + k for k in range(count)] for row in range(3)]
    rows = [
        f"{key and 'a,'}{2020 + k},{','.join(map(str, each))},9.5" for k, each in enumerate(values)
    ]
    (path := tmp_path / "years.csv").write_text("\n".join([f"{key}Year,{names},Annual", *rows]))
    frame = uw.read(path, quiet=True).sort("time")
    assert frame.columns == [*["Station"] * bool(key), "time", "value"]
    assert frame["value"].to_list() == [value for each in values for value in each]
    assert frame["time"][1] == second_time
