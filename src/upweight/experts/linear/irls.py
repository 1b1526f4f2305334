"""Online iteratively reweighted least squares (IRLS), which fits a GLM on the same moments.

Each row is linearized once, at the fit of its own time. A row with the current linear predictor η
and mean μ enters with its weight multiplied by h, and with the target z = η + g / h. The choice of
h bounds the step that one row can cause:

```text
logit link:  g = y - μ                 h = max(μ(1 - μ), |g| / (6 + |η|) + 0.001 / (1 + η²))
log link:    g = (y - μ) · μ^(1-p)     h = (y + μ) / 2 · μ^(1-p)
```

- **Log link.** h is exponential in η, so η is first clipped to at most 4 above the larger of log y
  and the mean z, and at most min(12, 5 / (p - 1)) below log y. After a run of zeros, h is lowered
  so that z is at least log y - 3. The aggregator counts a run of zeros and the event that ends it
  as one observation, unless the run's gain exceeds 3 standard deviations.
- **Multinomial.** From the third class on, each class has its own moments, μ is the softmax of all
  K predictors, and h is the logit's times max(K / (K - 1), 4 / 3). A new class starts with no
  slopes and the odds of one occurrence. Group effects and derived features correct each class's
  probability separately, and the results are scaled to sum to 1. The experts' weights are learned
  on their probabilities and applied to their logits, so a prediction costs one linear model per
  class.

The ridge of every expert is 1 / n under the logit link and 0.1 / n under the log link, instead of
0.01 / n. Early fits are inaccurate, so up to about 16,000 rows, all rows are buffered and
linearized again whenever their count doubles. The result approximates the maximum-likelihood fit.

With an explicit decay, `fit` then computes the exact, unpenalised solution by Newton's method.
Backtests and updates use the online fit. If the classes are perfectly separated, no finite solution
exists: `fit` warns, and applies a ridge of 0.25 rows to the standardised coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.experts.linear.coefficients import (
    compute_linear_predictor,
    solve_slopes,
    update_intercepts,
)
from upweight.experts.linear.state import KernelRows, KernelScratch, KernelSettings, KernelState
from upweight.families.base import Family
from upweight.numerics.moments import (
    TARGET,
    TARGET_MEAN,
    compute_decay_factors,
    load_row,
    merge_moments,
)
from upweight.numerics.schur import count_skippable_columns
from upweight.numerics.simd import (
    Vector,
    broadcast,
    load_vector,
    store,
)
from upweight.online.snapshots import LIVE

_FIRST_REPLAY_ROWS = 16
# The first replay past either limit is the last, since the fit has converged by then.
_MAX_REPLAY_ROWS, _MAX_REPLAY_ELEMENTS = 16_000, 4_000_000
# If one time brings over a quarter of the rows, the fit starts far from the optimum.
_WARM_ROW_FRACTION, _WARM_STEP_COUNT, _COLD_STEP_COUNT = 0.75, 2, 8


@stored
class BufferedRows(NamedTuple):
    """Training rows that are retained for replays."""

    x: Floats  # (feature_count, row_count)
    y: Floats
    weight: Floats
    model_index: Ints
    times: Floats  # (row_count,)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for values in self.x.T, self.weight, self.model_index, self.times:
            shapes.expect(values, len(self.y), *values.shape[1:])


class Replay(NamedTuple):
    """Newton steps over the first `row_count` buffered rows."""

    row_count: int
    step_count: int


@dataclass(frozen=True)
class ReplaySchedule:
    """A batch's replays, keyed by the number of its times that precede each."""

    replays: dict[int, Replay]
    buffered_rows: BufferedRows

    def select_shard(self, index: int, shard_count: int) -> ReplaySchedule:
        """Keep the rows of the models index + m * shard_count, which become the models m."""
        x, y, weight, model_index, times = self.buffered_rows
        rows = np.flatnonzero(model_index % shard_count == index)
        replays = {
            time_count: Replay(int(rows.searchsorted(row_count)), step_count)
            for time_count, (row_count, step_count) in self.replays.items()
        }
        columns = y[rows], weight[rows], model_index[rows] // shard_count, times[rows]
        return ReplaySchedule(replays, BufferedRows(x.take(rows, axis=1), *columns))

    def run_if_due(
        self,
        time_count: int,
        run_step: Callable[..., None],
        settings: KernelSettings,
        state: KernelState,
        rows: KernelRows,
        scratch: KernelScratch,
    ) -> None:
        """Rebuild `state` from the buffered rows, if a replay follows `time_count` times."""
        row_count, step_count = self.replays.get(time_count, Replay(0, 0))
        for _ in range(step_count):
            mean_predictors = state.moments[:, TARGET_MEAN, -1].copy()
            state.moments[:] = 0
            run_step(
                settings,
                state,
                self.buffered_rows,
                row_count,
                mean_predictors,
                rows,
                time_count - 1,
                scratch,
            )


