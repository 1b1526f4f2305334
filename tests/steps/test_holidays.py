"""Holiday indicators on daily, weekly and monthly rows, and after the library changes."""

from datetime import date, datetime, timedelta

import holidays
import numpy as np
import polars as pl
import pytest
from dateutil.easter import easter

import upweight as uw
from upweight.steps import Holidays, holiday_calendars

GOOD_FRIDAY = {"country": "GB", "only": "Good Friday"}


def find_flagged(times, step, groups=None):
    """Return the times whose only indicator column is 1."""
    rows = pl.DataFrame({"t": times, "g": groups or "a", "y": 0.5})
    flags = uw.steps.preview(uw.Workflow("t", "y", group="g", steps=[step]), rows).to_series(-1)
    return rows.filter(flags == 1)["t"].to_list()


def make_dates(first, interval, count):
    offsets = pl.Series([f"{index * interval[0]}{interval[1]}" for index in range(count)])
    return pl.Series([first] * count).dt.offset_by(offsets).to_list()


def make_weekly_sales(first, week_count):
    """Sales are 60 higher in the week that starts on `t` and contains Good Friday."""
    weeks = make_dates(first, (1, "w"), week_count)
    is_holiday = np.array([0 <= (easter(week.year) - week).days - 2 < 7 for week in weeks])
    noise = np.random.default_rng(0).normal(size=week_count)
    return pl.DataFrame({"t": weeks, "y": 100 + 60 * is_holiday + noise})


def test_forecast_flags_weekly_row_that_contains_holiday():
    rows = make_weekly_sales(date(2015, 1, 3), 468)
    forecaster = uw.Forecaster("t", "y", horizon=20, steps=[Holidays(**GOOD_FRIDAY)])

    assert forecaster.fit(rows).predict().filter(t=date(2024, 3, 23))["prediction"].item() > 145


def test_saved_workflow_applies_training_period_to_single_row(tmp_path):
    rows = make_weekly_sales(date(2015, 1, 5), 468)
    uw.Workflow("t", "y", steps=[Holidays(**GOOD_FRIDAY)], decay=None).fit(rows).save(
        tmp_path / "fit.uw"
    )
    actual = uw.load(tmp_path / "fit.uw").predict(pl.DataFrame({"t": [date(2024, 3, 25)]}))

    assert actual["prediction"].item() == pytest.approx(160, abs=1)


def test_chunked_fit_infers_same_period_as_frame(tmp_path):
    rows = make_weekly_sales(date(2015, 1, 5), 468)
    rows.write_parquet(tmp_path / "rows.parquet")
    workflow = uw.Workflow("t", "y", steps=[Holidays(**GOOD_FRIDAY)], decay=None)
    actual = workflow.fit(pl.scan_parquet(tmp_path / "rows.parquet"), chunk_rows=10).coefficients()

    assert actual["estimate"].to_list() == pytest.approx([100, 60], abs=1)


@pytest.mark.parametrize(
    ("first", "interval", "count", "options", "expected"),
    [
        # Good Friday was 29 March 2024.
        (date(2024, 3, 1), (1, "d"), 40, {}, date(2024, 3, 29)),
        (date(2024, 1, 1), (1, "w"), 30, {}, date(2024, 3, 25)),
        (date(2024, 1, 7), (1, "w"), 30, {}, date(2024, 3, 24)),
        (date(2024, 1, 7), (1, "w"), 30, {"label": "end"}, date(2024, 3, 31)),
        (date(2024, 1, 5), (1, "w"), 30, {"label": "end"}, date(2024, 3, 29)),
        (date(2024, 1, 8), (2, "w"), 15, {}, date(2024, 3, 18)),
        (date(2024, 1, 31), (4, "w"), 8, {}, date(2024, 3, 27)),
        (date(2024, 1, 1), (1, "mo"), 12, {}, date(2024, 3, 1)),
        (date(2024, 1, 15), (1, "mo"), 12, {}, date(2024, 3, 15)),
        (date(2024, 1, 31), (1, "mo"), 12, {}, date(2024, 3, 31)),
        (date(2024, 1, 31), (1, "mo"), 12, {"label": "end"}, date(2024, 3, 31)),
        (date(2024, 1, 31), (1, "mo"), 12, {"label": "start"}, date(2024, 2, 29)),
        (date(2024, 1, 15), (1, "mo"), 12, {"label": "end"}, date(2024, 4, 15)),
        (date(2024, 1, 1), (3, "mo"), 4, {}, date(2024, 1, 1)),
        (date(2024, 3, 31), (3, "mo"), 4, {}, date(2024, 3, 31)),
        (date(2024, 3, 1), (3, "d"), 15, {"period": "3d"}, date(2024, 3, 28)),
        (date(2024, 3, 25), (1, "w"), 1, {"period": timedelta(7)}, date(2024, 3, 25)),
    ],
)
def test_holiday_is_flagged_in_row_that_contains_it(first, interval, count, options, expected):
    times = make_dates(first, interval, count)

    assert find_flagged(times, Holidays(**GOOD_FRIDAY, **options)) == [expected]


