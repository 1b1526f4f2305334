"""The regression behind the features' effects, which must not mistake the season for them.

It has two sources of evidence. Innovations show how the target changed from earlier cycles when a
feature did, so they say nothing about a feature that repeats every cycle. In a long cycle, the
seasonal profile does: a spike at the feature's position, where the profile is otherwise smooth.

In both, noise that the series share at one step counts once, not once per series.
"""

from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.jit import kernel

HINGE_COUNT, HARMONIC_COUNT = 3, 4
FLEXIBLE_TERM_COUNT = HINGE_COUNT + HARMONIC_COUNT
_NOISE_VARIANCE = 2.0  # of a weighted innovation, allowing for some autocorrelation
_ITERATION_COUNT = 6
_PROFILE_WEIGHT = 0.4  # neighbouring second differences are correlated
_MIN_PROFILE_VARIANCE = 0.25  # in squared mean absolute second differences
_MIN_ROUGHNESS = 0.005  # of a term: the variance of its second differences over its own
_MIN_SIZE_VARIANCE = 0.05  # relative; series of more similar sizes say little about b
_MAX_LEVERAGE = 15.0  # in mean absolute second differences


def solve_slopes(moments: Floats, flexible_count: int) -> Floats:
    """Return the (term,) slopes, given the (target + term, target + term) `moments`."""
    width = len(moments)
    slopes, scratch = np.zeros(width - 1), (np.empty((3, width, width)), np.empty((4, width)))
    _solve_slopes(moments, flexible_count, *scratch, slopes)
    return slopes


def compute_design_effect(total: Floats, within: Floats, counts: Floats, slopes: Floats) -> float:
    """Return the residuals' mean square between steps over that within steps, and at least 1.

    `total` and `within` are moments, and `counts` has their degrees of freedom.
    """
    vector = np.append(1.0, -slopes)
    total_sum, within_sum = (float(vector @ each @ vector) for each in (total, within))
    within_variance = (within_sum + _NOISE_VARIANCE) / (counts[1] + 1)
    between_variance = (total_sum - within_sum) / max(counts[0] - counts[1], 1)
    return float(max(between_variance / max(within_variance, 0.01), 1.0))


def compute_seasonal_penalties(variances: Floats) -> Floats:
    """Return (target + term,) ridges, given the (series, target + term) profiles' `variances`.

    Under this prior, a term's seasonal effect is no larger than the target's whole season.
    """
    variances = variances[variances[:, 0] > 0]
    ratios = (variances / variances[:, :1]).sum(axis=0) / max(len(variances), 1)
    return np.asarray(_NOISE_VARIANCE * ratios)


def fit_gain_prior(sizes: Floats, noise: Floats, cross_sums: Floats, square_sums: Floats) -> Floats:
    """Return the intercept and slope of gain = 1 + b (size / mean size - 1), with b in [0, 1).

    Effects are equal across series at b = 0, and proportional to their sizes at b = 1. b is shrunk
    towards the value that fits the series' `noise`, which is infinite where unknown. The (series,)
    sums are of predicted times actual effects and of squared predicted ones, over noise^2.
    """
    weights = square_sums if square_sums.any() else noise**-2.0
    if not weights @ sizes > 0:
        return np.array([1.0, 0.0])
    mean_size = float(weights @ sizes / weights.sum())
    excess, prior = sizes / mean_size - 1, 0.0
    if (weights := weights / weights.sum() * np.isfinite(noise)).any():
        noise = np.where(weights > 0, noise, 0.0)
        relative_noise = noise / (weights @ noise / weights.sum()) - 1
        size_variance = float(weights @ excess**2) + _MIN_SIZE_VARIANCE
        prior = float(weights @ (relative_noise * excess)) / size_variance
    fraction = float(cross_sums @ excess) + _NOISE_VARIANCE * prior
    fraction /= float(square_sums @ excess**2) + _NOISE_VARIANCE
    fraction = min(max(fraction, 0.0), 1 - 1e-6)  # every gain is positive
    return np.array([1 - fraction, fraction / mean_size])


