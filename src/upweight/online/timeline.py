"""The sampling interval of a table, and the snapshot generations of each lead bucket.

Every value depends on earlier times only.

Lead bucket b represents predictions 4 ** b lead units ahead. The lead unit is the larger of the
sampling interval and the label delay. A bucket's generation advances when its newer snapshot is
that old (see `upweight.online.snapshots`), and each generation is one observation for the
aggregator.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets, search_sorted
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored

LEAD_BUCKET_COUNT = 10
PAST_LEAD_BUCKET = -1  # for a query that precedes the latest label
_BUCKET_LEADS = 4.0 ** np.arange(LEAD_BUCKET_COUNT)
_MAX_FIRST_BUCKET_LEAD = 3.5001  # in lead units, so that a weekend counts as one step
_MIN_INTERVAL_FRACTION = 0.9501  # months and daylight saving time make intervals slightly uneven
_RECENT_GAP_COUNT = 64
_EMPTY = np.empty(0)


@stored
class BatchTimes(NamedTuple):
    """The distinct times of a batch of rows."""

    row_offsets: Ints  # the first row of each time, then the row count
    ticks: Floats
    elapsed_steps: Floats  # sampling intervals since the table's first time
    is_late: Bools  # not after the last time of an earlier batch
    snapshot_generations: Ints  # (time_count, active lead buckets)
    is_undelayed: bool  # lead bucket 0 reads the live state, and is updated at every time

    def repeat_per_row[Array: (Floats, Ints)](self, values: Array) -> Array:
        """Expand one value per time to one value per row."""
        offsets = self.row_offsets
        return values if len(values) == offsets[-1] else values.repeat(offsets[1:] - offsets[:-1])


class _IntervalState(NamedTuple):
    sampling_interval: float
    elapsed_steps: float
    gap_count: int


@stored
@dataclass
class Timeline:
    """Converts each batch's ticks to `BatchTimes`, carrying state between batches."""

    label_delay: float = 0.0
    # The buckets that will be queried. With zero, the sampling interval is not estimated.
    lead_bucket_count: int = LEAD_BUCKET_COUNT
    first_tick: float = np.nan
    last_tick: float = np.nan
    sampling_interval: float = np.nan
    elapsed_steps: float = 0.0
    gap_count: int = 0
    recent_gaps: Floats = field(default_factory=lambda: np.zeros(_RECENT_GAP_COUNT))  # ring buffer
    snapshot_generations: Ints = field(
        default_factory=lambda: np.zeros(LEAD_BUCKET_COUNT, dtype=np.int64)
    )
    snapshot_ticks: Floats = field(default_factory=lambda: np.zeros(LEAD_BUCKET_COUNT))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(Timeline())

    def process_ticks(
        self, row_ticks: Floats, available_row_count: Ints, leads: Floats
    ) -> tuple[BatchTimes, Ints]:
        """Advance over a batch's ticks, and assign its queries to lead buckets.

        Parameters
        ----------
        row_ticks : (row_count,)
            The sorted tick of each training row.
        available_row_count : (query_count,)
            How many of those rows each query may use.
        leads : (query_count,)
            Each query's tick minus that of its latest available label.

        Returns
        -------
        times : BatchTimes
        lead_buckets : (query_count,)
        """
        label_delay = self.label_delay or np.nan
        if not len(row_ticks):
            times = self._build_times_without_steps(np.zeros(1, dtype=np.int64), _EMPTY)
            return times, self.assign_query_buckets(leads)
        offsets = find_run_offsets(row_ticks)
        ticks = row_ticks[offsets[:-1]]
        if not self.lead_bucket_count:
            previous_tick = ticks[0] if np.isnan(self.last_tick) else self.last_tick
            self.gap_count += len(ticks) - int(np.searchsorted(ticks, previous_tick, side="right"))
            self.first_tick = float(np.fmin(self.first_tick, ticks[0]))
            self.last_tick = float(np.fmax(self.last_tick, ticks[-1]))
            times = self._build_times_without_steps(offsets, ticks)
            return times, assign_lead_buckets(leads, np.nan)

        is_late = ticks <= self.last_tick
        if np.isnan(self.first_tick):
            self.first_tick = self.last_tick = float(ticks[0])
            self.snapshot_ticks[:] = self.first_tick
        previous_tick, self.last_tick = self.last_tick, max(self.last_tick, float(ticks[-1]))
        steps, lead_units = np.empty(len(ticks)), np.empty(len(ticks) + 1)
        self.sampling_interval, self.elapsed_steps, self.gap_count = _estimate_intervals(
            _IntervalState(self.sampling_interval, self.elapsed_steps, self.gap_count),
            self.recent_gaps,
            ticks,
            self.first_tick,
            previous_tick,
            label_delay,
            steps,
            lead_units,
            np.empty(_RECENT_GAP_COUNT),
        )
        min_unit = np.fmin.reduce(lead_units)
        generations = self._update_generations(previous_tick, ticks, lead_units[1:], min_unit)
        is_unit_constant = not len(available_row_count) or lead_units.max() == min_unit
        query_units = (
            min_unit
            if is_unit_constant
            else lead_units[search_sorted(offsets, available_row_count)]
        )
        times = BatchTimes(offsets, ticks, steps, is_late, generations, not self.label_delay)
        return times, assign_lead_buckets(leads, query_units)

    def assign_query_buckets(self, leads: Floats) -> Ints:
        """Return the lead bucket of each of `leads`, in ticks, after all rows so far."""
        unit = np.fmax(self.sampling_interval, self.label_delay or np.nan)
        return assign_lead_buckets(leads, unit)

    def _update_generations(
        self, previous_tick: float, ticks: Floats, lead_units: Floats, min_unit: float
    ) -> Ints:
        """Return each time's generation for every active lead bucket."""
        # A bucket stays at generation 0 until the history is as long as its lead.
        max_lead = (self.last_tick - self.first_tick) / (_MIN_INTERVAL_FRACTION * min_unit)
        is_reachable = (self.snapshot_generations > 0) | (max_lead >= _BUCKET_LEADS)
        bucket_count = min(self.lead_bucket_count, int(is_reachable.sum()) or 1)
        out = np.empty((len(ticks), bucket_count), dtype=np.int64)
        _advance_generations(
            previous_tick, ticks, lead_units, self.snapshot_generations, self.snapshot_ticks, out
        )
        return np.ascontiguousarray(out[:, : self._count_active_buckets()])

    def _build_times_without_steps(self, row_offsets: Ints, ticks: Floats) -> BatchTimes:
        generations = np.empty((0, self._count_active_buckets()), dtype=np.int64)
        is_late = np.empty(0, dtype=bool)
        return BatchTimes(row_offsets, ticks, _EMPTY, is_late, generations, not self.label_delay)

    def _count_active_buckets(self) -> int:
        return min(self.lead_bucket_count, int(np.count_nonzero(self.snapshot_generations)) or 1)


