"""The fused kernel of a multinomial model: online IRLS with a block-diagonal Hessian.

Each class has its own moments and coefficients, as the model `group_model * class_count + class`.
A row with probabilities p = softmax(eta) enters the moments of class k with

    weight = c * p_k * (1 - p_k),  response = eta_k + ([y = k] - p_k) / weight

The gradient is the multinomial one, so the steps converge to the multinomial fit. All classes step
at once, and c = `get_hessian_factor` compensates for the blocks that the Hessian omits.

The output arrays have one row per (row, class) pair. Queries get linear predictors.
"""

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.experts.linear.coefficients import write_linear_predictors
from upweight.experts.linear.irls import (
    BufferedRows,
    compute_linearization_point,
    merge_working_row,
    solve_all_models,
)
from upweight.experts.linear.kernel import finish_run
from upweight.experts.linear.prediction import (
    is_in_shard,
    select_query_version,
    write_coefficients,
)
from upweight.experts.linear.state import (
    KernelOutput,
    KernelQueries,
    KernelRows,
    KernelScratch,
    KernelSettings,
    KernelState,
)
from upweight.families.base import Family
from upweight.numerics.moments import compute_decay_factors, find_run_end, load_row
from upweight.numerics.schur import count_skippable_columns
from upweight.numerics.simd import VECTOR_WIDTH, Vector, broadcast, load, load_vector, store
from upweight.online.blocks import BlockRange
from upweight.online.snapshots import LIVE, SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes


@kernel_helper
def get_hessian_factor(class_count: int) -> float:
    """Return K / (K - 1), which is exact for K equally likely classes, but at least 4 / 3.

    The bound damps the steps between two classes that are confused only with each other.
    """
    return max(class_count / (class_count - 1), 4 / 3)


