"""The outlier test: compare each value with the envelope of its series' earlier deviations.

A series is one column, over all rows or over one group's. A cell is its rows at one timestamp. For
a cell whose values deviate from the series' center by d, with frequencies f:

    size     = mean(d) ** 2 + sum(f * (d - mean(d)) ** 2)
    envelope = max(size, envelope * 2 ** (-1 / 250))
    center   = center + mean(d) / 4

A deviation is an outlier if d ** 2 > ratio ** 2 * envelope, unless it repeats an earlier outlier.
The state depends on a cell only through its moments and its dominant rows, so moment compression
changes nothing if it keeps those rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Bools, Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel, kernel_helper, reduction_helper

DOMINANT_FRACTION = 0.23  # of a cell's sum of squares; a row with less is never tested by itself
# The values of `ScreenOutput.verdicts`. Zero is an ordinary value.
OUTLIER = 1
EXPLAINED = 2  # beyond the bound, in a row where a constant feature first changes
FIRST_CHANGE = 3  # in a series that had been constant
SUSPECT = 4  # continues a run of extreme values, which the series does not learn from
SHIFT = 5  # ends a run that has lasted too long to be an error

_FAST_RATE, _MEDIUM_RATE, _SLOW_RATE = 1 / 4, 1 / 32, 1 / 256
_FORGETTING_FACTOR = 2 ** (-1 / 250)
_MIN_RATIO, _MAX_RATIO = 2.0, 8.0
_TAIL_SCALE = 3.0  # Gaussian noise has sqrt(envelope) of about 3.5 mean deviations
# In units of the mean deviation, a random walk has an autocovariance of 1.2 and a mean step of 0.7.
# Noise and short cycles have less of the first, and a smooth series has less of the second.
_MIN_WALK_AUTOCOVARIANCE, MIN_WALK_STEP = 0.7, 0.42
_JUMP_FACTOR = 3.0  # a random walk's jump persists, so dropping it doubles its error
_MIN_RUN_RATIO = 3.0  # of a run's first deviation to the bound
_RECURRENCE_HALF_LIFE = 500.0  # in cells
_RECURRENCE_RATIO = 3.0
_MIN_RELATIVE_SIZE = 1e-24  # relative to the squared center; a smaller size is rounding error

SERIES = np.dtype(
    [
        ("cell_count", float),
        ("center", float),
        ("slow_center", float),
        ("envelope", float),
        ("mean_deviation", float),  # the moving average of sqrt(size)
        # Only for a single column, such as the target:
        ("last_deviation", float),  # the latest mean(d)
        ("mean_step", float),  # the moving average of its absolute change
        ("autocovariance", float),  # that of its product with the one before
        ("outlier_deviation", float),  # that of the latest outlier
        ("outlier_cell_count", float),  # `cell_count` just after it
        ("outlier_count", float),  # discounted up to it
        ("run_length", float),  # the suspect cells since then
    ]
)


class ScreenInput(NamedTuple):
    values: Floats  # (columns, rows), NaN where missing
    weight: Floats  # (rows,), as are the next two
    frequency: Floats  # fractional in the surrogate rows of moment compression
    is_explained: Bools
    cell_offsets: Ints  # (cells + 1,)
    cell_series: Ints  # (cells,); a cell whose series has no state is skipped
    min_walk_step: float
    max_run_length: int  # 0 disables `SUSPECT`


class ScreenOutput(NamedTuple):
    verdicts: NDArray[np.int8]  # (columns, rows), initially zero
    replacements: Floats  # (columns, rows), written for outliers only
    has_verdict: Bools  # (columns,)
    centers: Floats  # (leading cells, 2, columns): both centers after each cell, or NaN


def replace_outliers(states: Records, values: Floats, series: Ints) -> Floats:
    """Return `values` with each outlier replaced by its series' center. Each row is one cell."""
    ones, shape = np.ones(len(values)), (1, len(values))
    is_explained, offsets = np.zeros(len(values), bool), np.arange(len(values) + 1)
    out = ScreenOutput(
        np.zeros(shape, np.int8), np.empty(shape), np.zeros(1, bool), np.empty((0, 2, 1))
    )
    screen_cells(
        states,
        ScreenInput(values[None], ones, ones, is_explained, offsets, series, MIN_WALK_STEP, 0),
        out,
    )
    return np.where(out.verdicts[0] == OUTLIER, out.replacements[0], values)


