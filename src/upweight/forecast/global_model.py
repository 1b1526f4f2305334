"""One regression per lead and target transform, shared by all series.

Each is solved at eight half-lives and penalties, which MLpol combines. Coefficients change only
between blocks of steps. The latest snapshots are kept, so that every walk-forward forecast uses
coefficients that were available at its origin.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.mlpol import (
    FORGETTING_FACTOR,
    compute_weights,
    create_regret_state,
    update_regrets,
    view_regret_state,
)
from upweight.forecast.cases import FIRST_STRIDED_LEAD, Cases, CaseSampler
from upweight.forecast.design import AGE, BASE, FIRST_FEATURE_COLUMN, SCALE, STALENESS
from upweight.forecast.gram import TILE_SIZE, add_outer_products
from upweight.forecast.grouping import KeyGroups
from upweight.forecast.regression_stack import Accumulators, RegressionStack, merge_samples
from upweight.forecast.state_access import assume_nonnegative
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    absolute,
    allocate_vectors,
    broadcast,
    broadcast_last_lane,
    exp2,
    load,
    load_vector,
    prefetch,
    select_greater,
    store,
    sum_lanes,
)

RAW, LOG = TRANSFORMS = range(2)
# Each lane's half-life in cycles, and its ridge. The first lane leaves BASE unchanged.
_HALF_LIVES = np.array([np.inf, 3, 8, 24, 72, np.inf, np.inf, np.inf])
_RIDGES = np.array([1e12, 8, 8, 8, 8, 150, 2, 20])
_RIDGE_LEAD_EXPONENT = 0.7
_LOG2_E = float(np.log2(np.e))
_SNAPSHOT_COUNT = 18  # a block is at least a sixteenth of the horizon
_UNIFORM_WEIGHT = 0.2  # mixed into the lanes' weights
_HUBER_THRESHOLD = 0.8  # in scales
_MAX_DEVIATION = 3.0  # in scales, of an expert from the combination, when computing its regret
_PREFETCH_DISTANCE = 12  # cases


class _Snapshots(NamedTuple):
    """The fields of a `GlobalModel` that a walk-forward forecast reads, as a kernel argument."""

    coefficients: Floats
    mixed_coefficients: Floats
    log_weights: Floats
    snapshot_steps: Ints
    newest_snapshot: int
    min_age: int


class _Samples(NamedTuple):
    """The cases that the regressions learn from, in order. The arrays have room for every case."""

    cases: Ints
    leads: Ints
    terms: Floats  # (sample, target or its prediction or snapshot)
    is_sampled: Bools  # (case,)


@stored
@dataclass
class GlobalModel:
    """The regressions that correct each series' base forecast, and the weights that mix them."""

    regressions: RegressionStack  # by lead, then transform
    coefficients: Floats  # (snapshot, lead, transform, slopes + intercept, lane)
    lane_weights: Floats  # (snapshot, lead, transform, lane)
    mixed_coefficients: Floats  # `coefficients`, averaged over the lanes by `lane_weights`
    log_weights: Floats  # (snapshot, lead): the weight of the log transform's forecast
    snapshot_steps: Ints  # the first step that each snapshot was not trained on
    newest_snapshot: int
    lane_regrets: Floats  # (lead, transform, lane), summed since the newest snapshot
    transform_regrets: Floats  # (lead, transform), likewise
    lane_regret_state: Floats
    transform_regret_state: Floats
    prior_log_weight: float
    min_age: int  # younger series are not trained on

    @classmethod
    def create_empty(
        cls, horizon: int, feature_count: int, period: int, prior_log_weight: float
    ) -> Self:
        lane_weights = allocate_vectors(_SNAPSHOT_COUNT, horizon, 2)
        lane_weights[:] = 1 / VECTOR_WIDTH
        return cls(
            regressions=RegressionStack.create_empty(2 * horizon, feature_count),
            coefficients=allocate_vectors(_SNAPSHOT_COUNT, horizon, 2, feature_count + 1),
            lane_weights=lane_weights,
            mixed_coefficients=np.zeros((_SNAPSHOT_COUNT, horizon, 2, feature_count + 1)),
            log_weights=np.full((_SNAPSHOT_COUNT, horizon), prior_log_weight),
            snapshot_steps=np.zeros(_SNAPSHOT_COUNT, dtype=np.int64),
            newest_snapshot=0,
            lane_regrets=allocate_vectors(horizon, 2),
            transform_regrets=np.zeros((horizon, 2)),
            lane_regret_state=create_regret_state(horizon, 2, VECTOR_WIDTH),
            transform_regret_state=create_regret_state(horizon, 2),
            prior_log_weight=prior_log_weight,
            min_age=period + 3,
        )

    def process_designs(
        self,
        designs: dict[int, Floats],
        cases: Cases,
        steps: Ints,
        values: Floats | None,
        log_offsets: Floats,
        sampler: CaseSampler | None = None,
    ) -> Floats:
        """Return the (case,) forecasts, and learn from the pooled rows.

        Parameters
        ----------
        designs : by transform. The log transform's may be absent.
        cases : the cases of the designs.
        steps : each row's step.
        values : the (transform, row) targets, of which NaN is not learned from; None to predict.
        log_offsets : each row's offset, or NaN if it has no log forecast.
        sampler : the one that chose the cases; None to predict.
        """
        snapshots = _Snapshots(*(getattr(self, name) for name in _Snapshots._fields))
        case_count = len(cases.rows)
        values = np.full((len(TRANSFORMS), len(steps)), np.nan) if values is None else values
        forecasts = np.zeros((len(TRANSFORMS), case_count + VECTOR_WIDTH))
        indices: Any = np.empty((2, case_count), np.int32)
        samples = _Samples(
            indices[0], indices[1], np.empty((case_count, 3)), np.empty(case_count, bool)
        )
        for k in sorted(designs, reverse=True):  # `samples` is left with those of RAW
            count = _correct_bases(
                snapshots, k, designs[k], cases, steps, values[k], forecasts[k], samples
            )
            if sampler:
                groups = KeyGroups.from_keys(samples.leads[:count], len(self.lane_regrets))
                inputs = designs[k], samples, groups
                outputs = self.lane_regrets, self.regressions.accumulators
                _learn_samples(
                    self.coefficients,
                    k,
                    *inputs,
                    sampler.pooled_fraction,
                    sampler.lead_stride,
                    *outputs,
                )
        if LOG in designs:
            raw, regrets = (designs[RAW], cases, steps, values[RAW]), self.transform_regrets
            _combine_transforms(
                snapshots, *raw, log_offsets, samples.is_sampled, regrets, forecasts
            )
        return np.asarray(forecasts[RAW, :case_count])

    def solve_latest(self) -> Self:
        """Return a view for forecasting, whose only snapshot is trained on every row so far."""
        newest = slice(self.newest_snapshot, self.newest_snapshot + 1)
        coefficients = self._solve(None)[None]
        return replace(
            self,
            coefficients=coefficients,
            mixed_coefficients=np.matvec(coefficients, self.lane_weights[newest]),
            lane_weights=self.lane_weights[newest],
            log_weights=self.log_weights[newest],
            snapshot_steps=self.snapshot_steps[newest],
            newest_snapshot=0,
        )

    def refit(self, end_step: int, elapsed_steps: int, cycle_length: int) -> None:
        """Add a snapshot trained on the steps before `end_step`, then decay each lane."""
        newest = self.newest_snapshot = (self.newest_snapshot + 1) % _SNAPSHOT_COUNT
        self.snapshot_steps[newest] = end_step
        self.coefficients[newest] = self._solve(
            0.5 ** (elapsed_steps / (_HALF_LIVES * cycle_length))
        )
        _update_weights(
            self.lane_regret_state,
            self.lane_regrets,
            self.transform_regret_state,
            self.transform_regrets,
            FORGETTING_FACTOR**elapsed_steps,
            self.prior_log_weight,
            self.lane_weights[newest],
            self.log_weights[newest],
        )
        mixed = np.matvec(self.coefficients[newest], self.lane_weights[newest])
        self.mixed_coefficients[newest] = mixed
        self.lane_regrets[:] = self.transform_regrets[:] = 0.0

    @property
    def log_weight(self) -> float:
        """The current weight of the log transform, averaged over the leads."""
        return float(self.log_weights[self.newest_snapshot].mean())

    @property
    def decayed_weight(self) -> float:
        """The current weight of the lanes with a finite half-life, averaged over the leads."""
        weights = self.lane_weights[self.newest_snapshot]
        raw, log = weights[:, :, np.isfinite(_HALF_LIVES)].sum(axis=2).T
        return float(np.mean(raw + self.log_weights[self.newest_snapshot] * (log - raw)))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_index(self.newest_snapshot, _SNAPSHOT_COUNT)
        shapes.expect_like(self.create_empty(shapes["lead_count"], shapes["feature_count"], 1, 0.0))

    def _solve(self, decay: Floats | None) -> Floats:
        ridge = _compute_ridges(horizon := len(self.lane_regrets))
        return self.regressions.solve_and_decay(ridge, decay).reshape(horizon, 2, -1, VECTOR_WIDTH)


