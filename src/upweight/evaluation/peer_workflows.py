"""Workflows in a forecast backtest, which predict the forecasters' rows from the same origins.

The workflow is trained at the forecaster's origins, and scored on the same rows. It reads each
row's features as they are in the table, so give it only those that would be known at the origin. A
forecaster with `aggregate` cannot be compared in this way.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, ParameterError
from upweight.evaluation.result import Result
from upweight.evaluation.walk_forward.candidates import check_comparable
from upweight.evaluation.walk_forward.records import ModelRun
from upweight.forecast.spec import ForecasterSpec
from upweight.workflow.workflow import Workflow


@dataclass(frozen=True)
class PeerWorkflows:
    """Workflows by name, and a function that backtests them from the given origin ticks."""

    workflows: Mapping[str, Workflow]
    run_backtest: Callable[[Floats], Result]

    def check_comparable(self, forecasters: Collection[ForecasterSpec]) -> None:
        """Raise `ParameterError` unless the workflows predict the same rows as `forecasters`."""
        check_comparable("models", [*forecasters, *self.workflows.values()])
        if self.workflows and any(each.aggregate for each in forecasters):
            raise ParameterError(
                t"A Workflow predicts single rows, and a Forecaster with {Arg('aggregate')} "
                t"predicts combined ones.",
                parameter="aggregate",
                hint="Aggregate the table first, and pass it to both.",
            )

    def compute_runs(self, origin_ticks: Floats, origins: Ints, rows: Ints) -> list[ModelRun]:
        """Predict each of the input `rows` from its entry in `origins`, an index of `origin_ticks`.

        A row with n origins needs n backtests, each of which uses every nth origin.
        """
        pass_count, row_count = int(np.bincount(rows).max()), int(rows.max()) + 1
        columns: dict[str, dict[str, Floats]] = {name: {} for name in self.workflows}
        for first in range(pass_count):
            result = self.run_backtest(origin_ticks[first::pass_count])
            if result.classes is not None:
                raise ParameterError(
                    "A Workflow that predicts classes cannot be compared with a Forecaster.",
                    parameter="task",
                    hint=t"Give it {Arg('task', 'regression')}.",
                )
            scored, is_selected = result.scored.input_indices, origins % pass_count == first
            for run in result.runs:
                for name, values in ({"prediction": run.prediction} | run.bounds).items():
                    by_row = np.full(max(row_count, int(scored.max()) + 1), np.nan)
                    by_row[scored] = values
                    column = columns[run.name].setdefault(name, np.empty(len(rows)))
                    column[is_selected] = by_row[rows[is_selected]]
        return [
            ModelRun(
                run.name,
                columns[run.name].pop("prediction"),
                bounds=columns[run.name],
                description=run.description,
                notes=run.notes,
                leak=run.leak,
            )
            for run in result.runs
        ]
