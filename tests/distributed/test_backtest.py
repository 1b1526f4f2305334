"""A backtest on two workers equals one in a single process."""

import os
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
from clusters import WORKFLOW, make_dense_table
from streaming import assert_same_result, write_parquet_parts
from tables import assert_close, convert_to_dates, make_drifting_data, make_sentinel_data

import upweight as uw
from upweight.cli import main
from upweight.distributed.cluster import connect_cluster
from upweight.steps import PCA, Lag, Step


@pytest.mark.parametrize(
    ("changes", "every"),
    [
        ({}, None),
        ({"features": ["x0", "kind", "nullable"], "importance": "weight", "frequency": "count"}, 3),
        ({"group": "shop", "importance": "weight", "decay": 6}, None),
        (
            {
                "features": ["x0", "kind", "nullable", "shifted", "constant", "duplicate"],
                "label_delay": 3,
            },
            5,
        ),
        ({"group": "shop", "frequency": "count"}, None),
        ({"group": "shop", "per_group": True, "steps": [PCA(components=2)]}, 4),
        ({"group": "shop", "decay": 6, "steps": [PCA(components=1)]}, None),
        ({"decay": uw.Window(9)}, None),
    ],
)
def test_backtest_by_time_matches_in_memory(client, tmp_path, changes, every):
    workflow, rows = replace(WORKFLOW, **changes), make_dense_table()
    directory = write_parquet_parts(rows, tmp_path / "rows")
    actual = uw.backtest(workflow, directory, None, every, client=client, chunk_rows=900)

    assert "Workers compressed" in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows, None, every))


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"group": "shop", "frequency": "count", "label_delay": 3}, None),
        ({"decay": uw.Window(9)}, 5),
        ({"group": "shop", "per_group": True}, 5),
    ],
)
def test_backtest_intervals_match_in_memory(client, tmp_path, monkeypatch, changes, start):
    monkeypatch.setattr("upweight.distributed.backtest.scheduler.MIN_THREAD_COUNT", 2)
    workflow, rows, options = (
        replace(WORKFLOW, **changes),
        make_dense_table(),
        {"every": 4, "level": [0.5, 0.9]},
    )
    directory = write_parquet_parts(rows, tmp_path / "rows")
    actual = uw.backtest(workflow, directory, start, **options, client=client, chunk_rows=900)

    assert "predicted a chunk each" in " ".join(actual.verdict().notes)
    assert_same_result(actual, uw.backtest(workflow, rows, start, **options))


@pytest.mark.parametrize(
    ("changes", "rows_per_time"),
    [
        ({"importance": "count"}, 500),
        ({"features": ["x0", "kind", "nullable"], "label_delay": 3}, 30),
        ({"decay": 6, "group": "shop"}, 30),
    ],
)
def test_backtest_by_group_matches_in_memory(client, tmp_path, changes, rows_per_time):
    rows = make_dense_table(rows_per_time=rows_per_time).with_columns(
        site=pl.int_range(pl.len()) % 7
    )
    workflow = replace(WORKFLOW, **{"group": ["shop", "site"], "per_group": True} | changes)
    actual = uw.backtest(
        workflow,
        write_parquet_parts(rows, tmp_path / "rows"),
        client=client,
        chunk_rows=rows_per_time * 9,
    )

    assert "2 shards" in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows))


@pytest.mark.parametrize(
    ("per_group", "expected_note"), [(False, "compressed"), (True, "2 shards")]
)
def test_trust_region_matches_in_memory(client, tmp_path, per_group, expected_note):
    rows = make_sentinel_data(0, 150, 220).with_columns(
        pl.col("g") % 2, weight=0.01 * (1 + pl.col("g") % 3)
    )
    workflow = replace(WORKFLOW, group="g", per_group=per_group, importance="weight")
    actual = uw.backtest(
        workflow, write_parquet_parts(rows, tmp_path / "rows"), client=client, chunk_rows=5000
    )

    assert expected_note in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows))


@pytest.mark.parametrize("first_null_time", [15, 50, 85])
def test_run_of_nulls_per_group_matches_in_memory(client, tmp_path, first_null_time):
    is_null = pl.col("t").is_between(first_null_time, first_null_time + 10)
    rows = make_drifting_data(0, 480).with_columns(t=pl.col("t") // 4, g=pl.col("t") % 4)
    rows = rows.with_columns(x0=pl.when(~is_null).then("x0"))
    workflow = uw.Workflow("t", "y", group="g", per_group=True)
    actual = uw.backtest(
        workflow, write_parquet_parts(rows, tmp_path / "rows"), client=client, chunk_rows=80
    )

    assert "sequentially" in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows))


def test_lag_history_passes_between_workers(client, tmp_path):
    parts = (make_drifting_data(seed, 80).with_columns(shop=seed) for seed in range(4))
    rows = convert_to_dates(pl.concat(parts).sort("t", maintain_order=True))
    workflow = replace(WORKFLOW, group="shop", per_group=True, steps=[Lag("y", ago="7d")])
    directory = write_parquet_parts(rows.sort("shop", "t"), tmp_path / "rows")
    actual = uw.backtest(workflow, directory, client=client, chunk_rows=70, output=tmp_path / "out")

    assert "2 shards" in str(actual)
    assert_same_result(actual, uw.backtest(workflow, rows))


