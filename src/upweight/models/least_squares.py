"""Weighted least squares under a non-exponential decay, exact at every origin."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import call

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, argsort_indices, find_run_offsets, pad_array
from upweight.base.parallel import map_parallel
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.linear.half_life_grid import get_reducing_projection
from upweight.experts.linear.state import MAX_NARROW_FEATURES
from upweight.families.gaussian import Gaussian
from upweight.inference.estimates import CoefficientEstimates
from upweight.inference.online_sandwich import SandwichComponents, compute_sandwich_weights
from upweight.inference.score_sums import ScoreSums
from upweight.models.linear_predictors import (
    PredictorSnapshots,
    allocate_predictors,
    evaluate_predictors,
    solve_predictors,
)
from upweight.models.score_tracking import track_scores
from upweight.numerics.accumulators.base import (
    MomentAccumulator,
    MomentRequests,
    PackedMoments,
    RowBlock,
    to_kernel_layout,
)
from upweight.numerics.accumulators.exponential import Moments
from upweight.numerics.accumulators.power_law import PowerLawAccumulator
from upweight.numerics.moments import get_packed_size
from upweight.online.base import BatchOutput, Capabilities, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.blocks import split_into_blocks

BLOCK_ELEMENTS = 200_000  # moments are solved while they are still in cache
MIN_BLOCK_REQUESTS = 64
MIN_PARALLEL_SIZE = 20_000  # elements of x
# For a wide design, prequential predictors are solved this often per `feature_count` rows.
_WIDE_SOLVE_COUNT = 8


@stored
@dataclass
class SandwichAccumulators:
    """The moments under squared decay weights that standard errors need."""

    meat: MomentAccumulator
    squared_weights: MomentAccumulator
    latest: SandwichComponents | None = None  # of each model, after the last batch

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.squared_weights, feature_count=0)

    def update_components(
        self,
        rows: RowBlock,
        frequency: Floats,
        prediction: Floats,
        requests: MomentRequests,
        bread: Moments,
    ) -> SandwichComponents:
        """Merge `rows`, and return the components of each request.

        The requests must end with one per model, after all the rows.
        """
        model_count = int(requests.model_index[-1]) + 1
        weights = compute_sandwich_weights(Gaussian(), rows.y, prediction, rows.weight, frequency)
        meat = self.meat.update_moments(replace(rows, weight=weights.meat), model_count, requests)
        flag_rows = replace(rows, x=rows.x[:0], y=weights.has_prediction, weight=weights.squared)
        squared_weights = self.squared_weights.update_moments(flag_rows, model_count, requests)
        components = SandwichComponents.from_moments(bread, meat.unpack(), squared_weights.unpack())
        self.latest = components[np.arange(-model_count, 0)]
        return components


@stored
@dataclass
class WeightedLeastSquares(OnlineModel):
    """Least squares on the moments of an accumulator, with an undecayed baseline."""

    accumulator: MomentAccumulator
    per_group: bool
    snapshots: PredictorSnapshots | None  # None if prequential predictions are not needed
    sandwich: SandwichAccumulators | None
    baseline_accumulator: PowerLawAccumulator = field(
        default_factory=PowerLawAccumulator.create_undecayed
    )
    latest_tick: float = -np.inf
    predictors: Floats = field(default_factory=lambda: allocate_predictors(0, 0))  # one per model
    baseline_predictors: Floats = field(default_factory=lambda: allocate_predictors(0, 0))
    row_counts: Floats = field(default_factory=lambda: np.zeros(0))  # (model_count,)
    score_sums: ScoreSums | None = None

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shape = shapes["model_count"], 2, 1 + shapes["feature_count"]
        shapes.expect(self.predictors, *shape)
        shapes.expect(self.baseline_predictors, *shape)

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            uses_second_moments_only=True,
            retains_rows=self.accumulator.retains_rows,
            has_coefficients=True,
        )

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if len(batch):
            self._restore_rows()
        output = self._learn(batch, queries) if len(batch) else self._predict(queries)
        dependence = track_scores(self.score_sums, batch, queries, Gaussian(), [output.prequential])
        output.terms = [replace(terms, dependence=dependence) for terms in output.terms]
        return output

    def _predict(self, queries: QueryBatch) -> BatchOutput:
        models = get_query_model_indices(queries, self.per_group, len(self.predictors))
        components = self.sandwich.latest if self.sandwich else None
        return BatchOutput(
            evaluate_predictors(self.predictors, models, queries.x),
            evaluate_predictors(self.baseline_predictors, models, queries.x),
            np.empty((0, 0)),
            [_select_estimates(components, models)] if queries.include_terms else [],
        )

    def _restore_rows(self) -> None:
        """Let accumulators that were loaded without their rows continue from the latest moments."""
        if self.accumulator.retains_rows and self.sandwich and (latest := self.sandwich.latest):
            self.accumulator.restore_rows(latest.bread)
            self.sandwich.meat.restore_rows(latest.meat)
            weight_sum = latest.bread.weight_sum**2 / latest.effective_size
            ones = np.ones((len(weight_sum), 1))
            self.sandwich.squared_weights.restore_rows(Moments(weight_sum, ones, 0 * ones[:, None]))

    def _learn(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        rows, offsets = to_row_block(batch, self.per_group), batch.times.row_offsets
        model_count = max(len(self.predictors), int(rows.model_index.max()) + 1)
        query_models = get_query_model_indices(queries, self.per_group, model_count)
        projection, time_count = get_reducing_projection(batch), len(offsets) - 1
        version_count = len(projection.matrices) if projection else 1

        def encode_key(elapsed_times: Ints | int, version: Ints | int, model: Ints) -> Ints:
            return (elapsed_times * version_count + version) * model_count + model

        # Predictors are needed for each query, for each model at the end, and for prequential runs.
        query_versions = queries.projection_version if projection else None
        key_groups = [
            encode_key(
                np.searchsorted(offsets, queries.available_row_count),
                0 if query_versions is None else query_versions,
                query_models.clip(0),
            ),
            encode_key(time_count, version_count - 1, np.arange(model_count)),
        ]
        if self.snapshots:
            run_offsets = find_run_offsets(rows.ticks, rows.model_index)
            run_models = rows.model_index[run_offsets[:-1]]
            run_times = np.searchsorted(batch.times.ticks, rows.ticks[run_offsets[:-1]])
            is_due = self._find_due_runs(batch, model_count, run_offsets, run_models, run_times)
            run_versions = np.append(0, projection.version_by_time)[run_times] if projection else 0
            key_groups.append(encode_key(run_times, run_versions, run_models)[is_due])
        keys, (query_indices, final_indices, *run_indices) = _deduplicate_keys(key_groups)
        elapsed_times, versions = np.divmod(keys // model_count, version_count)
        reference_ticks = np.append(self.latest_tick, batch.times.ticks).clip(self.latest_tick)
        requests = MomentRequests(
            offsets[elapsed_times], keys % model_count, reference_ticks[elapsed_times]
        )

        # Only queries and the final state need a baseline or standard errors.
        is_output = np.zeros(len(keys), dtype=bool)
        is_output[query_indices] = is_output[final_indices] = True
        output_indices = np.where(query_models < 0, -1, (np.cumsum(is_output) - 1)[query_indices])
        needs_errors = is_output if queries.include_terms else elapsed_times == time_count
        needs_errors = needs_errors & (self.sandwich is not None)
        solve = partial(_solve_requests, batch, rows, model_count)
        jobs = [
            partial(solve, self.accumulator, requests, versions, needs_errors),
            partial(
                solve, self.baseline_accumulator, requests.select(is_output), versions[is_output]
            ),
        ]
        (predictors, bread), (baselines, _) = map_parallel(
            call, jobs, rows.x.size > MIN_PARALLEL_SIZE
        )
        self.predictors = predictors[final_indices]
        self.baseline_predictors = baselines[-model_count:].copy()
        self.latest_tick = float(reference_ticks[-1])

        prequential, components = np.empty((len(batch), 0)), None
        if self.snapshots:
            run_predictor_index = np.full(len(is_due), -1)
            run_predictor_index[is_due] = run_indices[0]
            prequential = self.snapshots.predict_prequential(
                batch, rows.model_index, model_count, run_offsets, predictors, run_predictor_index
            )
        if self.sandwich:
            components = self.sandwich.update_components(
                rows,
                batch.frequency,
                prequential[:, 0],
                requests.select(needs_errors),
                bread.unpack(),
            )
        return BatchOutput(
            evaluate_predictors(
                predictors, np.where(query_models < 0, -1, query_indices), queries.x
            ),
            evaluate_predictors(baselines, output_indices, queries.x),
            prequential,
            [_select_estimates(components, output_indices)] if queries.include_terms else [],
        )

    def _find_due_runs(
        self,
        batch: TrainingBatch,
        model_count: int,
        run_offsets: Ints,
        run_models: Ints,
        run_times: Ints,
    ) -> Bools:
        """Select the runs that get a new predictor: after the warm-up, all or, if wide, some."""
        self.row_counts = pad_array(self.row_counts, model_count)
        run_sizes = np.add.reduceat(batch.frequency, run_offsets[:-1])
        feature_counts = batch.column_counts[run_times]
        previous_rows = _accumulate_by_model(self.row_counts, run_models, run_sizes)
        is_due = (previous_rows > 2 * feature_counts) & ~batch.times.is_late[run_times]
        if feature_counts[-1] > MAX_NARROW_FEATURES:
            interval = np.maximum(feature_counts, 1) / _WIDE_SOLVE_COUNT
            ends_interval = (previous_rows + run_sizes) // interval > previous_rows // interval
            is_due &= (feature_counts <= MAX_NARROW_FEATURES) | ends_interval
        return is_due


def to_row_block(batch: TrainingBatch, per_group: bool) -> RowBlock:
    """Convert a batch to the rows that an accumulator takes."""
    model_index = to_kernel_layout(batch.group) if per_group else np.zeros(len(batch), np.int64)
    ticks = batch.times.repeat_per_row(batch.times.ticks)
    return RowBlock(batch.x.T, batch.y, batch.weight, model_index, ticks)


def get_query_model_indices(queries: QueryBatch, per_group: bool, model_count: int) -> Ints:
    """Return each query's model, or -1 if that model has had no label."""
    model_index = queries.group if per_group else np.zeros(len(queries), dtype=np.int64)
    return np.where(model_index < model_count, model_index, -1)


