"""The structure stage, on simulations whose best possible prediction is known."""

from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from invariants import BATCH_SIZES, override_constants
from scipy.signal import lfilter
from tables import assert_close

import upweight as uw

WORKFLOW = uw.Workflow("t", "y")
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
WEEKDAY_EFFECTS = np.array([0, 1, 2, 0, -1, 3, -2])


def make_times(count, interval):
    return pl.Series("t", [datetime(2021, 1, 4) + index * interval for index in range(count)])


def simulate_autoregression(rng, correlation, *shape):
    return lfilter([1], [1, -correlation], rng.normal(size=shape), axis=0)


def compute_rmse(predictions, expected):
    return np.sqrt(np.mean((predictions["prediction"].to_numpy() - expected) ** 2))


def make_hourly_panel(time_count=500, groups="abc"):
    """Hour effects, a curve and AR(0.7) errors. A tenth of the rows are missing."""
    rng, shape = np.random.default_rng(0), (time_count, len(groups))
    x, hour = rng.normal(size=shape), np.arange(time_count)[:, None] % 24
    y = x * x + 3 * (hour > 15) + np.arange(len(groups)) + simulate_autoregression(rng, 0.7, *shape)
    times = make_times(time_count, HOUR).gather(np.arange(time_count).repeat(len(groups)))
    columns = {"t": times, "g": list(groups) * time_count, "x": x.ravel(), "y": y.ravel()}
    return pl.DataFrame(columns).filter(rng.random(x.size) > 0.1)


@pytest.mark.parametrize("correlation", [-0.6, 0.5, 0.9])
def test_autoregressive_errors_reach_innovation_variance(correlation):
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=1500), simulate_autoregression(rng, correlation, 1500)
    data = pl.DataFrame({"t": np.arange(1500), "x": x, "y": 2 * x + errors})

    predictions = uw.backtest(WORKFLOW, data, start=750).predictions

    assert compute_rmse(predictions, 2 * x[750:] + correlation * errors[749:-1]) < 0.2


def test_latest_error_decays_with_lead():
    errors = simulate_autoregression(np.random.default_rng(0), 0.7, 3000)
    errors[-2:] = 2.5, 3.5
    fit = WORKFLOW.fit(pl.DataFrame({"t": np.arange(3000), "y": errors}))
    leads = np.array([1, 2, 3, 5, 50])

    predictions = fit.predict(pl.DataFrame({"t": 2999 + leads}))["prediction"]

    np.testing.assert_allclose(predictions, 3.5 * 0.7**leads, atol=0.35)


def test_autoregression_uses_label_at_delay():
    errors = simulate_autoregression(np.random.default_rng(0), 0.9, 2000)
    data = pl.DataFrame({"t": np.arange(2000), "y": errors})

    predictions = uw.backtest(replace(WORKFLOW, label_delay=4), data, start=1000).predictions

    assert compute_rmse(predictions, 0.9**4 * errors[996:-4]) < 0.35


def test_seasonal_lag_follows_changing_weekly_pattern():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(200, 7)).cumsum(axis=0).ravel()
    data = pl.DataFrame({"t": make_times(1400, DAY), "y": y})

    assert compute_rmse(uw.backtest(WORKFLOW, data).predictions, y[693:-7]) < 0.45


def test_feature_change_is_found():
    rng = np.random.default_rng(0)
    x = simulate_autoregression(rng, 0.8, 1000)
    mean = x + 2 * np.diff(x, prepend=0)
    data = pl.DataFrame({"t": np.arange(1000), "x": x, "y": mean + rng.normal(size=1000)})

    assert compute_rmse(uw.backtest(WORKFLOW, data).predictions, mean[500:]) < 0.3


def test_single_fit_follows_calendar_curve_and_trend_for_months():
    rng, day = np.random.default_rng(0), np.arange(1300)
    x = rng.normal(size=1300)
    mean = WEEKDAY_EFFECTS[day % 7] + 3 * np.sin(day / 365.25 * 2 * np.pi) + x * x + day / 50
    data = pl.DataFrame({"t": make_times(1300, DAY), "x": x, "y": mean + rng.normal(size=1300)})

    predictions = WORKFLOW.fit(data[:1150]).predict(data[1150:].drop("y"))

    assert compute_rmse(predictions, mean[1150:]) < 0.5


