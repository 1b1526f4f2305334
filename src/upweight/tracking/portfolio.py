"""A portfolio's volatility and risk contributions through time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import (
    ParameterError,
    format_count,
    format_list,
    format_value,
    suggest_closest_match,
)
from upweight.data.formatting import format_cell, format_time
from upweight.data.frames import Frame, FrameFormat, concat_columns, is_pandas_column
from upweight.data.time_axis import TimeAxis
from upweight.tracking import summaries
from upweight.tracking.estimator import CovarianceBatch, CovarianceEstimator
from upweight.tracking.fixed_decay import FixedDecayEstimator
from upweight.tracking.returns import ReturnsTable
lazy from upweight.plots import plot_portfolio
lazy from upweight.report import write_report


@dataclass(frozen=True, repr=False, eq=False)
class Portfolio:
    """The risk of fixed holdings. Volatility is per row, in the unit of the holdings."""

    holdings: dict[str, float]
    clock: TimeAxis
    times: pl.Series
    notes: list[str]
    alerts: list[str]  # the notes that put the result in doubt
    _returns: ReturnsTable
    _estimator: CovarianceEstimator
    _current: CovarianceBatch
    _all_history: CovarianceBatch
    _frame_format: FrameFormat

    @classmethod
    def from_holdings(
        cls,
        holdings: Mapping[Any, float],
        returns: ReturnsTable,
        estimator: CovarianceEstimator,
        frame_format: FrameFormat,
        format_notes: Callable[[list[int]], tuple[list[str], list[str]]],
    ) -> Portfolio:
        amounts = _validate_holdings(holdings, returns.names)
        columns = [returns.names.index(name) for name in amounts]
        returns, estimator = returns.select_assets(columns), estimator.select_assets(columns)
        undecayed = FixedDecayEstimator(returns.values, returns.ticks, None, returns.time_axis)
        row_counts = np.array([len(returns.ticks)])
        return cls(
            amounts,
            returns.time_axis,
            returns.times,
            *format_notes(columns),
            returns,
            estimator,
            estimator.estimate_batch(row_counts),
            undecayed.estimate_batch(row_counts),
            frame_format,
        )

    @property
    def balance(self) -> Frame:
        """Each holding's current "weight", "volatility", "risk_share" and "all_history_share"."""
        return self._frame_format.convert_table(self._balance)

    @property
    def history(self) -> Frame:
        """The "volatility", "diversification_ratio" and "mean_correlation" after each timestamp."""
        return self._frame_format.convert_table(
            concat_columns(self.times.to_frame(), self._paths[0])
        )

    @property
    def risk_shares(self) -> Frame:
        """Each holding's share of the variance after each time. They sum to 1; a hedge's is < 0."""
        shares = summaries.build_asset_frame(self.times, self._paths[1], list(self.holdings))
        return self._frame_format.convert_table(shares)

    def moved(self, top: int | None = 10) -> Frame:
        """The pairs of holdings whose correlation is now furthest from its all-history value."""
        pairs = summaries.rank_moved_pairs(self._returns, self._current, self._all_history, top)
        return self._frame_format.convert_table(pairs)

    @property
    def verdict(self) -> str:
        """The findings, as text."""
        return " ".join(self.verdict_sentences)

    @property
    def yearly_scale(self) -> summaries.YearlyScale | None:
        """The conversion of a row's volatility to a year's, if the times are dates."""
        has_unit_size = np.isclose([self._weights.sum(), np.abs(self._weights).sum()], 1).any()
        return summaries.YearlyScale.from_returns(self._returns, bool(has_unit_size))

    @property
    def verdict_sentences(self) -> list[str]:
        current, all_history = (
            self._compute_risk(batch)[0].row(0, named=True)
            for batch in (self._current, self._all_history)
        )
        if not current["volatility"]:
            return [
                f"The portfolio's volatility is "
                f"{'zero' if current['volatility'] == 0 else 'unknown'}."
            ]
        now, overall = current["volatility"], all_history["volatility"] or 0.0
        yearly = summaries.describe_yearly_volatility(
            "Volatility", (now, overall), self.yearly_scale
        )
        sentences = [
            *yearly,
            f"{'That' if yearly else 'Volatility'} is {format_cell(now)} a row now, and "
            f"{format_cell(overall)} over all history.",
        ]
        if len(self.holdings) == 1 or not all_history["volatility"]:
            return sentences
        top = self._balance.sort("risk_share").row(-1, named=True)
        return [
            *sentences,
            f"{format_value(top['name'])} carries the most risk: {top['risk_share']:.0%} "
            f"({top['all_history_share']:.0%} over all history), on "
            f"{abs(top['weight']) / np.abs(self._weights).sum():.0%} of the holdings.",
            f"The diversification ratio is {current['diversification_ratio']:.2f} "
            f"({all_history['diversification_ratio']:.2f} over all history; 1 means none).",
        ]

    def plot(self) -> Any:
        """Return a matplotlib figure."""
        return plot_portfolio(self)

    def report(self, path: str | PathLike[str], command: str | None = None) -> None:
        """Write an HTML report to `path`, showing `command` as the way to repeat it."""
        write_report(self, path, command)

    def __repr__(self) -> str:
        largest = self._balance.sort("risk_share", descending=True, nulls_last=True).head(10)
        heading = (
            f"{format_count(len(self.holdings), 'holding')}, at {format_time(self.times[-1])}."
        )
        paragraphs = [heading, self.verdict]
        if largest.height < len(self.holdings):
            paragraphs.append(f"These {largest.height} carry the most risk; .balance has them all.")
        return summaries.format_summary(paragraphs, largest, self.notes)

    @property
    def _weights(self) -> Floats:
        return np.array(list(self.holdings.values()))

    def _compute_risk(self, batch: CovarianceBatch) -> tuple[pl.DataFrame, Floats]:
        """Return the portfolio's statistics and risk shares at each timestamp of `batch`."""
        exposures = np.where(self._weights == 0, 0.0, batch.volatility * self._weights)
        contributions = exposures * np.einsum("tij,tj->ti", batch.correlation, exposures)
        undiversified = np.abs(exposures).sum(axis=1)
        variance = contributions.sum(axis=1)
        # The variance of a perfect hedge is rounding error, and has no risk shares.
        variance[variance < 1e-14 * undiversified**2] = 0.0
        divisor = np.where(variance > 0, variance, np.nan)
        statistics = {
            "volatility": np.sqrt(variance),
            "diversification_ratio": undiversified / np.sqrt(divisor),
            "mean_correlation": batch.compute_mean_correlation(),
        }
        return pl.DataFrame(statistics, nan_to_null=True), contributions / divisor[:, None]

    @cached_property
    def _paths(self) -> tuple[pl.DataFrame, Floats]:
        batches = self._estimator.iter_batches(np.arange(1, len(self.times) + 1))
        statistics, shares = zip(*(self._compute_risk(batch) for _, batch in batches), strict=True)
        return pl.concat(statistics, rechunk=True), np.concatenate(shares)

    @cached_property
    def _balance(self) -> pl.DataFrame:
        columns = {
            "name": list(self.holdings),
            "weight": self._weights,
            "volatility": self._current.volatility[0],
            "risk_share": self._compute_risk(self._current)[1][0],
            "all_history_share": self._compute_risk(self._all_history)[1][0],
        }
        return pl.DataFrame(columns, nan_to_null=True)


def _validate_holdings(holdings: Mapping[Any, float], names: list[str]) -> dict[str, float]:
    hint = f"Pass weights or amounts by name, such as {{{format_value(names[0])}: 0.6}}."
    if not (isinstance(holdings, Mapping) or is_pandas_column(holdings)) or not len(holdings):
        raise ParameterError(
            f"{format_value(holdings)} names no holdings.", parameter="holdings", hint=hint
        )
    amounts: dict[str, float] = {}
    for key, amount in holdings.items():
        name = " / ".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if name not in names:
            raise ParameterError(
                f"The holding {format_value(name)} is not in the table.",
                suggest_closest_match(name, names),
                f"The assets are {format_list(names, max_count=30)}.",
            )
        if not (isinstance(amount, Real) and math.isfinite(amount)):
            raise ParameterError(
                f"The holding {format_value(name)} is {format_value(amount)}.",
                parameter="holdings",
                hint=hint,
            )
        amounts[name] = amounts.get(name, 0.0) + float(amount)
    if not any(amounts.values()):
        raise ParameterError("Every holding is zero.", parameter="holdings", hint=hint)
    return amounts
