"""Forecasts from a model's current state, which they do not change."""

from dataclasses import replace
from typing import Any

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.parallel import map_parallel
from upweight.forecast.cases import list_all_cases
from upweight.forecast.combiner import compute_deviation_limits, compute_deviations
from upweight.forecast.distribution import (
    ErrorDistribution,
    compute_symmetric_outputs,
)
from upweight.forecast.error_scales import PointForecasts
from upweight.forecast.global_model import RAW, TRANSFORMS
from upweight.forecast.model import ForecastModel, StepCalendar
from upweight.forecast.residual_model import ResidualInputs
from upweight.forecast.zero_screen import match_flags

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 4_000, 24_000  # cases


def compute_forecasts(
    model: ForecastModel,
    series: Ints,
    origin: int,
    calendar: StepCalendar,
    x: Floats,
    probabilities: tuple[float, ...] = (),
) -> Floats:
    """Forecast the `model.horizon` steps after `origin`.

    Parameters
    ----------
    model : the trained model.
    series : the series to forecast. None has a label after `origin`.
    origin : the last step before the forecast.
    calendar : from `model.compute_calendar`.
    x : the (series, lead, feature) values of the user's features.
    probabilities : those of the quantiles to compute, ascending.

    Returns
    -------
    A (series, lead, 1 + probability) array: the mean, then the quantiles.
    """
    outputs = np.empty((len(series), model.horizon, 1 + len(probabilities)))
    if model.error_distribution:  # coefficients are otherwise those of the last block
        effects = [each.solve_latest() for each in model.effects]
        model = replace(model, global_model=model.global_model.solve_latest(), effects=effects)

    def fill_chunk(chunk: slice) -> None:
        indices, out = series[chunk].astype(np.int64), outputs[chunk]
        features = x[chunk].swapaxes(0, 1).copy()
        points, effects = _forecast_points(model, indices, origin, calendar, features)
        if isinstance(model.distribution, ErrorDistribution):
            values = model.distribution.compute_outputs(indices, origin, points, probabilities)
        else:
            values = compute_symmetric_outputs(model.distribution, points, probabilities)
        out[:] = values.reshape(out.shape)
        if demand := model.intermittent_demand:
            demand.replace_outputs(indices, origin, effects, probabilities, out.swapaxes(0, 1))
        np.maximum(out, np.where(points.is_nonnegative, 0, -np.inf)[:, None, None], out=out)

    case_count = len(series) * model.horizon
    count = max(-(-case_count // _MAX_CHUNK_SIZE), 1 + (case_count > 2 * _MIN_CHUNK_SIZE))
    size = max(-(-len(series) // count), 1)
    chunks = [slice(start, start + size) for start in range(0, len(series), size)]
    map_parallel(fill_chunk, chunks, not model.residual_model)  # an estimator may not be reentrant
    add_pretrained_outputs(model, series, origin, x, probabilities, outputs)
    return outputs


def forecast_from_origins(
    model: ForecastModel, series: Ints, origins: Ints, x: Floats, probabilities: tuple[float, ...]
) -> Floats:
    """Return `compute_forecasts` for series that each have their own entry in `origins`."""
    calendar = model.compute_calendar(model.end_step)
    outputs = np.empty((len(series), model.horizon, 1 + len(probabilities)))
    for origin in np.unique(origins).tolist():
        rows = origins == origin
        outputs[rows] = compute_forecasts(
            model, series[rows], origin, calendar, x[rows], probabilities
        )
    return outputs


def add_pretrained_outputs(
    model: ForecastModel,
    series: Ints,
    origin: int,
    x: Floats,
    probabilities: tuple[float, ...],
    out: Floats,
) -> None:
    """Blend any pretrained expert into the (series, lead, value) `out`, then apply closures."""
    if expert := model.pretrained:
        outputs = expert.compute_outputs(series, origin, x, probabilities)
        expert.blend_outputs(out, outputs, model.is_nonnegative(series))
    apply_closures(model, x, out)


def apply_closures(model: ForecastModel, x: Floats, out: Floats) -> None:
    """Zero the (series, lead, value) `out` where a feature in `x` closes the series."""
    out[match_flags(model.zero_screen.find_flags(), x)] = 0.0


def _forecast_points(
    model: ForecastModel, series: Ints, origin: int, calendar: StepCalendar, x: Floats
) -> tuple[PointForecasts, Floats]:
    """Return typical values for (lead, series, feature) `x`, and raw (lead, series) effects."""
    cases, is_nonnegative = list_all_cases(len(series), model.horizon), model.is_nonnegative(series)
    effects = np.zeros((len(TRANSFORMS), model.horizon, len(series)))
    for k, exogenous in enumerate(model.effects):
        effects[k] = exogenous.compute_effects(series, origin, x)
    for k, events in enumerate(model.annual_events):
        effects[k] += events.compute_effects(series, calendar.dates[origin + 1 :][: model.horizon])
    designs = {}
    for k in TRANSFORMS[: 1 + int(is_nonnegative.any())]:
        design = designs[k] = np.empty((len(cases.rows), model.column_count))
        shifts = model.effects[k].compute_index_shifts(series) if model.effects else None
        model.smoothing_experts[k].write_features(
            series, origin, calendar.previous_steps, cases, design, shifts
        )
        if model.has_effects:
            model.add_effects(design, effects[k].T.ravel())
    # A step later than every snapshot selects the newest.
    steps: Any = np.full(len(series), 1 << 30, dtype=np.int32)
    offsets, design = np.where(is_nonnegative, model.log_offsets[series], np.nan), designs[RAW]
    forecasts = model.global_model.process_designs(designs, cases, steps, None, offsets)
    deviations = np.empty((0, len(forecasts)))
    if model.combiner:
        experts = [
            expert.compute_forecasts(series, origin, x, effects[RAW]).T.ravel()
            for expert in model.series_experts
        ]
        deviations = compute_deviations(np.array(experts), forecasts, design, cases.leads)
        forecasts += model.combiner.combine_deviations(series, cases, deviations)
    if model.past_model:
        forecasts += model.past_model.compute_corrections(series, origin, design)
    if model.residual_model:
        positions = (origin + 1 + cases.leads) % model.smoothing_experts[RAW].period
        flat_cases = cases._replace(rows=np.arange(len(forecasts)))
        flat_x = x.swapaxes(0, 1).reshape(len(forecasts), x.shape[2])
        model.residual_model.adjust_forecasts(
            ResidualInputs(design, flat_cases, forecasts, deviations, positions, flat_x)
        )
    by_lead = forecasts.reshape(len(series), -1).T
    if model.cycle_regression:
        limits = compute_deviation_limits(design, cases.leads).reshape(len(series), -1).T
        model.cycle_regression.adjust_forecasts(series, origin, x, effects[RAW], limits, by_lead)
    if model.mean_gate:
        model.mean_gate.adjust_forecasts(series, effects[RAW], by_lead)
    np.maximum(by_lead, np.where(is_nonnegative, 0, -np.inf), out=by_lead)
    return PointForecasts(cases, design, forecasts, is_nonnegative), effects[RAW]
