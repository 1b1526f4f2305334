"""Order the levels that first appear at one timestamp by their rows, instead of by their names.

Under `"auto"`, the index of a group or of a category level has small effects: it selects the gate's
fold, the reference level of a penalty, and the levels within a limit. Names must not decide those.
Levels are sorted by descending weight at that timestamp, then by the mean squared z-score of their
numeric features, then by the mean z-score of their label. No key depends on row order or on a
feature's unit, and moment compression preserves each. Names only order levels with equal keys.
"""

from collections.abc import Sequence

import numpy as np

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.data.encoder import NumericFeature
from upweight.pipeline.dataset import TrainingRows

_DECIMAL_COUNT = 6  # of a key; further digits could be rounding error
_MIN_RELATIVE_VARIANCE = 1e-24


def sort_new_levels(
    rows: TrainingRows, features: Sequence[NumericFeature], codes: Ints, first_code: int
) -> Ints | None:
    """Renumber the new levels within each timestamp at which they first appear.

    Parameters
    ----------
    rows, features
        The training rows, and their numeric features.
    codes : (input columns, rows)
        Modified in place. New levels must be numbered by their first timestamp.
    first_code
        The number of levels before `rows`.

    Returns
    -------
    (new levels,) or None
        The previous position of each new level among them, or None if none moved.
    """
    offsets = find_run_offsets(rows.ticks)
    maxima = np.maximum.reduceat(codes, offsets[:-1], axis=1).max(axis=0)
    level_counts = np.maximum.accumulate(np.append(first_code, maxima + 1))
    if not len(times := np.flatnonzero(np.diff(level_counts) > 1)):
        return None
    sizes = offsets[times + 1] - offsets[times]
    starts = sizes.cumsum() - sizes
    row = np.arange(sizes.sum()) + (offsets[times] - starts).repeat(sizes)
    weight = np.ones(len(row)) if rows.weight is None else rows.weight[row]
    labels = _standardize_values(rows.y[row], weight, starts, sizes)
    squares, frame = np.zeros(len(row)), rows.frame[: row[-1] + 1]
    for feature in features:
        values = feature.read_values(frame.get_column(feature.name))[row]
        squares += _standardize_values(values, weight, starts, sizes) ** 2
    column, index = np.nonzero(codes[:, row] >= level_counts[times].repeat(sizes))
    level, new_count = codes[column, row[index]] - first_code, level_counts[-1] - first_code
    weight_sums, *sums = (
        np.bincount(level, weight[index] * values, new_count)
        for values in (1.0, labels[index] * (1 - 2 * column), squares[index])
    )
    new_counts = np.diff(level_counts)
    mean_weights = np.ones(len(maxima))
    mean_weights[times] = np.add.reduceat(weight, starts) / new_counts[times]
    means = sums / np.where(weight_sums > 0, weight_sums, 1)
    keys = np.round([*means, -weight_sums / mean_weights.repeat(new_counts)], _DECIMAL_COUNT)
    order = np.lexsort([*keys, np.arange(len(maxima)).repeat(new_counts)])
    renumbering = np.append(np.arange(first_code), first_code + np.argsort(order))
    np.take(renumbering, codes, out=codes, mode="clip")
    return order


def _standardize_values(values: Floats, weight: Floats, starts: Ints, sizes: Ints) -> Floats:
    """Return each value's z-score within its timestamp, or 0 if it is missing or constant."""
    is_finite = np.isfinite(values)
    values, weight = np.where(is_finite, values, 0.0), weight * is_finite
    with np.errstate(all="ignore"):
        weight_sums = np.add.reduceat(weight, starts)
        means = np.add.reduceat(weight * values, starts) / weight_sums
        deviations = is_finite * (values - means.repeat(sizes))
        variances = np.add.reduceat(weight * deviations**2, starts) / weight_sums
        variances[variances <= _MIN_RELATIVE_VARIANCE * means**2] = np.inf
        return np.nan_to_num(deviations / np.sqrt(variances).repeat(sizes))
