"""Leaks in one column: a relabelled or monotone copy of the target, or informative missingness.

Each check screens the columns on the subsample, and confirms a candidate on every row.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, find_run_offsets
from upweight.data.leakage.sample import (
    SAMPLE_ROW_COUNT,
    LabelledSample,
    encode_column,
    find_missing,
    is_numeric,
    select_indices,
)

_MIN_ROWS_PER_CATEGORY = 5
_MIN_EVENT_COUNT = 8
# With fewer rows, or fewer rows times thresholds, a noisy predictor is often monotone by chance.
_MIN_MONOTONE_ROW_COUNT = 50
_MIN_THRESHOLD_COMPARISONS = 200
_MAX_TESTED_THRESHOLDS = 32
_MAX_HALF_WINDOW = 8


def find_relabelled_copy(sample: LabelledSample, features: Sequence[str]) -> tuple[str, ...]:
    """Return a feature whose values map one to one to the target's classes."""
    labels, y = sample.labels, sample.y
    if is_numeric(labels) and len(set(y[:SAMPLE_ROW_COUNT].tolist())) > 2:
        return ()
    # Nearly every column differs between some two rows of one class.
    first_class = np.flatnonzero(y == y[0])
    indices = first_class[select_indices(len(first_class), 4)].tolist()
    columns = [sample.frame.get_column(name) for name in features]
    if not (columns := [column for column in columns if _is_constant_at(column, indices)]):
        return ()
    counts = labels.unique_counts().sort()
    if not len(counts) <= len(y) / _MIN_ROWS_PER_CATEGORY or counts[:-1].sum() < _MIN_EVENT_COUNT:
        return ()
    sampled_class_count = labels.gather(sample.indices).n_unique()
    for column in columns:
        if (
            column.dtype != pl.Object
            and column.gather(sample.indices).n_unique() == sampled_class_count
            and column.n_unique() == len(counts) == pl.DataFrame([column, labels]).n_unique()
        ):
            return (column.name,)
    return ()


def find_monotone_copy(sample: LabelledSample, features: Sequence[str]) -> tuple[str, ...]:
    """Return a feature that orders the rows exactly as the target does, apart from ties.

    That covers rounding, ranks, clipping, bins and thresholds, applied to either column.
    """
    if len(sample.y) < _MIN_MONOTONE_ROW_COUNT:
        return ()
    for name, x, y in _screen_monotone_pairs(sample, features):
        if _is_monotone(sample, x, y, allows_gaps=False):
            return (name,)
    return ()


def find_informative_missingness(
    sample: LabelledSample, features: Sequence[str]
) -> tuple[str, ...]:
    """Return a feature whose missing values mark a class, or one side of a target threshold."""
    # Rows of a rare class may all lie outside the subsample, but one of them has an extreme label.
    has_nan = dict(zip(sample.numeric_columns, np.isnan(sample.x).any(axis=0), strict=True))
    for name in features:
        if not (has_nan[name] if name in has_nan else sample.frame.get_column(name).has_nulls()):
            continue
        is_missing, y = find_missing(sample.frame.get_column(name)), sample.y
        sampled = is_missing[sample.indices]
        indicator = is_missing.astype(np.float64)
        for side, sampled_side in (is_missing, sampled), (~is_missing, ~sampled):
            is_pure = sampled_side.any() and np.ptp(y[sample.indices][sampled_side]) == 0
            if is_pure and _marks_class(side, y) and _is_oscillating(sample, indicator):
                return (name,)
        if (
            is_numeric(sample.labels)
            and _find_concordant(indicator[sample.indices, None], y[sample.indices])[0]
            and _is_monotone(sample, indicator, y, allows_gaps=True)
        ):
            return (name,)
    return ()


def _is_constant_at(column: pl.Series, indices: list[int]) -> bool:
    return len({repr(column[index]) for index in indices} - {"-0.0"}) <= 1


def _marks_class(is_marked: Bools, y: Floats) -> bool:
    """Return whether the marked rows are all of one label, or most of one minority label."""
    is_class = y == y[is_marked.argmax()]
    marked_count, class_count = is_marked.sum(), is_class.sum()
    if (is_marked & ~is_class).any():
        return False
    is_most_of_minority = class_count <= min(2 * marked_count, len(y) / 2)
    return bool(
        marked_count == class_count
        or (is_most_of_minority and len(y) >= _MIN_THRESHOLD_COMPARISONS)
    )


