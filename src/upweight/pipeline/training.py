"""The training loop behind every fit and update. A table in memory is one chunk."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.blas import limit_blas_threads
from upweight.base.errors import warn
from upweight.base.progress import track_progress
from upweight.data.target import Target
from upweight.pipeline.dataset import (
    EMPTY_ROWS,
    SortedTable,
    TrainingChunk,
    TrainingRows,
    check_leakage,
)
from upweight.pipeline.fallbacks import format_group_names
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.learner import Learner
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.validation import check_has_training_rows
from upweight.steps.recipe import Recipe
lazy from upweight.data.chunks import ChunkedTable
lazy from upweight.pipeline.exact_fit import WeightedRows, solve_exact_glm
lazy from upweight.pipeline.open_rows import ReplayTrainer, Watermark
lazy from upweight.pipeline.table_statistics import (
    TableStatistics,
    create_empty_learner,
    plan_chunked_recipe,
    read_last_training_rows,
)


def prepare_table_fit(
    spec: WorkflowSpec,
    table: SortedTable,
    target: Target | None = None,
    available_row_count: int | None = None,
) -> tuple[FitState, TrainingChunk]:
    """Return the untrained state for a table in memory, and the table as its only chunk.

    Parameters
    ----------
    spec, table
        The workflow and its data.
    target
        The target's encoding. By default, it is inferred from `table`.
    available_row_count
        If given, only this many rows train. The rest only extend the history of the steps.

    Returns
    -------
    tuple of FitState and TrainingChunk

    Raises
    ------
    UpweightError
        If no row can be used, or `spec` does not suit the data.
    """
    frame, is_inferred = table.frame, target is None
    recipe = Recipe.plan(
        spec.steps,
        spec.roles,
        spec.features,
        frame,
        table.time_axis,
        screens_labels=spec.decay == "auto",
    )
    recipe = recipe.learn(frame[:available_row_count])
    target = target or spec.create_target(table.input_frame[spec.target], table.task)
    target = target.add_classes(frame[spec.target], table.ticks)
    chunk = TrainingChunk.from_table(recipe, target, table).with_input_ranges(recipe, table)
    rows, excluded_counts = chunk.rows, chunk.excluded_counts
    if available_row_count is not None:
        stop = int(np.searchsorted(rows.ticks, np.append(table.ticks, np.inf)[available_row_count]))
        rows, excluded_counts["a label that had not arrived"] = rows[:stop], len(rows) - stop
    check_has_training_rows(rows, excluded_counts, spec, table)
    if is_inferred:
        target.check_multiple_classes(rows.y)
    rows = rows.with_fingerprint() if spec.is_exact else rows
    learner = Learner.from_spec(spec, recipe, target, rows, requirements=None)
    state = _create_state(spec, recipe, learner, frame[spec.time].dtype)
    return state, replace(chunk, rows=rows, next_recipe=recipe.update_tail(frame))


def prepare_chunked_fit(spec: WorkflowSpec, table: ChunkedTable, allow_gap: bool) -> FitState:
    """Return the untrained state for a chunked table, after one pass over its labels."""
    recipe = plan_chunked_recipe(spec, table)
    statistics = TableStatistics.from_chunks(table, spec, spec.declared_task == "classification")
    if not allow_gap:
        statistics.check_stray_times(table, spec.target)
    target = statistics.infer_target(spec, table.time_axis)
    learner = create_empty_learner(spec, recipe, target, ModelRequirements(), table)
    return _create_state(spec, recipe, learner, statistics.time_bounds.dtype)


def run_fit(
    state: FitState, chunks: Iterable[TrainingChunk], table: ChunkedTable | None = None
) -> FitState:
    """Train a prepared `state` on `chunks`, and check the result.

    Parameters
    ----------
    state
        From `prepare_table_fit` or `prepare_chunked_fit`. Its learner is consumed.
    chunks
        The training rows, in time order.
    table
        The source of `chunks`, or None if there is one chunk with every row.

    Returns
    -------
    FitState

    Raises
    ------
    UpweightError
        If a chunk is invalid, or no row can be used.
    """
    spec, recipe, learner = state.workflow, state.recipe, state.learner
    state, rows, group = train_chunks(state, chunks, len(table) if table else 1)
    if not state.training_row_count:
        check_has_training_rows(EMPTY_ROWS, state.excluded_counts, spec)
    if table and not rows:
        rows = read_last_training_rows(spec, recipe, learner.target, table)
    state = replace(state, leaking_columns=check_leakage(rows.frame, recipe))
    if not spec.is_exact:
        return state
    needs_iteration = not learner.target.family.is_quadratic
    if table:
        if needs_iteration:
            warn(
                f"The exact {learner.target.family.name} fit needs every row at once, so this one "
                "took online steps, as an update does."
            )
        return state
    weighted_rows = WeightedRows(rows, group, spec.per_group, spec.decay, recipe.time_axis)
    weighted_rows.check_effective_size(learner)
    if needs_iteration:
        solve_exact_glm(learner, recipe, weighted_rows)
    return replace(state, weighted_rows=weighted_rows)


def train_chunks[State: FitState](
    state: State, chunks: Iterable[TrainingChunk], chunk_count: int, previous: Learner | None = None
) -> tuple[State, TrainingRows, Ints]:
    """Train `state.learner` in place on each chunk. The caller must own the learner.

    `chunks` is consumed lazily, so a generator sees the learner after all earlier chunks.
    In an update, `previous` is the learner that `state.learner` is a copy of.
    Return the new state, and the last chunk's rows and their group indices.
    """
    learner, initial_row_count = state.learner, state.training_row_count
    accepts_late_rows = state.recipe.roles.group or state.recipe.roles.label_time
    with (
        limit_blas_threads(not state.workflow.needs_blas_threads),
        track_progress("Fitting", chunk_count) as advance,
    ):
        for chunk in chunks:
            rows, group, learner.target = chunk.rows, np.empty(0, dtype=np.int64), chunk.target
            group_count = len(learner.groups)
            group = learner.register_groups(rows) if len(rows) else group
            state = _record_chunk(state, chunk, group)
            if not len(rows):
                advance(1)
            elif accepts_late_rows and not chunk.is_compressed:
                trainer = ReplayTrainer(state.workflow, state.recipe, learner, advance)
                state = _train_with_replay(state, trainer, rows, group, group_count, previous)
                previous = None
            else:
                for result in learner.train(rows, group, is_compressed=chunk.is_compressed):
                    advance(result.training_row_count / len(rows))
                learner.encoder.row_count += chunk.removed_row_count
                state, previous = replace(state, open_rows=None), None
    if state.training_row_count > initial_row_count:
        learner.model.finalize_fit()
    return state, rows, group


def list_untrained_groups(
    learner: Learner, keys: pl.DataFrame | None, previous_names: Sequence[str] = ()
) -> list[str]:
    """Return the groups among `previous_names` and `keys` that have no training row yet."""
    groups = learner.groups
    names = [] if keys is None else format_group_names(keys.filter(groups.get_indices(keys) < 0))
    trained = set(format_group_names(groups.keys)) if previous_names else set()
    return list(dict.fromkeys([*(name for name in previous_names if name not in trained), *names]))


def _create_state(
    spec: WorkflowSpec, recipe: Recipe, learner: Learner, time_dtype: pl.DataType
) -> FitState:
    planned_spec = replace(spec, steps=recipe.steps) if spec.steps else spec
    return FitState(planned_spec, recipe, learner, time_dtype)


def _train_with_replay[State: FitState](
    state: State,
    trainer: ReplayTrainer,
    rows: TrainingRows,
    group: Ints,
    group_count: int,
    previous: Learner | None,
) -> State:
    """Train on the `rows` that `state` has recorded. `group_count` groups precede them."""
    learner, groups = state.learner, state.learner.groups
    if rows.arrivals is None:
        lateness = learner.timeline.last_tick - rows.ticks[group < group_count][:1]
        complete_tick = float(state.last_label_ticks.min())
        if previous:  # a checkpoint costs nothing here, and a new group may yet report
            complete_tick = min(
                complete_tick, math.nextafter(state.last_label_ticks.max(), -np.inf)
            )
    else:
        lateness, complete_tick = rows.arrivals - rows.ticks, -np.inf
    watermark = Watermark(complete_tick, float(lateness.max(initial=state.max_lateness)))
    open_rows = trainer.train_rows(state.open_rows, rows, group, watermark, previous, group_count)
    state = replace(state, open_rows=open_rows, max_lateness=watermark.max_lateness)
    if learner.groups is groups or not state.recipe.roles.group:
        return state
    order = groups.get_indices(learner.groups.keys)  # a rewind registered the groups again
    return replace(
        state,
        last_label_ticks=state.last_label_ticks[order],
        last_arrival_ticks=state.last_arrival_ticks[
            order if rows.arrivals is not None else slice(0)
        ],
    )


def _record_chunk[State: FitState](state: State, chunk: TrainingChunk, group: Ints) -> State:
    """Return `state` with the bookkeeping of a chunk whose groups its learner has registered."""
    learner, rows, excluded = state.learner, chunk.rows, state.excluded_counts
    candidates = slice(None if len(learner.groups) > 1 else -1, None)  # one group: the last row
    ranges = state.input_ranges
    return replace(
        state,
        recipe=chunk.next_recipe or state.recipe,
        input_ranges=ranges and chunk.input_ranges and ranges.merge_ranges(chunk.input_ranges),
        last_label_ticks=_update_last_ticks(
            state.last_label_ticks, len(learner.groups), rows.ticks[candidates], group[candidates]
        ),
        last_arrival_ticks=state.last_arrival_ticks
        if rows.arrivals is None
        else _update_last_ticks(
            state.last_arrival_ticks, len(learner.groups), rows.arrivals, group
        ),
        training_row_count=state.training_row_count + len(rows) + chunk.removed_row_count,
        excluded_counts={key: n + excluded.get(key, 0) for key, n in chunk.excluded_counts.items()},
        short_history_groups=list_untrained_groups(
            learner, chunk.short_history_keys, state.short_history_groups
        ),
    )


def _update_last_ticks(
    previous_ticks: Floats, group_count: int, ticks: Floats, group: Ints
) -> Floats:
    last_ticks = np.full(group_count, -np.inf)
    last_ticks[: len(previous_ticks)] = previous_ticks
    np.maximum.at(last_ticks, group, ticks)
    return last_ticks
