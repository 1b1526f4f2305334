"""The random-effects filter for fixed hyperparameters, in O(active terms) per row.

A term is one level's intercept, or its slope on one feature. A block is a set of terms with a
common prior. A slot is the term of one block that a row activates, with the sign s.

For the regressors v = (1, base linear predictor, numeric features) and the working response z, an
intercept term holds a precision P and weighted sums of the partial residuals of (v, z). Its
estimates for those columns are a = sums / (P + penalty), so its static effect is a_z - a_v . beta
for any beta. A row's linear predictor is

    sum(s * a_z) + (v - sum(s * a_v)) . beta + sum(s * lanes . lane_coefficients)

Each lane is R / (Q + lane_penalty), for exponentially decayed sums of residuals R and weights Q.
The last two lanes of an intercept term instead recalibrate its prior. With the shrinkage
k = penalty / (P + penalty), they are k * static effect and k * prior standard deviation.

A timestamp updates one block at a time, with all its rows, so their order does not matter.
A nonlinear link is linearized at the joint posterior mode of the timestamp's effects.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.families.base import Family
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast,
    exp2,
    load_vector,
    store,
    sum_lanes,
)
from upweight.online.blocks import BlockRange
from upweight.online.snapshots import LIVE, SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes

BASE_COLUMN = 1  # of the regressors; the intercept is before it and the features are after it
DECAYED_LANE_COUNT = VECTOR_WIDTH - 2  # of an intercept term
# In `Parameters.slope_columns`: a block of intercepts, and the one term that all rows share.
INTERCEPT_BLOCK, COMMON_BLOCK = -1, -2
_MAX_SWEEP_COUNT = 16  # of Newton steps over the blocks; a quadratic family takes two
_MAX_NEWTON_STEP, _STEP_TOLERANCE = 1.0, 0.1  # in units of a nonlinear link
_MIN_COHORT_SCORE = 2.5  # a t-statistic

UNTRAINED_TERM, COMMON_TERM = 0, 1  # the first stands for an unseen level
TERM = np.dtype(
    [
        ("precision", float),
        ("max_penalty", float),  # if positive, that of the wider prior of the term's cohort
        ("last_step", float),  # the time of the lanes' sums, in sampling intervals
        ("update_index", np.int64),  # the latest timestamp at which it was active
        ("change_index", np.int64),  # its row of `Scratch.changes` at that timestamp
    ]
)
ROW = np.dtype(
    [
        ("prediction", float),  # the linear predictor
        ("mode", float),  # the same after the timestamp's update
        ("offset", float),  # sum(s * a_z), uncentered
        ("unit_weight", float),  # the weight of one of the rows that a frequency weight counts
        ("information", float),  # the working weight
        ("unit_information", float),  # the same for `unit_weight`
        ("variance", float),  # of the sum of the row's static effects, over the dispersion
        ("drift", float),  # the sum of its lanes' contributions
    ]
)
NEWTON = np.dtype([("gradient", float), ("information", float), ("step", float), ("total", float)])
CACHE_ENTRY = np.dtype(
    [
        ("term", np.int64),
        ("block", np.int64),
        ("version", np.int64),  # one plus the number of timestamps trained on
        ("static", float),
        ("drift", float),
        ("gain", float),  # 1 / (P + penalty)
    ]
)


class TermState(NamedTuple):
    terms: Records  # (terms,) of `TERM`
    sums: Floats  # (terms, regressors + 1), with the working response last
    lanes: Floats  # (terms, 2, lanes): R and Q
    # (1 + snapshots, terms, 2): the cumulative change of the static effect, and the latest drift
    history: Floats


class Parameters(NamedTuple):
    coefficients: Floats  # (regressors,): beta
    lane_coefficients: Floats  # (blocks, lanes), as are the next two
    lane_penalties: Floats
    decay_rates: Floats
    penalties: Floats  # (blocks,): the dispersion over the prior variance
    prior_scales: Floats  # (blocks,): the prior standard deviation
    slope_columns: Ints  # (blocks,): the regressor of a block of slopes
    slot_offsets: Ints  # (blocks + 1,): the first slot of each block
    signs: Floats  # (slots,)
    response_center: float  # subtracted from every linear predictor


class Rows(NamedTuple):
    """For queries, the first two are transposed, which is the layout that NumPy fills fastest."""

    regressors: Floats  # (rows, regressors), centered
    terms: Ints  # (rows, slots)
    predictors: Floats  # output (2, rows, lead buckets): static, and with drift
    base_weights: Floats  # output (rows,): the coefficient of the base predictor


class Inputs(NamedTuple):
    y: Floats  # (rows,), as are the next two
    weight: Floats
    frequency: Floats
    available_row_count: Ints  # (queries,)
    previous_step: float  # the latest time before the block
    update_count: int  # the timestamps before the block


class Scratch(NamedTuple):
    design: Floats  # output (block rows, regressors + blocks * lanes + 1): weighted, z last
    totals: Floats  # output: Pearson's numerator and denominator, and the weighted Hessian
    query_innovations: Floats  # (regressors,): v - sum(s * a_v)
    cache: Records  # of `CACHE_ENTRY`, direct-mapped by term; the size is a power of two
    rows: Records  # (timestamp rows,) of `ROW`
    residuals: Floats  # (timestamp rows, regressors + 1)
    slot_drift: Floats  # (timestamp rows, slots)
    slot_values: Floats  # (timestamp rows, slots): the sign times the slope's regressor
    # One row for each distinct intercept term of the timestamp:
    change_offsets: Ints  # (intercept blocks + 1,): the first row of each block
    changed_terms: Ints
    newton: Records  # of `NEWTON`
    changes: Floats  # (rows, regressors + 2): of the term's sums, then of its precision


@kernel
def filter_block(
    family: Family,
    state: TermState,
    ring: SnapshotRing,
    parameters: Parameters,
    rows: Rows,
    queries: Rows,
    inputs: Inputs,
    times: BatchTimes,
    block_range: BlockRange,
    scratch: Scratch,
) -> None:
    """Predict the queries and train on the timestamps of `block_range`, in time order."""
    first_time, stop_time, query, stop_query = block_range
    first_row, now = times.row_offsets[first_time], inputs.previous_step
    for t in range(first_time, stop_time + 1):
        start, version = times.row_offsets[t], inputs.update_count + t - first_time + 1
        while query < stop_query and inputs.available_row_count[query] <= start:
            _predict_query(state, parameters, queries, query, now, version, scratch)
            query += 1
        if t == stop_time:
            break
        stop = times.row_offsets[t + 1]
        terms, y, weight = rows.terms[start:stop], inputs.y[start:stop], inputs.weight[start:stop]
        weight_sum = frequency_sum = 0.0
        for i in range(start, stop):
            weight_sum += inputs.weight[i]
            frequency_sum += inputs.frequency[i]
        for i in range(start, stop):
            design, record = scratch.design[i - first_row], scratch.rows[i - start]
            _predict_row(state, parameters, rows, i, now, scratch, i - start, design)
            for k in range(len(parameters.coefficients)):
                scratch.residuals[i - start, k] = design[k]
            # A quadratic family's update must depend on the timestamp's second moments only.
            record.unit_weight = weight_sum / frequency_sum
            if not family.is_quadratic:
                record.unit_weight = inputs.weight[i] / inputs.frequency[i]
            _predict_delayed(state, ring, rows, times, t, i, scratch.slot_values[i - start])
        now = max(now, times.elapsed_steps[t])
        _register_terms(state, parameters, terms, version, scratch)
        intercept_block_count = len(scratch.change_offsets) - 1
        for sweep in range(
            0 if family.is_quadratic and intercept_block_count == 1 else _MAX_SWEEP_COUNT
        ):
            max_step = 0.0
            for block in range(intercept_block_count):
                step = _step_toward_mode(
                    family, state, parameters, terms, y, weight, block, scratch
                )
                max_step = max(max_step, step)
            if sweep == 1 if family.is_quadratic else max_step < _STEP_TOLERANCE:
                break
        for i in range(start, stop):
            record, design = scratch.rows[i - start], scratch.design[i - first_row]
            scratch.residuals[i - start, -1] = _linearize_row(
                family, inputs, i, record, design, scratch.totals
            )
        for block in range(intercept_block_count):
            _update_static_effects(family, state, parameters, terms, block, scratch)
        _update_lanes(state, parameters, terms, now, scratch)


@inline_helper
def _get_penalty(record: Record, block_penalty: float) -> float:
    """Return the penalty of an intercept term."""
    return min(record.max_penalty, block_penalty) if record.max_penalty else block_penalty


@inline_helper
def _get_precision(record: Record, block_penalty: float) -> float:
    """Return the posterior precision of an intercept term, P + penalty."""
    return float(record.precision + _get_penalty(record, block_penalty))


@inline_helper
def _compute_static_effect(
    state: TermState, parameters: Parameters, term: int, block: int
) -> float:
    """Return a_z - a_v . beta."""
    sums, total = state.sums[term], state.sums[term, -1]
    for k in range(len(parameters.coefficients)):
        total -= sums[k] * parameters.coefficients[k]
    return float(total / _get_precision(state.terms[term], parameters.penalties[block]))


@inline_helper
def _compute_correction(parameters: Parameters, block: int, effect: float) -> float:
    """Return the contribution of an intercept's last two lanes, over its shrinkage."""
    weights = parameters.lane_coefficients[block]
    return float(weights[-2] * effect + weights[-1] * parameters.prior_scales[block])


