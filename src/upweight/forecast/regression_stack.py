"""A stack of weighted ridge regressions, each with one forgetting rate per SIMD lane."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.gram import GramScratch
from upweight.numerics.ldl import build_normal_equations, solve_ldl
from upweight.numerics.moments import (
    FIRST_FEATURE,
    TARGET,
    MomentScratch,
    allocate_moment_scratch,
    get_packed_size,
    get_row_offset,
    merge_moments,
)
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    allocate_vectors,
    broadcast,
    load,
    store,
)

_SHRINKAGE = 0.1  # of each lane's moments towards those of the last, undecayed lane


class Accumulators(NamedTuple):
    """The fields of a `RegressionStack`, and scratch arrays, as an argument of `merge_samples`."""

    moments: Floats
    centres: Floats
    gram_scratch: GramScratch
    moment_scratch: MomentScratch


@stored
@dataclass
class RegressionStack:
    """The sufficient statistics of several regressions with the same number of features."""

    moments: Floats  # (regression, packed moment, lane)
    centres: Floats  # (regression, 2 + feature)

    @classmethod
    def create_empty(cls, regression_count: int, feature_count: int) -> Self:
        return cls(
            allocate_vectors(regression_count, get_packed_size(feature_count)),
            np.zeros((regression_count, FIRST_FEATURE + feature_count)),
        )

    @property
    def feature_count(self) -> int:
        return int(self.centres.shape[1]) - FIRST_FEATURE

    def solve_and_decay(self, ridge: Floats, decay: Floats | None) -> Floats:
        """Return the (regression, slopes + intercept, lane) coefficients, then decay the moments.

        `ridge` (regression, lane) penalizes every term. `decay` (lane,) multiplies the weights.
        """
        size = self.moments.shape[1]
        coefficients = allocate_vectors(len(self.moments), self.feature_count + 1)
        scratch = allocate_vectors(3, size), np.zeros((3, size))
        factors = np.empty((0, VECTOR_WIDTH)) if decay is None else decay[None]
        _solve_and_decay(self.moments, self.centres, ridge, factors, coefficients, *scratch)
        return coefficients

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(self.create_empty(shapes["model_count"], shapes["feature_count"]))

    @property
    def accumulators(self) -> Accumulators:
        return Accumulators(self.moments, self.centres, *self._scratch)

    @cached_property
    def _scratch(self) -> tuple[GramScratch, MomentScratch]:
        count = self.feature_count
        return GramScratch.allocate(FIRST_FEATURE + count), allocate_moment_scratch(count)


@kernel_helper
def merge_samples(accumulators: Accumulators, regression: int, factor: float) -> None:
    """Add the Gram matrix of rows sqrt(weight) * (features, target, 1), times `factor`."""
    moments, centres, (_, gram), (block, _, zero_centre, deltas, _) = accumulators
    count, one = centres.shape[1] - FIRST_FEATURE, broadcast(1.0)
    sums = gram[count + 1]
    block[0] = weight_sum = sums[count + 1]
    for j in range(TARGET, FIRST_FEATURE + count):
        column, offset = count if j == TARGET else j - FIRST_FEATURE, get_row_offset(j)
        block[offset] = mean = sums[column] / weight_sum
        block[offset + TARGET] = gram[count, column] - mean * sums[count]
        for k in range(j + 1 - FIRST_FEATURE):
            block[offset + FIRST_FEATURE + k] = gram[column, k] - mean * sums[k]
    if weight_sum > 0:
        totals, centre = moments[regression], centres[regression]
        merge_moments(
            totals, centre, one, block, zero_centre, broadcast(factor), False, count, deltas
        )


@kernel
def _solve_and_decay(
    moments: Floats,
    centres: Floats,
    ridge: Floats,
    decay: Floats,
    out: Floats,
    vector_scratch: Floats,
    scalar_scratch: Floats,
) -> None:
    """Solve (S + ridge * I) b = s in each lane, then decay `moments` unless `decay` is empty."""
    count = centres.shape[1] - FIRST_FEATURE
    penalized, system, deltas = vector_scratch[0], vector_scratch[1], vector_scratch[2]
    zero_sample, centre, zero_centre = scalar_scratch[0], scalar_scratch[1], scalar_scratch[2]
    zero_sample[0] = 1.0
    zero, one = broadcast(0.0), broadcast(1.0)
    for k in range(len(moments)):
        source, slopes, penalty = moments[k], out[k], load(ridge, k)
        for entry in range(len(source)):
            store(penalized, entry, load(source, entry))
        for j in range(centres.shape[1]):
            centre[j] = centres[k, j]
        # An all-zero sample with weight `penalty` is the ridge on the intercept.
        merge_moments(
            penalized, centre, one, zero_sample, zero_centre, penalty, False, count, deltas
        )
        build_normal_equations(penalized, count, _SHRINKAGE, zero, system)
        for j in range(count):
            diagonal = get_row_offset(j) + j
            store(system, diagonal, load(system, diagonal) + penalty)
        solve_ldl(system, count, slopes, deltas)
        intercept = load(penalized, get_row_offset(1))
        for j in range(count):
            feature_mean = load(penalized, get_row_offset(FIRST_FEATURE + j))
            intercept = intercept - load(slopes, j) * feature_mean
        store(slopes, count, intercept)
        if not len(decay):
            continue
        for j in range(centres.shape[1]):
            centre[j] = centres[k, j]
        factors = load(decay, 0)
        merge_moments(source, centres[k], factors, zero_sample, centre, zero, False, count, deltas)
