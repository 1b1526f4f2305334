"""Weighted moments under a power decay, approximated by a mixture of exponential decays.

(1 + age) ** -power is the mean of exp(-rate * age) over gamma-distributed rates. The trapezoid rule
in log(rate) approximates that mean to a small relative error at every age, with positive mixture
weights. Each rate occupies one SIMD lane, and no rows are retained.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from upweight.base import limits
from upweight.base.arrays import Floats, pad_array
from upweight.base.errors import Arg, LimitError, format_count
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.accumulators.base import (
    MomentAccumulator,
    MomentRequests,
    PackedMoments,
    RowArrays,
    RowBlock,
)
from upweight.numerics.accumulators.exponential import DecayedMoments
from upweight.numerics.moments import (
    FIRST_FEATURE,
    MIN_BLOCK_ROWS,
    TARGET,
    MomentScratch,
    allocate_moment_scratch,
    compute_block_moments,
    compute_decay_factors,
    get_packed_size,
    get_row_offset,
    load_row,
    merge_moments,
)
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    allocate_vectors,
    broadcast,
    grow_vectors,
    load,
    store,
    sum_lanes,
)

_MIN_LOG_WEIGHT = -460.0  # a weight below 1e-200 may be treated as zero
_QUADRATURE_NODE_COUNT = 5  # for all the rates below 1 / max_age


def approximate_power_law(power: float, max_age: float, tolerance: float) -> tuple[Floats, Floats]:
    """Find a mixture with sum(weights * exp(-rates * age)) = (1 + age) ** -power.

    Parameters
    ----------
    power
        The positive exponent.
    max_age
        The largest age at which the approximation must hold.
    tolerance
        The target relative error.

    Returns
    -------
    rates, weights : (component_count,)

    Examples
    --------
    >>> rates, weights = approximate_power_law(2, 1e6, 1e-10)
    >>> round(float(weights @ np.exp(-rates * 9)), 11)
    0.01
    """
    log_precision = -math.log(tolerance) + 2
    max_age = min(max_age, math.expm1(min(-_MIN_LOG_WEIGHT / power, 700)))
    # The rule's error is |gamma(shape + i * frequency)| / gamma(shape), here by Stirling's formula.
    frequencies, shape = np.geomspace(1, 1e3 + 10 * math.sqrt(power), 2000), max(power, 1.0)
    ratios = frequencies / shape
    log_attenuation = frequencies * np.arctan(ratios) - (shape - 0.5) / 2 * np.log1p(ratios**2)
    spacing = 2 * math.pi / frequencies[np.argmax(log_attenuation > log_precision)]
    # The grid is over log(rate / power). At any age, the dominant rate is power / (1 + age).
    tail_width = log_precision / power + math.sqrt(2 * log_precision / power)
    min_log_rate = -math.log1p(max_age) - min(tail_width, log_precision + math.log(shape))
    log_rates = np.arange(math.log1p(tail_width), min_log_rate - spacing, -spacing)
    weights = np.exp(power * (log_rates - np.expm1(log_rates)))
    weights[-1] /= -math.expm1(-power * spacing)  # includes the geometric tail of lower rates
    rates, weights = power * np.exp(log_rates), weights / weights.sum()
    is_low = rates * max_age < 1
    if is_low.sum() <= _QUADRATURE_NODE_COUNT:
        return rates, weights
    nodes, node_weights = _compute_gauss_quadrature(rates[is_low] * max_age, weights[is_low])
    return np.append(rates[~is_low], nodes / max_age), np.append(weights[~is_low], node_weights)


def _compute_gauss_quadrature(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the Gauss nodes and weights of a discrete measure (Golub-Welsch)."""
    vandermonde = np.vander(points, _QUADRATURE_NODE_COUNT, increasing=True)
    basis = np.linalg.qr(np.sqrt(weights)[:, None] * vandermonde).Q
    nodes, eigenvectors = np.linalg.eigh(basis.T @ (points[:, None] * basis))
    return np.maximum(nodes, 0), weights.sum() * eigenvectors[0] ** 2


class _MixtureScratch(NamedTuple):
    forgetting_factors: Floats  # (block_count, lanes), as are the next three
    block_scales: Floats
    aged_weights: Floats  # the mixture weights, decayed to a request's reference tick
    weight_sums: Floats
    deviations: Floats  # (block_count, column_count, lanes)


