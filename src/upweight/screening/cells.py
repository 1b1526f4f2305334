"""Partition a batch into cells: the rows of one series at one timestamp."""

from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, argsort_within_runs
from upweight.base.jit import kernel
from upweight.screening.envelope import DOMINANT_FRACTION


class Cells(NamedTuple):
    """Cells in time order. Reordering by `order` moves rows only within their timestamp."""

    offsets: Ints  # the first row of each cell after reordering, then the row count
    series: Ints
    order: Ints | None = None  # None if each cell's rows are already adjacent

    @classmethod
    def from_times(cls, row_offsets: Ints) -> Self:
        """Return one cell per timestamp, all in series 0."""
        return cls(row_offsets, np.zeros(len(row_offsets) - 1, dtype=np.int64))

    @classmethod
    def from_groups(cls, row_offsets: Ints, group: Ints) -> Self:
        """Return one cell per timestamp and group. Its series is the group index."""
        offsets, group_count = np.empty(len(group) + 1, np.int64), int(group.max(initial=0)) + 1
        count = _find_cells(row_offsets, group, np.full(group_count, -1), offsets)
        if count >= 0:
            return cls(offsets[: count + 1], group[offsets[:count]])
        order = argsort_within_runs(row_offsets, group)
        return cls.from_groups(row_offsets, group[order])._replace(order=order)

    def find_cells(self, rows: Ints) -> Ints:
        """Return the cell of each of `rows`, which are indices before reordering."""
        if self.order is not None and len(rows):
            positions = np.empty_like(self.order)
            positions[self.order] = np.arange(len(positions))
            rows = positions[rows]
        return np.searchsorted(self.offsets, rows, side="right") - 1

    def mark_dominant_rows(
        self, values: Floats, weight: Floats, frequency: Floats, out: Bools
    ) -> None:
        """Set `out` for each row that dominates its cell's scatter, with a margin for rounding."""
        order = np.arange(len(values)) if self.order is None else self.order
        values = np.require(values, requirements=("C", "W"))
        _mark_dominant_rows(values, weight, frequency, self.offsets, order, out)

    def look_up_centers(
        self, initial: Floats, centers: Floats, series: Ints, available_row_count: Ints
    ) -> Floats:
        """Return the centers of `series` after the first `available_row_count` rows.

        `initial` (series, 2, columns) precedes the batch, and `centers` follows each leading cell.
        A series without a state gets NaN.
        """
        stride, cell_count = int(self.offsets[-1]) + 1, len(centers)
        keys = self.series[:cell_count] * stride + self.offsets[:cell_count]
        order = np.argsort(keys, kind="stable")
        position = np.searchsorted(keys[order], series * stride + available_row_count) - 1
        cell = np.append(order, cell_count)[position]
        has_cell = np.append(self.series[:cell_count], -2)[cell] == series
        is_tracked = (series >= 0) & (series < len(initial))
        table = np.concatenate([centers, initial, np.full((1, *initial.shape[1:]), np.nan)])
        return table[np.where(is_tracked, np.where(has_cell, cell, cell_count + series), -1)]


@kernel
def _find_cells(row_offsets: Ints, group: Ints, last_times: Ints, out: Ints) -> int:
    """Write the cell offsets and return the cell count, or -1 if a cell is not contiguous.

    `row_offsets` is (timestamps + 1,), `group` is (rows,), `out` is (rows + 1,), and `last_times`
    is (groups,) and filled with -1.
    """
    count = 0
    for time in range(len(row_offsets) - 1):
        for i in range(row_offsets[time], row_offsets[time + 1]):
            if last_times[group[i]] != time:
                last_times[group[i]], out[count] = time, i
                count += 1
            elif group[i] != group[i - 1]:
                return -1
    out[count] = len(group)
    return count


@kernel
def _mark_dominant_rows(
    values: Floats, weight: Floats, frequency: Floats, offsets: Ints, order: Ints, out: Bools
) -> None:
    """Set `out[i]` if (values[i] - mean)^2 > 0.99 * DOMINANT_FRACTION * variance * row_count.

    The mean and variance are weighted, within the row's cell. `offsets` is (cells + 1,), and the
    other arrays are (rows,).
    """
    for cell in range(len(offsets) - 1):
        rows = order[offsets[cell] : offsets[cell + 1]]
        mean = scatter = weight_sum = row_count = 0.0
        for i in rows:
            if not np.isnan(values[i]):
                mean += weight[i] * values[i]
                weight_sum += weight[i]
                row_count += frequency[i]
        mean /= weight_sum
        for i in rows:
            scatter += 0.0 if np.isnan(values[i]) else weight[i] * (values[i] - mean) ** 2
        limit = 0.99 * DOMINANT_FRACTION * scatter / weight_sum * row_count
        for i in rows:
            out[i] |= (values[i] - mean) ** 2 > limit
