"""The kernels of an `ErrorDistribution`: each case's scale, and what its error teaches.

    reference = the series' typical change * its past ratio of absolute error to that change
    scale = reference * exp(coefficients . features)

The coefficients are shared by the panel, and are fitted to absolute walk-forward errors. A feature
compares two positive numbers as 2 (a - b) / (a + b), a bounded approximation of log(a / b).
"""

from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.forecast.cases import Cases, CaseSampler
from upweight.forecast.design import AGE, BASE, ERROR_SCALE, SCALE, STALENESS
from upweight.forecast.gram import TILE_SIZE, GramScratch, add_outer_products
from upweight.forecast.histograms import find_bin
from upweight.forecast.state_access import (
    assume_nonnegative,
    find_ring_index,
    prefetch_upcoming_series,
    store_origin_state,
)
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    absolute,
    broadcast,
    load_vector,
    prefetch,
    select_greater,
    store,
)

# In the order of `_evaluate_scales`'s features.
PRIOR_COEFFICIENTS = np.array([0.0, 0.0, 0.0, 0.3, 0.1, 0.6, 0.3, 0.0, 0.3, 0.0, 0.0])
FEATURE_COUNT = len(PRIOR_COEFFICIENTS)
PADDED_COUNT = 2 * VECTOR_WIDTH  # the features, the target and zeros
CLASS_COUNT = 3  # by scale / forecast, since errors are skewed near zero
_MAX_RATIO = 5.0  # of an absolute error to its scale, when a scale learns from it
# A series' statistics. A pair of RATIO and _ERROR follows for each lead bucket.
_SURPRISE, _LEVEL, RATIO, _ERROR = range(4)
# Each input of a `CaseBuffer` has `TILE_SIZE` slots. `_KNOWN_*` are statistics at the origin.
_VALUE, _BASE, _SCALE, _ERROR_SCALE, _LEAD, _IS_NONNEGATIVE, _REFERENCE, _SHRUNK_RATIO = range(8)
_CONFIDENCE, _KNOWN_ERROR, _KNOWN_SURPRISE, _KNOWN_LEVEL = range(8, 12)
_PROFILE_SUM, _PROFILE_WEIGHT, _RESIDUAL, _WEIGHT, _INPUT_COUNT = range(12, 17)
# The outputs of a `CaseBuffer` that follow the features.
_LOG_FACTOR, _PREDICTED_SCALE, _OUTPUT_COUNT = range(FEATURE_COUNT, FEATURE_COUNT + 3)
_PREFETCH_DISTANCE = 24  # cases


class PointForecasts(NamedTuple):
    """Typical values for a set of cases, and what their uncertainty depends on."""

    cases: Cases
    design: Floats
    values: Floats  # (case,)
    is_nonnegative: Bools  # (row,)


class ErrorArrays(NamedTuple):
    """The array fields of an `ErrorDistribution`, as a kernel argument."""

    buckets: Ints
    last_steps: Ints
    statistics: Floats
    origin_statistics: Floats
    counts: Floats
    profiles: Floats
    panel_ratios: Floats
    coefficients: Floats
    moments: Floats
    histograms: Floats


class CaseBuffer(NamedTuple):
    """Cases that are queued by lead bucket, so that a SIMD lane evaluates the scale of each."""

    counts: Ints  # (bucket,)
    cases: Ints  # (bucket, slot)
    inputs: Floats  # (bucket, input * slot)
    outputs: Floats  # (output * slot,), of the bucket that was evaluated last

    @classmethod
    def allocate(cls, bucket_count: int) -> Self:
        return cls(
            np.zeros(bucket_count, np.int64),
            np.empty((bucket_count, TILE_SIZE), np.int64),
            np.ones((bucket_count, _INPUT_COUNT * TILE_SIZE)),
            np.empty(_OUTPUT_COUNT * TILE_SIZE),
        )


@inline_helper
def _compare(first: Vector, second: Vector) -> Vector:
    return 2 * (first - second) / (first + second)


