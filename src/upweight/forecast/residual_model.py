"""Trees, or any regressor, fitted to the scaled residuals of the linear forecast.

One estimator serves every lead. Its inputs are the linear forecast, the design's features, the
lead, the position in the cycle, the series experts' forecasts, the scale relative to its long-run
value and to the forecast, and the user's features.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.mlpol import (
    FORGETTING_FACTOR,
    compute_weights,
    create_regret_state,
    update_regrets,
)
from upweight.families.gaussian import Gaussian
from upweight.forecast.cases import Cases
from upweight.forecast.design import AGE, BASE, ERROR_SCALE, FIRST_FEATURE_COLUMN, SCALE
from upweight.forecast.panel import PanelRows
from upweight.models.boosting.kernel import MAX_SINGLE
from upweight.models.boosting.rows import TreeRows
from upweight.models.boosting.training import TrainingPlan, TreeModel, train_model
from upweight.models.estimators.adapter import FittedEstimator, fit_estimator
from upweight.models.estimators.trees import BoostedTrees
from upweight.numerics.sample_weights import compute_canonical_order

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 40, 100_000
_BASE_SAMPLE_SIZE, _SAMPLE_SIZE_PER_SERIES = 10_000, 300
# Trees times their learning rate: the maximum, which a smaller sample lowers by the fourth root.
_MAX_LENGTH, _FULL_LENGTH_SIZE, _LEARNING_RATE = 8.0, 20_000, 0.08
# Under "blend", n horizons' worth of cases shrink the targets by 1 / (1 + (prior / n)^2).
_MIN_PATH_COUNT, _PRIOR_PATH_COUNT = 40, 70
_RETRAINING_GROWTH = 2  # the factor by which the history grows between trainings
_HALF_LIFE_CYCLES = 48
_MAX_TARGET = 8.0  # in scales
_DEPENDENT_CASE_COUNT = 6  # a row's cases, one per lead, are highly correlated


class ResidualInputs(NamedTuple):
    """What the estimator's input rows are built from."""

    design: Floats
    cases: Cases
    forecasts: Floats  # (case,): the linear forecasts, which the model adjusts in place
    deviations: Floats  # (expert, case)
    positions: Ints  # (case,)
    x: Floats  # (row, feature)


@dataclass
class TrainingSample:
    """A bounded sample of past cases. It lasts for one pass over the rows, and is not saved.

    A case is kept if the hash of its values is below `rate`, so the sample is independent of row
    order and chunking.
    """

    blocks: list[Floats] = field(default_factory=list)  # columns: hash, step, target, inputs
    max_size: int = _BASE_SAMPLE_SIZE
    rate: float = 1.0
    scoring_rate: float = 1.0  # `rate` at the last refit
    horizon: int = 1

    def add_cases(self, cases: Floats) -> None:
        """Add the cases whose hash is below `rate`, and lower it until the sample fits."""
        self.blocks.append(cases[cases[:, 0] < self.rate])
        while len(self) > self.max_size:
            self.rate *= 0.75
            self.blocks = [np.concatenate([part[part[:, 0] < self.rate] for part in self.blocks])]

    def set_series_count(self, count: int) -> None:
        """Allow a larger sample for a larger panel."""
        self.max_size = min(_BASE_SAMPLE_SIZE + _SAMPLE_SIZE_PER_SERIES * count, _MAX_SAMPLE_SIZE)

    def __len__(self) -> int:
        return sum(map(len, self.blocks))


