import io
from datetime import UTC, date, datetime, time, timedelta

import polars as pl
import pytest
from file_builders import WRITERS, read_column, read_content

import upweight as uw
from upweight.readers import ReaderOptions, read_table


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024/3/5", date(2024, 3, 5)),
        ("5-Mar-24", date(2024, 3, 5)),
        ("05MAR2024", date(2024, 3, 5)),
        ("Sept. 3rd, 2024", date(2024, 9, 3)),
        ("2024-03", date(2024, 3, 1)),
        ("Mar-24", date(2024, 3, 1)),
        ("2024M03", date(2024, 3, 1)),
        ("2024 Q3", date(2024, 7, 1)),
        ("Q4 2023", date(2023, 10, 1)),
        ("2024-W02", date(2024, 1, 8)),
        ("20240305", date(2024, 3, 5)),
        ("202403", date(2024, 3, 1)),
        ("03.2024", date(2024, 3, 1)),
        ("2024", 2024),
        ("3/25/2024 12:05 AM", datetime(2024, 3, 25, 0, 5)),
        ("25.03.2024 18.30.15", datetime(2024, 3, 25, 18, 30, 15)),
        ("2024-03-25T01:02:03.000250Z", datetime(2024, 3, 25, 1, 2, 3, 250, UTC)),
        ("2024-03-25 24:00", datetime(2024, 3, 26)),
        ("2024-03-25T01:02:03.25Z", datetime(2024, 3, 25, 1, 2, 3, 250_000, UTC)),
        ("2024-03-25 01:00:00-03:30", datetime(2024, 3, 25, 4, 30, tzinfo=UTC)),
    ],
)
def test_time_format_is_inferred(cell, expected):
    assert read_column([cell], time="x").to_list() == [expected]


def test_month_and_day_are_not_parsed_as_month_and_year():
    with pytest.raises(uw.FileError, match="'Jan-01' is neither a date nor a number"):
        read_column(["Jan-01", "Jan-02", "Jan-03"], time="x")


WEEKS = [date.fromisocalendar(2020, 50, 1) + timedelta(weeks=index) for index in range(8)]
QUARTERS = [date(2020, 7, 1), date(2020, 10, 1), date(2021, 1, 1)]
MONTHS = [date(2020, 9, 1), date(2020, 10, 1), date(2020, 11, 1)]
DAYS = [date(2024, 2, 1), date(2024, 2, 29)]
TIME_CASES = {
    "packed days": ({"t": [20240201, 20240229]}, {}, DAYS),
    "packed floats": ({"t": [20240201.0, 20240229.0]}, {}, DAYS),
    "packed hours": ({"t": [2024020105]}, {}, [datetime(2024, 2, 1, 5)]),
    "packed minutes": ({"t": [202402010530]}, {}, [datetime(2024, 2, 1, 5, 30)]),
    "packed months": ({"t": [202009, 202010, 202011]}, {}, MONTHS),
    "packed quarters": ({"t": [20203, 20204, 20211]}, {}, QUARTERS),
    "packed weeks": ({"t": [int(f"{day:%G%V}") for day in WEEKS]}, {}, WEEKS),
    "named packed weeks": ({"week": [202101, 202102]}, {}, WEEKS[4:6]),
    "year dot month": ({"t": [2020.09, 2020.1, 2020.11]}, {}, MONTHS),
    "month dot year": ({"t": [9.202, 10.202, 11.202]}, {"dates": "%m.%Y"}, MONTHS),
    "format": ({"t": [20240201, 20240229]}, {"dates": "%Y%m%d"}, DAYS),
    "format with lost zero": ({"t": [1022024, 29022024]}, {"dates": "%d%m%Y"}, DAYS),
    "format of text": ({"t": ["1|2|2024", "29|2|2024"]}, {"dates": "%d|%m|%Y"}, DAYS),
    "format of weeks": ({"t": [202101, 202102]}, {"dates": "%G%V"}, WEEKS[4:6]),
    "unix": ({"t": [86_400]}, {"dates": "%s"}, [datetime(1970, 1, 2, tzinfo=UTC)]),
    "plain numbers": ({"t": [20240201, 20240229]}, {"dates": "number"}, [20240201, 20240229]),
    "decimal years": ({"t": [2020.0, 2020.25, 2020.5]}, {}, [2020.0, 2020.25, 2020.5]),
    "year and quarter": ({"Year": [2020, 2020, 2021], "Quarter": [3, 4, 1]}, {}, QUARTERS),
    "year and label": ({"Year": [2020, 2020, 2021], "P": ["Q3", "Q4", "Q1"]}, {}, QUARTERS),
    "year and month": ({"Year": [2020] * 3, "P": ["Sept", "October", "nov"]}, {}, MONTHS),
    "year and week": ({"Year": [2020, 2021], "Week": [53, 1]}, {}, WEEKS[3:5]),
    "year and epiweek": (
        {"Year": [2014, 2015], "Week": [53, 1]},
        {},
        [date(2014, 12, 28), date(2015, 1, 4)],
    ),
    "year and day": ({"Year": [2024, 2024], "DOY": [32, 60]}, {}, DAYS),
    "year, month and day": ({"Y": [2024, 2024], "M": [2, 2], "D": [1, 29]}, {}, DAYS),
}


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize("case", TIME_CASES)
def test_time_is_identical_in_every_file_format(case, file_format):
    columns, options, expected = TIME_CASES[case]
    content = WRITERS[file_format](pl.DataFrame(columns).with_columns(sales=1.5))
    name = "+".join(columns)
    assert read_content(content, time=name, **options)[name].to_list() == expected


