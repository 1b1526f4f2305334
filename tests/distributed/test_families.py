"""Every family, pooled or per group, gives its in-memory result in chunks and on a cluster."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from clusters import WORKFLOW, make_dense_table
from streaming import assert_same_result, write_parquet_parts
from tables import assert_close

import upweight as uw

PER_GROUP = {"group": "shop", "per_group": True}


def make_family_table(family):
    rows, rng = make_dense_table(time_count=30, rows_per_time=60), np.random.default_rng(2)
    years = rng.uniform(0.5, 2, rows.height)
    means = years * np.exp(0.4 * rows["x0"].to_numpy())
    counts, sizes = rng.poisson(means), rng.gamma(3, 1 / 3, rows.height)
    labels = {
        "poisson": counts,
        "gamma": means * sizes,
        "tweedie": counts * sizes,
        "multinomial": np.array(["none", "one", "several"])[counts.clip(max=2)],
    }
    return rows.with_columns(y=pl.Series(labels[family]), years=years)


@pytest.mark.filterwarnings("ignore:The workers could not")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("poisson", {"exposure": "years", "group": "shop"}),
        ("poisson", {"exposure": "years", **PER_GROUP}),
        ("gamma", {"exposure": "years"}),
        ("tweedie", {"exposure": "years", **PER_GROUP}),
        ("multinomial", {}),
        ("multinomial", PER_GROUP),
    ],
)
def test_family_on_cluster_matches_in_memory(client, tmp_path, family, changes):
    rows, workflow = make_family_table(family), replace(WORKFLOW, family=family, **changes)
    directory, test = write_parquet_parts(rows, tmp_path / "rows"), rows.tail(50).with_columns(t=30)
    options = {"client": client, "chunk_rows": 300}

    assert_same_result(uw.backtest(workflow, directory, **options), uw.backtest(workflow, rows))
    actual, expected = workflow.fit(directory, **options), workflow.fit(rows)
    assert_close(actual.predict(test), expected.predict(test), 1e-9)
    assert_close(actual.coefficients(), expected.coefficients(), 1e-8)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("poisson", {"exposure": "years"}), ("tweedie", {"decay": 6})],
)
def test_log_link_backtest_is_split_by_group(client, tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr("upweight.distributed.backtest.scheduler.MIN_THREAD_COUNT", 2)
    # Only one shard has rows while the row count passes 512, which starts a replay.
    rows = make_family_table(family)
    rows = rows.filter(~pl.col("t").is_between(7, 22) | (pl.col("shop") == "b"))
    workflow = replace(WORKFLOW, family=family, **PER_GROUP, **changes)
    directory = write_parquet_parts(rows, tmp_path / "rows")
    actual = uw.backtest(workflow, directory, client=client, chunk_rows=60)

    assert "2 shards" in str(actual) and "sequentially" not in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows))
