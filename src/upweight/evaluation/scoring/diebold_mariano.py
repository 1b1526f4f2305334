"""The Diebold-Mariano test of equal predictive accuracy."""

import math

import numpy as np

from upweight.base.arrays import Floats

SIGNIFICANCE_LEVEL = 0.05
MIN_TIMESTAMP_COUNT = 4
_MIN_PERSISTENCE = 0.7  # a lag-1 autocorrelation
_SCALE_WINDOW = 9  # in timestamps


def compare_loss_series(losses: Floats, other_losses: Floats, overlap: int) -> tuple[float, float]:
    """Test whether `losses` and `other_losses` have equal means.

    A stale model's losses can wander over orders of magnitude, so that differences of one sign have
    a huge long-run variance. If the differences are persistent, they are therefore also tested
    relative to the local size of both losses, and that p-value is doubled. This applies only if the
    worse model's losses persist four times as long. A ratio favours a model whose losses are
    usually small, which is then not the one that it declares better.

    Parameters
    ----------
    losses, other_losses : each model's loss at each timestamp.
    overlap : as for `compute_diebold_mariano`.

    Returns
    -------
    The statistic, which is positive if `losses` are lower, and its two-sided p-value.
    """
    differences = other_losses - losses
    statistic, p_value = compute_diebold_mariano(differences, overlap)
    if not 0 < p_value < 1 or _estimate_autocorrelation(differences) < _MIN_PERSISTENCE:
        return statistic, p_value
    better, worse = (losses, other_losses) if statistic > 0 else (other_losses, losses)
    if 1 - _estimate_autocorrelation(worse) > (1 - _estimate_autocorrelation(better)) / 4:
        return statistic, p_value
    window = np.ones(min(_SCALE_WINDOW, len(losses)))
    scales = np.convolve(np.abs(losses) + np.abs(other_losses), window, "same")
    scales /= np.convolve(np.ones(len(losses)), window, "same")
    relative = compute_diebold_mariano(differences / np.where(scales > 0, scales, 1), overlap)
    if relative[0] * statistic > 0 and 2 * relative[1] < p_value:
        return relative[0], 2 * relative[1]
    return statistic, p_value


def compute_diebold_mariano(differences: Floats, overlap: int = 1) -> tuple[float, float]:
    """Test whether the mean loss difference is zero, with a Newey-West variance.

    Parameters
    ----------
    differences : the loss difference at each timestamp.
    overlap : the lead in timestamps, over which prediction errors are correlated.

    Returns
    -------
    The statistic and its two-sided p-value. Both are NaN with too few timestamps.
    """
    time_count = len(differences)
    if time_count < MIN_TIMESTAMP_COUNT or not np.isfinite(differences).all():
        return math.nan, math.nan
    if not differences.any():
        return 0.0, 1.0
    scaled = differences / np.abs(differences).max()
    centered = scaled - scaled.mean()
    bandwidth = select_bandwidth(centered, overlap)
    # The Bartlett estimate is the mean square of moving sums, which is O(n) at any bandwidth.
    sums = np.cumsum(np.concatenate([np.zeros(bandwidth), centered, np.zeros(bandwidth - 1)]))
    moving_sums = sums[bandwidth:] - sums[:-bandwidth]
    # Centering costs about one bandwidth of observations.
    variance = float(moving_sums @ moving_sums) / bandwidth / (time_count - bandwidth) / time_count
    if variance == 0:
        return math.copysign(math.inf, scaled.mean()), 0.0
    statistic = float(scaled.mean()) / math.sqrt(variance)
    degrees_of_freedom = min(time_count - 1, round(1.5 * time_count / bandwidth))
    return statistic, _compute_t_p_value(statistic, degrees_of_freedom)


def select_bandwidth(centered: Floats, overlap: int) -> int:
    """Return the Newey-West lag count plus one: Andrews' AR(1) rule, but covering `overlap`."""
    time_count, rho = len(centered), _estimate_autocorrelation(centered)
    rho = min(max(rho + (1 + 3 * rho) / time_count, 0.0), 0.99)  # small-sample bias correction
    andrews = 1.1447 * (4 * rho**2 / (1 - rho**2) ** 2 * time_count) ** (1 / 3)
    return max(min(math.ceil(max(andrews, 1.5 * (overlap - 1) + 1)), time_count // 3), 1)


def _estimate_autocorrelation(values: Floats) -> float:
    centered = values - values.mean()
    centered /= np.abs(centered).max() or 1.0
    return float(centered[1:] @ centered[:-1]) / (float(centered @ centered) or 1.0)


def _compute_t_p_value(statistic: float, degrees_of_freedom: int) -> float:
    """Sum the finite series of Student's t: importing SciPy takes longer than a small backtest."""
    if degrees_of_freedom > 2000:
        return math.erfc(abs(statistic) / math.sqrt(2))
    angle = math.atan(abs(statistic) / math.sqrt(degrees_of_freedom))
    is_odd, cosine = degrees_of_freedom % 2, math.cos(angle)
    indices = np.arange(1 + is_odd, degrees_of_freedom - 2, 2)
    terms = np.cumprod(indices / (indices + 1) * cosine**2)
    series = math.sin(angle) * (1 + float(terms.sum())) if degrees_of_freedom > 1 else 0.0
    return max(1 - ((angle + cosine * series) * 2 / math.pi if is_odd else series), 0.0)