@pytest.mark.parametrize(
    "cells", [[20240101, 20240102, 2024013], [202410, 202411, 202412, 202413, 202501]]
)
def test_invalid_packed_date_is_rejected(cells):
    with pytest.raises(uw.FileError, match=r"'20240?13' is not a"):
        read_column(cells, time="x")


def test_unlabelled_period_from_1_to_4_requires_granularity():
    text = "Year,Period,y\n2020,3,1\n2020,4,2\n2021,1,3\n"
    with pytest.raises(uw.FileError, match="could be a quarter or a month"):
        read_content(text, time="Year+Period")
    actual = read_content(text, time="Year+Period", granularity="quarter")
    assert actual["Year+Period"].to_list() == QUARTERS


def test_detected_granularity_applies_to_later_file():
    first = read_table(io.BytesIO(b"t,y\n202051,1\n202052,1\n"), ReaderOptions(time="t"))
    granularity = first.detected_options["granularity"]
    assert read_column([202101], time="x", granularity=granularity)[0] == WEEKS[4]


@pytest.mark.parametrize(
    ("date_format", "cell"),
    [
        ("%d/%m/%Y %H:%M:%S.%f", "01/02/2024 10:00:00.500000"),
        ("%d/%m/%Y %H:%M:%S.%f", "1/2/2024 10:00:00.5"),
        ("%d/%m/%Y %H:%M:%S.%f", "01/02/2024 10:00:00.05"),
        ("%d.%m.%y %Hh", "01.02.69 7h"),
        ("%m/%d/%Y %I:%M %p", "2/1/2024 12:05 AM"),
        ("%Y %j %H", "2024 60 23"),
        ("%Y-%m-%dT%H:%M%z", "2024-02-01T10:00+0530"),
    ],
)
def test_date_format_matches_strptime(date_format, cell):
    actual = read_column([cell], time="x", dates=date_format)[0]
    assert actual == datetime.strptime(cell, date_format)


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%Y%Y", "%q"])
def test_date_format_mismatch_shows_cell(date_format):
    with pytest.raises(uw.FileError, match="row 2, column 'x': '01/02/24' does not match"):
        read_column(["01/02/24"], time="x", dates=date_format)


