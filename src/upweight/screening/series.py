"""Run the outlier test on the series of some columns, and collect its verdicts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.screening.cells import Cells
from upweight.screening.envelope import (
    MIN_WALK_STEP,
    OUTLIER,
    SERIES,
    ScreenInput,
    ScreenOutput,
    screen_cells,
)

_COMMON_COUNT, _COMMON_HALF_LIFE = 2.5, 1000.0  # the half-life is in cells


class ScreenRows(NamedTuple):
    """A batch's training rows. `x` has only the numeric columns, and is modified in place."""

    x: Floats
    y: Floats
    weight: Floats
    frequency: Floats
    group: Ints
    ticks: Floats
    row_offsets: Ints


class Verdicts(NamedTuple):
    """The nonzero verdicts of one pass."""

    column: Ints
    row: Ints
    verdict: Ints
    replacement: Floats

    def select_entries(self, mask: Bools) -> Verdicts:
        return Verdicts(self.column[mask], self.row[mask], self.verdict[mask], self[3][mask])


NO_INDICES = np.empty(0, dtype=np.int64)
NO_CENTERS = np.empty((0, 2, 1))
NO_VERDICTS = Verdicts(NO_INDICES, NO_INDICES, NO_INDICES, np.empty(0))


@stored
@dataclass
class SeriesSet:
    """The series of some columns: one per column for the table, or one per column and group."""

    states: Records  # (series, columns)
    max_series_count: int
    cell_count: int = 0
    outlier_count: float = 0.0  # of cells in any series, discounted up to `outlier_cell_count`
    outlier_cell_count: int = 0
    min_walk_step: float = MIN_WALK_STEP
    max_run_length: int = 0

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(SeriesSet(np.zeros((len(self.states), shapes["width"]), SERIES), 0))

    def get_centers(self) -> Floats:
        """Return (series, 2, columns): the fast center, or NaN, and the slow one."""
        center = np.where(self.states["cell_count"] > 0, self.states["center"], np.nan)
        return np.stack([center, self.states["slow_center"]], axis=1)

    def screen_values(
        self,
        values: Floats,
        rows: ScreenRows,
        cells: Cells,
        is_explained: Bools,
        centers: Floats,
    ) -> Verdicts:
        """Test `values` (columns, rows), and write `centers` for the leading cells."""
        series_count = min(int(cells.series.max()) + 1, self.max_series_count)
        self.states = pad_array(self.states, max(series_count, len(self.states)), len(values))
        weight, frequency, order = rows.weight, rows.frequency, cells.order
        if order is not None:
            values, weight = values.take(order, axis=1), weight[order]
            frequency, is_explained = frequency[order], is_explained[order]
        shape = values.shape
        out = ScreenOutput(
            np.zeros(shape, np.int8), np.empty(shape), np.zeros(len(values), bool), centers
        )
        inputs = ScreenInput(
            values,
            weight,
            frequency,
            is_explained,
            cells.offsets,
            cells.series,
            self.min_walk_step,
            self.max_run_length,
        )
        screen_cells(self.states, inputs, out)
        verdicts = NO_VERDICTS
        if len(columns := np.flatnonzero(out.has_verdict)):
            index, row = np.divmod(np.flatnonzero(out.verdicts[columns] != 0), shape[1])
            column = columns[index]
            verdict = out.verdicts[column, row].astype(np.int64)
            verdicts = Verdicts(column, row, verdict, out.replacements[column, row])
            if self.max_series_count > 1:
                verdicts = self._accept_common_outliers(verdicts, cells, rows.row_offsets)
        self.cell_count += len(cells.series)
        return verdicts if order is None else verdicts._replace(row=order[verdicts.row])

    def _accept_common_outliers(
        self, verdicts: Verdicts, cells: Cells, row_offsets: Ints
    ) -> Verdicts:
        """Remove outliers while many groups have them, as under a shared shock or promotions."""
        is_outlier = verdicts.verdict == OUTLIER
        cell = np.searchsorted(cells.offsets, verdicts.row, side="right") - 1
        time = np.searchsorted(row_offsets, verdicts.row, side="right")
        first_entries = np.unique(cell[is_outlier], return_index=True)[1]
        times, counts = np.unique(time[is_outlier][first_entries], return_counts=True)
        stops = self.cell_count + np.searchsorted(cells.offsets, row_offsets[times])
        is_common = np.zeros(len(row_offsets), dtype=bool)
        for index, count, stop in zip(times.tolist(), counts.tolist(), stops.tolist(), strict=True):
            discount = 2 ** ((self.outlier_cell_count - stop) / _COMMON_HALF_LIFE)
            self.outlier_count = discount * self.outlier_count + count
            self.outlier_cell_count, is_common[index] = stop, self.outlier_count > _COMMON_COUNT
        return verdicts.select_entries(~(is_outlier & is_common[time]))
