"""Ridge experts, which protect the learned decay while a design has few rows per column.

Their weights are a posterior from the walk-forward deviance. With n rows before a row's timestamp,

    L = sum(n ** 2 * weight * deviance) / sum(n ** 2 * weight)
    posterior ~ prior * exp(-m * L / (4 * dispersion))

over the m rows that were predicted. The factor n ** 2 discounts the early rows, on which a weak
penalty is bound to fail, and it halves the effective count. The dispersion is 1 for classes, and
otherwise the smallest L.

A pooled model with at least 8 columns and at most 20 rows per column is averaged with eight
undecayed ridge regressions, and so is its no-decay baseline. Their penalties on standardised
columns are 0.01, 1, 4, 16, 64, 256 and 1,024 rows, and infinity, which predicts the mean.

The unpenalised model has half of the prior, but none until there are 2 rows per column. Past 20
rows per column the ridge experts are dropped for good. `fit.experts()` lists them under the stage
"ridge".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.parallel import run_pair
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.ensemble import Ensemble
from upweight.experts.linear.half_life_grid import MIN_ROWS_PER_FEATURE, LinearExperts
from upweight.families.base import Family
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, StageWeights, TrainingBatch
from upweight.online.slicing import select_head

# In rows, on standardized columns. The first expert predicts the mean.
_PENALTIES = np.array([1e12, 1024, 256, 64, 16, 4, 1, 0.01])
_PRIOR = np.array([1, 1, 1, 1, 1, 1, 0.5, 0.1, 6.6])  # the base model is last, with half
_MAX_EXCESS_LOSS = 20.0  # in units of the mean's average loss
_MIN_COLUMN_COUNT = 8
_MIN_PARALLEL_SIZE = 3_000_000  # timestamps * columns ** 3, the cost of the factorizations
_MIN_ROW_COUNT = 5.5  # with fewer rows, some column's variance is so small that predictions explode
# With more rows per column, least squares is within 2.5% of the best RMSE, and the experts retire.
_MAX_ROWS_PER_COLUMN = 20.001  # not an integer, so that rounding in a row count cannot decide
# The columns of a row of totals. The last ones hold each expert's loss, then the base model's.
_ROW_COUNT, _PREDICTED_COUNT, _WEIGHT_SUM, _COLUMN_COUNT, _FIRST_LOSS = range(5)


@stored
@dataclass
class RidgeModel(OnlineModel):
    """Averages `base_model` with undecayed ridge regressions, in both of its outputs."""

    base_model: OnlineModel
    experts: LinearExperts | None  # None once they have retired
    totals: Floats = field(default_factory=lambda: np.zeros(_FIRST_LOSS + len(_PRIOR)))

    @classmethod
    def create(cls, base_model: OnlineModel, family: Family) -> Self:
        """Wrap an untrained pooled model that emits prequential predictions."""
        return cls(base_model, LinearExperts.from_penalties(_PENALTIES, family))

    def get_predicting_model(self) -> OnlineModel:
        return self if self.experts else self.base_model.get_predicting_model()

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.base_model,)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.totals, _FIRST_LOSS + len(_PRIOR))

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        if not self.experts or self.totals[_COLUMN_COUNT] < _MIN_COLUMN_COUNT:
            return []
        kinds = ["mean", *(f"ridge of {penalty:g} rows" for penalty in _PENALTIES[1:]), "no ridge"]
        weights = _compute_posterior(self.totals[None], self.experts.family)[0]
        return [StageWeights("ridge", kinds, np.full(len(kinds), np.inf), weights)]

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        run_base_model = partial(self.base_model.process_batch, batch, queries)
        if not (experts := self.experts):
            return run_base_model()
        if not (len(batch) or queries.include_terms):
            self._predict_combined(experts, queries, output := run_base_model())
            return output
        time_count = self._count_active_times(batch)
        if time_count or experts.model_count:
            head = select_head(batch, queries, time_count)
            is_large = time_count * batch.x.shape[1] ** 3 > _MIN_PARALLEL_SIZE
            evaluate = partial(_evaluate_experts, experts, *head)
            output, evaluation = run_pair(run_base_model, evaluate, is_large)
            self._process_head(experts, *head, evaluation, output)
        else:
            output = run_base_model()
        if time_count < len(batch.times.ticks):
            self.experts = None
        return output

    def _count_active_times(self, batch: TrainingBatch) -> int:
        """Return the number of the batch's timestamps before the experts retire."""
        if not len(batch):
            return 0
        if batch.x.shape[1] < _MIN_COLUMN_COUNT and not batch.codes:  # no column can be added
            return 0
        max_row_counts = _MAX_ROWS_PER_COLUMN * np.maximum(batch.column_counts, _MIN_COLUMN_COUNT)
        row_counts = self.totals[_ROW_COUNT] + batch.frequency.cumsum()
        is_past = row_counts[batch.times.row_offsets[1:] - 1] > max_row_counts
        return int(is_past.argmax()) if is_past.any() else len(is_past)

    def _predict_combined(
        self, experts: LinearExperts, queries: QueryBatch, output: BatchOutput
    ) -> None:
        """Update `output` for an empty batch, without evaluating each expert."""
        weights = _compute_posterior(self.totals[None], experts.family)
        if weights[0, -1] < 1:
            index = np.zeros(len(queries), dtype=np.int64)
            ridge = experts.predict_combined(_normalize_ridge_weights(weights), index, queries.x)[0]
            for values in output.prediction, output.undecayed:
                _mix_into(values, ridge, weights[index, -1])

    def _process_head(
        self,
        experts: LinearExperts,
        batch: TrainingBatch,
        queries: QueryBatch,
        evaluation: tuple[Floats, Floats, Floats],
        output: BatchOutput,
    ) -> None:
        """Mix the result of `_evaluate_experts` into the first rows and queries of `output`."""
        rows, predictions, coefficients = evaluation
        offsets = batch.times.row_offsets
        row_counts = np.cumsum(np.append(self.totals[_ROW_COUNT], batch.frequency))[offsets[:-1]]
        rows[: offsets[np.searchsorted(row_counts, _MIN_ROW_COUNT)]] = np.nan
        totals = self._accumulate_totals(experts, batch, rows, output.prequential[: len(batch)])
        posterior = _compute_posterior(totals, experts.family)
        if len(batch):
            self.totals = totals[-1].copy()
            weights = posterior[:-1].repeat(np.diff(offsets), axis=0)
            ridge = np.einsum("i...e,ie->i...", rows, _normalize_ridge_weights(weights))
            _mix_into(output.prequential, ridge, weights[:, -1])
            if (undecayed_rows := output.undecayed_prequential) is not None:
                _mix_into(undecayed_rows, ridge[:, : undecayed_rows.shape[1]], weights[:, -1])
        weights = posterior[np.searchsorted(offsets, queries.available_row_count)]
        ridge_weights = _normalize_ridge_weights(weights)
        ridge = experts.convert_to_means(np.einsum("i...e,ie->i...", predictions, ridge_weights))
        for values in output.prediction, output.undecayed:
            _mix_into(values, ridge, weights[:, -1])
        if output.terms:
            estimates = np.einsum("ikje,ie->kij", coefficients, ridge_weights)
            estimates -= estimates.mean(axis=0) if experts.class_count else 0
            for terms, values in zip(output.terms, estimates, strict=True):
                assert terms.estimates is not None
                _mix_into(terms.estimates, values, weights[:, -1])

    def _accumulate_totals(
        self, experts: LinearExperts, batch: TrainingBatch, rows: Floats, base_rows: Floats
    ) -> Floats:
        """Return the totals after 0, 1, ... timestamps of `batch`."""
        if not len(batch):
            return self.totals[None]
        starts, base = batch.times.row_offsets[:-1], base_rows[:, 0, ..., None]
        # Until the base model makes predictions, those of the weakest penalty stand in for them.
        base = np.where(np.isnan(base), rows[:, 0, ..., -1:], base)
        predictions, y = np.concatenate([rows[:, 0], base], axis=-1), batch.y[:, None]
        if experts.class_count:
            predictions, y = (
                predictions[np.arange(len(y)), batch.y.astype(np.int64)],
                np.ones_like(y),
            )
        is_predicted = ~np.isnan(predictions[:, 0])
        weight = batch.weight * is_predicted
        changes = np.zeros((len(starts), len(self.totals)))
        losses = np.nan_to_num(experts.family.compute_deviance(y, predictions)) * weight[:, None]
        changes[:, _FIRST_LOSS:] = np.add.reduceat(losses, starts)
        changes[:, _WEIGHT_SUM] = np.add.reduceat(weight, starts)
        row_counts = np.add.reduceat(batch.frequency, starts)
        changes *= ((self.totals[_ROW_COUNT] + row_counts.cumsum() - row_counts) ** 2)[:, None]
        _limit_losses(changes, self.totals)
        changes[:, _ROW_COUNT] = row_counts
        changes[:, _PREDICTED_COUNT] = np.add.reduceat(batch.frequency * is_predicted, starts)
        totals = np.vstack([self.totals, changes]).cumsum(axis=0)
        totals[1:, _COLUMN_COUNT] = batch.column_counts
        return totals


