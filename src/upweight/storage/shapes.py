"""Validate the arrays of a loaded fit against the shapes that its classes declare."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import DECLARATIONS_BY_CLASS, ShapeChecker, get_field_values

_DTYPES: dict[Any, type] = {Floats: np.float64, Ints: np.int64, Bools: np.bool_}


def validate_shapes(value: Any, sizes: dict[str, Any]) -> None:
    """Call `check_shapes` on each stored object in `value`, parents first.

    Raises
    ------
    ValueError
        If an array has an unexpected shape, or a dtype other than its field's annotation.
    """
    if type(value) not in DECLARATIONS_BY_CLASS:
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                validate_shapes(item, sizes)
        return
    checker, values = ShapeChecker(value, sizes), get_field_values(value)
    for field in fields(value) if is_dataclass(value) else ():
        if field.type in _DTYPES and (dtype := values[field.name].dtype) != _DTYPES[field.type]:
            raise ValueError(f"{type(value).__name__}.{field.name} has dtype {dtype}")
    if check_shapes := getattr(value, "check_shapes", None):
        check_shapes(checker)
    for child in values.values():
        validate_shapes(child, checker.get_sizes_for(child))
