"""Each predicted row's loss, from a backtest's table of predictions."""

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.data.outputs import format_probability_names


def compute_squared_errors(predictions: pl.DataFrame) -> Floats:
    """Return squared errors, or Brier scores for classes, with NaN for an unlabelled row."""
    *_, actual = predictions.select(pl.col("^actual_*$"))
    probabilities = predictions.select(
        pl.selectors.starts_with("probability_") & pl.selectors.float()
    )
    if probabilities.is_empty():
        *_, prediction = predictions.select(pl.col("^prediction_*$"))
        return np.asarray((prediction.cast(pl.Float64) - actual.cast(pl.Float64)).to_numpy() ** 2)
    classes = actual.drop_nulls().unique().sort()
    losses = 1 + (probabilities.to_numpy() ** 2).sum(axis=1)
    for label, name in zip(classes, format_probability_names(classes), strict=True):
        if name in probabilities.columns:
            losses -= (
                2 * probabilities[name].to_numpy() * (actual == label).fill_null(False).to_numpy()
            )
    return np.where(actual.is_null().to_numpy(), np.nan, losses)
