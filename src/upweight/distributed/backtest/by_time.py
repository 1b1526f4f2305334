"""Compute each chunk's starting state from a few moment-equivalent rows per timestamp."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from upweight.base.errors import format_count
from upweight.data.chunks import ChunkedTable
from upweight.data.frames import make_unique_name
from upweight.distributed.backtest.base import LabelMeans, PartitionableBacktest, RunnerView
from upweight.distributed.moment_compression import compress_chunk
from upweight.distributed.tasks import Recipes, map_leading_chunks
from upweight.pipeline.dataset import SortedTable, TrainingChunk


def iterate_states(
    state: PartitionableBacktest,
    table: ChunkedTable,
    recipes: Iterator[Any],
    first_chunk: int,
    notes: list[str],
) -> Iterator[PartitionableBacktest]:
    """Yield the state at the start of each chunk from `first_chunk` on."""
    # Intervals take a further pass, so a state must outlive the next chunk's training.
    has_intervals, row_count = any(runner.request for runner in state.runners), 0
    compressed = map_leading_chunks(table, recipes, partial(_compress_frame, deepcopy(state)))
    for index, (labels, chunks) in enumerate(compressed):
        if index >= first_chunk:
            yield deepcopy(state) if has_intervals else state
        state.train_compressed(labels, deepcopy(chunks))  # deserialized arrays are read-only
        row_count += len(chunks[state.reference_index].rows)
    notes.append(
        f"Workers compressed the table to {format_count(row_count, 'row')} for this process to "
        "learn from, then predicted a chunk each."
    )
    yield state


def _compress_frame(
    initial_state: PartitionableBacktest, recipes: Recipes, frame: pl.DataFrame
) -> tuple[LabelMeans, list[TrainingChunk]]:
    runners, reference = initial_state.runners, initial_state.reference_index
    tables = [
        SortedTable.from_frame(runner.workflow, frame, runner.recipe.time_axis)
        for runner in runners
    ]
    cutoffs = [np.inf] * len(runners)
    if any(runner.request for runner in runners):
        # Rows with pending labels train with a later chunk, and intervals need their residuals.
        times = frame[runners[0].workflow.time]
        cutoffs = initial_state.find_final_cutoffs(times, tables[0].ticks)
    chunks = [
        compress_chunk(runner.workflow, recipe, runner.target, table, cutoff)
        for runner, recipe, table, cutoff in zip(runners, recipes, tables, cutoffs, strict=True)
    ]
    return _compute_label_means(runners[reference], tables[reference]), chunks


def _compute_label_means(runner: RunnerView, table: SortedTable) -> LabelMeans:
    roles = runner.workflow.roles
    actual, frequency = table.encode_labels(runner.target), table.read_case_weights(roles)[1]
    weights = ~np.isnan(actual) * (1.0 if frequency is None else frequency)
    total, count = (make_unique_name(name, roles.key_columns) for name in ("total", "count"))
    columns = pl.Series(total, np.nan_to_num(actual) * weights), pl.Series(count, weights)
    sums = table.frame.select(*roles.key_columns, *columns).group_by(roles.key_columns).sum()
    sums = sums.sort(roles.time)
    return LabelMeans(
        sums.drop(total, count),
        runner.recipe.time_axis.to_ticks(sums[roles.time]),
        (sums[total] / sums[count]).to_numpy(),
        sums[count].to_numpy(),
    )
