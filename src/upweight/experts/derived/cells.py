"""Cells: the rows that share a timestamp and a group.

Derived features read only a cell's weighted means, which moment compression preserves.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.online.base import TrainingBatch


@dataclass(frozen=True)
class Cells:
    """The cells of consecutive timestamps of a batch, sorted by time and then by group."""

    rows: slice  # within the batch
    row_cell: Ints  # (rows,): the cell of each row
    row_fraction: Floats  # (rows,): each row's fraction of its cell's weight
    time_index: Ints  # (cells,), within the batch, as are the next three
    ticks: Floats
    group: Ints
    weight: Floats

    @classmethod
    def from_batch(cls, batch: TrainingBatch, first_time: int, stop_time: int) -> Self:
        """Return the cells of the timestamps from `first_time` up to `stop_time`."""
        offsets = batch.times.row_offsets[first_time : stop_time + 1]
        rows = slice(int(offsets[0]), int(offsets[-1]))
        row_group, row_weight = batch.group[rows], batch.weight[rows]
        time_index = np.arange(first_time, stop_time)
        row_cell = (time_index - first_time).repeat(np.diff(offsets))
        group = np.zeros_like(time_index)
        if (group_count := int(row_group.max(initial=0)) + 1) > 1:
            keys, row_cell = np.unique(row_cell * group_count + row_group, return_inverse=True)
            time_index, group = first_time + keys // group_count, keys % group_count
        weight = np.bincount(row_cell, row_weight, len(group)).astype(np.float64, copy=False)
        ticks = batch.times.ticks[time_index]
        return cls(rows, row_cell, row_weight / weight[row_cell], time_index, ticks, group, weight)

    def __len__(self) -> int:
        return len(self.group)

    def compute_means(self, values: Floats) -> Floats:
        """Return the cell means of `values` (batch rows, columns), as (columns, cells)."""
        columns = values[self.rows].T
        means = np.empty((len(columns), len(self)))
        if len(self) == len(self.row_cell):
            means[:, self.row_cell if self.group.any() else slice(None)] = columns
        elif not self.group.any():  # the rows of a cell are consecutive
            starts = self.row_cell.searchsorted(np.arange(len(self)))
            np.add.reduceat(columns * self.row_fraction, starts, axis=1, out=means)
        else:
            for column, out in zip(columns, means, strict=True):
                out[:] = np.bincount(self.row_cell, self.row_fraction * column, len(self))
        return means
