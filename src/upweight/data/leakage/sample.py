"""The rows that the leak checks read, and the small subsample on which they screen columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets

SAMPLE_ROW_COUNT = 256
# Golden-ratio spacing never aliases with a seasonal period or with the groups of a panel.
_SAMPLE_FRACTIONS = np.arange(SAMPLE_ROW_COUNT) * (np.sqrt(5) - 1) / 2 % 1


@dataclass(frozen=True)
class LabelledSample:
    """Labelled rows in time order."""

    frame: pl.DataFrame
    labels: pl.Series
    numeric_columns: dict[str, pl.Series]  # the numeric and Boolean features
    group: Sequence[str]

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, features: Sequence[str], target: str, group: Sequence[str]
    ) -> Self:
        if (is_missing := find_missing(frame[target])).any():
            frame = frame.filter(~is_missing)
        columns = {name: frame.get_column(name) for name in features}
        numeric_columns = {name: column for name, column in columns.items() if is_numeric(column)}
        return cls(frame, frame[target], numeric_columns, group)

    @cached_property
    def y(self) -> Floats:
        return encode_column(self.labels)

    @cached_property
    def indices(self) -> Ints:
        """The subsample's rows. The last two have the smallest and the largest label."""
        return np.append(select_indices(len(self.y)), [self.y.argmin(), self.y.argmax()])

    @cached_property
    def numeric_values(self) -> dict[str, Floats]:
        return {name: encode_column(column) for name, column in self.numeric_columns.items()}

    @cached_property
    def x(self) -> Floats:
        """The numeric features of the subsample, with shape (rows, features)."""
        columns = [values[self.indices] for values in self.numeric_values.values()]
        return np.array(columns).reshape(len(columns), len(self.indices)).T

    def shift_within_group(self, values: Floats) -> Floats:
        """Return the value of each row's predecessor in its group, or NaN."""
        if not self.group:
            return np.append(np.nan, values[:-1])
        return np.append(values, np.nan)[self._previous_indices]

    @cached_property
    def _previous_indices(self) -> Ints:
        keys = self.frame.select(pl.col(name).alias(f"key_{name}") for name in self.group)
        previous = pl.col("row").shift(fill_value=-1).over(keys.columns)
        indices: Ints = (
            keys.with_columns(row=np.arange(keys.height)).select(previous)[:, 0].to_numpy()
        )
        return indices


def select_indices(row_count: int, max_count: int = SAMPLE_ROW_COUNT) -> Ints:
    """Return at most `max_count` sorted row indices, spread over the rows."""
    if row_count <= max_count:
        return np.arange(row_count)
    indices: Ints = np.sort((_SAMPLE_FRACTIONS[:max_count] * row_count).astype(np.int64))
    return indices[find_run_offsets(indices)[:-1]]


def is_numeric(column: pl.Series) -> bool:
    dtype = column.dtype
    return dtype.is_numeric() or isinstance(dtype, pl.Boolean)


def encode_column(column: pl.Series) -> Floats:
    """Return numbers as floats, and an arbitrary code for each value of any other dtype."""
    if isinstance(column.dtype, pl.Float64):
        return column.to_numpy()
    if is_numeric(column):
        return column.cast(pl.Float64).to_numpy()
    return np.where(find_missing(column), np.nan, column.hash().to_numpy() >> 12)


def find_missing(column: pl.Series) -> Bools:
    return np.isnan(column.to_numpy()) if column.dtype.is_float() else column.is_null().to_numpy()
