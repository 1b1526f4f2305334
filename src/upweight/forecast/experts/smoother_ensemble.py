"""72 exponential smoothers per series, averaged by their one-step errors.

There is one for each of 8 smoothing rates (the SIMD lanes), 3 seasonal weights w in (0, 1/2, 1)
and 3 drifts d. With V, I and A a lane's exponential means of the values, of their seasonal indices
and of their ages, a smoother's forecast for the next step, whose seasonal index is i, is

    V + d * (A + 1) + w * (i - I)

Each function takes a record that has `ENSEMBLE_FIELDS`.
"""

import numpy as np

from upweight.base.arrays import Record
from upweight.base.jit import inline_helper
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    absolute,
    load_vector,
    store,
    sum_lanes,
)

_SMOOTHING_RATES = np.array([1.0, 0.75, 0.55, 0.38, 0.24, 0.12, 0.06, 0.03])
_ERROR_FORGETTING_FACTOR = 0.98
_MIN_ERROR = 1e-9

ENSEMBLE_FIELDS = [
    ("value_means", "f8", (VECTOR_WIDTH,)),
    ("index_means", "f8", (VECTOR_WIDTH,)),
    ("age_means", "f8", (VECTOR_WIDTH,)),
    ("errors", "f8", (9 * VECTOR_WIDTH,)),  # (drift, seasonal weight, lane), flattened
]

type Drifts = tuple[float, float, float]  # the first is 0


@inline_helper
def set_seasonal_prior(state: Record) -> None:
    """Initialize the errors to 2 - w, which favours the smoothers with the full seasonal index."""
    for variant in range(9):
        store(state.errors, variant, 2.0 - variant % 3 / 2)


@inline_helper
def reset_levels(state: Record, level: float) -> None:
    """Set I so that V - I = level in every lane."""
    store(state.index_means, 0, load_vector(state.value_means, 0) - level)


@inline_helper
def get_adjusted_level(state: Record, lane: int) -> float:
    """Return the seasonally adjusted level V - I of one lane."""
    return float(state.value_means[lane] - state.index_means[lane])


@inline_helper
def update_errors(state: Record, drifts: Drifts, value: float, index: float, weight: float) -> None:
    """error = 0.98 * error + weight * |value - forecast|. `drifts` and `index` predate `value`."""
    change = weight * (value - load_vector(state.value_means, 0))
    index_change = weight * (index - load_vector(state.index_means, 0))
    ages = weight * load_vector(state.age_means, 0) + weight
    for drift in range(3):
        error = change - drifts[drift] * ages if drift else change
        for seasonal in range(3):
            variant = 3 * drift + seasonal
            decayed = _ERROR_FORGETTING_FACTOR * load_vector(state.errors, variant)
            residual = error - seasonal / 2 * index_change if seasonal else error
            store(state.errors, variant, decayed + absolute(residual))


@inline_helper
def update_means(state: Record, value: float, index: float, min_rate: float) -> None:
    """Update V, I and A at each lane's smoothing rate, or at `min_rate` if that is higher."""
    rates = np.maximum(load_vector(_SMOOTHING_RATES, 0), min_rate)
    values, indices = load_vector(state.value_means, 0), load_vector(state.index_means, 0)
    store(state.value_means, 0, values + rates * (value - values))
    store(state.index_means, 0, indices + rates * (index - indices))
    store(state.age_means, 0, (1.0 - rates) * (load_vector(state.age_means, 0) + 1.0))


@inline_helper
def average_smoothers(state: Record, drifts: Drifts) -> tuple[float, float, float]:
    """Return the means of (V + d * A - w * I, w, d), weighted by error ** -12.

    Errors are in units of the series' scale, and at least `_MIN_ERROR`, so no weight overflows.
    """
    weights, seasonal_weights = _sum_seasonal_weights(state, 0)
    totals, seasonal_totals = _sum_seasonal_weights(state, 1)
    weights, seasonal_weights = weights + totals, seasonal_weights + seasonal_totals
    drift_weights = totals * drifts[1]
    totals, seasonal_totals = _sum_seasonal_weights(state, 2)
    weights, seasonal_weights = weights + totals, seasonal_weights + seasonal_totals
    drift_weights = drift_weights + totals * drifts[2]
    levels = weights * load_vector(state.value_means, 0)
    levels = levels + drift_weights * load_vector(state.age_means, 0)
    levels = levels - seasonal_weights * load_vector(state.index_means, 0)
    norm = 1 / sum_lanes(weights)
    level, drift = norm * sum_lanes(levels), norm * sum_lanes(drift_weights)
    return level, norm * sum_lanes(seasonal_weights), drift


@inline_helper
def _sum_seasonal_weights(state: Record, drift: int) -> tuple[Vector, Vector]:
    """Return the sums of error ** -12 and of w * error ** -12, over one drift's three w."""
    first = load_vector(state.errors, 3 * drift) + _MIN_ERROR
    second = load_vector(state.errors, 3 * drift + 1) + _MIN_ERROR
    third = load_vector(state.errors, 3 * drift + 2) + _MIN_ERROR
    factor = 1.0 / (first * second * third)  # one division serves all three
    half, full = _raise_to_12(factor * third * first), _raise_to_12(factor * (first * second))
    return _raise_to_12(factor * third * second) + half + full, 0.5 * half + full


@inline_helper
def _raise_to_12(values: Vector) -> Vector:
    cubes = values * values * values
    sixths = cubes * cubes
    return sixths * sixths
