"""The base class of every step, and the validation that steps share.

Declare a step as a frozen dataclass. `learn`, which is optional, returns a
copy that holds what it learned. `apply` returns the new columns. The repr comes from the fields.

Both methods get a polars frame of the time, the group and the chosen columns, whose names are in
`self.names`. A returned column with the name of a chosen one replaces it; any other joins the
features. Set the class attribute `replaces = True` to drop the chosen columns.

A step is never shown the target, and naming it is refused. Each row's values must depend on that
row alone: `apply` is tried again on five single rows, and a shift or a mean over the rows given is
refused. That is a spot check, not a proof. A backtest calls your `learn` at every origin, so pass
`every=` to keep it quick. To load a saved fit that has your step, pass its class: `uw.load(path,
trusted=[YourStep])`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
import polars.selectors as cs

from upweight.base import limits
from upweight.base.arrays import Bools, Floats
from upweight.base.errors import (
    Arg,
    ColumnError,
    EstimatorError,
    ParameterError,
    format_count,
    format_list,
    format_value,
)
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.frames import check_columns_exist
from upweight.data.roles import Roles, normalize_column_names
from upweight.data.time_axis import TimeAxis

type Columns = str | Sequence[str] | pl.Expr | None

_MAX_REPR_COLUMNS = 5


@dataclass(frozen=True)
class StepContext:
    """The input of one step, as known when it is planned.

    `empty_frame` has the columns and dtypes, and no rows. `read_earliest_keys` returns the
    distinct time and group values of the earliest dates.
    """

    empty_frame: pl.DataFrame
    features: list[str]
    roles: Roles
    time_axis: TimeAxis
    read_earliest_keys: Callable[[], pl.DataFrame]


class Step:
    """Creates features. To define a step, subclass this as a frozen dataclass.

    The fields are the arguments. A field named `columns` takes names or a polars selector, and
    `self.names` lists the selected columns when the step runs. Implement `apply`, and optionally
    `learn`. Both receive the time, the group and the selected columns, and never the target.
    The repr shows the fields that differ from their defaults.

    >>> @dataclass(frozen=True, repr=False)
    ... class Square(Step):
    ...     columns: Columns
    ...
    ...     def apply(self, rows):
    ...         return rows.select(pl.col(self.names).pow(2).name.suffix("_squared"))
    >>> Square("price")
    Square('price')
    """

    # Whether the output columns replace the input columns among the features.
    replaces: ClassVar[bool] = False
    requires_numeric: ClassVar[bool] = False
    can_read_target: ClassVar[bool] = False
    # Whether what `learn` returns changes rarely as rows are added, and never changes back.
    is_piecewise_constant: ClassVar[bool] = False

    @property
    def names(self) -> tuple[str, ...]:
        """The selected column names. Empty for a selector until the step is planned."""
        columns = self._get_columns()
        return () if isinstance(columns, pl.Expr) else normalize_column_names(columns, "columns")

    @property
    def requires_learning(self) -> bool:
        """Whether the class overrides `learn`."""
        return type(self).learn is not Step.learn

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        """Return (parameter, value) for each argument that is a duration on the time axis."""
        return ()

    def plan(self, context: StepContext) -> Self:
        """Validate the step against its input, and resolve its selector to names.

        Parameters
        ----------
        context : StepContext

        Returns
        -------
        Step
            A copy whose `columns` is a tuple of names.

        Raises
        ------
        UpweightError
            If a column is missing or unusable, or a duration does not suit the time axis.
        """
        for parameter, duration in self.get_durations():
            context.time_axis.parse_duration(duration, parameter)
        if (columns := self._get_columns(MISSING)) is MISSING:
            return self
        names = self._select_columns(columns, context)
        self._validate_columns(names, context)
        return self.changed(columns=names)

    def learn(self, rows: pl.DataFrame, frequency: Floats | None) -> Self:
        """Estimate the step's state from training rows.

        Parameters
        ----------
        rows : polars.DataFrame
            The time, group and selected columns.
        frequency : ndarray of shape (row_count,), or None
            Frequency weights.

        Returns
        -------
        Step
            A copy that holds the state, made with `changed`.
        """
        return self

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Compute the step's columns. Each output row must depend on its input row only.

        Parameters
        ----------
        rows : polars.DataFrame
            The time, group and selected columns.

        Returns
        -------
        polars.DataFrame
            The new columns, for the same rows in the same order.

        Raises
        ------
        EstimatorError
            If the subclass does not override this method.
        """
        raise EstimatorError(
            f"{type(self).__name__} has no apply method.",
            hint="Define apply(self, rows), and return a polars DataFrame of the new columns.",
        )

    def changed(self, **values: Any) -> Self:
        """Return a copy with the given fields replaced."""
        return replace(self, **values)  # type: ignore[type-var]

    def _get_columns(self, default: Any = None) -> Any:
        """Return the `columns` field, which a user's subclass may omit."""
        return getattr(self, "columns", default)

    def _select_columns(self, columns: Columns, context: StepContext) -> tuple[str, ...]:
        candidates = [*context.features, *([context.roles.target] if self.can_read_target else [])]
        if columns is None:
            columns = cs.numeric()
        if not isinstance(columns, pl.Expr):
            names = self.names
        elif not columns.meta.is_column_selection():
            raise ParameterError(
                t"{self!r} was given an expression, but takes column names or a selector.",
                parameter="columns",
                hint="Add the expression to the table as a column, and name that column.",
            )
        else:
            frame = pl.DataFrame([context.empty_frame[name] for name in candidates])
            try:
                names = tuple(frame.select(columns).columns)
            except pl.exceptions.ColumnNotFoundError:
                names = ()
        if not names:
            raise ColumnError(
                t"{self!r} selects no column.",
                f"The features at this step are: {format_list(candidates, 30) or 'none'}.",
                hint="Name the columns, or remove the step.",
            )
        return names

    def _validate_columns(self, names: tuple[str, ...], context: StepContext) -> None:
        target = context.roles.target
        if target in names and not self.can_read_target:
            raise ColumnError(
                t"{self!r} reads its own row's target, {format_value(target)}, which is not known "
                t"when that row is predicted.",
                "Add a lag of the target first, and use the lagged column.",
                column=target,
                hint=t"To model the log of the target, pass {Arg('target_transform', 'log')}.",
            )
        check_columns_exist(context.empty_frame.columns, names)
        for name in names:
            if name in context.roles.weight_columns:
                raise ColumnError(
                    t"{self!r} reads {format_value(name)}, a case weight, the label time or the "
                    t"exposure, which cannot be a feature.",
                    column=name,
                    hint="Copy the column under another name, and use the copy.",
                )
            dtype = context.empty_frame[name].dtype
            if self.requires_numeric and not self._is_numeric(dtype):
                raise ColumnError(
                    t"{self!r} needs numbers, but the type of {format_value(name)} is {dtype}.",
                    column=name,
                    hint="Convert it to numbers, or exclude it from this step.",
                )

    def _is_numeric(self, dtype: pl.DataType) -> bool:
        return dtype.is_numeric()

    def __repr__(self) -> str:
        arguments: list[str] = []
        for index, field in enumerate(fields(self)):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            is_default = field.default is not MISSING and repr(value) == repr(field.default)
            if is_default or not field.repr:
                continue
            if isinstance(value, tuple | list):
                value = value[0] if len(value) == 1 else list(value)
            text = str(value) if isinstance(value, pl.Expr) else repr(value)
            if field.name == "columns" and len(self.names) > _MAX_REPR_COLUMNS:
                text = f"<{len(self.names)} columns>"
            arguments.append(text if index == 0 and not field.kw_only else f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"


def validate_count(parameter: str, value: Any, maximum: int = limits.MAX_LOOKBACK_ROWS) -> None:
    """Raise ParameterError unless `value` is an integer from 1 to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise ParameterError(
            parameter=parameter, value=value, expected=f"a whole number from 1 to {maximum:,}"
        )


def get_valid_mask(column: pl.Series) -> Bools:
    """Return a mask of the values that are neither null nor NaN."""
    if column.dtype.is_float():
        return np.asarray(~np.isnan(column.to_numpy()))
    return column.is_not_null().to_numpy() if column.has_nulls() else np.ones(len(column), bool)


def describe_rows(rows: pl.DataFrame, mask: Bools) -> str:
    """Return text such as "3 rows, the first at t=4, store='A'".

    Rows are identified by value, because their order may differ from the user's.
    """
    first_row = rows.row(int(mask.argmax()), named=True)
    count = int(mask.sum())
    values = ", ".join(f"{name}={format_value(value)}" for name, value in first_row.items())
    return f"{format_count(count, 'row')}, {'the first ' if count > 1 else ''}at {values}"


def format_duration_label(duration: Duration) -> str:
    """Format a duration for use in a column name."""
    if isinstance(duration, str):
        return duration.replace(" ", "")
    length = durations.parse_duration(duration, "duration")
    if durations.is_number(duration):
        return f"{length:.12g}"
    units = durations.MICROSECONDS
    unit = next((unit for unit in ("d", "h", "m", "s", "ms") if length % units[unit] == 0), "us")
    return f"{length / units[unit]:.12g}{unit}"