@stored
@dataclass
class ReplayBuffer:
    """The early rows. A fit that is loaded without them continues with online steps only."""

    row_count: float = 0.0
    is_complete: bool = False
    chunks: list[BufferedRows] | None = field(default=None, metadata=private_rows())

    def append_rows(
        self, rows: KernelRows, row_offsets: Ints, per_group: bool
    ) -> ReplaySchedule | None:
        """Buffer the rows of a batch that a replay will need, and return the batch's replays."""
        if self.is_complete or (self.row_count and self.chunks is None):
            self.chunks = None
            return None
        totals = np.cumsum(np.append(self.row_count, rows.frequency))[row_offsets]
        doublings = np.floor(np.log2(np.maximum(2 * totals / _FIRST_REPLAY_ROWS, 1)))
        due = np.flatnonzero(np.diff(doublings)) + 1
        is_last = totals[due] * (rows.feature_counts[due - 1] + 10) > _MAX_REPLAY_ELEMENTS
        is_last |= (totals[due] > _MAX_REPLAY_ROWS) & (not per_group)
        self.is_complete, self.row_count = bool(is_last.any()), float(totals[-1])
        due = due[: is_last.argmax() + 1] if self.is_complete else due

        needed = slice(row_offsets[due[-1] if self.is_complete else -1])
        previous_row_count = sum(len(chunk.y) for chunk in self.chunks or ())
        chunk = BufferedRows(
            rows.x[:, needed].copy(),
            rows.y[needed],
            rows.weight[needed],
            rows.model_index[needed],
            rows.times.repeat(np.diff(row_offsets))[needed],
        )
        self.chunks = [*(self.chunks or ()), chunk]
        if not len(due):
            return None
        buffered_rows = _concatenate(self.chunks, len(rows.x))
        self.chunks = None if self.is_complete else [buffered_rows]
        is_cold = totals[due - 1] < _WARM_ROW_FRACTION * totals[due]
        step_counts = np.where(is_cold, _COLD_STEP_COUNT, _WARM_STEP_COUNT)
        replays = map(
            Replay,
            (previous_row_count + row_offsets[due]).tolist(),
            step_counts.tolist(),
            strict=True,
        )
        return ReplaySchedule(dict(zip(due.tolist(), replays, strict=True)), buffered_rows)

    def __deepcopy__(self, _: object) -> ReplayBuffer:
        """Share the buffered rows, which are immutable."""
        return ReplayBuffer(self.row_count, self.is_complete, self.chunks)


def _concatenate(chunks: list[BufferedRows], feature_count: int) -> BufferedRows:
    x = np.hstack([pad_array(chunk.x, feature_count, len(chunk.y)) for chunk in chunks])
    _, *columns = zip(*chunks, strict=True)
    return BufferedRows(x, *map(np.concatenate, columns))


