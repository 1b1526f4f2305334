"""Models that wrap other models: a pooled fallback, and a converged GLM solution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from upweight.base import limits
from upweight.base.arrays import Floats
from upweight.base.errors import Arg, LimitError
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.linear.combinations import predict_combinations
from upweight.families.base import Family
from upweight.families.multinomial import apply_softmax
from upweight.numerics.column_views import ColumnViews
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch


def check_class_size_limit(class_count: int, column_count: int) -> None:
    """Raise `LimitError` if the moments of every class would be too large."""
    if class_count > 2 and class_count * (column_count + 2) ** 2 > limits.MAX_CLASS_ELEMENTS:
        max_column_count = isqrt(limits.MAX_CLASS_ELEMENTS // class_count) - 2
        raise LimitError(
            f"The linear model would fit {column_count:,} columns for each of {class_count} "
            f"classes. With that many the limit is {max_column_count:,} columns.",
            hint=t"Use fewer features, merge the rare classes, or pass {Arg('model', 'trees')}.",
        )


@stored
@dataclass
class PooledFallbackModel(OnlineModel):
    """A model per group, and a pooled model for the groups without any weighted row."""

    per_group: OnlineModel
    pooled: OnlineModel

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        output = self.per_group.process_batch(batch, queries)
        is_missing = np.isnan(output.prediction)
        is_missing = is_missing[:, 0] if is_missing.ndim > 1 else is_missing
        if len(batch) or is_missing.any():
            pooled = self.pooled.process_batch(batch, queries.select_rows(is_missing))
            output.prediction[is_missing] = pooled.prediction
            undecayed = output.undecayed[is_missing]
            output.undecayed[is_missing] = np.where(
                np.isnan(undecayed), pooled.undecayed, undecayed
            )
        return output

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.per_group, self.pooled)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.pooled, model_count=min(shapes["model_count"], 1))


@stored
@dataclass
class ConvergedGlm(OnlineModel):
    """An online GLM that predicts with exact `coefficients`, if set, until more rows arrive."""

    online: OnlineModel
    family: Family
    coefficients: Floats | None = None  # (models, 1 + columns), or (models, classes, 1 + columns)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        output = self.online.process_batch(batch, queries)
        if len(batch):
            self.coefficients = None
        if self.coefficients is not None:
            rows = self.coefficients
            if len(rows) > 1:  # one per group
                rows = rows[queries.group]
                slope_terms = np.einsum("ij,i...j->i...", queries.x, rows[..., 1:])
            else:
                slope_terms = queries.x @ rows[0, ..., 1:].T
                rows = np.broadcast_to(rows, (len(queries), *rows.shape[1:]))
            linear_predictor = rows[..., 0] + slope_terms
            convert = apply_softmax if rows.ndim > 2 else self.family.apply_inverse_link
            means, is_missing = convert(linear_predictor), np.isnan(output.prediction)
            means[is_missing] = np.nan
            output.prediction = means
            if rows.ndim > 2 and len(output.terms) == 1:  # a `DeferredModel` has one set of moments
                output.terms *= rows.shape[1]
            output.terms = [
                replace(terms, estimates=rows[:, index] if rows.ndim > 2 else rows)
                for index, terms in enumerate(output.terms)
            ]
        return output

    def predict_pooled(self, x: ColumnViews) -> Floats:
        """Return the predictions for `x`, given the `coefficients` of one model."""
        assert self.coefficients is not None
        point, index = np.zeros(len(x.offsets)), np.zeros(x.row_count, np.int64)
        coefficients = self.coefficients[0, ..., None]
        return np.asarray(
            predict_combinations(self.family, x, point, coefficients, np.ones((1, 1)), index)[0]
        )

    def get_predicting_model(self) -> OnlineModel:
        return self.online.get_predicting_model() if self.coefficients is None else self

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.online,)
