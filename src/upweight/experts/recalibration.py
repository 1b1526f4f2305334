"""Experts that recalibrate a retrained model with the labels that arrived since its training.

For each of the model's predictions p and each of eight half-lives, the residual y - p is regressed
on a constant, on p, and on both. The expert predicts p plus the fitted residual. Under the pinball
loss, the constant and the slope track the residual's quantile instead, and the third expert is
their average. Under an unknown loss, nothing is corrected.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, find_run_offsets, pad_array
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet
from upweight.families.base import Family
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, ExpertBlock
from upweight.online.snapshots import SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes

HALF_LIVES = np.array([0.25, 1, 2.5, 6, 16, 48, 200, np.inf])  # in sampling intervals
KINDS = ("shifted", "rescaled", "through a line")
_DECAY_RATES = 1 / HALF_LIVES
_EXPERTS_PER_MODEL = len(KINDS) * VECTOR_WIDTH
_RIDGE_ROW_COUNT = 1.0  # the strength of the prior that the residual does not depend on p
_MIN_RELATIVE_SCATTER = 1e-18  # below this, p is constant up to rounding error
_MIN_MARGIN = 0.05  # the fraction of the distance to a bound of the mean that a correction retains


class CalibrationRows(NamedTuple):
    """Labelled rows in time order, with a model's predictions for them."""

    predictions: Floats  # (rows, outputs, models); NaN before the first training
    labels: Floats  # (rows, outputs)
    weight: Floats
    frequency: Floats


class CalibrationRestart(NamedTuple):
    """The most recent training rows of a new training, which initialise its recalibration."""

    rows: CalibrationRows
    elapsed_steps: Floats  # (rows,)


class RecalibrationSource(NamedTuple):
    """The retrained model's predictions for one batch."""

    rows: CalibrationRows  # predicted by the latest training before each row, ignoring any delay
    prequential: Floats  # (rows, lead buckets, outputs, models)
    query_predictions: Floats  # (queries, outputs, models)
    restarts: Mapping[int, CalibrationRestart | None]  # by the timestamp count at each training


class _Totals(NamedTuple):
    """The state shared by all outputs and models. Each field has one entry per half-life."""

    weight_sum: Floats
    row_count: Floats
    last_step: Floats  # entry 0 is the latest time, in sampling intervals


class _Moments(NamedTuple):
    """The moments of one output and model. Each field has one entry per half-life."""

    mean_prediction: Floats
    mean_residual: Floats
    scatter: Floats  # of the predictions
    cross_scatter: Floats  # of the predictions and the residuals


class _KernelState(NamedTuple):
    totals: Floats  # (fields of `_Totals`, half-lives)
    moments: Floats  # (outputs, models, fields of `_Moments`, half-lives)
    # (1 + snapshots, outputs, models, 2, kinds * half-lives): the residual's intercept and slope
    coefficients: Floats
    decay_rates: Floats  # (half-lives,)


