"""The columns of the blend's trees. Points are a batch's rows, followed by its queries."""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.special import fdtrc

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.data.time_axis import TimeAxis
from upweight.experts.derived.calendar import compute_calendar
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.features import DerivedFeatures, locate_queries
from upweight.experts.derived.history import KeyedHistory, Lookups
from upweight.models.boosting.kernel import MAX_SINGLE, Singles
from upweight.online.base import QueryBatch, TrainingBatch

HOUR, WEEKDAY, DAY_OF_YEAR = CYCLES = "hour", "weekday", "day of year"
CATEGORY, NUMBER, TREND, DERIVED = "category", "number", "trend", "derived"
SEASON_CYCLES = frozendict(day=HOUR, week=WEEKDAY)  # any other season is annual
FEATURE_RATES = np.array([1 / 4, 1 / 32])
_MAX_CHANGED_FEATURES = 24  # later numeric features have no changes
_MAX_P_VALUE = 1e-4
_MIN_YEAR_COUNT = 1.15
_ROUNDING_ERROR = 1e-9  # relative


@dataclass(frozen=True)
class Columns:
    """The values of each column at the points, and its kind."""

    kinds: tuple[str, ...] = ()
    values: tuple[Floats, ...] = ()

    def add_columns(self, kind: str, values: Floats | list[Floats]) -> Self:
        """Return a copy that also has `values`, of shape (columns, points)."""
        return type(self)((*self.kinds, *[kind] * len(values)), (*self.values, *values))

    def select_values(self, *kinds: str) -> list[Floats]:
        """Return the columns of `kinds`."""
        return [each for each, kind in zip(self.values, self.kinds, strict=True) if kind in kinds]

    def build_matrix(self) -> Singles:
        """Return a row-major matrix of single precision, with a last column for linear terms."""
        values = [*self.values, np.zeros(len(self.values[0]))]
        return np.ascontiguousarray(
            np.array(values, dtype=np.float32).clip(-MAX_SINGLE, MAX_SINGLE).T
        )


def remove_rounding_error(difference: Floats, magnitude: Floats) -> Floats:
    """Return 0 where `difference` is negligible beside `magnitude`, or trees would split on it."""
    return np.where(np.abs(difference) <= _ROUNDING_ERROR * np.abs(magnitude), 0.0, difference)


def build_static_columns(batch: TrainingBatch, queries: QueryBatch, time_axis: TimeAxis) -> Columns:
    """Return what is known at any lead: the calendar, the features and the group."""
    assert batch.encoder
    count = len(batch.encoder.numeric_features)
    codes = [np.append(*pair) for pair in zip(batch.codes, queries.codes, strict=True)]
    codes.append(np.append(batch.group, queries.group))
    columns = Columns()
    if not time_axis.is_numeric:
        ticks = batch.times.repeat_per_row(batch.times.ticks)
        ticks = ticks if queries.ticks is None else np.append(ticks, queries.ticks)
        for cycle, values in zip(CYCLES, compute_calendar(time_axis, ticks)[:3], strict=True):
            columns = columns.add_columns(cycle, [values.astype(np.float64)])
    return columns.add_columns(
        NUMBER, np.hstack([batch.x[:, :count].T, queries.x[:, :count].T])
    ).add_columns(CATEGORY, [np.where(each < 0, np.nan, each) for each in codes])


def add_trend_column(columns: Columns, batch: TrainingBatch) -> Columns:
    """Add the time. Linear terms are constant after their training, so a query's is infinite."""
    steps = np.full(len(columns.values[0]), np.inf)
    steps[: len(batch)] = batch.times.repeat_per_row(batch.times.elapsed_steps)
    return columns.add_columns(TREND, [steps])


def add_history_columns(
    columns: Columns,
    derived: DerivedFeatures,
    feature_history: KeyedHistory,
    inputs: tuple[TrainingBatch, QueryBatch],
    series: Floats,
    magnitude: Floats,
    age_unit: float,
) -> tuple[Columns, Floats]:
    """Add the lags of `series` and the changes of the features, and learn from the batch.

    Parameters
    ----------
    columns
        The static columns.
    derived, feature_history
        The state of the series and of the numeric features.
    inputs
        The batch and its queries.
    series : (rows, series)
        The label first.
    magnitude : (points,)
        The scale of the series' rounding error.
    age_unit
        In ticks. An age in ticks would round differently in each time unit, and so change splits.

    Returns
    -------
    columns : Columns
    last_label : (points,)
    """
    batch, queries = inputs
    cells = Cells.from_batch(batch, 0, len(batch.times.ticks))
    points, calendar = locate_queries(batch, cells, queries, slice(None)), None
    if not derived.time_axis.is_numeric:
        calendar = compute_calendar(derived.time_axis, np.append(cells.ticks, points.ticks))
    no_features = np.empty((0, len(cells)))
    lags = derived.process_cells(cells, cells.compute_means(series), no_features, points, calendar)
    index = np.append(cells.row_cell, len(cells) + np.arange(len(queries)))

    def expand(values: Floats) -> Floats:
        flat = values.reshape(values.shape[0] * values.shape[1], values.shape[2])
        return remove_rounding_error(flat[:, index], magnitude)

    numbers = columns.select_values(NUMBER)[:_MAX_CHANGED_FEATURES]
    current = np.reshape(numbers, (len(numbers), len(index)))
    past = feature_history.process_observations(
        cells.ticks,
        cells.group,
        cells.compute_means(current[:, : len(batch)].T),
        derived.label_delay,
        Lookups(points.group, points.known_counts),
    )
    for values, statistics in zip(current, past, strict=True):
        changes = values - statistics[:, index]
        scale = np.abs(values) + np.abs(statistics[-1, index])
        columns = columns.add_columns(DERIVED, remove_rounding_error(changes, scale))
    columns = columns.add_columns(DERIVED, [lags.age[index] / age_unit, *expand(lags.recent)])
    for season, values in lags.seasonal.items():
        columns = columns.add_columns(SEASON_CYCLES.get(season, DAY_OF_YEAR), expand(values))
    return columns, lags.recent[0, 0, index]


def find_cycles(x: Singles, y: Floats, weight: Floats) -> set[str]:
    """Return the cycles that the trees may use. `x` starts with the calendar columns.

    An hour or weekday qualifies if it explains the label's changes, which drift alone does not.
    The day of the year qualifies once it can no longer identify the time itself.
    """
    hour, weekday, day = x[:, :3].T.astype(np.int64)
    cycles = {DAY_OF_YEAR} if (np.diff(day) % 366).sum() >= 365 * _MIN_YEAR_COUNT else set()
    for cycle, phases in (HOUR, hour), (WEEKDAY, weekday):
        if _explains_changes(phases, y, weight):
            cycles.add(cycle)
    return cycles


def _explains_changes(phases: Ints, y: Floats, weight: Floats) -> bool:
    """Apply an F test by phase to the changes in the mean of `y` between runs of one phase."""
    starts = find_run_offsets(phases)[:-1]
    changes = np.diff(np.add.reduceat(weight * y, starts) / np.add.reduceat(weight, starts))
    counts = np.bincount(phases := phases[starts[1:]])
    phase_count = np.count_nonzero(counts)
    if phase_count < 2 or len(changes) < 2 * phase_count:
        return False
    fitted = (np.bincount(phases, changes) / np.maximum(counts, 1))[phases]
    degrees = phase_count - 1, len(changes) - phase_count
    statistic = fitted.var() / degrees[0] / ((changes - fitted).var() / degrees[1])
    return bool(fdtrc(*degrees, statistic) < _MAX_P_VALUE)
