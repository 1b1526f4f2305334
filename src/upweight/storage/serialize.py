"""Encode a fit as JSON values and numbered binary parts. Other types become {"tag": content}.

The fit file holds no table of training rows, but it is not anonymous. It holds:

- column names, group keys, category levels and class labels;
- each group's latest label, and the last rows of the columns that your lags and rolling steps read;
- the rows that running sums are centred on: one or two recent rows, or that many for each group
  with `per_group=True`;
- decayed sums, smoothed levels and recent residuals. They are not labels, but those of a group or a
  category level with few rows or cycles can be solved for its labels;
- for a forecaster, the scale of each series' logarithm, which is a tenth of its first positive
  value. With `aggregate=`, also the totals of an incomplete last step and, for sums, the latest
  features;
- the time, group and column of each [outlier][upweight.screening]. For each numeric column and
  group, also moving averages, a regression on the features, and the latest outlier's deviation;
- each group's sum of residuals times features, for standard errors. For a group with one row, that
  reveals its features;
- the extreme values of each numeric input, rounded outward to 11 bits, for `Fit.check_rows`;
- whatever an estimator keeps. Nearest-neighbour and support-vector models keep training rows.

`tests/storage/test_rows_file.py` searches each model's file for other labels.
"""

import math
from dataclasses import MISSING, Field, fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np
import polars as pl

from upweight.base.errors import StorageError
from upweight.base.stored import DECLARATIONS_BY_CLASS
from upweight.storage import columns, estimators
from upweight.storage.registry import get_qualified_name


def get_saved_fields(cls: Any) -> list[str]:
    """Return the names of the fields that files store for a dataclass, NamedTuple or Enum."""
    if is_dataclass(cls):
        return [field.name for field in fields(cls) if field.metadata.get("saved", True)]
    return ["value"] if issubclass(cls, Enum) else list(cls._fields)


