"""Pass a linear model's batches to the score sums that its standard errors need."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from upweight.base.arrays import Floats, get_leading_columns
from upweight.families.base import Family
from upweight.inference.score_sums import MAX_SCORE_FEATURES, ScoreRows, ScoreSums
from upweight.online.base import QueryBatch, TrainingBatch
lazy from upweight.inference.dependence import DependenceQueries


def track_scores(
    sums: ScoreSums | None,
    batch: TrainingBatch,
    queries: QueryBatch,
    family: Family,
    prequentials: Sequence[Floats],
) -> DependenceQueries | None:
    """Add the scores of `batch` to `sums`.

    Parameters
    ----------
    sums
        The model's sums, or None if it has none.
    batch, queries
        As given to the model. Compressed rows are skipped, since they do not preserve the scores.
    family
        Defines the gradient and the Hessian.
    prequentials
        For each residual of `sums`, predictions of shape (rows, lead buckets).

    Returns
    -------
    DependenceQueries or None
        None unless `queries` request terms.
    """
    if sums is None or not (len(batch) or queries.include_terms):
        return None
    x = get_leading_columns(batch.x, MAX_SCORE_FEATURES)
    x = sums.center_features(x, batch.weight, batch.times.row_offsets)
    if batch.is_compressed:
        return None
    means = np.array([each[:, 0] if each.size else batch.y * np.nan for each in prequentials])
    gradients, hessians = family.compute_gradient_hessian(batch.y, means)
    has_prediction = np.isfinite(gradients).all(axis=0)
    rows = ScoreRows(
        batch.times.row_offsets,
        x,
        np.where(has_prediction, batch.weight * gradients, 0.0),
        np.where(has_prediction, batch.weight * np.broadcast_to(hessians, means.shape)[0], 0.0),
        batch.frequency,
        batch.group,
    )
    dependence = None
    if queries.include_terms:
        models = np.array(queries.group) if sums.per_group else np.zeros(len(queries), np.int64)
        previous_sums = deepcopy(sums) if len(batch) else sums
        available_row_count = np.array(queries.available_row_count)
        dependence = DependenceQueries(previous_sums, rows, available_row_count, models)
    sums.add_rows(rows)
    return dependence
