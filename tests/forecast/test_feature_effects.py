"""Curved and cyclic effects, closures, holidays, annual events and outages."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw


def list_days(first_year, last_day):
    return pl.date_range(date(first_year, 1, 1), last_day, eager=True)


def match_date(days, month, day):
    return ((days.dt.month() == month) & (days.dt.day() == day)).to_numpy()


@pytest.mark.parametrize("kind", ["curved", "by hour"])
def test_linear_model_fits_flexible_effect(kind):
    rng, t = np.random.default_rng(0), np.arange(24 * 45)
    heat = rng.normal(18, 6, len(t))
    effects = {"curved": 3 * abs(heat - 18), "by hour": 3 * (heat - 18) * np.sin(np.pi * t / 12)}
    rows = pl.DataFrame({"t": t, "heat": heat, "y": 200 + effects[kind] + rng.normal(size=len(t))})
    forecaster = uw.Forecaster("t", "y", horizon=24, season=24, features="heat")
    # The noise has a mean absolute value of 0.8, and the best straight line leaves 8.
    assert uw.backtest(forecaster, rows, start=24 * 35).scores()["mae"][0] < 1.8


@pytest.mark.parametrize("flags", [(False, True), (1, 0), ("closed", "open"), (0.0, 9.5)])
def test_closed_flag_forecasts_zero(flags):
    rng, days = np.random.default_rng(0), list_days(2022, date(2024, 6, 30))
    is_open = rng.random(len(days)) > 0.08
    means = np.array([400, 420, 450, 500, 700, 1200, 900])
    y = means[days.dt.weekday().to_numpy() - 1] * rng.normal(1, 0.03, len(days)) * is_open
    rows = pl.DataFrame({"t": days, "status": np.array(flags)[is_open * 1], "y": y})
    fit = uw.Forecaster("t", "y", horizon=7, features="status").fit(rows)
    closed, opened = (
        fit.predict(fit.future().with_columns(status=pl.lit(flag)), level=0.9) for flag in flags
    )
    assert closed["upper"].max() == 0
    assert_allclose(opened["prediction"], means, rtol=0.05)


@pytest.mark.parametrize(("first_year", "spike"), [(2015, 400), (2018, -60)])
def test_spike_on_same_date_every_year_is_forecast(first_year, spike):
    days = list_days(first_year, date(2020, 12, 31))
    truth = 100 + spike * match_date(days, 12, 24)
    rows = pl.DataFrame({"t": days, "y": truth + np.random.default_rng(0).normal(0, 3, len(days))})
    forecast = uw.Forecaster("t", "y", horizon=14).fit(rows[:-14]).predict()
    assert_allclose(forecast["prediction"], truth[-14:], atol=0.15 * abs(spike))


def test_each_holiday_has_its_own_effect():
    days = list_days(2017, date(2024, 1, 3))
    is_thanksgiving = (days.dt.month() == 11) & (days.dt.weekday() == 4)
    is_thanksgiving &= days.dt.day().is_between(22, 28)
    truth = (1000 + 500 * is_thanksgiving.to_numpy()) * ~match_date(days, 12, 25)
    y = truth * np.random.default_rng(0).normal(1, 0.02, len(days))
    forecaster = uw.Forecaster("t", "y", horizon=56, steps=[uw.steps.Holidays("US")])
    fit = forecaster.fit(pl.DataFrame({"t": days, "y": y})[:-56])
    assert_allclose(fit.predict()["prediction"], truth[-56:], atol=80)
    assert len(fit.forecaster.steps) == 1


@pytest.mark.parametrize(("period", "length"), [(24, 24), (24, 5), (7, 7), (1, 1)])
def test_zero_readings_up_to_one_cycle_are_an_outage(period, length):
    t = np.arange(61 * period + 60)
    truth = 1000 + 200 * np.sin(2 * np.pi * t / period)
    y = truth + np.random.default_rng(0).normal(0, 15, len(t))
    y[-24 - length : -24] = 0
    rows, forecaster = (
        pl.DataFrame({"t": t, "y": y}),
        uw.Forecaster("t", "y", horizon=24, season=period),
    )
    fit = forecaster.fit(rows[:-24])
    assert_allclose(fit.predict()["prediction"], truth[-24:], rtol=0.04)
    assert "outage" in str(fit)
    assert "outage" not in str(fit.update(rows[-24:]))
    with pytest.raises(uw.DataError, match="no later"):
        fit.update(rows[-25:-24])


def test_zeros_longer_than_one_cycle_are_a_new_level():
    y = np.append(np.random.default_rng(0).normal(1000, 15, 200), np.zeros(7 + 5))
    fit = uw.Forecaster("t", "y", horizon=7, season=7).fit(pl.DataFrame({"t": range(212), "y": y}))
    assert fit.predict()["prediction"].max() < 50


@pytest.mark.parametrize("column", ["y", "price"])
@pytest.mark.parametrize("index", [150, 290])
def test_single_extreme_cell_has_bounded_influence(column, index):
    rng, t = np.random.default_rng(0), np.arange(370)
    price = rng.normal(5, 1, len(t))
    y = 100 + 10 * (t % 7 == 0) - 5 * price + rng.normal(0, 2, len(t))
    clean = pl.DataFrame({"t": t, "price": price, "y": y})
    dirty = clean.with_columns(pl.when(t=index).then(1e9).otherwise(column).alias(column))
    forecaster = uw.Forecaster("t", "y", horizon=7, season=7, features="price")
    before, after = (uw.backtest(forecaster, rows, start=300).scores() for rows in (clean, dirty))
    assert after["rmse"][0] < 1.2 * before["rmse"][0]


def test_feature_effects_match_simulated_ones():
    rng, (t, g) = np.random.default_rng(0), np.indices((300, 8)).reshape(2, -1)
    on, price = rng.random(len(t)) < 0.2, rng.uniform(4, 6, len(t))
    display = np.where(t > 3, rng.choice(["none", "end"], len(t)), "none")
    y = (100 * (g + 1)) * (1 + 0.5 * on) * (1 - 0.1 * (price - 5)) * (1 + 0.2 * (display == "end"))
    columns = {"on": on, "price": price, "display": display}
    rows = pl.DataFrame({"t": t, "g": g, "y": y * rng.normal(1, 0.02, len(t)), **columns})
    fit = uw.Forecaster("t", "y", group="g", horizon=4, features=list(columns)).fit(rows)
    effects = fit.get_feature_effects()
    assert effects["term"].to_list() == ["on", "price", "display_end"]
    assert_allclose(effects["relative_effect"], [0.5, -0.1, 0.2], rtol=0.15)
    assert_allclose(effects["effect"], [225, -45, 90], rtol=0.15)
    assert "on +2" in str(fit)
    assert uw.Forecaster("t", "y", group="g", horizon=4).fit(rows).get_feature_effects().is_empty()


@pytest.mark.parametrize("factor", [1.3, 2, 10, -5])
def test_outlier_in_last_row_has_bounded_influence(factor):
    y = np.random.default_rng(0).normal(1000, 30, (6, 400))
    y[:, -1] *= factor
    forecaster = uw.Forecaster("t", "y", horizon=7)
    fits = [forecaster.fit(pl.DataFrame({"t": range(400), "y": values})) for values in y]
    forecasts = pl.concat(fit.predict(level=0.9) for fit in fits)
    assert np.sqrt(30**2 + ((forecasts["prediction"] - 1000) ** 2).mean()) < 1.2 * 30
    assert forecasts["lower"].max() < 1000 < forecasts["upper"].min()


@pytest.mark.parametrize("shift", [150, 300, 3000])
def test_level_shift_is_followed_within_five_rows(shift):
    y = np.random.default_rng(0).normal(1000, 30, 400) + shift * (np.arange(400) >= 395)
    fit = uw.Forecaster("t", "y", horizon=1).fit(pl.DataFrame({"t": range(400), "y": y}))
    assert fit.predict()["prediction"].item() == pytest.approx(1000 + shift, abs=0.4 * shift)
