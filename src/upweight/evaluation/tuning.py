"""Select one exponential decay for a workflow's own model.

`tune_decay` backtests half-lives a factor of 2 apart on the last two thirds of the timestamps. Of
those whose gain over no decay exceeds 1.5 standard errors, it returns the longest within one
standard error of the best, and otherwise `None`. Each half-life costs one training per refit.
"""

import warnings
from dataclasses import replace

import numpy as np

from upweight.base.arrays import Floats, find_run_offsets
from upweight.base.errors import ParameterError, UpweightWarning
from upweight.base.progress import track_progress
from upweight.data.durations import Duration
from upweight.data.frames import Frame
from upweight.data.parquet_reader import scan_parquet_source
from upweight.decay import Exponential
from upweight.evaluation.backtest import backtest
from upweight.evaluation.row_losses import compute_squared_errors
from upweight.pipeline.dataset import SortedTable
from upweight.workflow.workflow import Workflow

_START_FRACTION = 1 / 3
_BLOCK_COUNT = 12
_MAX_WORSE_COUNT = 2  # consecutive shorter half-lives that lose to the best, which end the search
_MIN_T_STATISTIC = 1.5


def tune_decay(flow: Workflow, data: Frame, every: Duration | None = None) -> Exponential | None:
    """Return the best single decay for `flow`'s model, for `uw.weights` or any other tool.

    Half-lives are halved from the table's span down, and each is backtested on the last two
    thirds of the timestamps. The result is the longest whose gain over no decay is significant
    and within one standard error of the best.

    Parameters
    ----------
    flow : Workflow
        Its `decay` is ignored.
    data : polars or pandas frame, or a Parquet path
    every : duration, optional
        How often the model will be refitted. By default, at every timestamp.

    Returns
    -------
    Exponential or None
        None, which `uw.weights` and `decay=` accept, if forgetting does not clearly help.

    Raises
    ------
    ParameterError
        If `flow` is not a `Workflow`, or `every` is not a duration.
    DataError
        If the table is too short to backtest.

    Examples
    --------
    >>> import upweight as uw
    >>> rides = uw.datasets.chicago()
    >>> decay = uw.tune_decay(uw.Workflow("date", "ridership"), rides, every="1mo")
    >>> float(uw.weights(rides["date"], decay)[-1])
    1.0
    """
    if not isinstance(flow, Workflow):
        raise ParameterError(parameter="flow", value=flow, expected="a Workflow")
    table = SortedTable.from_frame(flow, scan_parquet_source(data))
    offsets = find_run_offsets(table.ticks)
    first_time = max(int(_START_FRACTION * (len(offsets) - 1)), 1)
    start = table.frame[flow.time][int(offsets[min(first_time, len(offsets) - 2)])]

    def compute_block_losses(decay: Exponential | None) -> Floats:
        result = backtest(replace(flow, decay=decay), table.frame, start, every)
        losses = np.nan_to_num(compute_squared_errors(result.predictions))
        return np.array([block.sum() for block in np.array_split(losses, _BLOCK_COUNT)])

    undecayed, candidates = compute_block_losses(None), list[tuple[Exponential, Floats]]()
    interval = float(np.quantile(np.diff(table.ticks[offsets[:-1]]), 0.5, method="lower"))
    powers = range(int(np.log2((table.ticks[-1] - table.ticks[0]) / interval)), -1, -1)
    best, worse_count = undecayed, 0
    # Half-lives that are too short warn of their few effective rows.
    with (
        track_progress("Tuning", len(powers)) as advance,
        warnings.catch_warnings(action="ignore", category=UpweightWarning),
    ):
        for power in powers:
            decay = Exponential(
                table.time_axis.to_durations(np.array([interval * 2.0**power]), "").item()
            )
            candidates.append((decay, losses := compute_block_losses(decay)))
            best, worse_count = (
                (losses, 0) if losses.sum() < best.sum() else (best, worse_count + 1)
            )
            advance(1)
            if worse_count >= _MAX_WORSE_COUNT:
                break
    helpful = [
        (decay, losses)
        for decay, losses in candidates
        if _compute_t_statistic(undecayed - losses) > _MIN_T_STATISTIC
    ]
    best = min((losses for _, losses in helpful), key=np.sum, default=undecayed)
    return next(
        (decay for decay, losses in helpful if _compute_t_statistic(losses - best) <= 1), None
    )


def _compute_t_statistic(differences: Floats) -> float:
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    return float(differences.mean() / standard_error) if standard_error else 0.0