@inline_helper
def _compute_calibrated_effect(
    state: TermState, parameters: Parameters, term: int, block: int
) -> float:
    """Return the static effect plus the contributions of the two lanes that recalibrate it."""
    effect, penalty = (
        _compute_static_effect(state, parameters, term, block),
        _get_penalty(state.terms[term], parameters.penalties[block]),
    )
    correction = _compute_correction(parameters, block, effect)
    return float(effect + correction * penalty / (state.terms[term].precision + penalty))


@inline_helper
def _compute_decay_factors(parameters: Parameters, block: int, elapsed: float) -> Vector:
    if elapsed == 0:
        return broadcast(1.0)
    return exp2(load_vector(parameters.decay_rates, block) * -elapsed)


@inline_helper
def _compute_lanes(
    state: TermState, parameters: Parameters, term: int, block: int, factors: Vector
) -> Vector:
    """Return R / (Q + lane_penalty). An intercept's last two lanes have an infinite penalty."""
    residual_sum, weight_sum = load_vector(state.lanes[term], 0), load_vector(state.lanes[term], 1)
    penalties = load_vector(parameters.lane_penalties, block)
    return factors * residual_sum / (factors * weight_sum + penalties)


@kernel_helper
def _predict_row(
    state: TermState,
    parameters: Parameters,
    rows: Rows,
    row: int,
    now: float,
    scratch: Scratch,
    index: int,
    design: Floats,
) -> None:
    """Write the row's live predictors, its `design` but for z, and scratch `index`."""
    regressor_count = len(parameters.coefficients)
    for k in range(regressor_count):
        design[k] = rows.regressors[row, k]
    offset = variance = drift = calibration = 0.0
    for block in range(len(parameters.penalties)):  # intercepts precede slopes
        column, weights = parameters.slope_columns[block], parameters.lane_coefficients[block]
        lanes, shrunk_effect, shrinkage_sum = broadcast(0.0), 0.0, 0.0
        for slot in range(parameters.slot_offsets[block], parameters.slot_offsets[block + 1]):
            term, value, correction = rows.terms[row, slot], parameters.signs[slot], 0.0
            if column == INTERCEPT_BLOCK:
                penalty = _get_penalty(state.terms[term], parameters.penalties[block])
                gain = 1.0 / (state.terms[term].precision + penalty)
                for k in range(regressor_count):
                    design[k] -= value * gain * state.sums[term, k]
                offset += value * gain * state.sums[term, -1]
                variance += gain
                effect = _compute_static_effect(state, parameters, term, block)
                shrinkage = value * penalty * gain
                shrunk_effect += shrinkage * effect
                shrinkage_sum += shrinkage
                correction = shrinkage * _compute_correction(parameters, block, effect)
                calibration += correction
            elif column != COMMON_BLOCK:
                value *= design[column]
            factors = _compute_decay_factors(parameters, block, now - state.terms[term].last_step)
            term_lanes = value * _compute_lanes(state, parameters, term, block, factors)
            term_drift = sum_lanes(term_lanes * load_vector(weights, 0))
            scratch.slot_drift[index, slot] = term_drift + correction
            scratch.slot_values[index, slot] = value
            lanes, drift = lanes + term_lanes, drift + term_drift
        out = design[
            regressor_count + block * VECTOR_WIDTH : regressor_count + (block + 1) * VECTOR_WIDTH
        ]
        store(out, 0, lanes)
        if column == INTERCEPT_BLOCK:
            out[-2], out[-1] = shrunk_effect, shrinkage_sum * parameters.prior_scales[block]
    static = parameters.response_center + offset + calibration
    for k in range(regressor_count):
        static += design[k] * parameters.coefficients[k]
    record = scratch.rows[index]
    record.prediction = record.mode = static + drift
    record.offset = parameters.response_center + offset
    record.variance, record.drift = variance, drift + calibration
    rows.predictors[0, row, 0], rows.predictors[1, row, 0] = static, static + drift
    rows.base_weights[row] = parameters.coefficients[BASE_COLUMN]


