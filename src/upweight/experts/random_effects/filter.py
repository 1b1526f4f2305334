"""The state of the random-effects filter, and the walk-forward learning of its hyperparameters.

The kernel runs with fixed hyperparameters between refits, which get geometrically rarer. A refit
estimates three things from earlier timestamps only:

- the dispersion, by Pearson's statistic of the prequential residuals;
- beta and the lane coefficients, by a ridge regression of each row on its prequential design;
- each block's prior variance, by MacKay's fixed point, sum(effect ** 2) / sum(P / (P + penalty)).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.stored import ShapeChecker, stored
from upweight.experts.random_effects.kernel import (
    BASE_COLUMN,
    CACHE_ENTRY,
    COMMON_BLOCK,
    COMMON_TERM,
    DECAYED_LANE_COUNT,
    INTERCEPT_BLOCK,
    NEWTON,
    ROW,
    TERM,
    UNTRAINED_TERM,
    Inputs,
    Parameters,
    Rows,
    Scratch,
    TermState,
    filter_block,
)
from upweight.families.base import Family
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import TrainingBatch
from upweight.online.snapshots import SnapshotRing, count_snapshots

# Each lane's half-life in sampling intervals, and its penalty in rows.
_INTERCEPT_HALF_LIVES = np.array([0.7, 3, 12, 64, 512, 8192, np.inf, np.inf])
_INTERCEPT_PENALTY_ROWS = np.array([2.0] * DECAYED_LANE_COUNT + [np.inf] * 2)
_SLOPE_HALF_LIVES = np.array([1, 4, 16, 64, 512, 8192, np.inf, np.inf])
_SLOPE_PENALTY_ROWS = np.array([16.0, 16, 16, 16, 16, 16, 4, 256])
_COMMON_HALF_LIVES = np.array([0.3, 1, 3, 10, 40, 200, 1000, 5000])
_COMMON_PENALTY_ROWS = np.ones(VECTOR_WIDTH)
_MAX_SLOPE_BLOCK_COUNT = 12
MAX_SLOPE_LEVEL_COUNT = 10_000  # later levels keep the pooled slopes
# The first prior is wide: a narrow one would count large effects as noise, and stay narrow.
_INITIAL_PENALTY_ROWS, _MAX_INITIAL_LINK_VARIANCE = 0.02, 10.0
_INERT_PENALTY = 1e150  # for a factor with one level so far, which has no effect
_PSEUDO_LEVEL_PENALTY_ROWS = 2.0
_PSEUDO_LEVEL_PENALTY_LABELS = 8.0  # for classes: a standard deviation of 0.7 in even log odds
_LANE_PRIOR_VARIANCE = 0.03  # of a lane coefficient
_MIN_STALE_RATIO, _MAX_STALE_RATIO = 0.25, 0.9
_REFIT_GROWTH = 8  # after n timestamps, the next refit is 1 + n // 8 timestamps later
_REFIT_DISCOUNT = 0.9  # of the regression's sums, since older designs had other hyperparameters
_DISPERSION_ROW_COUNT = 50.0
_START_ROW_COUNT = 100.0
_MIN_BINARY_DISPERSION = 0.8
_PRIOR_ITERATION_COUNT = 4
_MAX_PRIOR_LEVEL_COUNT = 20_000  # a larger block's prior is estimated from a regular sample
_BLOCK_ELEMENTS = 250_000
_MAX_CACHED_TERM_COUNT = 30_000


class FilterRows(NamedTuple):
    """The filter's input for training rows or for queries."""

    regressors: Floats  # (rows, 2 + numeric features), in column-major order
    codes: Sequence[Ints]  # one array per slot of an intercept block; -1 for an unseen level


