"""The distribution of a forecast's error: a scale for each case, and a shape for each lead bucket.

`error_scales` defines the scale. The shape is a histogram of error / scale, kept apart by how close
the forecast is to zero.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.calibrator import ConformalCalibrator
from upweight.forecast.cases import CaseSampler, get_lead_buckets
from upweight.forecast.design import AGE, ERROR_SCALE, STALENESS
from upweight.forecast.error_scales import (
    CLASS_COUNT,
    FEATURE_COUNT,
    PADDED_COUNT,
    PRIOR_COEFFICIENTS,
    RATIO,
    CaseBuffer,
    ErrorArrays,
    PointForecasts,
    compute_scales,
    learn_errors,
)
from upweight.forecast.gram import GramScratch
from upweight.forecast.histograms import (
    BIN_COUNT,
    compute_floored_means,
    compute_prior_histogram,
    compute_quantiles,
)
from upweight.forecast.panel import PanelRows

_RIDGE = 10.0
_AGE_PER_HALF_LIFE = 6
_PRIOR_HISTOGRAM = 3 * compute_prior_histogram(1.0)
_BORROWED_WEIGHT = 200.0  # of the other buckets and classes, in each histogram


@stored
@dataclass
class ErrorDistribution:
    """Turns typical values into means and quantiles."""

    last_steps: Ints  # (series,)
    statistics: Floats  # (series, statistic)
    origin_statistics: Floats  # (series, ring, statistic)
    counts: Floats  # (series, bucket)
    profiles: Floats  # (series, period, error sum or weight sum)
    panel_ratios: Floats  # (bucket,), as of the last refit, as is `coefficients`
    coefficients: Floats  # (bucket, feature)
    moments: Floats  # (bucket, feature * padded feature)
    histograms: Floats  # (bucket, class, bin)

    @classmethod
    def create_empty(cls, horizon: int, period: int) -> Self:
        bucket_count = horizon.bit_length()
        return cls(
            np.zeros(0, np.int64),
            np.zeros((0, 2 + 2 * bucket_count)),
            np.zeros((0, horizon, 2 + 2 * bucket_count)),
            np.zeros((0, bucket_count)),
            np.zeros((0, period, 2)),
            np.sqrt(_get_bucket_leads(bucket_count)),
            np.tile(PRIOR_COEFFICIENTS, (bucket_count, 1)),
            np.zeros((bucket_count, FEATURE_COUNT * PADDED_COUNT)),
            np.zeros((bucket_count, CLASS_COUNT, BIN_COUNT)),
        )

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        for name in "last_steps", "statistics", "origin_statistics", "counts", "profiles":
            array = getattr(self, name)
            setattr(self, name, pad_array(array, series_count, *array.shape[1:]))

    def process_rows(
        self, rows: PanelRows, points: PointForecasts, sampler: CaseSampler, sparse: Floats
    ) -> Floats:
        """Learn from walk-forward `points`, and return the scale that each had at its origin.

        Unless every row is pooled, that is its reference. A case whose row is not pooled updates
        only its series. So does one that is not NaN in the (mean or spread, case) `sparse`, which
        then replaces its value and its scale.
        """
        scales, inputs = np.zeros(len(points.values)), (rows.series, rows.steps, rows.y, points)
        learn_errors(self._get_arrays(), sampler, *inputs, sparse, *self._scratch, scales)
        return scales

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Update what the panel shares, then decay it with a half-life in proportion to its age."""
        leads = _get_bucket_leads(len(self.panel_ratios))
        weights = np.minimum(self.counts.T / leads[:, None], 1, order="C")
        ratio_sums = np.vecdot(weights, self.statistics[:, RATIO::2].T)
        self.panel_ratios = (ratio_sums + 0.1 * np.sqrt(leads)) / (weights.sum(axis=1) + 0.1)
        moments = self.moments + 0.1 / len(leads) * self.moments.sum(axis=0)
        moments = moments.reshape(len(leads), FEATURE_COUNT, PADDED_COUNT)
        gram = moments[:, :, :FEATURE_COUNT]
        ridge = _RIDGE * np.sqrt(leads)[:, None, None]
        products = moments[:, :, FEATURE_COUNT, None] + ridge * PRIOR_COEFFICIENTS[:, None]
        solution = np.linalg.solve(gram + ridge * np.eye(FEATURE_COUNT), products)
        self.coefficients = solution[:, :, 0].copy()
        half_life = max(end_step / _AGE_PER_HALF_LIFE, 2 * self.origin_statistics.shape[1], 12)
        self.moments *= 0.5 ** (elapsed_steps / half_life)
        self.histograms *= 0.5 ** (elapsed_steps / half_life)

    def compute_outputs(
        self, series: Ints, origin: int, points: PointForecasts, probabilities: tuple[float, ...]
    ) -> Floats:
        """Return the (case, mean + probability) outputs of the steps after `origin`.

        The median's distance from the typical value, and the mean's from the median, are shrunk
        by the number of independent errors behind them.
        """
        values, arrays = points.values, self._get_arrays()
        scales, strata = np.zeros(len(values)), np.zeros(len(values), np.int64)
        buffer = CaseBuffer.allocate(len(self.moments))
        compute_scales(arrays, series, origin, points, buffer, scales, strata)
        histograms = self.histograms.reshape(-1, BIN_COUNT)
        pooled = histograms.sum(axis=0)
        histograms = histograms + pooled * min(_BORROWED_WEIGHT / (pooled.sum() + 1), 0.5)
        leads = _get_bucket_leads(len(self.panel_ratios)).repeat(CLASS_COUNT)
        counts = histograms.sum(axis=1) / np.sqrt(leads)
        histograms += _PRIOR_HISTOGRAM
        histograms /= histograms.sum(axis=1, keepdims=True)
        quantiles = compute_quantiles(histograms, (0.5, *probabilities))
        time_counts = np.minimum(counts, 2 * origin / leads)
        medians = quantiles[:, 0].copy()
        quantiles -= (medians * 100 / (time_counts + 100))[:, None]
        outputs = values[:, None] + scales[:, None] * quantiles.take(strata, axis=0)
        has_floor = points.is_nonnegative[points.cases.rows] & (scales > 0)
        floors = np.divide(
            -outputs[:, 0], scales, out=np.full(len(values), -np.inf), where=has_floor
        )
        skews = (
            compute_floored_means(histograms, strata, floors + medians[strata]) - medians[strata]
        )
        outputs[:, 0] += scales * skews * (counts / (counts + 50))[strata]
        return outputs

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"], shapes["seasonal_periods"][0])
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)

    @cached_property
    def _scratch(self) -> tuple[CaseBuffer, GramScratch]:
        return CaseBuffer.allocate(len(self.moments)), GramScratch.allocate(FEATURE_COUNT + 1)

    def _get_arrays(self) -> ErrorArrays:
        buckets = get_lead_buckets(self.origin_statistics.shape[1])
        return ErrorArrays(buckets, *(getattr(self, name) for name in ErrorArrays._fields[1:]))


