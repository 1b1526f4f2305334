"""Correlation matrices through time: an online ensemble under the Gaussian likelihood.

The experts are the correlations of the standardised values z at several half-lives, two
equicorrelation matrices (recent and undecayed), and the identity.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.ensemble.mlpol import compute_weights
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load_vector, sum_lanes
from upweight.tracking.volatility import HALF_LIVES, WARM_UP_ROWS, record_regrets, smooth_weights

HALF_LIFE_COUNT = len(HALF_LIVES) - 1  # all but the shortest
RECENT, UNDECAYED, IDENTITY = range(HALF_LIFE_COUNT, HALF_LIFE_COUNT + 3)
EXPERT_COUNT = HALF_LIFE_COUNT + 3
EXPERT_HALF_LIVES = np.array([*HALF_LIVES[1:], HALF_LIVES[1], np.inf, np.inf])
_MAX_SCORE, _MAX_SCORE_IN_LOSS = 4.2, 10.0
_PRIOR_ROWS = 0.1  # the weight of the equicorrelation prior in every pair
BLOCK_ROWS = 16
_ASSETS_PER_SKIPPED_ROW = 32  # a wide table skips rows, since each update is O(assets^3)


class CorrelationInputs(NamedTuple):
    """Arrays with a row more than `z` describe the first k rows in their row k."""

    z: Floats  # (row, asset): standardised values, NaN where missing
    decay_factors: Floats  # (row, half-life)
    reliability: Floats  # (row + 1, asset): 1 less the shrinkage towards equicorrelation
    equicorrelations: Floats  # (row + 1, 2): recent and undecayed
    expert_weights: Floats  # (row + 1, expert)


class CorrelationScratch(NamedTuple):
    matrices: Floats  # (half-life, asset, asset): each expert's lower triangle
    block: Floats  # (2, BLOCK_ROWS, asset): clipped values, and their presence
    combined: Floats  # (asset, asset), as are the next two
    factor: Floats
    inverse_factor: Floats
    vectors: Floats  # (3, asset)
    present: Ints  # (asset,)
    regrets: Floats  # (expert,)


def allocate_scratch(asset_count: int) -> CorrelationScratch:
    return CorrelationScratch(
        matrices=np.empty((HALF_LIFE_COUNT, asset_count, asset_count)),
        block=np.empty((2, BLOCK_ROWS, asset_count)),
        combined=np.empty((asset_count, asset_count)),
        factor=np.empty((asset_count, asset_count)),
        inverse_factor=np.empty((asset_count, asset_count)),
        vectors=np.empty((3, asset_count)),
        present=np.empty(asset_count, dtype=np.int64),
        regrets=np.empty(EXPERT_COUNT),
    )


def create_sums(asset_count: int, has_missing_values: bool) -> Floats:
    """Allocate decayed sums of shape (1 or 2, half-life, asset, asset).

    [0, h, i, j] sums z_i * z_j for j <= i. With missing values, [1, h, i, j] sums z_i^2 over the
    rows where j is observed.
    """
    return np.zeros((2 if has_missing_values else 1, HALF_LIFE_COUNT, asset_count, asset_count))


@kernel
def compute_equicorrelations(
    z: Floats, decay_factors: Floats, asset_counts: Ints, equicorrelations: Floats
) -> None:
    """Write the recent and undecayed mean correlation of the first k rows to row k of the output.

    Each is the decayed sum of ((sum z)^2 - sum z^2) / (n - 1) over that of sum z^2.
    """
    for column, index in enumerate((0, HALF_LIFE_COUNT - 1)):
        products, squares = 0.0, 0.0
        for t in range(len(z)):
            total, square, count = 0.0, 0.0, 0
            for i in range(z.shape[1]):
                if not np.isnan(z[t, i]):
                    value = _clip_score(z[t, i], _MAX_SCORE)
                    total, square, count = total + value, square + value * value, count + 1
            products = products * decay_factors[t, index]
            squares = squares * decay_factors[t, index]
            if count > 1:
                products += (total * total - square) / (count - 1)
                squares += square
            lower_bound = -0.99 / max(asset_counts[t + 1] - 1, 1)
            equicorrelations[t + 1, column] = max(products / (squares + _PRIOR_ROWS), lower_bound)


@kernel
def learn_expert_weights(
    sums: Floats,
    inputs: CorrelationInputs,
    smoothing: Floats,
    regret_state: Floats,
    scratch: CorrelationScratch,
) -> None:
    """Fill `inputs.expert_weights` by MLpol on the gradient of the Gaussian log-likelihood."""
    z, decay_factors, reliability, equicorrelations, expert_weights = inputs
    matrices = scratch.matrices
    block = scratch.block
    present = scratch.present
    vectors = scratch.vectors
    row_offset = 0
    compute_weights(regret_state, expert_weights[0])
    for t in range(len(z)):
        count = 0
        for i in range(z.shape[1]):
            if not np.isnan(z[t, i]):
                present[count], vectors[0, count] = i, _clip_score(z[t, i], _MAX_SCORE_IN_LOSS)
                count += 1
        if (
            t >= WARM_UP_ROWS
            and count > 1
            and t - row_offset > min(count, t) // _ASSETS_PER_SKIPPED_ROW
        ):
            _update_sums(sums, z, decay_factors, row_offset, t, block)
            row_offset = t
            _combine_experts(
                sums,
                reliability[t],
                equicorrelations[t],
                expert_weights[t],
                block[0, 0],
                matrices,
                scratch.combined,
            )
            _compute_regrets(equicorrelations[t], count, scratch)
            record_regrets(regret_state, scratch.regrets)
        smooth_weights(
            regret_state, expert_weights[t], smoothing[t], scratch.regrets, expert_weights[t + 1]
        )


@kernel
def estimate_correlations(
    sums: Floats,
    inputs: CorrelationInputs,
    row_offset: int,
    row_counts: Ints,
    scratch: CorrelationScratch,
    out: Floats,
) -> None:
    """Advance `sums` from `row_offset`, and write the combined matrix after each of `row_counts`.

    `out` has the shape (query, asset, asset).
    """
    z, decay_factors, reliability, equicorrelations, expert_weights = inputs
    matrices, block = scratch.matrices, scratch.block
    for query, t in enumerate(row_counts):
        _update_sums(sums, z, decay_factors, row_offset, t, block)
        row_offset = t
        _combine_experts(
            sums,
            reliability[t],
            equicorrelations[t],
            expert_weights[t],
            block[0, 0],
            matrices,
            out[query],
        )


@kernel_helper
def _clip_score(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@kernel_helper
def _update_sums(
    sums: Floats, z: Floats, decay_factors: Floats, start: int, stop: int, block: Floats
) -> None:
    """Add rows `start:stop` to `sums`, in blocks so that each row of `sums` stays in cache."""
    asset_count = z.shape[1]
    for first in range(start, stop, BLOCK_ROWS):
        size = min(BLOCK_ROWS, stop - first)
        for k in range(size):
            for i in range(asset_count):
                has_value = not np.isnan(z[first + k, i])
                block[0, k, i] = _clip_score(z[first + k, i], _MAX_SCORE) if has_value else 0.0
                block[1, k, i] = has_value
        for layer in range(len(sums)):
            for index in range(HALF_LIFE_COUNT):
                for i in range(asset_count):
                    row = sums[layer, index, i]
                    for k in range(size):
                        decay_factor, others = decay_factors[first + k, index], block[layer, k]
                        value = block[0, k, i] * (block[0, k, i] if layer else 1.0)
                        for j in range(asset_count if layer else i + 1):
                            row[j] = decay_factor * row[j] + value * others[j]


@kernel_helper
def _combine_experts(
    sums: Floats,
    reliability: Floats,
    equicorrelations: Floats,
    expert_weights: Floats,
    scales: Floats,
    matrices: Floats,
    out: Floats,
) -> None:
    """Write the lower triangle of each half-life's correlations, and the weighted sum to `out`."""
    asset_count = len(out)
    prior = _PRIOR_ROWS * equicorrelations[1]
    for index in range(HALF_LIFE_COUNT):
        products = sums[0, index]
        for i in range(asset_count):
            scales[i] = 1 / np.sqrt(products[i, i] + _PRIOR_ROWS)
            if len(sums) == 1:
                for j in range(i):
                    matrices[index, i, j] = (products[i, j] + prior) * scales[i] * scales[j]
                continue
            for j in range(i):
                variance_product = (sums[1, index, i, j] + _PRIOR_ROWS) * (
                    sums[1, index, j, i] + _PRIOR_ROWS
                )
                pairwise = (products[i, j] + prior) / np.sqrt(variance_product)
                matrices[index, i, j] = equicorrelations[1] + reliability[i] * reliability[j] * (
                    pairwise - equicorrelations[1]
                )
    equicorrelation = (
        expert_weights[RECENT] * equicorrelations[0]
        + expert_weights[UNDECAYED] * equicorrelations[1]
    )
    for i in range(asset_count):
        for j in range(i):
            value = equicorrelation
            for index in range(HALF_LIFE_COUNT):
                value += expert_weights[index] * matrices[index, i, j]
            out[i, j] = out[j, i] = value
        out[i, i] = 1.0


