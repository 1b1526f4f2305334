"""When a model is retrained, and which checkpoint each lead bucket is evaluated with.

With `every=`, a backtest trains the model and its no-decay baseline at each origin, and equals
`fit` on the rows known there. Otherwise the two share one schedule. They train whenever the rows
have grown by 15% (by up to 30% below 1,000 rows). A given decay also trains after a quarter of its
half-life, once the rows have grown by 3%. The schedule depends on past rows alone, and not on
`start`. So such a backtest can be staler than a fresh fit, and never better informed. `fit` always
ends with a training on every row. So does `update`, which therefore equals a refit, and costs one
training.
"""

from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.online.snapshots import SnapshotRing, select_delayed_values
from upweight.online.timeline import LEAD_BUCKET_COUNT, BatchTimes

NO_CHECKPOINT = -1
# Relative growth of the row count between trainings.
_GROWTH = 0.15
_EARLY_GROWTH, _MAX_EARLY_ROWS = 0.3, 150  # small trainings cost nearly as much as large ones
_MIN_GROWTH, _MIN_NEW_ROWS = 0.03, 4


@stored
@dataclass
class RetrainingSchedule:
    """Checkpoints are indexed from 0, and the first follows the first timestamp."""

    max_model_age: float  # in ticks; an older model is retrained after `_MIN_GROWTH`
    row_count: int = 0
    trained_row_count: int = 0
    trained_tick: float = -np.inf
    # A `SnapshotRing` of checkpoint indices.
    snapshots: Ints = field(
        default_factory=lambda: np.full((1 + 2 * LEAD_BUCKET_COUNT, 1), NO_CHECKPOINT)
    )
    generations: Ints = field(default_factory=lambda: np.zeros(LEAD_BUCKET_COUNT, dtype=np.int64))

    def plan_trainings(self, times: BatchTimes) -> Ints:
        """Add a batch's timestamps, and return the indices of those after which to train."""
        row_counts = self.row_count + times.row_offsets[1:]
        time_indices: list[int] = []
        while True:
            size = self.trained_row_count
            due_size = size + max(_GROWTH * size, min(_EARLY_GROWTH * size, _MAX_EARLY_ROWS))
            min_size = size + max(_MIN_GROWTH * size, _MIN_NEW_ROWS)
            sizes = np.ceil([due_size, min_size]).astype(np.int64)
            due_index, min_index = np.searchsorted(row_counts, sizes)
            expiry_tick = self.trained_tick + self.max_model_age if size else -np.inf
            expiry_index = np.searchsorted(times.ticks, expiry_tick)
            index = int(min(due_index, max(min_index, expiry_index)))
            if index == len(row_counts):
                self.row_count = int(row_counts[-1])
                return np.array(time_indices, dtype=np.int64)
            time_indices.append(index)
            self.trained_row_count = int(row_counts[index])
            self.trained_tick = float(times.ticks[index])

    def select_checkpoints(self, times: BatchTimes, latest: Ints) -> Ints:
        """Return the checkpoint per (timestamp, lead bucket), given the `latest` before each."""
        ring = SnapshotRing.from_arrays(self.generations[None], self.snapshots)
        return select_delayed_values(ring, times, latest)

    def get_retained_checkpoints(self) -> set[int]:
        """Return the indices of the checkpoints that a lead bucket may still use."""
        return set(self.snapshots[1:, 0].tolist())

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(RetrainingSchedule(self.max_model_age))
