"""The stage between the encoder and the model under `decay="auto"`."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.screening.cells import Cells
from upweight.screening.envelope import (
    FIRST_CHANGE,
    OUTLIER,
    SERIES,
    SHIFT,
    SUSPECT,
)
from upweight.screening.imputation import Imputer
from upweight.screening.long_runs import LongRun
from upweight.screening.residuals import (
    MAX_FEATURE_COUNT,
    MAX_UNTHINNED_CELL_COUNT,
    ResidualFilter,
    create_residual_filter,
    filter_residuals,
)
from upweight.screening.series import (
    NO_CENTERS,
    NO_INDICES,
    NO_VERDICTS,
    ScreenRows,
    SeriesSet,
    Verdicts,
)

TARGET_COLUMN = -1
OUTLIER_RECORD = np.dtype([("tick", float), ("group", np.int64), ("column", np.int64)])
NO_OUTLIERS = np.zeros(0, OUTLIER_RECORD)
OUTLIER_WEIGHT = 1e-6  # positive, because models require that of every row
_MAX_GROUP_ELEMENTS = 2_000_000  # groups * features; later groups' features get the table's test
_MIN_RESIDUAL_WALK_STEP = 0.6  # the filter's level absorbs part of a walk, and leaves it rougher
_MAX_RUN_LENGTH = 32  # in timestamps


class ScreenQueries(NamedTuple):
    """A batch's queries. `x` has only the numeric columns, and is modified in place."""

    x: Floats
    group: Ints
    available_row_count: Ints


def _compute_extremes(values: Floats) -> Floats:
    """Return the maximum and the negated minimum, which are -inf if there are no values."""
    return np.array([values.max(initial=-np.inf), -values.min(initial=np.inf)])


