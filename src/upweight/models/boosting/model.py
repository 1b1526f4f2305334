"""`model="blend"` under decay="auto": the linear model, static trees and boosted trees.

Static trees read only what is known at any lead. Boosted trees start from the linear model's
walk-forward prediction and also read lags, so they predict only at lead bucket 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.convex_regression import ConvexRegression
from upweight.ensemble.ensemble import Ensemble
from upweight.experts.base import ExpertContext
from upweight.experts.derived.features import DerivedFeatures
from upweight.experts.derived.history import KeyedHistory
from upweight.experts.registry import create_stage_aggregator
from upweight.experts.submodels import SubmodelExperts
from upweight.families.base import Family
from upweight.families.log_link import LogLinkFamily
from upweight.models.boosting import features
from upweight.models.boosting.adaptation import FAST, FULL, HALF, MEDIUM, SLOW
from upweight.models.boosting.booster import OnlineBooster
from upweight.models.boosting.features import DERIVED, Columns
from upweight.models.boosting.points import Points
from upweight.online.base import (
    BatchOutput,
    Capabilities,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)
from upweight.online.snapshots import SnapshotRing, select_delayed_values
from upweight.online.timeline import LEAD_BUCKET_COUNT, PAST_LEAD_BUCKET

_ADAPTED, _UNADAPTED = [SLOW, MEDIUM, FAST], [HALF, FULL]
_LINEAR, _BOOSTED, _STATIC = "linear", "boosted trees", "trees"
_KINDS = (_LINEAR, *[_BOOSTED] * 4, *[_STATIC] * 3)
# The aggregator's baseline is the regression. It replaces the unadapted boosted trees.
_AGGREGATED = SubmodelExperts(("regression", _LINEAR, *_KINDS[2:]))
_UNDECAYED_EXPERT_COUNT = 5
_MIN_PROBABILITY = 1e-3  # of an offset


@stored
@dataclass
class BoostedBlend(OnlineModel):
    """A convex regression of the experts, which is the baseline of a gated aggregator.

    Coefficients are those of `linear`.
    """

    linear: OnlineModel
    family: Family
    static: OnlineBooster
    boosted: OnlineBooster
    derived: DerivedFeatures
    regression: ConvexRegression
    undecayed_regression: ConvexRegression
    aggregator: Aggregator
    feature_history: KeyedHistory = field(
        default_factory=lambda: KeyedHistory(1, features.FEATURE_RATES), metadata=private_rows()
    )
    # A `SnapshotRing` of the row count.
    known_counts: Ints = field(
        default_factory=lambda: np.zeros((1 + 2 * LEAD_BUCKET_COUNT, 1), dtype=np.int64)
    )
    generations: Ints = field(
        default_factory=lambda: np.zeros((1, LEAD_BUCKET_COUNT), dtype=np.int64)
    )
    first_ticks: tuple[float, ...] = ()  # of the first two timestamps

    @classmethod
    def create(cls, linear: OnlineModel, context: ExpertContext, label_delay: float) -> Self:
        """Stack the trees on the untrained model `linear`. `label_delay` is in ticks."""
        family, has_groups = context.family, context.has_groups
        return cls(
            linear,
            family,
            OnlineBooster(family, is_static=True, has_groups=has_groups),
            OnlineBooster(family, is_static=False, has_groups=has_groups),
            DerivedFeatures(context.time_axis, label_delay),
            ConvexRegression.create(len(_KINDS), family),
            ConvexRegression.create(_UNDECAYED_EXPERT_COUNT, family),
            create_stage_aggregator(_AGGREGATED.expert_count, 0, family, has_groups),
        )

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.linear.capabilities, uses_second_moments_only=False, retains_rows=True)

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.linear,)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if queries.include_terms and not len(batch):
            return self.linear.process_batch(batch, queries)
        is_past = queries.lead_bucket == PAST_LEAD_BUCKET
        queries = replace(
            queries,
            include_undecayed=queries.include_undecayed or bool(len(batch) or is_past.any()),
            include_undecayed_prequential=len(batch) > 0,
        )
        linear = self.linear.process_batch(batch, queries)
        with np.errstate(all="ignore"):  # a value that is not finite falls back on `linear`
            output = self._blend_outputs(batch, replace(queries, include_terms=False), linear)
        output.prediction[is_past] = output.undecayed[is_past]
        return output

    def get_notes(self) -> list[str]:
        if not self.boosted.is_suspended:
            return []
        return [
            "This fit was loaded without its rows file, so its trees read no lags. They are "
            f"trained again once updates have added {self.boosted.count_missing_rows():,} "
            "more rows."
        ]

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        """After lead bucket 0, the columns of the boosted trees hold the linear model."""
        gated = self.aggregator.get_gated_weights(lead_bucket)
        weights = gated[0] * self.regression.weights[-1, lead_bucket] + [gated[1], 0, *gated[2:]]
        kinds = [_LINEAR if lead_bucket and kind == _BOOSTED else kind for kind in _KINDS]
        return [StageWeights("blend", kinds, np.full(len(kinds), np.inf), weights)]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.aggregator, expert_count=_AGGREGATED.expert_count)
        shapes.expect(self.known_counts, 1 + 2 * LEAD_BUCKET_COUNT, 1)
        shapes.expect(self.generations, 1, LEAD_BUCKET_COUNT)

    def _blend_outputs(
        self, batch: TrainingBatch, queries: QueryBatch, linear: BatchOutput
    ) -> BatchOutput:
        row_count, was_suspended = len(batch), self.boosted.is_suspended
        if not row_count:
            no_rows = np.empty((0, 1))
            linear = replace(linear, prequential=no_rows, undecayed_prequential=no_rows)
        columns = features.build_static_columns(batch, queries, self.derived.time_axis)
        points = Points.create(batch, queries, columns, self._count_known_rows(batch, queries))
        static, delayed = points.run_booster(
            self.static,
            features.add_trend_column(columns, batch),
            np.zeros(row_count + len(queries)),
        )
        means = np.append(linear.prequential[:, 0], linear.prediction)
        offset, columns = self._apply_link(means), self._add_history(columns, points, means, static)
        boosted, missing = points.run_booster(self.boosted, columns, offset)
        if row_count:
            self.static.release_models(self.known_counts[1:, 0])
            self.boosted.release_models(self.known_counts[1:3, 0])
        buckets = np.maximum(queries.lead_bucket, was_suspended & np.isnan(boosted[row_count:, 0]))
        boosted[row_count:][queries.lead_bucket != 0] = np.nan

        scores, delayed = (
            np.concatenate([first[..., [HALF, *_ADAPTED]], second[..., _ADAPTED]], axis=-1)
            for first, second in ((boosted, static), (missing, delayed))
        )
        output = self._aggregate_experts(points, linear, scores, delayed, buckets)
        if queries.include_undecayed:
            corrections = boosted[:, _UNADAPTED] - offset[:, None]
            self._blend_undecayed(points, output, static[:, _UNADAPTED], corrections)
        return output

    def _count_known_rows(self, batch: TrainingBatch, queries: QueryBatch) -> tuple[Ints, Ints]:
        """Return how many rows each row knows at each lead bucket, and how many each query does."""
        previous_count, offsets = self.static.row_count, batch.times.row_offsets
        counts = np.empty((0, 1), dtype=np.int64)
        if len(batch):
            ring = SnapshotRing.from_arrays(self.generations, self.known_counts)
            counts = select_delayed_values(ring, batch.times, previous_count + offsets[:-1])
        return counts.repeat(np.diff(offsets), axis=0), previous_count + queries.available_row_count

    def _add_history(
        self, columns: Columns, points: Points, linear: Floats, static: Floats
    ) -> Columns:
        """Add both models' predictions, and the history of the label and of their residuals."""
        batch, offset = points.batch, self._apply_link(linear)
        means = linear[: len(batch)], self.family.apply_inverse_link(static[: len(batch), FULL])
        series = np.column_stack([batch.y, *(self._compute_residual(batch.y, m) for m in means)])
        ticks = *self.first_ticks, *batch.times.ticks[:2].tolist()
        self.first_ticks = tuple(dict.fromkeys(ticks))[:2]
        first_gap = float(np.ptp(self.first_ticks or 0.0)) or 1.0
        inputs = batch, points.queries
        columns, last_label = features.add_history_columns(
            columns, self.derived, self.feature_history, inputs, series, linear, first_gap
        )
        scores = static[:, [FULL, FAST]].T
        gaps = np.vstack([scores - offset, self._compute_residual(last_label, linear)])
        gaps = features.remove_rounding_error(gaps, offset)
        return columns.add_columns(DERIVED, [linear, *scores, *gaps])

    def _aggregate_experts(
        self, points: Points, linear: BatchOutput, scores: Floats, delayed: Floats, buckets: Ints
    ) -> BatchOutput:
        """Return `linear` with blended predictions. `buckets` selects each query's weights."""
        batch, queries = points.batch, points.queries
        row_scores = np.concatenate([scores[: len(batch), None], delayed], axis=1)
        rows = self._build_experts(linear.prequential, row_scores)
        experts = self._build_experts(linear.prediction, scores[len(batch) :])
        self.regression.add_rows(batch, rows)
        prediction = self.regression.combine_experts(experts, points.query_known_counts, buckets)
        prequential = self.regression.combine_experts(
            rows, points.row_known_counts, np.arange(rows.shape[1])
        )
        outputs = [BatchOutput(prediction, prediction, prequential), linear]
        outputs += [
            BatchOutput(experts[:, k], prediction, rows[..., k]) for k in range(2, len(_KINDS))
        ]
        queries = replace(queries, lead_bucket=buckets, include_undecayed_prequential=False)
        ensemble = Ensemble([_AGGREGATED], self.aggregator)
        blended = ensemble.process_batch(batch, queries, outputs, rows.shape[1])
        return replace(linear, prediction=blended.prediction, prequential=blended.prequential)

    def _blend_undecayed(
        self, points: Points, output: BatchOutput, static: Floats, corrections: Floats
    ) -> None:
        """Blend the undecayed linear model with the unadapted trees, in place.

        Its rows exist at lead bucket 0 only. They also train bucket 1, without the boosted trees.
        """
        assert output.undecayed_prequential is not None
        batch, regression = points.batch, self.undecayed_regression
        means = np.append(output.undecayed_prequential[:, 0], output.undecayed)
        offset = self._apply_link(means)
        experts = self._build_experts(means, np.hstack([static, offset[:, None] + corrections]))
        rows = np.stack([experts[: len(batch)]] * 2, axis=1)
        rows[:, 1, 1 + len(_UNADAPTED) :] = rows[:, 1, :1]
        regression.add_rows(batch, rows)
        is_long = np.append(np.zeros(len(batch), np.int64), np.isnan(corrections[len(batch) :, 0]))
        counts = np.append(points.row_known_counts[:, 0], points.query_known_counts)
        blended = regression.combine_experts(experts, counts, is_long)
        output.undecayed_prequential = blended[: len(batch), None]
        output.undecayed = blended[len(batch) :]
        shift = (self._apply_link(blended) - offset)[len(batch) :]
        output.ablations = {
            name: np.where(
                shift, self.family.apply_inverse_link(self._apply_link(each) + shift), each
            )
            for name, each in output.ablations.items()
        }

    def _build_experts(self, linear: Floats, scores: Floats) -> Floats:
        """Stack `linear` and the means of `scores`. It replaces those that are not finite."""
        baseline = linear[..., None]
        means = np.where(np.isfinite(scores), self.family.apply_inverse_link(scores), baseline)
        return np.concatenate([baseline, means], axis=-1)

    def _apply_link(self, mean: Floats) -> Floats:
        if self.family.is_classification:
            mean = mean.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return np.asarray(self.family.apply_link(mean))

    def _compute_residual(self, y: Floats, mean: Floats) -> Floats:
        """Return y - mean, or under a log link a bounded approximation of log(y / mean)."""
        return 2 * (y - mean) / (y + mean) if isinstance(self.family, LogLinkFamily) else y - mean
