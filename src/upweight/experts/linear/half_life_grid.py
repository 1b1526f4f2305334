"""The linear experts: a grid of half-lives and shrinkages, or one explicit half-life."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet
from upweight.experts.linear.combinations import predict_combinations
from upweight.experts.linear.irls import ReplayBuffer, ReplaySchedule, run_newton_step
from upweight.experts.linear.kernel import MIN_UPDATED_FEATURES, run_linear_kernel
from upweight.experts.linear.runner import (
    KernelRunner,
    Kernels,
    KernelTask,
    count_shards,
)
from upweight.experts.linear.state import (
    EXACT,
    NOT_SOLVED,
    HalfLifeBlock,
    KernelQueries,
    KernelRows,
    KernelSettings,
    allocate_scratch,
)
from upweight.families.base import Family
from upweight.numerics.column_views import ColumnViews
from upweight.numerics.schur import NO_INDICATOR_BLOCK, IndicatorBlock
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import FeatureProjection, QueryBatch, TrainingBatch
from upweight.online.snapshots import LIVE, count_snapshots

# In sampling intervals. The grid is densest where the best half-life of most tables lies.
HALF_LIFE_GRID = np.array([*2.0 ** np.arange(-1, 11), 4096, 32768, np.inf])
PARTIAL_SHRINKAGE = 0.1
UNDECAYED_INDEX = VECTOR_WIDTH - 1  # the expert with no decay, no shrinkage and no extra ridge
_SHRINKAGES = np.array([0, PARTIAL_SHRINKAGE, np.inf])
# In rows. A row of large counts holds so much information that a whole one would bias the slopes.
_LEAST_SQUARES_RIDGE, _LOGIT_RIDGE, _LOG_RIDGE = 0.01, 1.0, 0.1
# Partially shrunk experts up to this half-life get a ridge that removes their slopes. They predict
# the recent mean, which suits a series that changes slowly.
_MAX_RECENT_MEAN_HALF_LIFE, _RECENT_MEAN_RIDGE = 1.0, 1e12
MIN_ROWS_PER_FEATURE = 2.0  # with fewer rows, an unpenalized fit makes no prequential prediction
# Earlier predictions are exponentially wrong, and would dominate the standard errors.
_MIN_LOG_ROWS_PER_FEATURE = 8.0
# About 3 seconds of factorizations. Past it, the slopes of ridge experts lag as the grid's do.
_MAX_EXACT_RIDGE_COST = 2.0001e10
_MIN_SHARD_ROWS = 5_000
_NO_INDICES = np.empty(0, dtype=np.int64)
_NO_PROJECTIONS = np.empty((1, 0, 0))
_EMPTY_SCRATCH = allocate_scratch(0)  # for a batch without rows, which solves nothing


@stored
@dataclass
class LinearExperts(ExpertSet[Floats | None]):
    """Generalized linear models under exponential decays.

    The experts are ordered by half-life block, then by shrinkage, then by lane.
    """

    half_lives: Floats  # (block_count, lanes): in sampling intervals if `is_adaptive`, else ticks
    is_adaptive: bool
    family: Family
    per_group: bool
    emit_prequential: bool  # whether rows are predicted before they are learned from
    half_life_blocks: list[HalfLifeBlock]
    has_projection: bool = False
    replay_buffer: ReplayBuffer = field(default_factory=ReplayBuffer)
    penalties: Floats | None = (
        None  # (lanes,): ridge penalties in rows, if the lanes differ by them
    )
    class_count: int = 0  # zero for a model with a single output

    @classmethod
    def create(
        cls, half_life: float | None, family: Family, per_group: bool, emit_prequential: bool
    ) -> Self:
        """Create experts with no rows.

        Parameters
        ----------
        half_life
            In ticks, for expert 0. None selects the adaptive grid.
        family
            The GLM family.
        per_group
            Whether each group has its own coefficients.
        emit_prequential
            Whether prequential predictions are needed. The grid and IRLS always need them.

        Returns
        -------
        LinearExperts
        """
        is_adaptive = half_life is None
        if is_adaptive:
            half_lives = np.array([[*HALF_LIFE_GRID[block:-1:2], np.inf] for block in range(2)])
        else:
            half_lives = np.array([[half_life] + [np.inf] * (VECTOR_WIDTH - 1)])
        emit_prequential = emit_prequential or is_adaptive or not family.is_quadratic
        blocks = [HalfLifeBlock() for _ in half_lives]
        return cls(half_lives, is_adaptive, family, per_group, emit_prequential, blocks)

    @classmethod
    def from_penalties(cls, penalties: Floats, family: Family) -> Self:
        """Create pooled, undecayed ridge experts, which predict from their second timestamp on."""
        return replace(cls.create(np.inf, family, False, True), penalties=penalties)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(shrinkage_count=len(self.shrinkages))
        shapes.expect(self.half_lives, 1 + self.is_adaptive, VECTOR_WIDTH)
        shapes.expect(self.half_life_blocks, 1 + self.is_adaptive)
        if self.penalties is not None:
            shapes.expect(self.penalties, VECTOR_WIDTH)

    @property
    def shrinkages(self) -> Floats:
        """The weights of the undecayed moments, relative to a lane's own."""
        return _SHRINKAGES if self.is_adaptive else _SHRINKAGES[:1]

    @property
    def expert_count(self) -> int:
        """The number of columns in a block."""
        return self.half_lives.size * len(self.shrinkages)

    @property
    def model_count(self) -> int:
        """The number of groups with their own coefficients, 1 if pooled, or 0 before any row."""
        return len(self.half_life_blocks[0].counters) // max(self.class_count, 1)

    @property
    def _requires_exact(self) -> bool:
        return self.has_projection or not self.is_adaptive

    @property
    def _min_rows_per_feature(self) -> float:
        if self.penalties is not None:
            return 0.0
        has_log_link = not (self.family.is_quadratic or self.family.is_bounded)
        return _MIN_LOG_ROWS_PER_FEATURE if has_log_link else MIN_ROWS_PER_FEATURE

    def get_expert_grid(self) -> tuple[Floats, Floats]:
        """Return each expert's half-life and shrinkage."""
        half_lives, shrinkages = np.broadcast_arrays(
            self.half_lives[:, None], self.shrinkages[:, None]
        )
        return half_lives.ravel(), shrinkages.ravel()

    def describe_experts(self) -> list[ExpertInfo]:
        """See `ExpertSet.describe_experts`."""
        half_lives, shrinkages = self.get_expert_grid()
        return [
            ExpertInfo(_get_kind(half_life, shrinkage), half_life, index == UNDECAYED_INDEX)
            for index, (half_life, shrinkage) in enumerate(
                zip(half_lives.tolist(), shrinkages.tolist(), strict=True)
            )
        ]

    def get_model_indices(self, group: Ints) -> Ints:
        """Return the model of each group index, or -1 if the group has none."""
        if not self.per_group:
            return np.zeros(len(group), dtype=np.int64)
        return np.where(group < self.model_count, group, -1)

    def count_lead_buckets(self, batch: TrainingBatch) -> int:
        """Return the number of lead buckets at which the batch's rows are predicted."""
        return batch.times.snapshot_generations.shape[1] if self.emit_prequential else 0

    def get_decay_times(self, batch: TrainingBatch) -> Floats:
        """Return the batch's times in the unit of `half_lives`."""
        return batch.times.elapsed_steps if self.is_adaptive else batch.times.ticks

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: Floats | None = None
    ) -> BlockWriter:
        """See `ExpertSet.prepare_batch`. A `source` is the batch's `KernelRows.time_moments`."""
        has_rows = len(batch.times.ticks) > 0  # a shard of groups may have none at these times
        rows = self._build_kernel_rows(batch)
        if has_rows:
            self.has_projection = rows.projections.shape[1] > 0
            self._grow(batch)
        if source is not None:
            rows = rows._replace(time_moments=source)
        kernel_queries = KernelQueries(
            queries.x.T,
            self.get_model_indices(queries.group),
            queries.available_row_count,
            _NO_INDICES if queries.projection_version is None else queries.projection_version,
        )
        scratch_size = max(batch.x.shape[1], rows.projections.shape[1], self.class_count)
        schedule = self.schedule_replays(batch) if has_rows else None
        # Replays are not split, and a call on few rows is not worth splitting.
        can_split = self.per_group and not schedule and len(batch) + len(queries) > _MIN_SHARD_ROWS
        shard_count = count_shards(self.model_count, len(self.half_lives)) if can_split else 1
        tasks: list[KernelTask] = []
        for half_lives, block in zip(self.half_lives, self.half_life_blocks, strict=True):
            settings = self._build_settings(half_lives, _supports_updates(batch))
            state, ring = block.get_kernel_state(), block.get_snapshot_ring()
            for shard in range(shard_count):
                scratch = allocate_scratch(scratch_size) if has_rows else _EMPTY_SCRATCH
                if has_rows and settings.keeps_factors:
                    scratch = block.attach_factors(scratch)
                if shard_count > 1:
                    settings = settings._replace(shard=shard, shard_mask=shard_count - 1)
                first_vector = len(tasks) // shard_count * len(self.shrinkages)
                tasks.append(KernelTask(settings, state, ring, scratch, first_vector))
        runner = KernelRunner(
            self._get_kernels(), rows, batch.times, kernel_queries, tasks, schedule
        )
        return BlockWriter(
            runner.fill_block,
            runner.find_boundaries(),
            runner.solve_pending if has_rows and self._requires_exact else None,
            runner.split_tasks(),
        )

    def schedule_replays(self, batch: TrainingBatch) -> ReplaySchedule | None:
        """Buffer the rows of a GLM's batch, and return the replays that are due within it."""
        if self.family.is_quadratic:
            return None
        rows = self._build_kernel_rows(batch)
        return self.replay_buffer.append_rows(rows, batch.times.row_offsets, self.per_group)

    def convert_to_means(self, query_values: Floats) -> Floats:
        """Convert a block's query predictions, or combinations of them, to means."""
        return query_values

    def predict_combined(
        self,
        expert_weights: Floats,
        combination_index: Ints,
        x: Floats | ColumnViews,
        include_last: bool = False,
    ) -> Floats:
        """Return `predict_combinations`, which has the parameters, for the pooled model."""
        blocks, models = self.half_life_blocks, slice(max(self.class_count, 1))
        is_stale = self._requires_exact and blocks[0].counters["is_live_stale"][0]
        version = EXACT if is_stale else LIVE
        coefficients = np.concatenate(
            [
                part
                for block in blocks
                for part in block.coefficients[version, models].swapaxes(0, 1)
            ],
            axis=-1,
        )
        points = blocks[0].reference_points[version, models]
        if self.class_count:  # express every class at the reference point of the first
            coefficients[:, 0] += np.vecmat(points[0] - points, coefficients[:, 1:])
        else:
            coefficients = coefficients[0]
        return predict_combinations(
            self.family, x, points[0], coefficients, expert_weights, combination_index, include_last
        )

    def _get_kernels(self) -> Kernels:
        return Kernels(
            partial(run_linear_kernel, self.family), partial(run_newton_step, self.family)
        )

    def _build_kernel_rows(self, batch: TrainingBatch) -> KernelRows:
        # Without rows, every model is already solved for the latest projection.
        projection = get_reducing_projection(batch) if len(batch.times.ticks) else None
        use_schur = len(batch.times.ticks) and not projection
        return KernelRows(
            x=batch.x.T,
            y=batch.y,
            weight=batch.weight,
            frequency=batch.frequency,
            model_index=batch.group if self.per_group else np.zeros(len(batch), dtype=np.int64),
            times=self.get_decay_times(batch),
            feature_counts=batch.column_counts,
            previous_feature_count=self.half_life_blocks[0].reference_points.shape[2],
            projections=_drop_unused_components(projection.matrices)
            if projection
            else _NO_PROJECTIONS,
            projection_of_time=projection.version_by_time if projection else _NO_INDICES,
            indicator_block=find_indicator_block(batch) if use_schur else NO_INDICATOR_BLOCK,
        )

    def _grow(self, batch: TrainingBatch) -> None:
        bucket_count = self.count_lead_buckets(batch)
        model_count = int(batch.group.max(initial=-1)) + 1 if self.per_group else 1
        for block in self.half_life_blocks:
            block.grow(
                model_count=model_count * max(self.class_count, 1),
                feature_count=batch.x.shape[1],
                feature_capacity=batch.feature_capacity,
                shrinkage_count=len(self.shrinkages),
                bucket_count=bucket_count,
                snapshot_count=count_snapshots(bucket_count, batch.times.is_undelayed),
            )
            if self.has_projection:  # projection versions are numbered within a batch
                block.counters["exact_version"] = NOT_SOLVED

    def _build_settings(self, half_lives: Floats, supports_updates: bool) -> KernelSettings:
        lane_ridge: Floats
        if self.penalties is not None:
            lane_ridge = self.penalties
        elif self.family.is_quadratic:
            lane_ridge = np.where(
                np.isfinite(half_lives) & self.is_adaptive, _LEAST_SQUARES_RIDGE, 0.0
            )
        else:
            lane_ridge = np.full(
                VECTOR_WIDTH, _LOGIT_RIDGE if self.family.is_bounded else _LOG_RIDGE
            )
        ridge = np.tile(lane_ridge, (len(self.shrinkages), 1))
        if self.is_adaptive:
            ridge[1, half_lives <= _MAX_RECENT_MEAN_HALF_LIFE] = _RECENT_MEAN_RIDGE
        has_one_model = not (self.per_group or self.class_count)
        return KernelSettings(
            1 / half_lives,
            ridge,
            self.shrinkages,
            self._requires_exact,
            self._min_rows_per_feature,
            has_one_model and not self._requires_exact and supports_updates,
            np.inf if self.penalties is None or self.has_projection else _MAX_EXACT_RIDGE_COST,
        )


