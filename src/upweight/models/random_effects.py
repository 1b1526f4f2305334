"""Random effects of groups and of large categories, around any pooled model under decay="auto"."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import kernel
from upweight.base.parallel import run_pair
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.ensemble.outputs import encode_labels
from upweight.experts.random_effects.filter import FilterRows, RandomEffectsFilter
from upweight.experts.random_effects.kernel import BASE_COLUMN, Rows
from upweight.experts.registry import create_stage_aggregator
from upweight.experts.submodels import SubmodelExperts
from upweight.families.base import Family
from upweight.online.base import (
    BatchOutput,
    Capabilities,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)

MAX_DENSE_LEVELS = 32  # of one feature; its later levels are only random effects
_EXPERTS = SubmodelExperts(("default", "uncorrected", "static effects", "drifting effects"))
_MIN_MATURE_ROW_COUNT = 2_000
_MIN_PARALLEL_ROW_COUNT = 10_000
_RECENT_ROW_COUNT = 50.0
_RAMP_TIME_COUNT = 100
_MAX_CORRECTION = 10.0  # of a linear predictor under a nonlinear link


@stored
@dataclass
class RelativeAggregator:
    """An aggregator that measures each timestamp's losses relative to the recent ones.

    A base model's first errors on a panel are huge, and would otherwise decide the weights forever.
    For the same reason, a timestamp's weight rises linearly over the first 100.
    """

    aggregator: Aggregator
    loss_sums: Floats = field(default_factory=lambda: np.zeros(2))  # discounted loss and row count
    time_count: int = 0

    def combine_outputs(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        outputs: Sequence[BatchOutput],
        first_row: int,
    ) -> tuple[Floats, Floats]:
        """Return the prediction and the prequential one. The first of `outputs` is the baseline.

        The timestamps before that of `first_row` get the baseline, and are not learned from.
        """
        offsets, class_count = batch.times.row_offsets, _count_classes(outputs[0])
        if not (len(batch) or class_count):
            weights = self.aggregator.compute_query_weights(batch)
            prediction = _EXPERTS.combine_predictions(weights, queries.lead_bucket, outputs)
            return prediction, outputs[0].prequential
        skipped = slice(offsets[np.searchsorted(offsets, first_row, side="right") - 1])
        baseline = outputs[0].prequential.copy()
        baseline[skipped] = np.nan
        if len(batch):
            means = baseline[:, 0].reshape(len(batch), -1)
            errors = encode_labels(batch.y, class_count) - means
            losses = (self.aggregator.family.compute_loss_weight(means) * errors**2).sum(axis=1)
            is_known, starts = ~np.isnan(losses), batch.times.row_offsets[:-1]
            scales = np.add.reduceat(np.where(is_known, batch.weight * losses, 0.0), starts)
            _invert_recent_losses(
                self.loss_sums, np.add.reduceat(batch.frequency * is_known, starts), scales
            )
            ages = self.time_count + np.cumsum(starts >= skipped.stop)
            scales *= np.minimum(ages / _RAMP_TIME_COUNT, 1.0)
            self.time_count = int(ages[-1])
            batch = replace(batch, weight=batch.weight * batch.times.repeat_per_row(scales))
        queries = replace(queries, include_terms=False, include_undecayed_prequential=False)
        parts = replace(outputs[0], prequential=baseline), *outputs[1:]
        output = Ensemble([_EXPERTS], self.aggregator).process_batch(
            batch, queries, parts, baseline.shape[1], class_count
        )
        output.prequential[skipped] = outputs[0].prequential[skipped]
        return output.prediction, output.prequential

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(expert_count=_EXPERTS.expert_count)
        shapes.expect(self.loss_sums, 2)


@stored
@dataclass
class RandomEffectsModel(OnlineModel):
    """Aggregates `base_model` with its corrections by a `RandomEffectsFilter` per output.

    The aggregator's baseline is `base_model` while every level has a column in it. From the first
    sparse level on, it is the corrected prediction, because `base_model` cannot see that level.
    Without `has_groups`, the filters only start then, so small categories cost nothing.
    """

    base_model: OnlineModel
    family: Family
    has_groups: bool
    aggregator: RelativeAggregator
    undecayed_aggregator: RelativeAggregator
    filters: list[RandomEffectsFilter] = field(default_factory=list)
    undecayed_filters: list[RandomEffectsFilter] = field(default_factory=list)  # without drift
    is_sparse: bool = False
    row_count: float = 0.0  # before the filters started

    @classmethod
    def create(cls, base_model: OnlineModel, family: Family, has_groups: bool) -> Self:
        """Wrap an untrained model that emits prequential predictions."""
        aggregator, undecayed_aggregator = (
            RelativeAggregator(
                create_stage_aggregator(_EXPERTS.expert_count, 0, family, has_groups)
            )
            for _ in range(2)
        )
        return cls(base_model, family, has_groups, aggregator, undecayed_aggregator)

    @property
    def capabilities(self) -> Capabilities:
        return self.base_model.capabilities

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        sparse_row = -1 if self.is_sparse else _find_first_sparse_row(batch)
        if not len(batch) and (queries.include_terms or not self.filters):
            return self.base_model.process_batch(batch, queries)
        if not self.has_groups and sparse_row == len(batch):
            self.row_count += float(batch.frequency.sum())
            return self.base_model.process_batch(batch, queries)
        if len(batch):
            queries = replace(queries, include_undecayed_prequential=True)
            self.is_sparse = sparse_row < len(batch)
        base = self.base_model.process_batch(batch, queries)
        is_past = queries.lead_bucket < 0
        include_undecayed = bool(len(batch) or queries.include_undecayed or is_past.any())
        first_row = 0 if self.has_groups else max(sparse_row, 0)

        def combine(
            source: BatchOutput, queries: QueryBatch, has_drift: bool
        ) -> tuple[Floats, Floats]:
            class_count = _count_classes(source)
            outputs = [
                self._correct_output(
                    index,
                    replace(batch, y=y),
                    queries,
                    _select_class(source, index),
                    first_row,
                    has_drift,
                )
                for index, y in enumerate(
                    np.ascontiguousarray(encode_labels(batch.y, class_count).T)
                )
            ]
            static, full = (
                _stack_classes(parts, class_count) for parts in zip(*outputs, strict=True)
            )
            default = _select_default(batch, queries, sparse_row, source, full)
            aggregator = self.aggregator if has_drift else self.undecayed_aggregator
            return aggregator.combine_outputs(
                batch, queries, (default, source, static, full), first_row
            )

        output = replace(base)
        combine_decayed = partial(combine, base, queries, has_drift=True)
        if not include_undecayed:
            output.prediction, output.prequential = combine_decayed()
            return output
        queries = replace(queries, lead_bucket=np.zeros_like(queries.lead_bucket))
        combine_undecayed = partial(combine, _select_undecayed(base), queries, has_drift=False)
        use_threads = len(batch) + len(queries) > _MIN_PARALLEL_ROW_COUNT
        decayed, undecayed = run_pair(combine_decayed, combine_undecayed, use_threads)
        output.prediction, output.prequential = decayed
        output.undecayed, output.undecayed_prequential = undecayed
        output.prediction[is_past] = output.undecayed[is_past]
        return output

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.base_model,)

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        if not self.filters:
            return []
        weights = Ensemble([_EXPERTS], self.aggregator.aggregator).get_weights(
            "random effects", lead_bucket
        )
        default = _EXPERTS.names[-1 if self.is_sparse else 1]
        kinds = [default if kind == _EXPERTS.names[0] else kind for kind in weights.kinds]
        return [weights._replace(kinds=kinds)]

    def _correct_output(
        self,
        index: int,
        batch: TrainingBatch,
        queries: QueryBatch,
        base: BatchOutput,
        first_row: int,
        has_drift: bool,
    ) -> list[BatchOutput]:
        """Return one output's `base` with the static intercepts, and with all the effects.

        A new filter starts no earlier than the timestamp of `first_row`.
        """
        family, offsets, first_time = self.family, batch.times.row_offsets, 0
        filters = self.filters if has_drift else self.undecayed_filters
        row_predictors = _compute_row_predictors(family, batch, base.prequential)
        if index >= len(filters):
            if index:  # a class exists from its first label on
                first_row = max(first_row, _find_first_class_row(batch, base))
            if first_row >= len(batch) or index > len(filters):
                return [base, base]
            first_time = int(np.searchsorted(offsets, first_row, side="right")) - 1
            rows = slice(offsets[first_time], offsets[first_time + 1])
            filters.append(
                replace(self._create_filter(batch, row_predictors, rows), has_drift=has_drift)
            )
        effects, query_predictors = filters[index], family.apply_link(base.prediction)

        def build_rows(source: TrainingBatch | QueryBatch, predictors: Floats) -> FilterRows:
            regressors = _build_regressors(source.x[:, : len(effects.center) - 2], predictors)
            return FilterRows(regressors, [*source.codes, *[source.group] * self.has_groups])

        row_output, query_output = effects.process_batch(
            batch,
            first_time,
            build_rows(batch, row_predictors),
            build_rows(queries, query_predictors),
            queries.available_row_count,
            base.prequential.shape[1],
        )

        def correct(output: Rows, is_full: bool, used_predictors: Floats, means: Floats) -> Floats:
            """Substitute `means`, (rows, lead buckets), for the filter's base predictor."""
            corrected, predictors = (
                output.predictors[int(is_full), :, : means.shape[1]],
                family.apply_link(means),
            )
            predictor = corrected + output.base_weights[:, None] * (
                predictors - used_predictors[:, None]
            )
            if not family.is_quadratic:
                predictor = predictor.clip(
                    predictors - _MAX_CORRECTION, predictors + _MAX_CORRECTION
                )
            return np.where(np.isnan(corrected), means, family.apply_inverse_link(predictor))

        outputs = []
        for is_full in False, True:
            means = correct(query_output, is_full, query_predictors, base.prediction[:, None])[:, 0]
            prequential = correct(row_output, is_full, row_predictors, base.prequential)
            outputs.append(BatchOutput(means, means, prequential))
        return outputs

    def _create_filter(
        self, batch: TrainingBatch, predictors: Floats, rows: slice
    ) -> RandomEffectsFilter:
        """Create a filter that is centered and scaled on the first timestamp's `rows`."""
        assert batch.encoder is not None
        signs = [feature.signs for feature in batch.encoder.categorical_features]
        is_reduced = batch.projection is not None and batch.projection.reduces_rank
        feature_count = 0 if is_reduced else len(batch.encoder.numeric_features)
        regressors = _build_regressors(batch.x[rows, :feature_count], predictors[rows])
        center = np.average(regressors, axis=0, weights=batch.weight[rows])
        center = center.clip(regressors.min(axis=0), regressors.max(axis=0))  # exact if constant
        center[0] = 0.0
        row_weight = batch.weight[rows].sum() / batch.frequency[rows].sum()
        signs += [(1.0,)] * self.has_groups
        codes = iter([*batch.codes, batch.group])
        is_varied = [bool(np.ptp([next(codes)[rows] for _ in each])) for each in signs]
        # An immature base model's unshrunk level estimates would be learned as opposite effects.
        is_mature = self.row_count + batch.frequency[: rows.start].sum() >= _MIN_MATURE_ROW_COUNT
        return RandomEffectsFilter.create(
            self.family, signs, is_varied, center, float(row_weight), float(is_mature)
        )


