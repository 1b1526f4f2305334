"""One training of a retrained model: a fit per half-life, pooled and optionally per group."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import Arg, LimitError, format_count
from upweight.base.stored import stored
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay
from upweight.models.estimators.adapter import fit_estimator, has_closed_form_solution
from upweight.models.estimators.trees import BoostedTrees, fit_trees, predict_staged
from upweight.models.retraining.feature_view import FeatureView, select_input_format
from upweight.models.retraining.history import HistoryRows, TrainingHistory
from upweight.numerics.sample_weights import compute_canonical_order, compute_effective_sample_size

# The half-lives under decay="auto", as fractions of the history's duration.
HALF_LIFE_FRACTIONS = np.array([np.inf, 1 / 4, 1 / 16, 1 / 64])
MIN_GROUP_ROWS = 10
_MIN_EFFECTIVE_SAMPLE_SIZE = 20  # a half-life with less reuses the next longer half-life's fit
_MIN_LOG_WEIGHT = -10 * np.log(2)  # under decay="auto", rows below it are dropped
_MIN_RELATIVE_MEAN = 1e-4  # of the mean label
_FIRST_STAGE_ROUNDS, _LATER_STAGE_ROUNDS = 80, 15
_TREE_SETTINGS = frozendict(learning_rate=0.12, max_bin=63, min_data_per_group=20)

# One fit per half-life, longest first: all `FittedEstimator`, or all staged `BoostedTrees`.
type Fits = list[Any]


@stored
@dataclass(frozen=True)
class TrainedModels:
    """The immutable result of one training."""

    view: FeatureView
    is_classifier: bool
    pooled: Fits  # omits the half-lives with too small an effective sample size
    per_group: dict[str, Fits]  # by group index
    half_lives: Floats  # in sampling intervals, under decay="auto"
    effective_sample_sizes: Floats
    min_prediction: float  # positive under a log link, where zero has an infinite deviance

    def predict(self, x: Floats, group: Ints, output_count: int) -> Floats:
        """Return values or class probabilities, with shape (rows, outputs, half-lives)."""
        out = np.zeros((len(x), output_count, len(self.half_lives)))
        if not self.per_group:
            return self._write_predictions(self.pooled, x, out) if len(x) else out
        for group_index in np.unique(group):
            rows = np.flatnonzero(group == group_index)
            fits = self.per_group.get(str(group_index), self.pooled)
            out[rows] = self._write_predictions(fits, x[rows], out[rows])
        return out

    def _write_predictions(self, fits: Fits, x: Floats, out: Floats) -> Floats:
        features = self.view.transform_features(x)
        if isinstance(fits[0], BoostedTrees):
            predictions = predict_staged(fits, features)
        else:
            predictions = (fit.predict(features) for fit in fits)
        for index, values in enumerate(predictions):
            if values.ndim == 1:
                values = np.column_stack([1 - values, values] if self.is_classifier else [values])
            out[:, : values.shape[1], index] = values[:, : out.shape[1]]
        out[:, :, len(fits) :] = out[:, :, len(fits) - 1, None]
        return np.maximum(out, self.min_prediction, out=out)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@stored
@dataclass(frozen=True)
class ModelTrainer:
    """The settings that every training of a model shares."""

    estimator: Any  # None for the built-in trees
    decay: Decay | Literal["auto"] | None
    time_axis: TimeAxis
    is_binary: bool
    per_group: bool
    variance_power: float = 0.0  # of a log-link family; 0 for any other

    @property
    def model_count(self) -> int:
        """The number of half-lives."""
        return len(HALF_LIFE_FRACTIONS) if self.decay == "auto" else 1

    def train_models(
        self,
        rows: HistoryRows,
        history: TrainingHistory,
        projection: Floats | None,
        thread_count: int,
    ) -> TrainedModels:
        """Train one model per half-life, and per group if `per_group`.

        Parameters
        ----------
        rows
            The training rows.
        history
            Supplies the encoder and the class labels.
        projection
            The affine steps' map, of shape (outputs, 1 + encoded columns), or None.
        thread_count
            The maximum number of threads for the built-in trees.

        Returns
        -------
        TrainedModels

        Raises
        ------
        EstimatorError
            If the estimator raises an exception.
        LimitError
            If `per_group` is set and there are too many groups.
        """
        assert history.encoder is not None
        has_categories = bool(history.encoder.categorical_features)
        input_format = select_input_format(self.estimator, has_categories)
        view = FeatureView.create(input_format, rows.x, history.encoder, projection)
        order_ties = not has_closed_form_solution(self.estimator)
        order = compute_canonical_order(rows.x, rows.y, rows.weight, rows.ticks, order_ties)
        rows = rows.select_rows(order)
        classes = None if history.class_labels is None else history.class_labels.to_list()
        half_lives = HALF_LIFE_FRACTIONS[: self.model_count] * max(rows.elapsed_steps[-1], 1.0)
        log_weights = self._compute_log_weights(rows, half_lives)
        origin = f"up to {self._format_tick(rows.ticks[-1])}"

        def fit_subset(row_indices: slice | Ints) -> Fits:
            subset = rows.select_rows(row_indices)
            x, y, frequency = view.transform_features(subset.x), subset.y, subset.frequency
            weight_sets = _compute_weight_sets(log_weights[:, row_indices], subset)
            if self.estimator is None:
                class_count = max(2, int(rows.y.max()) + 1) if classes else 0
                fit_stage = partial(
                    fit_trees,
                    class_count=class_count,
                    variance_power=self.variance_power,
                    categorical=view.categorical_columns,
                    settings=_TREE_SETTINGS,
                )
                return _fit_stages(fit_stage, x, subset, weight_sets, thread_count)
            return [
                fit_estimator(
                    self.estimator, x, y, weights, frequency, classes=classes, origin=origin
                )
                for weights in weight_sets
            ]

        groups = _split_groups(rows.group, np.isfinite(log_weights[0])) if self.per_group else {}
        per_group = {name: fit_subset(row_indices) for name, row_indices in groups.items()}
        sample_sizes = [
            compute_effective_sample_size(rows.weight * np.exp(logs), rows.frequency)
            for logs in log_weights
        ]
        pooled = fit_subset(slice(None))
        minimum = _MIN_RELATIVE_MEAN * rows.y.mean() if self.variance_power else -np.inf
        return TrainedModels(
            view,
            bool(classes),
            pooled,
            per_group,
            half_lives,
            np.array(sample_sizes),
            float(minimum),
        )

    def _compute_log_weights(self, rows: HistoryRows, half_lives: Floats) -> Floats:
        """Return shape (half-lives, rows), with the latest row at age 0."""
        if isinstance(self.decay, Decay):
            return self.decay.compute_log_weights(rows.ticks[-1] - rows.ticks, self.time_axis)[None]
        ages = rows.elapsed_steps[-1] - rows.elapsed_steps
        log_weights = np.log(0.5) * ages / half_lives[:, None]
        return np.where(log_weights < _MIN_LOG_WEIGHT, -np.inf, log_weights)

    def _format_tick(self, tick: float) -> str:
        axis = self.time_axis
        if axis.is_numeric:
            return f"{axis.name} {tick + axis.epoch:.15g}"
        time = axis.to_times(np.array([tick]), pl.Datetime("us", axis.time_zone))[0]
        return str(time).removesuffix(" 00:00:00")

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _split_groups(group: Ints, has_weight: Bools) -> dict[str, Ints]:
    """Return the weighted rows of each group that has at least `MIN_GROUP_ROWS` of them."""
    if (group_count := int(group.max()) + 1) > limits.MAX_PER_GROUP_MODELS:
        raise LimitError(
            t"{Arg('per_group', True)} would train a model for each of "
            t"{format_count(group_count, 'group')}, and the limit is "
            t'{limits.MAX_PER_GROUP_MODELS} for any model but "linear".',
            hint="Pool the groups, with their column among the features, or fit them in parts.",
        )
    groups = (np.flatnonzero(has_weight & (group == index)) for index in range(group_count))
    return {str(index): rows for index, rows in enumerate(groups) if len(rows) >= MIN_GROUP_ROWS}


def _compute_weight_sets(log_weights: Floats, rows: HistoryRows) -> list[Floats]:
    """Return the weights of each half-life, up to the first with too small a sample size."""
    weight_sets: list[Floats] = []
    for logs in log_weights:
        if not np.isfinite(max_log := logs.max()):
            break
        weights = rows.weight * np.exp(logs - max_log)
        if weight_sets and (
            compute_effective_sample_size(weights, rows.frequency) < _MIN_EFFECTIVE_SAMPLE_SIZE
        ):
            break
        weight_sets.append(weights)
    return weight_sets


def _fit_stages(
    fit_stage: Callable[..., BoostedTrees],
    x: Floats,
    rows: HistoryRows,
    weight_sets: list[Floats],
    thread_count: int,
) -> list[BoostedTrees]:
    """Boost on the longest half-life, then add a few trees for each shorter one.

    A short half-life therefore changes only the regions of feature space that have recent rows.
    """
    stages: list[BoostedTrees] = []
    scores, first_row = None, 0
    for weights in weight_sets:
        dropped_count = int(np.argmax(weights > 0)) - first_row
        recent = slice(first_row := first_row + dropped_count, None)
        if stages:
            stage_scores = stages[-1].predict_raw(x[recent], thread_count)
            scores = stage_scores if scores is None else scores[dropped_count:] + stage_scores
        stage = fit_stage(
            x[recent],
            rows.y[recent],
            weights[recent],
            rows.frequency[recent],
            initial_scores=scores,
            round_count=_LATER_STAGE_ROUNDS if stages else _FIRST_STAGE_ROUNDS,
            thread_count=thread_count,
        )
        stages.append(stage)
    return stages
