"""The typical feature values from which an explanation measures each feature's contribution."""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.data.encoder import FeatureEncoder


def list_feature_names(encoder: FeatureEncoder) -> list[str]:
    """Return the names of the numeric features, then of the categorical ones."""
    return [feature.name for feature in encoder.numeric_features] + [
        " vs ".join(feature.input_names) for feature in encoder.categorical_features
    ]


def map_columns_to_features(encoder: FeatureEncoder) -> Ints:
    """Return each encoded column's index in `list_feature_names`."""
    features = np.arange(encoder.column_count)
    for index, feature in enumerate(encoder.categorical_features, len(encoder.numeric_features)):
        features[feature.column_indices] = index
    return features


def build_reference_rows(encoder: FeatureEncoder, x: Floats, means: Floats | None = None) -> Floats:
    """Return `means` in the shape of `x`, but a 0/1 feature's more frequent value.

    `means` defaults to the training means.
    """
    reference = np.zeros_like(x)
    reference[...] = _compute_column_means(encoder) if means is None else means
    for index, numeric in enumerate(encoder.numeric_features):
        mean = numeric.weighted_sum / (numeric.observed_count or 1)
        if 0 < mean < 1 and numeric.weighted_sum % 1 == 0:
            values = x[..., index] + numeric.offset
            is_binary = np.isclose(values, 0) | np.isclose(values, 1)
            reference[..., index][is_binary] = round(mean) - numeric.offset
    return reference


def _compute_column_means(encoder: FeatureEncoder) -> Floats:
    means = np.zeros(encoder.column_count)
    for index, numeric in enumerate(encoder.numeric_features):
        means[index] = numeric.weighted_sum / (numeric.observed_count or 1) - numeric.offset
    for feature in encoder.categorical_features:
        if feature.column_indices and not feature.opponent:
            counts = feature.category_counts
            means[feature.column_indices] = counts[1:] / counts.sum()
    return means
