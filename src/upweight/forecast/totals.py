"""The distribution of a sum of forecasts, over leads and over series.

Stock must cover the demand over a lead time, and the quantile of a sum is not the sum of the
quantiles. `predict_totals` forecasts the sum over the horizon, for each value of the group columns
in `by`, or for the whole table.

`"prediction"` is the sum of `predict`'s, so totals add up at every level. Features need `future=`.
For terms with standard deviations s and mean correlation r,

    sd² = (1 - r) Σ s² + r (Σ s)²
    quantile(p) = mean + f² (Σ q(p) - mean) + (1 - f) sd Φ⁻¹(p),  f = sd / Σ s

where q(p) is a term's own quantile. The first line applies to each series' steps, then to each
total's series. Both correlations come from the walk-forward errors of up to 32 recent origins, with
later ones counting more, and are shrunk toward the panel's. The second line is exact for one term
and for perfect correlation. A total of several intermittent terms is too skewed for it, and has a
negative binomial distribution with that mean and sd, or a gamma distribution if its terms are not
whole numbers.

A total's tails are an approximation, and need a history of several horizons.
A fit saved by version 0.1 has no recorded errors, and assumes r from
0.4 to 0.74 across steps and 0.2 across series.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy.special import gammaincinv, ndtr, ndtri
lazy from scipy.stats import nbinom

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.error_scales import PointForecasts
from upweight.forecast.panel import PanelRows
from upweight.forecast.state_access import assume_nonnegative
from upweight.numerics.simd import prefetch

_PATH_COUNT = 32
_PATH_AGE_EXPONENT = 2
_MAX_ERROR = 5.0  # in scales
_COUNT, _SUM, _SQUARE_SUM = range(3)
_PRIOR_LEAD_CORRELATION, _PRIOR_SERIES_CORRELATION = 0.4, 0.2
# For a random walk over 12 leads: the weighted correlation, its excess over the unweighted one, and
# the squared coefficient of variation of the errors' sizes.
_WALK_CORRELATION, _WALK_WEIGHTING_GAIN, _WALK_VARIATION = 0.74, 0.13, 0.095
# An intermittent series' recorded errors use the prior mix of its smoothed frequencies. The noise
# of that mix gives independent values a correlation of 0.016, and the slowest alone one of 0.005.
_SMOOTHING_CORRELATION = 0.011
_MAX_RATE_VARIATION = 0.4  # the squared coefficient of variation of an intermittent series' mean
_PRIOR_PATH_COUNT = 1.0  # the weight of those priors
_POOLED_PATH_COUNT = 10.0  # the weight of the panel's correlation in each series' or total's
_NORMAL_SCORES = np.linspace(-3, 3, 31)  # the nodes at which a variance is integrated
_MAX_SPARSE_FRACTION = 0.8  # of f; above it, a total resembles a single term
_MIN_COUNT_DISPERSION = 0.75  # variance / mean; below it, a total is far from Poisson
_PREFETCH_DISTANCE = 32  # rows
_CHUNK_SIZE = 100_000  # series times leads


@stored
@dataclass
class ErrorPaths:
    """Sums of standardized errors along the paths from recent origins, half a horizon apart."""

    origins: Ints  # (path,); -1 if the path is unused
    sums: Floats  # (series, path, count or sum or sum of squares)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.full(_PATH_COUNT, -1), np.zeros((0, _PATH_COUNT, 3)))

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.sums = pad_array(self.sums, series_count, _PATH_COUNT, 3)

    def start_paths(self, origins: Ints, horizon: int) -> None:
        """Start a path at the first of the ascending `origins` in each run of half a horizon."""
        spacing = _get_spacing(horizon)
        origins = origins[find_run_offsets(origins // spacing)[:-1]]
        latest = {origin // spacing % _PATH_COUNT: origin for origin in origins.tolist()}
        for path, origin in latest.items():
            if self.origins[path] // spacing < origin // spacing:
                if self.origins[path] >= 0:
                    self.sums[:, path] = 0.0
                self.origins[path] = origin

    def process_rows(
        self, rows: PanelRows, points: PointForecasts, scales: Floats, horizon: int
    ) -> None:
        """Add the errors of walk-forward `points`, whose (case,) `scales` are 0 if unknown."""
        inputs = rows.series, rows.steps, rows.y, points, scales
        _add_errors(self.origins, self.sums, _get_spacing(horizon), *inputs)

    def estimate_correlations(self, weights: Floats, total_indices: Ints) -> Floats:
        """Return the mean correlation of each total's series, weighted by (series,) `weights`."""
        counts, sums, _ = self._center_sums()
        is_present = counts > 0
        sums = sums / np.maximum(counts, 1)
        path_weights = self._compute_path_weights()
        variances = _divide((counts * sums**2) @ path_weights, counts @ path_weights)
        sums /= np.sqrt(np.where(variances > 0, variances, np.inf))[:, None]

        def sum_cross_products(values: Floats) -> Floats:
            weighted = np.sqrt(counts) * values * weights[:, None]
            products = np.zeros((2, total_indices.max() + 1, _PATH_COUNT))
            np.add.at(products[0], total_indices, weighted)
            np.add.at(products[1], total_indices, weighted**2)
            return np.asarray(products[0] ** 2 - products[1])

        products, limits = (
            sum_cross_products(sums),
            sum_cross_products(is_present.astype(np.float64)),
        )
        path_counts = (limits > 0).sum(axis=1) / 2  # neighbouring paths overlap by half
        correlations = _divide(products @ path_weights, limits @ path_weights)
        # Centring removes one path's worth of the variance that all series share.
        correlations *= 1 + 2 / np.maximum(path_counts, 2)
        # The prior's weight falls with the number of pairs, as the estimate's error does.
        pair_counts = (np.bincount(total_indices) - 1.0) * path_counts
        return _shrink(correlations, path_counts, pair_counts, _PRIOR_SERIES_CORRELATION)

    def estimate_lead_correlations(self, growth: Floats) -> Floats:
        """Return each series' correlation between two leads, weighted by their errors' sizes.

        `growth` is 0 if the sizes are equal, and 1 if they grow as those of a random walk do. Its
        long leads are the most correlated, so its weighted mean exceeds the unweighted one.
        """
        counts, sums, square_sums = self._center_sums()
        path_weights = self._compute_path_weights()
        limits = ((counts - 1) * square_sums) @ path_weights
        correlations = _divide((sums**2 - square_sums) @ path_weights, limits)
        path_counts = (counts > 1).sum(axis=1) / 2
        prior = _PRIOR_LEAD_CORRELATION
        prior += (_WALK_CORRELATION - prior) * float(np.mean(growth))
        correlations *= 1 + _WALK_WEIGHTING_GAIN * growth
        return _shrink(correlations, path_counts, path_counts, prior)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty()
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)

    def _compute_path_weights(self) -> Floats:
        """Return weights that grow with the origin, since early forecasts share a wrong level."""
        return np.asarray(((self.origins + 1) / (self.origins.max() + 2)) ** _PATH_AGE_EXPONENT)

    def _center_sums(self) -> tuple[Floats, Floats, Floats]:
        """Return the (series, path) sums about the mean error, which forecasts correct for."""
        counts, sums, square_sums = np.moveaxis(self.sums, 2, 0)
        path_count = np.count_nonzero(counts)
        mean = sums.sum() / max(counts.sum(), 1) * path_count / (path_count + 50)
        return counts, sums - mean * counts, square_sums - mean * (2 * sums - mean * counts)


