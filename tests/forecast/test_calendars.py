"""Fiscal periods, exchange holidays, and the origins of a backtest."""

from datetime import date, timedelta

import holidays
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw

NYSE = holidays.financial_holidays("NYSE")
DAYS = pl.date_range(date(2022, 1, 1), date(2025, 2, 28), eager=True)
TRADING_DAYS = [day for day in DAYS if day.weekday() < 5 and day not in NYSE]
EXCHANGE = uw.Forecaster("t", "y", horizon=3, steps=[uw.steps.Holidays("NYSE")])


def make_series(times):
    return pl.DataFrame({"t": times, "y": np.random.default_rng(0).normal(100, 1, len(times))})


def list_fiscal_starts(pattern, years):
    """A retail year starts on the Sunday nearest to 1 February."""
    starts = []
    for year in years:
        earliest = date(year, 1, 29)
        first = earliest + timedelta((6 - earliest.weekday()) % 7)
        starts += [first + timedelta(weeks=int(n)) for n in np.cumsum([0, *pattern[:-1]])]
    return starts


@pytest.mark.parametrize("pattern", [(4, 4, 5), (4, 5, 4), (5, 4, 4)])
def test_fiscal_quarters_are_continued(pattern):
    starts = [date(2021, 1, 3) + timedelta(weeks=int(n)) for n in np.cumsum([0, *pattern * 14])]
    fit = uw.Forecaster("t", "y", horizon=4).fit(make_series(starts[:36]))
    assert fit.predict()["t"].to_list() == starts[36:40]


@pytest.mark.parametrize("pattern", [(4, 4, 5) * 4, (4, 5, 4) * 4, (5, 4, 4) * 4, (4,) * 13])
@pytest.mark.parametrize("shift", [0, -1])
def test_fiscal_years_with_53_weeks_are_continued(pattern, shift):
    times = [day + timedelta(shift) for day in list_fiscal_starts(pattern, range(2015, 2026))]
    fit = uw.Forecaster("t", "y", horizon=60).fit(make_series(times[5:60]))
    assert fit.predict()["t"].to_list() == times[60:120]


def test_exchange_holiday_gets_no_forecast_row():
    count = TRADING_DAYS.index(date(2024, 12, 24))
    data = make_series(TRADING_DAYS).with_columns(pl.col("y") + 20 * pl.col("t").dt.weekday())
    fit = EXCHANGE.fit(data[:count])
    forecast = fit.predict()
    assert forecast["t"].to_list() == [date(2024, 12, 24), date(2024, 12, 26), date(2024, 12, 27)]
    assert_allclose(forecast["prediction"], [140, 180, 200], atol=3)
    assert_allclose(fit.predict_totals().item(), forecast["prediction"].sum())
    assert fit.notes == []


def test_holiday_with_rows_is_forecast():
    data = make_series(DAYS.filter(date(2024, 12, 23) >= DAYS))
    assert date(2024, 12, 25) in EXCHANGE.fit(data).predict()["t"]


@pytest.mark.parametrize("every", [None, 2])
def test_backtest_over_exchange_holidays_equals_fits(every):
    data = make_series(TRADING_DAYS).filter(pl.col("t") < date(2025, 1, 7))
    actual = uw.backtest(EXCHANGE, data, start=date(2024, 12, 20), every=every).predictions
    for (origin,), rows in actual.group_by("origin"):
        expected = EXCHANGE.fit(data.filter(pl.col("t") < origin)).predict()
        expected = expected.with_columns(step=pl.Series([1, 2, 3])).join(data, "t", "semi")
        assert_frame_equal(rows.select(expected.columns), expected, check_dtypes=False)


def test_backtest_scores_every_step_from_overlapping_origins():
    data = pl.DataFrame({"t": range(600), "y": np.random.default_rng(0).normal(size=600).cumsum()})
    result = uw.backtest(uw.Forecaster("t", "y", horizon=38), data, every=24)
    pairs = [(t, o) for o in range(300, 600, 24) for t in range(o, min(o + 38, 600))]
    assert result.predictions.select("t", "origin").rows() == sorted(pairs)
    assert result.scores(by="step")["step"].max() == 38
    errors = [data["y"][t] - data["y"][origin - 1] for t, origin in pairs]
    assert_allclose(result.scores().filter(model="last value")["mae"], np.abs(errors).mean())


@pytest.mark.parametrize("every", [None, 2])
def test_backtest_compares_workflow_from_same_origins(every):
    data = make_series(range(60)).with_columns(x=pl.col("y").sin()).reverse()
    workflow = uw.Workflow("t", "y", decay=None)
    models = {"workflow": workflow, "forecaster": uw.Forecaster("t", "y", horizon=5)}
    result = uw.backtest(models, data, start=50, every=every, level=0.8)
    assert result.scores()["rows"].n_unique() == 1
    assert "workflow" in str(result)
    for (origin,), rows in result.predictions.filter(model="workflow").group_by("origin"):
        fit = workflow.fit(data.filter(pl.col("t") < origin))
        assert_allclose(rows["prediction"], fit.predict(data.join(rows, "t", "semi"))["prediction"])
