"""The parts of the linear kernel that predict queries, and rows before they are learned."""

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import inline_helper, kernel_helper
from upweight.experts.linear.coefficients import (
    convert_rows_to_means,
    solve_separately,
    update_intercepts,
    write_linear_predictors,
)
from upweight.experts.linear.state import (
    EXACT,
    NOT_SOLVED,
    SHARD_SHIFT,
    KernelOutput,
    KernelQueries,
    KernelRows,
    KernelScratch,
    KernelSettings,
    KernelState,
)
from upweight.families.base import Family
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    load,
    prefetch_rows,
    store,
)
from upweight.online.blocks import BlockRange
from upweight.online.snapshots import LIVE, SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes


@inline_helper
def predict_query_run(
    family: Family,
    settings: KernelSettings,
    state: KernelState,
    rows: KernelRows,
    queries: KernelQueries,
    start: int,
    block_range: BlockRange,
    feature_count: int,
    out: KernelOutput,
    scratch: KernelScratch,
) -> int:
    """Predict the queries from `start` that share its model and origin, and return their end."""
    _, _, first_query, stop_query = block_range
    model, stop = queries.model_index[start], start + 1
    prefetch_rows(start, queries.x, (queries.available_row_count,), queries.model_index)
    if not is_in_shard(settings, model):
        return stop
    vector_count = out.query_predictions.shape[1] // VECTOR_WIDTH
    offset = (start - first_query) * vector_count + out.first_vector
    if model < 0 or state.counters[model].row_count == 0:
        for k in range(len(settings.shrinkages)):
            store(out.query_predictions, offset + k, np.nan)
        return stop

    version = select_query_version(
        settings, state, rows, queries, start, model, feature_count, scratch
    )
    coefficients, point = state.coefficients[version, model], state.reference_points[version, model]
    while (
        stop < stop_query
        and queries.model_index[stop] == model
        and queries.available_row_count[stop] == queries.available_row_count[start]
    ):
        stop += 1
    write_linear_predictors(
        coefficients,
        point,
        queries.x,
        start,
        stop,
        out.query_predictions,
        offset,
        vector_count,
    )
    convert_rows_to_means(
        family, out.query_predictions, offset, vector_count, stop - start, len(coefficients)
    )
    if len(out.coefficients):
        for query in range(start, stop):
            write_coefficients(
                coefficients, point, out.coefficients[query - first_query], out.first_vector
            )
    return stop


@inline_helper
def select_query_version(
    settings: KernelSettings,
    state: KernelState,
    rows: KernelRows,
    queries: KernelQueries,
    query: int,
    model: int,
    feature_count: int,
    scratch: KernelScratch,
) -> int:
    """Return the version of the solution that `query` reads, solving it first if necessary."""
    counters = state.counters[model]
    version = EXACT if settings.requires_exact and counters.is_live_stale else LIVE
    coefficients, point = state.coefficients[version, model], state.reference_points[version, model]
    has_projection = rows.projections.shape[1] > 0
    projection_version = queries.projection_version[query] if has_projection else 0
    if version == EXACT and (
        counters.exact_version == NOT_SOLVED
        or (has_projection and counters.exact_version != 1 + projection_version)
    ):
        moments, center = state.moments[model], state.centers[model]
        solve_separately(
            settings,
            moments,
            center,
            counters.row_count,
            feature_count,
            rows.projections[projection_version],
            rows.indicator_block,
            coefficients,
            scratch,
        )
        update_intercepts(moments, center, feature_count, coefficients, point)
        counters.exact_version = 1 + projection_version
    return version


@kernel_helper
def write_coefficients(coefficients: Floats, point: Floats, out: Floats, first_vector: int) -> None:
    """Write the intercepts at x = 0, then the slopes, to `out` (1 + feature_count, experts)."""
    size = 1 + len(point)
    for k in range(len(coefficients)):
        intercept = load(coefficients, k * size)
        for j in range(1, size):
            slope = load(coefficients, k * size + j)
            intercept = intercept - slope * point[j - 1]
            store(out[j], first_vector + k, slope)
        store(out[0], first_vector + k, intercept)


@inline_helper
def predict_prequential(
    family: Family,
    state: KernelState,
    ring: SnapshotRing,
    x: Floats,
    times: BatchTimes,
    time_index: int,
    model: int,
    start: int,
    stop: int,
    first_row: int,
    out: KernelOutput,
) -> None:
    """Predict a run at every lead bucket. NaN in the first vector marks a missing prediction."""
    # The later rows follow this one in memory. In two dimensions, the queries' code is reused.
    predictions = out.prequential_predictions[start - first_row]
    bucket_count, vector_count = len(predictions), predictions.shape[1] // VECTOR_WIDTH
    stride = bucket_count * vector_count
    for bucket in range(bucket_count):
        version = select_snapshot(ring, model, times, time_index, bucket)
        offset = bucket * vector_count + out.first_vector
        if state.is_warmed_up[version, model] and not times.is_late[time_index]:
            coefficients = state.coefficients[version, model]
            point = state.reference_points[version, model]
            write_linear_predictors(
                coefficients, point, x, start, stop, predictions, offset, stride
            )
            convert_rows_to_means(
                family, predictions, offset, stride, stop - start, len(coefficients)
            )
        else:
            for i in range(stop - start):
                store(predictions, offset + i * stride, np.nan)


@inline_helper
def is_in_shard(settings: KernelSettings, model: int) -> bool:
    """Return whether this call processes `model`. Exactly one shard has the unknown model, -1."""
    return (model >> SHARD_SHIFT) & settings.shard_mask == settings.shard