def compute_totals(
    compute_outputs: Callable[[Ints, tuple[float, ...]], Floats],
    paths: ErrorPaths,
    horizon: int,
    total_indices: Ints,
    probabilities: tuple[float, ...],
    is_nonnegative: Bools,
    is_intermittent: Bools,
    is_count: Bools,
) -> Floats:
    """Sum forecasts over the horizon and over the series of each total.

    A quantile is mean + f^2 (sum of the terms' quantiles - mean) + sd (1 - f) z, with the normal
    score z and f = sd / sum(s). It is exact for one term and for perfect correlation, and its
    skewness falls as 1 / sqrt(n) for n independent terms.

    Parameters
    ----------
    compute_outputs : returns the (series, lead, mean + probability) forecasts of some series.
    paths : the past errors.
    horizon : the number of leads.
    total_indices : the total that each series belongs to.
    probabilities : those of the quantiles to compute, ascending.
    is_nonnegative, is_intermittent : whether each series has a floor of zero, and frequent zeros.
    is_count : whether each series has integer quantiles.

    Returns
    -------
    A (total, mean + probability) array.
    """
    series_count = len(total_indices)
    nodes = tuple(ndtr(_NORMAL_SCORES).tolist()) if probabilities else ()
    all_probabilities, indices = np.unique([*probabilities, *nodes], return_inverse=True)
    requested, node_indices = np.split(1 + indices, [len(probabilities)])
    node_weights = np.exp(-(_NORMAL_SCORES[: len(nodes)] ** 2) / 2)
    node_weights /= node_weights.sum()
    sums, spreads = np.zeros((series_count, 1 + len(probabilities))), np.zeros((2, series_count))
    for series in np.array_split(
        np.arange(series_count), -(-series_count * horizon // _CHUNK_SIZE)
    ):
        outputs = compute_outputs(series, tuple(all_probabilities.tolist()))
        sums[series] = outputs.sum(axis=1)[:, [0, *requested]]
        values = outputs[:, :, node_indices]
        variances = (values - (values @ node_weights)[:, :, None]) ** 2 @ node_weights
        # The nodes resolve a rare event's probability poorly, but the mean has it exactly.
        means, node_means = outputs[:, :, 0], values @ node_weights
        sizes = _divide(variances + node_means**2, node_means)
        sparse_variances = means * np.maximum(np.maximum(sizes, is_count[series, None]) - means, 0)
        variances = np.where(is_intermittent[series, None], sparse_variances, variances)
        spreads[:, series] = np.sqrt(variances).sum(axis=1), variances.sum(axis=1)

    def sum_series(values: Floats | Bools) -> Floats:
        return np.bincount(total_indices, values).astype(np.float64)

    totals = np.column_stack([sum_series(column) for column in sums.T])
    if not probabilities:
        return totals
    variation = _divide(horizon * spreads[1], spreads[0] ** 2) - 1
    growth = np.clip(variation / _WALK_VARIATION, 0, 1)
    lead_correlations = paths.estimate_lead_correlations(growth)
    excess = np.clip(lead_correlations - _SMOOTHING_CORRELATION / 2, 0, _SMOOTHING_CORRELATION)
    # A few events estimate a correlation poorly, so it is bounded through the rate's uncertainty.
    limits = _MAX_RATE_VARIATION * _divide(sums[:, 0] ** 2, horizon * spreads[1])
    sparse_correlations = np.minimum(lead_correlations - excess, limits)
    lead_correlations = np.where(is_intermittent, sparse_correlations, lead_correlations)
    deviations = _combine_deviations(spreads[0], spreads[1], lead_correlations)
    correlations = paths.estimate_correlations(deviations, total_indices)
    deviations = _combine_deviations(
        sum_series(deviations), sum_series(deviations**2), correlations
    )
    fractions, means = _divide(deviations, sum_series(spreads[0]))[:, None], totals[:, :1]
    quantiles = totals[:, 1:]
    quantiles[:] = means + fractions**2 * (quantiles - means)
    quantiles += (1 - fractions) * deviations[:, None] * ndtri(probabilities)
    np.maximum(quantiles, 0, out=quantiles, where=sum_series(~is_nonnegative)[:, None] == 0)
    has_counts = sum_series(~is_count) == 0
    np.rint(quantiles, out=quantiles, where=has_counts[:, None])
    is_sparse = (sum_series(~is_intermittent) == 0) & (fractions[:, 0] < _MAX_SPARSE_FRACTION)
    dispersions = _divide(deviations**2, means[:, 0])
    rows = is_sparse & has_counts & (dispersions > _MIN_COUNT_DISPERSION)
    if rows.any():
        success = 1 / np.maximum(dispersions[rows, None], 1 + 1e-6)
        quantiles[rows] = nbinom.ppf(probabilities, means[rows] * success / (1 - success), success)
    rows = is_sparse & ~has_counts & (dispersions > 0)
    scales = dispersions[rows, None]
    quantiles[rows] = scales * gammaincinv(means[rows] / scales, probabilities)
    return totals


def _get_spacing(horizon: int) -> int:
    return max(horizon // 2, 1)


def _divide(numerators: Floats, denominators: Floats) -> Floats:
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.inf))


