"""Merge new rows with the stored tail, sorted by series and time, and look up earlier rows."""

import operator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.errors import Arg, Call, ColumnError, DataError, ParameterError, format_value
from upweight.base.stored import ShapeChecker, stored
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.roles import GroupIndex, Roles
from upweight.data.time_axis import TimeAxis
from upweight.screening.envelope import SERIES, replace_outliers
from upweight.steps import kernels
from upweight.steps.base import Step, describe_rows, get_valid_mask

# The row that each row reads: a constant lag in rows, or an array of panel indices. An index
# before the start of the series means that there is no such row.
type SourceRows = int | Ints


@stored
@dataclass(frozen=True)
class HistoryTail:
    """The latest rows of each group that history steps still need, sorted by group and time."""

    groups: GroupIndex
    group_indices: Ints
    ticks: Floats
    is_labelled: Bools
    columns: dict[str, pl.Series]
    # The outlier test's state of each group's labels, or no rows if they are not screened.
    label_states: Records = field(default_factory=lambda: np.zeros((0, 1), SERIES))

    @classmethod
    def create_empty(cls, rows: pl.DataFrame, roles: Roles) -> Self:
        groups = GroupIndex.create_empty(rows, roles.group)
        return cls(groups, np.empty(0, np.int64), np.empty(0), np.empty(0, bool), {})

    @cached_property
    def last_label_ticks(self) -> Floats:
        """The time of each group's latest label."""
        ticks = np.full(len(self.groups), -np.inf)
        np.maximum.at(ticks, self.group_indices[self.is_labelled], self.ticks[self.is_labelled])
        return ticks

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for values in self.group_indices, self.ticks, self.is_labelled, *self.columns.values():
            shapes.expect(values, len(self.ticks))
        shapes.expect(self.label_states, len(self.groups) if len(self.label_states) else 0, 1)