@kernel_helper
def _compute_regrets(equicorrelations: Floats, count: int, scratch: CorrelationScratch) -> None:
    """Write the derivative of the log-likelihood of z, from the combined matrix R to each expert.

    With u = R^-1 z, it is the sum over a > b of (u_a u_b - R^-1_ab) (expert_ab - R_ab).
    """
    matrices, _, combined, factor, inverse, vectors, present, regrets = scratch
    present = present[:count]
    z, whitened, precision_z = vectors[0], vectors[1], vectors[2]
    ridge = 1e-9
    while not _factor_cholesky(combined, present, ridge, factor):
        ridge = max(2 * ridge, 0.02)
    # Row a of `inverse` is column a of the factor's inverse, from entry a on.
    for b in range(count):
        for a in range(b):
            inverse[a, b] = -_compute_dot_product(factor[b, a:b], inverse[a, a:b]) * factor[b, b]
        inverse[b, b] = factor[b, b]
        whitened[b] = (z[b] - _compute_dot_product(factor[b, :b], whitened[:b])) * factor[b, b]
    for k in range(EXPERT_COUNT):
        regrets[k] = 0.0
    total, baseline = 0.0, 0.0
    for a in range(count):
        precision_z[a] = _compute_dot_product(inverse[a, a:count], whitened[a:count])
        for b in range(a):
            gradient = precision_z[a] * precision_z[b] - _compute_dot_product(
                inverse[a, a:count], inverse[b, a:count]
            )
            total += gradient
            baseline += gradient * combined[present[a], present[b]]
            for index in range(HALF_LIFE_COUNT):
                regrets[index] += gradient * matrices[index, present[a], present[b]]
    regrets[RECENT], regrets[UNDECAYED] = total * equicorrelations[0], total * equicorrelations[1]
    for k in range(EXPERT_COUNT):
        regrets[k] -= baseline


@kernel_helper
def _factor_cholesky(matrix: Floats, present: Ints, ridge: float, factor: Floats) -> bool:
    """Factor the present assets' block, with reciprocals on the diagonal. False if it fails."""
    for a in range(len(present)):
        for b in range(a):
            entry = matrix[present[a], present[b]] - _compute_dot_product(
                factor[a, :b], factor[b, :b]
            )
            factor[a, b] = entry * factor[b, b]
        pivot = 1 + ridge - _compute_dot_product(factor[a, :a], factor[a, :a])
        if pivot <= ridge / 2:
            return False
        factor[a, a] = 1 / np.sqrt(pivot)
    return True


@inline_helper
def _compute_dot_product(left: Floats, right: Floats) -> float:
    total, pairs = 0.0, len(left) // (2 * VECTOR_WIDTH)
    if pairs:
        even = odd = broadcast(0.0)  # two sums, to hide the latency of the addition
        for k in range(0, 2 * pairs, 2):
            even = even + load_vector(left, k) * load_vector(right, k)
            odd = odd + load_vector(left, k + 1) * load_vector(right, k + 1)
        total = sum_lanes(even + odd)
    for k in range(2 * VECTOR_WIDTH * pairs, len(left)):
        total += left[k] * right[k]
    return total
