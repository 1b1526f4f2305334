"""Inference of the step and the seasons, and continuation of the calendar."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import upweight as uw


def fit_series(times, horizon, y=None, **options):
    y = np.arange(len(times)) % 5 + 1.0 if y is None else y
    forecaster = uw.Forecaster("t", "y", horizon=horizon, **options)
    return forecaster.fit(pl.DataFrame({"t": times, "y": y}))


def predict_times(times, horizon, **options):
    return fit_series(times, horizon, **options).predict()["t"].to_list()


def test_frequency_continues_month_starts():
    months = [date(2022, 12, 1), date(2023, 1, 1), date(2023, 2, 1)]
    assert predict_times(months, 2) == [date(2023, 3, 1), date(2023, 4, 1)]


@pytest.mark.parametrize(
    "frequency",
    "D 3D W-WED 2W MS ME 2ME QS QE-FEB YS YE B BME BMS BQE SMS SME WOM-3FRI h 15min 7h bh".split(),  # noqa: SIM905
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_frequency_matches_pandas_date_range(frequency, zone):
    times = pd.date_range("2024-03-01", periods=90, freq=frequency, tz=zone, unit="us")
    if frequency == "3D" and zone:  # pandas counts these days in hours in some releases
        times = times.tz_localize(None).normalize().tz_localize(zone)
    data = pd.DataFrame({"t": times, "y": np.arange(90.0)})
    forecast = uw.Forecaster("t", "y", horizon=30).fit(data[:60].drop(index=[7, 30])).predict()
    assert forecast["t"].tolist() == times[60:].tolist()


def test_frequency_keeps_day_30_after_february():
    days = [date(2023, 11, 30), date(2023, 12, 30), date(2024, 1, 30)]
    assert predict_times(days, 2) == [date(2024, 2, 29), date(2024, 3, 30)]


def test_frequency_skips_weekends_without_adding_rows():
    days = [date(2024, 7, 3), date(2024, 7, 5), date(2024, 7, 8)]
    fit = fit_series(days, 5)
    assert fit.summary()["rows_used"] == 3
    assert fit.history["t"].to_list() == days
    assert [day.day for day in fit.predict()["t"]] == [9, 10, 11, 12, 15]
    assert "weekdays only" in str(fit)


@pytest.mark.parametrize("shifted_week", [0, 9, 20])
def test_weekly_frequency_tolerates_holiday_shift(shifted_week):
    weeks = [date(2024, 1, 1) + timedelta(7 * k + (k == shifted_week)) for k in range(30)]
    assert predict_times(weeks, 2) == [date(2024, 7, 29), date(2024, 8, 5)]
    data = pl.DataFrame({"t": weeks, "y": 1.0 + 50 * (np.arange(30) >= 20)})
    for every in (None, "2w"):
        result = uw.backtest(uw.Forecaster("t", "y", horizon=3), data, weeks[20], every)
        assert result.predictions["prediction"][:2].to_list() == [1, 1]


def test_backtest_gives_months_of_any_length_the_same_lead():
    months = pl.date_range(date(2020, 1, 1), date(2023, 12, 1), "1mo", eager=True)
    data = pl.DataFrame({"t": months, "y": np.cos(np.arange(48))})
    result = uw.backtest(uw.Forecaster("t", "y", horizon=5), data)
    assert result.scores(by="lead")["lead"].n_unique() == 5


def test_closed_sundays_give_period_of_six_steps():
    days = pl.date_range(date(2024, 1, 1), date(2024, 4, 27), eager=True)
    days = days.filter(days.dt.weekday() < 7)
    fit = fit_series(days, 2, y=days.dt.weekday() * 10.0)
    assert fit.seasons[0] == 6
    assert fit.predict()["t"].to_list() == [date(2024, 4, 29), date(2024, 4, 30)]


@pytest.mark.parametrize("change", [datetime(2024, 3, 31), datetime(2024, 10, 27)])
def test_daily_season_follows_local_time_across_dst(change):
    week = timedelta(days=7)
    hours = pl.datetime_range(
        change - 4 * week, change + week, "1h", time_zone="Europe/Berlin", eager=True
    )
    y = np.random.default_rng(0).normal(10, 0.1, len(hours)) + 50 * (
        hours.dt.hour().to_numpy() == 9
    )
    train_size = 28 * 24
    fit = fit_series(hours[:train_size], 72, y=y[:train_size])
    forecast = fit.predict()
    assert fit.seasons == (24, 168)
    assert forecast["t"].to_list() == hours[train_size : train_size + 72].to_list()
    assert forecast.filter(pl.col("prediction") > 30)["t"].dt.hour().to_list() == [9, 9, 9]


def test_numeric_frequency_keeps_step_and_dtype():
    assert predict_times([10, 15, 20, 30], 2) == [35, 40]
    rounded = np.round(2000 + np.arange(40) / 12, 3)
    np.testing.assert_allclose(predict_times(rounded, 2), 2000 + np.array([40, 41]) / 12, atol=1e-3)


def test_explicit_step_accepts_mostly_missing_steps():
    days = [date(2024, 1, day) for day in (1, 4, 11, 13, 24, 29)]
    with pytest.raises(uw.UpweightError, match=r"(?s)no regular step.*3 days, 7 days.*step="):
        fit_series(days, 1)
    assert predict_times(days, 1, step="1d") == [date(2024, 1, 30)]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (np.random.default_rng(0).uniform(0, 100, 50), "no regular step"),
        ([202311, 202312, 202401, 202402], "pack a year and a month"),
        ([date(2024, 1, 1)], "one time"),
        ([0, 1, 2, 10**12], "beyond the rest"),
        ([0, 1, 10**12, 10**12 + 1], "no regular step"),
    ],
)
def test_irregular_times_are_rejected(times, message):
    with pytest.raises(uw.UpweightError, match=message):
        fit_series(times, 1)


@pytest.mark.parametrize("season", [2, 5, 7, 12, 30, 52])
@pytest.mark.parametrize("shape", ["wave", "spikes"])
def test_season_is_detected_on_numeric_times(season, shape):
    rng, t = np.random.default_rng(season), np.arange(12 * season + 40)
    pattern = np.cos(2 * np.pi * t / season) if shape == "wave" else 3.0 * (t % season == 1)
    y = 0.02 * t + pattern + rng.normal(0, 0.25, len(t))
    assert fit_series(t, 1, y=y).seasons == (season,)


def test_season_is_rarely_detected_in_noise():
    draws = np.random.default_rng(0).normal(size=(20, 200))
    seasons = [fit_series(np.arange(200), 1, y=y).seasons for y in [*draws, *draws.cumsum(axis=1)]]
    assert seasons.count(()) >= 38


def test_repr_marks_unused_calendar_season():
    days = pl.date_range(date(2023, 1, 1), date(2023, 1, 20), eager=True)
    assert "(a week) and 365 steps (a year, not yet in use), from the calendar" in str(
        fit_series(days, 1, y=np.arange(20.0))
    )


def test_detected_period_overrides_calendar_period():
    days = pl.date_range(date(2023, 1, 1), date(2023, 12, 31), eager=True)
    y = 5.0 * (np.arange(365) % 10 == 0) + np.random.default_rng(0).normal(size=365)
    fit = fit_series(days, 1, y=y)
    assert fit.seasons == (10,)
    assert "10 steps, found from the data" in str(fit)
    assert fit_series(days, 1, y=y, season=7).seasons == (7, 365)
    assert fit_series(days, 1, y=y, season=[7]).seasons == (7,)
    assert fit_series(days, 1, y=y, season=None).seasons == ()


@pytest.mark.parametrize("call", [uw.Forecaster.fit, uw.backtest])
@pytest.mark.parametrize(
    ("date_format", "days", "row_count"), [("%Y%m%d", 1, 180), ("%Y%m%d", 1, 20), ("%G%V", 7, 40)]
)
def test_packed_dates_are_not_continued_as_numbers(call, date_format, days, row_count):
    dates = (date(2024, 1, 1) + timedelta(days * k) for k in range(row_count))
    rows = pl.DataFrame({"t": [int(f"{day:{date_format}}") for day in dates], "y": 1.0})
    with pytest.raises(uw.DataError, match="dates written as numbers"):
        call(uw.Forecaster("t", "y", horizon=20), rows)


def make_staggered_panel(starts, every, row_count=60):
    """Return one series per start time. The series at position k has level 100 * (k + 1)."""
    parts = []
    for k, (name, start) in enumerate(starts.items()):
        times = pd.date_range(start, periods=row_count, freq=every[name], unit="us")
        y = 100.0 * (k + 1) + np.random.default_rng(k).normal(size=row_count)
        parts.append(pl.DataFrame({"g": name, "t": times.to_numpy(), "y": y}))
    return pl.concat(parts)


STAGGERED = {
    "weekdays": ({"a": "2023-01-02", "b": "2023-01-06"}, {"a": "7D", "b": "7D"}),
    "adjacent weekdays": (
        {"a": "2023-01-04", "b": "2023-01-03", "c": "2023-01-08"},
        dict.fromkeys("abc", "7D"),
    ),
    "hours": ({"a": "2023-01-02 06:00", "b": "2023-01-02 18:30"}, {"a": "D", "b": "D"}),
    "month days": ({"a": "2019-01-31", "b": "2019-01-01"}, {"a": "ME", "b": "MS"}),
}


@pytest.mark.parametrize("kind", STAGGERED)
@pytest.mark.parametrize("dropped_count", [0, 1])
def test_each_series_keeps_its_own_phase(kind, dropped_count):
    rows = make_staggered_panel(*STAGGERED[kind]).sort("t")
    train_size = 50 * rows["g"].n_unique() - dropped_count
    fit = uw.Forecaster("t", "y", group="g", horizon=2).fit(rows[:train_size])
    expected = rows[train_size:].group_by("g").head(2).sort("g", "t")
    actual = fit.predict()
    assert actual["t"].to_list() == expected["t"].to_list()
    np.testing.assert_allclose(actual["prediction"], expected["y"], atol=5)
    assert not any("ended before" in note or "no value" in note for note in fit.notes)


@pytest.mark.parametrize("kind", STAGGERED)
def test_series_with_new_phase_gives_equal_update_refit_and_backtest(kind):
    rows = make_staggered_panel(*STAGGERED[kind]).with_columns(
        index=pl.int_range(pl.len()).over("g"), x=pl.col("y").sin()
    )
    first_name, index = rows.sort("t")["g"][0], pl.col("index")
    rows = rows.filter((pl.col("g") == first_name) | (index >= 35))
    forecaster = uw.Forecaster("t", "y", group="g", horizon=5, season=None, features="x")
    expected = forecaster.fit(rows.filter(index < 50)).predict(rows)
    updated = forecaster.fit(rows.filter(index < 30)).update(rows.filter(index.is_between(30, 49)))
    backtest = uw.backtest(forecaster, rows, start=rows.filter(index=30)["t"].item()).predictions
    assert_frame_equal(updated.predict(rows), expected)
    actual = backtest.join(expected, ["t", "g"], "semi").select(expected.columns)
    assert_frame_equal(actual, expected, check_row_order=False)


def test_new_series_that_starts_on_holiday_follows_panel_weekday():
    weeks = [date(2024, 1, 1) + timedelta(7 * k + (k == 29)) for k in range(30)]
    rows = pl.DataFrame({"t": [*weeks, weeks[-1]], "g": [*"a" * 30, "b"], "y": 1.0})
    forecaster = uw.Forecaster("t", "y", group="g", horizon=1)
    for fit in forecaster.fit(rows), forecaster.fit(rows[:29]).update(rows[29:]):
        assert fit.predict()["t"].to_list() == [date(2024, 7, 29)] * 2


@pytest.mark.parametrize(
    ("every", "zone", "seconds"),
    [
        ("1h", None, range(-4, 5)),
        ("1h", "Asia/Kolkata", [0] * 30 + [2]),
        ("1m", None, range(1, 5)),
        ("1d", "Europe/Berlin", range(-20, 40)),
    ],
)
def test_jittered_times_give_same_results_as_exact_times(every, zone, seconds):
    rng = np.random.default_rng(0)
    start = pl.lit(datetime(2024, 3, 1, 6)).dt.replace_time_zone(zone)
    times = start.dt.offset_by(pl.format("{}" + every[1:], pl.int_range(200)))
    exact = pl.select(t=times).join(pl.DataFrame({"g": ["a", "b"]}), how="cross")
    exact = exact.with_columns(y=rng.normal(50, 2, 400))
    errors = pl.Series(rng.choice(seconds, 400) * 10**6).cast(pl.Duration("us"))
    jittered = exact.with_columns(pl.col("t") + errors)
    steps = [uw.steps.Lag("y", ago="3" + every[1:])]
    forecaster = uw.Forecaster("t", "y", group="g", horizon=3, season=None, steps=steps)
    expected = forecaster.fit(exact).predict()
    assert_frame_equal(forecaster.fit(jittered).predict(), expected)
    assert_frame_equal(forecaster.fit(exact[:300]).update(jittered[300:]).predict(), expected)
    assert_frame_equal(*(uw.backtest(forecaster, rows).predictions for rows in (jittered, exact)))


def test_time_far_from_its_step_is_rejected():
    hours = pl.datetime_range(datetime(2024, 1, 1), datetime(2024, 1, 3), "1h", eager=True)
    with pytest.raises(uw.DataError, match=r"(?s)1 time between.*01:10"):
        fit_series(hours, 1).update(pl.DataFrame({"t": [datetime(2024, 1, 3, 1, 10)], "y": 1.0}))