@stored
@dataclass
class RecalibrationExperts(ExpertSet[RecalibrationSource]):
    """The unchanged predictions, repeated to fill a vector, then (model, kind, half-life).

    The arrays are described in `_KernelState`.
    """

    model_count: int
    family: Family
    totals: Floats = field(default_factory=lambda: np.zeros((len(_Totals._fields), VECTOR_WIDTH)))
    moments: Floats = field(
        default_factory=lambda: np.zeros((0, 0, len(_Moments._fields), VECTOR_WIDTH))
    )
    coefficients: Floats = field(default_factory=lambda: np.zeros((1, 0, 0, 2, _EXPERTS_PER_MODEL)))
    generations: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    @property
    def expert_count(self) -> int:
        return VECTOR_WIDTH + _EXPERTS_PER_MODEL * self.model_count

    def describe_experts(self) -> list[ExpertInfo]:
        unchanged = [ExpertInfo("as trained", np.inf, k == 0) for k in range(VECTOR_WIDTH)]
        if not (self.family.predicts_mean or self.family.predicts_quantile):
            return unchanged + unchanged[1:2] * (_EXPERTS_PER_MODEL * self.model_count)
        corrected = [ExpertInfo(kind, half_life) for kind in KINDS for half_life in HALF_LIVES]
        return unchanged + corrected * self.model_count

    def get_model_indices(self) -> Ints:
        """Return the index of the model that each expert recalibrates."""
        indices = np.arange(self.model_count)
        return np.append(np.resize(indices, VECTOR_WIDTH), indices.repeat(_EXPERTS_PER_MODEL))

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: RecalibrationSource
    ) -> BlockWriter:
        if len(batch):
            bucket_count = max(source.prequential.shape[1], len(self.generations))
            shape = source.rows.labels.shape[1], self.model_count
            self.generations = pad_array(self.generations, bucket_count)
            self.moments = pad_array(self.moments, *shape, *self.moments.shape[2:])
            self.coefficients = pad_array(
                self.coefficients, 1 + 2 * bucket_count, *shape, 2, _EXPERTS_PER_MODEL
            )
        ring = SnapshotRing.from_arrays(self.generations[None], self.coefficients[:, None])

        def fill_block(block: ExpertBlock, first_column: int) -> None:
            _fill_block(
                self.family,
                self._get_kernel_state(),
                ring,
                source.rows,
                source.prequential,
                source.query_predictions,
                queries.available_row_count,
                batch.times,
                block.block_range,
                block.prequential_predictions,
                block.query_predictions,
                first_column,
            )
            first_time, stop_time, _, _ = block.block_range
            if stop_time > first_time and stop_time in source.restarts:
                self.restart_calibration(source.restarts[stop_time])

        return BlockWriter(fill_block, boundaries=source.restarts.keys())

    def restart_calibration(self, restart: CalibrationRestart | None) -> None:
        """Discard the previous training's residuals, and learn from those of `restart` if given."""
        self.totals[:], self.moments[:], self.coefficients[0] = 0, 0, 0
        if restart:
            row_offsets = find_run_offsets(restart.elapsed_steps)
            elapsed_steps = restart.elapsed_steps[row_offsets[:-1]]
            state = self._get_kernel_state()
            _add_timestamps(self.family, state, restart.rows, row_offsets, elapsed_steps)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shape = shapes["output_count"], shapes["recalibrated_model_count"]
        state_count = 1 + 2 * len(self.generations)
        shapes.expect(self.totals, len(_Totals._fields), VECTOR_WIDTH)
        shapes.expect(self.moments, *shape, len(_Moments._fields), VECTOR_WIDTH)
        shapes.expect(self.coefficients, state_count, *shape, 2, _EXPERTS_PER_MODEL)

    def _get_kernel_state(self) -> _KernelState:
        return _KernelState(self.totals, self.moments, self.coefficients, _DECAY_RATES)


@inline_helper
def _get_correction_bounds(family: Family, prediction: float) -> tuple[float, float]:
    """Return the range of a corrected `prediction`, which never reaches a bound of the mean."""
    low, high = family.min_mean, family.max_mean
    return (
        low + _MIN_MARGIN * (prediction - low) if np.isfinite(low) else low,
        high - _MIN_MARGIN * (high - prediction) if np.isfinite(high) else high,
    )


