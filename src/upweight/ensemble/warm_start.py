"""Bayesian expert weights that replace the baseline during a table's first 3,000 rows.

A single series needs hundreds of rows to open the gate. A prior that favours long half-lives can
act on less evidence, because choosing one wrongly costs little. During a table's first 3,000 rows,
the fraction 1 - gate therefore goes to Bayesian weights instead of the baseline:

```text
posterior ∝ prior · (1 + (L - min L) / 32)^-32  ≈  prior · exp(-L)
```

L is the expert's squared error in units of a typical timestamp's, summed with a half-life of 100
timestamps. The first 12 timestamps count less, since they also measure the noise. The prior gives
no decay 2/3, half-lives of up to one step 0.03 (none for classes), and most of the rest to those of
32 to 512 steps. It applies to the linear experts at the shortest lead, without a label delay.

A random walk's best expert is the shortest half-life, which MLpol approaches slowly because no
average improves on it. The posterior therefore also replaces a fraction of the MLpol weights: its
own mass on half-lives of up to one step, which fades out between rows 150 and 300.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Records
from upweight.base.jit import inline_helper, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    absolute,
    broadcast,
    load_vector,
    select_greater,
    store,
    sum_lanes,
)

_MAX_ROW_COUNT = 3000.5  # not an integer, so that rounding in a row count cannot decide the end
_BASELINE_PRIOR = 2 / 3  # a majority, so that stationary data report no decay
_MAX_SHORT_HALF_LIFE, _SHORT_PRIOR = 1.0, 0.03
_MIN_FULL_PRIOR_HALF_LIFE, _MAX_PRIOR_HALF_LIFE = 24.0, 512.0  # in sampling intervals
_FORGETTING_FACTOR = 2 ** (-1 / 100)
_RECENT_RATE = 1 / 16
_RAMP_TIME_COUNT = 12
_BLEND_ROW_COUNT = 150.0
_COUNTERS = np.dtype([("remaining_rows", float), ("time_count", float), ("mean_loss", float)])


@stored
class WarmStart(NamedTuple):
    """The float arrays have shape (experts,)."""

    prior: Floats
    posterior: Floats
    pending_losses: Floats  # summed over the current timestamp
    cumulative_losses: Floats  # discounted, in units of `mean_loss`
    is_short: Floats  # 1 for a half-life of up to one step, else 0
    counters: Records  # one record of `_COUNTERS`

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(create_warm_start(shapes["expert_count"], 0, None))


def create_warm_start(
    expert_count: int, baseline_index: int, half_lives: Floats | None, is_bounded: bool = False
) -> WarmStart:
    """Return a state whose posterior is all on the baseline, and stays so without `half_lives`."""
    state = WarmStart._make([*(np.zeros(expert_count) for _ in range(5)), np.zeros(1, _COUNTERS)])
    state.posterior[baseline_index] = 1
    if half_lives is not None:
        prior = np.minimum(half_lives / _MIN_FULL_PRIOR_HALF_LIFE, 1) ** 2
        prior *= half_lives <= _MAX_PRIOR_HALF_LIFE
        state.is_short[:] = half_lives <= _MAX_SHORT_HALF_LIFE
        short_prior = 0.0 if is_bounded else _SHORT_PRIOR  # one label says little about its rate
        state.prior[:] = (1 - _BASELINE_PRIOR - short_prior) * prior / prior.sum()
        state.prior[:] += short_prior * state.is_short / state.is_short.sum()
        state.prior[baseline_index] = _BASELINE_PRIOR
        state.counters["remaining_rows"] = _MAX_ROW_COUNT
    return state


@inline_helper
def add_losses(losses: Floats, predictions: Floats, y: float, weight: float) -> None:
    """Add weight * (predictions - y) ** 2 to `losses`. Both arrays have shape (experts,)."""
    for v in range(len(losses) // VECTOR_WIDTH):
        error = load_vector(predictions, v) - y
        store(losses, v, load_vector(losses, v) + weight * error * error)


@kernel_helper
def update_posterior(
    state: WarmStart, baseline_index: int, row_count: float, is_informative: bool
) -> None:
    """Consume `pending_losses` as one observation, since rows of a timestamp may be correlated."""
    posterior, losses, counters = state.posterior, state.pending_losses, state.counters[0]
    counters.remaining_rows -= row_count
    if counters.remaining_rows <= 0:
        for k in range(len(posterior)):
            posterior[k] = k == baseline_index
    elif is_informative:
        expected_loss = broadcast(0.0)
        for v in range(len(posterior) // VECTOR_WIDTH):
            expected_loss = expected_loss + load_vector(posterior, v) * load_vector(losses, v)
        counters.time_count += 1
        rate = max(1 / counters.time_count, _RECENT_RATE)
        counters.mean_loss += rate * (sum_lanes(expected_loss) - counters.mean_loss)
        _apply_likelihood(
            state, min(counters.time_count / _RAMP_TIME_COUNT, 1.0) / counters.mean_loss
        )
    for v in range(len(losses) // VECTOR_WIDTH):
        store(losses, v, 0.0)


@kernel_helper
def blend_posterior(state: WarmStart, weights: Floats) -> None:
    """Add fade * sum(posterior * is_short) * (posterior - weights) to `weights` (experts,)."""
    fade = 2 - (_MAX_ROW_COUNT - state.counters[0].remaining_rows) / _BLEND_ROW_COUNT
    if fade <= 0:
        return
    vector_count, masses = len(weights) // VECTOR_WIDTH, broadcast(0.0)
    for v in range(vector_count):
        masses = masses + load_vector(state.posterior, v) * load_vector(state.is_short, v)
    mass = min(fade, 1.0) * sum_lanes(masses)
    for v in range(vector_count):
        weight = load_vector(weights, v)
        store(weights, v, weight + (load_vector(state.posterior, v) - weight) * mass)


@inline_helper
def _apply_likelihood(state: WarmStart, loss_scale: float) -> None:
    """Set posterior ~ prior * (1 + |L - min(L)| / 32) ** -32, for the cumulative losses L.

    The power approximates exp(min(L) - L), and is several times faster.
    """
    posterior, cumulative = state.posterior, state.cumulative_losses
    vector_count, lane_minima = len(posterior) // VECTOR_WIDTH, broadcast(np.inf)
    for v in range(vector_count):
        pending = load_vector(state.pending_losses, v)
        loss = _FORGETTING_FACTOR * load_vector(cumulative, v) + loss_scale * pending
        store(cumulative, v, loss)
        smaller = select_greater(lane_minima, loss, loss, lane_minima)
        lane_minima = select_greater(load_vector(state.prior, v), 0.0, smaller, lane_minima)
    store(posterior, 0, lane_minima)  # as scratch space
    min_loss, total = np.inf, broadcast(0.0)
    for lane in range(VECTOR_WIDTH):
        min_loss = min(min_loss, posterior[lane])
    for v in range(vector_count):
        likelihood = 1.0 / (1.0 + absolute(load_vector(cumulative, v) - min_loss) * (1 / 32))
        for _ in range(5):
            likelihood = likelihood * likelihood
        store(posterior, v, likelihood * load_vector(state.prior, v))
        total = total + load_vector(posterior, v)
    for v in range(vector_count):
        store(posterior, v, load_vector(posterior, v) * (1 / sum_lanes(total)))
