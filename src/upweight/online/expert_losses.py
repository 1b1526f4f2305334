"""The loss of each half-life on the scored rows, accumulated per time block during a backtest."""

from dataclasses import dataclass, replace

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel
from upweight.families.base import Family

_MAX_LOG_PREDICTION = 300.0  # its squared exponential is still finite


@dataclass
class HalfLifeLosses:
    """Loss sums of shape (time_block_count, half_life_count). The last half-life is infinite."""

    half_lives: Floats  # in ticks, ascending
    row_count: Floats  # (time_block_count,): the scored rows
    squared_error: Floats
    log_loss: Floats  # half the deviance; zero for a quadratic family, where it would be redundant


@dataclass(frozen=True)
class LossRecorder:
    """The labels of a batch's queries, and the sums that a model adds their losses to."""

    losses: HalfLifeLosses
    actual: Floats
    frequency: Floats  # zero for a row that is not scored
    time_block: Ints
    is_log: bool = False  # predictions are logarithms, and are scored after exponentiation

    def __getitem__(self, rows: slice | Ints) -> LossRecorder:
        return replace(
            self,
            actual=self.actual[rows],
            frequency=self.frequency[rows],
            time_block=self.time_block[rows],
        )

    def record_losses(
        self, rows: slice, predictions: Floats, columns: Ints, family: Family
    ) -> None:
        """Add the losses of some queries.

        Parameters
        ----------
        rows
            The queries.
        predictions : (query_count, expert_count)
            A row with NaN in column 0 is skipped.
        columns : (half_life_count,)
            The expert of each half-life.
        family
            Defines the deviance.
        """
        _add_losses(
            family,
            predictions,
            columns,
            self.actual[rows],
            self.frequency[rows],
            self.time_block[rows],
            self.is_log,
            self.losses.squared_error,
            self.losses.log_loss,
        )


@kernel
def _add_losses(
    family: Family,
    predictions: Floats,
    columns: Ints,
    actual: Floats,
    frequency: Floats,
    time_block: Ints,
    is_log: bool,
    squared_error: Floats,
    log_loss: Floats,
) -> None:
    """Add frequency * error ** 2 and frequency * deviance / 2 to each row's time block."""
    for i in range(len(actual)):
        if frequency[i] == 0 or np.isnan(predictions[i, 0]):
            continue
        y, weight, block = actual[i], frequency[i], np.uintp(time_block[i])
        for k in range(len(columns)):
            prediction = predictions[i, np.uintp(columns[k])]
            if is_log:
                prediction = np.exp(min(prediction, _MAX_LOG_PREDICTION))
            error = y - prediction
            squared_error[block, k] += weight * error * error
            if not family.is_quadratic:
                log_loss[block, k] += weight * family.compute_deviance(y, prediction) / 2
