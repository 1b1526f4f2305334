"""Each feature's effect on a forecast, measured by changing that feature alone."""

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.data.encoder import FeatureEncoder
from upweight.forecast.global_model import RAW
from upweight.forecast.model import ForecastModel
from upweight.forecast.prediction import compute_forecasts

_MAX_CASE_COUNT = 2_000  # series * horizon; a larger panel is represented by evenly spaced series


def compute_effect_table(
    model: ForecastModel, encoder: FeatureEncoder, sorted_series: Ints
) -> pl.DataFrame:
    """Return the "term", "effect" and "relative_effect" of each column of the features.

    A 0-or-1 term is changed from 0 to 1. Any other is changed around its recent mean, and its
    effects are per unit. The other terms stay at their recent means, or most frequent values.
    A term that changes no forecast at all has no estimate, so its effects are null.
    """
    names = [feature.name for feature in encoder.numeric_features]
    terms = dict(enumerate(names))
    for feature in encoder.categorical_features:
        labels = (f"{feature.name}_{category}" for category in feature.categories[1:])
        terms |= dict(zip(feature.column_indices, labels, strict=False))
    schema = {"term": pl.String, "effect": pl.Float64, "relative_effect": pl.Float64}
    if not terms:
        return pl.DataFrame(schema=schema)
    series = sorted_series[:: 1 + len(sorted_series) * model.horizon // _MAX_CASE_COUNT]
    calendar, (nonzero_counts, one_counts) = model.compute_calendar(0), model.zero_screen.counts[0]
    is_indicator = nonzero_counts == one_counts
    means, deviations = model.effects[RAW].get_feature_statistics(series)
    baseline = np.where(is_indicator, means > 0.5, means)
    baseline[:, len(names) :] = 0.0

    def compute_means(column: int, values: Floats) -> Floats:
        x = np.repeat(baseline[:, None], model.horizon, axis=1)
        x[:, :, column] = values[:, None]
        return compute_forecasts(model, series, model.end_step - 1, calendar, x)[..., 0].mean(
            axis=1
        )

    rows = []
    for column, term in terms.items():
        low, high = np.zeros(len(series)), np.ones(len(series))
        if not is_indicator[column]:
            low, high = means[:, column] + np.outer([-1, 1], deviations[:, column])
        before, after = compute_means(column, low), compute_means(column, high)
        effect = float(np.mean((after - before) / (high - low)))
        reference = float(np.mean(before if is_indicator[column] else (before + after) / 2))
        relative_effect = effect / reference if reference > 0 else None
        rows.append((term, effect, relative_effect) if effect else (term, None, None))
    return pl.DataFrame(rows, schema, orient="row")
