"""Features that are known only up to the origin."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import upweight as uw

FORECASTER = uw.Forecaster("t", "y", horizon=4, season=None, past_features="visits")


def compute_rmse_by_step(forecaster, effect):
    """The target follows the visits of three steps earlier, with noise of standard deviation 1."""
    visits, noise = np.random.default_rng(0).normal(size=(2, 803))
    data = pl.DataFrame(
        {"t": range(800), "visits": visits[3:], "y": effect * visits[:-3] + noise[3:]}
    )
    scores = uw.backtest(forecaster, data.with_columns(pl.col("y") + 50)).scores(by="step")
    return scores.filter(model="linear").sort("step")["rmse"].to_numpy()


def test_leading_indicator_helps_only_within_its_lead():
    rmse = compute_rmse_by_step(FORECASTER, 4)
    assert rmse[:3].max() < 1.6
    assert rmse[3] > 3.5


def test_unrelated_past_feature_does_no_harm():
    baseline = compute_rmse_by_step(replace(FORECASTER, past_features=()), 0)
    assert (compute_rmse_by_step(FORECASTER, 0) / baseline).max() < 1.01


def test_past_feature_cannot_have_second_role():
    with pytest.raises(uw.UpweightError, match="past_features= includes 'visits'"):
        replace(FORECASTER, features="visits")


def test_forecast_command_needs_no_future_for_past_features(run):
    line = "forecast sales.csv --target units --group store --horizon 2 --past-features unit_price"
    assert run(f"{line} --save a.fit").out == run("predict --fit a.fit").out
    assert uw.load("a.fit").forecaster.past_features == ("Unit Price",)
