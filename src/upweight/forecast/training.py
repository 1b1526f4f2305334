"""Pass rows to a forecast model, first weighting its pretrained expert on a few past origins."""

from dataclasses import replace

import numpy as np

from upweight.base.arrays import Floats
from upweight.forecast.model import ForecastModel, StepCalendar
from upweight.forecast.panel import PanelRows
from upweight.forecast.prediction import add_pretrained_outputs, compute_forecasts
from upweight.forecast.pretrained import PRIOR_WEIGHT
from upweight.forecast.residual_model import TrainingSample
from upweight.forecast.walk_forward import process_rows

_ORIGIN_COUNT = 3
_MAX_SERIES_COUNT = 50  # at each origin
_PRIOR_PATH_COUNT = 20  # the evidence, in series times origins, that the prior weight is worth
_PROBABILITIES = (0.1, 0.3, 0.5, 0.7, 0.9)
_WEIGHTS = np.linspace(0, 1, 21)


def train_model(
    model: ForecastModel, rows: PanelRows, calendar: StepCalendar, sample: TrainingSample
) -> None:
    """Call `process_rows`. A model's first rows also set its pretrained expert's weight."""
    if (expert := model.pretrained) and not model.row_count:
        end_step, losses = int(rows.steps[-1]) + 1, [np.zeros((0, len(_WEIGHTS)))]
        for start in range(end_step - _ORIGIN_COUNT * model.horizon, end_step, model.horizon):
            first, stop = np.searchsorted(rows.steps, [start, start + model.horizon])
            if 2 * start >= end_step and 0 < first < stop:
                process_rows(model, rows[:first], calendar, sample)
                losses.append(_compute_losses(model, rows[first:stop], start - 1, calendar))
                rows = rows[first:]
        paths = np.concatenate(losses)
        evidence = len(paths) / (len(paths) + _PRIOR_PATH_COUNT)
        best = _WEIGHTS[paths.sum(axis=0).argmin()]
        expert.weight = float(PRIOR_WEIGHT + evidence * (best - PRIOR_WEIGHT))
    process_rows(model, rows, calendar, sample)


def _compute_losses(
    model: ForecastModel, rows: PanelRows, origin: int, calendar: StepCalendar
) -> Floats:
    """Return the (series, weight) quantile losses on `rows`, relative to each series' mean."""
    assert model.pretrained
    series = np.unique(rows.series[model.last_steps[rows.series] >= 0]).astype(np.int64)
    series = series[:: len(series) // (_MAX_SERIES_COUNT + 1) + 1]
    rows = rows[np.isin(rows.series, series)]
    cells = np.searchsorted(series, rows.series), rows.steps - origin - 1
    x = np.zeros((len(series), model.horizon, rows.x.shape[1]))
    x[cells] = rows.x
    linear = compute_forecasts(
        replace(model, pretrained=None), series, origin, calendar, x, _PROBABILITIES
    )
    blended = linear.copy()
    pretrained_only = replace(model, pretrained=replace(model.pretrained, weight=1.0))
    add_pretrained_outputs(pretrained_only, series, origin, x, _PROBABILITIES, blended)
    linear, blended = linear[cells][:, 1:], blended[cells][:, 1:]
    errors = rows.y[:, None] - linear - _WEIGHTS[:, None, None] * (blended - linear)
    losses = np.zeros((len(series), len(_WEIGHTS)))
    np.add.at(losses, cells[0], (errors * (np.array(_PROBABILITIES) - (errors < 0))).sum(axis=2).T)
    losses = losses[np.ptp(losses, axis=1) > 0]
    return np.asarray(losses / losses.mean(axis=1, keepdims=True))
