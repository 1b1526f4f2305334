"""A GLM under a non-exponential decay, refitted exactly on a schedule.

A model is refitted after its first rows in each tenth of a half-life, and whenever its row count
has grown by a tenth. The schedule depends on earlier rows only. A scheduled fit that no query or
prequential prediction reads is skipped.
"""

from bisect import bisect_left
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, argsort_indices, find_run_offsets, pad_array
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, PowerDecay
from upweight.ensemble.outputs import encode_labels
from upweight.experts.linear.half_life_grid import get_reducing_projection
from upweight.families.base import Family
from upweight.families.multinomial import apply_softmax, compute_centering_factors
from upweight.inference.estimates import CoefficientEstimates
from upweight.inference.online_sandwich import (
    SandwichComponents,
    SandwichWeights,
    compute_sandwich_weights,
)
from upweight.inference.score_sums import ScoreSums
from upweight.models.glm_solver import fit_glm
from upweight.models.least_squares import get_query_model_indices, to_row_block
from upweight.models.linear_predictors import (
    COEFFICIENTS,
    POINT,
    PredictorSnapshots,
    allocate_predictors,
    evaluate_predictors,
)
from upweight.models.multinomial_solver import fit_multinomial
from upweight.models.score_tracking import track_scores
from upweight.numerics.accumulators.exponential import Moments
from upweight.online.base import BatchOutput, Capabilities, OnlineModel, QueryBatch, TrainingBatch

_REFIT_FRACTION = 0.1
_RESUME_FRACTION = 0.5  # of the effective sample size of a fit that was loaded without its rows
# A power decay never reaches zero. Beyond the latest times, those below this weight are sampled.
_SAMPLING_WEIGHT, _UNSAMPLED_TIME_COUNT = 0.02, 512
_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 do not alias with any seasonal period
# The columns of a model's row buffer. The time index counts that model's distinct times.
_TICK, _TIME_INDEX, _LABEL, _WEIGHT, _FREQUENCY, _FIRST_FEATURE = range(6)
_BREAD, _MEAT = 0, 1


@stored
@dataclass(frozen=True)
class GlmSolutions:
    """Several fits, each with its predictor and the moments of its bread and meat."""

    predictors: Floats  # (fit_count, 2, 1 + feature_count)
    weight_sum: Floats  # (fit_count, 2)
    mean: Floats  # (fit_count, 2, size): size is 1 + feature_count, or 0 without standard errors
    scatter: Floats  # (fit_count, 2, size, size)
    effective_size: Floats  # (fit_count,)

    @classmethod
    def allocate(cls, fit_count: int, feature_count: int, track_standard_errors: bool) -> Self:
        """Create fits that predict NaN."""
        size = (1 + feature_count) * track_standard_errors
        return cls(
            allocate_predictors(fit_count, feature_count),
            np.zeros((fit_count, 2)),
            np.zeros((fit_count, 2, size)),
            np.zeros((fit_count, 2, size, size)),
            np.full(fit_count, np.nan),
        )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.predictors, shapes["model_count"], 2, 1 + shapes["feature_count"])

    def __getitem__(self, indices: Ints) -> GlmSolutions:
        return GlmSolutions(*(values[indices] for values in self._get_arrays()))

    def copy_from(self, other: GlmSolutions) -> None:
        """Overwrite the first fits with those of `other`, which may have fewer features."""
        for target, source in zip(self._get_arrays(), other._get_arrays(), strict=True):
            target[tuple(map(slice, source.shape))] = source

    def write_sandwich(
        self, index: int, columns: Floats, sandwich: SandwichWeights, meat_factor: float
    ) -> None:
        """Write the bread and meat of fit `index`. `columns` is y, then x less the fit's point."""
        for part, row_weights in (_BREAD, sandwich.bread), (_MEAT, sandwich.meat * meat_factor):
            self.weight_sum[index, part] = row_weights.sum()
            mean = row_weights @ columns / max(row_weights.sum(), 1e-300)
            self.mean[index, part] = mean + self.predictors[index, POINT]
            self.scatter[index, part] = (columns - mean).T * row_weights @ (columns - mean)

    def get_estimates(self, indices: Ints) -> CoefficientEstimates:
        """Describe the fits at `indices`, where a negative index is a fit with no rows."""
        fits = self[indices]
        fits.weight_sum[indices < 0], fits.effective_size[indices < 0] = 0.0, np.nan
        estimates = np.nan_to_num(fits.predictors[:, COEFFICIENTS])
        estimates[:, 0] -= (estimates * fits.predictors[:, POINT]).sum(axis=1)
        bread, meat = (
            Moments(fits.weight_sum[:, part], fits.mean[:, part], fits.scatter[:, part])
            for part in (_BREAD, _MEAT)
        )
        components = SandwichComponents(bread, meat, fits.effective_size)
        return CoefficientEstimates(estimates, np.full(len(indices), np.nan), components)

    def _get_arrays(self) -> Sequence[Floats]:
        return self.predictors, self.weight_sum, self.mean, self.scatter, self.effective_size


