"""Invariants of every forecaster: no look-ahead, and equal results by every path."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.linear_model import Ridge

import upweight as uw

DAYS = pl.date_range(date(2023, 10, 1), date(2024, 1, 28), eager=True)
START, HORIZON = DAYS[85], 7
BOUNDS = ["prediction", "lower", "upper"]
KINDS = {
    "auto": {},
    "given": {"season": 7},
    "none": {"season": None},
    "features": {"season": 7, "features": ["price", "display"], "steps": [uw.steps.Holidays("US")]},
    "lags": {"season": 7, "steps": [uw.steps.Lag("price", ago="7d"), uw.steps.Lag("y", ago="14d")]},
    "past": {"season": 7, "past_features": "price"},
    "pretrained": {"season": 7, "model": "pretrained", "features": "price"},
    "trees": {"season": 7, "model": "trees", "features": "display"},
    "blend": {"season": 7, "model": "blend"},
    "ridge": {"season": 7, "model": Ridge()},
}
LINEAR = ["auto", "given", "none", "features", "lags", "past"]
pytestmark = pytest.mark.usefixtures("fake_checkpoint")


def make_forecaster(kind):
    return uw.Forecaster("day", "y", group="store", horizon=HORIZON, **KINDS[kind])


@pytest.fixture(scope="module")
def sales():
    """Stores that start late, end early, have missing steps and turn negative."""
    rng, stores = np.random.default_rng(0), []
    for name, first, stop in zip("bdace", (0, 0, 40, 83, 0), (120, 70, 120, 120, 120), strict=True):
        t = np.arange(first, stop)
        price = rng.uniform(1, 2, len(t))
        y = rng.uniform(20, 80) * (1 + 0.3 * (t % 7 == 2)) - 8 * price + rng.normal(size=len(t))
        display = np.where(t < 95, rng.choice(["end", "none"], len(t)), "aisle")
        columns = {
            "price": price,
            "display": display,
            "y": y - 2 * t.clip(90) + 180 if name == "e" else y,
        }
        store = pl.DataFrame({"day": DAYS.gather(t), "store": name, **columns})
        stores.append(store.filter((name != "a") | (t % 11 > 0)))
    return pl.concat(stores)


def build_future(fit, sales):
    """Return the actual features, with arbitrary values for the absent rows."""
    known = fit.future().select("day", "store").join(sales, ["day", "store"], "left")
    return known.with_columns(pl.col("price").fill_null(1), pl.col("display").fill_null("end"))


def assert_close(left, right):
    assert_frame_equal(left, right, check_row_order=False, rel_tol=1e-7, abs_tol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_backtest_has_no_look_ahead(kind, sales):
    origin = DAYS[85 + HORIZON]
    is_later = pl.col("day") >= origin
    is_after = pl.col("day") >= DAYS[85 + 2 * HORIZON]
    altered = sales.with_columns(
        y=pl.when(is_later).then(-1e4 * (pl.col("day").dt.day() % 3)).otherwise("y"),
        price=pl.when(is_after).then(99).otherwise("price"),
        display=pl.when(is_after).then(pl.lit("a new level")).otherwise("display"),
    )
    new_store = altered.filter(is_after, store="b").with_columns(store=pl.lit("0"))
    tables = sales, pl.concat([new_store, altered]), sales.filter(~is_after)
    before, after, shorter = (
        uw.backtest(make_forecaster(kind), table, start=START, level=0.8).predictions.drop("actual")
        for table in tables
    )
    assert_close(before.filter(~is_after), after.filter(~is_after))
    assert_close(before.filter(~is_after), shorter)
    assert before["prediction"].mean() != pytest.approx(after["prediction"].mean())


@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
@pytest.mark.parametrize("kind", LINEAR)
@pytest.mark.parametrize("every", [None, "5d"])
def test_backtest_equals_fit_at_each_origin(kind, every, sales):
    forecaster = make_forecaster(kind)
    actual = uw.backtest(forecaster, sales, start=START, every=every, level=0.8).predictions
    assert actual.n_unique(["day", "store"]) == sales.filter(pl.col("day") >= START).height
    for (origin,), rows in actual.group_by("origin"):
        fit = forecaster.fit(sales.filter(pl.col("day") < origin))
        forecast = fit.predict(build_future(fit, sales), level=0.8)
        assert_close(rows.select(forecast.columns), forecast.join(rows, ["day", "store"], "semi"))


def test_backtest_follows_season_detected_at_later_origin():
    t = np.arange(160)
    y = 6.0 * (t % 9 == 0) * (t > 20) + np.random.default_rng(0).normal(size=160)
    data, forecaster = pl.DataFrame({"t": t, "y": y}), uw.Forecaster("t", "y", horizon=20)
    fits = [forecaster.fit(data[:origin]) for origin in range(20, 160, 20)]
    assert (fits[0].seasons, fits[-1].seasons) == ((), (9,))
    actual = uw.backtest(forecaster, data, start=20).predictions
    assert_close(actual.select("t", "prediction"), pl.concat(fit.predict() for fit in fits))


@pytest.mark.parametrize("kind", LINEAR[1:])
def test_update_equals_refit(kind, sales):
    forecaster, day = make_forecaster(kind), pl.col("day")
    first = fit = forecaster.fit(sales.filter(day < DAYS[30]))
    before = first.predict(build_future(first, sales))
    for low, high in (30, 31), (31, 77), (77, 110):
        fit = fit.update(sales.filter(day >= DAYS[low], day < DAYS[high]))
    refitted = forecaster.fit(sales.filter(day < DAYS[110]))
    future = build_future(refitted, sales)
    assert_frame_equal(fit.predict(future, 0.9), refitted.predict(future, 0.9), rel_tol=1e-7)
    assert_close(*(each.predict_totals("store", 0.9, future=future) for each in (fit, refitted)))
    assert_frame_equal(first.predict(build_future(first, sales)), before)


@pytest.mark.parametrize("kind", KINDS)
def test_backtest_ignores_row_order_threads_and_frame_type(kind, sales, monkeypatch):
    def run_backtest(table):
        predictions = uw.backtest(make_forecaster(kind), table, start=START, level=0.8).predictions
        return np.column_stack([predictions[name] for name in BOUNDS])

    expected, order = run_backtest(sales), np.random.default_rng(1).permutation(sales.height)
    indices = np.argsort(order[(sales[order]["day"] >= START).to_numpy()])
    np.testing.assert_allclose(run_backtest(sales[order])[indices], expected, rtol=1e-7)
    monkeypatch.setenv("UPWEIGHT_THREADS", "1")
    monkeypatch.setattr("upweight.forecast.walk_forward._MAX_CHUNK_SIZE", 1)
    in_nanoseconds = sales.with_columns(pl.col("day").cast(pl.Datetime("ns")))
    np.testing.assert_allclose(run_backtest(in_nanoseconds.to_pandas()), expected, rtol=1e-7)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_forecasts_scale_with_target(factor, sales):
    unscaled, scaled = (
        uw.backtest(make_forecaster("features"), table, start=START).predictions["prediction"]
        for table in (sales, sales.with_columns(pl.col("y") * factor))
    )
    np.testing.assert_allclose(scaled / factor, unscaled, rtol=1e-6)


@pytest.mark.parametrize("kind", ["lags", "blend", "past", "pretrained"])
def test_loaded_fit_updates_like_original(kind, sales, tmp_path):
    fit = make_forecaster(kind).fit(sales.filter(pl.col("day") < START))
    fit.save(tmp_path / "a.fit")
    loaded = uw.load(tmp_path / "a.fit")
    assert loaded.history["day"].n_unique() == HORIZON + 7
    later = sales.filter(pl.col("day").is_between(START, DAYS[100]))
    fit, loaded = fit.update(later), loaded.update(later)
    future = build_future(fit, sales)
    assert_frame_equal(loaded.predict(future, 0.9), fit.predict(future, 0.9))
    assert_frame_equal(*(each.predict_totals(None, 0.9, future=future) for each in (loaded, fit)))


def test_wide_panel_forecasts_do_not_depend_on_series_names():
    rng, (t, store) = np.random.default_rng(0), np.indices((40, 300)).reshape(2, -1)
    y = rng.uniform(20, 80, 300)[store] * (1 + 0.3 * (t % 4 == 2)) + rng.normal(size=len(t))
    table = pl.DataFrame({"t": t, "store": store, "y": y}).filter(t >= 10 * (store % 3 == 0))
    forecaster = uw.Forecaster("t", "y", group="store", horizon=6, season=4)
    reverse_names = 299 - pl.col("store")

    renamed = forecaster.fit(table.with_columns(store=reverse_names)).predict(level=0.8)

    assert_close(
        renamed.with_columns(store=reverse_names).sort("store", "t"),
        forecaster.fit(table).predict(level=0.8).sort("store", "t"),
    )


def test_wide_panel_gives_equal_forecasts_by_every_path(monkeypatch):
    """Its pooled rows are a sample. Stores start late, some while closed, and one sells seldom."""
    rng, (t, store) = np.random.default_rng(0), np.indices((60, 150)).reshape(2, -1)
    first_steps = rng.choice([0, 0, 0, 17, 26, 35, 45], 150)[store]
    is_closed = (store % 4 == 0) & (t < first_steps + 3 * (store % 5))
    y = rng.uniform(20, 80, 150)[store] * (1 + 0.3 * (t % 4 == 2)) + rng.normal(size=len(t))
    y *= ~is_closed & ((store != 7) | (rng.random(len(t)) < 0.3))
    table = pl.DataFrame({"t": t, "store": store, "closed": is_closed, "y": y})
    table, time = table.filter(t >= first_steps), pl.col("t")
    forecaster = uw.Forecaster("t", "y", group="store", horizon=6, season=4, features="closed")
    monkeypatch.setenv("UPWEIGHT_THREADS", "1")
    fit = forecaster.fit(table.filter(time < 42))
    expected, totals = fit.predict(table, 0.8), fit.predict_totals(None, 0.8, future=table)

    monkeypatch.setenv("UPWEIGHT_THREADS", "3")
    sizes = {"_MAX_CHUNK_SIZE": 500, "_SEGMENT_CHUNK_COUNT": 3, "_MIN_PARALLEL_SIZE": 0}
    for name, value in sizes.items():
        monkeypatch.setattr(f"upweight.forecast.walk_forward.{name}", value)
    updated = forecaster.fit(table.filter(time < 19))
    for low, high in (19, 20), (20, 37), (37, 42):
        updated = updated.update(table.filter(time >= low, time < high))
    assert_close(updated.predict(table, 0.8), expected)
    assert_close(updated.predict_totals(None, 0.8, future=table), totals)
    backtest = uw.backtest(forecaster, table, start=42, level=0.8).predictions
    assert_close(backtest.join(expected, ["t", "store"], "semi").select(expected.columns), expected)


def test_forecasts_scale_with_target_whose_errors_have_no_representable_square():
    t = np.arange(200)
    y = 5 + t % 7 + np.random.default_rng(0).normal(size=200)
    forecaster = uw.Forecaster("t", "y", horizon=3, season=7)
    expected, actual = (
        forecaster.fit(pl.DataFrame({"t": t, "y": y * factor})).predict(level=0.9)["upper"] / factor
        for factor in (1, 1e-158)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01)
