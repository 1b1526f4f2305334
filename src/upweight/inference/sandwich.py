"""Sandwich covariance estimators for a weighted fit, and the t intervals that follow.

Each estimator is a quadratic form in the rows' influences. The influence of row i on the
coefficients is (X' W V X)^-1 x_i w_i e_i, for weights W, variances V and residuals e.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import Arg, DataError, ParameterError, validate_choice
from upweight.numerics.sample_weights import compute_effective_sample_size

ERROR_METHODS = ("auto", "HC0", "HC1", "HC2", "HC3", "newey-west", "cluster")
_NEWEY_WEST, _CLUSTER = Arg("errors", "newey-west"), Arg("errors", "cluster")
_MIN_ONE_MINUS_LEVERAGE = 1e-8
_BLOCK_ROWS = 2048  # the influences of this many rows fit in cache
_MAX_TIME_BLOCKS = 4096
_TIME_BLOCK_MERGE_FACTOR = 4
MAX_AUTOCORRELATION = 0.97
# The z-score by which a dependence-robust variance must exceed the current one to replace it.
Z_THRESHOLD, Z_THRESHOLD_IF_AUTOCORRELATED = 2.0, 1.0


@dataclass(frozen=True)
class SandwichCovariance:
    """The covariance of the coefficients, intercept first, and the estimator's name."""

    covariance: Floats  # (terms, terms)
    degrees_of_freedom: Floats  # (terms,)
    method: str

    @property
    def std_errors(self) -> Floats:
        return np.sqrt(np.diag(self.covariance))


@dataclass(frozen=True)
class _VarianceEstimate:
    variance: Floats  # (terms,)
    degrees_of_freedom: Floats