def _shrink(estimates: Floats, path_counts: Floats, weights: Floats, prior: float) -> Floats:
    """Shrink correlations to their mean under `weights`, and that mean to `prior`."""
    pooled = _divide(np.array(weights @ estimates), np.array(weights.sum()))
    evidence = weights.sum()
    pooled = prior + (pooled - prior) * evidence / (evidence + _PRIOR_PATH_COUNT)
    return np.asarray(
        pooled + (estimates - pooled) * path_counts / (path_counts + _POOLED_PATH_COUNT)
    )


def _combine_deviations(sums: Floats, square_sums: Floats, correlations: Floats) -> Floats:
    """Return a sum's standard deviation. Negative correlation halves the variance at most."""
    variances = square_sums + np.minimum(correlations, 1) * (sums**2 - square_sums)
    return np.asarray(np.sqrt(np.maximum(variances, square_sums / 2)))


@kernel
def _add_errors(
    origins: Ints,
    sums: Floats,
    spacing: int,
    series: Ints,
    steps: Ints,
    y: Floats,
    points: PointForecasts,
    scales: Floats,
) -> None:
    """Add each case to its origin's path, if it has one."""
    cases = points.cases
    for case in range(len(scales)):
        row = assume_nonnegative(cases.rows[case])
        origin = steps[row] - cases.leads[case] - 1
        path = assume_nonnegative(int((origin + 0.5) * (1 / spacing))) % _PATH_COUNT
        if origins[path] == origin and scales[case] > 0 and not np.isnan(points.values[case]):
            upcoming = series[min(row + _PREFETCH_DISTANCE, len(series) - 1)]
            prefetch(sums, (upcoming * _PATH_COUNT + path) * 3)
            error = (y[row] - points.values[case]) / scales[case]
            error, entry = min(max(error, -_MAX_ERROR), _MAX_ERROR), sums[series[row], path]
            entry[_COUNT] += 1
            entry[_SUM] += error
            entry[_SQUARE_SUM] += error * error
