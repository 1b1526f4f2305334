"""The origins of a backtest, and the labels that are known at each."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints, find_run_offsets, search_sorted
from upweight.base.errors import Arg, DataError, format_value
from upweight.data.durations import Duration
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import check_minutes_unit
from upweight.pipeline.dataset import SortedTable


@dataclass(frozen=True)
class Origins:
    """The origins of one chunk that have a row to predict."""

    first_row: int  # the first row at or after `start`
    offsets: Ints  # relative to `first_row`: each origin's first row, then the row count
    ticks: Floats
    label_cutoffs: Floats  # the latest tick whose labels each origin knows
    is_sparse: bool  # whether some row is later than its origin
    has_interval: bool  # whether `every` was given, so that each origin is a training
    final_cutoff: float  # the last origin's cutoff; in a chunk before `start`, that of `start`
    previous_time_count: int  # timestamps predicted in earlier chunks
    total_time_count: int  # timestamps predicted in the whole table
    # The latest label time that each origin knows; in a chunk before `start`, that of `start`.
    arrival_cutoffs: Floats
    is_last: bool  # whether the table has no later origin

    @classmethod
    def from_times(
        cls,
        column: pl.Series,
        ticks: Floats,
        time_axis: TimeAxis,
        start: Any,
        every: Duration | None,
        label_delay: Duration | None,
    ) -> Origins:
        """Find the origins of a whole table, whose time `column` and `ticks` are sorted."""
        offsets = find_run_offsets(ticks)
        starts = offsets[:-1]
        middle = column.slice(int(starts[len(starts) // 2]), 1)
        first = resolve_first_origin(column.gather([0, -1]), middle, time_axis, start)
        time_count = len(starts) - int(np.searchsorted(ticks[starts], time_axis.to_ticks(first)[0]))
        cursor = OriginCursor(time_axis, first, every, label_delay, time_count)
        return cursor.process_chunk(column, ticks, offsets)

    @classmethod
    def from_ticks(
        cls, table: SortedTable, origin_ticks: Floats, label_delay: Duration | None
    ) -> Origins:
        """Use the given origins, each of which has a row of `table` before the next."""
        ticks, time_axis = table.ticks, table.time_axis
        starts, offsets = find_run_offsets(ticks)[:-1], np.searchsorted(ticks, origin_ticks)
        column = table.frame[time_axis.name].gather(starts)
        cutoffs = compute_label_cutoffs(column, ticks[starts], origin_ticks, time_axis, label_delay)
        return cls(
            first_row=int(offsets[0]),
            offsets=np.append(offsets, len(ticks)) - offsets[0],
            ticks=origin_ticks,
            label_cutoffs=cutoffs,
            is_sparse=True,
            has_interval=True,
            final_cutoff=float(cutoffs[-1]),
            previous_time_count=0,
            total_time_count=int(np.count_nonzero(starts >= offsets[0])),
            arrival_cutoffs=_add_tolerance(origin_ticks, time_axis),
            is_last=True,
        )

    def count_known_rows(self, ticks: Floats) -> Ints:
        """Return, for each origin, how many of the sorted `ticks` have a known label."""
        return search_sorted(ticks, self.label_cutoffs, side="right")

    def find_first_origins(self, ticks: Floats, arrivals: Floats) -> Ints:
        """Return the first origin that knows each label, or the length of `arrival_cutoffs`."""
        cutoffs = np.append(self.label_cutoffs[:-1], self.final_cutoff)
        return np.maximum(
            np.searchsorted(cutoffs, ticks), np.searchsorted(self.arrival_cutoffs, arrivals)
        )

    def broadcast_to_rows[T: np.generic](self, values: NDArray[T]) -> NDArray[T]:
        """Repeat each origin's value for its rows."""
        return values.repeat(np.diff(self.offsets))

    def get_times(self, time_axis: TimeAxis, dtype: pl.DataType) -> pl.Series:
        """Return the origins in `dtype`, or as floats if an integer `dtype` cannot hold them."""
        is_fractional = dtype.is_integer() and bool((self.ticks % 1).any())
        return time_axis.to_times(self.ticks, pl.Float64() if is_fractional else dtype)