class Panel:
    """The tail and `rows`, sorted by series and then by time ("panel order").

    A row after its group's last stored label continues the tail. An earlier row cannot, because
    its predecessors were discarded, so such replayed rows form a separate series.

    Parameters
    ----------
    tail, rows, roles, time_axis
        The stored history, the new rows in any order, and their metadata.
    origins : ndarray of shape (row_count,), optional
        Each row's origin. Labels that are unknown at the origin are not read.
    horizon : bool
        Whether reading an unknown label is an error.
    include_all_groups : bool
        Whether to include the tail of groups that are absent from `rows`.
    """

    def __init__(
        self,
        tail: HistoryTail,
        rows: pl.DataFrame,
        roles: Roles,
        time_axis: TimeAxis,
        origins: Floats | None = None,
        *,
        horizon: bool = False,
        include_all_groups: bool = False,
    ) -> None:
        self.tail, self.rows, self.roles, self.time_axis = tail, rows, roles, time_axis
        self.ticks = time_axis.to_ticks(rows[roles.time])
        self.is_replayed = np.zeros(rows.height, dtype=bool)
        self._origins, self._horizon, self._label_states = origins, horizon, tail.label_states
        self._tail_indices = np.empty(0, np.int64)
        # The sorting permutation, and its inverse for `rows`. None if no sorting is needed.
        self._order: Ints | None = None
        self._ranks: Ints | None = None

        run_offsets = _find_group_runs(rows, roles)
        keys = rows if run_offsets is None else rows[roles.key_columns][run_offsets[:-1]]
        self.groups = tail.groups.add_groups(keys)
        series = self.groups.get_indices(keys)
        if run_offsets is not None:
            self.offsets, self._lengths, self._series = run_offsets, np.diff(run_offsets), series
            is_contiguous = not len(tail.ticks) and len(series) == len(self.groups)
            if is_contiguous and not self._compare_with_previous(np.less_equal).any():
                return
            series = np.repeat(series, self._lengths)
        self._sort_rows(*self._prepend_tail(series, self.ticks, include_all_groups))

    def _prepend_tail(self, groups: Ints, ticks: Floats, include_all: bool) -> tuple[Ints, Floats]:
        """Return the series indices and ticks of the relevant tail rows, followed by the rows'."""
        tail, group_count = self.tail, len(self.groups)
        if not len(tail.ticks):
            return groups, ticks
        last_label_ticks = np.full(group_count, -np.inf)
        last_label_ticks[: len(tail.groups)] = tail.last_label_ticks
        self.is_replayed = ticks <= last_label_ticks[groups]
        is_group_included = np.full(group_count, include_all)
        is_group_included[groups] = True
        is_included = is_group_included[tail.group_indices]
        # A new row replaces a stored row with the same time whose label is still pending.
        pending = np.flatnonzero(is_included & (tail.ticks > last_label_ticks[tail.group_indices]))
        if len(pending):
            pending_keys = tail.group_indices[pending] + 1j * tail.ticks[pending]
            is_included[pending] = ~np.isin(pending_keys, groups + 1j * ticks)
        self._tail_indices = indices = np.flatnonzero(is_included)
        return (
            np.concatenate([tail.group_indices[indices], groups + group_count * self.is_replayed]),
            np.concatenate([tail.ticks[indices], ticks]),
        )

    def _sort_rows(self, series: Ints, ticks: Floats) -> None:
        lengths = np.bincount(series)
        self._series = np.flatnonzero(lengths)
        self._lengths = lengths[self._series]
        self.offsets = np.concatenate([[0], np.cumsum(self._lengths)])
        ranks, self._order = np.empty_like(series), np.empty_like(series)
        kernels.sort_by_series(series, np.cumsum(lengths) - lengths, ranks, self._order)
        self.ticks = ticks[self._order]
        is_unsorted = self._compare_with_previous(np.less_equal).any()
        if is_unsorted:
            self._order = np.lexsort((ticks, series))
            ranks[self._order] = self.indices
            self.ticks = ticks[self._order]
        self._ranks = ranks[len(self._tail_indices) :]
        if is_unsorted:
            self.check_no_duplicates(self.to_input_order(self._compare_with_previous(np.equal)))

    def _compare_with_previous(self, compare: np.ufunc) -> Bools:
        """Compare each tick with the previous one in its series. False for a series' first row."""
        result = np.zeros(len(self.ticks), dtype=bool)
        compare(self.ticks[1:], self.ticks[:-1], out=result[1:])
        result[self.offsets[:-1]] = False
        return result

    def check_no_duplicates(self, is_duplicate: Bools) -> None:
        """Raise DataError if any input row is marked as a duplicate time."""
        if is_duplicate.any():
            raise DataError(
                f'{format_value(self.roles.time)} repeats, so "the previous row" is ambiguous.',
                f"A duplicate time occurs in {self._describe_rows(is_duplicate)}.",
                column=self.roles.time,
                hint=t"Keep one row per group and time, or add the column that distinguishes "
                t"them to {Arg('group')}."
                if self.roles.group
                else t"If the rows belong to several series, name their column with "
                t"{Arg('group')}.",
            )

    def _describe_rows(self, mask: Bools) -> str:
        return describe_rows(self.rows[self.roles.key_columns], mask)

    @cached_property
    def indices(self) -> Ints:
        return np.arange(len(self.ticks))

    @cached_property
    def series_starts(self) -> Ints:
        """For each row, the index of its series' first row."""
        return np.repeat(self.offsets[:-1], self._lengths)

    def to_indices(self, source: SourceRows) -> Ints:
        """Convert `source` to an array of panel indices."""
        return self.indices - source if isinstance(source, int) else source

    def has_source(self, source: SourceRows) -> Bools:
        """Return a mask of the rows whose source row exists."""
        if not isinstance(source, int):
            return source >= self.series_starts
        missing_counts = np.minimum(self._lengths, source)
        run_lengths = np.column_stack([missing_counts, self._lengths - missing_counts]).ravel()
        return np.repeat(np.tile([False, True], len(missing_counts)), run_lengths)

    def gather_values(self, values: Floats, source: SourceRows) -> Floats:
        """Return a new array of the values at `source`, undefined where that does not exist."""
        if not isinstance(source, int):
            return values.take(source, mode="clip")
        return np.concatenate([values[:source], values[: max(len(values) - source, 0)]])

    def to_input_order[Array: (Floats, Ints, Bools)](self, values: Array) -> Array:
        """Select the elements for `rows`, in their order, from an array in panel order."""
        return values if self._ranks is None else values.take(self._ranks, mode="clip")

    def merge_column(self, key: str, values: pl.Series) -> pl.Series:
        """Return the tail's column `key` and the rows' `values`, in panel order."""
        if key in self.tail.columns:
            tail_values = self.tail.columns[key].gather(self._tail_indices)
            if not get_valid_mask(values).any():
                values = tail_values.clear(len(values))
            if values.dtype.base_type() != tail_values.dtype.base_type():
                raise ColumnError(
                    f"{format_value(values.name)} was {tail_values.dtype} before, but now its "
                    f"type is {values.dtype}.",
                    column=values.name,
                    hint="Convert it to the earlier type.",
                )
            values = tail_values.append(values.cast(tail_values.dtype))
        return values if self._order is None else values.rechunk().gather(self._order)

    def screen_labels(self, labels: pl.Series) -> pl.Series:
        """Replace the outliers among the rows' `labels`, which are in panel order."""
        if labels.dtype != pl.Float64 or labels.is_empty():
            return labels
        values, group_count = labels.to_numpy(), len(self.groups)
        is_stored = self._order < len(self._tail_indices) if self._order is not None else False
        states = pad_array(self.tail.label_states.astype(SERIES), 2 * group_count, 1)
        series = np.repeat(self._series, self._lengths).astype(np.int64)
        screened = replace_outliers(states, np.where(is_stored, np.nan, values), series)
        self._label_states = states[:group_count].copy()
        return pl.Series(labels.name, np.where(is_stored, values, screened), nan_to_null=True)

    def shift_ticks(self, duration: Duration, multiple: int, ticks: Floats | None = None) -> Floats:
        """Return ticks + multiple * duration, on the local calendar."""
        ticks = self.ticks if ticks is None else ticks
        length = self.time_axis.parse_duration(duration, "duration", allow_zero=True)
        if not self.get_calendar_tolerance(duration):
            return ticks + multiple * length
        rounded = np.rint(ticks)
        shifted = self.time_axis.add_duration(self._to_datetimes(rounded), duration, multiple)
        return shifted + (ticks - rounded)

    def subtract_duration(
        self, duration: Duration, multiple: int = 1, ticks: Floats | None = None
    ) -> Floats:
        """Return ticks - multiple * duration. Subtracting months from a month end gives one."""
        shifted = self.shift_ticks(duration, -multiple, ticks)
        if self.get_calendar_tolerance(duration) < durations.DAY:
            return shifted
        next_day = self.shift_ticks("1d", 1, ticks)
        month_end = self.shift_ticks("1d", -1, self.shift_ticks(duration, -multiple, next_day))
        return np.where((self._to_datetimes(next_day).dt.day() == 1).to_numpy(), month_end, shifted)

    def _to_datetimes(self, ticks: Floats) -> pl.Series:
        return self.time_axis.to_times(ticks, pl.Datetime("us", self.time_axis.time_zone))

    def get_calendar_tolerance(self, duration: Duration) -> float:
        """Return the maximum difference, in ticks, between a duration and its mean length."""
        parts = durations.split_duration(duration) if isinstance(duration, str) else []
        units = {unit for _, unit in parts}
        if units & {"y", "q", "mo"}:
            return 5 * durations.DAY
        return durations.DAY / 12 if self.time_axis.time_zone and units & {"w", "d"} else 0.0

    @cached_property
    def tick_tolerance(self) -> Floats | float:
        """The rounding error allowed between equal times: in floats, 0.3 - 0.1 is not 0.2."""
        dtype = self.rows[self.roles.time].dtype
        if not dtype.is_float():
            return 0.0
        precision = 2**-22 if dtype == pl.Float32 else 2**-50
        previous_ticks = self.ticks[np.maximum(self.indices - 1, self.series_starts)]
        magnitude = np.maximum(np.abs(self.ticks), np.abs(previous_ticks))
        return np.where(self.ticks == np.rint(self.ticks), 2**-50, precision) * magnitude

    def search_backward(self, bounds: Floats, keys: Floats | None = None) -> Ints:
        """Return, for each row, the last index up to its own whose tick (or key) <= its bound."""
        indices = np.empty(len(bounds), np.int64)
        keys = self.ticks if keys is None else keys
        kernels.search_backward(keys, bounds + self.tick_tolerance, self.offsets, indices)
        return indices

    @cached_property
    def _arrival_ticks(self) -> Floats:
        """The time at which each row's label becomes known."""
        delay = self.roles.label_delay
        return self.ticks if delay is None else self.shift_ticks(delay, 1)

    @cached_property
    def latest_known_labels(self) -> SourceRows:
        """For each row, the last earlier row whose label has arrived by its time."""
        if self.roles.label_delay is None:
            return 1
        return np.minimum(self.search_backward(self.ticks, self._arrival_ticks), self.indices - 1)

    @cached_property
    def _is_labelled(self) -> Bools:
        is_valid = get_valid_mask(get_labels(self.rows, self.roles))
        merged = np.concatenate([self.tail.is_labelled[self._tail_indices], is_valid])
        return merged if self._order is None else merged[self._order]

    @cached_property
    def _last_label_indices(self) -> Ints:
        """For each row, the index of its series' last label, or -1."""
        indices = np.where(self._is_labelled, self.indices, -1)
        return np.repeat(np.maximum.reduceat(indices, self.offsets[:-1]), self._lengths)

    def find_unknown_labels(
        self, step: Step, source: SourceRows, lookup_ticks: Floats | None = None
    ) -> Bools | None:
        """Find the input rows for which the label at `source` is not yet known.

        Parameters
        ----------
        step : Step
            The step to name in errors.
        source : SourceRows
        lookup_ticks : ndarray, optional
            The times that were looked up, which decide where `source` does not exist.

        Returns
        -------
        ndarray of shape (row_count,), or None if every label is known.

        Raises
        ------
        ParameterError
            If the lag is shorter than `label_delay`, or with `horizon`, if a label is unknown.
        """
        delay = self.roles.label_delay
        if not self.rows.height or (delay is None and self._origins is None and not self._horizon):
            return None
        exists = self.to_input_order(self.has_source(source))
        source = np.maximum(self.to_input_order(self.to_indices(source)), 0)
        arrivals = (self._arrival_ticks - self.tick_tolerance)[source]
        if (is_early := exists & (arrivals > self.to_input_order(self.ticks))).any():
            raise ParameterError(
                t"{step!r} is shorter than {Arg('label_delay', delay)} allows.",
                f"It would read a label that has not arrived in {self._describe_rows(is_early)}.",
                hint=f"Use a lag of at least {format_value(delay)}.",
            )
        if self._origins is not None:
            is_late = (self.ticks[source] >= self._origins) | (arrivals > self._origins)
            is_unknown = exists & is_late
        elif self._horizon:
            is_unknown = self._find_pending_labels(exists, source, lookup_ticks)
        else:
            return None
        if self._horizon and is_unknown.any():
            raise ParameterError(
                t"{step!r} is shorter than the horizon.",
                f"It needs a value of {format_value(self.roles.target)} that is not yet known in "
                f"{self._describe_rows(is_unknown)}.",
                column=self.roles.target,
                hint=t"Use a longer lag, or predict fewer periods at a time. "
                t"{Call('uw.Forecaster')} needs no lag to read the target's history.",
            )
        return np.asarray(is_unknown)

    def _find_pending_labels(self, exists: Bools, source: Ints, ticks: Floats | None) -> Bools:
        """A label after its series' last one is pending, whereas an earlier null is missing."""
        last_label = self.to_input_order(self._last_label_indices)
        is_pending = exists & (source > last_label)
        if ticks is not None:
            latest_stored = self.tail.last_label_ticks.max(initial=-np.inf)
            latest = self.ticks[self._is_labelled].max(initial=latest_stored)
            is_pending |= ~exists & (self.to_input_order(ticks - self.tick_tolerance) > latest)
        return np.asarray(is_pending & (last_label >= 0))

    def select_tail_rows(self, max_age: float, extra_row_count: int) -> Ints:
        """Return the rows after (last label - max_age), and `extra_row_count` more per series."""
        reference = np.maximum(self._last_label_indices, self.series_starts)
        is_expired = self.ticks <= self.ticks[reference] - max_age
        expired_counts = np.add.reduceat(is_expired, self.offsets[:-1], dtype=np.int64)
        starts = self.offsets[:-1] + expired_counts - extra_row_count
        return np.flatnonzero(self.indices >= np.repeat(starts, self._lengths))

    def build_tail(self, indices: Ints, columns: dict[str, pl.Series]) -> HistoryTail:
        """Return a tail of the rows at `indices`, whose values are `columns`."""
        groups = self._series[np.searchsorted(self.offsets, indices, side="right") - 1]
        ticks, is_labelled = self.ticks[indices], self._is_labelled[indices]
        return HistoryTail(self.groups, groups, ticks, is_labelled, columns, self._label_states)


def _find_group_runs(rows: pl.DataFrame, roles: Roles) -> Ints | None:
    """Return the offsets of runs of rows in one group, or None if the mean run is under 2 rows."""
    if not roles.group:
        return np.array([0, rows.height]) if rows.height else None
    if rows.height < 2:
        return None
    changes = (rows[name][1:].ne_missing(rows[name][:-1]) for name in roles.group)
    is_boundary = reduce(operator.or_, changes)
    if is_boundary.sum() > rows.height / 2:
        return None
    return np.concatenate([[0], is_boundary.arg_true().to_numpy() + 1, [rows.height]])


def get_labels(rows: pl.DataFrame, roles: Roles) -> pl.Series:
    """Return the target column, or nulls if `rows` has none."""
    if roles.target in rows.columns:
        return rows[roles.target]
    return pl.Series(roles.target, [None]).new_from_index(0, rows.height)
