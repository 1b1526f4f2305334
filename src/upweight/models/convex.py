"""`model="convex"`: a weighted average of outside forecasts, which are the features.

Each forecast is a number, or the probability of a
true or false label. The weights are non-negative and sum to 1. They start equal and learn from the
first row on, so there may be more forecasts than rows.

The weights are those of [MLpol][upweight.ensemble], without clipping or a gate. A half-life
discounts the regrets, and `"auto"` aggregates half-lives from 2 to 1,000 steps with no decay. A
missing forecast counts as the mean of its row's others. `per_group=True` gives each group its own
weights. Other decays, `exposure=` and `target_transform=` are refused.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from upweight.base.errors import Arg, ColumnError, ParameterError, format_value
from upweight.base.stored import stored
from upweight.data.encoder import EncodedBatch, FeatureEncoder
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, Exponential
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.experts.convex import ConvexExperts
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, StageWeights, TrainingBatch
from upweight.online.blocks import ExpertBlock

_HALF_LIFE_GRID = np.array([2, 5, 12, 30, 80, 250, 1000, np.inf])  # in sampling intervals
_UNDECAYED_INDEX = VECTOR_WIDTH - 1
_MODEL = Arg("model", "convex")


@stored
@dataclass
class ConvexModel(OnlineModel):
    """Convex combinations, themselves combined by an aggregator if the half-life is learned."""

    experts: ConvexExperts
    aggregator: Aggregator | None
    forecast_names: list[str]

    @classmethod
    def create(
        cls,
        decay: Decay | Literal["auto"] | None,
        time_axis: TimeAxis,
        target: Target,
        per_group: bool,
    ) -> Self:
        """Create a model with equal weights.

        Parameters
        ----------
        decay, time_axis
            The decay of the regrets, and the conversion of its half-life to ticks.
        target
            A number, or a binary label whose probability the forecasts give.
        per_group
            Whether each group has its own weights.

        Returns
        -------
        ConvexModel

        Raises
        ------
        ParameterError
            If `decay` is not exponential, or `target` does not have the scale of the forecasts.
        """
        _validate_target(target)
        aggregator, half_lives = None, np.full(VECTOR_WIDTH, math.inf)
        if decay == "auto":
            half_lives = _HALF_LIFE_GRID.copy()
            aggregator = Aggregator.create(VECTOR_WIDTH, _UNDECAYED_INDEX, family=target.family)
        elif isinstance(decay, Exponential):
            half_lives[0] = decay.get_half_life_ticks(time_axis)
        elif decay is not None:
            raise ParameterError(
                t"{_MODEL} does not support the decay {type(decay).__name__}.",
                parameter="decay",
                value=decay,
                hint='Pass a half-life, or "auto".',
            )
        return cls(
            ConvexExperts(half_lives, decay == "auto", target.family, per_group), aggregator, []
        )

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if len(batch):
            self.forecast_names = _list_forecasts(batch)
        undecayed = np.empty(len(queries))

        def observe_block(block: ExpertBlock) -> None:
            undecayed[block.query_slice] = block.query_predictions[:, _UNDECAYED_INDEX]

        output = Ensemble([self.experts], self.aggregator).process_batch(
            batch,
            queries,
            None,
            batch.times.snapshot_generations.shape[1],
            observe_block=observe_block,
        )
        return BatchOutput(output.prediction, undecayed, output.prequential)

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        stages, lane_weights = [], np.eye(VECTOR_WIDTH)[0]
        if self.aggregator:
            stages = [Ensemble([self.experts], self.aggregator).get_weights("decay", lead_bucket)]
            lane_weights = stages[0].weights
        weights = self.experts.get_forecast_weights() @ lane_weights
        weights[weights < 1e-12] = 0  # rounding error
        half_lives = np.full(len(weights), np.inf)
        return [StageWeights("forecasts", self.forecast_names, half_lives, weights), *stages]


def fill_missing_forecasts(encoder: FeatureEncoder, encoded: EncodedBatch) -> None:
    """Replace each missing forecast by the mean of its row's others, and undo column offsets.

    A row without any forecast keeps the values that the encoder imputed.
    """
    offsets = [feature.offset for feature in encoder.numeric_features]
    for part, x in enumerate((encoded.x, encoded.query_x)):
        forecasts = x[:, : len(offsets)]
        forecasts += offsets
        is_missing = np.zeros(forecasts.shape, dtype=bool)
        for column, masks in encoded.missing_masks.items():
            is_missing[:, column] = masks[part]
        counts = (~is_missing).sum(axis=1, keepdims=True)
        means = forecasts.sum(axis=1, keepdims=True, where=~is_missing) / np.maximum(counts, 1)
        np.copyto(forecasts, means, where=is_missing & (counts > 0))
    encoded.missing_masks.clear()


def _validate_target(target: Target) -> None:
    if target.classes is not None and not target.is_binary:
        raise ParameterError(
            t"{_MODEL} combines numbers or the probabilities of one event, and "
            t"{format_value(target.name)} holds class labels.",
            hint="Convert it to true and false, or to 1 and 0.",
        )
    for parameter, is_used in ("target_transform", target.is_log), ("exposure", target.exposure):
        if is_used:
            raise ParameterError(
                t"{_MODEL} averages forecasts of the target itself, "
                t"so {Arg(parameter)} does not apply.",
                hint="Remove it.",
            )


def _list_forecasts(batch: TrainingBatch) -> list[str]:
    """Return the features' names, or raise an `UpweightError` unless they are plain numbers."""
    assert batch.encoder
    numeric = batch.encoder.numeric_features
    others = [each.name for each in batch.encoder.categorical_features]
    if others := others + [each.name for each in numeric if each.kind != "numbers"]:
        raise ColumnError(
            t"{_MODEL} reads every feature as a forecast, and {format_value(others[0])} "
            t"does not hold numbers.",
            column=others[0],
            hint=t"Name the forecasts with {Arg('features')}.",
        )
    if batch.projection or not numeric:
        raise ParameterError(
            t"{_MODEL} needs at least one feature that forecasts the target on its own scale.",
            hint=t"Name the forecasts with {Arg('features')}, and use no step that rescales them.",
        )
    return [each.name for each in numeric]
