"""The aggregator: gated MLpol weights over expert predictions, one set per lead bucket."""

from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats, Ints, Records
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator_kernel import (
    AggregatorInput,
    AggregatorOutput,
    AggregatorState,
    aggregate_block,
)
from upweight.ensemble.break_detector import BreakDetector, create_break_detector
from upweight.ensemble.mlpol import create_regret_state
from upweight.ensemble.trust_region import create_trust_region, shrink_to_baseline
from upweight.ensemble.warm_start import WarmStart, create_warm_start
from upweight.families.base import Family
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import ExpertBlock
from upweight.online.timeline import LEAD_BUCKET_COUNT, PAST_LEAD_BUCKET

_NO_ROWS, _NO_RADII = np.empty((0, 1)), np.empty(0)


@stored
@dataclass
class Aggregator:
    """Predicts baseline + gate * sum(weights * (experts - baseline)), and learns both online.

    The arrays are described in `AggregatorState`.
    """

    family: Family
    baseline_index: int
    borrows_evidence: bool
    use_trust_region: bool
    trust_region: Records
    warm_start: WarmStart
    break_detector: BreakDetector
    regret_state: Floats
    expert_weights: Floats
    gate_state: Floats
    gate_values: Floats
    pending_regrets: Floats
    pending_baseline_losses: Floats
    pending_target_squares: Floats
    pending_gains: Floats
    generations: Ints
    long_lead_allowance: float = 0.0

    @classmethod
    def create(
        cls,
        expert_count: int,
        baseline_index: int,
        fold_count: int = 1,
        borrows_evidence: bool = False,
        *,
        family: Family,
        use_trust_region: bool = False,
        half_lives: Floats | None = None,
    ) -> Aggregator:
        """Create an aggregator that predicts the baseline until there is evidence against it.

        Parameters
        ----------
        expert_count
            A multiple of `VECTOR_WIDTH`.
        baseline_index
            The column of the baseline expert.
        fold_count
            Group g belongs to fold g % fold_count. The gate counts each fold as an observation.
        borrows_evidence
            Whether a lead bucket with too few observations uses the nearest shorter bucket.
        family
            Defines the loss.
        use_trust_region
            Whether to shrink large deviations from the baseline.
        half_lives
            Each expert's half-life in sampling intervals, which enables the warm start.

        Returns
        -------
        Aggregator
        """
        return cls(
            family,
            baseline_index,
            borrows_evidence,
            use_trust_region,
            trust_region=create_trust_region(),
            warm_start=create_warm_start(
                expert_count, baseline_index, half_lives, family.is_bounded
            ),
            break_detector=create_break_detector(expert_count),
            regret_state=create_regret_state(LEAD_BUCKET_COUNT, expert_count),
            expert_weights=np.full((LEAD_BUCKET_COUNT, expert_count), 1 / expert_count),
            gate_state=create_regret_state(LEAD_BUCKET_COUNT, 1),
            gate_values=np.zeros(LEAD_BUCKET_COUNT),
            pending_regrets=np.zeros((LEAD_BUCKET_COUNT, expert_count)),
            pending_baseline_losses=np.zeros(LEAD_BUCKET_COUNT),
            pending_target_squares=np.zeros(LEAD_BUCKET_COUNT),
            pending_gains=np.zeros((LEAD_BUCKET_COUNT, fold_count)),
            generations=np.zeros(LEAD_BUCKET_COUNT, dtype=np.int64),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expert_count, fold_count = shapes["expert_count"], max(self.pending_gains.shape[-1], 1)
        shapes.expect_index(self.baseline_index, expert_count)
        shapes.expect_like(Aggregator.create(expert_count, 0, fold_count, family=self.family))

    def process_block(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        block: ExpertBlock,
        prequential: Floats,
        prediction: Floats,
        baseline_prequential: Floats | None = None,
        squared_radii: Floats = _NO_RADII,
    ) -> Floats:
        """Combine the experts of `block`, and update the weights on its timestamps.

        Parameters
        ----------
        batch, queries
            The rows that `block.block_range` indexes.
        block
            Every expert's predictions.
        prequential, prediction
            Outputs of shape (batch rows, lead buckets) and (queries,). The block's part is written.
        baseline_prequential
            If given, an output of shape (batch rows, 1) for the baseline expert at lead bucket 0.
        squared_radii
            Unless empty, it receives each query's trust region, which is then not applied.

        Returns
        -------
        Floats
            The gated weights, (block queries, experts), if `queries.include_terms`; else no rows.
        """
        term_row_count = len(block.query_predictions) * queries.include_terms
        query_weights = np.zeros((term_row_count, self.expert_weights.shape[1]))
        state = AggregatorState(
            self.baseline_index,
            self.borrows_evidence,
            self.use_trust_region,
            self.trust_region,
            self.regret_state,
            self.expert_weights,
            self.gate_state,
            self.gate_values,
            self.pending_regrets,
            self.pending_baseline_losses,
            self.pending_target_squares,
            self.pending_gains,
            self.generations,
            self.long_lead_allowance,
        )
        inputs = AggregatorInput(
            batch.y,
            batch.weight,
            batch.frequency,
            batch.group,
            queries.available_row_count,
            queries.lead_bucket,
            block.prequential_predictions,
            block.query_predictions,
        )
        aggregate_block(
            self.family,
            state,
            self.warm_start,
            self.break_detector,
            inputs,
            batch.times,
            block.block_range,
            AggregatorOutput(
                prequential,
                prediction,
                query_weights,
                _NO_ROWS if baseline_prequential is None else baseline_prequential,
                squared_radii,
            ),
        )
        return query_weights

    def compute_query_weights(self, batch: TrainingBatch) -> Floats:
        """Return the weights that a query gets in each lead bucket, and last in the past.

        Unlike `get_gated_weights`, they include borrowed evidence. `batch` has no rows.
        """
        buckets = np.append(np.arange(LEAD_BUCKET_COUNT), PAST_LEAD_BUCKET)
        zeros, expert_count = np.zeros_like(buckets), self.expert_weights.shape[1]
        queries = QueryBatch(batch.x, zeros, zeros, buckets, include_terms=True)
        predictions = np.empty((0, 1, expert_count)), np.zeros((len(buckets), expert_count))
        block = ExpertBlock((0, 0, 0, len(buckets)), *predictions)
        return self.process_block(batch, queries, block, _NO_ROWS, np.empty(len(buckets)))

    def get_gated_weights(self, lead_bucket: int | slice = 0) -> Floats:
        """Return each expert's weight at `lead_bucket`, after the gate and the warm start."""
        weights = self.expert_weights * self.gate_values[:, None]
        weights[0] += (1 - self.gate_values[0]) * self.warm_start.posterior
        weights[1:, self.baseline_index] += 1 - self.gate_values[1:]
        return np.asarray(weights[lead_bucket])

    def shrink_to_baseline(self, prediction: Floats, baseline: Floats) -> None:
        """Apply the trust region, in place, to a `prediction` made with `get_gated_weights`."""
        offsets, radii = np.array([0, len(prediction)]), self.trust_region["squared_radius"].copy()
        shrink_to_baseline(prediction, baseline, offsets, radii)
