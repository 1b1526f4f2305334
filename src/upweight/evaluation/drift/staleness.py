"""The walk-forward error of a fit against its age."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import stdtr

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import ParameterError
from upweight.data.outputs import NO_QUANTILES
from upweight.evaluation.backtest import create_runner, read_single_chunk
from upweight.evaluation.walk_forward.base import BacktestChunk
from upweight.evaluation.walk_forward.records import get_actual_values
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.evaluation.walk_forward.schedules import predict_schedules
from upweight.pipeline.dataset import SortedTable
from upweight.steps.recipe import RecipeOutput
from upweight.workflow.workflow import Workflow

MAX_RMSE_INCREASE = 0.02
_MIN_ORIGIN_COUNT = 3
_SIGNIFICANCE = 0.05
_MIN_SCORED_ROW_COUNT = 50  # with fewer, the sampling error exceeds `MAX_RMSE_INCREASE`


class Staleness(NamedTuple):
    ages: Floats  # in ticks since the fit's origin
    row_counts: Floats
    rmse_increases: Floats  # over a fit that is updated at every timestamp, on the same rows
    is_significant: bool  # whether any increase is more than noise
    is_limited_by_lag: bool  # whether a longer refit interval exceeds a lag of the target

    def find_refit_interval(self) -> float:
        """Return the age that costs `MAX_RMSE_INCREASE` on a monotone fit, or infinity."""
        costs = isotonic_regression(self.rmse_increases, weights=self.row_counts).x
        ages, costs = np.append(0, self.ages), np.append(0, costs)  # a fresh fit has no cost
        if not (self.is_significant and (costs > MAX_RMSE_INCREASE).any()):
            return np.inf
        first = int(np.argmax(costs > MAX_RMSE_INCREASE))
        segment = slice(first - 1, first + 1)
        return float(np.interp(MAX_RMSE_INCREASE, costs[segment], ages[segment]))


def measure_staleness(
    workflow: Workflow, table: SortedTable, sampling_interval: float
) -> Staleness:
    """Backtest the linear model at refit intervals of 4, 16, 64... timestamps.

    Each backtest measures two ranges of ages: the second quarter and the second half of its
    interval.
    """
    workflow, time_axis = replace(workflow, model="linear"), table.time_axis
    chunks, intervals = [read_single_chunk(workflow, table.frame, None, None)], list[float]()
    first_row, interval, is_limited_by_lag = (
        chunks[0].origins.first_row,
        4 * sampling_interval,
        False,
    )
    actual = get_actual_values(chunks[0].table, chunks[0].target)[first_row:]
    ticks = table.ticks[first_row:] - table.ticks[first_row]
    is_scored = ~np.isnan(actual) & _build_features(chunks[0]).has_history[first_row:]
    while is_scored.sum() >= _MIN_SCORED_ROW_COUNT and interval * _MIN_ORIGIN_COUNT <= ticks[-1]:
        every = time_axis.to_durations(np.array([interval]), "every").item()
        chunk = read_single_chunk(workflow, table.frame, None, every)
        if is_limited_by_lag := _exceeds_target_lag(workflow, chunk):
            break
        chunks.append(chunk)
        intervals.append(interval)
        interval *= 4
    selections = [np.arange(len(ticks)), *(np.flatnonzero(ticks % i >= i / 4) for i in intervals)]
    predictions = _predict_rows(workflow, chunks, selections)
    labels = (actual[selection] for selection in selections)
    fresh_losses, *all_losses = map(_compute_losses, predictions, labels, strict=True)
    rows = []
    for interval, selection, losses in zip(intervals, selections[1:], all_losses, strict=True):
        (origins, ages), references = np.divmod(ticks[selection], interval), fresh_losses[selection]
        for lower in interval / 4, interval / 2:
            mask = (ages >= lower) & (ages < 2 * lower) & ~np.isnan(losses + references)
            loss, reference = losses[mask].sum(), references[mask].sum()
            if mask.any() and (reference or not loss):
                increase = np.sqrt(loss / reference) - 1 if reference else 0.0
                p_value = _test_excess((losses - references)[mask], origins[mask].astype(np.int64))
                rows.append((ages[mask].mean(), mask.sum(), increase, p_value))
    ages, row_counts, increases, p_values = np.array(rows, dtype=np.float64).reshape(-1, 4).T
    is_significant = bool((p_values * len(rows) < _SIGNIFICANCE).any())
    return Staleness(ages, row_counts, increases, is_significant, is_limited_by_lag)


def _build_features(chunk: BacktestChunk) -> RecipeOutput:
    if chunk.recipe.requires_learning:
        return replace(chunk, recipe=chunk.recipe.learn_all(chunk.table.frame)).queries
    return chunk.queries


def _exceeds_target_lag(workflow: Workflow, chunk: BacktestChunk) -> bool:
    """Return whether a step needs a label that is unknown at its row's origin."""
    try:
        _build_features(chunk)
    except ParameterError as error:
        if error.column != workflow.target:
            raise
        return True
    return False


def _predict_rows(
    workflow: Workflow, chunks: list[BacktestChunk], selections: list[Ints]
) -> list[Floats]:
    """Return the predictions of each chunk's backtest, for its selected rows."""
    runner = create_runner(workflow, chunks[0], NO_QUANTILES)
    if isinstance(runner, WalkForwardRunner) and not workflow.label_time:
        predictions = predict_schedules(runner, chunks, selections)
    else:
        runners = [runner, *(create_runner(workflow, each, NO_QUANTILES) for each in chunks[1:])]
        predictions = [
            each.process_chunk(chunk).predictions.prediction[rows]
            for each, chunk, rows in zip(runners, chunks, selections, strict=True)
        ]
    runner.finish_run(chunks[0])  # it warns of a leak
    return predictions


def _compute_losses(prediction: Floats, actual: Floats) -> Floats:
    """Return squared errors, or Brier scores for classes, with NaN for an unlabelled row."""
    if prediction.ndim == 1:
        return np.asarray((prediction - actual) ** 2)
    errors = prediction - (actual[:, None] == np.arange(prediction.shape[1]))
    return np.where(np.isnan(actual), np.nan, (errors**2).sum(axis=1))


def _test_excess(differences: Floats, origins: Ints) -> float:
    """Return the one-sided p-value of a positive mean, with errors clustered by origin."""
    sums = np.bincount(origins, differences)[np.unique(origins)]
    # Signed roots keep one very stale origin from inflating the standard error.
    sums = np.sign(sums) * np.sqrt(np.abs(sums))
    if len(sums) < 2 or not np.ptp(sums):
        return float(sums.mean() <= 0)
    return float(stdtr(len(sums) - 1, -sums.mean() / sums.std(ddof=1) * np.sqrt(len(sums))))