@kernel
def _fill_block(
    family: Family,
    state: _KernelState,
    ring: SnapshotRing,
    rows: CalibrationRows,
    base_prequential: Floats,
    base_predictions: Floats,
    available_row_count: Ints,
    times: BatchTimes,
    block_range: BlockRange,
    prequential_predictions: Floats,
    query_predictions: Floats,
    first_column: int,
) -> None:
    """Write p + intercept + slope * p for each expert of one block, and update the state.

    The base arrays are shaped as in `RecalibrationSource`. The outputs have shape
    (block rows * outputs, lead buckets, experts) and (block queries * outputs, experts).
    """
    first_time, stop_time, first_query, stop_query = block_range
    query, first_row, output_count = first_query, times.row_offsets[first_time], len(state.moments)
    for t in range(first_time, stop_time + 1):
        while query < stop_query and available_row_count[query] <= times.row_offsets[t]:
            for c in range(output_count):
                out = query_predictions[(query - first_query) * output_count + c, first_column:]
                _write_experts(family, state.coefficients[0, c], base_predictions[query, c], out)
            query += 1
        if t == stop_time:
            break
        start, stop = times.row_offsets[t], times.row_offsets[t + 1]
        for bucket in range(base_prequential.shape[1]):
            coefficients = state.coefficients[select_snapshot(ring, 0, times, t, bucket)]
            for i in range(start, stop):
                for c in range(output_count):
                    block_row = (i - first_row) * output_count + c
                    out = prequential_predictions[block_row, bucket, first_column:]
                    _write_experts(family, coefficients[c], base_prequential[i, bucket, c], out)
        _add_timestamp(family, state, rows, start, stop, times.elapsed_steps[t])


@kernel
def _add_timestamps(
    family: Family,
    state: _KernelState,
    rows: CalibrationRows,
    row_offsets: Ints,
    elapsed_steps: Floats,
) -> None:
    """Update the state with every timestamp of `rows`. `elapsed_steps` has shape (timestamps,)."""
    for t in range(len(elapsed_steps)):
        _add_timestamp(family, state, rows, row_offsets[t], row_offsets[t + 1], elapsed_steps[t])


@inline_helper
def _view_moments(moments: Floats) -> _Moments:
    return _Moments(moments[0], moments[1], moments[2], moments[3])


@kernel_helper
def _write_experts(family: Family, coefficients: Floats, predictions: Floats, out: Floats) -> None:
    """Write every expert's prediction for one row and output, from the models' `predictions`."""
    for lane in range(VECTOR_WIDTH):
        out[lane] = predictions[lane % len(predictions)]
    for model in range(len(predictions)):
        prediction, offset = predictions[model], VECTOR_WIDTH + _EXPERTS_PER_MODEL * model
        intercepts, slopes = coefficients[model, 0], coefficients[model, 1]
        low, high = _get_correction_bounds(family, prediction)
        for k in range(_EXPERTS_PER_MODEL):
            corrected = prediction + intercepts[k] + slopes[k] * prediction
            out[offset + k] = min(max(corrected, low), high)


@kernel_helper
def _add_timestamp(
    family: Family, state: _KernelState, rows: CalibrationRows, start: int, stop: int, now: float
) -> None:
    """Decay the moments to `now`, add the rows from `start` to `stop`, and solve again."""
    is_correctable = family.predicts_mean or family.predicts_quantile
    if not is_correctable or np.isnan(rows.predictions[start, 0, 0]):
        return
    totals = _Totals(state.totals[0], state.totals[1], state.totals[2])
    output_count, model_count = state.moments.shape[:2]
    elapsed = max(now - totals.last_step[0], 0.0)
    totals.last_step[0] += elapsed
    for lane in range(VECTOR_WIDTH):
        factor = 2.0 ** (-elapsed * state.decay_rates[lane])
        totals.weight_sum[lane] *= factor
        totals.row_count[lane] *= factor
        for c in range(output_count):
            for model in range(model_count):
                moments = _view_moments(state.moments[c, model])
                moments.scatter[lane] *= factor
                moments.cross_scatter[lane] *= factor
    for i in range(start, stop):
        for lane in range(VECTOR_WIDTH):
            totals.weight_sum[lane] += rows.weight[i]
            totals.row_count[lane] += rows.frequency[i]
        for c in range(output_count if family.predicts_mean else 0):
            for model in range(model_count):
                moments = _view_moments(state.moments[c, model])
                prediction = rows.predictions[i, c, model]
                _update_moments(moments, totals, prediction, rows.labels[i, c], rows.weight[i])
    for c in range(output_count):
        for model in range(model_count):
            moments = _view_moments(state.moments[c, model])
            coefficients = state.coefficients[0, c, model]
            if family.predicts_mean:
                _solve_coefficients(moments, totals, coefficients)
            else:
                _track_quantile(family, moments, totals, rows, (start, stop, model), coefficients)


