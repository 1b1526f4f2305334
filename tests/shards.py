"""Tables and settings for tests of jobs that are split by series or group."""

from datetime import date

import numpy as np
import polars as pl

import upweight as uw

FORECASTER = uw.Forecaster("day", "sales", group="item", horizon=3)


def use_small_shards(monkeypatch, shard_bytes=300_000):
    """Split the tables of these tests into three shards, partly in temporary files."""
    monkeypatch.setattr("upweight.data.shards._MAX_STORE_MEMORY", 8_000)
    for name in "_MAX_UNSHARDED_BYTES", "_MAX_SHARD_BYTES":
        monkeypatch.setattr(f"upweight.data.shards.{name}", shard_bytes)


def make_sales_panel(series_count=30, day_count=49):
    """Daily sales from 1 January 2024, with a weekly cycle and a price effect."""
    rng = np.random.default_rng(0)
    days, items = np.indices((day_count, series_count)).reshape(2, -1)
    price = rng.normal(size=len(days))
    sales = 50 + items + 10 * (days % 7 == 5) - 3 * price + rng.normal(size=len(days))
    rows = pl.DataFrame({"day": days, "item": [f"item {k:02}" for k in items]})
    return rows.with_columns(
        day=pl.lit(date(2024, 1, 1)) + pl.duration(days="day"), price=price, sales=sales
    )