@inline_helper
def _compute_reference(
    arrays: ErrorArrays, x: Floats, lead: int, bucket: int, i: int, statistics: Floats
) -> tuple[float, float, float]:
    """Return a case's typical change, its ratio, and the series' weight in that ratio."""
    change = x[ERROR_SCALE]
    if x[STALENESS] > 0:
        change *= np.sqrt(1 + x[STALENESS] / (lead + 1))
    count = arrays.counts[i, bucket] if statistics[_ERROR + 2 * bucket] > 0 else 0.0
    confidence, prior = count / (count + 2.5 + 1.5 * (1 << bucket)), arrays.panel_ratios[bucket]
    return change, prior + confidence * (statistics[RATIO + 2 * bucket] - prior), confidence


@inline_helper
def _queue_case(
    buffer: CaseBuffer,
    bucket: int,
    points: PointForecasts,
    case: int,
    terms: tuple[float, float, float],
    statistics: Floats,
    profile: Floats,
) -> int:
    """Append a case to its bucket, and return its slot. `terms` are its reference's."""
    slot = assume_nonnegative(buffer.counts[bucket])
    x = points.design[case]
    inputs = buffer.inputs[bucket]
    buffer.counts[bucket], buffer.cases[bucket, slot] = slot + 1, case
    (change, ratio, confidence), row = terms, assume_nonnegative(points.cases.rows[case])
    for index, value in enumerate(
        (
            points.values[case],
            x[BASE],
            x[SCALE],
            x[ERROR_SCALE],
            points.cases.leads[case] + 1.0,
            1.0 * points.is_nonnegative[row],
            change * ratio,
            ratio,
            confidence,
            statistics[_ERROR + 2 * bucket],
            statistics[_SURPRISE],
            statistics[_LEVEL],
            profile[0],
            profile[1],
        )
    ):
        inputs[index * TILE_SIZE + slot] = value
    return slot


