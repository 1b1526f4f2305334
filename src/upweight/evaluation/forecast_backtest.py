"""Walk-forward tests of forecasters: one pass over the rows, which forecasts at each origin.

`uw.backtest` scores forecasts beside the last value and last season's value. Its main score is
[MASE][upweight.evaluation.scoring.metrics]: the absolute error in units of each series' seasonal
change, rescaled so that no single series decides a panel's score. `quantiles=[0.95]` also scores
that quantile's coverage, per row. Totals over the horizon are not scored.

An origin is a timestamp at which a forecast starts. Origins are `horizon` steps apart, from `start`
(by default the middle timestamp). `every` changes that spacing, to a duration or, on dates, a
number of steps. Overlapping forecasts are all scored. Rows in no forecast are left out and counted.

With `model="linear"`, a backtest equals `fit` and `predict` at each origin, except that the time
between rows is inferred, and `steps` are fitted, only once, from the rows before `start`.
With `aggregate`, it treats every step before an origin as complete.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import Arg, DataError, LimitError, format_count, warn
from upweight.base.progress import track_progress
from upweight.data.durations import Duration
from upweight.data.encoder import FeatureEncoder
from upweight.data.frames import Frame, FrameFormat, to_polars
from upweight.data.outputs import QuantileRequest
from upweight.data.roles import GroupIndex
from upweight.data.time_validation import check_packed_dates, find_early_times, warn_of_stray_times
from upweight.evaluation.peer_workflows import PeerWorkflows
from upweight.evaluation.result import Result
from upweight.evaluation.walk_forward.candidates import check_comparable
from upweight.evaluation.walk_forward.origins import Origins
from upweight.evaluation.walk_forward.records import LabelHistory, ModelRun, PredictedRows
from upweight.forecast.features import (
    encode_features,
    find_leak_columns,
    plan_recipe,
    select_flexible_columns,
)
from upweight.forecast.frequency import Frequency
from upweight.forecast.frequency_inference import assign_phases, infer_frequency
from upweight.forecast.model import ForecastModel, StepCalendar
from upweight.forecast.panel import Panel, PanelRows, check_has_labels, load_table, to_index
from upweight.forecast.prediction import compute_forecasts
from upweight.forecast.preparation import create_panel, regularize_panel
from upweight.forecast.residual_model import TrainingSample
from upweight.forecast.seasonality import round_down_step, select_seasons
from upweight.forecast.spec import ForecasterSpec
from upweight.forecast.summary import collect_model_notes, format_seasons
from upweight.forecast.training import train_model


class _ModelInputs(NamedTuple):
    """One forecaster's encoded rows."""

    rows: PanelRows
    query_x: Floats | None  # each query's features as known at its origin; None if there are none
    imputed_counts: dict[str, int]
    leak_columns: tuple[str, ...]
    flexible_columns: tuple[int, ...] | None