@dataclass(frozen=True)
class _WeightedSample:
    """The rows with positive weight."""

    x: Floats
    residuals: Floats
    weights: Floats
    counts: Floats
    variances: Floats
    ticks: Floats

    def iterate_influences(
        self, leverage_power: float, block_rows: int = _BLOCK_ROWS
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield per block: its slice, influences per unit residual (terms, rows), and residuals.

        The residuals are divided by (1 - leverage) ** leverage_power.
        """
        row_weights = self.weights * self.counts * self.variances
        weight_sum = row_weights.sum()
        # Centering on the heaviest row first avoids cancellation in features near 1e9.
        origin = self.x[row_weights.argmax()]
        blocks = [slice(start, start + block_rows) for start in range(0, len(self.x), block_rows)]
        sums = [row_weights[block] @ (self.x[block] - origin) for block in blocks]
        offset = np.sum(sums, axis=0) / weight_sum
        gram = np.zeros((len(origin), len(origin)))
        for block in blocks:
            scaled = self._center_block(block, origin, offset)
            scaled *= np.sqrt(row_weights[block])
            gram += scaled @ scaled.T
        inverse = _invert_gram(gram)
        inverse = np.vstack([-(origin + offset) @ inverse, inverse])
        rms_residual = np.sqrt(row_weights @ self.residuals**2 / weight_sum)
        for block in blocks:
            centered = self._center_block(block, origin, offset)
            influences = inverse @ centered
            influences[0] += 1 / weight_sum
            residuals = self.residuals[block]
            if leverage_power:
                distance = 1 / weight_sum + np.einsum("ji,ji->i", influences[1:], centered)
                one_minus_leverage = 1 - self.weights[block] * self.variances[block] * distance
                divisor = np.maximum(one_minus_leverage, _MIN_ONE_MINUS_LEVERAGE) ** leverage_power
                # A row with leverage 1 has a zero residual, whatever its error.
                is_informative = one_minus_leverage > _MIN_ONE_MINUS_LEVERAGE
                residuals = np.where(is_informative, residuals / divisor, rms_residual)
            influences *= self.weights[block]
            yield block, influences, residuals

    def _center_block(self, block: slice, origin: Floats, offset: Floats) -> Floats:
        centered = np.subtract(self.x[block].T, origin[:, None], order="C")
        centered -= offset[:, None]
        return np.asarray(centered)


def compute_sandwich(
    x: Floats,
    residuals: Floats,
    weights: Floats,
    *,
    ticks: Floats,
    clusters: Ints | None = None,
    counts: Floats | None = None,
    variances: Floats | None = None,
    method: str = "auto",
    lag: int | None = None,
) -> SandwichCovariance:
    """Estimate the covariance of a weighted fit on an intercept and `x`.

    Parameters
    ----------
    x
        The features, of shape (rows, terms - 1), in time order.
    residuals, weights, ticks
        Each row's residual, weight and time.
    clusters
        Each row's group index, or None.
    counts
        Frequency weights: row i stands for `counts[i]` equal rows of weight `weights[i]`.
    variances
        The Hessian of a GLM's loss in the linear predictor, such as p(1 - p). By default 1.
    method
        One of `ERROR_METHODS`.
    lag
        The Newey-West lag, in distinct timestamps.

    Returns
    -------
    SandwichCovariance
        NaN if there are no more rows than terms.

    Raises
    ------
    UpweightError
        If `method` or `lag` does not apply to these rows.
    """
    validate_error_method(method, lag, has_clusters=clusters is not None)
    counts = np.ones(len(x)) if counts is None else counts
    variances = np.ones(len(x)) if variances is None else variances
    has_weight = weights * counts > 0
    if not has_weight.all():
        x, residuals, weights, ticks, counts, variances = (
            values[has_weight] for values in (x, residuals, weights, ticks, counts, variances)
        )
        clusters = None if clusters is None else clusters[has_weight]
    row_count, term_count = counts.sum(), x.shape[1] + 1
    covariance = np.zeros((term_count, term_count))
    if row_count <= term_count:
        return SandwichCovariance(covariance * np.nan, np.full(term_count, np.nan), method)

    weights = weights / weights.max()
    sample = _WeightedSample(x, residuals, weights, counts, variances, ticks)
    effective_size = compute_effective_sample_size(weights * counts, counts)
    degrees_of_freedom = np.full(term_count, max(effective_size - term_count, 1.0))
    if method == "auto":
        return _compute_adaptive(sample, clusters, degrees_of_freedom)
    blocks = sample.iterate_influences({"HC2": 0.5, "HC3": 1.0}.get(method, 0.0))
    if method.startswith("HC"):
        for block, influences, errors in blocks:
            influences *= errors * np.sqrt(counts[block])
            covariance += influences @ influences.T
        correction = row_count / (row_count - term_count) if method == "HC1" else 1.0
        return SandwichCovariance(correction * covariance, degrees_of_freedom, method)
    influences = np.hstack([unit * (errors * counts[block]) for block, unit, errors in blocks])
    if method == "cluster" and clusters is not None:
        return _compute_clustered(influences, weights * counts, clusters, row_count)
    return _compute_newey_west(influences, weights, ticks, lag)


def validate_error_method(method: str, lag: int | None, *, has_clusters: bool) -> None:
    """Raise `ParameterError` unless `method` is known and consistent with the other arguments."""
    validate_choice("errors", method, ERROR_METHODS)
    if method == "cluster" and not has_clusters:
        raise ParameterError(
            t"{_CLUSTER} needs groups to cluster by, and there are none.",
            hint=t"Fit pooled coefficients with {Arg('group')}, or pass {_NEWEY_WEST} for a "
            t"single series.",
        )
    if lag is None:
        return
    if method != "newey-west":
        raise ParameterError(
            t"{Arg('lag', lag)} cannot be used with {Arg('errors', method)}.",
            hint=t"Omit it, or pass {_NEWEY_WEST}.",
        )
    if not (isinstance(lag, Integral) and lag >= 0):
        raise ParameterError(parameter="lag", value=lag, expected="an integer, 0 or more")


def compute_critical_values(degrees_of_freedom: Floats, level: float) -> Floats:
    """Return the two-sided Student t critical values at the confidence `level`."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ParameterError(
            parameter="level",
            value=level,
            expected="a number between 0 and 1",
            hint=t"For example {Arg('level', 0.95)}.",
        )
    return np.asarray(stdtrit(degrees_of_freedom, (1 + level) / 2))


def compute_interval_columns(
    estimates: Floats, std_errors: Floats, degrees_of_freedom: Floats, level: float = 0.95
) -> dict[str, Floats]:
    """Return the t statistic, its two-sided p-value and the interval bounds. NaN propagates."""
    half_width = compute_critical_values(degrees_of_freedom, level) * std_errors
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimates / std_errors
    return {
        "statistic": statistic,
        "p_value": 2 * stdtr(degrees_of_freedom, -np.abs(statistic)),
        "lower": estimates - half_width,
        "upper": estimates + half_width,
    }


