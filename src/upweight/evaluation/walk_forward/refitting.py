"""The runner for steps that learn from all rows at once: a complete fit at each origin."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import UpweightWarning
from upweight.base.progress import track_progress
from upweight.data.outputs import QuantileRequest
from upweight.data.target import Target
from upweight.evaluation.walk_forward.base import BacktestChunk, Runner, RunnerOutput, RunTotals
from upweight.pipeline.dataset import SortedTable
from upweight.pipeline.fallbacks import FallbackCounts
from upweight.steps.recipe import Recipe
from upweight.workflow.fit import Fit
from upweight.workflow.workflow import Workflow


@dataclass
class RefitRunner(Runner):
    """It needs the whole table as its only chunk."""

    workflow: Workflow
    recipe: Recipe
    target: Target
    request: QuantileRequest
    leaking_columns: tuple[str, ...] = ()

    def process_chunk(self, chunk: BacktestChunk) -> RunnerOutput:
        workflow, frame, origins = self.workflow, chunk.table.frame, chunk.origins
        known_counts = origins.count_known_rows(chunk.table.ticks)
        offsets = origins.first_row + origins.offsets
        null_target = pl.lit(None, frame[workflow.target].dtype).alias(workflow.target)
        parts, fallbacks = [], FallbackCounts()
        with (
            track_progress("Backtest", len(known_counts)) as advance,
            warnings.catch_warnings(action="ignore", category=UpweightWarning),
        ):
            for known_count, stop, max_arrival in zip(
                known_counts.tolist(), offsets[1:].tolist(), origins.arrival_cutoffs, strict=True
            ):
                known = chunk.table.hide_labels(workflow.target, max_arrival)[:known_count]
                table = SortedTable.from_frame(workflow, known)
                fit = Fit.from_table(workflow, table, target=self.target)
                rows = frame[known_count:stop].with_columns(null_target)
                part, counts = fit.predict_arrays(rows, self.request, horizon=origins.is_sparse)
                parts.append(part)
                fallbacks += counts
                advance(1)
        self.leaking_columns = fit.leaking_columns

        def concatenate_parts(arrays: Iterable[Floats]) -> Floats:
            """Drop each origin's leading rows, which were passed only as input to lags."""
            pairs = zip(arrays, offsets[:-1] - known_counts, strict=True)
            return np.concatenate([values[skip_count:] for values, skip_count in pairs])

        predictions = replace(
            part,
            prediction=concatenate_parts(each.prediction for each in parts),
            undecayed=concatenate_parts(each.undecayed for each in parts),
            ablations={
                key: concatenate_parts(each.ablations[key] for each in parts)
                for key in part.ablations
            },
            bounds={
                key: concatenate_parts(each.bounds[key] for each in parts) for key in part.bounds
            },
        )
        return RunnerOutput(predictions, RunTotals(fallbacks))

    def finish_run(self, last_chunk: BacktestChunk) -> tuple[list[str], tuple[str, ...]]:
        return [], self.leaking_columns
