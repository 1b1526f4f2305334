"""What a chunked run needs before its first chunk: time statistics, the task and the recipe."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import Arg, ParameterError
from upweight.data.chunks import ChunkedTable
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import (
    TimeHistory,
    find_stray_times,
    get_max_stray_count,
    make_stray_time_error,
)
from upweight.pipeline.dataset import EMPTY_ROWS, SortedTable, TrainingChunk, TrainingRows
from upweight.pipeline.learner import Learner
from upweight.pipeline.model_factory import ModelRequirements
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.base import get_valid_mask
from upweight.steps.recipe import Recipe


@dataclass(frozen=True)
class TableStatistics:
    """Statistics from one pass over the time and target columns. Arrays are per chunk."""

    timestamp_counts: Ints
    time_bounds: pl.Series  # each chunk's first timestamp, then its last
    median_gaps: Floats  # in ticks
    max_gaps: Floats  # including the gap after the previous chunk
    distinct_labels: pl.DataFrame  # the time and label of each row that could change the task

    @classmethod
    def from_chunks(cls, chunks: ChunkedTable, spec: WorkflowSpec, has_classes: bool) -> Self:
        """`has_classes` is whether classification was declared, so any number may be a class."""
        summarize = partial(_summarize_chunk, chunks.time_axis, spec.target, has_classes)
        summaries = chunks.select_columns([spec.time, spec.target]).map(summarize)
        counts, bounds, median_gaps, max_gaps, labels = zip(*summaries, strict=True)
        ticks = chunks.time_axis.to_ticks(time_bounds := pl.concat(bounds))
        boundary_gaps = np.append(0, ticks[2::2] - ticks[1:-1:2])
        return cls(
            np.array(counts),
            time_bounds,
            np.where(np.isnan(median_gaps), boundary_gaps, median_gaps),
            np.maximum(max_gaps, boundary_gaps),
            pl.concat(labels),
        )

    def infer_target(
        self, spec: WorkflowSpec, time_axis: TimeAxis, label_count: int | None = None
    ) -> Target:
        """Infer the task from the first `label_count` distinct labels, and add every class."""
        labels = self.distinct_labels[spec.target]
        target = spec.create_target(labels[:label_count], spec.declared_task)
        target = target.add_classes(labels, time_axis.to_ticks(self.distinct_labels[spec.time]))
        if len(labels):
            target.check_multiple_classes(target.encode_labels(labels))
        return target

    def read_last_times(
        self, chunks: ChunkedTable, target: str | None = None
    ) -> tuple[pl.Series, TimeHistory | None]:
        """Return the sorted times of the chunks that could hold a stray time, and their history.

        With `target`, only the times of labelled rows are returned.
        """
        time, counts = chunks.time_axis.name, self.timestamp_counts
        chunks = chunks.select_columns([time, target] if target else [time])
        remaining_count, times = get_max_stray_count(int(counts.sum())), []
        for index in reversed(range(len(chunks))):
            frame = chunks[index].read()
            times.append(
                frame[time].filter(get_valid_mask(frame[target])) if target else frame[time]
            )
            if (remaining_count := remaining_count - times[-1].n_unique()) < 0:
                break
        bounds = chunks.time_axis.to_ticks(self.time_bounds)
        history = TimeHistory(bounds[0], bounds[2 * index - 1], int(counts[:index].sum()))
        return pl.concat(times[::-1]), history if index else None

    def check_stray_times(self, chunks: ChunkedTable, target: str) -> None:
        """Raise `DataError` for a labelled time far beyond the rest, naming its source row."""
        time_axis, (times, history) = chunks.time_axis, self.read_last_times(chunks, target)
        if stray := find_stray_times(time_axis, time_axis.to_ticks(times), history):
            index, gap = stray
            is_first = pl.col(time_axis.name).is_in(times[index : index + 1].implode())
            row = chunks.source.lazy().select(is_first.arg_max()).collect().item()
            raise make_stray_time_error(time_axis, gap, len(times) - index, row, times[index])


def plan_chunked_recipe(spec: WorkflowSpec, chunks: ChunkedTable) -> Recipe:
    """Plan the steps. Raise `ParameterError` if one needs all rows at once."""
    recipe = Recipe.plan(
        spec.steps,
        spec.roles,
        spec.features,
        chunks.empty_frame,
        chunks.time_axis,
        chunks=chunks,
        screens_labels=spec.decay == "auto",
    )
    if recipe.requires_learning:
        raise ParameterError(
            "A step learns from all the rows at once, so the table cannot be taken in chunks.",
            parameter="steps",
            hint=t"Put Normalize, PCA and DropConstant last, and omit custom steps that learn. "
            t"Or pass the table as a DataFrame, with no {Arg('chunk_rows')} or {Arg('client')}.",
        )
    return recipe


def create_empty_learner(
    spec: WorkflowSpec,
    recipe: Recipe,
    target: Target,
    requirements: ModelRequirements,
    chunks: ChunkedTable,
) -> Learner:
    """Return an untrained learner for the dtypes of `chunks`, validated on the first chunk."""
    frame = recipe.transform(chunks.empty_frame).frame
    rows = replace(EMPTY_ROWS, frame=frame, ticks=chunks.time_axis.to_ticks(chunks.read_times(0)))
    return Learner.from_spec(spec, recipe, target, rows, requirements)


def read_last_training_rows(
    spec: WorkflowSpec, recipe: Recipe, target: Target, chunks: ChunkedTable
) -> TrainingRows:
    """Return the training rows of the last chunk that has any, with no earlier history."""
    for index in reversed(range(len(chunks))):
        table = SortedTable.from_frame(spec, chunks[index].read(), chunks.time_axis)
        if rows := TrainingChunk.from_table(recipe, target, table).rows:
            break
    return rows


def _summarize_chunk(
    time_axis: TimeAxis, target: str, has_classes: bool, frame: pl.DataFrame
) -> tuple[int, pl.Series, float, float, pl.DataFrame]:
    times = frame[time_axis.name]
    distinct_times = times[find_run_offsets(times.to_physical().to_numpy())[:-1]]
    gaps = np.diff(time_axis.to_ticks(distinct_times))
    is_labelled = get_valid_mask(frame[target])
    labelled = frame if is_labelled.all() else frame.filter(is_labelled)
    labels = labelled[target]
    if labels.dtype.is_numeric() and not has_classes:  # only 0, 1 or any other number matters
        labels = ((labels != 0) & (labels != 1)).cast(pl.Int8) * 2 + (labels == 1).cast(pl.Int8)
    return (
        len(distinct_times),
        times.gather([0, -1]),
        float(np.median(gaps)) if len(gaps) else np.nan,
        float(gaps.max(initial=0)),
        labelled[labels.arg_unique().head(10 * limits.MAX_CLASSES)],
    )
