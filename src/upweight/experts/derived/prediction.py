"""The structure stage's predictions from a constant state, which is what `Fit.predict` needs.

They equal those of `DerivedLearner.process_block`, `assemble_experts` and the aggregator. Here,
only the experts that have a weight are evaluated, calendar terms once per timestamp, and levels
once per group. `prediction_kernel` evaluates the terms that remain for each query.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import (
    Floats,
    Ints,
    factorize_indices,
    find_run_offsets,
    pad_array,
    to_kernel_array,
)
from upweight.base.buffers import allocate_reusable
from upweight.ensemble.aggregator import Aggregator
from upweight.experts.derived.assembly import HOLIDAY_OUTPUT, LEVEL_MEANS, REGRESSION_OUTPUTS
from upweight.experts.derived.autoregressive import SCALE_BLOCKS, has_season, select_labels
from upweight.experts.derived.calendar import Calendar
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.features import DerivedValues, QueryPoints
from upweight.experts.derived.layout import Points
from upweight.experts.derived.learner import MAX_COLUMN_COUNT, DerivedLearner, get_limits
from upweight.experts.derived.levels import Levels
from upweight.experts.derived.prediction_kernel import (
    SCALE_COLUMN_COUNT,
    SCRATCH_TILE_COUNT,
    Coefficients,
    QueryTerms,
    add_corrections,
    count_design_tiles,
)
from upweight.experts.derived.regression import BlockRanges, BlockRegression
from upweight.experts.derived.static import compute_hour_waves
from upweight.numerics.column_views import ORIGIN, ColumnViews
from upweight.numerics.simd import allocate_vectors
from upweight.numerics.tiles import TILE_ROWS, TILE_VECTORS
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch

_BLOCK_ROWS = 2**16
_MIN_FACTOR = 1e-17  # a term with a smaller factor changes a sum by less than rounding does
_CURVE_BLOCKS = "squares", "curves"
_KERNEL_BLOCKS = "features", "undecayed", "hour:features", "changes", *_CURVE_BLOCKS, *SCALE_BLOCKS
_NO_TERMS, _ZERO = np.empty((0, 1)), np.zeros(1)


def correct_predictions(
    learner: DerivedLearner,
    aggregator: Aggregator,
    batch: TrainingBatch,
    queries: QueryBatch,
    base: BatchOutput,
) -> Floats:
    """Return the stage's predictions of `queries`, given those of `base`. `batch` has no rows."""
    bucket_weights, cells = aggregator.compute_query_weights(batch), Cells.from_batch(batch, 0, 0)
    x = ColumnViews.from_matrix(queries.x[:, : MAX_COLUMN_COUNT * learner.layout.uses_features])
    used = _find_blocks(learner.autoregressive.regression, learner.autoregressive.coefficients)
    max_rows = _BLOCK_ROWS // (1 + len(_find_seasons(learner, used)))  # seasons add many columns
    out, block_count = (
        allocate_reusable(x.padded_count),
        -(-len(queries) // max(max_rows, 2 * TILE_ROWS)),
    )
    assert queries.ticks is not None
    for start, stop in pairwise(len(queries) * k // block_count for k in range(block_count + 1)):
        rows = slice(start, stop)
        buckets = queries.lead_bucket[rows]
        present = np.arange(buckets.min(), buckets.max() + 1)
        experts = 1 + np.flatnonzero(bucket_weights[present, 1:].any(axis=0))
        if not len(experts):
            out[rows] = base.prediction[rows]
            continue
        weights = bucket_weights.T[experts].take(buckets if len(present) > 1 else present, axis=1)
        block = _QueryBlock(
            learner, batch, cells, queries.ticks[rows], queries.group[rows], len(x.offsets)
        )
        coefficients, terms = block.build_arguments(
            experts, weights, base.prediction[rows], base.undecayed[rows]
        )
        add_corrections(
            learner.family,
            ORIGIN,
            x.offsets + start,
            coefficients,
            QueryTerms._make(_widen_terms(values) for values in terms),
            allocate_vectors(count_design_tiles(coefficients, terms), TILE_VECTORS),
            allocate_vectors(SCRATCH_TILE_COUNT, TILE_VECTORS),
            out[start : max(stop, TILE_ROWS)],
        )
    return out[: len(queries)]


@dataclass
class _QueryBlock:
    """Consecutive queries. An array has length 1 along its last axis if all share its value."""

    learner: DerivedLearner
    batch: TrainingBatch
    cells: Cells  # none
    ticks: Floats
    group: Ints
    column_count: int  # of the features that the stage reads

    def build_arguments(
        self, experts: Ints, weights: Floats, prediction: Floats, undecayed: Floats
    ) -> tuple[Coefficients, QueryTerms]:
        """Return the kernel's arguments for `experts`, given the base model's predictions."""
        learner, levels, layout = self.learner, self._levels, self.learner.layout
        static, curve_count, time_terms, waves = self._split_static()
        outputs = [HOLIDAY_OUTPUT, *(REGRESSION_OUTPUTS.get(k, -1) for k in experts.tolist())]
        validity = self._compute_validity() if max(outputs[1:]) >= 0 else _ZERO
        coefficients = learner.autoregressive.coefficients[outputs]
        coefficients[1:] *= (np.array(outputs[1:]) >= 0)[:, None] & validity.any()
        regressions, changes, labels, constants, change_offsets = self._split_regressions(
            coefficients
        )
        own_terms = [
            levels.means[LEVEL_MEANS[expert]] if expert in LEVEL_MEANS else values
            for expert, values in zip([0, *experts.tolist()], constants, strict=True)
        ]
        age = self._expand_times(self._times[0]) - levels.tick
        slope = learner.static.versions[max(learner.static.versions)][0, 1]
        return Coefficients(
            experts,
            layout.reference,
            pad_array(layout.feature_references[: self.column_count], self.column_count),
            learner.static.curve_range[:, :curve_count].copy(),
            min(len(layout.feature_references), self.column_count),
            *get_limits(learner.family),
            static,
            regressions,
            changes,
            coefficients.any(axis=1).astype(np.int64) + changes.any(axis=1),
        ), QueryTerms(
            prediction[None],
            undecayed[None],
            time_terms,
            waves,
            labels,
            np.array(np.broadcast_arrays(*own_terms)),
            change_offsets,
            weights,
            _zero_nonfinite(slope * age)[None] if slope else _ZERO[None],
            levels.latest[None],
            self._compute_autocorrelations(age)[None],
            validity[None],
        )

    @cached_property
    def _times(self) -> tuple[Floats, Calendar | None, Ints]:
        """The tick and the calendar of each run of equal ticks, and the run lengths."""
        offsets, learner = find_run_offsets(self.ticks), self.learner
        ticks = self.ticks[offsets[:-1]]
        calendar = learner.layout.compute_calendar(learner.features.time_axis, ticks)
        return ticks, calendar, np.diff(offsets)

    @cached_property
    def _groups(self) -> tuple[QueryPoints, Ints]:
        """One point at tick 0 for each group, and each query's point."""
        groups, index = factorize_indices(self.group)
        points = QueryPoints(np.zeros(len(groups)), groups, np.zeros_like(groups))
        return points, index[: 1 if len(groups) == 1 else None]

    def _split_static(self) -> tuple[Floats, int, Floats, Floats]:
        """Return `Coefficients.static`, the count of curved features, and two `QueryTerms`."""
        static, layout = self.learner.static, self.learner.layout
        coefficients, (ticks, calendar, _) = static.versions[max(static.versions)], self._times
        coefficients = coefficients[: 1 if (coefficients[0] == coefficients[1]).all() else 2]
        blocks = _get_coefficients(static.regression, coefficients)
        references = np.full(len(ticks), layout.reference)
        points = Points(ticks, calendar, np.empty((0, len(ticks))), references, references)
        design = static.build_design(layout, points, _find_blocks(static.regression, coefficients))
        parts = [self._pad_slopes(blocks["features"]), blocks["undecayed"]]
        has_curves, waves = any(blocks[name].any() for name in _CURVE_BLOCKS), _NO_TERMS
        parts += [blocks[name] for name in _CURVE_BLOCKS if has_curves]
        if calendar and (slopes := blocks.get("hour:features")) is not None and slopes.any():
            parts.append(slopes)
            waves = self._expand_times(compute_hour_waves(calendar))
        time_terms = self._expand_times(design.predict(coefficients))
        return np.hstack(parts), blocks["squares"].shape[1] * has_curves, time_terms, waves

    def _split_regressions(self, coefficients: Floats) -> tuple[Floats, ...]:
        """Split outputs of the autoregression into two `Coefficients` and three `QueryTerms`."""
        learner, regression = self.learner, self.learner.autoregressive
        zeros = np.zeros((len(coefficients), 1))
        if not coefficients.any():
            no_slopes = np.zeros((len(zeros), 1 + self.column_count + SCALE_COLUMN_COUNT))
            return no_slopes, zeros, _NO_TERMS, zeros, zeros
        used, calendar = _find_blocks(regression.regression, coefficients), self._times[1]
        if calendar:
            calendar = Calendar._make(map(self._expand_times, calendar))
        values = self._look_up_rows(calendar, used)
        points = Points(self.ticks, calendar, np.empty((0, 1)), _ZERO, _ZERO)
        columns = regression.build_blocks(
            learner.family, learner.layout, points, None, values, learner.dependence.residual_scale
        )
        blocks, labels = (
            _get_coefficients(regression.regression, coefficients),
            select_labels(values),
        )
        slopes = [self._pad_slopes(blocks["features"]), *(blocks[name] for name in SCALE_BLOCKS)]
        constants = zeros
        for name in used:
            block = source() if callable(source := columns[name]) else source
            label_count = len(labels.get(name, ()))
            slopes.append(blocks[name][:, :label_count])
            if len(block := block[label_count:]):
                constants = constants + blocks[name][:, label_count:] @ _zero_nonfinite(block)
        used_labels = [row for name in used for row in labels.get(name, ())]
        past = self._group_values.past_features.swapaxes(0, 1)
        changes = blocks["changes"].reshape(len(zeros), *past.shape[:2])
        return (
            np.hstack(slopes),
            self._pad_slopes(changes.sum(axis=1)),
            np.array(np.broadcast_arrays(*used_labels)) if used_labels else _NO_TERMS,
            constants,
            np.tensordot(changes, past).take(self._groups[1], axis=1) if changes.any() else zeros,
        )

    def _pad_slopes(self, slopes: Floats) -> Floats:
        """Return a zero intercept and one slope per column, for each row of `slopes`."""
        padded = np.zeros((len(slopes), 1 + self.column_count))
        padded[:, 1 : 1 + slopes.shape[1]] = slopes[:, : self.column_count]
        return padded

    @cached_property
    def _levels(self) -> Levels:
        (points, index), empty = self._groups, np.empty(0)
        levels = self.learner.levels.process_cells(
            self.batch.times, self.cells, empty, empty, points
        )
        return Levels(*(values.take(index, axis=-1) for values in levels))

    @cached_property
    def _group_values(self) -> DerivedValues:
        return self._look_up_values(self._groups[0], None, ())

    def _compute_validity(self) -> Floats:
        age = self._expand_times(self._times[0]) + self._group_values.age[self._groups[1]]
        return self._compute_autocorrelations(age - self.learner.dependence.max_usual_age)

    def _look_up_rows(self, calendar: Calendar | None, used: BlockRanges) -> DerivedValues:
        """Return each query's `recent` values, and the seasons that the `used` blocks read."""
        if seasons := _find_seasons(self.learner, used):
            count = len(self.ticks)
            calendar = calendar and Calendar._make(np.broadcast_to(a, count) for a in calendar)
            queries = QueryPoints(self.ticks, self.group, np.zeros(count, np.int64))
            return self._look_up_values(queries, calendar, seasons)
        values = self._group_values
        return replace(values, recent=values.recent.take(self._groups[1], axis=2))

    def _look_up_values(
        self, queries: QueryPoints, calendar: Calendar | None, seasons: tuple[str, ...]
    ) -> DerivedValues:
        learner = self.learner
        features = learner.layout.center_features(np.empty((self.column_count, 0)))
        history = replace(learner.features, seasons=seasons)
        return history.process_cells(self.cells, np.empty((3, 0)), features, queries, calendar)

    def _expand_times(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert one value per run of equal ticks, along the last axis, to one per query."""
        counts = self._times[2]
        return values if len(counts) in (1, len(self.ticks)) else values.repeat(counts, axis=-1)

    def _compute_autocorrelations(self, age: Floats) -> Floats:
        """Skip the slow powers of a block that is far ahead of every label."""
        compute = self.learner.dependence.compute_autocorrelations
        is_negligible = len(age) > 1 and compute(np.fmin.reduce(age, keepdims=True)) < _MIN_FACTOR
        return np.zeros(1) if is_negligible else compute(age)


def _find_blocks(regression: BlockRegression, coefficients: Floats) -> BlockRanges:
    """Return the blocks in use, except those that the kernel evaluates."""
    used = regression.find_used_blocks(coefficients)
    return {name: span for name, span in used.items() if name not in _KERNEL_BLOCKS}


def _find_seasons(learner: DerivedLearner, used: BlockRanges) -> tuple[str, ...]:
    return tuple(name for name in learner.features.seasons if has_season(used, name))


def _get_coefficients(regression: BlockRegression, coefficients: Floats) -> dict[str, Floats]:
    """Split `coefficients` (outputs, columns) by block. Columns added since the fit get zeros."""
    padded = pad_array(coefficients, len(coefficients), regression.grams.shape[1] - 1)
    return {name: padded[:, slice(*span)] for name, span in regression.blocks.items()}


def _widen_terms(values: Floats) -> Floats:
    """Give `values` (terms, 1 or queries) at least the width of a tile."""
    if values.shape[1] >= TILE_ROWS:
        return to_kernel_array(values)
    return values.take(np.arange(TILE_ROWS), axis=1, mode="clip")


def _zero_nonfinite(values: Floats) -> Floats:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, 0.0)