def _build_regressors(x: Floats, predictors: Floats) -> Floats:
    regressors = np.empty((len(x), 2 + x.shape[1]), order="F")
    regressors[:, :BASE_COLUMN] = 1.0
    regressors[:, BASE_COLUMN], regressors[:, BASE_COLUMN + 1 :] = predictors, x
    return regressors


def _find_first_sparse_row(batch: TrainingBatch) -> int:
    """Return the first row with a level that has no column, or else the row count."""
    assert batch.encoder is not None
    features = [each for each in batch.encoder.categorical_features for _ in each.signs]
    first_row = len(batch)
    for feature, codes in zip(features, batch.codes, strict=False):
        if feature.is_sparse and (is_sparse := codes > len(feature.column_indices)).any():
            first_row = min(first_row, int(is_sparse.argmax()))
    return first_row


def _select_default(
    batch: TrainingBatch,
    queries: QueryBatch,
    sparse_row: int,
    base: BatchOutput,
    corrected: BatchOutput,
) -> BatchOutput:
    """Return `corrected` where the row `sparse_row` has been trained on, and `base` before."""
    if sparse_row < 0 or sparse_row == len(batch):
        return corrected if sparse_row < 0 else base
    offsets = batch.times.row_offsets
    row = offsets[np.searchsorted(offsets, sparse_row, side="right")]
    query = np.searchsorted(queries.available_row_count, row)
    prediction = np.concatenate([base.prediction[:query], corrected.prediction[query:]])
    prequential = np.concatenate([base.prequential[:row], corrected.prequential[row:]])
    return BatchOutput(prediction, prediction, prequential)


