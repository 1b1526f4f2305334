"""When the regressions on derived features train and refit. It depends on earlier rows only."""

import math
from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored

_MIN_FIRST_CELLS, _MIN_FIRST_TIMES, _MIN_REFIT_CELLS = 24, 3, 8
_ACTIVE_GROWTH, _IDLE_GROWTH = 1 / 10, 2 / 3
# A probe has at most this many timestamps, cells and rows, unless that is below a minimum.
_PROBE_TIMES, _PROBE_CELLS, _PROBE_ROWS = 512, 4096, 16384
_MIN_PROBE_TIMES, _MIN_PROBE_FRACTION = 4, 1 / 64
_MIN_NEW_CYCLE_COUNT = 4
_MAX_EXCESS_TIMES = 16.0  # in mean losses of a timestamp


@stored
@dataclass
class RefitSchedule:
    """Timestamps are counted from the first that trains. Those in [train_from, refit_at) train.

    The timestamp count grows by a tenth between refits. While no derived feature is significant it
    grows by two thirds, and only a probe of the last timestamps before each refit trains. A refit
    comes early once the static prediction does clearly worse than the undecayed base model.
    """

    refit_at: int
    has_dates: bool
    train_from: int = 0
    time_count: int = 0
    trained_time_count: int = 0
    trained_cell_count: int = 0
    trained_row_count: float = 0.0  # the sum of frequencies
    # The CUSUM of the static prediction's loss minus the undecayed one's, since the last refit.
    excess_loss: float = 0.0
    max_excess_loss: float = math.inf
    undecayed_loss: float = 0.0  # the sum since the last refit

    @classmethod
    def create(cls, cells_per_time: int, has_dates: bool) -> RefitSchedule:
        return cls(max(math.ceil(_MIN_FIRST_CELLS / cells_per_time), _MIN_FIRST_TIMES), has_dates)

    def add_trained(self, time_count: int, cell_count: int, row_count: float) -> None:
        self.time_count += time_count
        self.trained_time_count += time_count
        self.trained_cell_count += cell_count
        self.trained_row_count += row_count

    def add_losses(self, static: Floats, undecayed: Floats) -> bool:
        """Add the losses of the next timestamps, unless a refit becomes due before the last one.

        Return whether they were added. If not, `refit_at` is now within those timestamps.
        """
        totals = self.excess_loss + np.cumsum(static - undecayed)
        excess = totals - np.minimum.accumulate(np.minimum(totals, 0.0))
        if len(times := np.flatnonzero(excess > self.max_excess_loss)):
            self.refit_at = self.time_count + int(times[0]) + 1
            if times[0] + 1 < len(excess):
                return False
        self.excess_loss = float(excess[-1])
        self.undecayed_loss += float(undecayed.sum())
        return True

    def plan_refit(self, is_active: bool, new_cycle_steps: int = 0) -> float:
        """Plan the next refit. Return the trained timestamps now, over those by then.

        `new_cycle_steps` is the length of a seasonal cycle that has just been found, or 0.
        """
        is_active = is_active or new_cycle_steps > 0
        if self.excess_loss > self.max_excess_loss:
            self.max_excess_loss *= 2  # bounds the number of early refits
        elif self.undecayed_loss > 0:
            mean_loss = self.undecayed_loss / (self.refit_at - self.train_from)
            self.max_excess_loss = _MAX_EXCESS_TIMES * mean_loss
        self.excess_loss = self.undecayed_loss = 0.0
        trained_count = self.trained_time_count
        # Yearly lags need most dates to be trained on, so only numeric times double.
        idle_growth = _IDLE_GROWTH if self.has_dates or self.time_count < _PROBE_TIMES else 1.0
        growth = self.time_count * (_ACTIVE_GROWTH if is_active else idle_growth)
        min_period = _MIN_REFIT_CELLS * trained_count / self.trained_cell_count
        period = window = math.ceil(max(growth, min_period, _MIN_NEW_CYCLE_COUNT * new_cycle_steps))
        if not is_active:
            probe = min(
                _PROBE_TIMES,
                _PROBE_CELLS * trained_count / self.trained_cell_count,
                _PROBE_ROWS * trained_count / self.trained_row_count,
            )
            probe = max(probe, _MIN_PROBE_TIMES, _MIN_PROBE_FRACTION * self.time_count)
            window = min(period, math.ceil(probe))
        self.refit_at = self.time_count + period
        self.train_from = self.refit_at - window
        return trained_count / (trained_count + window)
