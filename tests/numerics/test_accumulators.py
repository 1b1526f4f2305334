"""Moment accumulators against weighted moments computed directly from the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from upweight.numerics.accumulators import sliding_window
from upweight.numerics.accumulators.base import MomentRequests, RowBlock
from upweight.numerics.accumulators.exponential import ExponentialAccumulator
from upweight.numerics.accumulators.power_law import PowerLawAccumulator, approximate_power_law
from upweight.numerics.accumulators.sliding_window import SlidingWindowAccumulator

HALF_LIVES = np.array([[1, 2, 4, 8, 16, 32, 64, np.inf]])


def make_rows(time_count=60):
    """Return uneven times with one, two or nine rows each, and the row offsets of those times."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([1, 2, 9], time_count)
    ticks = rng.choice([1.0, 1.0, 4.0], time_count).cumsum().repeat(sizes)
    x, y = rng.normal(5, 1, (2, len(ticks))), rng.normal(size=len(ticks))
    rows = RowBlock(x, y, rng.uniform(0.2, 3, len(y)), np.zeros(len(y), dtype=np.int64), ticks)
    return rows, np.append(0, sizes.cumsum())


def assert_moments_match(actual, rows, decay_weights):
    columns, weights = np.vstack([rows.y, rows.x]), rows.weight * decay_weights
    mean = np.average(columns, axis=1, weights=weights)
    deviations = columns - mean[:, None]
    assert_allclose(actual.weight_sum[0], weights.sum(), rtol=1e-9)
    assert_allclose(actual.mean[0], mean, atol=1e-9)
    assert_allclose(actual.scatter[0], deviations * weights @ deviations.T, atol=1e-8)


def update_exponential(accumulator, rows, lanes=()):
    ticks, starts = np.unique(rows.ticks, return_index=True)
    lanes = np.array(lanes, dtype=np.int64)
    return accumulator.update_moments(
        (np.asfortranarray(rows.x.T), rows.y, rows.weight, rows.model_index),
        (np.append(starts, len(rows)), ticks),
        (np.full(len(lanes), len(rows)), np.zeros_like(lanes), lanes),
    )


@pytest.mark.parametrize("newer_first", [False, True])
def test_exponential_accumulators_merge_in_either_time_order(newer_first):
    rows, offsets = make_rows()
    parts = [rows[: offsets[25]], rows[offsets[25] :]][:: -1 if newer_first else 1]
    merged, other = (ExponentialAccumulator(1 / HALF_LIVES) for _ in parts)
    update_exponential(merged, parts[0])
    update_exponential(other, parts[1])
    merged.merge_accumulator(other)
    actual = update_exponential(merged, rows[:0], lanes=range(8))

    for lane, half_life in enumerate(HALF_LIVES[0]):
        decay_weights = 0.5 ** ((rows.ticks[-1] - rows.ticks) / half_life)
        assert_moments_match(actual[lane : lane + 1], rows, decay_weights)


@pytest.mark.parametrize(
    ("create_accumulator", "compute_weights"),
    [
        (lambda: SlidingWindowAccumulator(30.0, 0), lambda ages: ages < 30),
        (lambda: SlidingWindowAccumulator(30.0, 1), lambda ages: (1 - ages / 30).clip(0)),
        (lambda: SlidingWindowAccumulator(30.0, 2), lambda ages: (1 - ages / 30).clip(0) ** 2),
        (lambda: PowerLawAccumulator.create(2, 5, 1e4, 1e-10), lambda ages: (1 + ages / 5) ** -2),
    ],
    ids=["window", "linear", "squared linear", "power"],
)
def test_accumulator_matches_direct_moments_at_every_time(
    create_accumulator, compute_weights, monkeypatch
):
    monkeypatch.setattr(sliding_window, "MIN_CHUNK_ROWS", 7)
    (rows, offsets), accumulator = make_rows(), create_accumulator()
    for first_time in range(0, 60, 5):
        start, stops = offsets[first_time], offsets[first_time + 1 : first_time + 6]
        requests = MomentRequests(stops - start, np.zeros_like(stops), rows.ticks[stops - 1])
        actual = accumulator.update_moments(rows[start : stops[-1]], 1, requests).unpack()

        for index, stop in enumerate(stops):
            decay_weights = compute_weights(rows.ticks[stop - 1] - rows.ticks[:stop])
            assert_moments_match(actual[index : index + 1], rows[:stop], decay_weights)


@pytest.mark.parametrize("power", [1e-4, 0.05, 0.5, 1, 2, 7, 20, 60, 1000, 1e6])
@pytest.mark.parametrize("max_age", [0.01, 1e3, 1e12])
def test_approximate_power_law_matches_at_every_age(power, max_age):
    rates, weights = approximate_power_law(power, max_age, 1e-10)
    ages = np.append(0, np.geomspace(1e-9, max_age, 3000))
    expected = np.exp(-power * np.log1p(ages))
    actual = np.exp(-np.outer(ages, rates)) @ weights

    assert_allclose(actual[expected > 1e-199], expected[expected > 1e-199], rtol=2e-10)
    assert len(rates) < 300 and (weights >= 0).all()
