"""Find the runs of incomplete rows that chance does not explain, in the table and in each group.

A run is the rows of consecutive timestamps without a complete row. With k of them, n rows so far,
and a fraction f of incomplete rows among the others, it is a gap once n · f^k < 0.1.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.online.base import QueryBatch, TrainingBatch

_MAX_EXPECTED_COUNT = 0.100001  # not a ratio of small integers, so that rounding cannot decide
_RUN = np.dtype([("row_count", float), ("is_gap", np.int64)])
_NO_INDICES = np.empty(0, dtype=np.int64)


class IncompleteRows(NamedTuple):
    """The part of a batch that decides when a complete-case model starts and ends."""

    offsets: Ints  # the first row of each timestamp, then the row count
    frequency: Floats
    group: Ints
    is_imputed: Bools

    @classmethod
    def from_batch(cls, batch: TrainingBatch) -> Self:
        return cls(batch.times.row_offsets, batch.frequency, batch.group, get_imputed_mask(batch))


class GapMasks(NamedTuple):
    """Whether the table or the group of each row and query is in a gap, at its origin."""

    rows: Bools
    queries: Bools
    times: Bools  # whether any gap is open after each timestamp


@stored
@dataclass(frozen=True)
class GapTracker:
    """The current run of the table, and then that of each group."""

    runs: Records = field(default_factory=lambda: np.zeros(0, _RUN))
    imputed_count: float = 0.0  # the sum of frequencies

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(GapTracker(np.zeros(len(self.runs), _RUN)))

    @property
    def has_run(self) -> bool:
        return bool(self.runs["row_count"].any())

    def find_gaps(
        self, row_count: float, rows: IncompleteRows, queries: QueryBatch | None = None
    ) -> tuple[GapTracker, GapMasks]:
        """Return the tracker after `rows`, which follow `row_count` others, and the masks."""
        series_count = max(len(self.runs), int(rows.group.max(initial=-1)) + 2)
        runs = pad_array(self.runs, series_count).copy()
        group, available = _NO_INDICES, _NO_INDICES
        if queries is not None:
            group, available = queries.group, queries.available_row_count
        sizes = len(rows.group), len(group), len(rows.offsets) - 1
        masks = GapMasks(*(np.zeros(size, dtype=bool) for size in sizes))
        _mark_gaps(runs, (row_count, self.imputed_count), rows, (group, available), masks)
        return GapTracker(runs, self.imputed_count + float(rows.frequency @ rows.is_imputed)), masks


def get_imputed_mask(rows: TrainingBatch | QueryBatch) -> Bools:
    """Return whether each row has an imputed feature."""
    return np.zeros(len(rows), dtype=bool) if rows.is_imputed is None else rows.is_imputed


@kernel
def _mark_gaps(
    runs: Records,
    counts: tuple[float, float],
    rows: IncompleteRows,
    queries: tuple[Ints, Ints],
    out: GapMasks,
) -> None:
    """Update `runs` (1 + groups,), and flag a run of k rows once n * f ** k < 0.1.

    `counts` holds the earlier rows and incomplete rows. `queries` holds groups and available rows.
    """
    (row_count, imputed_count), (query_group, available), query, gap_count = counts, queries, 0, 0
    for series in range(len(runs)):
        gap_count += runs[series].is_gap
    for time in range(len(rows.offsets)):
        start = rows.offsets[time]
        while query < len(available) and available[query] <= start:
            out.queries[query] = _is_in_gap(runs, query_group[query])
            query += 1
        if time == len(out.times):
            break
        stop = rows.offsets[time + 1]
        for i in range(start, stop):
            out.rows[i] = _is_in_gap(runs, rows.group[i])
            row_count += rows.frequency[i]
            imputed_count += rows.frequency[i] * rows.is_imputed[i]
            runs[0].row_count += rows.frequency[i]
            runs[1 + rows.group[i]].row_count += rows.frequency[i]
        for i in range(start, stop):
            for scope in range(0 if rows.is_imputed[i] else 2):
                run = runs[scope * (1 + rows.group[i])]
                gap_count -= run.is_gap
                run.row_count, run.is_gap = 0.0, 0
        for i in range(start, stop):
            for scope in range(2 if rows.is_imputed[i] else 0):
                run = runs[scope * (1 + rows.group[i])]
                if not run.is_gap:
                    rate = (imputed_count - run.row_count + 1) / (row_count - run.row_count + 2)
                    run.is_gap = row_count * rate**run.row_count < _MAX_EXPECTED_COUNT
                    gap_count += run.is_gap
        out.times[time] = gap_count > 0


@inline_helper
def _is_in_gap(runs: Records, group: int) -> bool:
    return bool(runs[0].is_gap or runs[1 + group if 1 + group < len(runs) else 0].is_gap)
