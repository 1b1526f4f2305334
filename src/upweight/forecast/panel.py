"""A user's table as a panel of series, and as the arrays that the model reads.

In `predict`, a row or value that `future` lacks is an error that names the rows. Other rows are
ignored. `update` takes rows later than their own series' last, and keeps the fit's step and season.
It equals a new linear fit when the rows are later than all before and `season` is given.

Special cases in the data are handled as follows.

- **A missing step, or a null target**: Unknown, not zero. If no row means no sales, add the zeros.
- **A series that starts late, or has two rows**: It starts from the panel's seasonal shape and
  noise, on its own scale.
- **A series that ends early**: It is forecast for the panel's next steps, with wider intervals.
  Drop a series that is discontinued.
- **Over a tenth of the values are zero**: Intermittent demand, unless the zeros follow a cycle or
  the features. Quantiles of counts are whole numbers.
- **A run of zeros in a series that had none, or under one run per 100 rows**: An outage: ignored
  for up to one cycle, and noted. A longer run is a new level.
- **A feature value of 0 or 1, or a category, under which the target is zero**: A closure: the
  forecast and its quantiles are zero, and those rows change no level.
- **A number whose effect is curved, or differs by hour or weekday**: Learned, for the first six
  numeric features.
- **`Holidays("US")`**: Each holiday has its own effect, added to a shared one.
- **A date that spikes or dips every year, in daily rows**: Learned from its second occurrence, with
  no feature.
- **A constant series**: A constant forecast.
- **A series that was never negative**: No forecast or bound below zero.
- **An outlier**: A value over 5 typical changes from its forecast, or up to 15 in a series that
  often spikes, is mostly ignored. A second like it is accepted.
- **A null feature, or a lag with too little history**: Filled with that feature's mean so far, and
  counted.
- **A feature that rebuilds the target**: Named in a warning and in the verdict, as [a
  leak][upweight.data.leakage].
- **A time twice in a series**: An error, unless `aggregate` is given.
- **A time far beyond the rest, such as 2204 for 2024**: An error in `fit` and `update`, and a
  warning in a backtest. `allow_gap=True` accepts [a real gap][upweight.data.time_validation].
- **Integers that pack a date, such as 20240131 or 202452**: An error: convert them to dates.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, view_read_only
from upweight.base.errors import Arg, DataError, format_count, format_list, format_value
from upweight.data.frames import Frame, to_float_array
from upweight.data.roles import MIN_MEAN_RUN_LENGTH, GroupIndex, Roles, find_key_runs
from upweight.data.time_axis import TimeAxis
from upweight.forecast.frequency import Frequency
from upweight.forecast.spec import ForecasterSpec
from upweight.pipeline.dataset import SortedTable
from upweight.pipeline.spec import WorkflowSpec


@dataclass(frozen=True)
class PanelRows:
    """Labelled rows, sorted by step and then by series. Both indices are int32, to save memory."""

    series: Ints
    steps: Ints
    y: Floats
    x: Floats
    past: Floats | None = None  # the values of `past_features`

    def __post_init__(self) -> None:
        object.__setattr__(self, "y", view_read_only(self.y))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Bools | Ints) -> PanelRows:
        def select(values: Any) -> Any:
            if isinstance(rows, slice):
                return values[rows]
            return (
                values.take(rows, axis=0)
                if values.size
                else np.empty((len(rows), *values.shape[1:]), values.dtype)
            )

        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        past = None if self.past is None else select(self.past)
        return PanelRows(
            select(self.series), select(self.steps), select(self.y), select(self.x), past
        )


@dataclass(frozen=True)
class Panel:
    """A table in time order, with each row's target and series."""

    spec: ForecasterSpec
    table: SortedTable
    groups: GroupIndex
    y: Floats  # NaN where unlabelled
    series: Ints  # -1 for a group that is not in `groups`

    @classmethod
    def from_table(
        cls, table: SortedTable, spec: ForecasterSpec, groups: GroupIndex | None = None
    ) -> Self:
        """Index a table. The groups of its labelled rows are added to `groups`."""
        y = read_targets(table, spec.target)
        keys, labelled, key_indices = table.frame, to_index(~np.isnan(y)), None
        if table.input_indices is not None:  # an input that is sorted by group has few keys to hash
            offsets = find_key_runs(table.input_frame, spec.roles.group)
            if len(offsets) * MIN_MEAN_RUN_LENGTH < len(y):
                keys = table.input_frame[offsets[:-1]]
                runs = np.arange(len(offsets) - 1, dtype=np.int32)
                key_indices = runs.repeat(np.diff(offsets)).take(table.input_indices)
                if not isinstance(labelled, slice):
                    labelled = np.flatnonzero(np.bincount(key_indices[labelled]))
        labelled_keys = keys if isinstance(labelled, slice) else keys[labelled]
        if groups is None:
            groups = GroupIndex.from_frame(labelled_keys, spec.roles.group)
        elif labelled_keys.height:
            groups = groups.add_groups(labelled_keys)
        series: Any = groups.get_indices(keys).astype(np.int32)
        return cls(
            spec, table, groups, y, series if key_indices is None else series.take(key_indices)
        )

    @property
    def time_axis(self) -> TimeAxis:
        return self.table.time_axis

    @property
    def times(self) -> pl.Series:
        return self.table.frame[self.spec.time]

    @cached_property
    def labelled(self) -> slice | Ints:
        """An index of the labelled rows."""
        return to_index(~np.isnan(self.y))

    def to_steps(self, frequency: Frequency, rows: slice | Ints) -> Ints:
        """Return the step of each of `rows`."""
        return frequency.to_steps(self.times[rows], self.table.ticks[rows], self.series[rows])

    def snap_times(self, frequency: Frequency) -> Self:
        """Return this panel with the times that are slightly off their step moved onto it."""
        table = self.table
        if (ticks := frequency.snap_ticks(table.ticks, self.series)) is None:
            return self
        if table.input_indices is not None:
            ticks = ticks[np.argsort(table.input_indices)]
        frame = table.input_frame.with_columns(self.time_axis.to_times(ticks, self.times.dtype))
        return self.from_table(load_table(self.spec, frame, self.time_axis), self.spec, self.groups)

    def build_rows(self, steps: Ints, x: Floats) -> PanelRows:
        """Sort the labelled rows, given their steps and features. A repeated step is an error."""
        series, y = self.series[self.labelled], self.y[self.labelled]
        columns = [to_float_array(self.table.frame[name]) for name in self.spec.past_features]
        past = np.column_stack(columns)[self.labelled] if columns else None
        rows = PanelRows(series, steps, y, np.ascontiguousarray(x), past)
        keys = steps * np.int64(len(self.groups))
        keys += series
        if (keys[1:] > keys[:-1]).all():
            return rows
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        if (is_repeat := keys[1:] == keys[:-1]).any():
            repeats = self.table.frame[self.labelled][order[1:][is_repeat]]
            raise _make_repeat_error(repeats, self.spec)
        del keys
        return rows[order]


