"""The (row, lead) pairs that a forecaster is trained and calibrated on.

A case is one row as forecast from one earlier origin. Forecasts from neighbouring origins are
nearly the same, so a long history uses a sample of the origins. The origin o is used for lead k if
frac(o * golden ratio) < rates[k]. The rates do not increase with k, so a sampled origin has an
unbroken path of leads.

What the series share is learned from pooled rows. In a wide panel they are a sample, which takes
other series at each step. The remaining rows teach only their own series, at lower rates.

One row's errors at neighbouring leads are nearly the same too. So if at most half of the rows are
pooled, each has the first two leads and then either the even or the odd ones, which is its phase.
It also keeps the cases that it would have if it were not pooled.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.jit import inline_helper, kernel
from upweight.forecast.state_access import assume_nonnegative

_FULL_CASE_COUNT = 15_000  # every origin is used until there are this many cases
_FULL_SERIES_CASE_COUNT, _FULL_STEP_COUNT = 1_000, 24  # or this many per series, and steps
_LARGE_CASE_COUNT, _LARGE_STEP_COUNT = 1_000_000, 8  # only 8 steps in a panel this large
_MIN_PATH_COUNT = 1.0  # complete paths that cover each step
_POOLED_CASE_COUNT = 64  # of the last lead, at each step
_SHORT_HISTORY = 2.5  # horizons, in which pooled cases and the other rows' paths are doubled
_LEAD_STRIDE, FIRST_STRIDED_LEAD = 2, 2
_MIN_STRIDED_HORIZON = 4  # so that each phase has a lead
_UNPOOLED_FIRST_RATE = 1 / 3  # of the first lead
_MIN_UNPOOLED_ORIGIN = 2  # no series has an error scale before it
# Fractions of 2^32 that are far from any simple ratio: the golden ratio's, and sqrt(2)'s.
_HASH_RANGE, _ORIGIN_MULTIPLIER, _STEP_MULTIPLIER = 1 << 32, 2654435769, 1779033703


class Cases(NamedTuple):
    """Cases sorted by row, then by lead. Lead 0 is the step after the origin.

    The cases of row r are `row_offsets[r]:row_offsets[r + 1]`.
    """

    rows: Ints  # (case,)
    leads: Ints  # (case,)
    row_offsets: Ints
    is_pooled: Bools  # (row,)


class CaseSampler(NamedTuple):
    """Selects the cases of one block of steps. Arrays are indexed first by `is_pooled`."""

    rates: Floats  # (2, lead): the fraction of rows that have each lead
    bucket_weights: Floats  # (2, lead): one row's cases in one lead bucket sum to at most 1
    pooled_fraction: float
    lead_stride: int  # above 1, a pooled row has only the later leads of its phase
    first_origin: int
    path_lengths: Ints  # (2, origin - first_origin): the number of leads that use each origin
    case_counts: Ints  # (unpooled or 1 + phase, step - first_origin)
    cases_per_row: float

    @classmethod
    def create(cls, rates: Floats, pooled_fraction: float, first_step: int, end_step: int) -> Self:
        """Return a sampler of the rows from `first_step` to before `end_step`.

        `rates` (2, lead) is the fraction of origins to use.
        """
        origin_rates, rates, horizon = rates, rates.copy(), rates.shape[1]
        stride = (
            _LEAD_STRIDE
            if pooled_fraction * _LEAD_STRIDE <= 1 and horizon >= _MIN_STRIDED_HORIZON
            else 1
        )
        rates[1, FIRST_STRIDED_LEAD:] -= (1 - 1 / stride) * (rates[1] - rates[0])[
            FIRST_STRIDED_LEAD:
        ]
        buckets, first_origin = get_lead_buckets(horizon), first_step - horizon
        weights = np.array([1 / np.maximum(np.bincount(buckets, r), 1)[buckets] for r in rates])
        arrays = np.zeros((3 + stride, end_step - first_origin + horizon), np.int64)
        unpooled, pooled = rates.sum(axis=1).tolist()
        cases_per_row = unpooled * (1 - pooled_fraction) + pooled * pooled_fraction
        sampler = cls(
            rates,
            weights,
            pooled_fraction,
            stride,
            first_origin,
            arrays[:2],
            arrays[2:],
            cases_per_row,
        )
        _measure_paths(sampler, origin_rates, end_step)
        return sampler

    def list_full_origins(self, steps: Ints) -> Ints:
        """Return the origins just before `steps` that every row and every lead uses."""
        return np.asarray(
            steps[self.path_lengths[0, steps - 1 - self.first_origin] == self.rates.shape[1]] - 1
        )

    def sample_cases(self, series: Ints, steps: Ints, ranks: Ints) -> Cases:
        """Return the cases of some rows. `ranks` numbers the series, from 0 and without gaps."""
        kinds: Any = np.empty(len(steps), np.uint8)
        offsets = np.zeros(len(steps) + 1, np.int64)
        _count_cases(self, series, steps, ranks, kinds, offsets)
        rows, leads = np.empty((2, offsets[-1]), np.int64)
        cases = Cases(rows, leads, offsets, kinds > 0)
        _fill_cases(self, steps, kinds, cases, np.full(self.case_counts.shape, -1))
        return cases


def compute_sampling_rates(
    horizon: int, step_count: int, row_count: int, panel_width: float
) -> tuple[Floats, float]:
    """Return a `CaseSampler`'s rates and pooled fraction, after this much history.

    `panel_width` is the recent number of rows per step.
    """
    case_count = horizon * row_count * _POOLED_CASE_COUNT / max(panel_width, _POOLED_CASE_COUNT) + 1
    step_count, leads = step_count + 1, np.arange(horizon)
    rate = max(
        _FULL_CASE_COUNT / case_count,
        min(
            max(_FULL_SERIES_CASE_COUNT / horizon, _FULL_STEP_COUNT) / step_count,
            _LARGE_CASE_COUNT / case_count,
        ),
        _LARGE_STEP_COUNT / step_count,
        _MIN_PATH_COUNT / horizon,
    )
    pooled = np.minimum(rate * np.maximum(horizon / (8 * (leads + 1)), 1), 1)
    factor = 2 if step_count < _SHORT_HISTORY * horizon else 1
    fraction = 1 / max(panel_width * float(pooled[-1]) / (factor * _POOLED_CASE_COUNT), 1)
    unpooled = np.maximum(factor * _MIN_PATH_COUNT / horizon, _UNPOOLED_FIRST_RATE * (leads == 0))
    unpooled = np.minimum(unpooled, pooled)
    return np.array([unpooled if fraction < 1 else pooled, pooled]), fraction


def list_all_cases(row_count: int, horizon: int) -> Cases:
    """Return every lead of every row, in the order of a flattened (row, lead) array."""
    rows, leads = np.indices((row_count, horizon)).reshape(2, -1)
    return Cases(rows, leads, np.arange(row_count + 1) * horizon, np.ones(row_count, bool))


@cache
def get_lead_buckets(horizon: int) -> Ints:
    """Return each lead's bucket. The buckets hold 1, 2, 4, ... leads."""
    return np.frexp(np.arange(1, horizon + 1))[1].astype(np.int64) - 1