@inline_helper
def _predict_query(
    state: TermState,
    parameters: Parameters,
    queries: Rows,
    query: int,
    now: float,
    version: int,
    scratch: Scratch,
) -> None:
    """Write the predictors of `_predict_row`, without the design that only training needs."""
    innovations = scratch.query_innovations
    static, drift = parameters.response_center, 0.0
    for k in range(len(innovations)):
        innovations[k] = queries.regressors[k, query]
        static += innovations[k] * parameters.coefficients[k]
    for block in range(len(parameters.penalties)):
        column = parameters.slope_columns[block]
        for slot in range(parameters.slot_offsets[block], parameters.slot_offsets[block + 1]):
            term, value = queries.terms[slot, query], parameters.signs[slot]
            entry = scratch.cache[term & (len(scratch.cache) - 1)]
            # The untrained term belongs to every block.
            if entry.term != term or entry.block != block or entry.version != version:
                entry.term, entry.block, entry.version = term, block, version
                factors = _compute_decay_factors(
                    parameters, block, now - state.terms[term].last_step
                )
                lanes = _compute_lanes(state, parameters, term, block, factors)
                entry.drift = sum_lanes(lanes * load_vector(parameters.lane_coefficients, block))
                if column == INTERCEPT_BLOCK:
                    entry.static = _compute_calibrated_effect(state, parameters, term, block)
                    entry.gain = 1.0 / _get_precision(
                        state.terms[term], parameters.penalties[block]
                    )
            if column == INTERCEPT_BLOCK:
                static += value * entry.static
                for k in range(len(innovations)):
                    innovations[k] -= value * entry.gain * state.sums[term, k]
            elif column != COMMON_BLOCK:
                value *= innovations[column]
            drift += value * entry.drift
    queries.predictors[0, query, 0], queries.predictors[1, query, 0] = static, static + drift
    queries.base_weights[query] = parameters.coefficients[BASE_COLUMN]