def _evaluate_experts(
    experts: LinearExperts, batch: TrainingBatch, queries: QueryBatch
) -> tuple[Floats, Floats, Floats]:
    """Train on `batch`. Return the prequential and the query predictions, and the coefficients.

    Their shapes are (rows, lead buckets, [classes,] experts), (queries, [classes,] experts) and
    (queries, outputs, 1 + columns, experts).
    """
    bucket_count, class_count = experts.count_lead_buckets(batch), experts.class_count
    output_count, term_count = max(class_count, 1), 1 + batch.x.shape[1]
    rows = [np.empty((0, bucket_count, VECTOR_WIDTH))]
    predictions, coefficients = (
        [np.empty((0, VECTOR_WIDTH))],
        [np.empty((0, term_count, VECTOR_WIDTH))],
    )
    for block in Ensemble([experts], None).iterate_blocks(
        batch, queries, None, bucket_count, class_count
    ):
        rows.append(block.prequential_predictions.copy())
        predictions.append(block.query_predictions.copy())
        if block.coefficients is not None:
            coefficients.append(block.coefficients.copy())
    class_shape = (class_count,) if class_count else ()
    by_row = np.concatenate(rows).reshape(len(batch), *class_shape, bucket_count, VECTOR_WIDTH)
    return (
        np.moveaxis(by_row, -2, 1),
        np.concatenate(predictions).reshape(len(queries), *class_shape, VECTOR_WIDTH),
        np.concatenate(coefficients).reshape(-1, output_count, term_count, VECTOR_WIDTH),
    )


