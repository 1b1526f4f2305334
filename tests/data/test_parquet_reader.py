import io
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.data.parquet_reader import scan_parquet_source

READERS = {
    "read": lambda path: uw.read(path, quiet=True),
    "read bytes": lambda path: uw.read(io.BytesIO(path.read_bytes()), quiet=True),
    "scan": lambda path: scan_parquet_source(path).collect(),
}


def make_pandas_frame(row_count=200):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, row_count))
    return pd.DataFrame({"t": range(row_count), "x": x, "y": y})


def test_fit_ignores_unnamed_pandas_index(tmp_path):
    frame = make_pandas_frame()
    frame[frame["x"].abs() < 1.5].to_parquet(tmp_path / "rows.parquet")
    fit = uw.Workflow("t", "y", decay=None).fit(tmp_path / "rows.parquet")
    assert list(fit.coefficients()["term"]) == ["(Intercept)", "x"]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_scan_ignores_pandas_index_that_only_some_files_store(tmp_path, names):
    frame = make_pandas_frame()
    frame.iloc[[0, 1, 5]].to_parquet(tmp_path / f"{names[0]}.parquet")
    frame[10:].to_parquet(tmp_path / f"{names[1]}.parquet")
    actual = scan_parquet_source(tmp_path).collect()
    assert (actual.columns, actual.height) == (["t", "x", "y"], 193)


@pytest.mark.parametrize("reader", READERS)
def test_parquet_restores_named_range_index(tmp_path, reader):
    index = pd.RangeIndex(2000, 2015, 5, name="year")
    pd.DataFrame({"y": [1, 2, 3]}, index).to_parquet(tmp_path / "a.parquet")
    assert READERS[reader](tmp_path / "a.parquet")["year"].to_list() == [2000, 2005, 2010]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "W", "W-WED", "D", "h"])
def test_parquet_converts_periods_to_start_times(tmp_path, frequency, reader):
    periods = pd.period_range("1969-11-05", periods=70, freq=frequency, name="t")
    pd.DataFrame({"y": 1.0}, periods).to_parquet(tmp_path / "a.parquet")
    assert READERS[reader](tmp_path / "a.parquet")["t"].to_list() == list(periods.to_timestamp())


def test_fit_treats_integer_categorical_in_parquet_as_in_memory(tmp_path):
    frame = make_pandas_frame(120).assign(
        c=pd.Categorical([1, 2, 3] * 40), g=pd.Categorical([7, 8] * 60)
    )
    frame["y"] += [0, 30, 10] * 40
    frame.to_parquet(tmp_path / "a.parquet")
    workflow = uw.Workflow("t", "y", group="g", decay=None)
    actual, expected = (workflow.fit(data).predict(frame) for data in (tmp_path, frame))
    assert_allclose(actual["prediction"], expected["prediction"])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("offset", "hours"), [("+05:30", 5.5), ("+02:00", 2), ("-03:30", 0)])
def test_parquet_accepts_fixed_utc_offset(tmp_path, offset, hours, reader):
    times = pd.to_datetime([f"2024-01-0{day}T09:00:00{offset}" for day in (1, 2)])
    pd.DataFrame({"t": times}).to_parquet(tmp_path / "a.parquet")
    actual = READERS[reader](tmp_path / "a.parquet")["t"].to_list()
    assert (actual, actual[0].utcoffset()) == (list(times), timedelta(hours=hours))


def test_fit_streams_partitioned_files_with_fixed_utc_offset(tmp_path):
    frame = make_pandas_frame().assign(
        t=pd.date_range("2024-01-01T09:00+05:45", periods=200), part=["a"] * 100 + ["b"] * 100
    )
    frame.to_parquet(tmp_path, partition_cols=["part"])
    workflow = uw.Workflow("t", "y", decay="30d")
    actual, expected = workflow.fit(tmp_path, chunk_rows=60), workflow.fit(frame)
    assert_allclose(actual.predict(frame)["prediction"], expected.predict(frame)["prediction"])


@pytest.mark.parametrize("name", ["b.PARQUET", "b.pq", "000000_0"])
def test_scan_reads_every_parquet_file_of_directory(tmp_path, name):
    pl.DataFrame({"t": [1]}).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"t": [2]}).write_parquet(tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    assert sorted(scan_parquet_source(tmp_path).collect()["t"]) == [1, 2]


@pytest.mark.parametrize("name", ["more.csv", "_b.parquet", ".b.parquet"])
def test_scan_warns_about_skipped_file(tmp_path, name):
    pl.DataFrame({"t": [1]}).write_parquet(tmp_path / "a.parquet")
    (tmp_path / name).write_text("t\n2\n")
    with pytest.warns(uw.UpweightWarning, match=f"Skipped 1 file .*'{name}'"):
        assert scan_parquet_source(tmp_path).collect().height == 1
