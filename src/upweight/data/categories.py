"""Categorical features: their levels, their integer codes and their indicator columns.

A level's code is its index in order of first appearance. Null is a level. The intercept represents
the first level, and the next ones each have an indicator column, up to the encoder's limit. A level
past that limit is sparse: it has only a code, which `RandomEffectsModel` and trees read.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.errors import Arg, LimitError, format_count, format_list, format_value
from upweight.base.stored import stored
from upweight.data.frames import align_category_labels, check_all_null, get_column_kind
lazy from upweight.data.key_index import KeyIndex

MISSING_CATEGORY = "(missing)"
UNSEEN_CODE = -1
_SIGNS = (1.0, -1.0)  # of a feature's own column and of its opponent's
_MIN_IDENTIFIER_CATEGORY_COUNT = 30
_MAX_LOOKUP_ROW_COUNT = 256  # up to this, a dict is cheaper than creating a `KeyIndex`

# Renumbers codes from a first one on, in place, and returns their previous order or None.
type LevelSorter = Callable[[Ints, int], Ints | None]


class NewLevels(NamedTuple):
    """The levels that a batch adds to a feature, in order of their codes."""

    labels: list[str]
    start_rows: Ints  # the first row of the timestamp at which each appears


@stored
@dataclass
class CategoricalFeature:
    """One set of levels, read from one column or from both columns of a matchup."""

    name: str
    declared_order: list[str]  # an Enum's categories
    categories: list[str] = field(default_factory=list)  # by code
    column_indices: list[int] = field(default_factory=list)  # of the codes 1, 2, ...
    # The rows of each level that has a column, after those of all other levels.
    category_counts: Floats = field(default_factory=lambda: np.zeros(0))
    is_integer: bool = False
    opponent: str | None = None  # a second column, in which a level has the sign -1
    code_cache: dict[str, int] | None = field(default=None, metadata={"saved": False})
    index_cache: KeyIndex | None = field(default=None, metadata={"saved": False})

    @property
    def input_names(self) -> list[str]:
        return [self.name] if self.opponent is None else [self.name, self.opponent]

    @property
    def signs(self) -> tuple[float, ...]:
        """The sign of a level's effect in each of `input_names`."""
        return _SIGNS[: len(self.input_names)]

    @property
    def is_sparse(self) -> bool:
        """Whether some level besides the first has no indicator column."""
        return len(self.categories) > 1 + len(self.column_indices)

    def encode_categories(self, frame: pl.DataFrame) -> Ints:
        """Return the codes, of shape (input columns, rows), with -1 for an unseen level."""
        labels, code_by_label = self._read_labels(frame), self.get_code_by_label()
        shape = len(self.input_names), frame.height
        if len(labels) > max(_MAX_LOOKUP_ROW_COUNT, 2 * len(self.categories)):
            index = self.index_cache or KeyIndex([pl.Series(self.categories, dtype=pl.String)])
            self.index_cache = index
            return index.find_indices([labels]).reshape(shape)
        codes = [code_by_label.get(label, UNSEEN_CODE) for label in labels.to_list()]
        return np.array(codes, np.int64).reshape(shape)

    def count_levels_with(self, frame: pl.DataFrame) -> int:
        """Return the level count after training on `frame`."""
        labels, code_by_label = self._read_labels(frame).unique(), self.get_code_by_label()
        if not code_by_label:
            return len(labels)
        return len(code_by_label) + sum(label not in code_by_label for label in labels.to_list())

    def add_levels(
        self, frame: pl.DataFrame, row_offsets: Ints, sort_levels: LevelSorter | None = None
    ) -> tuple[Ints, NewLevels]:
        """Append the unseen levels of `frame` by timestamp. Return its codes too."""
        codes = self.encode_categories(frame)
        if not len(unseen := np.flatnonzero(codes == UNSEEN_CODE)):
            return codes, NewLevels([], unseen)
        labels = self._read_labels(frame).gather(unseen)
        starts = row_offsets[np.searchsorted(row_offsets, unseen % frame.height, side="right") - 1]
        levels = pl.DataFrame({"label": labels, "start": starts}).group_by("label").min()
        levels = levels.sort("start", "label")
        new_labels, first_code = levels["label"].to_list(), len(self.categories)
        new_codes = labels.cast(pl.Enum(levels["label"])).to_physical().to_numpy()
        codes.flat[unseen] = first_code + new_codes.astype(np.int64)
        if (
            sort_levels
            and len(levels) > 1
            and (order := sort_levels(codes, first_code)) is not None
        ):
            new_labels = levels["label"].gather(order).to_list()
        self.get_code_by_label().update(
            zip(new_labels, range(first_code, first_code + len(new_labels)), strict=True)
        )
        self.categories += new_labels
        self.index_cache = None
        return codes, NewLevels(new_labels, levels["start"].to_numpy())

    def count_unseen_labels(self, frame: pl.DataFrame, codes: Ints) -> dict[tuple[str, str], int]:
        """Return how often each (feature name, label) of `frame` has the code -1."""
        if not len(unseen := np.flatnonzero(codes == UNSEEN_CODE)):
            return {}
        counts = self._read_labels(frame).gather(unseen).alias("label").value_counts()
        return {(self.name, label): count for label, count in counts.iter_rows()}

    def write_indicators(self, codes: Ints, x: Floats) -> None:
        """Set the indicator columns of `x`, which are zero, for the levels that have one."""
        if len(columns := np.array(self.column_indices, dtype=np.int64)):
            for column_codes, sign in zip(codes, self.signs, strict=True):
                rows = np.flatnonzero((column_codes > 0) & (column_codes <= len(columns)))
                x[rows, columns[column_codes[rows] - 1]] = sign

    def impute_indicators(
        self,
        row_codes: Ints,
        frequency: Floats,
        query_codes: Ints,
        available_row_count: Ints,
        query_x: Floats,
    ) -> None:
        """Give an unseen level each level's fraction of the rows so far, and count the rows."""
        size = 1 + len(self.column_indices)
        previous_counts = pad_array(self.category_counts, size)
        dense_codes = np.where(row_codes < size, row_codes, 0).ravel()
        frequencies = np.tile(frequency, len(row_codes))
        for column_codes, sign in zip(query_codes, self.signs, strict=True):
            if size > 1 and len(unseen := np.flatnonzero(column_codes == UNSEEN_CODE)):
                stops, query_segment = np.unique(available_row_count[unseen], return_inverse=True)
                segment = np.searchsorted(stops, np.arange(len(frequency)), side="right")
                bins = np.tile(segment, len(row_codes)) * size + dense_codes
                counts = np.bincount(bins, frequencies, (len(stops) + 1) * size)
                counts = previous_counts + counts.reshape(-1, size).cumsum(axis=0)
                fractions = counts[:, 1:] / np.maximum(counts.sum(axis=1, keepdims=True), 1)
                query_x[unseen[:, None], self.column_indices] += sign * fractions[query_segment]
        if len(frequency):
            self.category_counts = previous_counts + np.bincount(dense_codes, frequencies, size)

    def sort_levels(self, labels: Sequence[str]) -> list[str]:
        """Return `labels` in declared order, then alphabetically, with the missing level last."""
        ranks = {category: rank for rank, category in enumerate(self.declared_order)}
        ranks[MISSING_CATEGORY], default_rank = len(ranks) + 2, len(self.declared_order)
        return sorted(labels, key=lambda name: (ranks.get(name, default_rank), name))

    def get_display_order(self, column_count: int) -> list[str]:
        """Return the sorted dense levels, led by a reference within the first `column_count`."""
        seen_count = 1 + sum(index < column_count for index in self.column_indices)
        seen = set(self.categories[:seen_count])
        ordered = self.sort_levels(self.categories[: 1 + len(self.column_indices)])
        reference = [category for category in ordered if category in seen][:1]
        return reference + [category for category in ordered if category not in reference]

    def __deepcopy__(self, _: object) -> Self:
        """Copy the containers only, because visiting a million labels is slow."""
        values: dict[str, Any] = vars(self) | {"index_cache": None}
        return type(self)(**{name: copy(value) for name, value in values.items()})

    def get_code_by_label(self) -> dict[str, int]:
        if self.code_cache is None:
            self.code_cache = {label: code for code, label in enumerate(self.categories)}
        return self.code_cache

    def _read_labels(self, frame: pl.DataFrame) -> pl.Series:
        """Return the input columns as text, concatenated."""
        parts = []
        for column in map(frame.get_column, self.input_names):
            if not (
                column.dtype.is_integer() if self.is_integer else get_column_kind(column) == "text"
            ):
                check_all_null(column, "integers" if self.is_integer else "text")
            parts.append(align_category_labels(column, self.get_code_by_label()))
        labels = pl.concat(parts) if parts[1:] else parts[0]
        return labels.fill_null(MISSING_CATEGORY) if labels.has_nulls() else labels


