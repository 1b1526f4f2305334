"""Apply the tests of `screening.initial_rows` to a learner's first rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets
from upweight.data.encoder import FeatureEncoder, NumericFeature
from upweight.data.target import Target
from upweight.pipeline.dataset import TrainingRows
from upweight.screening.initial_rows import (
    MAX_REGRESSOR_COUNT,
    MAX_WINDOW_ROW_COUNT,
    WINDOW_ROW_COUNT,
    InitialRows,
    find_extreme_values,
    find_influential_rows,
    has_rare_level,
    replace_outliers,
)
from upweight.screening.screen import TARGET_COLUMN, Screen

type GroupedRows = tuple[TrainingRows, Ints]


def find_window_stop(previous: Sequence[GroupedRows], rows: TrainingRows) -> tuple[int, bool]:
    """Return how many of `rows` are in the window, and whether later rows can be too."""
    size = int(MAX_WINDOW_ROW_COUNT) + 1
    offsets = find_run_offsets(rows.ticks[:size])
    frequency = np.ones(offsets[-1]) if rows.frequency is None else rows.frequency[:size]
    counts = np.append(0, frequency.cumsum())[offsets]
    counts += sum(part.get_weights()[1].sum() for part, _ in previous)
    is_inside = (counts[:-1] < WINDOW_ROW_COUNT) & (counts[1:] < MAX_WINDOW_ROW_COUNT)
    stop = int(offsets[is_inside.sum()])
    return stop, bool(stop == len(rows) and counts[-1] < WINDOW_ROW_COUNT)


@dataclass(frozen=True)
class InitialWindow:
    """The rows so far, in the parts in which they arrived."""

    parts: Sequence[GroupedRows]
    rows: InitialRows
    encoder: FeatureEncoder
    tests_influence: bool

    @classmethod
    def from_parts(
        cls, parts: Sequence[GroupedRows], encoder: FeatureEncoder, target: Target
    ) -> Self:
        features, tests_target = encoder.numeric_features, target.classes is None
        columns = (
            (_read_values(rows, features, tests_target), rows.ticks, rows.get_weights()[1], group)
            for rows, group in parts
        )
        rows = InitialRows(*map(np.concatenate, zip(*columns, strict=True)))
        is_narrow = len(features) <= MAX_REGRESSOR_COUNT
        return cls(parts, rows, encoder, target.family.is_quadratic and is_narrow)

    def find_outliers(self, row_counts: Ints) -> Bools:
        """Return the outliers of the first `row_counts` rows: (prefixes, rows, 1 + features)."""
        is_outlier = find_extreme_values(self.rows, row_counts)
        if self.tests_influence:
            is_known = np.arange(len(self.rows.ticks)) < row_counts[:, None]
            is_used = is_known & ~is_outlier.any(axis=2)
            for prefix, row, column in find_influential_rows(self.rows, is_used):
                frequency = self.rows.frequency * is_used[prefix]
                is_outlier[prefix, row, column] = not has_rare_level(
                    self._encode_levels(), frequency, row
                )
        return is_outlier

    def clean_parts(self, is_outlier: Bools, row_count: int) -> list[GroupedRows]:
        """Return the first `row_count` rows, with the outliers replaced and their rows marked."""
        values, features = replace_outliers(self.rows, is_outlier), self.encoder.numeric_features
        cleaned, stop = [], 0
        for part, group in self.parts:
            if stop >= row_count:
                break
            rows = part[: row_count - stop]
            span = slice(stop, stop := stop + len(rows))
            columns = [
                pl.Series(features[index].name, values[span, 1 + index], nan_to_null=True)
                for index in np.flatnonzero(is_outlier[span, 1:].any(axis=0)).tolist()
            ]
            labels = values[span, 0] / (1 if rows.exposure is None else rows.exposure)
            y = np.where(is_outlier[span, 0], labels, rows.y)
            if (has_outlier := np.asarray(is_outlier[span].any(axis=1))).any():
                frame = rows.frame.with_columns(columns)
                rows = replace(rows, frame=frame, y=y, is_outlier=has_outlier)
            cleaned.append((rows, group[: len(rows)]))
        return cleaned

    def record_outliers(self, screen: Screen, is_outlier: Bools) -> None:
        """Add the outliers to those that `screen` found in the cleaned rows."""
        row, column = np.nonzero(is_outlier)
        screen.record_outliers(self.rows.ticks[row], self.rows.group[row], column + TARGET_COLUMN)
        screen.outliers = np.unique(screen.outliers)

    def _encode_levels(self) -> Ints:
        """Return a code per categorical column and row."""
        names = [name for each in self.encoder.categorical_features for name in each.input_names]
        levels = pl.concat(
            rows.frame.select(pl.col(names).cast(pl.String)) for rows, _ in self.parts
        )
        codes = levels.select(pl.all().rank("dense").fill_null(0)).to_numpy()
        return codes.T.reshape(len(names), len(self.rows.ticks))


def _read_values(
    rows: TrainingRows, features: Sequence[NumericFeature], tests_target: bool
) -> Floats:
    """Return (rows, 1 + features), with NaN for whatever is not tested."""
    values = np.full((len(rows), 1 + len(features)), np.nan)
    if tests_target:
        values[:, 0] = rows.y if rows.exposure is None else rows.y * rows.exposure
    for index, feature in enumerate(features):
        if feature.kind != "times":
            values[:, 1 + index] = feature.read_values(rows.frame.get_column(feature.name))
    values[~np.isfinite(values)] = np.nan  # the encoder reports infinite values
    return values