@pytest.mark.parametrize(
    ("name", "zone", "expected_utc_hour"),
    [
        ("UTC", "Europe/Berlin", 10),
        ("CET", None, 9),
        ("EST", "Europe/Berlin", 15),
        ("Asia/Tokyo", None, 1),
        ("CST", "America/Chicago", 16),
        ("CST", "Asia/Shanghai", 2),
    ],
)
def test_date_format_applies_zone_name(name, zone, expected_utc_hour):
    cell = f"2024-01-02 10:00 {name}"
    actual = read_column([cell], time="x", dates="%Y-%m-%d %H:%M %Z", zone=zone)
    assert actual[0] == datetime(2024, 1, 2, expected_utc_hour, tzinfo=UTC)
    assert actual.dtype.time_zone == (zone or "UTC")


@pytest.mark.parametrize(("name", "kind"), [("CST", "ambiguous"), ("XYZ", "unknown")])
def test_date_format_rejects_unresolved_zone_name(name, kind):
    with pytest.raises(uw.FileError, match=f"{kind} time zone '{name}'"):
        read_column([f"2024-01-02 10:00 {name}"], time="x", dates="%Y-%m-%d %H:%M %Z")


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_unix_times_are_independent_of_zone(zone):
    actual = read_column([1_700_000_000, 1_700_086_400], time="x", dates="%s", zone=zone)
    assert actual.dt.epoch("s").to_list() == [1_700_000_000, 1_700_086_400]
    assert actual.dtype.time_zone == (zone or "UTC")


def test_serial_date_requires_option_or_date_name():
    assert read_content("Date,y\n45356,1\n", time="date")["Date"][0] == date(2024, 3, 5)
    assert read_column(["45356.25"], time="x", dates="serial")[0] == datetime(2024, 3, 5, 6)
    assert read_column(["45356"], time="x", dates="number")[0] == 45356
    with pytest.raises(uw.FileError, match="dates='serial' or dates='number'"):
        read_column(["45356"], time="x")


def test_time_combines_several_columns():
    text = "Date;Time;Hour;Year;Month\n13/03/2004;18.00.00;7;2020;Feb\n"

    assert read_content(text)["Time"][0] == time(18)
    assert read_content(text, time="Date")["Date"][0] == datetime(2004, 3, 13, 18)
    assert read_content(text, time="date+hour")["Date+Hour"][0] == datetime(2004, 3, 13, 7)
    assert read_content(text, time="Year+Month")["Year+Month"][0] == date(2020, 2, 1)


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Year": [2020, 2021]}, "Year"),
        ({"YEAR": [2020, 2021], "Quarter": [4, 1]}, "YEAR+Quarter"),
        ({"Year": [2020, 2021], "day": ["2020-01-31", "2021-01-31"]}, "day"),
        ({"Year": [1, 2]}, None),
        ({"Year": [2020, 2021], "Month": [1, 2], "Week": [1, 5]}, None),
    ],
)
def test_default_time(columns, expected, file_format):
    content = WRITERS[file_format](pl.DataFrame(columns).with_columns(sales=1.5))
    stream = io.StringIO(content) if isinstance(content, str) else io.BytesIO(content)
    assert read_table(stream, ReaderOptions(time="")).time == expected


@pytest.mark.parametrize(
    ("zone", "hours"), [("Europe/Berlin", 2), ("+02:00", 2), ("+05:30", 5.5), ("UTC-3", -3)]
)
def test_zone_localizes_or_converts(zone, hours):
    instant = datetime(2024, 7, 1, 12, tzinfo=UTC) - timedelta(hours=hours)
    for cell in ("2024-07-01 12:00", instant.isoformat()):
        actual = read_column([cell], time="x", zone=zone)[0]
        assert (actual.hour, actual.utcoffset()) == (12, timedelta(hours=hours))


