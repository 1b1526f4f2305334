"""The comparison of two candidates on the same rows."""

import math
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats
from upweight.evaluation.scoring.diebold_mariano import SIGNIFICANCE_LEVEL, compare_loss_series
from upweight.evaluation.scoring.metric_accumulator import MetricAccumulator
from upweight.evaluation.scoring.metrics import METRICS


@dataclass(frozen=True)
class Comparison:
    """`gain` is 1 - score(model) / score(against). The rest is a Diebold-Mariano test."""

    model: str
    against: str
    gain: float
    statistic: float
    p_value: float
    more_than_noise: bool


def compare_candidates(metrics: MetricAccumulator, model: str, against: str) -> Comparison:
    """Compare two candidates, over the time blocks in which both have predictions."""
    losses = (metrics.candidates[name].block_losses for name in (model, against))
    return compare_losses(metrics, model, against, *losses)


def compare_losses(
    metrics: MetricAccumulator, model: str, against: str, *block_losses: Floats
) -> Comparison:
    """Compare the `block_losses` of `model` with those of `against`."""
    losses = np.array(block_losses)
    model_losses, other_losses = losses[:, ~np.isnan(losses).any(axis=0)]
    gain = compute_gain(metrics, float(model_losses.sum()), float(other_losses.sum()))
    other_losses = other_losses if gain else model_losses
    statistic, p_value = compare_loss_series(model_losses, other_losses, metrics.overlap)
    gain = gain if len(model_losses) else math.nan
    return Comparison(
        str(model), str(against), gain, statistic, p_value, p_value < SIGNIFICANCE_LEVEL
    )


def compute_gain(metrics: MetricAccumulator, model_loss: float, other_loss: float) -> float:
    """Return the relative reduction in the score, given two total losses."""
    metric, (weights, totals, scatter) = METRICS[metrics.metric], metrics.target_sums
    sum_of_squares = np.sum(scatter + totals**2 / np.maximum(weights, 1))
    # Two exact models differ by floating-point error alone.
    min_loss = 1e-24 * float(weights.sum() if metric.is_scaled else sum_of_squares)
    model_loss, other_loss = max(model_loss, min_loss), max(other_loss, min_loss)
    if math.isclose(model_loss, other_loss, rel_tol=1e-9):
        return 0.0
    return 1 - math.pow(model_loss / other_loss, metric.exponent) if other_loss else -math.inf


def compute_total_loss(metrics: MetricAccumulator, candidate: str) -> float:
    return float(metrics.candidates[candidate].block_losses.sum())
