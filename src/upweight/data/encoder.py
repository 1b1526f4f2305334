"""Encode features as a design matrix, using only what was known at each row's time.

Numeric features take the first columns. `data.categories` describes the indicator columns.
A missing number, or an unseen category, is imputed with the mean of the training rows so far.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.buffers import allocate_reusable
from upweight.base.errors import (
    Arg,
    LimitError,
    format_count,
)
from upweight.base.stored import stored
from upweight.data.categories import (
    UNSEEN_CODE,
    CategoricalFeature,
    LevelSorter,
    NewLevels,
    check_level_count,
    count_dense_levels,
)
from upweight.data.durations import DAY
from upweight.data.frames import check_all_null, check_finite, get_column_kind, to_float_array
lazy from upweight.data.column_copy import copy_columns

_MIN_LARGE_CATEGORY_COUNT = 32
_MIN_FUSED_SIZE = 200_000  # matrix elements; fewer stay in cache, and need no kernel


@stored
@dataclass
class NumericFeature:
    """A feature with one column, and the running mean that imputes its missing values."""

    name: str
    kind: str  # "numbers", "Booleans" or "times"
    weighted_sum: float = 0.0
    observed_count: float = 0.0
    # If the first rows are missing: the first mean. It is subtracted, so those rows encode as 0.
    offset: float = 0.0

    def read_values(self, column: pl.Series) -> Floats:
        """Return `column` as floats: NaN where missing, and temporal values in days."""
        if self.kind != "times" and isinstance(column.dtype, pl.Float64):
            return column.to_numpy()
        is_temporal = column.dtype.is_temporal()
        if is_temporal != (self.kind == "times") or get_column_kind(column) == "text":
            check_all_null(column, self.kind)
            return np.full(len(column), np.nan)
        if is_temporal:
            dtype = pl.Duration if column.dtype in (pl.Duration, pl.Time) else pl.Datetime
            return to_float_array(column.cast(dtype("us")).to_physical()) / DAY
        return to_float_array(column)


@dataclass(frozen=True)
class EncodedBatch:
    """The design matrices of training rows and query rows, in column-major order."""

    x: Floats  # (rows, columns)
    active_column_counts: Ints  # (timestamps,): the columns that exist at each
    query_x: Floats  # (queries, columns)
    first_query_column_count: int  # the columns that exist at the first query's origin
    imputed_counts: Counter[str]  # missing training values, by feature
    query_imputed_counts: Counter[str]
    unseen_counts: Counter[tuple[str, str]]  # queries with an unseen category, by (feature, value)
    # By numeric column with a missing value: the masks of the training rows and of the queries.
    missing_masks: dict[int, tuple[Bools, Bools]] = field(default_factory=dict)
    codes: list[Ints] = field(default_factory=list)  # as in `TrainingBatch`
    query_codes: list[Ints] = field(default_factory=list)


@stored
@dataclass
class FeatureEncoder:
    """The columns of the design matrix. `encode` adds columns as new categories appear."""

    numeric_features: list[NumericFeature]
    categorical_features: list[CategoricalFeature]
    row_count: int = 0
    # The index of the first feature to reach many categories, and the column count at that time.
    # The solver eliminates its indicator block by Schur complement.
    large_categorical: tuple[int, int] | None = None
    # If set, a feature's later levels, and all those of a matchup, get no indicator column.
    max_dense_levels: int | None = None

    @classmethod
    def from_frame(
        cls,
        frame: pl.DataFrame,
        features: Sequence[str],
        identifier_columns: Collection[str] = (),
        opponents: Mapping[str, str] = frozendict(),
    ) -> Self:
        """Create an encoder from dtypes.

        Integer `identifier_columns` are categorical. `opponents` maps the first column of each
        matchup to the second.
        """
        numeric, categorical = [], []
        for column in map(frame.get_column, features):
            if column.name in opponents.values():
                continue
            dtype = column.dtype
            if column.name in identifier_columns and dtype.is_integer():
                categorical.append(CategoricalFeature(column.name, [], is_integer=True))
            elif (kind := get_column_kind(column)) == "text":
                declared_order = list(dtype.categories) if isinstance(dtype, pl.Enum) else []
                opponent = opponents.get(column.name)
                categorical.append(
                    CategoricalFeature(column.name, declared_order, opponent=opponent)
                )
            else:
                numeric.append(NumericFeature(column.name, kind))
        return cls(numeric, categorical)

    @property
    def column_count(self) -> int:
        indicator_count = sum(len(feature.column_indices) for feature in self.categorical_features)
        return len(self.numeric_features) + indicator_count

    def count_columns_with(self, frame: pl.DataFrame) -> int:
        """Return the column count after encoding `frame`. Raise `LimitError` past the limits.

        It omits the few columns that a feature still gains before it becomes sparse.
        """
        column_count = len(self.numeric_features)
        for feature in self.categorical_features:
            level_count = feature.count_levels_with(frame)
            value_count = (self.row_count + frame.height) * len(feature.signs)
            allows_sparse = self.max_dense_levels is not None
            check_level_count(frame[feature.name], level_count, value_count, allows_sparse)
            max_count = 1 if feature.opponent else self.max_dense_levels
            is_sparse = allows_sparse and level_count > (max_count or 0)
            column_count += len(feature.column_indices) if is_sparse else max(level_count - 1, 0)
        if column_count > limits.MAX_DESIGN_COLUMNS:
            raise LimitError(
                f"The features make {format_count(column_count, 'column')}, counting one per "
                f"category, and the limit is {limits.MAX_DESIGN_COLUMNS:,}.",
                hint=t"Select fewer with {Arg('features')}; omit identifiers and free text first.",
            )
        return column_count

    def encode(
        self,
        frame: pl.DataFrame,
        row_offsets: Ints,
        frequency: Floats,
        query_frame: pl.DataFrame,
        available_row_count: Ints,
        sort_levels: LevelSorter | None = None,
    ) -> EncodedBatch:
        """Update the encoder with training rows, and encode them and the queries.

        Parameters
        ----------
        frame
            Training rows in time order. With none, the encoder does not change.
        row_offsets
            The first row of each timestamp, then the row count.
        frequency
            Each training row's frequency weight.
        query_frame
            The rows to predict. If it is `frame` itself and no value needs imputing, then `query_x`
            is `x` itself.
        available_row_count
            For each query, how many rows of `frame` its imputed values may depend on.
        sort_levels
            Orders the levels that first appear together. By default, their labels do.

        Returns
        -------
        EncodedBatch

        Raises
        ------
        ColumnError
            If a feature's dtype is incompatible with the one at training.
        """
        previous_column_count, row_count = self.column_count, len(frequency)
        additions = [
            feature.add_levels(frame, row_offsets, sort_levels)
            if row_count
            else (np.empty((len(feature.signs), 0), np.int64), NewLevels([], row_offsets[:0]))
            for feature in self.categorical_features
        ]
        column_starts = self._add_columns([levels for _, levels in additions])
        added_count = np.searchsorted(column_starts, available_row_count[:1]).sum()
        x = self._allocate_matrix(row_count)
        sums = self._copy_numeric_features(frame, frequency, x)
        needs_imputing = [
            bool(each.offset or (self.row_count and not each.observed_count) or not is_finite)
            for each, is_finite in zip(
                self.numeric_features, np.isfinite(sums).tolist(), strict=True
            )
        ]
        query_x, query_sums = x, sums
        if query_frame is not frame or self.categorical_features or any(needs_imputing):
            query_x = self._allocate_matrix(len(available_row_count))
            query_sums = self._copy_numeric_features(query_frame, frequency[:0], query_x)
        encoded = EncodedBatch(
            x,
            _count_active_columns(previous_column_count, column_starts, row_offsets),
            query_x,
            previous_column_count + int(added_count),
            Counter(),
            Counter(),
            Counter(),
        )
        is_query_complete, frequency_sum = np.isfinite(query_sums).tolist(), float(frequency.sum())
        for index, numeric in enumerate(self.numeric_features):
            if needs_imputing[index] or not is_query_complete[index]:
                for source in (frame, query_frame) if row_count else (query_frame,):
                    check_finite(source.get_column(numeric.name).to_frame())
                self._impute_numeric(index, encoded, row_offsets, frequency, available_row_count)
            elif row_count:
                numeric.weighted_sum += float(sums[index])
                numeric.observed_count += frequency_sum
        for feature, (codes, levels) in zip(self.categorical_features, additions, strict=True):
            query_codes = feature.encode_categories(query_frame)
            if levels.labels:  # a level that first appears after a query's origin is unseen
                new_index = query_codes - (len(feature.categories) - len(levels.labels))
                is_later = levels.start_rows[new_index.clip(0)] >= available_row_count
                query_codes[(new_index >= 0) & is_later] = UNSEEN_CODE
            encoded.unseen_counts.update(feature.count_unseen_labels(query_frame, query_codes))
            feature.write_indicators(codes, encoded.x)
            feature.write_indicators(query_codes, encoded.query_x)
            feature.impute_indicators(
                codes, frequency, query_codes, available_row_count, encoded.query_x
            )
            encoded.codes.extend(codes)
            encoded.query_codes.extend(query_codes)
        if row_count:
            self.row_count += row_count
        return encoded

    def restore_queries(self, encoded: EncodedBatch, frame: pl.DataFrame) -> EncodedBatch:
        """Give `encoded` its own `query_x`, after a change to the `x` that it shared."""
        query_x = self._allocate_matrix(frame.height)
        self._copy_numeric_features(frame, np.empty(0), query_x)
        return replace(encoded, query_x=query_x)

    def _allocate_matrix(self, row_count: int) -> Floats:
        x = allocate_reusable(self.column_count, row_count).T
        x[:, len(self.numeric_features) :] = 0
        return x

    def _copy_numeric_features(self, frame: pl.DataFrame, weight: Floats, x: Floats) -> Floats:
        """Fill the numeric columns of `x`. Return their sums, weighted unless `weight` is empty."""
        features = self.numeric_features
        if not len(x):
            return np.zeros(len(features))
        columns = [each.read_values(frame.get_column(each.name)) for each in features]
        x = x[:, : len(features)]
        if x.size >= _MIN_FUSED_SIZE:
            return copy_columns(columns, weight, x)
        for j, values in enumerate(columns):
            x[:, j] = values
        return np.asarray(np.einsum("i,ij", weight, x) if len(weight) else np.einsum("ij->j", x))

    def _add_columns(self, new_levels: list[NewLevels]) -> Ints:
        """Give the dense levels among those just added a column. Return each one's start row."""
        features, additions, sizes = self.categorical_features, [], []
        for index, (feature, (labels, starts)) in enumerate(zip(features, new_levels, strict=True)):
            sizes.append(len(feature.categories) - len(labels))
            max_count = self.max_dense_levels
            if max_count is not None and (
                feature.opponent or sizes[-1] > 1 + len(feature.column_indices)
            ):
                continue
            dense_count = count_dense_levels(sizes[-1], starts, max_count)
            additions += [(start, index) for start in starts[:dense_count].tolist()]
        column_starts = []
        for start, simultaneous in groupby(sorted(additions), itemgetter(0)):
            for _, index in simultaneous:
                if sizes[index]:
                    features[index].column_indices.append(self.column_count)
                    column_starts.append(start)
                sizes[index] += 1
            # The two indicators of a matchup's row make its block of the moments non-diagonal.
            counts = [0 if each.opponent else 1 + len(each.column_indices) for each in features]
            if self.large_categorical is None and max(counts) >= _MIN_LARGE_CATEGORY_COUNT:
                self.large_categorical = counts.index(max(counts)), self.column_count
        return np.array(column_starts, np.int64)

    def _impute_numeric(
        self,
        index: int,
        encoded: EncodedBatch,
        row_offsets: Ints,
        frequency: Floats,
        available_row_count: Ints,
    ) -> None:
        """Replace NaN in column `index` with the running mean, and subtract the offset."""
        feature = self.numeric_features[index]
        values, query_values = encoded.x[:, index], encoded.query_x[:, index]
        is_missing, is_query_missing = np.isnan(values), np.isnan(query_values)
        weighted_values = np.where(is_missing, 0, values * frequency)
        sums = np.cumsum(np.append(feature.weighted_sum, weighted_values))
        counts = np.cumsum(np.append(feature.observed_count, frequency * ~is_missing))
        means = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
        time_means = means[row_offsets[1:]]
        if len(values):
            if not feature.observed_count and (self.row_count or np.isnan(time_means[0])):
                feature.offset = float(np.nan_to_num(time_means[np.argmax(~np.isnan(time_means))]))
            feature.weighted_sum, feature.observed_count = float(sums[-1]), float(counts[-1])
        values[is_missing] = time_means.repeat(np.diff(row_offsets))[is_missing]
        missing_queries = np.flatnonzero(is_query_missing)
        query_values[missing_queries] = means[available_row_count[missing_queries]]
        if feature.offset:
            values -= feature.offset
            query_values -= feature.offset
        if np.isnan(means[0]):  # rows and queries before the first value encode as 0
            values[np.isnan(values)] = 0
            query_values[np.isnan(means)[available_row_count]] = 0
        if is_missing.any() or is_query_missing.any():
            encoded.missing_masks[index] = is_missing, is_query_missing
        encoded.imputed_counts[feature.name] += int(np.count_nonzero(is_missing))
        encoded.query_imputed_counts[feature.name] += int(np.count_nonzero(is_query_missing))


def _count_active_columns(initial_count: int, column_starts: Ints, row_offsets: Ints) -> Ints:
    """Return the column count at each timestamp, given the start row of each new column."""
    if not len(column_starts):
        return np.full(len(row_offsets) - 1, initial_count)
    stops = np.searchsorted(row_offsets, [0, *column_starts, row_offsets[-1]])
    column_counts = np.arange(initial_count, initial_count + len(column_starts) + 1)
    return column_counts.repeat(stops[1:] - stops[:-1])
