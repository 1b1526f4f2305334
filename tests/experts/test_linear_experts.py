"""The linear experts against a plain NumPy implementation that refits each one from the rows."""

import threading
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from tables import make_drifting_data

import upweight as uw
from upweight.ensemble import ensemble
from upweight.ensemble.ensemble import Ensemble
from upweight.experts.linear import half_life_grid, runner
from upweight.experts.linear.half_life_grid import LinearExperts
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.inference import online_sandwich
from upweight.models import least_squares
from upweight.numerics.schur import IndicatorBlock
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.timeline import Timeline

HALF_LIVES = [0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 32768]
KINDS = ["plain", "anchored", "level only"]


def compute_moments(x, y, weights):
    """Return the weight sum, the means of x and y, and the centered x'x and x'y."""
    x_mean, y_mean = np.average(x, axis=0, weights=weights), np.average(y, weights=weights)
    weighted = (x - x_mean).T * weights
    return weights.sum(), x_mean, y_mean, weighted @ (x - x_mean), weighted @ (y - y_mean)


def predict_reference(kind, half_life, x, y, weights, ages, row_count, query_x):
    """Fit one expert as `upweight.experts.linear` defines it."""
    total, x_mean, y_mean, xx, xy = compute_moments(x, y, weights * 0.5 ** (ages / half_life))
    all_total, _, _, all_xx, all_xy = compute_moments(x, y, weights)
    if kind == "recent mean":
        slopes = np.zeros(x.shape[1])
    elif kind in ("no decay", "level only"):
        slopes = np.linalg.solve(all_xx, all_xy)
    else:
        fraction = 0.1 * total / all_total if kind == "anchored" else 0
        penalty = np.minimum(np.diag(all_xx), 100 * np.diag(xx) * all_total / total)
        matrix = xx + fraction * all_xx + np.diag(0.01 / row_count * penalty)
        slopes = np.linalg.solve(matrix, xy + fraction * all_xy)
    return y_mean + (query_x - x_mean) @ slopes


def run_experts(experts, x, y, ticks, weight, frequency, group, splits=()):
    """Return each expert's prediction of each row: prequential, and as a query at its origin."""
    timeline, prequential, queried = Timeline(lead_bucket_count=1), [], []
    for start, stop in pairwise([0, *np.searchsorted(ticks, splits), len(y)]):
        rows = slice(start, stop)
        origins = np.searchsorted(ticks[rows], ticks[rows])
        times, buckets = timeline.process_ticks(ticks[rows], origins, np.ones(len(origins)))
        batch_x, column_counts = np.asfortranarray(x[rows]), np.full(len(times.ticks), x.shape[1])
        batch = TrainingBatch(
            batch_x, y[rows], weight[rows], frequency[rows], group[rows], times, column_counts
        )
        queries = QueryBatch(batch_x, group[rows], origins, buckets)
        for block in Ensemble([experts], None).iterate_blocks(batch, queries, None, 1):
            prequential.append(block.prequential_predictions[:, 0].copy())
            queried.append(block.query_predictions.copy())
    return np.concatenate(prequential), np.concatenate(queried)


def test_linear_experts_cover_the_documented_grid():
    infos = LinearExperts.create(None, Gaussian(), False, True).describe_experts()
    expected = {(kind, half_life) for kind in KINDS for half_life in HALF_LIVES}
    expected -= {("anchored", 0.5), ("anchored", 1)}
    expected |= {("recent mean", 0.5), ("recent mean", 1), ("no decay", np.inf)}

    assert {(info.kind, info.half_life) for info in infos} == expected
    assert [info.kind for info in infos if info.is_baseline] == ["no decay"]


