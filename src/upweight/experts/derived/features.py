"""The calendar, lags, exponential means, seasonal lags and feature changes of rows and queries."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import private_rows, stored
from upweight.data.time_axis import TimeAxis
from upweight.experts.derived.calendar import Calendar
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.history import KeyedHistory, Lookups
from upweight.online.base import QueryBatch, TrainingBatch

LAG_COUNT = 3
_RECENT_RATES = (1 / 4, 1 / 16, 1 / 128)
_FEATURE_RATES = (1 / 4,)
_SLOTS_PER_HOUR = 12  # times within one slot are the same time of day
_KEYS_PER_GROUP = 2**20
_MAX_GROUP_COUNT = 256  # bounds memory: later groups have no seasonal lags


class Season(NamedTuple):
    """A calendar cycle."""

    days: float
    rates: tuple[float, ...]  # of the exponential means over cycles


SEASONS = frozendict(
    {
        "day": Season(1, (1 / 3, 1 / 16)),
        "week": Season(7, (1 / 3, 1 / 16)),
        "date": Season(365, (1 / 8,)),
        "weekday of month": Season(365, (1 / 8,)),  # such as the fourth Thursday of November
    }
)


class QueryPoints(NamedTuple):
    """Queries, each of which may use the first `known_counts` of the new cells."""

    ticks: Floats
    group: Ints
    known_counts: Ints


@dataclass(frozen=True)
class DerivedValues:
    """The derived features of cells and then of queries, along the last axis. Unknown is NaN."""

    age: Floats  # the ticks since the group's latest known cell
    recent: Floats  # (series, lags and then means, points)
    # Per season: (series and then their changes, the latest value and then means, points).
    seasonal: dict[str, Floats]
    past_features: Floats  # (features, the latest value and a mean, points)


@stored
@dataclass
class DerivedFeatures:
    """Derives features from the cells that are known at each row's origin."""

    time_axis: TimeAxis
    label_delay: float  # in ticks
    seasons: tuple[str, ...] = tuple(SEASONS)
    histories: dict[str, KeyedHistory] = field(default_factory=dict, metadata=private_rows())

    def shift_series(self, series: int, shift: float) -> None:
        """Add `shift` to the lags and means of the series with the index `series`."""
        if history := self.histories.get("recent"):
            history.state[:, series, :-1] += shift
            history.pending_values[:, series] += shift

    def process_cells(
        self,
        cells: Cells,
        series: Floats,
        features: Floats,
        queries: QueryPoints,
        calendar: Calendar | None,
    ) -> DerivedValues:
        """Learn from `cells`, and derive the features of `cells` and `queries`.

        Parameters
        ----------
        cells
            The next cells. With none, nothing changes.
        series, features
            Their means, of shape (series, cells) and (features, cells).
        queries
            The rows to predict.
        calendar
            Of the cells and then the queries, or None if the times have no calendar.

        Returns
        -------
        DerivedValues
        """
        group, cell_count = np.concatenate([cells.group, queries.group]), len(cells)

        def look_up(
            name: str, lag_count: int, rates: tuple[float, ...], keys: Ints, values: Floats
        ) -> Floats:
            history = self.histories.get(name) or KeyedHistory(lag_count, np.array(rates))
            if cell_count:
                self.histories[name] = history
            lookups = Lookups(keys[cell_count:], queries.known_counts)
            return history.process_observations(
                cells.ticks, keys[:cell_count], values, self.label_delay, lookups
            )

        recent = look_up("recent", LAG_COUNT, _RECENT_RATES, group, series)
        past = look_up("features", 1, _FEATURE_RATES, group, np.vstack([cells.ticks, features]))
        seasonal = {}
        if calendar:
            values = np.vstack([series, series - recent[:, 0, :cell_count]])
            values[:, cells.group >= _MAX_GROUP_COUNT] = np.nan
            for name in self.seasons:
                keys = group * _KEYS_PER_GROUP + _compute_season_keys(name, calendar)
                seasonal[name] = look_up(name, 1, SEASONS[name].rates, keys, values)
        age = np.concatenate([cells.ticks, queries.ticks]) - past[0, 0]
        return DerivedValues(age, recent, seasonal, past[1:])


def locate_queries(
    batch: TrainingBatch, cells: Cells, queries: QueryBatch, query_slice: slice
) -> QueryPoints:
    """Return the queries in `query_slice`, with how many of `cells` each may use."""
    ticks = np.empty(0) if queries.ticks is None else queries.ticks[query_slice]
    first_rows = batch.times.row_offsets[cells.time_index]
    known_counts = np.searchsorted(first_rows, queries.available_row_count[query_slice])
    return QueryPoints(ticks, queries.group[query_slice], known_counts)


def _compute_season_keys(name: str, calendar: Calendar) -> Ints:
    """Return integers that are equal for times at the same phase of the season `name`."""
    days: dict[str, Ints | int] = {
        "day": 0,
        "week": calendar.weekday,
        "date": 31 * calendar.month + calendar.day_of_month,
        "weekday of month": 7 * (5 * calendar.month + calendar.day_of_month // 7)
        + calendar.weekday,
    }
    slot = (calendar.hour * _SLOTS_PER_HOUR + 1e-6).astype(np.int64)
    return np.asarray(days[name] * 24 * _SLOTS_PER_HOUR + slot)