@kernel_helper
def _evaluate_scales(arrays: ErrorArrays, buffer: CaseBuffer, bucket: int, first_slot: int) -> None:
    """Write the outputs of a bucket's slots, from the vector that holds `first_slot` on."""
    inputs, out, stride = buffer.inputs[bucket], buffer.outputs, TILE_SIZE // VECTOR_WIDTH
    stop = (buffer.counts[bucket] + VECTOR_WIDTH - 1) // VECTOR_WIDTH
    for k in range(first_slot // VECTOR_WIDTH, stop):
        value, level = _load_slots(inputs, _VALUE, k), _load_slots(inputs, _KNOWN_LEVEL, k)
        reference, ratio = _load_slots(inputs, _REFERENCE, k), _load_slots(inputs, _SHRUNK_RATIO, k)
        error_scale = _load_slots(inputs, _ERROR_SCALE, k)
        confidence = _load_slots(inputs, _CONFIDENCE, k)
        has_level = select_greater(level, 0.0, _load_slots(inputs, _IS_NONNEGATIVE, k), 0.0)
        correction = absolute(value - _load_slots(inputs, _BASE, k))
        deviation = select_greater(confidence, 0.0, value - level, 0.0)
        deviation = 2 * deviation / (absolute(deviation) + 6 * reference)
        profile_sum = _load_slots(inputs, _PROFILE_SUM, k)
        features = (
            broadcast(1.0),
            _compare(ratio, arrays.panel_ratios[bucket]),
            _compare(_load_slots(inputs, _SCALE, k), error_scale),
            confidence * _compare(_load_slots(inputs, _KNOWN_ERROR, k), ratio * error_scale),
            _compare(1 + _load_slots(inputs, _KNOWN_SURPRISE, k), 1.0),
            _compare(profile_sum + 1, _load_slots(inputs, _PROFILE_WEIGHT, k) + 1),
            has_level * _compare(absolute(value) + reference, has_level * level + reference),
            _compare(0.7 * reference + correction, reference),
            _compare(_load_slots(inputs, _LEAD, k), 1.5 * (1 << bucket) - 0.5),
            deviation,
            absolute(deviation) - 0.5,
        )
        log_factor = broadcast(0.0)
        for j in range(FEATURE_COUNT):
            log_factor = log_factor + arrays.coefficients[bucket, j] * features[j]
            store(out, j * stride + k, features[j])
        store(out, _LOG_FACTOR * stride + k, log_factor)
        store(out, _PREDICTED_SCALE * stride + k, reference * np.exp(log_factor))


@inline_helper
def _load_slots(inputs: Floats, index: int, vector_index: int) -> Vector:
    return load_vector(inputs, index * (TILE_SIZE // VECTOR_WIDTH) + vector_index)


@inline_helper
def _find_class(is_nonnegative: bool, value: float, scale: float) -> int:
    return (int(scale > 0.1 * value) + int(scale > 0.35 * value)) * is_nonnegative


@kernel_helper
def _flush_scales(arrays: ErrorArrays, buffer: CaseBuffer, bucket: int, scales: Floats) -> int:
    """Evaluate and empty a bucket, and return its case count. Empty `scales` are not written."""
    _evaluate_scales(arrays, buffer, bucket, 0)
    count, buffer.counts[bucket] = buffer.counts[bucket], 0
    for slot in range(count if len(scales) else 0):
        scales[buffer.cases[bucket, slot]] = buffer.outputs[_PREDICTED_SCALE * TILE_SIZE + slot]
    return int(count)


@kernel
def compute_scales(
    arrays: ErrorArrays,
    series: Ints,
    origin: int,
    points: PointForecasts,
    buffer: CaseBuffer,
    scales: Floats,
    strata: Ints,
) -> None:
    """Write each case's scale and histogram index. A lone value has its magnitude as its scale."""
    design, cases = points.design, points.cases
    for case in range(len(scales)):
        i, lead = series[cases.rows[case]], cases.leads[case]
        if design[case, ERROR_SCALE] > 0:
            profile = arrays.profiles[
                i, find_ring_index(origin + lead + 1, arrays.profiles.shape[1])
            ]
            known, bucket = arrays.statistics[i], arrays.buckets[lead]
            terms = _compute_reference(arrays, design[case], lead, bucket, i, known)
            if _queue_case(buffer, bucket, points, case, terms, known, profile) == TILE_SIZE - 1:
                _flush_scales(arrays, buffer, bucket, scales)
        elif design[case, AGE] - design[case, STALENESS] == 1:
            scales[case] = abs(points.values[case]) * np.sqrt(lead + 1)
    for bucket in range(len(buffer.counts)):
        _flush_scales(arrays, buffer, bucket, scales)
    for case, scale in enumerate(scales):
        stratum = _find_class(points.is_nonnegative[cases.rows[case]], points.values[case], scale)
        strata[case] = arrays.buckets[cases.leads[case]] * CLASS_COUNT + stratum


@kernel_helper
def _learn_bucket(
    arrays: ErrorArrays, buffer: CaseBuffer, bucket: int, scratch: GramScratch, scales: Floats
) -> None:
    """Flush a bucket, and add its weighted cases to the histograms and to the regression.

    The regression's target is one Fisher scoring step: log factor + |error| / scale - 1.
    """
    count = _flush_scales(arrays, buffer, bucket, scales)
    inputs = buffer.inputs[bucket]
    outputs = buffer.outputs
    for slot in range(count):
        scale = outputs[_PREDICTED_SCALE * TILE_SIZE + slot]
        weight = inputs[_WEIGHT * TILE_SIZE + slot]
        error, row = inputs[_RESIDUAL * TILE_SIZE + slot] / scale, scratch.tile[slot]
        stratum = _find_class(
            inputs[_IS_NONNEGATIVE * TILE_SIZE + slot] > 0, inputs[_VALUE * TILE_SIZE + slot], scale
        )
        arrays.histograms[bucket, stratum, find_bin(error)] += weight
        root_weight = np.sqrt(weight)
        for j in range(FEATURE_COUNT):
            row[j] = root_weight * outputs[j * TILE_SIZE + slot]
        target = outputs[_LOG_FACTOR * TILE_SIZE + slot] + min(abs(error), _MAX_RATIO) - 1
        row[FEATURE_COUNT] = root_weight * target
    add_outer_products(scratch, count, FEATURE_COUNT + 1, True)
    for j in range(FEATURE_COUNT):
        for k in range(FEATURE_COUNT + 1):
            arrays.moments[bucket, j * PADDED_COUNT + k] += scratch.gram[max(j, k), min(j, k)]


@kernel
def learn_errors(
    arrays: ErrorArrays,
    sampler: CaseSampler,
    series: Ints,
    steps: Ints,
    y: Floats,
    points: PointForecasts,
    sparse: Floats,
    buffer: CaseBuffer,
    scratch: GramScratch,
    scales: Floats,
) -> None:
    """Write (case,) scales, and add each error to its series' statistics and to the panel's."""
    cases, design, period = points.cases, points.design, arrays.profiles.shape[1]
    predicted_scales = scales if sampler.pooled_fraction == 1 else scales[:0]
    for row in range(len(series)):
        prefetch_upcoming_series(
            series, row, arrays.origin_statistics, arrays.statistics, arrays.profiles
        )
        i, step = assume_nonnegative(series[row]), steps[row]
        statistics, ring = arrays.statistics[i], arrays.origin_statistics[i]
        profile = arrays.profiles[i, find_ring_index(step, period)]
        newest = store_origin_state(ring, statistics, arrays.last_steps[i], step)
        arrays.last_steps[i] = step
        ratio_sum = weight_sum = value = 0.0
        is_pooled = cases.is_pooled[row]
        for case in range(assume_nonnegative(cases.row_offsets[row]), cases.row_offsets[row + 1]):
            prefetch(design, (case + _PREFETCH_DISTANCE) * design.shape[1] + ERROR_SCALE)
            prefetch(design, (case + _PREFETCH_DISTANCE) * design.shape[1] + AGE)
            x, lead = design[case], assume_nonnegative(cases.leads[case])
            if x[ERROR_SCALE] == 0 or x[AGE] < 3:
                continue
            value, bucket = points.values[case], assume_nonnegative(arrays.buckets[lead])
            weight, known = sampler.bucket_weights[int(is_pooled), lead], ring[newest - lead]
            terms = _compute_reference(arrays, x, lead, bucket, i, known)
            scales[case] = reference = terms[0] * terms[1]
            error, limit = abs(y[row] - value), _MAX_RATIO * reference
            if is_pooled:
                slot = _queue_case(buffer, bucket, points, case, terms, known, profile)
                is_learned = np.isnan(sparse[0, case]) and x[AGE] > period
                buffer.inputs[bucket, _RESIDUAL * TILE_SIZE + slot] = y[row] - value
                buffer.inputs[bucket, _WEIGHT * TILE_SIZE + slot] = weight * is_learned
                if error > limit:  # only then does the series' update need the scale
                    _evaluate_scales(arrays, buffer, bucket, slot)
                    limit = max(
                        limit, _MAX_RATIO * buffer.outputs[_PREDICTED_SCALE * TILE_SIZE + slot]
                    )
                if slot == TILE_SIZE - 1:
                    _learn_bucket(arrays, buffer, bucket, scratch, predicted_scales)
            error = min(error, limit)
            count = arrays.counts[i, bucket] = arrays.counts[i, bucket] + weight
            rate = weight / min(count, 40 + (4 << bucket))
            ratio_index, error_index = RATIO + 2 * bucket, _ERROR + 2 * bucket
            statistics[ratio_index] += rate * (error / terms[0] - statistics[ratio_index])
            statistics[error_index] += rate * (error - statistics[error_index])
            if error > 0:
                ratio_sum += weight * min(error / statistics[error_index], _MAX_RATIO)
            weight_sum += weight
        if weight_sum > 0:
            ratio = ratio_sum / weight_sum
            statistics[_SURPRISE] += 0.15 * (ratio - 1 - statistics[_SURPRISE])
            level_rate = 1 / min(arrays.counts[i, 0] + 1, max(40, 4 * period))
            level_rate = level_rate if statistics[_LEVEL] else 1.0
            statistics[_LEVEL] += level_rate * (value - statistics[_LEVEL])
            if period > 1:
                profile[0] = 0.97 * profile[0] + 0.2 * ratio
                profile[1] = 0.97 * profile[1] + 0.2
    for bucket in range(len(buffer.counts)):
        _learn_bucket(arrays, buffer, bucket, scratch, predicted_scales)
    for case in range(len(scales)):
        if not np.isnan(sparse[0, case]):
            points.values[case], scales[case] = sparse[0, case], sparse[1, case]
