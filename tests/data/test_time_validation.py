"""Stray times and packed dates are rejected, and legitimate times are not."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import upweight as uw
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import TimeHistory, check_packed_dates, check_stray_times

DAYS = pl.date_range(date(2010, 1, 1), date(2024, 3, 1), eager=True).to_list()


def check_times(times):
    column = pl.Series("t", times)
    time_axis = TimeAxis.from_times(column)
    order = np.argsort(ticks := time_axis.to_ticks(column))
    check_stray_times(time_axis, column, ticks[order], order)


def check_integers(values, **options):
    time_axis = TimeAxis.from_times(column := pl.Series("t", values))
    check_packed_dates(time_axis, time_axis.to_ticks(column), **options)


@pytest.mark.parametrize(
    ("times", "stray"),
    [
        (DAYS, date(2204, 3, 2)),
        (DAYS, date(2042, 3, 2)),
        (DAYS, date(2025, 3, 2)),
        (DAYS[-10:], date(2204, 3, 2)),
        ([date(year, 1, 1) for year in range(1850, 2024)], date(2204, 1, 1)),
        (list(range(1960, 2024)), 2204),
        (list(range(5000)), 50_000),
    ],
)
def test_stray_time_is_rejected_with_its_row(times, stray):
    check_times(times)
    with pytest.raises(uw.DataError, match=rf"(?s)in 1 row.*row 3 .*{stray}.*allow_gap=True"):
        check_times([*times[:3], stray, *times[3:]])


@pytest.mark.parametrize(
    "times",
    [
        [day for day in DAYS if day.year not in (2020, 2021)],
        [day for day in DAYS if (day.month, day.day) == (3, 1) or day.month == 2],
        [*(datetime(2024, 1, 5, 9, minute) for minute in range(60)), datetime(2024, 1, 8, 9)],
        [date(year, 1, 1) for year in (2000, 2001, 2002, 2003, 2020)],
        [0, 1, 2, 10],
        [5],
    ],
)
def test_ordinary_gaps_are_accepted(times):
    check_times(times)


def test_update_is_checked_against_history_however_many_rows_follow_the_gap():
    time_axis = TimeAxis.from_times(pl.Series("t", [0]))
    history, times = TimeHistory(0, 99, 100), pl.Series("t", range(1000, 1050))
    check_stray_times(time_axis, times, np.arange(100.0, 150), history=history, is_update=True)
    check_stray_times(time_axis, times, np.arange(50.0), history=history, is_update=True)
    with pytest.raises(uw.DataError, match=r"(?s)901 beyond the rest in 50 rows.*row 0 "):
        check_stray_times(time_axis, times, times.to_numpy(), history=history, is_update=True)


@pytest.mark.parametrize(
    ("date_format", "step"),
    [
        ("%Y%m", timedelta(31)),
        ("%G%V", timedelta(7)),
        ("%Y%j", timedelta(7)),
        ("%Y%m%d", timedelta(1)),
        ("%y%m%d", timedelta(1)),
        ("%Y%m%d%H", timedelta(hours=1)),
        ("%Y%m%d%H%M", timedelta(minutes=15)),
        ("%Y%m%d%H%M%S", timedelta(seconds=10)),
    ],
)
def test_packed_dates_are_rejected(date_format, step):
    values = [int(f"{datetime(2023, 11, 6) + k * step:{date_format}}") for k in range(40)]
    with pytest.raises(uw.DataError, match="dates written as numbers"):
        check_integers(values)


@pytest.mark.parametrize("first", [20231, 202301, 20230101])
def test_packed_dates_without_a_carry_are_rejected_only_if_continued(first):
    check_integers(range(first, first + 4))
    with pytest.raises(uw.DataError, match="dates written as numbers"):
        check_integers(range(first, first + 4), is_continued=True)


@pytest.mark.parametrize(
    "values",
    [
        range(1990, 2030),
        range(19_500, 20_500),
        range(200_001, 200_400),
        range(1_700_000_000, 1_700_360_000, 3600),
        range(2_000_000_000, 2_000_360_000, 3600),
        [201901, 202001, 202101],
        [202301.5, 202302.5, 202401.5],
    ],
)
def test_plain_numbers_are_accepted(values):
    check_integers(values, is_continued=True)


def make_stray_table(stray_count, unlabelled_count=0):
    times = [*range(10_000, 10_000 + stray_count + unlabelled_count), *range(400)]
    labels = np.random.default_rng(0).normal(size=len(times))
    labels[stray_count : stray_count + unlabelled_count] = np.nan
    return pl.DataFrame({"t": times, "y": labels})[::-1]


@pytest.mark.parametrize(("counts", "chunk_rows"), [((1, 0), 150), ((8, 0), 5), ((1, 90), 40)])
def test_streamed_fit_rejects_stray_time_as_fit_in_memory_does(counts, chunk_rows):
    table, workflow = make_stray_table(*counts), uw.Workflow("t", "y", decay=None)
    with pytest.raises(uw.DataError, match="beyond the rest") as expected:
        workflow.fit(table)
    with pytest.raises(uw.DataError) as actual:
        workflow.fit(table, chunk_rows=chunk_rows)

    assert str(actual.value) == str(expected.value)
    assert workflow.fit(table, chunk_rows=150, allow_gap=True).summary()["last_label"] >= 10_000


def test_streamed_backtest_warns_of_stray_time():
    with pytest.warns(uw.UpweightWarning, match="beyond the rest in 2 rows"):
        uw.backtest(uw.Workflow("t", "y", decay=None), make_stray_table(2), chunk_rows=150)


def test_early_stray_time_is_not_filled_with_zeros():
    days = DAYS[-200:]
    days[5] = days[5].replace(year=2003)
    table = pl.DataFrame({"day": days, "y": 1.0 + np.arange(200) % 7})
    forecaster = uw.Forecaster("day", "y", horizon=3, aggregate="sum", step="1d")
    with pytest.raises(uw.UpweightError, match=r"(?s)before the rest in 1 row.*row 5 .*2003"):
        forecaster.fit(table)
    with pytest.warns(uw.UpweightWarning, match="before the rest"):
        uw.backtest(forecaster, table, start=days[-10])


def test_weights_warn_of_stray_time():
    with pytest.warns(uw.UpweightWarning, match="beyond the rest in 1 row"):
        uw.weights([date(2204, 1, 1), *DAYS], "30d")
