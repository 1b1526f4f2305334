"""Conversion between pandas and polars frames, and validation of their columns."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, Self

import numpy as np
import polars as pl
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pandas.api.internals import create_dataframe_from_blocks

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import (
    Arg,
    ColumnError,
    DataError,
    ParameterError,
    Text,
    format_count,
    format_list,
    format_value,
    suggest_closest_match,
)
from upweight.base.parallel import map_parallel
from upweight.data.utc_offsets import get_equivalent_zone

type Frame = Any  # a polars or pandas frame; pandas is optional, so a type cannot name it

_MAX_MAGNITUDE = 1e150  # the square of a larger value can overflow in a sum
_MIN_INEXACT_INTEGER = 2.0**53  # from here, distinct integers can convert to the same float
_FLOAT64 = np.dtype(np.float64)
_BORROWED_DTYPES = _FLOAT64, *map(np.dtype, (np.int64, np.int32, np.float32))
_MIN_SHARED_LENGTH = 20_000  # copying a shorter column is faster than sharing it
_STRING_CHUNK_ROWS = 2**16
_POLARS_DATETIME_DTYPES = ("datetime64[ms]", "datetime64[us]", "datetime64[ns]")


def is_pandas(data: object) -> bool:
    """Whether `data` is a pandas DataFrame. This never imports pandas."""
    return "pandas" in sys.modules and isinstance(data, pd.DataFrame)


def is_pandas_column(values: object) -> bool:
    """Whether `values` is a pandas Series or Index. This never imports pandas."""
    return "pandas" in sys.modules and isinstance(values, pd.Series | pd.Index)


@dataclass(frozen=True)
class FrameFormat:
    """The frame library and pandas index of an input, for returning results in the same form."""

    is_pandas: bool = False
    index: Any = None

    @classmethod
    def from_frame(cls, data: Frame) -> Self:
        return cls(True, data.index.view()) if is_pandas(data) else cls()

    def convert_table(self, frame: pl.DataFrame) -> Frame:
        """Convert a result whose rows do not correspond to the input's rows."""
        return _to_pandas(frame, None) if self.is_pandas else frame

    def convert_rows(
        self,
        frame: pl.DataFrame,
        row_indices: Ints | None = None,
        last_columns: Floats | None = None,
    ) -> Frame:
        """Convert a result with one row per input row, or per `row_indices`, with their index.

        `last_columns` (columns, rows) equals those of `frame`. A pandas frame takes it uncopied.
        """
        if self.index is None:
            return self.convert_table(frame)
        index = self.index.view() if row_indices is None else self.index[row_indices]
        return _to_pandas(frame, index, last_columns)


def _to_pandas(frame: pl.DataFrame, index: Any, last_columns: Floats | None = None) -> Frame:
    # For a small frame, conversion through NumPy takes a tenth of the time that Arrow takes.
    count = frame.width - (0 if last_columns is None else len(last_columns))
    blocks = [
        (
            column.to_numpy(writable=True)[None] if _has_numpy_dtype(column) else _to_block(column),
            np.array([position], dtype=np.intp),
        )
        for position, column in enumerate(frame.get_columns()[:count])
    ]
    if last_columns is not None:
        blocks.append((last_columns, np.arange(count, frame.width, dtype=np.intp)))
    return create_dataframe_from_blocks(
        blocks,
        pd.RangeIndex(frame.height) if index is None else index,
        _build_column_index(*frame.columns).view(),
    )


@lru_cache(maxsize=16)
def _build_column_index(*names: str) -> Any:
    return pd.Index(names)


def _to_block(column: pl.Series) -> Any:
    """Convert through Arrow, to the array that pandas stores: 2-D unless it is an extension."""
    if column.dtype == pl.String and len(column):
        starts = range(0, len(column), _STRING_CHUNK_ROWS)
        chunks = map_parallel(lambda i: column.slice(i, _STRING_CHUNK_ROWS).to_arrow(), starts)
        return pd.array(pa.chunked_array(chunks), "str")
    if column.dtype.is_integer():
        values = column.fill_null(0).to_numpy(writable=True)
        return pd.arrays.IntegerArray(values, column.is_null().to_numpy(writable=True))
    series = column.to_pandas()
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy(copy=True)[None]
    is_zoned = isinstance(series.dtype, pd.DatetimeTZDtype)
    return series.array.reshape(1, -1) if is_zoned else series.array