@lru_cache(maxsize=8)
def _compute_ridges(horizon: int) -> Floats:
    """Return the (lead and transform, lane) penalties."""
    return np.outer(np.arange(1.0, horizon + 1).repeat(2) ** _RIDGE_LEAD_EXPONENT, _RIDGES)


@inline_helper
def _find_snapshot(snapshots: _Snapshots, first_unknown_step: int) -> int:
    """Return the newest snapshot that was trained on no step from `first_unknown_step` on."""
    snapshot, age = assume_nonnegative(snapshots.newest_snapshot), 1
    while snapshots.snapshot_steps[snapshot] > first_unknown_step and age < _SNAPSHOT_COUNT:
        snapshot, age = assume_nonnegative((snapshot or _SNAPSHOT_COUNT) - 1), age + 1
    return snapshot


@kernel_helper
def _compute_huber_gradient(error: float) -> float:
    return min(max(2 * error, -1.0), 1.0)


@kernel_helper
def _clip_deviation(deviation: float) -> float:
    return min(max(deviation, -_MAX_DEVIATION), _MAX_DEVIATION)


@kernel
def _correct_bases(
    snapshots: _Snapshots,
    transform: int,
    design: Floats,
    cases: Cases,
    steps: Ints,
    values: Floats,
    forecasts: Floats,
    samples: _Samples,
) -> int:
    """Write the (case,) forecasts BASE + SCALE * prediction, and the pooled cases' samples.

    A sample's target is (value - BASE) / SCALE. Return the number of samples.
    """
    feature_count = assume_nonnegative(design.shape[1] - FIRST_FEATURE_COLUMN)
    transform, count = assume_nonnegative(transform), 0
    for case in range(len(design)):
        _prefetch_case(design, case + _PREFETCH_DISTANCE)
        row, lead = assume_nonnegative(cases.rows[case]), assume_nonnegative(cases.leads[case])
        x, samples.is_sampled[case] = design[case], False
        base, scale, features = x[BASE], x[SCALE], x[FIRST_FEATURE_COLUMN:]
        if scale > 0:
            snapshot = _find_snapshot(snapshots, steps[row] - lead)
            mixed = snapshots.mixed_coefficients[snapshot, lead, transform]
            products = load_vector(mixed, 0) * load_vector(features, 0)
            for k in range(1, feature_count // VECTOR_WIDTH):
                products = products + load_vector(mixed, k) * load_vector(features, k)
            prediction = mixed[feature_count]
            for j in range(feature_count - feature_count % VECTOR_WIDTH, feature_count):
                prediction += mixed[j] * features[j]
            prediction += sum_lanes(products)
            if cases.is_pooled[row] and x[AGE] >= snapshots.min_age and not np.isnan(values[row]):
                sample, count = assume_nonnegative(count), count + 1
                samples.cases[sample], samples.leads[sample] = case, lead
                terms, samples.is_sampled[case] = samples.terms[sample], True
                terms[0], terms[1], terms[2] = (values[row] - base) / scale, prediction, snapshot
            base += scale * prediction
        forecasts[case] = base
    return count


@inline_helper
def _prefetch_case(design: Floats, case: int) -> None:
    for line in range(4):  # a design has at most 29 columns
        prefetch(design, case * design.shape[1] + line * VECTOR_WIDTH)


@kernel
def _learn_samples(
    coefficients: Floats,
    transform: int,
    design: Floats,
    samples: _Samples,
    groups: KeyGroups,
    pooled_fraction: float,
    stride: int,
    regrets: Floats,
    accumulators: Accumulators,
) -> None:
    """Add each lead's samples to its regression and to its lane regrets.

    Under a `stride`, the regression of a strided lead also gets the samples of a lead at distance
    d, times 1 - d / stride. That restores its sample size, since those are from other rows.
    Outliers in the features and in the target are downweighted:
    weight = 1 / ((1 + max|feature| / 2) * max(|undecayed residual|, 0.8) * (1 + STALENESS)).
    """
    count, limit = assume_nonnegative(design.shape[1] - FIRST_FEATURE_COLUMN), _MAX_DEVIATION
    scratch = accumulators.gram_scratch
    for lead, end in enumerate(groups.ends):
        start, regret = end - groups.counts[lead], load(regrets[lead], transform)
        for tile_start in range(start, end, TILE_SIZE):
            size = min(end - tile_start, TILE_SIZE)
            for i in range(size):
                index = assume_nonnegative(tile_start + i)
                upcoming = groups.order[
                    assume_nonnegative(min(index + _PREFETCH_DISTANCE, end - 1))
                ]
                _prefetch_case(design, samples.cases[upcoming])
                prefetch(samples.terms, upcoming * 3)
                sample, row = assume_nonnegative(groups.order[index]), scratch.tile[i]
                x, terms = design[assume_nonnegative(samples.cases[sample])], samples.terms[sample]
                target, prediction, features = terms[0], terms[1], x[FIRST_FEATURE_COLUMN:]
                slopes = coefficients[assume_nonnegative(int(terms[2])), lead, transform]
                lanes, maxima = _predict_lanes(slopes, features, count)
                store(row, 0, maxima)
                deviation = np.minimum(np.maximum(prediction - lanes, -limit), limit)
                regret = regret + _compute_huber_gradient(prediction - target) * deviation
                error = abs(target - sum_lanes(broadcast_last_lane(lanes)) / VECTOR_WIDTH)
                divisor = max(error, _HUBER_THRESHOLD) * (1 + x[STALENESS]) * pooled_fraction
                row[count], row[count + 1] = target, divisor
            for i in range(size):
                case = assume_nonnegative(samples.cases[groups.order[tile_start + i]])
                row, features = scratch.tile[i], design[case][FIRST_FEATURE_COLUMN:]
                max_feature = row[0]
                for j in range(1, VECTOR_WIDTH):
                    max_feature = row[j] if row[j] > max_feature else max_feature
                root_weight = 1 / np.sqrt((1 + max_feature / 2) * row[count + 1])
                for k in range(count // VECTOR_WIDTH):
                    store(row, k, root_weight * load_vector(features, k))
                for j in range(count - count % VECTOR_WIDTH, count):
                    row[j] = root_weight * features[j]
                row[count], row[count + 1] = root_weight * row[count], root_weight
            add_outer_products(scratch, size, count + 2, tile_start == start)
        if end > start:
            store(regrets[lead], transform, regret)
            for other in range(max(lead - stride + 1, 0), min(lead + stride, len(regrets))):
                if other == lead or other >= FIRST_STRIDED_LEAD:
                    weight = 1 - abs(other - lead) / stride
                    merge_samples(accumulators, 2 * other + transform, weight)


@inline_helper
def _predict_lanes(coefficients: Floats, features: Floats, count: int) -> tuple[Vector, Vector]:
    """Return each lane's prediction from (slopes + intercept, lane), and partial max|feature|."""
    even, odd, maxima = load(coefficients, count), broadcast(0.0), broadcast(0.0)
    for k in range(count // VECTOR_WIDTH):
        maxima = np.maximum(maxima, absolute(load_vector(features, k)))
        for pair in range(VECTOR_WIDTH // 2):
            j = k * VECTOR_WIDTH + 2 * pair
            even = even + load(coefficients, j) * load(features, j)
            odd = odd + load(coefficients, j + 1) * load(features, j + 1)
    for j in range(count - count % VECTOR_WIDTH, count):
        even = even + load(coefficients, j) * features[j]
        maxima = np.maximum(maxima, abs(features[j]))
    return even + odd, maxima


@kernel
def _combine_transforms(
    snapshots: _Snapshots,
    design: Floats,
    cases: Cases,
    steps: Ints,
    y: Floats,
    log_offsets: Floats,
    is_sampled: Bools,
    regrets: Floats,
    forecasts: Floats,
) -> None:
    """Replace the raw forecasts by (1 - w) raw + w offset (exp(log) - 1), and add to `regrets`.

    `forecasts` is (transform, case), padded by a vector. The second term's forecast is capped at
    2 raw + 4 SCALE sqrt(lead).
    """
    out, powers = forecasts[RAW], forecasts[LOG]
    for k in range(len(powers) // VECTOR_WIDTH):
        logs = load_vector(powers, k)
        logs = select_greater(logs, 700.0, 700.0, select_greater(0.0, logs, 0.0, logs))
        store(powers, k, exp2(logs * _LOG2_E))
    for case in range(len(design)):
        prefetch(design, (case + 2 * _PREFETCH_DISTANCE) * design.shape[1] + SCALE)
        row, lead = assume_nonnegative(cases.rows[case]), assume_nonnegative(cases.leads[case])
        scale = design[case, SCALE]
        from_log = log_offsets[row] * (powers[case] - 1)
        if scale > 0 and not np.isnan(from_log):
            from_raw = max(out[case], 0.0)
            if from_log > 2 * from_raw:
                from_log = min(from_log, 2 * from_raw + 4 * scale * np.sqrt(lead + 1.0))
            weight = snapshots.log_weights[_find_snapshot(snapshots, steps[row] - lead), lead]
            forecast = out[case] = from_raw + weight * (from_log - from_raw)
            if is_sampled[case]:
                inverse = 1 / scale
                gradient = _compute_huber_gradient((forecast - y[row]) * inverse)
                regrets[lead, RAW] += gradient * _clip_deviation((forecast - from_raw) * inverse)
                regrets[lead, LOG] += gradient * _clip_deviation((forecast - from_log) * inverse)


@kernel
def _update_weights(
    lane_state: Floats,
    lane_regrets: Floats,
    transform_state: Floats,
    transform_regrets: Floats,
    forgetting_factor: float,
    prior_log_weight: float,
    lane_weights: Floats,
    log_weights: Floats,
) -> None:
    """Add one block's regrets to the MLpol states, and write one snapshot's weights.

    After n blocks, log weight = prior + 0.9 n / (n + 20) * (MLpol weight - prior).
    `transform_regrets` is overwritten.
    """
    for lead in range(len(lane_state)):
        for transform in range(2):
            state, weights = lane_state[lead, transform], lane_weights[lead, transform]
            if lane_regrets[lead, transform, 0] != 0:
                update_regrets(state, lane_regrets[lead, transform], forgetting_factor)
            compute_weights(state, weights)
            for lane in range(VECTOR_WIDTH):
                weights[lane] += _UNIFORM_WEIGHT * (1 / VECTOR_WIDTH - weights[lane])
        state, regrets = transform_state[lead], transform_regrets[lead]
        if regrets[RAW] != 0 or regrets[LOG] != 0:
            update_regrets(state, regrets, forgetting_factor)
        weights = regrets  # reused as scratch
        compute_weights(state, weights)
        count = view_regret_state(state).weight_sum[0]
        confidence = 0.9 * count / (count + 20)
        log_weights[lead] = prior_log_weight + confidence * (weights[LOG] - prior_log_weight)