def test_single_fit_predicts_holiday_months_ahead():
    times = make_times(5 * 365, DAY)
    mean = -4.0 * (times.dt.ordinal_day() > 300).to_numpy() * (times.dt.day() % 9 == 0).to_numpy()
    data = pl.DataFrame({"t": times, "y": mean + np.random.default_rng(0).normal(size=len(mean))})

    predictions = WORKFLOW.fit(data[:-150]).predict(data[-150:].drop("y"))["prediction"]

    is_holiday = mean[-150:] < 0
    assert predictions.filter(is_holiday).mean() < predictions.filter(~is_holiday).mean() - 2.5


def test_curve_is_fitted_to_rows_that_extend_feature_range():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1200)
    x[np.r_[520:540, 1000:1200]] *= 3
    data = pl.DataFrame({"t": np.arange(1200), "x": x, "y": x * x + rng.normal(0, 0.3, 1200)})

    predictions = WORKFLOW.fit(data[:1000]).predict(data[1000:].drop("y"))

    assert compute_rmse(predictions, x[1000:] ** 2) < 0.2


def test_curve_is_refitted_soon_after_it_fails_on_new_feature_range():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 4000)
    x[3600:] *= 3
    mean = np.minimum(x**4, 1.0)
    data = pl.DataFrame({"t": np.arange(4000), "x": x, "y": mean + rng.normal(0, 0.3, 4000)})

    predictions = WORKFLOW.fit(data[:3650]).predict(data[3650:].drop("y"))

    assert compute_rmse(predictions, mean[3650:]) < 0.6


