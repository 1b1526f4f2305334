"""Predict from a frame's own memory, when encoding would only copy it.

That holds for a pooled linear model whose outer stages are idle, on numeric features that need no
imputation or clipping. Any other rows go through `Learner.process_rows`.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.families.base import Family
from upweight.models.linear import LinearModel
from upweight.numerics.column_views import ColumnViews
from upweight.online.base import BatchOutput, OnlineModel
from upweight.pipeline.learner import Learner
from upweight.pipeline.predictions import BatchResult, QueryRows
lazy from upweight.models.composite import ConvergedGlm
lazy from upweight.models.multiclass import MulticlassModel, normalize_probabilities

_EMPTY = np.empty(0)


class DirectModel(NamedTuple):
    family: Family
    predict: Callable[[Ints, ColumnViews], Floats]  # from the lead buckets and the features


def find_direct_model(learner: Learner) -> DirectModel | None:
    """Return the model that alone gives the predictions, from the features as they are."""
    encoder, model = learner.encoder, learner.model.get_predicting_model()
    is_shifted = any(each.offset or not each.observed_count for each in encoder.numeric_features)
    if is_shifted or encoder.categorical_features or learner.per_group:
        return None
    if learner.target.class_count > 2 and isinstance(model, MulticlassModel):
        is_idle = model.class_stages and not model.find_active_stages()
        inner = _wrap_model(model.model.get_predicting_model()) if is_idle else None
        return inner and inner._replace(
            predict=lambda buckets, x: normalize_probabilities(inner.predict(buckets, x).T)
        )
    return _wrap_model(model)


def _wrap_model(model: OnlineModel) -> DirectModel | None:
    if isinstance(model, LinearModel):
        return DirectModel(
            model.experts.family, lambda buckets, x: model.predict_pooled(buckets, x, False)[0]
        )
    if isinstance(model, ConvergedGlm) and model.coefficients is not None:
        return DirectModel(model.family, lambda _, x: model.predict_pooled(x))
    return None


def predict_directly(learner: Learner, queries: QueryRows) -> BatchResult | None:
    """Return what `learner.process_rows` would for `queries` alone, or None if it is needed."""
    if queries.include_undecayed or not (model := find_direct_model(learner)):
        return None
    features, frame = learner.encoder.numeric_features, queries.frame
    arrays = [feature.read_values(frame.get_column(feature.name)) for feature in features]
    x, screen = ColumnViews.from_arrays(arrays, len(queries.lead)), learner.screen
    if screen and screen.has_query_limits and not x.is_inside(*screen.get_query_limits()):
        return None
    lead_bucket = learner.timeline.assign_query_buckets(queries.lead)
    prediction = model.predict(lead_bucket, x)
    # A feature that is not finite makes the probability of every class NaN.
    if not math.isfinite(np.einsum("i->", prediction[:, 0] if prediction.ndim > 1 else prediction)):
        return None
    output = BatchOutput(prediction, prediction, _EMPTY)
    quantiles, no_rows = np.empty((len(lead_bucket), 0)), _EMPTY > 0
    counts = Counter[str](), Counter[tuple[str, str]]()
    rows = slice(0, len(lead_bucket))
    result = BatchResult(
        rows, 0, output, quantiles, lead_bucket, None, len(features), *counts, no_rows, None
    )
    if learner.target.exposure:
        result.scale_predictions(learner.target.read_exposure(frame))
    return result
