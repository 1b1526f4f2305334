"""Run a recipe's stages, in order, over one frame."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import polars as pl

from upweight.base.errors import DataError, EstimatorError, format_value
from upweight.data.frames import to_float_array
from upweight.data.roles import Roles
from upweight.data.time_axis import TimeAxis
from upweight.steps.base import Step, get_valid_mask
from upweight.steps.history import HistoryColumn, HistoryStep
from upweight.steps.panel import Panel, get_labels
from upweight.steps.validation import apply_step, check_row_independence


class StageRunner:
    """Accumulates the stages' columns in `frame`, and in `has_history` the rows that have them.

    `create_panel` is called once, when the first history step runs.
    """

    def __init__(
        self,
        rows: pl.DataFrame,
        roles: Roles,
        time_axis: TimeAxis,
        create_panel: Callable[[], Panel],
        screens_labels: bool,
    ) -> None:
        self.frame = rows
        self.has_history = np.ones(rows.height, dtype=bool)
        self._rows, self._roles, self._time_axis = rows, roles, time_axis
        self._create_panel, self._screens_labels = create_panel, screens_labels
        self._stage_index = 0
        self._stage_by_output: dict[str, int] = {}
        self._history_columns: dict[str, HistoryColumn] = {}

    @cached_property
    def panel(self) -> Panel:
        return self._create_panel()

    def iterate_history_columns(self, step: HistoryStep) -> Iterator[HistoryColumn]:
        """Yield the step's input columns, merged with the tail."""
        namespace = step.get_tail_namespace(self._stage_index)
        for name in step.names:
            # Saved fits contain these keys.
            key = f"{self._stage_by_output.get(name, '')}/{namespace}/{name}"
            if key not in self._history_columns:
                is_target = name == self._roles.target
                column = get_labels(self._rows, self._roles) if is_target else self.frame[name]
                values = self.panel.merge_column(key, step.convert_column(column))
                if is_target and self._screens_labels:
                    values = self.panel.screen_labels(values)
                self._history_columns[key] = HistoryColumn(self.panel, name, key, values)
            yield self._history_columns[key]

    def learn_step(self, step: Step) -> Step:
        """Call `step.learn` on the rows that the model can train on."""
        roles = self._roles
        is_used = self.has_history & get_valid_mask(get_labels(self._rows, roles))
        frequency = to_float_array(self._rows[roles.frequency]) if roles.frequency else None
        if frequency is not None:
            is_used &= frequency > 0
        if not is_used.any():
            raise DataError(
                t"{step!r} has nothing to learn from: no row has both a label and enough history.",
                hint="Add rows, or use shorter lags.",
            )
        rows = self._select_inputs(step).filter(is_used)
        learned = step.learn(rows, None if frequency is None else frequency[is_used])
        if not isinstance(learned, Step):
            raise EstimatorError(
                f"{type(step).__name__}.learn returned {format_value(learned)}, not a step.",
                hint="End it with `return self.changed(name=value)`.",
            )
        return learned

    def compute_outputs(self, step: Step) -> list[pl.Series]:
        """Return the step's output columns, and update `has_history`."""
        if not isinstance(step, HistoryStep):
            rows = self._select_inputs(step)
            output = apply_step(step, rows)
            check_row_independence(step, rows, output)
            return output.get_columns()
        outputs = []
        for column in self.iterate_history_columns(step):
            # A null that comes from an input feature is imputed later, like any other.
            is_imputable = not column.is_target and column.name not in self._stage_by_output
            for feature in step.compute_features(column):
                outputs.append(feature.values)
                missing_count = len(feature.has_history) - np.count_nonzero(feature.has_history)
                if is_imputable or feature.values.null_count() == missing_count:
                    self.has_history &= feature.has_history
                else:
                    self.has_history &= get_valid_mask(feature.values)
        return outputs

    def finish_stage(self, outputs: list[pl.Series], names: list[str]) -> None:
        """Add `outputs` to `frame` under `names`, and move to the next stage."""
        renamed = [column.alias(name) for column, name in zip(outputs, names, strict=True)]
        self.frame = self.frame.with_columns(renamed)
        self._stage_by_output |= dict.fromkeys(names, self._stage_index)
        self._stage_index += 1

    def _select_inputs(self, step: Step) -> pl.DataFrame:
        """Return the local time, the group and the step's columns."""
        names = dict.fromkeys([*self._roles.key_columns, *step.names])
        columns = {name: self.frame[name] for name in names}
        columns[self._roles.time] = self._time_axis.to_local_zone(columns[self._roles.time])
        return pl.DataFrame(columns)