@kernel_helper
def _predict_delayed(
    state: TermState,
    ring: SnapshotRing,
    rows: Rows,
    times: BatchTimes,
    time_index: int,
    row: int,
    slot_values: Floats,
) -> None:
    """Write the row's predictors at each delayed lead bucket, by undoing the later changes."""
    live_static = rows.predictors[0, row, 0]
    for bucket in range(times.is_undelayed, rows.predictors.shape[2]):
        static, drift = live_static, 0.0
        for slot in range(len(slot_values)):
            term = rows.terms[row, slot]
            version = select_snapshot(ring, term, times, time_index, bucket)
            change = state.history[LIVE, term, 0] - state.history[version, term, 0]
            static -= slot_values[slot] * change
            drift += slot_values[slot] * state.history[version, term, 1]
        rows.predictors[0, row, bucket], rows.predictors[1, row, bucket] = static, static + drift


@kernel_helper
def _register_terms(
    state: TermState, parameters: Parameters, terms: Ints, update_index: int, scratch: Scratch
) -> None:
    """Give each distinct intercept term of a timestamp a row of `scratch.changes`, by block."""
    count = 0
    for block in range(len(scratch.change_offsets) - 1):
        for i in range(len(terms)):
            for slot in range(parameters.slot_offsets[block], parameters.slot_offsets[block + 1]):
                record = state.terms[terms[i, slot]]
                if record.update_index != update_index:
                    record.update_index, record.change_index = update_index, count
                    scratch.changed_terms[count], scratch.newton[count].total = terms[i, slot], 0.0
                    count += 1
        scratch.change_offsets[block + 1] = count


