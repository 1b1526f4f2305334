"""Train the regressions on derived features, one block of timestamps at a time."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.experts.base import ExpertContext
from upweight.experts.derived.autoregressive import (
    STATIC_RESIDUAL,
    AutoregressiveRegression,
    has_season,
)
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.dependence import CellVariation, Dependence, DependenceEstimator
from upweight.experts.derived.features import SEASONS, DerivedFeatures, locate_queries
from upweight.experts.derived.layout import Layout, Points
from upweight.experts.derived.levels import Levels, ResidualLevels
from upweight.experts.derived.periods import PeriodDetector
from upweight.experts.derived.regression import Design
from upweight.experts.derived.schedule import RefitSchedule
from upweight.experts.derived.static import StaticRegression
from upweight.families.base import Family
from upweight.families.vectorized import compute_link
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange

MAX_COLUMN_COUNT = 128  # later columns enter only through the base model's prediction
_MAX_DEVIATION = 4.0  # on the link scale
_MAX_LOGIT, _MAX_LOGIT_DEVIATION = 5.0, 8.0
_STALE_TIME_RATIO = 0.1
_MIN_GAIN = 0.005  # the fraction of the rows' loss that a significant block must remove


class Components(NamedTuple):
    """The parts from which experts are assembled, on the link scale.

    The first four have one point per (lead bucket, cell), and the others one per cell. Each is
    followed by one point per query.
    """

    static: Floats  # (2, points): minus the undecayed prediction, with and without a trend
    extrapolation: Floats  # the trend's change since the latest known cell
    levels: Levels  # of the residuals of `static[0]`
    autocorrelation: Floats  # at the age of the latest residual
    autoregressive: Floats  # (5, points): the outputs of `AutoregressiveRegression`
    validity: Floats  # 1 at the ages on which `autoregressive` was trained, decaying beyond them


@stored
@dataclass
class DerivedLearner:
    """The static regression, and the levels and the autoregression of its residuals."""

    family: Family
    layout: Layout
    schedule: RefitSchedule
    features: DerivedFeatures
    static: StaticRegression
    has_all_terms: bool  # whether `static` has every term of the undecayed base model
    is_active: bool = False  # whether a derived feature was significant at the last refit
    autoregressive: AutoregressiveRegression = field(default_factory=AutoregressiveRegression)
    levels: ResidualLevels = field(default_factory=ResidualLevels)
    variation: CellVariation = field(default_factory=CellVariation)
    estimator: DependenceEstimator = field(default_factory=DependenceEstimator)
    dependence: Dependence = field(default_factory=Dependence)
    period_detector: PeriodDetector | None = None  # for numeric times

    @classmethod
    def create(
        cls, context: ExpertContext, label_delay: float, layout: Layout, cells_per_time: int
    ) -> Self:
        return cls(
            context.family,
            layout,
            RefitSchedule.create(cells_per_time, not context.time_axis.is_numeric),
            DerivedFeatures(context.time_axis, label_delay, _select_seasons(layout)),
            StaticRegression.create(context.family, layout),
            has_all_terms=layout.uses_features and not context.has_groups,
            period_detector=PeriodDetector() if context.time_axis.is_numeric else None,
        )

    def process_block(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        block_range: BlockRange,
        cells: Cells,
        base: BatchOutput,
    ) -> Components | None:
        """Train on `cells`. If `is_active`, return the components of them and of the queries.

        If a refit becomes due within `cells`, only `schedule.refit_at` changes.
        """
        assert base.undecayed_prequential is not None
        family, layout, count = self.family, self.layout, len(cells)
        query_points = locate_queries(batch, cells, queries, slice(*block_range[2:]))
        means, points = self._read_points(
            batch, queries, block_range, cells, base, query_points.ticks
        )
        y = means[0]
        static_blocks = None if count else self.static.find_used_blocks()
        static_design = self.static.build_design(layout, points, static_blocks)
        static = points.undecayed + limit_deviation(family, self.static.predict(static_design))
        if count and self.is_active:
            losses = (_sum_losses(family, cells, y, each) for each in (static[0], points.undecayed))
            if not self.schedule.add_losses(*losses):
                return None
        cell_weight = cells.weight
        if batch.is_outlier is not None:  # a replaced label must not become the latest value
            is_kept = cells.compute_means(np.where(batch.is_outlier[:, None], 0.0, 1.0))[0] > 0
            cell_weight = cell_weight * is_kept
        residual, weight = _linearize(family, y, static[0], cell_weight)
        base_residual, base_weight = _linearize(family, y, points.base, cells.weight)
        series = np.where(weight * base_weight > 0, [y, residual, base_residual], np.nan)
        x = layout.center_features(points.x[:, :count])
        features, used_blocks = self.features, None
        if not count:
            coefficients = self.autoregressive.coefficients
            used_blocks = self.autoregressive.regression.find_used_blocks(coefficients)
            seasons = (name for name in features.seasons if has_season(used_blocks, name))
            features = replace(features, seasons=tuple(seasons))
        values = features.process_cells(cells, series, x, query_points, points.calendar)
        blocks = self.autoregressive.build_blocks(
            family, layout, points, static, values, self.dependence.residual_scale
        )
        design = Design.from_blocks(blocks, used_blocks)
        autoregressive = limit_deviation(family, design.predict(self.autoregressive.coefficients))
        excess_age = values.age - self.dependence.max_usual_age
        validity = self.dependence.compute_autocorrelations(excess_age)
        levels = self.levels.process_cells(batch.times, cells, residual, weight, query_points)
        if count:
            self.variation.add_cells(
                cells,
                (base.undecayed_prequential[cells.rows, 0], means[1]),
                (batch.y[cells.rows] - base.prequential[cells.rows, 0], y - means[2]),
            )
            if self.period_detector:
                sums = np.bincount(cells.time_index - block_range[0], base_weight * base_residual)
                ticks = batch.times.ticks[slice(*block_range[:2])]
                self.period_detector.add_residuals(layout.compute_steps(ticks), sums)
            row_count = float(batch.frequency[cells.rows].sum())
            self.schedule.add_trained(block_range[1] - block_range[0], count, row_count)
            self.has_all_terms &= not _has_omitted_terms(batch, block_range[1], cells.rows)
            target = np.where(weight > 0, residual + (static[0] - points.undecayed)[:count], 0.0)
            steps = batch.times.elapsed_steps[cells.time_index]
            self.static.add_cells(x, steps, static_design, target, weight)
            lagged = values.recent[STATIC_RESIDUAL, 0, :count]
            self.estimator.add_cells(cells, residual, lagged, values.age[:count], weight)
            weight = cells.weight * validity[:count] * (weight > 0)
            residual, weight = _linearize(family, y, points.base + autoregressive[0], weight)
            target = residual + autoregressive[0, :count]
            self.autoregressive.regression.add_rows(design, target, weight)
        if not self.is_active:
            return None
        static, slope = self.static.predict_delayed(static_design, batch.times, cells.time_index)
        static = limit_deviation(family, static)
        bucket_ticks = np.tile(cells.ticks, batch.times.snapshot_generations.shape[1])
        age = np.append(bucket_ticks, query_points.ticks) - levels.tick
        autocorrelation = self.dependence.compute_autocorrelations(age)
        extrapolation = np.nan_to_num(slope * age)
        return Components(static, extrapolation, levels, autocorrelation, autoregressive, validity)

    def refit(self, last_tick: float, is_unused: bool) -> None:
        """Solve both regressions, set `is_active`, and plan the next refit.

        An active learner that `is_unused` by the aggregators becomes idle until its next refit.
        """
        layout, time_count = self.layout, self.schedule.time_count
        if layout.uses_features and self.variation.has_distinct_rows():
            layout = replace(layout, uses_features=False)  # cell means would misstate their effects
        if detector := self.period_detector:
            period = detector.select_period(layout.period, self.schedule.trained_time_count)
            layout = layout if period == layout.period else layout.replace_period(period)
        new_cycle_steps = layout.period * (layout.period != self.layout.period)
        if layout is not self.layout:
            self._restart(layout)
        else:
            sampling_interval = (last_tick - layout.first_tick) / (time_count - 1)
            dependence = self.dependence = self.estimator.estimate(
                sampling_interval, time_count, self.schedule.trained_cell_count
            )
            min_gain = _MIN_GAIN / self.variation.compute_between_fraction()
            had_static, old_means = self.static.has_effects, self.static.predict_recent_means()
            has_static = self.static.refit(
                layout, dependence, last_tick, min_gain, self.has_all_terms
            )
            shifts = old_means - self.static.predict_recent_means()
            self.levels.shift_residuals(shifts)
            self.features.shift_series(STATIC_RESIDUAL, shifts[0])
            has_lags = self.autoregressive.refit(
                layout, dependence, last_tick, min_gain, has_static
            )
            self.is_active = (has_static or has_lags) and not (self.is_active and is_unused)
            if has_static != had_static:  # the residuals so far are those of another model
                self.autoregressive.regression.discount_rows(_STALE_TIME_RATIO)
        time_ratio = self.schedule.plan_refit(self.is_active, new_cycle_steps)
        self.static.regression.discount_rows(time_ratio)
        self.autoregressive.regression.discount_rows(time_ratio)
        self.estimator.sums *= time_ratio**2
        self.variation = CellVariation()
        if detector:
            detector.discount_residuals(time_ratio)

    def _restart(self, layout: Layout) -> None:
        """Discard the regressions and the lags, whose columns differ under `layout`."""
        self.layout = layout
        self.features = replace(self.features, seasons=_select_seasons(layout), histories={})
        self.static = StaticRegression.create(self.family, self.layout)
        self.autoregressive = AutoregressiveRegression()
        self.is_active, self.has_all_terms = False, self.has_all_terms and layout.uses_features

    def _read_points(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        block_range: BlockRange,
        cells: Cells,
        base: BatchOutput,
        query_ticks: Floats,
    ) -> tuple[list[Floats], Points]:
        """Return the cell means of the label and of both base predictions, and the points."""
        assert base.undecayed_prequential is not None
        query_slice, time_axis = slice(*block_range[2:]), self.features.time_axis
        columns = slice(MAX_COLUMN_COUNT * self.layout.uses_features)
        rows = [batch.y[:, None], base.undecayed_prequential[:, :1], base.prequential[:, :1]]
        _, undecayed, prediction = means = [cells.compute_means(values)[0] for values in rows]
        ticks = np.append(cells.ticks, query_ticks)
        x = cells.compute_means(batch.x[:, columns]), queries.x[query_slice, columns].T
        return means, Points(
            ticks,
            self.layout.compute_calendar(time_axis, ticks),
            np.hstack(x),
            compute_predictor(self.family, np.append(undecayed, base.undecayed[query_slice])),
            compute_predictor(self.family, np.append(prediction, base.prediction[query_slice])),
        )


def _select_seasons(layout: Layout) -> tuple[str, ...]:
    """Return the seasons that the times resolve. Numeric times have no dates."""
    is_resolved = {"day": layout.has_hours, "week": layout.has_weekdays}
    return tuple(name for name in SEASONS if is_resolved.get(name, not layout.period))


def _sum_losses(family: Family, cells: Cells, y: Floats, predictor: Floats) -> Floats:
    """Return the deviance of each timestamp's cells, ignoring those without a prediction."""
    mean = family.apply_inverse_link(predictor[: len(y)])
    losses = np.nan_to_num(cells.weight * family.compute_deviance(y, mean))
    return np.bincount(cells.time_index - cells.time_index[0], losses)