@pytest.mark.parametrize("period", [7, 24, 48])
def test_numeric_times_get_seasonality_in_any_unit(period):
    rng, step = np.random.default_rng(0), np.arange(1500)
    mean = 2 * rng.normal(size=24)[step % period * 24 // period]  # one effect per hour
    data = pl.DataFrame({"t": step, "y": mean + rng.normal(size=1500), "mean": mean})
    data = data.filter(rng.random(1500) > 0.05)
    rescaled = data.with_columns(t=pl.col("t") * 0.1 + 2000.3)

    predictions, actual = (
        WORKFLOW.fit(rows[:-300].drop("mean")).predict(rows[-300:].select("t"))
        for rows in (data, rescaled)
    )

    assert compute_rmse(predictions, data["mean"][-300:].to_numpy()) < 0.5
    assert_close(actual.select("prediction"), predictions.select("prediction"))


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_hour_effects_apply_on_link_scale(family):
    rng = np.random.default_rng(0)
    predictor = 2 * np.sin(np.arange(2400) / 24 * 2 * np.pi)
    mean = np.exp(predictor) if family == "poisson" else 1 / (1 + np.exp(-predictor))
    y = rng.poisson(mean) if family == "poisson" else rng.random(2400) < mean
    data = pl.DataFrame({"t": make_times(2400, HOUR), "y": y})

    predictions = uw.backtest(replace(WORKFLOW, family=family), data).predictions

    column = "prediction" if family == "poisson" else "probability_true"
    assert np.abs(predictions[column].to_numpy() - mean[1200:]).mean() < 0.2 * mean.std()


@pytest.mark.parametrize("seed", [1, 6])
def test_random_walk_prediction_stays_near_last_value(seed):
    y = np.random.default_rng(100 + seed).standard_t(4, 1200).cumsum()
    data = pl.DataFrame({"t": np.arange(1200), "y": y})

    predictions = uw.backtest(WORKFLOW, data, start=100).predictions["prediction"].to_numpy()

    assert np.abs(predictions - y[99:-1]).max() < 3


def test_random_walk_on_business_days_gets_no_yearly_effects():
    rng = np.random.default_rng(17)
    steps = rng.standard_t(3, 700) * np.exp(0.15 * simulate_autoregression(rng, 0.97, 700))
    data = pl.DataFrame({"t": np.busday_offset("2001-01-01", np.arange(700)), "y": steps.cumsum()})

    predictions = uw.backtest(WORKFLOW, data, start=data["t"][100]).predictions["prediction"]

    recent_steps = np.lib.stride_tricks.sliding_window_view(np.abs(steps[80:-1]), 20).max(axis=1)
    assert ((predictions - data["y"][99:-1]).abs() / recent_steps).max() < 1.2


@pytest.mark.parametrize("age", [20, 60, 200])
def test_level_shift_is_kept_for_leads_up_to_its_age(age):
    mean = 8.0 * (np.arange(1500 + 2 * age) >= 1500)
    y = mean + np.random.default_rng(0).normal(size=len(mean))
    data = pl.DataFrame({"t": np.arange(len(mean)), "y": y})

    predictions = WORKFLOW.fit(data[:-age]).predict(data[-age:].drop("y"))

    assert compute_rmse(predictions, 8.0) < 1


def test_stage_changes_nothing_without_structure(request):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    data = pl.DataFrame({"t": make_times(2000, HOUR), "x": x, "y": x + rng.normal(size=2000)})
    actual = uw.backtest(WORKFLOW, data).predictions

    request.getfixturevalue("without_structure")

    assert actual.equals(uw.backtest(WORKFLOW, data).predictions)


@pytest.mark.parametrize("label_delay", [None, "5h"])
@pytest.mark.parametrize("groups", ["a", "abc"])
def test_updated_and_loaded_fit_equals_backtest_in_small_batches(label_delay, groups, tmp_path):
    data = make_hourly_panel(groups=groups)
    workflow = replace(WORKFLOW, group="g", label_delay=label_delay)
    known = data.filter(pl.col("t") <= pl.col("t").max() - HOUR * (5 if label_delay else 1))
    first, new = known.filter(pl.col("t") < datetime(2021, 1, 15)), data.filter(t=data["t"].max())
    with override_constants(BATCH_SIZES, 900):
        expected = uw.backtest(workflow, data).predictions.tail(new.height)

    workflow.fit(first).save(tmp_path / "model.fit")
    fit = uw.load(tmp_path / "model.fit").update(known[first.height :])

    assert fit.experts().filter(stage="structure")["expert"][0] != "uncorrected"
    assert_close(fit.predict(new.drop("y")).select("prediction"), expected.select("prediction"))


@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_time_unit_changes_nothing(unit):
    data, workflow = make_hourly_panel(), replace(WORKFLOW, group="g")
    converted = data.with_columns(pl.col("t").dt.cast_time_unit(unit))

    assert_close(*(uw.backtest(workflow, rows).predictions.drop("t") for rows in (data, converted)))


def test_fit_without_private_rows_keeps_calendar_and_refills_lags(tmp_path):
    data, workflow = make_hourly_panel(600, "a").drop("g"), WORKFLOW
    fit = workflow.fit(data[:450])
    fit.save(tmp_path / "model.fit")
    shared = tmp_path / "shared"
    shared.mkdir()
    loaded = uw.load((tmp_path / "model.fit").copy_into(shared))

    for rows, new in (data[:0], data[450:470]), (data[450:520], data[520:521]):
        pair = [each.update(rows) if rows.height else each for each in (loaded, fit)]
        expected = pair[1].predict(new)["prediction"].to_numpy()
        assert compute_rmse(pair[0].predict(new), expected) < 0.4


@pytest.mark.parametrize("row_count", [457, 467, 477, 487, 497])
def test_predictions_months_ahead_beat_no_decay_after_one_year(row_count):
    """Last year's residuals are then those of the stage's first refits, and nearly collinear."""
    rides = uw.datasets.chicago().tail(700).select("date", "Austin", "Polk", "ridership")
    train, test = rides[:row_count], rides[row_count : row_count + 117]

    actual, expected = (
        (
            uw.Workflow("date", "ridership", decay=decay).fit(train).predict(test)["prediction"]
            - test["ridership"]
        )
        .pow(2)
        .mean()
        for decay in ("auto", None)
    )

    assert actual < 0.9 * expected
