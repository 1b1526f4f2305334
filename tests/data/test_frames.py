import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.data.frames import to_polars, to_series
from upweight.data.roles import GroupIndex


@pytest.mark.parametrize("offset", ["+05:30", "-03:30", "+01:23", "+02:00"])
def test_fit_accepts_fixed_utc_offset(offset):
    times = pd.to_datetime([f"2024-01-{day:02}T09:00:00{offset}" for day in range(1, 30)])
    frame = pd.DataFrame({"t": times, "y": np.arange(29.0) % 5})
    actual = uw.Workflow("t", "y").fit(frame[:20]).predict(frame[20:])["t"]
    assert list(actual) == list(times[20:])


@pytest.mark.parametrize("offset", ["+05:30", "+05:45", "+09:30", "-09:30", "+04:30", "+06:30"])
def test_to_series_keeps_local_hour_of_fixed_utc_offset(offset):
    times = pd.date_range(f"1990-01-01T00:00{offset}", periods=200, freq="67D")
    assert to_series(times, "t").dt.hour().to_list() == [0] * 200


@pytest.mark.parametrize(("first_id", "dtype"), [(-(2**60), "Int64"), (2**63, "UInt64")])
def test_predict_keeps_large_group_ids_beside_missing_value(first_id, dtype):
    ids = pd.array([first_id + 1, first_id + 2, None] * 20, dtype)
    frame = pd.DataFrame({"t": np.arange(60) // 3, "id": ids, "y": np.arange(60.0) % 3})
    actual = uw.Workflow("t", "y", group="id", decay=5).fit(frame).predict(frame.tail(3))
    pd.testing.assert_series_equal(actual["id"], frame["id"].tail(3))


@pytest.mark.filterwarnings("ignore:.*had not been seen in training ..\\(missing")
@pytest.mark.parametrize(
    ("training_values", "new_values"), [([1, 2, 3], [3, 1, None]), ([1, None, 3], [3, 1, 1])]
)
def test_predict_matches_integer_categories_beside_missing_value(training_values, new_values):
    categories = pd.Series(training_values * 40).astype("category")
    frame = pd.DataFrame({"t": range(120), "c": categories, "y": [0.0, 10, 20] * 40})
    frame["y"] += np.random.default_rng(0).normal(0, 0.5, 120)
    new = pd.DataFrame({"t": 120, "c": pd.Series(new_values).astype("category")})
    actual = uw.Workflow("t", "y", decay=None).fit(frame).predict(new)["prediction"]
    assert_allclose(actual[:2], [20, 0], atol=0.5)


@pytest.mark.parametrize("keep_nan", [False, True])
def test_to_polars_copies_wide_pandas_frame(keep_nan):
    data = pd.DataFrame(np.arange(36.0).reshape(3, 12)).assign(count=[1, 2, 3], name=list("abc"))
    data.loc[1, [0, 5]] = np.nan
    expected = pl.from_pandas(data.rename(columns=str), nan_to_null=not keep_nan)
    expected = pl.DataFrame(expected.to_dict(as_series=False)).with_columns(
        pl.col("0").fill_nan(None)
    )

    actual = to_polars(data, expected.columns[::-1], ["0"], keep_nan=keep_nan)
    data.loc[0, 3] = -1.0

    assert actual.equals(expected[expected.columns[::-1]])


@pytest.mark.parametrize("names", [["text"], ["number", "flag"]])
def test_large_group_index_finds_each_key_and_no_other(names):
    numbers = pl.int_range(70_000, eager=True).shuffle(seed=0).alias("number")
    rows = numbers.to_frame().with_columns(
        text=pl.when(pl.col("number") != 5).then(pl.format("warehouse item {}", "number")),
        flag=pl.col("number") % 2 == 0,
    )
    groups = GroupIndex.from_keys(rows.sort("number").head(60_000).select(names))

    assert groups.get_indices(rows).tolist() == [n if n < 60_000 else -1 for n in numbers]


@pytest.mark.parametrize("dtype", [pl.Int8, pl.Int64, pl.UInt64])
def test_group_index_orders_integer_keys_by_first_tick(dtype):
    keys, ticks = [7, 5, 9, 5, 7, 3, 9, 9], np.array([2.0, 2, 3, 4, 4, 5, 1, 6])
    rows = pl.DataFrame({"g": pl.Series(keys, dtype=dtype)})

    groups = GroupIndex.create_empty(rows, ["g"]).add_groups(rows, ticks)

    queries = pl.DataFrame({"g": [9, 5, 7, 3, 4, 2, 10, 2**63 - 1, None] * 20})
    assert groups.keys["g"].to_list() == [9, 5, 7, 3]
    for frame in queries, queries.fill_null(0):
        assert groups.get_indices(frame).tolist() == [0, 1, 2, 3, -1, -1, -1, -1, -1] * 20
