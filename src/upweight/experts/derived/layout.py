"""The first rows of a table fix the layout of the regressions on derived features."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import stored
from upweight.data.durations import DAY
from upweight.data.time_axis import TimeAxis
from upweight.experts.base import ExpertContext
from upweight.experts.derived.calendar import Calendar, compute_calendar, compute_step_calendar
from upweight.online.base import TrainingBatch

_MAX_NUMERIC_COUNT = 24  # later numeric features have no curves, interactions or changes
_MIN_WARM_UP_TIMES = 3
_MIN_WARM_UP_ROWS = 8  # plus two per column; earlier predictions of the base model are erratic
_MAX_SAMPLED_FRACTION = 0.9  # of a cycle; a series with longer gaps does not resolve it
_MIN_CYCLE_COUNT, _MIN_YEAR_COUNT = 2.0, 1.15
_MAX_STEP = 2.0**60


class Points(NamedTuple):
    """Cells followed by queries, along the last axis. Predictions are on the link scale."""

    ticks: Floats
    calendar: Calendar | None
    x: Floats  # (columns, points); no columns unless `Layout.uses_features`
    undecayed: Floats  # the base model's prediction without decay
    base: Floats


@stored
@dataclass(frozen=True)
class Layout:
    """Which blocks of columns exist, and the values on which they are centred."""

    first_tick: float  # of the first timestamp that trains
    reference: float  # of the linear predictor
    feature_references: Floats  # (numeric features,)
    has_hours: bool
    has_weekdays: bool
    uses_features: bool  # false if the rows of one cell differ, or a step projects the features
    step_ticks: float  # the shortest gap of the warm-up
    period: int = 0  # of numeric times, in steps; 7 is treated as a week, and any other as a day

    @property
    def steps_per_day(self) -> int:
        return 1 if self.period == 7 else self.period

    @property
    def day_ticks(self) -> float:
        return self.steps_per_day * self.step_ticks if self.period else DAY

    def replace_period(self, period: int) -> Self:
        """Return the layout of numeric times that have a cycle of `period` steps."""
        return replace(self, period=period, has_hours=period != 7, has_weekdays=True)

    def compute_steps(self, ticks: Floats) -> Ints:
        """Return the nearest whole steps since `first_tick`. A half step is rounded down."""
        steps = np.floor((ticks - self.first_tick) / self.step_ticks + 0.499)
        return np.asarray(steps.clip(-_MAX_STEP, _MAX_STEP), dtype=np.int64)

    def compute_calendar(self, time_axis: TimeAxis, ticks: Floats) -> Calendar | None:
        """Return the calendar of `ticks`, or None for numeric times without a period."""
        if self.period:
            return compute_step_calendar(self.compute_steps(ticks), self.steps_per_day)
        return None if time_axis.is_numeric else compute_calendar(time_axis, ticks)

    def is_cycle_known(self, days: float, last_tick: float) -> bool:
        """Return whether the history is long enough to tell a cycle of `days` from a trend."""
        min_count = _MIN_YEAR_COUNT if days > 7 else _MIN_CYCLE_COUNT
        return last_tick - self.first_tick >= min_count * days * self.day_ticks

    def center_features(self, x: Floats) -> Floats:
        """Return the numeric features of `x` (columns, points), minus their references."""
        return x[: len(self.feature_references)] - self.feature_references[: len(x), None]


@stored
@dataclass
class WarmUp:
    """Statistics of the timestamps that precede training."""

    time_count: int = 0
    row_count: float = 0.0  # the sum of frequencies
    last_tick: float = -math.inf
    min_gap: float = math.inf
    # The weight sum, then the weighted sums of the label and of each numeric feature.
    sums: Floats = field(default_factory=lambda: np.zeros(1))

    def skip_times(self, batch: TrainingBatch, first_time: int) -> int:
        """Add the timestamps from `first_time` on that are too early. Return the next index."""
        assert batch.encoder
        offsets = batch.times.row_offsets
        row_counts = np.add.reduceat(batch.frequency, offsets[first_time:-1])
        earlier_counts = self.row_count + np.cumsum(row_counts) - row_counts
        is_ready = earlier_counts >= _MIN_WARM_UP_ROWS + 2 * batch.column_counts[first_time:]
        is_ready[: max(_MIN_WARM_UP_TIMES - self.time_count, 0)] = False
        count = int(np.append(is_ready, True).argmax())
        rows = slice(offsets[first_time], offsets[first_time + count])
        weight, feature_count = batch.weight[rows], len(batch.encoder.numeric_features)
        feature_sums = weight @ batch.x[rows, : min(feature_count, _MAX_NUMERIC_COUNT)]
        self.sums = self.sums + np.append([weight.sum(), weight @ batch.y[rows]], feature_sums)
        ticks = np.append(self.last_tick, batch.times.ticks[first_time : first_time + count])
        self.min_gap = float(np.diff(ticks).min(initial=self.min_gap))
        self.last_tick = float(ticks[-1])
        self.time_count += count
        self.row_count += float(row_counts[:count].sum())
        return first_time + count

    def create_layout(self, context: ExpertContext, batch: TrainingBatch, time: int) -> Layout:
        """Return the layout for training from the timestamp with index `time`."""
        min_gap = math.inf if context.time_axis.is_numeric else self.min_gap
        means = self.sums[1:] / self.sums[0]
        return Layout(
            float(batch.times.ticks[time]),
            float(means[0]) if context.family.is_quadratic else 0.0,
            means[1:],
            has_hours=min_gap < _MAX_SAMPLED_FRACTION * DAY,
            has_weekdays=min_gap < _MAX_SAMPLED_FRACTION * 7 * DAY,
            uses_features=not (batch.projection and batch.projection.reduces_rank),
            step_ticks=self.min_gap,
        )
