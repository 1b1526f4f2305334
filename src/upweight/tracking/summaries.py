"""Tables and text that the tracking results share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import (
    Message,
    ParameterError,
)
from upweight.data.durations import MICROSECONDS
from upweight.data.formatting import format_percent, format_quantity, format_table, wrap_text
from upweight.data.frames import make_unique_name
from upweight.tracking.estimator import CovarianceBatch, CovarianceEstimator
from upweight.tracking.returns import ReturnsTable

_MAX_SCORING_OPERATIONS = 5e9  # timestamps * assets^3; beyond it, scoring is strided
_MIN_YEARS = 0.1
_MAX_FRACTION = 0.5  # larger returns are in percent or in a currency
_MIN_PIVOT = 1e-12


def format_summary(paragraphs: Sequence[str], table: pl.DataFrame, notes: Sequence[str]) -> str:
    """Format paragraphs, a table and notes for a terminal."""
    sections: list[Sequence[str]] = [
        [wrap_text(text, indent="") for text in paragraphs if text],
        format_table(table) if table.height else [],
        [wrap_text(note, "Note: ") for note in notes],
    ]
    return Message("\n\n").join(Message("\n").join(lines) for lines in sections if lines)


class YearlyScale(NamedTuple):
    """Converts the volatility of a row to that of a year."""

    factor: float  # sqrt(rows per year)
    is_fraction: bool  # whether to show it as a percentage

    @classmethod
    def from_returns(cls, returns: ReturnsTable, has_unit_size: bool) -> Self | None:
        """Return None if the history has no calendar, or is too short to count a year's rows."""
        years = np.ptp(returns.ticks) / MICROSECONDS["y"]
        if returns.time_axis.is_numeric or years < _MIN_YEARS:
            return None
        is_fraction = has_unit_size and np.nanquantile(np.abs(returns.values), 0.99) < _MAX_FRACTION
        return cls(float(np.sqrt((len(returns.ticks) - 1) / years)), bool(is_fraction))


def describe_yearly_volatility(
    subject: str, volatilities: tuple[float, float], scale: YearlyScale | None
) -> list[str]:
    """State the current and all-history `volatilities` of a row per year, if there is a `scale`."""
    if scale is None or not np.isfinite(volatilities).all():
        return []
    format_number = format_percent if scale.is_fraction else format_quantity
    current, overall = (format_number(scale.factor * value) for value in volatilities)
    return [f"{subject} is {current} a year now, and {overall} over all history."]


def build_asset_frame(key: pl.Series, values: Floats, names: Sequence[str]) -> pl.DataFrame:
    """Return `key` and a column of `values` per asset. A name clash renames `key`."""
    columns = (
        pl.Series(name, column, nan_to_null=True)
        for name, column in zip(names, np.ascontiguousarray(values.T), strict=True)
    )
    return pl.DataFrame([key.alias(make_unique_name(key.name, names)), *columns])


def rank_moved_pairs(
    returns: ReturnsTable, current: CovarianceBatch, all_history: CovarianceBatch, top: int | None
) -> pl.DataFrame:
    """Rank pairs by the distance of their correlation from its all-history value.

    Delisted assets have no current correlation, and are excluded.
    """
    if top is not None and not (isinstance(top, int | np.integer) and top >= 1):
        raise ParameterError(parameter="top", value=top, expected="a positive integer, or None")
    names, is_delisted = returns.names, returns.find_delisted()
    first, second = np.triu_indices(len(names), 1)
    latest, undecayed = (
        batch.compute_correlations()[0][first, second] for batch in (current, all_history)
    )
    change = np.where(is_delisted[first] | is_delisted[second], np.nan, latest - undecayed)
    order = np.argsort(-np.abs(change), kind="stable")[: np.isfinite(change).sum()][:top]
    labels = pl.Series(names)
    return pl.DataFrame(
        {
            "first": labels.gather(first[order]),
            "second": labels.gather(second[order]),
            "correlation": latest[order],
            "all_history": undecayed[order],
            "change": change[order],
        }
    )


def compute_likelihood_scores(
    values: Floats, label: str, estimator: CovarianceEstimator, all_history: CovarianceEstimator
) -> pl.DataFrame:
    """Mean log-likelihood of the second half's rows, each from the rows before it."""
    time_count, asset_count = values.shape
    stride = max(int(time_count / 2 / max(_MAX_SCORING_OPERATIONS / asset_count**3, 30)), 1)
    rows = np.arange(max(time_count // 2, 1), time_count, stride)
    is_present = ~np.isnan(values)
    means = np.nan_to_num(values).cumsum(axis=0) / np.maximum(is_present.cumsum(axis=0), 1)
    scores = []
    for (batch_rows, batch), (_, baseline_batch) in zip(
        estimator.iter_batches(rows), all_history.iter_batches(rows), strict=True
    ):
        is_scored = is_present[batch_rows] & (baseline_batch.volatility > 0)
        deviations = np.where(is_scored, values[batch_rows] - means[batch_rows - 1], np.nan)
        pair = np.array(
            [
                _compute_log_likelihoods(deviations, estimates)
                for estimates in (batch, baseline_batch)
            ]
        )
        scores.append(pair[:, is_scored.any(axis=1)])
    scored = np.hstack(scores)
    count = scored.shape[1]
    gains = scored[0] - scored[1]
    table = {
        "model": [label, "all history"],
        "times": [count, count],
        "log_likelihood": scored.mean(axis=1) if count else [np.nan] * 2,
        "gain": [gains.mean() if count else np.nan, np.nan],
        "std_error": [_compute_standard_error(gains), np.nan],
    }
    return pl.DataFrame(table).fill_nan(None)


def _compute_standard_error(gains: Floats) -> float:
    """Estimate the mean's standard error from up to 20 block means, as gains are autocorrelated."""
    if len(gains) < 10:
        return np.nan
    means = [block.mean() for block in np.array_split(gains, min(len(gains), 20))]
    return float(np.std(means, ddof=1) / np.sqrt(len(means)))


def _compute_log_likelihoods(deviations: Floats, estimates: CovarianceBatch) -> Floats:
    """Return each row's Gaussian log-likelihood over its observed assets, or NaN if singular."""
    is_present = ~np.isnan(deviations)
    scales = np.where(
        is_present, np.where(estimates.volatility > 0, estimates.volatility, np.nan), 1.0
    )
    z = np.where(is_present, deviations, 0.0) / scales
    pair = is_present[:, :, None] & is_present[:, None, :]
    try:
        factors = np.linalg.cholesky(
            np.where(pair, estimates.correlation, np.eye(is_present.shape[1]))
        )
    except np.linalg.LinAlgError:
        return np.full(len(z), np.nan)
    pivots = np.diagonal(factors, axis1=1, axis2=2)
    pivots = np.where(pivots**2 > _MIN_PIVOT, pivots, np.nan)
    for i in range(z.shape[1]):
        z[:, i] = (z[:, i] - np.einsum("tj,tj->t", factors[:, i, :i], z[:, :i])) / pivots[:, i]
    terms = np.log(pivots * scales) + (z**2 + is_present * np.log(2 * np.pi)) / 2
    return np.asarray(-terms.sum(axis=1))