class _Refit(NamedTuple):
    rows: Floats  # a prefix of a model's row buffer
    elapsed_times: int  # of the batch


class _BatchFits(NamedTuple):
    solutions: list[GlmSolutions]  # one per output, as is `prequential`
    query_indices: Ints  # each query's solution, or -1
    query_ages: Floats  # the age of the latest row of each query's model, at its origin
    prequential: list[Floats]  # linear predictors


@stored
@dataclass
class WeightedGlm(OnlineModel):
    """Exact GLM fits on buffered rows, with an undecayed online baseline.

    `snapshots` and `latest_solutions` have one entry, or one per class of a multinomial model.
    """

    family: Family
    decay: Decay
    time_axis: TimeAxis
    per_group: bool
    snapshots: list[PredictorSnapshots]  # empty if prequential predictions are not needed
    track_standard_errors: bool
    baseline_model: OnlineModel
    first_tick: float = np.nan
    latest_tick: float = -np.inf
    latest_solutions: list[GlmSolutions] = field(
        default_factory=lambda: [GlmSolutions.allocate(0, 0, False)]
    )
    last_ticks: Floats = field(
        default_factory=lambda: np.zeros(0)
    )  # (model_count,), as are the next
    row_counts: Floats = field(default_factory=lambda: np.zeros(0))
    time_counts: Floats = field(default_factory=lambda: np.zeros(0))
    buffers: list[Floats] = field(default_factory=list, metadata=private_rows())
    # After a load without `buffers`: the row count at which each model is refitted again.
    resume_row_counts: Floats = field(default_factory=lambda: np.zeros(0))
    score_sums: ScoreSums | None = None

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.last_ticks, shapes["model_count"])

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(retains_rows=True, has_coefficients=True)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if len(batch):
            solutions, indices, ages, prequential = self._learn(batch, queries)
        else:
            indices = get_query_model_indices(queries, self.per_group, len(self.last_ticks))
            solutions, prequential = (
                self.latest_solutions,
                [np.empty((0, 0))] * len(self.latest_solutions),
            )
            ages = self.latest_tick - np.append(self.last_ticks, 0.0)[indices]
        has_weight = self.decay.compute_log_weights(ages, self.time_axis) > -np.inf
        indices = np.where(has_weight, indices, -1)
        predictors = [
            evaluate_predictors(part.predictors, indices, queries.x) for part in solutions
        ]
        row_means = self._convert_to_means(prequential)
        dependence = track_scores(self.score_sums, batch, queries, self.family, [row_means])
        return BatchOutput(
            self._convert_to_means(predictors),
            self.baseline_model.process_batch(batch, queries.select_rows(slice(None))).prediction,
            row_means,
            [replace(part.get_estimates(indices), dependence=dependence) for part in solutions]
            if queries.include_terms
            else [],
        )

    def add_class(self) -> None:
        """Add a class, with the odds of one row among those so far until the next refit."""
        if len(self.latest_solutions) == 1:  # each of two classes gets half of the log odds
            self._copy_last_output()
            self.score_sums = None  # they describe a single output
            for output, factor in enumerate([-0.5, 0.5]):
                for predictors in self._get_predictors(output):
                    predictors[..., :1, :] *= factor
        self._copy_last_output()
        for predictors in self._get_predictors(-1):
            predictors[..., :1, :] *= 0  # NaN still marks a model without a fit
            predictors[..., :1, :1] -= np.log1p(self.row_counts.sum())

    def _copy_last_output(self) -> None:
        self.latest_solutions.append(deepcopy(self.latest_solutions[-1]))
        self.snapshots += deepcopy(self.snapshots[-1:])

    def _get_predictors(self, output: int) -> list[Floats]:
        """Return an output's predictor arrays, whose axis -2 starts with `COEFFICIENTS`."""
        snapshots = [self.snapshots[output].snapshots] if self.snapshots else []
        return [self.latest_solutions[output].predictors, *snapshots]

    def _convert_to_means(self, linear_predictors: Sequence[Floats]) -> Floats:
        if len(linear_predictors) > 1:
            return apply_softmax(np.stack(linear_predictors, axis=-1), axis=-1)
        return np.asarray(self.family.apply_inverse_link(linear_predictors[0]))

    def _learn(self, batch: TrainingBatch, queries: QueryBatch) -> _BatchFits:
        rows, offsets = to_row_block(batch, self.per_group), batch.times.row_offsets
        model_count = self._grow(int(rows.model_index.max()) + 1, float(rows.ticks[0]))
        reference_ticks = np.append(self.latest_tick, batch.times.ticks).clip(self.latest_tick)
        # A solution is needed for each query, for each model at the end, and for prequential runs.
        run_offsets = (
            find_run_offsets(rows.ticks, rows.model_index) if self.snapshots else offsets[:1]
        )
        query_models = get_query_model_indices(queries, self.per_group, model_count)
        request_models = np.concatenate(
            [query_models, np.arange(model_count), rows.model_index[run_offsets[:-1]]]
        )
        available_row_count = np.concatenate(
            [queries.available_row_count, np.full(model_count, len(rows)), run_offsets[:-1]]
        )
        # The first `model_count` solutions are those from before the batch.
        solution_indices, last_ticks = request_models.copy(), self.last_ticks[request_models]
        refits: list[_Refit] = []
        rows_by_model = _group_by_model(rows.model_index, model_count)
        for model, requests in enumerate(_group_by_model(request_models, model_count)):
            if not len(model_rows := rows_by_model[model]):
                continue
            buffer, refit_points, newest_ticks = self._append_rows(
                model, batch, model_rows, rows.ticks[model_rows]
            )
            visible_counts = np.searchsorted(model_rows, available_row_count[requests])
            last_ticks[requests] = newest_ticks[visible_counts]
            refit_counts = np.searchsorted(refit_points, visible_counts, side="right")
            used_counts, inverse = np.unique(refit_counts[refit_counts > 0], return_inverse=True)
            solution_indices[requests[refit_counts > 0]] = model_count + len(refits) + inverse
            for stop in refit_points[used_counts - 1]:
                elapsed_times = int(np.searchsorted(offsets, model_rows[stop - 1], side="right"))
                refits.append(_Refit(buffer[: len(buffer) - len(model_rows) + stop], elapsed_times))

        solutions = self._solve_refits(batch, model_count, refits, reference_ticks)
        query_indices, final_indices, run_indices = np.split(
            solution_indices, [len(queries), len(queries) + model_count]
        )
        self.latest_solutions, self.latest_tick = (
            [part[final_indices] for part in solutions],
            float(reference_ticks[-1]),
        )
        prequential = [
            snapshots.predict_prequential(
                batch, rows.model_index, model_count, run_offsets, part.predictors, run_indices
            )
            for snapshots, part in zip(self.snapshots, solutions, strict=False)
        ] or [np.empty((len(rows), 0))] * len(solutions)
        origins = reference_ticks[np.searchsorted(offsets, queries.available_row_count)]
        with np.errstate(invalid="ignore"):
            ages = origins - last_ticks[: len(queries)]
        return _BatchFits(solutions, query_indices, ages, prequential)

    def _solve_refits(
        self, batch: TrainingBatch, model_count: int, refits: list[_Refit], reference_ticks: Floats
    ) -> list[GlmSolutions]:
        """Return each model's solution from before the batch, followed by the refits."""
        shape = model_count + len(refits), batch.x.shape[1]
        solutions = [
            GlmSolutions.allocate(*shape, self.track_standard_errors) for _ in self.latest_solutions
        ]
        for part, latest in zip(solutions, self.latest_solutions, strict=True):
            part.copy_from(latest)
        projection = get_reducing_projection(batch)
        for index, refit in enumerate(refits, model_count):
            rows, decay_weights = self._weight_rows(
                refit.rows, reference_ticks[refit.elapsed_times]
            )
            if len(rows):
                weights, matrix = decay_weights * rows[:, _WEIGHT], None
                if projection:
                    matrix = projection.matrices[
                        projection.version_by_time[refit.elapsed_times - 1]
                    ]
                self._solve(solutions, index, rows, weights / weights.max(), matrix)
        return solutions

    def _solve(
        self,
        solutions: list[GlmSolutions],
        index: int,
        rows: Floats,
        weights: Floats,
        projection: Floats | None,
    ) -> None:
        """Write fit `index`, from buffered `rows` and positive weights that include frequency."""
        point, y, frequency = rows[-1, _FIRST_FEATURE:], rows[:, _LABEL], rows[:, _FREQUENCY]
        x, class_count = rows[:, _FIRST_FEATURE:] - point, len(solutions) * (len(solutions) > 1)
        features = x if projection is None else x @ projection.T
        fit = (
            fit_multinomial(features, y, class_count, weights / frequency, frequency)
            if class_count
            else fit_glm(self.family, features, y, weights / frequency, frequency)
        )
        coefficients = np.atleast_2d(fit.finite_coefficients)
        if projection is not None:
            coefficients = np.column_stack([coefficients[:, 0], coefficients[:, 1:] @ projection])
        for part, values in zip(solutions, coefficients, strict=True):
            part.predictors[index, COEFFICIENTS], part.predictors[index, POINT, 1:] = values, point
        if not self.track_standard_errors:
            return
        labels = encode_labels(y, class_count)
        means = self._convert_to_means(list(coefficients[:, :1] + coefficients[:, 1:] @ x.T))
        factors = compute_centering_factors(1 + frequency @ labels) if class_count else np.ones(1)
        for k, part in enumerate(solutions):
            part.effective_size[index] = weights.sum() ** 2 / (weights * weights / frequency).sum()
            mean = means.reshape(labels.shape)[:, k]
            sandwich = compute_sandwich_weights(self.family, labels[:, k], mean, weights, frequency)
            factor = np.nan if fit.is_separated else factors[k]
            part.write_sandwich(index, np.column_stack([labels[:, k], x]), sandwich, factor)

    def _grow(self, model_count: int, tick: float) -> int:
        """Allocate state for at least `model_count` models, and return the total count."""
        if len(self.buffers) < len(self.last_ticks):
            self.buffers = [np.empty((0, _FIRST_FEATURE))] * len(self.last_ticks)
            sample_sizes = np.nan_to_num(self.latest_solutions[0].effective_size)
            self.resume_row_counts = self.row_counts + _RESUME_FRACTION * sample_sizes
        if not self.buffers:
            self.first_tick = tick
        new_count = max(model_count - len(self.buffers), 0)
        self.buffers += [np.empty((0, _FIRST_FEATURE))] * new_count
        self.last_ticks = np.append(self.last_ticks, np.full(new_count, -np.inf))
        self.row_counts = pad_array(self.row_counts, len(self.buffers))
        self.time_counts = pad_array(self.time_counts, len(self.buffers))
        self.resume_row_counts = pad_array(self.resume_row_counts, len(self.buffers))
        return len(self.buffers)

    def _append_rows(
        self, model: int, batch: TrainingBatch, rows: Ints, ticks: Floats
    ) -> tuple[Floats, Ints, Floats]:
        """Buffer a model's new rows.

        Return its whole buffer, the counts of new rows after which a refit is due, and its newest
        tick after each count from zero.
        """
        offsets, last_tick = find_run_offsets(ticks), self.last_ticks[model]
        newest_ticks = np.append(last_tick, ticks).clip(last_tick)
        time_index = self.time_counts[model] + np.cumsum(np.diff(newest_ticks) > 0)
        new_rows = np.column_stack(
            [
                ticks,
                time_index,
                batch.y[rows],
                batch.weight[rows],
                batch.frequency[rows],
                batch.x[rows],
            ]
        )
        old_rows = self.buffers[model]
        buffer = np.concatenate([pad_array(old_rows, len(old_rows), new_rows.shape[1]), new_rows])

        row_counts = np.cumsum(np.append(self.row_counts[model], batch.frequency[rows]))[offsets]
        refit_interval = _REFIT_FRACTION * min(
            self.decay.get_half_life_ticks(self.time_axis),
            self.decay.get_duration_ticks(self.time_axis),
        )
        intervals = np.floor((newest_ticks[offsets] - self.first_tick) / refit_interval + 1e-6)
        growth_steps = np.floor(np.log(np.maximum(row_counts, 0.5)) / np.log1p(_REFIT_FRACTION))
        is_due = (np.diff(intervals) > 0) | (np.diff(growth_steps) > 0)
        if late_count := int(np.count_nonzero(ticks[offsets[:-1]] <= last_tick)):
            is_due[:late_count] = np.arange(late_count) == late_count - 1
            buffer = buffer[np.argsort(buffer[:, _TICK], kind="stable")]
        is_due &= row_counts[1:] >= self.resume_row_counts[model]

        self.buffers[model] = self._weight_rows(buffer, newest_ticks[-1])[0]
        self.last_ticks[model], self.row_counts[model] = newest_ticks[-1], row_counts[-1]
        self.time_counts[model] = time_index[-1]
        return buffer, offsets[1:][is_due], newest_ticks

    def _weight_rows(self, rows: Floats, reference_tick: float) -> tuple[Floats, Floats]:
        """Return the rows with a positive decay weight, and those weights.

        Under a power decay, a sampled time's weight is divided by its sampling probability.
        """
        decay, time_axis = self.decay, self.time_axis
        if isinstance(decay, PowerDecay):
            ticks, time_index = rows[:, _TICK], rows[:, _TIME_INDEX]
            log_weights = decay.compute_log_weights(reference_tick - ticks, time_axis)
            relative_weights = np.exp(decay.compute_log_weights(ticks[-1] - ticks, time_axis))
            is_recent = time_index > time_index.max() - _UNSAMPLED_TIME_COUNT
            probability = np.clip(relative_weights / _SAMPLING_WEIGHT + is_recent, 1e-300, 1)
            is_sampled = time_index * _GOLDEN_RATIO % 1 < probability
            weights = np.exp(log_weights - log_weights[-1]) / probability * is_sampled
        else:
            min_tick = reference_tick - 1.01 * decay.get_duration_ticks(time_axis)
            rows = rows[bisect_left(rows[:, _TICK], min_tick) :]
            weights = np.exp(decay.compute_log_weights(reference_tick - rows[:, _TICK], time_axis))
        return rows[weights > 0], weights[weights > 0]


def _group_by_model(model_index: Ints, model_count: int) -> list[Ints]:
    """Return the positions of each model's entries. Entries of -1 are omitted."""
    order = argsort_indices(model_index + 1)
    return np.split(order, np.searchsorted(model_index[order], np.arange(model_count)))[1:]
