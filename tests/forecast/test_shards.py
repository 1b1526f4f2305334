"""A large table is forecast in shards of series, whatever its source, order and chunks."""

import pickle
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from shards import FORECASTER, make_sales_panel, use_small_shards
from streaming import write_parquet_parts
from tables import assert_close

import upweight as uw

ROWS, KEYS = make_sales_panel(), ["day", "item"]
PRICED = replace(FORECASTER, features=["price"])
TRAIN, LATER = ROWS.head(42 * 30), ROWS.tail(7 * 30)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    use_small_shards(monkeypatch)


def forecast_unsharded(forecaster, rows, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("upweight.data.shards._MAX_UNSHARDED_BYTES", np.inf)
        return forecaster.fit(rows).predict(*arguments)


def test_each_shard_equals_a_fit_of_every_third_series():
    fit, items = PRICED.fit(TRAIN), TRAIN["item"].unique().sort()
    samples = (TRAIN.filter(pl.col("item").is_in(items[k::3].implode())) for k in range(3))
    expected = pl.concat(forecast_unsharded(PRICED, rows, LATER, 0.8) for rows in samples)

    assert fit.summary()["shards"] == 3
    assert_close(fit.predict(LATER, 0.8), expected.sort("item", "day"), 1e-12)


def test_forecasts_do_not_depend_on_source_order_or_chunks(tmp_path):
    expected = PRICED.fit(TRAIN).predict(LATER, 0.8)
    by_time = write_parquet_parts(TRAIN.sort("day"), tmp_path / "by_time")
    by_series = write_parquet_parts(TRAIN.sort("item"), tmp_path / "by_series")
    future = write_parquet_parts(LATER, tmp_path / "future")
    shuffled = TRAIN.sample(fraction=1, shuffle=True, seed=0).lazy()

    for source, chunk_rows in (by_time, 100), (by_series, 333), (shuffled, 500), (by_time, None):
        actual = PRICED.fit(source, chunk_rows=chunk_rows).predict(future, 0.8)
        assert_frame_equal(actual, expected, check_exact=True)
    from_pandas = PRICED.fit(TRAIN.to_pandas()).predict(LATER.to_pandas(), 0.8)
    assert from_pandas["upper"].tolist() == expected["upper"].to_list()


def test_forecasts_do_not_depend_on_thread_count(tmp_path, monkeypatch):
    monkeypatch.setattr("upweight.data.shards._SLICE_ROW_COUNT", 150)
    monkeypatch.setattr("upweight.data.key_numbering._SLICE_ROW_COUNT", 128)
    source, forecasts = write_parquet_parts(TRAIN, tmp_path / "rows"), []
    for count in "1", "3":
        monkeypatch.setenv("UPWEIGHT_THREADS", count)
        forecasts.append(PRICED.fit(source).predict(LATER, 0.8))
    assert_frame_equal(*forecasts, check_exact=True)


@pytest.mark.parametrize("name", ["forecasts.parquet", "forecasts"])
@pytest.mark.parametrize("series_count", [5, 30])
def test_output_holds_the_forecasts(tmp_path, name, series_count):
    rows = make_sales_panel(series_count).cast({"item": pl.Categorical})
    fit = FORECASTER.fit(write_parquet_parts(rows, tmp_path / "rows"), chunk_rows=100)
    actual = fit.predict(level=0.9, output=tmp_path / name).collect()

    assert_frame_equal(actual, FORECASTER.fit(rows).predict(level=0.9), check_row_order=False)


def make_calendar_case(name):
    day, item = pl.col("day"), pl.col("item")
    is_last_item = item == "item 29"  # in the third shard
    match name:
        case "one series is newest":
            return {}, ROWS.filter(is_last_item | (day < date(2024, 2, 15)))
        case "one series is oldest":
            return {}, ROWS.filter(is_last_item | (day > date(2024, 1, 4)))
        case "one series has weekends":
            return {}, ROWS.filter(is_last_item | (day.dt.weekday() < 6))
        case "each series has its weekday":
            days = (day - date(2024, 1, 1)) * 7 + pl.duration(
                days=is_last_item * 4 + (item > "item 10")
            )
            return {}, ROWS.with_columns(day=pl.lit(date(2024, 1, 1)) + days)
        case "sums of partial weeks":
            rows = ROWS.filter(day.is_between(date(2024, 1, 4), date(2024, 2, 13)))
            return {"aggregate": "sum", "step": "1w"}, rows
        case "clock jitter":
            seconds = pl.duration(seconds=pl.int_range(pl.len()) * 7 % 11)
            return {}, ROWS.with_columns(day.cast(pl.Datetime("us")) + seconds)


@pytest.mark.parametrize(
    "name",
    [
        "one series is newest",
        "one series is oldest",
        "one series has weekends",
        "each series has its weekday",
        "sums of partial weeks",
        "clock jitter",
    ],
)
def test_shards_forecast_the_whole_tables_steps(name):
    changes, rows = make_calendar_case(name)
    fit = replace(FORECASTER, **changes).fit(rows)
    actual, expected = fit.predict(), forecast_unsharded(fit.forecaster, rows)

    assert fit.summary()["shards"] > 1
    assert_frame_equal(actual[KEYS], expected[KEYS])
    differences = (actual["prediction"] - expected["prediction"]).abs()
    assert differences.mean() < 0.02 * expected["prediction"].abs().mean()


def test_sums_are_zero_until_the_newest_label_of_any_shard():
    has_row = (pl.col("item") == "item 29") | (pl.col("day") < date(2024, 2, 16))
    with_zeros = ROWS.with_columns(pl.col("sales") * has_row)
    actual = replace(FORECASTER, aggregate="sum").fit(ROWS.filter(has_row)).predict()

    assert_close(actual, FORECASTER.fit(with_zeros).predict(), 1e-12)


def test_update_and_reload_equal_a_new_fit(tmp_path):
    train = TRAIN.filter(pl.col("item") != "item 07")
    planned = LATER.with_columns(sales=pl.lit(None, pl.Float64))
    FORECASTER.fit(pl.concat([train, planned])).save(tmp_path / "sales.fit")
    fit = uw.load(tmp_path / "sales.fit").update(write_parquet_parts(LATER, tmp_path / "later"))
    expected = FORECASTER.fit(pl.concat([train, LATER])).predict()

    assert_frame_equal(fit.predict(), expected, check_exact=True)
    assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(), expected, check_exact=True)
    assert fit.summary()["rows_used"] == train.height + LATER.height
    (tmp_path / "sales.fit.rows").unlink()
    with pytest.raises(uw.StorageError, match=r"without that file"):
        uw.load(tmp_path / "sales.fit").predict()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TRAIN.tail(1), "count twice"),
        (pl.concat([LATER, LATER.tail(1)]), "repeats within"),
        (LATER.with_columns(pl.col("day") + timedelta(days=70_000)), "2215"),
    ],
)
def test_update_rejects_invalid_rows(rows, message):
    with pytest.raises(uw.DataError, match=message):
        FORECASTER.fit(TRAIN).update(rows)