@kernel
def run_multinomial_kernel(
    family: Family,
    class_count: int,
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
    """As `run_linear_kernel`. `scratch` must be allocated for at least `class_count` features."""
    first_time, stop_time, first_query, stop_query = block_range
    offsets, query = times.row_offsets, first_query
    vector_count = out.query_predictions.shape[1] // VECTOR_WIDTH
    for t in range(first_time, stop_time + 1):
        while query < stop_query and queries.available_row_count[query] <= offsets[t]:
            feature_count = rows.feature_counts[t - 1] if t else rows.previous_feature_count
            for k in range(class_count * is_in_shard(settings, queries.model_index[query])):
                model = queries.model_index[query] * class_count + k
                out_row = (query - first_query) * class_count + k
                offset = out_row * vector_count + out.first_vector
                if model < 0 or state.counters[model].row_count == 0:
                    for index in range(len(settings.shrinkages)):
                        store(out.query_predictions, offset + index, np.nan)
                    continue
                version = select_query_version(
                    settings, state, rows, queries, query, model, feature_count, scratch
                )
                coefficients = state.coefficients[version, model]
                point = state.reference_points[version, model]
                write_linear_predictors(
                    coefficients,
                    point,
                    queries.x,
                    query,
                    query + 1,
                    out.query_predictions,
                    offset,
                    1,
                )
                if len(out.coefficients):
                    write_coefficients(
                        coefficients, point, out.coefficients[out_row], out.first_vector
                    )
            query += 1
        if t == stop_time:
            break
        start = offsets[t]
        while start < offsets[t + 1]:
            first_model = rows.model_index[start] * class_count
            stop = find_run_end(rows.model_index, start, offsets[t + 1])
            if not is_in_shard(settings, rows.model_index[start]):
                start = stop
                continue
            run = first_model, class_count, start, stop
            _predict_prequential(state, ring, rows.x, times, t, run, offsets[first_time], out)
            counters = state.counters[first_model]
            elapsed = rows.times[t] - counters.last_time if counters.row_count else 0.0
            factor, scale = compute_decay_factors(load_vector(settings.decay_rates, 0), elapsed)
            for i in range(start, stop):
                _merge_row(
                    family,
                    state,
                    rows,
                    t,
                    rows.x,
                    rows.y,
                    i,
                    first_model,
                    class_count,
                    factor if i == start else broadcast(1.0),
                    scale * rows.weight[i],
                    scratch,
                )
            for model in range(first_model, first_model + class_count):
                finish_run(settings, state, rows, t, model, start, stop, True, False, scratch)
            start = stop


@kernel
def run_multinomial_newton_step(
    family: Family,
    class_count: int,
    settings: KernelSettings,
    state: KernelState,
    buffered: BufferedRows,
    row_count: int,
    _mean_predictors: Floats,
    rows: KernelRows,
    time_index: int,
    scratch: KernelScratch,
) -> None:
    """As `run_newton_step`."""
    for i in range(row_count):
        first_model = buffered.model_index[i] * class_count
        age = state.counters[first_model].last_time - buffered.times[i]
        decay_weight = compute_decay_factors(load_vector(settings.decay_rates, 0), age)[0]
        _merge_row(
            family,
            state,
            rows,
            time_index,
            buffered.x,
            buffered.y,
            i,
            first_model,
            class_count,
            broadcast(1.0),
            decay_weight * buffered.weight[i],
            scratch,
        )
    solve_all_models(settings, state, rows, time_index, scratch)


@inline_helper
def _predict_prequential(
    state: KernelState,
    ring: SnapshotRing,
    x: Floats,
    times: BatchTimes,
    time_index: int,
    run: tuple[int, int, int, int],
    first_row: int,
    out: KernelOutput,
) -> None:
    """Write each lead bucket's probabilities. `run` is (first model, classes, start, stop row)."""
    (first_model, class_count, start, stop), predictions = run, out.prequential_predictions
    bucket_count, vector_count = predictions.shape[1], predictions.shape[2] // VECTOR_WIDTH
    class_stride = bucket_count * vector_count
    row_stride = class_count * class_stride
    for bucket in range(bucket_count):
        offset = (start - first_row) * row_stride + bucket * vector_count + out.first_vector
        is_predicted = not times.is_late[time_index]
        for k in range(class_count):
            model = first_model + k
            version = select_snapshot(ring, model, times, time_index, bucket)
            is_predicted = is_predicted and state.is_warmed_up[version, model] > 0
            if is_predicted:
                write_linear_predictors(
                    state.coefficients[version, model],
                    state.reference_points[version, model],
                    x,
                    start,
                    stop,
                    predictions,
                    offset + k * class_stride,
                    row_stride,
                )
        for i in range(stop - start):
            first = offset + i * row_stride
            if is_predicted:
                for index in range(first, first + state.coefficients.shape[2]):
                    _apply_softmax(predictions, index, class_stride, class_count)
            else:
                for k in range(class_count):
                    store(predictions, first + k * class_stride, np.nan)


@inline_helper
def _apply_softmax(values: Floats, first: int, stride: int, class_count: int) -> None:
    """Normalize the vectors first, first + stride, ... in place."""
    maximum, total = load(values, first), broadcast(0.0)
    for k in range(1, class_count):
        maximum = np.maximum(maximum, load(values, first + k * stride))
    for k in range(class_count):
        value = np.exp(load(values, first + k * stride) - maximum)
        store(values, first + k * stride, value)
        total = total + value
    scale = 1.0 / total
    for k in range(class_count):
        store(values, first + k * stride, load(values, first + k * stride) * scale)


@kernel_helper
def _merge_row(
    family: Family,
    state: KernelState,
    rows: KernelRows,
    time_index: int,
    x: Floats,
    y: Floats,
    row: int,
    first_model: int,
    class_count: int,
    forgetting_factor: Vector,
    weight: Vector,
    scratch: KernelScratch,
) -> None:
    """Linearize a row at the live coefficients, and merge it into the moments of every class."""
    feature_count, indicators = rows.feature_counts[time_index], rows.indicator_block
    skippable_count = count_skippable_columns(indicators, feature_count)
    logits, probabilities = scratch.slopes, scratch.second_system
    largest = second_largest = broadcast(-np.inf)
    for k in range(class_count):
        model = first_model + k
        logit = compute_linearization_point(
            state.coefficients[LIVE, model], state.reference_points[LIVE, model], x, row
        )
        store(logits, k, logit)
        store(probabilities, k, logit)
        second_largest = np.maximum(second_largest, np.minimum(largest, logit))
        largest = np.maximum(largest, logit)
    _apply_softmax(probabilities, 0, 1, class_count)
    load_row(x, y, row, feature_count, scratch.merging.center)
    for k in range(class_count):
        logit = load(logits, k)
        gradient, hessian = family.compute_gradient_hessian(
            1.0 * (y[row] == k), load(probabilities, k)
        )
        # The distance from the strongest other class approximates the log odds, without a log.
        margin = np.maximum(largest - logit, logit - second_largest)
        hessian = get_hessian_factor(class_count) * family.limit_hessian(gradient, hessian, margin)
        merge_working_row(
            state.moments[first_model + k],
            state.centers[first_model + k],
            forgetting_factor,
            weight,
            hessian,
            logit - gradient / hessian,
            feature_count,
            indicators.next_dense_column[:skippable_count],
            scratch,
        )
