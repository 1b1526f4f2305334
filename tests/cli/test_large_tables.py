"""The forecast and track commands on streamed Parquet files equal the library in memory."""

import json
from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from shards import FORECASTER, make_sales_panel, use_small_shards
from streaming import write_parquet_parts

import upweight as uw

ROWS = make_sales_panel()
TRAIN, LATER = ROWS.head(42 * 30), ROWS.tail(7 * 30)
FORECAST = "forecast rows --target sales --group item --horizon 3"


@pytest.fixture(autouse=True)
def parquet_files(monkeypatch, tmp_path):
    use_small_shards(monkeypatch)
    write_parquet_parts(TRAIN, tmp_path / "rows")
    LATER.write_parquet(tmp_path / "later.parquet")


def test_forecast_writes_each_shard(run):
    options = "--features price --future later.parquet --level 0.9 --chunk-rows 400"
    result = run(f"{FORECAST} {options} --output forecasts --json --report forecasts.html")
    expected = replace(FORECASTER, features=["price"]).fit(TRAIN).predict(LATER, 0.9)

    assert json.loads(result.out) == {"output": "forecasts", "rows": 90}
    assert "only the first shard: 10 of 30 series" in result.err
    assert_frame_equal(pl.read_parquet("forecasts"), expected, check_row_order=False)


def test_saved_sharded_forecaster_updates_and_predicts(run):
    run(f"{FORECAST} --save sales.fit")
    run("update later.parquet --fit sales.fit")
    run("predict --fit sales.fit --output forecasts.parquet")

    assert_frame_equal(pl.read_parquet("forecasts.parquet"), FORECASTER.fit(ROWS).predict())


def test_track_streams_slopes_and_correlations(run):
    run("track rows --x price --y sales --group item --output slopes.parquet")
    run("track rows --group item --value sales --chunk-rows 400 --output matrix.parquet")
    slopes = uw.slopes(TRAIN, "day", "price", "sales", "item")
    risk = uw.covariance(TRAIN, "day", group="item", value="sales")

    assert_frame_equal(pl.read_parquet("slopes.parquet"), slopes.history, check_row_order=False)
    assert_frame_equal(pl.read_parquet("matrix.parquet"), risk.correlation())


@pytest.mark.parametrize("flags", ["--keep price", "--backtest --workers 2"])
def test_forecast_rejects_flags_that_need_the_whole_table(run, flags):
    error = run(f"{FORECAST} {flags}", status=1).err

    assert f"{flags.split()[0]} needs the whole table" in error


def test_forecast_of_other_series_reads_parquet_future(run):
    TRAIN.filter(item="item 01").write_csv("history.csv")
    result = run(f"{FORECAST} --features price --future later.parquet --history history.csv")

    assert pl.read_csv(result.out.encode())["item"].to_list() == ["item 01"] * 3
