"""The role of each column, and the integer index of each group."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, ColumnError, ParameterError, format_list, format_value
from upweight.base.stored import stored
from upweight.data.durations import Duration
lazy from upweight.data.key_index import KeyIndex, join_indices

COLUMN_NAME_HINT = 'Write names as text, such as "0" for a pandas column labelled 0.'
_POLARS_SELECTOR_PATTERN = re.compile(r"\*|\^.*\$", re.DOTALL)
_MIN_HASH_TABLE_KEY_COUNT = 50_000  # from which a join, bound by cache misses, is slower
_MAX_SERIES_SORT_ROW_COUNT = 10_000  # up to this, the fixed cost of a query dominates
MIN_MEAN_RUN_LENGTH = 4  # rows with equal keys, from which indexing by run is faster
_MAX_DENSE_RATIO = 16  # of the integer keys' range to their count
_MAX_LOOKUP_ROW_COUNT = 100  # above this, a join is faster than a dict


@stored
@dataclass(frozen=True)
class Roles:
    """The names of the columns that are not features, and the label delay."""

    time: str
    target: str
    group: tuple[str, ...] = ()
    importance: str | None = None
    frequency: str | None = None
    label_delay: Duration | None = None
    exposure: str | None = None
    label_time: str | None = None

    def __post_init__(self) -> None:
        check_literal_names([*self.key_columns, self.target, *self.weight_columns])

    @property
    def key_columns(self) -> list[str]:
        """The columns that identify a row in a result."""
        return [self.time, *self.group]

    @property
    def weight_columns(self) -> list[str]:
        """The case weights, label time and exposure. Prediction reads only the last of these."""
        names = self.importance, self.frequency, self.label_time, self.exposure
        return [name for name in names if name is not None]


def normalize_column_names(names: str | Sequence[str] | None, parameter: str) -> tuple[str, ...]:
    """Return None, one name or several as a tuple of distinct names."""
    if names is None:
        return ()
    values = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if not all(isinstance(name, str) for name in values):
        raise ParameterError(
            t"{Arg(parameter)} takes column names, but got {format_value(names)}.",
            value=names,
            hint=COLUMN_NAME_HINT,
        )
    return tuple(dict.fromkeys(map(str, values)))


def check_literal_names(names: Iterable[str]) -> None:
    """Raise `ColumnError` for a name that polars expands as a pattern, even in Series methods."""
    for name in names:
        if _POLARS_SELECTOR_PATTERN.fullmatch(str(name)):
            raise ColumnError(
                f"A column cannot be used under the name {format_value(name)}, which polars reads "
                "as a pattern for several columns.",
                column=name,
                hint="Rename it, or omit it. To select several columns, list their names.",
            )


@stored
@dataclass(frozen=True)
class GroupIndex:
    """The groups seen so far. A group's index is its row in `keys`, and never changes."""

    keys: pl.DataFrame

    @classmethod
    def create_empty(cls, frame: pl.DataFrame, names: Sequence[str]) -> GroupIndex:
        return cls(_widen_keys(frame.clear().select(names))) if names else _UNGROUPED

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, names: Sequence[str]) -> GroupIndex:
        if len(names) == 1 and frame.height <= _MAX_SERIES_SORT_ROW_COUNT:
            keys = _widen_keys(frame[names[0]].to_frame()).to_series()
            return cls(keys.unique().sort().to_frame())
        return cls.create_empty(frame, names).add_groups(frame)

    @classmethod
    def from_keys(cls, keys: pl.DataFrame) -> GroupIndex:
        """Return an index of distinct `keys`, in their order."""
        return cls(_widen_keys(keys))

    def __len__(self) -> int:
        """Return the group count. With no group columns, every row is in group 0."""
        return self.keys.height if self.keys.width else 1

    def add_groups(self, frame: pl.DataFrame, ticks: Floats | None = None) -> GroupIndex:
        """Return an index with the new groups of `frame` appended, by first tick, then by key."""
        names = self.keys.columns
        if not names or min(self._look_up_indices(frame) or [-1]) >= 0:
            return self
        first_tick = "#" + "".join(names)  # longer than every key column's name
        keys = pl.DataFrame([frame[name] for name in names])
        is_integer = keys.width == 1 and keys.dtypes[0].is_integer()
        if is_integer and (span := _find_dense_span(wide := _widen_keys(keys), keys.height)):
            first_ticks = np.full(len(span), np.inf)
            offsets = wide.to_series().to_numpy() - span.start
            np.minimum.at(first_ticks, offsets, 0.0 if ticks is None else ticks)
            offsets = np.flatnonzero(first_ticks < np.inf)
            key_column = pl.Series(names[0], offsets + span.start)
            distinct = pl.DataFrame([key_column, pl.Series(first_tick, first_ticks[offsets])])
        elif ticks is None:
            distinct = keys.unique().with_columns(pl.lit(0).alias(first_tick))
        else:
            distinct = keys.with_columns(pl.Series(first_tick, ticks)).group_by(names).min()
        if self.keys.is_empty() and ticks is None:
            return GroupIndex(self._cast_keys(distinct).sort(names))
        distinct = self._cast_keys(distinct).with_columns(distinct[first_tick])
        new_keys = distinct.join(self.keys, on=names, how="anti", nulls_equal=True)
        new_keys = new_keys.sort(first_tick, *names).drop(first_tick)
        return GroupIndex(pl.concat([self.keys, new_keys])) if new_keys.height else self

    def get_indices(self, frame: pl.DataFrame) -> Ints:
        """Return each row's group index, or -1 for an unseen group."""
        if not self.keys.width:
            return np.zeros(frame.height, dtype=np.int64)
        if indices := self._look_up_indices(frame):
            return np.array(indices)
        keys = self._cast_keys(frame)
        if self._dense_table and not keys.to_series().has_nulls():
            origin, indices_by_offset = self._dense_table
            offsets: Ints = keys.to_series().to_numpy() - origin
            return indices_by_offset.take(offsets, mode="clip")
        if self.keys.height < _MIN_HASH_TABLE_KEY_COUNT:
            return join_indices(keys, self.keys)
        return self._key_index.find_indices(keys.get_columns())

    def __deepcopy__(self, _: object) -> Self:
        return self

    @cached_property
    def _index_by_key(self) -> dict[tuple[object, ...], int]:
        return {key: index for index, key in enumerate(self.keys.rows())}

    @cached_property
    def _dense_table(self) -> tuple[int, Ints] | None:
        """For dense integer keys: an origin, and the index at key - origin, with -1 at each end."""
        if not (span := _find_dense_span(self.keys, _MAX_DENSE_RATIO * self.keys.height)):
            return None
        table, origin = np.full(len(span) + 2, -1), span.start - 1
        table[self.keys.to_series().to_numpy() - origin] = np.arange(len(self))
        return origin, table

    @cached_property
    def _key_index(self) -> KeyIndex:
        return KeyIndex(self.keys.get_columns())

    def _look_up_indices(self, frame: pl.DataFrame) -> list[int] | None:
        """Return the indices of a few String or Int64 keys without a join; otherwise None."""
        columns, dtypes = [frame.get_column(name) for name in self.keys.columns], self.keys.dtypes
        if frame.height > _MAX_LOOKUP_ROW_COUNT or [column.dtype for column in columns] != dtypes:
            return None
        if not all(isinstance(dtype, pl.String | pl.Int64) for dtype in dtypes):
            return None
        keys = zip(*(column.to_list() for column in columns), strict=True)
        return [self._index_by_key.get(key, -1) for key in keys]

    def _cast_keys(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the key columns of `frame`, losslessly cast to the dtypes of `keys`."""
        keys = _widen_keys(pl.DataFrame([frame[name] for name in self.keys.columns]))
        for name, dtype in self.keys.schema.items():
            column = keys[name]
            if column.dtype == dtype:
                continue
            cast = column.cast(dtype, strict=False)
            # A pandas categorical of integers is read from Parquet as a categorical of strings.
            is_same_kind = (
                column.dtype.is_numeric() == dtype.is_numeric()
                or frame[name].dtype == pl.Categorical
                or (column.dtype.is_integer() and _holds_integers(self.keys[name]))
            )
            if not (column.is_null().all() or (is_same_kind and _is_lossless(column, cast))):
                raise ColumnError(
                    f"{format_value(name)} was {dtype} before, but now its type is {column.dtype}.",
                    f"It holds {format_list(column.head(3))}.",
                    column=name,
                    hint="Convert it to the earlier type.",
                )
            keys = keys.with_columns(cast)
        return keys


_UNGROUPED = GroupIndex(pl.DataFrame())


def find_key_runs(frame: pl.DataFrame, names: Sequence[str]) -> Ints:
    """Return the offset of each run of rows with equal keys, followed by the row count."""
    is_boundary = np.zeros(frame.height + 1, dtype=bool)
    is_boundary[0] = is_boundary[-1] = True
    for column in map(frame.get_column, names):
        if column.dtype == pl.Int64 and not column.has_nulls():  # faster, without a query
            is_boundary[1:-1] |= (values := column.to_numpy())[1:] != values[:-1]
        else:
            is_boundary[1:-1] |= column.slice(1).ne_missing(column.head(-1)).to_numpy()
    return is_boundary.nonzero()[0]


def _find_dense_span(keys: pl.DataFrame, max_length: int) -> range | None:
    """Return the range of one Int64 column without nulls, if it is short enough to index arrays."""
    if keys.dtypes != [pl.Int64] or keys.is_empty() or keys.to_series().has_nulls():
        return None
    values = keys.to_series().to_numpy()
    low, high = int(values.min()), int(values.max())
    return range(low, high + 1) if high - low < max_length and abs(low) < 2**62 else None


def _holds_integers(column: pl.Series) -> bool:
    return _is_lossless(column, column.cast(pl.Int64, strict=False))


def _is_lossless(column: pl.Series, cast: pl.Series) -> bool:
    return cast.cast(column.dtype, strict=False).equals(column)


def _widen_keys(keys: pl.DataFrame) -> pl.DataFrame:
    """Cast each key to the widest dtype of its kind, so that keys from any source compare equal."""
    return pl.DataFrame(
        column.cast(pl.String)
        if column.dtype in (pl.Categorical, pl.Enum, pl.Null)
        else column.cast(pl.Int64)
        if column.dtype.is_integer() and column.dtype != pl.UInt64
        else column
        for column in keys
    )
