"""The base class of steps that read earlier rows of the same group.

`Lag`, `Diff`, `Rolling` and `DecayedMean` work within `group`, whatever the row order. They start
from the newest value that a row may know. For an ordinary column that is the row's own. For the
target it is the newest label that has arrived, after `label_delay`.

| On daily rows, at day t | Ordinary column | Target | Target, `label_delay="3d"` |
| --- | --- | --- | --- |
| `Lag(ago="1d")` | t-1 | t-1 | Refused |
| `Diff(ago="7d")` | x(t) - x(t-7) | y(t-7) - y(t-14) | y(t-7) - y(t-14) |
| `Rolling(over="7d")` | t-6 to t | t-7 to t-1 | t-9 to t-3 |
| `Rolling(over="7d", ago="14d")` | t-20 to t-14 | t-20 to t-14 | t-20 to t-14 |
| `DecayedMean(half_life="7d")` | up to t | up to t-1 | up to t-3 |

- **`ago` counts time and `rows` counts rows.** With times 1, 2 and 4, the last row has a value one
  row back, but none one unit ago. Use `rows` for trading days.
- **`ago` follows the local calendar.** `"1d"` keeps the hour across a clock change, and `"24h"`
  does not. On month-end rows, `"1mo"` finds the previous month's end.
- **A row with too little history** is left out of training, gets a null prediction, and is counted.
  So is a row whose lag falls on a gap or on a null label. A short group never fails the panel. A
  window of rows must be full; a window of time needs one row.
- **A lag must reach past the horizon.** With `Lag("sales", ago="7d")`, `predict` can go seven days
  beyond the last label, and refuses the eighth by name. The same holds for a backtest's `every`.
  Give `Rolling` and `DecayedMean` an `ago` to go further, or use `uw.Forecaster`.
- **Each group needs one row per timestamp.** Duplicates are refused, so aggregate them first. Case
  weights play no part in history steps.
- **A fit keeps only the tail** that its steps need. Rows later than their group's last label
  continue that tail. Earlier rows passed to `predict` read only each other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import Arg, ParameterError, format_value
from upweight.data.durations import Duration
from upweight.data.frames import to_float_array
from upweight.steps.base import Columns, Step, StepContext
from upweight.steps.panel import Panel, SourceRows


@dataclass(frozen=True)
class HistoryColumn:
    """One input column in panel order. `key` is its name in the tail."""

    panel: Panel
    name: str
    key: str
    values: pl.Series

    @property
    def is_target(self) -> bool:
        return self.name == self.panel.roles.target

    @cached_property
    def floats(self) -> Floats:
        """The values, or for a non-numeric column, their indices."""
        if self.values.dtype == pl.Float64:
            return self.values.to_numpy()
        return self.panel.indices.astype(np.float64)


@dataclass(frozen=True)
class HistoryFeature:
    """One output column in input order, and a mask of the rows that have enough history."""

    values: pl.Series
    has_history: Bools


@dataclass(frozen=True, repr=False)
class HistoryStep(Step):
    """A step that implements `compute_features` instead of `apply`."""

    can_read_target: ClassVar[bool] = True
    requires_numeric: ClassVar[bool] = True

    columns: Columns

    def plan(self, context: StepContext) -> Self:
        planned, time_axis = super().plan(context), context.time_axis
        delay, target = context.roles.label_delay, context.roles.target
        if context.roles.label_time and target in planned.names:
            raise ParameterError(
                t"{self!r} reads earlier values of {format_value(target)}, which under "
                t"{Arg('label_time', context.roles.label_time)} may not have arrived.",
                hint=t"Remove the step, or replace {Arg('label_time')} by the longest delay, as "
                t"{Arg('label_delay')}.",
            )
        if delay is None or target not in planned.names:
            return planned
        delay_ticks = time_axis.parse_duration(delay, "label_delay", allow_zero=True)
        for parameter, duration in self.get_durations():
            if parameter == "ago" and time_axis.parse_duration(duration, "ago") < delay_ticks:
                raise ParameterError(
                    t"{self!r} is shorter than {Arg('label_delay', delay)} allows: that value of "
                    t"{format_value(target)} has not arrived when the row is predicted.",
                    hint=f"Use a lag of at least {format_value(delay)}.",
                )
        return planned

    def convert_column(self, values: pl.Series) -> pl.Series:
        """Cast an input column to the dtype that the tail stores."""
        if self.requires_numeric or self._is_numeric(values.dtype) or values.dtype == pl.Null:
            return pl.Series(values.name, to_float_array(values))
        return values.cast(pl.String) if values.dtype in (pl.Categorical, pl.Enum) else values

    def get_tail_namespace(self, stage_index: int) -> str:
        """Return a key prefix. Steps with the same prefix share one tail copy of a column."""
        return "shared"

    def compute_features(self, column: HistoryColumn) -> Iterator[HistoryFeature]:
        """Yield the features derived from one input column."""
        raise NotImplementedError

    def get_required_history(self, column: HistoryColumn) -> tuple[list[Duration], int]:
        """Return the maximum lookback, as durations to add up and then a number of rows."""
        raise NotImplementedError

    def build_tail_columns(self, column: HistoryColumn, indices: Ints) -> dict[str, pl.Series]:
        """Return the columns that the tail must store for the panel rows at `indices`."""
        return {column.key: column.values.gather(indices)}

    def _is_numeric(self, dtype: pl.DataType) -> bool:
        return dtype.is_numeric() or dtype == pl.Boolean

    def _build_feature(
        self,
        column: HistoryColumn,
        suffix: str,
        output: Floats,
        has_history: Bools,
        latest: SourceRows,
        lookup_ticks: Floats | None = None,
    ) -> HistoryFeature:
        """Convert `output` to input order, with nulls where the label at `latest` is unknown."""
        panel = column.panel
        output, has_history = panel.to_input_order(output), panel.to_input_order(has_history)
        if column.is_target:
            is_unknown = panel.find_unknown_labels(self, latest, lookup_ticks)
            has_history = has_history if is_unknown is None else has_history & ~is_unknown
        output[~has_history] = np.nan
        values = pl.Series(output, nan_to_null=True)
        if column.values.dtype != pl.Float64:
            values = column.values.gather(values.cast(pl.Int64))
        return HistoryFeature(values.alias(f"{column.name}_{suffix}"), has_history)


def to_sequence(value: Any) -> Sequence[Any]:
    """Convert None, a scalar or a collection to a sequence."""
    if value is None:
        return ()
    if isinstance(value, np.ndarray):
        return list(value.tolist())
    return value if isinstance(value, list | tuple | range) else (value,)
