"""Zeros that say nothing about a series' level: closures that a feature announces, and outages."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.panel import PanelRows

_MAX_OPEN_RATIO = 0.02  # of the rate of nonzero targets with a flag, to the rate without it
_MIN_LOG_ODDS = 9.0  # against a flag's zeros being chance
_MIN_ROW_COUNT = 12  # and two cycles, before the first outage
_MIN_OUTAGE_SPACING = 100  # rows, and eight cycles: more frequent zeros are ordinary values
_STATE_DTYPE = np.dtype(
    [
        ("nonzero_count", "f8"),
        ("run_count", "f8"),  # of consecutive zeros
        ("run_length", "f8"),  # of the current run
        ("is_outage", "f8"),  # whether the current run is treated as one
    ]
)


@stored
@dataclass
class ZeroScreen:
    """Finds the feature values, 0 or 1, under which the target is zero, and rare runs of zeros."""

    period: int
    states: Records  # (series,)
    totals: Floats  # (all rows or zero targets,)
    counts: Floats  # (all rows or zero targets, feature is nonzero or is 1, feature)
    flags: Bools  # (feature value, feature): the closing values, as of the last refit

    @classmethod
    def create_empty(cls, period: int) -> Self:
        flags = np.zeros((2, 0), dtype=bool)
        return cls(period, np.zeros(0, _STATE_DTYPE), np.zeros(2), np.zeros((2, 2, 0)), flags)

    @property
    def is_in_outage(self) -> Bools:
        """Whether each series' latest rows are zeros that were taken for an outage."""
        return self.states["is_outage"] > 0

    def resize(self, series_count: int, feature_count: int) -> None:
        """Allocate state for new series and features."""
        self.states = pad_array(self.states, series_count)
        self.counts = pad_array(self.counts, 2, 2, feature_count)
        self.flags = pad_array(self.flags, 2, feature_count)

    def process_rows(self, rows: PanelRows) -> tuple[Bools, Bools]:
        """Count the rows, and return which of them are closures and which are outages."""
        is_zero, is_outage = rows.y == 0, np.zeros(len(rows), dtype=bool)
        if rows.x.size:
            _count_values(rows.x, is_zero, self.counts)
        self.totals += np.array([len(rows), np.count_nonzero(is_zero)])
        is_closed = is_zero & match_flags(self.flags, rows.x)
        _find_outages(self.states, self.period, rows.series, is_zero, is_closed, is_outage)
        return is_closed, is_outage

    def refit(self) -> None:
        """Update the flags that `process_rows` uses."""
        self.flags = self.find_flags()

    def find_flags(self) -> Bools:
        """Return the (feature value, feature) mask of the values that close a series."""
        if not self.totals[1]:
            return self.flags
        counts = self.counts.copy()
        counts[:, 0] = self.totals[:, None] - counts[:, 0]
        row_counts, zero_counts = counts
        other_zero_rates = (self.totals[1] - zero_counts + 0.5) / (self.totals[0] - row_counts + 1)
        max_open_counts = _MAX_OPEN_RATIO * (1 - other_zero_rates) * row_counts
        is_significant = -zero_counts * np.log(other_zero_rates) > _MIN_LOG_ODDS
        is_partial = (zero_counts > 1) & (row_counts < self.totals[0])
        return np.asarray(
            is_significant & is_partial & (row_counts - zero_counts <= max_open_counts)
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(self.period)
        expected.resize(shapes["group_count"], shapes["feature_count"])
        shapes.expect_like(expected)


def match_flags(flags: Bools, x: Floats) -> Bools:
    """Return whether each row of the (..., feature) array `x` has a closing value."""
    values, columns = np.nonzero(flags)
    if not len(columns):
        return np.zeros(x.shape[:-1], dtype=bool)
    return np.asarray((x[..., columns] == values).any(axis=-1))


@kernel
def _count_values(x: Floats, is_zero: Bools, counts: Floats) -> None:
    """Add the (row, feature) values that are nonzero, and those that are 1, to `counts`."""
    for row in range(len(x)):
        for k in range(1 + is_zero[row]):
            for j in range(x.shape[1]):
                counts[k, 0, j] += x[row, j] != 0
                counts[k, 1, j] += x[row, j] == 1


@kernel
def _find_outages(
    states: Records, period: int, series: Ints, is_zero: Bools, is_closed: Bools, out: Bools
) -> None:
    """Mark the first `period` rows of each run of zeros in a series where such runs are rare."""
    for row in range(len(series)):
        state = states[series[row]]
        if not is_zero[row]:
            state.nonzero_count += 1
            state.run_length = state.is_outage = 0.0
        elif not is_closed[row]:
            if state.run_length == 0:
                spacing = max(_MIN_OUTAGE_SPACING, 8 * period)
                min_count = max(_MIN_ROW_COUNT, 2 * period, state.run_count * spacing)
                state.is_outage = state.nonzero_count >= min_count
                state.run_count += 1
            state.run_length += 1
            state.is_outage *= state.run_length <= period
            out[row] = state.is_outage > 0
