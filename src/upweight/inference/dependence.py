"""The factors by which dependent rows inflate the variances of a running sandwich."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.inference.influence import Influence
from upweight.inference.online_sandwich import SandwichComponents
from upweight.inference.sandwich import (
    MAX_AUTOCORRELATION,
    Z_THRESHOLD,
    Z_THRESHOLD_IF_AUTOCORRELATED,
    compute_critical_ratio,
)
from upweight.inference.score_sums import (
    BLOCK_FORMS,
    BLOCK_SIZES,
    FIRST_FEATURE,
    GRADIENT,
    GROUP_FORM,
    MAX_SCORE_FEATURES,
    PAIR_FORMS,
    ROW_FORM,
    WEIGHT,
    ScoreForms,
    ScoreRequests,
    ScoreRows,
    ScoreSums,
)

_MIN_BLOCK_COUNT = 8.0
_MIN_GROUP_COUNT = 2.5
_GROUP_DEGREES_FRACTION = 0.5  # groups have unequal leverage, which their weights do not show


class Inflation(NamedTuple):
    """Arrays of shape (queries, terms)."""

    factor: Floats  # at least 1
    degrees_of_freedom: Floats  # infinite where the factor is 1

    def select_wider(self, factor: Floats, degrees: Floats, z_score: Floats) -> Inflation:
        """Take `factor` where it exceeds this one by `z_score` standard errors."""
        is_wider = factor > self.factor * compute_critical_ratio(degrees, z_score)
        return Inflation(
            np.where(is_wider, factor, self.factor),
            np.minimum(np.where(is_wider, degrees, np.inf), self.degrees_of_freedom),
        )


class UndecayedPart(NamedTuple):
    """The undecayed fit, whose slopes are part of those under a learned decay.

    It has the second residual, because a fast intercept hides autocorrelated errors from the first.
    """

    components: SandwichComponents
    fraction: Floats  # (queries,): its weight in the slopes
    shrinkage: Floats  # (queries,): its weight in the fit's components, relative to their own rows


@dataclass(frozen=True)
class DependenceQueries:
    """The score sums before a batch, with what is needed to evaluate them at its queries."""

    sums: ScoreSums
    rows: ScoreRows
    available_row_count: Ints
    model_index: Ints
    undecayed: UndecayedPart | None = None

    def compute_variances(self, influences: list[Influence]) -> tuple[Floats, Floats]:
        """Compute variances that allow for dependent rows.

        Parameters
        ----------
        influences
            That of the fit, followed by that of `undecayed` if it is set.

        Returns
        -------
        The variances, and an upper bound on their degrees of freedom, of shape (queries, terms).
        """
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            vectors = np.stack([_build_vectors(each, self.sums) for each in influences], axis=1)
            requests = ScoreRequests(self.available_row_count, self.model_index, vectors)
            forms = self.sums.compute_forms(self.rows, requests)
            fitted, undecayed = influences[0], influences[-1]
            size_factor = (1 + self.undecayed.shrinkage) ** 2 if self.undecayed else 1.0
            effective_size = size_factor * fitted.components.effective_size
            correlations = _compute_correlations(forms)
            estimate = partial(_estimate_inflation, forms, correlations)
            factor, degrees = estimate(0, effective_size)
            variances = factor * fitted.compute_variances()
            if self.undecayed is None:
                return variances, degrees
            size, base = undecayed.components.effective_size, undecayed.compute_variances()
            first, inflation = (estimate(residual, size) for residual in (0, 1))
            # Dependence that the undecayed fit cannot average out also limits a decayed one.
            is_limited = (first.factor > 1) & (base * first.factor > variances)
            variances = np.where(is_limited, base * first.factor, variances)
            degrees = np.where(is_limited, first.degrees_of_freedom, degrees)
            excess = inflation.factor * _get_variance_ratio(forms, 1) - first.factor
            added = self.undecayed.fraction[:, None] ** 2 * base * excess
            added = np.fmax(added, 0.0)
            added[:, 0] += _compute_level_variance(forms)
            # Satterthwaite's rule, for two parts that may be estimated from the same blocks.
            fraction = np.nan_to_num(added / (variances + added))
            inverse = (1 - fraction) / degrees + fraction / inflation.degrees_of_freedom
            return variances + added, 1 / inverse


def _get_variance_ratio(forms: ScoreForms, residual: int) -> Floats:
    """Return the variance of `residual` over that of the first one, of shape (queries, 1)."""
    totals = forms.totals[:, None]
    name = "last_square_sum" if residual else "first_square_sum"
    return np.asarray(totals[name] / totals["first_square_sum"])


def _compute_correlations(forms: ScoreForms) -> Floats:
    """Return the lag-1 autocorrelation of block sums: (queries, residuals, vectors, levels)."""
    ratios: Floats = forms.values[..., PAIR_FORMS] / forms.values[..., BLOCK_FORMS]
    ratios *= 0.5
    ratios -= 1.0
    return ratios


def _compute_level_variance(forms: ScoreForms) -> Floats:
    """Return the variance of the autocorrelated error that a moving intercept absorbs."""
    blocks = forms.values[..., BLOCK_FORMS.start]
    covariances = forms.values[:, :, GRADIENT, PAIR_FORMS.start] / 2 - blocks[:, :, GRADIENT]
    absorbed = covariances[:, 1] - np.maximum(covariances[:, 0], 0.0)
    return np.asarray(np.fmax(absorbed / blocks[:, 0, WEIGHT], 0.0))


def _estimate_inflation(
    forms: ScoreForms, all_correlations: Floats, residual: int, effective_size: Floats
) -> Inflation:
    """Estimate the inflation for a fit whose decay leaves `effective_size` (queries,) rows.

    Each kind of dependence gives a candidate. It replaces the current factor if it is significantly
    larger, so that independent rows keep their precision.
    """
    values, totals = forms.values[:, residual], forms.totals[:, None]
    sizes = totals["weight_sum"][..., None] ** 2 / values[:, WEIGHT, None]  # Kish's, by form
    terms = values[:, FIRST_FEATURE:]
    ratios = terms / (terms[..., ROW_FORM] * _get_variance_ratio(forms, residual))[..., None]
    fraction = np.minimum(effective_size[:, None] / sizes[..., ROW_FORM], 1.0)
    time_count, block_counts = totals["time_count"], sizes[..., BLOCK_FORMS]
    # Decaying slopes follow autocorrelated scores, which hides them from the first residual. The
    # undecayed residual shows them. Drift does too, but it raises the variance ratio.
    undecayed = all_correlations[:, -1]
    hidden = np.minimum(undecayed[:, FIRST_FEATURE:], undecayed[:, GRADIENT, None])
    hidden /= np.maximum(_get_variance_ratio(forms, -1), 1.0)[..., None]
    correlations = np.maximum(all_correlations[:, residual, FIRST_FEATURE:], hidden)
    is_autocorrelated = undecayed[:, GRADIENT, :1] > Z_THRESHOLD / np.sqrt(block_counts[..., 0])
    z_score = np.where(is_autocorrelated, Z_THRESHOLD_IF_AUTOCORRELATED, Z_THRESHOLD)

    independent = Inflation(np.ones_like(ratios[..., 0]), np.full_like(ratios[..., 0], np.inf))
    by_timestamp = independent.select_wider(ratios[..., 0], block_counts[..., 0], z_score)

    inflation, group_count = by_timestamp, sizes[..., GROUP_FORM]
    if (has_groups := np.isfinite(group_count) & (group_count >= _MIN_GROUP_COUNT)).any():
        lifetime = 2 * totals["lifetime_sum"] / totals["weight_sum"]
        excess = ratios[..., GROUP_FORM] * (group_count / (group_count - 1)) ** 3 - 1
        factor = by_timestamp.factor + excess * np.minimum(fraction * time_count / lifetime, 1.0)
        degrees = np.maximum(_GROUP_DEGREES_FRACTION * (group_count - 1), 1.5)
        inflation = by_timestamp.select_wider(factor, np.where(has_groups, degrees, 0.0), z_score)
        # Clustering by group already allows for autocorrelation, if the decay spans a group's rows.
        spans_group = fraction * time_count > lifetime / 2
        is_clustered = (inflation.factor > by_timestamp.factor) & spans_group
        z_score = np.where(is_clustered, Z_THRESHOLD, z_score)

    # A decaying slope absorbs persistent scores, so their sums by timestamp look too small.
    ratios[..., 0] = np.maximum(ratios[..., 0], 1.0)
    for level, block_size in enumerate(BLOCK_SIZES):
        count, correlation = block_counts[..., level], correlations[..., level]
        correlation = np.clip(correlation + (1 + 3 * correlation) / count, 0, MAX_AUTOCORRELATION)
        # Under a decay, neighboring blocks have unequal weights, and so a smaller covariance.
        correlation *= np.exp(-2 * block_size / time_count * (1 / fraction - 1))
        multiplier = (1 + correlation) / (1 - correlation)
        degrees = np.maximum(count / (2 * multiplier), 2.0)
        degrees = np.where(
            (count >= _MIN_BLOCK_COUNT) & (fraction * count >= min(level, 2)), degrees, 0.0
        )
        inflation = inflation.select_wider(ratios[..., level] * multiplier, degrees, z_score)
    return inflation


def _build_vectors(influence: Influence, sums: ScoreSums) -> Floats:
    """Return (queries, 2 + terms, score size): two unit vectors, then the terms' influences.

    A term that depends mostly on columns without score sums gets the gradient's unit vector.
    """
    slopes, bread = influence.slopes, influence.components.bread
    tracked = slopes[..., :MAX_SCORE_FEATURES]
    query_count, term_count, feature_count = tracked.shape
    vectors = np.zeros((query_count, FIRST_FEATURE + term_count, FIRST_FEATURE + feature_count))
    vectors[:, WEIGHT, WEIGHT] = vectors[:, GRADIENT, GRADIENT] = 1.0
    terms = vectors[:, FIRST_FEATURE:]
    terms[..., FIRST_FEATURE:] = tracked
    means = bread.mean[:, 1 : 1 + feature_count] - sums.get_origin(feature_count)
    terms[..., GRADIENT] = -(tracked @ means[..., None])[..., 0]
    terms[:, 0, GRADIENT] += 1 / bread.weight_sum
    if feature_count < slopes.shape[2]:
        sizes = slopes**2 * np.diagonal(bread.scatter, axis1=1, axis2=2)[:, None, 1:]
        is_untracked = 2 * sizes[..., :feature_count].sum(axis=2) < sizes.sum(axis=2)
        terms[is_untracked] = vectors[:1, GRADIENT]
    return vectors
