"""The fused kernel: at each time, predict the rows, merge them into the moments, and solve."""

import numpy as np

from upweight.base.arrays import Floats, Ints, Record
from upweight.base.jit import inline_helper, kernel
from upweight.experts.linear.coefficients import (
    solve_slopes,
    update_intercepts,
    update_slopes,
)
from upweight.experts.linear.irls import compute_linearization_point, merge_linearized_row
from upweight.experts.linear.prediction import is_in_shard, predict_prequential, predict_query_run
from upweight.experts.linear.state import (
    MAX_NARROW_FEATURES,
    NOT_SOLVED,
    KernelOutput,
    KernelQueries,
    KernelRows,
    KernelScratch,
    KernelSettings,
    KernelState,
)
from upweight.families.base import Family
from upweight.numerics.moments import (
    FIRST_FEATURE,
    MIN_BLOCK_ROWS,
    TARGET_MEAN,
    compute_block_moments,
    compute_decay_factors,
    find_run_end,
    load_row,
    merge_moments,
    sum_values,
)
from upweight.numerics.schur import count_skippable_columns
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast,
    load,
    load_vector,
    prefetch_rows,
    store,
)
from upweight.online.blocks import BlockRange
from upweight.online.snapshots import LIVE, SnapshotRing
from upweight.online.timeline import BatchTimes

MIN_UPDATED_FEATURES = 6  # with fewer, a factorization is as fast as an update
_MIN_FACTORIZATION_INTERVAL = 8  # in rows
_MAX_HALF_LIFE_FRACTION = 1 / 2
_LOSS_RATES = (1 / 256, 1 / 6)  # of the moving averages in `KernelScratch.lane_losses`
_MAX_LOSS_RATIO = 2.5
_TIE_RATIO = 1 - 1e-6  # losses with a ratio closer to 1 are equal up to rounding
_MIN_UPDATE_ROWS_PER_FEATURE = 4  # with fewer, one row changes the ridge and the shrinkage too much