def _has_numpy_dtype(column: pl.Series) -> bool:
    dtype = column.dtype
    if column.has_nulls() and dtype in (pl.Int64, pl.UInt64):  # NumPy would convert to float
        return not (column.cast(pl.Float64).abs() >= _MIN_INEXACT_INTEGER).any()
    is_naive_datetime = isinstance(dtype, pl.Datetime) and not dtype.time_zone
    return is_naive_datetime or dtype.is_float() or dtype.is_integer()


def to_polars(
    data: Frame,
    columns: Iterable[str] | None = None,
    keys: Collection[str] = (),
    *,
    keep_nan: bool = False,
    borrow: bool = False,
) -> pl.DataFrame:
    """Convert a frame to a polars DataFrame that later changes to `data` do not affect.

    Parameters
    ----------
    data
        A polars DataFrame or LazyFrame, or a pandas DataFrame.
    columns
        For pandas, the columns or index levels to convert. By default, every column.
    keys
        Columns whose values appear in results. A pandas categorical keeps its values' dtype if it
        is a key, and otherwise becomes an Enum of strings.
    keep_nan
        Convert NaN to null only in `keys`, which saves a pass over the other float columns.
    borrow
        The result is used only during the current call, so it may share the memory of `data`.

    Returns
    -------
    pl.DataFrame

    Raises
    ------
    ParameterError
        If `data` is not a frame.
    ColumnError
        If a column is missing, has a duplicate name, or mixes types.
    """
    if isinstance(data, pl.DataFrame):
        return data if borrow else data.clone()
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if not is_pandas(data):
        raise ParameterError(
            f"Expected a polars or pandas DataFrame, but got {type(data).__name__}.",
            hint="Read a file with uw.read(path), or build a frame with polars.DataFrame(...).",
        )
    labels = data.columns.tolist()
    labels_by_name = {str(label): label for label in labels}
    if len(labels_by_name) < len(labels):
        duplicates = [name for name, count in Counter(map(str, labels)).items() if count > 1]
        raise ColumnError(
            f"More than one column is named {format_list(duplicates)}.",
            hint="Rename them.",
            column=duplicates[0],
        )
    names = list(labels_by_name if columns is None else dict.fromkeys(columns))
    if not labels_by_name.keys() >= set(names):
        index_names = [str(name) for name in data.index.names if name]
        check_columns_exist([*labels_by_name, *index_names], names)
    positions = {name: position for position, name in enumerate(labels_by_name)}
    is_short, converted = len(data) < _MIN_SHARED_LENGTH, []
    for name in names:
        keeps_nan = keep_nan and name not in keys
        if (is_short or borrow) and name in positions:
            array = _get_column_array(data, positions[name])
            if isinstance(array, np.ndarray) and array.dtype in _BORROWED_DTYPES:
                array = array if borrow else array.copy()
                converted.append(pl.Series(name, array, nan_to_null=not keeps_nan))
                continue
        is_column = name in positions
        values = data[labels_by_name[name]] if is_column else data.index.get_level_values(name)
        if name in keys and is_non_string_categorical(values):
            values = pd.Series(values.to_numpy())
        if keeps_nan and values.dtype is _FLOAT64:
            converted.append(pl.Series(name, _snapshot_values(values)))
        else:
            converted.append(to_series(values, name))
    return pl.DataFrame(converted)


def _get_column_array(data: Frame, position: int) -> Any:
    """Return the array of a pandas column. Building its Series would take ten times as long."""
    get_array = getattr(data, "_get_column_array", None)
    return get_array(position) if get_array else data.iloc[:, position].values


def copy_frame(data: Frame) -> Frame:
    """Return a copy-on-write copy of a polars or pandas frame."""
    return data.copy(deep=False) if is_pandas(data) else data.clone()


