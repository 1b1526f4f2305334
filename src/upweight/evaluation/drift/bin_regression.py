"""Regressions with changing coefficients, fitted to the moments of consecutive time bins.

A change multiplies some terms by a profile that rises from 0 to 1. Its Wald test has a variance
that is clustered by bin, and allows for AR(1) dependence between bins and for changing variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs, dtrtrs
from scipy.special import stdtr

from upweight.base.arrays import Floats, Ints
from upweight.evaluation.drift.candidates import (
    BinTerms,
    Candidates,
    compute_gains,
    compute_profiles,
)

_MAX_AUTOCORRELATION = 0.98


@dataclass(frozen=True)
class Change:
    """A linear transition of `terms` between two bin edges. It is a step if they are equal."""

    start: int
    stop: int
    terms: tuple[int, ...]  # the most significant first; always includes 0, the intercept
    p_value: float = 1.0  # adjusted for the search over terms and times
    dispersion: float = 1.0  # the long-run variance of the first term's score, per unit information


@dataclass(frozen=True)
class BinMoments:
    """Weighted sums over the rows of each bin. Term 0 is the intercept."""

    gram: Floats  # (bin, term, term): X'WX
    cross: Floats  # (bin, term): X'Wy
    score_squares: Floats  # (bin, term): the sum of (weight * x * noise)^2
    row_counts: Floats  # (bin, term): the information that each term has, in rows
    tested_count: int  # later terms are controls, whose coefficients are constant

    @cached_property
    def diagonal(self) -> Floats:
        return np.diagonal(self.gram, axis1=1, axis2=2).copy()

    @cached_property
    def persistence(self) -> Floats:
        """Each term's autocorrelation between bins, which bounds that of its score."""
        means = self.gram[:, 0] / np.sqrt(np.maximum(self.diagonal[:, :1], 1e-300))
        return np.asarray((means[1:] * means[:-1]).sum(0) / (self.diagonal.sum(0) + 1e-300))

    def sum_grams(self, bin_weights: Floats) -> Floats:
        """Return the weighted sum of `gram` for each row of `bin_weights`."""
        sums = bin_weights @ self.gram.reshape(len(self.gram), -1)
        return sums.reshape(len(bin_weights), *self.gram.shape[1:])


def _multiply_profiles(profiles: Floats, starts: Ints, stops: Ints) -> tuple[Floats, Ints]:
    """Return the distinct products of two profiles, and each pair's index among them.

    Unless two transitions overlap, the product is the later profile.
    """
    indices, midpoints = np.arange(len(profiles)), starts + stops
    index = np.where(midpoints[:, None] > midpoints, indices[:, None], indices)
    first, second = np.nonzero((starts[:, None] < stops) & (starts < stops[:, None]))
    if not len(first):
        return profiles, index
    index[first, second] = len(profiles) + np.arange(len(first))
    return np.vstack([profiles, profiles[first] * profiles[second]]), index


