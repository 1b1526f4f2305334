"""Intermittent demand: the probability of a nonzero value, times a distribution of its size.

The probability is a regression, shared by the panel, on the series' smoothed frequencies of nonzero
values. The size is their smoothed mean, times a shared histogram of past ratios to that mean. Each
position in the cycle multiplies the mean by a factor, which is shrunk towards the panel's. A
series with frequent zeros is forecast this way unless the ordinary forecast has been clearly
better, as it is where the zeros follow a cycle.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.cases import CaseSampler, get_lead_buckets
from upweight.forecast.error_scales import PointForecasts
from upweight.forecast.histograms import (
    BIN_COUNT,
    EDGES,
    compute_floored_means,
    compute_prior_histogram,
    find_bin,
)
from upweight.forecast.panel import PanelRows
from upweight.forecast.state_access import assume_nonnegative, find_ring_index, store_origin_state

_FREQUENCY_RATES = (0.3, 0.08, 0.01)
_PRIOR_COEFFICIENTS = np.array([0.1, 0.3, 0.6, 0.0])  # of the frequencies, and the intercept
_TERM_COUNT = len(_PRIOR_COEFFICIENTS)
_RIDGE = 5.0
_SIZE_RATE = 0.05
_MAX_SIZE_RATIO = 10.0
_MAX_FREQUENCY = 0.9
_MAX_LOSS_MARGIN = 2.0  # in squared sizes; a smaller gain of the ordinary forecast may be chance
# The weights, in nonzero values, of the priors on the seasonal factors.
_SERIES_PRIOR_COUNT, _PANEL_PRIOR_COUNT = 40.0, 20.0
_MAX_SMALL_COUNT, _MAX_LEADING_ZERO_COUNT = 10, 12
_SIZE_LIMITS = (1.2, 1.7, 3.0)  # of the classes of a series of counts; other series are in the last
_PRIOR_HISTOGRAM = 2 * compute_prior_histogram(0.3)
# A series' statistics: the frequencies, then these. _CLASS is 0 if the series is not intermittent.
_SIZE, _CLASS = 3, 4
_STATE_DTYPE = np.dtype(
    [
        ("last_step", "i8"),
        ("count", "f8"),  # rows from the first nonzero value, and some zeros before a small count
        ("nonzero_count", "f8"),
        ("leading_zero_count", "f8"),
        ("has_fractions", "f8"),
        ("own_loss", "f8"),  # decayed squared errors, in squared sizes
        ("ordinary_loss", "f8"),
    ]
)


class _Arrays(NamedTuple):
    """The fields of an `IntermittentDemand`, as a kernel argument."""

    states: Records
    statistics: Floats
    origin_statistics: Floats
    seasonal_sums: Floats
    panel_factors: Floats
    moments: Floats
    histograms: Floats


@stored
@dataclass
class IntermittentDemand:
    """Replaces the mean and the quantiles of the series that it applies to."""

    states: Records  # (series,)
    statistics: Floats  # (series, statistic)
    origin_statistics: Floats  # (series, ring, statistic)
    seasonal_sums: Floats  # (series, period, actual or expected value), in sizes
    panel_factors: Floats  # (period,), as of the last refit
    moments: Floats  # (bucket, term, term + target)
    histograms: Floats  # (size class, bin), of value / size - 1

    @classmethod
    def create_empty(cls, horizon: int, period: int) -> Self:
        return cls(
            np.zeros(0, _STATE_DTYPE),
            np.zeros((0, _CLASS + 1)),
            np.zeros((0, horizon, _CLASS + 1)),
            np.zeros((0, period, 2)),
            np.ones(period),
            np.zeros((horizon.bit_length(), _TERM_COUNT, _TERM_COUNT + 1)),
            np.zeros((len(_SIZE_LIMITS) + 1, BIN_COUNT)),
        )

    @property
    def is_intermittent(self) -> Bools:
        """Whether each series is now forecast as intermittent demand."""
        return self.statistics[:, _CLASS] > 0

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.states, self.statistics, self.origin_statistics, self.seasonal_sums = (
            pad_array(array, series_count, *array.shape[1:]) for array in self._arrays[:4]
        )

    def process_rows(
        self, rows: PanelRows, effects: Floats, points: PointForecasts, sampler: CaseSampler
    ) -> Floats:
        """Learn from the rows, and return the intermittent cases' (mean or spread, case) values.

        The spread, sqrt(mean * size), is near the standard deviation. Other cases get NaN.
        """
        forecasts = np.full((2, len(points.values)), np.nan)
        buckets, weights = get_lead_buckets(sampler.rates.shape[1]), sampler.bucket_weights
        inputs = rows.series, rows.steps, rows.y, effects, points
        _process_rows(self._arrays, buckets, weights, *inputs, forecasts)
        return forecasts

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Update the panel's factors, then decay with a half-life of a quarter of its age."""
        if (self.states["nonzero_count"] == self.states["count"]).all():
            return  # no series has a zero, so nothing has been learned
        actual, expected = self.seasonal_sums.sum(axis=0).T
        # A common bias is left to the regression, so only the differences between positions count.
        self.seasonal_sums[:, :, 1] *= (ratio := (actual.sum() + 1) / (expected.sum() + 1))
        self.panel_factors = (actual + _PANEL_PRIOR_COUNT) / (ratio * expected + _PANEL_PRIOR_COUNT)
        decay = 0.5 ** (elapsed_steps / max(end_step / 4, 8))
        self.moments *= decay
        self.histograms *= decay

    def replace_outputs(
        self,
        series: Ints,
        origin: int,
        effects: Floats,
        probabilities: tuple[float, ...],
        outputs: Floats,
    ) -> None:
        """Overwrite the (lead, series, mean + probability) `outputs` of intermittent series."""
        if not len(columns := np.flatnonzero(self.statistics[series, _CLASS])):
            return
        statistics = self.statistics[series[columns]]
        classes, effects = statistics[:, _CLASS].astype(np.int64) - 1, effects[:, columns]
        ridge = _RIDGE * np.array([1, 1, 1, 50])
        products = self.moments[:, :, -1:] + (ridge * _PRIOR_COEFFICIENTS)[:, None]
        coefficients = np.linalg.solve(self.moments[:, :, :-1] + np.diag(ridge), products)[:, :, 0]
        coefficients = coefficients[get_lead_buckets(len(outputs))]
        frequencies = coefficients[:, :-1] @ statistics[:, :_SIZE].T + coefficients[:, -1:]
        frequencies = frequencies.clip(0.1 * statistics[:, _SIZE - 1] + 1e-12, 1)
        histograms = self.histograms + _PRIOR_HISTOGRAM
        histograms /= histograms.sum(axis=1, keepdims=True)
        ratios = 1 + compute_floored_means(histograms, classes, np.full(len(classes), -1.0))
        positions = (origin + 1 + np.arange(len(outputs)))[:, None] % len(self.panel_factors)
        sums = self.seasonal_sums[series[columns], positions]
        priors = _SERIES_PRIOR_COUNT * self.panel_factors[positions]
        sizes = np.maximum(statistics[:, _SIZE] + effects / frequencies, 0)
        sizes *= (sums[..., 0] + priors) / (sums[..., 1] + _SERIES_PRIOR_COUNT)
        # An effect changes how often a value is nonzero, and its size, by equal factors.
        factors = np.minimum(np.sqrt(sizes / statistics[:, _SIZE]), 1 / frequencies)
        outputs[:, columns, 0] = frequencies * sizes * ratios
        frequencies, sizes = frequencies * factors, sizes / np.maximum(factors, 1e-12)
        size_ranks = 1 - (1 - np.array(probabilities)) / np.maximum(frequencies, 1e-12)[..., None]
        quantiles = np.zeros(size_ranks.shape)
        for k, histogram in enumerate(histograms):
            cumulative = np.append(0, histogram.cumsum())
            quantiles[:, classes == k] = np.interp(size_ranks[:, classes == k], cumulative, EDGES)
        quantiles = sizes[..., None] * np.maximum(1 + quantiles, 0)
        is_count = self.states["has_fractions"][series[columns]] == 0
        quantiles[:, is_count] = np.maximum(quantiles[:, is_count].round(), 1)
        outputs[:, columns, 1:] = quantiles * (size_ranks > 0)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"], shapes["seasonal_periods"][0])
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)
        for statistics in self.statistics, self.origin_statistics:
            shapes.expect_index(int(statistics[..., _CLASS].max(initial=0)), len(_SIZE_LIMITS) + 2)

    @property
    def _arrays(self) -> _Arrays:
        return _Arrays(*(getattr(self, name) for name in _Arrays._fields))


