"""Compressing the rows of each timestamp changes the linear ensemble only by rounding."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.experts.linear.compression import CompressedBatch
from upweight.numerics import compressed_runs
from upweight.numerics.compressed_runs import CompressedRuns
from upweight.numerics.run_compression import Runs
from upweight.online import base
from upweight.pipeline import learner


def make_runs(sizes):
    """The features are ordinary, collinear, constant, binary, offset, and with an outlier."""
    rng, row_count = np.random.default_rng(0), sum(sizes)
    a, b, c = rng.normal(size=(3, row_count))
    x = np.array([a, 1 - 3 * a, np.full(row_count, 0.1), b > 1, 1e9 + b, c])
    weight = rng.uniform(0, 2, row_count)
    x[-1, -1], weight[-1] = 1e100, 0.0
    return Runs(x, a + rng.normal(size=row_count), weight, np.append(0, np.cumsum(sizes)))


def test_compressed_runs_keep_weighted_moments():
    rows = make_runs([100, 3, 1, 33, 500])

    compressed = CompressedRuns.from_runs(rows).compressed

    def compute_moments(runs, index):
        span = slice(*runs.offsets[index : index + 2])
        columns = np.vstack([np.ones(len(runs.y)), runs.y, runs.x])[:, span]
        columns[6] -= 1e9
        return (columns * runs.weight[span]) @ columns.T

    assert np.diff(compressed.offsets).tolist() == [15, 3, 1, 15, 15]
    for index in range(5):
        assert_allclose(compute_moments(compressed, index), compute_moments(rows, index), atol=1e-4)


def test_expand_values_recovers_affine_function_of_each_run():
    sizes = [100, 3, 1, 33, 500]
    runs = CompressedRuns.from_runs(make_runs(sizes))
    slopes = np.random.default_rng(1).normal(size=(3, len(sizes), 6))

    def evaluate(rows):
        centered = rows.x.T - [0, 0, 0, 0, 1e9, 0]
        return 2 + (slopes.repeat(np.diff(rows.offsets), axis=1) * centered).sum(axis=2)

    actual = runs.expand_values(evaluate(runs.compressed))

    assert_allclose(actual, evaluate(runs.original), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"importance": "w", "label_delay": 2}, {"every": 6, "level": 0.8}),
        ({"target_transform": "log"}, {}),
    ],
    ids=["default", "long leads", "log"],
)
def test_compression_changes_backtest_only_by_rounding(options, arguments, monkeypatch):
    rng = np.random.default_rng(0)
    t = np.arange(60).repeat(rng.choice([1, 4, 200], 60))
    x, noise = rng.normal(size=(2, len(t)))
    y = 50 + np.sin(t / 6) * 3 * x + noise
    x[-100], y[rng.random(len(t)) < 0.05] = 1e3, np.nan  # the outlier leaves the trust region
    columns = {"t": t, "x": x, "c": rng.integers(1 + t // 20).astype(str), "y": y}
    data = pl.DataFrame(columns | {"w": rng.uniform(0.5, 2, len(t))}, nan_to_null=True)
    workflow = uw.Workflow("t", "y", features=["x", "c"], **options)
    expected = uw.backtest(workflow, data, **arguments)

    calls, expand_runs = [], compressed_runs.expand_runs
    monkeypatch.setattr(base, "_MIN_COMPRESSED_SIZE", 0)
    monkeypatch.setattr(
        compressed_runs, "expand_runs", lambda *args: calls.append(expand_runs(*args))
    )
    actual = uw.backtest(workflow, data, **arguments)

    assert calls
    assert_frame_equal(actual.predictions, expected.predictions, rel_tol=1e-9)
    assert_frame_equal(actual.scores(), expected.scores(), rel_tol=1e-9)
    assert_frame_equal(actual.half_lives, expected.half_lives, rel_tol=1e-9)


@pytest.mark.parametrize("start", [None, 3])
def test_queries_that_share_training_rows_match_separate_ones(start, monkeypatch):
    """One batch has a label outlier, one a feature outlier, and one a missing feature."""
    rng, t = np.random.default_rng(0), np.arange(80).repeat(100)
    x, z, noise = rng.normal(size=(3, len(t)))
    y = np.sin(t / 6) * 3 * x + z + noise
    y[4500], x[5500], z[6500] = 1e4, 1e4, np.nan
    data, workflow = pl.DataFrame({"t": t, "x": x, "z": z, "y": y}), uw.Workflow("t", "y")
    expected = uw.backtest(workflow, data, start)

    is_shared, from_batch = [], CompressedBatch.from_batch

    def record_sharing(batch, queries):
        is_shared.append(queries.x is batch.x)
        return from_batch(batch, queries)

    monkeypatch.setattr(base, "_MIN_COMPRESSED_SIZE", 1)
    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 6_000)
    monkeypatch.setattr(learner, "_MIN_PIPELINED_ROWS", 0)
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    monkeypatch.setattr(CompressedBatch, "from_batch", record_sharing)
    actual = uw.backtest(workflow, data, start)

    assert sum(is_shared) >= 5
    assert_frame_equal(actual.predictions, expected.predictions, rel_tol=1e-9)
    assert_frame_equal(actual.half_lives, expected.half_lives, rel_tol=1e-9)
