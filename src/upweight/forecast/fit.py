"""A fitted forecaster."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import (
    format_count,
    format_list,
    warn,
)
from upweight.base.parallel import run_pair
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.data.encoder import FeatureEncoder
from upweight.data.frames import Frame, FrameFormat, concat_columns, to_polars
from upweight.data.outputs import ConfidenceLevels, QuantileRequest, Quantiles, build_output_frame
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.roles import GroupIndex
from upweight.data.time_validation import TimeHistory
from upweight.forecast.aggregation import AggregationState, aggregate_table
from upweight.forecast.base_fit import BaseForecastFit, Execution
from upweight.forecast.cohort import Cohort
from upweight.forecast.effect_table import compute_effect_table
from upweight.forecast.features import (
    encode_panel,
    find_leak_columns,
    join_future_inputs,
    plan_recipe,
    select_flexible_columns,
)
from upweight.forecast.frequency_inference import assign_phases
from upweight.forecast.future_forecast import (
    FutureForecast,
    find_origins,
    validate_total_columns,
)
from upweight.forecast.future_rows import FutureRows, sort_series
from upweight.forecast.history import cut_tails, read_labelled_rows, select_latest_labels
from upweight.forecast.model import ForecastModel
from upweight.forecast.new_series import NewSeriesForecaster
from upweight.forecast.panel import (
    Panel,
    concat_rows,
    load_table,
    read_targets,
)
from upweight.forecast.preparation import (
    check_labelled_times,
    check_rows_are_later,
    prepare_panel,
    regularize_panel,
)
from upweight.forecast.residual_model import TrainingSample
from upweight.forecast.seasonality import select_seasons
from upweight.forecast.shared_calendar import SharedCalendar
from upweight.forecast.spec import ForecasterSpec
from upweight.forecast.summary import (
    collect_model_notes,
    collect_series_notes,
    format_effects,
    format_fit,
    format_summary,
    summarize_model,
)
from upweight.forecast.training import train_model
from upweight.forecast.walk_forward import process_rows
from upweight.steps.recipe import Recipe
lazy from upweight import plots
lazy from upweight.report import write_report

_MIN_PARALLEL_ROW_COUNT = 50_000


@stored(is_fit=True)
@dataclass(frozen=True, eq=False, repr=False)
class ForecastFit(BaseForecastFit):
    """The result of `Forecaster.fit`. It is immutable: `update` returns a new fit."""

    forecaster: ForecasterSpec
    recipe: Recipe
    encoder: FeatureEncoder
    groups: GroupIndex
    model: ForecastModel
    # The keys and target of the latest horizon + period steps.
    tail: pl.DataFrame = field(
        metadata=private_rows(lambda self: select_latest_labels(self.tail, self.roles))
    )
    is_pandas: bool
    unlabelled_count: int
    imputed_counts: dict[str, int]
    leak_columns: tuple[str, ...]  # features that reconstruct the target
    aggregation: AggregationState | None
    cohort: Cohort | None = field(default=None, metadata=private_rows())
    # A longer tail, for plots.
    plot_history: pl.DataFrame | None = field(default=None, metadata={"saved": False})
    # In a shard, the time of the whole table's newest label.
    newest_tick: float = field(default=-np.inf, metadata={"saved": False})

    @classmethod
    def from_frame(
        cls,
        spec: ForecasterSpec,
        data: Frame,
        *,
        allow_gap: bool = False,
        calendar: SharedCalendar | None = None,
    ) -> Self:
        """Fit `spec` to a table, or to one shard of the table that `calendar` describes."""
        table = load_table(spec, data, calendar.frequency.time_axis if calendar else None)
        unlabelled_count = int(np.isnan(read_targets(table, spec.target)).sum())
        panel, frequency, aggregation = (
            (*calendar.prepare_panel(table, spec), None)
            if calendar
            else prepare_panel(table, spec, allow_gap)
        )
        recipe, frame = plan_recipe(panel), panel.table.frame
        schema = recipe.transform(frame.clear()).frame
        encoder = FeatureEncoder.from_frame(schema, recipe.features, (), recipe.opponents)
        rows, next_recipe, imputed_counts = encode_panel(panel, frequency, recipe, encoder)
        if calendar:
            end_step, seasons = calendar.end_step, calendar.seasons
        else:
            end_step = int(rows.steps[-1]) + 1
            seasons = select_seasons(spec.season, frequency, rows, end_step)
        model = ForecastModel.create_empty(
            frequency, spec, seasons, select_flexible_columns(recipe, encoder)
        )
        fit = cls(
            replace(spec, steps=recipe.steps[: len(spec.steps)]),
            next_recipe,
            encoder,
            panel.groups,
            model,
            frame.clear()[[*spec.roles.key_columns, spec.target]],
            FrameFormat.from_frame(data).is_pandas,
            unlabelled_count,
            imputed_counts,
            find_leak_columns(frame, recipe),
            aggregation,
            newest_tick=calendar.last_tick if calendar else -np.inf,
        )
        # Popping the frame leaves no reference to it, which frees memory for a large state.
        frames, sample = [frame[panel.labelled]], TrainingSample()
        del table, panel, frame
        model.resize(len(fit.groups), encoder.column_count)
        train = partial(train_model, model, rows, model.compute_calendar(end_step), sample)
        fit, _ = run_pair(
            lambda: fit._extend_history(frames.pop(), end_step),
            train,
            len(rows) > _MIN_PARALLEL_ROW_COUNT,
        )
        model.end_step = end_step  # another shard may have the newest label
        if model.residual_model:
            model.residual_model.train_estimator(end_step, model.cycle_length, sample)
        cohort = Cohort.create_empty(model.horizon, (seasons or (1,))[0])
        return replace(fit, cohort=cohort.add_rows(rows, model.first_steps))

    @property
    def seasons(self) -> tuple[int, ...]:
        """The steps in each seasonal cycle in use: none, one or two."""
        return self.model.seasons

    @property
    def history(self) -> pl.DataFrame:
        """The time, group and target of the latest rows, as polars."""
        return self.tail if self.plot_history is None else self.plot_history

    @property
    def notes(self) -> list[str]:
        """What to know before relying on these forecasts."""
        notes = []
        if self.leak_columns:
            notes.append(f"Likely leak: {format_list(self.leak_columns)} can rebuild the target.")
        if self.unlabelled_count:
            notes.append(f"Left out: {format_count(self.unlabelled_count, 'row')} with no target.")
        if self.aggregation:
            notes += self.aggregation.notes
        origins = find_origins(self.model, self.newest_tick)
        notes += collect_series_notes(self.model, self.groups, origins)
        return notes + collect_model_notes(self.model, self.imputed_counts)

    def future(self) -> Frame:
        """List the rows that `predict` forecasts.

        Returns
        -------
        Frame
            Their time and group, with a null column for each feature that `predict` needs.
        """
        inputs = (pl.lit(None).alias(name) for name in self.recipe.input_columns)
        keys = self._list_future_rows(find_origins(self.model, self.newest_tick)).keys
        return FrameFormat(self.is_pandas).convert_table(keys.with_columns(inputs))

    def predict_totals(
        self,
        by: str | Sequence[str] | None = None,
        quantiles: Quantiles = None,
        *,
        level: ConfidenceLevels = None,
        future: Frame = None,
    ) -> Frame:
        """Forecast the sum over the horizon, allowing for correlated errors.

        Parameters
        ----------
        by
            Group columns, each of whose values gets a total. By default there is one total.
        quantiles, level
            As in `predict`.
        future
            As in `predict`.

        Returns
        -------
        Frame
            The `by` columns, "prediction", which is the sum of `predict`'s, and any quantiles.

        Raises
        ------
        ParameterError
            If `by` names a column that is not a group column.
        DataError
            If `future` lacks a needed row or value.
        """
        names = validate_total_columns(by, self.roles.group)
        request = QuantileRequest.from_arguments(level, quantiles)
        keys, outputs = self._prepare_forecast(future).compute_totals(names, request.probabilities)
        return self._convert_table(_build_table(keys, outputs, request), future)

    def explain_predictions(self, future: Frame = None) -> Frame:
        """Split each forecast into the recent level, trend and season, and each feature's effect.

        Parameters
        ----------
        future
            As in `predict`.

        Returns
        -------
        Frame
            The time and group, "row" (the index in the result of `predict`), "term" and
            "contribution". A row's contributions sum to its forecast.

        Raises
        ------
        DataError
            If `future` lacks a needed row or value.
        """
        recent = self.get_history(self.model.cycle_length)
        table = self._prepare_forecast(future).build_explanation(
            recent, self.roles.target, self.encoder
        )
        return self._convert_table(table, future)

    def update(self, rows: Frame, *, allow_gap: bool = False) -> Self:
        """Learn from later rows, keeping this fit's step and seasons.

        Parameters
        ----------
        rows
            A table like the one that was fitted.
        allow_gap
            Accept times far beyond the fit's, which are otherwise taken for typos.

        Returns
        -------
        Self
            A new fit.

        Raises
        ------
        DataError
            If a labelled row is no later than its own series' last, or is a stray time.
        """
        spec, aggregation = self.forecaster, self.aggregation
        table = load_table(spec, scan_parquet_source(rows), self.time_axis)
        if not allow_gap:
            first, last = self.model.frequency.to_ticks(np.array([0, self.model.end_step - 1]))
            check_labelled_times(table, spec, TimeHistory(first, last, self.model.end_step))
        is_unlabelled = np.isnan(read_targets(table, spec.target))
        fit = replace(self, unlabelled_count=self.unlabelled_count + int(is_unlabelled.sum()))
        if is_unlabelled.all():
            return fit
        if aggregation:
            self.groups.get_indices(table.frame)  # validates the group columns' dtypes
            aggregated, aggregation = aggregate_table(table, spec, aggregation)
            if aggregated is None or aggregated.frame[spec.target].is_null().all():
                return replace(fit, aggregation=aggregation)
            table = aggregated
        return fit._update_model(Panel.from_table(table, spec, self.groups), aggregation)

    def get_feature_effects(self) -> Frame:
        """Return how much each feature changes the forecast, averaged over series and steps.

        Returns
        -------
        Frame
            One row per "term", with its "effect" in the target's units and its "relative_effect" as
            a fraction of the forecast. Both are per unit of a number, and from 0 to 1 for a flag. A
            category's levels are compared with the first to appear. An effect that cannot be told
            from noise is near 0. It is null for a term that never varies, or that repeats exactly
            with a short season, such as Christmas in monthly rows: the season forecasts it instead.
        """
        table = compute_effect_table(self.model, self.encoder, sort_series(self.groups))
        return FrameFormat(self.is_pandas).convert_table(table)

    def summary(self) -> dict[str, Any]:
        """Return the step and seasons that were found, the learned weights, and the rows used."""
        origins = find_origins(self.model, self.newest_tick)
        dtype = self.tail.schema[self.roles.time]
        summary = summarize_model(
            self.model, self.forecaster.horizon, origins, dtype, self.unlabelled_count
        )
        return summary | {"notes": self.notes}

    def format_fields(self) -> dict[str, str]:
        """Return the horizon, step, season and rows as text, by name."""
        return format_summary(self.summary(), self.model, self.forecaster)

    def get_history(self, period_count: int, data: Frame = None) -> pl.DataFrame:
        """Return the labelled rows of the last `period_count` steps before the forecast.

        Parameters
        ----------
        period_count
            The number of steps.
        data
            A table to take them from, aggregated as in `fit`. By default, `history`.

        Returns
        -------
        pl.DataFrame
            A polars frame of the time, the group and the Float64 target.
        """
        spec, frequency, frame = self.forecaster, self.model.frequency, self.history
        if data is not None:
            frame = read_labelled_rows(data, spec, frequency, self.groups)
        ticks, end_step = self.time_axis.to_ticks(frame[spec.time]), self.model.end_step
        steps, _ = frequency.find_nearest_steps(ticks, self.groups.get_indices(frame))
        frame = frame.filter((steps >= end_step - period_count) & (steps < end_step))
        return frame.cast({spec.target: pl.Float64}).sort(spec.time, maintain_order=True)

    def plot(self, **options: Any) -> Figure:
        """Return a matplotlib figure of the latest values and their forecasts."""
        return plots.forecast(self, **options)

    def report(self, path: str | PathLike[str], command: str | None = None, **options: Any) -> None:
        """Write a self-contained HTML file. `command` is shown as the way to reproduce it."""
        write_report(self, path, command, **options)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(
            feature_count=self.encoder.column_count,
            group_count=len(self.groups),
            model_count=1,
            past_feature_count=len(self.forecaster.past_features),
        )
        period = (self.seasons or (1,))[0]
        shapes.define_for(self.cohort, lead_count=self.model.horizon, period=period)

    def __repr__(self) -> str:
        fields = self.forecaster.format_fields() | self.format_fields()
        if effects := format_effects(to_polars(self.get_feature_effects())):
            fields["effects"] = effects
        return format_fit(fields, self.notes)

    def _update_model(self, panel: Panel, aggregation: AggregationState | None) -> Self:
        """Return a fit that has also learned from `panel`, which has labelled rows."""
        ticks, series = panel.table.ticks[panel.labelled], panel.series[panel.labelled]
        is_new = np.arange(len(panel.groups)) >= len(self.groups)
        frequency = assign_phases(self.model.frequency, ticks, series, is_new)
        check_rows_are_later(panel, frequency, self.model.last_steps)
        panel, aggregation = regularize_panel(panel, frequency, aggregation)
        encoder, model = deepcopy(self.encoder), replace(deepcopy(self.model), frequency=frequency)
        rows, recipe, imputed_counts = encode_panel(panel, frequency, self.recipe, encoder)
        model.resize(len(panel.groups), encoder.column_count)
        process_rows(model, rows, model.compute_calendar(int(rows.steps[-1]) + 1))
        return replace(
            self,
            recipe=recipe,
            encoder=encoder,
            groups=panel.groups,
            model=model,
            imputed_counts=dict(Counter(self.imputed_counts) + Counter(imputed_counts)),
            aggregation=aggregation,
            cohort=self.cohort and self.cohort.add_rows(rows, model.first_steps),
        )._extend_history(panel.table.frame[panel.labelled], model.end_step)

    def _extend_history(self, labelled: pl.DataFrame, end_step: int) -> Self:
        """Return this fit with `labelled` appended to its tails, and their older rows dropped."""
        rows = concat_rows(self.history, labelled, self.time_axis)
        tail, plot_history = cut_tails(rows, self.model, len(self.groups), end_step)
        return replace(self, tail=tail, plot_history=plot_history)

    def _list_future_rows(self, origins: Ints) -> FutureRows:
        horizon, frequency = self.forecaster.horizon, self.model.frequency
        return FutureRows.from_origins(origins, horizon, frequency, self.groups, self.tail.schema)

    def _prepare_forecast(self, future: Frame) -> FutureForecast:
        model, origins = self.model, find_origins(self.model, self.newest_tick)
        rows, tolerance = self._list_future_rows(origins), model.frequency.jitter_tolerance
        future = scan_parquet_source(future)
        inputs = join_future_inputs(rows.keys, future, self.recipe, self.groups, tolerance)
        x = rows.encode_features(inputs, self.recipe, self.encoder, model.horizon)
        return FutureForecast(model, self.groups, origins, rows, x)

    def _forecast_rows(self, request: QuantileRequest, future: Frame = None) -> pl.DataFrame:
        forecast = self._prepare_forecast(future)
        outputs = forecast.compute_outputs(slice(None), request.probabilities)
        return _build_table(forecast.rows.keys, outputs, request)

    def _iterate_forecasts(
        self, request: QuantileRequest, future: Frame, history: Frame, execution: Execution
    ) -> Iterator[pl.DataFrame]:
        if history is None:
            return iter([self._forecast_rows(request, future)])
        if self.cohort is None:
            warn("This fit holds no rows of its series, so history is not compared by age.")
        keys, outputs = NewSeriesForecaster(
            self.forecaster, self.recipe, self.encoder, self.model, self.cohort
        ).compute_forecasts(
            scan_parquet_source(history), scan_parquet_source(future), request.probabilities
        )
        return iter([_build_table(keys, outputs, request)])


def _build_table(keys: pl.DataFrame, outputs: Floats, request: QuantileRequest) -> pl.DataFrame:
    """Return `keys` with the columns of the (..., mean + probability) `outputs`."""
    outputs = outputs.reshape(-1, outputs.shape[-1])
    columns = build_output_frame(outputs[:, 0], request.build_columns(outputs[:, 1:]))
    return concat_columns(keys, columns) if keys.width else columns