@inline_helper
def _get_frequency(statistics: Floats) -> float:
    return float(0.1 * statistics[0] + 0.3 * statistics[1] + 0.6 * statistics[2])


@inline_helper
def _score_row(
    arrays: _Arrays,
    buckets: Ints,
    lead_weights: Floats,
    i: int,
    step: int,
    row: int,
    value: float,
    effect: float,
    points: PointForecasts,
    out: Floats,
) -> None:
    """Score the cases of a row of series `i`, which has had a zero, and update its factors."""
    state, statistics, cases = arrays.states[i], arrays.statistics[i], points.cases
    ring, position = arrays.origin_statistics[i], find_ring_index(step, len(arrays.panel_factors))
    newest = store_origin_state(ring, statistics, state.last_step, step)
    sums, prior = arrays.seasonal_sums[i, position], arrays.panel_factors[position]
    factor = (sums[0] + _SERIES_PRIOR_COUNT * prior) / (sums[1] + _SERIES_PRIOR_COUNT)
    for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
        lead = cases.leads[case]
        known, weight = ring[newest - lead], lead_weights[int(cases.is_pooled[row]), lead]
        if known[_SIZE] <= 0 or np.isnan(points.values[case]):
            continue
        frequency, unit = _get_frequency(known), max(statistics[_SIZE], value / 4)
        mean = factor * max(frequency * known[_SIZE] + effect, 0.0)
        state.own_loss += weight * ((value - mean) / unit) ** 2
        state.ordinary_loss += weight * ((value - max(points.values[case], 0.0)) / unit) ** 2
        if known[_CLASS] > 0:
            out[0, case], out[1, case] = mean, np.sqrt(mean) * np.sqrt(known[_SIZE])
        if known[_CLASS] > 0 and cases.is_pooled[row]:
            moments = arrays.moments[buckets[lead]]
            for j in range(_TERM_COUNT):
                weighted = weight * known[j] if j < _SIZE else weight
                for k in range(_SIZE):
                    moments[j, k] += weighted * known[k]
                moments[j, _SIZE] += weighted
                moments[j, _TERM_COUNT] += weighted * (value > 0)
            if value > 0 and mean > 0:
                size = np.sqrt(mean / frequency) * np.sqrt(known[_SIZE])
                arrays.histograms[int(known[_CLASS]) - 1, find_bin(value / size - 1)] += weight
    if len(arrays.panel_factors) > 1 and points.is_nonnegative[row]:
        sums[0] += min(value / statistics[_SIZE], _MAX_SIZE_RATIO / 2)
        sums[1] += max(_get_frequency(statistics) + effect / statistics[_SIZE], 0.0)


