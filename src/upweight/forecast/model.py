"""The complete forecasting state. `walk_forward` trains it, and `prediction` reads it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base import limits
from upweight.base.arrays import Bools, Floats, Ints, pad_array
from upweight.base.errors import Arg, LimitError
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.calibrator import ConformalCalibrator
from upweight.forecast.annual_events import AnnualEvents, compute_date_indices
from upweight.forecast.combiner import ExpertCombiner
from upweight.forecast.cycle_regression import CycleRegression
from upweight.forecast.design import BASE, FIRST_FEATURE_COLUMN, SCALE
from upweight.forecast.distribution import (
    ErrorDistribution,
)
from upweight.forecast.exogenous import ExogenousEffects
from upweight.forecast.experts.base import SeriesContext, SeriesExpert
from upweight.forecast.experts.intermittent import IntermittentDemand
from upweight.forecast.experts.registry import create_series_experts
from upweight.forecast.experts.smoothing import SmoothingExpert
from upweight.forecast.frequency import Frequency
from upweight.forecast.global_model import LOG, RAW, TRANSFORMS, GlobalModel
from upweight.forecast.mean_gate import MeanGate
from upweight.forecast.past_features import PastFeatureModel
from upweight.forecast.pretrained import PretrainedExpert
from upweight.forecast.residual_model import ResidualModel
from upweight.forecast.spec import ForecasterSpec
from upweight.forecast.totals import ErrorPaths
from upweight.forecast.zero_screen import ZeroScreen


class StepCalendar(NamedTuple):
    """Where each step lies in the seasonal cycles and in the year."""

    previous_steps: Ints  # (seasonal or long period, step): the same position one cycle earlier
    dates: Ints  # (step,): the index of the month and day; empty unless steps are days


@stored
@dataclass
class ForecastModel:
    """The stages of a forecast, in the order in which they apply.

    `effects`, `annual_events` and `smoothing_experts` have one entry per target transform. The log
    transform is log(1 + y / log_offset), and applies to a series until its first negative value.
    A format 1 fit has a `ConformalCalibrator` that no longer learns, and lacks the optional stages.
    """

    frequency: Frequency
    horizon: int  # the forecaster's, plus any closed steps that it can span
    seasons: tuple[int, ...]
    zero_screen: ZeroScreen
    effects: list[ExogenousEffects]  # empty without features
    annual_events: list[AnnualEvents]  # empty unless steps are days
    smoothing_experts: list[SmoothingExpert]
    global_model: GlobalModel
    series_experts: list[SeriesExpert]
    combiner: ExpertCombiner | None
    residual_model: ResidualModel | None
    intermittent_demand: IntermittentDemand | None
    distribution: ErrorDistribution | ConformalCalibrator
    log_offsets: Floats  # (series,); 0 until the first positive value
    first_negative_steps: Floats  # (series,); infinite if there is none
    first_steps: Ints  # (series,): the oldest labelled step, or -1
    last_steps: Ints  # (series,): the newest labelled step, or -1
    series_ranks: Ints  # (series,): in order of first step and then first value, or -1
    past_model: PastFeatureModel | None
    pretrained: PretrainedExpert | None
    error_paths: ErrorPaths | None
    cycle_regression: CycleRegression | None
    mean_gate: MeanGate | None
    end_step: int = 0  # the step after the newest label
    refit_step: int = 0  # `end_step` when the coefficients last changed
    row_count: int = 0
    refit_row_count: int = 0
    panel_width: float = (
        0.0  # rows per step, in the block before `refit_step`, or at the first step
    )

    @classmethod
    def create_empty(
        cls,
        frequency: Frequency,
        spec: ForecasterSpec,
        seasons: tuple[int, ...],
        flexible_columns: tuple[int, ...] | None,
    ) -> Self:
        """Return a model with no series. `flexible_columns` is None if there are no features."""
        horizon, past_count = frequency.count_spanned_steps(spec.horizon), len(spec.past_features)
        period, long_period = _get_periods(seasons)
        context = SeriesContext(horizon, period, long_period, flexible_columns or ())
        smoothing_experts = [SmoothingExpert.create(context, k == LOG) for k in TRANSFORMS]
        series_experts, has_features = create_series_experts(context), flexible_columns is not None
        feature_count = smoothing_experts[RAW].feature_count + has_features
        # Seasonality and effects are often multiplicative. Without them, logs overshoot a trend.
        prior_log_weight = 0.5 if seasons or has_features else 0.1
        create_effects = partial(ExogenousEffects.create_empty, period, context.flexible_columns)
        is_daily = 200 < frequency.count_steps_per("y") < 367
        return cls(
            frequency,
            horizon,
            seasons,
            ZeroScreen.create_empty(period),
            [create_effects() for _ in TRANSFORMS if has_features],
            [AnnualEvents.create_empty(period) for _ in TRANSFORMS if is_daily],
            smoothing_experts,
            GlobalModel.create_empty(horizon, feature_count, period, prior_log_weight),
            series_experts,
            ExpertCombiner.create_empty(horizon, period, len(series_experts))
            if series_experts
            else None,
            None if spec.model_name in ("linear", "pretrained") else ResidualModel(spec.model),
            IntermittentDemand.create_empty(horizon, period),
            ErrorDistribution.create_empty(horizon, period),
            np.zeros(0),
            np.zeros(0),
            np.zeros(0, np.int64),
            np.zeros(0, np.int64),
            np.zeros(0, np.int64),
            PastFeatureModel.create_empty(horizon, past_count) if past_count else None,
            PretrainedExpert.create(spec.checkpoint, context.flexible_columns)
            if spec.is_pretrained
            else None,
            ErrorPaths.create_empty(),
            CycleRegression.create(context),
            MeanGate.create_empty(),
        )

    @property
    def series_lengths(self) -> Ints:
        """The number of open steps that each series spans."""
        first, stop = map(self.frequency.to_ranks, (self.first_steps, self.last_steps + 1))
        return np.asarray((stop - first) * (self.last_steps >= 0))

    @property
    def is_intermittent(self) -> Bools:
        """Whether each series is forecast as intermittent demand."""
        demand = self.intermittent_demand
        return demand.is_intermittent if demand else self.is_intermittent_count

    @property
    def is_intermittent_count(self) -> Bools:
        """Whether each series is forecast as intermittent demand in whole units."""
        if not (demand := self.intermittent_demand):
            return np.zeros(len(self.last_steps), dtype=bool)
        return np.asarray(demand.is_intermittent & (demand.states["has_fractions"] == 0))

    @property
    def error_distribution(self) -> ErrorDistribution | None:
        return self.distribution if isinstance(self.distribution, ErrorDistribution) else None

    @property
    def column_count(self) -> int:
        """The width of a design."""
        return FIRST_FEATURE_COLUMN + self.global_model.regressions.feature_count

    @property
    def has_effects(self) -> bool:
        """Whether features or annual events can add to a forecast."""
        return bool(self.effects or self.annual_events)

    @property
    def cycle_length(self) -> int:
        """The number of steps that half-lives are measured in."""
        return max(_get_periods(self.seasons)[0], 4)

    def is_nonnegative(self, series: Ints | slice) -> Bools:
        """Return whether each series has never been negative."""
        return np.isinf(self.first_negative_steps[series])

    def resize(self, series_count: int, feature_count: int) -> None:
        """Allocate state for new series and features, or raise `LimitError`."""
        max_count = limits.MAX_FORECAST_ELEMENTS // (5 * self.horizon + sum(self.seasons))
        if series_count > max_count:
            seasons = t" and {Arg('season', list(self.seasons))}" if self.seasons else ""
            raise LimitError(
                t"There are {series_count:,} series. With {Arg('horizon', self.horizon)}{seasons}, "
                t"the limit is {max_count:,}.",
                hint="Backtest a sample of the series, or fit all their rows at once, which splits "
                "them into shards.",
            )
        no_steps = np.full(series_count - len(self.log_offsets), -1)
        self.first_negative_steps = np.append(self.first_negative_steps, no_steps + np.inf)
        self.first_steps = np.append(self.first_steps, no_steps)
        self.last_steps = np.append(self.last_steps, no_steps)
        self.series_ranks = np.append(self.series_ranks, no_steps)
        self.log_offsets = pad_array(self.log_offsets, series_count)
        self.zero_screen.resize(series_count, feature_count)
        for effects in self.effects:
            effects.resize(series_count, feature_count)
        for expert in self.series_experts:
            expert.resize(series_count, feature_count)
        stages: list[Any] = [*self.annual_events, *self.smoothing_experts, self.combiner]
        stages += self.past_model, self.intermittent_demand, self.error_paths
        stages += self.cycle_regression, self.mean_gate
        for stage in filter(None, (*stages, self.error_distribution)):
            stage.resize(series_count)

    def compute_calendar(self, end_step: int) -> StepCalendar:
        """Return the calendar of the steps up to the horizon after `end_step`."""
        step_count = max(end_step, self.end_step) + self.horizon
        periods = (max(period, 1) for period in _get_periods(self.seasons))
        return StepCalendar(
            np.array([self.frequency.find_previous_steps(n, step_count) for n in periods]),
            compute_date_indices(self.frequency, step_count * bool(self.annual_events)),
        )

    def add_effects(self, design: Floats, effects: Floats) -> None:
        """Add (case,) effects to BASE. As the last feature, their size is then corrected."""
        design[:, BASE] += effects
        if self.effects:
            scales = design[:, SCALE].copy()
            design[:, -1] = effects / np.where(scales > 0, scales, np.inf)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(
            lead_count=self.horizon,
            seasonal_periods=_get_periods(self.seasons),
            expert_count=len(self.series_experts),
        )
        has_features = shapes["feature_count"] > 0
        for array in self.log_offsets, self.first_negative_steps, self.first_steps, self.last_steps:
            shapes.expect(array, shapes["group_count"])
        shapes.expect(self.series_ranks, shapes["group_count"])
        shapes.expect(self.smoothing_experts, len(TRANSFORMS))
        shapes.expect(self.effects, len(TRANSFORMS) * (has_features or bool(self.effects)))
        column_count = self.smoothing_experts[RAW].feature_count + bool(self.effects)
        shapes.define_for(
            self.global_model, feature_count=column_count, model_count=2 * self.horizon
        )


def _get_periods(seasons: tuple[int, ...]) -> tuple[int, int]:
    """Return the seasonal period, or 1, and the long period, or 0."""
    return (seasons or (1,))[0], (*seasons, 0, 0)[1]