class ProfileSamples(NamedTuple):
    """The second differences of the seasonal profiles, as weighted samples."""

    values: Floats  # (series, position, target + term)
    weights: Floats  # (series, position)

    @classmethod
    def from_indices(
        cls, indices: Floats, is_observed: Bools, variances: Floats, slopes: Floats
    ) -> Self:
        """Difference the (series, period, target + term) `indices` where they are observed.

        `variances` are those of the profiles. A term with a smooth profile is zeroed, and its
        effect at `slopes` is subtracted from the target.
        """
        is_valid = is_observed & np.roll(is_observed, 1, 1) & np.roll(is_observed, -1, 1)
        values = indices - (np.roll(indices, 1, 1) + np.roll(indices, -1, 1)) / 2
        values *= is_valid[..., None]
        counts = np.maximum(is_valid.sum(axis=1, keepdims=True), 1)
        squares = np.einsum("ipj,ipj->ij", values, values) / counts
        is_rough = (squares > _MIN_ROUGHNESS * variances) & (variances > 0)
        scales = np.abs(values[..., 0]).sum(axis=1, keepdims=True) / counts
        is_valid &= (scales > 0) & (variances[:, :1] > 0)
        scales = np.maximum(scales, np.abs(values[..., 1:] @ slopes) / _MAX_LEVERAGE)
        values[..., 0] -= np.matvec(values[..., 1:], slopes * ~is_rough[:, 1:])
        values[..., 1:] *= is_rough[:, None, 1:]
        return cls(values, np.where(is_valid, scales, np.inf) ** -2.0)

    def compute_moments(self, slopes: Floats, gains: Floats) -> Floats:
        """Return the (target + term, target + term) moments, over the residuals' variance.

        The variance of the panel's mean profile is estimated from its median residual at `slopes`,
        so a season that is rough at most positions gives little evidence. Targets are divided by
        the (series,) `gains`.
        """
        values, weights = self.values.copy(), self.weights * gains[:, None] ** 2
        values[..., 0] /= gains[:, None]
        sums = weights.sum(axis=0)
        between = np.einsum("ip,ipj->pj", weights, values)[sums > 0] / sums[sums > 0, None] ** 0.5
        weighted = (values * np.sqrt(weights)[..., None]).reshape(weights.size, 1 + len(slopes))
        residuals = np.abs(between @ np.append(1.0, -slopes)) if len(between) else 0.0
        variance = max((1.48 * np.median(residuals)) ** 2, _MIN_PROFILE_VARIANCE)
        shared = between.T @ between
        within = (weighted.T @ weighted - shared) / (np.pi / 2)
        return np.asarray(_PROFILE_WEIGHT * (within + shared / variance))

    def compute_gain_sums(self, slopes: Floats) -> Floats:
        """Return the (cross or square, series) sums that `fit_gain_prior` takes."""
        predicted = self.values[..., 1:] @ slopes
        products = predicted * np.array([self.values[..., 0], predicted])
        return np.asarray(_PROFILE_WEIGHT * (self.weights * products).sum(axis=2))


@kernel
def _solve_slopes(
    moments: Floats, flexible_count: int, matrices: Floats, vectors: Floats, slopes: Floats
) -> None:
    """Write the (term,) ridge solution, with penalties that maximize the evidence.

    Terms are scaled to a unit sum of squares. Each feature has its own penalty, and a flexible
    column's hinges share one, as do its harmonics. MacKay's update for such a group is
    penalty = noise variance * sum(1 - penalty * inverse diagonal) / sum(slope^2).
    With n features, it is multiplied by 1.5 log(n) if that exceeds 1, against false effects.
    """
    count, gram, factor, inverse = len(slopes), matrices[0], matrices[1], matrices[2]
    norms, ridges, counts, projected = vectors[0], vectors[1], vectors[2], vectors[3]
    varying_count = 0.0
    for j in range(count):
        square = moments[j + 1, j + 1]
        norms[j] = 1 / np.sqrt(square) if square > 0 else 0.0
        ridges[j] = 0.1 if j < flexible_count else 0.01
        varying_count += j >= flexible_count and square > 0
        gram[count, j] = norms[j] * moments[0, j + 1]
        for k in range(j + 1):
            gram[j, k] = moments[j + 1, k + 1] * norms[j] * norms[k]
    threshold = _NOISE_VARIANCE * max(1.5 * np.log(max(varying_count, 1.0)), 1.0)
    for _ in range(_ITERATION_COUNT):
        for j in range(count):  # row j of the Cholesky factor L, and column j of inverse(L)'
            for k in range(j + 1):
                total = gram[j, k]
                for m in range(k):
                    total -= factor[j, m] * factor[k, m]
                root = np.sqrt(max(total, 0.0) + ridges[j]) if k == j else factor[k, k]
                factor[j, k] = root if k == j else total / root
            inverse[j, j], projected[j] = 1 / root, gram[count, j] / root
            for k in range(j):
                total = 0.0
                for m in range(k, j):
                    total -= factor[j, m] * inverse[k, m]
                inverse[k, j] = total / root
                projected[j] += inverse[k, j] * gram[count, k]
        for j in range(count):
            slopes[j], counts[j] = 0.0, 1.0
            for k in range(j, count):
                slopes[j] += inverse[j, k] * projected[k]
                counts[j] -= ridges[j] * inverse[j, k] ** 2
        start = 0
        while start < count:
            size = HARMONIC_COUNT if start % FLEXIBLE_TERM_COUNT else HINGE_COUNT
            size, minimum = (size, 0.003) if start < flexible_count else (1, 1e-6)
            total, square = 0.0, 1e-12
            for j in range(start, start + size):
                total, square = total + counts[j], square + slopes[j] ** 2
            for j in range(start, start + size):
                ridges[j] = min(max(threshold * total / square, minimum), 1e4)
            start += size
    for j in range(count):
        slopes[j] *= norms[j]