@kernel
def screen_cells(states: Records, inputs: ScreenInput, out: ScreenOutput) -> None:
    """Test each cell in order, and update `states` (series, columns) with the accepted values."""
    values, weight = inputs.values, inputs.weight
    for cell in range(len(inputs.cell_series)):
        start, stop = inputs.cell_offsets[cell], inputs.cell_offsets[cell + 1]
        series = inputs.cell_series[cell]
        if series >= len(states):
            continue
        weight_sum = row_count = 0.0
        for i in range(start, stop):
            weight_sum += weight[i]
            row_count += inputs.frequency[i]
        for column in range(len(values)):
            state = states[series, column]
            mean = values[column, start] - state.center
            size = mean * mean
            if stop - start > 1:
                total, squares = _sum_deviations(
                    values[column, start:stop], weight[start:stop], state.center
                )
                mean = total / weight_sum
                size = mean * mean + max(squares / weight_sum - mean * mean, 0.0) * row_count
            # No d ** 2 exceeds 2 * size, and the ratio is at least 2. NaN fails the comparison.
            if size <= 2 * state.envelope and state.cell_count > 0:
                _update_series(state, mean, size, len(values))
            else:
                _test_cell(state, inputs, column, start, stop, out)
        for column in range(len(values) if cell < len(out.centers) else 0):
            state = states[series, column]
            out.centers[cell, 0, column] = state.center if state.cell_count else np.nan
            out.centers[cell, 1, column] = state.slow_center


@reduction_helper
def _sum_deviations(values: Floats, weight: Floats, center: float) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(values)):
        deviation = values[i] - center
        total += weight[i] * deviation
        squares += weight[i] * deviation * deviation
    return total, squares


@inline_helper
def _update_series(state: Record, mean: float, size: float, column_count: int) -> None:
    state.cell_count += 1
    rate = 1 / state.cell_count if state.cell_count < 1 / _SLOW_RATE else _SLOW_RATE
    state.slow_center += rate * (state.center - state.slow_center + mean)
    state.center += max(rate, _FAST_RATE) * mean
    state.envelope = max(_FORGETTING_FACTOR * state.envelope, size)
    state.mean_deviation += max(rate, _MEDIUM_RATE) * (np.sqrt(size) - state.mean_deviation)
    if column_count == 1:
        previous, state.last_deviation, rate = state.last_deviation, mean, max(rate, _MEDIUM_RATE)
        state.mean_step += rate * (abs(mean - previous) - state.mean_step)
        state.autocovariance += rate * (mean * previous - state.autocovariance)


@kernel_helper
def _test_cell(
    state: Record, inputs: ScreenInput, column: int, start: int, stop: int, out: ScreenOutput
) -> None:
    """Test the cell's dominant rows one by one, and then the mean of the accepted rows."""
    values, verdicts, is_first = inputs.values[column], out.verdicts[column], not state.cell_count
    for i in range(start, stop if is_first else start):
        state.center = state.center if np.isnan(values[i]) else values[i]
    mean, scatter, row_count = _summarize_cell(state, inputs, column, start, stop, 0.0, np.inf, out)
    if not row_count:
        return
    if is_first:
        state.center += mean
        state.slow_center, mean = state.center, 0.0
    outlier_deviation, column_count = 0.0, len(inputs.values)
    if scatter > 0 and mean * mean + scatter > 2 * state.envelope:
        limit = DOMINANT_FRACTION * scatter
        rest_mean, rest_scatter, rest_count = _summarize_cell(
            state, inputs, column, start, stop, mean, limit, out
        )
        shift = rest_mean if is_first else 0.0
        envelope = max(state.envelope, (rest_mean - shift) ** 2 + rest_scatter)
        bound = _compute_bound(state, envelope, state.cell_count + rest_count, inputs)
        for i in range(start, stop):
            deviation = values[i] - state.center - shift
            is_dominant = _is_dominant(inputs, i, values[i] - state.center - mean, limit)
            if is_dominant and abs(deviation) > bound and not _is_repeated(state, deviation):
                verdicts[i] = EXPLAINED if inputs.is_explained[i] else OUTLIER
                out.replacements[column, i], out.has_verdict[column] = state.center + shift, True
                if verdicts[i] == OUTLIER and abs(deviation) > abs(outlier_deviation):
                    outlier_deviation = deviation
        if outlier_deviation:
            state.center += shift
            state.slow_center += shift
            mean, scatter, row_count = _summarize_cell(
                state, inputs, column, start, stop, 0.0, np.inf, out
            )
    verdict = 0
    bound = _compute_bound(state, state.envelope, state.cell_count, inputs)
    if abs(mean) > bound:
        is_run = state.outlier_cell_count == state.cell_count and inputs.max_run_length > 0
        if is_run and abs(state.outlier_deviation) > _MIN_RUN_RATIO * bound:
            state.run_length += 1
            verdict = SUSPECT if state.run_length < inputs.max_run_length else SHIFT
        elif not _is_repeated(state, mean):
            verdict = OUTLIER
            for i in range(start, stop):
                verdict = EXPLAINED if inputs.is_explained[i] else verdict
    elif not is_first and _is_negligible(state, state.envelope):
        verdict = 0 if _is_negligible(state, mean * mean + scatter) else FIRST_CHANGE
    for i in range(start, stop if verdict else start):
        if verdicts[i] != OUTLIER and not np.isnan(values[i]):
            verdicts[i], out.replacements[column, i] = verdict, state.center
            out.has_verdict[column] = True
    if verdict == OUTLIER:
        outlier_deviation = mean
    elif row_count and verdict != SUSPECT:
        _update_series(state, mean, mean * mean + scatter, column_count)
    if outlier_deviation:
        state.outlier_count, state.run_length = _count_recent_outliers(state) + 1, 0
        state.outlier_deviation, state.outlier_cell_count = outlier_deviation, state.cell_count


