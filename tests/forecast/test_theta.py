"""The Theta and cycle shape experts, the mean gate and the cycle regression."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.forecast.cases import list_all_cases
from upweight.forecast.cycle_regression import CycleRegression
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.experts.cycle_shape import CycleShapeExpert
from upweight.forecast.experts.theta import ThetaExpert
from upweight.forecast.panel import PanelRows

HORIZON = 6
RATES = np.array([0.99, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.04])


def make_rows(y, x=None):
    steps = np.flatnonzero(~np.isnan(y)).astype(np.int32)
    return PanelRows(
        0 * steps, steps, y[steps], np.zeros((len(steps), 0)) if x is None else x[steps]
    )


def run_expert(expert_class, period, y):
    """Return the (lead, row) walk-forward forecasts, and the (lead,) forecasts after `y`."""
    expert, rows = expert_class.create(SeriesContext(HORIZON, period, 0)), make_rows(y)
    expert.resize(1, 0)
    past = expert.process_rows(rows, np.zeros(len(rows)), list_all_cases(len(rows), HORIZON))
    inputs = np.zeros((HORIZON, 1, 0)), np.zeros((HORIZON, 1))
    future = expert.compute_forecasts(np.array([0]), len(y) - 1, *inputs)
    return past.reshape(-1, HORIZON).T, future[:, 0]


def compute_theta_lanes(y, leads):
    """Return each smoothing rate's (rate, lead) forecasts, from explicit weights and `polyfit`."""
    steps = np.arange(len(y))
    rates = np.maximum(RATES[:, None], 1 / (steps + 1))
    weights = np.array([rates[:, k] * (1 - rates[:, k + 1 :]).prod(axis=1) for k in steps]).T
    drift = np.polyfit(steps, y, 1)[0] / 2 if len(y) > 2 else 0.0
    return (weights @ (y + drift * steps[::-1]))[:, None] + drift * leads


def test_theta_matches_closed_form():
    y = 100 + np.random.default_rng(0).uniform(-1, 2, 40).cumsum()
    errors = sum(
        0.99 ** (39 - k) * abs(y[k] - compute_theta_lanes(y[:k], 1)[:, 0]) for k in range(1, 40)
    )
    lanes = compute_theta_lanes(y, np.arange(1, HORIZON + 1))
    expected = np.average(lanes, axis=0, weights=(errors + 1e-3 * errors.sum()) ** -16)
    assert_allclose(run_expert(ThetaExpert, 1, y)[1], expected, rtol=1e-10)


@pytest.mark.parametrize(("expert_class", "period"), [(ThetaExpert, 1), (CycleShapeExpert, 4)])
def test_walk_forward_forecasts_equal_forecasts_from_each_origin(expert_class, period):
    y = np.random.default_rng(1).uniform(9, 11, 40) * np.tile([1, 2, 3, 1], 10)
    y[[20, 27, 28]] = np.nan
    past = np.full((HORIZON, len(y)), np.nan)
    past[:, ~np.isnan(y)] = run_expert(expert_class, period, y)[0]
    leads = np.arange(HORIZON)
    for stop in range(10, len(y) - HORIZON):
        expected = run_expert(expert_class, period, y[:stop])[1]
        assert np.isfinite(expected).all()
        assert_allclose(past[leads, stop + leads], expected + 0 * y[stop + leads], rtol=1e-10)


def test_cycle_shape_scales_with_the_total():
    expected = np.tile([0.2, 1, 2, 0.8], 72) * np.where(np.arange(288) < 200, 50, 70)
    y = expected * np.random.default_rng(0).normal(1, 0.02, 288)
    assert_allclose(run_expert(CycleShapeExpert, 4, y[:280])[1], expected[280:286], rtol=0.05)


def forecast_panel(y):
    t, g = np.indices(y.shape).reshape(2, -1)
    fit = uw.Forecaster("t", "y", group="g", horizon=1).fit(
        pl.DataFrame({"t": t, "g": g, "y": y.ravel()})
    )
    return fit.predict().sort("g")["prediction"].to_numpy()


@pytest.mark.parametrize("row_count", [30, 100, 400])
def test_forecast_of_white_noise_is_as_good_as_the_sample_mean(row_count):
    samples = np.random.default_rng(row_count).normal(20, 1, (20, row_count, 1))
    forecasts = np.concatenate([forecast_panel(y) for y in samples])
    errors = np.array([forecasts, samples.mean(axis=(1, 2))]) - 20
    actual, expected = np.sqrt(1 + (errors**2).mean(axis=1))
    assert actual < 1.015 * expected


def test_mean_gate_closes_within_five_rows_of_a_level_shift():
    y = np.random.default_rng(0).normal(20, 1, (205, 20))
    y[200:] += 10
    assert forecast_panel(y).min() > 25


def test_cycle_regression_reads_later_features_despite_gaps_and_an_outlier():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(201, 1)).repeat(24, axis=1) * (np.arange(24) >= 12)
    signal = 50 + 3 * x[:, -1:]  # mornings depend on the afternoon's feature
    expected, y = signal[-1], (signal + rng.normal(0, 0.1, x.shape))[:-1].ravel()
    x = x.reshape(-1, 1)
    y[[3000, 3001, 4000]], y[4300] = np.nan, 1e9
    stage = CycleRegression.create(SeriesContext(24, 24, 168, (0,)))
    stage.resize(1)
    stage.refit(len(y))
    stage.add_rows(rows := make_rows(y, x), np.zeros(len(rows)))
    out, zeros = np.full((24, 1), 50.0), np.zeros((24, 1))
    stage.adjust_forecasts(np.array([0]), len(y) - 1, x[-24:, None], zeros, zeros + np.inf, out)
    weight = 0.5 * 193 / (193 + 50)
    assert abs(expected - 50).min() > 1
    assert_allclose((out[:, 0] - 50) / weight, expected[0] - 50, rtol=0.35)  # asinh biases it to 0