def is_non_string_categorical(values: Any) -> bool:
    """Whether a pandas column is categorical, with categories such as 1, 2 and 3."""
    dtype = values.dtype
    return bool(dtype.name == "category" and dtype.categories.inferred_type != "string")


def align_category_labels(column: pl.Series, labels: Collection[str]) -> pl.Series:
    """Cast `column` to strings, formatting the numbers of a categorical as `labels` does.

    pandas converts integer categories to floats when a value is missing, so the same category can
    arrive as "3" or as "3.0".
    """
    text = column.cast(pl.String)
    if not isinstance(column.dtype, pl.Enum | pl.Categorical):
        return text
    categories = column.dtype.categories if isinstance(column.dtype, pl.Enum) else text.unique()
    present = set(categories.to_list())
    replacements = {}
    for label in (label for label in present if label and label not in labels):
        alternative = label.removesuffix(".0") if label.endswith(".0") else f"{label}.0"
        if alternative in labels and alternative not in present:
            replacements[label] = alternative
    return text.replace(replacements) if replacements else text


def get_column_names(data: Frame) -> list[str]:
    """Return a frame's column names without converting it."""
    if isinstance(data, pl.LazyFrame):
        return data.collect_schema().names()
    return [str(name) for name in data.columns] if is_pandas(data) else to_polars(data).columns


def to_series(values: Any, name: str) -> pl.Series:
    """Convert a polars or pandas column, an array or a list to a polars Series named `name`."""
    if isinstance(values, pl.Series):
        return values if values.name == name else values.alias(name)
    try:
        if is_pandas_column(values):
            return _from_pandas(values, name)
        if isinstance(values, np.ndarray) and values.dtype.kind == "M":
            values = values if values.dtype.name.endswith("[ns]") else values.astype("M8[us]")
        if isinstance(values, list | tuple) and all(isinstance(v, int | float) for v in values):
            values = np.array(values)
        return pl.Series(name, values)
    except (TypeError, ValueError, NotImplementedError, pl.exceptions.PolarsError) as error:
        examples = {type(value): value for value in values} if isinstance(values, Iterable) else {}
        raise ColumnError(
            f"{format_value(name)} does not hold values of one plain type.",
            f"It holds {format_list(examples.values() or [values])}.",
            hint="Convert it to numbers, text, Booleans or dates.",
            column=name,
        ) from error


class _CopyOnWriteView:
    """Exposes a pandas column's memory. While this references it, pandas copies before writing."""

    def __init__(self, values: Any) -> None:
        self.values, self.__array_interface__ = values, values.values.__array_interface__


def _snapshot_values(values: Any) -> Any:
    """Return a pandas column as an array that later changes to its frame do not affect."""
    array = values.values
    if len(array) < _MIN_SHARED_LENGTH:
        return array.copy()
    return np.asarray(_CopyOnWriteView(values.copy(deep=False)))


def _from_pandas(values: Any, name: str) -> pl.Series:
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and (
        dtype.kind in "fiub" or dtype.name in _POLARS_DATETIME_DTYPES
    ):
        return pl.Series(name, _snapshot_values(values), nan_to_null=True)
    if isinstance(dtype, pd.CategoricalDtype):
        labels = [str(category) for category in dtype.categories]
        codes = pl.Series(values.array.codes).replace(-1, None)
        return pl.Series(name, labels, dtype=pl.Enum(labels)).gather(codes)
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow":  # which is immutable
        return pl.Series(name, pa.array(values.array))
    if isinstance(dtype, pd.PeriodDtype):
        values = values.array.to_timestamp()
    # Without the copy, Arrow would share the memory of a nullable or zoned column.
    series = pd.Series(values, copy=True)
    offset = series.dt.tz.utcoffset(None) if series.dtype.kind == "M" and series.dt.tz else None
    if offset and offset % timedelta(hours=1):
        series = series.dt.tz_convert(get_equivalent_zone(offset))
    return pl.Series(name, pl.from_pandas(series))


