"""Encode polars dtypes and columns as lists of simpler values.

Arrow IPC is not used, because a slice of a column can include the rest of its buffer.
"""

from typing import Any

import polars as pl

# Stored as a NumPy array of the physical values.
_ARRAY_DTYPES = ["Boolean", "Float32", "Float64", "Date", "Datetime", "Duration", "Time"]
_ARRAY_DTYPES += [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
# Stored as a list of strings.
_STRING_DTYPES = ["String", "Categorical", "Enum", "Decimal", "Int128", "UInt128"]
# Stored as a list of Python values.
_OBJECT_DTYPES = ["Null", "Binary", "Float16", "List", "Array", "Struct"]
DTYPES = {name: getattr(pl, name) for name in (*_ARRAY_DTYPES, *_STRING_DTYPES, *_OBJECT_DTYPES)}

_DTYPE_PARAMETERS = {
    "Array": ("inner", "size"),
    "Datetime": ("time_unit", "time_zone"),
    "Decimal": ("precision", "scale"),
    "Duration": ("time_unit",),
    "Enum": ("categories",),
    "List": ("inner",),
}


def encode_dtype(dtype: pl.DataType) -> list[Any]:
    """Return the dtype's name, followed by its constructor arguments."""
    name = dtype.base_type().__name__
    if isinstance(dtype, pl.Struct):
        return [name, dict(dtype.to_schema())]
    return [name, *(getattr(dtype, parameter) for parameter in _DTYPE_PARAMETERS.get(name, ()))]


def decode_dtype(name: str, *arguments: Any) -> Any:
    """Invert `encode_dtype`."""
    return DTYPES[name](*arguments)


def encode_column(column: pl.Series) -> list[Any]:
    """Return [name, dtype, values, null indices]. Only an array of values has null indices."""
    dtype_name = column.dtype.base_type().__name__
    if dtype_name in _ARRAY_DTYPES:
        values = column.to_physical().fill_null(strategy="zero").to_numpy()
        null_indices = column.is_null().arg_true().to_numpy() if column.has_nulls() else None
        return [column.name, column.dtype, values, null_indices]
    converted = column.cast(pl.String) if dtype_name in _STRING_DTYPES else column
    return [column.name, column.dtype, converted.to_list(), None]


def decode_column(name: str, dtype: pl.DataType, values: Any, null_indices: Any) -> pl.Series:
    """Invert `encode_column`."""
    if isinstance(values, list):
        is_string = dtype.base_type().__name__ in _STRING_DTYPES
        return pl.Series(name, values, pl.String if is_string else dtype).cast(dtype)
    column = pl.Series(name, values)
    return (column if null_indices is None else column.scatter(null_indices, None)).cast(dtype)
