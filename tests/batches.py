"""Training batches and queries for tests that call an aggregator or an expert set directly."""

import numpy as np

from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.timeline import Timeline


def make_batch(ticks, y, weight=None, frequency=None, group=None, label_delay=0.0):
    """Return a batch without features, and each of its rows as a query from earlier timestamps."""
    ticks, zeros = np.asarray(ticks, dtype=float), np.zeros(len(y), dtype=np.int64)
    frequency = np.ones(len(y)) if frequency is None else frequency
    weight, group = frequency if weight is None else weight, zeros if group is None else group
    times, _ = Timeline(label_delay).process_ticks(ticks, zeros[:0], ticks[:0])
    x = np.empty((len(y), 0), order="F")
    batch = TrainingBatch(x, y, weight, frequency, group, times, zeros[: len(times.ticks)])
    return batch, QueryBatch(x, group, np.searchsorted(ticks, ticks), zeros)


def count_visible_times(times, time_index, lead_bucket):
    """Return how many timestamps the state that `lead_bucket` reads at `time_index` has seen."""
    if lead_bucket == 0 and times.is_undelayed:
        return time_index
    generations = times.snapshot_generations[:, lead_bucket]
    return int(np.searchsorted(generations, generations[time_index] - 1))
