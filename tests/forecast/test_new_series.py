"""Forecasts of series that were not in the fit."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw

CHICKS = pl.read_csv(Path(__file__).parents[1] / "reference" / "chickweight.csv")
CHICKS = CHICKS.filter(pl.col("Time") < 21).cast({"Diet": pl.String})
GROWTH = uw.Forecaster("Time", "weight", group="Chick", horizon=5, features="Diet")
YOUNG = CHICKS.filter(pl.col("Chick") % 5 == 0, pl.col("Time") <= 10)


def make_launch(index, age_count):
    """Daily sales that peak ten days after a launch, and double on Saturdays."""
    ages, first = np.arange(age_count), date(2024, 1, 1) + timedelta(3 * index)
    days = pl.date_range(first, first + timedelta(age_count - 1), eager=True)
    means = (20 + index) * (1 + 3 * np.exp(-(((ages - 10) / 8) ** 2)))
    means *= 1 + (days.dt.weekday().to_numpy() == 6)
    y = means * np.random.default_rng(index).lognormal(0, 0.03, age_count)
    return pl.DataFrame({"day": days, "item": index, "y": y})


def test_new_chicks_are_forecast_on_their_own_clock():
    """One least-squares fit per step, on the last two weights and the diet, has an RMSE of 25.2."""
    parts = []
    for fold in range(5):
        is_new = pl.col("Chick") % 5 == fold
        history = CHICKS.filter(is_new, pl.col("Time") <= 10)
        forecast = GROWTH.fit(CHICKS.filter(~is_new)).predict(history=history, level=0.9)
        parts.append(CHICKS.join(forecast, on=["Chick", "Time"]))
    rows = pl.concat(parts)
    assert rows.height == 237
    assert ((rows["weight"] - rows["prediction"]) ** 2).mean() ** 0.5 < 26
    assert 0.84 < rows["weight"].is_between(rows["lower"], rows["upper"]).mean() < 0.96


def test_launches_follow_age_and_weekday():
    fitted = pl.concat(make_launch(index, 60) for index in range(20))
    fit = uw.Forecaster("day", "y", group="item", horizon=7, season=[7]).fit(fitted)
    ages = {30: 3, 31: 12, 33: 55}  # the last is beyond the cohort's ages
    history = pl.concat(make_launch(*pair) for pair in ages.items())
    expected = pl.concat(make_launch(index, age + 7).tail(7) for index, age in ages.items())
    actual = fit.predict(history=history)
    assert_frame_equal(actual.select("day", "item"), expected.select("day", "item"))
    assert_allclose(actual["prediction"], expected["y"], rtol=0.2)


def test_history_is_independent_of_update_order_and_saving(tmp_path):
    fitted = CHICKS.filter(pl.col("Chick") % 5 > 0)
    expected = GROWTH.fit(fitted).predict(history=YOUNG, level=0.8)
    GROWTH.fit(fitted.filter(pl.col("Time") < 8)).save(tmp_path / "a.fit")
    fit = uw.load(tmp_path / "a.fit").update(fitted.filter(pl.col("Time") >= 8))
    before = fit.predict(fit.future().with_columns(Diet=pl.lit("1")))
    assert_frame_equal(fit.predict(history=YOUNG.reverse(), level=0.8), expected)
    assert_frame_equal(fit.predict(fit.future().with_columns(Diet=pl.lit("1"))), before)


def test_history_without_comparable_series_uses_model():
    frame = pl.DataFrame({"t": range(60), "y": [10.0, 20.0, 60.0] * 20})
    forecast = uw.Forecaster("t", "y", horizon=3).fit(frame).predict(history=frame[:40])
    assert forecast["t"].to_list() == [40, 41, 42]
    assert_allclose(forecast["prediction"], [20, 60, 10], rtol=0.05)


def test_history_errors_name_column():
    fit = GROWTH.fit(CHICKS)
    with pytest.raises(uw.UpweightError, match="history= lacks 'Diet'"):
        fit.predict(history=YOUNG.drop("Diet"))
    with pytest.raises(uw.UpweightError, match="needs 'Diet'"):
        fit.predict(history=YOUNG.with_columns(Diet=(1 + pl.col("Time") // 6).cast(pl.String)))


def test_commands_forecast_history(run):
    CHICKS.drop("Diet").write_csv("chicks.csv")
    YOUNG.write_csv("young.csv")
    line = "forecast chicks.csv --time Time --target weight --group Chick --horizon 2 --save a.fit"
    output = run(f"{line} --history young.csv").out
    expected = uw.load("a.fit").predict(history=YOUNG)
    assert_frame_equal(pl.read_csv(output.encode()), expected, check_dtypes=False, rel_tol=1e-4)
    assert run("predict --fit a.fit --history young.csv").out == output
