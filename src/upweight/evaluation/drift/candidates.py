"""The profiles among which the search chooses a change, and the squared error that each removes.

A profile has one weight per time bin. A set of profiles reads the bins of its `window` one by one,
and all others as one further bin: their sum under the weights `tail`.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper, reduction_helper

_RAMP_GRID_SIZE = 16
_PULSE_LENGTH_COUNT = 9
_MIN_INFORMATION = 8.0  # in rows, on the smaller side of a change
_RAMP_STARTS, _RAMP_STOPS = np.triu_indices(_RAMP_GRID_SIZE, 1)


class Candidates(NamedTuple):
    """Profiles that rise from 0 to 1 between two bin edges, and return to 0 at a third."""

    edges: Ints  # (3, profiles), counted from the window's start
    window: slice
    tail: Floats  # (bins,)


class BinTerms(NamedTuple):
    """The terms that a change could move, in each bin of a window and then in its tail."""

    projections: Floats  # (bins, terms * fitted columns): on an orthonormal basis of the fit
    squares: Floats  # (bins, 2 * terms): the products with itself, then with the intercept
    sums: Floats  # (bins, 2 * terms): the scores, then the row counts


def compute_profiles(starts: Ints, stops: Ints, length: int) -> Floats:
    """Return the ramps from `starts` to `stops` at each bin's centre, of shape (ramp, length)."""
    widths = np.maximum(stops - starts, 1e-9)[:, None]
    profiles: Floats = (np.arange(0.5, length) - starts[:, None]) / widths
    return np.minimum(np.maximum(profiles, 0, out=profiles), 1, out=profiles)


@lru_cache(maxsize=8)
def list_intervals(bin_count: int) -> Candidates:
    """Return every step, then pulses of many lengths."""
    edges = [(start, start, bin_count) for start in range(1, bin_count)]
    lengths = np.geomspace(2, max(bin_count / 2, 2), _PULSE_LENGTH_COUNT).astype(int)
    for length in np.unique(lengths):
        starts = range(1, bin_count - length, max(length // 3, 1))
        edges += [(start, start, start + length) for start in starts]
    return Candidates(np.array(edges).T.copy(), slice(0, bin_count), np.zeros(bin_count))


@lru_cache(maxsize=64)
def list_ramps(lower: int, upper: int, bin_count: int) -> Candidates:
    """Return every step between the edges `lower` and `upper`, then ramps on a grid of them."""
    steps = np.arange(1, upper - lower)
    grid = np.unique(np.linspace(lower, upper, _RAMP_GRID_SIZE).round().astype(np.int64)) - lower
    is_used = len(grid) > _RAMP_STOPS
    starts, stops = (np.append(steps, grid[side[is_used]]) for side in (_RAMP_STARTS, _RAMP_STOPS))
    edges = np.array([starts, stops, np.full(len(starts), upper - lower + 1)])
    tail = (np.arange(bin_count) >= upper).astype(np.float64)
    return Candidates(edges, slice(lower, upper), tail)


def create_single_ramp(start: int, stop: int, bin_count: int) -> Candidates:
    """Return one ramp, as a tail without a window."""
    tail = compute_profiles(np.array([start]), np.array([stop]), bin_count)[0]
    return Candidates(np.array([[0], [0], [1]]), slice(0, 0), tail)


def compute_gains(candidates: Candidates, terms: BinTerms) -> Floats:
    """Return the squared error that each (profile, term) removes, net of term 0's."""
    out = np.empty((candidates.edges.shape[1], terms.sums.shape[1] // 2))
    scratch = BinTerms._make(np.empty((len(each) + 2, each.shape[1])) for each in terms)
    _compute_gains(candidates.edges, terms, scratch, out)
    return out


@kernel
def _compute_gains(edges: Ints, terms: BinTerms, scratch: BinTerms, out: Floats) -> None:
    """Write score ** 2 / information, after regressing out the fit and term 0's own change.

    Each array of `scratch` has two more rows than that of `terms`.
    """
    _sum_suffixes(terms.projections, scratch.projections)
    _sum_suffixes(terms.squares, scratch.squares)
    _sum_suffixes(terms.sums, scratch.sums)
    count, size = out.shape[1], terms.projections.shape[1] // out.shape[1]
    projections, squares, sums = scratch.projections[-1], scratch.squares[-1], scratch.sums[-1]
    for p in range(len(out)):
        _sum_profile(terms.projections, scratch.projections, edges, p, 1)
        _sum_profile(terms.squares, scratch.squares, edges, p, 2)
        _sum_profile(terms.sums, scratch.sums, edges, p, 1)
        first_information = np.inf
        for j in range(count):
            own, cross = _multiply_rows(projections[j * size : (j + 1) * size], projections)
            total, shared = squares[j] + 1e-300, squares[count + j] - cross
            slope = shared / first_information
            score, information = sums[j] - slope * sums[0], total - own - slope * shared
            if j == 0 and information > 1e-6 * total:
                first_information = information
            is_informative = information / total * sums[count + j] >= _MIN_INFORMATION
            out[p, j] = score * score / information if is_informative else 0.0


@kernel_helper
def _sum_suffixes(values: Floats, out: Floats) -> None:
    """Write out[i] = sum(values[i:]), for i up to len(values)."""
    for k in range(out.shape[1]):
        out[len(values), k] = 0.0
    for i in range(len(values) - 1, -1, -1):
        row, later, sums = values[i], out[i + 1], out[i]
        for k in range(len(row)):
            sums[k] = later[k] + row[k]


@inline_helper
def _sum_profile(values: Floats, suffixes: Floats, edges: Ints, index: int, power: int) -> None:
    """Write the sum of `values` under a profile's `power` to the last row of `suffixes`."""
    start, stop, out = edges[0, index], edges[1, index], suffixes[-1]
    plateau, rest = suffixes[stop], suffixes[edges[2, index]]
    for k in range(len(out)):
        out[k] = plateau[k] - rest[k]
    for i in range(start, stop):
        row, weight = values[i], (i - start + 0.5) / (stop - start)
        weight = weight * weight if power == 2 else weight
        for k in range(len(out)):
            out[k] += weight * row[k]


@reduction_helper
def _multiply_rows(row: Floats, other: Floats) -> tuple[float, float]:
    """Return row @ row, and the product of `row` with the start of `other`."""
    own = cross = 0.0
    for k in range(len(row)):
        own += row[k] * row[k]
        cross += row[k] * other[k]
    return own, cross