@dataclass(frozen=True)
class _Schedule:
    """The origins and queries that every forecaster in one backtest shares."""

    frequency: Frequency
    series_count: int
    labelled_steps: Ints
    first_row: int  # the first row at or after `start`
    queries: slice | Ints  # the rows to forecast, origin after origin
    query_series: Ints
    query_leads: Ints  # 0 at the origin
    offsets: Ints  # each origin's first query, then the query count
    origins: Ints  # the first step whose labels each origin does not know
    skipped_count: int  # rows from `first_row` on that no origin reaches

    @classmethod
    def from_panel(
        cls, panel: Panel, frequency: Frequency, horizon: int, start: Any, every: Duration | None
    ) -> Self:
        time_axis = panel.time_axis
        stride = horizon if every is None else _parse_stride(every, time_axis.is_numeric)
        origins = _find_origins(panel, start, None if stride else every)
        first_row = origins.first_row
        steps = panel.to_steps(frequency, slice(first_row, None))
        step_ticks = frequency.to_ticks(np.arange(steps[-1] + 1))
        step_ticks += 0.05 * frequency.step_length * time_axis.is_numeric  # allows for rounding
        ranks = frequency.to_ranks(steps)
        if stride:
            first_step = steps[0]
            if start is not None:
                start_tick = time_axis.parse_tick(start, "start")
                first_step = min(first_step, np.searchsorted(step_ticks, start_tick))
            first_rank = frequency.to_ranks(first_step)
            row_origins = frequency.from_ranks(ranks - (ranks - first_rank) % stride)
            np.minimum(row_origins, steps, out=row_origins)  # for a row on a closed step
        else:
            # A row that a holiday has delayed is later than its own step's time.
            first_steps = steps[origins.offsets[:-1]]
            origin_steps = np.minimum(np.searchsorted(step_ticks, origins.ticks), first_steps)
            row_origins = origins.broadcast_to_rows(origin_steps)
        labelled_steps = panel.to_steps(frequency, panel.labelled)
        is_query = ranks - frequency.to_ranks(row_origins) < horizon
        is_query &= row_origins > labelled_steps[0]
        if not is_query.any():
            raise DataError(
                f"No row is within {format_count(horizon, 'step')} of an origin.",
                hint=t"Pass a {Arg('start')} with rows before and soon after it, or a shorter "
                t"{Arg('every')}.",
            )
        index = to_index(is_query)
        offsets = find_run_offsets(row_origins := row_origins[index])
        origin_steps = row_origins[offsets[:-1]]
        starts = np.searchsorted(steps, origin_steps.astype(steps.dtype))
        end_ranks = frequency.to_ranks(origin_steps) + horizon
        counts = np.searchsorted(ranks, end_ranks.astype(ranks.dtype)) - starts
        if counts.sum() > offsets[-1]:  # the origins overlap
            _check_query_count(int(counts.sum()))
            offsets, row_origins = np.append(0, counts.cumsum()), origin_steps.repeat(counts)
            index = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
        queries = slice(first_row, None) if isinstance(index, slice) else first_row + index
        return cls(
            frequency,
            len(panel.groups),
            labelled_steps,
            first_row,
            queries,
            panel.series[queries],
            (steps[index] - row_origins).astype(np.int32),
            offsets,
            origin_steps,
            int(np.count_nonzero(~is_query)),
        )

    @cached_property
    def known_counts(self) -> Ints:
        """The number of labelled rows that each origin knows."""
        return np.searchsorted(self.labelled_steps, self.origins.astype(np.int32))

    @cached_property
    def time_order(self) -> slice | Ints:
        """An index that sorts the queries by row, and then by origin."""
        if isinstance(self.queries, slice) or (np.diff(self.queries) > 0).all():
            return slice(None)
        return np.argsort(self.queries, kind="stable")

    def compute_step_numbers(self) -> Ints:
        """Return each query's number in its origin's horizon, from 1."""
        origins, to_ranks = self.broadcast_to_queries(self.origins), self.frequency.to_ranks
        return (to_ranks(origins + self.query_leads) - to_ranks(origins) + 1).astype(np.int32)

    def broadcast_to_queries(self, values: Any) -> Any:
        """Repeat each origin's value for its queries."""
        return values.repeat(np.diff(self.offsets))


def backtest_forecaster(
    forecasters: Mapping[str, ForecasterSpec],
    data: Frame,
    start: Any,
    every: Duration | None,
    request: QuantileRequest,
    peers: PeerWorkflows,
) -> Result:
    """Forecast the rows within the horizon of each origin.

    Parameters
    ----------
    forecasters : by name. They must share their columns' roles, `step` and `aggregate`.
    data, start, every : as in `backtest`.
    request : the intervals and quantiles to compute.
    peers : any workflows to compare on the same rows.

    Returns
    -------
    Result

    Raises
    ------
    DataError
        If the times have no regular step, or no row can be forecast.
    """
    specs = list(forecasters.values())
    check_comparable("forecasters", [spec.roles for spec in specs], "group")
    check_comparable("forecasters", specs, "step")
    check_comparable("forecasters", specs, "aggregate")
    peers.check_comparable(specs)
    panel, frequency, notes = _prepare_panel(specs[0], data, start)
    horizon = min(spec.horizon for spec in specs)
    schedule = _Schedule.from_panel(panel, frequency, horizon, start, every)
    inputs = [_encode_inputs(panel, schedule)]
    for spec in specs[1:]:
        inputs.append(_encode_inputs(_prepare_panel(spec, data, start, frequency)[0], schedule))
    peer_runs = _run_peers(peers, panel, schedule, data) if peers.workflows else []
    frame, times, y, series = panel.table.input_frame, panel.times, panel.y, panel.series
    time_axis = panel.time_axis
    labelled, queries, input_indices = panel.labelled, schedule.queries, panel.table.input_indices
    input_indices = (np.arange(len(y)) if input_indices is None else input_indices)[queries].copy()
    frame_format = FrameFormat.from_frame(data)
    if specs[0].aggregate:  # the predicted rows are not the user's rows
        frame_format, data = FrameFormat(frame_format.is_pandas), frame
    del panel  # frees memory for a large panel's state
    outcomes = [
        _run_forecaster(str(name), spec, model_inputs, schedule, request)
        for (name, spec), model_inputs in zip(forecasters.items(), inputs, strict=True)
    ]

    ticks, series = time_axis.to_ticks(times), series.astype(np.int64)
    labels = LabelHistory(ticks[labelled], series[labelled], y[labelled])
    origins = time_axis.to_times(frequency.to_ticks(schedule.origins), times.dtype)
    origins = origins.gather(
        schedule.broadcast_to_queries(np.arange(len(origins), dtype=np.uint32))
    )
    leads = ticks[queries] - schedule.broadcast_to_queries(labels.ticks[schedule.known_counts - 1])
    if frequency.months:  # so that February does not get a lead of its own
        leads = np.rint(leads / frequency.step_length) * frequency.step_length
    extra_columns = pl.DataFrame({"origin": origins, "step": schedule.compute_step_numbers()})
    order = schedule.time_order
    queries = queries if isinstance(queries, slice) else queries[order]
    predicted = PredictedRows(
        frame[input_indices[order]],
        input_indices[order],
        ticks[queries],
        series[queries],
        y[queries],
        None,
        schedule.broadcast_to_queries(schedule.known_counts)[order],
        leads[order],
        extra_columns[order],
    )
    if skipped_count := schedule.skipped_count:
        notes.append(f"Not forecast: {format_count(skipped_count, 'row')} beyond the horizon.")
    return Result(
        specs[0].roles,
        time_axis,
        frame_format,
        labels,
        predicted,
        [_reorder_run(run, order) for run in [*(run for run, _ in outcomes), *peer_runs]],
        season=next((seasons[0] for _, seasons in outcomes if seasons), None),
        levels=request.levels,
        kind="forecast",
        notes=notes,
        data=data,
    )


