"""Weighted histograms of standardized errors z, with equal bins in z / (|z| + 2)."""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper

BIN_COUNT = 256
_MAX_MEAN_VALUE = 15.0  # bounds the influence of one error on a mean
_GRID = np.linspace(-1, 1, BIN_COUNT + 1).clip(-0.997, 0.997)
EDGES = 2 * _GRID / (1 - np.abs(_GRID))
_CENTRES = ((EDGES[1:] + EDGES[:-1]) / 2).clip(-_MAX_MEAN_VALUE, _MAX_MEAN_VALUE)


@inline_helper
def find_bin(value: float) -> int:
    """Return the bin of a finite `value`."""
    return min(max(int((value / (abs(value) + 2) + 1) * (BIN_COUNT / 2)), 0), BIN_COUNT - 1)


def compute_prior_histogram(scale: float) -> Floats:
    """Return the bin probabilities of a logistic distribution with this mean absolute value."""
    return np.asarray(np.diff(np.tanh(EDGES * np.log(2) / scale)) / 2)


def compute_quantiles(histograms: Floats, probabilities: tuple[float, ...]) -> Floats:
    """Return the (histogram, probability) quantiles of normalized (histogram, bin) weights."""
    cumulative, targets = histograms.cumsum(axis=1), np.array(probabilities)
    bins = (cumulative[:, None, :-1] < targets[:, None]).sum(axis=2)
    rows = np.arange(len(histograms))[:, None]
    excess = (cumulative[rows, bins] - targets) / np.maximum(histograms[rows, bins], 1e-300)
    return np.asarray(EDGES[bins + 1] - excess.clip(0, 1) * (EDGES[bins + 1] - EDGES[bins]))


def compute_floored_means(histograms: Floats, indices: Ints, floors: Floats) -> Floats:
    """Return E[max(z, floors[k])] under each normalized `histograms[indices[k]]`."""
    bins = np.searchsorted(_CENTRES, floors := np.maximum(floors, -_MAX_MEAN_VALUE))
    below = np.zeros((2, len(histograms), BIN_COUNT + 1))
    np.cumsum([histograms, histograms * _CENTRES], axis=2, out=below[:, :, 1:])
    mass, partial_sum = below.reshape(2, -1).take(indices * (BIN_COUNT + 1) + bins, axis=1)
    return np.asarray(below[1, :, -1].take(indices) - partial_sum + mass * floors)