def check_columns_exist(available: Sequence[str], required: Iterable[str]) -> None:
    """Raise a `ColumnError`, with the closest match, for a required name that is not available."""
    available_names = set(available)
    for name in required:
        if name not in available_names:
            raise ColumnError(
                f"There is no column {format_value(name)}.",
                suggest_closest_match(name, available),
                hint=f"The columns are {format_list(available, max_count=30)}.",
                column=name,
            )


def check_not_empty(frame: pl.DataFrame) -> None:
    """Raise a `DataError` if `frame` has no rows."""
    if frame.is_empty():
        raise DataError("The table has no rows.", hint="Check the filter or file that produced it.")


def check_row_values(column: pl.Series, is_invalid: Bools, description: str, hint: Text) -> None:
    """If any row is invalid, raise "'x' is <description> in 3 rows", and show the first."""
    if is_invalid.any():
        index = int(is_invalid.argmax())
        value = "null" if column[index] is None else format_value(column[index])
        row_count = format_count(int(is_invalid.sum()), "row")
        raise DataError(
            f"{format_value(column.name)} is {description} in {row_count}.",
            f"The first is row {index:,} (counting from 0), which holds {value}.",
            hint=hint,
            column=column.name,
        )


def to_float_array(column: pl.Series) -> Floats:
    """Convert numbers or Booleans to float64, with NaN for null. Reject text and infinities."""
    if not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
        raise ColumnError(
            f"{format_value(column.name)} should hold numbers, but its type is {column.dtype}.",
            f"It holds {format_list(column.drop_nulls().head(3))}.",
            hint="Convert it to numbers.",
            column=column.name,
        )
    values = column.cast(pl.Float64).to_numpy()
    if column.dtype.is_float() and not (
        values.max(initial=0) - values.min(initial=0) <= _MAX_MAGNITUDE
    ):
        is_too_large = np.abs(values) > _MAX_MAGNITUDE
        is_infinite = np.isinf(values[is_too_large][:1]).all()
        description = "infinite" if is_infinite else "too large to square"
        check_row_values(column, is_too_large, description, "Replace those values with nulls.")
    return values


def check_finite(frame: pl.DataFrame) -> None:
    """Raise a `DataError` if a float column holds an infinite or overflowing value."""

    def check_column(column: pl.Series) -> None:
        if not abs(float(column.sum())) <= _MAX_MAGNITUDE:  # the sum is the fastest screen
            to_float_array(column)

    float_columns = [column for column in frame.get_columns() if column.dtype.is_float()]
    map_parallel(check_column, float_columns, frame.height > 100_000)


def make_unique_name(name: str, existing_names: Iterable[str]) -> str:
    """Append underscores to `name` until it is not among `existing_names`."""
    existing_names = set(existing_names)
    while name in existing_names:
        name += "_"
    return name


def concat_columns(keys: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    """Concatenate horizontally. An output that has the name of a key gains an underscore."""
    names = [make_unique_name(name, keys.columns) for name in outputs.columns]
    if names != outputs.columns:
        outputs = outputs.rename(dict(zip(outputs.columns, names, strict=True)))
    return pl.concat([keys, outputs], how="horizontal") if keys.width else outputs


def get_column_kind(column: pl.Series) -> str:
    """Return "numbers", "text", "Booleans" or "times". Raise `ColumnError` for other dtypes."""
    dtype = column.dtype
    if dtype.is_numeric() or dtype == pl.Null:
        return "numbers"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    if dtype == pl.Boolean or dtype.is_temporal():
        return "Booleans" if dtype == pl.Boolean else "times"
    raise ColumnError(
        f"{format_value(column.name)} cannot be used, because its type is {dtype}.",
        column=column.name,
        hint=t"Convert it to numbers, text, Booleans or dates, or omit it from {Arg('features')}.",
    )


def check_all_null(column: pl.Series, expected_kind: str) -> None:
    """Accept a column of the wrong dtype only if every value is null."""
    if column.null_count() < len(column):
        raise ColumnError(
            f"{format_value(column.name)} held {expected_kind} when the model was fitted, but now "
            f"its type is {column.dtype}.",
            f"It holds {format_list(column.drop_nulls().head(3))}.",
            column=column.name,
            hint=f"Convert it to {expected_kind}.",
        )
