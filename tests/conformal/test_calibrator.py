"""Conformal intervals: their quantiles, their coverage under changing scale, and their leads."""

import copy

import numpy as np
import polars as pl
import pytest

import upweight as uw
from upweight.conformal.calibrator import ConformalCalibrator


def compute_final_half_widths(residuals, levels, *, frequency=None, is_adaptive=False):
    residuals = np.asarray(residuals, dtype=float)
    ticks, available = np.arange(len(residuals), dtype=float), np.array([len(residuals)])
    calibrator = ConformalCalibrator.create(1, is_adaptive)
    return calibrator.process_residuals(
        ticks, residuals[:, None], frequency, available, np.array([0]), levels
    )[0]


def compute_prequential_half_widths(residuals, levels, rows_per_time=1, is_adaptive=True):
    """Return each row's half-widths, from the timestamps before its own."""
    ticks = (np.arange(len(residuals)) // rows_per_time).astype(float)
    available, lead = np.searchsorted(ticks, ticks), np.zeros(len(residuals), dtype=int)
    return ConformalCalibrator.create(1, is_adaptive).process_residuals(
        ticks, residuals[:, None], None, available, lead, levels
    )


def make_random_walk_data(row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    y = np.cumsum(rng.normal(scale=0.2, size=row_count)) + 2 * x + rng.normal(size=row_count)
    return pl.DataFrame({"t": np.arange(row_count), "x": x, "y": y})


def test_half_width_uses_conformal_rank():
    assert compute_final_half_widths([1, -2, 3, 4, -5, 6, 7, 8, -9], [0.5, 0.9]).tolist() == [5, 9]


def test_half_width_extrapolates_when_residuals_are_too_few():
    assert compute_final_half_widths(range(1, 9), [0.9]) == pytest.approx(
        8 * np.log(10) / np.log(9)
    )
    assert np.isnan(compute_final_half_widths([], [0.9])).all()


def test_half_width_is_within_one_bin_of_order_statistic():
    residuals = np.random.default_rng(0).standard_t(3, size=999)
    exact = np.sort(np.abs(residuals))[[499, 899, 989]]
    half_widths = compute_final_half_widths(residuals, [0.5, 0.9, 0.99])
    assert (exact <= half_widths).all()
    assert (half_widths <= exact * (1 + 1 / 32)).all()


@pytest.mark.parametrize("is_adaptive", [False, True])
def test_calibrator_treats_frequency_as_repeated_rows(is_adaptive):
    rng = np.random.default_rng(1)
    residuals, frequency = rng.normal(size=200), rng.integers(0, 4, 200)
    ticks = np.repeat(np.arange(200.0), frequency)
    repeated = ConformalCalibrator.create(1, is_adaptive).process_residuals(
        ticks,
        np.repeat(residuals, frequency)[:, None],
        None,
        np.array([len(ticks)]),
        np.array([0]),
        [0.8],
    )
    assert compute_final_half_widths(
        residuals, [0.8], frequency=frequency, is_adaptive=is_adaptive
    ) == pytest.approx(repeated[0])


def test_calibrator_is_independent_of_chunks_row_order_and_other_levels():
    rng = np.random.default_rng(2)
    residuals = rng.standard_t(4, size=(300, 5)) * np.linspace(1, 4, 300)[:, None]
    expected = compute_prequential_half_widths(residuals.ravel(), [0.5, 0.9], rows_per_time=5)[
        ::5, 1
    ]

    calibrator, chunks = ConformalCalibrator.create(1, True), []
    for times in np.split(np.arange(300), [1, 2, 57, 200]):
        ticks, shuffled = np.repeat(times, 5).astype(float), rng.permuted(residuals[times], axis=1)
        available = 5 * np.arange(len(times))
        chunks.append(
            calibrator.process_residuals(
                ticks, shuffled.reshape(-1, 1), None, available, 0 * available, [0.9]
            )
        )
    np.testing.assert_allclose(np.concatenate(chunks)[:, 0], expected, rtol=1e-10)


def test_calibrator_is_not_mutated_by_queries():
    calibrator, empty = ConformalCalibrator.create(2, True), np.empty(0, dtype=int)
    calibrator.process_residuals(
        np.arange(99.0), np.random.default_rng(3).random((99, 2)), None, empty, empty, []
    )
    before = copy.deepcopy(calibrator)
    calibrator.process_residuals(
        np.empty(0), np.empty((0, 2)), None, np.zeros(2), np.arange(2), [0.9]
    )
    np.testing.assert_equal(vars(calibrator), vars(before))


@pytest.mark.parametrize("rows_per_time", [1, 20])
@pytest.mark.parametrize("change", ["jump", "fall", "growth"])
def test_coverage_holds_when_residual_scale_changes(change, rows_per_time):
    age = np.linspace(0, 1, 6000)
    size = {"jump": 1 + 4 * (age > 0.55), "fall": 5 - 4 * (age > 0.55), "growth": np.exp(4 * age)}
    residuals = np.random.default_rng(4).normal(size=6000) * size[change]

    def compute_coverage(is_adaptive):
        half_widths = compute_prequential_half_widths(residuals, [0.9], rows_per_time, is_adaptive)[
            :, 0
        ]
        return np.mean((np.abs(residuals) <= half_widths)[3000:])

    assert compute_coverage(True) == pytest.approx(0.9, abs=0.025)
    assert compute_coverage(False) != pytest.approx(0.9, abs=0.05)


def test_half_width_is_bounded_after_single_outlier():
    residuals = np.random.default_rng(5).normal(size=600)
    clean = compute_prequential_half_widths(residuals, [0.9])
    residuals[300] = 1e9
    assert (compute_prequential_half_widths(residuals, [0.9])[301:] < 1.6 * clean[301:]).all()


def test_histogram_weights_do_not_overflow():
    residuals = np.random.default_rng(6).normal(size=600_000)
    half_widths = compute_prequential_half_widths(residuals, [0.9])[-50_000:, 0]
    assert np.mean(np.abs(residuals[-50_000:]) <= half_widths) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("growth", "expected_ratio"), [(1, 1), (6**0.25, 2), (20, 16)])
def test_half_width_extrapolates_to_lead_bucket_without_residuals(growth, expected_ratio):
    residuals = np.random.default_rng(7).normal(size=(400, 1)) * [1, growth]
    half_widths = ConformalCalibrator.create(4, False).process_residuals(
        np.arange(400.0), residuals, None, np.full(2, 400), np.array([1, 3]), [0.9]
    )
    assert half_widths[1, 0] / half_widths[0, 0] == pytest.approx(expected_ratio)


@pytest.mark.parametrize("decay", ["auto", 20, None])
def test_intervals_nest_and_scale_with_target(decay):
    workflow, levels = uw.Workflow(time="t", target="y", decay=decay), [0.95, 0.5, 0.8]
    names = ["lower_95", "lower_80", "lower_50", "prediction", "upper_50", "upper_80", "upper_95"]
    data = make_random_walk_data(400)
    bounds, tenfold = (
        uw.backtest(workflow, rows, level=levels).predictions.select(names).to_numpy()
        for rows in (data, data.with_columns(pl.col("y") * 10))
    )
    assert (np.diff(bounds, axis=1) > 0).all()
    np.testing.assert_allclose(np.diff(tenfold, axis=1), 10 * np.diff(bounds, axis=1), rtol=1e-6)


def test_scores_report_coverage_and_width():
    result = uw.backtest(uw.Workflow(time="t", target="y"), make_random_walk_data(), level=0.9)
    rows, scores = result.predictions, result.scores().row(0, named=True)
    inside = rows["actual"].is_between(rows["lower"], rows["upper"]).mean()
    assert scores["coverage"] == pytest.approx(inside)
    assert scores["width"] == pytest.approx((rows["upper"] - rows["lower"]).mean())
    assert inside == pytest.approx(0.9, abs=0.03)


def test_intervals_widen_with_lead_on_drifting_data():
    fit = uw.Workflow(time="t", target="y").fit(make_random_walk_data(3000))
    rows = fit.predict(pl.DataFrame({"t": [3000, 3300], "x": 0.0}), level=0.9)
    near, far = rows["upper"] - rows["lower"]
    assert far > 1.5 * near


@pytest.mark.parametrize("level", [0, 1, 90, -0.1, float("nan"), "0.9", True, [0.8, 2]])
def test_backtest_rejects_level_outside_unit_interval(level):
    expected_message = "pass level=0.9" if level == 90 else "between 0 and 1"
    with pytest.raises(uw.UpweightError, match=expected_message):
        uw.backtest(uw.Workflow(time="t", target="y"), make_random_walk_data(50), level=level)


@pytest.mark.parametrize(("every", "delay"), [(3, None), (20, None), (3, 2)])
def test_backtest_intervals_match_fit_at_each_origin(every, delay):
    data, workflow = (
        make_random_walk_data(260),
        uw.Workflow(time="t", target="y", label_delay=delay),
    )
    actual = uw.backtest(workflow, data, start=200, every=every, level=0.9).predictions.tail(every)
    available = data.filter(pl.col("t") <= 260 - every - (delay or 1))
    expected = workflow.fit(available).predict(data.tail(every), level=0.9)
    np.testing.assert_allclose(actual["lower", "upper"], expected["lower", "upper"], rtol=1e-8)


def test_half_width_grows_only_beyond_typical_gap():
    days = np.flatnonzero(np.arange(700) % 7 < 5).astype(float)
    residuals = np.random.default_rng(8).normal(size=(500, 1)) * [1, np.sqrt(6)]
    available, leads = np.full(3, 500), np.array([1, 2.8, 6])
    next_day, monday, later = ConformalCalibrator.create(2, True).process_residuals(
        days, residuals, None, available, 0 * available, [0.9], leads
    )[:, 0]
    assert monday == next_day
    assert later / next_day == pytest.approx(np.sqrt(6 / 3), rel=0.03)
