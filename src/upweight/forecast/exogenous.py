"""The effects of features known in advance: subtracted before smoothing, and added back after.

The target and every term pass through the same seasonal filter. Regressing the target's
innovations on the terms' innovations keeps level and seasonality out of the slopes. A term that
repeats every cycle has innovations of exactly zero.

Until an effect is learned, the smoothers take it for seasonality. The effects that were subtracted
pass through the filter too, which gives the amount to remove from the smoothers' seasonal indices.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, find_run_offsets, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.effect_filter import (
    STATISTICS_DTYPE,
    FilterState,
    TermBasis,
    add_shared_effects,
    centre_gains,
    compute_harmonics,
    filter_rows,
    weight_rows,
)
from upweight.forecast.effect_regression import (
    FLEXIBLE_TERM_COUNT,
    ProfileSamples,
    compute_design_effect,
    compute_seasonal_penalties,
    fit_gain_prior,
    solve_slopes,
)
from upweight.forecast.panel import PanelRows

_HALF_LIFE_CYCLES, _MIN_HALF_LIFE = 25, 500
_REFIT_CYCLES = 10
_UNDECAYED_WEIGHT = 0.1  # keeps the effect of an event that is rarer than the half-life
_MIN_PROFILE_PERIOD = 26  # in a shorter cycle, a spike at one position is ordinary seasonality


@stored
@dataclass
class ExogenousEffects:
    """effect = gain[series] * slopes . (terms - means[series]), with slopes shared by the panel."""

    flexible_columns: Ints
    moments: Floats  # (decayed or undecayed, target + term, target + term)
    within_moments: Floats  # likewise, of the deviations from each step's weighted mean
    sample_counts: Floats  # the degrees of freedom of those two
    step_mean: Floats  # (step + weight + target + term,): the latest step's innovations so far
    profile_moments: Floats  # (target + term, target + term), with the priors, at the last refit
    gain_prior: Floats  # the intercept and slope of a series' expected gain, given its mean
    slopes: Floats  # (term,)
    statistics: Records  # (series,)
    deviations: Floats  # (series, flexible column): the mean absolute deviation
    is_numeric: Bools  # (series, flexible column): whether a value was neither 0 nor 1
    means: Floats  # (series, target + term)
    levels: Floats  # (series, subtracted effect + target + term)
    seasonal_indices: Floats  # (series, period, subtracted effect + target + term)
    position_counts: Floats  # (series, period)
    refit_step: int = 0

    @classmethod
    def create_empty(cls, period: int, flexible_columns: tuple[int, ...]) -> Self:
        return cls(
            np.array(flexible_columns, dtype=np.int64),
            np.zeros((2, 1, 1)),
            np.zeros((2, 1, 1)),
            np.zeros(2),
            np.zeros(3),
            np.zeros((1, 1)),
            np.array([1.0, 0.0]),
            np.zeros(0),
            np.zeros(0, STATISTICS_DTYPE),
            np.zeros((0, len(flexible_columns))),
            np.zeros((0, len(flexible_columns)), dtype=bool),
            np.zeros((0, 1)),
            np.zeros((0, 2)),
            np.zeros((0, period, 2)),
            np.zeros((0, period)),
        )

    @property
    def feature_count(self) -> int:
        return len(self.slopes) - self._flexible_term_count

    def get_feature_statistics(self, series: Ints) -> tuple[Floats, Floats]:
        """Return the features' (series, feature) recent means, and a typical positive change."""
        means = self.means[series, 1 + self._flexible_term_count :]
        deviations = 0.01 * np.abs(means)
        deviations[:, self.flexible_columns] = self.deviations[series]
        return means, np.where(deviations > 1e-9 * np.abs(means), deviations, 0.5)

    def resize(self, series_count: int, feature_count: int) -> None:
        """Allocate state for new series and features."""
        period, width = self._period, 1 + self._flexible_term_count + feature_count
        self.moments = pad_array(self.moments, 2, width, width)
        self.within_moments = pad_array(self.within_moments, 2, width, width)
        self.step_mean = pad_array(self.step_mean, 2 + width)
        self.profile_moments = pad_array(self.profile_moments, width, width)
        self.slopes = pad_array(self.slopes, width - 1)
        self.statistics = pad_array(self.statistics, series_count)
        self.deviations = pad_array(self.deviations, series_count, len(self.flexible_columns))
        self.is_numeric = pad_array(self.is_numeric, *self.deviations.shape)
        self.means = pad_array(self.means, series_count, width)
        self.levels = pad_array(self.levels, series_count, 1 + width)
        self.seasonal_indices = pad_array(self.seasonal_indices, series_count, period, 1 + width)
        self.position_counts = pad_array(self.position_counts, series_count, period)

    def compute_effects(self, series: Ints, origin: int, x: Floats) -> Floats:
        """Return the (lead, series) effects of the (lead, series, feature) `x` after `origin`."""
        effects, terms = np.zeros(x.shape[:2]), np.empty(self.means.shape[1])
        if self.feature_count:
            add_shared_effects(self._get_basis(), self.slopes, series, origin, x, terms, effects)
        return np.asarray(effects * self.statistics["gain"][series])

    def process_rows(self, rows: PanelRows, values: Floats) -> Floats:
        """Return each row's effect as estimated before the row, and learn from non-NaN `values`."""
        effects = np.zeros(len(rows))
        if not self.feature_count:
            return effects
        interval, basis = _REFIT_CYCLES * max(self._period, 4), self._get_basis()
        state = self.statistics, self.levels, self.seasonal_indices, self.position_counts
        filters, width = FilterState(*state, self.gain_prior), self.means.shape[1]
        offsets = find_run_offsets(rows.steps // interval)
        buffer, deviations = np.empty((2, np.diff(offsets).max(initial=0), width))
        all_weights, terms = np.zeros(len(rows)), np.empty(width)
        for start, stop in pairwise(offsets.tolist()):
            if (step := int(rows.steps[start]) // interval * interval) > self.refit_step:
                self._update_slopes()
                self._decay_moments(step)
            part, innovations = slice(start, stop), buffer[: stop - start]
            steps, weights = rows.steps[part], all_weights[part]
            inputs = rows.series[part], steps, values[part], rows.x[part]
            filter_rows(
                basis, filters, self.slopes, *inputs, terms, innovations, weights, effects[part]
            )
            count = weight_rows(self.step_mean, steps, weights, innovations, deviations)
            self.moments += innovations.T @ innovations
            self.sample_counts[0] += np.count_nonzero(weights)
            if count:
                self.within_moments += deviations[:count].T @ deviations[:count]
                self.sample_counts[1] += count
        return effects

    def compute_index_shifts(self, series: Ints | slice) -> Floats:
        """Return the (series, period) part of the current effects that was taken for the season."""
        indices, is_observed = self.seasonal_indices[series], self.position_counts[series] > 0
        gains = self.statistics["gain"][series, None]
        shifts = (gains * (indices[..., 2:] @ self.slopes) - indices[..., 0]) * is_observed
        means = shifts.sum(axis=1) / np.maximum(is_observed.sum(axis=1), 1)
        return np.asarray((shifts - means[:, None]) * is_observed)

    def pop_index_shifts(self) -> Floats:
        """Return every series' `compute_index_shifts`, and record them as subtracted."""
        shifts = self.compute_index_shifts(slice(None))
        self.seasonal_indices[..., 0] += shifts
        return shifts

    def refit(self, end_step: int) -> None:
        """Update the priors and slopes, and decay the moments, unless done at `end_step`."""
        if end_step > self.refit_step:
            self._refit_slopes()
            self._decay_moments(end_step)

    def solve_latest(self) -> Self:
        """Return a view whose slopes use every row so far."""
        latest = replace(self, statistics=self.statistics.copy())
        latest._update_slopes()
        return latest

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for column in self.flexible_columns.tolist():
            shapes.expect_index(column, shapes["feature_count"])
        expected = self.create_empty(shapes["seasonal_periods"][0], tuple(self.flexible_columns))
        expected.resize(shapes["group_count"], shapes["feature_count"])
        shapes.expect_like(expected)

    @property
    def _period(self) -> int:
        return int(self.seasonal_indices.shape[1])

    @property
    def _flexible_term_count(self) -> int:
        return FLEXIBLE_TERM_COUNT * len(self.flexible_columns)

    def _decay_moments(self, end_step: int) -> None:
        half_life = max(_HALF_LIFE_CYCLES * self._period, _MIN_HALF_LIFE)
        decay = 0.5 ** ((end_step - self.refit_step) / half_life)
        self.moments[0] *= decay
        if self.sample_counts[1]:
            self.within_moments[0] *= decay
        self.refit_step = end_step

    def _compute_moments(self) -> Floats:
        """Return the innovations' moments, with noise that a step's rows share counted once."""
        fraction = _UNDECAYED_WEIGHT * self.moments[0, 0, 0] / max(self.moments[1, 0, 0], 1e-300)
        moments = self.moments[0] + fraction * self.moments[1]
        if self.sample_counts[1]:
            undecayed = self.moments[1], self.within_moments[1], self.sample_counts
            design_effect = compute_design_effect(*undecayed, self._solve_slopes(moments))
            within = self.within_moments[0] + fraction * self.within_moments[1]
            moments = within + (moments - within) / design_effect
        return np.asarray(moments)

    def _solve_slopes(self, moments: Floats) -> Floats:
        return solve_slopes(moments + self.profile_moments, self._flexible_term_count)

    def _update_slopes(self) -> None:
        self.slopes = self._solve_slopes(self._compute_moments())
        centre_gains(self.statistics, self.means, self.gain_prior)

    def _refit_slopes(self) -> None:
        """Update `profile_moments`, `slopes` and `gain_prior`."""
        moments, statistics, sizes = self._compute_moments(), self.statistics, abs(self.means[:, 0])
        indices, is_observed = self.seasonal_indices[..., 1:], self.position_counts > 0
        variances = _compute_variances(indices, is_observed)
        self.profile_moments = np.diag(compute_seasonal_penalties(variances))
        self.slopes = self._solve_slopes(moments)
        noise = np.where(statistics["noise"] > 0, statistics["noise"], np.inf)
        sums = np.array([statistics["cross_sum"], statistics["square_sum"]]) / noise**2
        if self._period >= _MIN_PROFILE_PERIOD:
            samples = ProfileSamples.from_indices(indices, is_observed, variances, self.slopes)
            gains = self.gain_prior[0] + self.gain_prior[1] * sizes
            self.profile_moments += samples.compute_moments(self.slopes, gains)
            self.slopes = self._solve_slopes(moments)
            sums += samples.compute_gain_sums(self.slopes)
        self.gain_prior = fit_gain_prior(sizes, noise, *sums)
        centre_gains(self.statistics, self.means, self.gain_prior)

    def _get_basis(self) -> TermBasis:
        harmonics = compute_harmonics(self._period)
        return TermBasis(
            self.flexible_columns, harmonics, self.means, self.deviations, self.is_numeric
        )


def _compute_variances(indices: Floats, is_observed: Bools) -> Floats:
    """Return the (series, column) variances over the observed positions; 0 if they are constant."""
    weights = is_observed / np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
    means = np.vecmat(weights, indices)
    variances = np.vecmat(weights, (indices - means[:, None]) ** 2)
    return np.where(variances > 1e-20 * means**2, variances, 0.0)
