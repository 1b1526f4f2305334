"""The coefficients of a fit whose categories are random effects.

The base model has no column for a sparse level, so its own slopes are not adjusted for that
category. These estimates are the filter's instead: its weight times the base model's coefficients,
plus its own.
"""

from dataclasses import replace

import numpy as np

from upweight.base.arrays import Floats, pad_array
from upweight.data.encoder import FeatureEncoder
from upweight.models.complete_case import CompleteCaseModel
from upweight.online.base import OnlineModel
from upweight.pipeline.coefficients import TermEstimates, TermMap
lazy from upweight.experts.random_effects.estimates import (
    estimate_level_effects,
    estimate_pooled_effects,
)
lazy from upweight.experts.random_effects.filter import RandomEffectsFilter
lazy from upweight.models.random_effects import RandomEffectsModel

RANDOM_EFFECTS = "random effects"


def find_sparse_filters(model: OnlineModel) -> list[RandomEffectsFilter]:
    """Return the filter of each output with coefficients, or none if every level has a column."""
    if isinstance(model, RandomEffectsModel):
        return model.filters if model.is_sparse and not model.capabilities.retains_rows else []
    if isinstance(model, CompleteCaseModel):
        return find_sparse_filters(model.get_term_model())
    return [effects for child in model.get_children() for effects in find_sparse_filters(child)]


def add_level_effects(
    filters: list[RandomEffectsFilter],
    encoder: FeatureEncoder,
    term_map: TermMap,
    estimates: list[TermEstimates],
) -> tuple[TermMap, list[TermEstimates]]:
    """Combine the base model's `estimates` with `filters`, one of each per output.

    Every level of a sparse feature gets a term after the others: its deviation from the average
    level. Only the names and `is_kept` of the returned map are meaningful.
    """
    names, is_kept, orders = list(term_map.names), term_map.is_kept[0].copy(), {}
    for index, feature in enumerate(encoder.categorical_features):
        if feature.is_sparse:
            is_kept &= ~term_map.matrix[0, feature.column_indices].any(axis=0)
            code_by_label = feature.get_code_by_label()
            labels = feature.sort_levels(feature.categories)
            orders[index] = [code_by_label[label] for label in labels]
            names += [f"{feature.name}_{label}" for label in labels]
    is_kept = np.append(is_kept, np.ones(len(names) - len(term_map.names), bool))
    combined = [
        _combine_estimates(effects, encoder, term_map, base, orders)
        for effects, base in zip(filters, estimates, strict=True)
    ]
    return replace(term_map, names=names, is_kept=is_kept[None]), combined


def _combine_estimates(
    effects: RandomEffectsFilter,
    encoder: FeatureEncoder,
    term_map: TermMap,
    base: TermEstimates,
    orders: dict[int, list[int]],
) -> TermEstimates:
    """`orders` has the level codes of each sparse feature in display order, by feature index."""
    # Coefficients of (1, encoder columns) are `to_columns @ terms`.
    to_columns = np.pad(term_map.matrix[0], ((1, 0), (1, 0)))
    to_columns[0] = 1.0, *term_map.shift[0]
    values, covariance = estimate_pooled_effects(
        effects, to_columns @ np.nan_to_num(base.values[0])
    )
    level_values: list[Floats] = []
    level_variances: list[Floats] = []
    for index, feature in enumerate(encoder.categorical_features):
        columns = 1 + np.array(feature.column_indices, dtype=np.int64)
        means, variances = estimate_level_effects(effects, index, len(feature.categories))
        means += pad_array(np.append(0.0, values[columns]), len(means))
        if feature.is_sparse:
            average = means.mean()
            values[0], values[columns] = values[0] + average * sum(feature.signs), 0.0
            level_values.append(means[orders[index]] - average)
            level_variances.append(variances[orders[index]])
        elif len(means):
            values[0], values[columns] = values[0] + means[0], means[1:] - means[0]
            contrasts = np.zeros((len(values), len(means)))
            contrasts[columns, 0], contrasts[0, 0], contrasts[columns, 1:] = (
                -1,
                1,
                np.eye(len(columns)),
            )
            covariance += contrasts * variances @ contrasts.T
    scale = np.abs(to_columns[1:, 1:]).max(axis=0, initial=1e-300)
    to_terms = np.pad(np.linalg.pinv(to_columns[1:, 1:] / scale) / scale[:, None], ((1, 0), (1, 0)))
    to_terms[0] = np.eye(len(values))[0] - to_columns[0] @ to_terms
    is_unidentified = np.isnan(base.values[0])
    pooled = np.where(
        is_unidentified, np.nan, [to_terms @ values, (to_terms @ covariance * to_terms).sum(axis=1)]
    )
    estimates = np.concatenate([pooled[0], *level_values])[None]
    std_errors = np.sqrt(np.concatenate([pooled[1], *level_variances]).clip(0))[None]
    return TermEstimates(
        estimates, std_errors, np.full(estimates.shape, max(effects.row_count, 1.0))
    )