@stored
@dataclass
class PowerLawAccumulator(MomentAccumulator):
    """A `MomentAccumulator` for a power decay. `DecayedMoments` gives the shapes."""

    retains_rows: ClassVar[bool] = False

    decay_rates: Floats  # per tick
    mixture_weights: Floats  # (block_count, lanes)
    max_age: float  # in ticks
    oldest_tick: float = math.inf
    moments: Floats = field(default_factory=lambda: allocate_vectors(0, 0, 0))
    centers: Floats = field(default_factory=lambda: np.zeros((0, 0, 0)))
    last_times: Floats = field(default_factory=lambda: np.zeros(0))  # -inf for no rows

    @classmethod
    def create(cls, power: float, scale: float, max_age: float, tolerance: float) -> Self:
        """Approximate (1 + age / scale) ** -power up to `max_age`, to a relative `tolerance`."""
        rates, weights = approximate_power_law(power, max_age / scale, tolerance)
        lane_count = math.ceil(len(rates) / VECTOR_WIDTH) * VECTOR_WIDTH
        rates, weights = (
            pad_array(values, lane_count).reshape(-1, VECTOR_WIDTH)
            for values in (rates / (scale * math.log(2)), weights)
        )
        return cls(rates, weights, max_age)

    @classmethod
    def create_undecayed(cls) -> Self:
        """Create an accumulator in which every row has weight 1."""
        return cls(np.zeros((1, VECTOR_WIDTH)), np.eye(1, VECTOR_WIDTH), math.inf)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        self._get_kernel_state().check_shapes(shapes)
        shapes.expect(self.mixture_weights, *self.decay_rates.shape)

    def update_moments(
        self, rows: RowBlock, model_count: int, requests: MomentRequests
    ) -> PackedMoments:
        """See `MomentAccumulator.update_moments`."""
        if len(rows):
            self.oldest_tick = min(self.oldest_tick, float(rows.ticks[0]))
        self._check_limits(rows, model_count)
        feature_count, block_count = len(rows.x), len(self.decay_rates)
        shape, column_count = (model_count, block_count), FIRST_FEATURE + feature_count
        self.moments = grow_vectors(self.moments, *shape, get_packed_size(feature_count))
        self.centers = pad_array(self.centers, *shape, column_count)
        new_times = np.full(model_count - len(self.last_times), -np.inf)
        self.last_times = np.append(self.last_times, new_times)
        out = PackedMoments.allocate(feature_count, len(requests.model_index))
        _accumulate(
            self._get_kernel_state(),
            self.mixture_weights,
            rows.to_kernel_arrays(),
            requests,
            out,
            allocate_moment_scratch(feature_count),
            _MixtureScratch._make(
                [*allocate_vectors(4, block_count), allocate_vectors(block_count, column_count)]
            ),
        )
        return out

    def _get_kernel_state(self) -> DecayedMoments:
        return DecayedMoments(self.decay_rates, self.moments, self.centers, self.last_times)

    def _check_limits(self, rows: RowBlock, model_count: int) -> None:
        if len(rows) and (age := rows.ticks[-1] - self.oldest_tick) > self.max_age:
            raise LimitError(
                f"The times span {age / self.max_age:.3g} times the maximum age that this "
                "PowerDecay supports.",
                hint=t"Look for a mistyped time. If times are numbers, give {Arg('scale')} in "
                t"their unit.",
            )
        element_count = model_count * self.decay_rates.size * get_packed_size(len(rows.x))
        if element_count > limits.MAX_POWER_DECAY_ELEMENTS:
            groups = f" for each of {format_count(model_count, 'group')}" * (model_count > 1)
            raise LimitError(
                f"PowerDecay would store {self.decay_rates.size} moment matrices over "
                f"{format_count(len(rows.x), 'column')}{groups}, which is more than "
                f"{limits.MAX_POWER_DECAY_ELEMENTS * 8 / 1e9:g} GB.",
                hint="Use fewer features or groups, or another decay: a half-life needs the least "
                "memory.",
            )


