"""Find outliers among a table's first rows, which have too little history for the online test.

Until the table has 64 rows, they are compared with each other after every timestamp. The model is
trained again whenever the result changes. There are two tests:

- **Range.** A column's extreme lies over 4 ranges of the other values away from them, or further
  if there are over 4 features.
- **Influence.** In least squares with up to 16 numeric features, each row is predicted from the n
  others, by a regression with an intercept per group and k coefficients in all. Its error must be
  twice any of their residuals, and removing it must change their fitted values by a mean square of
  over 0.3 residual variances. Its p-value must be under min(0.01 · h / k, 0.05) for its leverage
  h, which is about k / n in a typical row. A row is exempt if its group, one of its levels, or its
  value of a flag occurs under 4 times.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints

# The window's timestamps follow fewer rows than the first of these, and end before the second.
WINDOW_ROW_COUNT, MAX_WINDOW_ROW_COUNT = 63.5, 100.5
MAX_REGRESSOR_COUNT = 16
_GAP_RATIO = 4.0
_MIN_DISTINCT_COUNT = 6  # with fewer values, as in a flag or a sparse count, a range means little
_MIN_LEVEL_COUNT, _MIN_DEGREES_OF_FREEDOM = 3.5, 4.5
_MIN_ERROR_RATIO, _MIN_INFLUENCE = 2.0, 0.3
_FALSE_ALARM_RATE, _MAX_P_VALUE = 0.01, 0.05
_MIN_FEATURE_SCORE = 4.0  # in standard deviations; a nearer feature leaves the label at fault
_TOLERANCE = 1e-6  # relative; a smaller singular value or residual may be rounding error


class InitialRows(NamedTuple):
    """The rows of the window, in time order."""

    values: Floats  # (rows, 1 + features): the labels, then the features; NaN is not tested
    ticks: Floats
    frequency: Floats
    group: Ints


def find_extreme_values(rows: InitialRows, row_counts: Ints) -> Bools:
    """Run the range test on the first `row_counts` rows. Return (prefixes, rows, 1 + features).

    An extreme that occurs at two timestamps is not an outlier. Neither is any value of a row with
    an extreme label and an extreme flag or sparse count, which may explain it.
    """
    is_known = np.arange(len(rows.ticks))[:, None] < row_counts[:, None, None]
    values = np.where(is_known, rows.values, np.nan)
    is_extreme, has_range = np.zeros(values.shape, bool), np.zeros(values[:, :1].shape, bool)
    # Any one feature's false alarm costs the whole row.
    gap_ratios = np.full(values.shape[2], _GAP_RATIO * max((values.shape[2] - 1) / 4, 1) ** 0.375)
    gap_ratios[0] = _GAP_RATIO
    for signed in values, -values:
        maximum, minimum = np.fmax.reduce(signed, axis=1), np.fmin.reduce(signed, axis=1)
        is_maximum = signed == maximum[:, None]
        second = np.fmax.reduce(np.where(is_maximum, np.nan, signed), axis=1)
        for prefix, column in np.argwhere(maximum - second > gap_ratios * (second - minimum)):
            is_selected = is_maximum[prefix, :, column]
            if not np.ptp(rows.ticks[is_selected]):
                is_extreme[prefix, :, column] |= is_selected
                has_range[prefix, 0, column] = _has_range(values[prefix, :, column])
    is_explained = is_extreme[..., 0] & (is_extreme & ~has_range)[..., 1:].any(axis=2)
    return np.asarray(is_extreme & has_range & ~is_explained[..., None])


def find_influential_rows(rows: InitialRows, is_used: Bools) -> list[tuple[int, int, int]]:
    """Run the influence test on each subset of `is_used` (subsets, rows).

    Return the subset, the row and the column at fault of each outlier.
    """
    is_missing = np.isnan(rows.values)
    has_values = is_used @ ~is_missing
    weight = rows.frequency * (is_used & ~(has_values @ is_missing.T))
    values = np.where((weight[..., None] > 0) & ~is_missing, rows.values, 0.0)
    is_same_group = (rows.group[:, None] == rows.group) * (weight[..., None] > 0)
    with np.errstate(all="ignore"):
        hat = is_same_group / np.maximum(is_same_group @ weight[..., None], 1e-300)
        deviations = values - hat @ (weight[..., None] * values)
        is_varied = np.abs(deviations).max(axis=1) > _TOLERANCE**2 * np.abs(values).max(axis=1)
        scales = np.where(is_varied, np.abs(deviations).max(axis=1), np.inf)
        deviations /= scales[:, None]
        x, y = deviations[..., 1:], deviations[..., :1]
        eigenvalues, vectors = np.linalg.eigh(x.mT @ (weight[..., None] * x))
        basis = x @ vectors * np.where(eigenvalues > _TOLERANCE, eigenvalues**-0.5, 0.0)[:, None]
        projection = basis @ basis.mT
        hat += projection
        residual = (y - projection @ (weight[..., None] * y))[..., 0]
        leverage = np.diagonal(hat, axis1=1, axis2=2)
        error, odds = residual / (1 - leverage), leverage / (1 - leverage)
        row_count, rank, total = (
            (weight * each).sum(axis=1, keepdims=True) for each in (1, leverage, residual**2)
        )
        remainder, degrees = np.maximum(total - error * residual, 0.0), row_count - rank - 1
        p_values = 0.3 * (remainder / total) ** (degrees / 2)  # Student's t, near 3 deviations
        is_candidate = (
            (np.abs(weight - 1) < _TOLERANCE)
            & (np.minimum(1 - leverage, total) > _TOLERANCE)
            & (degrees > _MIN_DEGREES_OF_FREEDOM)
            & (p_values < np.minimum(_FALSE_ALARM_RATE * odds / rank, _MAX_P_VALUE))
            & (error * residual * leverage * degrees > _MIN_INFLUENCE * remainder * row_count)
        )
    outliers = []
    for subset, row in np.argwhere(is_candidate).tolist():
        is_other = (weight[subset] > 0) & (np.arange(len(rows.ticks)) != row)
        others = (residual[subset] + hat[subset, row] * error[subset, row])[is_other]
        is_largest = abs(error[subset, row]) > _MIN_ERROR_RATIO * np.abs(others).max()
        is_flag = [not _has_range(column) for column in values[subset, is_other].T]
        levels = np.vstack([rows.group, values[subset].T[is_flag]])
        if is_largest and not is_flag[0] and not has_rare_level(levels, weight[subset], row):
            column = _find_wrong_column(x[subset], weight[subset] * is_other, row)
            outliers.append((subset, row, column))
    return outliers


def has_rare_level(levels: Floats | Ints, frequency: Floats, row: int) -> bool:
    """Return whether any of `levels[:, row]` occurs under 4 times in its row of `levels`."""
    return bool(((levels == levels[:, row, None]) @ frequency < _MIN_LEVEL_COUNT).any())


def replace_outliers(rows: InitialRows, is_outlier: Bools) -> Floats:
    """Return `values` with each outlier replaced by the midrange of the other values so far.

    Later timestamps count only until those have a range, so more rows change no replacement.
    """
    values, others = rows.values.copy(), np.where(is_outlier, np.nan, rows.values)
    last_rows = np.searchsorted(rows.ticks, rows.ticks, side="right") - 1
    high, low = (each.accumulate(others)[last_rows] for each in (np.fmax, np.fmin))
    for row, column in np.argwhere(is_outlier):
        index = row + np.argmax(high[row:, column] > low[row:, column])
        values[row, column] = (high[index, column] + low[index, column]) / 2
    return values


def _has_range(values: Floats) -> bool:
    return len(np.unique(values[~np.isnan(values)])) >= _MIN_DISTINCT_COUNT


def _find_wrong_column(x: Floats, weight: Floats, row: int) -> int:
    """Return 1 + the feature in which `row` is far from the rows with `weight`, or else 0."""
    deviations = x - np.average(x, axis=0, weights=weight)
    variances = np.average(deviations**2, axis=0, weights=weight) + 1e-300
    return int(np.argmax([_MIN_FEATURE_SCORE**2, *(deviations[row] ** 2 / variances)]))
