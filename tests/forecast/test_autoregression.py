"""The autoregressive experts against direct computations and simulated processes."""

from copy import deepcopy

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.forecast.cases import list_all_cases
from upweight.forecast.experts.autoregression import AutoregressionExpert
from upweight.forecast.panel import PanelRows

LAGS, HORIZON = np.array([1, 2, 5]), 7


def process_values(expert, y, start, stop):
    """Return the (lead, row) walk-forward forecasts of y[start:stop]."""
    steps = np.arange(start, stop, dtype=np.int32)
    rows = PanelRows(0 * steps, steps, y[steps], np.empty((len(steps), 0)))
    cases = list_all_cases(len(steps), HORIZON)
    return expert.process_rows(rows, np.zeros(len(steps)), cases).reshape(-1, HORIZON).T


def iterate_regression(coefficients, history, step_count):
    path = list(history)
    for _ in range(step_count):
        intercept, *slopes = coefficients[len(path) % len(coefficients)]
        path.append(path[-1] + intercept + slopes @ (np.take(path, -LAGS[1:]) - path[-1]))
    return path[-1]


@pytest.mark.parametrize("position_count", [1, 3])
def test_walk_forward_forecasts_equal_iterated_regression_known_at_origin(position_count):
    y = np.random.default_rng(0).normal(size=200) + 5 * np.sin(np.arange(200))
    expert, solved = AutoregressionExpert.create_empty(LAGS, HORIZON, position_count), {}
    expert.resize(1, 0)
    for step in range(200):
        forecasts = process_values(expert, y, step, step + 1)[:, 0]
        current, pending = deepcopy(expert.coefficients[0])
        solved.setdefault(pending.tobytes(), step)
        if step >= 60:
            expected = [iterate_regression(current, y[: step - k], k + 1) for k in range(HORIZON)]
            assert_allclose(forecasts, expected, atol=1e-9)
            assert solved[current.tobytes()] <= step - HORIZON


def simulate_hours(step_count):
    """An AR(1) process whose coefficient is 0.9 in half of the day and -0.9 in the other half."""
    noise = np.random.default_rng(0).normal(size=step_count)
    y = noise.copy()
    for t in range(1, step_count):
        y[t] += (0.9 if t % 24 < 12 else -0.9) * y[t - 1]
    return pl.DataFrame({"t": range(step_count), "y": y}), noise


def test_periodic_regression_fits_coefficient_that_varies_by_hour():
    rows, noise = simulate_hours(24 * 250)
    result = uw.backtest(uw.Forecaster("t", "y", horizon=1, season=24), rows, start=24 * 245)
    # One coefficient for all hours would leave 2.3 times the noise.
    assert result.scores()["mae"][0] < 1.25 * np.abs(noise[24 * 245 :]).mean()


def test_update_equals_refit_with_sampled_origins_and_periodic_regression(tmp_path):
    rows, _ = simulate_hours(4000)
    rows = rows.with_columns(x=pl.col("t").sqrt().sin(), y=pl.col("y") + pl.col("t").sqrt().sin())
    forecaster = uw.Forecaster("t", "y", horizon=30, season=24, features="x")
    fit = forecaster.fit(rows[:1000])
    for start, stop in (1000, 1537), (1537, 3001), (3001, 3970):
        fit.save(tmp_path / "fit.uw")
        fit = uw.load(tmp_path / "fit.uw").update(rows[start:stop])
    expected = forecaster.fit(rows[:3970]).predict(rows, quantiles=[0.1, 0.9])
    assert_frame_equal(fit.predict(rows, quantiles=[0.1, 0.9]), expected, rel_tol=1e-7)


def test_fractional_season_is_rounded_to_one_cycle():
    rng, t = np.random.default_rng(0), np.arange(1500)
    y = 10 * np.exp(3 * np.cos(2 * np.pi * t / 52.18)) + rng.normal(size=len(t))
    assert uw.Forecaster("t", "y", horizon=4).fit(pl.DataFrame({"t": t, "y": y})).seasons == (52,)
