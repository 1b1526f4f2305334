"""Naive predictions from the labels known at each row's origin.

A baseline reads only the labels known at the row's origin, so `label_delay`, `label_time` and
`every` hold it back as they do the model. Under `label_time`, only the default baselines apply.
Tied rows are averaged. A group with no known label takes the mean of the table's newest known time.
With `exposure=`, a baseline is that of the rate, times the row's exposure.

| Name | Prediction | Scored |
| --- | --- | --- |
| last value | The group's last known label | Always, for numbers |
| first value | Its first label | With `baselines=` |
| drift | Its last label, extrapolated at the rate of its last change | With `baselines=` |
| seasonal | The newest known label a whole number of seasons back | With `season=` |
| majority | Each class's share of all known labels | Always, for classes |
| last label | The group's last known class, which has no log loss | Always, for classes |

Seasonal forecasts always include "seasonal". After four missing seasons it is the last value.

`season` counts the table's distinct timestamps: 7 for daily rows, or 5 for weekdays alone.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets
from upweight.base.errors import Arg, ParameterError, format_value
from upweight.evaluation.walk_forward.records import LabelHistory, PredictedRows

NUMERIC_BASELINES = ("last value", "first value", "drift", "seasonal")
CLASS_BASELINES = ("majority", "last label")
_MAX_SEASONS_BACK = 4


class BaselinePredictor(Protocol):
    def predict(self, name: str, season: int) -> Floats:
        """Predict every row with one baseline.

        Parameters
        ----------
        name : one of `NUMERIC_BASELINES` or `CLASS_BASELINES`.
        season : the seasonal period, in timestamps.

        Returns
        -------
        An array with shape (rows,) or (rows, classes), NaN where no label was known.
        """

    def sum_changes(self, season: int) -> Floats:
        """Sum each group's absolute label changes before its first predicted row.

        Parameters
        ----------
        season : the number of the group's timestamps that one change spans.

        Returns
        -------
        The sums and the counts, with shape (2, groups).
        """


class Baselines(BaselinePredictor):
    """Baselines computed from `labels`. A group with no known label takes the table's last mean."""

    def __init__(self, labels: LabelHistory, rows: PredictedRows, class_count: int = 0) -> None:
        self._labels, self._rows, self._class_count = labels, rows, class_count

    def predict(self, name: str, season: int) -> Floats:
        rates, exposure = self._predict_rates(name, season), self._rows.exposure
        return rates if exposure is None else rates * exposure

    def _predict_rates(self, name: str, season: int) -> Floats:
        if (precomputed := self._rows.baselines) is not None:
            if name not in precomputed:
                raise ParameterError(
                    t"The baseline {format_value(name)} needs labels that arrive in time order, "
                    t"and so does not apply under {Arg('label_time')}.",
                    parameter="baselines",
                    hint="Omit it.",
                )
            return precomputed[name].copy()
        predictors: dict[str, Callable[[], Floats]] = {
            "last value": self._predict_last_value,
            "last label": self._predict_last_value,
            "first value": self._predict_first_value,
            "drift": self._predict_drift,
            "seasonal": lambda: self._predict_seasonal(season),
            "majority": self._predict_class_frequencies,
        }
        return predictors[name]()

    def sum_changes(self, season: int) -> Floats:
        rows, labels = self._rows, self._labels
        group_count = max(int(self._cells.group[-1]), int(rows.group.max())) + 1
        known_counts = np.full(group_count, len(labels.y))
        np.minimum.at(known_counts, rows.group, rows.known_label_count)
        cutoffs = np.where(known_counts > 0, labels.ticks[known_counts - 1], -np.inf)
        return self._cells.sum_changes(cutoffs, season)

    @cached_property
    def _cells(self) -> LabelCells:
        return LabelCells(self._labels, self._labels.group, self._class_count)

    @cached_property
    def _latest_cells(self) -> tuple[Ints, Bools]:
        return self._cells.find_latest(self._rows.group, self._rows.known_label_count)

    def _predict_last_value(self) -> Floats:
        return self._fill_unknown(self._cells.mean[self._latest_cells[0]])

    def _predict_first_value(self) -> Floats:
        return self._fill_unknown(self._cells.mean[self._cells.group_starts[self._latest_cells[0]]])

    def _predict_drift(self) -> Floats:
        """Extrapolate the last value at the rate of its last change."""
        cells, latest = self._cells, self._latest_cells[0]
        previous = np.maximum(latest - 1, cells.group_starts[latest])
        elapsed = np.where(previous < latest, cells.ticks[latest] - cells.ticks[previous], np.inf)
        rate = (cells.mean[latest] - cells.mean[previous]) / elapsed
        lead = self._rows.ticks - cells.ticks[latest]
        return self._fill_unknown(cells.mean[latest] + rate * lead)

    def _predict_seasonal(self, season: int) -> Floats:
        """Take the latest known value a multiple of `season` timestamps back."""
        labels, rows, cells = self._labels, self._rows, self._cells
        times = np.union1d(cells.ticks, rows.ticks[find_run_offsets(rows.ticks)[:-1]])
        time_index = np.searchsorted(times, rows.ticks)
        latest = np.searchsorted(times, labels.ticks[np.maximum(rows.known_label_count - 1, 0)])
        time_index -= season * np.maximum(-((latest - time_index) // season), 1)
        label_counts = np.searchsorted(labels.ticks, times, side="right")
        values, pending = self._predict_last_value(), np.arange(len(time_index))
        for _ in range(_MAX_SEASONS_BACK):
            pending = pending[time_index[pending] >= 0]
            known = np.minimum(label_counts[time_index[pending]], rows.known_label_count[pending])
            cell, is_found = cells.find_latest(rows.group[pending], known)
            is_found &= cells.ticks[cell] == times[time_index[pending]]
            values[pending[is_found]] = cells.mean[cell[is_found]]
            pending = pending[~is_found]
            time_index[pending] -= season
        return values

    def _predict_class_frequencies(self) -> Floats:
        labels, known = self._labels, self._rows.known_label_count
        totals = np.empty((len(known), self._class_count))
        for class_index in range(self._class_count):
            is_class = labels.y == class_index
            counts = np.cumsum(
                is_class if labels.frequency is None else is_class * labels.frequency
            )
            totals[:, class_index] = np.where(known > 0, counts[known - 1], 0)
        with np.errstate(invalid="ignore"):
            return np.asarray(totals / totals.sum(axis=1, keepdims=True))

    def _fill_unknown(self, values: Floats) -> Floats:
        """Overwrite the rows whose group has no known label with the latest mean of all groups."""
        if not (is_found := self._latest_cells[1]).all():
            known = self._rows.known_label_count[~is_found]
            pooled = LabelCells(self._labels, np.zeros_like(self._labels.group), self._class_count)
            cell, is_known = pooled.find_latest(np.zeros_like(known), known)
            pooled_means = pooled.mean[cell]
            pooled_means[~is_known] = np.nan
            values[~is_found] = pooled_means
        return values


class LabelCells:
    """The mean label of each cell, a group at one timestamp, sorted by group and then time.

    For classes, `mean` has shape (cells, classes) and holds their relative frequencies. With an
    exposure, it holds rates.
    """

    def __init__(self, labels: LabelHistory, group: Ints, class_count: int = 0) -> None:
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        sort_keys = group.astype(np.int16) if group.max() < 2**15 else group
        order = np.argsort(sort_keys, kind="stable")
        offsets = find_run_offsets(sort_keys[order].astype(np.int64), labels.ticks[order])
        last_rows = order[offsets[1:] - 1]
        self.group, self.ticks = group[last_rows], labels.ticks[last_rows]
        self._key_stride = len(group) + 1
        self._keys = self.group * self._key_stride + last_rows + 1

        y, weights = (values[order] for values in labels.compute_rates())
        weight_sums = np.add.reduceat(weights, offsets[:-1])
        self._mean_exposure: Floats | None = None
        if labels.exposure is not None:
            counts = np.add.reduceat(weights / labels.exposure[order], offsets[:-1])
            self._mean_exposure = weight_sums / counts
        means = [
            np.add.reduceat(weights * values, offsets[:-1]) / weight_sums
            for values in ((y == index for index in range(class_count)) if class_count else [y])
        ]
        self.mean: Floats = np.column_stack(means) if class_count else means[0]

    @cached_property
    def group_starts(self) -> Ints:
        """For each cell, the index of its group's first cell."""
        offsets = find_run_offsets(self.group)
        return np.repeat(offsets[:-1], np.diff(offsets))

    def find_latest(self, group: Ints, known_counts: Ints) -> tuple[Ints, Bools]:
        """Return each group's last cell among the first `known_counts` labels, and if found."""
        cell = np.searchsorted(self._keys, group * self._key_stride + known_counts, "right") - 1
        return np.maximum(cell, 0), (cell >= 0) & (self.group[cell] == group)

    def sum_changes(self, cutoffs: Floats, season: int) -> Floats:
        """Return the sum and the count of absolute changes over `season` cells, as (2, groups).

        Only the changes that end at or before their group's tick in `cutoffs` are included.
        """
        has_predecessor = np.arange(len(self.group)) - season >= self.group_starts
        cell = np.flatnonzero(has_predecessor & (self.ticks <= cutoffs[self.group]))
        changes = np.abs(self.mean[cell] - self.mean[cell - season])
        if self._mean_exposure is not None:
            changes *= self._mean_exposure[cell]
        sums = [np.bincount(self.group[cell], each, len(cutoffs)) for each in (changes, None)]
        return np.array(sums, dtype=np.float64)