def _check_query_count(count: int) -> None:
    if count > limits.MAX_BACKTEST_FORECASTS:
        raise LimitError(
            f"The origins overlap, and would make {count:,} forecasts. The limit is "
            f"{limits.MAX_BACKTEST_FORECASTS:,}.",
            hint=t"Pass a longer {Arg('every')} or a later {Arg('start')}.",
        )


def _reorder_run(run: ModelRun, order: slice | Ints) -> ModelRun:
    bounds = {name: values[order] for name, values in run.bounds.items()}
    return replace(run, prediction=run.prediction[order], bounds=bounds)


def _run_peers(
    peers: PeerWorkflows, panel: Panel, schedule: _Schedule, data: Frame
) -> list[ModelRun]:
    """Return the workflows' runs. An origin is no later than its rows' unrounded times."""
    indices, time = panel.table.input_indices, panel.spec.time
    rows = (np.arange(len(panel.y)) if indices is None else indices)[schedule.queries]
    ticks = panel.time_axis.to_ticks(to_polars(data, [time])[time])[rows]
    origin_ticks = np.minimum(
        schedule.frequency.to_ticks(schedule.origins),
        np.minimum.reduceat(ticks, schedule.offsets[:-1]),
    )
    origins = schedule.broadcast_to_queries(np.arange(len(origin_ticks)))
    return peers.compute_runs(origin_ticks, origins, rows)


def _prepare_panel(
    spec: ForecasterSpec, data: Frame, start: Any, frequency: Frequency | None = None
) -> tuple[Panel, Frequency, list[str]]:
    """Return the regular panel, its frequency (inferred before `start`), and notes."""
    table = load_table(spec, data)
    panel, aggregation = create_panel(
        table, spec, GroupIndex.from_frame(table.frame, spec.roles.group)
    )
    if frequency is None:
        check_packed_dates(table.time_axis, table.ticks, is_continued=True)
        warn_of_stray_times(table.time_axis, table.ticks)
        if spec.aggregate == "sum" and (cause := find_early_times(table.time_axis, table.ticks)):
            warn(t"{cause} If that time is mistyped, correct it.")
        known_y = panel.y[: _find_origins(panel, start, None).first_row]
        check_has_labels(known_y, spec.target, " before start")
        known_rows = np.flatnonzero(~np.isnan(known_y))
        is_new = np.bincount(panel.series[known_rows], minlength=len(panel.groups)) == 0
        frequency = infer_frequency(panel, known_rows)
        frequency = assign_phases(frequency, panel.table.ticks, panel.series, is_new)
    panel, aggregation = regularize_panel(panel, frequency, aggregation)
    return panel, frequency, aggregation.notes if aggregation else []


def _find_origins(panel: Panel, start: Any, every: Duration | None) -> Origins:
    return Origins.from_times(panel.times, panel.table.ticks, panel.time_axis, start, every, None)


def _parse_stride(every: Duration, is_numeric: bool) -> int | None:
    """Return `every` as a step count. Only on dates does an integer count steps."""
    return int(every) if isinstance(every, Integral) and int(every) > 0 and not is_numeric else None


