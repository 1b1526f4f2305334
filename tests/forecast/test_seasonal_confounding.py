"""Features that repeat, or nearly repeat, with the season."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import upweight as uw

HOLIDAYS = [uw.steps.Holidays("US")]
THANKSGIVING_DATES = [
    date(2021, 11, 25),
    date(2022, 11, 24),
    date(2023, 11, 23),
    date(2024, 11, 28),
]
JULY_DATES = [date(year, 7, 4) for year in range(2021, 2025)]
STEPS_PER_YEAR = {"1d": 365.25, "1w": 52.18, "1mo": 12}


def list_times(step, first=date(2022, 1, 3)):
    first = first.replace(day=1) if step == "1mo" else first
    return pl.date_range(first, date(2024, 12, 30), step, eager=True)


def flag_dates(times, dates):
    return np.isin(np.arange(len(times)), times.search_sorted(pl.Series(dates), "right") - 1)


def make_panel(times, step, factors, seed, series_count=15, **features):
    """Series of very different sizes, with a smooth season, a random walk and 10% noise."""
    rng, period = np.random.default_rng(seed), STEPS_PER_YEAR[step]
    series, t = np.indices((series_count, len(times)))
    logs = rng.normal(5, 1, (series_count, 1)) + 0.2 * np.sin(2 * np.pi * t / period)
    logs += rng.normal(0, 0.1 / period**0.5, t.shape).cumsum(axis=1) + rng.normal(0, 0.1, t.shape)
    columns = {"g": series, "y": np.exp(logs) * factors, **features}
    columns = {name: np.broadcast_to(values, t.shape).ravel() for name, values in columns.items()}
    return pl.DataFrame({"t": times.gather(t.ravel()), **columns})


def evaluate_features(rows, **arguments):
    """Return the backtest's MAE over that without the features, and the relative effects."""
    without, forecaster = (
        uw.Forecaster("t", "y", group="g", horizon=4, **each) for each in ({}, arguments)
    )
    errors = [uw.backtest(each, rows).scores()["mae"][0] for each in (without, forecaster)]
    effects = forecaster.fit(rows).get_feature_effects()
    return errors[1] / errors[0], dict(effects.select("term", "relative_effect").iter_rows())


@pytest.mark.parametrize(
    ("step", "first", "series_count"),
    [("1w", date(2021, 11, 22), 15), ("1w", date(2022, 8, 1), 15), ("1d", date(2022, 6, 1), 4)],
)
def test_only_true_holidays_have_effects(step, first, series_count):
    times = list_times(step, first)
    factors = 1 + 0.6 * flag_dates(times, THANKSGIVING_DATES) + 0.3 * flag_dates(times, JULY_DATES)
    rows = make_panel(times, step, factors, 0, series_count)
    ratio, effects = evaluate_features(rows, steps=HOLIDAYS)
    assert ratio < 1
    assert effects.pop("holiday_thanksgiving_day") == pytest.approx(0.6, abs=0.2)
    assert effects.pop("holiday_independence_day") == pytest.approx(0.3, abs=0.15)
    assert effects == pytest.approx(dict.fromkeys(effects, 0), abs=0.08)


@pytest.mark.parametrize("step", ["1w", "1mo"])
@pytest.mark.parametrize("kind", ["shared noise", "rough season"])
def test_useless_holidays_and_rare_flags_do_no_harm(step, kind):
    rng, times = np.random.default_rng(1), list_times(step)
    period = len(times) if kind == "shared noise" else round(STEPS_PER_YEAR[step])
    factors = np.resize(rng.lognormal(0, 0.1, period), len(times))
    flags = {f"flag_{k}": rng.random(len(times)) < 0.03 for k in range(10)}
    rows = make_panel(times, step, factors, 2, **flags)
    ratio, effects = evaluate_features(rows, steps=HOLIDAYS, features=list(flags))
    assert ratio < 1.02
    assert max(abs(effect or 0) for effect in effects.values()) < 0.05


@pytest.mark.parametrize(("step", "indices"), [("1w", [20, 72, 125]), ("1mo", [4, 17, 28])])
@pytest.mark.parametrize("effect", [0, 0.5])
def test_annual_promotion_is_not_counted_twice(step, indices, effect):
    times = list_times(step)
    is_sale = np.isin(np.arange(len(times)), indices)
    rows = make_panel(times, step, 1 + effect * is_sale, 3, sale=is_sale)
    forecaster = uw.Forecaster("t", "y", group="g", horizon=4, features="sale")
    first, stop = times[indices[-1] - 2], times[indices[-1] + 2]
    fit = forecaster.fit(rows.filter(pl.col("t") < first))
    future = rows.filter(pl.col("t").is_between(first, stop, closed="left"))
    forecast = fit.predict(future.drop("y")).join(future, ["t", "g"])
    ratios = forecast.group_by("t").agg(ratio=(pl.col("prediction") / pl.col("y")).mean())
    np.testing.assert_allclose(ratios["ratio"], 1, atol=0.15)
    assert fit.get_feature_effects()["relative_effect"][0] == pytest.approx(effect, abs=0.15)


def test_effect_is_learned_within_first_cycle():
    times = list_times("1w", date(2024, 2, 5))
    is_sale = np.random.default_rng(4).random((15, len(times))) < 0.15
    rows = make_panel(times, "1w", 1 + 0.5 * is_sale, 5, sale=is_sale)
    fit = uw.Forecaster("t", "y", group="g", horizon=4, season=52, features="sale").fit(rows)
    assert fit.get_feature_effects()["relative_effect"][0] == pytest.approx(0.5, abs=0.1)


def test_exactly_seasonal_feature_has_null_effect():
    times = list_times("1mo")
    month = times.dt.month().to_numpy()
    features = {"is_december": month == 12, "month": 0.1 * month}
    rows = make_panel(times, "1mo", 1 + 0.5 * (month == 12), 6, **features)
    ratio, effects = evaluate_features(rows, features=list(features))
    assert ratio == pytest.approx(1, abs=0.01)
    assert effects == dict.fromkeys(features)
    fit = uw.Forecaster("t", "y", group="g", horizon=4, features=list(features)).fit(rows)
    assert "not separable from the level and season: 'is_december'" in str(fit)


@pytest.mark.parametrize(
    ("amplitude", "label"), [(20, "last season's value"), (0, "the last value")]
)
def test_verdict_names_best_naive_baseline(amplitude, label):
    t = np.arange(200)
    y = 100 + amplitude * (t % 7 > 4) + np.random.default_rng(0).normal(size=200).cumsum()
    forecaster = uw.Forecaster("t", "y", horizon=2, season=7)
    assert label in uw.backtest(forecaster, pl.DataFrame({"t": t, "y": y})).verdict().headline
