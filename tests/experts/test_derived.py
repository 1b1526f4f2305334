"""Derived features and block selection, against direct computations."""

from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from upweight.data.time_axis import TimeAxis
from upweight.experts.derived.calendar import compute_calendar
from upweight.experts.derived.history import KeyedHistory, Lookups
from upweight.experts.derived.regression import BlockRegression, BlockTest, Design


@pytest.mark.parametrize("time_zone", [None, "America/New_York", "Asia/Kolkata"])
@pytest.mark.parametrize("year", [1965, 2024])
def test_calendar_matches_datetime_fields(time_zone, year):
    start = datetime(year, 2, 20, tzinfo=ZoneInfo("UTC") if time_zone else None)
    times = pl.Series("t", [start + timedelta(minutes=1530 * index) for index in range(400)])
    times = times.dt.convert_time_zone(time_zone) if time_zone else times
    time_axis = TimeAxis.from_times(times)

    actual = compute_calendar(time_axis, time_axis.to_ticks(times))

    expected = [
        (t.hour + t.minute / 60, t.weekday(), t.timetuple().tm_yday - 1, t.month - 1, t.day - 1)
        for t in times
    ]
    assert_allclose(np.transpose(actual), expected)


def compute_reference_statistics(values, rate):
    """Return the last two values and the exponential mean."""
    values, mean = values[~np.isnan(values)], np.nan
    for count, value in enumerate(values, 1):
        mean = value if count == 1 else mean + max(rate, 1 / count) * (value - mean)
    return [*[*values[::-1], np.nan, np.nan][:2], mean]


@pytest.mark.parametrize("delay", [0.0, 1.0, 3.0])
@pytest.mark.parametrize("offsets", [(0, 90), (0, 3, 6, 6, 51, 90)])
def test_history_reads_only_values_known_at_each_origin(delay, offsets):
    rng = np.random.default_rng(0)
    ticks = rng.geometric(0.7, 30).cumsum().repeat(3).astype(float)
    keys = np.concatenate([rng.permutation(5)[:3] for _ in range(30)])
    values = np.where(rng.random(90) < 0.1, np.nan, rng.normal(size=90))
    history = KeyedHistory(2, np.array([0.25]))

    for start, stop in pairwise(offsets):
        queries = Lookups(np.array([1, 2, 7]), np.array([0, stop - start, stop - start]))
        actual = history.process_observations(
            ticks[start:stop], keys[start:stop], values[None, start:stop], delay, queries
        )

        masks = [
            (keys == keys[i]) & (ticks <= ticks[i] - max(delay, 1)) for i in range(start, stop)
        ]
        masks += [
            (keys == key) & (np.arange(90) < start + n) for key, n in zip(*queries, strict=True)
        ]
        expected = [compute_reference_statistics(values[mask], 0.25) for mask in masks]
        assert_allclose(actual[0].T, expected)


def fit_blocks(blocks, target, tests):
    regression = BlockRegression.create(0.0)
    regression.add_rows(Design.from_blocks(blocks), target, np.ones(len(target)))
    return regression.solve(tests, min_gain=0.005)


def test_untested_blocks_give_least_squares_despite_collinear_column():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(3, 500)), rng.normal(size=500)
    blocks = {"a": x[:2], "b": np.array([x[0] - x[1], x[2]])}

    fit = fit_blocks(blocks, y, dict.fromkeys(blocks, BlockTest()))

    assert_allclose(fit.coefficients, np.insert(np.linalg.lstsq(x.T, y)[0], 2, 0), atol=1e-5)


def test_selection_shrinks_signal_block_and_rejects_noise_block():
    rng = np.random.default_rng(0)
    noise, signal = rng.normal(size=(2, 4, 500))
    y = 0.4 * signal[0] + rng.normal(size=500)
    blocks = {"noise": noise, "signal": signal}

    fit = fit_blocks(blocks, y, dict.fromkeys(blocks, BlockTest(1.0, 5.0)))

    coefficients, (residual_sum,), *_ = np.linalg.lstsq(signal.T, y)
    statistic = (y @ y - residual_sum) / (residual_sum / 496)
    assert fit.accepted == fit.significant == {"signal"}
    assert_array_equal(fit.coefficients[:4], 0)
    assert_allclose(fit.coefficients[4:], coefficients * (1 - 4 / statistic), atol=1e-4)
