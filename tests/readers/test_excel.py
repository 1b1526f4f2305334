from datetime import date, datetime, time

import pytest
from file_builders import build_workbook, build_workbook_with_error, read_content

import upweight as uw


def test_excel_keeps_full_precision_and_qualifies_repeated_names():
    rows = [[date(2024, month, 1), 1e-12 * month, 1 / 3] for month in range(1, 9)]
    rows[4][2] = "-"
    header = [[None, "Cars", "Cars"], ["Kind", "Raw", "Trend"]]
    actual = read_content(build_workbook({"A": [*header, *rows]}))

    assert actual.columns == ["column_1", "Cars", "Cars (Trend)"]
    assert actual.row(0) == (date(2024, 1, 1), 1e-12, 1 / 3)


def test_excel_requires_sheet_for_several_tables():
    workbook = build_workbook({"2023": [["x"], [1], [2]], "2024": [["x"], [3], [4]]})
    with pytest.raises(uw.FileError, match="sheet='2023'"):
        read_content(workbook)

    assert read_content(workbook, sheet="2024")["x"][0] == 3
    assert read_content(workbook, sheet=2)["x"][0] == 3


@pytest.mark.parametrize("order", [("data", "lookup"), ("lookup", "data")])
def test_excel_reads_hidden_sheet_only_by_name(order):
    tables = {
        "data": [["t", "y"], [1, 5], [2, 6]],
        "lookup": [["t", "y"], *[[row, 0] for row in range(200)]],
    }
    workbook = build_workbook({name: tables[name] for name in order}, hidden=["lookup"])

    assert read_content(workbook)["y"].to_list() == [5, 6]
    assert read_content(workbook, sheet=1)["y"].to_list() == [5, 6]
    assert read_content(workbook, sheet="lookup").height == 200


@pytest.mark.parametrize(
    "error_value",
    ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#REF!", "#VALUE!", "#SPILL!", "#GETTING_DATA"],
)
def test_excel_error_value_is_missing(error_value):
    assert read_content(build_workbook_with_error(error_value))["y"].to_list() == [1.5, None, 3.5]


@pytest.mark.parametrize(("is_1904", "serial"), [(False, 45356), (True, 43894)])
def test_excel_date_system_applies_to_times_and_serials(is_1904, serial):
    rows = [["Date", "Time", "Serial date"], [date(2024, 3, 5), time(18, 30), serial]]
    workbook = build_workbook({"A": rows}, date_1904=is_1904)

    assert read_content(workbook, time="Date")["Date"][0] == datetime(2024, 3, 5, 18, 30)
    actual = read_content(workbook, time="Serial date", drop="Time")
    assert actual["Serial date"][0] == date(2024, 3, 5)


def test_excel_date_cells_ignore_date_format():
    workbook = build_workbook({"A": [["t", "y"], [date(2024, 3, 5), 1]]})
    assert read_content(workbook, time="t", dates="%d/%m/%Y")["t"][0] == date(2024, 3, 5)


def test_excel_numeric_cell_ignores_decimal_mark_of_text_cells():
    workbook = build_workbook({"A": [["x", "y"], [1.234, "1,5"], ["n/a", "2,5"]]})
    assert read_content(workbook).row(0) == (1.234, 1.5)
    with pytest.raises(uw.FileError, match="not a number like the others"):
        read_content(build_workbook({"A": [["x"], [1.234], ["1,5"], ["2,5"]]}))
