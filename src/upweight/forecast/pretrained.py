"""A pretrained network as one more expert, whose quantiles are averaged with the linear model's.

`model="pretrained"` averages the linear model's mean and quantiles with those of Amazon's
Chronos-2. The extra installs torch, which nothing else imports. The model is downloaded from
Hugging Face on first use, and runs on your machine's CPU.

- **`checkpoint`**: A Chronos-2 or Chronos-Bolt model's name, such as `"amazon/chronos-bolt-small"`,
  or a directory.
- **Inputs**: Each series' last 8,192 steps. Chronos-2 also reads the first six numeric features and
  `past_features`, and shares information among neighbouring series.
- **Weight**: w = 0.7 + (w* - 0.7) n / (n + 20). w* minimizes the quantile loss on n forecasts: of
  up to 50 series, from each of the last three horizons. It is `summary()["pretrained_share"]`.
- **`update` and backtests**: They keep the weight of the fit, or of the first origin.
- **A saved fit**: It holds the model's name and commit, or the directory and a hash of its files,
  and no weights. The network's inputs are in the rows file: without it, forecasts are linear until
  updates bring new rows.

`python run.py pretrained` tests a real forecast with a small model. `python run.py benchmark
pretrained` compares the other models' CPU time with Chronos-2's.
"""

from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Self

import numpy as np
lazy from scipy.special import ndtri

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.checkpoints import DEFAULT_CHECKPOINT, PretrainedCheckpoint
from upweight.forecast.panel import PanelRows

PRIOR_WEIGHT = 0.7
_CONTEXT_LENGTH = 8_192  # steps: the most that Chronos-2 reads
_MIN_ROW_COUNT = 3
_BATCH_SIZE = 2_000  # series whose contexts are in memory at once
_MEAN_SCORES = np.linspace(-3, 3, 61)  # the nodes at which a mean is integrated


@stored
@dataclass
class PretrainedExpert:
    """The name of a network, its weight, and the recent rows that it reads."""

    checkpoint: PretrainedCheckpoint
    feature_columns: tuple[int, ...]  # the encoded features that are passed as covariates
    weight: float = PRIOR_WEIGHT
    # Blocks of shape (row, series + step + target + covariate).
    blocks: list[Floats] = field(default_factory=list, metadata=private_rows(lambda _: []))

    @classmethod
    def create(cls, name: str | PathLike[str] | None, feature_columns: tuple[int, ...]) -> Self:
        return cls(
            PretrainedCheckpoint.from_name(fspath(name or DEFAULT_CHECKPOINT)), feature_columns
        )

    def add_rows(self, rows: PanelRows) -> None:
        """Store rows for later forecasts."""
        past = () if rows.past is None else (rows.past,)
        features = rows.x[:, list(self.feature_columns)]
        self.blocks.append(np.column_stack([rows.series, rows.steps, rows.y, features, *past]))

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Drop the rows that are too old to be read."""
        if self.blocks:
            rows = np.concatenate(self.blocks)
            self.blocks = [rows[rows[:, 1] >= end_step - _CONTEXT_LENGTH]]

    def compute_outputs(
        self, series: Ints, origin: int, x: Floats, probabilities: tuple[float, ...]
    ) -> Floats:
        """Return the network's (series, lead, mean + probability) outputs; NaN without history."""
        outputs = np.full((*x.shape[:2], 1 + len(probabilities)), np.nan)
        if not self.blocks:
            return outputs
        rows = np.concatenate(self.blocks)
        rows = rows[np.isin(rows[:, 0], series) & (rows[:, 1] > origin - _CONTEXT_LENGTH)]
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        starts, stops = (np.searchsorted(rows[:, 0], bound) for bound in (series, series + 1))
        order = np.argsort(series)  # series attend to their neighbours, so their order is fixed
        order = order[(stops - starts >= _MIN_ROW_COUNT)[order]]
        for start in range(0, len(order), _BATCH_SIZE):
            batch = order[start : start + _BATCH_SIZE]
            contexts = [_build_context(rows[starts[k] : stops[k]], origin) for k in batch]
            future = x[batch][:, :, list(self.feature_columns)]
            levels, quantiles = self.checkpoint.predict_quantiles(contexts, future)
            outputs[batch] = quantiles @ _compute_interpolation(levels, probabilities)
        return outputs

    def blend_outputs(self, outputs: Floats, own: Floats, is_nonnegative: Bools) -> None:
        """Move the linear model's `outputs` towards the network's `own`, in place."""
        own = np.maximum(own, np.where(is_nonnegative, 0, -np.inf)[:, None, None])
        outputs += self.weight * np.where(np.isfinite(own), own - outputs, 0)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for column in self.feature_columns:
            shapes.expect_index(column, shapes["feature_count"])


def _build_context(rows: Floats, origin: int) -> Floats:
    """Return one series' (target + covariate, step) values through `origin`."""
    steps = (rows[:, 1] - rows[0, 1]).astype(np.int64)
    context = np.full((rows.shape[1] - 2, origin + 1 - int(rows[0, 1])), np.nan)
    context[:, steps] = rows[:, 2:].T
    return context


def _compute_interpolation(levels: Floats, probabilities: tuple[float, ...]) -> Floats:
    """Return the (level, mean + probability) weights of quantiles, linear in normal scores."""
    knots, scores = ndtri(levels), np.append(ndtri(probabilities), _MEAN_SCORES)
    lower = (np.searchsorted(knots, scores) - 1).clip(0, len(knots) - 2)
    fractions = (scores - knots[lower]) / (knots[lower + 1] - knots[lower])
    weights, columns = np.zeros((len(knots), len(scores))), np.arange(len(scores))
    weights[lower, columns], weights[lower + 1, columns] = 1 - fractions, fractions
    density = np.exp(-(_MEAN_SCORES**2) / 2)
    means = weights[:, len(probabilities) :] @ density / density.sum()
    return np.column_stack([means, weights[:, : len(probabilities)]])
