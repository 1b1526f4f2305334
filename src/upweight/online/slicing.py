"""Split a batch at a timestamp or select its rows, and concatenate the outputs of its parts."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from upweight.base.arrays import Bools, Ints
from upweight.inference.estimates import CoefficientEstimates
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch


def select_head(
    batch: TrainingBatch, queries: QueryBatch, time_count: int
) -> tuple[TrainingBatch, QueryBatch]:
    """Return the first `time_count` timestamps of `batch`, and the queries that need no others."""
    if time_count == len(batch.times.ticks):
        return batch, queries
    return select_times(batch, queries, None, time_count)


def select_tail(
    batch: TrainingBatch, queries: QueryBatch, time_count: int
) -> tuple[TrainingBatch, QueryBatch]:
    """Return the timestamps and the queries that `select_head` omits."""
    return select_times(batch, queries, time_count, len(batch.times.ticks))


def select_times(
    batch: TrainingBatch, queries: QueryBatch, start: int | None, stop: int
) -> tuple[TrainingBatch, QueryBatch]:
    """Return the timestamps `start:stop`, and the queries whose latest known one is among them.

    With a `start` of None, the queries that know no timestamp of `batch` are included.
    """
    offsets = batch.times.row_offsets[start : stop + 1]
    first_query, stop_query = queries.available_row_count.searchsorted(offsets[[0, -1]], "right")
    query_slice = slice(0 if start is None else int(first_query), int(stop_query))
    query_changes = _slice_rows(queries, query_slice)
    query_changes["available_row_count"] = queries.available_row_count[query_slice] - offsets[0]
    rows = slice(offsets[0], offsets[-1])
    return (
        _index_batch(batch, slice(start, stop), rows, offsets - offsets[0]),
        replace(queries, **query_changes, scoring=queries.scoring and queries.scoring[query_slice]),
    )


def select_rows(
    batch: TrainingBatch, queries: QueryBatch, is_kept: Bools
) -> tuple[TrainingBatch, QueryBatch]:
    """Return the training rows at `is_kept`, and every query. Empty timestamps are dropped."""
    if is_kept.all():
        return batch, queries
    kept_counts = np.append(0, is_kept.cumsum())
    offsets = kept_counts[batch.times.row_offsets]
    time_index = np.flatnonzero(np.diff(offsets))
    return (
        _index_batch(batch, time_index, is_kept, np.append(offsets[time_index], offsets[-1])),
        replace(queries, available_row_count=kept_counts[queries.available_row_count]),
    )


def concatenate_outputs(*outputs: BatchOutput) -> BatchOutput:
    """Return a batch's output from those of its consecutive parts."""
    if len(outputs) == 1:
        return outputs[0]
    trained = [output for output in outputs if len(output.prequential)]
    queried = [output for output in outputs if len(output.prediction)] or outputs[-1:]
    rows = [part for each in trained if (part := each.undecayed_prequential) is not None]
    return BatchOutput(
        np.concatenate([each.prediction for each in queried]),
        np.concatenate([each.undecayed for each in queried]),
        np.concatenate([each.prequential for each in trained]),
        list(
            map(
                CoefficientEstimates.from_parts, zip(*(each.terms for each in queried), strict=True)
            )
        ),
        np.concatenate(rows) if len(rows) == len(trained) else None,
        {
            name: np.concatenate([each.ablations[name] for each in queried])
            for name in outputs[0].ablations
        },
    )


def _index_batch(
    batch: TrainingBatch, time_index: slice | Ints, row_index: slice | Bools, row_offsets: Ints
) -> TrainingBatch:
    times, projection = batch.times, batch.projection
    times = times._replace(
        row_offsets=row_offsets,
        ticks=times.ticks[time_index],
        elapsed_steps=times.elapsed_steps[time_index],
        is_late=times.is_late[time_index],
        snapshot_generations=times.snapshot_generations[time_index],
    )
    if projection:
        projection = replace(projection, version_by_time=projection.version_by_time[time_index])
    changes = _slice_rows(batch, row_index)
    changes["column_counts"] = batch.column_counts[time_index]
    return replace(batch, **changes, times=times, projection=projection)


def _slice_rows(rows: TrainingBatch | QueryBatch, row_slice: slice | Bools) -> dict[str, Any]:
    """Return `row_slice` of each array field, and of the level codes."""
    values = {field.name: getattr(rows, field.name) for field in fields(rows)}
    return {"codes": [codes[row_slice] for codes in rows.codes]} | {
        name: np.asfortranarray(value[row_slice])
        for name, value in values.items()
        if isinstance(value, np.ndarray) and name != "column_counts"
    }
