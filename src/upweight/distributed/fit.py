"""Supply the training loop with chunks that Dask workers have compressed.

The driver trains the model on compressed rows. Intervals and standard errors need each original
row's residual, so a second task per chunk computes those from the learner at the chunk's start,
and the driver merges its results in order.
"""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, find_run_offsets
from upweight.base.errors import warn
from upweight.base.executor import get_max_pending_tasks, resolve_future, submit_task
from upweight.data.chunks import ChunkedTable, ChunkReader, annotate_chunk_errors
from upweight.data.target import Target
from upweight.distributed.moment_compression import (
    compress_chunk,
    get_compression_unsupported_reason,
)
from upweight.distributed.tasks import (
    Recipes,
    format_unsupported_warning,
    get_model_unsupported_reason,
    iterate_recipes,
    map_leading_chunks,
)
from upweight.inference.online_sandwich import OnlineSandwich
from upweight.inference.score_sums import ScoreRows, ScoreSums
from upweight.models.complete_case import CompleteCaseModel
from upweight.models.gaps import IncompleteRows
from upweight.models.linear import LinearModel
from upweight.online.base import iterate_models
from upweight.pipeline.chunk_builder import ChunkBuilder
from upweight.pipeline.dataset import SortedTable, TrainingChunk
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.initial_window import find_window_stop
from upweight.pipeline.learner import Learner
from upweight.pipeline.residual_log import ResidualLog
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.validation import check_time_gaps
from upweight.screening.series import ScreenRows

type _RowStatistics = tuple[ResidualLog, list[OnlineSandwich], list[list[tuple[ScoreRows, Floats]]]]


def iterate_distributed_chunks(
    state: FitState, table: ChunkedTable, builder: ChunkBuilder
) -> Iterator[TrainingChunk]:
    """Return the chunks of `table` for `train_chunks`, compressed by workers where possible.

    Parameters
    ----------
    state
        The state that `train_chunks` will train. Row statistics are merged into its learner.
    table
        A table with a Dask client.
    builder
        The checks to apply to each chunk.

    Returns
    -------
    Iterator of TrainingChunk
        If the work cannot be split, the chunks are built in this process, with a warning.

    Raises
    ------
    WorkerError
        During iteration, if a task cannot be completed.
    """
    if (reason := _get_unsupported_reason(state, table)) is None:
        return _iterate_compressed_chunks(state, table, builder)
    if state.workflow.model == "linear":  # other models still send their retrainings
        warn(format_unsupported_warning(reason))
    return builder.iterate_chunks(state, table)


def _get_unsupported_reason(state: FitState, table: ChunkedTable) -> str | None:
    learner = state.learner
    if reason := get_model_unsupported_reason(learner.model) or table.unsupported_reason:
        return reason
    if learner.per_group:
        return "each group's own fit would send more than it saves"
    if not _find_sandwiches(learner):
        return "a fit is split only if its decay is learned, exponential or none"
    return get_compression_unsupported_reason(state.workflow, state.recipe, table.last_chunk)


def _iterate_compressed_chunks(
    state: FitState, table: ChunkedTable, builder: ChunkBuilder
) -> Iterator[TrainingChunk]:
    learner, spec, client = state.learner, builder.spec, table.client
    compression_recipes, recipes = tee(iterate_recipes(table, [state.recipe]))
    compress = partial(_compress_frame, builder, learner.target)
    pending: deque[Any] = deque()
    max_pending = get_max_pending_tasks(client)
    for index, chunk in enumerate(map_leading_chunks(table, compression_recipes, compress)):
        if builder.checks_gaps:
            _check_chunk_gaps(state, table, index)
        if _may_change_models(learner, chunk):  # a worker's sums would match no model here
            while pending:
                _merge_row_statistics(learner, resolve_future(pending.popleft()))
            yield builder.build_chunk(
                table[index].read(), resolve_future(next(recipes))[0], learner
            )
            continue
        # The learner is pickled here, before the loop trains it on this chunk.
        arguments = (
            spec,
            replace(learner, calibrator=None, live_scores=None),
            next(recipes),
            table[index],
        )
        pending.append(submit_task(client, _compute_row_statistics, *arguments))
        yield deepcopy(chunk)  # arrays from a worker are read-only
        while len(pending) > (max_pending if index < len(table) - 2 else 0):
            _merge_row_statistics(learner, resolve_future(pending.popleft()))
    recipe = resolve_future(next(recipes))[0]
    with annotate_chunk_errors(table.last_chunk[spec.time]):
        last_chunk = builder.build_chunk(table.last_chunk, recipe, learner)
    yield last_chunk


