"""Least-squares predictors from packed moments, and their prequential predictions.

A predictor is a (2, 1 + feature_count) array. Row `COEFFICIENTS` holds the value at a reference
point, which is NaN without training rows, and then the slopes. Row `POINT` holds a zero and then
that point.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.accumulators.base import PackedMoments, to_kernel_layout
from upweight.numerics.ldl import build_normal_equations, project_moments, solve_ldl
from upweight.numerics.moments import FIRST_FEATURE, TARGET, get_packed_size, get_row_offset
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, broadcast, store
from upweight.online.base import TrainingBatch
from upweight.online.snapshots import LIVE, SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes

COEFFICIENTS, POINT = 0, 1


class _SolverScratch(NamedTuple):
    moments: Floats  # (packed_size, lanes), as are the next two
    projected: Floats
    system: Floats
    slopes: Floats  # (column_count, lanes), as is the next
    work: Floats


def allocate_predictors(predictor_count: int, feature_count: int) -> Floats:
    """Return predictors that predict NaN."""
    predictors = np.zeros((predictor_count, 2, 1 + feature_count))
    predictors[:, COEFFICIENTS, 0] = np.nan
    return predictors


def solve_predictors(
    packed: PackedMoments, projections: Floats | None, projection_version: Ints, out: Floats
) -> None:
    """Write the least-squares predictor of each set of moments.

    Parameters
    ----------
    packed
        `predictor_count` sets of moments.
    projections : (version_count, component_count, feature_count), optional
        If given, the regression is on these components.
    projection_version : (predictor_count,)
        Zero without projections.
    out : (predictor_count, 2, 1 + feature_count)
    """
    matrices = np.empty((1, 0, 0)) if projections is None else np.ascontiguousarray(projections)
    feature_count = max(out.shape[2] - 1, matrices.shape[1])
    scratch = _SolverScratch(
        *allocate_vectors(3, get_packed_size(feature_count)),
        *allocate_vectors(2, FIRST_FEATURE + feature_count),
    )
    _solve_predictors(packed, matrices, projection_version, out, scratch)


def evaluate_predictors(predictors: Floats, predictor_index: Ints, x: Floats) -> Floats:
    """Return the linear predictor of each row of `x`, or NaN where its index is negative."""
    out = np.empty(len(predictor_index))
    _evaluate_predictors(predictors, predictor_index, to_kernel_layout(x.T), out)
    return out


@stored
@dataclass
class PredictorSnapshots:
    """Each model's live predictor and its delayed snapshots."""

    # (1 + 2 * bucket_count, model_count, 2, 1 + feature_count)
    snapshots: Floats = field(default_factory=lambda: np.zeros((0, 0, 0, 0)))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        model_count, bucket_count = shapes["model_count"], self.generations.shape[1]
        term_count = 1 + shapes["feature_count"]
        shapes.expect(self.snapshots, 1 + 2 * bucket_count, model_count, 2, term_count)
        shapes.expect(self.generations, model_count, bucket_count)

    def prepare_for_save(self) -> Self:
        """Express each snapshot at the live point, because its own is an earlier row."""
        if not self.snapshots.size:
            return self
        snapshots = self.snapshots.copy()
        shifts = snapshots[LIVE, :, POINT] - snapshots[:, :, POINT]
        snapshots[:, :, COEFFICIENTS, 0] += np.nansum(snapshots[:, :, COEFFICIENTS] * shifts, -1)
        snapshots[:, :, POINT] = self.snapshots[LIVE, :, POINT]
        return replace(self, snapshots=snapshots)

    def predict_prequential(
        self,
        batch: TrainingBatch,
        model_index: Ints,
        model_count: int,
        run_offsets: Ints,
        predictors: Floats,
        run_predictor_index: Ints,
    ) -> Floats:
        """Predict a batch's rows at every lead bucket.

        Parameters
        ----------
        batch
            The rows.
        model_index : (row_count,)
        model_count
            The number of models so far.
        run_offsets : (run_count + 1,)
            A run is one model's rows at one time.
        predictors : (predictor_count, 2, 1 + feature_count)
        run_predictor_index : (run_count,)
            The predictor, fitted on earlier rows, that becomes live at each run; -1 for no change.

        Returns
        -------
        (row_count, bucket_count)
            Linear predictors, with NaN for late rows and before a model's first fit.
        """
        times, bucket_count = batch.times, batch.times.snapshot_generations.shape[1]
        old_version_count, old_model_count = self.snapshots.shape[:2]
        self.snapshots = pad_array(
            self.snapshots, 1 + 2 * bucket_count, model_count, 2, 1 + batch.x.shape[1]
        )
        self.snapshots[old_version_count:, :, COEFFICIENTS, 0] = np.nan
        self.snapshots[:, old_model_count:, COEFFICIENTS, 0] = np.nan
        self.generations = pad_array(self.generations, model_count, bucket_count)
        out = np.empty((len(batch), bucket_count))
        _predict_prequential(
            self.snapshots,
            SnapshotRing.from_arrays(self.generations, self.snapshots),
            to_kernel_layout(batch.x.T),
            model_index,
            run_offsets,
            times,
            predictors,
            run_predictor_index,
            out,
        )
        out[: times.row_offsets[np.count_nonzero(times.is_late)]] = np.nan
        return out