def _invert_gram(gram: Floats) -> Floats:
    """Return the pseudo-inverse, computed after scaling to a unit diagonal."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = 1.0
    scales = np.outer(scale, scale)
    return np.asarray(np.linalg.pinv(gram / scales, hermitian=True) / scales)


def _sum_by_cluster(values: Floats, clusters: Ints, cluster_count: int = 0) -> Floats:
    return np.array([np.bincount(clusters, row, cluster_count) for row in values])


def _sum_squares(values: Floats | Ints) -> Floats:
    return np.asarray(np.einsum("...i,...i->...", values, values))


def _compute_kish_size(weights: Floats | Ints) -> Floats:
    """Return sum(w)^2 / sum(w^2) along the last axis."""
    return np.asarray(weights.sum(axis=-1) ** 2 / _sum_squares(weights))


def _compute_newey_west(
    influences: Floats, weights: Floats, ticks: Floats, lag: int | None
) -> SandwichCovariance:
    starts = find_run_offsets(ticks)[:-1]
    influences = np.add.reduceat(influences, starts, axis=1)
    effective_time_count = float(_compute_kish_size(np.maximum.reduceat(weights, starts)))
    lag = int(4 * (effective_time_count / 100) ** (2 / 9)) if lag is None else int(lag)
    if lag >= len(starts):
        raise ParameterError(
            t"{Arg('lag', lag)} is not below the number of distinct times, {len(starts):,}.",
            hint=t"Pass a shorter lag, or {Arg('errors', 'HC3')}.",
        )
    # The outer products of moving sums have the Bartlett kernel's weights.
    cumulative = np.pad(influences, ((0, 0), (lag + 1, lag))).cumsum(axis=1)
    moving_sums = cumulative[:, lag + 1 :] - cumulative[:, : -lag - 1]
    degrees_of_freedom = max(effective_time_count / (1 + 2 * lag / 3) - 1, 1.0)
    return SandwichCovariance(
        moving_sums @ moving_sums.T / (lag + 1),
        np.full(len(influences), degrees_of_freedom),
        f"Newey-West, lag {lag}",
    )


def _compute_clustered(
    influences: Floats, weights: Floats, clusters: Ints, row_count: float
) -> SandwichCovariance:
    cluster_weights, term_count = np.bincount(clusters, weights), len(influences)
    cluster_count = np.count_nonzero(cluster_weights)
    if cluster_count < 2:
        raise DataError(
            t"{_CLUSTER} needs at least 2 groups with weight, and there is 1.",
            hint=t"Pass {_NEWEY_WEST} for a single series.",
        )
    sums = _sum_by_cluster(influences, clusters)
    correction = cluster_count / (cluster_count - 1) * (row_count - 1) / (row_count - term_count)
    degrees_of_freedom = max(float(_compute_kish_size(cluster_weights)) - 1, 1.0)
    return SandwichCovariance(
        correction * (sums @ sums.T), np.full(term_count, degrees_of_freedom), "clustered by group"
    )


def _compute_adaptive(
    sample: _WeightedSample, clusters: Ints | None, max_degrees_of_freedom: Floats
) -> SandwichCovariance:
    """Return HC3, widened for each term whose influences correlate in time or within groups."""
    term_count, time_blocks = len(max_degrees_of_freedom), _assign_time_blocks(sample)
    cluster_count = 0 if clusters is None else int(clusters.max()) + 1
    covariance, squared_contributions = np.zeros((term_count, term_count)), np.zeros(term_count)
    # [0] sums the influences; [1] sums the variance contributions under homoskedastic errors.
    time_sums = np.zeros((2, term_count, time_blocks[-1] + 1))
    cluster_sums = np.zeros((2, term_count, cluster_count))
    block_rows = max(_BLOCK_ROWS, cluster_count)
    for block, influences, errors in sample.iterate_influences(1.0, block_rows):
        root_counts = np.sqrt(sample.counts[block])
        contributions = np.square(influences)
        contributions *= root_counts * sample.variances[block]
        squared_contributions += _sum_squares(contributions)
        influences *= errors * root_counts
        covariance += influences @ influences.T
        starts = find_run_offsets(time_blocks[block])[:-1]
        for k, values in enumerate((influences, contributions)):
            values *= root_counts
            time_sums[k][:, time_blocks[block][starts]] += np.add.reduceat(values, starts, axis=1)
            if clusters is not None:
                cluster_sums[k] += _sum_by_cluster(values, clusters[block], cluster_count)

    variance = hc3_variance = np.diag(covariance)
    causes = np.full(term_count, "", dtype=object)
    with np.errstate(divide="ignore", invalid="ignore"):
        # A term that depends on few rows has few degrees of freedom, whatever the sample size.
        supporting_row_count = time_sums[1].sum(axis=1) ** 2 / squared_contributions
        degrees = np.clip(2 * (supporting_row_count - 1), 1.0, max_degrees_of_freedom)
        is_autocorrelated = _is_autocorrelated(sample, time_blocks)
        z_threshold = Z_THRESHOLD_IF_AUTOCORRELATED if is_autocorrelated else Z_THRESHOLD
        candidates = [("in time", estimate) for estimate in _iterate_time_variances(*time_sums)]
        if cluster_count:
            candidates.append(("within groups", _estimate_independent_variance(*cluster_sums)))
        for cause, candidate in candidates:
            critical_ratio = compute_critical_ratio(candidate.degrees_of_freedom, z_threshold)
            is_wider = candidate.variance > variance * critical_ratio
            variance = np.where(is_wider, candidate.variance, variance)
            degrees = np.where(is_wider, np.minimum(candidate.degrees_of_freedom, degrees), degrees)
            causes[is_wider] = cause
        inflation = np.sqrt(np.where(hc3_variance > 0, variance / hc3_variance, 1.0))
    dependence = " and ".join(sorted(set(causes) - {""}))
    method = f"HC3, widened for dependence {dependence}" if dependence else "HC3"
    return SandwichCovariance(covariance * np.outer(inflation, inflation), degrees, method)


def _assign_time_blocks(sample: _WeightedSample) -> Ints:
    """Return each row's block: one timestamp, or consecutive ones with little total weight."""
    offsets = find_run_offsets(sample.ticks)
    cumulative_weights = np.add.reduceat(sample.weights * sample.counts, offsets[:-1]).cumsum()
    # The irrational offset keeps equal weights off the bin edges, where rounding would decide.
    bins = np.floor(cumulative_weights * (_MAX_TIME_BLOCKS / cumulative_weights[-1]) + 1 / np.pi)
    return np.repeat(np.cumsum(np.diff(bins, prepend=bins[0]) > 0), np.diff(offsets))