@inline_helper
def _track_quantile(
    family: Family,
    moments: _Moments,
    totals: _Totals,
    rows: CalibrationRows,
    selection: tuple[int, int, int],
    coefficients: Floats,
) -> None:
    """Take one Newton step on the pinball loss of a timestamp, for the shift and for the slope.

    The residual's density at its quantile is estimated as phi(z) ** 2 / mean pinball loss, which is
    exact for a normal distribution. A step never passes the timestamp's residuals. `scatter` sums
    the losses, and `cross_scatter` sums |p|. `selection` is (start row, stop row, model).
    """
    start, stop, model = selection
    level = -family.compute_error_gradient(-1.0)
    squared_density = 1.4 * (level * (1 - level)) ** 1.6  # approximates phi(z) ** 2
    for lane in range(VECTOR_WIDTH):
        for kind in range(2):
            column, gradient, low, high = kind * VECTOR_WIDTH + lane, 0.0, 0.0, 0.0
            for i in range(start, stop):
                prediction, label = rows.predictions[i, 0, model], rows.labels[i, 0]
                basis = prediction if kind else 1.0
                corrected = prediction + coefficients[kind, column] * basis
                if basis:
                    step = (label - corrected) / basis
                    low, high = min(low, step), max(high, step)
                gradient += (
                    rows.weight[i] * basis * family.compute_error_gradient(corrected - label)
                )
                if not kind:
                    loss = family.compute_deviance(label, corrected)
                    moments.scatter[lane] += rows.weight[i] * loss
                    moments.cross_scatter[lane] += rows.weight[i] * abs(prediction)
            scale = moments.cross_scatter[lane] if kind else totals.weight_sum[lane]
            if scale > 0:
                step = -gradient * moments.scatter[lane] / (squared_density * scale * scale)
                coefficients[kind, column] += min(max(step, low), high)
            coefficients[kind, 2 * VECTOR_WIDTH + lane] = coefficients[kind, column] / 2


@inline_helper
def _update_moments(
    moments: _Moments, totals: _Totals, prediction: float, label: float, weight: float
) -> None:
    """Add one row by Welford's update. `totals` already includes it."""
    for lane in range(VECTOR_WIDTH):
        fraction = weight / totals.weight_sum[lane]
        centered = prediction - moments.mean_prediction[lane]
        centered_residual = label - prediction - moments.mean_residual[lane]
        moments.mean_prediction[lane] += fraction * centered
        moments.mean_residual[lane] += fraction * centered_residual
        moments.scatter[lane] += weight * (1 - fraction) * centered * centered
        moments.cross_scatter[lane] += weight * (1 - fraction) * centered * centered_residual


@inline_helper
def _solve_coefficients(moments: _Moments, totals: _Totals, coefficients: Floats) -> None:
    """Write the ridge regressions of the residual on a constant, on the prediction, and on both."""
    intercepts, slopes = coefficients[0], coefficients[1]
    undecayed_variance = moments.scatter[VECTOR_WIDTH - 1] / totals.weight_sum[VECTOR_WIDTH - 1]
    for lane in range(VECTOR_WIDTH):
        mean, residual = moments.mean_prediction[lane], moments.mean_residual[lane]
        weight_sum, cross_scatter = totals.weight_sum[lane], moments.cross_scatter[lane]
        ridge = _RIDGE_ROW_COUNT * undecayed_variance * weight_sum / totals.row_count[lane]
        scatter = moments.scatter[lane] + ridge
        sum_squares = scatter + weight_sum * mean * mean
        sum_products = cross_scatter + weight_sum * mean * residual
        slope = cross_scatter / scatter if scatter > _MIN_RELATIVE_SCATTER * sum_squares else 0.0
        shifted, rescaled, affine = lane, VECTOR_WIDTH + lane, 2 * VECTOR_WIDTH + lane
        intercepts[shifted] = residual
        slopes[rescaled] = sum_products / sum_squares if sum_squares else 0.0
        intercepts[affine], slopes[affine] = residual - slope * mean, slope