@kernel_helper
def merge_linearized_row(
    family: Family,
    moments: Floats,
    center: Floats,
    forgetting_factor: Vector,
    weight: Vector,
    linear_predictor: Vector,
    mean_predictor: Vector,
    y: float,
    feature_count: int,
    next_dense_column: Ints,
    scratch: KernelScratch,
) -> None:
    """Merge the row in `scratch.merging.center`, linearized at each lane's `linear_predictor`.

    `Family.linearize_row` gives its target, and the factor of its `weight`. `mean_predictor` must
    predate the row's time, so that the order of that time's rows is irrelevant.
    """
    working_weight, working_response = family.linearize_row(y, linear_predictor, mean_predictor)
    merge_working_row(
        moments,
        center,
        forgetting_factor,
        weight,
        working_weight,
        working_response,
        feature_count,
        next_dense_column,
        scratch,
    )


@inline_helper
def merge_working_row(
    moments: Floats,
    center: Floats,
    forgetting_factor: Vector,
    weight: Vector,
    working_weight: Vector,
    working_response: Vector,
    feature_count: int,
    next_dense_column: Ints,
    scratch: KernelScratch,
) -> None:
    """Merge the features in `scratch.merging.center`, with a weight and a target for each lane."""
    store(scratch.working_row, 0, working_weight)
    store(scratch.working_row, TARGET_MEAN, working_response)
    scratch.merging.center[TARGET] = 0.0
    merge_moments(
        moments,
        center,
        forgetting_factor,
        scratch.working_row,
        scratch.merging.center,
        weight,
        True,
        feature_count,
        scratch.merging.deltas,
        next_dense_column,
    )


@inline_helper
def compute_linearization_point(coefficients: Floats, point: Floats, x: Floats, row: int) -> Vector:
    """Return the linear predictor of the shrunk experts, if any: they have the least variance."""
    return compute_linear_predictor(coefficients, point, x, row, min(1, len(coefficients) - 1))


@kernel
def run_newton_step(
    family: Family,
    settings: KernelSettings,
    state: KernelState,
    buffered: BufferedRows,
    row_count: int,
    mean_predictors: Floats,
    rows: KernelRows,
    time_index: int,
    scratch: KernelScratch,
) -> None:
    """Merge `row_count` buffered rows into zeroed moments as of `time_index`, and solve again.

    `mean_predictors` (models,) holds the mean working response of the previous step.
    """
    feature_count, indicators = rows.feature_counts[time_index], rows.indicator_block
    next_dense_column = indicators.next_dense_column[
        : count_skippable_columns(indicators, feature_count)
    ]
    coefficients, points = state.coefficients[LIVE], state.reference_points[LIVE]
    for i in range(row_count):
        model = buffered.model_index[i]
        age = state.counters[model].last_time - buffered.times[i]
        decay_weight = compute_decay_factors(load_vector(settings.decay_rates, 0), age)[0]
        load_row(buffered.x, buffered.y, i, feature_count, scratch.merging.center)
        merge_linearized_row(
            family,
            state.moments[model],
            state.centers[model],
            broadcast(1.0),
            decay_weight * buffered.weight[i],
            compute_linearization_point(coefficients[model], points[model], buffered.x, i),
            broadcast(mean_predictors[model]),
            buffered.y[i],
            feature_count,
            next_dense_column,
            scratch,
        )
    solve_all_models(settings, state, rows, time_index, scratch)


@inline_helper
def solve_all_models(
    settings: KernelSettings,
    state: KernelState,
    rows: KernelRows,
    time_index: int,
    scratch: KernelScratch,
) -> None:
    """Update the live solution of every model that has rows, as of `time_index`."""
    feature_count, indicators = rows.feature_counts[time_index], rows.indicator_block
    coefficients, points = state.coefficients[LIVE], state.reference_points[LIVE]
    has_projection = rows.projections.shape[1] > 0
    projection = rows.projections[rows.projection_of_time[time_index] if has_projection else 0]
    for model in range(len(state.counters)):
        if state.counters[model].row_count:
            solve_slopes(settings, state, model, feature_count, projection, indicators, scratch)
            update_intercepts(
                state.moments[model],
                state.centers[model],
                feature_count,
                coefficients[model],
                points[model],
            )