def count_dense_levels(previous_count: int, start_rows: Ints, max_count: int | None) -> int:
    """Return how many new levels are dense: those before the timestamp that exceeds `max_count`."""
    if max_count is None or previous_count + len(start_rows) <= max_count:
        return len(start_rows)
    return int(np.searchsorted(start_rows, start_rows[max(max_count - previous_count, 0)]))


def check_level_count(
    column: pl.Series, level_count: int, value_count: int, allows_sparse: bool
) -> None:
    """Raise `LimitError` if `column` is an identifier, or has more levels than the limit."""
    hint = t"If it is an identifier or free text, omit it from {Arg('features')}. "
    max_count = limits.MAX_SPARSE_LEVELS if allows_sparse else limits.MAX_CATEGORY_LEVELS
    if level_count > max(_MIN_IDENTIFIER_CATEGORY_COUNT, 0.95 * value_count):
        cause = f"in {format_count(value_count, 'row')}, so it would fit each row by itself"
        hint += t"If it names each row's subject, pass it as {Arg('group')} instead."
    elif level_count <= max_count:
        return
    elif allows_sparse:
        cause = f"and a categorical feature may have {max_count:,}"
        hint += t"Otherwise, merge its rare values."
    else:
        cause = f"and this model has a column for each, up to {max_count:,}"
        hint += t"Otherwise, use a pooled built-in model with {Arg('decay', 'auto')}."
    raise LimitError(
        f"{format_value(column.name)} has {level_count:,} different values, {cause}.",
        f"It holds {format_list(column.drop_nulls().head(3))}.",
        column=column.name,
        hint=hint,
    )
