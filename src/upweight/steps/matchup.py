"""Two columns of participants that share one effect per participant."""

from dataclasses import dataclass
from typing import ClassVar, Self

import polars as pl

from upweight.base.errors import ColumnError, DataError, ParameterError, format_value
from upweight.base.stored import stored
from upweight.data.frames import get_column_kind
from upweight.data.roles import COLUMN_NAME_HINT
from upweight.steps.base import Step, StepContext, describe_rows


@stored
@dataclass(frozen=True, repr=False)
class Matchup(Step):
    """Give each participant one effect, with the sign +1 in column `a` and -1 in column `b`.

    With a win as the target, this is the Bradley-Terry model. The columns need not be features.

    Parameters
    ----------
    a, b : str
        Columns of names or integer identifiers.

    Raises
    ------
    DataError
        When applied, if a row has the same participant in both columns.
    """

    replaces: ClassVar[bool] = True

    a: str
    b: str

    def __post_init__(self) -> None:
        for parameter, value in ("a", self.a), ("b", self.b):
            if not isinstance(value, str):
                raise ParameterError(
                    parameter=parameter,
                    value=value,
                    expected="a column name",
                    hint=COLUMN_NAME_HINT,
                )
        if self.a == self.b:
            raise ParameterError(
                f"Matchup needs two different columns, but got {format_value(self.a)} twice.",
                parameter="b",
                value=self.b,
            )

    @property
    def names(self) -> tuple[str, ...]:
        return self.a, self.b

    def plan(self, context: StepContext) -> Self:
        self._validate_columns(self.names, context)
        return self

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        a, b = (self._read_participants(rows[name]) for name in self.names)
        if (is_invalid := (a == b).fill_null(False)).any():
            raise DataError(
                t"{self!r} has a participant who plays itself.",
                f"Both columns are equal in {describe_rows(rows, is_invalid.to_numpy())}.",
                column=self.b,
                hint="Correct or drop those rows.",
            )
        return pl.DataFrame([a, b])

    def _read_participants(self, column: pl.Series) -> pl.Series:
        """Return `column` as text. pandas stores integers with missing values as floats."""
        if column.dtype.is_float() and ((column := column.fill_nan(None)) % 1 == 0).all():
            column = column.cast(pl.Int64)
        if column.dtype.is_float() or get_column_kind(column) not in ("text", "numbers"):
            raise ColumnError(
                t"{self!r} needs names or integers, but the type of {format_value(column.name)} "
                t"is {column.dtype}.",
                column=column.name,
                hint="Name the two columns that identify the participants.",
            )
        return column.cast(pl.String)

    def __repr__(self) -> str:
        return f"Matchup({self.a!r}, {self.b!r})"
