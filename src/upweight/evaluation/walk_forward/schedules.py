"""Predict one table under several schedules of origins, which need only one training pass."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.outputs import NO_QUANTILES
from upweight.evaluation.walk_forward.base import BacktestChunk
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.pipeline.predictions import Predictions, QueryRows


def predict_schedules(
    runner: WalkForwardRunner, chunks: Sequence[BacktestChunk], selections: Sequence[Ints]
) -> list[Floats]:
    """Return what a backtest of each chunk predicts for its selected rows.

    Parameters
    ----------
    runner
        Untrained. Its model must not train at origins, and its workflow has no `label_time`.
    chunks
        The same whole table with different origins. Those of the first include all the others.
    selections
        For each chunk, indices of rows from its first origin on.

    Returns
    -------
    list of arrays
        As `Predictions.prediction`.
    """
    released, _ = runner.release_rows(chunks[0].training, chunks[0].origins)
    frames, row_indices, known_counts, has_history = [], [], [], []
    for chunk, selection in zip(chunks, selections, strict=True):
        origins = chunk.origins
        row_indices.append(rows := origins.first_row + selection)
        counts = origins.count_known_rows(released.rows.ticks)
        known_counts.append(origins.broadcast_to_rows(counts)[selection])
        frames.append(chunk.queries.frame[rows])
        has_history.append(chunk.queries.has_history[rows])
    order = np.argsort(available := np.concatenate(known_counts), kind="stable")
    frame, available = pl.concat(frames)[order], available[order]
    ticks = chunks[0].table.ticks[np.concatenate(row_indices)[order]]
    group, lead = (
        runner.learner.groups.get_indices(frame),
        ticks - released.rows.ticks[available - 1],
    )
    results = runner.process_queries(
        released, QueryRows(frame, group, available, lead, ticks=ticks)
    )
    combined = Predictions.from_batches(results, len(order), runner.target, NO_QUANTILES, False)
    predictions = np.empty_like(combined.prediction)
    predictions[order] = combined.prediction
    predictions[~np.concatenate(has_history)] = np.nan
    return np.split(predictions, np.cumsum(list(map(len, selections)))[:-1])