def load_table(spec: ForecasterSpec, data: Frame, time_axis: TimeAxis | None = None) -> SortedTable:
    """Validate and sort the columns that a forecaster reads."""
    return SortedTable.from_frame(get_reader_spec(spec), data, time_axis)


def get_reader_spec(spec: ForecasterSpec) -> WorkflowSpec:
    """Return a workflow that reads the same columns as a forecaster."""
    return replace(spec.to_workflow(), features=[*(spec.features or ()), *spec.past_features])


def read_targets(table: SortedTable, target: str) -> Floats:
    """Return the target in time order, with NaN where it is missing."""
    if table.frame.schema[target] == pl.Float64:  # needs no check and, without nulls, no copy
        return to_float_array(table.frame[target])
    return table.sort_values(to_float_array(table.input_frame[target]))


def check_has_labels(y: Floats, target: str, qualifier: str = "") -> None:
    """Raise `DataError` if every value of `y` is NaN."""
    if np.isnan(y).all():
        raise DataError(
            f"{format_value(target)} is null in every row{qualifier}, which leaves nothing to "
            "learn.",
            column=target,
            hint=t"Check that {Arg('target')} names the right column.",
        )


def to_index(mask: Bools) -> slice | Ints:
    """Convert a mask to an index, which is a slice (and copies nothing) if all are true."""
    return slice(None) if mask.all() else np.flatnonzero(mask)


def concat_rows(earlier: pl.DataFrame, later: pl.DataFrame, time_axis: TimeAxis) -> pl.DataFrame:
    """Append rows to `earlier`, keeping its columns, and its dtypes where they still fit."""
    later = pl.DataFrame([later[name] for name in earlier.columns])
    if later.dtypes == earlier.dtypes:
        return earlier.vstack(later).rechunk()
    times = time_axis.to_local_zone(later[time_axis.name]).cast(earlier.schema[time_axis.name])
    later = later.with_columns(times)
    string_dtypes = {
        name: pl.String
        for name, dtype in earlier.schema.items()
        if dtype != later.schema[name] and dtype in (pl.String, pl.Categorical, pl.Enum)
    }
    parts = [part.cast(string_dtypes) for part in (earlier, later)]  # type: ignore[arg-type]
    return pl.concat(parts, how="vertical_relaxed")


def format_row_keys(rows: pl.DataFrame, roles: Roles) -> str:
    """Format the time and group of the first three rows."""
    keys = [f"({format_list(key)})" for key in rows.select(roles.key_columns).head(3).iter_rows()]
    return ", ".join(keys) + (f" and {rows.height - 3:,} more" if rows.height > 3 else "")


def make_old_rows_error(rows: pl.DataFrame, roles: Roles) -> DataError:
    """Return the error for update rows that are no later than their series' last."""
    return DataError(
        f"The update has {format_count(rows.height, 'row')} no later than what the fit already "
        "has of their series, so they could count twice.",
        f"They are {format_row_keys(rows, roles)}.",
        hint="Pass only later rows, or fit again on all of them.",
    )


def _make_repeat_error(rows: pl.DataFrame, spec: ForecasterSpec) -> DataError:
    roles = spec.roles
    scope = f" within a {format_list(roles.group)}" if roles.group else ""
    option = Arg("step") if spec.aggregate else Arg("aggregate", "sum")
    return DataError(
        f"{format_value(roles.time)} repeats{scope} in {format_count(rows.height, 'row')}, and a "
        "series has one value at each time.",
        f"The repeats are {format_row_keys(rows, roles)}.",
        column=roles.time,
        hint=t"If the rows are different series, add the columns that tell them apart to "
        t"{Arg('group')}. Otherwise drop the repeats, or combine them with {option}.",
    )
