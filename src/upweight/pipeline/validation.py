"""Checks that a workflow applies to its data."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Bools, Floats
from upweight.base.errors import (
    Arg,
    DataError,
    LimitError,
    ParameterError,
    format_count,
    format_list,
    format_value,
)
from upweight.data.outputs import QuantileRequest
from upweight.data.roles import GroupIndex, Roles
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import (
    TimeHistory,
    check_minutes_unit,
    check_packed_dates,
    check_stray_times,
)
from upweight.decay import Decay
from upweight.online.timeline import Timeline
from upweight.pipeline.dataset import SortedTable, TrainingRows
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.base import get_valid_mask


@dataclass(frozen=True)
class UpdateGuard:
    """Rejects the labelled rows of an update that the fit may already contain."""

    roles: Roles
    groups: GroupIndex
    last_label_ticks: Floats  # by group index
    time_dtype: pl.DataType
    same_time: bool  # whether a row may have the same time as its group's last label
    last_arrival_ticks: Floats | None  # by group index; None if a late label cannot be accepted

    def check_table(self, table: SortedTable, target: Target) -> None:
        """Raise `DataError` if a labelled row is not later than its group's last label."""
        group = self.groups.get_indices(table.frame)
        last_ticks = np.where(group >= 0, self.last_label_ticks[group], -np.inf)
        is_stale = table.ticks < last_ticks if self.same_time else table.ticks <= last_ticks
        is_stale &= ~np.isnan(table.encode_labels(target))
        if table.arrivals is not None and self.last_arrival_ticks is not None:
            self._check_arrivals(table, is_stale, self.last_arrival_ticks[group])
            return
        if not is_stale.any():
            return
        if table.arrivals is not None:
            raise DataError(
                f"The update has {format_count(int(is_stale.sum()), 'label')} of earlier rows, "
                "whose lags or rolling features cannot be built again.",
                hint="Fit again on all the rows, or compute those features before fitting.",
            )
        index = int(is_stale.argmax())
        key = format_list(table.frame.select(self.roles.key_columns).row(index))
        last_time = table.time_axis.to_times(last_ticks[index : index + 1], self.time_dtype)[0]
        scope = " of its group" if self.roles.group else ""
        can_allow = (table.ticks == last_ticks)[is_stale].all()
        alternative = t" For more rows at that last time, pass {Arg('same_time', True)}."
        raise DataError(
            f"The update has {format_count(int(is_stale.sum()), 'row')} no later than labels that "
            "the fit already has, so they could count twice.",
            f"The first is ({key}), and the last label{scope} is at {format_value(last_time)}.",
            column=self.roles.time,
            hint=t"Pass only later rows, or fit again on all of them."
            t"{alternative if can_allow else ''}",
        )

    def _check_arrivals(self, table: SortedTable, is_earlier: Bools, last_arrivals: Floats) -> None:
        """An earlier row is new if its label arrived after every other of its group."""
        assert table.arrivals is not None
        is_before = np.less if self.same_time else np.less_equal
        if (is_stale := is_earlier & is_before(table.arrivals, last_arrivals)).any():
            index, name = int(is_stale.argmax()), self.roles.label_time
            key = format_list(table.frame.select(*self.roles.key_columns, name).row(index))
            can_allow = (table.arrivals == last_arrivals)[is_stale].all()
            alternative = t" For more labels at that label time, pass {Arg('same_time', True)}."
            raise DataError(
                f"The update has {format_count(int(is_stale.sum()), 'label')} whose "
                f"{format_value(name)} is no later than that of labels in the fit, so it may count "
                "them twice.",
                f"The first is at {key}.",
                column=name,
                hint=t"Pass only the labels that arrived since the last update."
                t"{alternative if can_allow else ''}",
            )


def check_times(spec: WorkflowSpec, time_axis: TimeAxis, ticks: Floats) -> None:
    """Check the sorted `ticks`, and that every duration in `spec` suits them."""
    check_packed_dates(time_axis, ticks)
    if isinstance(spec.decay, Decay):
        spec.decay.validate_time_axis(time_axis, ticks)
    check_minutes_unit(spec.label_delay, "label_delay", time_axis, ticks)
    for step in spec.steps:
        for parameter, duration in step.get_durations():
            check_minutes_unit(duration, parameter, time_axis, ticks)


def check_time_gaps(
    table: SortedTable, target_name: str, timeline: Timeline, *, is_update: bool = False
) -> None:
    """Raise `DataError` if a labelled row is far beyond the others and those of `timeline`."""
    ticks, row_indices = table.ticks, table.input_indices
    if not (is_labelled := get_valid_mask(table.frame[target_name])).all():
        ticks = ticks[is_labelled]
        row_indices = (
            np.flatnonzero(is_labelled) if row_indices is None else row_indices[is_labelled]
        )
    history = None
    if not np.isnan(timeline.first_tick):
        history = TimeHistory(timeline.first_tick, timeline.last_tick, timeline.gap_count + 1)
    times = table.input_frame[table.time_axis.name]
    check_stray_times(
        table.time_axis, times, ticks, row_indices, history=history, is_update=is_update
    )


def check_per_group_size(group_count: int, column_count: int, target: Target) -> None:
    """Raise `LimitError` if a linear model for each group would need too much memory."""
    models_per_group = target.class_count if target.class_count > 2 else 1
    element_count = models_per_group * (column_count + 2) ** 2
    max_groups = min(limits.MAX_PER_GROUP_ELEMENTS // element_count, limits.MAX_PER_GROUP_GROUPS)
    if group_count > max_groups:
        classes = f" and each of {models_per_group} classes" if models_per_group > 1 else ""
        raise LimitError(
            t"{Arg('per_group', True)} would fit {format_count(column_count, 'column')} for each "
            t"of {format_count(group_count, 'group')}{classes}. At that width the limit is "
            t"{format_count(max_groups, 'group')}.",
            hint=t"Use fewer features, fit the groups in several parts, or omit {Arg('per_group')} "
            t"to pool them.",
        )


def check_intervals_supported(request: QuantileRequest, target: Target) -> None:
    """Raise `ParameterError` if intervals or quantiles are requested for a classification."""
    if request and target.classes is not None:
        parameter = Arg("level" if request.levels else "quantiles")
        raise ParameterError(
            t"{parameter} gives intervals around a number, and {format_value(target.name)} is "
            t"being predicted as classes.",
            hint=t"Read the probability columns instead, or fit with {Arg('task', 'regression')}.",
        )


def check_has_training_rows(
    rows: TrainingRows,
    excluded_counts: dict[str, int],
    spec: WorkflowSpec,
    table: SortedTable | None = None,
) -> None:
    """Raise `DataError` if `rows` is empty, giving the reasons in `excluded_counts`."""
    if len(rows):
        return
    if table:  # a mistyped duration is a more specific cause
        check_times(spec, table.time_axis, table.ticks)
    causes = ", ".join(f"{n:,} with {reason}" for reason, n in excluded_counts.items() if n)
    raise DataError(
        f"No row can be used to learn {format_value(spec.target)}: there are {causes}.",
        column=spec.target,
        hint="Check the target column, the case weights, and the length of the lags.",
    )
