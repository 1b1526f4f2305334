"""The smoothing expert matches a NumPy reference, and other series experts can be registered."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.base.arrays import pad_array
from upweight.base.stored import stored
from upweight.forecast import design as layout
from upweight.forecast.cases import list_all_cases
from upweight.forecast.experts import base, registry
from upweight.forecast.experts.smoothing import SmoothingExpert

HORIZON = 5
RATES = np.array([1.0, 0.75, 0.55, 0.38, 0.24, 0.12, 0.06, 0.03])
SEASONAL_WEIGHTS = np.array([0, 0.5, 1])[:, None]


def compute_weights(count, rate):
    """Return the closed-form weights of a mean that is updated at max(rate, 1 / n)."""
    rates = np.maximum(rate, 1 / np.arange(1, count + 1))
    return rates * np.append(np.cumprod((1 - rates)[::-1])[-2::-1], 1)[:count]


def compute_mean(values, rate):
    return compute_weights(len(values), rate) @ values if len(values) else 0.0


class ReferenceSmoothers:
    """One series with no missing step. Every mean is recomputed from the full history."""

    def __init__(self, period, first_value):
        self.period, self.offset = period, first_value
        self.values, self.lane_indices, self.changes, self.slopes = [], [], [], []
        self.slope_errors, self.index_errors, self.errors = [], [], np.zeros((3, 3, 8))
        self.indices, self.last_outlier, self.ratios = np.zeros((period, 3)), 0.0, []

    def get_scale(self):
        magnitudes = np.abs(self.changes)
        return max(compute_mean(magnitudes, 0.1), 0.2 * compute_mean(magnitudes, 0))

    def get_drifts(self):
        """Return the three shrunk drifts, and the confidence in the slowest."""
        drifts, count = (
            np.array([compute_mean(self.slopes, r) for r in (0.3, 0.1, 0.03)]),
            len(self.slopes),
        )
        if not drifts[2]:
            return drifts, 0.0
        noise = compute_mean(self.slope_errors, 0.1)
        confidence = (1 - 2.0 ** (1 - count)) * drifts[2] ** 2 / (drifts[2] ** 2 + 25 * noise**2)
        return max(count / (count + 3), confidence) * drifts, confidence

    def get_smoothers(self):
        """Return each (drift, seasonal weight, rate) smoother's level, drift and weight."""
        count = len(self.values)
        weights = np.array([compute_weights(count, rate) for rate in RATES])
        (fast, _, slow), confidence = self.get_drifts()
        drifts = np.array([0, slow / 2, (0.45 + 0.05 * confidence) * (slow + fast)])[:, None, None]
        index_means = (weights * np.array(self.lane_indices).T).sum(axis=1)
        levels = weights @ self.values + drifts * (weights @ np.arange(count)[::-1])
        weights = (self.errors + 1e-9) ** -12.0
        return levels - SEASONAL_WEIGHTS * index_means, drifts, weights / weights.sum()

    def add_value(self, observation):
        period, age = self.period, len(self.values) + 1
        value, index = observation - self.offset, self.indices[(age - 1) % period, 1]
        if age > 1:
            levels, drifts, weights = self.get_smoothers()
            expected = (weights * (levels + SEASONAL_WEIGHTS * index)).sum()
            if age > 2 * period + 8:
                value = self.clip_outlier(value, expected)
            self.changes.append(value - self.values[-period if age > period else -1])
            errors = np.abs(value - levels - drifts - SEASONAL_WEIGHTS * index) / self.get_scale()
            self.errors = (
                0.98 * self.errors + (0.3 if period > 1 and age <= 2 * period else 1) * errors
            )
        if age > period:
            if self.slopes:
                slope_error = self.changes[-1] / period - compute_mean(self.slopes, 0.03)
                self.slope_errors.append(abs(slope_error))
            self.slopes.append(self.changes[-1] / period)
        self.values.append(value)
        if age > period > 1:
            self.update_indices(age)
        elif age == period > 1:
            self.indices[:] = (self.values - np.mean(self.values))[:, None]
            # Every lane's adjusted level restarts from the first cycle's mean.
            self.lane_indices = [np.full(8, v - np.mean(self.values)) for v in self.values[:-1]]
        self.lane_indices.append(np.full(8, self.indices[(age - 1) % period, 1]))

    def clip_outlier(self, value, expected):
        magnitudes, residual = np.abs(self.changes), value - expected
        scale = max(compute_mean(magnitudes, 0.1), magnitudes.mean())
        ages = np.arange(len(self.ratios))[::-1]
        limit = scale * np.clip(2 * np.max(self.ratios * 0.998**ages, initial=0), 5, 15)
        self.ratios.append(min(abs(residual), limit) / scale)
        previous, self.last_outlier = self.last_outlier, residual * (abs(residual) > limit)
        if abs(previous) > 15 * scale and 0.5 < residual / previous < 2:
            self.offset, self.last_outlier = self.offset + residual, 0.0
            return expected
        return expected + residual * min(1, (max(limit, 2 * abs(previous)) / abs(residual)) ** 3)

    def update_indices(self, age):
        period, indices = self.period, self.indices[(age - 1) % self.period]
        slope, count = compute_mean(self.slopes, 0.03), age - period
        if count <= period:
            weight = max(count / (count + 2), self.get_drifts()[1])
            indices -= weight * slope * (count - (period + 1) / 2)
        trend = np.mean(self.values[-period:]) + slope * (period - 1) / 2
        residual = self.values[-1] - trend - indices[1]
        self.index_errors.append(abs(residual))
        limit = 3 * compute_mean(self.index_errors, 0.03)
        rates = np.maximum([0.6, 0.3, 0.08], 1 / np.ceil(age / period))
        indices += rates * (indices[1] + np.clip(residual, -limit, limit) - indices)

    def compute_forecasts(self):
        count, leads = len(self.values), np.arange(1, HORIZON + 1)
        levels, drifts, weights = self.get_smoothers()
        (_, _, slow), confidence = self.get_drifts()
        indices = self.indices[(count - 1 + leads) % self.period, 1]
        damped = leads / (1 + (1 - confidence) * 0.035 * (leads + 1))
        ensemble = (weights * levels).sum() + (weights * SEASONAL_WEIGHTS).sum() * indices
        ensemble += (weights * drifts).sum() * damped
        mix = levels[0, 2, [0, 2, 5]] @ [0.45, 0.45, 0.1] + indices + slow * (leads + 1) / 2
        return self.offset + ensemble + 0.2 * (1 - confidence) * (mix - ensemble)