def is_supported_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether an array of `dtype` is fully described by its raw bytes."""
    if dtype.names:
        return all(is_supported_dtype(dtype[name].base) for name in dtype.names)
    return dtype.kind in "biufMmSU"


class Serializer:
    """Encodes values, and collects their binary `parts`."""

    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        # id -> (reference number, value). Retaining the value prevents reuse of its id.
        self._references: dict[int, tuple[int, object]] = {}
        # The private values that were replaced, by reference number. None once they are encoded.
        self._withheld: list[tuple[int, dict[str, Any]]] | None = []

    def encode_withheld(self) -> list[Any]:
        """Return [reference number, {field: node}] for each object with `private_rows` values.

        `parts` starts again, for the rows file. Its nodes may refer to values of the fit file.
        """
        withheld, self._withheld, self.parts = self._withheld or [], None, []
        return [
            [number, {name: self.encode(value, name) for name, value in values.items()}]
            for number, values in withheld
        ]

    def encode(self, value: Any, location: str) -> Any:
        """Return the JSON node for `value`. `location` names the value in error messages."""
        if value is None or type(value) in (str, bool, int):
            return value
        if isinstance(value, np.generic):
            return {"scalar": self.encode(np.asarray(value), location)}
        cls = type(value)
        is_object = cls in DECLARATIONS_BY_CLASS or is_dataclass(cls)
        if is_object or isinstance(value, np.ndarray) or estimators.is_external_model(value):
            return self._encode_shared(value, location)
        match value:
            case float():
                return value if math.isfinite(value) else {"float": repr(value)}
            case list():
                return self._encode_items(value, location)
            case tuple() if cls is tuple:
                return {"tuple": self._encode_items(value, location)}
            case set() | frozenset():
                tag = "set" if isinstance(value, set) else "frozenset"
                return {tag: self._encode_items(sorted(value, key=repr), location)}
            case dict() | frozendict() if cls in (dict, frozendict):
                return {
                    cls.__name__: [self._encode_items(item, location) for item in value.items()]
                }
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case bytes():
                return {"bytes": value.hex()}
            case Decimal():
                return {"decimal": str(value)}
            case datetime():
                return {"datetime": [datetime.isoformat(value), getattr(value.tzinfo, "key", None)]}
            case date() | time():
                return {"date" if isinstance(value, date) else "time": value.isoformat()}
            case timedelta():
                return {"timedelta": [value.days, value.seconds, value.microseconds]}
            case pl.DataFrame():
                return {"frame": self._encode_items(value.get_columns(), location)}
            case pl.Series():
                return {"column": self._encode_items(columns.encode_column(value), location)}
            case pl.DataType() if value.base_type().__name__ in columns.DTYPES:
                return {"type": self._encode_items(columns.encode_dtype(value), location)}
            case type() if issubclass(value, pl.DataType):
                return self.encode(value(), location)
        raise _make_unsupported_error(value, location)

    def _encode_items(self, items: Any, location: str) -> list[Any]:
        return [item if type(item) is str else self.encode(item, location) for item in items]

    def _encode_shared(self, value: Any, location: str) -> dict[str, Any]:
        """Encode the first occurrence of `value`, and a reference for each later one."""
        if id(value) in self._references:
            return {"same": self._references[id(value)][0]}
        node: dict[str, Any]
        if isinstance(value, np.ndarray):
            node = self._encode_array(value, location)
        elif type(value) in DECLARATIONS_BY_CLASS or not estimators.is_external_model(value):
            node = self._encode_object(value, location)
        elif get_qualified_name(type(value)) == estimators.BOOSTER:
            node = {"booster": self._add_part(value.model_to_string().encode())}
        else:
            node = {"estimator": self._add_part(estimators.encode_estimator(value))}
        self._references[id(value)] = len(self._references), value
        return node

    def _encode_array(self, array: Any, location: str) -> dict[str, Any]:
        if array.dtype == object:
            return {"objects": [list(array.shape), self._encode_items(array.flat, location)]}
        if not is_supported_dtype(array.dtype):
            raise _make_unsupported_error(array.dtype, location)
        order = "F" if np.isfortran(array) else "C"
        flat = array.astype(array.dtype.newbyteorder("<"), copy=False).ravel(order)
        part = self._add_part(flat.view(np.uint8).data)
        return {"array": [part, _encode_array_dtype(flat.dtype), list(array.shape), order]}

    def _encode_object(self, value: Any, location: str) -> dict[str, Any]:
        cls = type(value)
        declaration = DECLARATIONS_BY_CLASS.get(cls)
        if declaration is None and cls.__module__.startswith("upweight."):
            raise TypeError(f"{get_qualified_name(cls)}, in {location}, is not declared @stored")
        if declaration and (prepare_for_save := getattr(value, "prepare_for_save", None)):
            value = prepare_for_save()
        values = {name: getattr(value, name) for name in get_saved_fields(cls)}
        substitutes = {} if self._withheld is None else _get_substitutes(value)
        nodes = {
            name: self.encode(item, f"{cls.__name__}.{name}")
            for name, item in (values | substitutes).items()
        }
        if substitutes and self._withheld is not None:
            self._withheld.append((len(self._references), {n: values[n] for n in substitutes}))
        if declaration is None:
            return {"own": [cls.__name__, nodes]}
        return {"object": [declaration.name, nodes]}

    def _add_part(self, data: bytes | memoryview) -> int:
        self.parts.append(data)
        return len(self.parts) - 1


def _get_substitutes(instance: Any) -> dict[str, Any]:
    """Return what the fit file holds instead of each `private_rows` field that has content."""
    substitutes = {}
    for field in fields(instance) if is_dataclass(instance) else ():
        if "redact" in field.metadata:
            redact = field.metadata["redact"]
            substitute = redact(instance) if redact else _get_default(field)
            if substitute is not getattr(instance, field.name):
                substitutes[field.name] = substitute
    return substitutes


def _get_default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _encode_array_dtype(dtype: Any) -> Any:
    """Return a type string, or for a structured dtype, the dict that `np.dtype` accepts."""
    if dtype.names is None:
        return dtype.str
    return {
        "names": dtype.names,
        "formats": [[_encode_array_dtype(dtype[n].base), dtype[n].shape] for n in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def _make_unsupported_error(value: object, location: str) -> StorageError:
    return StorageError(
        f"{location} contains a {type(value).__name__}, which cannot be saved without pickle.",
        hint="Keep only numbers, text, dates, lists, dicts, NumPy arrays, polars frames, "
        "scikit-learn estimators, or dataclasses of those.",
    )
