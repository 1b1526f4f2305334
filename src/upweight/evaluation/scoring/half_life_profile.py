"""The score of each single half-life in hindsight, and which are not significantly worse."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats
from upweight.data.time_axis import TimeAxis
from upweight.evaluation.scoring.diebold_mariano import SIGNIFICANCE_LEVEL, compare_loss_series
from upweight.online.expert_losses import HalfLifeLosses


@dataclass(frozen=True)
class HalfLifeProfile:
    """Arrays have one entry per half-life. The last half-life is infinite: no decay."""

    half_lives: Floats  # in ticks
    metric: str
    scores: Floats
    log_likelihood: Floats
    plausible: Bools
    best_index: int

    @classmethod
    def from_losses(cls, losses: HalfLifeLosses, metric: str, overlap_fraction: float) -> Self:
        """Test each half-life against the best.

        Parameters
        ----------
        losses : each half-life's loss in each time block.
        metric : the family's `profile_metric`: "rmse", "log_loss" or "deviance".
        overlap_fraction : the lead, as a fraction of the scored period.

        Returns
        -------
        HalfLifeProfile
        """
        block_losses = losses.squared_error if metric == "rmse" else losses.log_loss
        block_losses, row_count = block_losses[losses.row_count > 0], losses.row_count.sum()
        mean = block_losses.sum(axis=0) / row_count
        # Half-lives far longer than the table tie, and the longest of them is chosen.
        best = int(np.flatnonzero(mean <= np.nanmin(mean) * (1 + 1e-9))[-1])
        overlap = 1 + int(overlap_fraction * len(block_losses))
        tests = [
            compare_loss_series(block_losses[:, best], each, overlap) for each in block_losses.T
        ]
        p_values = np.array(tests)[:, 1]
        # A half-life that scores worse than a rejected one is rejected too.
        is_rejected = (p_values < SIGNIFICANCE_LEVEL) & (mean > mean[best] * (1 + 1e-9))
        plausible = mean < mean[is_rejected].min(initial=np.inf)
        if metric == "rmse":
            with np.errstate(divide="ignore"):
                log_likelihood = -row_count / 2 * (np.log(2 * np.pi * mean) + 1)
            scores = np.sqrt(mean)
        else:
            log_likelihood, scores = -row_count * mean, mean * (2 if metric == "deviance" else 1)
        return cls(losses.half_lives, metric, scores, log_likelihood, plausible, best)

    @property
    def prefers_decay(self) -> bool:
        return self.best_index < len(self.half_lives) - 1

    @property
    def rejects_no_decay(self) -> bool:
        return not self.plausible[-1]

    @property
    def gain(self) -> float:
        """The best half-life's relative reduction of the score without decay."""
        undecayed = self.scores[-1]
        return float(1 - self.scores[self.best_index] / undecayed) if undecayed > 0 else 0.0

    @property
    def plausible_range(self) -> tuple[float, float]:
        shortest, longest = self.half_lives[self.plausible][[0, -1]]
        return float(shortest), float(longest)

    def to_frame(self, time_axis: TimeAxis) -> pl.DataFrame:
        columns = {
            "half_life": time_axis.to_durations(self.half_lives, "half_life"),
            self.metric: self.scores,
            "log_likelihood": self.log_likelihood,
            "plausible": self.plausible,
        }
        return pl.DataFrame(columns, nan_to_null=True)