def compute_symmetric_outputs(
    calibrator: ConformalCalibrator, points: PointForecasts, probabilities: tuple[float, ...]
) -> Floats:
    """Return a format 1 fit's (case, prediction + probability) outputs, symmetric about a point."""
    design, leads, values = points.design, points.cases.leads, points.values
    scales = design[:, ERROR_SCALE] * np.sqrt(1 + design[:, STALENESS] / (leads + 1))
    scales = np.where(
        (scales == 0) & (design[:, AGE] - design[:, STALENESS] == 1), abs(values), scales
    )
    all_leads = np.arange(len(calibrator.lead_steps))
    offsets = np.zeros((len(all_leads), 1 + len(probabilities)))
    for column, probability in enumerate(probabilities, 1):
        if level := round(abs(2 * probability - 1), 12):
            widths = calibrator.process_residuals(
                np.empty(0), np.empty((0, len(all_leads))), None, 0 * all_leads, all_leads, [level]
            )[:, 0]
            default = 1.25 * np.sqrt(all_leads + 1) * NormalDist().inv_cdf((1 + level) / 2)
            offsets[:, column] = np.sign(probability - 0.5) * np.where(
                np.isnan(widths), default, widths
            )
    return np.asarray(values[:, None] + scales[:, None] * offsets[leads])


@cache
def _get_bucket_leads(bucket_count: int) -> Floats:
    """Return the mean number of steps ahead in each bucket."""
    return 1.5 * 2.0 ** np.arange(bucket_count) - 0.5
