"""Select changes of regression coefficients from the moments of consecutive time bins.

Changes are added greedily by their reduction of the squared error, and kept if they pass the Wald
test of `BinRegression`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from scipy.special import stdtr

from upweight.base.arrays import Floats
from upweight.evaluation.drift.bin_regression import BinMoments, BinRegression, Change
from upweight.evaluation.drift.candidates import (
    Candidates,
    create_single_ramp,
    list_intervals,
    list_ramps,
)

MAX_CHANGE_COUNT = 16
_LOOKAHEAD = 2  # insignificant additions to try, since one change can mask another
_MIN_RAMP_GAIN = 10.0  # over the best step, in chi-squared units
_PULSE_PENALTY = 4.0  # a pulse must beat the best step by this much, in chi-squared units
_MIN_INTERCEPT_GAIN = 11.0  # chi-squared with p = 0.001
_PULSE_SEARCH_FACTOR = 8
_LOOKAHEAD_SEARCH_FACTOR = 20
_CACHED_FIT_COUNT = 6

type _Changes = tuple[Change, ...]
type _FitChanges = Callable[[_Changes], BinRegression]


def select_changes(moments: BinMoments, significance: float) -> list[Change]:
    """Return the changes in time order. With none in the data, P(any) <= `significance`."""
    fit_changes = lru_cache(_CACHED_FIT_COUNT)(partial(BinRegression, moments))
    accepted: _Changes = ()
    fit, failure_count = fit_changes(()), 0
    while failure_count < _LOOKAHEAD and len(fit.changes) < MAX_CHANGE_COUNT:
        if not (additions := _propose_changes(fit, significance)):
            break
        fit = fit_changes(changes := (*fit.changes, *additions))
        indices = range(len(fit.changes) - len(additions), len(fit.changes))
        p_values = [fit.compute_p_value(index) for index in indices]
        # A pulse and a look-ahead each widen the search, so they need stronger evidence.
        p_value = max(*p_values, min(p_values) * _PULSE_SEARCH_FACTOR ** (len(additions) - 1))
        is_significant = p_value < significance / _LOOKAHEAD_SEARCH_FACTOR**failure_count
        for index in indices:
            changes = _refine_change(fit_changes, changes, index, significance)
        fit = fit_changes(changes)
        accepted, failure_count = (changes, 0) if is_significant else (accepted, failure_count + 1)
    return _prune_changes(fit_changes, accepted, significance)


def _propose_changes(fit: BinRegression, significance: float) -> list[Change]:
    """Return the best step, or the two steps of the best pulse, or none if none could pass."""
    bin_count, term_count = len(fit.scores), fit.moments.tested_count
    intervals = list_intervals(bin_count)
    (starts, _, stops), gains = intervals.edges, _compute_term_gains(fit, intervals)
    gains -= _PULSE_PENALTY * (stops < bin_count)[:, None]
    best, term = map(int, np.unravel_index(gains.argmax(), gains.shape))
    if gains[best, term] < min(-2 * math.log(significance / term_count), bin_count / 3):
        return []
    edges = [int(edge) for edge in (starts[best], stops[best]) if edge < bin_count]
    return [Change(edge, edge, tuple(dict.fromkeys((term, 0)))) for edge in edges]


def _refine_change(
    fit_changes: _FitChanges, changes: _Changes, index: int, significance: float
) -> _Changes:
    """Choose the time, shape and terms of one change again, given the others."""
    current = fit_changes(changes)
    bin_count, term_count = len(current.scores), current.moments.tested_count
    change, earlier, later = changes[index], changes[:index], changes[index + 1 :]
    others = earlier + later
    lower = max((c.stop for c in others if c.stop <= change.start), default=0)
    upper = min((c.start for c in others if c.start >= change.stop), default=bin_count)
    if upper <= lower + 1:
        return changes
    ramps = list_ramps(lower, upper, bin_count)
    starts, stops = lower + ramps.edges[:2]
    # The intercept's score may be far more autocorrelated than a slope's, so it dates only itself.
    terms = np.array(sorted(j for j in change.terms if j or j == change.terms[0]))
    gains = (fit_changes(others).compute_gains(ramps, terms) / current.dispersions[terms]).sum(1)
    inflation = current.test_term(index)[2] / current.dispersions[change.terms[0]]
    best = int((gains - _MIN_RAMP_GAIN * inflation * (stops > starts)).argmax())
    if gains[best] > 0:
        change = replace(change, start=int(starts[best]), stop=int(stops[best]))
        current = fit_changes((*earlier, change, *later))
    ramp = create_single_ramp(change.start, change.stop, bin_count)
    while len(change.terms) < term_count:
        gains = _compute_term_gains(current, ramp)[0]
        if gains.max() < 4:
            break
        extended = replace(change, terms=(*change.terms, int(gains.argmax())))
        current = fit_changes((*earlier, extended, *later))
        t, degrees, _ = current.test_term(index, len(change.terms))
        if 2 * stdtr(degrees, -t) * term_count >= significance / 3:
            break
        change = extended
    return (*earlier, change, *later)


def _compute_term_gains(fit: BinRegression, candidates: Candidates) -> Floats:
    """Return the chi-squared gain of each (candidate, tested term)."""
    terms = np.arange(fit.moments.tested_count)
    return np.asarray(fit.compute_gains(candidates, terms) / fit.dispersions[terms])


def _prune_changes(
    fit_changes: _FitChanges, changes: _Changes, significance: float
) -> list[Change]:
    """Drop the changes that later ones made redundant, and the terms that do not move."""
    while changes:
        if len(changes) > 1:
            for index in range(len(changes)):
                changes = _refine_change(fit_changes, changes, index, significance)
        fit = fit_changes(changes)
        p_values = [fit.compute_p_value(index) for index in range(len(changes))]
        if max(p_values) < significance:
            tested = (
                replace(change, p_value=p_value, dispersion=fit.test_term(index)[2])
                for index, (change, p_value) in enumerate(zip(changes, p_values, strict=True))
            )
            return sorted(tested, key=lambda change: change.start)
        weakest = max(range(len(changes)), key=lambda i: (p_values[i], -fit.test_term(i)[0]))
        changes = changes[:weakest] + changes[weakest + 1 :]
    return []


def find_intercept_shifts(moments: BinMoments, changes: list[Change], origin: Floats) -> list[bool]:
    """Flag the changes that move the prediction at `origin`, a point of shape (term,)."""
    fit, flags, column = BinRegression(moments, changes), [], moments.cross.shape[1]
    for index, change in enumerate(changes):
        values = fit.coefficients[column : column + len(change.terms)] * origin[list(change.terms)]
        tests = [fit.test_term(index, position) for position in range(len(change.terms))]
        variance = sum(
            (value / (test[0] + 1e-300)) ** 2 for value, test in zip(values, tests, strict=True)
        )
        flags.append(
            change.terms == (0,) or bool(values.sum() ** 2 > _MIN_INTERCEPT_GAIN * variance)
        )
        column += len(change.terms)
    return flags