@kernel_helper
def _step_toward_mode(
    family: Family,
    state: TermState,
    parameters: Parameters,
    terms: Ints,
    y: Floats,
    weight: Floats,
    block: int,
    scratch: Scratch,
) -> float:
    """Move the rows' modes by a Newton step of one block's effects. Return the largest step."""
    first_slot, stop_slot = parameters.slot_offsets[block], parameters.slot_offsets[block + 1]
    first_change, stop_change = scratch.change_offsets[block], scratch.change_offsets[block + 1]
    penalty, max_step = parameters.penalties[block], 0.0
    for index in range(first_change, stop_change):
        newton, record = scratch.newton[index], state.terms[scratch.changed_terms[index]]
        newton.gradient = _get_precision(record, penalty) * newton.total
        newton.information = 0.0
    for i in range(len(terms)):
        mean = family.apply_inverse_link(scratch.rows[i].mode)
        gradient, hessian = family.compute_gradient_hessian(y[i], mean)
        for slot in range(first_slot, stop_slot):
            newton = scratch.newton[state.terms[terms[i, slot]].change_index]
            newton.gradient += weight[i] * gradient * parameters.signs[slot]
            newton.information += weight[i] * hessian
    for index in range(first_change, stop_change):
        newton, record = scratch.newton[index], state.terms[scratch.changed_terms[index]]
        # Both participants of a matchup move at once, so each takes half a step.
        hessian = _get_precision(record, penalty) + newton.information * (stop_slot - first_slot)
        step = -newton.gradient / hessian
        if not family.is_quadratic:
            step = min(max(step, -_MAX_NEWTON_STEP), _MAX_NEWTON_STEP)
        newton.step, newton.total, max_step = step, newton.total + step, max(max_step, abs(step))
    for i in range(len(terms)):
        for slot in range(first_slot, stop_slot):
            step = scratch.newton[state.terms[terms[i, slot]].change_index].step
            scratch.rows[i].mode += parameters.signs[slot] * step
    return max_step