@kernel
def _process_rows(
    arrays: _Arrays,
    buckets: Ints,
    lead_weights: Floats,
    series: Ints,
    steps: Ints,
    y: Floats,
    effects: Floats,
    points: PointForecasts,
    out: Floats,
) -> None:
    """Score each row's cases, write the intermittent ones to the (2, case) `out`, then learn."""
    for row in range(len(series)):
        i, step, value = assume_nonnegative(series[row]), steps[row], y[row]
        state, statistics = arrays.states[i], arrays.statistics[i]
        if state.nonzero_count < state.count:
            _score_row(
                arrays, buckets, lead_weights, i, step, row, value, effects[row], points, out
            )
        state.last_step = step
        if value == 0 and state.count == 0:
            state.leading_zero_count += 1
            continue
        # Zeros before a small count suggest slow demand; before any other value, a launch.
        if state.count == 0 and value <= _MAX_SMALL_COUNT and value == np.floor(value):
            state.count = min(state.leading_zero_count, _MAX_LEADING_ZERO_COUNT)
        state.count += 1
        if value != 0:
            state.nonzero_count += 1
            state.has_fractions = max(state.has_fractions, value != np.floor(value))
            size = abs(value)
            if state.nonzero_count > 1:
                size = min(size, _MAX_SIZE_RATIO * statistics[_SIZE])
            statistics[_SIZE] += max(_SIZE_RATE, 1 / state.nonzero_count) * (
                size - statistics[_SIZE]
            )
        if 1 < state.nonzero_count == state.count:  # the frequencies stay 1, and the losses 0
            continue
        state.own_loss, state.ordinary_loss = 0.99 * state.own_loss, 0.99 * state.ordinary_loss
        for k in range(_SIZE):
            rate = max(_FREQUENCY_RATES[k], 1 / state.count)
            statistics[k] += rate * ((value != 0) - statistics[k])
        frequency, statistics[_CLASS] = _get_frequency(statistics), 0.0
        margin = (0.6 + 0.4 * frequency) * state.own_loss - state.ordinary_loss
        if frequency < _MAX_FREQUENCY and margin <= _MAX_LOSS_MARGIN and points.is_nonnegative[row]:
            statistics[_CLASS] = 1.0
            for limit in _SIZE_LIMITS:
                statistics[_CLASS] += statistics[_SIZE] > limit or state.has_fractions > 0
