"""The group-level experts and their static versions, against weighted means in plain NumPy."""

import numpy as np
import pytest
from batches import count_visible_times, make_batch
from numpy.testing import assert_allclose

from upweight.ensemble.ensemble import Ensemble
from upweight.experts.group_level import GroupLevelExperts
from upweight.experts.static_group import StaticGroupExperts, StaticGroupSource
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.online.base import BatchOutput

HALF_LIVES = np.array([0.2, 1, 2, 4, 16, 64, 512, np.inf])


def make_panel(family, label_delay):
    """Return an unbalanced, weighted panel with a late group, and base predictions for it."""
    rng = np.random.default_rng(0)
    ticks, group = np.sort(rng.integers(0, 60, 200)), rng.integers(0, 4, 200)
    group[150::5] = 4
    y, base = rng.normal(size=200) + group + ticks / 20, rng.uniform(size=200)
    y = (y > 3).astype(float) if family.is_bounded else y
    frequency = rng.integers(1, 4, 200).astype(float)
    weight = frequency * rng.uniform(0.5, 2, 200)
    return *make_batch(ticks, y, weight, frequency, group, label_delay), base


def compute_group_means(batch, base, group, time_count):
    """Return the group's row count, mean residual and mean target at each half-life."""
    rows = np.flatnonzero(batch.group[: batch.times.row_offsets[time_count]] == group)
    if not len(rows):
        return np.zeros((3, 8))
    steps = batch.times.repeat_per_row(batch.times.elapsed_steps)[rows]
    decay = 0.5 ** ((steps[-1] - steps) / HALF_LIVES[:, None])
    weights = decay * batch.weight[rows]
    weights /= weights.sum(axis=1, keepdims=True)
    y = batch.y[rows]
    return np.array([decay @ batch.frequency[rows], weights @ (y - base[rows]), weights @ y])


def compute_reference_experts(batch, base, lead_bucket, family):
    """Return shape (rows, kinds, half-lives)."""
    times, expected = batch.times, np.empty((len(batch), 4, 8))
    is_live = lead_bucket == 0 and times.is_undelayed
    starts_generation = np.diff(times.snapshot_generations[:, lead_bucket], prepend=0) > 0
    committed, pending = np.zeros((2, 8)), np.zeros((2, 8))  # sums of weights and of changes
    for t, rows in enumerate(np.split(np.arange(len(batch)), times.row_offsets[1:-1])):
        drift = committed[1] / committed[0] if committed[0].any() else 0
        time_count = count_visible_times(times, t, lead_bucket)
        for i in rows:
            count, residual, target = compute_group_means(batch, base, batch.group[i], time_count)
            expected[i] = base[i]
            if count.any():
                shrunk = residual * count / (count + 1)
                expected[i] = base[i] + residual, base[i] + shrunk, target, target + drift
                pending += batch.weight[i] * np.array([np.ones(8), batch.y[i] - target])
        if is_live or starts_generation[t]:
            committed, pending = 2 ** (-1 / 4) * committed + pending, np.zeros((2, 8))
    return expected.clip(family.min_mean, family.max_mean)


def run_experts(experts, batch, queries, source, bucket_count):
    (block,) = Ensemble([experts], None).iterate_blocks(batch, queries, source, bucket_count)
    return block.prequential_predictions, block.query_predictions


@pytest.mark.parametrize("label_delay", [0.0, 2.0])
@pytest.mark.parametrize("family", [Gaussian(), Binomial()])
def test_group_level_experts_match_reference_at_every_lead_bucket(family, label_delay):
    batch, queries, base = make_panel(family, label_delay)
    bucket_count = batch.times.snapshot_generations.shape[1]
    source = BatchOutput(base, base, base[:, None].repeat(bucket_count, axis=1))

    actual, predictions = run_experts(
        GroupLevelExperts(family), batch, queries, source, bucket_count
    )

    assert bucket_count >= 3
    for bucket in range(bucket_count):
        expected = compute_reference_experts(batch, base, bucket, family)
        expected[:, 1, 0] = base
        assert_allclose(actual[:, bucket], expected.reshape(-1, 32), atol=1e-10)
    if not label_delay:
        assert_allclose(predictions, actual[:, 0], atol=1e-10)


@pytest.mark.parametrize("label_delay", [0.0, 2.0])
@pytest.mark.parametrize("family", [Gaussian(), Binomial()])
def test_static_group_experts_match_undecayed_reference(family, label_delay):
    batch, queries, base = make_panel(family, label_delay)
    source = StaticGroupSource(batch.y[:, None], base[:, None], base[:, None])

    actual, predictions = run_experts(StaticGroupExperts(family), batch, queries, source, 1)

    undecayed = compute_reference_experts(batch, base, 0, family)[:, :3, -1]
    assert_allclose(actual[:, 0], np.tile(np.column_stack([base, undecayed]), 2), atol=1e-10)
    if not label_delay:
        assert_allclose(predictions, actual[:, 0], atol=1e-10)
