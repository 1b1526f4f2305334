"""Slopes in shards of groups, and covariances in chunks of time."""

import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from shards import make_sales_panel, use_small_shards
from streaming import write_parquet_parts
from tables import assert_close

import upweight as uw

# The first item starts late, the second ends early, and some prices are missing.
ROWS = (
    make_sales_panel()
    .remove(pl.col("item") == "item 00", pl.col("day").dt.month() == 1)
    .remove(pl.col("item") == "item 01", pl.col("day").dt.month() == 2)
    .with_columns(pl.when(pl.col("price") < 2).then("price"))
)
SLOPE_ARGUMENTS = {"time": "day", "x": "price", "y": "sales", "group": "item"}


@pytest.mark.parametrize("output", [None, "slopes.parquet", "slopes"])
def test_sharded_slopes_with_explicit_decay_equal_unsharded(monkeypatch, tmp_path, output):
    expected = uw.slopes(ROWS, **SLOPE_ARGUMENTS, decay="9d")
    use_small_shards(monkeypatch, 400_000)
    directory = write_parquet_parts(ROWS.sort("item"), tmp_path / "rows")
    actual = uw.slopes(
        directory,
        **SLOPE_ARGUMENTS,
        decay="9d",
        chunk_rows=200,
        output=output and tmp_path / output,
    )

    assert_close(actual.history, expected.history, 1e-9)
    assert_close(actual.latest, expected.latest, 1e-9)
    assert actual.notes == [*expected.notes, "The groups were tracked in 3 shards."]
    assert actual.verdict == expected.verdict


def test_sharded_slopes_learn_a_decay_from_every_third_group(monkeypatch):
    items = ROWS["item"].unique().sort()
    samples = (ROWS.filter(pl.col("item").is_in(items[k::3].implode())) for k in range(3))
    expected = pl.concat([uw.slopes(rows, **SLOPE_ARGUMENTS).history for rows in samples])
    use_small_shards(monkeypatch, 400_000)

    assert_close(uw.slopes(ROWS, **SLOPE_ARGUMENTS).history, expected.sort("day", "item"), 1e-12)


@pytest.mark.parametrize("is_long", [True, False])
def test_streamed_covariance_equals_in_memory(tmp_path, is_long):
    rows = ROWS.sort("item") if is_long else ROWS.pivot("item", index="day", values="sales")
    arguments = {"prices": True} | ({"group": "item", "value": "sales"} if is_long else {})
    expected = uw.covariance(rows, "day", **arguments)
    directory = write_parquet_parts(rows, tmp_path / "rows")

    for chunk_rows in rows.height // 5, None:
        actual = uw.covariance(directory, "day", **arguments, chunk_rows=chunk_rows)
        assert actual.names == expected.names
        assert_array_equal(actual.matrix(), expected.matrix())
        assert_frame_equal(actual.volatility(), expected.volatility(), check_exact=True)


def test_streamed_covariance_rejects_repeated_time():
    rows = pl.concat([ROWS, ROWS.tail(1)])

    with pytest.raises(
        uw.DataError, match=r"(?s)'item 29' has more than one row.*within the chunk"
    ):
        uw.covariance(rows, "day", group="item", value="sales", chunk_rows=300)
