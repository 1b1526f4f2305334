"""The step that every backtest of workflows takes on each chunk. A frame is a single chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.data.frames import Frame, FrameFormat
from upweight.data.roles import GroupIndex
from upweight.evaluation.result import Result
from upweight.evaluation.scoring.arrived_labels import ArrivedLabels
from upweight.evaluation.walk_forward.base import (
    BacktestChunk,
    Runner,
    RunTotals,
    format_fallback_notes,
)
from upweight.evaluation.walk_forward.candidates import select_common_loss
from upweight.evaluation.walk_forward.records import (
    LabelHistory,
    ModelRun,
    PredictedRows,
    get_actual_values,
    get_exposure,
)
from upweight.evaluation.walk_forward.replay import BacktestReplay


class ChunkPredictions(NamedTuple):
    """The output of one chunk. Lists have one entry per runner."""

    labels: LabelHistory
    rows: PredictedRows
    runs: list[ModelRun]
    totals: list[RunTotals]


@dataclass
class BacktestState[R: Runner]:
    """A runner for each workflow. The baselines use the groups and labels of `reference_index`."""

    names: list[str]
    runners: list[R]
    reference_index: int
    arrived_labels: ArrivedLabels = field(default_factory=ArrivedLabels, kw_only=True)

    def process_chunk(self, chunks: Sequence[BacktestChunk]) -> ChunkPredictions:
        """Advance each runner over its version of the chunk."""
        outputs = [
            each.process_chunk(chunk) for each, chunk in zip(self.runners, chunks, strict=True)
        ]
        chunk = chunks[self.reference_index]
        table, origins, first_row = chunk.table, chunk.origins, chunk.origins.first_row
        actual = get_actual_values(table, chunk.target)
        frequency = table.read_case_weights(chunk.recipe.roles)[1]
        labels, group = self.add_labels(
            chunk, actual, frequency, outputs[self.reference_index].group
        )
        known_counts = origins.count_known_rows(labels.ticks)
        input_indices, exposure = table.input_indices, get_exposure(table, chunk.target)
        rows = PredictedRows(
            table.frame[first_row:],
            np.arange(first_row, len(actual))
            if input_indices is None
            else input_indices[first_row:],
            table.ticks[first_row:],
            group[first_row:],
            actual[first_row:],
            None if frequency is None else frequency[first_row:],
            origins.broadcast_to_rows(known_counts),
            table.ticks[first_row:] - origins.broadcast_to_rows(labels.ticks[known_counts - 1]),
            exposure=None if exposure is None else exposure[first_row:],
        )
        rows = self.process_arrivals(chunk, group, rows) or rows
        runs = [
            ModelRun.from_predictions(name, runner.workflow, output.predictions)
            for name, runner, output in zip(self.names, self.runners, outputs, strict=True)
        ]
        return ChunkPredictions(labels, rows, runs, [output.totals for output in outputs])

    def process_arrivals(
        self, chunk: BacktestChunk, group: Ints, rows: PredictedRows | None = None
    ) -> PredictedRows | None:
        """Under `label_time`, add the chunk's labels, and return `rows` with their baselines."""
        table, origins, arrived = chunk.table, chunk.origins, self.arrived_labels
        if table.arrivals is None:
            return None
        actual = get_actual_values(table, chunk.target)
        frequency = table.read_case_weights(chunk.recipe.roles)[1]
        exposure = get_exposure(table, chunk.target)
        labels = arrived.add_labels(
            LabelHistory.from_rows(table.ticks, group, actual, frequency, table.arrivals, exposure)
        )
        assert labels.arrivals is not None
        label_origins = origins.find_first_origins(labels.ticks, labels.arrivals)
        class_count = 0 if chunk.target.classes is None else len(chunk.target.classes)
        if rows is not None:
            row_origins = origins.broadcast_to_rows(np.arange(len(origins.ticks)))
            rows = arrived.attach_baselines(rows, row_origins, label_origins, class_count)
        arrived.discard_superseded(label_origins < len(origins.arrival_cutoffs), class_count)
        return rows

    def add_labels(
        self, chunk: BacktestChunk, actual: Floats, frequency: Floats | None, group: Ints | None
    ) -> tuple[LabelHistory, Ints]:
        """Return the labels for the chunk's baselines, and its rows' group indices."""
        if group is None:
            frame = chunk.table.frame
            group = GroupIndex.from_frame(frame, chunk.recipe.roles.group).get_indices(frame)
        ticks, exposure = chunk.table.ticks, get_exposure(chunk.table, chunk.target)
        return LabelHistory.from_rows(ticks, group, actual, frequency, exposure=exposure), group

    def finish_runs(
        self,
        predictions: ChunkPredictions,
        last_chunks: Sequence[BacktestChunk],
        replays: Sequence[BacktestReplay],
    ) -> ChunkPredictions:
        """Add notes, leaks and on-demand outputs to the runs, after the last chunk."""
        runs = []
        for runner, run, totals, chunk, replay in zip(
            self.runners, predictions.runs, predictions.totals, last_chunks, replays, strict=True
        ):
            notes, leak = runner.finish_run(chunk)
            run = replace(run, notes=notes + format_fallback_notes(totals.fallbacks), leak=leak)
            is_online = not runner.recipe.requires_learning
            runs.append(replay.attach_to_run(run, totals.losses) if is_online else run)
        return predictions._replace(runs=runs)

    def build_result(
        self, predictions: ChunkPredictions, data: Frame, notes: Sequence[str] = ()
    ) -> Result:
        """Return the result of one chunk, whose input frame is `data`."""
        reference = self.runners[self.reference_index]
        return Result(
            reference.recipe.roles,
            reference.recipe.time_axis,
            FrameFormat.from_frame(data),
            predictions.labels,
            predictions.rows,
            predictions.runs,
            reference.target.get_sorted_classes(),
            levels=reference.request.levels,
            notes=notes,
            data=data,
            family=select_common_loss(
                [(each.workflow, each.target) for each in self.runners], reference.target
            ),
        )