class BinRegression:
    """The least-squares fit with constant coefficients plus `changes`."""

    def __init__(self, moments: BinMoments, changes: Sequence[Change]) -> None:
        self.moments, self.changes = moments, changes
        self._tests: dict[tuple[int, int], tuple[float, float, float]] = {}
        bin_count, term_count = moments.cross.shape
        terms = self.terms = np.array([*range(term_count), *(*c.terms for c in changes)])
        starts, stops = np.array([(-1, -1), *((c.start, c.stop) for c in changes)]).T
        self.profiles = compute_profiles(starts, stops, bin_count)  # the first is constant
        sizes = [term_count, *(len(change.terms) for change in changes)]
        owners = self.profile_indices = np.arange(len(sizes)).repeat(sizes)  # of each of `terms`
        products, index = _multiply_profiles(self.profiles, starts, stops)
        offsets = (term_count * index[:, owners] + terms) * term_count
        gram = moments.sum_grams(products).take(offsets[owners] + terms[:, None])
        gram.flat[:: len(terms) + 1] = (1 + 1e-9) * gram.diagonal() + 1e-200
        weight_sum = gram[0, 0]
        self.factor = dpotrf(gram.T, lower=True, clean=False, overwrite_a=True)[0]
        cross = (self.profiles @ moments.cross)[owners, terms]
        self.coefficients = dpotrs(self.factor, cross, lower=True)[0]
        by_profile = np.bincount(
            owners * term_count + terms, self.coefficients, len(sizes) * term_count
        )
        by_bin = self.profiles.T @ by_profile.reshape(len(sizes), term_count)
        self.scores = moments.cross - np.einsum("bij,bj->bi", moments.gram, by_bin)
        degrees = max(bin_count - 1 - 2 * len(changes), 1)
        squares = np.einsum("bi,bi->i", self.scores, self.scores) * (bin_count / degrees)
        self.dispersions = squares / (moments.diagonal.sum(axis=0) + 1e-300)
        # An exact fit leaves only the ridge's bias, which must not look significant.
        self.dispersions += 1e-12 * (moments.cross[:, 0] @ moments.cross[:, 0]) / weight_sum
        self.dispersions += 1e-300

    def compute_gains(self, candidates: Candidates, terms: Ints) -> Floats:
        """Return the squared error that each (candidate, term) removes, net of the intercept's."""
        moments, has_intercept = self.moments, not terms[0]
        columns = terms if has_intercept else np.append(0, terms)

        def select_bins(first: Floats, second: Floats, tail: Floats) -> Floats:
            values = np.concatenate([first.take(columns, 1), second.take(columns, 1)], axis=1)
            return np.concatenate([values[candidates.window], tail[None] @ values])

        bin_terms = BinTerms(
            self._project_terms(candidates, columns),
            select_bins(moments.diagonal, moments.gram[:, 0], candidates.tail**2),
            select_bins(self.scores, moments.row_counts, candidates.tail),
        )
        return compute_gains(candidates, bin_terms)[:, 0 if has_intercept else 1 :]

    def test_term(self, index: int, position: int = 0) -> tuple[float, float, float]:
        """Return the t-statistic, degrees of freedom and dispersion of a term of a change."""
        if (index, position) not in self._tests:
            self._tests[index, position] = self._run_test(index, position)
        return self._tests[index, position]

    def compute_p_value(self, index: int) -> float:
        """Return a change's p-value, with a Bonferroni bound for the search that found it."""
        bin_count, (t, degrees, _) = len(self.scores), self.test_term(index)
        # The maximum over break times behaves like t^2 * ln(bins) / 2 independent tests.
        time_count = min(max(t * t * math.log(bin_count) / 2, 1), bin_count / 4)
        return min(2 * float(stdtr(degrees, -t)) * time_count * self.moments.tested_count, 1.0)

    def _run_test(self, index: int, position: int) -> tuple[float, float, float]:
        bin_count, term_count = self.scores.shape
        column = term_count + sum(len(change.terms) for change in self.changes[:index]) + position
        term = self.changes[index].terms[position]
        autocorrelation = self._estimate_autocorrelation(0)
        if term:
            bound = autocorrelation * max(self.moments.persistence[term], 0)
            autocorrelation = min(self._estimate_autocorrelation(term), bound)
        # `regressor` is the change's profile less its projection on the term's other profiles.
        covariances = dpotrs(self.factor, np.eye(1, len(self.terms), column)[0], lower=True)[0]
        is_own, variance = self.terms == term, covariances[column] + 1e-300
        regressor = covariances[is_own] @ self.profiles[self.profile_indices[is_own]]
        regressor /= variance
        diagonal, squares = self.moments.diagonal[:, term], self.moments.score_squares[:, term]
        roots = np.sqrt(diagonal + 1e-300)
        # One step of generalised least squares, on which an abrupt jump counts as evidence.
        series = np.array([regressor * roots, self.scores[:, term] / roots])
        whitened = series.copy()
        whitened[:, 1:] -= autocorrelation * series[:, :-1]
        whitened[:, 1:] /= math.sqrt(1 - autocorrelation**2)
        information = whitened[0] @ whitened[0] + 1e-300
        estimate = self.coefficients[column] + whitened[0] @ whitened[1] / information
        inflation = series[0] @ series[0] / information
        whitening_gain = (whitened[1] ** 2 @ diagonal + 1e-300) / (
            series[1] ** 2 @ diagonal + 1e-300
        )
        shares = whitened[0] ** 2 / information
        # Where the rows are noisier than average, so is the part of the dispersion that they cause.
        row_dispersion = squares.sum() / (diagonal.sum() + 1e-300) + 1e-300
        excess = max(shares @ (squares / roots**2) / row_dispersion - 1, 0)
        dispersion = self.dispersions[term] + excess * min(row_dispersion, self.dispersions[term])
        dispersion *= inflation * whitening_gain
        t = abs(estimate) / math.sqrt(variance * dispersion + 1e-300)
        # A slope's score is a product of two persistent series, which has heavier tails.
        fraction = ((1 - autocorrelation) / (1 + autocorrelation)) ** (1.5 if term else 1)
        degrees = bin_count * fraction - len(self.changes)
        return t, max(degrees, 3.0), dispersion

    def _project_terms(self, candidates: Candidates, columns: Ints) -> Floats:
        """Return `BinTerms.projections`."""
        owners, window = self.profile_indices, candidates.window
        grams = self.moments.gram[window, columns]
        cross = np.empty((len(grams) + 1, len(columns), len(owners)))
        profiles = self.profiles.T[window, None, owners]
        np.multiply(grams.take(self.terms, axis=2), profiles, out=cross[:-1])
        tail_grams = self.moments.sum_grams(candidates.tail * self.profiles)
        cross[-1] = tail_grams[owners, columns[:, None], self.terms]
        solved = dtrtrs(self.factor, cross.reshape(-1, len(owners)).T, lower=True, overwrite_b=True)
        return np.ascontiguousarray(solved[0].T.reshape(len(cross), -1))

    def _estimate_autocorrelation(self, term: int) -> float:
        """Each fitted level biases the sample autocorrelation by about -(1 + 3 rho) / bins."""
        scores = self.scores[:, term]
        sample = float(scores[1:] @ scores[:-1] / (scores @ scores + 1e-300))
        bias = (1 + 3 * max(sample, 0)) * (1 + 2 * len(self.changes)) / len(scores)
        return min(max(sample + bias, 0.0), _MAX_AUTOCORRELATION)
