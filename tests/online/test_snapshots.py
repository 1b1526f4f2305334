"""The timeline's generations and the snapshot rule."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from upweight.online.snapshots import SnapshotRing, select_delayed_values
from upweight.online.timeline import (
    LEAD_BUCKET_COUNT,
    PAST_LEAD_BUCKET,
    Timeline,
    assign_lead_buckets,
)

NO_QUERIES = np.empty(0, dtype=np.int64), np.empty(0)


def get_snapshot_ticks(ticks, label_delay=0.0, splits=()):
    """Return the latest tick in the state that each of three buckets reads at each time."""
    timeline, previous_ticks, parts = Timeline(label_delay), np.append(-np.inf, ticks), []
    ring = SnapshotRing.from_arrays(
        np.zeros((1, LEAD_BUCKET_COUNT), dtype=np.int64),
        np.full((1 + 2 * LEAD_BUCKET_COUNT, 1), -np.inf),
    )
    for start, stop in pairwise([0, *splits, len(ticks)]):
        times, _ = timeline.process_ticks(ticks[start:stop], *NO_QUERIES)
        values = select_delayed_values(ring, times, previous_ticks[start:stop])[:, :3]
        parts.append(np.pad(values, [(0, 0), (0, 3 - values.shape[1])], constant_values=-np.inf))
    return np.concatenate(parts)


@pytest.mark.parametrize("label_delay", [0.0, 3.0])
def test_snapshot_age_is_between_one_and_two_leads(label_delay):
    ticks = np.arange(400.0)
    ages = (ticks[:, None] - get_snapshot_ticks(ticks, label_delay))[200:]
    leads = max(label_delay, 1) * np.array([1, 4, 16])

    assert (ages >= 0.95 * leads).all()
    assert (ages <= 2 * leads).all()
    assert (ages[:, 0] == 1).all() == (label_delay == 0)


def test_snapshot_after_a_long_gap_is_the_live_state():
    ticks = np.append(np.arange(100.0), 500.0)

    assert_array_equal(get_snapshot_ticks(ticks)[-1], [99, 99, 99])


@pytest.mark.parametrize("label_delay", [0.0, 3.0])
def test_snapshots_do_not_depend_on_batch_boundaries(label_delay):
    ticks = np.random.default_rng(0).choice([1.0, 1, 1, 2, 40], 300).cumsum()
    actual = get_snapshot_ticks(ticks, label_delay, splits=[1, 2, 17, 18, 150])

    assert_array_equal(actual, get_snapshot_ticks(ticks, label_delay))


def test_assign_lead_buckets_uses_powers_of_four():
    leads = 10.0 * np.array([-1, 0, 1, 3, 4, 14, 15, 56, 57, 1e12])
    expected = [PAST_LEAD_BUCKET, 0, 0, 0, 1, 1, 2, 2, 3, LEAD_BUCKET_COUNT - 1]

    assert assign_lead_buckets(leads, 10.0).tolist() == expected
