"""Sums of forecasts over the horizon and over series."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import upweight as uw


def fit_panel(y, horizon):
    """Fit a (step, series) array. Series `g` is in region `g % 2`."""
    t, g = np.indices(y.shape).reshape(2, -1)
    frame = pl.DataFrame({"t": t, "region": g % 2, "g": g, "y": 1.0 * y.ravel()})
    return uw.Forecaster("t", "y", group=["region", "g"], horizon=horizon).fit(frame)


def get_deviations(fit, by):
    totals = fit.predict_totals(by, level=0.8)
    return ((totals["upper"] - totals["lower"]) / (2 * stats.norm.ppf(0.9))).to_numpy()


@pytest.mark.parametrize("rate", [1, 0.1, 0.02])
def test_total_of_poisson_demand_has_poisson_quantile(rate):
    fit = fit_panel(np.random.default_rng(0).poisson(rate, (400, 100)), 28)
    totals = fit.predict_totals(by="g", quantiles=[0.95])
    assert_allclose(totals["prediction"].sum(), fit.predict()["prediction"].sum())
    expected = stats.poisson.ppf(0.95, 28 * rate)
    assert totals["quantile_95"].mean() == pytest.approx(expected, rel=0.05, abs=0.5)
    assert 0.93 < stats.poisson.cdf(totals["quantile_95"], 28 * rate).mean() < 0.99


def test_total_of_random_walk_allows_for_correlated_steps():
    fit = fit_panel(500 + np.random.default_rng(0).normal(size=(300, 30)).cumsum(axis=0), 8)
    expected = np.sqrt((np.arange(1, 9) ** 2).sum())  # 14.3; independent errors would give 6
    assert_allclose(get_deviations(fit, "g").mean(), expected, rtol=0.15)


def test_wide_panel_has_the_true_deviations_from_a_sample_of_its_cases():
    rng = np.random.default_rng(0)
    y = 500 + (rng.normal(size=(100, 600)) + 0.5 * rng.normal(size=(100, 1))).cumsum(axis=0)
    fit, expected = fit_panel(y, 6), np.sqrt(1.25 * np.arange(1, 7))
    forecasts = fit.predict(level=0.8)
    widths = (forecasts["upper"] - forecasts["lower"]).to_numpy().reshape(-1, 6).mean(axis=0)
    assert_allclose(widths / (2 * stats.norm.ppf(0.9)), expected, rtol=0.1)
    assert_allclose(get_deviations(fit, "g").mean(), np.sqrt(1.25 * 91), rtol=0.15)


def test_intervals_of_totals_cover_on_short_panels():
    hits = []
    for seed in range(100, 120):
        y = 500 + np.random.default_rng(seed).normal(size=(30, 30)).cumsum(axis=0)
        totals = fit_panel(y[:24], 6).predict_totals("g", level=0.8).sort("g")
        hits.append(pl.Series(y[24:].sum(axis=0)).is_between(totals["lower"], totals["upper"]))
    assert 0.76 < np.mean(hits) < 0.85


def test_total_of_sparse_amounts_is_covered():
    rng = np.random.default_rng(0)
    amounts = rng.gamma(4, 2.5, (20_000, 28)) * (rng.random((20_000, 28)) < 0.04)
    totals = fit_panel(amounts.reshape(-1, 56)[:400], 28).predict_totals("g", [0.95])
    coverage = (amounts.sum(axis=1)[:, None] <= totals["quantile_95"].to_numpy()).mean()
    assert coverage == pytest.approx(0.95, abs=0.02)


def test_each_total_has_its_own_correlation_across_series():
    rng = np.random.default_rng(0)
    shocks = rng.normal(size=(300, 40))
    shocks[:, ::2] = shocks[:, :1]
    fit = fit_panel(500 + shocks.cumsum(axis=0), 2)
    ratios = get_deviations(fit, "region") / get_deviations(fit, ["region", "g"]).reshape(
        2, -1
    ).sum(1)
    assert ratios[0] > 0.8  # 1 for identical series
    assert ratios[1] < 0.6  # 0.22 for independent ones


def test_total_of_one_forecast_equals_it():
    fit = fit_panel(np.random.default_rng(0).lognormal(size=(80, 3)), 1)
    actual, expected = (
        fit.predict_totals(["region", "g"], [0.1, 0.9]),
        fit.predict(None, None, [0.1, 0.9]),
    )
    assert_allclose(actual.to_numpy(), expected.drop("t").to_numpy())


def test_totals_reject_column_that_is_no_group():
    with pytest.raises(uw.UpweightError, match=r"(?s)'regoin' is not one.*'region'"):
        fit_panel(np.ones((20, 2)), 2).predict_totals("regoin")


def test_commands_print_totals(run):
    line = "forecast sales.csv --target units --group store --horizon 3"
    rows = pl.read_csv(run(f"{line} --save a.fit").out.encode())
    totals = run(f"{line} --totals store --quantiles 0.9").out
    expected = rows.group_by("Store").agg(pl.sum("prediction")).sort("Store")["prediction"]
    assert_allclose(pl.read_csv(totals.encode())["prediction"], expected, rtol=1e-4)
    assert run("predict --fit a.fit --totals store --quantiles 0.9").out == totals
    total = pl.read_csv(run("predict --fit a.fit --totals all").out.encode())
    assert_allclose(total.item(), expected.sum(), rtol=1e-4)
