"""The covariance under `decay="auto"`: adaptive volatilities around an adaptive correlation.

# Half-lives

Volatilities and correlations are each a weighted average of several estimates. The weights are
learned from the Gaussian likelihood of each next row.

- **Volatility**: The asset's variance at half-lives of 1 to 256 steps and over all history. Further
  estimates scale its long-run variance by the recent ratio of realised to expected variance over
  all assets.
- **Correlation**: Correlations of the standardised returns at half-lives of 4 to 256 steps and over
  all history, one common correlation for all pairs, and zero correlation.

A step is the geometric mean of the gaps between timestamps. Returns are centred on the asset's
all-history mean, and clipped at 20 standard deviations. With 32 assets or more, the correlation
weights are updated once per `1 + assets / 32` timestamps; every row still enters the matrices.

An explicit decay gives the plain weighted covariance, as `np.cov(..., aweights=w)` does. Ages are
counted back from the latest row that is used.

# Holding period

The default predicts the next row, so it moves quickly, and so do portfolio weights taken from it.
With `holding_period="3mo"` (`--holding-period`), no half-life is shorter than three holding
periods, and the experts' weights are smoothed at that half-life. Estimates are still per row.

On daily returns of 17 S&P 500 stocks from 2013 to 2018, daily minimum-variance weights gave:

| Setting | Turnover a year | Volatility a year |
| --- | --- | --- |
| Default | 51 | 12.16% |
| `holding_period="1mo"` | 13 | 12.11% |
| `holding_period="3mo"` | 5.9 | 12.06% |
| `decay=None` | 2.2 | 12.16% |
"""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.progress import track_progress
from upweight.ensemble.mlpol import create_regret_state
from upweight.tracking import correlation, volatility
from upweight.tracking.correlation import (
    EXPERT_COUNT,
    HALF_LIFE_COUNT,
    IDENTITY,
    RECENT,
    UNDECAYED,
    CorrelationInputs,
)
from upweight.tracking.estimator import CovarianceBatch, CovarianceEstimator, project_to_psd

_HALF_RELIABILITY_ROWS = 20.0  # rows after which a late asset's own correlations have weight 1/2
_MIN_HALF_LIFE_IN_HOLDING_PERIODS = 3


class AdaptiveEstimator(CovarianceEstimator):
    """Stores O(1) values per timestamp and asset, and builds a matrix on request."""

    def __init__(
        self, volatilities: Floats, inputs: CorrelationInputs, min_eigenvalues: Floats
    ) -> None:
        super().__init__(inputs.z.shape[1])
        self._volatilities, self._inputs = volatilities, inputs
        self._min_eigenvalues = min_eigenvalues
        self._has_missing_values = bool((inputs.reliability < 1).any())

    def select_assets(self, columns: list[int]) -> AdaptiveEstimator:
        inputs = self._inputs._replace(
            z=self._inputs.z.take(columns, axis=1),
            reliability=self._inputs.reliability.take(columns, axis=1),
        )
        return AdaptiveEstimator(
            self._volatilities.take(columns, axis=1), inputs, self._min_eigenvalues
        )

    def _create_state(self) -> Floats:
        return correlation.create_sums(self._inputs.z.shape[1], self._has_missing_values)

    def _process_rows(self, state: Floats, row_offset: int, row_counts: Ints) -> CovarianceBatch:
        asset_count = self._inputs.z.shape[1]
        out = np.empty((len(row_counts), asset_count, asset_count))
        scratch = correlation.allocate_scratch(asset_count)
        correlation.estimate_correlations(state, self._inputs, row_offset, row_counts, scratch, out)
        volatilities = self._volatilities[row_counts]
        if not (is_varying := volatilities > 0).all():
            out *= is_varying[:, :, None] & is_varying[:, None, :]
            out[:, range(asset_count), range(asset_count)] = 1.0
        if self._has_missing_values:
            project_to_psd(
                out, self._inputs.reliability[row_counts], self._min_eigenvalues[row_counts]
            )
        return CovarianceBatch(volatilities, out)


