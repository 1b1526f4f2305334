"""Shards of series or groups give the same results on two workers as in one process."""

from dataclasses import replace

import polars as pl
import pytest
from shards import FORECASTER, make_sales_panel, use_small_shards
from streaming import write_parquet_parts
from tables import assert_close

import upweight as uw

ROWS = make_sales_panel()


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    use_small_shards(monkeypatch)


def test_forecast_on_workers_matches_one_process(client, tmp_path, monkeypatch):
    rows, forecaster = ROWS.with_columns(kind=pl.lit("old")), replace(FORECASTER, features=["kind"])
    local = forecaster.fit(rows)
    future = local.future().with_columns(kind=pl.lit("new"))
    with pytest.warns(uw.UpweightWarning, match="That level is new"):
        expected = local.predict(future, 0.9)
    fit = forecaster.fit(write_parquet_parts(rows, tmp_path / "rows"), client=client)
    monkeypatch.delattr("upweight.forecast.fit.train_model")  # only workers can train now

    with pytest.warns(uw.UpweightWarning, match="That level is new"):
        assert_close(fit.predict(future, 0.9), expected, 1e-12)
    with pytest.raises(uw.DataError, match=r"(?s)lacks 1 row.*shard 3 of 3"):
        local.predict(future[:-1].with_columns(kind=pl.lit("old")), client=client)


def test_tracking_on_workers_matches_one_process(client, tmp_path):
    directory, options = (
        write_parquet_parts(ROWS, tmp_path / "rows"),
        {"client": client, "chunk_rows": 300},
    )
    line, long = ("day", "price", "sales", "item"), {"group": "item", "value": "sales"}

    assert_close(uw.slopes(directory, *line, **options).history, uw.slopes(ROWS, *line).history)
    assert_close(
        uw.covariance(directory, "day", **long, **options).covariance(),
        uw.covariance(ROWS, "day", **long).covariance(),
    )