@kernel
def run_linear_kernel(
    family: Family,
    settings: KernelSettings,
    state: KernelState,
    ring: SnapshotRing,
    rows: KernelRows,
    times: BatchTimes,
    queries: KernelQueries,
    block_range: BlockRange,
    out: KernelOutput,
    scratch: KernelScratch,
) -> None:
    """Advance one half-life block over the times of `block_range`, and predict its queries.

    For each run (one model's rows at one time), and in each SIMD lane (one half-life):

        prediction = inverse_link(intercept + x @ slopes), from each lead bucket's snapshot
        moments    = 2 ** (-decay_rate * elapsed) * moments + the moments of the run
        slopes     = the solution of the shrunk normal equations

    `upweight.experts.linear.state` gives the shapes.
    """
    first_time, stop_time, first_query, stop_query = block_range
    offsets, merging = times.row_offsets, scratch.merging
    emit_prequential = out.prequential_predictions.shape[1] > 0
    forgetting_factor = scale = broadcast(1.0)
    cached_elapsed, query = 0.0, first_query
    for t in range(first_time, stop_time + 1):
        while query < stop_query and queries.available_row_count[query] <= offsets[t]:
            feature_count = rows.feature_counts[t - 1] if t else rows.previous_feature_count
            query = predict_query_run(
                family,
                settings,
                state,
                rows,
                queries,
                query,
                block_range,
                feature_count,
                out,
                scratch,
            )
        if t == stop_time:
            break
        feature_count, start = rows.feature_counts[t], offsets[t]
        skippable_count = count_skippable_columns(rows.indicator_block, feature_count)
        next_dense_column = rows.indicator_block.next_dense_column[:skippable_count]
        while start < offsets[t + 1]:
            prefetch_rows(start, rows.x, (rows.y, rows.weight, rows.frequency), rows.model_index)
            model = rows.model_index[start]
            stop = find_run_end(rows.model_index, start, offsets[t + 1])
            if not is_in_shard(settings, model):
                start = stop
                continue
            moments, center = state.moments[model], state.centers[model]
            is_block = stop - start >= MIN_BLOCK_ROWS and family.is_quadratic
            block, block_center = merging.block, merging.center
            if len(rows.time_moments):
                block = rows.time_moments[t]
                block_center = block[len(block) - FIRST_FEATURE - len(rows.x) :]
            elif is_block:  # before predicting, because its column-wise reads load the cache
                compute_block_moments(
                    rows.x,
                    rows.y,
                    rows.weight,
                    start,
                    stop,
                    feature_count,
                    block,
                    block_center,
                    merging.tile,
                    next_dense_column,
                )
            predict_prequential(
                family, state, ring, rows.x, times, t, model, start, stop, offsets[first_time], out
            )

            counters = state.counters[model]
            elapsed = rows.times[t] - counters.last_time if counters.row_count else 0.0
            if elapsed != cached_elapsed:
                decay_rates = load_vector(settings.decay_rates, 0)
                forgetting_factor, scale = compute_decay_factors(decay_rates, elapsed)
                cached_elapsed = elapsed
            if is_block:
                merge_moments(
                    moments,
                    center,
                    forgetting_factor,
                    block,
                    block_center,
                    scale,
                    False,
                    feature_count,
                    merging.deltas,
                    next_dense_column,
                )
            else:
                _merge_rows(
                    family,
                    state,
                    rows,
                    start,
                    stop,
                    forgetting_factor,
                    scale,
                    feature_count,
                    next_dense_column,
                    scratch,
                )
            is_eligible = (
                settings.keeps_factors
                and stop - start == rows.frequency[start] == 1
                and MIN_UPDATED_FEATURES <= feature_count <= MAX_NARROW_FEATURES
                and not skippable_count
            )
            if is_eligible:
                _add_lane_losses(rows, start, offsets[first_time], out, scratch.lane_losses)
            is_updated = (
                is_eligible
                and _can_update(settings, rows, t, counters, scratch.lane_losses)
                and update_slopes(
                    settings,
                    moments,
                    counters.row_count + 1,
                    forgetting_factor,
                    feature_count,
                    state.coefficients[LIVE, model],
                    merging.deltas,
                    scratch.factors,
                    scratch.update_rows,
                )
            )
            finish_run(
                settings, state, rows, t, model, start, stop, emit_prequential, is_updated, scratch
            )
            start = stop


@inline_helper
def _add_lane_losses(
    rows: KernelRows, row: int, first_row: int, out: KernelOutput, lane_losses: Floats
) -> None:
    """Add the squared errors of the second shrinkage at `row` to the moving averages."""
    predictions = out.prequential_predictions[row - first_row]
    if not np.isnan(predictions[0, out.first_vector * VECTOR_WIDTH]):
        error = load(predictions, out.first_vector + 1) - rows.y[row]
        for k, rate in enumerate(_LOSS_RATES):
            mean = load(lane_losses, k)
            store(lane_losses, k, mean + rate * (rows.weight[row] * error * error - mean))