@dataclass
class OriginCursor:
    """Finds the origins of consecutive chunks."""

    time_axis: TimeAxis
    start: pl.Series
    every: Duration | None
    label_delay: Duration | None
    total_time_count: int  # from `start` on
    previous_time_count: int = 0
    cutoff: float = -np.inf
    pending_times: pl.Series | None = None  # those of earlier chunks that are later than `cutoff`

    def process_chunk(
        self, column: pl.Series, ticks: Floats, offsets: Ints | None = None
    ) -> Origins:
        """Return the origins of the next chunk, whose time `column` and `ticks` are sorted.

        `offsets` are the run offsets of `ticks`, if the caller has them.
        """
        time_axis = self.time_axis
        time_offsets = find_run_offsets(ticks) if offsets is None else offsets
        chunk_times, column = ticks[time_offsets[:-1]], column[time_offsets[:-1]]
        times = chunk_times
        if self.pending_times is not None:
            column = pl.concat([self.pending_times, column])
            times = np.append(time_axis.to_ticks(self.pending_times), chunk_times)
        start = time_axis.to_ticks(self.start)
        first_time = int(np.searchsorted(chunk_times, start[0]))
        origin_by_time = predicted_times = chunk_times[first_time:]
        if self.every is not None and len(predicted_times):
            check_minutes_unit(self.every, "every", time_axis, times)
            latest = find_latest_origins(
                times[times >= start[0]], self.start, self.every, time_axis
            )
            origin_by_time = latest[-len(predicted_times) :]
        origin_offsets = find_run_offsets(origin_by_time)
        origin_ticks = origin_by_time[origin_offsets[:-1]]
        cutoff_origins = origin_ticks if len(origin_ticks) else start
        cutoffs = compute_label_cutoffs(column, times, cutoff_origins, time_axis, self.label_delay)
        cutoffs = np.maximum(cutoffs, self.cutoff)
        origins = Origins(
            first_row=int(time_offsets[first_time]),
            offsets=time_offsets[first_time + origin_offsets] - time_offsets[first_time],
            ticks=origin_ticks,
            label_cutoffs=cutoffs[: len(origin_ticks)],
            is_sparse=bool((origin_by_time != predicted_times).any()),
            has_interval=self.every is not None,
            final_cutoff=float(cutoffs[-1]),
            previous_time_count=self.previous_time_count,
            total_time_count=self.total_time_count,
            arrival_cutoffs=_add_tolerance(cutoff_origins, time_axis),
            is_last=self.previous_time_count + len(predicted_times) == self.total_time_count,
        )
        self.cutoff = origins.final_cutoff
        self.previous_time_count += len(predicted_times)
        self.pending_times = column[int(np.searchsorted(times, self.cutoff, side="right")) :]
        return origins

    def count_initially_known(self, column: pl.Series, first_predicted: pl.Series) -> int:
        """Return how many of the sorted times in `column` are known at the first origin."""
        time_axis, ticks = self.time_axis, self.time_axis.to_ticks(column)
        origins = replace(self).process_chunk(first_predicted, time_axis.to_ticks(first_predicted))
        cutoffs = compute_label_cutoffs(column, ticks, origins.ticks, time_axis, self.label_delay)
        return int(np.searchsorted(ticks, cutoffs[0], side="right"))


def resolve_first_origin(
    bounds: pl.Series, middle: pl.Series, time_axis: TimeAxis, start: Any
) -> pl.Series:
    """Parse `start`, which defaults to `middle`, and check it against the table's time `bounds`."""
    (first_tick, last_tick), name = time_axis.to_ticks(bounds), format_value(time_axis.name)
    first, last = map(format_value, bounds)
    if first_tick == last_tick:
        raise DataError(
            f"Every row has the same {name}, {first}, so there is no past to learn from.",
            column=time_axis.name,
            hint=t"A backtest needs at least two times. "
            t"Check that {Arg('time')} names the right column.",
        )
    origin = middle if start is None else time_axis.parse_time(start, "start")
    if not first_tick < (tick := time_axis.to_ticks(origin)[0]) <= last_tick:
        purpose = "predict" if tick > first_tick else "learn from"
        raise DataError(
            t"{Arg('start', start)} leaves no rows to {purpose}.",
            f"{name} runs from {first} to {last}.",
            hint="Choose a start after the first time, and no later than the last.",
        )
    return origin


def compute_label_cutoffs(
    column: pl.Series,
    times: Floats,
    origins: Floats,
    time_axis: TimeAxis,
    label_delay: Duration | None,
) -> Floats:
    """Return, for each origin, the latest of the sorted `times` whose labels it knows."""
    known_counts = search_sorted(times, origins)
    if label_delay is not None:
        arrivals = np.maximum.accumulate(time_axis.add_duration(column, label_delay))
        arrived_counts = np.searchsorted(arrivals, _add_tolerance(origins, time_axis), side="right")
        known_counts = np.minimum(known_counts, arrived_counts)
    return np.append(-np.inf, times)[known_counts]


def find_latest_origins(
    times: Floats, start: pl.Series, every: Duration, time_axis: TimeAxis
) -> Floats:
    """Return the latest `start + k * every` at or before each of `times`."""
    periods = (times - time_axis.to_ticks(start)[0]) / time_axis.parse_duration(every, "every")
    # Calendar periods vary in length, so the estimate of k may be off by one.
    multiples = np.unique(np.floor(periods).astype(np.int64)[:, None] + [-1, 0, 1])
    grid = time_axis.add_duration(start, every, multiples[multiples >= 0])
    latest = grid[np.searchsorted(grid, _add_tolerance(times, time_axis), side="right") - 1]
    nearest = times[np.searchsorted(_add_tolerance(times, time_axis), latest)]
    return np.where(nearest <= _add_tolerance(latest, time_axis), nearest, latest)


def _add_tolerance(ticks: Floats, time_axis: TimeAxis) -> Floats:
    """Add four ULPs to numeric times, so that 0.1 + 0.2 is not later than 0.3."""
    return ticks + 4 * np.spacing(np.abs(ticks)) if time_axis.is_numeric else ticks
