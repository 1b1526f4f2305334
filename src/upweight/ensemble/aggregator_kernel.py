"""The kernel of `Aggregator`.

For a row with label y, loss weight w, expert predictions p and baseline prediction b:

    deviation = sum(expert_weights * (p - b))
    prediction = b + gate * deviation
    regret = w * (2 * (b + deviation - y) - 0.1 * d) * d,  where d = b + deviation - p
    gain = w * ((b - y) ** 2 - (b + deviation - y) ** 2)

Regrets and gains are summed over a snapshot generation, which counts as one observation. Without a
label delay, each timestamp is one observation of lead bucket 0.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Records
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.ensemble.break_detector import CONFIRMATION_AGE, BreakDetector, detect_break
from upweight.ensemble.mlpol import (
    FORGETTING_FACTOR,
    compute_gate_value,
    compute_weights,
    discount_outlier_history,
    update_regrets,
    view_regret_state,
)
from upweight.ensemble.trust_region import get_shrinkage_factor, update_trust_region
from upweight.ensemble.warm_start import WarmStart, add_losses, blend_posterior, update_posterior
from upweight.families.base import Family
from upweight.numerics.moments import sum_values
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load_vector, store, sum_lanes
from upweight.online.blocks import BlockRange
from upweight.online.timeline import BatchTimes

_MIN_RELATIVE_LOSS = 1e-28  # relative to the squared target; smaller losses are rounding error
_MIN_RELATIVE_GAIN = 1e-12  # relative to the baseline's loss
_EPSILON = 1e-14  # relative rounding error of a deviation
# At 0 a regret is the linearized loss difference, and at 1 the exact one. A small value removes
# weight from noisy experts sooner, and still lets the aggregate outperform its best expert.
_CURVATURE = 0.1
_MIN_OBSERVATIONS = 4  # a lead bucket with fewer borrows the weights of a shorter one
# After a break, a lead bucket needs both this many timestamps and observations to adapt.
_MIN_OVERRIDE_AGE, _OVERRIDE_OBSERVATIONS = 40, 8
_FEW_OBSERVATIONS = 16  # up to this many, a long lead has its whole allowance
_MAX_EARLY_RATIO = 30.0  # of a label to the mean at which its loss is weighted
_MAX_ZERO_RUN_GAIN = 3.0  # in standard deviations; a larger gain ends an observation of zeros
_PENALTY_PER_FOLD = 2.0  # prevents two favourable timestamps from opening the gate


class AggregatorState(NamedTuple):
    baseline_index: int
    borrows_evidence: bool
    use_trust_region: bool
    trust_region: Records  # one record, learned at lead bucket 0 and applied at all
    regret_state: Floats  # (lead buckets, 6, experts)
    expert_weights: Floats  # (lead buckets, experts), before the gate
    gate_state: Floats  # (lead buckets, 6, 1): a regret state of the gains
    gate_values: Floats  # (lead buckets,)
    # Sums over the current observation:
    pending_regrets: Floats  # (lead buckets, experts)
    pending_baseline_losses: Floats  # (lead buckets,)
    pending_target_squares: Floats  # (lead buckets,)
    pending_gains: Floats  # (lead buckets, folds)
    generations: Ints  # (lead buckets,): the snapshot generation of the pending sums
    long_lead_allowance: float  # added to the gate's t-statistic after lead bucket 0


class AggregatorInput(NamedTuple):
    y: Floats  # (batch rows,), as are the next three
    weight: Floats
    frequency: Floats
    group: Ints
    available_row_count: Ints  # (queries,)
    lead_bucket: Ints  # (queries,)
    prequential_predictions: Floats  # (block rows, lead buckets, experts)
    query_predictions: Floats  # (block queries, experts)


class AggregatorOutput(NamedTuple):
    prequential: Floats  # (batch rows, lead buckets)
    prediction: Floats  # (queries,)
    query_weights: Floats  # (block queries or 0, experts)
    baseline_prequential: Floats  # (batch rows or 0, 1): the baseline at lead bucket 0, or NaN
    squared_radii: Floats  # (queries or 0,): each query's trust region, instead of applying it


@kernel
def aggregate_block(
    family: Family,
    state: AggregatorState,
    warm_start: WarmStart,
    detector: BreakDetector,
    inputs: AggregatorInput,
    times: BatchTimes,
    block_range: BlockRange,
    out: AggregatorOutput,
) -> None:
    """Predict the queries and learn from the timestamps of `block_range`, in time order."""
    first_time, stop_time, first_query, stop_query = block_range
    query, first_row = first_query, times.row_offsets[first_time]
    detects_breaks = family.predicts_mean and not family.is_bounded
    for t in range(first_time, stop_time + 1):
        while query < stop_query and inputs.available_row_count[query] <= times.row_offsets[t]:
            _predict_query(state, warm_start, inputs, query, query - first_query, out)
            query += 1
        if t == stop_time:
            break
        start, stop = times.row_offsets[t], times.row_offsets[t + 1]
        for bucket in range(inputs.prequential_predictions.shape[1]):
            is_live = bucket == 0 and times.is_undelayed
            if not is_live and times.snapshot_generations[t, bucket] != state.generations[bucket]:
                state.generations[bucket] = times.snapshot_generations[t, bucket]
                _commit_observation(family, state, bucket)
            use_warm_start = is_live and warm_start.counters[0].remaining_rows > 0
            rows = start, stop, first_row
            _add_timestamp(family, state, warm_start, use_warm_start, inputs, rows, bucket, out)
            if is_live:
                _commit_observation(family, state, bucket)
            if use_warm_start:
                blend_posterior(warm_start, state.expert_weights[bucket])
        is_zero_run = state.pending_baseline_losses[0] > 0 and _awaits_event(family, state, 0)
        if detects_breaks and inputs.prequential_predictions.shape[1] and not is_zero_run:
            previous_age = detector.counters[0].age
            expert = detect_break(
                detector,
                inputs.y[start:stop],
                inputs.weight[start:stop],
                out.prequential[start:stop],
                inputs.prequential_predictions[start - first_row : stop - first_row],
                state.baseline_index,
            )
            if expert >= 0 or previous_age >= CONFIRMATION_AGE:
                _override_weights(state, expert, previous_age + 1)


@kernel_helper
def _override_weights(state: AggregatorState, expert: int, age: float) -> None:
    """Give `expert` all weight at the leads that a break of `age` overrides, or with -1 undo it."""
    for bucket in range(len(state.gate_values)):
        lead = 1 << 2 * bucket
        if lead <= 2 * age:
            weights = state.expert_weights[bucket]
            if expert < 0 or age > max(_MIN_OVERRIDE_AGE, _OVERRIDE_OBSERVATIONS * lead):
                _update_weights(state, bucket)
                continue
            state.gate_values[bucket] = 1.0
            for k in range(len(weights)):
                weights[k] = k == expert


@inline_helper
def _update_weights(state: AggregatorState, bucket: int) -> None:
    """Recompute the gate, and the weights unless no expert has a positive regret.

    Then the aggregate has beaten every expert, and uniform weights would discard what it learned.
    """
    totals, has_positive_regret = view_regret_state(state.regret_state[bucket]).total, False
    for k in range(len(totals)):
        has_positive_regret |= totals[k] > 0
    if has_positive_regret:
        compute_weights(state.regret_state[bucket], state.expert_weights[bucket])
    penalty = _PENALTY_PER_FOLD * state.pending_gains.shape[1]
    allowance = state.long_lead_allowance if bucket else 0.0
    if allowance:  # with many observations it halves, so that a net loss closes the gate
        observation_count = view_regret_state(state.gate_state[bucket]).weight_sum[0]
        allowance *= 0.5 + 0.5 * _FEW_OBSERVATIONS / max(observation_count, _FEW_OBSERVATIONS)
    state.gate_values[bucket] = compute_gate_value(state.gate_state[bucket], penalty, allowance)


@inline_helper
def _compute_deviation(predictions: Floats, baseline: float, weights: Floats) -> float:
    """Return sum(weights * (predictions - baseline)), which is exactly 0 if all experts agree."""
    total = broadcast(0.0)
    for v in range(len(weights) // VECTOR_WIDTH):
        total = total + load_vector(weights, v) * (load_vector(predictions, v) - baseline)
    return float(sum_lanes(total))


@inline_helper
def _compute_row_deviation(
    predictions: Floats, baseline: float, weights: Floats, y: float
) -> float:
    """Return 0 for rounding error, whose tiny regrets and gains would decide the later weights."""
    deviation = _compute_deviation(predictions, baseline, weights)
    return 0.0 if abs(deviation) < _EPSILON * (abs(baseline) + abs(y)) else deviation


@inline_helper
def _predict_query(
    state: AggregatorState,
    warm_start: WarmStart,
    inputs: AggregatorInput,
    query: int,
    block_query: int,
    out: AggregatorOutput,
) -> None:
    """Write one query's prediction. A query from the past, with a negative bucket, has gate 0."""
    bucket, predictions = inputs.lead_bucket[query], inputs.query_predictions[block_query]
    while state.borrows_evidence and bucket > 0:
        if view_regret_state(state.gate_state[bucket]).weight_sum[0] >= _MIN_OBSERVATIONS:
            break
        bucket -= 1
    gate = state.gate_values[bucket] if bucket >= 0 else 0.0
    baseline, weights = predictions[state.baseline_index], state.expert_weights[bucket]
    deviation = gate * _compute_deviation(predictions, baseline, weights)
    if bucket == 0 and warm_start.counters[0].remaining_rows > 0:
        deviation += (1 - gate) * _compute_deviation(predictions, baseline, warm_start.posterior)
    squared_radius = state.trust_region[0].squared_radius
    if len(out.squared_radii):
        out.squared_radii[query], squared_radius = squared_radius, np.inf
    factor = get_shrinkage_factor(deviation * deviation, squared_radius)
    out.prediction[query] = baseline + deviation * factor
    for k in range(len(weights) if len(out.query_weights) else 0):
        fallback = warm_start.posterior[k] if bucket == 0 else 1.0 * (k == state.baseline_index)
        out.query_weights[block_query, k] = gate * weights[k] + (1 - gate) * fallback