@kernel_helper
def _evaluate_row(predictor: Floats, x: Floats, row: int) -> float:
    """Return value + (x[:, row] - point) @ slopes."""
    value = predictor[COEFFICIENTS, 0]
    for j in range(1, predictor.shape[1]):
        value += predictor[COEFFICIENTS, j] * (x[j - 1, row] - predictor[POINT, j])
    return float(value)


@kernel
def _evaluate_predictors(predictors: Floats, predictor_index: Ints, x: Floats, out: Floats) -> None:
    for i in range(len(out)):
        index = predictor_index[i]
        out[i] = _evaluate_row(predictors[index], x, i) if index >= 0 else np.nan


@kernel
def _predict_prequential(
    snapshots: Floats,
    ring: SnapshotRing,
    x: Floats,
    model_index: Ints,
    run_offsets: Ints,
    times: BatchTimes,
    predictors: Floats,
    run_predictor_index: Ints,
    out: Floats,
) -> None:
    """See `PredictorSnapshots.predict_prequential`. `x` is (feature_count, row_count)."""
    t = 0
    for run in range(len(run_predictor_index)):
        start, stop = run_offsets[run], run_offsets[run + 1]
        t += start == times.row_offsets[t + 1]
        model = model_index[start]
        if run_predictor_index[run] >= 0:
            source, live = predictors[run_predictor_index[run]], snapshots[LIVE, model]
            for j in range(source.shape[1]):
                live[COEFFICIENTS, j], live[POINT, j] = source[COEFFICIENTS, j], source[POINT, j]
        for bucket in range(out.shape[1]):
            predictor = snapshots[select_snapshot(ring, model, times, t, bucket), model]
            for i in range(start, stop):
                out[i, bucket] = _evaluate_row(predictor, x, i)


@kernel
def _solve_predictors(
    packed: PackedMoments,
    projections: Floats,
    projection_version: Ints,
    out: Floats,
    scratch: _SolverScratch,
) -> None:
    """Solve S slopes = s for up to eight sets of moments at a time, one per lane."""
    feature_count, component_count, start = out.shape[2] - 1, projections.shape[1], 0
    unknown_count, slopes = component_count or feature_count, scratch.slopes
    while start < len(out):
        stop, version = start + 1, projection_version[start]
        while stop < min(start + VECTOR_WIDTH, len(out)) and projection_version[stop] == version:
            stop += 1
        for i in range(packed.moments.shape[1]):
            for lane in range(stop - start):
                scratch.moments[i, lane] = packed.moments[start + lane, i]
        store(scratch.moments, 0, 1.0)  # the weight sum matters only with shrinkage or a ridge
        projection = projections[version]
        if component_count:
            project_moments(
                scratch.moments, feature_count, projection, scratch.projected, scratch.work
            )
        source = scratch.projected if component_count else scratch.moments
        build_normal_equations(source, unknown_count, 0.0, broadcast(0.0), scratch.system)
        solve_ldl(scratch.system, unknown_count, slopes, scratch.work)
        for lane in range(stop - start):
            moments, center = packed.moments[start + lane], packed.centers[start + lane]
            predictor, value = out[start + lane], moments[get_row_offset(TARGET)]
            for j in range(feature_count):
                slope = 0.0 if component_count else slopes[j, lane]
                for component in range(component_count):
                    slope += projection[component, j] * slopes[component, lane]
                value -= slope * moments[get_row_offset(FIRST_FEATURE + j)]
                predictor[COEFFICIENTS, 1 + j] = slope
                predictor[POINT, 1 + j] = center[FIRST_FEATURE + j]
            predictor[COEFFICIENTS, 0] = value + center[TARGET] if moments[0] > 0 else np.nan
        start = stop