def test_error_in_a_later_shard_leaves_no_output(tmp_path):
    fit = FORECASTER.fit(pl.concat([ROWS, ROWS.filter(item="item 29").tail(1)]))

    with pytest.raises(uw.DataError, match=r"(?s)item 29.*shard 3 of 3"):
        fit.predict(output=tmp_path / "forecasts.parquet")
    assert not list(tmp_path.iterdir())


def test_stray_time_in_a_later_shard_is_rejected_by_fit():
    stray = ROWS.filter(item="item 29").tail(1).with_columns(day=date(2204, 2, 19))

    with pytest.raises(uw.DataError, match="2204"):
        FORECASTER.fit(pl.concat([ROWS, stray]))


def test_totals_explanations_and_future_cover_every_series():
    fit = PRICED.fit(TRAIN)
    forecasts = fit.predict(LATER)
    sums = fit.explain_predictions(LATER).group_by("row").agg(pl.sum("contribution")).sort("row")

    assert sums["contribution"].to_list() == pytest.approx(forecasts["prediction"].to_list())
    assert fit.predict_totals(future=LATER).item() == pytest.approx(forecasts["prediction"].sum())
    assert_close(
        fit.predict_totals("item", future=LATER),
        forecasts.group_by("item").agg(pl.sum("prediction")).sort("item"),
    )
    assert_frame_equal(fit.future()[KEYS], forecasts[KEYS])
    assert "1,260 in 30 series" in repr(fit)
    with pytest.raises(uw.LimitError, match="3 shards"):
        fit.predict_totals(quantiles=[0.9], future=LATER)


def test_warning_from_every_shard_is_issued_once():
    fit = replace(FORECASTER, features=["kind"]).fit(TRAIN.with_columns(kind=pl.lit("old")))

    with pytest.warns(uw.UpweightWarning, match="That level is new") as caught:
        fit.predict(LATER.with_columns(kind=pl.lit("new")))
    assert len(caught) == 1