@kernel_helper
def _linearize_row(
    family: Family, inputs: Inputs, row: int, record: Record, design: Floats, totals: Floats
) -> float:
    """Linearize a row at its mode, and return its working response less the static effects.

    `design` becomes a row of generalized least squares. It is linearized at the prediction
    instead, so that the regression calibrates the mean.
    """
    y, weight, mode, prediction = inputs.y[row], inputs.weight[row], record.mode, record.prediction
    gradient, hessian = family.compute_gradient_hessian(y, family.apply_inverse_link(mode))
    innovation = hessian * (mode - prediction) - gradient
    discount = 1.0 / (1.0 + record.unit_weight * hessian * record.variance)
    totals[0] += weight * discount * innovation * innovation / (1.0 + hessian)
    totals[1] += inputs.frequency[row] * hessian / (1.0 + hessian)
    if not family.is_quadratic:  # the working residual is at most 2 plus 4 standard deviations
        hessian = max(hessian, 1e-150)
        hessian = max(hessian, abs(gradient) / (2.0 + 4.0 / np.sqrt(hessian)))
    record.information, record.unit_information = weight * hessian, record.unit_weight * hessian
    totals[2] += record.information
    response = mode - gradient / hessian - record.offset
    if not family.is_quadratic:
        mean = family.apply_inverse_link(prediction)
        gradient, hessian = family.compute_gradient_hessian(y, mean)
        discount = min(discount, 1.0 / (1.0 + record.unit_weight * hessian * record.variance))
        hessian = family.limit_hessian(gradient, hessian, prediction)
        design[-1] = prediction - gradient / hessian - record.offset
    else:
        design[-1] = response
    scale = np.sqrt(weight * discount * hessian)
    for k in range(len(design)):
        design[k] *= scale
    return float(response)


@inline_helper
def _compute_cavity(
    state: TermState, parameters: Parameters, terms: Ints, block: int, row: Record, scratch: Scratch
) -> tuple[float, float]:
    """Return how the timestamp's other rows will change a row's effects in the later blocks.

    The result is the change of their sum's mean, and that of its variance.
    """
    mean = variance = 0.0
    for later in range(block + 1, len(scratch.change_offsets) - 1):
        first_slot, stop_slot = parameters.slot_offsets[later], parameters.slot_offsets[later + 1]
        for slot in range(first_slot, stop_slot):
            record = state.terms[terms[slot]]
            newton = scratch.newton[record.change_index]
            precision = _get_precision(record, parameters.penalties[later])
            other_information = max(newton.information - row.unit_information, 0.0)
            fraction = other_information / (other_information + row.unit_information)
            mean += parameters.signs[slot] * newton.total * fraction
            variance += 1.0 / (precision + other_information) - 1.0 / precision
    return mean, variance


@kernel_helper
def _estimate_cohort_penalty(
    family: Family, state: TermState, parameters: Parameters, block: int, scratch: Scratch
) -> float:
    """Return the penalty of a timestamp's new levels, or 0 unless their prior is too narrow.

    A level's residual sum r and precision P have E[r ** 2] / dispersion = P + P ** 2 / penalty.
    Under a nonlinear link that needs a mean P above the dispersion: one expected event per level.
    """
    penalty = parameters.penalties[block]
    dispersion = penalty * parameters.prior_scales[block] ** 2
    excess_sum = excess_squares = precision_squares = spare_precision = 0.0
    for index in range(scratch.change_offsets[block], scratch.change_offsets[block + 1]):
        if dispersion and not state.terms[scratch.changed_terms[index]].precision:
            change = scratch.changes[index]
            residual, precision = change[-2], change[-1]
            for k in range(len(parameters.coefficients)):
                residual -= change[k] * parameters.coefficients[k]
            excess = residual * residual / dispersion - precision * (1 + precision / penalty)
            excess_sum, excess_squares = excess_sum + excess, excess_squares + excess * excess
            precision_squares += precision * precision
            spare_precision += precision - dispersion
    is_informative = family.is_quadratic or spare_precision > 0
    if not (is_informative and excess_sum > _MIN_COHORT_SCORE * np.sqrt(excess_squares)):
        return 0.0
    return float(1 / (1 / penalty + excess_sum / precision_squares))