@stored
@dataclass
class Screen:
    """Replaces outliers by their series' center, down-weights their rows, and imputes features.

    `features` and `targets` hold the table's series, and then the groups' if there are groups.
    """

    features: list[SeriesSet]
    targets: list[SeriesSet]  # empty if labels are not tested
    residual_filter: ResidualFilter | None
    residuals: list[SeriesSet]  # one set with a filter, else none
    imputer: Imputer = field(default_factory=Imputer)
    outliers: Records = field(default_factory=NO_OUTLIERS.copy)
    # Under a log link: the maxima of each screened feature and of its negative, (2, features).
    extremes: Floats | None = None
    long_run: LongRun | None = None  # the latest, until it ends

    @classmethod
    def create(
        cls, feature_count: int, has_groups: bool, tests_target: bool, is_gaussian: bool
    ) -> Self:
        """Create a screen for `feature_count` numeric features."""

        def create_sets(width: int, max_group_count: int) -> list[SeriesSet]:
            limits = [1, max_group_count][: 1 + has_groups] if width else []
            return [
                SeriesSet(np.zeros((0, width), SERIES), limit, max_run_length=run_length)
                for limit, run_length in zip(limits, (_MAX_RUN_LENGTH, 0), strict=False)
            ]

        has_log_link = tests_target and not is_gaussian
        residual_filter, residuals = None, []
        if is_gaussian and 0 < feature_count <= MAX_FEATURE_COUNT:
            residual_filter = create_residual_filter(feature_count)
            limit = residual_filter.max_series_count if has_groups else 1
            states = np.zeros((0, 1), SERIES)
            residuals = [SeriesSet(states, limit, min_walk_step=_MIN_RESIDUAL_WALK_STEP)]
        return cls(
            create_sets(feature_count, _MAX_GROUP_ELEMENTS // max(feature_count, 1)),
            create_sets(int(tests_target), np.iinfo(np.int32).max),
            residual_filter,
            residuals,
            extremes=np.full((2, feature_count), -np.inf) if has_log_link else None,
        )

    @property
    def has_query_limits(self) -> bool:
        return self.extremes is not None

    @property
    def feature_count(self) -> int:
        return int(self.features[0].states.shape[1]) if self.features else 0

    def find_unseen_features(self) -> Bools:
        """Return whether each numeric feature has yet to have a value."""
        states = self.features[0].states if self.features else np.zeros((0, 0), SERIES)
        return np.asarray(states["cell_count"].sum(axis=0) == 0)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.features, width=shapes["numeric_count"])
        shapes.define_for(self.targets, width=1)
        shapes.define_for(self.residuals, width=1)
        if self.extremes is not None:
            shapes.expect(self.extremes, 2, self.feature_count)

    def process_batch(
        self,
        rows: ScreenRows,
        queries: ScreenQueries,
        missing_masks: Mapping[int, tuple[Bools, Bools]],
    ) -> tuple[Floats, Floats, Ints | None]:
        """Screen the training rows, and impute them and the queries. No rows change nothing.

        Parameters
        ----------
        rows, queries
            Their missing values may hold anything, and become 0 until the feature has had a value.
        missing_masks
            By column: where the training rows and the queries are missing.

        Returns
        -------
        y, weight : (rows,)
            Copies, if any row has an outlier or an imputed value.
        run_verdicts : (rows,) or None
            As in `TrainingBatch`.
        """
        row_count, first_missing_row = len(rows.y), len(rows.y)
        for column, (is_missing, is_query_missing) in missing_masks.items():
            rows.x[is_missing, column] = queries.x[is_query_missing, column] = np.nan
            if is_missing.any():
                first_missing_row = min(first_missing_row, int(is_missing.argmax()))
        if not (row_count or missing_masks):
            return rows.y, rows.weight, None
        partitions = [Cells.from_times(rows.row_offsets)]
        if max(len(self.features), len(self.targets)) > 1:
            partitions.append(Cells.from_groups(rows.row_offsets, rows.group))
        is_selected = self.imputer.select_times(rows.row_offsets, rows.frequency, first_missing_row)
        stop = row_count if missing_masks else rows.row_offsets[is_selected.sum()]
        initial, centers = [], []
        if stop or missing_masks:
            initial = [series.get_centers() for series in self.features]
        for cells in partitions:
            centers.append(np.empty((np.searchsorted(cells.offsets, stop), 2, rows.x.shape[1])))
        y, weight, run_verdicts = rows.y, rows.weight, None
        if row_count:
            y, weight, run_verdicts = self._replace_outliers(rows, partitions, centers)
        if initial:
            history = list(zip(partitions, initial, centers, strict=True))
            weight = self._impute_features(
                rows._replace(weight=weight), queries, is_selected, history, list(missing_masks)
            )
        if first_missing_row < row_count:
            self.imputer.has_seen_missing = True
        return y, weight, run_verdicts

    def get_query_limits(self) -> tuple[Floats, Floats]:
        """Return each feature's bounds, between which `limit_queries` now changes no query."""
        limits = np.full((2, self.feature_count), np.inf)
        if self.extremes is not None:
            limits = self.extremes + self.extremes.sum(axis=0)
        return -limits[1], limits[0]

    def limit_queries(self, rows: ScreenRows, queries: ScreenQueries) -> None:
        """Under a log link, clip each query to one range beyond the screened rows that it knows."""
        if self.extremes is None:
            return
        if not len(rows.y) and len(queries.x):
            low, high = self.get_query_limits()
            if ((queries.x.min(axis=0) >= low) & (queries.x.max(axis=0) <= high)).all():
                return
        known_count = int(queries.available_row_count.min(initial=len(rows.y)))
        for column, previous in enumerate(self.extremes.T):
            values, x = rows.x[:, column], queries.x[:, column]
            known = np.maximum(previous, _compute_extremes(values[:known_count]))
            if np.isfinite(known).all() and (_compute_extremes(x) <= known + known.sum()).all():
                if len(rows.y):  # the limits only widen, so no query is clipped
                    previous[:] = np.maximum(known, _compute_extremes(values[known_count:]))
                continue
            known_times = np.searchsorted(rows.row_offsets, queries.available_row_count)
            values = np.array([values, -values])
            maxima = np.maximum.reduceat(values, rows.row_offsets[:-1], axis=1)
            maxima = np.maximum.accumulate(np.column_stack([previous, maxima]), axis=1)
            high, negative_low = np.where(np.isinf(maxima), np.inf, maxima)[:, known_times]
            width = high + negative_low
            x.clip(-negative_low - width, high + width, out=x)
            if len(rows.y):
                previous[:] = maxima[:, -1]

    def _replace_outliers(
        self, rows: ScreenRows, partitions: list[Cells], centers: list[Floats]
    ) -> tuple[Floats, Floats, Ints | None]:
        """Keep an unusual label where a feature first changes, since that may explain it."""
        y, weight, is_explained = rows.y, rows.weight, np.zeros(len(rows.y), dtype=bool)
        feature_verdicts = [
            series.screen_values(rows.x.T, rows, cells, is_explained, cell_centers)
            for series, cells, cell_centers in zip(self.features, partitions, centers, strict=False)
        ]
        for verdicts in feature_verdicts:
            is_explained[verdicts.row[verdicts.verdict == FIRST_CHANGE]] = True
        label_verdicts = [
            series.screen_values(y[None], rows, cells, is_explained, NO_CENTERS)
            for series, cells in zip(self.targets, partitions, strict=False)
        ]
        if self.residual_filter:
            flagged = label_verdicts, feature_verdicts
            label_verdicts.append(
                self._test_residuals(rows, partitions[-1], is_explained, *flagged)
            )
        label_verdicts = [v._replace(column=v.column + TARGET_COLUMN) for v in label_verdicts]
        all_verdicts = [v for v in feature_verdicts + label_verdicts if len(v.row)]
        outlier_rows, outlier_columns = [], []
        run_verdicts = self._track_long_runs(rows, all_verdicts)
        for verdicts in all_verdicts:  # a later replacement is the more specific one
            if (is_run := verdicts.verdict >= SUSPECT).any():
                run_verdicts = np.zeros(len(y), np.int64) if run_verdicts is None else run_verdicts
                np.maximum.at(run_verdicts, verdicts.row[is_run], verdicts.verdict[is_run])
            is_outlier = verdicts.verdict == OUTLIER
            if not is_outlier.any():
                continue
            column, row, _, replacement = verdicts.select_entries(is_outlier)
            if y is rows.y:
                y, weight = y.copy(), weight.copy()
            is_label = column == TARGET_COLUMN
            y[row[is_label]] = replacement[is_label]
            rows.x[row[~is_label], column[~is_label]] = replacement[~is_label]
            weight[row] = OUTLIER_WEIGHT * rows.weight[row]
            outlier_rows.append(row)
            outlier_columns.append(column)
        if outlier_rows:
            row = np.concatenate(outlier_rows)
            self.record_outliers(rows.ticks[row], rows.group[row], np.concatenate(outlier_columns))
        return y, weight, run_verdicts

    def _track_long_runs(self, rows: ScreenRows, all_verdicts: list[Verdicts]) -> Ints | None:
        """Start `long_run` at each `SHIFT`. Return the verdicts that end one, or None."""
        offsets, shifts, run_verdicts = rows.row_offsets, {}, None
        for verdicts in all_verdicts:
            for column, row, _, center in zip(
                *verdicts.select_entries(verdicts.verdict == SHIFT), strict=True
            ):
                shifts[int(np.searchsorted(offsets, row, side="right")) - 1] = column, center

        def compute_means(column: int, start: int, stop: int) -> Floats:
            span, starts = (
                slice(offsets[start], offsets[stop]),
                offsets[start:stop] - offsets[start],
            )
            values = rows.y[span] if column == TARGET_COLUMN else rows.x[span, column]
            weight = np.where(np.isnan(values), 0.0, rows.weight[span])
            with np.errstate(invalid="ignore"):
                sums = np.add.reduceat(weight * np.nan_to_num(values), starts)
                return np.asarray(sums / np.add.reduceat(weight, starts))

        start, time_count = 0, len(offsets) - 1
        for stop in [*sorted(shifts), time_count]:
            run = self.long_run
            if (
                run
                and stop > start
                and (end := run.find_end(compute_means(run.column, start, stop)))
            ):
                run_verdicts = (
                    np.zeros(len(rows.y), np.int64) if run_verdicts is None else run_verdicts
                )
                run_verdicts[offsets[start + end[0]] : offsets[start + end[0] + 1]] = end[1]
                self.long_run = None
            if stop < time_count:
                column, center = shifts[stop]
                shift = compute_means(column, stop, stop + 1)[0] - center
                age = (self.features or self.targets)[0].cell_count - time_count + stop
                self.long_run = LongRun(int(column), float(center), float(shift), age)
            start = stop + 1
        return run_verdicts

    def has_long_run_event(self, rows: ScreenRows) -> bool:
        """Return whether a long run would start or end in `rows`. Only `rows.x` changes."""
        screen = deepcopy(
            Screen(self.features[:1], self.targets[:1], None, [], long_run=self.long_run)
        )
        centers = [np.empty((0, 2, rows.x.shape[1]))]
        verdicts = screen._replace_outliers(rows, [Cells.from_times(rows.row_offsets)], centers)[2]
        return verdicts is not None and bool((verdicts >= SHIFT).any())

    def record_outliers(self, ticks: Floats, group: Ints, column: Ints) -> None:
        """Add the distinct (tick, group, column) entries to `outliers`."""
        records = np.empty(len(ticks), OUTLIER_RECORD)
        records["tick"], records["group"], records["column"] = ticks, group, column
        self.outliers = np.concatenate([self.outliers, np.unique(records)])

    def _test_residuals(
        self,
        rows: ScreenRows,
        cells: Cells,
        is_explained: Bools,
        label_verdicts: list[Verdicts],
        feature_verdicts: list[Verdicts],
    ) -> Verdicts:
        """Test whole cells. The last two arguments are the results of the other tests.

        A cell gets no verdict if a feature has one, or if only some of its labels do.
        """
        assert self.residual_filter is not None
        state = self.residual_filter = self.residual_filter.pad_series(int(cells.series.max()) + 1)
        label_cells, feature_cells = (
            cells.find_cells(np.unique(np.concatenate([each.row for each in verdicts])))
            for verdicts in (label_verdicts, feature_verdicts)
        )
        cell_count, offsets = len(cells.series), cells.offsets
        is_skipped, is_frozen = np.zeros((2, cell_count), dtype=bool)
        is_skipped[cells.find_cells(np.flatnonzero(is_explained))] = True
        is_frozen[label_cells] = is_frozen[feature_cells] = True
        x, y, weight, frequency = (
            array if cells.order is None else array.take(cells.order, axis=-1)
            for array in (rows.x.T, rows.y, rows.weight, rows.frequency)
        )
        out, scratch = np.empty((2, cell_count)), np.empty_like(state.covariance[0, :2])
        time_offsets = np.searchsorted(offsets, rows.row_offsets)
        cell_counts, ones = np.diff(time_offsets), np.ones(cell_count)
        masks = is_skipped, is_frozen, (cell_counts > MAX_UNTHINNED_CELL_COUNT).repeat(cell_counts)
        filter_residuals(
            state, (x, y, weight, frequency), (offsets, cells.series), masks, scratch, out
        )
        verdicts = self.residuals[0].screen_values(
            out[:1],
            rows._replace(weight=ones, frequency=ones, row_offsets=time_offsets),
            Cells(np.arange(cell_count + 1), cells.series),
            is_skipped,
            NO_CENTERS,
        )
        if not len(found := verdicts.row[verdicts.verdict == OUTLIER]):
            return NO_VERDICTS
        sizes = np.diff(offsets)
        flagged_counts = np.bincount(label_cells, minlength=cell_count)[found]
        found = found[(flagged_counts % sizes[found] == 0) & ~np.isin(found, feature_cells)]
        row = np.concatenate([NO_INDICES, *(np.arange(offsets[c], offsets[c + 1]) for c in found)])
        row = row if cells.order is None else cells.order[row]
        predictions = out[1, found].repeat(sizes[found])
        return Verdicts(np.zeros_like(row), row, np.full_like(row, OUTLIER), predictions)

    def _impute_features(
        self,
        rows: ScreenRows,
        queries: ScreenQueries,
        is_selected: Bools,
        history: list[tuple[Cells, Floats, Floats]],
        incomplete_columns: list[int],
    ) -> Floats:
        """Impute from each row's group if that has a center, else the table. Return the weights."""
        times = np.flatnonzero(is_selected)
        starts, sizes = rows.row_offsets[times], rows.row_offsets[times + 1]
        sizes -= starts
        offsets = np.append(0, sizes.cumsum())
        row = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes)
        query = NO_INDICES
        if incomplete_columns:
            query = np.flatnonzero(np.isnan(queries.x[:, incomplete_columns]).any(axis=1))
        available = np.append(starts.repeat(sizes), queries.available_row_count[query])
        group = np.append(rows.group[row], queries.group[query])
        row_centers = None
        for index, (cells, initial, centers) in enumerate(history):
            initial = pad_array(initial, len(self.features[index].states), *initial.shape[1:])
            initial[len(history[index][1]) :] = np.nan
            series_centers = cells.look_up_centers(initial, centers, index * group, available)
            is_unknown = np.isnan(series_centers[:, :1])
            row_centers = (
                series_centers
                if row_centers is None
                else np.where(is_unknown, row_centers, series_centers)
            )
        assert row_centers is not None
        x, weight_factors = self.imputer.impute_rows(
            np.vstack([rows.x[row], queries.x[query]]),
            row_centers,
            rows.weight[row],
            rows.frequency[row],
            offsets,
            np.searchsorted(starts, queries.available_row_count[query]),
        )
        for column in incomplete_columns:
            values = np.nan_to_num(x[:, column])
            rows.x[row, column], queries.x[query, column] = values[: len(row)], values[len(row) :]
        if (weight_factors == 1).all():
            return rows.weight
        weight = rows.weight.copy()
        weight[row] *= weight_factors
        return weight