def test_unsupported_input_runs_locally_and_reports_reason(client, tmp_path):
    rows = make_dense_table(40, 30).select("t", "y", "x0", "x1", "shop")
    rows.write_csv(tmp_path / "rows.csv")
    sparse, classes = (
        rows.with_columns(t=pl.int_range(pl.len())),
        rows.with_columns(pl.col("y") > 0),
    )
    shifted = rows.with_columns(pl.col("x0") / 1000 + 1e9)
    shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
    options = {"client": client, "chunk_rows": 100}
    for data, in_memory, expected_note in [
        (rows, rows, "in memory"),
        (rows.lazy(), rows, "scan of Parquet"),
        (pl.scan_csv(tmp_path / "rows.csv"), rows, "scan of Parquet"),
        (write_parquet_parts(shuffled, tmp_path / "shuffled"), rows, "not sorted by time"),
        (write_parquet_parts(sparse, tmp_path / "sparse"), sparse, "too few rows share"),
        (write_parquet_parts(shifted, tmp_path / "shifted"), shifted, "'x0' is so far from zero"),
        (write_parquet_parts(classes, tmp_path / "classes"), classes, "logistic"),
    ]:
        actual = uw.backtest(WORKFLOW, data, **options)
        assert expected_note in " ".join(actual.verdict().notes)
        assert_close(actual.scores(), uw.backtest(WORKFLOW, in_memory).scores(), 1e-9)
        with pytest.warns(uw.UpweightWarning, match=expected_note):
            WORKFLOW.fit(data, **options)


def test_small_table_runs_in_memory(client):
    actual = uw.backtest(WORKFLOW, make_drifting_data().to_pandas(), client=client)

    assert "fits in memory" in str(actual)
    assert actual.predictions.equals(
        uw.backtest(WORKFLOW, make_drifting_data().to_pandas()).predictions
    )


def test_result_is_usable_after_client_closes(client, tmp_path):
    directory = write_parquet_parts(make_dense_table(), tmp_path / "rows")
    with connect_cluster(client.scheduler.address) as other:
        actual = uw.backtest(WORKFLOW, directory, client=other, chunk_rows=900)

    assert_same_result(actual, uw.backtest(WORKFLOW, make_dense_table()))
    with pytest.raises(uw.UpweightError, match="client is closed"):
        uw.backtest(WORKFLOW, directory, client=other)


def test_trees_are_retrained_on_workers(client, monkeypatch):
    workflow, rows = replace(WORKFLOW, model="trees", decay=80), make_drifting_data(row_count=200)
    expected = uw.backtest(workflow, rows)
    # Only this process is patched, so a retraining here would fail.
    monkeypatch.setattr("upweight.models.retraining.trainer.fit_trees", None)

    assert_close(uw.backtest(workflow, rows, client=client).scores(), expected.scores(), 1e-9)


def test_data_error_on_worker_reaches_caller(client, tmp_path):
    rows = make_dense_table().with_columns(
        x0=pl.when(pl.col("t") == 20).then(np.inf).otherwise("x0")
    )

    with pytest.raises(uw.UpweightError, match="'x0' is infinite"):
        uw.backtest(
            WORKFLOW, write_parquet_parts(rows, tmp_path / "rows"), client=client, chunk_rows=900
        )


def test_cli_streams_directory_through_scheduler(client, tmp_path, capsys):
    rows, output_path = make_dense_table().select("t", "y", "x0", "x1"), tmp_path / "out.parquet"
    flags = [str(write_parquet_parts(rows, tmp_path / "rows")), "--time", "t", "--target", "y"]
    flags += ["--chunk-rows", "900"]

    assert (
        main(["backtest", *flags, "--scheduler", client.scheduler.address, "-o", str(output_path)])
        == 0
    )
    assert "Workers compressed" in capsys.readouterr().out
    assert_close(pl.read_parquet(output_path), uw.backtest(WORKFLOW, rows).predictions, 1e-9)
    assert main(["backtest", *flags, "--workers", "0"]) == 1


def test_backtest_survives_worker_loss(client, tmp_path):
    worker_pids, call_log = set(client.run(os.getpid).values()), tmp_path / "call_log"

    @dataclass(frozen=True)
    class KillWorkerOnce(Step):
        """Kills its worker on the second call with t = 45, which is in the prediction pass."""

        columns: tuple = ("x0",)

        def apply(self, rows):
            if os.getpid() in worker_pids and (rows["t"] == 45).any() and rows.height > 500:
                with call_log.open("a") as file:
                    file.write("x")
                if call_log.read_text() == "xx":
                    os.kill(os.getpid(), 9)
            return rows.select(square=pl.col("x0") ** 2)

    workflow, rows = replace(WORKFLOW, steps=[KillWorkerOnce()]), make_dense_table()
    directory = write_parquet_parts(rows, tmp_path / "rows")
    actual = uw.backtest(
        workflow, directory, client=client, chunk_rows=900, output=tmp_path / "out"
    )

    assert len(worker_pids & set(client.run(os.getpid).values())) == 1
    assert_same_result(actual, uw.backtest(workflow, rows))