@stored
@dataclass
class Factor:
    """A categorical feature or the group. A level's slope terms follow its intercept term."""

    signs: Floats  # of each input column
    slope_count: int  # on the first numeric features
    first_terms: Ints  # the intercept term of each level

    def count_terms(self) -> int:
        level_count = len(self.first_terms)
        return level_count + self.slope_count * min(level_count, MAX_SLOPE_LEVEL_COUNT)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_index(self.slope_count, shapes["regressor_count"] - 1)
        shapes.expect_index(len(self.signs) - 1, 2)
        last_sloped_term = self.first_terms[:MAX_SLOPE_LEVEL_COUNT].max(initial=0)
        for term in (
            self.first_terms.min(initial=0),
            self.first_terms.max(initial=0),
            last_sloped_term + self.slope_count,
        ):
            shapes.expect_index(int(term), shapes["term_count"])


@stored
@dataclass
class RandomEffectsFilter:
    """Drifting random effects for one output. `kernel` describes the model and the arrays."""

    family: Family
    factors: list[Factor]
    center: Floats  # of the regressors: their means at the first timestamp
    base_prior: float  # the prior mean of the base predictor's coefficient
    coefficients: Floats
    lane_coefficients: Floats
    penalties: Floats  # (factors,)
    terms: Records
    sums: Floats
    lanes: Floats
    history: Floats
    generations: Ints
    gram: Floats  # the regression's discounted sums, with the working response last
    pending_gram: Floats  # since the latest refit
    pending_totals: Floats  # as `Scratch.totals`
    pearson_sums: Floats  # the numerator and denominator of the dispersion
    row_count: float = 0.0  # discounted as `gram`
    pending_row_count: float = 0.0
    row_information: float = 0.0  # the mean weight * Hessian of a row
    row_weight: float = 0.0  # the mean weight of a row
    pending_weight: float = 0.0
    has_drift: bool = True  # if False, the lanes with a finite half-life are disabled
    term_count: int = 2
    time_count: int = 0
    next_refit: int = 1
    last_step: float = 0.0

    @classmethod
    def create(
        cls,
        family: Family,
        signs: Sequence[Sequence[float]],
        is_varied: Sequence[bool],
        center: Floats,
        row_weight: float,
        base_prior: float,
    ) -> Self:
        """Create an untrained filter.

        Parameters
        ----------
        family
            The GLM family.
        signs
            For each factor, the sign of each of its input columns.
        is_varied
            For each factor, whether the first timestamp has more than one of its levels.
        center : (regressors,)
            Typical values of the regressors, with 0 for the intercept.
        row_weight
            A typical row's weight, which sets the scale of the first prior.
        base_prior
            The prior mean of the base predictor's coefficient.

        Returns
        -------
        RandomEffectsFilter
        """
        mean = family.apply_inverse_link(center[BASE_COLUMN])
        hessian = family.compute_gradient_hessian(mean, mean)[1]
        factors: list[Factor] = []
        remaining_count = _MAX_SLOPE_BLOCK_COUNT
        for factor_signs in reversed(signs):
            slope_count = min(len(center) - 2, remaining_count) if len(factor_signs) == 1 else 0
            remaining_count -= slope_count
            factors.insert(0, Factor(np.array(factor_signs), slope_count, np.zeros(0, np.int64)))
        row_information = float(max(hessian, 1e-6) * row_weight)
        penalty = _INITIAL_PENALTY_ROWS * row_information
        if not family.is_quadratic:  # a rare event says too little to correct a wide prior
            penalty += row_weight * (1 / _MAX_INITIAL_LINK_VARIANCE + max(1 - hessian, 0.0))
        block_count = len(factors) + _MAX_SLOPE_BLOCK_COUNT - remaining_count + 1
        size = len(center) + block_count * VECTOR_WIDTH + 1
        return cls(
            family,
            factors,
            center,
            base_prior=base_prior,
            coefficients=base_prior * np.eye(len(center))[BASE_COLUMN],
            lane_coefficients=np.zeros((block_count, VECTOR_WIDTH)),
            penalties=np.where(is_varied, penalty, _INERT_PENALTY),
            terms=np.zeros(2, TERM),
            sums=np.zeros((2, len(center) + 1)),
            lanes=np.zeros((2, 2, VECTOR_WIDTH)),
            history=np.zeros((1, 2, 2)),
            generations=np.zeros((2, 0), np.int64),
            gram=np.zeros((size, size)),
            pending_gram=np.zeros((size, size)),
            pending_totals=np.zeros(3),
            pearson_sums=np.array([row_weight, 1.0]) * (not family.is_quadratic),
            row_information=row_information,
            row_weight=row_weight,
        )

    @property
    def dispersion(self) -> float:
        numerator, denominator = self.pearson_sums
        estimate = float(numerator / denominator) if denominator else 0.0
        # A run of equal class labels would otherwise remove every ridge.
        return max(estimate, _MIN_BINARY_DISPERSION * self.row_weight * self.family.is_bounded)

    def process_batch(
        self,
        batch: TrainingBatch,
        first_time: int,
        rows: FilterRows,
        queries: FilterRows,
        available_row_count: Ints,
        bucket_count: int,
    ) -> tuple[Rows, Rows]:
        """Train on the timestamps of `batch` from `first_time` on, and predict the queries.

        Parameters
        ----------
        batch
            Supplies the labels, the weights and the times.
        first_time
            The index of the first timestamp to train on.
        rows, queries
            The regressors and the codes.
        available_row_count
            As in `QueryBatch`.
        bucket_count
            The number of lead buckets at which each row is predicted.

        Returns
        -------
        tuple of two Rows
            For the rows and the queries. Predictors are NaN until the filter has been trained.
        """
        offsets, time_count = batch.times.row_offsets, len(batch.times.ticks)
        if len(batch):
            self._add_terms(rows.codes, bucket_count, batch.times.is_undelayed)
        kernel_queries = self._build_columns(queries, 1)
        columns = self._build_columns(rows, bucket_count)
        kernel_rows = columns._replace(
            regressors=columns.regressors.T.copy(), terms=columns.terms.T.copy()
        )
        max_time_rows = int(np.diff(offsets).max(initial=0))
        max_block_rows = min(max(max_time_rows, _BLOCK_ELEMENTS // len(self.gram)), len(batch))
        scratch = self._allocate_scratch(
            max_time_rows, max_block_rows, len(available_row_count), kernel_rows.terms.shape[1]
        )
        state = TermState(self.terms, self.sums, self.lanes, self.history)
        ring = SnapshotRing.from_arrays(self.generations, self.history)
        time, query, parameters = first_time, 0, self.build_parameters()
        if is_new := not self.time_count:
            query = int(np.searchsorted(available_row_count, offsets[time], side="right"))
        while time < time_count or query < len(available_row_count):
            stop = int(np.searchsorted(offsets, offsets[time] + max_block_rows, side="right")) - 1
            stop = min(stop, time + self.next_refit - self.time_count)
            # The queries at the end of a block wait for the refit that may follow it.
            stop_row = offsets[stop] + (time == time_count)
            stop_query = int(np.searchsorted(available_row_count, stop_row))
            inputs = Inputs(
                batch.y,
                batch.weight,
                batch.frequency,
                available_row_count,
                self.last_step,
                self.time_count,
            )
            filter_block(
                self.family,
                state,
                ring,
                parameters,
                kernel_rows,
                kernel_queries,
                inputs,
                batch.times,
                (time, stop, query, stop_query),
                scratch,
            )
            if stop > time:
                self._add_design(scratch.design[: offsets[stop] - offsets[time]], parameters)
                self.pending_row_count += float(
                    batch.frequency[offsets[time] : offsets[stop]].sum()
                )
                self.pending_weight += float(batch.weight[offsets[time] : offsets[stop]].sum())
                self.last_step = max(self.last_step, float(batch.times.elapsed_steps[stop - 1]))
                self.time_count += stop - time
                if self.time_count == self.next_refit:
                    self._refit()
                    parameters = self.build_parameters()
            time, query = stop, stop_query
        if is_new:
            kernel_rows.predictors[:, : offsets[first_time + 1]] = np.nan
        return kernel_rows, kernel_queries

    def build_parameters(self) -> Parameters:
        """Return the current hyperparameters, with every intercept block before the slopes."""
        factors, factor_count = self.factors, len(self.factors)
        columns = [BASE_COLUMN + 1 + k for factor in factors for k in range(factor.slope_count)]
        # A slope's penalty is in rows of its regressor's mean square. Zero disables the slope.
        squares = np.diagonal(self.gram)[columns] / max(self.row_count, 1.0)
        is_active = (self.penalties < _INERT_PENALTY).repeat([each.slope_count for each in factors])
        slope_penalties = (
            np.where(is_active & (squares > 0), squares, np.inf)[:, None] * _SLOPE_PENALTY_ROWS
        )
        intercept_penalties = (
            self.penalties[:, None] + self.row_information * _INTERCEPT_PENALTY_ROWS
        )
        common_penalties = self.row_information * _COMMON_PENALTY_ROWS
        columns.append(COMMON_BLOCK)
        signs = [*(factor.signs for factor in factors), *np.ones((len(columns), 1))]
        penalties = np.append(self.penalties, np.ones(len(columns)))
        half_lives = np.array(
            [_INTERCEPT_HALF_LIVES] * factor_count
            + [_SLOPE_HALF_LIVES] * (len(columns) - 1)
            + [_COMMON_HALF_LIVES]
        )
        lane_penalties = np.vstack([intercept_penalties, slope_penalties, common_penalties])
        return Parameters(
            self.coefficients,
            self.lane_coefficients,
            np.where(self.has_drift | np.isinf(half_lives), lane_penalties, np.inf),
            1 / half_lives,
            penalties,
            np.sqrt(self.dispersion / penalties),
            np.array([INTERCEPT_BLOCK] * factor_count + columns),
            np.cumsum([0, *map(len, signs)]),
            np.concatenate(signs),
            float(self.center[BASE_COLUMN]),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        regressor_count, capacity = len(self.center), len(self.terms)
        block_count = 1 + sum(1 + factor.slope_count for factor in self.factors)
        size = regressor_count + block_count * VECTOR_WIDTH + 1
        shapes.define(term_count=capacity, regressor_count=regressor_count)
        shapes.expect_index(regressor_count - 2, shapes["feature_count"] + 1)
        shapes.expect_index(self.term_count - 1, capacity)
        level_term_count = sum(factor.count_terms() for factor in self.factors)
        shapes.expect_index(self.term_count - (COMMON_TERM + 1) - level_term_count, 1)
        shapes.expect_index(self.next_refit - self.time_count - 1, self.time_count + 1)
        shapes.expect(self.coefficients, regressor_count)
        shapes.expect(self.lane_coefficients, block_count, VECTOR_WIDTH)
        shapes.expect(self.penalties, len(self.factors))
        shapes.expect(self.sums, capacity, regressor_count + 1)
        shapes.expect(self.lanes, capacity, 2, VECTOR_WIDTH)
        bucket_count = self.generations.shape[-1]
        has_snapshots = bucket_count > 1 or len(self.history) > 1
        shapes.expect(self.history, 1 + 2 * bucket_count * has_snapshots, capacity, 2)
        shapes.expect(self.generations, capacity, max(bucket_count, 1))
        for gram in self.gram, self.pending_gram:
            shapes.expect(gram, size, size)
        shapes.expect(self.pending_totals, 3)
        shapes.expect(self.pearson_sums, 2)

    def _add_design(self, design: Floats, parameters: Parameters) -> None:
        """Add the rows of `design` to `pending_gram`. Without drift, most columns are zero."""
        if self.has_drift or len(design) < len(self.gram):
            self.pending_gram += design.T @ design
            return
        is_used = np.ones(len(self.gram), dtype=bool)
        is_used[len(self.center) : -1] = (parameters.decay_rates == 0).ravel()
        design = design.compress(is_used, axis=1)
        self.pending_gram[np.ix_(is_used, is_used)] += design.T @ design

    def _add_terms(self, codes: Sequence[Ints], bucket_count: int, is_undelayed: bool) -> None:
        """Allocate the terms of new levels. The arrays grow geometrically."""
        slot_codes = iter(codes)
        for factor in self.factors:
            level_count = max(int(next(slot_codes).max()) + 1 for _ in factor.signs)
            if len(levels := np.arange(len(factor.first_terms), level_count)):
                sizes = 1 + factor.slope_count * (levels < MAX_SLOPE_LEVEL_COUNT)
                first_terms = self.term_count + np.cumsum(sizes) - sizes
                factor.first_terms = np.append(factor.first_terms, first_terms)
                self.term_count += int(sizes.sum())
        capacity = len(self.terms)
        if self.term_count > capacity:
            capacity = max(self.term_count, capacity + capacity // 4)
        self.terms = pad_array(self.terms, capacity)
        self.sums = pad_array(self.sums, capacity, self.sums.shape[1])
        self.lanes = pad_array(self.lanes, capacity, 2, VECTOR_WIDTH)
        version_count = 1 + count_snapshots(bucket_count, is_undelayed)
        self.history = pad_array(self.history, version_count, capacity, 2)
        self.generations = pad_array(self.generations, capacity, bucket_count)

    def _build_columns(self, rows: FilterRows, bucket_count: int) -> Rows:
        """Return `Rows` in the layout of queries."""
        intercepts, slopes, slot_codes = [], [], iter(rows.codes)
        for factor in self.factors:
            for _ in factor.signs:
                codes = next(slot_codes)
                is_known = (codes >= 0) & (codes < len(factor.first_terms))
                terms = np.where(
                    is_known, factor.first_terms.take(codes, mode="clip"), UNTRAINED_TERM
                )
                intercepts.append(terms)
                has_slopes = is_known & (codes < MAX_SLOPE_LEVEL_COUNT)
                slopes.append((terms + np.arange(1, 1 + factor.slope_count)[:, None]) * has_slopes)
        slopes.append(np.full(len(rows.regressors), COMMON_TERM))
        predictors = np.full((2, len(rows.regressors), max(bucket_count, 1)), np.nan)
        return Rows(
            np.subtract(rows.regressors.T, self.center[:, None], order="C"),
            np.vstack(intercepts + slopes),
            predictors,
            np.ones(len(rows.regressors)),
        )

    def _allocate_scratch(
        self, time_rows: int, block_rows: int, query_count: int, slot_count: int
    ) -> Scratch:
        column_count = self.sums.shape[1]
        change_count = time_rows * sum(len(factor.signs) for factor in self.factors)
        return Scratch(
            np.empty((block_rows, len(self.gram))),
            self.pending_totals,
            np.empty(len(self.center)),
            np.zeros(
                1 << min(self.term_count, query_count, _MAX_CACHED_TERM_COUNT).bit_length(),
                CACHE_ENTRY,
            ),
            np.empty(time_rows, ROW),
            np.empty((time_rows, column_count)),
            np.empty((time_rows, slot_count)),
            np.empty((time_rows, slot_count)),
            np.zeros(len(self.factors) + 1, np.int64),
            np.empty(change_count, np.int64),
            np.empty(change_count, NEWTON),
            np.empty((change_count, column_count + 1)),
        )

    def _refit(self) -> None:
        """Merge the pending sums, and estimate the hyperparameters from them."""
        old_dispersion, new_count = self.dispersion, self.pending_row_count
        retained = _DISPERSION_ROW_COUNT / (_DISPERSION_ROW_COUNT + new_count)
        self.pearson_sums = retained * self.pearson_sums + self.pending_totals[:2]
        # Rows with larger errors than the present ones, such as the very first, count for less.
        ratio = self.dispersion / old_dispersion if self.dispersion < old_dispersion else 1.0
        discount = _REFIT_DISCOUNT * ratio
        if np.count_nonzero(self.penalties < _INERT_PENALTY) > 1 and ratio < _MAX_STALE_RATIO:
            # A term's sums include the errors of the other factors' earlier estimates.
            for values in self.sums, self.terms["precision"]:
                values *= max(ratio, _MIN_STALE_RATIO)
        information_sum = discount * self.row_count * self.row_information + self.pending_totals[2]
        weight_sum = discount * self.row_count * self.row_weight + self.pending_weight
        self.gram = discount * self.gram + self.pending_gram
        self.row_count = discount * self.row_count + new_count
        self.row_information = max(information_sum / self.row_count, 1e-150)
        self.row_weight, self.pending_weight = weight_sum / self.row_count, 0.0
        self.pending_gram[:], self.pending_totals[:], self.pending_row_count = 0.0, 0.0, 0.0
        self.next_refit = self.time_count + 1 + self.time_count // _REFIT_GROWTH
        matrix, scale = self.build_normal_matrix()
        base_residuals = self.gram[:-1, -1] - self.base_prior * self.gram[:-1, BASE_COLUMN]
        solution = scale * np.linalg.solve(matrix, scale * base_residuals)
        solution[BASE_COLUMN] += self.base_prior
        self.coefficients = solution[: len(self.center)].copy()
        self.lane_coefficients = solution[len(self.center) :].reshape(-1, VECTOR_WIDTH).copy()
        if self.dispersion > 0:
            self.penalties = np.array(
                list(map(self._estimate_penalty, self.factors, self.penalties, strict=True))
            )

    def build_normal_matrix(self) -> tuple[Floats, Floats]:
        """Return the regression's penalized matrix with a unit diagonal, and the scale for that."""
        gram, regressor_count = self.gram[:-1, :-1], len(self.center)
        ridge = np.full(len(gram), self.dispersion / _LANE_PRIOR_VARIANCE)
        # The first few rows say too little about the regressors' scale to set a weak ridge by it.
        ridge_rows = regressor_count * (1 + _START_ROW_COUNT / self.row_count)
        ridge[:regressor_count] = np.diagonal(gram)[:regressor_count] * ridge_rows / self.row_count
        ridge[BASE_COLUMN] += self.dispersion / _LANE_PRIOR_VARIANCE
        ridge[0] += self.dispersion * (not self.family.is_quadratic)  # a unit prior on the link
        diagonal = np.diagonal(gram) + ridge
        scale = np.where(diagonal > 1e-290, diagonal, np.inf) ** -0.5
        matrix = gram * scale * scale[:, None]
        np.fill_diagonal(matrix, 1 + 1e-8)
        return matrix, scale

    def _estimate_penalty(self, factor: Factor, penalty: float) -> float:
        """Iterate MacKay's update, with one pseudo-level that keeps the variance positive."""
        terms = factor.first_terms
        terms = terms[self.terms["update_index"][terms] > 0]
        if len(terms) < 2:
            return _INERT_PENALTY
        terms = terms[:: len(terms) // _MAX_PRIOR_LEVEL_COUNT + 1]
        precision = self.terms["precision"][terms]
        squares = (self.sums[terms] @ np.append(-self.coefficients, 1.0)) ** 2 / self.dispersion
        is_bounded = self.family.is_bounded
        row_count = _PSEUDO_LEVEL_PENALTY_LABELS if is_bounded else _PSEUDO_LEVEL_PENALTY_ROWS
        pseudo_variance = 1 / (row_count * self.row_information)
        penalty = penalty if penalty < _INERT_PENALTY else self.row_information
        for _ in range(_PRIOR_ITERATION_COUNT):
            gain = 1 / (precision + penalty)
            penalty = (1 + precision @ gain) / (pseudo_variance + squares @ (gain * gain))
        return max(float(penalty), 1e-8 * self.row_information)
