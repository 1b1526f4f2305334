"""Split forecasts into the recent level, trend and season, and the features' Shapley values."""

from collections.abc import Callable

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.data.encoder import FeatureEncoder
from upweight.data.frames import concat_columns
from upweight.data.reference_rows import (
    build_reference_rows,
    list_feature_names,
    map_columns_to_features,
)
from upweight.numerics.shapley import compute_shapley_values

LEVEL, TREND_AND_SEASON = "(recent level)", "(trend and season)"
_PAIR_COUNT = 2  # of orderings


def build_forecast_explanation(
    keys: pl.DataFrame,
    x: Floats,
    means: Floats | None,
    levels: Floats,
    encoder: FeatureEncoder,
    forecast: Callable[[Ints, Floats], Floats],
) -> pl.DataFrame:
    """Return the table of `ForecastFit.explain_predictions`.

    Parameters
    ----------
    keys
        The time and group of each (series, lead).
    x : (series, leads, columns)
        The encoded features.
    means : (series, 1, columns)
        Their recent means, if the model tracks them.
    levels : (series,)
        Recent means of the target, or NaN where unknown.
    encoder
        Describes the columns.
    forecast
        From indices on the first axis of `x`, and features for them, it returns (indices, leads).

    Returns
    -------
    DataFrame
    """
    series, (_, horizon, column_count) = np.arange(len(x)), x.shape
    reference, names = build_reference_rows(encoder, x, means), list_feature_names(encoder)
    column_features = map_columns_to_features(encoder)

    def evaluate(rows: slice, masks: Bools) -> Floats:
        points = np.where(masks[:, None, None, column_features], x[rows], reference[rows])
        return np.array([forecast(series[rows], each) for each in points])

    baseline = forecast(series, reference)
    levels = np.where(np.isnan(levels), baseline.mean(axis=1), levels)[:, None]
    values = np.stack(np.broadcast_arrays(levels, baseline - levels), axis=1)
    if names:
        shape, row_size = (len(x), len(names)), 1 + horizon * column_count
        pairs = [compute_shapley_values(evaluate, shape, row_size, k) for k in range(_PAIR_COUNT)]
        values = np.hstack([values, np.mean(pairs, axis=0)])
    terms = pl.Series([LEVEL, TREND_AND_SEASON, *names])
    row, term = np.indices((keys.height, len(terms))).reshape(2, -1)
    table = pl.DataFrame({"row": row, "term": terms[term], "contribution": values.mT.ravel()})
    return concat_columns(keys[row], table)