@kernel_helper
def _pool_components(moments: Floats, out: Floats, scratch: _MixtureScratch) -> None:
    """Write the 1-D moments of the mixture of `moments` (block_count, packed_size, lanes).

    The components share one center. With c = `scratch.aged_weights`, the scatter is
    sum(c * S) + sum(c * w * (mean - pooled_mean) (mean - pooled_mean)').
    """
    mixture, weight_sums, deviations = scratch.aged_weights, scratch.weight_sums, scratch.deviations
    block_count, size, column_count = len(moments), len(out), deviations.shape[1]
    total = broadcast(0.0)
    for block in range(block_count):
        store(weight_sums, block, load(mixture, block) * load(moments, block * size))
        total = total + load(weight_sums, block)
    out[0] = sum_lanes(total)
    for j in range(TARGET, column_count if out[0] > 0 else 0):
        offset, total = get_row_offset(j), broadcast(0.0)
        for block in range(block_count):
            total = total + load(weight_sums, block) * load(moments, block * size + offset)
        out[offset] = sum_lanes(total) / out[0]
        for block in range(block_count):
            deviation = load(moments, block * size + offset) - out[offset]
            store(deviations, block * column_count + j, deviation)
        for k in range(TARGET, j + 1):
            within = between = broadcast(0.0)
            for block in range(block_count):
                weighted = load(weight_sums, block) * load(deviations, block * column_count + j)
                between = between + weighted * load(deviations, block * column_count + k)
                within = within + load(mixture, block) * load(moments, block * size + offset + k)
            out[offset + k] = sum_lanes(within + between)


@kernel
def _accumulate(
    state: DecayedMoments,
    mixture_weights: Floats,
    rows: RowArrays,
    requests: MomentRequests,
    out: PackedMoments,
    scratch: MomentScratch,
    mixture: _MixtureScratch,
) -> None:
    """Merge the rows into every component, and write each request's pooled moments to `out`."""
    x, y, weight, rates, last_times = (
        rows.x,
        rows.y,
        rows.weight,
        state.decay_rates,
        state.last_times,
    )
    feature_count, request_count, request, start = len(x), len(out.moments), 0, 0
    cached_elapsed = cached_age = np.nan
    is_undecayed = mixture_weights[0, 0] == 1 and rates[0, 0] == 0
    while True:
        while request < request_count and requests.available_row_count[request] <= start:
            model = requests.model_index[request]
            if last_times[model] > -np.inf:
                age = requests.reference_tick[request] - last_times[model]
                for block in range(len(rates) if age != cached_age else 0):
                    factor = compute_decay_factors(load(rates, block), age)[0]
                    store(mixture.aged_weights, block, load(mixture_weights, block) * factor)
                cached_age = age
                components, pooled = state.moments[model], out.moments[request]
                if is_undecayed:
                    for i in range(len(pooled)):
                        pooled[i] = components[0, i, 0]
                else:
                    _pool_components(components, pooled, mixture)
                for j in range(FIRST_FEATURE + feature_count):
                    out.centers[request, j] = state.centers[model, 0, j]
            request += 1
        if start == len(y):
            return
        model, tick, stop = rows.model_index[start], rows.ticks[start], start
        max_stop = requests.available_row_count[request] if request < request_count else len(y)
        while (
            stop < max_stop
            and rows.model_index[stop] == model
            and (is_undecayed or rows.ticks[stop] == tick)
        ):
            stop += 1
        is_single_row = stop - start < MIN_BLOCK_ROWS
        if is_single_row:
            stop = start + 1
            load_row(x, y, start, feature_count, scratch.center)
        else:
            compute_block_moments(
                x,
                y,
                weight,
                start,
                stop,
                feature_count,
                scratch.block,
                scratch.center,
                scratch.tile,
            )
        has_decay = last_times[model] > -np.inf and not is_undecayed
        elapsed = tick - last_times[model] if has_decay else 0.0
        last_times[model] = max(tick, last_times[model])
        for block in range(len(rates)):
            factor = scale = broadcast(1.0)
            if elapsed == cached_elapsed:
                factor = load(mixture.forgetting_factors, block)
                scale = load(mixture.block_scales, block)
            elif elapsed:
                factor, scale = compute_decay_factors(load(rates, block), elapsed)
                store(mixture.forgetting_factors, block, factor)
                store(mixture.block_scales, block, scale)
            merge_moments(
                state.moments[model, block],
                state.centers[model, block],
                factor,
                scratch.unit_row if is_single_row else scratch.block,
                scratch.center,
                scale * (weight[start] if is_single_row else 1.0),
                is_single_row,
                feature_count,
                scratch.deltas,
            )
        cached_elapsed, start = elapsed or cached_elapsed, stop
