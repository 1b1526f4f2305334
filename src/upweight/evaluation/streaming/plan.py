"""Plan a backtest from statistics of the whole table, and run it a chunk at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import find_run_offsets
from upweight.base.atomic_write import atomic_directory
from upweight.base.executor import is_client_open, use_client
from upweight.base.progress import track_progress
from upweight.data.chunks import ChunkedTable
from upweight.data.durations import Duration
from upweight.data.outputs import NO_QUANTILES, QuantileRequest
from upweight.data.parquet_writer import OutputPath, is_directory_output, open_parquet_writer
from upweight.data.roles import GroupIndex
from upweight.data.time_validation import warn_of_stray_times
from upweight.distributed.backtest.scheduler import ClusterBacktest, get_unsupported_reason
from upweight.distributed.tasks import Recipes, advance_recipes, format_unsupported_warning
from upweight.evaluation.scoring.baseline_state import BaselineState
from upweight.evaluation.scoring.scorer import NoScorableRowsError
from upweight.evaluation.streaming.state import StreamingState, read_chunk
from upweight.evaluation.streaming.summary import ChunkOutput, ChunkSummarizer, ChunkSummary
from upweight.evaluation.walk_forward.base import BacktestChunk
from upweight.evaluation.walk_forward.candidates import check_same_task, select_reference_workflow
from upweight.evaluation.walk_forward.origins import OriginCursor, resolve_first_origin
from upweight.evaluation.walk_forward.replay import BacktestReplay
from upweight.evaluation.walk_forward.runner import LeadBucketOverflowError, WalkForwardRunner
from upweight.online.expert_losses import HalfLifeLosses
from upweight.online.timeline import assign_lead_buckets
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.table_statistics import (
    TableStatistics,
    create_empty_learner,
    plan_chunked_recipe,
)
from upweight.workflow.workflow import Workflow

MAX_SAMPLE_ROWS = 200_000
MAX_TIME_BLOCKS = 1_000_000


class PassOutput(NamedTuple):
    """The outcome of one pass over the table."""

    state: StreamingState
    summary: ChunkSummary
    last_chunks: list[BacktestChunk]
    predictions: list[pl.DataFrame]
    notes: list[str]


@dataclass(frozen=True)
class StreamingPlan:
    """A backtest that can be run any number of times."""

    table: ChunkedTable
    initial_state: StreamingState
    summarizer: ChunkSummarizer
    first_predicted_chunk: int
    notes: list[str]

    @classmethod
    def from_table(
        cls,
        workflows: dict[str, Workflow],
        table: ChunkedTable,
        start: Any,
        every: Duration | None,
        request: QuantileRequest,
    ) -> Self:
        """Find the first origin and each workflow's target. Arguments are as for `backtest`."""
        names, (reference, notes) = list(workflows), select_reference_workflow(workflows)
        time_axis = table.time_axis
        recipes = [plan_chunked_recipe(workflow, table) for workflow in workflows.values()]
        has_classes = any(
            workflow.declared_task == "classification" for workflow in workflows.values()
        )
        statistics = TableStatistics.from_chunks(table, workflows[reference], has_classes)
        last_times, history = statistics.read_last_times(table)
        warn_of_stray_times(time_axis, time_axis.to_ticks(last_times), history)
        first = _locate_first_origin(table, statistics, start)
        runners, cursors = [], []
        for workflow, recipe in zip(workflows.values(), recipes, strict=True):
            label_delay = workflow.roles.label_delay
            cursor = OriginCursor(time_axis, first.origin, every, label_delay, first.time_count)
            label_times = statistics.distinct_labels[workflow.time]
            known_count = cursor.count_initially_known(label_times, first.predicted_time)
            target = statistics.infer_target(workflow, time_axis, known_count)
            requirements = ModelRequirements(bool(request), False)
            learner = create_empty_learner(workflow, recipe, target, requirements, table)
            bucket_count = _estimate_lead_buckets(statistics, first.chunk_index, cursor)
            runners.append(
                WalkForwardRunner(workflow, recipe, target, learner, request, bucket_count)
            )
            cursors.append(cursor)
        check_same_task([runner.target for runner in runners])
        baseline_state = _create_baseline_state(table, runners[names.index(reference)])
        state = StreamingState(names, runners, names.index(reference), cursors, baseline_state)
        row_count = table.row_count * (len(table) - first.chunk_index) // len(table)
        summarizer = ChunkSummarizer(
            sample_stride=-(-row_count // MAX_SAMPLE_ROWS),
            times_per_block=-(-first.time_count // MAX_TIME_BLOCKS),
        )
        return cls(table, state, summarizer, first.chunk_index, notes)

    def run_pass(
        self, output: OutputPath = None, by: tuple[str, ...] = (), returns_predictions: bool = False
    ) -> PassOutput:
        """Run over the whole table, on the cluster if its client is still open."""
        if self.table.client is not None and not is_client_open(self.table.client):
            local = replace(self, table=replace(self.table, client=None))
            return local.run_pass(output, by, returns_predictions)
        summarizer = replace(self.summarizer, by=by, returns_predictions=returns_predictions)
        while True:
            try:
                with use_client(self.table.client):
                    return self._attempt_pass(summarizer, output)
            except LeadBucketOverflowError as error:
                # Missing labels can make a lead longer than the timestamps alone imply.
                for runner in self.initial_state.runners:
                    current_count = runner.lead_bucket_count or 0
                    runner.lead_bucket_count = max(current_count, error.lead_bucket_count)

    def create_replay(self, index: int) -> BacktestReplay:
        """Return the replay of the workflow at `index`."""
        runner, cursor = self.initial_state.runners[index], self.initial_state.cursors[index]

        def iterate_chunks() -> Iterator[BacktestChunk]:
            recipe, replay_cursor = runner.recipe, deepcopy(cursor)
            for frame in self.table:
                yield read_chunk(runner, replay_cursor, recipe, frame)
                recipe = recipe.update_tail(frame)

        def compute_losses(variant: Workflow) -> HalfLifeLosses | None:
            requirements = ModelRequirements(False, False)
            learner = create_empty_learner(
                variant, runner.recipe, runner.target, requirements, self.table
            )
            runners = [replace(runner, workflow=variant, learner=learner, request=NO_QUANTILES)]
            baseline_state = _create_baseline_state(self.table, runner)
            state = StreamingState([""], runners, 0, [cursor], baseline_state)
            return replace(self, initial_state=state).run_pass().summary.totals[0].losses

        return BacktestReplay(runner.workflow, iterate_chunks, compute_losses)

    def read_last_training_chunk(self, index: int) -> BacktestChunk:
        """Return the last chunk on which the workflow at `index` trains, built without a tail."""
        runner, cursor = self.initial_state.runners[index], self.initial_state.cursors[index]
        for chunk_index in reversed(range(len(self.table))):
            frame = self.table[chunk_index].read()
            if len(
                (chunk := read_chunk(runner, replace(cursor), runner.recipe, frame)).training.rows
            ):
                break
        return chunk

    def _attempt_pass(self, summarizer: ChunkSummarizer, output: OutputPath) -> PassOutput:
        table, state, notes = self.table, deepcopy(self.initial_state), list(self.notes)
        frames: list[pl.DataFrame] = []
        summary: ChunkSummary | None = None
        chunk_count = len(table) - self.first_predicted_chunk
        with ExitStack() as stack, track_progress("Backtest", chunk_count) as advance:
            write_frame = frames.append
            if output is not None and is_directory_output(output):
                directory = stack.enter_context(atomic_directory(output))
                summarizer = replace(summarizer, output_directory=directory)
            elif output is not None:
                write_frame = stack.enter_context(open_parquet_writer(output))
                summarizer = replace(summarizer, returns_predictions=True)

            def collect_output(chunk_output: ChunkOutput) -> None:
                nonlocal summary
                chunk_summary, predictions = chunk_output
                summary = summary.merge(chunk_summary) if summary else chunk_summary
                if predictions is not None:
                    write_frame(predictions)
                advance(1)

            reason = get_unsupported_reason(state, table) if table.client is not None else None
            if table.client is not None and reason is None:
                cluster = ClusterBacktest(state, table, self.first_predicted_chunk, notes)
                for chunk_output in cluster.map_chunks(summarizer.process_frame):
                    collect_output(chunk_output)
                (state, recipes), frame = cluster.get_final_state(), table.last_chunk
            else:
                notes += [format_unsupported_warning(reason)] if reason else []
                recipes, frame = self._process_leading_chunks(state, summarizer, collect_output)
            # The closing checks need the last chunk's rows, so it is always processed here.
            chunks = state.read_chunks(recipes, frame)
            predictions = state.process_chunk(chunks)
            collect_output(
                summarizer.summarize_predictions(state, predictions, frame, len(table) - 1)
            )
            assert summary is not None
            if summary.metrics is None:
                raise NoScorableRowsError.from_counts(summary.unscored_counts)
        return PassOutput(state, summary, chunks, frames, notes)

    def _process_leading_chunks(
        self,
        state: StreamingState,
        summarizer: ChunkSummarizer,
        collect_output: Callable[[ChunkOutput], None],
    ) -> tuple[Recipes, pl.DataFrame]:
        """Advance `state` to the last chunk. Return the recipes at its start, and its frame."""
        recipes: Recipes = [runner.recipe for runner in state.runners]
        for index, frame in enumerate(self.table):
            if index == len(self.table) - 1:
                continue
            if index < self.first_predicted_chunk:
                state.train_frame(recipes, frame)
            else:
                collect_output(summarizer.process_frame(state, recipes, frame, index))
            recipes = advance_recipes(recipes, frame)
        return recipes, frame


class _FirstOrigin(NamedTuple):
    origin: pl.Series
    chunk_index: int
    predicted_time: pl.Series  # the first timestamp at or after the origin
    time_count: int  # the timestamps from that one on


def _locate_first_origin(
    table: ChunkedTable, statistics: TableStatistics, start: Any
) -> _FirstOrigin:
    time_axis, bounds = table.time_axis, statistics.time_bounds
    time_offsets = np.append(0, np.cumsum(statistics.timestamp_counts))

    def read_distinct_times(index: int) -> pl.Series:
        column = table.read_times(index)
        return column[find_run_offsets(time_axis.to_ticks(column))[:-1]]

    middle_index = int(time_offsets[-1] // 2)
    index = int(np.searchsorted(time_offsets, middle_index, side="right")) - 1
    middle = read_distinct_times(index).slice(middle_index - int(time_offsets[index]), 1)
    origin = resolve_first_origin(bounds.gather([0, -1]), middle, time_axis, start)
    tick = time_axis.to_ticks(origin)[0]
    index = int(np.searchsorted(time_axis.to_ticks(bounds)[1::2], tick))
    times = read_distinct_times(index)
    offset = int(np.searchsorted(time_axis.to_ticks(times), tick))
    time_count = int(time_offsets[-1] - time_offsets[index]) - offset
    return _FirstOrigin(origin, index, times.slice(offset, 1), time_count)


def _estimate_lead_buckets(
    statistics: TableStatistics, first_chunk: int, cursor: OriginCursor
) -> int:
    """Estimate from the timestamps alone. Too many buckets cost time, and too few a restart."""
    time_axis, every, label_delay = cursor.time_axis, cursor.every, cursor.label_delay
    period = time_axis.parse_duration(every, "every") if every else 0.0
    delay = time_axis.parse_duration(label_delay, "label_delay") if label_delay else 0.0
    interval = float(np.median(statistics.median_gaps[first_chunk:]))
    max_gap = statistics.max_gaps[first_chunk:].max()
    max_lead = max_gap + max(period - interval, 0) + max(delay - interval, 0)
    return int(assign_lead_buckets(np.array([max_lead]), max(interval, delay) or 1.0)[0]) + 1


def _create_baseline_state(table: ChunkedTable, runner: WalkForwardRunner) -> BaselineState:
    groups = GroupIndex.create_empty(table.empty_frame, runner.workflow.roles.group)
    return BaselineState(groups, 0 if runner.target.classes is None else len(runner.target.classes))
