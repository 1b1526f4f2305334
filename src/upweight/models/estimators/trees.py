"""Gradient-boosted trees with LightGBM, with results that do not depend on the thread count."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
lazy import lightgbm
lazy from scipy.special import expit, softmax

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.numerics.sample_weights import SEED, compute_effective_sample_size

DEFAULT_ROUND_COUNT = 100
_MIN_RELATIVE_WEIGHT = 2.0**-8  # relative to the mean weight; rows below it are dropped
_MIN_PARALLEL_SIZE = 1_000_000  # feature values
_MIN_MEAN = 1e-30
_LOG_LINK_PENALTY = 20.0  # in units of the squared coefficient of variation
_BASE_PARAMETERS = frozendict(
    deterministic=True, force_col_wise=True, seed=SEED, verbosity=-1, feature_pre_filter=False
)


@stored
@dataclass(frozen=True)
class BoostedTrees:
    """A trained LightGBM model."""

    model_text: str  # in LightGBM's text format
    class_count: int  # 0 for regression
    center: float  # a numeric target is standardized, because training uses single precision
    scale: float
    has_log_link: bool

    def predict(self, x: Floats, thread_count: int = 1) -> Floats:
        """Return each row's value or probability; for over two classes, shape (rows, classes)."""
        return self.apply_inverse_link(self.predict_raw(x, thread_count))

    def predict_raw(self, x: Floats, thread_count: int = 1) -> Floats:
        """Return the sum of the trees: a value, its logarithm, or log odds."""
        num_threads = _limit_thread_count(x, thread_count)
        scores = self._booster.predict(x, raw_score=True, num_threads=num_threads)
        return np.asarray(self.center + self.scale * scores)

    def apply_inverse_link(self, scores: Floats) -> Floats:
        """Convert raw `scores` to values or probabilities."""
        if not self.class_count:
            return np.exp(scores) if self.has_log_link else scores
        return np.asarray(softmax(scores, axis=1) if self.class_count > 2 else expit(scores))

    @cached_property
    def _booster(self) -> Any:
        return lightgbm.Booster(model_str=self.model_text)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def fit_trees(
    x: Floats,
    y: Floats,
    weights: Floats,
    frequency: Floats | None = None,
    *,
    class_count: int = 0,
    variance_power: float = 0.0,
    categorical: Sequence[int] = (),
    initial_scores: Floats | None = None,
    round_count: int = DEFAULT_ROUND_COUNT,
    thread_count: int = 1,
    settings: Mapping[str, Any] | None = None,
) -> BoostedTrees:
    """Train boosted trees on weighted rows.

    Parameters
    ----------
    x
        Shape (rows, columns), with at least one column. Rows with tied times should be in
        `compute_canonical_order`.
    y
        Values, or class indices if `class_count` is positive.
    weights
        On any scale, including `frequency`.
    frequency
        Frequency weights, or None if all are 1.
    class_count
        The number of classes, or 0 for regression.
    variance_power
        0 for squared error. From 1 (Poisson) to 2 (gamma), the Tweedie deviance with a log link.
    categorical
        The indices of the columns that hold category codes.
    initial_scores
        Raw scores that the trees add to.
    round_count
        The maximum number of boosting rounds.
    thread_count
        The maximum number of threads.
    settings
        LightGBM parameters that override the defaults.

    Returns
    -------
    BoostedTrees
    """
    frequency = np.ones(len(y)) if frequency is None else frequency
    weights = weights / weights.max()
    if not (is_kept := weights > _MIN_RELATIVE_WEIGHT * weights.mean()).all():
        x, y, weights, frequency = x[is_kept], y[is_kept], weights[is_kept], frequency[is_kept]
        initial_scores = None if initial_scores is None else initial_scores[is_kept]
    # Weights sum to the effective sample size, so that minimum leaf weights count rows.
    weights *= compute_effective_sample_size(weights, frequency) / weights.sum()
    center, scale = 0.0, 1.0
    objective: dict[str, Any] = {"objective": "binary"}
    if class_count > 2:
        objective = {"objective": "multiclass", "num_class": str(class_count)}
    elif variance_power:
        y, initial_scores, center, objective = _prepare_log_link(
            y, weights, initial_scores, variance_power
        )
    elif not class_count:
        y, initial_scores = y if initial_scores is None else y - initial_scores, None
        center, scale, objective = _compute_center(y), float(y.std()) or 1.0, {"objective": "l2"}
        y = (y - center) / scale
    num_threads = _limit_thread_count(x, thread_count)
    parameters = {**_BASE_PARAMETERS, **objective, "num_threads": num_threads, **(settings or {})}
    dataset = lightgbm.Dataset(
        x,
        y,
        weight=weights,
        init_score=initial_scores,
        categorical_feature=[*categorical],
        params=parameters,
    )
    booster = lightgbm.Booster(parameters, dataset)
    for _ in range(round_count):
        if booster.update():
            break
    return BoostedTrees(booster.model_to_string(), class_count, center, scale, bool(variance_power))


def _compute_center(y: Floats) -> float:
    """Return the mean of the tertiles. A median would put one raw label in the fit file."""
    return float(np.quantile(y, [1 / 3, 2 / 3]).mean())


def predict_staged(stages: Sequence[BoostedTrees], x: Floats) -> Iterator[Floats]:
    """Yield the predictions after each of `stages`, which adds to the scores of those before it."""
    scores: Any = 0.0
    for stage in stages:
        yield stage.apply_inverse_link(scores := scores + stage.predict_raw(x))


def _prepare_log_link(
    y: Floats, weights: Floats, initial_scores: Floats | None, power: float
) -> tuple[Floats, Floats, float, dict[str, Any]]:
    """Return y / mean(y), initial scores on that scale, the center, and LightGBM's objective.

    The penalty grows with the dispersion, so that a leaf of zeros does not approach a mean of 0.
    """
    mean = max(float(np.average(y, weights=weights)), _MIN_MEAN)
    center = 0.0 if initial_scores is not None else float(np.log(mean))
    scores = np.zeros(len(y)) if initial_scores is None else initial_scores - np.log(mean)
    y = y / mean if y.any() else np.exp(scores)
    objective = {
        "objective": {1.0: "poisson", 2.0: "gamma"}.get(power, "tweedie"),
        "tweedie_variance_power": power if power < 2 else 1.5,
        "poisson_max_delta_step": 0.1,
        "max_delta_step": 2.0,
        "lambda_l2": _LOG_LINK_PENALTY * float(np.average((y - 1) ** 2, weights=weights)),
    }
    return y, scores, center, objective


def _limit_thread_count(x: Floats, thread_count: int) -> int:
    """Return 1 for a small `x`, where LightGBM's spin-waiting threads cost more than they save."""
    return thread_count if x.size >= _MIN_PARALLEL_SIZE else 1