@kernel_helper
def _update_static_effects(
    family: Family,
    state: TermState,
    parameters: Parameters,
    terms: Ints,
    block: int,
    scratch: Scratch,
) -> None:
    """Add one timestamp's partial residuals to a block's sums, and update the residuals."""
    first_slot, stop_slot = parameters.slot_offsets[block], parameters.slot_offsets[block + 1]
    first_change, stop_change = scratch.change_offsets[block], scratch.change_offsets[block + 1]
    penalty, column_count = parameters.penalties[block], state.sums.shape[1]
    changes = scratch.changes
    for index in range(first_change, stop_change):
        for k in range(column_count + 1):
            changes[index, k] = 0.0
    # Each row's contribution depends only on the estimates from before the timestamp.
    for i in range(len(terms)):
        row = scratch.rows[i]
        later_mean, later_variance = _compute_cavity(
            state, parameters, terms[i], block, row, scratch
        )
        for slot in range(first_slot, stop_slot):
            term, sign = terms[i, slot], parameters.signs[slot]
            record = state.terms[term]
            change, gain = changes[record.change_index], 1.0 / _get_precision(record, penalty)
            other_variance = max(row.variance + later_variance - gain, 0.0)
            weight = row.information / (1.0 + row.unit_information * other_variance)
            for k in range(column_count):
                change[k] += weight * (sign * scratch.residuals[i, k] + gain * state.sums[term, k])
            change[-2] -= weight * sign * (later_mean + row.drift - scratch.slot_drift[i, slot])
            change[-1] += weight
    cohort_penalty = _estimate_cohort_penalty(family, state, parameters, block, scratch)
    # Apply the changes of the sums, and replace them by those of the estimates and the variance.
    for index in range(first_change, stop_change):
        term, change = scratch.changed_terms[index], changes[index]
        record = state.terms[term]
        old_effect = _compute_calibrated_effect(state, parameters, term, block)
        old_gain = 1.0 / _get_precision(record, penalty)
        if not record.precision:
            record.max_penalty = cohort_penalty
        record.precision += change[-1]
        gain = 1.0 / _get_precision(record, penalty)
        for k in range(column_count):
            old_sum = state.sums[term, k]
            state.sums[term, k] = old_sum + change[k]
            change[k] = gain * state.sums[term, k] - old_gain * old_sum
        change[-1] = gain - old_gain
        new_effect = _compute_calibrated_effect(state, parameters, term, block)
        state.history[LIVE, term, 0] += new_effect - old_effect
    for i in range(len(terms)):
        for slot in range(first_slot, stop_slot):
            change = changes[state.terms[terms[i, slot]].change_index]
            for k in range(column_count):
                scratch.residuals[i, k] -= parameters.signs[slot] * change[k]
            scratch.rows[i].variance += change[-1]


@kernel_helper
def _update_lanes(
    state: TermState, parameters: Parameters, terms: Ints, now: float, scratch: Scratch
) -> None:
    """Add to each active term's lanes what the static effects and the other terms leave."""
    for i in range(len(terms)):
        information = scratch.rows[i].information
        residual = scratch.residuals[i, -1] - scratch.rows[i].drift
        for k in range(len(parameters.coefficients)):
            residual -= scratch.residuals[i, k] * parameters.coefficients[k]
        for block in range(len(parameters.penalties)):
            for slot in range(parameters.slot_offsets[block], parameters.slot_offsets[block + 1]):
                term, value = terms[i, slot], scratch.slot_values[i, slot]
                if term == UNTRAINED_TERM:
                    continue
                sums, record = state.lanes[term], state.terms[term]
                factors = _compute_decay_factors(parameters, block, now - record.last_step)
                record.last_step = now
                partial_residual = information * value * (residual + scratch.slot_drift[i, slot])
                store(sums, 0, factors * load_vector(sums, 0) + partial_residual)
                store(sums, 1, factors * load_vector(sums, 1) + information * value * value)
                lanes = _compute_lanes(state, parameters, term, block, broadcast(1.0))
                weights = load_vector(parameters.lane_coefficients, block)
                state.history[LIVE, term, 1] = sum_lanes(lanes * weights)