def _select_undecayed(output: BatchOutput) -> BatchOutput:
    rows = (
        output.prequential if output.undecayed_prequential is None else output.undecayed_prequential
    )
    return BatchOutput(output.undecayed, output.undecayed, rows[:, :1])


def _compute_row_predictors(family: Family, batch: TrainingBatch, prequential: Floats) -> Floats:
    """Return the base's linear predictors, or the timestamp's mean label where it had none."""
    predictors: Floats = family.apply_link(prequential[:, :1].ravel())
    if not (is_missing := np.isnan(predictors)).any():
        return predictors
    starts = batch.times.row_offsets[:-1]
    means = np.add.reduceat(batch.weight * batch.y, starts) / np.add.reduceat(batch.weight, starts)
    if family.is_bounded:
        means = 0.02 + 0.96 * means
    elif not family.is_quadratic:
        means = np.where(means > 0, means, 0.1)
    return np.where(is_missing, batch.times.repeat_per_row(family.apply_link(means)), predictors)


def _find_first_class_row(batch: TrainingBatch, base: BatchOutput) -> int:
    """Return the first row that has the class of `batch.y`, or a positive probability for it."""
    return int(np.argmax(np.append((batch.y > 0) | (base.prequential[:, 0] > 0), True)))


def _count_classes(output: BatchOutput) -> int:
    return output.prediction.shape[1] if output.prediction.ndim > 1 else 0


def _select_class(output: BatchOutput, index: int) -> BatchOutput:
    """Return the predictions of one class, or `output` itself if it has no classes."""
    if not _count_classes(output):
        return output
    prediction = output.prediction[:, index]
    return BatchOutput(prediction, prediction, output.prequential[..., index])


def _stack_classes(outputs: Sequence[BatchOutput], class_count: int) -> BatchOutput:
    """Invert `_select_class`. The aggregator normalizes the probabilities."""
    if not class_count:
        return outputs[0]
    prediction = np.stack([output.prediction for output in outputs], axis=-1)
    prequential = np.stack([output.prequential for output in outputs], axis=-1)
    return BatchOutput(prediction, prediction, prequential)


@kernel
def _invert_recent_losses(sums: Floats, row_counts: Floats, losses: Floats) -> None:
    """Replace each timestamp's loss by 1 / the discounted mean loss of the rows up to it."""
    for t in range(len(losses)):
        retained = _RECENT_ROW_COUNT / (_RECENT_ROW_COUNT + row_counts[t])
        sums[0], sums[1] = retained * sums[0] + losses[t], retained * sums[1] + row_counts[t]
        losses[t] = sums[1] / sums[0] if sums[0] > 1e-200 else 1.0
