"""The multinomial linear model under an explicit exponential decay, or under the learned one."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.ensemble import Ensemble
from upweight.ensemble.outputs import encode_labels, expand_block, expand_classes
from upweight.experts.linear.half_life_grid import UNDECAYED_INDEX
from upweight.experts.linear.multinomial import MultinomialExperts
from upweight.families.multinomial import apply_softmax, compute_centering_factors
from upweight.inference.online_sandwich import OnlineSandwich
from upweight.inference.score_sums import ScoreSums
from upweight.models.linear import LinearModel
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch
from upweight.online.expert_losses import LossRecorder


@stored
@dataclass
class MultinomialModel(LinearModel):
    """Multinomial experts, whose classes share the aggregator's weights.

    Attributes
    ----------
    class_sandwiches, class_score_sums
        Those of each class's indicator, in place of `sandwich` and `score_sums`.
    class_totals
        One plus the rows of each class, since there were three classes.
    """

    experts: MultinomialExperts
    class_sandwiches: list[OnlineSandwich] = field(default_factory=list)
    class_score_sums: list[ScoreSums] = field(default_factory=list)
    class_totals: Floats = field(default_factory=lambda: np.ones(2))

    @classmethod
    def from_binomial(cls, model: LinearModel) -> Self:
        """Convert a logistic model to one of two classes that predicts the same."""
        experts = MultinomialExperts.from_binomial(model.experts)
        converted = cls(experts, model.aggregator, None)
        if model.sandwich and model.score_sums:
            converted.class_sandwiches = [model.sandwich, deepcopy(model.sandwich)]
            converted.class_score_sums = [model.score_sums, deepcopy(model.score_sums)]
        return converted

    def check_shapes(self, shapes: ShapeChecker) -> None:
        super().check_shapes(shapes)
        shapes.expect(self.class_totals, self.experts.class_count)

    def add_class(self) -> None:
        """Add a class that no earlier row had."""
        self.experts.add_class()
        self.class_totals = np.append(self.class_totals, 1.0)
        if self.class_sandwiches:
            self.class_sandwiches.append(OnlineSandwich.from_half_lives(self.experts.half_lives))
            residual_count = 2 if self.aggregator else 1
            self.class_score_sums.append(ScoreSums.create(self.experts.per_group, residual_count))

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        experts, class_count = self.experts, self.experts.class_count
        bucket_count = experts.count_lead_buckets(batch)
        if not (experts.per_group or len(batch) or queries.scoring or queries.include_terms):
            return BatchOutput(
                *self.predict_pooled(queries.lead_bucket, queries.x),
                np.empty((0, bucket_count, class_count)),
            )
        if self.class_sandwiches and self.aggregator:
            queries = replace(queries, include_undecayed_prequential=True)
        flat_batch, flat_queries = expand_classes(batch, queries, class_count)
        flat_batch = replace(flat_batch, frequency=flat_batch.frequency / class_count)
        ensemble = Ensemble([experts], self.aggregator)
        combined = ensemble.allocate_output(flat_batch, flat_queries, bucket_count)
        undecayed = np.empty((len(queries), class_count))
        for block in ensemble.iterate_blocks(batch, queries, None, bucket_count, class_count):
            logits = block.query_predictions.reshape(-1, class_count, experts.expert_count)
            undecayed[block.query_slice] = logits[:, :, UNDECAYED_INDEX]
            if queries.scoring and self.aggregator:
                scored_logits = logits[:, :, self._find_unshrunk_experts()]
                self._record_losses(queries.scoring[block.query_slice], scored_logits)
            if self.aggregator and block.coefficients is not None:
                replaced, replacements = self._find_replaced_experts()
                block.coefficients[..., replaced] = block.coefficients[..., replacements]
            ensemble.aggregate_block(
                flat_batch, flat_queries, expand_block(block, class_count), combined
            )

        def split_classes(values: Floats) -> Floats:
            return values.reshape(len(values) // class_count, class_count, *values.shape[1:])

        output = BatchOutput(
            apply_softmax(split_classes(combined.prediction)),
            apply_softmax(undecayed),
            split_classes(combined.prequential).mT,
        )
        if combined.baseline_prequential is not None:
            output.undecayed_prequential = split_classes(combined.baseline_prequential).mT
        weights, coefficients = combined.query_weights[::class_count], combined.coefficients
        self._update_class_terms(batch, queries, output, weights, split_classes(coefficients))
        return output

    def _record_losses(self, scoring: LossRecorder, logits: Floats) -> None:
        """Record the log loss of `logits` (queries, classes, half-lives)."""
        labels = np.nan_to_num(scoring.actual).astype(np.int64)
        is_known = labels < logits.shape[1]
        probabilities = apply_softmax(logits)[np.arange(len(labels)), labels * is_known]
        replace(scoring, actual=np.ones(len(labels))).record_losses(
            slice(None),
            probabilities * is_known[:, None],
            np.arange(logits.shape[2]),
            self.experts.family,
        )

    def _update_class_terms(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        output: BatchOutput,
        expert_weights: Floats,
        coefficients: Floats,
    ) -> None:
        """Call `_update_terms` for each class, with coefficients that sum to zero over them."""
        if not self.class_sandwiches:
            return
        labels = encode_labels(batch.y, self.experts.class_count)
        totals = np.vstack([self.class_totals, labels * batch.frequency[:, None]]).cumsum(axis=0)
        if len(batch):
            self.class_totals = totals[-1].copy()
        factors = compute_centering_factors(
            totals[queries.available_row_count[: len(coefficients)]]
        )
        centered = coefficients - coefficients.mean(axis=1, keepdims=True)
        for k, (sandwich, sums) in enumerate(
            zip(self.class_sandwiches, self.class_score_sums, strict=True)
        ):
            part = output.select_class(k)
            replace(self, sandwich=sandwich, score_sums=sums)._update_terms(
                replace(batch, y=labels[:, k].copy()), queries, part, expert_weights, centered[:, k]
            )
            output.terms += [replace(terms, variance_factors=factors[:, k]) for terms in part.terms]