@pytest.mark.parametrize(
    ("solver", "feature_count", "per_group"),
    [("paired", 3, False), ("paired", 3, True), ("separate", 26, False), ("schur", 7, False)],
)
def test_linear_experts_match_numpy_reference(solver, feature_count, per_group, monkeypatch):
    rng = np.random.default_rng(0)
    # The first gaps are all 1, which fixes the sampling interval. Later ones vary.
    gaps = np.append(np.ones(40), rng.choice([1, 1, 1, 1, 3], 40))
    ticks = gaps.cumsum().repeat(rng.choice([1, 2, 14], len(gaps)))
    group = rng.integers(2 if per_group else 1, size=len(ticks))
    group = group[np.lexsort((group, ticks))]
    x = rng.normal(2, 1, (len(ticks), feature_count))
    x[20, 0] = 300  # activates the cap on the ridge's scale
    if solver == "schur":
        x[:, 2:6] = rng.integers(5, size=(len(x), 1)) == np.arange(4)
        indicators = IndicatorBlock.from_features(range(2, 6), feature_count, 0)
        monkeypatch.setattr(half_life_grid, "find_indicator_block", lambda batch: indicators)
    y = x[:, 1] * np.sin(ticks / 15) + x[:, 2] + group + rng.normal(size=len(x))
    frequency = rng.integers(1, 4, len(x)).astype(float)
    weight = frequency * rng.uniform(0.2, 3, len(x))

    experts = LinearExperts.create(None, Gaussian(), per_group, True)
    prequential, queried = run_experts(experts, x, y, ticks, weight, frequency, group, [30, 31])

    for row in np.linspace(len(x) // 2, len(x) - 1, 6).astype(int):
        past = (ticks < ticks[row]) & (group == group[row])
        ages = ticks[past].max() - ticks[past]
        training = x[past], y[past], weight[past], ages, frequency[past].sum()
        expected = [
            predict_reference(info.kind, info.half_life, *training, x[row])
            for info in experts.describe_experts()
        ]
        assert_allclose(prequential[row], expected, atol=1e-7)
        assert_allclose(queried[row], expected, atol=1e-7)


def make_single_rows(drift, row_count=400, feature_count=8):
    """Return one row per time. The last feature is constant until row 203."""
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, (row_count, feature_count))
    x[:203, -1] = 0
    slopes = 1 + drift * rng.normal(size=x.shape).cumsum(axis=0)
    return x, (x * slopes).sum(axis=1) + rng.normal(size=row_count)


def run_single_rows(x, y, splits=()):
    experts, ones = LinearExperts.create(None, Gaussian(), False, True), np.ones(len(y))
    group, ticks = np.zeros(len(y), dtype=np.int64), np.arange(len(y), dtype=float)
    return experts.describe_experts(), run_experts(experts, x, y, ticks, ones, ones, group, splits)[
        0
    ]


def compute_reference_errors(x, y, rows):
    """Return the experts, and their absolute differences (rows, experts) from the reference."""
    infos, actual = run_single_rows(x, y)
    expected = []
    for row in rows:
        varying = np.ptp(x[:row], axis=0) > 0
        training = x[:row, varying], y[:row], np.ones(row), np.arange(row)[::-1], row
        expected.append(
            [predict_reference(i.kind, i.half_life, *training, x[row, varying]) for i in infos]
        )
    return infos, np.abs(actual[rows] - expected)


def test_factor_updates_are_exact_without_decay_and_close_for_long_half_lives():
    infos, errors = compute_reference_errors(*make_single_rows(drift=0), np.arange(196, 260))

    is_exact = [info.is_baseline or info.kind == "level only" for info in infos]
    assert errors[:, is_exact].max() < 1e-9
    assert errors[:, [info.half_life >= 32 for info in infos]].max() < 0.05  # the noise is 1
    is_factorized = errors.max(axis=1) < 1e-6
    assert 1 / 8 <= is_factorized.mean() < 1 / 2


def test_factorization_is_due_at_every_row_if_a_short_half_life_is_best():
    x, y = make_single_rows(drift=0)
    y = y / 100 + np.random.default_rng(1).normal(size=len(y)).cumsum()

    _, errors = compute_reference_errors(x, y, np.arange(300, 320))

    assert errors.max() < 1e-6


def test_factor_updates_are_independent_of_batches():
    x, y = make_single_rows(drift=0.02)

    actual = run_single_rows(x, y, splits=[50, 101, 102, 203, 333])[1]

    np.testing.assert_array_equal(actual[20:], run_single_rows(x, y)[1][20:])


def test_factor_updates_continue_after_loading(tmp_path):
    x, y = make_single_rows(drift=0.02)
    data = pl.DataFrame(x).with_columns(t=np.arange(len(y)), y=y)
    workflow = uw.Workflow("t", "y")

    workflow.fit(data[:100]).update(data[100:387]).save(tmp_path / "fit")
    actual = uw.load(tmp_path / "fit").update(data[387:390])

    assert_frame_equal(
        actual.predict(data[390:]), workflow.fit(data[:390]).predict(data[390:]), rel_tol=1e-9
    )


