"""The covariance of returns through time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import (
    Arg,
    Message,
    ParameterError,
    format_count,
    format_list,
)
from upweight.base.executor import Client
from upweight.data.durations import Duration
from upweight.data.formatting import format_time
from upweight.data.frames import Frame, FrameFormat, concat_columns, is_pandas
from upweight.data.time_validation import check_minutes_unit
from upweight.decay import Decay, DecayLike, compute_effective_size, parse_decay
from upweight.tracking import summaries
from upweight.tracking.adaptive import fit_adaptive_estimator
from upweight.tracking.estimator import CovarianceBatch, CovarianceEstimator
from upweight.tracking.fixed_decay import FixedDecayEstimator
from upweight.tracking.portfolio import Portfolio
from upweight.tracking.returns import (
    ReturnsTable,
    detect_price_levels,
    format_price_level_note,
    read_returns,
)
lazy from upweight.plots import plot_covariance
lazy from upweight.report import write_report


def covariance(
    data: Frame,
    time: str,
    decay: DecayLike = "auto",
    *,
    columns: Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    value: str | None = None,
    prices: bool = False,
    holding_period: Duration | None = None,
    client: Client = None,
    chunk_rows: int | None = None,
) -> Covariance:
    """Track the covariance of returns through time.

    Assets may start late, have missing values, or outnumber the rows.

    Parameters
    ----------
    data : polars or pandas frame, LazyFrame, or the path of Parquet files
        Wide, with a column per asset, or long, with `group` and `value`.
    time : str
        The time column.
    decay : "auto", Decay, duration or None
        "auto" learns the half-lives of volatilities and correlations separately.
    columns : list of str, optional
        The assets of a wide table. By default, every column but `time`.
    group, value : str, optional
        The columns of a long table that hold the asset and its return.
    prices : bool
        Convert prices to simple returns first.
    holding_period : duration, optional
        How long positions are held. "auto" then uses no half-life under three holding periods,
        which lowers turnover. Estimates are still per row.
    client : distributed.Client, optional
        Its workers read and pivot the chunks of a large table.
    chunk_rows : int, optional
        Read the table about this many rows at a time.

    Returns
    -------
    Covariance

    Raises
    ------
    DataError
        If an asset has two values at one time, or there are fewer than two timestamps.
    LimitError
        If there are too many assets.

    Examples
    --------
    >>> rows = pl.DataFrame({"day": [1, 2, 3], "a": [1, 2, 3], "b": [1, 3, 2]})
    >>> covariance(rows, time="day", decay=None).matrix().round(6)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    parsed_decay = parse_decay(decay)
    returns = read_returns(data, time, columns, group, value, prices, client, chunk_rows)
    if isinstance(parsed_decay, Decay):
        parsed_decay.validate_time_axis(returns.time_axis, returns.ticks)
    holding_ticks = None
    if holding_period is not None:
        if parsed_decay != "auto":
            raise ParameterError(
                t"{Arg('holding_period', holding_period)} selects a learned decay, but "
                t"{Arg('decay', decay)} is fixed.",
                hint="Remove one of them.",
            )
        holding_ticks = returns.time_axis.parse_duration(holding_period, "holding_period")
        check_minutes_unit(holding_period, "holding_period", returns.time_axis, returns.ticks)
    return Covariance(returns, parsed_decay, FrameFormat(is_pandas(data)), holding_ticks)


