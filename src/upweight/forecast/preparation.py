"""The stages that turn a user's rows into a regular panel, shared by fit, update and backtest."""

import numpy as np

from upweight.base.arrays import Ints
from upweight.base.errors import Arg, DataError, format_value
from upweight.data.roles import GroupIndex
from upweight.data.time_validation import (
    TimeHistory,
    check_packed_dates,
    check_stray_times,
    find_early_times,
)
from upweight.forecast.aggregation import AggregationState, aggregate_table, fill_empty_steps
from upweight.forecast.frequency import Frequency
from upweight.forecast.frequency_inference import infer_frequency
from upweight.forecast.panel import (
    Panel,
    check_has_labels,
    format_row_keys,
    make_old_rows_error,
    read_targets,
    to_index,
)
from upweight.forecast.spec import ForecasterSpec
from upweight.pipeline.dataset import SortedTable


def prepare_panel(
    table: SortedTable, spec: ForecasterSpec, allow_gap: bool
) -> tuple[Panel, Frequency, AggregationState | None]:
    """Validate a fit's times, infer their frequency, and return its regular panel."""
    check_packed_dates(table.time_axis, table.ticks, is_continued=True)
    if not allow_gap:
        check_labelled_times(table, spec)
    panel, aggregation = create_panel(table, spec)
    frequency = infer_frequency(panel, panel.labelled)
    panel, aggregation = regularize_panel(panel, frequency, aggregation)
    return panel, frequency, aggregation


def check_labelled_times(
    table: SortedTable, spec: ForecasterSpec, history: TimeHistory | None = None
) -> None:
    """Reject a stray time among the labelled rows. `history` is the fit's, in an update."""
    rows, indices = to_index(~np.isnan(read_targets(table, spec.target))), table.input_indices
    indices = (np.arange(len(table.ticks)) if indices is None else indices)[rows]
    check_stray_times(
        table.time_axis,
        table.input_frame[spec.time],
        table.ticks[rows],
        indices,
        history=history,
        is_update=history is not None,
    )
    if spec.aggregate != "sum" or history is not None:
        return
    if cause := find_early_times(table.time_axis, table.ticks[rows]):
        row = int(indices[0])
        time = format_value(table.input_frame[spec.time][row])
        raise DataError(
            cause,
            f"The first is row {row:,} (counting from 0), which holds {time}.",
            column=spec.time,
            hint=t"Correct that time. If the gap is real, pass {Arg('allow_gap', True)}.",
        )


def create_panel(
    table: SortedTable, spec: ForecasterSpec, groups: GroupIndex | None = None
) -> tuple[Panel, AggregationState | None]:
    """Index a complete table, after aggregating it if `spec` says so."""
    check_has_labels(read_targets(table, spec.target), spec.target)
    if not spec.aggregate:
        return Panel.from_table(table, spec, groups), None
    aggregated, state = aggregate_table(table, spec)
    assert aggregated
    return Panel.from_table(aggregated, spec, groups), state


def regularize_panel(
    panel: Panel, frequency: Frequency, state: AggregationState | None
) -> tuple[Panel, AggregationState | None]:
    """Snap times onto their steps and, for sums, add zeros for the steps with no row."""
    panel = panel.snap_times(frequency)
    if state and panel.spec.aggregate == "sum":
        return fill_empty_steps(panel, frequency, state)
    return panel, state


def check_rows_are_later(panel: Panel, frequency: Frequency, last_steps: Ints) -> None:
    """Reject an update's labelled rows up to their series' entry in `last_steps`."""
    rows, steps = panel.table.frame[panel.labelled], panel.to_steps(frequency, panel.labelled)
    if (steps < 0).any():
        first_tick = frequency.to_ticks(np.zeros(1, np.int64))
        first_time = panel.time_axis.to_times(first_tick, panel.times.dtype)
        raise DataError(
            f"The update has rows from before {format_value(first_time[0])}, where the fit begins.",
            f"They are {format_row_keys(rows.filter(steps < 0), panel.spec.roles)}.",
            hint="Drop them, or fit again on all the rows.",
        )
    last_steps = np.append(last_steps, np.full(len(panel.groups) - len(last_steps), -1))
    if (is_old := steps <= last_steps[panel.series[panel.labelled]]).any():
        raise make_old_rows_error(rows.filter(is_old), panel.spec.roles)
