"""Multiclass outputs, which are aggregated as one binary row per (row, class) pair.

Throughout, `class_count` is zero for a model with a single output.
"""

from dataclasses import replace

import numpy as np

from upweight.base.arrays import Floats
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import ExpertBlock


def encode_labels(y: Floats, class_count: int) -> Floats:
    """Return the labels with shape (rows, outputs): one-hot class indices, or `y` as a column."""
    labels = y[:, None] == np.arange(class_count) if class_count else y[:, None]
    return np.asarray(labels, dtype=np.float64)


def normalize_outputs(values: Floats, class_count: int) -> Floats:
    """Scale the last axis to sum to 1, or drop it if there is a single output."""
    normalized = values / values.sum(axis=-1, keepdims=True) if class_count else values[..., 0]
    return np.asarray(normalized)


def expand_classes(
    batch: TrainingBatch, queries: QueryBatch, class_count: int
) -> tuple[TrainingBatch, QueryBatch]:
    """Repeat the fields that the aggregator reads once per class."""
    if not class_count:
        return batch, queries
    batch = replace(
        batch,
        y=encode_labels(batch.y, class_count).ravel(),
        weight=batch.weight.repeat(class_count),
        frequency=batch.frequency.repeat(class_count),
        group=batch.group.repeat(class_count),
        times=batch.times._replace(row_offsets=batch.times.row_offsets * class_count),
    )
    return batch, replace(
        queries,
        available_row_count=(queries.available_row_count * class_count).repeat(class_count),
        lead_bucket=queries.lead_bucket.repeat(class_count),
    )


def expand_block(block: ExpertBlock, class_count: int) -> ExpertBlock:
    """Return `block` with a range that indexes the queries of `expand_classes`."""
    if not class_count:
        return block
    first_time, stop_time, first_query, stop_query = block.block_range
    block_range = first_time, stop_time, first_query * class_count, stop_query * class_count
    return replace(block, block_range=block_range)