def _encode_inputs(panel: Panel, schedule: _Schedule) -> _ModelInputs:
    frame, ticks, queries = panel.table.frame, panel.table.ticks, schedule.queries
    recipe = plan_recipe(panel, schedule.first_row)
    features = query_features = recipe.transform(frame).frame
    if recipe.stages:
        # Reading a label that a row's earliest origin lacks is an error, so its origins agree.
        origins = schedule.broadcast_to_queries(schedule.frequency.to_ticks(schedule.origins))
        row_origins = ticks.copy()
        np.minimum.at(row_origins, np.arange(len(ticks))[queries], origins)
        query_features = recipe.transform(frame, row_origins, horizon=True).frame
    encoder = FeatureEncoder.from_frame(features, recipe.features, (), recipe.opponents)
    encoded = encode_features(
        encoder,
        features[panel.labelled],
        ticks[panel.labelled],
        query_features[queries],
        schedule.broadcast_to_queries(schedule.known_counts),
    )
    return _ModelInputs(
        panel.build_rows(schedule.labelled_steps, encoded.x),
        encoded.query_x if recipe.features else None,
        dict(+encoded.imputed_counts),
        find_leak_columns(frame, recipe),
        select_flexible_columns(recipe, encoder),
    )


def _run_forecaster(
    name: str,
    spec: ForecasterSpec,
    inputs: _ModelInputs,
    schedule: _Schedule,
    request: QuantileRequest,
) -> tuple[ModelRun, tuple[int, ...]]:
    """Return one forecaster's run, and the seasons in use at its last origin."""
    rows, frequency, query_count = inputs.rows, schedule.frequency, len(schedule.query_leads)
    x = np.empty((query_count, 0)) if inputs.query_x is None else inputs.query_x
    outputs: dict[str, Floats] = {}
    seasons_by_step: dict[int, tuple[int, ...]] = {}
    # The detected seasons can change between origins, so the models of the last two are cached.
    models: dict[tuple[int, ...], tuple[ForecastModel, StepCalendar, TrainingSample]] = {}
    known_counts = schedule.known_counts
    with track_progress("Backtest", int(known_counts[-1])) as add_progress:
        for k, (origin, known_count) in enumerate(zip(schedule.origins, known_counts, strict=True)):
            end_step = int(rows.steps[known_count - 1]) + 1
            if (key := round_down_step(end_step)) not in seasons_by_step:
                seasons_by_step[key] = select_seasons(spec.season, frequency, rows, end_step)
            if (seasons := seasons_by_step[key]) not in models:
                model = ForecastModel.create_empty(
                    frequency, spec, seasons, inputs.flexible_columns
                )
                model.error_paths = None  # only totals need them
                model.resize(schedule.series_count, rows.x.shape[1])
                calendar = model.compute_calendar(int(schedule.origins[-1]))
                models = dict(list(models.items())[-1:])
                models[seasons] = model, calendar, TrainingSample()
            model, calendar, sample = models[seasons]
            train_model(model, rows[model.row_count : known_count], calendar, sample)
            add_progress(int(known_count - (known_counts[k - 1] if k else 0)))
            queries = np.arange(schedule.offsets[k], schedule.offsets[k + 1])
            steps = origin + schedule.query_leads[queries].astype(np.int64)
            # If the steps before the origin have no label, a fit's horizon ends early. The
            # remaining queries are forecast from the origin itself.
            is_covered = steps - end_step < model.horizon
            for mask, first_step in (is_covered, end_step), (~is_covered, int(origin)):
                if len(part := queries[mask]):
                    series, leads = schedule.query_series[part], steps[mask] - first_step
                    columns = _forecast_queries(
                        model, calendar, first_step, series, leads, x[part], request
                    )
                    for column, values in columns.items():
                        if column not in outputs:
                            outputs[column] = np.empty(query_count)
                        outputs[column][part] = values
    description = (
        f"{spec.model_name} forecaster; steps of {frequency}; "
        f"season: {format_seasons(model, spec.season)}"
    )
    prediction, notes = outputs.pop("prediction"), collect_model_notes(model, inputs.imputed_counts)
    leak = inputs.leak_columns
    return ModelRun(name, prediction, None, outputs, description, notes=notes, leak=leak), seasons


def _forecast_queries(
    model: ForecastModel,
    calendar: StepCalendar,
    first_step: int,
    series: Ints,
    leads: Ints,
    x: Floats,
    request: QuantileRequest,
) -> dict[str, Floats]:
    """Return the prediction and bounds of the queries at steps `first_step + leads`."""
    distinct_series, cases = np.unique(series, return_inverse=True)
    features = np.zeros((len(distinct_series), model.horizon, x.shape[1]))
    features[cases, leads] = x
    outputs = compute_forecasts(
        model, distinct_series, first_step - 1, calendar, features, request.probabilities
    )[cases, leads]
    return {"prediction": outputs[:, 0]} | request.build_columns(outputs[:, 1:])
