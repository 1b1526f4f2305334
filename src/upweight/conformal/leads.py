"""Extrapolate the size of residuals to leads at which few or none have been observed.

`scale_state` has one record per lead bucket, with `row_count`, `time_count` and `slow_mean`, a
mean of sqrt(|residual|). `lead_steps` is each bucket's typical lead, in sampling intervals.
"""

import numpy as np

from upweight.base.arrays import Floats, Record, Records
from upweight.base.jit import inline_helper, kernel_helper

WARM_UP_ROW_COUNT = 20.0
_MAX_GAP_RATIO = 4.0  # relative to the mean gap, which admits a weekend but not an outage
_DEFAULT_GROWTH_EXPONENT = 0.25

# All in ticks.
SAMPLING_STATE = np.dtype(
    [("label_delay", float), ("last_tick", float), ("mean_gap", float), ("max_gap", float)]
)


def create_sampling_state(label_delay: float) -> Records:
    """Return a single record of `SAMPLING_STATE`, before any timestamp."""
    return np.array([(label_delay, np.nan, 0.0, 0.0)], SAMPLING_STATE)


def get_typical_leads(bucket_count: int) -> Floats:
    """Return each bucket's lead: 1 for bucket 0, and 1.5 * 4 ** b for bucket b."""
    return np.append(1.0, 1.5 * 4.0 ** np.arange(1, bucket_count))


@kernel_helper
def find_source_bucket(lead_steps: Floats, scale_state: Records, bucket: int) -> int:
    """Return the longest bucket up to `bucket` with enough residuals, or the shortest used."""
    source = bucket
    for shorter in range(bucket, -1, -1):
        state = scale_state[shorter]
        if state.row_count > 0:
            source = shorter
        if state.row_count >= WARM_UP_ROW_COUNT and state.time_count >= 2 * lead_steps[shorter]:
            break
    return source


@kernel_helper
def estimate_growth_exponent(lead_steps: Floats, scale_state: Records, bucket: int) -> float:
    """Return a in |residual| ~ lead ** a, clipped to [0, 1]. It is 0.5 for a random walk."""
    first_mean = scale_state[0].slow_mean
    for longer in range(min(max(bucket, 1), len(lead_steps) - 1), 0, -1):
        state = scale_state[longer]
        if state.row_count >= WARM_UP_ROW_COUNT / 2 and first_mean * state.slow_mean > 0:
            log_growth = 2 * np.log(state.slow_mean / first_mean)
            exponent = log_growth / np.log(lead_steps[longer] / lead_steps[0])
            return float(min(max(exponent, 0.0), 1.0))
    return _DEFAULT_GROWTH_EXPONENT


@inline_helper
def update_gaps(sampling: Record, tick: float) -> None:
    """Update the moving mean and the discounted maximum of the gaps between timestamps."""
    gap = tick - sampling.last_tick
    if gap > 0:
        mean_gap = sampling.mean_gap if sampling.mean_gap > 0 else gap
        gap = min(gap, _MAX_GAP_RATIO * mean_gap)
        sampling.mean_gap = mean_gap + (gap - mean_gap) / 16
        sampling.max_gap = max(0.99 * sampling.max_gap, gap)
    if gap > 0 or np.isnan(gap):
        sampling.last_tick = tick


@inline_helper
def compute_lead_ratio(sampling: Record, bucket_steps: float, lead: float) -> float:
    """Return `lead` over the typical lead of the bucket's residuals, or 1 if that is larger."""
    unit = max(sampling.mean_gap, sampling.label_delay)
    typical_lead = max(bucket_steps * unit, sampling.max_gap + sampling.label_delay)
    return float(lead / typical_lead) if lead > typical_lead > 0 else 1.0
