"""The natural logarithm of a feature."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
import polars as pl

from upweight.base.errors import DataError, ParameterError, format_value
from upweight.base.stored import stored
from upweight.data.frames import to_float_array
from upweight.steps.base import Columns, Step, describe_rows


@stored
@dataclass(frozen=True, repr=False)
class Log(Step):
    """Replace each column x by ln(x + offset), named like "log_price". A null stays null.

    For the target, pass `target_transform="log"` to the workflow instead.

    Parameters
    ----------
    columns : str, list of str or polars selector
    offset : float

    Raises
    ------
    DataError
        When applied, if x + offset is not positive.
    """

    replaces: ClassVar[bool] = True
    requires_numeric: ClassVar[bool] = True

    columns: Columns
    _: KW_ONLY
    offset: float = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.offset, Real) and math.isfinite(self.offset)):
            raise ParameterError(parameter="offset", value=self.offset, expected="a finite number")

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        outputs = {}
        for name in self.names:
            values = to_float_array(rows[name]) + self.offset
            if (is_invalid := values <= 0).any():
                others = [other for other in self.names if other not in (name, rows.columns[0])]
                location = describe_rows(rows.drop(others), is_invalid)
                min_offset = self.offset - np.nanmin(values)
                raise DataError(
                    t"{self!r} cannot take the log of a value that is not above zero.",
                    f"{format_value(name)} has one in {location}.",
                    column=name,
                    hint=f"Give the step an offset above {min_offset:g}, or drop those rows.",
                )
            outputs[f"log_{name}"] = np.log(values)
        return pl.DataFrame(outputs, nan_to_null=True)
