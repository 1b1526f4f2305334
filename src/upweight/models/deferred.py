"""A linear fit from one weighted sum over the rows, which defers its prequential pass.

Prequential residuals need a solve at every time. That costs about ten times as much as the sum, and
many fits never use them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, Exponential
from upweight.experts.linear.half_life_grid import find_indicator_block
from upweight.families.gaussian import Gaussian
from upweight.inference.estimates import CoefficientEstimates
from upweight.inference.online_sandwich import SandwichComponents
from upweight.models.composite import ConvergedGlm, check_class_size_limit
from upweight.models.linear import LinearModel
from upweight.numerics.accumulators.exponential import Moments
from upweight.numerics.sample_weights import compute_effective_sample_size
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.timeline import BatchTimes

_MIN_LOG_WEIGHT = -600.0  # older rows are dropped, because denormal arithmetic is slow


@stored
@dataclass
class DeferredModel(OnlineModel):
    """A pooled linear model under an explicit decay.

    Attributes
    ----------
    batch_model
        Receives all the rows at once, weighted as of `reference_tick`. It predicts even after the
        prequential pass, until more rows arrive.
    outputs_class_columns
        Whether a prediction has a probability column for each class, even if there are two.
    online_model
        The result of the prequential pass, once the caller has run it.
    weight_sum, effective_size
        The sum of the decayed weights, and Kish's effective sample size.
    """

    decay: Decay | None
    time_axis: TimeAxis
    batch_model: LinearModel | ConvergedGlm | None
    outputs_class_columns: bool = False
    online_model: OnlineModel | None = None
    reference_tick: float = -math.inf
    weight_sum: float = 0.0
    effective_size: float = math.inf

    @classmethod
    def create(cls, decay: Decay | None, time_axis: TimeAxis, target: Target) -> Self:
        """Create a model with no rows.

        Unless the target's family is quadratic, the sum provides only the moments, and the caller
        must set the exact coefficients of the `ConvergedGlm`.
        """
        is_exponential = isinstance(decay, Exponential)
        least_squares = LinearModel.create(
            decay.get_half_life_ticks(time_axis) if decay and is_exponential else math.inf,
            family=Gaussian(),
            per_group=False,
            emit_prequential=False,
            track_standard_errors=False,
        )
        if target.family.is_quadratic:
            return cls(decay, time_axis, least_squares)
        outputs_class_columns = target.family.is_classification and not target.is_binary
        return cls(
            decay, time_axis, ConvergedGlm(least_squares, target.family), outputs_class_columns
        )

    @property
    def supports_incremental_update(self) -> bool:
        """Whether the sum determines the fit, and elapsed time scales all weights equally."""
        is_least_squares = isinstance(self.batch_model, LinearModel)
        return is_least_squares and isinstance(self.decay, Exponential | None)

    def get_predicting_model(self) -> OnlineModel:
        model = self.batch_model or self.online_model
        return model.get_predicting_model() if model else self

    def get_children(self) -> list[OnlineModel]:
        return [model for model in (self.batch_model, self.online_model) if model]

    def set_reference_tick(self, tick: float) -> None:
        """Measure the ages of the following batches from `tick`."""
        if self.decay and self.weight_sum:
            age = np.array([tick - self.reference_tick])
            self.weight_sum *= math.exp(self.decay.compute_log_weights(age, self.time_axis)[0])
        self.reference_tick = max(self.reference_tick, tick)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """See `OnlineModel.process_batch`. Before the prequential pass, only an empty batch
        may have queries.
        """
        if self.online_model and len(batch):
            self.batch_model = None
        if not self.batch_model:
            assert self.online_model
            return self.online_model.process_batch(batch, queries)
        weighted_batch = batch
        if len(batch):
            if batch.class_labels is not None:  # as the prequential pass would, only much later
                check_class_size_limit(len(batch.class_labels), batch.x.shape[1])
            weighted_batch = self._collapse_times(batch)
            self._update_effective_size(weighted_batch.weight, weighted_batch.frequency)
        output = self.batch_model.process_batch(weighted_batch, queries)
        online_terms: Sequence[CoefficientEstimates | None] = [None] * len(output.terms)
        if output.terms and self.online_model:
            online_terms = self.online_model.process_batch(batch, queries).terms
        terms = [
            self._add_error_sums(*pair, batch)
            for pair in zip(output.terms, online_terms, strict=True)
        ]
        prediction = output.prediction
        if self.outputs_class_columns and prediction.ndim == 1:
            prediction = np.column_stack([1 - prediction, prediction])
        return BatchOutput(prediction, np.full(prediction.shape, np.nan), output.prequential, terms)

    def _collapse_times(self, batch: TrainingBatch) -> TrainingBatch:
        """Apply the decay, and move the rows to `reference_tick`. The last time always stays."""
        start, weight = 0, batch.weight
        if self.decay:
            ages = self.reference_tick - batch.times.ticks
            log_weights = self.decay.compute_log_weights(ages, self.time_axis)
            start = int(batch.times.row_offsets[np.searchsorted(log_weights[:-1], _MIN_LOG_WEIGHT)])
            factors = batch.times.repeat_per_row(np.exp(log_weights, out=log_weights))[start:]
            weight = np.multiply(factors, weight[start:], out=factors)
        ticks, projection = np.array([self.reference_tick]), batch.projection
        times = BatchTimes(
            row_offsets=np.array([0, len(weight)]),
            ticks=ticks,
            elapsed_steps=ticks,
            is_late=np.zeros(1, dtype=bool),
            snapshot_generations=np.empty((1, 0), dtype=np.int64),
            is_undelayed=True,
        )
        if projection:
            projection = replace(projection, version_by_time=projection.version_by_time[-1:])
        return replace(
            batch,
            x=np.asfortranarray(batch.x[start:]),
            y=batch.y[start:],
            weight=weight,
            frequency=batch.frequency[start:],
            group=batch.group[start:],
            times=times,
            column_counts=batch.column_counts[-1:],
            projection=projection,
        )

    def _update_effective_size(self, weight: Floats, frequency: Floats) -> None:
        """Use 1 / size = sum(fraction ** 2 / part_size), over the old rows and the new ones."""
        if added_weight := float(weight.sum()):
            self.weight_sum += added_weight
            fraction = added_weight / self.weight_sum
            added_size = compute_effective_sample_size(weight, frequency)
            inverse_size = (1 - fraction) ** 2 / self.effective_size + fraction**2 / added_size
            self.effective_size = 1 / inverse_size

    def _add_error_sums(
        self,
        estimates: CoefficientEstimates,
        online: CoefficientEstimates | None,
        batch: TrainingBatch,
    ) -> CoefficientEstimates:
        """Before the prequential pass there is no meat, so its weight sum is NaN."""
        effective_size = np.array([self.effective_size])
        if online and online.sandwich_components:
            return replace(
                estimates,
                sandwich_components=replace(
                    online.sandwich_components, effective_size=effective_size
                ),
                dependence=online.dependence,
                variance_factors=online.variance_factors,
            )
        model = self.batch_model
        least_squares = model.online if isinstance(model, ConvergedGlm) else model
        assert isinstance(least_squares, LinearModel)
        [state] = least_squares.experts.half_life_blocks
        bread = Moments.from_packed(
            state.moments[:, :, 0], state.centers, find_indicator_block(batch)
        )
        meat = replace(bread, weight_sum=np.full(1, np.nan))
        return replace(
            estimates, sandwich_components=SandwichComponents(bread, meat, effective_size)
        )
