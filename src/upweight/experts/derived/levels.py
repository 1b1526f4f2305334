"""Each group's latest residual and exponential mean residuals, as known at each lead bucket."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.features import QueryPoints
from upweight.online.snapshots import LIVE, SnapshotRing, count_snapshots, select_snapshot
from upweight.online.timeline import BatchTimes

HALF_LIVES = np.array([2.0, 16.0, 128.0, 1024.0])  # in sampling intervals
_RATES = np.log(2) / HALF_LIVES
_MEAN_COUNT = len(HALF_LIVES)
# A group's state: its `Levels`, then the elapsed steps of that tick and each mean's weight sum.
_TICK, _LATEST, _FIRST_MEAN = 0, 1, 2
_OUTPUT_COUNT = _STEP = _FIRST_MEAN + _MEAN_COUNT
_FIRST_WEIGHT = _STEP + 1
_STATE_SIZE = _FIRST_WEIGHT + _MEAN_COUNT


class Levels(NamedTuple):
    """The state that each point reads. A group without any residual has zeros and a NaN tick."""

    tick: Floats  # (points,): of the latest residual
    latest: Floats  # (points,)
    means: Floats  # (half-lives, points)


class _Residuals(NamedTuple):
    time_index: Ints  # (cells,), as are the others
    group: Ints
    weight: Floats
    value: Floats


@stored
@dataclass
class ResidualLevels:
    """The state has shape (1 + snapshots, groups, entries)."""

    state: Floats = field(default_factory=lambda: np.zeros((1, 0, _STATE_SIZE)))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))

    def process_cells(
        self,
        times: BatchTimes,
        cells: Cells,
        residual: Floats,
        weight: Floats,
        queries: QueryPoints,
    ) -> Levels:
        """Add each cell's `residual`. The points are each (lead bucket, cell), then the queries."""
        bucket_count = times.snapshot_generations.shape[1]
        if len(cells):
            group_count = max(int(cells.group.max()) + 1, len(self.generations))
            version_count = 1 + count_snapshots(bucket_count, times.is_undelayed)
            self.state = pad_array(self.state, version_count, group_count, _STATE_SIZE)
            self.generations = pad_array(self.generations, group_count, bucket_count)
        out = np.empty((_OUTPUT_COUNT, bucket_count * len(cells) + len(queries.group)))
        _track_levels(
            self.state,
            SnapshotRing.from_arrays(self.generations, self.state),
            times,
            _Residuals(cells.time_index, cells.group, weight, residual),
            queries.group,
            queries.known_counts,
            out,
        )
        return Levels(out[_TICK], out[_LATEST], out[_FIRST_MEAN:])

    def shift_residuals(self, shifts: Floats) -> None:
        """Add one shift per half-life to the live means, and the first to the latest residuals."""
        is_known = self.state[LIVE, :, -1] > 0
        self.state[LIVE, is_known, _LATEST:_OUTPUT_COUNT] += np.append(shifts[0], shifts)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        group_count, bucket_count = len(self.generations), self.generations.shape[-1]
        version_count = 1 + 2 * bucket_count if len(self.state) > 1 or bucket_count > 1 else 1
        shapes.expect(self.state, version_count, group_count, _STATE_SIZE)
        shapes.expect(self.generations, group_count, bucket_count)


@kernel
def _track_levels(
    state: Floats,
    ring: SnapshotRing,
    times: BatchTimes,
    residuals: _Residuals,
    query_group: Ints,
    known_counts: Ints,
    out: Floats,
) -> None:
    """Write `out` (outputs, buckets * cells + queries), and update `state` one cell at a time."""
    cell_count, bucket_count, query = len(residuals.group), times.snapshot_generations.shape[1], 0
    for cell in range(cell_count + 1):
        while query < len(query_group) and known_counts[query] <= cell:
            group, point = query_group[query], bucket_count * cell_count + query
            is_known = 0 <= group < state.shape[1] and state[LIVE, group, -1] > 0
            for k in range(_OUTPUT_COUNT):
                out[k, point] = state[LIVE, group, k] if is_known else 0.0 if k else np.nan
            query += 1
        if cell == cell_count:
            break
        t, group = residuals.time_index[cell], residuals.group[cell]
        for bucket in range(bucket_count):
            snapshot = state[select_snapshot(ring, group, times, t, bucket), group]
            for k in range(_OUTPUT_COUNT):
                value = snapshot[k] if k or snapshot[-1] > 0 else np.nan
                out[k, bucket * cell_count + cell] = value
        entry, weight, value = state[LIVE, group], residuals.weight[cell], residuals.value[cell]
        if weight > 0:
            elapsed = max(times.elapsed_steps[t] - entry[_STEP], 0.0)
            entry[_TICK], entry[_LATEST] = times.ticks[t], value
            entry[_STEP] = times.elapsed_steps[t]
            for k in range(_MEAN_COUNT):
                weight_sum = np.exp(-_RATES[k] * elapsed) * entry[_FIRST_WEIGHT + k] + weight
                entry[_FIRST_WEIGHT + k] = weight_sum
                entry[_FIRST_MEAN + k] += weight / weight_sum * (value - entry[_FIRST_MEAN + k])