@stored
@dataclass
class ResidualModel:
    """An estimator that replaces the linear forecast, or under "blend" is averaged with it."""

    model: Any  # "trees", "blend" or a scikit-learn regressor
    estimator: TreeModel | FittedEstimator | BoostedTrees | None = None  # the last in format 1
    column_indices: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    trained_until: int = 0  # the first step that `estimator` was not trained on
    regrets: Floats = field(default_factory=lambda: np.zeros(2))  # linear, estimator
    regret_state: Floats = field(default_factory=lambda: create_regret_state(2))
    blend_weight: float = 0.5
    # A format 1 estimator predicts the residual of BASE, and reads no position.
    is_format_1: bool = False

    @property
    def weight(self) -> float:
        """The estimator's weight in each forecast."""
        if self.estimator is None:
            return 0.0
        return self.blend_weight if self._is_blend else 1.0

    @property
    def _is_blend(self) -> bool:
        return isinstance(self.model, str) and self.model == "blend"

    def adjust_forecasts(self, inputs: ResidualInputs) -> None:
        """Move the linear forecasts towards the estimator's."""
        if self.estimator is not None and len(case := np.flatnonzero(inputs.design[:, SCALE] > 0)):
            corrections = self._predict(self._build_rows(inputs, case))
            inputs.forecasts[case] += self.weight * inputs.design[case, SCALE] * corrections

    def process_rows(
        self, inputs: ResidualInputs, rows: PanelRows, sample: TrainingSample | None
    ) -> None:
        """Adjust the walk-forward forecasts of the sampled cases, and extend `sample`."""
        design, cases = inputs.design, inputs.cases
        hashes = _hash_cases(rows, cases)
        is_sampled = hashes < (1 if sample is None else sample.scoring_rate)
        case = np.flatnonzero((design[:, SCALE] > 0) & (design[:, AGE] > 3) & is_sampled)
        scale, steps, x = (
            design[case, SCALE],
            rows.steps[cases.rows[case]],
            self._build_rows(inputs, case),
        )
        targets = (rows.y[cases.rows[case]] - inputs.forecasts[case]) / scale
        if sample is not None:
            sample.add_cases(np.column_stack([hashes[case], steps, targets, x]))
        unseen = np.flatnonzero(steps - cases.leads[case] >= self.trained_until)
        if self.estimator is not None and len(unseen):
            experts = np.outer([0, 1], self._predict(x[unseen]))
            combined = self.weight * experts[1]
            gradients = np.clip(2 * (combined - targets[unseen]), -1, 1)
            self.regrets += np.clip(combined - experts, -3, 3) @ gradients
            inputs.forecasts[case[unseen]] += scale[unseen] * combined

    def refit(
        self, end_step: int, elapsed_steps: int, cycle_length: int, sample: TrainingSample | None
    ) -> None:
        """Update the blend's weight, and retrain if the history has grown enough."""
        if self.regrets.any():
            weights = np.zeros(2)
            decay = FORGETTING_FACTOR**elapsed_steps
            _update_weights(self.regret_state, self.regrets, decay, weights)
            self.blend_weight, self.regrets = float(0.25 + 0.5 * weights[1]), np.zeros(2)
        if sample is not None:
            sample.scoring_rate = sample.rate
            if end_step >= _RETRAINING_GROWTH * self.trained_until:
                self.train_estimator(end_step, cycle_length, sample)

    def train_estimator(self, end_step: int, cycle_length: int, sample: TrainingSample) -> None:
        """Train on `sample`, unless it is too small or has no new step."""
        path_count = len(sample) / sample.horizon if self._is_blend else np.inf
        is_small = len(sample) < _MIN_SAMPLE_SIZE or path_count < _MIN_PATH_COUNT
        if is_small or end_step == self.trained_until:
            return
        cases = np.concatenate(sample.blocks)
        steps, targets, inputs = cases[:, 1], cases[:, 2], cases[:, 3:]
        # An all-zero column may be a category that has not appeared yet.
        is_used = inputs.any(axis=0) | (np.arange(inputs.shape[1]) == 0)
        self.column_indices = np.flatnonzero(is_used)
        half_life = max(_HALF_LIFE_CYCLES * cycle_length, end_step / 4)
        weights = 0.5 ** ((steps.max() - steps) / half_life) / np.maximum(
            abs(targets), np.median(abs(targets)) + 1e-9
        )
        x, y = inputs[:, self.column_indices], targets.clip(-_MAX_TARGET, _MAX_TARGET)
        order = compute_canonical_order(x, y, weights, steps)
        x, y, weights = (
            x[order],
            y[order] / (1 + (_PRIOR_PATH_COUNT / path_count) ** 2),
            weights[order],
        )
        if isinstance(self.model, str):
            self.estimator = _train_trees(x, y, weights, sample.horizon)
        else:
            self.estimator = fit_estimator(self.model, x, y, weights)
        self.trained_until = end_step

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(ResidualModel(self.model, column_indices=self.column_indices))
        if isinstance(self.estimator, TreeModel):
            shapes.expect(self.column_indices, self.estimator.column_count - 1)

    def _predict(self, x: Floats) -> Floats:
        """Return the estimator's corrections of the linear forecasts, in scales."""
        assert self.estimator is not None
        if isinstance(self.estimator, TreeModel):
            return self.estimator.predict_stages(_build_tree_rows(x[:, self.column_indices]))[:, 0]
        return self.estimator.predict(x[:, self.column_indices]) - self.is_format_1 * x[:, 0]

    def _build_rows(self, inputs: ResidualInputs, case: Ints) -> Floats:
        """Return the estimator's input row for each of the cases at the indices `case`."""
        design, cases = inputs.design[case], inputs.cases
        columns: list[Any] = [(inputs.forecasts[case] - design[:, BASE]) / design[:, SCALE]]
        columns += [design[:, FIRST_FEATURE_COLUMN:], cases.leads[case]]
        if not self.is_format_1:
            scale = design[:, SCALE]
            columns += [inputs.positions[case], (inputs.deviations[:, case] / scale).T]
            columns += [
                scale / design[:, ERROR_SCALE],
                scale / (abs(inputs.forecasts[case]) + scale),
            ]
            # Rounding error depends on the chunks, and a tree could split on it.
            columns = [column.round(9) for column in columns]
        return np.column_stack([*columns, inputs.x[cases.rows[case]]])