@inline_helper
def _compute_loss_weight(
    family: Family, state: AggregatorState, bucket: int, baseline: float, size: float
) -> float:
    """Return the loss weight of a row. `size` is the larger of its label and the aggregate.

    Under a log link, a level with only zeros so far has a baseline near 0, and so a huge weight.
    Later regrets are clipped, but the first ones would set the scale of all the others.
    """
    if family.is_quadratic or family.is_bounded:
        return float(family.compute_loss_weight(baseline))
    is_early = view_regret_state(state.regret_state[bucket]).weight_sum[0] < _FEW_OBSERVATIONS
    return float(family.compute_loss_weight(max(baseline, is_early * size / _MAX_EARLY_RATIO)))


@inline_helper
def _compute_common_effects(
    family: Family,
    state: AggregatorState,
    inputs: AggregatorInput,
    rows: tuple[int, int, int],
    bucket: int,
) -> tuple[float, float]:
    """Return the mean deviation and the baseline's mean error over the rows of one timestamp."""
    (start, stop, first_row), weights = rows, state.expert_weights[bucket]
    deviation_sum = error_sum = weight_sum = 0.0
    for i in range(start, stop):
        predictions = inputs.prequential_predictions[i - first_row, bucket]
        if not np.isnan(predictions[0]):
            baseline = predictions[state.baseline_index]
            y = inputs.y[i]
            deviation = _compute_row_deviation(predictions, baseline, weights, y)
            weight = inputs.weight[i] * _compute_loss_weight(
                family, state, bucket, baseline, max(y, baseline + deviation)
            )
            deviation_sum += weight * deviation
            error_sum += weight * (baseline - y)
            weight_sum += weight
    return (deviation_sum / weight_sum, error_sum / weight_sum) if weight_sum > 0 else (0.0, 0.0)