def test_period_of_one_day_disables_inference():
    mondays = make_dates(date(2024, 1, 1), (1, "w"), 30)

    assert find_flagged(mondays, Holidays(**GOOD_FRIDAY, period="1d")) == []


def test_each_weekly_series_keeps_its_weekday():
    times = make_dates(date(2024, 1, 1), (1, "d"), 140)
    groups = [time.weekday() for time in times]

    expected = make_dates(date(2024, 3, 23), (1, "d"), 7)
    assert find_flagged(times, Holidays(**GOOD_FRIDAY), groups) == expected


def test_weekly_period_allows_missing_and_shifted_rows():
    times = make_dates(date(2024, 1, 1), (1, "w"), 30)
    times[0], times[7] = date(2024, 1, 2), date(2024, 2, 20)
    del times[3:5]

    assert find_flagged(times, Holidays(**GOOD_FRIDAY)) == [date(2024, 3, 25)]


def test_last_business_days_label_their_months():
    times = [date(2024, 1, 31), date(2024, 2, 29), date(2024, 3, 28), date(2024, 4, 30)]

    assert find_flagged(times, Holidays(**GOOD_FRIDAY)) == [date(2024, 3, 28)]


@pytest.mark.parametrize("year", [1990, 2024, 2035, 2050])
@pytest.mark.parametrize(
    "options", [{"country": "US", "only": "New Year's Day"}, {"dates": "01-01"}]
)
def test_week_includes_holiday_of_next_year(year, options):
    times = make_dates(datetime(year, 12, 15, 9), (1, "w"), 3)

    assert find_flagged(times, Holidays(**options)) == [datetime(year, 12, 29, 9)]


@pytest.mark.parametrize("options", [{"period": "36h"}, {"period": 7}, {"label": "middle"}])
def test_invalid_period_or_label_is_rejected(options):
    with pytest.raises(uw.ParameterError) as caught:
        Holidays("US", **options)

    assert caught.value.parameter in options


@pytest.fixture
def edit_library(monkeypatch):
    """Simulate a release of `holidays` that maps each Anzac Day's (date, name) by a function."""
    original = holidays.country_holidays

    def edit(function):
        def create_calendar(*arguments, **options):
            calendar = original(*arguments, **options)
            calendar.expand = False
            for day, name in list(calendar.items()):
                if "anzac day" in name.casefold():
                    del calendar[day]
                    calendar.update(dict([function(day, name)]))
            return calendar

        monkeypatch.setattr(holidays, "country_holidays", create_calendar)
        holiday_calendars.read_holiday_dates.cache_clear()

    yield edit
    holiday_calendars.read_holiday_dates.cache_clear()


@pytest.fixture
def anzac_fit(tmp_path):
    times = pl.date_range(date(2021, 1, 1), date(2024, 4, 24), eager=True)
    rows = pl.DataFrame({"t": times, "y": np.where(times.dt.strftime("%m-%d") == "04-25", 10, 100)})
    steps = [Holidays("NZ", only="Anzac Day")]
    uw.Workflow("t", "y", steps=steps, decay=None).fit(rows).save(tmp_path / "fit.uw")
    return tmp_path / "fit.uw"


@pytest.mark.parametrize(
    "function",
    [lambda day, name: (day + timedelta(1), name), lambda day, name: (day, name.swapcase())],
    ids=["moved", "recapitalized"],
)
def test_saved_fit_keeps_its_holiday_dates(function, anzac_fit, edit_library):
    edit_library(function)
    actual = uw.load(anzac_fit).predict(pl.DataFrame({"t": [date(2024, 4, 25), date(2024, 4, 26)]}))

    assert actual["prediction"].to_list() == pytest.approx([10, 100])


def test_saved_fit_rejects_renamed_holiday(anzac_fit, edit_library):
    edit_library(lambda day, name: (day, "Gallipoli Day"))

    with pytest.raises(uw.StorageError, match=r"(?si)'Anzac Day'.*renamed.*Gallipoli Day"):
        uw.load(anzac_fit).predict(pl.DataFrame({"t": [date(2024, 4, 25)]}))
