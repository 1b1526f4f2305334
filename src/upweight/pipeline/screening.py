"""Apply a learner's `Screen` to an encoded batch."""

from dataclasses import replace

import numpy as np

from upweight.base.arrays import Bools, Ints
from upweight.data.encoder import EncodedBatch
from upweight.pipeline.dataset import TrainingRows
from upweight.pipeline.predictions import QueryRows
from upweight.screening.screen import (
    OUTLIER_WEIGHT,
    Screen,
    ScreenQueries,
)
from upweight.screening.series import ScreenRows


def screen_batch(
    screen: Screen,
    rows: TrainingRows,
    group: Ints,
    row_offsets: Ints,
    queries: QueryRows,
    encoded: EncodedBatch,
) -> tuple[TrainingRows, Ints | None]:
    """Return the screened `rows` and their run verdicts. `encoded` is screened in place."""
    # A rate is extreme whenever its exposure is small, so the total is tested instead.
    exposure = rows.exposure
    totals = np.require(rows.y if exposure is None else rows.y * exposure, requirements=("C", "W"))
    columns, (weight, frequency) = np.s_[:, : screen.feature_count], rows.get_weights()
    inputs = (
        ScreenRows(encoded.x[columns], totals, weight, frequency, group, rows.ticks, row_offsets),
        ScreenQueries(encoded.query_x[columns], queries.group, queries.available_row_count),
    )
    y, screened_weight, run_verdicts = screen.process_batch(*inputs, encoded.missing_masks)
    screen.limit_queries(*inputs)
    y = y if exposure is None else np.where(y == totals, rows.y, y / exposure)
    is_outlier = rows.is_outlier
    if (
        screened_weight is not weight
        and (is_new := screened_weight <= OUTLIER_WEIGHT * weight).any()
    ):
        is_outlier = is_new if is_outlier is None else is_new | is_outlier
    if rows.is_outlier is not None:  # only now, or the row's cell would have almost no scatter
        screened_weight = np.where(rows.is_outlier, OUTLIER_WEIGHT * weight, screened_weight)
    rows = replace(rows, y=y, weight=screened_weight, frequency=frequency, is_outlier=is_outlier)
    return rows, run_verdicts


def mark_imputed_rows(
    screen: Screen, encoded: EncodedBatch, row_offsets: Ints, available_row_count: Ints
) -> tuple[Bools | None, Bools | None, Bools | None]:
    """Return `is_imputed` and `starts_feature` of the rows, and `is_imputed` of the queries.

    `screen` must not have processed the batch yet.
    """
    row_count, masks = len(encoded.x), encoded.missing_masks
    is_unseen = screen.find_unseen_features()
    is_first_batch = not (screen.features and screen.features[0].cell_count)
    if not masks and (is_first_batch or not is_unseen.any()):
        return None, None, None
    is_imputed, starts_feature = np.zeros((2, row_count), dtype=bool)
    is_query_imputed = np.zeros(len(available_row_count), dtype=bool)
    for column in {*masks, *np.flatnonzero(is_unseen).tolist()}:
        is_missing, is_query_missing = masks.get(column, (np.zeros(row_count, bool), False))
        start = -1  # the first row of the timestamp of the feature's first value
        if is_unseen[column]:
            first_row = np.append(is_missing, False).argmin()
            start = row_offsets[np.searchsorted(row_offsets, first_row, side="right") - 1]
            starts_feature[start : start + 1] |= bool(start or not is_first_batch)
        is_imputed[max(start, 0) :] |= is_missing[max(start, 0) :]
        is_query_imputed |= is_query_missing & (available_row_count > start)
    return is_imputed, starts_feature, is_query_imputed