def _solve_requests(
    batch: TrainingBatch,
    rows: RowBlock,
    model_count: int,
    accumulator: MomentAccumulator,
    requests: MomentRequests,
    projection_version: Ints,
    returns_moments: Bools | None = None,
) -> tuple[Floats, PackedMoments]:
    """Merge `rows`; return every request's predictor, and the moments of the selected ones."""
    feature_count, offsets = len(rows.x), batch.times.row_offsets
    projection = get_reducing_projection(batch)
    matrices = projection.matrices if projection else None
    predictors = allocate_predictors(len(projection_version), feature_count)
    selected_moments = [PackedMoments.allocate(feature_count, 0)]
    max_requests = max(
        BLOCK_ELEMENTS // get_packed_size(feature_count), 2 * model_count, MIN_BLOCK_REQUESTS
    )
    for first_time, stop_time, first_request, stop_request in split_into_blocks(
        offsets, requests.available_row_count, len(rows), max_requests
    ):
        block, first_row = slice(first_request, stop_request), offsets[first_time]
        available_row_count, model_index, reference_tick = requests.select(block)
        packed = accumulator.update_moments(
            rows[first_row : offsets[stop_time]],
            model_count,
            MomentRequests(available_row_count - first_row, model_index, reference_tick),
        )
        solve_predictors(packed, matrices, projection_version[block], predictors[block])
        if returns_moments is not None:
            selected_moments.append(
                PackedMoments(*(values[returns_moments[block]] for values in packed))
            )
    return predictors, PackedMoments(*map(np.concatenate, zip(*selected_moments, strict=True)))