def _is_autocorrelated(sample: _WeightedSample, time_blocks: Ints) -> bool:
    """Test the lag-1 autocorrelation of the blocks' weighted residual sums."""
    row_weights = sample.weights * sample.counts
    sums = np.bincount(time_blocks, row_weights * sample.residuals)
    block_count = _compute_kish_size(np.bincount(time_blocks, row_weights * sample.weights))
    return bool(sums[1:] @ sums[:-1] / (sums @ sums) > Z_THRESHOLD / np.sqrt(block_count))


def compute_critical_ratio(degrees_of_freedom: Floats, z_score: Floats | float) -> Floats:
    """Return the `z_score` quantile of chi-squared / df, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * degrees_of_freedom)
    root = 1 - variance + z_score * np.sqrt(variance)
    return np.where(degrees_of_freedom >= 1.5, root * root * root, np.inf)


def _iterate_time_variances(sums: Floats, contributions: Floats) -> Iterator[_VarianceEstimate]:
    """Yield the variance clustered by time block, then AR(1) variances over longer blocks."""
    yield _estimate_independent_variance(sums, contributions)
    while sums.shape[1] >= 2 * _TIME_BLOCK_MERGE_FACTOR:
        yield _estimate_ar1_variance(sums, contributions)
        sums, contributions = _merge_time_blocks(sums), _merge_time_blocks(contributions)


def _merge_time_blocks(values: Floats) -> Floats:
    """Sum consecutive columns, aligned at the last. The remainder joins the first sum."""
    factor = _TIME_BLOCK_MERGE_FACTOR
    remainder = values.shape[1] % factor
    sums = np.asarray(values[:, remainder:].reshape(len(values), -1, factor) @ np.ones(factor))
    sums[:, 0] += values[:, :remainder].sum(axis=1)
    return sums


def _estimate_independent_variance(sums: Floats, contributions: Floats) -> _VarianceEstimate:
    """Return the variance if the columns of `sums` are independent, with Bessel's correction."""
    size = _compute_kish_size(contributions)
    return _VarianceEstimate(_sum_squares(sums) * size / (size - 1), size - 1)


def _estimate_ar1_variance(sums: Floats, contributions: Floats) -> _VarianceEstimate:
    """Return the independent variance times (1 + r) / (1 - r), for lag-1 autocorrelation r."""
    independent = _estimate_independent_variance(sums, contributions)
    size = independent.degrees_of_freedom + 1
    correlation = np.einsum("ji,ji->j", sums[:, 1:], sums[:, :-1]) / _sum_squares(sums)
    correlation = np.clip(correlation + (1 + 3 * correlation) / size, 0.0, MAX_AUTOCORRELATION)
    inflation = (1 + correlation) / (1 - correlation)
    degrees = np.minimum(independent.degrees_of_freedom, np.maximum(size / (2 * inflation), 2.0))
    has_enough_blocks = size >= 2 * _TIME_BLOCK_MERGE_FACTOR
    return _VarianceEstimate(
        independent.variance * inflation, np.where(has_enough_blocks, degrees, 0.0)
    )