def _build_tree_rows(x: Floats) -> TreeRows:
    """Return unlabelled rows, with the last column that the booster reserves."""
    columns, zeros = np.zeros((len(x), x.shape[1] + 1), np.float32), np.zeros(len(x))
    columns[:, :-1] = x.clip(-MAX_SINGLE, MAX_SINGLE)
    return TreeRows(columns, zeros, np.zeros(len(x), np.int64), zeros, zeros)


def _train_trees(x: Floats, y: Floats, weights: Floats, horizon: int) -> TreeModel | None:
    """Return trees with no linear terms, or None if `y` is constant."""
    rows = _build_tree_rows(x)._replace(y=y, weight=weights)
    is_input = np.arange(x.shape[1] + 1) < x.shape[1]
    length = _MAX_LENGTH * min(len(y) / _FULL_LENGTH_SIZE, 1) ** 0.25
    settings = length, min(_DEPENDENT_CASE_COUNT, horizon), _LEARNING_RATE
    return train_model(
        Gaussian(), rows, TrainingPlan([], False, is_input & False, is_input, *settings)
    )


def _hash_cases(rows: PanelRows, cases: Cases) -> Floats:
    """Return a deterministic, uniformly distributed number in [0, 1) for each case."""
    row_hashes = (np.frexp(rows.y)[0] * 7919 + rows.steps * np.sqrt(2)) % 1
    return np.asarray((row_hashes[cases.rows] + cases.leads * (np.sqrt(5) - 1) / 2) % 1)


@kernel
def _update_weights(state: Floats, regrets: Floats, forgetting_factor: float, out: Floats) -> None:
    """Add (expert,) regrets to an MLpol state, and write its weights to `out`."""
    update_regrets(state, regrets, forgetting_factor)
    compute_weights(state, out)