def _screen_monotone_pairs(
    sample: LabelledSample, features: Sequence[str]
) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield the name, values and labels of each feature that is monotone on the subsample."""
    y, sampled_y, inputs = sample.y, sample.y[sample.indices], set(features)
    is_ordered = is_numeric(sample.labels) or len(np.unique(sampled_y)) == 2
    if is_ordered:
        is_candidate = _find_concordant(sample.x, sampled_y).tolist()
    else:
        is_candidate = [_is_binned(sampled_y, column) for column in sample.x.T]
    for (name, x), is_monotone in zip(sample.numeric_values.items(), is_candidate, strict=True):
        if is_monotone and name in inputs:
            yield name, x, y if is_ordered else _encode_by_mean(y, x)
    for name in features if is_numeric(sample.labels) else ():
        if name in sample.numeric_columns:
            continue
        column = sample.frame.get_column(name)
        if column.dtype != pl.Object and _is_binned(
            encode_column(column.gather(sample.indices)), sampled_y
        ):
            yield name, _encode_by_mean(encode_column(column), y), y


def _find_concordant(x: Floats, y: Floats) -> Bools:
    """Mark the columns of `x` that move only with `y`, or only against it, on the subsample."""
    # Consecutive rows, and each row against the one with the largest label.
    with np.errstate(all="ignore"):
        products = np.vstack(
            [np.diff(x, axis=0) * np.diff(y)[:, None], (x - x[-1]) * (y - y[-1])[:, None]]
        )
    return np.asarray(((products > 0).any(axis=0) != (products < 0).any(axis=0)) & (x[-1] != x[-2]))


def _is_binned(codes: Floats, values: Floats) -> bool:
    """Return whether each of a few codes occupies its own interval of `values`."""
    is_complete = ~np.isnan(codes + values)
    codes = codes[is_complete][np.argsort(values[is_complete])]
    run_codes = codes[find_run_offsets(codes)[:-1]].tolist()
    return 2 <= len(run_codes) == len(set(run_codes)) <= len(codes) / _MIN_ROWS_PER_CATEGORY


def _encode_by_mean(codes: Floats, values: Floats) -> Floats:
    """Replace each code by the mean of its rows' `values`."""
    is_complete, encoded = ~np.isnan(codes + values), np.full(len(codes), np.nan)
    category = np.unique(codes[is_complete], return_inverse=True)[1]
    means = np.bincount(category, values[is_complete]) / np.bincount(category)
    encoded[is_complete] = means[category]
    return encoded


def _is_monotone(sample: LabelledSample, x: Floats, y: Floats, allows_gaps: bool) -> bool:
    """Return whether no pair of rows is discordant, on enough rows to rule out chance."""
    is_complete = np.isfinite(x) & np.isfinite(y)
    if (row_count := int(is_complete.sum())) < _MIN_MONOTONE_ROW_COUNT:
        return False
    sorted_x, sorted_y = x[is_complete], y[is_complete]
    if sorted_x[sorted_y.argmax()] < sorted_x[sorted_y.argmin()]:
        sorted_x = -sorted_x
    order = np.lexsort((sorted_x, sorted_y))
    sorted_x, sorted_y = sorted_x[order], sorted_y[order]
    x_steps, y_steps = np.diff(sorted_x), np.diff(sorted_y)
    threshold_count = np.count_nonzero((x_steps > 0) & (y_steps > 0))
    if (x_steps < 0).any() or row_count * threshold_count < _MIN_THRESHOLD_COMPARISONS:
        return False
    if not (_is_oscillating(sample, x) and _is_oscillating(sample, y)):
        return False
    determines_target = not y_steps[x_steps == 0].any()
    return allows_gaps or determines_target or not _has_gaps(sorted_x, sorted_y)


def _is_oscillating(sample: LabelledSample, values: Floats) -> bool:
    """Return whether `values` both rise and fall within groups.

    Otherwise a common trend, or a difference between groups, explains the association.
    """
    changes = values - sample.shift_within_group(values)
    return bool(min((changes > 0).sum(), (changes < 0).sum()) >= _MIN_EVENT_COUNT)


def _has_gaps(sorted_x: Floats, sorted_y: Floats) -> bool:
    """Return whether the labels are sparse where x steps, compared with either side.

    A threshold cuts through the target's distribution. A cause with a large effect, such as a
    closed shop, separates it into clusters.
    """
    offsets, spacings = find_run_offsets(sorted_x), np.diff(sorted_y)
    resolution, is_gap = spacings[spacings > 0].min(), []
    for index in select_indices(len(offsets) - 2, _MAX_TESTED_THRESHOLDS):
        start, cut, stop = offsets[index : index + 3].tolist()
        sides = sorted_y[start:cut], sorted_y[cut:stop]
        smaller, larger = sorted(map(len, sides))
        half_window = max(min(_MAX_HALF_WINDOW, smaller, larger // 4), 1)
        lag = 2 * half_window - 1
        widths = [np.median(side[lag:] - side[:-lag]) for side in sides if len(side) > lag]
        # A side with a single label adds nothing to the width of the window across the cut.
        expected = max(widths, default=np.inf) / (1 if all(widths) else 2)
        actual = sorted_y[cut + half_window - 1] - sorted_y[cut - half_window]
        is_gap.append(actual > (2 + 3 / half_window) * max(expected, resolution))
    return bool(np.mean(is_gap) > 0.5)