def make_series(period, kind):
    rng, t = np.random.default_rng(period), np.arange(90)
    y = 50 + rng.normal(0, 3, period)[t % period] + rng.normal(size=90)
    extras = {"stationary": 0, "trend": 2 * t, "outlier": 500 * (t == 60), "shift": 500 * (t >= 60)}
    return y + extras[kind]


def run_expert(period, values):
    """Return the expert, the design of its walk-forward forecasts, and its `previous_steps`."""
    expert = SmoothingExpert.create(base.SeriesContext(HORIZON, period, 0), False)
    expert.resize(1)
    steps = np.flatnonzero(~np.isnan(values)).astype(np.int32)
    previous_steps = np.arange(len(values) + HORIZON) - np.array([[period], [1]])
    design = np.empty((len(steps), HORIZON, layout.FIRST_FEATURE_COLUMN + expert.feature_count))
    cases, flat = list_all_cases(len(steps), HORIZON), design.reshape(-1, design.shape[2])
    expert.process_rows(0 * steps, steps, values[steps], previous_steps, cases, flat)
    return expert, design.transpose(1, 2, 0), previous_steps


@pytest.mark.parametrize("period", [1, 4, 7])
@pytest.mark.parametrize("kind", ["stationary", "trend", "outlier", "shift"])
def test_smoothing_expert_matches_reference_at_every_origin(period, kind):
    y = make_series(period, kind)
    expert, design, previous_steps = run_expert(period, y)
    reference, leads = ReferenceSmoothers(period, y[0]), np.arange(HORIZON)
    for origin, value in enumerate(y):
        reference.add_value(value)
        if period <= origin < len(y) - HORIZON:
            actual = design[leads, :, origin + 1 + leads]
            assert_allclose(actual[:, layout.BASE], reference.compute_forecasts(), rtol=1e-9)
            assert_allclose(actual[:, layout.SCALE], reference.get_scale(), rtol=1e-9)
    future, cases = np.empty((HORIZON, design.shape[1])), list_all_cases(1, HORIZON)
    expert.write_features(np.array([0]), len(y) - 1, previous_steps, cases, future)
    assert_allclose(future[:, layout.BASE], reference.compute_forecasts(), rtol=1e-9)


def test_missing_steps_add_staleness_and_keep_scale():
    y = make_series(4, "stationary")
    y[70:73] = np.nan
    design = run_expert(4, y)[1][:, :, 70]  # the row at step 73
    assert design[:, layout.STALENESS].tolist() == [3, 2, 1, 0, 0]
    assert np.ptp(design[:4, layout.SCALE]) == 0


@stored
@dataclass
class LaggedValueExpert:
    """Forecasts the value 23 steps earlier."""

    values: np.ndarray

    @classmethod
    def create(cls, context):
        return cls(np.zeros((0, 500))) if context.horizon <= 23 else None

    def resize(self, series_count, feature_count):
        self.values = pad_array(self.values, series_count, 500)

    def process_rows(self, rows, effects, cases):
        self.values[rows.series, rows.steps] = rows.y
        lagged = self.values[rows.series, rows.steps - 23]
        return np.where(rows.steps >= 23, lagged, np.nan)[cases.rows]

    def refit(self, end_step, elapsed_steps):
        pass

    def compute_forecasts(self, series, origin, x, effects):
        return self.values[series][:, origin + 1 + np.arange(len(x)) - 23].T


def test_registered_expert_improves_forecasts_and_survives_save_and_update(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    y = np.tile(rng.normal(50, 5, (23, 6)), (9, 1)) + rng.normal(0, 0.3, (207, 6))
    t, g = np.indices(y.shape).reshape(2, -1)
    rows = pl.DataFrame({"t": t, "g": g, "y": y.ravel()})
    forecaster = uw.Forecaster("t", "y", group="g", horizon=HORIZON, season=None)
    default_mae = uw.backtest(forecaster, rows).scores()["mae"][0]
    monkeypatch.setattr(registry, "SERIES_EXPERTS", [LaggedValueExpert])

    assert uw.backtest(forecaster, rows).scores()["mae"][0] < 0.25 * default_mae
    forecaster.fit(rows[:600]).save(tmp_path / "lagged.fit")
    updated = uw.load(tmp_path / "lagged.fit").update(rows[600:])
    assert_frame_equal(updated.predict(), forecaster.fit(rows).predict())
