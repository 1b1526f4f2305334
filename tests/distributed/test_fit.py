"""A fit or an update on two workers equals one in a single process."""

from dataclasses import replace

import polars as pl
import pytest
from clusters import WORKFLOW, make_dense_table
from numpy.testing import assert_array_equal
from streaming import write_parquet_parts
from tables import assert_close

import upweight as uw
from upweight.steps import PCA, Lag


@pytest.mark.filterwarnings(
    "ignore:In the rows to predict",
    r"ignore:.* had (no label yet|too little history|not been seen)",
    "error:The workers could not",
)
@pytest.mark.parametrize(
    "changes",
    [
        {
            "features": ["x0", "kind", "nullable", "shifted"],
            "importance": "weight",
            "label_delay": 3,
        },
        {"group": "shop", "features": ["x0", "shop"], "frequency": "count"},
        {"group": "shop", "decay": 6, "steps": [PCA(components=1)]},
        {"group": "site", "decay": None, "steps": [Lag("x0", rows=1)]},
    ],
)
def test_distributed_fit_and_update_match_in_memory(client, tmp_path, changes):
    workflow, options = replace(WORKFLOW, **changes), {"client": client, "chunk_rows": 800}
    rows = make_dense_table().with_columns(site=pl.int_range(pl.len()).over("t"))
    train, update, test = (rows.filter(pl.col("t") // 25 == part) for part in range(3))
    actual = workflow.fit(write_parquet_parts(train, tmp_path / "train"), **options)
    actual = actual.update(write_parquet_parts(update, tmp_path / "update"), **options)
    expected = workflow.fit(train).update(update)

    assert_close(actual.predict(test, 0.9), expected.predict(test, 0.9), 1e-9)
    assert_close(actual.coefficients(), expected.coefficients(), 1e-8)
    assert str(actual) == str(expected)
    assert_array_equal(actual.last_label_ticks, expected.last_label_ticks)
    with pytest.raises(uw.DataError, match="count twice"):
        actual.update(tmp_path / "update", **options)


@pytest.mark.filterwarnings("error:The workers could not")
def test_distributed_update_of_deferred_fit_matches_in_memory(client, tmp_path):
    rows, workflow = make_dense_table(), replace(WORKFLOW, decay=6)
    train, update, test = (rows.filter(pl.col("t") // 25 == part) for part in range(3))
    fit = workflow.fit(train)
    actual = fit.update(
        write_parquet_parts(update, tmp_path / "update"), client=client, chunk_rows=800
    )

    assert_close(actual.predict(test, 0.9), fit.update(update).predict(test, 0.9), 1e-9)
    assert_close(actual.coefficients(), fit.update(update).coefficients(), 1e-8)


def test_distributed_update_rejects_gap_before_first_chunk(client, tmp_path):
    rows = make_dense_table()
    fit = WORKFLOW.fit(rows)
    directory = write_parquet_parts(rows.with_columns(pl.col("t") + 10_000), tmp_path / "rows")

    with pytest.raises(uw.DataError, match="holds 10000"):
        fit.update(directory, client=client, chunk_rows=800)
    updated = fit.update(directory, client=client, chunk_rows=800, allow_gap=True)
    assert updated.summary()["last_label"] == 10_059


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"group": "shop", "per_group": True}, "each group's own fit"),
        ({"decay": uw.Window(9)}, "learned, exponential or none"),
    ],
)
def test_unsupported_model_is_fitted_locally_with_warning(client, tmp_path, changes, reason):
    rows, workflow = make_dense_table(), replace(WORKFLOW, **changes)
    test = rows.tail(50).with_columns(t=60)

    with pytest.warns(uw.UpweightWarning, match=reason):
        actual = workflow.fit(
            write_parquet_parts(rows, tmp_path / "rows"), client=client, chunk_rows=800
        )
    assert_close(actual.predict(test), workflow.fit(rows).predict(test), 1e-9)