@inline_helper
def _can_update(
    settings: KernelSettings, rows: KernelRows, t: int, counters: Record, lane_losses: Floats
) -> bool:
    """Return whether the only row at time `t` may update the factors of the previous time.

    A factorization costs O(features ** 3), and is due every max(8, features / 2) rows. It is also
    due where an update would be inaccurate: after half of the half-life with the least loss, and
    while that lane's fast mean loss is over 2.5 times its slow one.
    """
    feature_count, best_lane = rows.feature_counts[t], VECTOR_WIDTH - 1
    previous_count = rows.feature_counts[t - 1] if t else rows.previous_feature_count
    min_loss = lane_losses[0, best_lane]
    for lane in range(VECTOR_WIDTH - 2, -1, -1):
        if lane_losses[0, lane] < _TIE_RATIO * min_loss:
            best_lane, min_loss = lane, lane_losses[0, lane]
    row_count = counters.unsolved_row_count + 1
    return bool(
        feature_count == previous_count
        and counters.row_count >= _MIN_UPDATE_ROWS_PER_FEATURE * feature_count
        and row_count < max(_MIN_FACTORIZATION_INTERVAL, feature_count // 2)
        and row_count * settings.decay_rates[best_lane] < _MAX_HALF_LIFE_FRACTION
        and lane_losses[1, best_lane] < _MAX_LOSS_RATIO * min_loss
    )


@inline_helper
def finish_run(
    settings: KernelSettings,
    state: KernelState,
    rows: KernelRows,
    t: int,
    model: int,
    start: int,
    stop: int,
    emit_prequential: bool,
    is_updated: bool,
    scratch: KernelScratch,
) -> None:
    """Count the merged rows from `start` to `stop` at time `t`, and update the live solution.

    With `is_updated`, the live slopes already include the rows.
    """
    moments, center, counters = state.moments[model], state.centers[model], state.counters[model]
    feature_count, previous_row_count = rows.feature_counts[t], counters.row_count
    has_projection = rows.projections.shape[1] > 0
    if rows.times[t] > counters.last_time or not previous_row_count:
        counters.last_time = rows.times[t]
    added_row_count = sum_values(rows.frequency[start:stop])
    counters.row_count += added_row_count
    counters.unsolved_row_count += added_row_count
    exact_cost = counters.row_count * feature_count * feature_count * feature_count
    counters.is_live_stale = exact_cost <= settings.max_exact_cost
    counters.exact_version = NOT_SOLVED

    if emit_prequential:
        solve_interval = _get_solve_interval(feature_count, previous_row_count)
        if is_updated:
            counters.is_live_stale = False
        elif counters.unsolved_row_count >= solve_interval:
            solve_slopes(
                settings,
                state,
                model,
                feature_count,
                rows.projections[rows.projection_of_time[t] if has_projection else 0],
                rows.indicator_block,
                scratch,
            )
            counters.unsolved_row_count = 0.0
            # A query may need a newer projection than the one that rows are learned with.
            counters.is_live_stale = has_projection
        update_intercepts(
            moments,
            center,
            feature_count,
            state.coefficients[LIVE, model],
            state.reference_points[LIVE, model],
        )
    state.is_warmed_up[LIVE, model] = (
        counters.row_count > settings.min_rows_per_feature * feature_count
    )


@inline_helper
def _get_solve_interval(feature_count: int, row_count: float) -> float:
    """Return the rows between solves. One solve costs as much as merging feature_count / 2 rows."""
    if feature_count <= MAX_NARROW_FEATURES:
        return 0.0
    ratio = feature_count / 48
    return min(feature_count / 2, ratio * ratio * ratio, row_count * feature_count / 10_000)


@inline_helper
def _merge_rows(
    family: Family,
    state: KernelState,
    rows: KernelRows,
    start: int,
    stop: int,
    forgetting_factor: Vector,
    scale: Vector,
    feature_count: int,
    next_dense_column: Ints,
    scratch: KernelScratch,
) -> None:
    """Merge a run one row at a time, applying `forgetting_factor` once."""
    model, merging = rows.model_index[start], scratch.merging
    moments, center = state.moments[model], state.centers[model]
    mean_predictor = broadcast(moments[TARGET_MEAN, -1])
    for i in range(start, stop):
        load_row(rows.x, rows.y, i, feature_count, merging.center)
        factor, weight = forgetting_factor if i == start else broadcast(1.0), scale * rows.weight[i]
        if family.is_quadratic:
            merge_moments(
                moments,
                center,
                factor,
                merging.unit_row,
                merging.center,
                weight,
                True,
                feature_count,
                merging.deltas,
                next_dense_column,
            )
            continue
        if state.counters[model].row_count:
            linear_predictor = compute_linearization_point(
                state.coefficients[LIVE, model], state.reference_points[LIVE, model], rows.x, i
            )
        else:
            initial_predictor = family.compute_initial_predictor(rows.y[i])
            linear_predictor = mean_predictor = broadcast(initial_predictor)
        merge_linearized_row(
            family,
            moments,
            center,
            factor,
            weight,
            linear_predictor,
            mean_predictor,
            rows.y[i],
            feature_count,
            next_dense_column,
            scratch,
        )
