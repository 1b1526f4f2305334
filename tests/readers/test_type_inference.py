import io
from datetime import date, timedelta

import pytest
from file_builders import read_column, read_content

import upweight as uw


def test_date_order_is_never_guessed():
    cells = ["01/01/2024", "01/02/2024", "01/03/2024"]
    with pytest.raises(uw.FileError, match=r"(?s)row 3.*1 February 2024 or 2 Jan.*dates='day-f"):
        read_column(cells)

    assert read_column(cells, dates="day-first")[1] == date(2024, 2, 1)
    assert read_column(cells, dates="month-first")[1] == date(2024, 1, 2)
    assert read_column(cells * 2000 + ["01/13/2024"])[1] == date(2024, 1, 2)
    with pytest.raises(uw.FileError, match="'01/13/2024' is not a day-first date"):
        read_column([*cells, "01/13/2024"], dates="day-first")
    with pytest.raises(uw.FileError, match="row 3"):
        read_column(["13/01/2024", "01/14/2024", "15/01/2024"])


def test_decimal_mark_is_never_guessed():
    for cells in (["1,234", "12"], ["1.234", "12"]):
        with pytest.raises(uw.FileError, match=r"(?s)row 2, column 'x'.*decimal="):
            read_column(cells, "\t")

    assert read_column(["1,234"], "\t", decimal=".")[0] == 1234
    assert read_column(["1,234"], "\t", decimal=",")[0] == 1.234
    assert read_column(["1,234", "0,5"], "\t")[0] == 1.234
    assert read_column(["1,234", "1,234,567"], "\t")[0] == 1234
    assert read_column(["1.234"], ",")[0] == 1.234
    assert read_content("x;y\n1.234;0,5\n").row(0) == (1234, 0.5)


def test_last_row_affects_dtype():
    integers = [str(number) for number in range(20_000)]

    assert read_column([*integers, "007"])[-1] == "007"
    assert read_column([*integers, "0.5"])[-1] == 0.5
    assert read_column([*integers, "n/a"])[-1] is None
    with pytest.raises(uw.FileError, match="row 20,002, column 'x': 'lots'"):
        read_column([*integers, "lots"])


@pytest.mark.parametrize(
    "cells", [["2010-11", "2011-12", "2012-13"], ["9" * 19, "1"], ["1" * 22, "2"]]
)
def test_identifiers_stay_text(cells):
    assert read_column(cells).to_list() == cells


def test_missing_text_and_drop_options():
    assert read_column(["-200", "-200,0", "3,5"], missing=-200).to_list() == [None, None, 3.5]
    assert read_column(["1", "2", "lots"], missing="lots").to_list() == [1, 2, None]
    assert read_column(["1", "2", "A3"], text="X").to_list() == ["1", "2", "A3"]
    assert read_content("x,y\n1,2\n", drop="y").columns == ["x"]


def test_booleans_ignore_case():
    assert read_column(["TRUE", "false", ""]).to_list() == [True, False, None]


@pytest.mark.parametrize("marker", ["#SPILL!", "#CALC!", "#GETTING_DATA", "#WERT!", ":"])
def test_default_markers_are_missing_among_numbers(marker):
    assert read_column(["1", marker, "3"]).to_list() == [1, None, 3]


def test_no_break_spaces_equal_spaces():
    cells = ["New York", "New\xa0York", "New\u202fYork", "no\xa0data"]
    assert read_column(cells, missing="no data").to_list() == ["New York"] * 3 + [None]
    assert read_column(["no data", "1"], missing="no\xa0data").to_list() == [None, 1]
    assert read_column(["5\xa0Mar\xa02024"], time="x", dates="%d %b %Y")[0] == date(2024, 3, 5)
    assert read_content("t,y\n1,2\n\xa0,\xa0\n3,4\n").height == 2


@pytest.mark.parametrize("span", [(1949, 1960), (1955, 2024), (1925, 2020), (2025, 2055)])
@pytest.mark.parametrize("date_format", ["%d-%b-%y", "%m/%d/%y"])
def test_two_digit_years_stay_in_order(span, date_format):
    expected = [date(year, month, 28) for year in range(span[0], span[1] + 1) for month in (2, 8)]
    assert read_column([f"{day:{date_format}}" for day in expected]).to_list() == expected


def test_leading_two_digit_year_is_not_parsed_as_day():
    expected = [date(2024, 1, 1) + timedelta(offset) for offset in range(90)]
    year_first = [f"{day:%y/%m/%d}" for day in expected]
    with pytest.raises(uw.FileError, match="year-first"):
        read_column(year_first)
    assert read_column(year_first, dates="year-first").to_list() == expected
    assert read_column([f"{day:%d/%m/%y}" for day in expected]).to_list() == expected


def test_plain_number_among_percentages_is_rejected():
    assert read_column(["12%", "0", "5%"]).to_list() == [12, 0, 5]
    with pytest.raises(uw.FileError, match=r"'0\.5' is not a number like the others"):
        read_column(["12%", "0.5", "5%"])


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_summary_suggests_zone_for_times_with_offsets(zone, capsys):
    uw.read(io.BytesIO(b"d,y\n2024-01-13 00:00:00+01:00,1\n"), time="d", zone=zone)
    assert ("zone=" in capsys.readouterr().err) == (zone is None)