def compute_predictor(family: Family, mean: Floats) -> Floats:
    """Return the linear predictor of `mean`. A logit is clipped to limit its leverage."""
    predictor, limit = compute_link(family, mean), get_limits(family)[0]
    return predictor.clip(-limit, limit) if limit < np.inf else predictor


def limit_deviation(family: Family, deviation: Floats) -> Floats:
    """Bound a GLM's deviation from the base model. Newton steps from a saturated mean diverge."""
    limit = get_limits(family)[1]
    return deviation.clip(-limit, limit) if limit < np.inf else deviation


def get_limits(family: Family) -> tuple[float, float]:
    """Return the largest absolute linear predictor, and the largest deviation from it."""
    if family.is_bounded:
        return _MAX_LOGIT, _MAX_LOGIT_DEVIATION
    return np.inf, np.inf if family.is_quadratic else _MAX_DEVIATION


def _linearize(
    family: Family, y: Floats, predictor: Floats, weight: Floats
) -> tuple[Floats, Floats]:
    """Return the cells' working residuals and weights, which are 0 where there is no prediction."""
    predictor = predictor[: len(y)]
    gradient, hessian = family.compute_gradient_hessian(y, family.apply_inverse_link(predictor))
    if not family.is_quadratic:
        hessian = family.limit_hessian(gradient, hessian, predictor)
    is_valid = np.isfinite(residual := -gradient / hessian)
    return np.where(is_valid, residual, 0.0), np.where(is_valid, weight * hessian, 0.0)


def _has_omitted_terms(batch: TrainingBatch, stop_time: int, rows: slice) -> bool:
    """Return whether `rows` have a column past the limit, or a category without a column."""
    assert batch.encoder
    features = [each for each in batch.encoder.categorical_features for _ in each.signs]
    return batch.column_counts[stop_time - 1] > MAX_COLUMN_COUNT or any(
        feature.is_sparse and (codes[rows] > len(feature.column_indices)).any()
        for feature, codes in zip(features, batch.codes, strict=False)
    )