def _may_change_models(learner: Learner, chunk: TrainingChunk) -> bool:
    """Return whether training on `chunk` may restart the model, or start or end a copy."""
    rows, model = chunk.rows, learner.model
    if not (rows and learner.screen and isinstance(model, CompleteCaseModel)):
        return False
    if learner.initial_window and find_window_stop(learner.initial_window.parts, rows)[0]:
        return True  # an outlier among the first rows restarts the training
    features = learner.encoder.numeric_features
    x = np.empty((len(rows), len(features)), order="F")
    for index, feature in enumerate(features):
        x[:, index] = feature.read_values(rows.frame[feature.name]) - feature.offset
    is_incomplete, offsets = np.isnan(x).any(axis=1), find_run_offsets(rows.ticks)
    weight, frequency = rows.get_weights()
    group = np.zeros(len(rows), dtype=np.int64)
    if learner.screen.has_long_run_event(
        ScreenRows(x, rows.y.copy(), weight, frequency, group, rows.ticks, offsets)
    ):
        return True
    if learner.screen.find_unseen_features().any() and (model.row_count or is_incomplete.any()):
        return True
    if not (model.complete or is_incomplete.any()):
        return False
    group = learner.groups.add_groups(rows.frame).get_indices(rows.frame)
    counts = IncompleteRows(offsets, frequency, group, is_incomplete)
    return bool(model.find_member_changes(counts).any())


def _check_chunk_gaps(state: FitState, table: ChunkedTable, index: int) -> None:
    spec, roles = state.workflow, state.recipe.roles
    columns = [*roles.key_columns, roles.target, *roles.weight_columns]
    frame = table.select_columns(columns)[index].read()
    with annotate_chunk_errors(frame[spec.time]):
        labels = SortedTable.from_frame(spec, frame, state.recipe.time_axis, roles_only=True)
        check_time_gaps(labels, spec.target, state.learner.timeline, is_update=True)


def _compress_frame(
    builder: ChunkBuilder, target: Target, recipes: Recipes, frame: pl.DataFrame
) -> TrainingChunk:
    table, target = builder.read_table(frame, recipes[0], target)
    chunk = compress_chunk(builder.spec, recipes[0], target, table)
    return chunk.with_input_ranges(recipes[0], table)


def _compute_row_statistics(
    spec: WorkflowSpec, learner: Learner, recipes: Recipes, reader: ChunkReader
) -> _RowStatistics:
    """Train this task's copy of `learner` on one chunk. Return what its rows alone contribute."""
    residual_log, sandwiches = ResidualLog(), _find_sandwiches(learner)
    for sandwich in sandwiches:
        sandwich.reset()
    score_logs = [sums.start_log() for sums in _find_score_sums(learner)]
    table = SortedTable.from_frame(spec, reader.read(), recipes[0].time_axis)
    if rows := TrainingChunk.from_table(recipes[0], learner.target, table).rows:
        group = learner.register_groups(rows)
        deque(learner.train(rows, group, residual_log=residual_log), maxlen=0)
    return residual_log, sandwiches, score_logs


def _merge_row_statistics(learner: Learner, statistics: _RowStatistics) -> None:
    residual_log, sandwiches, score_logs = statistics
    if learner.calibrator:
        residual_log.replay(learner.calibrator)
    if learner.live_scores:
        for observed, _ in residual_log.batches:
            learner.live_scores.add_rows(observed, learner.target)
    for sandwich, increment in zip(_find_sandwiches(learner), sandwiches, strict=True):
        sandwich.merge_sandwich(deepcopy(increment))
    for sums, log in zip(_find_score_sums(learner), score_logs, strict=True):
        for rows, row_products in log:
            sums.add_rows(rows, row_products)


def _find_score_sums(learner: Learner) -> list[ScoreSums]:
    return [model.score_sums for model in _find_linear_models(learner) if model.score_sums]


def _find_sandwiches(learner: Learner) -> list[OnlineSandwich]:
    return [model.sandwich for model in _find_linear_models(learner) if model.sandwich]


def _find_linear_models(learner: Learner) -> list[LinearModel]:
    roots = [learner.model]
    if isinstance(learner.model, CompleteCaseModel):
        roots = [member.model for member in learner.model.list_members()]
    return [
        each for root in roots for each in iterate_models(root) if isinstance(each, LinearModel)
    ]
