"""Forecast means and quantiles against known distributions."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import upweight as uw
from upweight.forecast.cases import CaseSampler, compute_sampling_rates

COLUMNS = ["quantile_10", "quantile_50", "quantile_90"]
PROBABILITIES = [0.1, 0.5, 0.9]


def build_panel(y, **features):
    """Convert (time, series) arrays to rows."""
    t, g = np.indices(y.shape).reshape(2, -1)
    columns = {name: values.ravel() for name, values in features.items()}
    return pl.DataFrame({"t": t, "g": g, "y": y.ravel() * 1.0, **columns})


def make_forecaster(horizon=6, **options):
    return uw.Forecaster("t", "y", group="g", horizon=horizon, **options)


@pytest.mark.parametrize("rate", [0.1, 0.3, 1, 3, 20])
def test_poisson_demand_has_its_mean_and_quantile(rate):
    y = np.random.default_rng(0).poisson(rate, (400, 60))
    forecast = make_forecaster(28).fit(build_panel(y)).predict(quantiles=0.95)
    assert_allclose(forecast["prediction"].mean(), rate, rtol=0.08)
    assert_allclose(forecast["quantile_95"].mean(), stats.poisson.ppf(0.95, rate), atol=0.6)


def test_lumpy_demand_has_its_mean_and_zero_median():
    rng = np.random.default_rng(1)
    y = (rng.random((200, 150)) < 0.2) * rng.gamma(4, 10, (200, 150))
    fit = make_forecaster().fit(build_panel(y))
    forecast = fit.predict(quantiles=PROBABILITIES)
    assert_allclose(forecast["prediction"].mean(), 0.2 * 40, rtol=0.05)
    assert forecast["quantile_50"].max() == 0
    assert_allclose(forecast["quantile_90"].median(), stats.gamma.median(4, scale=10), rtol=0.1)
    assert "frequent zeros" in str(fit)


def test_promotion_raises_mean_of_intermittent_demand():
    rng = np.random.default_rng(0)
    on = rng.random((306, 80)) < 0.15
    rows = build_panel(rng.poisson(0.3 + 0.6 * on), on=on)
    forecast = make_forecaster(features="on").fit(rows.filter(pl.col("t") < 300)).predict(rows)
    means = forecast.join(rows, ["t", "g"]).group_by("on").mean().sort("on")["prediction"]
    assert_allclose(means, [0.3, 0.9], rtol=0.15)


def test_cyclic_zeros_are_not_intermittent_demand():
    t = np.arange(24 * 31)[:, None]
    truth = 50 * np.sin(2 * np.pi * t / 24).clip(0).round(9)
    y = truth * np.random.default_rng(0).normal(1, 0.1, (len(t), 1))
    forecast = make_forecaster(24, season=24).fit(build_panel(y[:-24])).predict(quantiles=0.9)
    assert_allclose(forecast["prediction"], truth[-24:, 0], atol=4)
    assert forecast["quantile_90"][14:23].max() < 2


def test_lognormal_noise_has_skewed_quantiles_at_every_scale():
    scales = 10.0 ** np.linspace(-2, 4, 60)
    y = scales * np.random.default_rng(0).lognormal(0, 0.6, (300, 60))
    forecast = make_forecaster(season=None).fit(build_panel(y)).predict(quantiles=PROBABILITIES)
    ratios = forecast.select("prediction", *COLUMNS).to_numpy() / scales.repeat(6)[:, None]
    expected = [np.exp(0.18), *stats.lognorm.ppf(PROBABILITIES, 0.6)]
    assert_allclose(ratios.mean(axis=0), expected, rtol=0.07)


def test_quantiles_cover_each_lead_and_promotions_and_never_cross():
    rng = np.random.default_rng(0)
    on = rng.random((300, 50)) < 0.15
    levels = 100 * np.exp(rng.normal(0, 0.02, on.shape).cumsum(axis=0))
    rows = build_panel(levels * (1 + 2 * on) * rng.normal(1, 0.05, on.shape), on=on)
    result = uw.backtest(make_forecaster(features="on"), rows, level=0.8, quantiles=PROBABILITIES)
    predictions = result.predictions.join(rows, ["t", "g"])
    assert (np.diff(predictions.select(COLUMNS).to_numpy()) >= 0).all()
    assert_allclose(predictions["upper"], predictions["quantile_90"])
    is_covered = pl.col("actual").is_between(pl.col("lower"), pl.col("upper"))
    for key, tolerance in ("step", 0.04), ("on", 0.07):
        coverage = predictions.group_by(key).agg(is_covered.mean())["actual"]
        assert_allclose(coverage, 0.8, atol=tolerance)
    assert "pinball_loss" in result.scores().columns


@pytest.mark.parametrize("width", [3, 400, 1_000])
def test_sampled_cases_match_golden_ratio_rule(width):
    steps, series = np.indices((200, width), np.int64).reshape(2, -1)
    rates, fraction = compute_sampling_rates(40, 100, 100 * width, width)
    cases = CaseSampler.create(rates, fraction, 0, 200).sample_cases(
        series.astype(np.int32), steps.astype(np.int32), np.arange(width)
    )
    origins = steps[:, None] - np.arange(1, 41)
    positions, leads = origins * (5**0.5 - 1) / 2 % 1, np.arange(40)
    is_expected = cases.is_pooled[:, None] & (origins >= 0) & (positions < rates[1])
    if fraction <= 0.5:  # the first half of the pooled rows' hash range has the even leads
        hashes = (series * 2654435769 + steps * 1779033703) % 2**32 / 2**32
        is_expected &= (leads < 2) | (leads % 2 == (hashes >= fraction / 2)[:, None])
    is_expected |= (origins >= 2) & (positions < rates[0])
    assert_allclose([cases.rows, cases.leads], np.nonzero(is_expected))
    assert_allclose(np.diff(cases.row_offsets), is_expected.sum(axis=1))
    is_pooled = cases.is_pooled.reshape(200, width)
    assert_allclose(is_pooled.sum(axis=1), min(width, 64 / rates[1, -1]), rtol=0.06)
    assert_allclose(is_pooled.mean(axis=0), fraction, rtol=0.1)


@pytest.mark.parametrize(("values", "low", "high"), [([2], 0, 0.5), ([900, 1100, 1000], 800, 1200)])
def test_first_sales_after_zeros_are_slow_demand_or_a_launch(values, low, high):
    y = np.append(np.zeros(50), values)[:, None]
    assert low < make_forecaster(1).fit(build_panel(y)).predict()["prediction"].item() < high


def test_intermittent_demand_follows_weekday_pattern():
    rates = np.array([0.2, 0.2, 0.2, 0.2, 0.3, 0.6, 0.4])
    y = np.random.default_rng(0).poisson(np.tile(rates, 50)[:, None], (350, 80))
    fit = make_forecaster(7, season=7).fit(build_panel(y))
    assert fit.model.intermittent_demand.is_intermittent.mean() > 0.9
    assert_allclose(fit.predict()["prediction"].to_numpy().reshape(-1, 7).mean(0), rates, rtol=0.12)
