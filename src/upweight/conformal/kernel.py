"""The kernel of `ConformalCalibrator`: residuals and queries in time order, across lead buckets."""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel
from upweight.conformal.leads import (
    compute_lead_ratio,
    estimate_growth_exponent,
    find_source_bucket,
    update_gaps,
)
from upweight.conformal.residual_quantiles import (
    MONITORED_LEVEL,
    Histogram,
    add_residuals,
    compute_half_width,
    update_correction,
    update_scale,
)


class ResidualBatch(NamedTuple):
    row_offsets: Ints  # (timestamps + 1,)
    ticks: Floats  # (timestamps,)
    residuals: Floats  # (rows, the first lead buckets)
    frequency: Floats  # (rows,), or empty if all are 1


class IntervalQueries(NamedTuple):
    available_row_count: Ints  # (queries,)
    lead_bucket: Ints  # (queries,)
    leads: Floats  # (queries,) in ticks, or empty
    levels: Floats  # (levels,)


@kernel
def calibrate_intervals(
    is_adaptive: bool,
    lead_steps: Floats,
    scale_state: Records,
    sampling_state: Records,
    histogram: Histogram,
    batch: ResidualBatch,
    queries: IntervalQueries,
    half_widths: Floats,
) -> None:
    """Add `batch` to the state, and write `half_widths`, of shape (queries, levels).

    `lead_steps` and `scale_state` have shape (lead buckets,). `histogram` has one cursor per level,
    and a last one for `MONITORED_LEVEL`.
    """
    sampling, monitor_cursor, query = sampling_state[0], len(queries.levels), 0
    for t in range(len(batch.row_offsets)):
        is_end, first_query = t == len(batch.ticks), query
        while query < len(half_widths) and (
            is_end or queries.available_row_count[query] < batch.row_offsets[t + 1]
        ):
            if query > first_query and _repeats_previous_query(queries, query):
                for k in range(len(queries.levels)):
                    half_widths[query, k] = half_widths[query - 1, k]
            else:
                out = half_widths[query]
                _write_half_widths(
                    lead_steps, scale_state, sampling, histogram, queries, query, out
                )
            query += 1
        if is_end:
            break
        update_gaps(sampling, batch.ticks[t])
        start, stop = batch.row_offsets[t], batch.row_offsets[t + 1]
        frequency = batch.frequency[start:stop]
        for bucket in range(min(len(lead_steps), batch.residuals.shape[1])):
            state, residuals = scale_state[bucket], batch.residuals[start:stop, bucket]
            bound = np.nan
            if state.reference_mean > 0:
                bound = compute_half_width(
                    state, histogram, bucket, monitor_cursor, MONITORED_LEVEL
                )
            scale = update_scale(state, is_adaptive, lead_steps[bucket], residuals, frequency)
            if scale > 0:
                if bound > 0:
                    update_correction(state, residuals, frequency, bound)
                add_residuals(state, histogram, bucket, residuals, frequency, scale)


@inline_helper
def _repeats_previous_query(queries: IntervalQueries, query: int) -> bool:
    if queries.lead_bucket[query] != queries.lead_bucket[query - 1]:
        return False
    return len(queries.leads) == 0 or queries.leads[query] == queries.leads[query - 1]


@inline_helper
def _write_half_widths(
    lead_steps: Floats,
    scale_state: Records,
    sampling: Record,
    histogram: Histogram,
    queries: IntervalQueries,
    query: int,
    out: Floats,
) -> None:
    """Write the larger of the bucket's own half-width and an extrapolated shorter bucket's."""
    bucket = min(queries.lead_bucket[query], len(lead_steps) - 1)
    if bucket < 0:
        bucket = find_source_bucket(lead_steps, scale_state, len(lead_steps) - 1)
    source = find_source_bucket(lead_steps, scale_state, bucket)
    exponent = estimate_growth_exponent(lead_steps, scale_state, bucket)
    source_factor = (
        (lead_steps[bucket] / lead_steps[source]) ** exponent if source < bucket else 1.0
    )
    lead = queries.leads[query] if len(queries.leads) else 0.0
    lead_factor = compute_lead_ratio(sampling, lead_steps[bucket], lead) ** exponent
    for k in range(len(queries.levels)):
        level = queries.levels[k]
        direct = compute_half_width(scale_state[bucket], histogram, bucket, k, level)
        borrowed = compute_half_width(scale_state[source], histogram, source, k, level)
        borrowed *= source_factor
        out[k] = (direct if direct > borrowed else borrowed) * lead_factor