@kernel_helper
def _summarize_cell(
    state: Record,
    inputs: ScreenInput,
    column: int,
    start: int,
    stop: int,
    cell_mean: float,
    limit: float,
    out: ScreenOutput,
) -> tuple[float, float, float]:
    """Return the mean deviation, scatter and count, without outliers and rows beyond `limit`."""
    mean = scatter = weight_sum = row_count = 0.0
    for i in range(start, stop):
        deviation, weight = inputs.values[column, i] - state.center, inputs.weight[i]
        is_excluded = np.isnan(deviation) or out.verdicts[column, i] == OUTLIER
        if not (is_excluded or _is_dominant(inputs, i, deviation - cell_mean, limit)):
            fraction = weight / (weight_sum + weight)
            scatter += fraction * weight_sum * (deviation - mean) ** 2
            mean += fraction * (deviation - mean)
            weight_sum += weight
            row_count += inputs.frequency[i]
    return mean, scatter / weight_sum * row_count if row_count else 0.0, row_count


@inline_helper
def _is_dominant(inputs: ScreenInput, row: int, deviation: float, limit: float) -> bool:
    return bool(deviation * deviation > limit and inputs.frequency[row] % 1 == 0)


@inline_helper
def _is_negligible(state: Record, size: float) -> bool:
    return bool(size <= _MIN_RELATIVE_SIZE * state.center * state.center)


@kernel_helper
def _compute_bound(
    state: Record, envelope: float, sample_size: float, inputs: ScreenInput
) -> float:
    """Return ratio * sqrt(envelope). The ratio grows with heavy tails, and in small samples."""
    if _is_negligible(state, envelope):
        return np.inf
    tail_ratio = np.sqrt(state.envelope) / (_TAIL_SCALE * state.mean_deviation + 1e-300)
    is_random_walk = (
        state.autocovariance > _MIN_WALK_AUTOCOVARIANCE * state.mean_deviation**2
        and state.mean_step > inputs.min_walk_step * state.mean_deviation
    )
    ratio = min(max(tail_ratio, _MIN_RATIO), _MAX_RATIO) * (_JUMP_FACTOR if is_random_walk else 1)
    # A small sample hides the tails, and any one column's false alarm costs the whole row.
    allowance = (30 / sample_size + 8e3 / sample_size**3) * max(len(inputs.values) / 4, 1.0) ** 0.75
    return float((ratio + allowance) * np.sqrt(envelope))


@kernel_helper
def _count_recent_outliers(state: Record) -> float:
    age = state.cell_count - state.outlier_cell_count
    return float(state.outlier_count * 2.0 ** (-age / _RECURRENCE_HALF_LIFE))


@kernel_helper
def _is_repeated(state: Record, deviation: float) -> bool:
    """Whether the previous cell had an outlier too, or `deviation` resembles recurring ones."""
    if not state.outlier_count:
        return False
    is_similar = 0 < deviation / state.outlier_deviation < _RECURRENCE_RATIO
    is_consecutive = state.outlier_cell_count == state.cell_count
    return bool(is_consecutive or (is_similar and _count_recent_outliers(state) > 1))
