"""Workers that compress rows find the same outliers as a single process."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from clusters import WORKFLOW, make_dense_table
from streaming import write_parquet_parts
from tables import assert_close

import upweight as uw


@pytest.mark.filterwarnings("ignore:In the rows to predict", "error:The workers could not")
@pytest.mark.parametrize(
    "changes",
    [{"features": ["x0", "x1", "nullable"], "importance": "weight"}, {"group": "shop"}],
    ids=str,
)
def test_distributed_outliers_match_in_memory(client, tmp_path, changes):
    workflow, options = replace(WORKFLOW, **changes), {"client": client, "chunk_rows": 800}
    index = pl.int_range(pl.len())
    rows = make_dense_table().with_columns(
        pl.col("y") + 1e5 * index.is_in([7, 3000]),
        pl.col("x0") - 1e4 * index.is_in([1500, 1501]),
        pl.col("x1") + 1e3 * (pl.col("t") == 30) + 1e4 * pl.col("t").is_between(41, 49),
    )
    directory, new = write_parquet_parts(rows, tmp_path / "rows"), rows.tail(50).with_columns(t=60)

    actual, expected = workflow.fit(directory, **options), workflow.fit(rows)

    assert set(expected.get_outliers()["column"]) == {"x0", "x1", "y"}
    assert "omits 1 run" in str(actual)
    assert_close(actual.coefficients(), expected.coefficients(), 1e-7)
    assert_close(actual.get_outliers(), expected.get_outliers())
    assert_close(actual.predict(new, 0.9), expected.predict(new, 0.9), 1e-7)
    assert_close(
        uw.backtest(workflow, directory, **options).scores(),
        uw.backtest(workflow, rows).scores(),
        1e-7,
    )


@pytest.mark.filterwarnings("ignore:In the rows to predict", "error:The workers could not")
@pytest.mark.parametrize("null_times", [(0, 0), (0, 9), (20, 21), (30, 50)], ids=str)
def test_distributed_complete_case_model_matches_in_memory(client, tmp_path, null_times):
    workflow, options = (
        replace(WORKFLOW, features=["x0", "x1"]),
        {"client": client, "chunk_rows": 800},
    )
    rows = make_dense_table().with_columns(pl.when(~pl.col("t").is_between(*null_times)).then("x1"))
    directory, new = (
        write_parquet_parts(rows, tmp_path / "rows"),
        rows[1000:1050].with_columns(t=60),
    )

    actual, expected = workflow.fit(directory, **options), workflow.fit(rows)

    assert_close(actual.coefficients(), expected.coefficients(), 1e-7)
    assert_close(actual.predict(new, 0.9), expected.predict(new, 0.9), 1e-7)


@pytest.mark.filterwarnings("error:The workers could not")
@pytest.mark.parametrize("chunk_rows", [800, 3000])
def test_distributed_long_run_matches_in_memory(client, tmp_path, chunk_rows):
    rng, time = np.random.default_rng(0), np.arange(9000) // 50
    x, noise = rng.normal(size=(2, len(time)))
    rows = pl.DataFrame({"t": time, "x": x, "y": x + noise + 1e4 * (abs(time - 90) < 22)})
    workflow, directory = uw.Workflow("t", "y"), write_parquet_parts(rows, tmp_path / "rows")

    actual = workflow.fit(directory, client=client, chunk_rows=chunk_rows)

    assert "omits 1 run" in str(actual)
    assert_close(actual.coefficients(), workflow.fit(rows).coefficients(), 1e-7)