def has_slopes(half_lives: Floats | float, shrinkages: Floats | float) -> Bools:
    """Return False for the experts that predict the recent mean."""
    return np.asarray((shrinkages != PARTIAL_SHRINKAGE) | (half_lives > _MAX_RECENT_MEAN_HALF_LIFE))


def get_reducing_projection(batch: TrainingBatch) -> FeatureProjection | None:
    """Return the batch's projection if it reduces the rank, and so changes a linear fit."""
    return batch.projection if batch.projection and batch.projection.reduces_rank else None


def find_indicator_block(batch: TrainingBatch) -> IndicatorBlock:
    """Return the indicator columns of the batch's large categorical feature, if it has one."""
    encoder, feature_count = batch.encoder, batch.x.shape[1]
    if not encoder or not encoder.large_categorical or encoder.column_count != feature_count:
        return NO_INDICATOR_BLOCK
    key, min_feature_count = encoder.large_categorical
    indicators = encoder.categorical_features[key].column_indices
    return IndicatorBlock.from_features(indicators, feature_count, min_feature_count)


def _supports_updates(batch: TrainingBatch) -> bool:
    """Exclude categories: a rare level changes its column's variance too fast for an update."""
    has_categories = bool(batch.encoder and batch.encoder.categorical_features)
    return batch.x.shape[1] >= MIN_UPDATED_FEATURES and not has_categories


def _get_kind(half_life: float, shrinkage: float) -> str:
    """Return the name that `Fit.experts` and the manual use."""
    if half_life == np.inf:
        return "no decay"
    if shrinkage == 0:
        return "plain"
    if shrinkage == np.inf:
        return "level only"
    return "anchored" if has_slopes(half_life, shrinkage) else "recent mean"


def _drop_unused_components(matrices: Floats) -> Floats:
    """Remove the components, except the first, that are zero in every version."""
    is_used = np.asarray(matrices.any(axis=(0, 2)))
    is_used[0] = True
    return np.ascontiguousarray(matrices[:, is_used])
