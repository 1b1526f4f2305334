"""The state of a backtest between two chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.chunks import annotate_chunk_errors
from upweight.distributed.backtest.base import LabelMeans
from upweight.distributed.tasks import Recipes
from upweight.evaluation.scoring.baseline_state import BaselineState
from upweight.evaluation.state import BacktestState
from upweight.evaluation.walk_forward.base import BacktestChunk
from upweight.evaluation.walk_forward.origins import OriginCursor
from upweight.evaluation.walk_forward.records import LabelHistory, get_actual_values, get_exposure
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.pipeline.dataset import SortedTable, TrainingChunk
from upweight.pipeline.learner import Learner
from upweight.pipeline.residual_log import ResidualLog
from upweight.steps.recipe import Recipe


@dataclass
class StreamingState(BacktestState[WalkForwardRunner]):
    """Adds origin cursors and the baselines' state. Implements `PartitionableBacktest`."""

    cursors: list[OriginCursor]
    baseline_state: BaselineState

    def read_chunks(self, recipes: Recipes, frame: pl.DataFrame) -> list[BacktestChunk]:
        """Build each runner's version of `frame`, and move the cursors past it."""
        arguments = zip(self.runners, self.cursors, recipes, strict=True)
        return [read_chunk(*each, frame) for each in arguments]

    def add_labels(
        self, chunk: BacktestChunk, actual: Floats, frequency: Floats | None, group: Ints | None
    ) -> tuple[LabelHistory, Ints]:
        # A runner numbers only the groups that train, so its `group` is not stable across chunks.
        table, exposure = chunk.table, get_exposure(chunk.table, chunk.target)
        return self.baseline_state.process_chunk(
            table.frame, table.ticks, actual, frequency, chunk.origins, exposure
        )

    def with_learners(self, learners: Sequence[Learner]) -> Self:
        pairs = zip(self.runners, learners, strict=True)
        return replace(self, runners=[replace(each, learner=learner) for each, learner in pairs])

    def find_final_cutoffs(self, times: pl.Series, ticks: Floats) -> list[float]:
        return [replace(each).process_chunk(times, ticks).final_cutoff for each in self.cursors]

    def train_frame(
        self,
        recipes: Recipes,
        frame: pl.DataFrame,
        residual_logs: Sequence[ResidualLog] | None = None,
        updates_baselines: bool = True,
    ) -> None:
        chunks = self.read_chunks(recipes, frame)
        if updates_baselines:
            chunk = chunks[self.reference_index]
            frequency = chunk.table.read_case_weights(chunk.recipe.roles)[1]
            actual = get_actual_values(chunk.table, chunk.target)
            self.process_arrivals(chunk, self.add_labels(chunk, actual, frequency, None)[1])
        for index, (runner, chunk) in enumerate(zip(self.runners, chunks, strict=True)):
            log = residual_logs[index] if residual_logs else None
            runner.train_chunk(chunk.training, chunk.origins, log)

    def train_compressed(self, labels: LabelMeans, chunks: Sequence[TrainingChunk]) -> None:
        origins = [cursor.process_chunk(labels.keys[:, 0], labels.ticks) for cursor in self.cursors]
        self.baseline_state.process_chunk(*labels, origins[self.reference_index])
        for runner, chunk, runner_origins in zip(self.runners, chunks, origins, strict=True):
            runner.train_chunk(chunk, runner_origins)


def read_chunk(
    runner: WalkForwardRunner, cursor: OriginCursor, recipe: Recipe, frame: pl.DataFrame
) -> BacktestChunk:
    """Validate `frame`, build its features and move `cursor` past it."""
    workflow = runner.workflow
    with annotate_chunk_errors(frame[workflow.time]):
        table = SortedTable.from_frame(workflow, frame, recipe.time_axis)
        origins = cursor.process_chunk(table.frame[workflow.time], table.ticks)
        chunk = BacktestChunk(recipe, runner.target, table, origins)
        _ = chunk.training, chunk.queries  # built here, so that their errors are annotated too
    return chunk
