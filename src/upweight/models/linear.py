"""The linear model under an explicit exponential decay, or under the learned one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble, EnsembleOutput
from upweight.experts.linear.compression import CompressedBatch
from upweight.experts.linear.half_life_grid import (
    HALF_LIFE_GRID,
    PARTIAL_SHRINKAGE,
    UNDECAYED_INDEX,
    LinearExperts,
    find_indicator_block,
    has_slopes,
)
from upweight.families.base import Family
from upweight.inference.estimates import CoefficientEstimates
from upweight.inference.score_sums import ScoreSums
from upweight.models.score_tracking import track_scores
from upweight.numerics.column_views import ColumnViews
from upweight.online.base import (
    BatchOutput,
    Capabilities,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)
from upweight.online.blocks import ExpertBlock
from upweight.screening.envelope import SUSPECT
lazy from upweight.inference.dependence import UndecayedPart
lazy from upweight.inference.online_sandwich import (
    OnlineSandwich,
    SandwichComponents,
    compute_sandwich_weights,
)
lazy from upweight.models.group_prediction import predict_groups

_NEGLIGIBLE_WEIGHT = 1e-40


@stored
@dataclass
class LinearModel(OnlineModel):
    """Linear experts, combined by an aggregator if the half-life is learned."""

    experts: LinearExperts
    aggregator: Aggregator | None
    sandwich: OnlineSandwich | None
    score_sums: ScoreSums | None = None

    @classmethod
    def create(
        cls,
        half_life: float | None,
        *,
        family: Family,
        per_group: bool,
        emit_prequential: bool,
        track_standard_errors: bool,
    ) -> Self:
        """Create a model with no rows.

        Parameters
        ----------
        half_life
            In ticks. Infinity means no decay, and None learns the decay.
        family
            The GLM family.
        per_group
            Whether each group has its own coefficients.
        emit_prequential
            Whether to predict each row before learning from it, as intervals require.
        track_standard_errors
            Whether to accumulate the sandwich sums. It implies `emit_prequential`.

        Returns
        -------
        LinearModel
        """
        experts = LinearExperts.create(
            half_life, family, per_group, emit_prequential or track_standard_errors
        )
        aggregator = None
        if experts.is_adaptive:
            aggregator = Aggregator.create(
                experts.expert_count,
                UNDECAYED_INDEX,
                family=family,
                use_trust_region=not family.is_bounded,
                half_lives=experts.get_expert_grid()[0],
            )
        if not track_standard_errors:
            return cls(experts, aggregator, None)
        sandwich = OnlineSandwich.from_half_lives(experts.half_lives)
        return cls(
            experts, aggregator, sandwich, ScoreSums.create(per_group, 2 if aggregator else 1)
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(expert_count=self.experts.expert_count)

    @property
    def capabilities(self) -> Capabilities:
        is_quadratic = self.experts.family.is_quadratic
        return Capabilities(
            uses_second_moments_only=is_quadratic,
            has_coefficients=True,
            reads_compressed_runs=self._compresses_rows,
        )

    @property
    def _compresses_rows(self) -> bool:
        experts = self.experts
        return experts.is_adaptive and experts.family.is_quadratic and not experts.per_group

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        if not self.aggregator:
            return []
        return [Ensemble([self.experts], self.aggregator).get_weights("linear", lead_bucket)]

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if not (len(batch) or queries.scoring or queries.include_terms) and (
            predictions := self._predict_groups(queries)
            if self.experts.per_group
            else self.predict_pooled(queries.lead_bucket, queries.x)
        ):
            return BatchOutput(*predictions, np.empty((0, self.experts.count_lead_buckets(batch))))
        if self.score_sums and self.aggregator:
            queries = replace(queries, include_undecayed_prequential=True)
        compressed = CompressedBatch.from_batch(batch, queries) if self._compresses_rows else None
        if compressed:
            moments = compressed.row_runs.moments
            combined, undecayed = self._run_ensemble(compressed.batch, compressed.queries, moments)
            undecayed = compressed.expand_output(combined, undecayed)
        else:
            combined, undecayed = self._run_ensemble(batch, queries)
        output = BatchOutput(combined.prediction, undecayed, combined.prequential)
        output.undecayed_prequential = combined.baseline_prequential
        self._update_terms(batch, queries, output, combined.query_weights, combined.coefficients)
        return output

    def _run_ensemble(
        self, batch: TrainingBatch, queries: QueryBatch, time_moments: Floats | None = None
    ) -> tuple[EnsembleOutput, Floats]:
        """Return the aggregate and the undecayed predictions, and record the half-lives' losses."""
        undecayed = np.empty(len(queries))
        scoring = queries.scoring if self.aggregator else None
        scored_experts = self._find_unshrunk_experts() if scoring else None

        if self.aggregator and queries.include_terms:
            replaced, replacements = self._find_replaced_experts()
            differences = np.empty((len(queries), 1 + batch.x.shape[1], len(replaced)))

        def observe_block(block: ExpertBlock) -> None:
            undecayed[block.query_slice] = block.query_predictions[:, UNDECAYED_INDEX]
            if self.aggregator and block.coefficients is not None:
                values = block.coefficients
                differences[block.query_slice] = values[..., replacements] - values[..., replaced]
            if scoring and scored_experts is not None:
                scoring.record_losses(
                    block.query_slice, block.query_predictions, scored_experts, self.experts.family
                )

        bucket_count = self.experts.count_lead_buckets(batch)
        combined = Ensemble([self.experts], self.aggregator).process_batch(
            batch, queries, time_moments, bucket_count, observe_block=observe_block
        )
        if self.aggregator and queries.include_terms:
            combined.coefficients += np.matvec(differences, combined.query_weights[:, replaced])
        return combined, undecayed

    def _update_terms(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        output: BatchOutput,
        expert_weights: Floats,
        coefficients: Floats,
    ) -> None:
        """Update the sums behind the standard errors, and set `output.terms` if requested."""
        median_half_life, effective_half_life = self._summarize_half_lives(expert_weights)
        prequentials = [output.prequential]
        if self.aggregator and output.undecayed_prequential is not None:
            prequentials.append(output.undecayed_prequential)
        if self.sandwich and batch.run_verdicts is not None and self.experts.family.is_quadratic:
            # `RollbackModel` does not restore these sums, so suspect rows must not change them.
            is_kept = batch.run_verdicts != SUSPECT
            weight = np.where(is_kept, 1.0, _NEGLIGIBLE_WEIGHT) * batch.weight
            x = np.asfortranarray(batch.x * is_kept[:, None])
            batch = replace(batch, x=x, y=batch.y * is_kept, weight=weight)
            prequentials = [np.where(is_kept[:, None], each, np.nan) for each in prequentials]
        components = self._update_sandwich(batch, queries, prequentials[0], effective_half_life)
        dependence = track_scores(
            self.score_sums, batch, queries, self.experts.family, prequentials
        )
        if queries.include_terms:
            if components and self.aggregator:
                shrinkage = PARTIAL_SHRINKAGE * np.isfinite(effective_half_life)
                if dependence:
                    fraction = self._compute_undecayed_fraction(expert_weights)
                    undecayed_part = UndecayedPart(components[1::2], fraction, shrinkage)
                    dependence = replace(dependence, undecayed=undecayed_part)
                components = components[::2].shrink_toward(components[1::2], shrinkage)
            is_least_squares = self.experts.family.is_quadratic and not self.aggregator
            estimates = None if is_least_squares else coefficients
            output.terms = [
                CoefficientEstimates(estimates, median_half_life, components, dependence)
            ]

    def predict_pooled(
        self, lead_bucket: Ints, x: Floats | ColumnViews, include_undecayed: bool = True
    ) -> tuple[Floats, Floats]:
        """Return the predictions and the undecayed predictions, without the block loop.

        Unless `include_undecayed`, the second array is unspecified.
        """
        if not self.experts.model_count:
            return np.full(len(lead_bucket), np.nan), np.full(len(lead_bucket), np.nan)
        needs_undecayed = include_undecayed or self._has_trust_region
        combinations = self._select_combinations(lead_bucket)
        return self._apply_trust_region(
            self.experts.predict_combined(*combinations, x, needs_undecayed)
        )

    def _predict_groups(self, queries: QueryBatch) -> tuple[Floats, Floats] | None:
        """As `predict_pooled` for a model per group, or None if the block loop is needed."""
        out = predict_groups(self.experts, *self._select_combinations(queries.lead_bucket), queries)
        return None if out is None else self._apply_trust_region(out)

    def _select_combinations(self, lead_bucket: Ints) -> tuple[Floats, Ints]:
        """Return the experts' weights in each combination, and each query's combination."""
        expert_count, aggregator = self.experts.expert_count, self.aggregator
        weights = (
            aggregator.get_gated_weights(slice(None)) if aggregator else np.eye(1, expert_count)
        )
        # The undecayed expert is last, which is also where `PAST_LEAD_BUCKET` (-1) points.
        weights = np.vstack([weights, np.eye(1, expert_count, UNDECAYED_INDEX)])
        return weights, lead_bucket if aggregator else np.zeros_like(lead_bucket)

    @property
    def _has_trust_region(self) -> bool:
        return bool(self.aggregator and self.aggregator.use_trust_region)

    def _apply_trust_region(self, predictions: Floats) -> tuple[Floats, Floats]:
        if self.aggregator and self._has_trust_region:
            self.aggregator.shrink_to_baseline(predictions[0], predictions[1])
        return predictions[0], predictions[-1]

    def _find_replaced_experts(self) -> tuple[Ints, Ints]:
        """Return the experts without slopes, whose zeros would bias the reported coefficients.

        Also return their replacements, which have the same half-lives and the undecayed slopes.
        """
        half_lives, shrinkages = self.experts.get_expert_grid()
        replaced = np.flatnonzero(~has_slopes(half_lives, shrinkages))
        is_match = (half_lives[replaced, None] == half_lives) & (shrinkages == np.inf)
        return replaced, np.argmax(is_match, axis=1)

    def _find_unshrunk_experts(self) -> Ints:
        """Return the expert with no shrinkage for each entry of `HALF_LIFE_GRID`."""
        half_lives, shrinkages = self.experts.get_expert_grid()
        is_match = (half_lives == HALF_LIFE_GRID[:, None]) & (shrinkages == 0)
        return np.asarray(np.argmax(is_match, axis=1))

    def _summarize_half_lives(self, expert_weights: Floats) -> tuple[Floats, Floats]:
        """Return the median and the effective half-life of each row of weights, if learned."""
        if not (self.aggregator and len(expert_weights)):
            return np.full(len(expert_weights), np.nan), np.full(len(expert_weights), np.nan)
        return self._compute_median_half_life(expert_weights), self._compute_effective_half_life(
            expert_weights
        )

    def _compute_median_half_life(self, expert_weights: Floats) -> Floats:
        half_lives = self.experts.get_expert_grid()[0]
        cumulative_weights = expert_weights @ (half_lives[:, None] <= HALF_LIFE_GRID)
        return np.asarray(HALF_LIFE_GRID[np.argmax(cumulative_weights >= 0.5, axis=1)])

    def _compute_effective_half_life(self, expert_weights: Floats) -> Floats:
        """Return the grid half-life whose slopes have about the variance of the combination's."""
        half_lives, shrinkages = self.experts.get_expert_grid()
        slope_errors = has_slopes(half_lives, shrinkages) * half_lives**-0.5 / (1 + shrinkages)
        half_life = 1 / np.maximum(expert_weights @ slope_errors, 1e-9) ** 2
        return np.asarray(HALF_LIFE_GRID[np.searchsorted(HALF_LIFE_GRID, half_life / 1.41)])

    def _compute_undecayed_fraction(self, expert_weights: Floats) -> Floats:
        """Return the weight of the undecayed slopes in the combination's slopes."""
        half_lives, shrinkages = self.experts.get_expert_grid()
        is_decayed = np.isfinite(half_lives) & has_slopes(half_lives, shrinkages)
        return np.asarray(1 - expert_weights @ (is_decayed / (1 + shrinkages)))

    def _update_sandwich(
        self, batch: TrainingBatch, queries: QueryBatch, prequential: Floats, half_lives: Floats
    ) -> SandwichComponents | None:
        """Merge the batch, and return the components of the first `len(half_lives)` queries.

        For the learned decay, each query has two: at its entry of `half_lives`, and undecayed.
        Compressed rows are skipped: they do not preserve the meat, which depends on fourth moments.
        """
        if not self.sandwich or batch.is_compressed or not (len(batch) or len(half_lives)):
            return None
        experts, query_count = self.experts, len(half_lives)
        lanes = np.zeros((query_count, 1), dtype=np.int64)
        if self.aggregator:
            decayed_lanes = np.argmax(half_lives[:, None] == experts.half_lives.ravel(), axis=1)
            lanes = np.column_stack([decayed_lanes, lanes + UNDECAYED_INDEX])
        requests = (
            queries.available_row_count[:query_count].repeat(lanes.shape[1]),
            experts.get_model_indices(queries.group[:query_count]).repeat(lanes.shape[1]),
            lanes.ravel(),
        )
        prediction = prequential[:, 0] if prequential.shape[1] else np.full(len(batch), np.nan)
        return self.sandwich.update_components(
            (batch.x, batch.y, experts.get_model_indices(batch.group)),
            compute_sandwich_weights(
                experts.family, batch.y, prediction, batch.weight, batch.frequency
            ),
            (batch.times.row_offsets, experts.get_decay_times(batch)),
            requests,
            find_indicator_block(batch),
            batch.feature_capacity,
        )