@pytest.mark.parametrize("class_count", [0, 3])
def test_group_shards_do_not_change_predictions(class_count, monkeypatch):
    rng, t = np.random.default_rng(0), np.arange(12).repeat(150)
    data = pl.DataFrame({"t": t, "g": np.arange(len(t)) % 150, "x": rng.normal(size=len(t))})
    y = data["x"].to_numpy() + rng.normal(size=len(t))
    data = data.with_columns(y=np.digitize(y, [-1, 1]).astype(str) if class_count else y)
    data = data.with_columns(g=pl.col("g") + (pl.col("t") == 11))  # a query of an unknown group
    workflow = uw.Workflow("t", "y", group="g", per_group=True)
    monkeypatch.setattr("upweight.experts.linear.irls._MAX_REPLAY_ELEMENTS", 0)
    monkeypatch.setattr("upweight.pipeline.learner._BATCH_ELEMENTS", 12_000)
    monkeypatch.setattr("upweight.ensemble.ensemble.BLOCK_BYTES", 60_000)
    monkeypatch.setattr(half_life_grid, "_MIN_SHARD_ROWS", 0)
    monkeypatch.setattr(runner, "MIN_PARALLEL_SIZE", 0)
    monkeypatch.setenv("UPWEIGHT_THREADS", "1")
    expected = uw.backtest(workflow, data).predictions

    monkeypatch.setenv("UPWEIGHT_THREADS", "7")
    actual = uw.backtest(workflow, data).predictions

    assert runner.count_shards(150, 2) == 4
    assert_frame_equal(actual, expected, check_exact=True)


def test_online_irls_matches_numpy_reference():
    """Before the first replay, at 16 rows, each row is linearized once at the previous fit."""
    rng, ones = np.random.default_rng(0), np.ones(15)
    x, y, ticks = rng.normal(size=(15, 2)), rng.integers(2, size=15).astype(float), np.arange(15.0)
    experts = LinearExperts.create(np.inf, Binomial(), False, True)
    _, actual = run_experts(experts, x, y, ticks, ones, ones, np.zeros(15, dtype=np.int64))

    logit, working_weights, working_targets, expected = 0.0, [], [], []
    for row in range(14):
        mean = 1 / (1 + np.exp(-logit))
        lower_bound = abs(y[row] - mean) / (6 + abs(logit)) + 1e-3 / (1 + logit**2)
        working_weights.append(max(mean * (1 - mean), lower_bound))
        working_targets.append(logit + (y[row] - mean) / working_weights[-1])
        _, x_mean, z_mean, xx, xz = compute_moments(
            x[: row + 1], np.array(working_targets), np.array(working_weights)
        )
        slopes = np.linalg.solve(xx + np.diag(np.diag(xx)) / (row + 1), xz) if row else np.zeros(2)
        logit = z_mean + (x[row + 1] - x_mean) @ slopes
        expected.append(1 / (1 + np.exp(-logit)))

    assert_allclose(actual[1:, 0], expected, atol=1e-12)


@pytest.mark.parametrize(
    ("module", "decay", "is_binary"),
    [
        (runner, "auto", False),
        (runner, "auto", True),
        (online_sandwich, "auto", False),
        (least_squares, uw.LinearDecay(100), False),
    ],
    ids=["kernel", "IRLS kernel", "sandwich", "least squares"],
)
def test_concurrent_tasks_match_serial_results(module, decay, is_binary, monkeypatch):
    data = make_drifting_data(row_count=300)
    data = data.with_columns(pl.col("y") > pl.col("y").median()) if is_binary else data
    workflow, map_parallel, thread_ids = (
        uw.Workflow("t", "y", decay=decay),
        module.map_parallel,
        set(),
    )

    def map_concurrently(function, items, use_threads=True):
        """Hold each task until the others have started, so that they cannot share a thread."""
        barrier = threading.Barrier(len(items) if use_threads else 1, timeout=60)

        def run_task(item):
            barrier.wait()
            thread_ids.add(threading.get_ident())
            return function(item)

        return map_parallel(run_task, items, use_threads)

    def run_concurrently(stages, step_count, depth, use_threads):
        for step in range(step_count):
            for tasks in stages:
                map_concurrently(lambda task, step=step: task(step), tasks, use_threads)

    def compute_outputs():
        result = uw.backtest(workflow, data)
        fit = workflow.fit(data[:200]).update(data[200:])
        return result.predictions, fit.coefficients(), fit.predict(data.with_columns(t=300))

    monkeypatch.setenv("UPWEIGHT_THREADS", "1")
    expected = compute_outputs()
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    monkeypatch.setattr(module, "MIN_PARALLEL_SIZE", 0)
    monkeypatch.setattr(module, "map_parallel", map_concurrently)
    if module is runner:
        monkeypatch.setattr(ensemble, "run_pipeline", run_concurrently)
    actual = compute_outputs()

    assert len(thread_ids) == 2
    for actual_frame, expected_frame in zip(actual, expected, strict=True):
        assert_frame_equal(actual_frame, expected_frame, check_exact=True)
