"""Starting a cluster, and the errors of a failing one."""

import os
import signal
from dataclasses import dataclass, replace

import polars as pl
import pytest
from clusters import WORKFLOW, make_dense_table
from sklearn.linear_model import Ridge
from streaming import write_parquet_parts

import upweight as uw
from upweight.distributed.cluster import connect_cluster
from upweight.steps import Step


@pytest.fixture(scope="module")
def fragile_client():
    """One worker, whose first death fails the task."""
    with connect_cluster(workers=1) as client:
        client.cluster.scheduler.allowed_failures = 0
        yield client


def test_connect_cluster_sets_variables_only_in_workers(monkeypatch):
    monkeypatch.delenv("UPWEIGHT_THREADS", raising=False)
    monkeypatch.setenv("MALLOC_ARENA_MAX", "3")
    monkeypatch.setenv("UNRELATED", "before")
    expected = dict(os.environ)

    with connect_cluster(workers=1) as client:
        assert dict(os.environ) == expected
        assert client.submit(os.getenv, "UPWEIGHT_THREADS").result() == "1"
        os.environ["UNRELATED"] = "during"
    assert dict(os.environ) == expected | {"UNRELATED": "during"}


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1, "scheduler": "unused"}], ids=str
)
def test_connect_cluster_rejects_invalid_arguments(options):
    with pytest.raises(uw.ParameterError, match="workers"), connect_cluster(**options):
        pass


def test_fit_rejects_object_that_is_not_client():
    with pytest.raises(uw.ParameterError, match="but got int"):
        WORKFLOW.fit(make_dense_table(), client=4)


def test_step_that_kills_its_worker_raises_worker_error(fragile_client, tmp_path):
    driver_pid = os.getpid()

    @dataclass(frozen=True)
    class KillWorker(Step):
        columns: tuple = ("x0",)

        def apply(self, rows):
            if os.getpid() != driver_pid:
                os.kill(os.getpid(), signal.SIGKILL)
            return rows.select(square=pl.col("x0") ** 2)

    directory = write_parquet_parts(make_dense_table(), tmp_path / "rows")
    with pytest.raises(uw.WorkerError, match="died"):
        replace(WORKFLOW, steps=[KillWorker()]).fit(
            directory, client=fragile_client, chunk_rows=4000
        )


def test_estimator_that_kills_its_worker_raises_worker_error(fragile_client):
    driver_pid = os.getpid()

    class KillWorker(Ridge):
        def fit(self, x, y, sample_weight=None):
            if os.getpid() != driver_pid:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().fit(x, y, sample_weight)

    fragile_client.wait_for_workers(1)
    workflow = replace(WORKFLOW, model=KillWorker(), decay=None)
    with pytest.raises(uw.WorkerError, match="died"):
        uw.backtest(workflow, make_dense_table(4, 20), client=fragile_client)