def _limit_losses(changes: Floats, totals: Floats) -> None:
    """Bound each timestamp's excess loss over the mean's, so that no single one decides."""
    mean_losses, weights = changes[:, _FIRST_LOSS], changes[:, _WEIGHT_SUM]
    weight_sums = totals[_WEIGHT_SUM] + weights.cumsum() + 1e-300
    typical_losses = (totals[_FIRST_LOSS] + mean_losses.cumsum()) * (weights / weight_sums)
    limits = mean_losses + _MAX_EXCESS_LOSS * typical_losses
    np.minimum(changes[:, _FIRST_LOSS:], limits[:, None], out=changes[:, _FIRST_LOSS:])


def _compute_posterior(totals: Floats, family: Family) -> Floats:
    """Return the weights (len(totals), experts + 1), of which the base model's is last."""
    row_count, predicted_count, weight_sum, column_count = totals[:, :_FIRST_LOSS].T
    losses = totals[:, _FIRST_LOSS:] / np.maximum(weight_sum, 1e-300)[:, None]
    min_loss = losses.min(axis=1, keepdims=True)
    dispersion = 1.0 if family.is_classification else min_loss + 1e-20 * losses[:, :1] + 1e-300
    scores = np.log(_PRIOR) - predicted_count[:, None] / 4 * np.minimum(
        (losses - min_loss) / dispersion, 1e6
    )
    # The rows of the first timestamp give no evidence, but many of them favour the base model.
    unpredicted_ratio = (row_count - predicted_count) / np.maximum(column_count, 1)
    scores[:, -1] += np.maximum(unpredicted_ratio - MIN_ROWS_PER_FEATURE, 0)
    scores[row_count <= MIN_ROWS_PER_FEATURE * column_count + 1e-6, -1] = -np.inf
    scores[column_count < _MIN_COLUMN_COUNT] = np.append(np.full(VECTOR_WIDTH, -np.inf), 0)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _normalize_ridge_weights(weights: Floats) -> Floats:
    """Return the experts' weights among themselves."""
    ridge_weights = weights[:, :-1] + 1e-300
    return np.asarray(ridge_weights / ridge_weights.sum(axis=1, keepdims=True))


def _mix_into(base: Floats, ridge: Floats, base_weights: Floats) -> None:
    """Average the first rows of `base` with `ridge`, in place. NaN in one selects the other."""
    head, weights = base[: len(ridge)], base_weights.reshape(-1, *[1] * (ridge.ndim - 1))
    mixed = np.where(np.isnan(head), ridge, weights * head + (1 - weights) * ridge)
    np.copyto(head, mixed, where=(weights < 1) & ~np.isnan(ridge))