@inline_helper
def _add_timestamp(
    family: Family,
    state: AggregatorState,
    warm_start: WarmStart,
    use_warm_start: bool,
    inputs: AggregatorInput,
    rows: tuple[int, int, int],
    bucket: int,
    out: AggregatorOutput,
) -> None:
    """Predict one timestamp's rows at `bucket`, and add them to the pending sums.

    `rows` holds the timestamp's start and stop row, and the block's first row.
    """
    start, stop, first_row = rows
    weights, gate = state.expert_weights[bucket], state.gate_values[bucket]
    regrets, fold_gains = state.pending_regrets[bucket], state.pending_gains[bucket]
    fold_count, min_group = len(fold_gains), inputs.group[start]
    loss_sum = gain_sum = squared_deviations = squared_gated_deviations = 0.0
    weight_sum = row_count = 0.0
    # A shock common to all groups would count as evidence in every fold. Each fold therefore gets
    # the gain net of the timestamp's means, and only one fold gets the gain of the means.
    common_deviation = common_error = 0.0
    if fold_count > 1 and stop - start > 1:
        common_deviation, common_error = _compute_common_effects(
            family, state, inputs, rows, bucket
        )
    for i in range(start, stop):
        predictions, y = inputs.prequential_predictions[i - first_row, bucket], inputs.y[i]
        is_missing, baseline = np.isnan(predictions[0]), predictions[state.baseline_index]
        if bucket == 0 and len(out.baseline_prequential):
            out.baseline_prequential[i, 0] = np.nan if is_missing else baseline
        if is_missing:
            out.prequential[i, bucket] = np.nan
            continue
        deviation, error = _compute_row_deviation(predictions, baseline, weights, y), baseline - y
        weight = inputs.weight[i] * _compute_loss_weight(
            family, state, bucket, baseline, max(y, baseline + deviation)
        )
        gated_deviation = gate * deviation
        if use_warm_start:
            posterior_deviation = _compute_deviation(predictions, baseline, warm_start.posterior)
            gated_deviation += (1 - gate) * posterior_deviation
            add_losses(warm_start.pending_losses, predictions, y, weight)
        out.prequential[i, bucket] = baseline + gated_deviation
        gradient = weight * family.compute_error_gradient(error + deviation)
        curvature = 0.0 if family.predicts_quantile else _CURVATURE * weight
        for v in range(len(weights) // VECTOR_WIDTH):
            difference = deviation - (load_vector(predictions, v) - baseline)
            regret = (gradient - curvature * difference) * difference
            store(regrets, v, load_vector(regrets, v) + regret)
        net_deviation = deviation - common_deviation
        if common_deviation and abs(net_deviation) < _EPSILON * (abs(baseline) + abs(deviation)):
            net_deviation = 0.0  # or rounding error would count as an observation of the fold
        gain = weight * family.compute_error_gain(error - common_error, net_deviation)
        fold_gains[inputs.group[i] % fold_count if fold_count > 1 else 0] += gain
        state.pending_target_squares[bucket] += weight * y * y
        min_group = min(min_group, inputs.group[i])
        loss_sum += weight * error * error
        gain_sum += gain
        squared_deviations += weight * deviation * deviation
        squared_gated_deviations += weight * gated_deviation * gated_deviation
        weight_sum += weight
        row_count += inputs.frequency[i]
    state.pending_baseline_losses[bucket] += loss_sum
    if common_deviation != 0:
        gain = -weight_sum * common_deviation * (2 * common_error + common_deviation)
        fold_gains[min_group % fold_count] += gain
        gain_sum += gain
    if state.use_trust_region and weight_sum > 0:
        region, scale = state.trust_region[0], row_count / weight_sum  # 1 / mean importance
        # One factor for the whole timestamp keeps the prequential prediction linear in each row.
        factor = get_shrinkage_factor(scale * squared_gated_deviations, region.squared_radius)
        for i in range(start, stop if factor < 1 else start):
            baseline = inputs.prequential_predictions[i - first_row, bucket, state.baseline_index]
            out.prequential[i, bucket] = baseline + factor * (out.prequential[i, bucket] - baseline)
        if bucket == 0:
            update_trust_region(
                region, scale * loss_sum, scale * gain_sum, scale * squared_deviations, row_count
            )
    if use_warm_start:
        counters = warm_start.counters[0]
        if counters.remaining_rows > row_count and _awaits_event(family, state, bucket):
            counters.remaining_rows -= row_count
            return
        is_informative = _is_informative(state, bucket)
        update_posterior(warm_start, state.baseline_index, row_count, is_informative)


@inline_helper
def _awaits_event(family: Family, state: AggregatorState, bucket: int) -> bool:
    """Return whether an observation of counts has only zeros so far, and an ordinary gain.

    Predicting zero gains a little on each zero, and loses much on each event. As separate
    observations, the gains would look significant, and the losses would be clipped as outliers.
    """
    if family.is_bounded or family.min_mean != 0 or state.pending_target_squares[bucket] > 0:
        return False
    gate = view_regret_state(state.gate_state[bucket])
    squared_gain = sum_values(state.pending_gains[bucket]) ** 2 * gate.weight_sum[0]
    return bool(squared_gain <= _MAX_ZERO_RUN_GAIN**2 * gate.sum_squares[0])


@inline_helper
def _is_informative(state: AggregatorState, bucket: int) -> bool:
    """Return whether the pending baseline loss exceeds rounding error."""
    min_loss = _MIN_RELATIVE_LOSS * state.pending_target_squares[bucket]
    return bool(state.pending_baseline_losses[bucket] > min_loss)


@inline_helper
def _commit_observation(family: Family, state: AggregatorState, bucket: int) -> None:
    """Update the weights and the gate of `bucket` from its pending sums, and clear them."""
    if _awaits_event(family, state, bucket):
        return
    regret_state, gate_state = state.regret_state[bucket], state.gate_state[bucket]
    regrets, fold_gains = state.pending_regrets[bucket], state.pending_gains[bucket]
    if _is_informative(state, bucket):
        update_regrets(regret_state, regrets, FORGETTING_FACTOR)
        if not family.is_bounded:
            discount_outlier_history(regret_state)
            discount_outlier_history(gate_state)
        for fold in range(len(fold_gains)):
            # A gain of rounding error would set the scale at which later ones are clipped.
            if abs(fold_gains[fold]) > _MIN_RELATIVE_GAIN * state.pending_baseline_losses[bucket]:
                update_regrets(gate_state, fold_gains[fold : fold + 1], FORGETTING_FACTOR)
    _update_weights(state, bucket)
    state.pending_baseline_losses[bucket] = state.pending_target_squares[bucket] = 0.0
    for v in range(len(regrets) // VECTOR_WIDTH):
        store(regrets, v, 0.0)
    for fold in range(len(fold_gains)):
        fold_gains[fold] = 0.0