def _select_estimates(components: SandwichComponents | None, indices: Ints) -> CoefficientEstimates:
    """Describe the fits at `indices`, where a negative index is a fit with no rows."""
    if components:
        components = components[indices]
        components.bread.weight_sum[indices < 0] = 0.0
        components.effective_size[indices < 0] = np.nan
    return CoefficientEstimates(None, np.full(len(indices), np.nan), components)


def _accumulate_by_model(totals: Floats, model_index: Ints, values: Floats) -> Floats:
    """Add each value to its model's total in place, and return that total before each addition."""
    order = argsort_indices(model_index)
    prefix_sums = np.cumsum(values[order]) - values[order]
    offsets, previous_totals = find_run_offsets(model_index[order]), totals[model_index]
    previous_totals[order] += prefix_sums - prefix_sums[offsets[:-1]].repeat(np.diff(offsets))
    totals += np.bincount(model_index, values, len(totals))
    return previous_totals


def _deduplicate_keys(key_groups: list[Ints]) -> tuple[Ints, list[Ints]]:
    """Return the sorted distinct keys, and each group's indices into them.

    Unlike `np.unique`, the stable sort takes linear time on a few sorted runs.
    """
    keys = np.concatenate(key_groups)
    order = np.argsort(keys, kind="stable")
    offsets, indices = find_run_offsets(keys[order]), np.empty_like(order)
    indices[order] = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    group_ends = np.cumsum([len(group) for group in key_groups[:-1]])
    return keys[order[offsets[:-1]]], np.split(indices, group_ends)
