"""MLpol (Gaillard, Stoltz and van Erven, 2014) with discounted and clipped regrets, and its gate.

An expert's regret at a timestamp is the loss reduction from moving the aggregate towards it.
Every `state` argument is a float array of shape (6, experts), with the rows of `RegretState`.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import inline_helper, kernel_helper
from upweight.numerics.moments import sum_values

FORGETTING_FACTOR = 2 ** (-1 / 1000)
_CLIP_RATIO = 10.0
_RECENT_RATE = 1 / 16
_RESET_START_RATIO = 1000.0
_RESET_STOP_RATIO = 3.0
_RESET_FORGETTING_FACTOR = 0.95


class RegretState(NamedTuple):
    """Statistics of each expert's regrets r, with discount d = forgetting_factor ** age."""

    total: Floats  # sum(d * r)
    sum_squares: Floats  # sum((d * r) ** 2)
    max_square: Floats  # max((d * r) ** 2)
    recent_square: Floats  # exponential moving average of r ** 2
    weight_sum: Floats  # sum(d ** 2)
    is_resetting: Floats  # 1 while `discount_outlier_history` applies, else 0


def create_regret_state(*shape: int) -> Floats:
    """Return an empty state for `shape[-1]` experts, or an array of them with `shape[:-1]`."""
    return np.zeros((*shape[:-1], len(RegretState._fields), shape[-1]))


@inline_helper
def view_regret_state(state: Floats) -> RegretState:
    """Return the rows of `state` by name, without copying."""
    return RegretState(state[0], state[1], state[2], state[3], state[4], state[5])


@kernel_helper
def update_regrets(state: Floats, regrets: Floats, forgetting_factor: float) -> None:
    """Discount `state` and add `regrets`, of shape (experts,).

    Each regret is clipped to 10 * sqrt(max(sum_squares / weight_sum, recent_square)).
    """
    fields, squared_factor = view_regret_state(state), forgetting_factor * forgetting_factor
    for k in range(len(regrets)):
        sum_squares, weight_sum = fields.sum_squares[k], fields.weight_sum[k]
        recent_square = fields.recent_square[k]
        mean_square = max(sum_squares / max(weight_sum, 1.0), recent_square)
        limit = _CLIP_RATIO * np.sqrt(mean_square) if mean_square > 0 else np.inf
        regret = min(max(regrets[k], -limit), limit)
        square = regret * regret
        fields.total[k] = forgetting_factor * fields.total[k] + regret
        fields.sum_squares[k] = squared_factor * sum_squares + square
        fields.max_square[k] = max(squared_factor * fields.max_square[k], square)
        fields.recent_square[k] = recent_square + _RECENT_RATE * (square - recent_square)
        fields.weight_sum[k] = squared_factor * weight_sum + 1.0


@kernel_helper
def discount_outlier_history(state: Floats) -> None:
    """Discount by 0.95 each history that an outlier dominates.

    An extreme label disturbs the experts for longer than clipping can contain. The discount starts
    when sum_squares / weight_sum exceeds 1000 * recent_square, and stops at 3 * recent_square.
    """
    fields = view_regret_state(state)
    for k in range(state.shape[1]):
        ratio = _RESET_STOP_RATIO if fields.is_resetting[k] else _RESET_START_RATIO
        limit = ratio * fields.recent_square[k] * fields.weight_sum[k]
        is_resetting = fields.sum_squares[k] > limit
        factor = _RESET_FORGETTING_FACTOR if is_resetting else 1.0
        fields.is_resetting[k] = is_resetting
        fields.total[k] *= factor
        fields.sum_squares[k] *= factor * factor
        fields.max_square[k] *= factor * factor


@kernel_helper
def compute_weights(state: Floats, weights: Floats) -> None:
    """Write `weights` proportional to max(total, 0) / (sum_squares + max_square).

    They sum to 1, and are uniform while no expert has a positive total.
    """
    fields = view_regret_state(state)
    for k in range(len(weights)):
        inverse_rate = fields.sum_squares[k] + fields.max_square[k]
        weight = max(fields.total[k], 0.0) / inverse_rate  # unconditional, so that it is vectorized
        weights[k] = weight if inverse_rate > 0 else 0.0
    weight_sum = sum_values(weights)
    for k in range(len(weights)):
        weights[k] = weights[k] / weight_sum if weight_sum > 0 else 1 / len(weights)


@kernel_helper
def compute_gate_value(state: Floats, small_sample_penalty: float, allowance: float = 0.0) -> float:
    """Return clip(t + allowance - 1 - small_sample_penalty / weight_sum, 0, 1).

    `state` has one column, of the aggregate's gains over the baseline, and
    t = total / sqrt(sum_squares) is their t-statistic.
    """
    fields = view_regret_state(state)
    if fields.sum_squares[0] == 0:
        return 0.0
    t_statistic = fields.total[0] / np.sqrt(fields.sum_squares[0]) + allowance
    return float(min(max(t_statistic - 1 - small_sample_penalty / fields.weight_sum[0], 0.0), 1.0))