def fit_adaptive_estimator(
    values: Floats, ticks: Floats, holding_ticks: float | None
) -> tuple[AdaptiveEstimator, dict[str, Floats]]:
    """Return the estimator, and each ensemble's interquartile range of half-lives, in ticks.

    With `holding_ticks`, no half-life is shorter than a few holding periods, and the experts'
    weights are smoothed at that half-life too.
    """
    row_count, asset_count = values.shape
    gaps, sampling_interval = volatility.normalize_gaps(ticks)
    decay_factors = 0.5 ** (gaps[:, None] / volatility.HALF_LIVES)
    min_half_life, smoothing = 0.0, np.zeros(row_count)
    if holding_ticks:
        min_half_life = _MIN_HALF_LIFE_IN_HOLDING_PERIODS * holding_ticks
        smoothing = 0.5 ** (np.diff(ticks, prepend=ticks[0]) / min_half_life)
        decay_factors = np.maximum(decay_factors, smoothing[:, None])
        smoothing = np.minimum(smoothing, np.arange(row_count) / np.arange(1, row_count + 1))
    path = volatility.estimate_volatilities(values, decay_factors, smoothing)
    inputs = CorrelationInputs(
        z=path.standardised,
        decay_factors=np.ascontiguousarray(decay_factors[:, -HALF_LIFE_COUNT:]),
        reliability=_compute_reliability(path.standardised),
        equicorrelations=np.zeros((row_count + 1, 2)),
        expert_weights=np.empty((row_count + 1, EXPERT_COUNT)),
    )
    z, decay_factors, reliability, equicorrelations, weights = inputs
    asset_counts = (path.volatility > 0).sum(axis=1)
    correlation.compute_equicorrelations(z, decay_factors, asset_counts, equicorrelations)
    with track_progress("Learning correlations"):
        correlation.learn_expert_weights(
            correlation.create_sums(asset_count, bool((reliability < 1).any())),
            inputs,
            smoothing,
            create_regret_state(EXPERT_COUNT),
            correlation.allocate_scratch(asset_count),
        )
    # An equicorrelation matrix has the eigenvalues 1 - r and 1 + (n - 1) r.
    eigenvalues = np.minimum(
        1 - equicorrelations, 1 + np.maximum(asset_counts[:, None] - 1, 0) * equicorrelations
    )
    min_eigenvalues = weights[:, IDENTITY] + (weights[:, [RECENT, UNDECAYED]] * eigenvalues).sum(
        axis=1
    )
    quartiles = {
        "volatility": _compute_quartiles(volatility.EXPERT_HALF_LIVES, path.expert_weights),
        "correlation": _compute_quartiles(correlation.EXPERT_HALF_LIVES, weights[-1]),
    }
    half_lives = {
        name: np.maximum(sampling_interval * bounds, min_half_life)
        for name, bounds in quartiles.items()
    }
    return AdaptiveEstimator(path.volatility, inputs, min_eigenvalues), half_lives


def _compute_reliability(z: Floats) -> Floats:
    """Return the weight of each asset's own correlations after k rows: 1 until it misses a row."""
    is_present = ~np.isnan(z)
    counts = is_present.cumsum(axis=0, dtype=np.float64)
    time_counts = is_present.any(axis=1).cumsum()[:, None]
    penalty = _HALF_RELIABILITY_ROWS**2 * (time_counts - counts) / np.maximum(time_counts, 1)
    reliability = np.ones((len(z) + 1, z.shape[1]))
    np.divide(counts**2, counts**2 + penalty, out=reliability[1:], where=penalty > 0)
    return reliability


def _compute_quartiles(half_lives: Floats, weights: Floats) -> Floats:
    order = np.argsort(half_lives)
    return half_lives[order][np.searchsorted(weights[order].cumsum(), [0.26, 0.74])]