class Covariance:
    """The result of `uw.covariance`. `names` lists its assets, in matrix order."""

    def __init__(
        self,
        returns: ReturnsTable,
        decay: Decay | str | None,
        frame_format: FrameFormat,
        holding_ticks: float | None,
    ) -> None:
        self.names, self.time_axis, self.times = returns.names, returns.time_axis, returns.times
        self.decay, self._returns, self._frame_format = decay, returns, frame_format
        self._prefetched: dict[bool, tuple[int, pl.DataFrame]] = {}
        self._estimator: CovarianceEstimator
        if isinstance(decay, str):
            self._estimator, self._half_lives = fit_adaptive_estimator(
                returns.values, returns.ticks, holding_ticks
            )
        else:
            self._estimator = FixedDecayEstimator(
                returns.values, returns.ticks, decay, returns.time_axis
            )

    def covariance(self, at: Any = None) -> Frame:
        """The covariance from the rows before `at` (default: all): "name", then a column each.

        An asset with fewer than two such rows has nulls.
        """
        return self._get_matrix_frame(at, is_covariance=True)

    def correlation(self, at: Any = None) -> Frame:
        """As `covariance`. A constant asset has nulls too."""
        return self._get_matrix_frame(at, is_covariance=False)

    def matrix(self, at: Any = None) -> Floats:
        """The covariance as an array in the order of `names`, with NaN for null."""
        return np.asarray(
            self._estimator.estimate_batch(
                np.array([self._count_rows_before(at)])
            ).compute_covariances()[0]
        )

    def matrices(self, start: Any = None) -> Iterator[tuple[Any, Floats]]:
        """Each time from `start` on, with the covariance array from the rows before it."""
        first = 2 if start is None else self._count_rows_before(start, "start")
        for row_counts, batch in self._estimator.iter_batches(np.arange(first, len(self.times))):
            yield from zip(self.times.gather(row_counts), batch.compute_covariances(), strict=True)

    def volatility(self) -> Frame:
        """Each asset's standard deviation for one row, as it stood after each time."""
        return self._frame_format.convert_table(
            summaries.build_asset_frame(self.times, self._paths[0], self.names)
        )

    def mean_correlation(self) -> Frame:
        """The mean correlation of all pairs, as it stood after each time."""
        means = pl.Series("mean_correlation", self._paths[1], nan_to_null=True)
        return self._frame_format.convert_table(
            concat_columns(self.times.to_frame(), means.to_frame())
        )

    def moved(self, top: int | None = 10) -> Frame:
        """The pairs whose correlation is now furthest from its all-history value."""
        return self._frame_format.convert_table(
            summaries.rank_moved_pairs(self._returns, *self._final_estimates, top)
        )

    def scores(self) -> Frame:
        """Walk-forward Gaussian log-likelihood over the second half, beside all history's."""
        return self._frame_format.convert_table(self._scores)

    def portfolio(self, holdings: Mapping[Any, float]) -> Portfolio:
        """Volatility, risk shares and balance through time, for weights or amounts by name."""
        return Portfolio.from_holdings(
            holdings, self._returns, self._estimator, self._frame_format, self._format_notes
        )

    @property
    def memory(self) -> str:
        """A description of the decay."""
        if not isinstance(self.decay, str):
            return "no decay" if self.decay is None else repr(self.decay)
        parts = []
        for kind, half_lives in self._half_lives.items():
            bounds = (
                self.time_axis.format_duration(half_life) if half_life < np.inf else "no decay"
                for half_life in half_lives
            )
            parts.append(f"{' to '.join(dict.fromkeys(bounds))} for {kind}")
        return f"a learned blend of half-lives, mostly {', and '.join(parts)}"

    @property
    def verdict(self) -> str:
        """The findings, as text."""
        return " ".join(self.verdict_sentences)

    @property
    def yearly_scale(self) -> summaries.YearlyScale | None:
        """The conversion of a row's volatility to a year's, if the times are dates."""
        return summaries.YearlyScale.from_returns(self._returns, True)

    @property
    def verdict_sentences(self) -> list[str]:
        current, all_history = (
            float(batch.compute_mean_correlation()[0]) for batch in self._final_estimates
        )
        level = (
            f"The mean correlation is {current:.2f} now, and {all_history:.2f} over all history."
        )
        sentences = [level] if np.isfinite(current + all_history) else []
        now, overall = (
            float(
                pl.Series(batch.volatility[0], nan_to_null=True).quantile(0.5, "linear") or np.nan
            )
            for batch in self._final_estimates
        )
        subject = "The median volatility" if len(self.names) > 1 else "Volatility"
        sentences += summaries.describe_yearly_volatility(
            subject, (now, overall), self.yearly_scale
        )
        if self.decay is not None:
            sentences.append(self._format_comparison())
        return sentences

    @property
    def notes(self) -> list[str]:
        return self._notes_and_alerts[0]

    @property
    def alerts(self) -> list[str]:
        """The notes that put the result in doubt."""
        return self._notes_and_alerts[1]

    @cached_property
    def _notes_and_alerts(self) -> tuple[list[str], list[str]]:
        return self._format_notes(list(range(len(self.names))))

    def plot(self) -> Any:
        """Return a matplotlib figure."""
        return plot_covariance(self)

    def report(self, path: str | PathLike[str], command: str | None = None) -> None:
        """Write an HTML report to `path`, showing `command` as the way to repeat it."""
        write_report(self, path, command)

    def __repr__(self) -> str:
        heading = (
            f"{format_count(len(self.names), 'asset')} at {format_count(len(self.times), 'time')}, "
            f"{format_time(self.times[0])} to {format_time(self.times[-1])}."
        )
        moved = summaries.rank_moved_pairs(self._returns, *self._final_estimates, 5)
        paragraphs = [heading, self.verdict, f"Memory: {self.memory}."]
        return summaries.format_summary(paragraphs, moved, self.notes)

    def _count_rows_before(self, at: Any, parameter: str = "at") -> int:
        if at is None:
            return len(self.times)
        row_count = (
            self._row_indices.get(at) if type(at) is type(next(iter(self._row_indices))) else None
        )
        if row_count is None:
            row_count = int(
                np.searchsorted(self._returns.ticks, self.time_axis.parse_tick(at, parameter))
            )
        if row_count < 2:
            raise ParameterError(
                t"There {'is' if row_count else 'are'} {format_count(row_count, 'row')} before "
                t"{Arg(parameter, at)}, and a covariance needs 2.",
                hint=f"Pass a time after {format_time(self.times[1])}.",
            )
        return row_count

    @cached_property
    def _row_indices(self) -> dict[Any, int]:
        """The index of each timestamp, so that a loop over them parses none.

        Python's datetimes cannot distinguish nanoseconds, or the repeated hour of a clock change.
        """
        is_exact = not self.time_axis.time_zone and self.times.dtype != pl.Datetime("ns")
        return {time: row for row, time in enumerate(self.times)} if is_exact else {None: 0}

    def _get_matrix_frame(self, at: Any, is_covariance: bool) -> Frame:
        """Return one matrix as a frame. Sequential calls get slices of a prefetched frame."""
        row_count, asset_count = self._count_rows_before(at), len(self.names)
        first, block = self._prefetched.get(is_covariance, (-1, pl.DataFrame()))
        prefetched_count = block.height // asset_count
        if not first <= row_count < first + prefetched_count:
            count = (
                min(4 * prefetched_count, self._estimator.batch_size)
                if row_count == first + prefetched_count
                else 1
            )
            rows = np.arange(row_count, min(row_count + count, len(self.times) + 1))
            batch = self._estimator.estimate_batch(rows)
            values = batch.compute_covariances() if is_covariance else batch.compute_correlations()
            key = pl.Series("name", self.names * len(rows))
            first = row_count
            block = summaries.build_asset_frame(key, values.reshape(-1, asset_count), self.names)
            self._prefetched[is_covariance] = first, block
        return self._frame_format.convert_table(
            block.slice((row_count - first) * asset_count, asset_count)
        )

    def _create_undecayed_estimator(self) -> FixedDecayEstimator:
        return FixedDecayEstimator(self._returns.values, self._returns.ticks, None, self.time_axis)

    @cached_property
    def _final_estimates(self) -> tuple[CovarianceBatch, CovarianceBatch]:
        row_counts = np.array([len(self.times)])
        return self._estimator.estimate_batch(
            row_counts
        ), self._create_undecayed_estimator().estimate_batch(row_counts)

    @cached_property
    def _paths(self) -> tuple[Floats, Floats]:
        batches = self._estimator.iter_batches(np.arange(1, len(self.times) + 1))
        parts = [(batch.volatility, batch.compute_mean_correlation()) for _, batch in batches]
        volatilities, means = zip(*parts, strict=True)
        return np.concatenate(volatilities), np.concatenate(means)

    @cached_property
    def _scores(self) -> pl.DataFrame:
        label = "auto" if isinstance(self.decay, str) else self.memory
        values = self._returns.values
        return summaries.compute_likelihood_scores(
            values, label, self._estimator, self._create_undecayed_estimator()
        )

    def _format_comparison(self) -> str:
        scores, baseline_scores = self._scores.rows(named=True)
        if scores["times"] < 10:
            return "There are too few rows to test whether forgetting helps."
        if scores["gain"] is None:
            subject = (
                "this decay's"
                if baseline_scores["log_likelihood"] is not None
                else "the all-history"
            )
            return f"Forgetting cannot be tested, because {subject} matrix is singular."
        evidence = (
            f"log-likelihood {scores['gain']:+,.2f} a row over "
            f"{format_count(scores['times'], 'time')}, "
            f"with a standard error of {scores['std_error']:,.2f}"
        )
        if abs(scores["gain"]) <= 2.1 * scores["std_error"]:
            return f"Walking forward, this memory is within noise of all history ({evidence})."
        outcome = "beats" if scores["gain"] > 0 else "is worse than"
        return f"Walking forward, this memory {outcome} all history ({evidence})."

    def _format_notes(self, columns: list[int]) -> tuple[list[str], list[str]]:
        """Return the notes on these assets, and those of them that put the result in doubt."""
        returns = self._returns.select_assets(columns)
        ticks, names = returns.ticks, np.array(returns.names, dtype=object)
        is_present = ~np.isnan(returns.values)
        estimator = self._estimator.select_assets(columns)
        volatilities = estimator.estimate_batch(np.array([len(ticks)])).volatility[0]
        alerts: list[str] = []
        if (is_price_level := detect_price_levels(returns.values)).any():
            alerts.append(format_price_level_note(list(names[is_price_level])))
        notes = alerts.copy()
        if (is_stale := returns.find_delisted() & ~np.isnan(volatilities)).any():
            last_tick = ticks[-1 - returns.count_trailing_missing()[is_stale].min()]
            age = self.time_axis.format_duration(ticks[-1] - last_tick)
            notes.append(f"Stale, with no value for {age} or more: {format_list(names[is_stale])}.")
        for is_affected, description in (
            (np.isnan(volatilities), "Null, with fewer than 2 rows that have weight"),
            (volatilities == 0, "Constant, so with no correlation"),
            (
                ~is_present.all(axis=0) & (volatilities > 0),
                "Incomplete, so measured on the rows they have",
            ),
        ):
            if is_affected.any():
                notes.append(f"{description}: {format_list(names[is_affected])}.")
        if isinstance(self._estimator, FixedDecayEstimator):
            rows = compute_effective_size(self._estimator.compute_weights(ticks[-1] - ticks))
            if rows < 10 * len(columns):
                notes.append(
                    Message(
                        t"This decay leaves {rows:,.1f} effective rows for "
                        t"{format_count(len(columns), 'asset')}, so the matrix is mostly noise. "
                        t"Try {Arg('decay', 'auto')}."
                    )
                )
        return notes, alerts