@inline_helper
def _has_case(sampler: CaseSampler, kind: int, origin_index: int, lead: int) -> bool:
    """Return whether the rows of a `kind`, 0 if unpooled or else 1 + phase, have a case."""
    lengths = sampler.path_lengths
    if lead < lengths[0, origin_index] or not kind:
        return bool(lead < lengths[0, origin_index])
    is_in_phase = lead < FIRST_STRIDED_LEAD or lead % sampler.lead_stride == kind - 1
    return bool(lead < lengths[1, origin_index] and is_in_phase)


@kernel
def _measure_paths(sampler: CaseSampler, origin_rates: Floats, end_step: int) -> None:
    """Fill `path_lengths` and `case_counts`, which are zero, for the origins before `end_step`."""
    for origin in range(max(sampler.first_origin, 0), end_step):
        position = (origin * _ORIGIN_MULTIPLIER & (_HASH_RANGE - 1)) / _HASH_RANGE
        index, length = origin - sampler.first_origin, 0
        has_unpooled_path = origin >= _MIN_UNPOOLED_ORIGIN or sampler.pooled_fraction == 1
        for is_pooled in range(1 - has_unpooled_path, 2):  # the pooled rates are no lower
            while length < origin_rates.shape[1] and position < origin_rates[is_pooled, length]:
                length += 1
            sampler.path_lengths[is_pooled, index] = length
        for kind, counts in enumerate(sampler.case_counts):
            for lead in range(length):
                counts[index + lead + 1] += _has_case(sampler, kind, index, lead)


@kernel
def _count_cases(
    sampler: CaseSampler, series: Ints, steps: Ints, ranks: Ints, kinds: Ints, offsets: Ints
) -> None:
    """Write each row's kind, as in `_has_case`, and the offsets of the rows' cases."""
    threshold = int(sampler.pooled_fraction * _HASH_RANGE)
    for row in range(len(steps)):
        key = ranks[series[row]] * _ORIGIN_MULTIPLIER + steps[row] * _STEP_MULTIPLIER
        key &= _HASH_RANGE - 1
        kind = kinds[row] = 1 + key * sampler.lead_stride // threshold if key < threshold else 0
        offsets[row + 1] = (
            offsets[row] + sampler.case_counts[kind, steps[row] - sampler.first_origin]
        )


@kernel
def _fill_cases(
    sampler: CaseSampler, steps: Ints, kinds: Ints, cases: Cases, first_cases: Ints
) -> None:
    """Write each case's row and lead.

    Rows of the same kind and step have the same leads, so they are copied from the first such row.
    `first_cases`, which is -1 and shaped like `case_counts`, records where those are.
    """
    for row in range(len(steps)):
        start, stop = assume_nonnegative(cases.row_offsets[row]), cases.row_offsets[row + 1]
        kind, index = int(kinds[row]), assume_nonnegative(steps[row] - sampler.first_origin)
        source, lead = first_cases[kind, index], 0
        if source >= 0:
            for case in range(start, stop):
                lead = cases.leads[assume_nonnegative(source + case - start)]
                cases.rows[case], cases.leads[case] = row, lead
            continue
        first_cases[kind, index], case = start, start
        while case < stop:
            cases.rows[case], cases.leads[case] = row, lead
            case, lead = case + _has_case(sampler, kind, index - 1 - lead, lead), lead + 1