@pytest.mark.parametrize("minutes", [60, 15])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("groups", "sort_by"),
    [(["a"], "t"), (["a", "b"], "t"), (["a", "b"], "g"), ([7, 8, 9], "t"), ([7, 8], "g")],
)
def test_zone_resolves_repeated_hour_by_row_order(groups, sort_by, descending, minutes):
    start = datetime(2026, 4, 4, 13, tzinfo=UTC)
    instants = [start + timedelta(minutes=offset) for offset in range(0, 301, minutes)]
    rows = pl.DataFrame({"t": instants}).join(pl.DataFrame({"g": groups}), how="cross")
    rows = rows.sort(sort_by, "t", descending=descending, maintain_order=True)
    local = rows["t"].dt.convert_time_zone("Australia/Sydney").dt.replace_time_zone(None)

    actual = read_content(rows.with_columns(local).write_csv(), time="t", zone="Australia/Sydney")
    assert actual["t"].dt.convert_time_zone("UTC").to_list() == rows["t"].to_list()


@pytest.mark.parametrize(
    "hours", [["02:30"], ["01:00", "01:00", "02:00", "02:00", "03:00", "03:00"]]
)
def test_zone_rejects_repeated_hour_that_order_does_not_resolve(hours):
    with pytest.raises(uw.FileError, match="occurs twice in Europe/Berlin"):
        read_column([f"2024-10-27 {hour}" for hour in hours], time="x", zone="Europe/Berlin")


def test_zone_rejects_skipped_hour():
    with pytest.raises(uw.FileError, match="does not exist in Europe/Berlin"):
        read_column(["2024-03-31 02:30"], time="x", zone="Europe/Berlin")


def test_counter_that_partly_resembles_packed_weeks_stays_numeric():
    expected = list(range(200_000, 200_100))
    assert read_column(expected, time="x").to_list() == expected


@pytest.mark.parametrize("time_option", [None, ""])
@pytest.mark.parametrize(
    ("cell", "date_format"),
    [("2024-02-01", "%Y-%d-%m"), ("01.02.2024", "%m.%d.%Y"), ("2024002", "%Y%j")],
)
def test_format_applies_without_named_time(time_option, cell, date_format):
    options = ReaderOptions(time=time_option, dates=date_format)
    result = read_table(io.StringIO(f"units,day\n5,{cell}\n"), options)

    assert result.time == "day"
    assert result.frame.row(0) == (5, date(2024, 1, 2))


def test_mismatched_format_is_rejected_without_named_time():
    with pytest.raises(uw.FileError, match="does not match the format"):
        read_column(["2024-01-02"], dates="%d.%m.%Y")


def test_zone_applies_without_named_time():
    actual = read_column(["2024-01-02 09:00"], zone="Asia/Tokyo")

    assert actual[0] == datetime(2024, 1, 2, tzinfo=UTC)


def test_unknown_zone_is_rejected_for_dates():
    with pytest.raises(uw.ParameterError, match="IANA zone"):
        read_column(["2024-01-02"], time="x", zone="Mars")


@pytest.mark.parametrize("option", [{"sheet": 2}, {"zone": "Asia/Tokyo"}])
def test_unused_option_is_reported(option):
    result = read_table(io.StringIO("x,y\n2024-01-02,1\n"), ReaderOptions(time="x", **option))

    assert f"{next(iter(option))}=" in str(result.summary)
    assert "had no effect" in str(result.summary)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2008-09", "2009-10", "2010-11"], [2008, 2009, 2010]),
        (["1999/00", "2019/20"], [1999, 2019]),
        (["2019-2020"], [2019]),
        (["2011-12"], [date(2011, 12, 1)]),
        (["2008-09", "2008-10"], [date(2008, 9, 1), date(2008, 10, 1)]),
    ],
)
def test_fiscal_years_are_distinguished_from_months(cells, expected):
    assert read_column(cells, time="x").to_list() == expected


def test_fiscal_years_in_another_column_stay_text():
    assert read_column(["2008-09", "2009-10"]).to_list() == ["2008-09", "2009-10"]
