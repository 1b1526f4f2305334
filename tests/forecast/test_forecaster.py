"""Forecast accuracy, unbalanced panels, and input validation."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor

import upweight as uw


def to_long_frame(values, **features):
    """Convert a (series, time) array to rows, omitting NaN."""
    values = np.atleast_2d(values)
    series, t = np.nonzero(~np.isnan(values))
    columns = {name: np.atleast_2d(x)[series, t] for name, x in {"y": values, **features}.items()}
    return pl.DataFrame({"t": t, "id": series, **columns})


def make_forecaster(horizon=6, **options):
    return uw.Forecaster("t", "y", group="id", horizon=horizon, **options)


def predict_values(values, horizon=6, **options):
    forecast = make_forecaster(horizon, **options).fit(to_long_frame(values)).predict()
    return forecast["prediction"].to_numpy().reshape(-1, horizon)


def compute_errors(result):
    return (result.predictions["actual"] - result.predictions["prediction"]).abs().to_numpy()


def make_seasonal_panel(series=30, times=96, noise=0.03):
    rng, t = np.random.default_rng(0), np.arange(times)
    truth = 10 ** rng.uniform(0, 5, (series, 1)) * (1 + 0.4 * np.sin(2 * np.pi * t / 12))
    return truth, truth * rng.lognormal(0, noise, truth.shape)


@pytest.mark.parametrize("coefficient", [-0.7, 0.0, 0.7, 1.0])
def test_forecast_error_is_near_optimal_for_ar1(coefficient):
    shocks = np.random.default_rng(0).normal(size=(40, 200))
    y = shocks.copy()
    for t in range(1, 200):
        y[:, t] += coefficient * y[:, t - 1]
    result = uw.backtest(make_forecaster(1, season=None), to_long_frame(y), start=100)
    assert compute_errors(result).mean() < 1.04 * np.abs(shocks[:, 100:]).mean()


def test_seasonal_forecast_is_accurate_at_every_scale():
    truth, y = make_seasonal_panel()
    errors = np.abs(predict_values(y[:, :84], 12) / truth[:, 84:] - 1)
    assert errors.mean() < 0.017  # last year's value has an error of 0.024


@pytest.mark.parametrize(
    "truth",
    [
        5.0 + 2 * np.arange(66),
        -3.0 * np.arange(66),
        1e9 + 0.001 * np.arange(66),
        np.arange(66) + np.tile([0.0, 9, 4], 22),
    ],
)
def test_forecast_continues_exact_trend(truth):
    growth = abs(truth[-1] - truth[-7])
    np.testing.assert_allclose(predict_values(truth[:60])[0] - truth[60:], 0, atol=0.1 * growth)


def test_hourly_forecast_uses_weekly_season():
    hours = pl.datetime_range(date(2024, 1, 1), date(2024, 3, 2), "1h", eager=True)
    truth = (10 + 20.0 * hours.dt.hour().is_between(8, 17) * (hours.dt.weekday() < 6)).to_numpy()
    data = pl.DataFrame({"t": hours, "y": truth + np.random.default_rng(0).normal(size=len(truth))})
    result = uw.backtest(uw.Forecaster("t", "y", horizon=24), data, start="2024-02-16")
    assert compute_errors(result).mean() < 1.3  # 0.8 is noise, and yesterday's value has 3.3


def test_intervals_cover_nest_and_widen_with_lead():
    walks = np.random.default_rng(0).normal(size=(60, 150)).cumsum(axis=1)
    data = to_long_frame(walks * 10.0 ** np.arange(-3, 3, 0.1)[:, None])
    rows = uw.backtest(make_forecaster(), data, level=[0.5, 0.9]).predictions
    assert rows["actual"].is_between(rows["lower_90"], rows["upper_90"]).mean() == pytest.approx(
        0.9, abs=0.025
    )
    assert rows["actual"].is_between(rows["lower_50"], rows["upper_50"]).mean() == pytest.approx(
        0.5, abs=0.04
    )
    assert (rows["lower_90"] <= rows["lower_50"]).all()
    widths = rows.group_by("step").agg(width=(pl.col("upper_90") - pl.col("prediction")).mean())
    widths = widths.sort("step")["width"]
    assert widths[5] / widths[0] == pytest.approx(np.sqrt(6), rel=0.2)


def test_scores_by_step_include_both_baselines():
    _, y = make_seasonal_panel()
    result = uw.backtest(make_forecaster(12), to_long_frame(y), start=72)
    scores = result.scores(by="step")
    assert set(scores["model"]) == {"linear", "last value", "seasonal"}
    expected = np.abs(y[:, [72, 84]] - y[:, [60, 72]]).mean()
    assert scores.filter(model="seasonal", step=1)["mae"].item() == pytest.approx(expected)


def test_backtest_excludes_and_counts_rows_beyond_horizon():
    result = uw.backtest(make_forecaster(2), to_long_frame(np.arange(30.0)), start=20, every=5)
    assert result.predictions["t"].to_list() == [20, 21, 25, 26]
    assert "6 rows beyond the horizon" in str(result)


def test_stale_series_has_wider_intervals():
    y = np.random.default_rng(0).normal(size=(20, 120)).cumsum(axis=1)
    y[0, 48:] = np.nan
    fit = make_forecaster(season=None).fit(to_long_frame(y))
    first = fit.predict(level=0.9).filter(t=120)
    widths = (first["upper"] - first["prediction"]).to_numpy()
    assert first["id"].to_list() == list(range(20))
    assert widths[0] > 5 * np.median(widths)
    assert "1 series (0) ended before the others" in str(fit)


def test_short_series_uses_panel_seasonality():
    truth, y = make_seasonal_panel()
    y[0, :82] = np.nan
    assert np.abs(predict_values(y[:, :84], 12)[0] / truth[0, 84:] - 1).max() < 0.15


def test_lag_longer_than_series_is_imputed_and_reported():
    y = np.array([[1.0, 2, 4, 3, 5], [np.nan, np.nan, np.nan, 70, 80]])
    fit = make_forecaster(1, steps=[uw.steps.Lag("y", rows=3)]).fit(to_long_frame(y))
    forecast = fit.predict(level=0.8)
    assert 60 < forecast["prediction"][1] < 100
    assert np.isfinite(forecast.select("lower", "upper").to_numpy()).all()
    assert any("y_lag" in note and "missing" in note for note in fit.notes)


def test_missing_steps_are_not_zeros():
    truth, y = make_seasonal_panel()
    y[np.random.default_rng(1).random(y.shape) < 0.15] = np.nan
    assert np.abs(predict_values(y[:, :84], 12) / truth[:, 84:] - 1).mean() < 0.03


@pytest.mark.parametrize("model", ["linear", "blend"])
def test_constant_series_has_constant_forecast(model):
    _, y = make_seasonal_panel()
    y[0], y[1], y[2], y[3] = 0, 7.25, -3, 7.25
    y[3, :60] = np.nan
    promotion = np.random.default_rng(0).random((30, 102)) < 0.2
    y[4:] *= 1 + promotion[4:, :96]
    fit = make_forecaster(model=model, features="on").fit(to_long_frame(y, on=promotion))
    forecast = fit.predict(to_long_frame(np.ones((30, 102)), on=promotion), level=0.9)
    for name in ("prediction", "lower", "upper"):
        assert forecast[name][:24].to_list() == np.repeat([0, 7.25, -3, 7.25], 6).tolist()
    assert forecast["prediction"][24:].n_unique() == 26 * 6


def test_nonnegative_series_has_nonnegative_forecast():
    falling = np.linspace(60, 1, 60) + np.random.default_rng(0).uniform(0, 1, 60)
    forecast = make_forecaster(12).fit(to_long_frame([falling, falling - 5])).predict(level=0.9)
    assert forecast.filter(id=0)["lower"].min() == 0
    assert forecast.filter(id=0)["prediction"].min() >= 0
    assert forecast.filter(id=1)["prediction"].min() < -8


@pytest.mark.parametrize("season", [None, 12])
def test_forecast_clips_single_outlier_and_accepts_level_shift(season):
    y = np.random.default_rng(0).normal(10, 0.1, 62)
    y[60:] += 90
    np.testing.assert_allclose(predict_values(y[:61], season=season), 10, atol=3)
    np.testing.assert_allclose(predict_values(y, season=season), 100, atol=5)


def test_forecast_recovers_from_outlier():
    truth, y = make_seasonal_panel(times=132)
    y[0, 50] *= 1e4
    errors = np.abs(predict_values(y[:, :120], 12, season=12) / truth[:, 120:] - 1)
    assert errors[0].mean() < 0.1
    assert errors[1:].mean() < 0.017


@pytest.mark.parametrize("series", [1, 20])
@pytest.mark.parametrize("multiplies", [False, True])
def test_forecast_uses_known_promotion(series, multiplies):
    rng = np.random.default_rng(0)
    on, price = rng.random((series, 240)) < 0.15, rng.uniform(4, 6, (series, 240))
    level = rng.uniform(50, 500, (series, 1)) * (1 + 0.2 * (np.arange(240) % 7 == 0))
    truth = level * (1 + 0.5 * on) * (5 / price) if multiplies else level + 40 * on - 8 * price
    noise = rng.normal(size=truth.shape) * (0.02 * level if multiplies else 2)
    data = to_long_frame(truth + noise, on=on, price=price)
    result = uw.backtest(make_forecaster(7, season=7, features=["on", "price"]), data, start=170)
    assert compute_errors(result).mean() < 1.4 * np.abs(noise).mean()


def test_holidays_improve_ridership_forecasts():
    roles = {"time": "date", "target": "ridership", "horizon": 14}
    forecasters = {
        "plain": uw.Forecaster(**roles),
        "holidays": uw.Forecaster(**roles, steps=[uw.steps.Holidays("US")]),
    }
    scores = uw.backtest(forecasters, uw.datasets.chicago(), start="2014-01-01").scores()
    mae = dict(scores.select("model", "mae").iter_rows())
    assert mae["holidays"] < 0.95 * mae["plain"] < 0.85 * mae["seasonal"]


@pytest.mark.parametrize("model", ["trees", "blend"])
def test_trees_fit_interaction(model):
    rng = np.random.default_rng(0)
    heat, wind = rng.uniform(-2, 2, (2, 10, 200))
    noise, features = rng.normal(0, 0.3, heat.shape), ["heat", "wind"]
    data = to_long_frame(20 + 3 * (heat * wind > 0) + noise, heat=heat, wind=wind)
    linear, other = (
        compute_errors(
            uw.backtest(make_forecaster(2, features=features, model=name), data, start=160)
        ).mean()
        for name in ("linear", model)
    )
    assert other < 0.7 * linear


def test_estimator_without_sample_weights_is_reported():
    truth, y = make_seasonal_panel(5)
    fit = make_forecaster(12, model=KNeighborsRegressor(30)).fit(to_long_frame(y[:, :84]))
    np.testing.assert_allclose(fit.predict()["prediction"], truth[:, 84:].ravel(), rtol=0.12)
    assert "takes no weights" in str(fit)


def test_update_accepts_late_group_and_rejects_duplicates():
    data = to_long_frame(make_seasonal_panel(4)[1])
    is_late = (pl.col("id") == 2) & (pl.col("t") > 90)
    fit = make_forecaster(season=12).fit(data.filter(~is_late)).update(data.filter(is_late))
    expected = make_forecaster(season=12).fit(data).predict()["prediction"]
    np.testing.assert_allclose(fit.predict()["prediction"], expected, rtol=0.01)
    with pytest.raises(uw.UpweightError, match=r"(?s)5 rows no later.*\(91, 2\)"):
        fit.update(data.filter(is_late))


def test_predict_keeps_frame_type_and_column_names():
    data = (
        to_long_frame(make_seasonal_panel(2)[1])
        .rename({"id": "prediction"})
        .cast({"prediction": pl.Int8})
    )
    fit = uw.Forecaster("t", "y", group="prediction", horizon=2).fit(data.to_pandas())
    forecast = fit.predict()
    assert list(forecast.columns) == ["t", "prediction", "prediction_"]
    assert forecast["prediction"].dtype == np.int8


def test_predict_names_missing_future_rows():
    y = make_seasonal_panel(2)[1]
    fit = make_forecaster(2, features="price").fit(to_long_frame(y, price=np.cos(y)))
    assert fit.future().rows() == [(96, 0, None), (97, 0, None), (96, 1, None), (97, 1, None)]
    future = fit.future().with_columns(price=pl.Series([0.1, 0.2, 0.3, 0.4]))
    assert fit.predict(future.reverse()).equals(fit.predict(future))
    for table, message in [
        (None, r"needs 'price' for 4 future rows.*fit.future\(\)"),
        (future[:3], r"lacks 1 row.*\(97, 1\)"),
        (future[[0, 0, 1, 2, 3]], r"repeats 1 row.*\(96, 0\)"),
        (future.with_columns(pl.col("price").replace(0.2, None)), r"'price' is missing.*\(97, 0\)"),
        (future.drop("price"), "no column 'price'"),
    ]:
        with pytest.raises(uw.UpweightError, match="(?s)" + message):
            fit.predict(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"horizon": value}, "horizon=.* whole number")
            for value in (0, -1, 1.5, "1y", True, 10**9)
        ),
        *(({"season": value}, "season=") for value in (0, 52.18, "weekly", (2, 3, 4))),
        ({"model": "tree"}, "Did you mean 'trees'"),
        ({"model": LogisticRegression()}, "is a classifier"),
        ({"step": "daily"}, "not a duration"),
        ({"aggregate": "total"}, "aggregate="),
    ],
)
def test_forecaster_rejects_invalid_arguments(options, message):
    with pytest.raises(uw.UpweightError, match=message):
        make_forecaster(**options)


@pytest.mark.parametrize("call", [uw.Forecaster.fit, uw.backtest])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: pl.concat([rows, rows[3]]), r"(?s)repeats within.*\(3, 0\).*group="),
        (lambda rows: rows.with_columns(y=None), "null in every row"),
        (lambda rows: rows.with_columns(y=pl.lit("a")), "should hold numbers"),
        (lambda rows: rows.with_columns(y=1 / pl.col("y")), "infinite"),
        (lambda rows: rows.drop("id"), "no column 'id'"),
        (lambda rows: rows.clear(), "no rows"),
    ],
)
def test_fit_and_backtest_reject_invalid_tables(call, change, message):
    with pytest.raises(uw.UpweightError, match=message):
        call(make_forecaster(), change(to_long_frame(np.arange(20.0))))


def test_fit_and_backtest_report_leaking_feature():
    y, noise = np.random.default_rng(0).normal(size=(2, 3, 80))
    rows, forecaster = (
        to_long_frame(y, copy=2 * y + 1, other=noise),
        make_forecaster(features=["copy", "other"]),
    )
    with pytest.warns(uw.UpweightWarning, match="'copy' rebuilds 'y'"):
        fit = forecaster.fit(rows)
    with pytest.warns(uw.UpweightWarning, match="'copy' rebuilds 'y'"):
        result = uw.backtest(forecaster, rows)
    assert "Likely leak: 'copy'" in str(fit)
    assert str(result).startswith("Likely leak: 'copy' rebuilds")
    assert not make_forecaster(features="other").fit(rows).leak_columns


def test_fit_and_update_reject_stray_time_unless_allowed():
    days = pl.date_range(date(2024, 1, 1), date(2024, 4, 30), eager=True)
    rows = pl.DataFrame({"t": days, "y": np.arange(len(days)) % 7 + 1.0})
    stray = pl.DataFrame({"t": [date(2042, 5, 1)], "y": [3.0]})
    forecaster, message = uw.Forecaster("t", "y", horizon=1), r"(?s)row 0 .*2042-05-01.*allow_gap"
    fit = forecaster.fit(rows)
    with pytest.raises(uw.DataError, match=message):
        forecaster.fit(pl.concat([stray, rows]))
    with pytest.raises(uw.DataError, match=message):
        fit.update(stray)
    with pytest.warns(uw.UpweightWarning, match="beyond the rest in 1 row"):
        uw.backtest(forecaster, pl.concat([stray, rows]))
    fit.update(stray.with_columns(y=None))
    for allowed in (
        fit.update(stray, allow_gap=True),
        forecaster.fit(pl.concat([stray, rows]), allow_gap=True),
    ):
        assert allowed.predict()["t"].item() == date(2042, 5, 2)