def assign_lead_buckets(leads: Floats, lead_unit: Floats | float) -> Ints:
    """Find the smallest bucket b with lead <= 3.5 * 4 ** b * lead_unit, for each lead.

    Parameters
    ----------
    leads : (query_count,)
        In ticks.
    lead_unit : float or (query_count,)
        In ticks. NaN selects bucket 0.

    Returns
    -------
    (query_count,)
        At most `LEAD_BUCKET_COUNT - 1`, and `PAST_LEAD_BUCKET` for a negative lead.
    """
    buckets = np.empty(len(leads), dtype=np.int64)
    _assign_buckets(np.require(leads, np.float64, ["C", "W"]), np.atleast_1d(lead_unit), buckets)
    return buckets


@kernel
def _assign_buckets(leads: Floats, lead_units: Floats, out: Ints) -> None:
    for i in range(len(out)):
        bucket, max_lead = 0, _MAX_FIRST_BUCKET_LEAD * lead_units[min(i, len(lead_units) - 1)]
        while leads[i] > max_lead and bucket < LEAD_BUCKET_COUNT - 1:
            bucket, max_lead = bucket + 1, 4 * max_lead
        out[i] = PAST_LEAD_BUCKET if leads[i] < 0 else bucket


@kernel
def _estimate_intervals(
    state: _IntervalState,
    recent_gaps: Floats,
    ticks: Floats,
    first_tick: float,
    latest_tick: float,
    label_delay: float,
    steps: Floats,
    lead_units: Floats,
    scratch: Floats,
) -> tuple[float, float, int]:
    """Write `steps` (time_count,) and `lead_units` (1 + time_count,), and return the new state.

    When the gap count doubles, the estimate max(median recent gap, mean gap / 8) replaces the
    sampling interval if their ratio is outside (0.71, 1.41). The mean matters for bursts of rows,
    whose median gap is tiny. `lead_units[0]` precedes the first time.
    """
    interval, elapsed_steps, gap_count = state
    lead_units[0] = np.fmax(interval, label_delay)
    for t in range(len(ticks)):
        gap = ticks[t] - latest_tick
        if gap > 0:
            recent_gaps[gap_count % _RECENT_GAP_COUNT] = gap
            latest_tick, gap_count = ticks[t], gap_count + 1
            if gap_count & (gap_count - 1) == 0:
                median_gap = _compute_lower_median(recent_gaps[:gap_count], scratch)
                estimate = max(median_gap, (latest_tick - first_tick) / gap_count / 8)
                interval = interval if 0.71 < estimate / interval < 1.41 else estimate
            elapsed_steps += gap / interval
        steps[t] = elapsed_steps + gap / interval if gap < 0 and gap_count else elapsed_steps
        lead_units[t + 1] = np.fmax(interval, label_delay)
    return interval, elapsed_steps, gap_count


@kernel_helper
def _compute_lower_median(values: Floats, scratch: Floats) -> float:
    """Use an insertion sort into `scratch`, since `np.median` allocates."""
    for size in range(len(values)):
        index = size
        while index and scratch[index - 1] > values[size]:
            scratch[index], index = scratch[index - 1], index - 1
        scratch[index] = values[size]
    return float(scratch[(len(values) - 1) // 2])


@kernel
def _advance_generations(
    previous_tick: float,
    ticks: Floats,
    lead_units: Floats,
    generations: Ints,
    snapshot_ticks: Floats,
    out: Ints,
) -> None:
    """Write `out` (time_count, bucket_count), advancing a bucket when its snapshot expires."""
    for t in range(len(ticks)):
        lead, latest_tick = _MIN_INTERVAL_FRACTION * lead_units[t], max(previous_tick, ticks[t])
        for bucket in range(out.shape[1]):
            if latest_tick - snapshot_ticks[bucket] >= lead:
                # After a gap of a whole lead, the live state replaces both snapshots.
                generations[bucket] += 2 if latest_tick - previous_tick >= lead else 1
                snapshot_ticks[bucket] = previous_tick
            out[t, bucket] = generations[bucket]
            lead *= 4
        previous_tick = latest_tick
